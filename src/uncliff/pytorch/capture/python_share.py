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
        before, bookkeeping = times_blocked(), recorder.in_bookkeeping
        time.sleep(intervals.uniform(0.5, 1.5) * _MEAN_INTERVAL_SECONDS)
        blocked = times_blocked() - before
        if recorder.in_loader or recorder.in_bookkeeping or bookkeeping:
            continue
        if blocked > 1:
            recorder.totals.python_samples += 1
        elif blocked == 1 and recorder.running is None:
            recorder.totals.other_samples += 1
