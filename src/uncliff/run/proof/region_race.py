"""Races the strategies for the chosen modules inside the script, and adds the winners to the plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from msgspec.structs import replace

from uncliff.inprocess.events import RegionChecked, RegionTimed, RegionTraced
from uncliff.model.evidence import Evidence
from uncliff.model.plan import MOST_MEMORY_GROWTH, ModuleStrategy, Region
from uncliff.model.tracing_cost import TRACER_BYTES, has_room_for_tracer
from uncliff.model.trials import ModuleTrial
from uncliff.model.units import size
from uncliff.process.import_hooks import is_installed
from uncliff.race.timer import typical_seconds
from uncliff.run.planning.region_choice import (
    Choice,
    ModuleCalls,
    choose_regions,
    module_calls,
    tracing_seconds,
)
from uncliff.run.proof.confirm import Confirmer, RepeatFailed
from uncliff.run.recording.recording import Recording

_RUNS = 3  # That trace: the race, the proof, and its checks or a second round.
_USUAL_TRACING_SECONDS = 8.0  # In each, however little time is left.
_INDUCTOR_SECONDS, _INDUCTOR_FACTOR = 30.0, 8.0  # To start with an empty cache, and times the tracing.
_LEAST_SPEEDUP = 1.05
_LAUNCH_SECONDS, _LEAST_IDLE_SHARE = 1e-5, 0.1
_LEAST_SAVING, _LEAST_TOTAL_SAVING = 0.003, 0.03  # Of the step.


def seconds_for_regions(first: Recording, step_seconds: float) -> float:
    """Estimates what regions will add to a default run, for which the operators' races leave time."""
    chosen = choose_regions(module_calls(first), step_seconds, _USUAL_TRACING_SECONDS)
    is_raced = chosen and not why_tracer_is_too_large(first)
    return first.overhead_seconds + _RUNS * tracing_seconds(chosen) if is_raced else 0.0


def try_regions(evidence: Evidence, confirmer: Confirmer) -> None:
    """Races regions against stock's modules with the plan's operators, where light work holds enough time."""
    first, step_seconds = confirmer.first, evidence.expected_step_seconds()
    if reason := first.state.why_no_regions:
        evidence.notes.append(f"Regions were not tried: {reason}.")
        return
    spare, calls = confirmer.seconds_left() - _RUNS * first.overhead_seconds, module_calls(first)
    usual = choose_regions(calls, step_seconds, _USUAL_TRACING_SECONDS)
    chosen = choose_regions(calls, step_seconds, max(_USUAL_TRACING_SECONDS, spare / (2 * _RUNS)))
    if not chosen or confirmer.has_mixed_ranks:  # Ranks that rounded differently would drift apart.
        return
    if note := why_tracer_is_too_large(first):
        evidence.notes.append(note)
        return
    strategies, usual = _quick_strategies(evidence), usual or chosen
    if "cuda" not in evidence.plan.machine.devices or is_installed("triton"):
        # More time goes to Inductor first, and then to larger regions.
        if fitting := [each for each in (chosen, usual) if _seconds_with_inductor(each) <= spare]:
            chosen, strategies = fitting[0], [*strategies, "compile"]
        else:
            evidence.notes.append(
                "Inductor was not tried on the model's regions: it would take about "
                f"{_compiling_seconds(usual):.0f} s. "
                f"--budget {_budget_for(confirmer, _seconds_with_inductor(usual) - spare)} tries it."
            )
    if not strategies:
        return
    plan, rivals = evidence.plan, rivals_for(chosen, strategies, _compiling_seconds(chosen))
    try:
        raced = replace(plan, regions=[*plan.regions, *rivals])
        run = confirmer.repeat_and_check("Racing regions", "regions", raced, plan)
    except RepeatFailed as failure:
        evidence.notes.append(f"Regions were left out. {failure}")
        return
    confirmer.region_checks = run.events(RegionChecked)
    add_winners(evidence, chosen, rivals, run)


def why_tracer_is_too_large(first: Recording) -> str | None:
    if first.on_gpu or has_room_for_tracer(first.peak_memory_bytes, is_loaded=first.state.has_tracer):
        return None
    return (
        f"Regions were not tried: PyTorch's tracer would add {size(TRACER_BYTES)} or more to a peak of "
        f"{size(first.peak_memory_bytes)}, and a plan may add {MOST_MEMORY_GROWTH - 1:.0%}."
    )


def _compiling_seconds(chosen: list[Choice]) -> float:
    return _INDUCTOR_SECONDS + _INDUCTOR_FACTOR * tracing_seconds(chosen)


def _seconds_with_inductor(chosen: list[Choice]) -> float:
    return _compiling_seconds(chosen) + 2 * _RUNS * tracing_seconds(chosen)


