"""Plans additions at indices, as sums over the sorted indices. They are the gradients of every kind of indexing."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.operators.family import in_place
from uncliff.operators.problem import FLOAT_DTYPES, Operand, Problem
from uncliff.operators.sizes import is_dense, row_major
from uncliff.pytorch.candidates.support.addressing import (
    Addressing,
    by_elements,
    by_slices,
    by_subscripts,
    strides_in_table,
)
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import Launch, TooLargeError, counter, hidden
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, blocks
from uncliff.pytorch.tensors import Kernel

_EMBEDDING = "embedding_dense_backward"
_SUBSCRIPTS = ("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put")
_SLICES, _ELEMENTS = ("index_add", "index_add_"), ("scatter_add", "scatter_add_")
SCATTERS = (_EMBEDDING, *_SUBSCRIPTS, *_SLICES, *_ELEMENTS)

_MOST_SUBSCRIPTS = 4


class _Keys(NamedTuple):
    wraps: bool
    threads: int = 256


class _Sums(NamedTuple):
    threads: int = 128
    unit: int = 4
    depth: int = 32  # The rows of a chunk.
    batch: int = 4  # The rows that a thread loads at a time.


def scatter_kernel(problem: Problem, chip: Chip) -> Kernel | None:
    if problem.dtype not in FLOAT_DTYPES or not all(each.elements for each in problem.operands if each):
        return None
    if problem.operator == _EMBEDDING:
        return _embedding_gradient(problem, chip)
    name, target, alpha = problem.operator, problem.operand(0), problem.options.get("alpha", 1)
    addressing, writes_target = _addressing(problem), in_place(name)
    if addressing is None or not isinstance(alpha, int | float):
        return None
    keeps_layout = writes_target or name in _SUBSCRIPTS
    table = target if keeps_layout else row_major(target.dtype, target.shape)
    if not is_dense(table):
        return None
    add, shape = _adder(problem, chip, table, addressing, float(alpha)), addressing.shape
    places, used = [each.operand for each in addressing.indices], tuple(map(slice, shape))

    def kernel(*tensors: Any) -> Tensor:
        result: Tensor = tensors[0]
        if not writes_target:
            result = result.new_empty_strided(table.shape, table.strides).copy_(result)
        values = tensors[-1][used] if name in _ELEMENTS else tensors[-1].expand(shape)
        add(result, values, *(tensors[place] for place in places))
        return result

    return kernel


def _addressing(problem: Problem) -> Addressing | None:
    """Gives None for a call that adds nothing, or that stock would refuse."""
    name, values = problem.operator, problem.operands[-1]
    if values is None or values.dtype != problem.dtype:
        return None
    if name in _SLICES:
        found = by_slices(problem)
        return found if found and found.shape == values.shape else None
    if name in _ELEMENTS:
        found = by_elements(problem)
        if found is None or len(found.shape) != len(values.shape):
            return None
        return found if all(a <= b for a, b in zip(found.shape, values.shape, strict=True)) else None
    found = (
        by_subscripts(problem.operand(0), problem.operands[1:-1]) if problem.options["accumulate"] else None
    )
    if found is None or len(found.indices) > _MOST_SUBSCRIPTS or len(values.shape) > len(found.shape):
        return None
    sizes = zip(reversed(values.shape), reversed(found.shape), strict=False)
    return found if all(given in (1, wanted) for given, wanted in sizes) else None


def _embedding_gradient(problem: Problem, chip: Chip) -> Kernel | None:
    gradient, rows = problem.operand(0), problem.number("num_weights")
    if problem.options["scale_grad_by_freq"] or rows < 1 or not gradient.shape:
        return None
    table = row_major(gradient.dtype, (rows, gradient.shape[-1]))
    addressing = by_subscripts(table, problem.operands[1:])
    if addressing is None or addressing.shape != gradient.shape:
        return None
    add = _adder(problem, chip, table, addressing._replace(wraps=False), 1.0, problem.number("padding_idx"))

    def kernel(gradient: Tensor, indices: Tensor) -> Tensor:
        result = gradient.new_zeros(table.shape)
        add(result, gradient, indices)
        return result

    return kernel


def _adder(
    problem: Problem, chip: Chip, table: Operand, addressing: Addressing, alpha: float, skipped: int = -1
) -> Kernel:
    """Plans a function of the table, the values and the indices, which adds to the table in place."""
    spans = [problem.operand(each.operand).span for each in addressing.indices]
    if max(table.span, 2 * math.prod(addressing.shape), *spans) > MOST_INDICES:
        raise TooLargeError
    strides = strides_in_table(addressing, table)
    extents, width = _rows_and_width(addressing, strides)
    numbers = tuple(
        hidden((*each.strides, table.shape[each.axis], table.strides[each.axis], skipped))
        for each in addressing.indices
    )
    rows, constants = math.prod(extents), _Keys(addressing.wraps)
    find_keys = Launch(
        "gradients.uncliff_scatter_keys",
        chip,
        blocks(rows, constants.threads),
        (counter(extents), hidden(strides), numbers),
        constants,
        constants.threads // chip.wave,
    )
    moves = [stride for size, stride in zip(extents, strides, strict=True) if size > 1]
    moves += [table.strides[each.axis] for each in addressing.indices]
    stages = _stages(chip, rows, width, math.gcd(width, *moves), alpha)
    absent = [None] * (_MOST_SUBSCRIPTS - len(addressing.indices))

    def add(table: Tensor, values: Tensor, *indices: Tensor) -> None:
        keys = table.new_empty(rows, dtype=torch.int32)
        find_keys(keys, *indices, *absent)
        order: Tensor | None
        keys, order = keys.sort(stable=True)
        # A bad index has the key 0. As in stock's kernels, the GPU raises the error, and the host does not wait.
        torch._assert_async(keys[0], "an index is out of bounds")
        values = values.contiguous()
        for launch, count in stages:
            left, left_keys = table.new_empty(count * width, dtype=torch.float32), keys.new_empty(count)
            launch(table, values, keys, order, left, left_keys)
            values, keys, order = left, left_keys, None

    return add


def _rows_and_width(addressing: Addressing, strides: tuple[int, ...]) -> tuple[list[int], int]:
    """Takes as a row the last axes of the values that share one index and are adjacent in the table."""
    extents, width = list(addressing.shape), 1
    for axis in reversed(range(len(extents))):
        indexed = any(each.strides[axis] for each in addressing.indices)
        if extents[axis] > 1 and (indexed or strides[axis] != width):
            break
        width, extents[axis] = width * extents[axis], 1
    return extents, width


def _stages(chip: Chip, rows: int, width: int, alignment: int, alpha: float) -> list[tuple[Launch, int]]:
    """Gives each launch, and the rows that it leaves. There are always two, so that the first call compiles both."""
    sums = _Sums()
    unit = 1 if alignment % sums.unit else sums.unit
    stages: list[tuple[Launch, int]] = []
    while True:
        chunks = blocks(rows, sums.depth)
        finishes = bool(stages) and chunks == 1
        numbers = (hidden((rows, width, unit, finishes)), counter((chunks, width // unit)), alpha)
        programs, rows = blocks(chunks * width // unit, sums.threads), 2 * chunks
        launch = Launch(
            "gradients.uncliff_scatter_sums", chip, programs, numbers, sums, sums.threads // chip.wave
        )
        stages.append((launch, rows))
        if finishes:
            return stages
