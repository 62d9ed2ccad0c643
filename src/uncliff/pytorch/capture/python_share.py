"""Tells Python's own time from time in light operators, by who holds the interpreter lock."""

from __future__ import annotations

import random
import sys
import threading
import time

from uncliff.pytorch.capture.recorder import Recorder

_MEAN_INTERVAL_SECONDS = 0.004


def start_sampling(recorder: Recorder) -> None:
    if sys.platform == "linux":
        threading.Thread(target=_sample, args=(recorder,), name="uncliff-sampler", daemon=True).start()


def _sample(recorder: Recorder) -> None:
    """Operators release the lock. Sleeping blocks a thread once; finding the lock held blocks it again."""
    assert sys.platform == "linux"
    import resource

    def times_blocked() -> int:
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    intervals = random.Random(0)
    while recorder.active:
        before, start = times_blocked(), time.perf_counter()
        time.sleep(interval := intervals.uniform(0.5, 1.5) * _MEAN_INTERVAL_SECONDS)
        blocked = times_blocked() - before
        if recorder.waiting_for_data:
            continue
        if blocked > 1:
            # Python ran for as long as the lock was withheld, which is one switch interval at most.
            waited = min(time.perf_counter() - start - interval, sys.getswitchinterval())
            recorder.totals.sampled_python_seconds += interval + waited
        elif blocked == 1 and recorder.running is None:
            recorder.totals.sampled_other_seconds += interval
