"""The time of one call."""

from __future__ import annotations

import time
from collections.abc import Callable

from uncliff.pytorch.devices import synchronize


def seconds_of(call: Callable[[], object], device: str) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def best_seconds(call: Callable[[], object], device: str, *, allowance: float) -> float:
    """The fastest of as many calls as fit in the allowance, and of one at least."""
    samples = [seconds_of(call, device)]
    while sum(samples) < allowance:
        samples.append(seconds_of(call, device))
    return min(samples)
