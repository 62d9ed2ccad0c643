"""Merges steps, drops the unused ones, and groups the rest into runs with no Python between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from uncliff.pytorch.kernels.cpu.program import loops
from uncliff.pytorch.kernels.cpu.program.loops import Loop
from uncliff.pytorch.kernels.cpu.program.sizes import hint
from uncliff.pytorch.kernels.cpu.program.steps import KernelStep
from uncliff.pytorch.kernels.cpu.program.views import Buffer
from uncliff.pytorch.regions.replay.kernels import Products
from uncliff.pytorch.regions.replay.lowering import Call, Variable

# A run's results are allocated before it, and its inputs are freed after it. Short runs keep the peak of memory
# near stock's, and let a signal through.
_RUN_BYTES = 16 << 20


def scheduled(steps: Sequence[Any], outputs: Iterable[Variable]) -> list[Call | list[KernelStep]]:
    order = _Order()
    for step in steps:
        order.add(step)
    units: list[Call | list[KernelStep]] = []
    written = 0
    for step in _pruned([each for each in order.steps if each], set(outputs)):
        if isinstance(step, Call):
            units.append(step)
            continue
        if not units or isinstance(units[-1], Call) or written > _RUN_BYTES:
            units.append([])
            written = 0
        run = units[-1]
        assert isinstance(run, list)
        run.append(_encoded(step))
        written += sum(hint(each.size_bytes) for each in step.writes)
    return units


def _encoded(step: Loop | Products | KernelStep) -> KernelStep:
    if isinstance(step, Loop):
        return loops.encoded(step)
    return step.encoded() if isinstance(step, Products) else step


def _pruned(steps: Sequence[Any], needed: set[Variable]) -> list[Any]:
    kept = []
    for step in reversed(steps):
        if isinstance(step, Call) or step.writes & needed:
            kept.append(loops.pruned(step, needed) if isinstance(step, Loop) else step)
            needed |= kept[-1].reads
    return kept[::-1]


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, Loop) and isinstance(second, Loop):
        return loops.merged(first, second)
    return first.joined(second) if isinstance(first, Products) and isinstance(second, Products) else None


class _Order:
    """Steps in an order that can run. Calls keep theirs, so random numbers are drawn as the graph draws them."""

    def __init__(self) -> None:
        self.steps: list[Any] = []  # None where a step has moved.
        self._readers: dict[Variable, set[int]] = defaultdict(set)
        self._writers: dict[Variable, set[int]] = defaultdict(set)
        self._fence = -1  # The last call that changes a tensor. Nothing moves across it.

    def add(self, step: Any) -> None:
        earliest = max([self._fence, *self._awaited(step)])
        neighbours = {earliest}.union(*(self._readers[each] for each in step.reads))
        for place in sorted(each for each in neighbours if each >= max(earliest, 0)):
            if both := _merged(self.steps[place], step):
                step = both
                break
        else:
            place = len(self.steps)
            self.steps.append(None)
        self._put(place, step)
        self._draw_producers(place)
        if isinstance(step, Call) and step.mutates:
            self._fence = place

    def _awaited(self, step: Any) -> set[int]:
        overwritten = [each for each in step.writes if not (isinstance(each, Buffer) and each.disjoint)]
        return set[int]().union(*(self._writers[each] for each in (*step.reads, *overwritten)))

    def _draw_producers(self, place: int) -> None:
        """Moves earlier loops into the one at a place, if nothing between them waits for their results."""
        for earlier in sorted(self._awaited(self.steps[place]), reverse=True):
            producer = self.steps[earlier]
            if not (self._fence < earlier < place and isinstance(producer, Loop)):
                continue
            users = (
                self._readers[each] | (set() if each.disjoint else self._writers[each])
                for each in producer.writes
            )
            if any(earlier < user < place for places in users for user in places):
                continue
            if both := _merged(producer, self.steps[place]):
                self._put(earlier, None)
                self._put(place, both)

    def _put(self, place: int, step: Any) -> None:
        for each, change in ((self.steps[place], set.discard), (step, set.add)):
            for variable in each.reads if each else ():
                change(self._readers[variable], place)
            for variable in each.writes if each else ():
                change(self._writers[variable], place)
        self.steps[place] = step
