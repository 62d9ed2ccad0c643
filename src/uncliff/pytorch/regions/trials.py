"""Lets stock and a region's strategies take turns on the script's own calls, and checks the strategies there."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from uncliff.errors import raise_if_interruption
from uncliff.inprocess.events import RegionChecked, RegionEvent, RegionTimed, RegionTraced
from uncliff.model.plan import Region
from uncliff.pytorch.devices.gpus import gpus_in_use, is_capturing
from uncliff.pytorch.regions.calls import CallKind
from uncliff.pytorch.regions.checks import compare_with_stock
from uncliff.pytorch.regions.modules import handle_regions, runner_for
from uncliff.pytorch.regions.runner import Runner
from uncliff.pytorch.regions.tracing import Forward, Frame, Trace

Log = Callable[[RegionEvent], None]
_MOST_TIMED_CALLS = 600


class _Thread(threading.local):
    in_trial = False  # The regions within one that is on trial are part of stock's turn.


_thread = _Thread()


@contextmanager
def _on_trial() -> Iterator[None]:
    _thread.in_trial = True
    try:
        yield
    finally:
        _thread.in_trial = False


def start_trials(regions: list[Region], log: Log, undo: ExitStack, *, timed: bool = True) -> None:
    """Puts these regions on trial. Those with the same target and kind of call compete."""
    rivals: dict[tuple[str, str], list[Region]] = {}
    for region in regions:
        rivals.setdefault((region.target, region.call), []).append(region)
    handle_regions({each[0]: RegionTrial(each, log, timed=timed) for each in rivals.values()}, undo)


class RegionTrial:
    """Handles one kind of call. A strategy is checked before its first turn, and now and then after it.

    Without `timed`, stock makes every call, and the strategies are only checked beside it.
    """

    def __init__(self, rivals: list[Region], log: Log, *, timed: bool = True) -> None:
        self.runners = {each: runner_for(each, self._note_tracing(each), on_trial=timed) for each in rivals}
        self._log, self._timed = log, timed
        self._calls = itertools.count()
        self._uses: Counter[int] = Counter()  # By the address of a trace.
        self._told: set[Region] = set()

    def __call__(self, kind: CallKind, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _thread.in_trial or is_capturing():
            return forward(module, *args, **kwargs)
        call = (kind, forward, module, args, kwargs)
        if [runner for runner in self.runners.values() if runner.waits(module, kwargs)]:
            with _on_trial():
                return forward(module, *args, **kwargs)
        ready = [
            region for region, runner in self.runners.items() if self._checked_trace(region, runner, call)
        ]
        if not ready:  # The regions within it get their chance.
            return forward(module, *args, **kwargs)
        number = next(self._calls)
        region = (
            [None, *ready][_digit_sum(number, len(ready) + 1) % (len(ready) + 1)] if self._timed else None
        )

        def make_call() -> Any:
            return self.runners[region](*call) if region else forward(module, *args, **kwargs)

        with _on_trial():
            if not self._timed or number >= _MOST_TIMED_CALLS:
                return make_call()
            size = max(1, sum(each.numel() for each in (*args, *kwargs.values()) if isinstance(each, Tensor)))
            strategy, digest = region.strategy if region else None, ready[0].call
            return _time_both_passes(
                make_call, lambda seconds, back: self._log(RegionTimed(digest, strategy, seconds, size, back))
            )

    def serve(
        self, kind: CallKind, forward: Forward, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[Any, float]:
        """Makes the call by a strategy, with the checks and with no turns. Also gives the strategy's seconds."""
        for region, runner in self.runners.items():
            if found := self._checked_trace(region, runner, (kind, forward, module, args, kwargs)):
                start = time.perf_counter()
                return runner.run(kind, *found), time.perf_counter() - start
        return forward(module, *args, **kwargs), 0.0

    def _note_tracing(self, region: Region) -> Callable[[float], None]:
        return lambda seconds: self._log(RegionTraced(region.call, region.strategy, seconds))

    def _checked_trace(
        self, region: Region, runner: Runner, call: tuple[Any, ...]
    ) -> tuple[Trace, Frame] | None:
        found = runner.find(*call)
        if found and not self._passes(region, *found):
            runner.give_up(call[0])
            found = None
        if runner.why_declined and region not in self._told:
            self._told.add(region)
            self._log(RegionTraced(region.call, region.strategy, 0.0, runner.why_declined))
        return found

    def _passes(self, region: Region, trace: Trace, frame: Frame) -> bool:
        """Checks this use of a trace against stock, if its turn has come."""
        self._uses[id(trace)] += 1
        uses = self._uses[id(trace)]
        is_due = uses in (1, 16, 256) if self._timed else uses <= 4 or uses.bit_count() <= 2
        start = time.perf_counter()
        try:
            if not is_due or (found := compare_with_stock(trace, frame)) is None:
                return True
        except Exception as error:
            raise_if_interruption(error)
            self.runners[region].note_failure(error)
            return False
        seconds = time.perf_counter() - start
        self._log(RegionChecked(region.call, region.strategy, found.passed, found.difference, seconds))
        return found.passed


def _digit_sum(number: int, base: int) -> int:
    """Gives the Thue-Morse sequence for any number of arms, which no pattern of layers falls in step with."""
    return number and number % base + _digit_sum(number // base, base)


def _now() -> float:
    for gpu in gpus_in_use():
        gpu.wait()
    return time.perf_counter()


def _time_both_passes(call: Callable[[], Any], report: Callable[[float, bool], None]) -> Any:
    """Reports the call's seconds, and later those of the autograd nodes that it made, which run together."""
    first_node, start = torch._C._autograd._get_sequence_nr(), _now()
    result = call()
    report(_now() - start, False)
    outputs = [each.grad_fn for each in tree_leaves(result) if isinstance(each, Tensor)]
    nodes = sorted(_nodes_since(first_node, outputs), key=lambda node: node._sequence_nr())
    starts: dict[int, float] = {}

    def begin(*_: object) -> None:
        starts.setdefault(torch._C._current_graph_task_id(), _now())

    def end(*_: object) -> None:
        if since := starts.pop(torch._C._current_graph_task_id(), None):
            report(_now() - since, True)

    for node in set(outputs) & set(nodes):
        node.register_prehook(begin)  # type: ignore[union-attr]
    if nodes:
        nodes[0].register_hook(end)
    return result


def _nodes_since(first: int, waiting: list[Any]) -> Iterator[Any]:
    seen, waiting = set(), list(waiting)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions and node._sequence_nr() >= first:
            seen.add(node)
            yield node
            waiting += [each for each, _ in node.next_functions]
