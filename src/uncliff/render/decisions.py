"""Shows the cache of raced problems, as lines of text."""

from __future__ import annotations

from uncliff.model.plan import Decision, Decisions
from uncliff.model.units import counted, times
from uncliff.operators.naming import shapes_of
from uncliff.render.facts import printable


def decision_lines(stored: Decisions) -> list[str]:
    heading = "; ".join(
        [*stored.machine.devices.values(), stored.machine.framework, counted(stored.threads, "thread")]
    )
    regions = (
        f"  {it.region.target}: {it.region.strategy}, {times(it.region.speedup)}"
        for it in stored.regions
        if not it.unspent_seconds
    )
    return [printable(line) for line in (heading, *map(_line, stored.decisions), *regions)]


def _line(decision: Decision) -> str:
    problem, entry = decision.problem, decision.entry
    what = f"  {problem.dtype} {problem.operator} {shapes_of(problem)}"
    if entry is None:
        return f"{what}: stock"
    sizes = f", for sizes {entry.sizes.smallest} to {entry.sizes.largest}" if entry.sizes else ""
    return f"{what}: {entry.candidate}, {times(entry.speedup)}{sizes}"
