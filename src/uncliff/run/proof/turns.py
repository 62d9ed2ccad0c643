"""Runs stock and the plan as two live processes that take short turns, so that both meet the same noise."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import psutil
from msgspec.structs import replace

from uncliff.frameworks import PYTORCH, framework_of
from uncliff.inprocess.events import Job, Mode
from uncliff.inprocess.turns import POLL_SECONDS, Position, Turn, mailboxes
from uncliff.model.plan import Plan
from uncliff.process.processes import child_process, frozen, process_tree
from uncliff.run.recording.recording import Recording
from uncliff.run.recording.runner import RunResult, ScriptRunner, repeat_seconds, repeating_job
from uncliff.run.recording.script_run import ScriptRun

Repeat = tuple[Mode, Plan | None]

TURN_SECONDS = 0.1  # Shorter than a neighbour's burst, and far longer than caches take to refill.
_MEMORY_MARGIN = 2.5  # Of the script's peak, for two processes.
_SMALL_GPU_BYTES = 2**31  # Two such jobs fit on any card.
_POLLS_A_CHECK = 8
_TO_THE_END = Turn((sys.maxsize, 0))
_RESUME_AT_END_OF_INPUT = """
import contextlib, sys, psutil
for pid in sys.stdin.read().split():
    with contextlib.suppress(psutil.Error):
        psutil.Process(int(pid)).resume()
"""


class _CannotShare(Exception):
    """Says that an arm failed or hung, perhaps over a port, a lock or memory that the other held."""


def can_take_turns(runner: ScriptRunner, first: Recording, plan: Plan) -> bool:
    """Tells whether two processes of the script can live side by side."""
    if runner.ranks > 1 or _MEMORY_MARGIN * first.peak_memory_bytes > psutil.virtual_memory().available:
        return False
    with contextlib.suppress(OSError):
        if stat.S_ISREG((input := os.fstat(0)).st_mode) and input.st_size:  # They would share its offset.
            return False
    # TensorFlow takes all of a card's memory.
    fits = framework_of(plan.machine) is PYTORCH and first.scarce_memory_bytes < _SMALL_GPU_BYTES
    return fits or not first.on_gpu


def steps_in_a_sample(first: Recording) -> int:
    """Counts the steps that fill a turn. A DataLoader's workers deliver in bursts, which stay whole."""
    burst = first.state.loader_workers or 1
    seconds = burst * fmean(step.seconds for step in first.steady_steps)
    return burst * math.ceil(TURN_SECONDS / max(seconds, 1e-6))


def run_in_turns(runner: ScriptRunner, first: Recording, plan: Plan) -> tuple[Recording, Recording] | None:
    """Repeats the first run's steps on stock and with the plan. Gives None if the two cannot share."""
    stride = steps_in_a_sample(first) * first.marks_of_last_step()
    return _run_both(runner, first, ("time", None), ("time", plan), lambda arms: _alternate(arms, stride))


def run_in_sequence(
    runner: ScriptRunner, first: Recording, earlier: Repeat, later: Repeat
) -> tuple[Recording, Recording] | None:
    """Starts two repeats up together, and lets each make its steps alone. Gives None if the two cannot share."""
    return _run_both(runner, first, earlier, later, _finish)


def _run_both(
    runner: ScriptRunner, first: Recording, one: Repeat, other: Repeat, lead: Callable[[list[_Arm]], None]
) -> tuple[Recording, Recording] | None:
    seconds = max(repeat_seconds(first, plan) for _, plan in (one, other))
    results: list[RunResult] = []

    def job(mode: Mode, plan: Plan | None) -> Job:
        alone = repeating_job(first, mode, plan, runner.seed)
        return replace(alone, limit=replace(alone.limit, seconds=2 * seconds), takes_turns=True)

    def beside(outer: ScriptRun) -> None:
        def oversee(inner: ScriptRun) -> None:
            with _thawed_if_killed() as enrol, contextlib.ExitStack() as undo:
                arms = [_Arm(run, seconds, enrol, undo) for run in (outer, inner)]
                for arm in arms:  # They start up together, which is not timed.
                    arm.wait()
                lead(arms)

        results.append(runner.run(job(*other), shown=False, oversee=oversee))

    try:
        results.append(runner.run(job(*one), shown=False, oversee=beside))
    except _CannotShare:
        return None
    of_other, of_one = (result.recording(first.kind) for result in results)
    runner.step_seconds += sum(of_one.step_seconds) + sum(of_other.step_seconds)
    return of_one, of_other


def _alternate(arms: list[_Arm], stride: int) -> None:
    """Has one arm work for a turn, or to the end of a sample, and the other catch up with it."""
    for number in itertools.count():
        # The Thue-Morse sequence, which no rhythm of the script or the machine falls in step with.
        leader, follower = arms[:: -1 if number.bit_count() % 2 else 1]
        if leader.position is None or follower.position is None:
            break
        leader.take(Turn(((leader.position[0] // stride + 1) * stride, 0), TURN_SECONDS))
        follower.take(Turn(leader.position) if leader.position else _TO_THE_END)
    _finish(arms)


def _finish(arms: list[_Arm]) -> None:
    for arm in arms:
        arm.take(_TO_THE_END)


class _Arm:
    """A process that is frozen between its turns, with its spinning threads and its workers that read ahead."""

    def __init__(
        self, run: ScriptRun, most_seconds: float, enrol: Callable[[int], None], undo: contextlib.ExitStack
    ) -> None:
        self._run, self._most_seconds, self._enrol = run, most_seconds, enrol
        self._turns, self._positions = mailboxes(run.log_file)
        self._freeze = undo.enter_context(contextlib.ExitStack())
        self._processes: set[psutil.Process] = set()
        self.position: Position | None = (0, 0)  # None once it has halted.

    def take(self, turn: Turn) -> None:
        if self.position is not None:
            self._turns.send(turn)
            self._freeze.close()
            self.wait()

    def wait(self) -> None:
        deadline = time.monotonic() + self._most_seconds
        for poll in itertools.count(1):
            self.position = self._positions.receive()
            if self.position or (poll % _POLLS_A_CHECK == 0 and self._run.halted):
                break
            if time.monotonic() > deadline:
                raise _CannotShare
            time.sleep(POLL_SECONDS)
        if self._run.status:
            raise _CannotShare
        self._freeze.enter_context(frozen(list(self._processes)))  # At once: the search takes a while.
        new = set(process_tree(self._run.process)) - self._processes
        for process in new:
            self._enrol(process.pid)
        self._freeze.enter_context(frozen(list(new)))
        self._processes |= new


@contextlib.contextmanager
def _thawed_if_killed() -> Iterator[Callable[[int], None]]:
    """Gives a function that enrols a process. A frozen one could not notice uncliff's death, and end itself."""
    command, folder = [sys.executable, "-c", _RESUME_AT_END_OF_INPUT], Path(sys.executable).parent
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with child_process(command, stdin=subprocess.PIPE, bufsize=0, cwd=folder, **quiet) as guard:
        pipe = guard.stdin
        assert pipe is not None

        def enrol(pid: int) -> None:
            with contextlib.suppress(OSError):
                pipe.write(b"%d\n" % pid)

        with pipe:
            yield enrol
