"""Races the candidates for one problem against stock."""

from __future__ import annotations

import contextlib
import importlib
import math
import time

import torch
from msgspec.structs import replace

from uncliff.model.plan import MOST_MEMORY_GROWTH
from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Entrant, Race, Winner
from uncliff.model.units import size
from uncliff.operators import sizes
from uncliff.operators.cost import held_bytes
from uncliff.operators.naming import COMPOSITE_OPERATORS, RECURRENT_OPERATORS
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.matmul.packed import PackedProduct
from uncliff.pytorch.candidates.matmul.reused_results import ReusedProduct
from uncliff.pytorch.candidates.registry import all_candidates, candidates_for
from uncliff.pytorch.devices.gpus import gpu_of
from uncliff.pytorch.devices.library_flags import use_flags
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute, writes_in_place
from uncliff.pytorch.racing.both_passes import with_backward
from uncliff.pytorch.racing.first_calls import FirstCallTimer
from uncliff.pytorch.racing.operands import make_operands
from uncliff.pytorch.racing.reference import has_reference
from uncliff.pytorch.racing.setup import BoundKernel, PackingKernel, RaceSetup, ReusingKernel, in_its_pass
from uncliff.pytorch.tensors import Kernel, as_tuple, describe, dtype_named
from uncliff.race.protocol import STOCK, CheckCandidate, RunRace, TimeWinner
from uncliff.race.serving import Announce
from uncliff.race.winner import Implementation, compare, fault_of, is_lean, pick_winner, retimed, warm_seconds

# The operands, a second set for the checks, and a result with its copy in stock's layout.
_COPIES_IN_A_RACE = 3
_LEAST_REPEAT_SHARE = 0.5
_FEW_STEPS = 8  # With fewer, the native loop would not pack its weights.
_LEAST_FAULTING_BYTES, _SLOWEST_FAULTING_RATE = 2**23, 2.5e8  # The rate is in bytes a second.


def race(request: RunRace, announce: Announce) -> Race:
    operator, problem = request.operator, request.operator.problem
    hurry_at = time.monotonic() + (math.inf if request.fair_seconds is None else request.fair_seconds)
    _as_in_the_script(operator, request.threads)
    if not operator.raceable or not _load(problem):
        return Race(problem, operator.call_seconds, [])
    gpu, needed = gpu_of(problem.device), _COPIES_IN_A_RACE * held_bytes(problem)
    if gpu and (free := gpu.free_bytes()) < needed:
        detail = f"the race needs {size(needed)}, and {size(free)} is free"
        return Race(problem, operator.call_seconds, [Entrant(STOCK, "out of memory", detail=detail)])
    entered = _entered(request)
    outputs = (operator.outputs or predicted_outputs(problem)) if entered else ()
    if not outputs or not all(sizes.is_dense(output) for output in outputs if output):
        entered, outputs = [], ()
    if not entered and (not gpu or request.compiling):  # On a GPU, stock's own time is worth having.
        return Race(problem, operator.call_seconds, [])

    def run(room_bytes: int | None) -> Race:
        return in_its_pass(
            operator,
            lambda: _run(RaceSetup(operator, announce, room_bytes), entered, outputs, hurry_at, request),
        )

    if not (gpu and request.script_bytes):
        return run(None)
    spare = max(0, gpu.free_bytes() - request.script_bytes)
    sure = int((MOST_MEMORY_GROWTH - 1) * request.script_bytes)
    result = run(min(sure, spare))
    refused = any(each.outcome == "out of memory" for each in result.entrants)
    # The call may lie far from the script's peak, which only the proof can show.
    return run(spare) if refused and not result.winner and spare > sure else result


def time_winner(request: TimeWinner, announce: Announce) -> list[float] | None:
    """Times stock and a winner at another size, without the checks on hard data that the winner has passed."""
    operator, problem = request.operator, request.operator.problem
    _as_in_the_script(operator, request.threads)
    candidate, gpu = all_candidates()[request.candidate], gpu_of(problem.device)
    if not _load(problem) or (gpu and gpu.free_bytes() < _COPIES_IN_A_RACE * held_bytes(problem)):
        return None
    if (kernel := candidate.build(problem)) is None or not candidate.promising(problem):
        return None

    def run() -> list[float] | None:
        setup = RaceSetup(operator, announce)
        return compare(
            BoundKernel(STOCK, setup.stock, setup),
            _bound(candidate, kernel, operator.outputs or (), setup),
            None if request.runs_stock else operator.call_seconds,
            lambda: setup.reference.rounding_error,
        )

    return in_its_pass(operator, run)


def check_candidate(request: CheckCandidate, announce: Announce) -> str | None:
    """Says why the candidate could not win a race of this problem, however fast it is, or gives None."""
    operator = _shortened(request.operator)
    problem, candidate = operator.problem, all_candidates()[request.candidate]
    _as_in_the_script(operator, request.threads)
    if not _load(problem) or not has_reference(problem) or (kernel := candidate.build(problem)) is None:
        return "it cannot be checked on this problem"
    setup = RaceSetup(operator, announce)
    bound = _bound(candidate, kernel, operator.outputs or (), setup)
    return fault_of(bound, BoundKernel(STOCK, setup.stock, setup), setup.reference.rounding_error)


def _shortened(operator: OperatorProfile) -> OperatorProfile:
    """Gives a recurrent layer few steps and samples, since its float64 reference takes seconds."""
    if operator.problem.operator not in RECURRENT_OPERATORS:
        return operator
    few = tuple(min(each, _FEW_STEPS) for each in sizes.sizes_of(operator.problem) or ())
    other = sizes.resized(operator.problem, operator.outputs or (), few)
    return replace(operator, problem=other[0], outputs=other[1]) if other else operator


