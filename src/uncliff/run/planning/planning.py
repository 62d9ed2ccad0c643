"""Makes a plan, not yet proven, from a recording."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from uncliff.frameworks import framework_of
from uncliff.model.evidence import Evidence
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, PlanEntry, entries_from, layers_beside
from uncliff.model.trials import MachineLoad, ProcessTrials
from uncliff.operators.cost import held_bytes
from uncliff.operators.naming import kind_of
from uncliff.race.compiling import compile_ahead
from uncliff.race.device_limits import limits_for
from uncliff.race.protocol import Describe
from uncliff.race.scheduler import RaceScheduler, is_fleeting
from uncliff.race.worker import Worker, WorkerLost
from uncliff.run.planning.library_search import LibrarySearch
from uncliff.run.planning.machine_load import load_between, read_clocks
from uncliff.run.planning.settings_search import (
    faults_are_costly,
    routing_is_costly,
    try_denormals,
    try_threads,
)
from uncliff.run.recording.gpu_profile import with_kernels, with_raced_times
from uncliff.run.recording.profiling import profile_of
from uncliff.run.recording.recording import Recording
from uncliff.system.cpu import usable_cpus
from uncliff.system.miopen_database import NO_SEARCH, empty_caches

_RACE_SECONDS, _LEAST_TRAINING_RACE_SECONDS = 25.0, 20.0
_GPU_RACE_SECONDS = 120.0  # Candidates compile, or make the library search.
_SHORTEST_RACE_SECONDS = 5.0
_DESCRIBING_SECONDS = 60.0
_WORKER_MEMORY_FACTOR = 1.4
_COPIES_IN_A_RACE, _MOST_ROOM_BYTES = 10, 2**30
_LEAST_EXPECTED_GAIN = 0.03


@dataclass(frozen=True)
class Options:
    """Holds what the user asked of `uncliff run`."""

    steps: int | None = None
    budget_seconds: float | None = None
    confirm: bool = True
    unsafe: bool = False
    keep_writes: bool = False  # The script runs once, on the real files.
    plan: Plan | None = None  # To prove, in place of the races.
    try_libraries: bool = True  # Their start-up settings come too late for a process that is already running.

    @property
    def race_seconds(self) -> float:
        return max(self.budget_seconds or _RACE_SECONDS, _SHORTEST_RACE_SECONDS)


class Progress(Protocol):
    def __call__(self, label: str, done: int = 0, total: int | None = None) -> None: ...


def evidence_from(recording: Recording) -> Evidence:
    machine = Machine(recording.state.framework, recording.state.devices)
    evidence = Evidence(profile_of(recording), Plan(machine=machine))
    evidence.timer_is_broken = recording.state.timer_is_broken
    evidence.disables_benchmark = recording.state.disables_benchmark
    if len(recording.steps) < 2:
        evidence.notes.append("No step repeated, so these times include first-call costs.")
    if recording.state.unfrozen:
        evidence.notes.append(
            "The script unfreezes its model later, so it was measured with every layer learning."
        )
    evidence.notes += recording.state.warnings
    return evidence


def worker_for(evidence: Evidence) -> contextlib.closing[Worker]:
    """Makes a race worker that is set up as the script was."""
    return contextlib.closing(_worker(evidence, {}))


def _worker(evidence: Evidence, variables: dict[str, str]) -> Worker:
    profile = evidence.profile
    # Where one operator is most of the script's peak, its race needs more: each result, and float64 copies.
    largest = max(
        (held_bytes(each.problem, each.outputs) for each in profile.operators if each.raceable), default=0
    )
    allowed = _WORKER_MEMORY_FACTOR * profile.peak_memory_bytes + min(
        _COPIES_IN_A_RACE * largest, _MOST_ROOM_BYTES
    )
    # A GPU's libraries and compilers take more of the host's memory than the script's peak foretells.
    memory_bytes = None if profile.on_gpu else int(allowed)
    if profile.graph:
        variables = variables | {"TF_ENABLE_ONEDNN_OPTS": str(int(profile.graph.onednn))}
    framework = framework_of(evidence.plan.machine)
    return Worker(memory_bytes, environment=profile.environment | variables, framework=framework)


def make_plan(
    evidence: Evidence, options: Options, progress: Progress, spare_seconds: float = math.inf
) -> None:
    """Adds the limits, the races and their plan to the evidence.

    `spare_seconds` shortens the default racing time of a script that is slow to start.
    """
    seconds = options.race_seconds
    if options.budget_seconds is None:
        # Inference needs one more run in its proof, which checks each call.
        least = _LEAST_TRAINING_RACE_SECONDS if evidence.optimizer_operators() else _RACE_SECONDS / 2
        seconds = _GPU_RACE_SECONDS if evidence.profile.on_gpu else min(seconds, max(spare_seconds, least))
    clocks = read_clocks()

    def load() -> MachineLoad | None:
        return load_between(clocks, read_clocks())

    evidence.trials = ProcessTrials(usable_cpus(), on_cpu=evidence.trials.on_cpu)
    # More threads than CPUs would distort every race. Otherwise races come first: a kernel that is slow
    # on many threads is better replaced than given fewer.
    oversubscribed = evidence.profile.threads > usable_cpus()
    # A long search is not repeated, since the script's own times say what it costs.
    guessing = NO_SEARCH if evidence.profile.has_long_searches else {}
    with (
        empty_caches(wanted=evidence.profile.searches_at_new_sizes) as caches,
        contextlib.closing(_worker(evidence, caches | guessing)) as worker,
    ):
        progress("Measuring the device")
        evidence.limits = limits_for(evidence.profile, evidence.plan.machine, worker)
        try_denormals(evidence, worker, unsafe=options.unsafe)
        if oversubscribed:
            try_threads(evidence, worker, load)
        scheduler = _race(evidence, worker, seconds, options, progress)
        if not oversubscribed:
            try_threads(evidence, worker, load)
    evidence.trials = replace(evidence.trials, load=load())
    # A GPU's default is long, and a budget of less would cut the capture and the proof too.
    larger = f" to {2 * max(seconds, _GPU_RACE_SECONDS):.0f} or more" if evidence.profile.on_gpu else ""
    advice = f"Raise --budget{larger}."
    _note_what_was_not_raced(evidence, scheduler, advice)

    profile = evidence.profile
    if options.try_libraries and _tunes_gpu(evidence):
        search = LibrarySearch(
            evidence,
            functools.partial(_worker, evidence),
            max(scheduler.seconds_left, 0) + seconds / 2,
            unsafe=options.unsafe,
            advice=advice,
        )
        search.run(progress)
    elif not profile.on_gpu:
        costly = faults_are_costly(profile, evidence.expected_step_seconds())
        evidence.plan = replace(
            evidence.plan, settings=replace(evidence.plan.settings, keep_freed_memory=costly)
        )
    drop_if_negligible(evidence)
    if routing_is_costly(evidence):
        progress("Preparing to route calls")
        framework_of(evidence.plan.machine).load().build_router()


def _race(
    evidence: Evidence, worker: Worker, seconds: float, options: Options, progress: Progress
) -> RaceScheduler:
    profile = evidence.profile
    missing = _start(worker, on_gpu=profile.on_gpu) if profile.operators else None
    if missing:
        evidence.notes.append(missing)
    threads = evidence.plan.settings.threads or profile.threads
    raced = profile
    if threads != profile.threads:  # Stock is timed again, at the threads that the plan will have.
        raced = replace(profile, operators=[replace(each, warm=False) for each in profile.operators])
    # Only a second run shows a GPU script's own peak. A server or a notebook has none, and still holds its memory.
    ran_again = profile.step.gpu_wait_seconds is not None or (
        profile.has_long_searches and options.try_libraries
    )
    script_bytes = profile.gpu_peak_bytes if ran_again else 0
    scheduler = RaceScheduler(
        worker, seconds, threads=threads, unsafe=options.unsafe, script_bytes=script_bytes
    )
    if _tunes_gpu(evidence) and not missing:
        progress("Compiling kernels")
        compile_ahead(evidence, functools.partial(_worker, evidence), seconds / 2)
    evidence.races = scheduler.race_profile(
        raced, evidence.limits, lambda *done: progress("Racing", *done), any_size=profile.graph is None
    )
    entries = entries_from(evidence.races)
    seen_layers = layers_beside(entries, (each.problem for each in profile.operators))
    evidence.plan = replace(evidence.plan, entries=entries, seen_layers=seen_layers)
    if _tunes_gpu(evidence):
        evidence.profile = with_raced_times(profile, evidence.races)
        if not (evidence.profiler_fails or profile.has_long_searches):  # A guess is not the script's kernel.
            progress("Listing each operator's kernels")
            evidence.profile = with_kernels(evidence.profile, worker)
    return scheduler


def race_runners_up(evidence: Evidence, dropped: list[PlanEntry]) -> list[PlanEntry]:
    """Finds successors for entries that took too much memory, and corrects the evidence's races."""
    profile, problems = evidence.profile, {entry.problem for entry in dropped}
    operators = {each.problem: each for each in profile.operators if each.problem in problems}
    threads = evidence.plan.settings.threads or profile.threads
    with worker_for(evidence) as worker:
        scheduler = RaceScheduler(worker, _RACE_SECONDS / 2, threads=threads, unsafe=False)
        evidence.races = [
            scheduler.race_runner_up(operator, race) if (operator := operators.get(race.problem)) else race
            for race in evidence.races
        ]
    return entries_from([race for race in evidence.races if race.problem in operators])


