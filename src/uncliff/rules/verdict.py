"""Gives the verdict, in one word and one sentence."""

from __future__ import annotations

from typing import NamedTuple

from uncliff.model.evidence import Evidence, has_roofline
from uncliff.model.plan import PlanEntry
from uncliff.model.report import Agreement, Finding, Proof, Speedup, Verdict
from uncliff.model.units import counted, duration, factor, percent, times
from uncliff.operators.cost import flops, limit_is_reachable
from uncliff.operators.naming import kind_of, shapes_of
from uncliff.race.statistics import rules_out_gain
from uncliff.rules.layers import layer_label, location_of
from uncliff.rules.rule import GITHUB, Rule
from uncliff.rules.script import SMALL_CALL_SECONDS, bypasses_dispatcher
from uncliff.rules.tables import step_parts

_HEALTHY_SHARE = 0.25  # Of the roofline, over the whole step.
_AMPLE_SHARE = 0.5
_SMALL_GAIN = 1.15
_MUCH_UNRACED, _MUCH_UNJUDGED = 0.25, 0.5  # Of the step.
_LONG_GPU_CALL = 2e-3  # Seconds.
_NAMED_SHARE, _MOST_NAMED = 0.05, 3
GO_ON_PROVING = "`uncliff prove` goes on from here."

RESULTS_CHANGED = Rule(
    code="results-changed",
    explanation="A fix that passed its race changed the script's results by more than rounding explains. uncliff "
    "computes each planned call both ways on the script's own inputs, takes out the fixes at fault, and proves the "
    "rest. If no single call is at fault, the whole plan is dropped.",
    fix="Nothing: the plan does not hold that fix.",
    sources=(f"{GITHUB}/pytorch/pytorch/blob/main/docs/source/notes/numerical_accuracy.rst",),
)


def changed_results(
    evidence: Evidence, entry: PlanEntry | None, difference: float | None, stock_error: float | None
) -> Finding:
    """Makes the finding for an entry whose results are wrong, or for a plan with no entry to blame."""
    facts = [f"relative difference {difference:.0e}" if difference else "integers, NaNs or infinities differ"]
    if entry is None:
        message = "the plan as a whole changed the script's results, and no single fix could be blamed"
        return RESULTS_CHANGED.finding(message, facts, "Nothing: the plan was dropped.")
    if stock_error is not None:
        facts.append(f"stock is {stock_error:.0e} from the same call in a higher precision")
    problem = entry.problem
    operators = [each for each in evidence.profile.operators if each.problem == problem]
    return RESULTS_CHANGED.finding(
        f'"{entry.candidate}" changed the result of {kind_of(problem)} {shapes_of(problem)} on the script\'s inputs',
        facts,
        layer=layer_label(operators) if operators else None,
        location=location_of(operators) if operators else None,
    )


def has_changed_results(evidence: Evidence) -> bool:
    return any(finding.code == RESULTS_CHANGED.code for finding in evidence.findings)


def verdict_of(evidence: Evidence, findings: list[Finding]) -> tuple[Verdict, str]:
    verdict, summary = _verdict(evidence, findings)
    if beaten := next((finding for finding in findings if finding.code == "gpu-not-faster"), None):
        if evidence.plan.empty:
            return "slow", f"slow: {beaten.message}; {beaten.evidence[0]}."
        return verdict, f"{summary} Even so, {beaten.message}."
    return verdict, summary


def _verdict(evidence: Evidence, findings: list[Finding]) -> tuple[Verdict, str]:
    profile, speedup, proof = evidence.profile, evidence.speedup, evidence.proof
    step = f"{duration(profile.step.seconds)} a step"
    if speedup and proof and not evidence.plan.empty and speedup.low <= 1:
        measured = f"It measured {times(speedup.median)} ({_measured(speedup, proof)})"
        caution = "inconclusive. The plan is kept, but time ran out before its proof could decide"
        return (
            "inconclusive",
            f"{caution}. {measured}. {_agreed(proof.agreement)} {GO_ON_PROVING}",
        )
    if speedup and proof and not evidence.plan.empty:
        return (
            "faster",
            f"{times(speedup.median)} faster with the plan ({_measured(speedup, proof)}). {_agreed(proof.agreement)}",
        )
    if not evidence.plan.empty:
        gain = profile.step.seconds / evidence.expected_step_seconds()
        expected = f"The races suggest {times(gain)}" if gain > 1.01 else "Other process settings may help"
        unproven = f"inconclusive. {expected}, but this is not proven: {evidence.unproven}."
        return "inconclusive", unproven + _costliest(evidence)

    pace = _pace_of(evidence)
    share = pace.judged_share if pace and pace.unjudged < _MUCH_UNJUDGED else 0.0
    slow = any(finding.severity == "warning" and finding.code != "non-finite" for finding in findings)
    waits = profile.on_gpu and any(finding.code in ("overhead-bound", "launch-bound") for finding in findings)
    healthy = share >= _HEALTHY_SHARE and not slow and not waits
    # Only a measurement that worked can say that a fix does not pay.
    little_room = speedup and share >= _AMPLE_SHARE and speedup.low <= 1 and speedup.high < _SMALL_GAIN
    agrees = proof and proof.agreement.status == "agree"
    no_gain = speedup and agrees and (rules_out_gain(speedup) or little_room)
    if evidence.dropped and not (no_gain and pace):
        measured = (
            f" It measured {times(speedup.median)} ({_measured(speedup, proof)})."
            if speedup and proof
            else ""
        )
        return (
            "inconclusive",
            f"inconclusive. A plan was dropped, because {evidence.dropped}.{measured}{_costliest(evidence)}",
        )
    if bypasses_dispatcher(profile) and not slow:
        why = "the step's kernels bypass PyTorch's dispatcher, as a replayed graph's do"
        return "inconclusive", f"inconclusive: {why}. `uncliff trace` can judge a profile of it."
    # A slow search says nothing of later steps.
    searched = any(finding.code == "kernel-search" for finding in findings)
    if pace is None or not (profile.steady or (slow and not searched) or healthy):
        why = (
            "no step repeated, so first calls may be all that was timed"
            if evidence.limits
            else "the device's limits could not be measured"
        )
        return "inconclusive", f"inconclusive: {why}."
    runs = "its costly operators run" if profile.on_gpu else "it runs"
    speed = f"At {step} {runs} at {percent(pace.share)} of this device's limit"
    if healthy and (evidence.unraced_share <= _MUCH_UNRACED or share >= _AMPLE_SHARE):
        rest = _where_the_rest_goes(evidence) if pace.share < _AMPLE_SHARE else ""
        return "healthy", f"healthy. {speed}, and no fix pays.{rest}"
    if evidence.unraced_share > _MUCH_UNRACED:
        opening = f"inconclusive: {percent(evidence.unraced_share)} of the step was not raced"
    elif not slow and pace.unjudged >= _MUCH_UNJUDGED:
        why = f"no reachable limit is known for {percent(min(pace.unjudged, 1))} of its work"
        return "inconclusive", f"inconclusive at {step}: no fix was found, and {why}.{_costliest(evidence)}"
    elif not slow and any(finding.code == "busy-machine" for finding in findings):
        opening = "inconclusive: the machine was busy with other work"
    else:
        return "slow", f"slow, with no fix found that uncliff can apply. {speed}.{_costliest(evidence)}"
    return "inconclusive", f"{opening}. {speed}.{_costliest(evidence)}"