def rivals_for(
    chosen: list[Choice], strategies: list[ModuleStrategy], compiling_seconds: float = 0.0
) -> list[Region]:
    modules = {each.called.call: each for choice in chosen for each in choice.with_fallbacks()}
    return [
        _region(each, strategy, each.tracing_seconds + (compiling_seconds if strategy == "compile" else 0))
        for each in modules.values()
        for strategy in strategies
    ]


def add_winners(evidence: Evidence, chosen: list[Choice], rivals: list[Region], run: Recording) -> None:
    """Adds the race's trials to the evidence, and its winners to the plan."""
    plan, trials = evidence.plan, module_trials(chosen, run)
    # Other work on the machine may have slowed the recorded steps, and not these.
    winners = winning_trials(trials, min([evidence.expected_step_seconds(), *run.step_seconds]))
    evidence.trials = replace(evidence.trials, modules=trials)
    regions = [
        replace(region, speedup=round(won.speedup, 2), compile_seconds=round(won.compile_seconds, 1))
        for region in rivals
        for won in winners
        if (won.call, won.strategy) == (region.call, region.strategy)
    ]
    evidence.plan = replace(plan, regions=[*plan.regions, *regions])


def _quick_strategies(evidence: Evidence) -> list[ModuleStrategy]:
    """Lists the strategies that need no compiler. A graph saves only the time in which its GPU would be idle."""
    step, expected = evidence.profile.step, evidence.expected_step_seconds()
    if not evidence.profile.on_gpu:
        return ["replay"]
    if step.gpu_busy_seconds is None:
        return ["graph"]
    # Faster kernels leave the GPU idle, once the host's launches take longer than they do.
    idle = max(step.seconds - step.gpu_busy_seconds, _LAUNCH_SECONDS * (step.gpu_launches or 0) - expected)
    return ["graph"] if idle > _LEAST_IDLE_SHARE * expected else []


def _budget_for(confirmer: Confirmer, lacking_seconds: float) -> int:
    """Gives a `--budget` under which so much more time would be left. The races take a third of what it allows."""
    return 30 * int((confirmer.allowed_seconds + lacking_seconds) / 60 + 1)


def _region(module: ModuleCalls, strategy: ModuleStrategy, seconds: float) -> Region:
    called = module.called
    return Region("module", called.target, strategy, 1.0, called.call, module.varies, seconds, module.axes)


def module_trials(chosen: list[Choice], run: Recording) -> list[ModuleTrial]:
    """Gives how each strategy did on each kind of call that the race reached."""
    timed, traced, checked = run.events(RegionTimed), run.events(RegionTraced), run.events(RegionChecked)
    raced = {each.call for each in timed}

    def reached(choices: list[Choice]) -> Iterator[ModuleCalls]:
        for choice in choices:
            yield choice.module
            if choice.module.called.call not in raced:
                yield from reached(choice.fallbacks)

    alike: defaultdict[str, list[ModuleCalls]] = defaultdict(list)
    for module in reached(chosen):
        alike[module.called.call].append(module)
    trials = []
    for call, strategy in dict.fromkeys((each.call, each.strategy) for each in traced if each.call in alike):
        attempts = [each for each in traced if (each.call, each.strategy) == (call, strategy)]
        stock, ours = (
            [it for it in timed if (it.call, it.strategy) == (call, arm)] for arm in (None, strategy)
        )
        objection = None
        if any((each.call, each.strategy, each.passed) == (call, strategy, False) for each in checked):
            objection = "its results differed from stock's"
        elif not (stock and ours):
            objection = next((each.declined for each in attempts if each.declined), "it had no turn")
        called, calls = alike[call][0].called, sum(each.calls for each in alike[call])
        trial = ModuleTrial(
            target=called.target,
            call=call,
            strategy=strategy,
            location=called.location,
            calls_per_step=calls,
            compile_seconds=sum(each.seconds for each in attempts),
            objection=objection,
        )
        if not objection:
            per_element, elements = typical_seconds(stock), fmean(each.size for each in stock + ours)
            trial = replace(
                trial,
                stock_seconds=calls * elements * per_element,
                speedup=per_element / typical_seconds(ours),
            )
        trials.append(trial)
    return trials


def winning_trials(trials: list[ModuleTrial], step_seconds: float) -> list[ModuleTrial]:
    """Picks each kind of call's fastest strategy. One that compiles for longer must be clearly faster."""
    best: dict[str, ModuleTrial] = {}
    for trial in sorted(trials, key=lambda each: each.strategy == "compile"):
        to_beat = best[trial.call].speedup if trial.call in best else 1.0
        if trial.speedup >= _LEAST_SPEEDUP * to_beat and trial.saves_seconds >= _LEAST_SAVING * step_seconds:
            best[trial.call] = trial
    is_enough = sum(each.saves_seconds for each in best.values()) >= _LEAST_TOTAL_SAVING * step_seconds
    return list(best.values()) if is_enough else []
