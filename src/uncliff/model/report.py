"""Defines what every command returns, and all that a renderer knows."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from uncliff.model.machine import Limits, Machine
from uncliff.model.profile import Profile
from uncliff.model.race import Race
from uncliff.model.tables import Chart, Table
from uncliff.model.timing import Timing
from uncliff.model.trials import ProcessTrials
from uncliff.operators.problem import Problem

REPORT_VERSION = 1

Severity = Literal["error", "warning", "info"]
FixedBy = Literal["plan", "script"]
Verdict = Literal["faster", "slower", "same", "healthy", "slow", "broken", "inconclusive", "measured"]


class Finding(Struct, frozen=True):
    code: str
    severity: Severity
    message: str
    evidence: list[str]
    fix: str
    layer: str | None = None
    location: str | None = None
    saves_seconds: float | None = None  # Of each step.
    problem: Problem | None = None  # The costliest that it is about, which `repro` rebuilds.
    fixed_by: FixedBy | None = None  # Of a live run. None where neither would cure it.


class Speedup(Struct, frozen=True):
    """Holds stock's step time over the plan's, with its 95% interval."""

    median: float
    low: float
    high: float


class Agreement(Struct, frozen=True):
    status: Literal["agree", "differ", "unrepeatable", "non-finite", "nothing to compare"]
    of: Literal["losses", "outputs"] = "outputs"
    difference: float | None = None  # The largest, relative.
    stock_sensitivity: float | None = None  # What rounding noise alone does to stock.
    steps: int = 0  # That could be compared.
    tokens_differ: bool = False
    by_call: bool = False  # `difference` is of single calls, each on the inputs that stock had.


class Round(Struct, frozen=True):
    """The same steady steps in two fresh processes. Short steps are averaged in groups."""

    stock_seconds: list[float]
    plan_seconds: list[float]


class Proof(Struct, frozen=True):
    rounds: list[Round]
    stock_step_seconds: float
    plan_step_seconds: float
    stock_peak_bytes: int
    plan_peak_bytes: int
    agreement: Agreement
    packed_weight_bytes: int = 0  # Of the plan's peak.
    in_turns: bool = False  # The two processes lived side by side, and took turns.
    tracing_seconds: float = 0.0  # In the plan's process, which found Inductor's cache filled.


class FileWrite(Struct, frozen=True):
    """Records what the script did to a file or a folder."""

    path: str  # From the working folder, if it is inside. A new folder ends with a separator.
    change: Literal["created", "changed", "deleted"]
    size_bytes: int = 0


class Report(Struct, frozen=True, kw_only=True):
    format: Literal["uncliff-report"] = "uncliff-report"
    format_version: int = REPORT_VERSION
    command: str
    subject: str
    verdict: Verdict
    summary: str
    findings: list[Finding]
    speedup: Speedup | None = None
    proof: Proof | None = None
    notes: list[str] = field(default_factory=list)
    script_step_seconds: float = 0.0  # Of the command's time, that in the script's own steps.
    next_command: str | None = None
    machine: Machine | None = None
    limits: dict[str, Limits] = field(default_factory=dict)  # By device.
    profile: Profile | None = None
    shares_of_limit: list[float | None] = field(default_factory=list)  # One for each profiled operator.
    races: list[Race] = field(default_factory=list)
    trials: ProcessTrials | None = None
    discarded_writes: list[FileWrite] = field(default_factory=list)
    facts: list[tuple[str, str]] = field(default_factory=list)  # Name and value, shown below the findings.
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    kernel_count: int | None = None  # In a trace, as is the next.
    kernel_seconds: float | None = None
    timings: list[Timing] = field(default_factory=list)  # What `diff` compares.
    unknowns: list[tuple[str, str]] = field(default_factory=list)  # A question, and the command that tells.
