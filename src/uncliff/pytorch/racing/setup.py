"""Binds stock and the candidates to a problem's operands, so that they can be timed and checked."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from uncliff.model.profile import OperatorProfile
from uncliff.model.units import size
from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.devices.gpus import gpu_of
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.racing.both_passes import prepare_backward, with_backward
from uncliff.pytorch.racing.checks import Checks
from uncliff.pytorch.racing.gpu_checks import differs_on_masked_rows, loses_subnormals
from uncliff.pytorch.racing.operands import (
    as_in_a_model,
    as_linear_layers,
    make_operands,
    weight_copies,
    with_own_targets,
)
from uncliff.pytorch.racing.reference import CHECK_SEED, Reference
from uncliff.pytorch.racing.timing import seconds_of, set_up
from uncliff.pytorch.tensors import Kernel, TensorOperands
from uncliff.race.protocol import STOCK
from uncliff.race.serving import Announce
from uncliff.race.winner import Inaccurate

_Result = TypeVar("_Result")
_LOWERED_ERROR = 2 * torch.finfo(torch.bfloat16).eps
_LONGEST_RUN_OF_REUSES = 8
_CALLS_UNTIL_REUSED = 3


class RaceSetup:
    """Holds what all the kernels in a race share."""

    def __init__(self, operator: OperatorProfile, announce: Announce, room_bytes: int | None = None) -> None:
        """Makes the operands. `room_bytes` is how much more of a GPU's memory than stock a candidate may take."""
        self.operator, self.room_bytes = operator, room_bytes
        self.problem = _as_run(operator)
        self.gpu = gpu_of(self.problem.device)
        self.announce = announce
        self.operands = make_operands(operator)
        self.timed_operands = as_in_a_model(operator, self.operands)
        self.stock = with_backward(self.problem, stock_kernel(operator.problem))
        prepare_backward(self.problem, operator.outputs or ())

    @functools.cached_property
    def reference(self) -> Reference:
        with self.running(STOCK):
            return Reference(self.problem, self.operands)

    @functools.cached_property
    def stock_bytes(self) -> int:
        with self.running(STOCK):
            return self.bytes_taken_by(self.stock)

    def bytes_taken_by(self, kernel: Kernel) -> int:
        """Measures what a warm call adds to the GPU's peak, with its results."""
        assert self.gpu is not None
        operands = with_own_targets(self.problem, self.operands)
        self.gpu.restart_peak()
        before = self.gpu.peak_bytes()
        kernel(*operands)
        return self.gpu.peak_bytes() - before

    def reference_of(self, problem: Problem, operands: TensorOperands) -> Reference:
        return (
            self.reference if operands is self.operands else self.running(STOCK)(Reference)(problem, operands)
        )

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Blames `name` for whatever ends the worker meanwhile."""
        self.announce(name)
        try:
            yield
        except Exception:
            try:
                if self.gpu:
                    self.gpu.wait()
            except RuntimeError:  # After a fault such as a bad address, every later call would fail too.
                os._exit(1)
            raise


class BoundKernel:
    """Times and checks one kernel on the race's operands."""

    def __init__(
        self, name: str, kernel: Kernel, setup: RaceSetup, candidate: Candidate | None = None
    ) -> None:
        self.name, self.kernel, self.setup, self._candidate = name, kernel, setup, candidate
        self.allowed_error = _LOWERED_ERROR if candidate and candidate.lowers_precision else 0.0
        self.first_call_seconds: float | None = None

    def seconds(self) -> float:
        device = self.setup.problem.device
        with self.setup.running(self.name):
            call = functools.partial(self.kernel, *self.operands(timed=True))
            if self.first_call_seconds is None:
                self.first_call_seconds = set_up(call, device)
                self._require_room()
            if self.first_call_seconds is None and self._candidate and self._candidate.compiles_each_shape:
                self.first_call_seconds = seconds_of(call, device)
            return seconds_of(call, device)

    def _require_room(self) -> None:
        """Refuses a kernel that fits the empty card of a race, and would not fit beside the script."""
        setup = self.setup
        if setup.room_bytes is None or self._candidate is None:
            return
        taken = setup.bytes_taken_by(self.kernel)
        if taken > setup.room_bytes and (more := taken - setup.stock_bytes) > setup.room_bytes:
            raise MemoryError(
                f"it takes {size(more)} more than stock, with room for {size(setup.room_bytes)}"
            )

    def error(self) -> float:
        reference = self.setup.reference
        with self.setup.running(self.name):
            torch.default_generator.manual_seed(CHECK_SEED)
            return reference.error(self.kernel(*self.operands(timed=False)))

    def check(self) -> None:
        setup = self.setup
        kernel, stock = setup.running(self.name)(self.kernel), setup.running(STOCK)(setup.stock)
        if setup.gpu and loses_subnormals(setup.operator, kernel, stock):
            raise Inaccurate("it flushes float16 subnormals, which stock keeps")
        if setup.gpu and differs_on_masked_rows(setup.problem, setup.operands, kernel, stock):
            raise Inaccurate("it differs from stock where a whole row is masked")
        if not (self._candidate and self._candidate.unsafe):
            Checks(setup.problem, setup.operands, kernel, stock, setup.reference_of).run_all()

    def operands(self, *, timed: bool) -> TensorOperands:
        setup = self.setup
        return with_own_targets(setup.problem, next(setup.timed_operands) if timed else setup.operands)


