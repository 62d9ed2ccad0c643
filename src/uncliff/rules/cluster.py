"""Finds causes that only a comparison of ranks shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import median

from msgspec.structs import replace

from uncliff.model.evidence import Evidence
from uncliff.model.ranks import Cluster, RankProfile, ranks_named
from uncliff.model.report import Finding, Report
from uncliff.model.tables import Column, Table
from uncliff.model.units import counted, duration, percent
from uncliff.rules.process import THREAD_OVERSUBSCRIPTION
from uncliff.rules.reporting import report_of
from uncliff.rules.rule import Rule
from uncliff.rules.verdict import GO_ON_PROVING

_FEWEST_STEPS = 2
_AMPLE_STEPS = 5
_LATE_SHARE = 0.2  # Of the step.
_LATE_SHARE_OF_FEW_STEPS = 0.35
_LEAST_LATE_SECONDS = 0.002
_STEPS_LATE_SHARE = 0.75
_COMMUNICATION_SHARE = 0.3
_EXPLAIN_WAITING = ("straggler", "communication-bound")

_Series = Callable[[RankProfile], list[float]]


def cluster_report(cluster: Cluster, evidence: Evidence, subject: str, next_command: str | None) -> Report:
    """Reports on a job of many ranks. `evidence` is that of rank 0's kind, with the whole cluster's proof."""
    steps = _SteadySteps(cluster)
    evidence.findings += [
        *_straggler(steps),
        *_communication(steps),
        *_crowding(cluster, evidence),
        *_on_other_kinds(cluster, evidence),
    ]
    report = report_of(evidence, subject, next_command)
    findings = report.findings
    if any(finding.code in _EXPLAIN_WAITING for finding in findings):
        findings = [finding for finding in findings if finding.code != "overhead-bound"]
    hosts = counted(len({rank.host for rank in cluster.ranks}), "node")
    racing_ranks = ranks_named([kind.ranks[0] for kind in cluster.kinds])
    fact = ("Cluster", f"{len(cluster.ranks)} ranks on {hosts}; raced on {racing_ranks}")
    summary = report.summary.replace(GO_ON_PROVING, "A larger --budget gives it longer.")
    return replace(
        report,
        summary=summary,
        findings=findings,
        facts=[*report.facts, fact],
        tables=[*report.tables, _table(steps)],
    )


class _SteadySteps:
    def __init__(self, cluster: Cluster) -> None:
        most = max(len(rank.step_seconds) for rank in cluster.ranks)
        self.ranks = [rank for rank in cluster.ranks if len(rank.step_seconds) == most > 0]
        self.numbers = range(max((rank.warm_up_steps for rank in self.ranks), default=0), most)
        self.comparable = len(self.ranks) > 1 and len(self.numbers) >= _FEWEST_STEPS

    def typical(self, series: list[float]) -> float:
        return median(series[number] for number in self.numbers)

    @property
    def seconds(self) -> float:
        return max(self.typical(rank.step_seconds) for rank in self.ranks)

    def lateness(self, series: _Series) -> dict[int, list[float]]:
        """Returns, by rank and step, how much longer it took than on the middle rank, or the quicker of two."""
        values = {rank.rank: series(rank) for rank in self.ranks}
        middle = [sorted(step)[(len(step) - 1) // 2] for step in zip(*values.values(), strict=True)]
        return {rank: [a - b for a, b in zip(own, middle, strict=True)] for rank, own in values.items()}


def _own_work(rank: RankProfile) -> list[float]:
    return [step - waiting for step, waiting in zip(rank.step_seconds, rank.waiting_seconds, strict=True)]


def _timed_work(rank: RankProfile) -> list[float]:
    """Adds up operators and data, which tell ranks apart even where their waits cannot be seen."""
    return [heavy + data for heavy, data in zip(rank.heavy_seconds, rank.data_seconds, strict=True)]


STRAGGLER = Rule(
    code="straggler",
    explanation="One rank's own work takes longer than the others' in most steps, so all of them wait for it.",
    applies_to="Several ranks.",
    fix="See whether its batches are larger, or it alone logs or saves, and run `uncliff doctor` on its node.",
)


def _straggler(steps: _SteadySteps) -> Iterator[Finding]:
    if not steps.comparable:
        return
    share = _LATE_SHARE if len(steps.numbers) >= _AMPLE_STEPS else _LATE_SHARE_OF_FEW_STEPS
    least, late = max(share * steps.seconds, _LEAST_LATE_SECONDS), {}
    for series in (_timed_work, _own_work):
        for number, by_step in steps.lateness(series).items():
            if sum(by_step[step] > least for step in steps.numbers) >= _STEPS_LATE_SHARE * len(steps.numbers):
                late[number] = steps.typical(by_step)
    # Ranks that never meet have steps of their own length, and hold up nobody.
    longer = steps.lateness(lambda rank: rank.step_seconds)
    late = {
        number: seconds for number, seconds in late.items() if steps.typical(longer[number]) < seconds / 2
    }
    if not late:
        return
    worst = next(rank for rank in steps.ranks if rank.rank == max(late, key=late.__getitem__))
    seconds = late[worst.rank]
    heavy = steps.typical(steps.lateness(lambda rank: rank.heavy_seconds)[worst.rank])
    data = steps.typical(steps.lateness(lambda rank: rank.data_seconds)[worst.rank])
    _, where, fix = max(
        (
            heavy,
            "in operators",
            "see whether its batches are larger, or its device is slower, shared or throttled",
        ),
        (data, "waiting for its DataLoader", "see to that node's disk, and to the CPUs that its workers get"),
        (
            seconds - heavy - data,
            "in Python",
            "look for what this rank alone does in each step (logging, saving), and for other jobs on its node",
        ),
    )
    others = sorted(late.keys() - {worst.rank})
    yield STRAGGLER.finding(
        message=f"rank {worst.rank} on {worst.host} holds up the others by {duration(seconds)} a step",
        evidence=[
            f"that is {percent(min(1, seconds / steps.seconds))} of the step, mostly {where}",
            *([f"also late: {ranks_named(others)}"] if others else []),
        ],
        fix=fix,
        saves_seconds=seconds,
    )


COMMUNICATION_BOUND = Rule(
    code="communication-bound",
    explanation="The step waits on collective communication that computing does not hide.",
    applies_to="Several ranks.",
    fix="Give each rank more work between exchanges, and see which transport is in use with `export "
    "NCCL_DEBUG=INFO`.",
)


def _communication(steps: _SteadySteps) -> Iterator[Finding]:
    if not steps.comparable:
        return
    # The last rank to arrive waits for nobody, so its wait is the transfer itself.
    seconds = median(min(rank.waiting_seconds[number] for rank in steps.ranks) for number in steps.numbers)
    if seconds > _COMMUNICATION_SHARE * steps.seconds:
        yield COMMUNICATION_BOUND.finding(
            message=f"every rank waits on collectives for at least {percent(seconds / steps.seconds)} of the step",
            evidence=[f"{duration(seconds)} of {duration(steps.seconds)}, on the rank that waits least"],
            fix="give each rank a larger batch, accumulate gradients under `no_sync()`, or check the network",
            saves_seconds=seconds,
        )


def _crowding(cluster: Cluster, evidence: Evidence) -> Iterator[Finding]:
    if rank := next((rank for rank in cluster.ranks if rank.is_crowded), None):
        planned = any(plan.settings.threads for plan in (evidence.plan, *evidence.plan.other_machines))
        threads = counted(rank.fair_threads, "thread")
        yield THREAD_OVERSUBSCRIPTION.finding(
            severity="warning" if planned else "info",
            message=f"{rank.ranks_on_cpus} ranks of {rank.threads} threads share {counted(rank.cpus, 'usable CPU')}",
            evidence=[f"on {rank.host}"],
            fix=f"at most {threads} a rank" if planned else f"`torch.set_num_threads({rank.fair_threads})`",
        )


def _on_other_kinds(cluster: Cluster, evidence: Evidence) -> Iterator[Finding]:
    for kind in cluster.kinds[1:]:
        if not evidence.plan.other_machines:
            kind.evidence.drop_plan(evidence.dropped)
        where = f"on {ranks_named(kind.ranks)} ({cluster.ranks[kind.ranks[0]].device})"
        for finding in report_of(kind.evidence, "", None).findings:
            if finding.code != "overhead-bound":
                yield replace(finding, message=f"{where}, {finding.message}")


def _table(steps: _SteadySteps) -> Table:
    columns = [
        Column("rank", "count"),
        Column("node"),
        Column("device", on_screen=False),
        *(Column(title, "seconds") for title in ("step", "operators", "data", "waits for others")),
        Column("peak memory", "bytes"),
    ]
    ranks = sorted(steps.ranks, key=lambda rank: -steps.typical(_own_work(rank)))
    return Table(
        "ranks",
        "Ranks, the busiest first",
        columns,
        [
            [
                *(rank.rank, rank.host, rank.device),
                *map(
                    steps.typical,
                    (rank.step_seconds, rank.heavy_seconds, rank.data_seconds, rank.waiting_seconds),
                ),
                rank.peak_memory_bytes,
            ]
            for rank in ranks
        ],
        screen_rows=4,
    )
