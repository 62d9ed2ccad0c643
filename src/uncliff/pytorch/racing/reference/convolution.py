"""Computes the float64 answer to one pass of a convolution, for a few of its channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import (
    CONVOLUTION,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Problem,
)
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.racing.reference import sampling
from uncliff.pytorch.racing.reference.sampling import OperandSequence, Picks, Sample, in_float64, spread
from uncliff.pytorch.tensors import Kernel, as_tuple, describe

MOST_POSITIONS = 2**18


def convolution_samples(
    problem: Problem, layer: Convolution, operands: OperandSequence
) -> list[Sample | None]:
    """Samples a pass. Of batch, input channels and output channels, it keeps two and sums over the third."""
    if corner := _far_corner(problem, layer, operands):
        return [corner]
    per_group = {"in": layer.in_channels // layer.groups, "out": layer.out_channels // layer.groups}
    # Large images give plenty of values from fewer channels.
    large = (
        layer.flops // (2 * layer.batch * math.prod(layer.weight.shape[:2])) > sampling.CHUNK_ELEMENTS // 4
    )
    few = 3 if large else 8
    groups = spread(layer.groups, few if min(per_group.values()) == 1 else 3)
    chosen = {"batch": spread(layer.batch, 2 if large else 3)}
    chosen |= {axis: spread(size, few if layer.groups == 1 else 4) for axis, size in per_group.items()}
    summed = {CONVOLUTION: "in", INPUT_GRADIENT: "out", WEIGHT_GRADIENT: "batch"}[problem.operator]
    length = per_group.get(summed, layer.batch)

    def channels(axis: str) -> Sequence[int]:
        if layer.groups == 1:
            return chosen[axis]
        return [group * per_group[axis] + channel for group in groups for channel in chosen[axis]]

    def picks(role: str) -> Picks:
        if role != "weight":
            return (chosen["batch"], channels(role))
        return (channels("in"), chosen["out"]) if layer.transposed else (channels("out"), chosen["in"])

    # The elements that each index of the summed axis adds to a chunk.
    sizes = {"in": math.prod(layer.in_size), "out": math.prod(layer.out_size)}
    positions = sizes.get(summed, max(sizes.values()))
    width = positions * len(groups) * len(chosen["in" if summed == "batch" else "batch"])
    # PyTorch's float64 kernels also unfold one side of each group, to this size for each channel.
    unfolded = math.prod(layer.kernel) * math.prod(layer.in_size if layer.transposed else layer.out_size)
    unfolded_side = "out" if layer.transposed else "in"
    if unfolded > sampling.CHUNK_ELEMENTS:
        kernel = _tap_by_tap(problem, layer, len(groups))
    else:
        kernel = stock_kernel(replace(problem, options={**problem.options, "groups": len(groups)}))
        if summed in (unfolded_side, "batch"):
            width = max(width, unfolded * len(chosen[unfolded_side if summed == "batch" else "batch"]))
    step = max(1, sampling.CHUNK_ELEMENTS // width)
    roles = ("in", "weight") if problem.operator == CONVOLUTION else ("out", "in", "weight")
    totals: list[Tensor] = []
    for start in range(0, length, step):
        chosen[summed] = range(start, min(start + step, length))
        parts = [in_float64(operand, picks(role)) for operand, role in zip(operands, roles, strict=False)]
        result = kernel(*parts, None) if problem.operator == CONVOLUTION else kernel(*parts)
        outputs = [output for output in as_tuple(result) if output is not None]
        totals = (
            [total + output for total, output in zip(totals, outputs, strict=True)] if totals else outputs
        )

    if problem.operator == INPUT_GRADIENT:
        return [Sample(layer.input.shape, picks("in"), totals[0])]
    if problem.operator == WEIGHT_GRADIENT:
        bias = Sample((layer.out_channels,), (channels("out"),), totals[1]) if len(totals) > 1 else None
        return [Sample(layer.weight.shape, picks("weight"), totals[0]), bias]
    if operands[2] is not None:
        totals[0] += in_float64(operands[2], (channels("out"),)).view(-1, *[1] * layer.rank)
    return [Sample(layer.out_shape, picks("out"), totals[0])]


def _far_corner(problem: Problem, layer: Convolution, operands: OperandSequence) -> Sample | None:
    """Samples only the far corner of a huge image on a GPU, since all of it would take the CPU minutes."""
    narrow = layer.in_size if layer.transposed else layer.out_size
    if (
        problem.device_type == "cpu"
        or problem.operator == WEIGHT_GRADIENT
        or math.prod(narrow) <= MOST_POSITIONS
    ):
        return None
    # So many of a cut axis's first results take the cut for the image's edge.
    discarded = [(k - 1) * d + p for k, d, p in zip(layer.kernel, layer.dilation, layer.padding, strict=True)]
    side = int((MOST_POSITIONS / 16) ** (1 / layer.rank))
    moves = [max(0, size - max(side, 3 * each + 1)) for size, each in zip(narrow, discarded, strict=True)]
    if not any(moves):
        return None
    wide = [move * stride for move, stride in zip(moves, layer.stride, strict=True)]
    of_input, of_output = (moves, wide) if layer.transposed else (wide, moves)
    forward, parts = problem.operator == CONVOLUTION, list(operands)
    for place, starts in enumerate([of_input] if forward else [of_output, of_input]):
        corner: tuple[Any, ...] = (..., *(slice(start, None) for start in starts))
        parts[place] = cast(Tensor, operands[place])[corner]
    smaller = replace(problem, operands=tuple(map(describe, parts)))
    sample = convolution_samples(smaller, cast(Convolution, Convolution.of(smaller)), parts)[0]
    assert sample is not None
    starts, shape = (of_output, layer.out_shape) if forward else (of_input, layer.input.shape)
    skipped = [each if start else 0 for each, start in zip(discarded, starts, strict=True)]
    kept: tuple[Any, ...] = (..., *(slice(each, None) for each in skipped))
    ranges = (range(a + b, size) for a, b, size in zip(starts, skipped, shape[2:], strict=True))
    return Sample(shape, (*sample.picks[:2], *ranges), sample.values[kept])


def _tap_by_tap(problem: Problem, layer: Convolution, groups: int) -> Kernel:
    """Computes the pass by its definition, which needs no more memory than its operands."""
    narrow_size, wide_size = (
        (layer.in_size, layer.out_size) if layer.transposed else (layer.out_size, layer.in_size)
    )
    padding = [pad for pad in reversed(layer.padding) for _ in range(2)]
    unpadded: tuple[Any, ...] = (
        ...,
        *(slice(pad, pad + n) for pad, n in zip(layer.padding, wide_size, strict=True)),
    )

    def kernel(*operands: Tensor) -> Any:
        if problem.operator == CONVOLUTION:
            input, weight = operands[:2]
            channels = weight.shape[1] * groups if layer.transposed else len(weight)
            output = input.new_zeros(len(input), channels, *layer.out_size)
        else:
            output, input, weight = operands
        narrow, wide = (input, output) if layer.transposed else (output, input)
        y, x = (
            torch.unflatten(each, 1, (groups, -1)) for each in (narrow, torch.constant_pad_nd(wide, padding))
        )
        w = torch.unflatten(weight, 0, (groups, -1))
        gathers = (problem.operator == CONVOLUTION) != layer.transposed
        result = torch.zeros_like(w if problem.operator == WEIGHT_GRADIENT else y if gathers else x)
        for position in itertools.product(*map(range, layer.kernel)):
            axes = zip(position, layer.dilation, layer.stride, narrow_size, strict=True)
            tap: tuple[Any, ...] = (..., *position)
            reads: tuple[Any, ...] = (
                ...,
                *(slice(k * gap, k * gap + n * step, step) for k, gap, step, n in axes),
            )
            if problem.operator == WEIGHT_GRADIENT:
                result[tap] = (y.flatten(3) @ x[reads].flatten(3).mT).sum(0)
            elif gathers:
                result += (w[tap] @ x[reads].flatten(3)).view(y.shape)
            else:
                result[reads] += (w[tap].mT @ y.flatten(3)).view(*x.shape[:3], *narrow_size)
        if problem.operator != WEIGHT_GRADIENT:
            return (result if gathers else result[unpadded]).flatten(1, 2)
        return result.flatten(0, 1), output.flatten(2).sum((0, 2)) if problem.options.get("bias") else None

    return kernel
