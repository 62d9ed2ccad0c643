"""Plans batch, instance, group and RMS normalisation. PyTorch computes instance normalisation as the first."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.operators.problem import BATCH_NORM, BATCH_NORM_BACKWARD, FLOAT_DTYPES, Operand, Problem
from uncliff.operators.sizes import row_major, stored
from uncliff.pytorch.candidates.support.strides import channel_order
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import Launch, TooLargeError, counter, hidden, load_unit
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, blocks, power_of_two_above
from uncliff.pytorch.tensors import Kernel, dtype_named, with_strides

_CUDNN = "cudnn_batch_norm"
_LIBRARIES = ("miopen_batch_norm", _CUDNN)
_LIBRARY_GRADIENTS = tuple(f"{name}_backward" for name in _LIBRARIES)
BATCH_NORMS = (BATCH_NORM, BATCH_NORM_BACKWARD, *_LIBRARIES, *_LIBRARY_GRADIENTS)
GROUP_NORMS = ("native_group_norm", "native_group_norm_backward")
RMS_NORMS = ("_fused_rms_norm", "_fused_rms_norm_backward")

_TILE_ELEMENTS = 2048
_PLANE_CHANNELS, _ADJACENT_CHANNELS = 16, 64  # Of a tile, at most.
_PROGRAMS_PER_PROCESSOR = 8
_FEWEST_TILES = 4  # Of a split, over which the sum across threads is spread.
_THREAD_ELEMENTS = 16
_WIDEST_ROW = 8192  # The gradient of a wider one does not fit in a program's registers.


class _Tile(NamedTuple):
    channels: int
    positions: int
    channels_adjacent: bool = False
    unit: int = 1
    evaluates: bool = False


class _Rows(NamedTuple):
    width: int
    rows: int
    columns: int


@dataclass(frozen=True)
class _Norm:
    """A tensor as [sets, items, channels, positions]. A group of a set's channels shares its statistics."""

    input: Operand
    chip: Chip
    sets: int
    items: int
    channels: int
    positions: int
    members: int  # The channels in a group.
    tile: _Tile

    @staticmethod
    def of(input: Operand, chip: Chip, groups: int | None) -> _Norm | None:
        """Describes batch normalisation where there are no groups. Gives None for a layout of neither kind."""
        if input.dtype not in FLOAT_DTYPES or len(input.shape) < 2 or not input.elements:
            return None
        batch, channels, positions = *input.shape[:2], math.prod(input.shape[2:])
        sets, items, members = (batch, 1, channels // groups) if groups else (1, batch, 1)
        if channels > 1 and _lies_in_order(input, channel_order(len(input.shape), True)):
            across = min(_ADJACENT_CHANNELS, power_of_two_above(channels))
            tile = _Tile(across, _TILE_ELEMENTS // across, True, load_unit(input.dtype, channels))
            items, positions = 1, items * positions
        elif _lies_in_order(input, range(len(input.shape))):
            tile = _Tile(_PLANE_CHANNELS, _TILE_ELEMENTS // _PLANE_CHANNELS, False, load_unit(input.dtype))
        else:
            return None
        within_tile = tile.positions * channels if tile.channels_adjacent else tile.channels * positions
        norm = _Norm(input, chip, sets, items, channels, positions, members, tile)
        if max(within_tile, positions, norm.tiles, norm.partials) > MOST_INDICES:
            raise TooLargeError
        return norm

    @property
    def tiles(self) -> int:
        """Counts the tiles of one set and one block of channels."""
        return self.items * blocks(self.positions, self.tile.positions)

    @property
    def span(self) -> int:
        """Counts the tiles of a split. There are just enough splits to fill the device."""
        programs = self.sets * blocks(self.channels, self.tile.channels)
        wanted = blocks(_PROGRAMS_PER_PROCESSOR * self.chip.processors, programs)
        return max(_FEWEST_TILES, blocks(self.tiles, wanted))

    @property
    def splits(self) -> int:
        return blocks(self.tiles, self.span)

    @property
    def partials(self) -> int:
        return 3 * self.sets * self.channels * self.splits

    @property
    def groups(self) -> int:
        return self.sets * self.channels // self.members

    @property
    def group_elements(self) -> int:
        return self.items * self.members * self.positions

    def over_tiles(self, kernel: str, *numbers: float, evaluates: bool = False) -> Launch:
        programs = (self.sets, self.splits, blocks(self.channels, self.tile.channels))
        sizes = (
            hidden((self.channels, self.positions, self.span, self.members)),
            counter(programs),
            counter((self.items, self.tiles // self.items)),
        )
        tile = self.tile._replace(evaluates=evaluates)
        return Launch(f"norms.{kernel}", self.chip, math.prod(programs), (*sizes, *numbers), tile, warps=4)

    def over_partials(self, kernel: str, programs: int, *numbers: object) -> Launch:
        return Launch(f"norms.{kernel}", self.chip, programs, numbers, _Tile(1, self.chip.wave), warps=1)


def _lies_in_order(operand: Operand, order: Sequence[int]) -> bool:
    dense = stored(operand.dtype, operand.shape, order)
    return all(
        n == 1 or a == b for n, a, b in zip(operand.shape, operand.strides, dense.strides, strict=True)
    )


def _shared_dtype(input: Operand, vectors: Sequence[Operand | None], shape: tuple[int, ...]) -> str | None:
    """Gives the dtype of parameters or statistics, or None unless they are contiguous and stock would take them."""
    given = [each for each in vectors if each]
    dtype = given[0].dtype if given else input.dtype
    alike = all(
        (each.dtype, each.shape) == (dtype, shape) and _lies_in_order(each, range(len(shape)))
        for each in given
    )
    return dtype if alike and dtype in (input.dtype, "float32") else None


def _forward(norm: _Norm, saved: Operand, epsilon: float, momentum: float) -> Kernel:
    sums, apply = norm.over_tiles("uncliff_norm_sums"), norm.over_tiles("uncliff_norm_apply", epsilon)
    entries = hidden([norm.members * norm.splits])
    join = norm.over_partials("uncliff_norm_statistics", norm.groups, entries, epsilon, momentum)
    size, image, dtype = norm.partials, norm.input, dtype_named(saved.dtype)

    def kernel(input: Tensor, weight: Any, bias: Any, *running: Tensor | None) -> tuple[Tensor, ...]:
        partials = input.new_empty(size, dtype=torch.float32)
        sums(input, None, None, partials)
        exact = [partials.new_empty(saved.shape) for _ in range(2)]
        rounded = [] if dtype == torch.float32 else [input.new_empty(saved.shape) for _ in range(2)]
        join(partials, *exact, *(rounded or (None, None)), *(running or (None, None)))
        output = input.new_empty_strided(image.shape, image.strides)
        apply(input, None, output, *exact, weight, bias, None, None, None)
        return output, *(rounded or exact)

    return kernel


def _evaluation(norm: _Norm, epsilon: float, *, saves: bool) -> Kernel:
    apply, image = norm.over_tiles("uncliff_norm_apply", epsilon, evaluates=True), norm.input

    def kernel(input: Tensor, weight: Any, bias: Any, *running: Tensor) -> tuple[Tensor, ...]:
        output = input.new_empty_strided(image.shape, image.strides)
        saved = [input.new_empty(norm.channels * saves, dtype=torch.float32) for _ in range(2)]
        apply(input, None, output, *running, weight, bias, None, *(saved if saves else (None, None)))
        return output, *saved

    return kernel


def _backward(norm: _Norm, *, of_input: bool) -> Kernel:
    sums, apply = norm.over_tiles("uncliff_norm_sums"), norm.over_tiles("uncliff_norm_apply", 0.0)
    numbers = hidden((norm.sets, norm.channels, norm.splits, norm.members)), float(norm.group_elements)
    join = norm.over_partials("uncliff_norm_gradient_sums", max(norm.groups, norm.channels), *numbers)
    size, groups, image = norm.partials, norm.groups, norm.input

    def kernel(gradient: Tensor, input: Tensor, means: Tensor, scales: Tensor, weight: Tensor | None) -> Any:
        gradient, partials = with_strides(gradient, image.strides), input.new_empty(size, dtype=torch.float32)
        sums(input, gradient, means, partials)
        terms = partials.new_empty(2 * groups)
        of_parameters = [None if weight is None else weight.new_empty(norm.channels) for _ in range(2)]
        join(partials, scales, weight, terms, *of_parameters)
        result = input.new_empty_strided(image.shape, image.strides) if of_input else None
        if of_input:
            apply(input, gradient, result, means, scales, weight, None, terms, None, None)
        return result, *of_parameters

    return kernel


def _is_gradient_of(gradient: Operand, input: Operand) -> bool:
    return (gradient.dtype, gradient.shape) == (input.dtype, input.shape)


def batch_norm_kernel(problem: Problem, chip: Chip) -> Kernel | None:
    """Serves PyTorch's, MIOpen's and cuDNN's operators, which all save the mean and the inverse deviation."""
    native = problem.operator in (BATCH_NORM, BATCH_NORM_BACKWARD)
    input = problem.operand(problem.operator == BATCH_NORM_BACKWARD)
    if (norm := _Norm.of(input, chip, None)) is None:
        return None
    backward = problem.operator in (BATCH_NORM_BACKWARD, *_LIBRARY_GRADIENTS)
    vectors = problem.operands[2:5] if backward else problem.operands[1:5]
    dtype = _shared_dtype(input, vectors, (norm.channels,))
    if dtype is None or not (native or (dtype == "float32" and vectors[0])):
        return None
    return _batch_gradients(problem, norm) if backward else _batch_forward(problem, norm)


def _batch_forward(problem: Problem, norm: _Norm) -> Kernel | None:
    native, options, running = problem.operator == BATCH_NORM, problem.options, problem.operands[3:]
    epsilon, training = options["eps" if native else "epsilon"], options["training"]
    momentum = options["momentum" if native else "exponential_average_factor"]
    if not isinstance(epsilon, float) or not isinstance(momentum, float) or any(running) != all(running):
        return None
    if (norm.group_elements == 1 if training else not all(running)) or not (native or problem.operands[2]):
        return None
    saved = row_major("float32", (norm.channels,))
    kernel = (
        _forward(norm, saved, epsilon, momentum) if training else _evaluation(norm, epsilon, saves=native)
    )
    return _with_empty_reserve(kernel, problem) if problem.operator == _CUDNN else kernel


def _with_empty_reserve(kernel: Kernel, problem: Problem) -> Kernel | None:
    """Adds cuDNN's fourth result. Where its backward pass wants something in there, only cuDNN can fill it."""
    reserve_bytes = getattr(torch._C, "_get_cudnn_batch_norm_reserve_space_size", None)
    if reserve_bytes is None and problem.options["training"]:
        return None
    stock = functools.cache(lambda: stock_kernel(problem))

    def run(input: Tensor, *others: Tensor | None) -> Any:
        if problem.options["training"] and reserve_bytes and reserve_bytes(input, True):
            return stock()(input, *others)
        return *kernel(input, *others), input.new_empty(0, dtype=torch.uint8)

    return run


def _batch_gradients(problem: Problem, norm: _Norm) -> Kernel | None:
    native, saved = problem.operator == BATCH_NORM_BACKWARD, problem.operands[5:7]
    wanted = problem.numbers("output_mask") if native else (True, True, True)
    if not all(saved) or _shared_dtype(norm.input, saved, (norm.channels,)) != "float32":
        return None
    if not _is_gradient_of(*map(problem.operand, (0, 1))) or (native and not problem.options["train"]):
        return None
    if any(wanted[1:]) and not problem.operands[2]:
        return None
    gradients = _backward(norm, of_input=bool(wanted[0]))

    def kernel(first: Tensor, second: Tensor, weight: Tensor | None, *others: Any) -> Any:
        result, *rest = gradients(*((first, second) if native else (second, first)), *others[2:4], weight)
        # For a missing weight, stock's channels-last kernel gives empty tensors.
        return result, *(others[2].new_empty(0) if each is None else each for each in rest)

    return kernel


def group_norm_kernel(problem: Problem, chip: Chip) -> Kernel | None:
    backward, groups = problem.operator == GROUP_NORMS[1], problem.number("group")
    input, options = problem.operand(backward), problem.options
    if len(input.shape) < 2 or groups < 1 or input.shape[1] % groups:
        return None
    norm = _Norm.of(input, chip, groups)
    sizes = options["N"], options["C"], options["HxW"]
    if norm is None or sizes != (norm.sets, norm.channels, norm.positions):
        return None
    # A GPU's kernel takes parameters of the input's dtype only, and saves its statistics in that.
    if _shared_dtype(input, problem.operands[4 if backward else 1 :], (norm.channels,)) != input.dtype:
        return None
    saved = row_major(input.dtype, (norm.sets, groups))
    if not backward:
        return _forward(norm, saved, options["eps"], 0.0) if isinstance(options["eps"], float) else None
    wanted = problem.numbers("output_mask")
    lacks_weight = any(wanted[1:]) and not problem.operands[4]
    if lacks_weight or not _shared_dtype(input, problem.operands[2:4], saved.shape):
        return None
    return _backward(norm, of_input=bool(wanted[0])) if _is_gradient_of(problem.operand(0), input) else None


def rms_norm_kernel(problem: Problem, chip: Chip) -> Kernel | None:
    """Has a kernel of its own, since its rows are short and each of their elements has a weight."""
    backward, normalized = problem.operator == RMS_NORMS[1], problem.numbers("normalized_shape")
    input, width = problem.operand(backward), math.prod(normalized)
    if input.dtype not in FLOAT_DTYPES or not input.elements or not normalized or width > _WIDEST_ROW:
        return None
    if input.shape[-len(normalized) :] != normalized or not _is_gradient_of(problem.operand(0), input):
        return None
    rows, columns = input.elements // width, power_of_two_above(width)
    saved = (*input.shape[: -len(normalized)], *[1] * len(normalized))
    epsilon = torch.finfo(torch.float32).eps if problem.options.get("eps") is None else problem.options["eps"]
    weight_dtype = _shared_dtype(input, problem.operands[-1:], normalized)
    if weight_dtype != input.dtype or not isinstance(epsilon, float):
        return None
    if rows > MOST_INDICES or (backward and _shared_dtype(input, problem.operands[2:3], saved) != "float32"):
        return None
    tile = _Rows(width, max(1, _TILE_ELEMENTS // columns), columns)
    threads = tile.rows * columns // _THREAD_ELEMENTS
    of_weight = backward and bool(problem.numbers("output_mask")[1] and problem.operands[-1])
    # Each program leaves a partial gradient of the weight, so then there are few.
    wanted = _PROGRAMS_PER_PROCESSOR * chip.processors * _TILE_ELEMENTS // (tile.rows * columns)
    span = tile.rows * (blocks(blocks(rows, tile.rows), wanted) if of_weight else 1)
    numbers = (hidden((rows, span)), epsilon)
    launch = Launch("norms.uncliff_rms_norm", chip, blocks(rows, span), numbers, tile, threads // chip.wave)

    def forward(input: Tensor, weight: Tensor | None) -> Any:
        output, scales = input.new_empty(input.shape), input.new_empty(saved, dtype=torch.float32)
        launch(input.contiguous(), None, output, scales, weight, None)
        return output, scales

    def gradients(gradient: Tensor, input: Tensor, scales: Tensor, weight: Tensor | None) -> Any:
        result = input.new_empty(input.shape)
        partials = scales.new_empty((launch.programs, *normalized)) if of_weight else None
        launch(input.contiguous(), gradient.contiguous(), result, scales, weight, partials)
        return result, None if partials is None else partials.sum(0).to(input.dtype)

    return gradients if backward else forward
