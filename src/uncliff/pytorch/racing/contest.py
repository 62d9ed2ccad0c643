"""Binds stock and the candidates to a problem's operands, and races them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from uncliff.launch.worker_protocol import STOCK, RunRace
from uncliff.model import sizes
from uncliff.model.naming import RECURRENT_OPERATORS
from uncliff.model.problem import Problem
from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Race, Winner
from uncliff.pytorch.candidates.packed import PackedProduct
from uncliff.pytorch.candidates.registry import all_candidates, entrants
from uncliff.pytorch.racing.both_passes import RecurrentReference, with_backward
from uncliff.pytorch.racing.operands import (
    Operands,
    as_in_a_model,
    as_linear_layers,
    make_operands,
    weight_copies,
)
from uncliff.pytorch.racing.timing import seconds_of
from uncliff.pytorch.reference import Reference
from uncliff.pytorch.stock import stock_kernel
from uncliff.pytorch.substitute import substitute
from uncliff.pytorch.tensors import Kernel, as_tuple, describe, dtype_named
from uncliff.race.heat import Runner, retimed, run_heat

Announce = Callable[[str], None]

_UNSAFE_ERROR = 2 * torch.finfo(torch.bfloat16).eps


class _Track:
    """What all of a race's runners share."""

    def __init__(self, operator: OperatorProfile, announce: Announce) -> None:
        self.operator = operator
        self.problem = _as_run(operator)
        self.announce = announce
        self.operands = make_operands(operator)
        self.timed_operands = as_in_a_model(operator, self.operands)

    @functools.cached_property
    def reference(self) -> Reference | RecurrentReference:
        if self.problem.operator in RECURRENT_OPERATORS:
            return RecurrentReference(self.problem, self.operands)
        return Reference(self.problem, self.operands)


def _as_run(operator: OperatorProfile) -> Problem:
    """A script may leave autograd on, and never run a recurrent layer's backward pass."""
    problem = operator.problem
    if problem.operator in RECURRENT_OPERATORS and all(site.pass_ == "forward" for site in operator.sites):
        return replace(problem, options=problem.options | {"gradients": ()})
    return problem


@dataclass
class _Runner:
    name: str
    kernel: Kernel
    track: _Track
    allowed_error: float = 0.0

    def __post_init__(self) -> None:
        self.kernel = with_backward(self.track.problem, self.kernel)

    def seconds(self) -> float:
        self.track.announce(self.name)
        operands = next(self.track.timed_operands)
        return seconds_of(lambda: self.kernel(*operands), self.track.problem.device)

    def error(self) -> float:
        self.track.announce(STOCK)
        reference = self.track.reference
        self.track.announce(self.name)
        return reference.error(self.kernel(*self.track.operands))


class _PackedRunner:
    """Timed once its weights are packed. They are its own, since other kernels' reads look like writes."""

    allowed_error = 0.0

    def __init__(self, name: str, kernel: Kernel, track: _Track) -> None:
        self.name, self._kernel, self._track = name, kernel, track

    @functools.cached_property
    def _operands(self) -> Iterator[Operands]:
        operator = self._track.operator
        operands = as_linear_layers(operator, self._track.operands)
        for _ in range(2 * weight_copies(operator)):
            self._kernel(*next(operands))
        return operands

    def seconds(self) -> float:
        self._track.announce(self.name)
        operands = next(self._operands)
        return seconds_of(lambda: self._kernel(*operands), self._track.problem.device)

    def error(self) -> float:
        self._track.announce(STOCK)
        reference = self._track.reference
        self._track.announce(self.name)
        return reference.error(self._kernel(*next(self._operands)))


def race(request: RunRace, announce: Announce) -> Race:
    operator, problem = request.operator, request.operator.problem
    if torch.get_num_threads() != request.threads:
        torch.set_num_threads(request.threads)
    if request.only is None:
        entered = entrants(problem, unsafe=request.unsafe)
    else:
        only = all_candidates()[request.only]
        entered = [(only, kernel)] if (kernel := only.build(problem)) else []
    entered = [(candidate, kernel) for candidate, kernel in entered if candidate.name not in request.skip]
    if not operator.fixed_weight:
        entered = [each for each in entered if not isinstance(each[1], PackedProduct)]
    outputs = (operator.outputs or _predicted_outputs(problem)) if entered else ()
    if not outputs or not all(sizes.is_dense(output) for output in outputs if output):
        return Race(problem, operator.call_seconds, [])

    track = _Track(operator, announce)
    runners: list[Runner] = [
        _PackedRunner(candidate.name, substitute(kernel, outputs), track)
        if isinstance(kernel, PackedProduct)
        else _Runner(
            candidate.name, substitute(kernel, outputs), track, _UNSAFE_ERROR * candidate.lowers_precision
        )
        for candidate, kernel in entered
    ]
    stock = _Runner(STOCK, stock_kernel(problem), track)
    observed_seconds = operator.call_seconds
    one_pass_of_two = (
        track.problem.options.get("gradients") and len({each.pass_ for each in operator.sites}) < 2
    )
    if one_pass_of_two or not operator.warm:
        observed_seconds = retimed(stock, observed_seconds)
    result = run_heat(stock, runners, observed_seconds, lambda: track.reference.rounding_error)
    winner = None
    if result.winner:
        best = all_candidates()[result.winner]
        error = result.entrants[best.name].error
        winner = Winner(
            best.name, best.title, best.reason, result.speedup, error, best.lowers_precision, best.fewer_flops
        )
    return Race(problem, result.stock_seconds, list(result.entrants.values()), winner, outputs)


def _predicted_outputs(problem: Problem) -> sizes.Operands:
    """For a stock call that never finished. Meta tensors would get the strides wrong."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        operands = [
            each
            and torch.empty_strided(
                each.shape, each.strides, dtype=dtype_named(each.dtype), device=problem.device
            )
            for each in problem.operands
        ]
        return tuple(map(describe, as_tuple(stock_kernel(problem)(*operands))))
