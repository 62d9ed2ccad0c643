"""Defines what the race worker is asked and what it answers, as JSON lines."""

from __future__ import annotations

from msgspec import Struct

from uncliff.model.machine import Limits, Machine
from uncliff.model.plan import StartupSettings
from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Race
from uncliff.model.timing import KernelTime
from uncliff.operators.problem import Problem


class Describe(Struct, tag=True):
    """Asks which device a script would use here."""


class BindCalls(Struct, tag=True):
    """Asks which problems a live run would see for these calls from a trace."""

    problems: list[Problem]


class MeasureLimits(Struct, tag=True):
    device: str
    dtypes: list[str]


class NewSizes(Struct):
    """Describes a layer whose sizes keep changing."""

    share: float  # Of its calls, those at a new size.
    axis: int  # The place, among its sizes, of one that changes.
    first_call_seconds: float  # In the script, most of them took longer.


class RunRace(Struct, tag=True):
    operator: OperatorProfile
    unsafe: bool
    threads: int
    only: str | None = None
    skip: tuple[str, ...] = ()
    fair_seconds: float | None = None  # After these, it settles for a candidate that is far ahead.
    compiling: bool = False  # Races the candidates that compile for each shape, in place of the others.
    new_sizes: NewSizes | None = None
    script_bytes: int = 0  # Of a GPU's memory that is free now, and that the script will take.
    favourites: tuple[str, ...] = ()  # They have won similar problems, and so need a smaller lead.
    patience: float = 1.0  # A factor on the time of the final.


class TimeWinner(Struct, tag=True):
    """Asks for stock's seconds and a winner's at another size. There are none if it declines, or is inaccurate."""

    operator: OperatorProfile
    candidate: str
    threads: int
    runs_stock: bool  # Otherwise the operator's own seconds stand for stock's.


class CheckCandidate(Struct, tag=True):
    """Asks for the checks that a race's winner must pass, with no timing. The answer's failure says what failed."""

    operator: OperatorProfile
    candidate: str
    threads: int


class CompileKernels(Struct, tag=True):
    """Fills Triton's cache with those that would race. Nothing is timed."""

    operator: OperatorProfile


class TimeThreads(Struct, tag=True):
    """Asks for stock's seconds for a step of these operators, at each thread count."""

    operators: list[OperatorProfile]
    counts: list[int]


class TimeDenormals(Struct, tag=True):
    """Asks for stock's seconds for one call as it is, and with denormal numbers flushed to zero."""

    operator: OperatorProfile


class TimeStock(Struct, tag=True):
    """Asks for the seconds of a warm call and of the first, and the error. A worker keeps its first settings."""

    operator: OperatorProfile
    settings: StartupSettings


class TuneProduct(Struct, tag=True):
    """Asks for TunableOp's results, for this product and for those that the worker tuned before it."""

    operator: OperatorProfile


class ListKernels(Struct, tag=True):
    """Asks which kernels one warm call of stock launches."""

    operator: OperatorProfile


Request = (
    Describe
    | BindCalls
    | MeasureLimits
    | RunRace
    | TimeWinner
    | CheckCandidate
    | CompileKernels
    | TimeThreads
    | TimeDenormals
    | TimeStock
    | TuneProduct
    | ListKernels
)


class Ready(Struct, tag=True):
    missing_kernels: str | None


class Running(Struct, tag=True):
    """Names who is to blame if the worker dies or falls silent."""

    name: str
    resident_bytes: int = 0


class Answer(Struct, tag=True, omit_defaults=True):
    limits: Limits | None = None
    race: Race | None = None
    seconds: list[float] | None = None
    failure: str | None = None
    machine: Machine | None = None
    device: str | None = None
    missing_gpu_kernels: str | None = None  # Why Triton cannot be used.
    error: float | None = None  # Relative, against float64. None where it is infinite or cannot be measured.
    keeps_subnormals: bool = True
    tunable_results: str = ""
    kernels: list[KernelTime] = []
    problems: list[Problem | None] = []


Reply = Ready | Running | Answer
STOCK = "stock"
