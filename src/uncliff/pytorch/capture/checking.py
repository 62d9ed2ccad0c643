"""Computes each planned call both ways on the script's real inputs, and goes on with stock's result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncliff.errors import tolerate
from uncliff.inprocess.events import Checked
from uncliff.model.plan import PlanEntry
from uncliff.operators.lookup import family_of
from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import Problem
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.hooks.observer import unobserved
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import below_autograd, writes_in_place
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.tensors import Kernel, TensorOperands, as_tuple

# A relative difference that needs no reference to explain it.
_ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
_LOWERED_ROUNDING = 5e-2
_WIDER = {torch.float32: torch.float64, torch.float16: torch.float32, torch.bfloat16: torch.float32}
_TIMES_STOCKS_ERROR = 8.0
_LEAST_SCALE = 0.1  # Of a call's largest result. A smaller one, such as a bias's gradient, may be all noise.
_LARGEST_ORDINARY = 1e15  # Beyond it are masks, whose squares would overflow.


class CallChecks:
    """A dispatch policy that reports each entry's worst call so far, and the first that fails."""

    def __init__(
        self, planned: PlannedKernels, report: Callable[[Checked], None], *, may_draw: bool = True
    ) -> None:
        """Prepares the checks. Without `may_draw` the random state is never put back: another thread may use it."""
        self._planned, self._report, self._may_draw = planned, report, may_draw
        self._worst: dict[int, Checked] = {}

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        planned, entry = self._planned.kernel_for(problem, stock), self._planned.entry_for(problem)
        if planned is None or entry is None:
            return None
        kernel, number = stock(), self._planned.entries.index(entry)
        written = schema_of(problem.operator).written(problem.options) if writes_in_place(problem) else []

        def both_ways(*operands: Tensor | None) -> Any:
            worst = self._worst.get(number)
            if is_capturing() or (worst and not worst.passed):
                return kernel(*operands)
            keeping = _keeping_random_state(problem) if self._may_draw else contextlib.nullcontext()
            with unobserved(), torch.no_grad(), keeping:
                before = _with_copies(operands, written)
                ours = as_tuple(planned(*_with_copies(before, written)))
            result = kernel(*operands)
            with unobserved(), torch.no_grad(), below_autograd():
                found = _judge(number, entry, problem, before, ours, as_tuple(result))
            if not (worst and found.passed) or (found.difference or 0.0) > (worst.difference or 0.0):
                self._worst[number] = found
                self._report(found)
            return result

        return both_ways


def _keeping_random_state(problem: Problem) -> contextlib.AbstractContextManager[object]:
    if not (family_of(problem.operator).random or problem.operator in COMPOSITE_OPERATORS):
        return contextlib.nullcontext()
    cards = [torch.device(problem.device)] if problem.device_type == "cuda" else []
    forked: contextlib.AbstractContextManager[object] = torch.random.fork_rng(cards)
    return forked


def _with_copies(operands: TensorOperands, written: list[int]) -> TensorOperands:
    """Copies what a call may write to. Batch normalisation does not declare its running statistics."""
    return tuple(
        each.new_empty_strided(each.shape, each.stride()).copy_(each)
        if each is not None and (place in written or each.stride() == (1,))
        else each
        for place, each in enumerate(operands)
    )


def _judge(
    number: int,
    entry: PlanEntry,
    problem: Problem,
    operands: TensorOperands,
    ours: TensorOperands,
    stock: TensorOperands,
) -> Checked:
    """Passes a call that is within rounding of stock, or about as near as stock to a more precise result."""
    difference = relative_difference(ours, stock)
    if not math.isfinite(difference):
        return Checked(number, False, None)
    dtypes = [each.dtype for each in (*operands, *stock) if each is not None]
    rounding = max((_ROUNDING.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    if difference <= (_LOWERED_ROUNDING if entry.lowers_precision else rounding):
        return Checked(number, True, difference)
    # Stock's own distance from this shows how much the call's inputs amplify rounding.
    with tolerate(RuntimeError, TypeError):
        wider = (each if each is None else each.to(_WIDER.get(each.dtype, each.dtype)) for each in operands)
        precise = as_tuple(stock_kernel(problem)(*wider))
        if math.isfinite(stock_error := relative_difference(stock, precise)):
            passed = relative_difference(ours, precise) <= max(_TIMES_STOCKS_ERROR * stock_error, rounding)
            return Checked(number, passed, difference, stock_error)
    return Checked(number, difference <= _TIMES_STOCKS_ERROR * rounding, difference)


def relative_difference(results: TensorOperands, references: TensorOperands) -> float:
    """Gives the largest relative distance. It is infinite if integers, NaNs or infinities differ."""
    measures = []
    for result, reference in zip(results, references, strict=False):
        if result is None or reference is None or not reference.numel() or result.shape != reference.shape:
            continue
        if not reference.is_floating_point():
            if not torch.equal(result, reference):
                return math.inf
            continue
        dtype = torch.promote_types(reference.dtype, torch.float32)
        result, reference = result.to(dtype), reference.to(dtype)
        norms = [float(torch.linalg.vector_norm(each)) for each in (result - reference, reference)]
        if all(each < _LARGEST_ORDINARY for each in norms):  # The usual case needs few passes over memory.
            measures.append([each / math.sqrt(reference.numel()) for each in norms])
            continue
        ordinary = reference.abs() < _LARGEST_ORDINARY
        if not torch.equal(result.isfinite(), reference.isfinite()):
            return math.inf
        measures.append(
            [
                float(each.where(ordinary, 0).square().mean().sqrt())
                for each in (result - reference, reference)
            ]
        )
    least = max(_LEAST_SCALE * max((size for _, size in measures), default=0.0), 1e-30)
    return max((distance / max(size, least) for distance, size in measures), default=0.0)
