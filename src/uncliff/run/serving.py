"""Measures a server as it serves, for `uncliff run --serve`, and never stops it."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import TypeVar

import numpy as np
import psutil
from msgspec.structs import replace

from uncliff.errors import UncliffError, raise_if_interruption, say
from uncliff.inprocess.events import Limit, read_events
from uncliff.inprocess.server_exchange import (
    RaceRegions,
    Recorded,
    RegionsRaced,
    Replayed,
    ServerExchange,
    StopWatching,
    Try,
    Watch,
)
from uncliff.inprocess.servers import IdleClock, any_listens, descendants, is_running
from uncliff.model.evidence import Evidence
from uncliff.model.plan import MOST_MEMORY_GROWTH, Settings, StartupSettings
from uncliff.model.report import Agreement, Proof, Round
from uncliff.model.tables import CellValue, Column, Table
from uncliff.model.units import counted, size
from uncliff.process.environment import SERVER_JOB_VARIABLE, become, hooked_environment
from uncliff.race.statistics import sequential_speedup
from uncliff.run.planning.planning import Options, evidence_from, make_plan
from uncliff.run.planning.region_choice import choose_regions, module_calls
from uncliff.run.proof.region_race import add_winners, rivals_for, why_tracer_is_too_large
from uncliff.run.recording.recording import Recording
from uncliff.run.recording.script import Script

_POLL_SECONDS = 0.05
_READY_IDLE_SECONDS = 5.0  # A server that takes its requests from a queue listens on no port.
_RECORDING_SECONDS = 60.0
_PROOF_SECONDS = 300.0
_TRACING_SECONDS = 20.0
_LARGEST_DIFFERENCE = 0.05  # In an output, though each call has passed its own check.
_PERCENTILES = (50, 90, 99)

_Found = TypeVar("_Found")
_Answer = TypeVar("_Answer", RegionsRaced, Replayed)


class ServerEnded(UncliffError):
    """Says that the server ended before uncliff was done."""


def serve(
    script: Script, options: Options, deliver: Callable[[Evidence, Table], None], *, quiet: bool
) -> int:
    """Becomes the server, so that its signals and its status are its own, and measures it from another process.

    `quiet` keeps the server's output off standard output.
    """
    folder, server = tempfile.mkdtemp(prefix="uncliff-"), os.getpid()

    def measure() -> None:
        try:
            _Measurement(ServerExchange(folder), server, options).carry_out(deliver)
        except UncliffError as error:
            say(str(error))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    if sys.platform == "win32":
        threading.Thread(target=measure, daemon=True).start()
    else:
        _in_detached_process(measure)
        if quiet:
            os.dup2(2, 1)
    return become(script.command(), hooked_environment(**{SERVER_JOB_VARIABLE: folder}))


def _in_detached_process(function: Callable[[], None]) -> None:
    """Forks twice, so that the server has no child that it did not start, and Ctrl-C is for the server alone."""
    assert sys.platform != "win32"
    sys.stdout.flush()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            function()
    except Exception as error:
        raise_if_interruption(error)
        say(f"measuring failed ({type(error).__name__}: {error}). The server goes on.")
    finally:
        os._exit(0)


@dataclasses.dataclass
class _Measurement:
    exchange: ServerExchange
    server: int
    options: Options
    _stage: str = ""

    def carry_out(self, deliver: Callable[[Evidence, Table], None]) -> None:
        recorded = self._record()
        recording = Recording(read_events(self.exchange.log_file), 0, 0.0)
        evidence = self._plan(recording)
        self._race_regions(evidence, recording, recorded.process)
        replayed = self._prove(evidence, recorded.process)
        proven = evidence.plan if evidence.proof and not evidence.plan.empty else None
        self.exchange.send(StopWatching(proven))
        deliver(evidence, latency_table(recorded, replayed if proven else None))
        sys.stdout.flush()
        if is_running(self.server):
            say(f"the server goes on {'with the plan' if proven else 'with stock kernels'}. Ctrl-C stops it.")
        with contextlib.suppress(ServerEnded):  # A worker that starts later must find the plan too.
            self._wait(lambda: None, pause_seconds=10 * _POLL_SECONDS)

    def _wait(self, look: Callable[[], _Found | None], pause_seconds: float = _POLL_SECONDS) -> _Found:
        while not (found := look()):
            self._check_server()
            time.sleep(pause_seconds)
        return found

    def _check_server(self) -> None:
        if not is_running(self.server):
            raise ServerEnded("the server ended before it was measured, so there is no plan.")

    def _record(self) -> Recorded:
        idle = IdleClock()

        def is_ready() -> bool:
            with contextlib.suppress(psutil.Error):
                processes = [psutil.Process(self.server), *descendants(self.server)]
                return any_listens(processes) or idle.seconds(processes) > _READY_IDLE_SECONDS
            return False

        self._wait(is_ready)
        steps = self.options.steps
        self.exchange.send(Watch(Limit(self.options.budget_seconds or _RECORDING_SECONDS, 0.0, steps)))
        say(f"waiting for requests. Send about {steps or 8} typical ones for each worker, and then pause.")
        return self._wait(lambda: self.exchange.received(Recorded))

    def _plan(self, recording: Recording) -> Evidence:
        if not recording.steps:
            raise UncliffError("no request was recorded, so there is no plan.")
        evidence = evidence_from(recording)
        evidence.notes.append("A step is the time that one request spends in the server's models.")
        make_plan(evidence, dataclasses.replace(self.options, try_libraries=False), self._announce)
        # A replay would flatter reused results. Of the process's settings, only the pool can take turns.
        entries = [each for each in evidence.plan.entries if each.candidate != "reused-results"]
        settings = Settings(keep_freed_memory=evidence.plan.settings.keep_freed_memory)
        evidence.plan = replace(
            evidence.plan, entries=entries, settings=settings, startup_settings=StartupSettings()
        )
        return evidence

    def _announce(self, label: str, done: int = 0, total: int | None = None) -> None:
        self._check_server()
        if label != self._stage:  # Lines, since a bar would draw over the server's output.
            self._stage = label
            say(label[0].lower() + label[1:])

    def _race_regions(self, evidence: Evidence, recording: Recording, process: int) -> None:
        # Capturing a GPU's graph would fail the calls of a request that came meanwhile.
        if evidence.profile.on_gpu or not self.options.confirm:
            return
        chosen = choose_regions(module_calls(recording), evidence.expected_step_seconds(), _TRACING_SECONDS)
        if not (rivals := rivals_for(chosen, ["replay"])):
            return
        if note := why_tracer_is_too_large(recording):
            evidence.notes.append(note)
            return
        say("racing regions on the recorded requests, whenever the server is idle")
        self.exchange.send(RaceRegions(replace(evidence.plan, regions=rivals)))
        if raced := self._answer(RegionsRaced, process):
            add_winners(evidence, chosen, rivals, Recording(list(raced.events), 0, 0.0))
            growth = raced.added_bytes / max(1, evidence.profile.peak_memory_bytes)
            if evidence.plan.regions and growth > MOST_MEMORY_GROWTH - 1:
                evidence.plan = replace(evidence.plan, regions=[])
                evidence.notes.append(
                    f"Regions were left out: tracing them adds {size(raced.added_bytes)} ({growth:.0%}) to a worker."
                )

    def _answer(self, kind: type[_Answer], process: int) -> _Answer | None:
        deadline = time.monotonic() + _PROOF_SECONDS
        while not (answer := self.exchange.received(kind)):
            if time.monotonic() > deadline or not is_running(process):
                return None
            time.sleep(_POLL_SECONDS)
        return answer

    def _prove(self, evidence: Evidence, process: int) -> Replayed | None:
        if evidence.plan.empty:
            return None
        if not self.options.confirm:
            evidence.unproven = "--no-confirm was given"
            return None
        say("replaying the recorded requests with and without the plan, whenever the server is idle")
        self.exchange.send(Try(evidence.plan))
        if replayed := self._answer(Replayed, process):
            replayed = _with_python(evidence, replayed) if replayed.by_tape else replayed
            judge(evidence, replayed)
        elif is_running(process):
            evidence.unproven = "the server was never idle for long enough to replay its requests"
        else:
            evidence.unproven = "the server ended before its requests were replayed"
        return replayed


def _with_python(evidence: Evidence, replayed: Replayed) -> Replayed:
    """Adds to both arms the share of a request that its tape leaves out, so that no gain is overstated."""
    step = evidence.profile.step
    left_out = (step.python_seconds or 0.0) + step.waiting_seconds
    added = [each * left_out / max(step.seconds - left_out, 1e-9) for each in replayed.stock_seconds]
    stock, plan = (
        list(map(operator.add, arm, added)) for arm in (replayed.stock_seconds, replayed.plan_seconds)
    )
    evidence.notes.append(
        "Calling the models again could have effects, so their recorded operators were replayed, "
        "and the time of their Python was added to both sides."
    )
    return replace(replayed, stock_seconds=stock, plan_seconds=plan)


def judge(evidence: Evidence, replayed: Replayed) -> None:
    """Adds the proof to the evidence, and drops what of the plan it speaks against."""
    if replayed.declined:
        evidence.unproven = f"the server's requests were not replayed, because {replayed.declined}"
        return
    if failed := replayed.failed_entries:
        entries = [each for number, each in enumerate(evidence.plan.entries) if number not in failed]
        evidence.plan = replace(evidence.plan, entries=entries)
        evidence.notes.append(
            f"Left out {counted(len(failed), 'layer')} whose results differed from stock's."
        )
        if not entries and not evidence.plan.regions:
            evidence.drop_plan("its results changed by more than rounding explains")
            return
    differs = replayed.difference is None or replayed.difference > _LARGEST_DIFFERENCE
    agreement = Agreement(
        "differ" if differs else "agree",
        difference=replayed.difference,
        steps=replayed.requests,
        by_call=replayed.by_call,
    )
    rounds = [Round(replayed.stock_seconds, replayed.plan_seconds)]
    speedup = sequential_speedup(rounds, separate_processes=False)
    if replayed.at_new_sizes:
        evidence.notes.append("Each timed replay was cut to a new length, so that first calls count.")
    elif any(race.is_bound_by_first_calls for race in evidence.races):
        if speedup.low <= 1 and not differs:
            evidence.unproven = "its gain is in first calls at new sizes, which a replay does not make"
            return
        evidence.notes.append("A replay repeats its size, so these times leave out the cost of first calls.")
    stock, planned = geometric_mean(replayed.stock_seconds), geometric_mean(replayed.plan_seconds)
    evidence.speedup = speedup
    # Both arms ran in one process, so neither has a peak of its own.
    evidence.proof = Proof(rounds, stock, planned, 0, 0, agreement)
    if not evidence.profile.on_gpu:
        evidence.profile = evidence.profile.scaled_to(stock)
    if differs:
        evidence.drop_plan("the outputs changed by more than rounding explains")
    elif evidence.speedup.low <= 1:
        evidence.drop_plan("its gain could not be told from noise")


def latency_table(recorded: Recorded, replayed: Replayed | None) -> Table:
    samples = {"live, while being recorded": recorded.seconds}
    if replayed:
        samples |= {"replayed, stock": replayed.stock_seconds, "replayed, plan": replayed.plan_seconds}
    columns = [
        Column("requests"),
        Column("count", "count"),
        *(Column(f"p{it}", "seconds") for it in _PERCENTILES),
    ]
    rows: list[list[CellValue]] = [
        [name, len(seconds), *map(float, np.percentile(seconds, _PERCENTILES))]
        for name, seconds in samples.items()
        if seconds
    ]
    return Table("latency", "Latency in the models", columns, rows, screen_rows=len(rows))
