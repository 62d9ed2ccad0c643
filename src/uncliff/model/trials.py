"""Experiments on the whole process, as opposed to one operator."""

from __future__ import annotations

from msgspec import Struct

from uncliff.model.problem import Problem


class ThreadTrial(Struct, frozen=True):
    threads: int
    best_threads: int
    speedup: float  # Of the costliest operators.


class DenormalTrial(Struct, frozen=True):
    problem: Problem
    slowdown: float
    affected_seconds: float  # Of each step.


class AllocatorTrial(Struct, frozen=True):
    """For each step, without and with the plan."""

    page_faults: tuple[float, float]
    system_seconds: tuple[float, float]


class AutogradTrial(Struct, frozen=True):
    """The script with autograd as it is, and off."""

    step_seconds: tuple[float, float]
    peak_bytes: tuple[int, int]


class LayoutTrial(Struct, frozen=True):
    speedups: tuple[float, float]  # End to end: the plan without the kept layout, and with it.


class ProcessTrials(Struct, frozen=True):
    usable_cpus: int = 1
    threads: ThreadTrial | None = None
    denormals: DenormalTrial | None = None
    allocator: AllocatorTrial | None = None
    autograd: AutogradTrial | None = None
    layout: LayoutTrial | None = None
