"""The framework-free half of a measured process: its seed, its log and its clock."""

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
from types import FrameType
from typing import NoReturn, Protocol

import msgspec

from uncliff.launch.events import EventWriter, Job, Stopped
from uncliff.launch.import_hooks import on_import

_TICK_SECONDS = 0.25
_GRACE_SECONDS = 1.0
SAVE_GRACE_SECONDS = 60.0
_SAVING_FUNCTIONS = {"save", "_save", "save_file", "save_pretrained", "save_checkpoint", "savez", "dump"}


class Stopper(Protocol):
    """What ends a recording."""

    save_progress: Callable[[], tuple[int, float] | None]

    @property
    def overdue(self) -> bool: ...

    def work_began(self) -> None: ...

    def stop(self, *, enough_steps: bool = False) -> None: ...


class Watchdog:
    """Ends the process at its limit, without running any of the script's exit code."""

    def __init__(self, job: Job, log: EventWriter) -> None:
        self._job, self._log = job, log
        self._deadline = time.monotonic() + job.limit.startup_seconds
        self._working = False
        self._stopping = threading.Lock()
        self.overdue = False  # The recorder stops at its next safe point.
        self.save_progress: Callable[[], tuple[int, float] | None] = lambda: None
        threading.Thread(target=self._watch, name="uncliff-watchdog", daemon=True).start()

    def work_began(self) -> None:
        self._working = True
        self._deadline = time.monotonic() + self._job.limit.seconds
        self.overdue = False

    def stop(self, *, enough_steps: bool = False) -> NoReturn:
        self._stopping.acquire()
        patience = time.monotonic() + SAVE_GRACE_SECONDS
        while _is_saving() and time.monotonic() < patience:
            os.utime(self._job.log_file)  # Tells uncliff that this wait is on purpose.
            time.sleep(_TICK_SECONDS / 5)
        unfinished = self.save_progress()
        reason = "steps" if enough_steps else "budget" if self._working else "no tensor work"
        self._log.write(Stopped(reason, unfinished))  # type: ignore[arg-type]
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            if sys.platform != "win32" and os.getppid() != self._job.parent:
                os.killpg(0, signal.SIGKILL)  # uncliff itself was killed.
            self.save_progress()
            late_by = time.monotonic() - self._deadline
            self.overdue = late_by > 0
            if late_by > _GRACE_SECONDS:
                self.stop()


def _is_saving() -> bool:
    """Stopping in the middle of a write would leave half a checkpoint."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # Waiting would not let this one finish.
    for innermost in frames.values():
        frame = innermost
        while not _saves(frame) and frame.f_back:
            frame = frame.f_back
        if _saves(frame):
            return True
    return False


def _saves(frame: FrameType) -> bool:
    return frame.f_code.co_name in _SAVING_FUNCTIONS


def start_measuring(job_file: str) -> None:
    job = msgspec.json.decode(Path(job_file).read_bytes(), type=Job)
    log = EventWriter(job.log_file)
    watchdog = Watchdog(job, log)

    # A script that sets no seed is right under any, and one seed for all runs makes them comparable.
    random.seed(job.seed)
    on_import("numpy.random", lambda: sys.modules["numpy.random"].seed(job.seed))
    measured_process = os.getpid()

    def record() -> None:
        if os.getpid() == measured_process:
            from uncliff.pytorch.capture.session import record_process

            record_process(job, log, watchdog)

    on_import("torch", record)
