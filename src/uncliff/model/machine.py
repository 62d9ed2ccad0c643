"""Where something was measured, and how fast that place can go."""

from __future__ import annotations

from msgspec import Struct

from uncliff.model.cost import bytes_moved, flops
from uncliff.model.problem import Problem


class Machine(Struct, frozen=True):
    framework: str  # Name, version and commit.
    devices: dict[str, str]  # By device type: {"cpu": "AMD EPYC 9B45, AVX512"}.


class Limits(Struct, frozen=True):
    """One device's measured peaks."""

    flops_per_second: dict[str, float]  # By dtype.
    bytes_per_second: float

    def arithmetic_seconds(self, problem: Problem) -> float:
        peak = self.flops_per_second.get(problem.dtype) or self.flops_per_second["float32"]
        return flops(problem) / peak

    def memory_seconds(self, problem: Problem) -> float:
        return bytes_moved(problem) / self.bytes_per_second

    def best_seconds(self, problem: Problem) -> float:
        """The roofline."""
        return max(self.arithmetic_seconds(problem), self.memory_seconds(problem))
