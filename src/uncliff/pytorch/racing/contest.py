"""Binds stock and the candidates to a problem's operands, and races them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from uncliff.launch.worker_protocol import STOCK, RunRace
from uncliff.model import sizes
from uncliff.model.problem import Problem
from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Race, Winner
from uncliff.pytorch.candidates.registry import all_candidates, entrants
from uncliff.pytorch.racing.operands import as_in_a_model, make_operands
from uncliff.pytorch.racing.timing import seconds_of
from uncliff.pytorch.reference import Reference
from uncliff.pytorch.stock import stock_kernel
from uncliff.pytorch.substitute import substitute
from uncliff.pytorch.tensors import Kernel, as_tuple, describe, dtype_named
from uncliff.race.heat import Runner, run_heat

Announce = Callable[[str], None]

_UNSAFE_ERROR = 2 * torch.finfo(torch.bfloat16).eps


class _Track:
    """What all of a race's runners share."""

    def __init__(self, operator: OperatorProfile, announce: Announce) -> None:
        self.problem = operator.problem
        self.announce = announce
        self.operands = make_operands(operator)
        self.timed_operands = as_in_a_model(operator, self.operands)

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.problem, self.operands)


@dataclass
class _Runner:
    name: str
    kernel: Kernel
    track: _Track
    allowed_error: float = 0.0

    def seconds(self) -> float:
        self.track.announce(self.name)
        operands = next(self.track.timed_operands)
        return seconds_of(lambda: self.kernel(*operands), self.track.problem.device)

    def error(self) -> float:
        self.track.announce(STOCK)
        reference = self.track.reference
        self.track.announce(self.name)
        return reference.error(self.kernel(*self.track.operands))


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
    outputs = (operator.outputs or _predicted_outputs(problem)) if entered else ()
    if not outputs or not all(sizes.is_dense(output) for output in outputs if output):
        return Race(problem, operator.call_seconds, [])

    track = _Track(operator, announce)
    runners: list[Runner] = [
        _Runner(
            candidate.name, substitute(kernel, outputs), track, _UNSAFE_ERROR * candidate.lowers_precision
        )
        for candidate, kernel in entered
    ]
    stock = _Runner(STOCK, stock_kernel(problem), track)
    result = run_heat(stock, runners, operator.call_seconds, lambda: track.reference.rounding_error)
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
