"""Checks what a would-be winner must get right, beyond a small error on ordinary values."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uncliff.operators.family import spellings
from uncliff.operators.lookup import family_of, pass_of
from uncliff.operators.problem import Problem
from uncliff.operators.sizes import index_limits
from uncliff.pytorch.racing.operands import copy_of, hard_operands, with_own_targets
from uncliff.pytorch.racing.reference import SUMS_OF_PRODUCTS, Reference
from uncliff.pytorch.racing.saved import saved_places
from uncliff.pytorch.tensors import Kernel, TensorOperands, as_tuple, dtype_name
from uncliff.race.hard_data import ALL_ROUNDS, FINITE_ROUNDS, Array, Pattern, within_bound
from uncliff.race.winner import Inaccurate

_NUDGES = 5
_UNCHECKED_BY_STOCK = ("_unsafe_index", "_unsafe_index_put")


@dataclass(frozen=True)
class Checks:
    """Compares a kernel with float64 and with stock. Each check raises Inaccurate, and says what it found."""

    problem: Problem
    operands: TensorOperands
    kernel: Kernel
    stock: Kernel
    reference_of: Callable[[Problem, TensorOperands], Reference] = Reference

    def run_all(self) -> None:
        if family_of(self.problem.operator).random:  # Its reference is stock's own draw.
            return
        if self.problem.operator in SUMS_OF_PRODUCTS:
            # Stock's own libraries differ on infinity times zero, and on whether they repeat.
            self.on_hard_data(FINITE_ROUNDS)
            return
        self.elements_are_right(self.operands, "ordinary values")
        self.repeats()
        self.on_hard_data(ALL_ROUNDS)
        self.on_bad_indices()

    def on_hard_data(self, rounds: Mapping[str, Sequence[Pattern]]) -> None:
        for name, patterns in rounds.items():
            self.elements_are_right(hard_operands(self.problem, self.operands, patterns), name)

    def elements_are_right(self, operands: TensorOperands, data: str) -> None:
        """Holds integers to stock's, and each other element to a bound from its own inputs."""
        results = self._run(self.kernel, operands)
        stocks = functools.cache(lambda: self._run(self.stock, operands))
        _require_equal_integers(results, stocks, data)
        reference = self.reference_of(self.problem, operands)
        movements = itertools.tee(self._movements(operands, reference), len(reference.samples))
        for index, sample in enumerate(reference.samples):
            if sample is None or (result := results[index]) is None:
                continue
            actual, exact, dtype = sample.of(result), sample.array, dtype_name(result.dtype)
            terms = abs(exact) if sample.terms is None else sample.terms.numpy()
            # The rest is needed only where terms cancel, so it is computed only then.
            if within_bound(actual, exact, terms, dtype):
                continue
            for movement in movements[index]:
                terms = terms.clip(movement[index])
                if within_bound(actual, exact, terms, dtype):
                    break
            else:
                if not within_bound(actual, exact, terms, dtype, sample.of(stocks()[index])):
                    raise Inaccurate(f"on {data}, some results are further off than their own inputs allow")

    def _movements(self, operands: TensorOperands, reference: Reference) -> Iterator[dict[int, Array]]:
        """Estimates the terms of each result's elements by how far they move when every input moves a little."""
        floats = [each for each in operands if each is not None and each.is_floating_point()]
        step = max((max(2.0**-16, 2 * torch.finfo(each.dtype).eps) for each in floats), default=1.0)
        generator = torch.Generator().manual_seed(0)

        def nudged(operand: Tensor | None) -> Tensor | None:
            if operand is None or not operand.is_floating_point():
                return operand
            factors = 1 + step * torch.randn(operand.shape, generator=generator)
            return (operand * factors.to(operand.device)).to(operand.dtype)

        for _ in range(_NUDGES):
            moved = self.reference_of(self.problem, tuple(map(nudged, operands))).samples
            yield {
                index: ((one.values - still.values).abs() / step).nan_to_num(0, 0, 0).numpy()
                for index, (one, still) in enumerate(zip(moved, reference.samples, strict=True))
                if one is not None and still is not None
            }

    def repeats(self) -> None:
        """Requires the same bits twice: in deterministic mode, and on the CPU wherever stock gives them."""
        if self._twice_alike(self.kernel):
            return
        if self.problem.device_type == "cpu" and self._twice_alike(self.stock):
            raise Inaccurate("its results differ from call to call, and stock's do not")
        with _deterministic_mode():
            if not self._twice_alike(self.kernel):
                raise Inaccurate("its results differ from call to call in deterministic mode")

    def _twice_alike(self, kernel: Kernel) -> bool:
        return _same_bits(self._run(kernel, self.operands), self._run(kernel, self.operands))

    def on_bad_indices(self) -> None:
        """Requires an error wherever stock raises one. A plan then repeats the call on stock, for its message."""
        problem = self.problem
        # A bad index ends a GPU's context, and a backward pass trusts those that its forward pass checked.
        trusting = (
            pass_of(problem.operator) != "forward" or spellings(problem.operator)[-1] in _UNCHECKED_BY_STOCK
        )
        if problem.device_type != "cpu" or trusting:
            return
        for place, limit in index_limits(problem).items():
            if (
                (indices := self.operands[place]) is None
                or not indices.numel()
                or place in saved_places(problem)
            ):
                continue
            for value in (limit, -1, -limit - 1):
                bad = copy_of(indices)
                bad[tuple(size // 2 for size in bad.shape)] = value
                self._fails_as_stock_does((*self.operands[:place], bad, *self.operands[place + 1 :]), value)

    def _fails_as_stock_does(self, operands: TensorOperands, value: int) -> None:
        try:
            self._run(self.kernel, operands)
        except (IndexError, RuntimeError):
            return
        try:
            self._run(self.stock, operands)
        except (IndexError, RuntimeError):
            raise Inaccurate(f"it takes the index {value}, which stock refuses") from None
        self.elements_are_right(operands, f"the index {value}")

    def _run(self, kernel: Kernel, operands: TensorOperands) -> TensorOperands:
        return as_tuple(kernel(*with_own_targets(self.problem, operands)))


def _require_equal_integers(results: TensorOperands, stocks: Callable[[], TensorOperands], data: str) -> None:
    for index, result in enumerate(results):
        if (
            result is not None
            and not result.is_floating_point()
            and not _same_bits((result,), stocks()[index : index + 1])
        ):
            raise Inaccurate(f"on {data}, its integer results differ from stock's")


def _same_bits(first: TensorOperands, second: TensorOperands) -> bool:
    return all(
        a is None or b is None or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))
        for a, b in zip(first, second, strict=True)
    )


@contextlib.contextmanager
def _deterministic_mode() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
