"""Judges whether a run with the plan computed what stock did."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Literal

from uncliff.inprocess.events import Checked, Digest, RegionChecked
from uncliff.model.report import Agreement

StepDigests = list[list[Digest]]

# Relative differences that rounding explains without further evidence.
_TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}
_FULL_PRECISION_TOLERANCE = 1e-4
_SENSITIVITY_FACTOR = 10.0
_FIRST_OUTPUT_FACTOR, _UNRELATED = 100.0, 0.5


def judge_agreement(
    stock: StepDigests,
    stock_again: StepDigests,
    plan: StepDigests,
    dtypes: set[str],
    perturbed: Callable[[], StepDigests],
) -> Agreement:
    """Compares the plan's results with stock's.

    `perturbed` runs stock with rounding noise. It is called only if plain rounding is no excuse.
    """
    kind = "loss" if has_losses(stock) else "output"
    of: Literal["losses", "outputs"] = "losses" if kind == "loss" else "outputs"
    tolerance = _tolerance(stock, dtypes)

    own_noise = _differences(stock, stock_again, kind)
    if not any(digest.of == kind for step in stock for digest in step):
        return Agreement("nothing to compare")
    # Only the steps in which stock is finite and repeats itself can tell anything.
    finite = _leading(all(digest.numbers is not None for digest in step) for step in stock)
    comparable = min(finite, _leading(noise <= tolerance for noise in own_noise))
    differences = _differences(stock, plan, kind)[:comparable]
    sensitivity = None
    if any(difference > tolerance for difference in differences):
        noise = _differences(stock, perturbed(), kind)[:comparable] if max(differences) < math.inf else []
        # Chaos sets in a step sooner or later from one run to the next.
        allowed = [
            _SENSITIVITY_FACTOR * max(noise[: step + 2], default=0.0) for step in range(len(differences))
        ]
        sensitivity = _shown(max(noise, default=math.inf))
        if any(each > max(tolerance, limit) for each, limit in zip(differences, allowed, strict=True)):
            return Agreement("differ", of, _shown(max(differences)), sensitivity, len(differences))
    status: Literal["agree", "non-finite", "unrepeatable"] = "agree"
    compared = sum(any(digest.of == kind for digest in step) for step in stock[: len(differences)])
    if finite < len(stock) and finite == comparable:
        status = "non-finite"
    elif comparable < len(stock) and compared < _fewest_steps(of):
        status = "unrepeatable"
    elif not compared:
        return Agreement("nothing to compare")
    tokens_differ = any(_differences(stock, plan, "tokens")[:comparable])
    return Agreement(status, of, max(differences, default=None), sensitivity, compared, tokens_differ)


def has_losses(steps: StepDigests) -> bool:
    return any(digest.of == "loss" for step in steps for digest in step)


def needs_call_checks(agreement: Agreement) -> bool:
    """Tells whether outputs have drifted too far to vouch for the calls that made them."""
    drifted = agreement.of == "outputs" and (agreement.difference or 0.0) > _FULL_PRECISION_TOLERANCE
    return drifted or agreement.status == "differ"


def agreement_by_calls(
    whole: Agreement,
    stock: StepDigests,
    plan: StepDigests,
    checked: StepDigests,
    calls: Sequence[Checked | RegionChecked],
    dtypes: set[str],
) -> Agreement:
    """Judges outputs by the calls of a checking run, which all passed: a loop amplifies any rounding.

    `whole` is the judgement of the runs as a whole. It stands where single calls cannot explain it.
    """
    if whole.of == "losses" or whole.difference is None or whole.status == "non-finite" or not calls:
        return whole
    tolerance = _tolerance(stock, dtypes)
    firsts = [[[each for step in run for each in step if each.of == "output"][:1]] for run in (stock, plan)]
    # Nothing has fed back into the first output, and a kernel that spoils its operands shows in the check.
    starts_apart = _differences(firsts[0], firsts[1], "output")[0] > min(
        _FIRST_OUTPUT_FACTOR * tolerance, _UNRELATED
    )
    if (
        starts_apart
        or max(_differences(stock, checked, "output")[: whole.steps], default=math.inf) > tolerance
    ):
        return whole
    worst, tokens_differ = (
        max(each.difference or 0.0 for each in calls),
        any(_differences(stock, plan, "tokens")),
    )
    return Agreement("agree", "outputs", worst, None, whole.steps, tokens_differ, by_call=True)


def why_not_compared(agreement: Agreement) -> str | None:
    """Says why too little was compared to tell right results from wrong ones, or gives None."""
    if agreement.status == "nothing to compare":
        return "the script gave no loss or output"
    if agreement.status == "unrepeatable":
        return f"the {agreement.of} differ from one stock run to the next"
    if agreement.status == "non-finite" and agreement.steps < _fewest_steps(agreement.of):
        return f"the script's own {agreement.of} are NaN or infinite"
    return None


def _tolerance(stock: StepDigests, dtypes: set[str]) -> float:
    dtypes = dtypes | {digest.dtype for step in stock for digest in step}
    return max(_TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE) for dtype in {"float32", *dtypes})


def _fewest_steps(of: str) -> int:
    return 2 if of == "losses" else 1  # The first loss comes before any gradient.


def _differences(reference: StepDigests, other: StepDigests, kind: str) -> list[float]:
    """Returns the largest relative difference of each step."""
    sizes = [
        math.hypot(*digest.numbers)
        for step in reference
        for digest in step
        if digest.of == kind and digest.numbers
    ]
    # A loss may pass through zero, where a relative difference means nothing.
    least_size = median(sizes) if sizes and kind == "loss" else 0.0
    differences = []
    for ours, theirs in zip(reference, other, strict=False):
        pairs = itertools.zip_longest(
            *([each for each in step if each.of == kind] for step in (ours, theirs))
        )
        differences.append(max((_difference(a, b, least_size) for a, b in pairs), default=0.0))
    return differences


def _difference(a: Digest | None, b: Digest | None, least_size: float) -> float:
    if a is None or b is None or a.numbers is None or b.numbers is None:
        return math.inf
    distance, size = math.dist(a.numbers, b.numbers), max(math.hypot(*a.numbers), least_size)
    return 0.0 if distance == 0 else distance / size if size else math.inf


def _leading(conditions: Iterable[bool]) -> int:
    return sum(itertools.takewhile(bool, conditions))


def _shown(value: float) -> float | None:
    return value if math.isfinite(value) else None
