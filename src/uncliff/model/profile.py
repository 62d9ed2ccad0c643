"""What was observed of a script."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from uncliff.model.problem import Operand, Problem

Pass = Literal["forward", "input gradient", "weight gradient", "backward"]
StepKind = Literal["optimizer", "backward", "generate", "module", "operator"]


class ValueStatistics(Struct, frozen=True):
    """Enough to make values like an operand's, and too little to recover any."""

    mean: float = 0.0
    spread: float = 1.0
    zero_share: float = 0.0
    denormal_share: float = 0.0


class CallSite(Struct, frozen=True, rename={"pass_": "pass"}):
    pass_: Pass
    module: str | None
    file: str | None
    line: int | None


class OperatorProfile(Struct, frozen=True):
    problem: Problem
    sites: list[CallSite]
    backend: str
    calls_per_step: float
    seconds_per_step: float
    first_call_seconds: float
    fixed_weight: bool = False  # A product's weight is a parameter that was not written between calls.
    warm: bool = True  # Whether its time leaves out its first call.
    share_of_steps: float = 1.0  # In which it ran at all.
    outputs: tuple[Operand | None, ...] | None = None  # None where no call finished.
    values: tuple[ValueStatistics | None, ...] = ()

    @property
    def call_seconds(self) -> float:
        return self.seconds_per_step / self.calls_per_step


class StepTime(Struct, frozen=True):
    """The steady step. Its four parts add up to `seconds`."""

    seconds: float
    heavy_operator_seconds: float
    other_seconds: float
    python_seconds: float | None  # None where it cannot be told from `other_seconds`.
    data_seconds: float
    system_seconds: float = 0.0  # In the kernel, over all threads; spread across the four parts.
    page_faults: float = 0.0


class Profile(Struct, frozen=True):
    step_kind: StepKind | None  # None where no step finished.
    step_seconds: list[float]
    warm_up_steps: int
    step: StepTime
    operators: list[OperatorProfile]  # Costliest first.
    peak_memory_bytes: int
    threads: int
    loader_workers: int | None = None  # None without a DataLoader.
    first_non_finite_step: int | None = None
    host_syncs: dict[str, float] = field(default_factory=dict)  # By line, in each step.
    recompiles: list[int] = field(default_factory=list)  # The later steps in which a graph was compiled.

    @property
    def steady(self) -> bool:
        """Whether first-call cost could be left out."""
        return 0 < self.warm_up_steps < len(self.step_seconds)