class _Pace(NamedTuple):
    share: float  # Of the device's limit.
    judged_share: float  # The same, leaving out the work that has no limit within reach.
    unjudged: float  # That work's share of the step.


def _pace_of(evidence: Evidence) -> _Pace | None:
    step, operators = evidence.profile.step, evidence.profile.operators
    timed = [each for each in operators if has_roofline(each)]
    if timed and evidence.share_of_limit(timed) is None:
        return None
    whole, unjudged = step.seconds, step.compiled_seconds
    if evidence.profile.on_gpu:  # There, small operators take half of a sound eager step.
        operators = [
            each for each in operators if flops(each.problem) or each.call_seconds > _LONG_GPU_CALL
        ] or operators
        whole = sum(each.seconds_per_step for each in operators) + unjudged
    best = judged_best = 0.0
    for each in operators:
        # Data in a cache beats the roofline, which must not make up for a slow operator elsewhere.
        least = min(each.calls_per_step * evidence.best_call_seconds(each), each.seconds_per_step)
        best += least * has_roofline(each)
        if limit_is_reachable(each.problem):
            judged_best += least
        elif each.call_seconds > SMALL_CALL_SECONDS:
            unjudged += each.seconds_per_step
    whole = max(whole, 1e-9)
    return _Pace(best / whole, judged_best / max(whole - unjudged, 1e-9), unjudged / whole)


def _where_the_rest_goes(evidence: Evidence) -> str:
    """Names the largest parts of the step's time beyond the device's limit."""
    parts = step_parts(evidence.profile)
    whole = sum(parts.values())
    for each in evidence.profile.operators:
        if (kind := kind_of(each.problem)) in parts and has_roofline(each):
            parts[kind] -= min(each.calls_per_step * evidence.best_call_seconds(each), each.seconds_per_step)
    names = sorted(parts, key=parts.__getitem__, reverse=True)[:_MOST_NAMED]
    names = [name for name in names if parts[name] >= _NAMED_SHARE * whole] or names[:1]
    listed = ", ".join(f"{name} ({percent(parts[name] / whole)} of the step)" for name in names)
    return f" The time beyond the limit goes to {listed}." if names else ""


def _costliest(evidence: Evidence) -> str:
    """Says which part of the step is the largest."""
    parts = step_parts(evidence.profile)
    name = max(parts, key=parts.__getitem__, default=None)
    return (
        f" The step's largest part is {name} ({percent(parts[name] / sum(parts.values()))})." if name else ""
    )


def _measured(speedup: Speedup, proof: Proof) -> str:
    steps = f"{duration(proof.stock_step_seconds)} -> {duration(proof.plan_step_seconds)} a step"
    return f"{steps}, 95% interval {factor(speedup.low)}-{times(speedup.high)}"


def _agreed(agreement: Agreement) -> str:
    subject = agreement.of.capitalize()
    closeness = f"agree to {agreement.difference:.0e}" if agreement.difference else "are identical"
    if agreement.status == "nothing to compare":
        return "It gave no loss or output to compare; each fix was checked against float64."
    if agreement.status == "unrepeatable":
        return f"{subject} cannot be compared: they differ from one stock run to the next."
    if agreement.status == "non-finite":
        before = f"{closeness} for {counted(agreement.steps, 'step')}, and then " if agreement.steps else ""
        return f"{subject} {before}cannot be compared: the script's own are NaN or infinite."
    if agreement.by_call:
        closeness += ", call by call on the same inputs"
    if agreement.stock_sensitivity is not None:
        closeness += f" (rounding noise alone moves stock's by {agreement.stock_sensitivity:.0e})"
    tokens = " Some generated tokens differ, as they can at a near tie." if agreement.tokens_differ else ""
    return f"{subject} {closeness}.{tokens}"
