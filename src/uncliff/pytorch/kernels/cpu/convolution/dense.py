"""Computes dense and grouped convolution, all three passes, as contractions over windows of the source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uncliff.operators.problem import Operand, Problem
from uncliff.pytorch.kernels.cpu import operands
from uncliff.pytorch.kernels.cpu.contraction import Contraction, StridedAxis, contraction_launcher
from uncliff.pytorch.kernels.cpu.convolution import windows
from uncliff.pytorch.kernels.cpu.convolution.layer import (
    Compute,
    Direction,
    PassTensors,
    convolution_kernel,
    sum_over_positions,
)
from uncliff.pytorch.kernels.cpu.convolution.staging import Staging, space_for
from uncliff.pytorch.kernels.cpu.convolution.windows import Sweep
from uncliff.pytorch.tensors import Kernel

MAX_STAGED_BYTES = 16 << 20
_MOST_STREAMED_CHANNELS = 4
_MAX_SWEEPS = 256  # Each is planned and launched on its own.


def dense_convolution_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, plan_direct)


@dataclass(frozen=True)
class _Piece:
    """Holds some samples, or some rows of one. It has a contraction for each choice of a sweep per axis."""

    samples: range
    sweeps: list[list[Sweep]]
    staging: Staging


def plan_direct(each: PassTensors) -> Compute | None:
    if each.geometry.groups > 1 and each.weight.shape[1] == 1:
        return None  # Depthwise: one channel of a group cannot fill a vector.
    pieces = list(_pieces(each))
    if any(math.prod(map(len, piece.sweeps)) > _MAX_SWEEPS for piece in pieces):
        return None
    return (_weight_gradient if each.direction is Direction.WEIGHT_GRADIENT else _mapping)(each, pieces)


def _source_and_target(each: PassTensors) -> tuple[Operand, Operand]:
    backward = each.direction is Direction.INPUT_GRADIENT
    return (each.output, each.input) if backward else (each.input, each.output)


def _piece(each: PassTensors, samples: range, positions: Sequence[range]) -> _Piece:
    backward = each.direction is Direction.INPUT_GRADIENT
    plan_sweeps = windows.backward_sweeps if backward else windows.forward_sweeps
    source, target = _source_and_target(each)
    sweeps = [plan_sweeps(each.geometry, axis, along) for axis, along in enumerate(positions)]
    ranges = [samples, range(source.shape[1]), *map(windows.source_range, sweeps)]
    overlap = any(
        taps > stride for taps, stride in zip(each.geometry.kernel, each.geometry.stride, strict=True)
    )
    # A few channels are computed by streaming the source, which reads half precision as it is.
    streams = each.direction is not Direction.WEIGHT_GRADIENT and target.shape[1] <= _MOST_STREAMED_CHANNELS
    return _Piece(samples, sweeps, Staging(source, ranges, widens=overlap and not streams))


def _pieces(each: PassTensors) -> Iterator[_Piece]:
    """Splits the batch, and then the first spatial axis, until the staged source is small enough."""
    batch, _, *size = _source_and_target(each)[1].shape
    positions = [range(length) for length in size]
    whole = _piece(each, range(batch), positions)
    if whole.staging.copies and (ends_apart := _ends_apart(each, whole)):
        yield from ends_apart
        return
    count = -(-whole.staging.operand.stored_bytes // MAX_STAGED_BYTES) if whole.staging.copies else 1
    if count <= 1:
        yield whole
        return
    for samples in _split(batch, count):
        for rows in _split(size[0], -(-count // batch)):
            yield _piece(each, samples, [rows, *positions[1:]])


def _ends_apart(each: PassTensors, whole: _Piece) -> list[_Piece] | None:
    """Splits off the ends of a long signal. Only they meet the padding, so the rest can be read in place."""
    layer, (source, target) = each.geometry, _source_and_target(each)
    end = layer.padding[0] + (layer.kernel[0] - 1) * layer.dilation[0] + layer.stride[0]
    length = target.shape[2]
    # Each piece packs the weights again.
    if layer.rank > 1 or length < 64 * end or source.elements < 32 * each.weight.elements:
        return None
    parts = (range(end), range(end, length - end), range(length - end, length))
    pieces = [_piece(each, whole.samples, [part]) for part in parts]
    fits = all(piece.staging.operand.stored_bytes <= MAX_STAGED_BYTES for piece in pieces[::2])
    return pieces if fits and not pieces[1].staging.copies else None


def _split(length: int, ways: int) -> list[range]:
    step = -(-length // ways)
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def _origin(operand: Operand, sample: int, positions: Iterator[int]) -> int:
    return sample * operand.strides[0] + sum(map(math.prod, zip(positions, operand.strides[2:], strict=True)))


def _mapping(each: PassTensors, pieces: list[_Piece]) -> Compute:
    """Plans the forward pass or the input gradient."""
    backward = each.direction is Direction.INPUT_GRADIENT
    work = [
        (
            piece.staging,
            [contraction_launcher(_mapping_contraction(each, piece, it)) for it in _choices(piece)],
        )
        for piece in pieces
    ]
    allocate = space_for(piece.staging for piece in pieces)

    def compute(
        input: Tensor,
        weight: Tensor,
        output: Tensor,
        bias: Tensor | None,
        other: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> None:
        source, target = (output, input) if backward else (input, output)
        addresses = operands.addresses(weight, target, bias, other, None, scale)
        space = allocate()
        for stage, launches in work:
            staged = stage(source, space)
            for launch in launches:
                launch(staged.data_ptr(), *addresses)

    return compute


def _choices(piece: _Piece) -> list[Sequence[Sweep]]:
    """Lists the choices of a sweep per axis. One sweep over everything fills the gaps that no tap reaches."""
    choices: list[Sequence[Sweep]] = list(itertools.product(*piece.sweeps))
    reached = [sweeps for sweeps in choices if all(each.taps for each in sweeps)]
    return choices if len(reached) == len(choices) else [[*map(windows.covering, piece.sweeps)], *reached]


def _mapping_contraction(each: PassTensors, piece: _Piece, sweeps: Sequence[Sweep]) -> Contraction:
    source, weight, target = piece.staging.operand, each.weight, _source_and_target(each)[1]
    groups = each.geometry.groups
    bias_stride = each.bias.strides[0] if each.bias else 1  # The scale is read with it too.
    reads, writes = source.shape[1] // groups, target.shape[1] // groups
    write_stride, read_stride = weight.strides[:2]
    if each.direction is Direction.INPUT_GRADIENT:
        write_stride, read_stride = read_stride, write_stride
    rows = [StridedAxis(len(piece.samples), left=source.strides[0], result=target.strides[0])]
    columns = [StridedAxis(writes, right=write_stride, result=target.strides[1], addend=bias_stride)]
    depth = [StridedAxis(reads, left=source.strides[1], right=read_stride)]
    for axis, sweep in enumerate(sweeps, 2):
        left, right, result = source.strides[axis], weight.strides[axis], target.strides[axis]
        rows.append(
            StridedAxis(sweep.positions, left=sweep.source_step * left, result=sweep.target_step * result)
        )
        columns.append(StridedAxis(sweep.phases, right=right, result=result))
        depth.append(StridedAxis(sweep.taps, left=sweep.tap_spacing * left, right=sweep.weight_step * right))
    group = StridedAxis(
        groups,
        left=reads * source.strides[1],
        right=weight.shape[0] // groups * weight.strides[0],
        result=writes * target.strides[1],
        addend=writes * bias_stride,
    )
    origins = (
        piece.staging.origin + _origin(source, piece.samples.start, (sweep.source for sweep in sweeps)),
        _origin(weight, 0, (sweep.weight for sweep in sweeps)),
        _origin(target, piece.samples.start, (sweep.target for sweep in sweeps)),
        0,
    )
    dtypes = (source.dtype, weight.dtype, target.dtype, target.dtype)
    return Contraction((group,), tuple(rows), tuple(columns), tuple(depth), dtypes, origins, each.epilogue)


def _weight_gradient(each: PassTensors, pieces: list[_Piece]) -> Compute:
    in_pieces = len(pieces) > 1  # They are added up in float32.
    dtype = "float32" if in_pieces else each.weight.dtype
    work = [
        (piece.staging, contraction_launcher(_weight_contraction(each, piece, dtype))) for piece in pieces
    ]
    allocate = space_for(piece.staging for piece in pieces)

    def compute(input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None) -> None:
        sums = torch.zeros_like(weight, dtype=torch.float32) if in_pieces else weight
        space = allocate()
        for stage, launch in work:
            staged = stage(input, space)
            launch(*operands.addresses(staged, output, sums, sums if in_pieces else None, None, None, None))
        if in_pieces:
            weight.copy_(sums)
        if bias is not None:
            sum_over_positions(output, out=bias)

    return compute


def _weight_contraction(each: PassTensors, piece: _Piece, dtype: str) -> Contraction:
    source, weight, output, groups = piece.staging.operand, each.weight, each.output, each.geometry.groups
    sweeps = [only for (only,) in piece.sweeps]
    filters, reads = weight.shape[0] // groups, weight.shape[1]

    def weight_axis(size: int, stride: int, *, left: int = 0, right: int = 0) -> StridedAxis:
        return StridedAxis(size, left, right, result=stride, addend=stride)

    rows = [weight_axis(reads, weight.strides[1], left=source.strides[1])]
    depth = [StridedAxis(len(piece.samples), left=source.strides[0], right=output.strides[0])]
    for axis, sweep in enumerate(sweeps, 2):
        left = source.strides[axis]
        rows.append(weight_axis(sweep.taps, weight.strides[axis], left=sweep.tap_spacing * left))
        depth.append(StridedAxis(sweep.positions, left=sweep.source_step * left, right=output.strides[axis]))
    columns = weight_axis(filters, weight.strides[0], right=output.strides[1])
    group = weight_axis(
        groups, filters * weight.strides[0], left=reads * source.strides[1], right=filters * output.strides[1]
    )
    origins = (
        piece.staging.origin + _origin(source, piece.samples.start, (sweep.source for sweep in sweeps)),
        _origin(output, piece.samples.start, (sweep.target for sweep in sweeps)),
        0,
        0,
    )
    dtypes = (source.dtype, output.dtype, dtype, dtype)
    return Contraction((group,), tuple(rows), (columns,), tuple(depth), dtypes, origins)
