"""Implements `%%uncliff`, which diagnoses a notebook cell and applies the fix in the live kernel."""

from __future__ import annotations

import contextlib
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from uncliff.errors import UncliffError, say
from uncliff.formats.files import check_writable, write_atomically
from uncliff.formats.storage import to_json
from uncliff.frameworks import PYTORCH
from uncliff.inprocess.events import Event, Job, Limit, decode_events
from uncliff.model.plan import Plan
from uncliff.render.terminal import print_report
from uncliff.rules.reporting import report_of
from uncliff.run.planning.planning import Options, evidence_from, make_plan
from uncliff.run.proof.gpu_experiments import observe_gpu
from uncliff.run.recording.recording import Recording
from uncliff.startup.plans import Applied, switch_on

_LONGEST_RECORDING_SECONDS = 180.0
_NO_SEED = -1


class CellLog:
    """Keeps a cell's events, and ends its recording at the limit while the cell goes on."""

    def __init__(self, seconds: float) -> None:
        self.lines: list[bytes] = []
        self.save_progress: Callable[[], tuple[int, float] | None] = lambda: None
        self.on_stop: Callable[[], None] = lambda: None
        self._seconds = seconds
        self._deadline = float("inf")

    def write(self, event: Event) -> None:
        self.lines.append(msgspec.json.encode(event))

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def work_began(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def stop(self, *, enough_steps: bool = False) -> None:
        self.save_progress()
        self.on_stop()


@click.command("%%uncliff")
@click.option("--plan", "plan_file", type=click.Path(path_type=Path), help="Also save the plan.")
@click.option("--budget", type=click.FloatRange(min=0, min_open=True), help="Seconds to record, and to race.")
@click.option("--unsafe-fixes", is_flag=True, help="Also try fixes that can change results.")
def _options(**_: object) -> None:
    """Run this cell once, find its slow layers, and switch faster kernels on."""


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._plan: Plan | None = None
        self._applied: Applied | None = None

    def run(self, line: str, cell: str) -> None:
        try:
            self._diagnose(cell, **_options.make_context("%%uncliff", shlex.split(line)).params)
        except click.exceptions.Exit:
            pass  # --help
        except click.ClickException as error:
            say(error.format_message())
        except UncliffError as error:
            say(str(error))

    def switch_off(self, line: str = "") -> None:
        if self._applied:
            self._applied.undo()
        self._plan = self._applied = None

    def _diagnose(self, cell: str, plan_file: Path | None, budget: float | None, unsafe_fixes: bool) -> None:
        if plan_file:
            check_writable(plan_file, "plan", force=False)
        recording = self._record(cell, budget or _LONGEST_RECORDING_SECONDS)
        if recording is None:
            return
        evidence = evidence_from(recording)
        if not evidence.profile.operators and not recording.steps:
            raise UncliffError("this cell did no tensor work.")
        observe_gpu(evidence, recording, None, lambda _: None)
        options = Options(budget_seconds=budget, unsafe=unsafe_fixes, try_libraries=False)
        make_plan(evidence, options, lambda *_, **__: None)
        evidence.unproven = "a cell runs only once"
        if not evidence.plan.empty:
            self._switch_to(evidence.plan)
            evidence.notes.append("The fix is on in this kernel. %uncliff_off switches it off.")
        print_report(report_of(evidence, "This cell", None), sys.stdout)
        if plan_file and self._plan:
            write_atomically(plan_file, to_json(self._plan))

    def _record(self, cell: str, seconds: float) -> Recording | None:
        """Runs the cell. Returns None if it was interrupted or raised, which IPython has then shown."""
        log, start = CellLog(seconds), time.monotonic()
        with contextlib.ExitStack() as undo:
            job = Job("profile", Limit(seconds, seconds), _NO_SEED, keep_writes=True)
            log.on_stop = PYTORCH.load().record_cell(job, log, log, undo)
            result = self._shell.run_cell(cell)
            log.stop()
        return Recording(decode_events(log.lines), 0, time.monotonic() - start) if result.success else None

    def _switch_to(self, plan: Plan) -> None:
        """Applies the plan together with the fixes of earlier cells."""
        renewed = {entry.problem for entry in plan.entries}
        earlier = [
            entry for entry in (self._plan.entries if self._plan else []) if entry.problem not in renewed
        ]
        seen = {*plan.seen_layers.split(), *(self._plan.seen_layers.split() if self._plan else ())}
        self.switch_off()
        self._plan = replace(plan, entries=plan.entries + earlier, seen_layers=" ".join(sorted(seen)))
        self._applied = switch_on(self._plan, "This cell's plan", say, at_startup=False)


def load_ipython_extension(shell: Any) -> None:
    """Registers the magics, for `%load_ext uncliff`."""
    magic = _Magic(shell)
    shell.register_magic_function(magic.run, "cell", "uncliff")
    shell.register_magic_function(magic.switch_off, "line", "uncliff_off")
