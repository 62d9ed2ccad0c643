"""What the race worker is asked and what it answers, as JSON lines."""

from __future__ import annotations

from msgspec import Struct

from uncliff.model.machine import Limits
from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Race


class MeasureLimits(Struct, tag=True):
    device: str
    dtypes: list[str]


class RunRace(Struct, tag=True):
    operator: OperatorProfile
    unsafe: bool
    threads: int
    only: str | None = None
    skip: tuple[str, ...] = ()


class TimeThreads(Struct, tag=True):
    """Stock's seconds for a step of these operators, at each thread count."""

    operators: list[OperatorProfile]
    counts: list[int]


class TimeDenormals(Struct, tag=True):
    """Stock's seconds for one call as it is, and with denormal numbers flushed to zero."""

    operator: OperatorProfile


Request = MeasureLimits | RunRace | TimeThreads | TimeDenormals


class Ready(Struct, tag=True):
    missing_kernels: str | None


class Running(Struct, tag=True):
    """Names who is to blame if the worker dies or falls silent."""

    name: str


class Answer(Struct, tag=True, omit_defaults=True):
    limits: Limits | None = None
    race: Race | None = None
    seconds: list[float] | None = None
    failure: str | None = None


Reply = Ready | Running | Answer
STOCK = "stock"
