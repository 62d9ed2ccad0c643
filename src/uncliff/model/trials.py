"""Defines experiments on the whole process, as opposed to one operator."""

from __future__ import annotations

from msgspec import Struct, field

from uncliff.model.graph import GraphTrials
from uncliff.model.plan import OptimizerForm
from uncliff.operators.problem import Problem


class ThreadTrial(Struct, frozen=True):
    threads: int
    best_threads: int
    speedup: float  # Of the costliest operators.


class DenormalTrial(Struct, frozen=True):
    problem: Problem
    slowdown: float
    affected_seconds: float  # Of each step.


class AllocatorTrial(Struct, frozen=True):
    """Holds a step's page faults and system time, without and with the plan."""

    page_faults: tuple[float, float]
    system_seconds: tuple[float, float]


class AutogradTrial(Struct, frozen=True):
    """The script with autograd as it is, and off."""

    step_seconds: tuple[float, float]
    peak_bytes: tuple[int, int]


class OptimizerTrial(Struct, frozen=True):
    """An optimizer's update in stock's form and in the fastest, timed in turns inside the script."""

    rule: str
    stock_form: OptimizerForm
    form: OptimizerForm
    speedup: float
    saves_seconds: float = 0.0  # Of each step.


class ModuleTrial(Struct, frozen=True, kw_only=True):
    """One kind of call of a module, on stock and under a strategy, timed in turns inside the script."""

    target: str
    call: str
    strategy: str
    location: str | None = None
    calls_per_step: float
    compile_seconds: float
    stock_seconds: float = 0.0  # Of each step, over both passes, and with the plan's entries.
    speedup: float = 1.0
    objection: str | None = None  # Why it was not timed, or may not go into the plan.

    @property
    def saves_seconds(self) -> float:
        return self.stock_seconds * (1 - 1 / self.speedup)


class LayoutTrial(Struct, frozen=True):
    """Holds the speed-up without channels-last kept between layers, and with it. Only old reports have one."""

    speedups: tuple[float, float]


class LibraryTrial(Struct, frozen=True):
    """A GPU library's start-up setting, in a fresh process. Seconds are of each step."""

    name: str
    title: str  # The setting, as the user would write it.
    problems: list[Problem]  # That were timed.
    stock_seconds: float
    seconds: float
    saves_seconds: float  # On the problems for which no entry of the plan is as fast.
    planned: bool = False
    objection: str | None = None  # Why a gain may not go into the plan.


class CpuTrial(Struct, frozen=True):
    """The same steps on each device."""

    gpu_seconds: float
    cpu_seconds: float


class MachineLoad(Struct, frozen=True):
    """Holds what others took of the machine while the races ran, in whole CPUs and on average."""

    cpus: int
    foreign_cpus: float
    stolen_cpus: float  # By the hypervisor.

    def crowds(self, threads: int) -> bool:
        """Tells whether so many threads miss a quarter of the CPU time that they need."""
        return (
            max(threads - (self.cpus - self.foreign_cpus), self.stolen_cpus * threads / self.cpus)
            >= threads / 4
        )


class ProcessTrials(Struct, frozen=True):
    usable_cpus: int = 1
    threads: ThreadTrial | None = None
    denormals: DenormalTrial | None = None
    allocator: AllocatorTrial | None = None
    autograd: AutogradTrial | None = None
    optimizers: list[OptimizerTrial] = field(default_factory=list)
    modules: list[ModuleTrial] = field(default_factory=list)
    layout: LayoutTrial | None = None
    libraries: list[LibraryTrial] = field(default_factory=list)
    on_cpu: CpuTrial | None = None
    load: MachineLoad | None = None
    graph: GraphTrials | None = None
