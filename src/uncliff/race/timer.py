"""Times a call, on any device and in any framework."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from uncliff.inprocess.events import RegionTimed

_Result = TypeVar("_Result")
_BURST_SECONDS, _LONGEST_BURST = 0.01, 32

Call = Callable[[], object]
Wait = Callable[[], object] | None  # Until the device has finished. None for the CPU, which queues nothing.


def timed(call: Callable[[], _Result], wait: Wait = None, count: int = 1) -> tuple[_Result, float]:
    """Makes `count` calls on an idle device. Gives the last result, and the mean seconds of a call."""
    if wait:
        wait()
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    result = call()
    if wait:
        wait()
    return result, max(time.perf_counter() - start, 1e-7) / count


def timed_block(call: Callable[[], _Result], wait: Wait, count: int) -> tuple[_Result, float]:
    """Works like `timed`, but gives the median on the CPU, where a mean would count every interruption."""
    if wait:
        return timed(call, wait, count)
    earlier = [timed(call)[1] for _ in range(count - 1)]
    result, seconds = timed(call)
    return result, median([*earlier, seconds])


def median(values: list[float]) -> float:
    """Gives the median without `statistics`, which a file in the script's folder may shadow."""
    ordered = sorted(values)
    return (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def typical_seconds(samples: list[RegionTimed]) -> float:
    """Gives both passes' seconds for each element of the arguments, since the turns may meet different sizes."""
    passes = (
        [it.seconds / it.size for it in samples if it.backward == backward] for backward in (False, True)
    )
    return max(sum(median(each[1:] or each) for each in passes if each), 1e-18)


def queued_seconds(call: Call, wait: Wait) -> float:
    """Gives what a call costs among others, which share the delay of starting a device and waiting for it."""
    once = timed(call, wait)[1]
    count = min(int(_BURST_SECONDS / once), _LONGEST_BURST)
    return timed(call, wait, count)[1] if wait and count > 1 else once


def least_of(sample: Callable[[], float], allowance_seconds: float) -> float:
    """Gives the least of as many samples as fit in the allowance, and takes one in any case."""
    deadline, least = time.perf_counter() + allowance_seconds, sample()
    while time.perf_counter() < deadline:
        least = min(least, sample())
    return least


def fastest_seconds(call: Call, wait: Wait, allowance_seconds: float) -> float:
    """Gives the fastest call's seconds, after a first call that may search or compile."""
    timed(call, wait)
    return least_of(lambda: queued_seconds(call, wait), allowance_seconds)
