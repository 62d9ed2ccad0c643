"""Runs the calls of one region: by a trace that holds for the call, or else on stock."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.regions.calls import CallKind, has_inner_hooks
from uncliff.pytorch.regions.checks import compare_with_stock
from uncliff.pytorch.regions.strategy import Declined, Strategy
from uncliff.pytorch.regions.tracing import Forward, Frame, GraphFailed, Trace, Tracer, symbolic_sources

_MOST_TRACES = 5  # Of one kind of call. More would mean that the module's Python state keeps changing.
_tracing = threading.Lock()  # A thread that finds it taken runs stock, and does not wait.


class Runner:
    """Traces calls as they come, and keeps the traces.

    With `dynamic`, the arguments' sizes are symbolic from the first trace on: those of `axes`, or else all.
    With `checks`, a trace that the plan's race may not have seen is dropped if its first call differs from stock.
    `on_traced` is given the seconds of each attempt. Tracing ends when they add up to about `most_seconds`.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        dynamic: bool = False,
        axes: Sequence[str] | None = None,
        checks: bool = False,
        most_seconds: float = float("inf"),
        on_traced: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.strategy, self._symbolic = strategy, symbolic_sources(dynamic, axes)
        self._checks = checks
        self._tracers: dict[CallKind, Tracer] = {}
        self._most_seconds, self._on_traced = most_seconds, on_traced
        self._traces: dict[CallKind, list[Trace]] = {}
        self._attempts: Counter[CallKind] = Counter()
        self._is_new = True
        self.seconds_tracing = 0.0
        self.traces = self.served = 0
        self.why_declined: str | None = None

    def __call__(self, kind: CallKind, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.waits(module, kwargs) and (found := self.find(kind, forward, module, args, kwargs)):
            return self.run(kind, *found)
        return forward(module, *args, **kwargs)

    def waits(self, module: nn.Module, kwargs: Any) -> bool:
        """Leaves the very first call to stock if it is about to settle something, and so would outdate its trace.

        Transformers' classifiers choose their loss by the first labels.
        """
        is_first, self._is_new = self._is_new, False
        if not is_first or "labels" not in kwargs or "Classif" not in type(module).__name__:
            return False
        return getattr(vars(module).get("config"), "problem_type", "") is None

    def find(
        self, kind: CallKind, forward: Forward, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[Trace, Frame] | None:
        """Returns the trace that holds for this call, which may have to be made. The call does not happen."""
        for each in self._traces.get(kind, ()):
            if frame := each.bind(module, args, kwargs):
                return each, frame
        if self._attempts[kind] >= _MOST_TRACES or self.seconds_tracing >= self._most_seconds:
            return None
        if is_capturing() or has_inner_hooks(module) or not _tracing.acquire(blocking=False):
            return None
        started, earlier = time.perf_counter(), self._traces.get(kind, [])
        try:
            self._attempts[kind] += 1
            tracer = self._tracers.setdefault(kind, Tracer(self.strategy, self._symbolic))
            with _collecting_afterwards():
                made = tracer.trace(forward, module, args, kwargs, self._most_seconds)
            frame = made.bind(module, args, kwargs)
            is_new = self._checks and (earlier or made.reference.autocast_dtypes)
            if is_new and frame and (found := compare_with_stock(made, frame)) and not found.passed:
                raise Declined("its results differ from stock's")
            self._traces[kind] = [*earlier, made]
            self.traces += 1
        except Exception as error:
            raise_if_interruption(error)
            # If the call is at fault, stock is about to raise, and the next call may be a good one.
            if type(error).__name__ != "TorchRuntimeError":
                self._attempts[kind] = _MOST_TRACES
            self.note_failure(error)
            return None
        finally:
            _tracing.release()
            self.seconds_tracing += (seconds := time.perf_counter() - started)
            self._on_traced(seconds)
        return (made, frame) if frame else None

    def run(self, kind: CallKind, found: Trace, frame: Frame) -> Any:
        """Makes the call by its trace. If the graph fails, stock makes it, and raises its own error if any."""
        try:
            self.served += 1
            return found.function(**frame)
        except GraphFailed as failure:
            error = (failure.__cause__ or failure).with_traceback(None)
        result = found.forward(frame["module"], *frame["args"], **frame["kwargs"])
        self.give_up(kind)
        self.note_failure(error)
        return result

    def stop_tracing(self) -> None:
        self._most_seconds = 0.0

    def give_up(self, kind: CallKind) -> None:
        self._attempts[kind], self._traces[kind] = _MOST_TRACES, []

    def note_failure(self, error: BaseException) -> None:
        while inner := getattr(error, "inner_exception", None):
            error = inner
        line = next(iter(str(error).strip().splitlines()), "")[:200].rstrip(".")
        if isinstance(error, Declined):
            self.why_declined = line
        elif type(error).__module__.startswith("torch._dynamo"):
            self.why_declined = f"it is not one graph ({line})"
        else:
            self.why_declined = f"it failed ({type(error).__name__}: {line})"


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """Keeps a trace's objects young, so that its garbage goes without a walk over the script's whole heap."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], 2**30, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if gc.isenabled():
            gc.collect(1)
