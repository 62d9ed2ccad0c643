"""Counts how much of its operators' work a plan served, and says so if much was missed."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_int64

from uncliff.model.plan import Plan, layer_digests
from uncliff.model.units import percent
from uncliff.operators.cost import bytes_moved, flops
from uncliff.operators.naming import COMPOSITE_OPERATORS, kind_of, shapes_of
from uncliff.operators.problem import Problem
from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.tensors import Kernel

_FLOPS_PER_BYTE = 10  # Puts arithmetic and memory traffic on one scale.
_WORK_UNIT = 4096  # So that a GPU's months of work fit in 64 bits.
_TOLD_SHARE = 0.25
_LEAST_TOLD_WORK = 10**9


class Coverage:
    """Follows a plan. A call is missed if no race has judged it: stock may have won others fairly."""

    def __init__(self, kernels: PlannedKernels, plan: Plan, warn: Callable[[str], None]) -> None:
        self._kernels, self._warn = kernels, warn
        self.decision_along = kernels.decision_along
        self._operators = kernels.operators
        self._seen = set(plan.seen_layers.split())
        self._bounded = {  # Layers whose winner was not timed at all sizes.
            layer_digests(entry.problem)[0]
            for entry in plan.entries
            if entry.reach is None or entry.reach.cut_short
        }
        self._served, self._missed = c_int64(), c_int64()
        self._example: tuple[int, Problem] | None = None

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        kernel = self._kernels.kernel_for(problem, stock)
        if kernel is None and not self._is_missed(problem):
            return None
        work = (flops(problem) + _FLOPS_PER_BYTE * bytes_moved(problem)) // _WORK_UNIT + 1
        if kernel is not None:
            kernel.tally, kernel.work = self._served, work
            return kernel
        if self._example is None or work > self._example[0]:
            self._example = work, problem
        if problem.operator in COMPOSITE_OPERATORS:  # The operators inside it must still reach the plan.
            self._missed.value += work
            return None
        return Route(stock(), is_stock=True, tally=self._missed, work=work)

    def tell(self) -> None:
        missed, total = self._missed.value, self._served.value + self._missed.value
        if self._example and missed > max(_LEAST_TOLD_WORK / _WORK_UNIT, _TOLD_SHARE * total):
            problem = self._example[1]
            self._warn(
                f"{percent(missed / total)} of the work of the plan's operators ran on stock kernels, in "
                f"layers or sizes that it does not cover (such as {kind_of(problem)} {shapes_of(problem)}). "
                'To cover them, run "uncliff run SCRIPT" with these inputs.'
            )

    def _is_missed(self, problem: Problem) -> bool:
        if problem.operator not in self._operators:
            return False
        layer, size = layer_digests(problem)
        is_new_layer = bool(self._seen) and layer not in self._seen
        is_new = is_new_layer or (layer in self._bounded and size not in self._seen)
        return is_new and not self._kernels.find(problem)  # Why an entry could not serve has been said.
