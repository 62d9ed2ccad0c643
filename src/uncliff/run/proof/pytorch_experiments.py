"""Runs experiments on a whole PyTorch script."""

from __future__ import annotations

from collections import defaultdict
from statistics import median
from typing import get_args

from msgspec.structs import replace

from uncliff.inprocess.events import Trialled, Updated
from uncliff.model.evidence import Evidence
from uncliff.model.plan import CLIPPING, LEAST_OPTIMIZER_SPEEDUP, OptimizerForm, Plan, Region, entries_from
from uncliff.model.race import Race
from uncliff.model.trials import AutogradTrial, OptimizerTrial
from uncliff.race.reach import without_losses
from uncliff.race.scheduler import without_winner
from uncliff.race.winner import SURE_SPEEDUP
from uncliff.run.planning.planning import drop_if_negligible
from uncliff.run.proof.confirm import Confirmer, RepeatFailed
from uncliff.run.recording.recording import Recording

_LEAST_SPEEDUP = 1.03
_FEWEST_TELLING_CALLS = 8
_COSTLY_SHARE, _LEAST_SAVED_SHARE = 0.025, 0.02  # Of the step with the plan.


def try_winners_in_model(evidence: Evidence, confirmer: Confirmer) -> None:
    """Times narrow winners inside the script, where a win on a warm operator can vanish."""
    narrow = any(entry.speedup < SURE_SPEEDUP and not entry.packs_weights for entry in evidence.plan.entries)
    if narrow and confirmer.can_afford(runs=3):  # The proof's two must still fit.
        plan = replace(evidence.plan, regions=evidence.plan.optimizer_regions)
        trial = confirmer.repeat("Trying the winners in the model", "trial", plan)
        evidence.races = after_trial(evidence.races, evidence.plan, trial)
        evidence.plan = replace(evidence.plan, entries=entries_from(evidence.races))
        drop_if_negligible(evidence)


def try_optimizer_forms(evidence: Evidence, confirmer: Confirmer) -> None:
    """Races the forms of the optimizers' updates inside the script, where they take a share that matters."""
    operators = evidence.optimizer_operators()
    costly = (
        sum(each.seconds_per_step for each in operators) > _COSTLY_SHARE * evidence.expected_step_seconds()
    )
    # Ranks that rounded their updates differently would drift apart.
    if not costly or confirmer.has_mixed_ranks or not confirmer.can_afford(runs=2):
        return
    own = {each.problem for each in operators}
    # The rest of the step has its winners, so that the run is short.
    others = [entry for entry in evidence.plan.entries if entry.problem not in own]
    try:
        plan = Plan(machine=evidence.plan.machine, entries=others) if others else None
        run = confirmer.repeat("Racing the optimizer's forms", "optimizers", plan)
    except RepeatFailed:
        return
    trials = optimizer_trials(run.events(Updated))
    # A smaller saving could not be proven, and would make a healthy job's verdict inconclusive.
    if sum(each.saves_seconds for each in trials) <= _LEAST_SAVED_SHARE * evidence.expected_step_seconds():
        return
    replaced = own if any(trial.rule != CLIPPING for trial in trials) else set()
    why = "the optimizer's update is replaced as a whole"
    evidence.races = [
        without_winner(race, why) if race.problem in replaced else race for race in evidence.races
    ]
    evidence.trials = replace(evidence.trials, optimizers=trials)
    evidence.plan = replace(
        evidence.plan,
        entries=[entry for entry in evidence.plan.entries if entry.problem not in replaced],
        regions=[Region("optimizer", each.rule, each.form, round(each.speedup, 2)) for each in trials],
    )


def optimizer_trials(updates: list[Updated]) -> list[OptimizerTrial]:
    """Gives the fastest form of each rule that has a clear one, over the groups on which all took a turn."""
    least: dict[tuple[str, OptimizerForm], dict[int, dict[OptimizerForm, float]]] = defaultdict(dict)
    for each in updates:
        seconds = least[each.rule, each.stock_form].setdefault(each.group, {})
        seconds[each.form] = min(each.seconds, seconds.get(each.form, each.seconds))
    trials = []
    for (rule, stock), by_group in least.items():
        groups = [each for each in by_group.values() if stock in each]
        forms = [form for form in get_args(OptimizerForm) if groups and all(form in each for each in groups)]
        totals = {form: max(sum(each[form] for each in groups), 1e-9) for form in forms}
        best = min(totals, key=totals.__getitem__, default=None)
        if best and totals[stock] > LEAST_OPTIMIZER_SPEEDUP * totals[best]:
            trials.append(
                OptimizerTrial(rule, stock, best, totals[stock] / totals[best], totals[stock] - totals[best])
            )
    return trials


def try_without_autograd(evidence: Evidence, confirmer: Confirmer) -> None:
    """Measures what autograd costs a script that only infers."""
    first = confirmer.first
    sites = (site for operator in evidence.profile.operators for site in operator.sites)
    trains = first.state.has_optimizer or any(site.pass_ != "forward" for site in sites)
    if first.kind != "module" or trains or not first.state.outputs_need_grad:
        return
    on = confirmer.repeat("Timing stock", "time", None)
    off = confirmer.repeat("Timing without autograd", "no-grad", None)
    seconds_on, seconds_off = (median(step.seconds for step in run.steady_steps) for run in (on, off))
    trial = AutogradTrial((seconds_on, seconds_off), (on.peak_memory_bytes, off.peak_memory_bytes))
    evidence.trials = replace(evidence.trials, autograd=trial)


def _speedup_in_model(stock: list[float], planned: list[float]) -> float:
    """Goes by the medians. Two disturbed calls of a few would decide those, so the best calls may then overrule."""
    speedup = median(stock) / median(planned)
    is_doubtful = speedup < _LEAST_SPEEDUP and len(planned) < _FEWEST_TELLING_CALLS
    return max(speedup, min(stock) / min(planned)) if is_doubtful else speedup


def after_trial(races: list[Race], plan: Plan, trial: Recording) -> list[Race]:
    """Returns the races with the speed-ups that the trial saw, and without the winners that lost it."""
    samples: defaultdict[tuple[int, bool], list[float]] = defaultdict(list)
    for event in trial.events(Trialled):
        samples[event.entry, event.with_plan].append(event.seconds)
    speedups = {
        entry.problem: _speedup_in_model(samples[number, False], samples[number, True])
        for number, entry in enumerate(plan.entries)
        if samples[number, False] and samples[number, True]
    }

    def judged(race: Race) -> Race:
        speedup = speedups.get(race.problem)
        if race.winner is None or speedup is None:
            return race
        if speedup < _LEAST_SPEEDUP:
            return without_winner(race, f"{race.winner.speedup:.2f}x alone, but {speedup:.2f}x in the model")
        return replace(race, winner=replace(race.winner, speedup=speedup))

    return without_losses([judged(race) for race in races])
