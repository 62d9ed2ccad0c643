"""Takes a script through capture, races and proof."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path

from uncliff.errors import UncliffError, tolerate
from uncliff.frameworks import PYTORCH, framework_of
from uncliff.inprocess.events import Limit
from uncliff.model.evidence import Evidence
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan
from uncliff.model.race import Race, Winner
from uncliff.model.report import Proof
from uncliff.operators.cost import flops
from uncliff.process.processes import describe_status
from uncliff.race.statistics import is_decided
from uncliff.rules.verdict import has_changed_results
from uncliff.run.planning.planning import Options, Progress, evidence_from, make_plan
from uncliff.run.proof.confirm import Confirmer
from uncliff.run.proof.gpu_experiments import look_past_searches, observe_gpu
from uncliff.run.proof.proving import prove
from uncliff.run.proof.region_race import seconds_for_regions
from uncliff.run.recording.recording import Recording
from uncliff.run.recording.runner import ScriptRunner
from uncliff.run.recording.script import Script, shell_line
from uncliff.system.cache import cache_file, read_cached, remove_cached, write_cached

_LONGEST_CAPTURE_SECONDS = 180.0
_LONGEST_STARTUP_SECONDS = 600.0
_SHORTEST_STARTUP_SECONDS = 30.0
_WORKER_START_SECONDS = 6.0
_RESERVED_ROUNDS = 5  # Of the proof, for which the races leave time.
_OWN_SECONDS = 55.0  # The whole job, less one start-up of the script and all of its steps.
_OWN_GPU_SECONDS = 255.0  # Kernels are compiled and searched for.

Planner = Callable[[Evidence, Options, Progress, float], None]


class ScriptFailed(UncliffError):
    """Says that the script failed before any tensor work, so there is nothing to report."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def diagnose(
    runner: ScriptRunner, options: Options, progress: Progress, planner: Planner = make_plan
) -> tuple[Evidence, int]:
    """Captures the script, plans and proves. Gives the evidence, and the script's own exit status."""
    start = time.monotonic()
    first = runner.capture(_capture_limit(options))
    if first.stopped:
        print(file=sys.stderr)  # Its progress bar may have left a line unfinished.
    evidence = evidence_from(first)
    failure = f"{describe_status(first.status)}{runner.failure_place}"
    cut_off_in_setup = first.state.only_set_up and (first.status or first.stopped)
    no_work = cut_off_in_setup or not (evidence.profile.operators or first.steps)
    has_arithmetic = any(flops(each.problem) for each in evidence.profile.operators)
    only_prepared = first.kind == "operator" and len(first.steps) < 2 and not has_arithmetic
    if first.status and (no_work or only_prepared):
        raise ScriptFailed(f"{runner.script.title} {failure} before any tensor work.", first.status)
    if no_work:
        raise _nothing_captured(first, runner.script.title)
    if first.stopped and first.kind in ("module", "operator") and options.steps is None:
        evidence.notes.append("Only inference ran in these steps. If training follows, raise --steps.")
    if first.status:
        evidence.notes.insert(0, f"The script {failure}; this is what it did until then.")

    budget = options.budget_seconds
    usual = _OWN_GPU_SECONDS if evidence.profile.on_gpu else _OWN_SECONDS
    allowed = usual if budget is None else _SHORTEST_STARTUP_SECONDS + 3 * budget

    def seconds_left() -> float:
        return allowed + first.overhead_seconds - (time.monotonic() - start - runner.step_seconds)

    evidence.unproven = (
        f"the script {failure}" if first.status else _why_not_run_again(first, options, runner)
    )
    if first.state.world_size > runner.ranks:
        evidence.unproven = evidence.unproven or "the script starts its other ranks itself"
        program = "SCRIPT" if runner.script.is_command else shell_line(runner.script.words)
        evidence.notes.append(
            f"Only 1 of {first.state.world_size} ranks was captured. To compare them all and prove the plan: "
            f"torchrun --nproc-per-node {first.state.world_size} -m uncliff run {program}"
        )
    if options.confirm and not (options.keep_writes or first.status or first.state.world_size > 1):
        look_past_searches(evidence, first, runner, _capture_limit(options), progress)
    runner.forgets_searches = evidence.profile.searches_at_new_sizes
    if options.plan:
        _adopt(evidence, options.plan)
    else:
        observe_gpu(evidence, first, None if evidence.unproven else runner.repeat, progress)
        proof_seconds = _RESERVED_ROUNDS * first.overhead_seconds
        proof_seconds += seconds_for_regions(first, evidence.profile.step.seconds)
        proof_seconds = 0.0 if evidence.unproven else proof_seconds
        planner(evidence, options, progress, seconds_left() - proof_seconds - _WORKER_START_SECONDS)
    if evidence.unproven is None:
        most_seconds = options.budget_seconds if options.plan else None
        confirmer = Confirmer(
            runner, first, seconds_left, progress, most_seconds=most_seconds, allowed_seconds=allowed
        )
        earlier = read_cached(_proof_file(runner.script, options.plan), Proof) if options.plan else None
        prove(evidence, confirmer, experiment=not options.plan, earlier=earlier)
        _keep_if_undecided(evidence, runner.script, options.plan)
    if evidence.proof and not evidence.profile.on_gpu:  # So that a report has one figure for stock's step.
        evidence.profile = evidence.profile.scaled_to(evidence.proof.stock_step_seconds)
    evidence.script_step_seconds = runner.step_seconds
    return evidence, first.status