def _tunes_gpu(evidence: Evidence) -> bool:
    return evidence.profile.on_gpu and framework_of(evidence.plan.machine).tunes_gpus


def _start(worker: Worker, *, on_gpu: bool) -> str | None:
    """Starts the worker before the races are timed. Returns why uncliff's kernels cannot race, or None."""
    try:
        if on_gpu:
            return worker.ask(
                Describe(), call_seconds=_DESCRIBING_SECONDS, total_seconds=_DESCRIBING_SECONDS
            ).missing_gpu_kernels
        if not worker.starts_at_once:
            worker.start()
    except WorkerLost:
        worker.close()
    return worker.missing_kernels


def _note_what_was_not_raced(evidence: Evidence, scheduler: RaceScheduler, advice: str) -> None:
    noticeable, step_seconds = 0.05 * evidence.expected_step_seconds(), evidence.profile.step.seconds
    failed_seconds = sum(seconds for seconds, _ in scheduler.failures)
    if scheduler.unraced_seconds > noticeable:
        share = min(1.0, scheduler.unraced_seconds / step_seconds)
        evidence.notes.append(f"{share:.0%} of the step was not raced for lack of time. {advice}")
    if failed_seconds > noticeable:
        share, why = min(1.0, failed_seconds / step_seconds), max(scheduler.failures)[1].rstrip(".")
        evidence.notes.append(f"The race could not run for {share:.0%} of the step: {why}.")
    fleeting = [each for each in evidence.profile.operators if is_fleeting(each, evidence.profile)]
    if (seconds := sum(each.seconds_per_step for each in fleeting)) > noticeable:
        kinds = ", ".join(dict.fromkeys(kind_of(each.problem) for each in fleeting))
        evidence.notes.append(
            f"{min(1.0, seconds / step_seconds):.0%} of the step stays on stock ({kinds}): its shapes or options "
            "change at every step, and a fix would serve only those that were seen."
        )
    ours = [each for race in evidence.races for each in race.entrants if each.candidate.startswith("triton-")]
    if ours and all(each.outcome in ("failed", "crashed") for each in ours):
        evidence.notes.append(f"No Triton kernel could run: {ours[0].detail.rstrip('.')}.")
    if step_seconds:
        evidence.unraced_share = min(1.0, (scheduler.unraced_seconds + failed_seconds) / step_seconds)


def drop_if_negligible(evidence: Evidence) -> None:
    """Drops a plan that has only entries, if together they promise too little to prove."""
    only_entries = replace(evidence.plan, entries=[]).empty
    if (
        only_entries
        and evidence.expected_step_seconds() > (1 - _LEAST_EXPECTED_GAIN) * evidence.profile.step.seconds
    ):
        evidence.drop_plan(None)
