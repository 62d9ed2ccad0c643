"""Runs the user's script in a fresh process, and collects its log."""

from __future__ import annotations

import contextlib
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from uncliff.errors import UncliffError, say
from uncliff.inprocess.events import Event, Job, Limit, Mode
from uncliff.isolation.sandbox import Isolation
from uncliff.model.plan import Plan
from uncliff.model.profile import StepKind
from uncliff.model.report import FileWrite
from uncliff.run.recording.recording import Recording
from uncliff.run.recording.script import Script
from uncliff.run.recording.script_run import ScriptRun, running
from uncliff.run.recording.standard_input import StandardInput
from uncliff.system.miopen_database import NO_SEARCH, empty_caches

STARTING_AGAIN = (
    "the overlay could not hold that write, so the script starts again with its writes redirected."
)


class RunResult(Struct, frozen=True):
    """Records what one process of the script left."""

    events: list[Event]
    status: int
    wall_seconds: float
    last_error_line: str
    writes: list[FileWrite]
    start_again: bool  # It came to a write that another method of isolation may protect.

    def recording(self, kind: StepKind | None) -> Recording:
        recording = Recording(self.events, self.status, self.wall_seconds, kind)
        recording.last_error_line = self.last_error_line
        return recording


class ScriptRunner:
    """Runs the script, each time from the same files and input."""

    ranks = 1
    has_mixed_ranks = False  # Some are on another kind of machine, where the plan does not apply.
    forgets_searches = False  # Set where sizes keep changing, so that no run profits from an earlier one's.

    def __init__(self, script: Script, *, output_to_stderr: bool = False, keep_writes: bool = False) -> None:
        self.script = script
        self._output_to_stderr = output_to_stderr
        self._input = StandardInput()
        self._isolation = None if keep_writes else Isolation(script.arguments)
        self.discarded_writes: list[FileWrite] = []  # Of the first run.
        self.seed = random.SystemRandom().randrange(2**20, 2**30)
        self.step_seconds = 0.0  # Spent in the script's own steps, over all runs.
        self.failure_place = ""  # In a cluster, such as " on rank 3 (node1)".

    def capture(self, limit: Limit) -> Recording:
        """Profiles the script, in the one run whose output the user sees."""
        while (result := self.run(Job("profile", limit, self.seed), shown=True)).start_again:
            say(STARTING_AGAIN)
        self.discarded_writes = result.writes
        return self._counted(result.recording(None))

    def repeat(self, first: Recording, mode: Mode, plan: Plan | None) -> Recording:
        """Runs the same steps again, silently."""
        job = repeating_job(first, mode, plan, self.seed)
        return self._counted(self.run(job, shown=False).recording(first.kind))

    def capture_without_searches(self, limit: Limit) -> Recording:
        """Profiles the script again, silently, with MIOpen guessing its kernels and keeping none."""
        forgets, self.forgets_searches = self.forgets_searches, True
        try:
            result = self.run(Job("profile", limit, self.seed), shown=False, variables=NO_SEARCH)
        finally:
            self.forgets_searches = forgets
        return self._counted(result.recording(None))

    def run(
        self,
        job: Job,
        *,
        shown: bool,
        variables: dict[str, str] | None = None,
        oversee: Callable[[ScriptRun], None] = ScriptRun.wait,
        sandbox_key: str | None = None,
    ) -> RunResult:
        """Runs the script once. Ranks on one machine that give the same key see each other's writes."""
        isolation = self._isolation
        with (
            tempfile.TemporaryFile() as errors,
            isolation.sandbox(sandbox_key) if isolation else contextlib.nullcontext() as sandbox,
            empty_caches(sandbox.shared_folder if sandbox else None, wanted=self.forgets_searches) as caches,
        ):
            streams: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": errors}
            if shown:
                streams = {"stdout": sys.stderr if self._output_to_stderr else None}
            streams["stdin"] = self._input.for_next_run()
            with running(self.script, job, caches | (variables or {}), sandbox, **streams) as run:
                self._input.feed(run.process.stdin)
                oversee(run)
                events = run.events()
            refusal = sandbox.refusal if sandbox and shown else ""  # A refused repeat has just failed.
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        if refusal and not (isolation and isolation.fall_back(refusal)):
            raise UncliffError(
                f"{self.script.title} was stopped: {refusal} Your files are unchanged. "
                "--keep-writes runs it once, for real."
            )
        writes = isolation.writes if isolation else []
        return RunResult(events, run.status, run.wall_seconds or 0.0, last_line, writes, bool(refusal))

    def _counted(self, recording: Recording) -> Recording:
        self.step_seconds += sum(recording.step_seconds)
        return recording


def repeat_seconds(first: Recording, plan: Plan | None) -> float:
    """Gives a repeat's time limit, which only a hang should reach."""
    return 3 * (first.wall_seconds + (plan.compile_seconds if plan else 0)) + 30


def repeating_job(first: Recording, mode: Mode, plan: Plan | None, seed: int) -> Job:
    """Makes the job that stops where the first run did."""
    limit = Limit(repeat_seconds(first, plan), repeat_seconds(first, plan))
    if first.steps:  # A rank may have made none.
        limit = replace(limit, marks=first.marks_of_steps(), last_step_marks=first.marks_of_last_step())
    return Job(mode, limit, seed, plan, first.state.errors)
