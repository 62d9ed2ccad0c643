"""Virtual time, which passes only when something on the card takes it."""

import mmap
import sys
import threading
import time

_nap, _real_time = time.sleep, time.monotonic
_NAP_SECONDS = 0.002
_SHORTEST_SLICE_SECONDS, _MOST_SLICES = 4.0, 8
_PATIENCE_SECONDS = 10.0  # Real ones, for a supervisor that has gone.


def shared_numbers(count):
    """Makes numbers that this process shares with its forks."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("d")


class Clock:
    """`perf_counter` is one process's own time. `monotonic`, which sets every deadline, counts all of theirs."""

    def __init__(self):
        self.now = self._slept = 0.0
        self._wall = shared_numbers(1)
        self._looks = shared_numbers(1)  # How often this process has looked at the time.
        self._supervisors_looks = None
        self._watchdogs_rounds = 0

    def install(self, patch):
        patch.setattr(time, "perf_counter", lambda: self.now)
        patch.setattr(time, "monotonic", self.wall)
        patch.setattr(time, "sleep", self.sleep)
        for name in ("process_time", "thread_time"):
            patch.setattr(time, name, lambda: self.now - self._slept)

    def start_child(self, seconds, *, supervised):
        """Begins a new process, which takes this long to start."""
        self._supervisors_looks = self._looks if supervised else None
        self._looks = shared_numbers(1)
        self._let_supervisors_look()
        self.idle(seconds)

    def wall(self):
        self._looks[0] += 1
        return self._wall[0]

    def advance(self, seconds):
        """Takes this process's time. A long stretch passes in slices, so that time limits fall within it."""
        most = max(_SHORTEST_SLICE_SECONDS, seconds / _MOST_SLICES)
        while seconds > 0:
            if seconds > most:
                self._let_supervisors_look()
            part = min(seconds, most)
            self.now += part
            self._wall[0] += part
            seconds -= part

    def idle(self, seconds):
        """Lets time pass that is no part of any process's work."""
        self._wall[0] += seconds

    def hang(self):
        while True:
            self.advance(2 * _SHORTEST_SLICE_SECONDS)

    def sleep(self, seconds):
        if not sys._getframe(1).f_globals["__name__"].startswith("uncliff."):
            self._slept += seconds
            self.advance(seconds)
            return
        # uncliff only sleeps to poll, and must not make time pass for the process that it waits for.
        self._watchdogs_rounds += _is_watchdog(threading.current_thread())
        until, real_until = self._wall[0] + seconds, _real_time() + seconds / 10
        _nap(_NAP_SECONDS)
        while self._wall[0] < until and _real_time() < real_until:
            _nap(_NAP_SECONDS)

    def _let_supervisors_look(self):
        deadline = _real_time() + _PATIENCE_SECONDS

        def wait_for(count, more):
            target = count() + more
            while count() < target and _real_time() < deadline:
                _nap(_NAP_SECONDS)

        if any(map(_is_watchdog, threading.enumerate())):
            wait_for(lambda: self._watchdogs_rounds, 2)
        if self._supervisors_looks is not None:
            wait_for(lambda: self._supervisors_looks[0], 3)


def _is_watchdog(thread):
    return thread.name == "uncliff-watchdog"
