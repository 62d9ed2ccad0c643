"""From a recording to a plan that is not yet proven."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from uncliff.launch.device_limits import limits_for
from uncliff.launch.profiling import profile_of
from uncliff.launch.racing import Racer
from uncliff.launch.recording import Recording
from uncliff.launch.settings_search import faults_are_costly, propose_settings
from uncliff.launch.worker import Worker
from uncliff.model.evidence import Evidence
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, entries_from
from uncliff.model.profile import Profile

_RACE_SECONDS = 25.0
_SHORTEST_RACE_SECONDS = 5.0
_WORKER_MEMORY_FACTOR = 1.4
_LEAST_EXPECTED_GAIN = 0.03


@dataclass(frozen=True)
class Options:
    steps: int | None = None
    budget_seconds: float | None = None
    confirm: bool = True
    unsafe: bool = False
    try_layout: bool = True

    @property
    def race_seconds(self) -> float:
        return max(self.budget_seconds or _RACE_SECONDS, _SHORTEST_RACE_SECONDS)


class Progress(Protocol):
    def __call__(self, label: str, done: int = 0, total: int | None = None) -> None: ...


def evidence_from(recording: Recording) -> Evidence:
    machine = Machine(recording.state.framework, recording.state.devices)
    evidence = Evidence(profile_of(recording), Plan(machine=machine))
    if len(recording.steps) < 2:
        evidence.notes.append("No step repeated, so these times include first-call costs.")
    return evidence


def worker_for(profile: Profile) -> contextlib.closing[Worker]:
    return contextlib.closing(Worker(int(_WORKER_MEMORY_FACTOR * profile.peak_memory_bytes)))


def make_plan(
    evidence: Evidence, options: Options, progress: Progress, spare_seconds: float = math.inf
) -> None:
    """`spare_seconds` shortens the default racing time of a script that is slow to start."""
    profile = evidence.profile
    with worker_for(profile) as worker:
        progress("Measuring the device")
        evidence.limits = limits_for(profile, evidence.plan.machine, worker)
        proposal = propose_settings(profile, worker, unsafe=options.unsafe)
        evidence.trials = proposal.trials
        threads = proposal.settings.threads or profile.threads
        seconds = options.race_seconds
        if options.budget_seconds is None:
            seconds = min(seconds, max(spare_seconds, _RACE_SECONDS / 2))
        racer = Racer(worker, seconds, threads=threads, unsafe=options.unsafe)
        evidence.races = racer.race_profile(profile, evidence.limits, lambda *done: progress("Racing", *done))
    if worker.missing_kernels:
        evidence.notes.append(worker.missing_kernels)
    evidence.plan = replace(evidence.plan, entries=entries_from(evidence.races))

    fixed_seconds = evidence.expected_step_seconds()
    if racer.unraced_seconds > 0.05 * fixed_seconds:
        share = racer.unraced_seconds / profile.step.seconds
        evidence.notes.append(f"{share:.0%} of the step was not raced for lack of time. Raise --budget.")
    packs = any(entry.packs_weights for entry in evidence.plan.entries)
    settings = replace(
        proposal.settings, keep_freed_memory=faults_are_costly(profile, fixed_seconds, packs=packs)
    )
    evidence.plan = replace(evidence.plan, settings=settings, startup_settings=proposal.startup_settings)
    drop_if_negligible(evidence)


def drop_if_negligible(evidence: Evidence) -> None:
    only_entries = replace(evidence.plan, entries=[]).empty
    if (
        only_entries
        and evidence.expected_step_seconds() > (1 - _LEAST_EXPECTED_GAIN) * evidence.profile.step.seconds
    ):
        evidence.drop_plan(None)
