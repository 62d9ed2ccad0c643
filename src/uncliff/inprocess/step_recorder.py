"""Keeps the measured script's clock and log, and stops it between steps."""

from __future__ import annotations

import abc
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from uncliff.inprocess.events import Digest, EventLog, Job, Mark, ModelCall, SetupEnded, State, Totals
from uncliff.inprocess.measured import Stopper, fail_without_exit_code
from uncliff.inprocess.steps import StepFinder, expects_more, has_enough
from uncliff.inprocess.turns import TurnTaker
from uncliff.model.profile import StepKind
from uncliff.system.usage import process_usage

_LOCK_SECONDS = 0.5


class StepRecorder(abc.ABC):
    """Records steps and operator calls. Each framework supplies the three abstract methods."""

    def __init__(self, job: Job, log: EventLog, stopper: Stopper, state: State) -> None:
        self.job, self.log, self._stopper = job, log, stopper
        self.active = True
        self.finder = StepFinder()
        self.totals = Totals()
        self.state = state
        self.awaited: StepKind | None = None
        self.running: tuple[int, float] | None = None  # An operator's index and start.
        self.after_mark: Callable[[StepKind, str, float], None] = lambda kind, key, now: None
        self.in_bookkeeping = False
        self.observing = True
        self.setting_up = False  # While it is, tensor work does not start the budget.
        self._budget_runs = False
        self._logged_state: State | None = None
        self._calls: dict[int, tuple[int, float]] = {}
        self._digests: list[Digest] = []
        self._lines: deque[tuple[str, str, float]] = deque()  # Another thread adds to it.
        self._own_since = self.last_bookkeeping = 0.0  # When it last began, and ended.
        self._counted: tuple[StepKind | None, int] = (None, 0)
        self._warm_since = 0.0
        self._origin: float | None = None
        self._usage_at_origin = process_usage()  # Imports fault in more pages than most steps.
        self._lock = threading.RLock()
        marks = job.limit.marks
        self._turns = TurnTaker(job.log_file, marks[0]) if job.takes_turns and marks else None
        stopper.save_progress = self.save_progress
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.retire)
        self.log_state()

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for the work that is queued on devices."""

    @abc.abstractmethod
    def is_seeded(self) -> bool:
        """Tells whether the script has set a seed of its own."""

    @abc.abstractmethod
    def complete(self, mark: Mark) -> None:
        """Adds what only the framework knows to a mark that is about to be logged, and to `state`."""

    def __enter__(self) -> float:
        """Stops the script's clock for uncliff's bookkeeping, and gives that clock's time."""
        self._lock.acquire()
        self.in_bookkeeping = True
        self._own_since = now = time.perf_counter()
        if self._origin is None:
            self._origin, self._usage_at_origin = now, process_usage()
        if not (self._budget_runs or self.setting_up):
            self.begin_budget()
        return now - self._origin - self.totals.bookkeeping_seconds

    def __exit__(self, *exception: object) -> None:
        self.last_bookkeeping = now = time.perf_counter()
        self.totals.bookkeeping_seconds += now - self._own_since
        self.in_bookkeeping = False
        self._lock.release()

    def begin_budget(self) -> None:
        self._budget_runs = True
        self._stopper.work_began()

    def start_again(self) -> None:
        """Discards the calls, the steps and the time that have been recorded so far."""
        with self._lock:
            self.finder, self._calls, self._digests = StepFinder(), {}, []
            self._origin, self._budget_runs, self._counted = None, False, (None, 0)
            self.totals.bookkeeping_seconds = self.totals.waiting_seconds = 0.0
            self.log.write(SetupEnded())

    def may_stop(self, kind: StepKind, key: str, now: float) -> None:
        """Stops the script if it has done enough. Call it as work begins, when the last step has printed."""
        if self._turns:
            self._turns.wait_to_begin()
        self.check_budget()
        limit = self.job.limit
        if limit.marks is None:
            found, steps = self.finder.finished_steps(kind, key)
            if not steps:
                return
            if found != self._counted[0] or steps < self._counted[1]:  # These are steps of another loop.
                self._warm_since = now
            self._counted = (found, steps)
            enough = has_enough(limit, steps, now - self._warm_since, self.state)
            if enough and not expects_more(limit, found, now, self.awaited, self.state):
                self._stopper.stop(enough_steps=True)

    def check_budget(self) -> None:
        if self._stopper.overdue:
            self._stopper.stop()

    def add_call(self, index: int, seconds: float, calls: int = 1) -> None:
        count, total = self._calls.get(index, (0, 0.0))
        self._calls[index] = (count + calls, total + seconds)

    def add_line(self, line: str, callee: str, seconds: float) -> None:
        self._lines.append((line, callee, seconds))

    def add_digests(self, digests: list[Digest]) -> None:
        self._digests += digests

    def note_error(self, error: Exception) -> None:
        """Counts an error, and ends a repeat that has more than the first run had."""
        self.state.errors += 1
        self.log_state()
        if self.job.expected_errors is not None and self.state.errors > self.job.expected_errors:
            print(f"{type(error).__name__}: {error}".splitlines()[0], file=sys.__stderr__, flush=True)
            fail_without_exit_code()

    def warn(self, message: str) -> None:
        self.state.warnings = [*self.state.warnings, message]

    def mark(
        self, kind: StepKind, key: str, start: float | None = None, model: ModelCall | None = None
    ) -> None:
        if not self.active:
            return
        self.synchronize()
        with self as end:
            start = end if start is None else start
            self.finder.add(kind, key, start, end, model)
            self._log_mark(kind, key, start, end, model)
            self.after_mark(kind, key, end)
            # At once, so that a repeat never reaches the code that follows the script's loop.
            if self.job.limit.marks == (kind, self.finder.marks[kind]):
                self._stopper.stop(enough_steps=True)
            if self._turns:
                self._turns.count(kind, self.finder.marks[kind])
                self._turns.wait_if_over()

    def save_progress(self) -> tuple[int, float] | None:
        """Logs the calls so far. Gives the operator that is running, and for how long it has been."""
        # The thread that holds the lock may be waiting for this one to end the process.
        if self.active and self._lock.acquire(timeout=_LOCK_SECONDS):
            try:
                if self._calls or self._digests:
                    now = time.perf_counter() - (self._origin or 0) - self.totals.bookkeeping_seconds
                    self._log_mark(None, "", 0.0, now)
            finally:
                self._lock.release()
        running = self.running
        return running and (running[0], time.perf_counter() - running[1])

    def log_state(self) -> None:
        self.state.seeded = self.is_seeded()
        if self.state != self._logged_state:
            self._logged_state = replace(self.state)
            self.log.write(self.state)

    def _log_mark(
        self, kind: StepKind | None, key: str, start: float, end: float, model: ModelCall | None = None
    ) -> None:
        totals, before = self.totals, self._usage_at_origin
        totals.peak_memory_bytes, page_faults, system_seconds = process_usage()
        totals.page_faults = page_faults - before.page_faults
        totals.system_seconds = system_seconds - before.system_seconds
        mark = Mark(kind, key, start, end, totals, self._calls, self._digests, observed=self.observing)
        mark.model, mark.lines = model, [self._lines.popleft() for _ in range(len(self._lines))]
        self.complete(mark)
        self.log_state()
        self.log.write(mark)
        self._calls, self._digests = {}, []

    def retire(self) -> None:
        """Ends the recording, though the hooks may live on, as in a forked worker."""
        self.active, self._turns = False, None
