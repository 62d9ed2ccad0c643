"""Runs the user's script in a fresh process, and collects its log."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from uncliff.launch.events import Job, Limit, Mode, Stopped, read_events
from uncliff.launch.measured import SAVE_GRACE_SECONDS
from uncliff.launch.processes import child_process
from uncliff.launch.recording import Recording
from uncliff.launch.script import Script, hooked_environment
from uncliff.launch.standard_input import StandardInput
from uncliff.launch.startup import JOB_VARIABLE
from uncliff.model.plan import Plan
from uncliff.model.profile import StepKind

_POLL_SECONDS = 0.05
_UNRESPONSIVE_SECONDS = 5.0


class Runner:
    def __init__(self, script: Script, *, output_to_stderr: bool = False) -> None:
        self.script = script
        self._output_to_stderr = output_to_stderr
        self._input = StandardInput()
        self._seed = random.SystemRandom().randrange(2**20, 2**31)
        self.step_seconds = 0.0  # Spent in the script's own steps, over all runs.

    def capture(self, limit: Limit) -> Recording:
        """The one run whose output the user sees."""
        return self._run(
            Job("profile", limit, self._seed), sys.stderr if self._output_to_stderr else None, None, None
        )

    def repeat(self, first: Recording, mode: Mode, plan: Plan | None) -> Recording:
        """The same steps again, silently."""
        # Generous, since only a hang should reach them.
        allowance = 3 * first.wall_seconds + 30
        limit = Limit(allowance, allowance, marks=first.marks_of_steps())
        with tempfile.TemporaryFile() as errors:
            recording = self._run(
                Job(mode, limit, self._seed, plan, first.state.errors), subprocess.DEVNULL, errors, first.kind
            )
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            lines = errors.read().decode(errors="replace").strip().splitlines()
        recording.last_error_line = lines[-1] if lines else ""
        return recording

    def _run(
        self, job: Job, stdout: IO[str] | int | None, stderr: IO[bytes] | None, kind: StepKind | None
    ) -> Recording:
        with tempfile.TemporaryDirectory(prefix="uncliff-") as folder:
            job_file, log_file = Path(folder, "job.json"), Path(folder, "events.jsonl")
            log_file.touch()
            job_file.write_bytes(
                msgspec.json.encode(replace(job, log_file=str(log_file), parent=os.getpid()))
            )
            start = time.monotonic()
            with child_process(
                self.script.command(),
                env=hooked_environment(**{JOB_VARIABLE: str(job_file)}),
                stdin=self._input.for_next_run(),
                stdout=stdout,
                stderr=stderr,
            ) as process:
                self._input.feed(process.stdin)
                status = _wait(process, _overdue_check(job.limit, log_file))
            events = read_events(log_file)
        if status is None:
            events.append(Stopped("budget"))
        recording = Recording(events, status or 0, time.monotonic() - start, kind)
        self.step_seconds += sum(recording.step_seconds)
        return recording


def _wait(process: subprocess.Popen[bytes], overdue: Callable[[], bool]) -> int | None:
    while (status := process.poll()) is None and not overdue():
        time.sleep(_POLL_SECONDS)
    return status


def _overdue_check(limit: Limit, log_file: Path) -> Callable[[], bool]:
    """The child stops itself, unless a call that holds the interpreter lock silences its watchdog."""
    deadline = time.monotonic() + limit.startup_seconds
    working = False

    def overdue() -> bool:
        nonlocal deadline, working
        if not working and (b'"Called"' in (log := log_file.read_bytes()) or b'"Mark"' in log):
            working, deadline = True, time.monotonic() + limit.seconds
        late_by = time.monotonic() - deadline
        if late_by < _UNRESPONSIVE_SECONDS:
            return False
        # The watchdog touches the log while it waits for a checkpoint to be written.
        silent_for = time.time() - log_file.stat().st_mtime
        return silent_for > _UNRESPONSIVE_SECONDS or late_by > SAVE_GRACE_SECONDS + _UNRESPONSIVE_SECONDS

    return overdue
