"""The main job: capture, judge, race, prove."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from statistics import median
from typing import Protocol

from msgspec.structs import replace

from uncliff.errors import UncliffError
from uncliff.launch.confirm import Confirmation, Confirmer, Unconfirmed
from uncliff.launch.device_limits import limits_for
from uncliff.launch.events import Limit
from uncliff.launch.processes import describe_status
from uncliff.launch.profiling import profile_of
from uncliff.launch.racing import Racer
from uncliff.launch.runner import Runner
from uncliff.launch.settings_search import faults_are_costly, propose_settings
from uncliff.launch.trial import after_trial
from uncliff.launch.worker import Worker
from uncliff.model.evidence import Evidence
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, Settings, StartupSettings, entries_from
from uncliff.model.trials import AutogradTrial
from uncliff.race.heat import SURE_SPEEDUP

_LONGEST_CAPTURE_SECONDS = 180.0
_LONGEST_STARTUP_SECONDS = 600.0
_SHORTEST_STARTUP_SECONDS = 30.0
_RACE_SECONDS = 25.0
_SHORTEST_RACE_SECONDS = 5.0
_OWN_SECONDS = 85.0  # The whole job, less the script's own steps.
_WORKER_MEMORY_FACTOR = 1.4
_LEAST_EXPECTED_GAIN = 0.03


@dataclass(frozen=True)
class Options:
    steps: int | None = None
    budget_seconds: float | None = None
    confirm: bool = True
    unsafe: bool = False


class Progress(Protocol):
    def __call__(self, label: str, done: int = 0, total: int | None = None) -> None: ...


class ScriptFailed(UncliffError):
    """Before any tensor work, so there is nothing to report."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Diagnosis:
    """Holds what is known so far, so that an interruption can still report it."""

    def __init__(self, runner: Runner, options: Options, progress: Progress) -> None:
        self._runner, self._options, self._progress = runner, options, progress
        self._start = time.monotonic()
        self._first = runner.capture(_capture_limit(options))
        self.status = self._first.status
        profile = profile_of(self._first)
        if not profile.operators and not self._first.steps:
            raise self._nothing_captured()
        machine = Machine(self._first.state.framework, self._first.state.devices)
        self.evidence = Evidence(profile, Plan(machine=machine), notes=self._notes_on_capture())

    def investigate(self) -> None:
        self._race()
        evidence, first = self.evidence, self._first
        if self.status:
            evidence.unproven = f"the script {describe_status(self.status)}"
        elif not self._options.confirm:
            evidence.unproven = "--no-confirm was given"
        elif not first.steps or (
            len(first.steps) == 1 and first.stopped and first.stopped.reason == "budget"
        ):
            evidence.unproven = "the budget ran out before a step repeated; raise --budget"
        else:
            confirmer = Confirmer(self._runner, first, self._seconds_left, self._progress)
            try:
                self._prove(confirmer)
                self._try_without_autograd(confirmer)
            except Unconfirmed as failure:
                evidence.notes.append(str(failure))
                if evidence.proof is None:
                    evidence.unproven = "the script could not be run again"
                    self._drop_plan(
                        "the script failed with it" if failure.blames_plan else "it could not be proven"
                    )

    def _race(self) -> None:
        evidence, options, profile = self.evidence, self._options, self.evidence.profile
        with contextlib.closing(Worker(int(_WORKER_MEMORY_FACTOR * profile.peak_memory_bytes))) as worker:
            self._progress("Measuring the device")
            evidence.limits = limits_for(profile, evidence.plan.machine, worker)
            proposal = propose_settings(profile, worker, unsafe=options.unsafe)
            evidence.trials = proposal.trials
            seconds = max(options.budget_seconds or _RACE_SECONDS, _SHORTEST_RACE_SECONDS)
            racer = Racer(
                worker, seconds, threads=proposal.settings.threads or profile.threads, unsafe=options.unsafe
            )
            evidence.races = racer.race_profile(
                profile, evidence.limits, lambda *done: self._progress("Racing", *done)
            )
            if worker.missing_kernels:
                evidence.notes.append(worker.missing_kernels)
        entries = entries_from(evidence.races)
        evidence.plan = replace(
            evidence.plan,
            entries=entries,
            settings=proposal.settings,
            startup_settings=proposal.startup_settings,
        )
        fixed_seconds = evidence.expected_step_seconds()
        if racer.unraced_seconds > 0.05 * fixed_seconds:
            share = racer.unraced_seconds / profile.step.seconds
            evidence.notes.append(f"{share:.0%} of the step was not raced for lack of time. Raise --budget.")
        # A candidate's workspace faults too, though stock's step may not.
        large_gain = fixed_seconds < profile.step.seconds / 2
        if faults_are_costly(profile, fixed_seconds, expected=large_gain):
            evidence.plan = replace(
                evidence.plan, settings=replace(proposal.settings, keep_freed_memory=True)
            )
        if not evidence.plan.empty and not self._worth_proving():
            self._drop_plan(None)

    def _prove(self, confirmer: Confirmer) -> None:
        evidence = self.evidence
        narrow = [entry for entry in evidence.plan.entries if entry.speedup < SURE_SPEEDUP]
        # The trial and the two runs of the proof, each with the script's start-up.
        if narrow and self._seconds_left() > 3 * self._first.overhead_seconds:
            trial = confirmer.repeat("Trying the winners in the model", "trial", evidence.plan)
            evidence.races = after_trial(evidence.races, evidence.plan, trial)
            evidence.plan = replace(evidence.plan, entries=entries_from(evidence.races))
            if not self._worth_proving():
                self._drop_plan(None)
        if not evidence.plan.empty:
            self._accept(confirmer.confirm(evidence.plan))

    def _accept(self, confirmation: Confirmation) -> None:
        evidence, proof = self.evidence, confirmation.proof
        evidence.plan, evidence.speedup, evidence.proof = confirmation.plan, confirmation.speedup, proof
        evidence.notes += confirmation.notes
        if not self._first.state.seeded:
            evidence.notes.append("The script is unseeded, so uncliff gave every run the same random seed.")
        if evidence.plan.settings.keep_freed_memory and evidence.trials:
            evidence.trials = replace(evidence.trials, allocator=confirmation.allocator)
        if proof.agreement.status == "differ":
            self._drop_plan(f"the {proof.agreement.of} changed by more than rounding explains")
        elif not confirmation.fits_memory:
            self._drop_plan(f"peak memory grew by {proof.plan_peak_bytes / proof.stock_peak_bytes - 1:.0%}")
        elif confirmation.speedup.low <= 1:
            self._drop_plan("its gain could not be told from noise")

    def _try_without_autograd(self, confirmer: Confirmer) -> None:
        first, evidence = self._first, self.evidence
        trains = first.state.has_optimizer or any(
            site.pass_ != "forward" for operator in evidence.profile.operators for site in operator.sites
        )
        if first.kind != "module" or trains or not first.state.outputs_need_grad or evidence.trials is None:
            return
        with contextlib.suppress(Unconfirmed):  # Then the script does need its gradients.
            on = confirmer.repeat("Timing stock", "time", None)
            off = confirmer.repeat("Timing without autograd", "no-grad", None)
            seconds = (
                median(step.seconds for step in on.steady_steps),
                median(step.seconds for step in off.steady_steps),
            )
            trial = AutogradTrial(seconds, (on.peak_memory_bytes, off.peak_memory_bytes))
            evidence.trials = replace(evidence.trials, autograd=trial)

    def _worth_proving(self) -> bool:
        evidence = self.evidence
        has_settings = (
            evidence.plan.settings != Settings() or evidence.plan.startup_settings != StartupSettings()
        )
        return (
            has_settings
            or evidence.expected_step_seconds() < (1 - _LEAST_EXPECTED_GAIN) * evidence.profile.step.seconds
        )

    def _drop_plan(self, why: str | None) -> None:
        self.evidence.plan = Plan(machine=self.evidence.plan.machine)
        self.evidence.dropped = why

    def _seconds_left(self) -> float:
        budget = self._options.budget_seconds
        spent = time.monotonic() - self._start - self._runner.step_seconds
        return (_OWN_SECONDS if budget is None else _SHORTEST_STARTUP_SECONDS + 2 * budget) - spent

    def _notes_on_capture(self) -> list[str]:
        notes = (
            [f"The script {describe_status(self.status)}; this is what it did until then."]
            if self.status
            else []
        )
        if len(self._first.steps) < 2:
            notes.append("No step repeated, so these times include first-call costs.")
        return notes

    def _nothing_captured(self) -> UncliffError:
        first, title = self._first, self._runner.script.title
        if first.status:
            return ScriptFailed(
                f"{title} {describe_status(first.status)} before any tensor work.", first.status
            )
        if first.stopped:
            return UncliffError(
                f"{title} did no tensor work in its first {first.wall_seconds:.0f} s, and was stopped. "
                "If it needs longer to start, raise --budget."
            )
        if not first.state.framework:
            return UncliffError(f"{title} did no tensor work: it never imported PyTorch.")
        return UncliffError(
            f"{title} did no tensor work that uncliff can time: no module, convolution, matrix product or "
            "attention ran in its main process."
        )


def _capture_limit(options: Options) -> Limit:
    if options.budget_seconds is not None:
        return Limit(
            options.budget_seconds, max(options.budget_seconds, _SHORTEST_STARTUP_SECONDS), options.steps
        )
    return Limit(
        _LONGEST_CAPTURE_SECONDS * max(1, (options.steps or 0) / 3), _LONGEST_STARTUP_SECONDS, options.steps
    )
