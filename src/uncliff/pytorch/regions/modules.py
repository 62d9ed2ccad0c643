"""Hooks the `forward` of chosen classes of module. Other classes are not touched, and cost nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from uncliff.pytorch.hooks.dynamo import is_compiling
from uncliff.pytorch.regions.runner import Runner
from uncliff.pytorch.regions.strategy import Build, Strategy


@contextlib.contextmanager
def running(kind: type[nn.Module], strategy: Strategy | Build, dynamic: bool = False) -> Iterator[Runner]:
    """Runs every module of this class under a strategy, and raises where a plan would fall back to stock."""
    if not isinstance(strategy, Strategy):
        strategy = Strategy("trial", strategy)
    runner, stock = Runner(strategy, dynamic, strict=True), kind.forward

    @functools.wraps(stock)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock(module, *args, **kwargs) if is_compiling() else runner(stock, module, args, kwargs)

    kind.forward = forward
    try:
        yield runner
    finally:
        kind.forward = stock
