"""Reports the modules that the plan runs as regions, and those that it could not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from uncliff.model.evidence import Evidence
from uncliff.model.report import Finding
from uncliff.model.trials import ModuleTrial
from uncliff.model.units import counted, duration, times
from uncliff.rules.rule import Rule, pytorch_check

_FIXES = {"replay": "native replay", "compile": "Inductor", "graph": "GPU graph"}

SLOW_MODULE = Rule(
    code="slow-module",
    explanation="A module spends much of its time in Python and in light operators, each of which reads and writes "
    "whole tensors. Traced once and run as a whole, it measured faster in the script. Tracing costs some seconds in "
    "each process, and the finding says after how many steps that is repaid.",
    applies_to="PyTorch 2.9 and later.",
    fix="`uncliff run SCRIPT` puts it in the plan, and `uncliff apply SCRIPT` uses it.",
)


@pytorch_check
def slow_modules(evidence: Evidence) -> Iterator[Finding]:
    fixes = evidence.module_fixes()
    compiled = sum(each.compile_seconds for each in fixes if each.strategy == "compile")
    # Inductor's cache spared the proof this much.
    cached = min(compiled, evidence.plan.compile_seconds - evidence.tracing_seconds())
    for (target, strategy), trials in _by_class(fixes).items():
        seconds, saved = sum(it.stock_seconds for it in trials), sum(it.saves_seconds for it in trials)
        calls, tracing = sum(it.calls_per_step for it in trials), sum(it.compile_seconds for it in trials)
        cost = f"tracing and compiling took {duration(tracing)}"
        if strategy == "compile" and cached:
            tracing *= 1 - cached / compiled
            cost += f", and {duration(tracing)} once Inductor's cache held it"
        repaid = counted(math.ceil(tracing / saved), "step")
        yield SLOW_MODULE.finding(
            message=f"{duration(seconds)} a step in {counted(calls, 'call')}, slowed by Python and light operators",
            evidence=[f"timed in turns inside the script, with the plan's kernels on both sides; {cost}"],
            fix=f"{_FIXES[strategy]}, {times(seconds / (seconds - saved))}, repaid after {repaid}",
            layer=_name_of(target),
            location=trials[0].location,
            saves_seconds=saved,
        )


def region_notes(evidence: Evidence) -> list[str]:
    """Says why modules that were worth tracing stay on stock."""
    fixed = {each.call for each in evidence.module_fixes()}
    declined = [each for each in evidence.trials.modules if each.objection and each.call not in fixed]
    names: dict[tuple[str, str | None], list[str]] = {}
    for (target, strategy), trials in _by_class(declined).items():
        names.setdefault((strategy, trials[0].objection), []).append(_name_of(target))
    return [
        f"No {strategy} region for {', '.join(own)}: {objection}."
        for (strategy, objection), own in names.items()
    ]


def _by_class(trials: list[ModuleTrial]) -> dict[tuple[str, str], list[ModuleTrial]]:
    groups: dict[tuple[str, str], list[ModuleTrial]] = {}
    for each in trials:
        groups.setdefault((each.target, each.strategy), []).append(each)
    return groups


def _name_of(target: str) -> str:
    return target.rpartition(".")[2]
