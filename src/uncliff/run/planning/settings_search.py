"""Finds the process settings that are worth putting to the end-to-end test."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from uncliff.model.evidence import Evidence
from uncliff.model.profile import OperatorProfile, Profile
from uncliff.model.trials import DenormalTrial, MachineLoad, ThreadTrial
from uncliff.operators.cost import flops
from uncliff.operators.recurrent import ONEDNN_LAYERS
from uncliff.race.protocol import Request, TimeDenormals, TimeThreads
from uncliff.race.reach import NEW_ROUTE_SECONDS, ROUTING_SECONDS
from uncliff.race.worker import Worker, WorkerLost
from uncliff.system.allocator import can_keep_freed_memory
from uncliff.system.cpu import usable_cpus

_TRIAL_SECONDS = 6.0
_QUICK_CALL_SECONDS = 0.1
_TIMED_OPERATORS = 4
_LEAST_THREAD_GAIN = 1.15
_LEAST_DENORMAL_GAIN = 1.5
_LEAST_SYSTEM_SHARE = 0.015
_LEAST_ROUTING_SHARE = 0.02
_LEAST_PAGE_FAULTS = 100
_NEAR_DENORMAL = 1e-36


def try_threads(evidence: Evidence, worker: Worker, load: Callable[[], MachineLoad | None]) -> None:
    """Caps the plan's threads if the operators that it leaves to stock gain more than its fixes could lose.

    `load` gives the machine's load so far.
    """
    trial = _time_threads(evidence, worker)
    if trial and (other_work := load()) and other_work.crowds(cpus := min(trial.threads, usable_cpus())):
        # Fewer threads than CPUs may have won only while other work lasted, and a plan outlives that.
        trial = replace(trial, best_threads=cpus) if trial.threads > cpus else None
    if trial:
        evidence.trials = replace(evidence.trials, threads=trial)
        evidence.plan = replace(
            evidence.plan, settings=replace(evidence.plan.settings, threads=trial.best_threads)
        )


def try_denormals(evidence: Evidence, worker: Worker, *, unsafe: bool) -> None:
    """Measures what denormal numbers cost, and with `unsafe` has the plan flush them."""
    if trial := _time_denormals(evidence.profile, worker):
        evidence.trials = replace(evidence.trials, denormals=trial)
        startup = replace(evidence.plan.startup_settings, flush_denormals=unsafe)
        evidence.plan = replace(evidence.plan, startup_settings=startup)


def faults_are_costly(profile: Profile, step_seconds: float) -> bool:
    """Tells whether keeping freed memory may pay, in a step of `step_seconds` once its kernels are fixed."""
    step = profile.step
    costly = (
        step.page_faults > _LEAST_PAGE_FAULTS and step.system_seconds > _LEAST_SYSTEM_SHARE * step_seconds
    )
    # After a large gain it is the candidates' workspaces that fault, which the profile cannot show.
    return (costly or step_seconds < step.seconds / 2) and can_keep_freed_memory()


def routing_is_costly(evidence: Evidence) -> bool:
    """Tells whether hooks in Python would take a share of the step that matters, over all the calls that they see."""
    hooked = {entry.problem.operator for entry in evidence.plan.entries}
    seconds = sum(
        each.calls_per_step * (ROUTING_SECONDS + each.new_size_share * NEW_ROUTE_SECONDS)
        for each in evidence.profile.operators
        if each.problem.operator in hooked
    )
    return seconds > _LEAST_ROUTING_SHARE * evidence.expected_step_seconds()


def _time_threads(evidence: Evidence, worker: Worker) -> ThreadTrial | None:
    profile = evidence.profile
    fixed = {each.problem: each.seconds_per_step / winner.speedup for each, winner in evidence.fixes()}
    now, cpus = profile.threads, usable_cpus()
    counts = [now, *sorted({count for count in (cpus, min(now, cpus) // 2) if 0 < count < now})]
    slowest = _QUICK_CALL_SECONDS * (5 if now > cpus else 1)
    quick = [each for each in _on_cpu(profile) if each.call_seconds < slowest and each.problem not in fixed]
    del quick[_TIMED_OPERATORS:]
    seconds = _timed(worker, TimeThreads(quick, counts)) if quick and len(counts) > 1 else None
    if seconds is None:
        return None
    best_seconds, best_count = min(zip(seconds, counts, strict=True))
    in_script = sum(each.seconds_per_step for each in quick)
    # A few quick operators may not speak for the step, unless the threads plainly outnumber the CPUs.
    speaks_for_step = now > cpus or in_script > evidence.expected_step_seconds() / 4
    # Threads that were slow in the worker alone are no fault of the script's.
    gain = min(seconds[0], in_script) / best_seconds
    pays = in_script * (1 - 1 / gain) > sum(fixed.values()) * (min(now, cpus) / best_count - 1)
    wins = speaks_for_step and pays and gain >= _LEAST_THREAD_GAIN and best_count != now
    return ThreadTrial(now, best_count, gain) if wins else None


def _time_denormals(profile: Profile, worker: Worker) -> DenormalTrial | None:
    suspects = [each for each in _on_cpu(profile) if flops(each.problem) and _near_denormal(each)]
    timed = next((each for each in suspects if each.call_seconds < _TRIAL_SECONDS / 4), None)
    seconds = timed and _timed(worker, TimeDenormals(timed))
    if not timed or not seconds or seconds[0] < _LEAST_DENORMAL_GAIN * seconds[1]:
        return None
    return DenormalTrial(
        timed.problem, seconds[0] / seconds[1], sum(each.seconds_per_step for each in suspects)
    )


def _near_denormal(operator: OperatorProfile) -> bool:
    """Tells whether its operands, or their products, come near denormal numbers."""
    values = [each for each in operator.values if each]
    sizes = sorted(abs(each.mean) + each.spread for each in values)
    return any(each.denormal_share for each in values) or (
        len(sizes) > 1 and sizes[0] * sizes[1] < _NEAR_DENORMAL
    )


def _on_cpu(profile: Profile) -> list[OperatorProfile]:
    # An LSTM's workspace cannot be made up.
    return [
        each
        for each in profile.operators
        if each.raceable and each.problem.device == "cpu" and each.problem.operator not in ONEDNN_LAYERS
    ]


def _timed(worker: Worker, request: Request) -> list[float] | None:
    with contextlib.suppress(WorkerLost):
        return worker.ask(request, call_seconds=_TRIAL_SECONDS, total_seconds=_TRIAL_SECONDS).seconds
    return None