def _as_in_the_script(operator: OperatorProfile, threads: int) -> None:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    if operator.flags:
        use_flags(operator.flags)


def compile_kernels(operator: OperatorProfile) -> None:
    if operator.flags:
        use_flags(operator.flags)
    operands, outputs = make_operands(operator), operator.outputs or predicted_outputs(operator.problem)
    for candidate, kernel in candidates_for(operator.problem):
        if candidate.compiles:
            with contextlib.suppress(Exception):  # The race will meet it again, and record it.
                with_backward(operator.problem, substitute(kernel, outputs))(*operands)


def _load(problem: Problem) -> bool:
    """Imports the package that registers a library's operator, and tells whether the operator is there."""
    if problem.operator in COMPOSITE_OPERATORS:
        return True
    with contextlib.suppress(LookupError):
        return bool(schema_of(problem.operator))
    with contextlib.suppress(Exception):
        importlib.import_module(problem.operator.rpartition("::")[0])
        return bool(schema_of(problem.operator))
    return False


def _entered(request: RunRace) -> list[tuple[Candidate, Kernel]]:
    problem = request.operator.problem
    if not has_reference(problem):
        return []
    if request.only is None:
        entered = candidates_for(problem, unsafe=request.unsafe, compiling=request.compiling)
        if any(is_lean(candidate.name) for candidate, _ in entered):
            entered = [each for each in entered if not each[0].last_resort]
    else:
        only = all_candidates()[request.only]
        entered = [(only, kernel)] if not only.compiles_each_shape and (kernel := only.build(problem)) else []
    return [
        (candidate, kernel)
        for candidate, kernel in entered
        if candidate.name not in request.skip and _suits(kernel, request.operator)
    ]


def _suits(kernel: Kernel, operator: OperatorProfile) -> bool:
    if isinstance(kernel, ReusedProduct):
        return operator.fixed_weight and operator.repeat_share >= _LEAST_REPEAT_SHARE
    return operator.fixed_weight or not isinstance(kernel, PackedProduct)


def _run(
    setup: RaceSetup,
    entered: list[tuple[Candidate, Kernel]],
    outputs: sizes.Operands,
    hurry_at: float,
    request: RunRace,
) -> Race:
    operator, stock = setup.operator, BoundKernel(STOCK, setup.stock, setup)
    kernels = {candidate.name: _bound(candidate, kernel, outputs, setup) for candidate, kernel in entered}
    # A call that never returned in the script is not waited for again.
    timed_on_gpu = setup.gpu is not None and operator.outputs is not None
    stock_seconds = operator.call_seconds
    timer = FirstCallTimer(setup, request.new_sizes, stock) if request.new_sizes else None
    arms: list[Implementation] = [stock, *kernels.values()]
    if timer:
        arms, stock_seconds = (
            [timer.charged(each) for each in (stock, *kernels.values())],
            timer.stock_seconds,
        )
    elif timed_on_gpu:
        stock_seconds = warm_seconds(stock, operator.call_seconds if operator.warm else None)
    elif not setup.gpu and (
        not operator.warm or _shows_one_pass_of_two(operator, setup.problem) or _may_be_page_faults(operator)
    ):
        stock_seconds = retimed(stock, stock_seconds)
    result = pick_winner(
        arms[0],
        arms[1:],
        stock_seconds,
        lambda: setup.reference.rounding_error,
        lambda name: all_candidates()[name].last_resort or time.monotonic() > hurry_at,
        favourites=request.favourites,
        patience=request.patience,
    )
    winner = None
    if result.winner:
        best = all_candidates()[result.winner]
        error = result.entrants[best.name].error
        winner = Winner(
            best.name,
            best.title,
            best.reason,
            result.speedup,
            error,
            best.lowers_precision,
            best.fewer_flops,
            best.unsafe,
        )
    first_calls = {name: each.first_call_seconds for name, each in kernels.items()}
    entrants = [
        replace(each, first_call_seconds=first_calls.get(name)) for name, each in result.entrants.items()
    ]
    return Race(
        operator.problem,
        result.stock_seconds,
        entrants,
        winner,
        outputs,
        timed_on_gpu=timed_on_gpu,
        first_calls=timer.result(result.winner) if timer else None,
    )


def _bound(candidate: Candidate, kernel: Kernel, outputs: sizes.Operands, setup: RaceSetup) -> BoundKernel:
    kind = {PackedProduct: PackingKernel, ReusedProduct: ReusingKernel}.get(type(kernel), BoundKernel)
    whole = with_backward(setup.problem, substitute(kernel, outputs, in_place=writes_in_place(setup.problem)))
    return kind(candidate.name, whole, setup, candidate)


def _may_be_page_faults(operator: OperatorProfile) -> bool:
    """Tells whether fresh pages for its results could explain the script's time, which then is no yardstick."""
    made_bytes = sum(each.stored_bytes for each in operator.outputs or () if each)
    return made_bytes >= _LEAST_FAULTING_BYTES and operator.call_seconds < made_bytes / _SLOWEST_FAULTING_RATE


def _shows_one_pass_of_two(operator: OperatorProfile, problem: Problem) -> bool:
    return bool(problem.options.get("gradients")) and len({each.pass_ for each in operator.sites}) < 2


def predicted_outputs(problem: Problem) -> sizes.Operands:
    """Describes the outputs of a stock call that never finished. Meta tensors would get the strides wrong."""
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