class PackingKernel(BoundKernel):
    """Times a product once its weights are packed."""

    def operands(self, *, timed: bool) -> TensorOperands:
        operands: TensorOperands = next(self._layers)
        return operands

    @functools.cached_property
    def _layers(self) -> Iterator[TensorOperands]:
        operator = self.setup.operator
        operands = as_linear_layers(operator, self.setup.operands)
        for _ in range(2 * weight_copies(operator)):
            self.kernel(*next(operands))
        return operands


class ReusingKernel(BoundKernel):
    """Times a product on inputs that repeat as often as the script's did."""

    def seconds(self) -> float:
        calls = int(1 / max(1 - self.setup.operator.repeat_share, 1 / _LONGEST_RUN_OF_REUSES))
        with self.setup.running(self.name):
            operands = next(self._inputs)
            return seconds_of(lambda: [self.kernel(*operands) for _ in range(calls)], "cpu") / calls

    def operands(self, *, timed: bool) -> TensorOperands:
        return self._repeated()

    def _repeated(self) -> TensorOperands:
        """Returns the race's operands, after calls that leave their result kept."""
        for _ in range(_CALLS_UNTIL_REUSED):
            self.kernel(*self._layer)
        return self._layer

    @functools.cached_property
    def _layer(self) -> tuple[Any, ...]:
        return next(as_linear_layers(self.setup.operator, self.setup.operands))

    @functools.cached_property
    def _inputs(self) -> Iterator[TensorOperands]:
        *bias, left, weight = self._layer
        return itertools.cycle([(*bias, -left, weight), self._repeated()])


def in_its_pass(operator: OperatorProfile, work: Callable[[], _Result]) -> _Result:
    """Works inside a backward pass if the script did, where rocBLAS picks other float16 kernels."""
    backward = operator.sites and all(site.pass_ != "forward" for site in operator.sites)
    if not (backward and operator.on_gpu) or operator.problem.operator in COMPOSITE_OPERATORS:
        return work()
    results: list[_Result] = []

    class Detour(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
            return leaf.clone()

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor) -> None:
            results.append(work())

    with torch.enable_grad():
        Detour.apply(torch.zeros((), requires_grad=True)).backward()  # type: ignore[no-untyped-call]
    return results[0]


def _as_run(operator: OperatorProfile) -> Problem:
    """Drops a composite's backward pass if the script left autograd on and never ran one."""
    problem = operator.problem
    if problem.operator in COMPOSITE_OPERATORS and all(site.pass_ == "forward" for site in operator.sites):
        return replace(problem, options=problem.options | {"gradients": ()})
    return problem
