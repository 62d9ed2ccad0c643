"""Runs the calls of one region: by a trace that holds for the call, or else on stock."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.regions.strategy import Strategy
from uncliff.pytorch.regions.tracing import Forward, Trace, trace

_MOST_TRACES = 6  # Of one kind of call.
_tracing = threading.Lock()


@dataclass
class _Kind:
    traces: list[Trace] = field(default_factory=list)
    attempts: int = 0


class Runner:
    """Traces a module's calls as they come, and keeps the traces."""

    def __init__(self, strategy: Strategy, dynamic: bool = False, strict: bool = False) -> None:
        self.strategy = strategy
        self.dynamic = dynamic  # Sizes are symbolic from the first trace on, and not only from the second.
        self.strict = strict  # Failures are raised.
        self.seconds_tracing = 0.0
        self.traces = 0
        self.served = 0
        self.why_declined: str | None = None
        self._kinds: dict[Hashable, _Kind] = {}

    def __call__(self, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        shapes = tuple(min(size, 2) for each in args if isinstance(each, torch.Tensor) for size in each.shape)
        kind = self._kinds.setdefault((type(module), torch.is_grad_enabled(), shapes), _Kind())
        for each in kind.traces:
            if frame := each.bind(module, args, kwargs):
                self.served += 1
                return each.function(**frame)
        if kind.attempts < _MOST_TRACES and _tracing.acquire(blocking=False):
            started = time.perf_counter()
            try:
                kind.attempts += 1
                made = trace(forward, module, args, kwargs, self.strategy, self.dynamic or bool(kind.traces))
                kind.traces.append(made)
                self.traces += 1
            except Exception as error:
                raise_if_interruption(error)
                if self.strict:
                    raise
                kind.attempts, self.why_declined = _MOST_TRACES, str(error)
            finally:
                _tracing.release()
                self.seconds_tracing += time.perf_counter() - started
            return self(forward, module, args, kwargs)
        return forward(module, *args, **kwargs)