def _adopt(evidence: Evidence, plan: Plan) -> None:
    """Takes a plan's entries for the results of races."""
    ours, theirs = evidence.plan.machine, plan.machine
    if ours.framework != theirs.framework or not set(theirs.devices.values()) & set(ours.devices.values()):
        raise UncliffError(
            f"The plan was made for {theirs.framework} on {', '.join(theirs.devices.values())}, and the script "
            f'runs {ours.framework} on {", ".join(ours.devices.values())}. Run "uncliff run SCRIPT" here.'
        )
    evidence.plan = plan
    for entry in plan.entries:
        winner = Winner(
            entry.candidate, entry.candidate, "an earlier run found a faster kernel", entry.speedup, None
        )
        evidence.races.append(Race(entry.problem, 0.0, [], winner, entry.outputs))


def _proof_file(script: Script, plan: Plan) -> Path:
    edited = 0
    for word in script.words:
        with tolerate(OSError):
            if word == script.name or word.endswith((".py", ".sh")):  # As in `python train.py`.
                edited += Path(word).stat().st_mtime_ns
    return cache_file("proof", plan, ascii([script.words, Path.cwd()]), edited)


def _keep_if_undecided(evidence: Evidence, script: Script, given: Plan | None) -> None:
    """Keeps the timings for `uncliff prove`, which would be a second chance for noise if it began anew."""
    plan = given if given and evidence.plan.empty else evidence.plan
    if given and evidence.plan.empty and not has_changed_results(evidence):
        evidence.notes.append("The plan's file is left as it was.")
    if plan.empty or not (evidence.speedup and evidence.proof):
        return
    if is_decided(evidence.speedup):
        with tolerate(UncliffError):
            remove_cached([_proof_file(script, plan)], [])
    else:
        write_cached(_proof_file(script, plan), evidence.proof)


def _capture_limit(options: Options) -> Limit:
    if (budget := options.budget_seconds) is not None:
        return Limit(budget, max(budget, _SHORTEST_STARTUP_SECONDS), options.steps)
    seconds = _LONGEST_CAPTURE_SECONDS * max(1, (options.steps or 0) / 3)
    return Limit(seconds, _LONGEST_STARTUP_SECONDS, options.steps)


def _why_not_run_again(first: Recording, options: Options, runner: ScriptRunner) -> str | None:
    if options.keep_writes:
        return "--keep-writes was given"
    if not options.confirm:
        return "--no-confirm was given"
    # A lone loss precedes its gradients, which only a PyTorch process's call checks can compare.
    comparable = first.kind not in ("optimizer", "backward") or (
        runner.ranks == 1 and framework_of(Machine(first.state.framework, {})) is PYTORCH
    )
    # Where the script ends after one step, its first calls are what the user waits for.
    if len(first.steps) > 1 or (first.steps and not first.stopped and comparable):
        return None
    return "no step repeated" + (f"; raise --{first.stopped.reason}" if first.stopped else "")


def _nothing_captured(first: Recording, title: str) -> UncliffError:
    # A graph shows its operators only once it returns.
    if first.stopped and first.stopped.reason == "budget":
        return UncliffError(f"{title} was stopped before its first step returned. Raise --budget.")
    if first.stopped:
        return UncliffError(
            f"{title} did no tensor work in its first {first.wall_seconds:.0f} s, and was stopped. "
            "If it needs longer to start, raise --budget."
        )
    if not first.state.framework:
        return UncliffError(f"{title} did no tensor work: it never imported PyTorch or TensorFlow.")
    return UncliffError(f"{title} did no tensor work: no operator ran in its main process.")
