"""Keeps a measured process's seed, log and clock, whatever its framework."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Protocol

import msgspec

from uncliff.inprocess.events import Event, EventLog, EventWriter, Job, Mark, Stopped
from uncliff.inprocess.handshake import Handshake
from uncliff.inprocess.saves import Saves
from uncliff.inprocess.servers import ServerGuard, is_running
from uncliff.inprocess.shared_log import SharedLog
from uncliff.process.import_hooks import on_import

_TICK_SECONDS = 0.25
_GRACE_SECONDS = 1.0


class Stopper(Protocol):
    """Ends a recording."""

    save_progress: Callable[[], tuple[int, float] | None]

    @property
    def overdue(self) -> bool: ...

    def work_began(self) -> None: ...

    def stop(self, *, enough_steps: bool = False) -> None:
        """Stops the script. If it must go on for now, this returns, and `overdue` is true."""


class Watchdog:
    """Keeps a measured process's log, and stops the script at its limit without running any exit code."""

    def __init__(self, job: Job, *, shared: bool = False) -> None:
        """Starts watching. With `shared`, other processes have the same job, and only one of them is recorded."""
        self._job, self._shared_log = job, SharedLog(job.log_file) if shared else None
        self._log: EventLog = self._shared_log or EventWriter(job.log_file)
        self.guard = ServerGuard(job.parent, self._refuse_server if job.mode == "profile" else None)
        self._handshake = Handshake(job.log_file)
        self._saves = Saves(self._handshake, self.stop) if job.keep_writes else None
        self._deadline = time.monotonic() + job.limit.startup_seconds
        self._working = self._enough_steps = False
        self._halting = threading.Lock()
        self.overdue = False  # The recorder stops at its next safe point.
        self.save_progress: Callable[[], tuple[int, float] | None] = lambda: None
        threading.Thread(target=self._watch, name="uncliff-watchdog", daemon=True).start()

    def write(self, event: Event) -> None:
        self._log.write(event)
        if isinstance(event, Mark) and event.kind in ("backward", "optimizer"):
            self.guard.trains = True
        if self._saves and isinstance(event, Mark) and event.kind:
            self._saves.step_reached((event.kind, event.key))

    def work_began(self) -> None:
        self._working = True
        self._deadline = time.monotonic() + self._job.limit.seconds
        self.overdue = False
        if self._saves:
            self._saves.work_began()

    def stop_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def stop(self, *, enough_steps: bool = False) -> None:
        if not self._is_recorded():
            return
        self._enough_steps |= enough_steps
        self._deadline, self.overdue = min(self._deadline, time.monotonic()), True
        if not (self._saves and self._saves.must_go_on()):
            self.save_progress()
            self._park()

    def refuse(self, message: str) -> NoReturn:
        self._handshake.refuse(message)
        self._park()

    def _refuse_server(self) -> NoReturn:
        self._handshake.declare_server()
        self._park()

    def _is_recorded(self) -> bool:
        return self._shared_log is None or self._shared_log.is_owner()

    def fail(self) -> NoReturn:
        self._finish_writing()
        os._exit(1)

    def _finish_writing(self) -> None:
        if self._saves:
            self._saves.finish(self._handshake.show_life)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    def _park(self) -> NoReturn:
        self._halt()
        while True:
            time.sleep(60)

    def _halt(self) -> None:
        if not self._halting.acquire(blocking=False):
            return
        try:
            self._finish_writing()
        finally:
            reason = "steps" if self._enough_steps else "budget" if self._working else "no tensor work"
            self._log.write(Stopped(reason, self.save_progress()))  # type: ignore[arg-type]
            self._handshake.declare_stopped()

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            if self._is_orphan():
                self._die()
            if self._handshake.stop_requested:
                self._deadline = min(self._deadline, time.monotonic())
            if not self._halting.locked():
                self.save_progress()
            late_by = time.monotonic() - self._deadline
            self.overdue = late_by >= 0
            if late_by > _GRACE_SECONDS and self._is_recorded():
                self._halt()

    def _is_orphan(self) -> bool:
        parent = self._job.parent
        if self._shared_log is None and sys.platform != "win32":
            return os.getppid() != parent
        return not is_running(parent)

    def _die(self) -> NoReturn:
        """Ends the script and its children, since uncliff itself was killed."""
        self._deadline, self.overdue = 0.0, True
        try:
            self._finish_writing()
        finally:
            if sys.platform != "win32":
                os.killpg(0, signal.SIGKILL)
            os._exit(1)


_watchdog: Watchdog | None = None


def fail_without_exit_code() -> NoReturn:
    """Ends the process with status 1, once its saves are done."""
    if _watchdog:
        _watchdog.fail()
    os._exit(1)


def stop_within(seconds: float) -> None:
    """Shortens the time limit of a process that `uncliff run` started, ahead of something that may hang."""
    if _watchdog:
        _watchdog.stop_within(seconds)


def refuse(message: str) -> None:
    """Ends `uncliff run` with this error. In a notebook's own kernel it does nothing."""
    if _watchdog:
        _watchdog.refuse(message)


def start_measuring(job_file: str, *, shared: bool = False) -> tuple[Job, Watchdog]:
    """Reads the job, starts its watchdog, and seeds Python and NumPy."""
    global _watchdog
    job = msgspec.json.decode(Path(job_file).read_bytes(), type=Job)
    _watchdog = watchdog = Watchdog(job, shared=shared)
    if not job.keep_writes and "WORLD_SIZE" not in os.environ:  # Ranks on other machines are no clients.
        watchdog.guard.install()

    # A script that sets no seed is right under any, and one seed for all runs makes them comparable.
    random.seed(job.seed)
    on_import("numpy.random", lambda: sys.modules["numpy.random"].seed(job.seed))
    return job, watchdog
