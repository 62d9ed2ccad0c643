"""Runs the experiments and the proof, and decides what becomes of the plan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from uncliff.frameworks import PYTORCH, TENSORFLOW, FrameworkInfo, framework_of
from uncliff.model.evidence import Evidence
from uncliff.model.race import Race
from uncliff.model.report import Proof
from uncliff.rules.verdict import changed_results
from uncliff.run.planning.planning import race_runners_up
from uncliff.run.proof import pytorch_experiments, region_race, tensorflow_experiments
from uncliff.run.proof.confirm import Confirmation, Confirmer, RepeatFailed


@dataclass(frozen=True)
class Experiment:
    """Runs the script again to learn one thing, and adds it to the evidence."""

    run: Callable[[Evidence, Confirmer], None]
    framework: FrameworkInfo
    changes_plan: bool = False  # If so it comes before the proof, and otherwise after it.


EXPERIMENTS = [
    Experiment(pytorch_experiments.try_optimizer_forms, PYTORCH, changes_plan=True),
    Experiment(region_race.try_regions, PYTORCH, changes_plan=True),
    Experiment(pytorch_experiments.try_winners_in_model, PYTORCH, changes_plan=True),
    Experiment(pytorch_experiments.try_without_autograd, PYTORCH),
    Experiment(tensorflow_experiments.try_settings, TENSORFLOW, changes_plan=True),
    Experiment(tensorflow_experiments.compare_devices, TENSORFLOW),
]


def prove(
    evidence: Evidence, confirmer: Confirmer, *, experiment: bool = True, earlier: Proof | None = None
) -> None:
    """Keeps the evidence's plan only if it passes the proof."""
    framework = framework_of(evidence.plan.machine)
    experiments = [each for each in EXPERIMENTS if experiment and each.framework is framework]
    try:
        for each in experiments:
            if each.changes_plan:
                each.run(evidence, confirmer)
        if not evidence.plan.empty:
            gain = evidence.profile.step.seconds / max(evidence.expected_step_seconds(), 1e-9)
            runners_up = functools.partial(race_runners_up, evidence)
            _accept(evidence, confirmer.confirm(evidence.plan, gain, earlier, runners_up))
    except RepeatFailed as failure:
        evidence.notes.append(str(failure))
        evidence.unproven = "the script could not be run again"
        evidence.drop_plan("the script failed with it" if failure.blames_plan else "it could not be proven")
        return
    for each in experiments:
        if not each.changes_plan:
            with contextlib.suppress(RepeatFailed):  # The script needs what the experiment took away.
                each.run(evidence, confirmer)


def _accept(evidence: Evidence, confirmation: Confirmation) -> None:
    evidence.plan, evidence.speedup, evidence.proof = (
        confirmation.plan,
        confirmation.speedup,
        confirmation.proof,
    )
    evidence.notes += [note for note in confirmation.notes if note not in evidence.notes]
    if evidence.plan.settings.keep_freed_memory:
        evidence.trials = replace(evidence.trials, allocator=confirmation.allocator)
    for entry, call in confirmation.faults:
        evidence.findings.append(changed_results(evidence, entry, call.difference, call.stock_error))
        evidence.races = [
            _disqualified(race) if race.problem == entry.problem else race for race in evidence.races
        ]
    if confirmation.proof.agreement.status == "differ" and not confirmation.faults:
        evidence.findings.append(
            changed_results(evidence, None, confirmation.proof.agreement.difference, None)
        )
    if confirmation.objection:
        evidence.drop_plan(confirmation.objection)


def _disqualified(race: Race) -> Race:
    entrants = [
        replace(each, outcome="inaccurate", detail="on the script's own inputs")
        if each.outcome == "won"
        else each
        for each in race.entrants
    ]
    return replace(race, entrants=entrants, winner=None)
