"""The whole report, ready to paste into a thread."""

from __future__ import annotations

import re
from collections.abc import Iterable

from uncliff.model.naming import kind_of, shapes_of
from uncliff.model.report import Finding, Report
from uncliff.model.units import duration, percent, times
from uncliff.render.facts import facts_of, printable

_MOST_OPERATORS = 40
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$@]")


def to_markdown(report: Report) -> str:
    blocks = ["<!-- uncliff-report -->", f"# {_plain(report.subject)}", f"**{_plain(report.summary)}**"]
    facts = facts_of(report)
    if report.machine:
        facts.append(("Machine", "; ".join([*report.machine.devices.values(), report.machine.framework])))
    for device, limits in report.limits.items():
        peaks = ", ".join(
            f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in limits.flops_per_second.items()
        )
        facts.append((f"Limits of {device}", f"{peaks}, {limits.bytes_per_second / 1e9:.1f} GB/s"))
    blocks.append("\n".join(f"- {_plain(name)}: {_plain(fact)}" for name, fact in facts))
    if report.findings:
        blocks += ["## Findings", *map(_finding, report.findings)]
    if report.profile and report.profile.operators:
        blocks += ["## Costliest operators", _operators(report)]
    if report.next_command:
        blocks += ["## Next", f"    {printable(report.next_command)}"]
    return "\n\n".join(blocks) + "\n"


def _finding(finding: Finding) -> str:
    where = ", ".join(filter(None, (finding.layer, finding.location))) or "whole process"
    lines = [
        f"Cause: {finding.message}",
        *(f"Evidence: {line}" for line in finding.evidence),
        f"Fix: {finding.fix}",
    ]
    if finding.saves_seconds:
        lines.append(f"Saves: {duration(finding.saves_seconds)} a step")
    items = "\n".join(f"- {_plain(line)}" for line in lines)
    return f"### {_plain(finding.code)} ({finding.severity}): {_plain(where)}\n\n{items}"


def _operators(report: Report) -> str:
    assert report.profile is not None
    winners = {race.problem: race.winner for race in report.races}
    rows = [
        _row(("a step", "calls", "operator", "pass", "shapes", "layer", "served by", "of limit", "race")),
        "|--:|--:|---|---|---|---|---|--:|---|",
    ]
    for operator, share in zip(
        report.profile.operators[:_MOST_OPERATORS], report.shares_of_limit, strict=False
    ):
        problem, winner = operator.problem, winners.get(operator.problem)
        raced = (
            f"{winner.candidate}, {times(winner.speedup)}"
            if winner
            else "stock"
            if problem in winners
            else ""
        )
        cells = (
            duration(operator.seconds_per_step),
            f"{operator.calls_per_step:.3g}",
            f"{problem.dtype} {kind_of(problem)}",
            ", ".join(sorted({site.pass_ for site in operator.sites})),
            shapes_of(problem),
            next((site.module for site in operator.sites if site.module), ""),
            operator.backend,
            "" if share is None else percent(share) + (" (cached or fewer FLOPs)" if share > 1 else ""),
            raced,
        )
        rows.append(_row(cells))
    return "\n".join(rows)


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(_plain, cells)) + " |"


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
