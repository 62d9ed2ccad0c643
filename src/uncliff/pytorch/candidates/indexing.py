"""Runs gathers, scatters, reductions, scans and selection rewritten in plain PyTorch, for any device."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.errors import raise_if_interruption
from uncliff.operators import family
from uncliff.operators.problem import FLOAT_DTYPES, Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.support.addressing import INDEX_DTYPES, by_slices, by_subscripts
from uncliff.pytorch.candidates.support.axes import axis_of
from uncliff.pytorch.candidates.support.limits import workspace_bytes
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.tensors import Kernel

_SCAN_BLOCK = 256
_SHORTEST_SELECTED_BLOCK = 8
_MOST_COMPARISONS = 8


def _is_ordinary(problem: Problem) -> bool:
    sizes = [each.elements for each in problem.operands if each]
    return problem.dtype in FLOAT_DTYPES and all(0 < size < 2**31 for size in sizes)


def _checked(index: Tensor, limit: int, *, wraps: bool) -> Tensor | None:
    """Gives the index flat and counted from the front. A bad one gives None, or trips a GPU's own assertion."""
    allowed = torch.arange(limit, device=index.device)
    try:
        return allowed[index.reshape(-1)] if wraps else allowed.index_select(0, index.reshape(-1))
    except (IndexError, RuntimeError) as error:
        raise_if_interruption(error)
        return None


def _select_slices(problem: Problem) -> Kernel | None:
    addressing = by_subscripts(problem.operand(0), problem.operands[1:])
    if not _is_ordinary(problem) or addressing is None or len(addressing.indices) > 1:
        return None
    (place, axis, _), stock = addressing.indices[0], stock_kernel(problem)

    def kernel(*operands: Any) -> Any:
        index = _checked(operands[place], operands[0].shape[axis], wraps=True)
        return (
            stock(*operands)
            if index is None
            else operands[0].index_select(axis, index).reshape(addressing.shape)
        )

    return kernel


def _segment_sums(problem: Problem) -> Kernel | None:
    """Adds rows to a table through an embedding's gradient, which sums each row's terms in parallel and in order."""
    table, index, source = problem.operand(0), problem.operands[1], problem.operands[-1]
    options, subscripted = problem.options, problem.operator in ("index_put", "index_put_")
    if not _is_ordinary(problem) or len(problem.operands) != 3 or not index or not source or not table.shape:
        return None
    shape = (*index.shape, *table.shape[1:])
    if subscripted:
        adds_rows = options["accumulate"] and source.shape == shape[max(0, len(shape) - len(source.shape)) :]
    else:
        adds_rows = (
            axis_of(problem) == 0 and options["alpha"] == 1 and by_slices(problem) and source.shape == shape
        )
    if (
        not adds_rows
        or index.dtype not in INDEX_DTYPES
        or source.dtype != table.dtype
        or math.prod(shape) >= 2**31
    ):
        return None
    rows, in_place, stock = table.shape[0], family.in_place(problem.operator), stock_kernel(problem)

    def kernel(table: Tensor, index: Tensor, source: Tensor) -> Any:
        if (flat := _checked(index, rows, wraps=subscripted)) is None:
            return stock(table, index, source)
        terms = source.float().expand(shape).reshape(len(flat), -1)
        sums = torch.ops.aten.embedding_dense_backward(terms, flat, rows, -1, False).view(table.shape)
        # Only -0 leaves every value as it was, and the sums start from 0.
        untouched = torch.ones(rows, dtype=torch.bool, device=flat.device).index_fill_(0, flat, False)
        sums.masked_fill_(untouched.view(-1, *[1] * (table.dim() - 1)), -0.0)
        return table.add_(sums) if in_place else sums.add_(table).to(table.dtype)

    return kernel


def _extreme_then_position(problem: Problem) -> Kernel | None:
    """Finds the extreme, and then its first position as the greatest of a countdown. Both vectorise on any axis."""
    if not _is_ordinary(problem) or (axis := axis_of(problem)) is None:
        return None
    shape, keep = problem.operand(0).shape, problem.options["keepdim"]
    length, extreme = shape[axis], torch.amax if problem.operator in ("argmax", "max.dim") else torch.amin
    dtype = torch.uint8 if length < 2**8 else torch.int16 if length < 2**15 else torch.int32
    only_positions = problem.operator in ("argmax", "argmin")

    def kernel(input: Tensor) -> Any:
        countdown = torch.arange(length, 0, -1, device=input.device).to(dtype)
        reached = (input == extreme(input, axis, keepdim=True)).logical_or_(input.isnan()).view(torch.uint8)
        remaining = (reached * countdown.view(-1, *[1] * (len(shape) - axis - 1))).amax(axis, keepdim=True)
        positions = remaining.neg_().add_(length).long()
        results = [positions] if only_positions else [input.gather(axis, positions), positions]
        results = results if keep else [each.squeeze(axis) for each in results]
        return tuple(results) if len(results) > 1 else results[0]

    return kernel


def _blocked_cumsum(problem: Problem) -> Kernel | None:
    """Scans blocks side by side, and adds to each the total of those before it."""
    if (
        not _is_ordinary(problem)
        or (axis := axis_of(problem)) is None
        or problem.options["dtype"] not in (None, problem.dtype)
    ):
        return None
    input = problem.operand(0)
    length, wide = (
        input.shape[axis],
        torch.float64 if problem.device_type == "cpu" else torch.float32,
    )  # As in stock.
    blocks = workspace_bytes(problem) // (2 * wide.itemsize * _SCAN_BLOCK * (input.elements // length))
    if length < 4 * _SCAN_BLOCK or not blocks:
        return None
    whole = length - length % _SCAN_BLOCK
    starts = sorted({*range(0, whole, blocks * _SCAN_BLOCK), whole, length})

    def kernel(input: Tensor) -> Tensor:
        result, carried = torch.empty_like(input, memory_format=torch.contiguous_format), None
        for start, end in itertools.pairwise(starts):
            piece = input.narrow(axis, start, end - start).unflatten(
                axis, (-1, min(_SCAN_BLOCK, end - start))
            )
            scanned = piece.cumsum(axis + 1, dtype=wide)
            totals = scanned.narrow(axis + 1, -1, 1)
            first = torch.zeros_like(totals.narrow(axis, 0, 1)) if carried is None else carried
            before = torch.cat([first, totals], axis).cumsum(axis)
            scanned.add_(before.narrow(axis, 0, totals.shape[axis]))
            carried = before.narrow(axis, -1, 1)
            result.narrow(axis, start, end - start).copy_(scanned.flatten(axis, axis + 1))
        return result

    return kernel


def _two_stage_topk(problem: Problem) -> Kernel | None:
    """Looks only in the k + 1 groups with the best extremes. Stock redoes the lines that have ties."""
    options = problem.options
    if not _is_ordinary(problem) or (axis := axis_of(problem)) is None or not options["sorted"]:
        return None
    k, length, largest = options["k"], problem.operand(0).shape[axis], bool(options["largest"])
    if not isinstance(k, int) or k < 1 or (size := math.isqrt(length // (k + 1))) < _SHORTEST_SELECTED_BLOCK:
        return None
    groups, extreme = length // size, torch.amax if largest else torch.amin
    stock, stock_on_rows = (
        stock_kernel(problem),
        stock_kernel(replace(problem, options=options | {"dim": -1})),
    )

    def kernel(input: Tensor) -> Any:
        if is_capturing():  # A graph cannot branch on a value.
            return stock(input)
        lines, every = input.movedim(axis, -1), torch.arange(length, device=input.device)
        extremes = extreme(lines[..., : size * groups].unflatten(-1, (size, groups)), -2)
        best = extremes.topk(k + 1, largest=largest, sorted=False).indices
        members = (best[..., None] + every[: size * groups : groups]).flatten(-2)
        members = torch.cat([members, every[size * groups :].expand(*members.shape[:-1], -1)], -1)
        values, chosen = lines.gather(-1, members).topk(k + 1, largest=largest)
        falls = values[..., :-1] > values[..., 1:] if largest else values[..., :-1] < values[..., 1:]
        # A NaN hides the other members of its group from a minimum.
        tied = ~falls.all(-1) | extremes.isnan().any(-1)
        values, positions = values[..., :k], members.gather(-1, chosen[..., :k])
        if tied.any():
            if not input.is_cpu:  # There the order of ties may depend on the number of lines.
                return stock(input)
            values[tied], positions[tied] = stock_on_rows(lines[tied])
        return values.movedim(-1, axis).contiguous(), positions.movedim(-1, axis).contiguous()

    return kernel


def _lacks_native_kernel(problem: Problem) -> bool:
    """Tells whether no native kernel can serve.

    Native kernels beat these, the more so in a real step, where a large result's pages are fresh.
    """
    return problem.device_type != "cpu" or library.unavailable_reason() is not None


def _is_across_lines(problem: Problem) -> bool:
    axis = axis_of(problem)
    return _lacks_native_kernel(problem) and axis is not None and problem.operand(0).strides[axis] > 1


def _few_comparisons(problem: Problem) -> Kernel | None:
    """Tests membership in a handful of numbers, as `generate` does to find its end tokens in a vocabulary."""
    values, members = problem.operand(0), problem.operand(1)
    if values.dtype not in (*INDEX_DTYPES, *FLOAT_DTYPES) or members.dtype != values.dtype:
        return None
    if not 0 < members.elements <= _MOST_COMPARISONS:
        return None

    def kernel(values: Tensor, members: Tensor) -> Tensor:
        found = functools.reduce(Tensor.logical_or_, map(values.eq, members.reshape(-1).unbind()))
        return found.logical_not_() if problem.options["invert"] else found

    return kernel


_rewrite = functools.partial(Candidate, promising=_lacks_native_kernel)


CANDIDATES = (
    _rewrite(
        name="index-select",
        title="whole slices selected at once",
        reason="a subscript works out an address for each element",
        operators=("index.Tensor",),
        build=_select_slices,
    ),
    _rewrite(
        name="segment-sum",
        title="a sum for each row",
        reason="values for the same row are added one after another, or atomically",
        operators=("index_put", "index_put_", "index_add", "index_add_"),
        build=_segment_sums,
    ),
    _rewrite(
        name="extreme-then-position",
        title="the extreme first, and then its position",
        reason="PyTorch tracks positions along this axis one element at a time",
        operators=("argmax", "argmin", "max.dim", "min.dim"),
        build=_extreme_then_position,
        promising=_is_across_lines,
    ),
    _rewrite(
        name="blocked-scan",
        title="a scan in blocks",
        reason="PyTorch follows each line from end to end, and these lines are few and long",
        operators=("cumsum",),
        build=_blocked_cumsum,
    ),
    _rewrite(
        name="two-stage-topk",
        title="the best groups first, and then their best values",
        reason="PyTorch ranks far more values than could be among the best",
        operators=("topk",),
        build=_two_stage_topk,
        waits_for_device=True,
    ),
    Candidate(
        name="few-comparisons",
        title="one comparison for each member",
        reason="PyTorch looks for each value among the members one at a time",
        operators=("isin.Tensor_Tensor",),
        build=_few_comparisons,
        also_in_float32=False,
    ),
)
