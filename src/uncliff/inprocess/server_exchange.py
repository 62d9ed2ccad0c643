"""Defines what a live server and uncliff tell each other. No request's data is ever part of it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from uncliff.inprocess.events import Limit, RegionEvent
from uncliff.model.plan import Plan


class Watch(Struct, frozen=True):
    """Says that start-up is over, so that a model's calls are now requests."""

    limit: Limit


class Recorded(Struct, frozen=True):
    """Says that the log is complete."""

    process: int
    seconds: list[float]  # That each request spent in models.


class RaceRegions(Struct, frozen=True):
    """Asks for the plan's regions to take turns with stock's modules on the recorded requests."""

    plan: Plan


class RegionsRaced(Struct, frozen=True):
    events: list[RegionEvent]
    added_bytes: int = 0  # To the server's memory, mostly by loading the tracer.


class Try(Struct, frozen=True):
    """Asks for the recorded requests to be replayed with and without the plan."""

    plan: Plan


class Replayed(Struct, frozen=True):
    declined: str | None = None  # Why there was no replay.
    failed_entries: list[int] = field(default_factory=list)  # The times are without them.
    stock_seconds: list[float] = field(default_factory=list)
    plan_seconds: list[float] = field(default_factory=list)
    requests: int = 0  # Whose outputs were compared.
    difference: float | None = None  # The largest in an output, relative.
    by_call: bool = False  # The outputs were tokens, so `difference` is of single calls.
    at_new_sizes: bool = False  # Each time is of a first call.
    by_tape: bool = False  # The recorded operators ran again, without the model's Python.


class StopWatching(Struct, frozen=True):
    """Has every process of the server take its hooks off, and go on with this plan."""

    plan: Plan | None


_Message = TypeVar("_Message", Watch, Recorded, RaceRegions, RegionsRaced, Try, Replayed, StopWatching)


class ServerExchange:
    """Holds one file for each kind of message, which one side writes and the other polls."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self.log_file = self._folder / "events.jsonl"

    @property
    def is_open(self) -> bool:
        return self._folder.exists()

    def send(self, message: _Message) -> None:
        with contextlib.suppress(OSError):  # Nothing may fail a request.
            (partial := self._folder / f"partial-{os.getpid()}").write_bytes(msgspec.json.encode(message))
            partial.replace(self._folder / type(message).__name__)

    def received(self, kind: type[_Message]) -> _Message | None:
        try:
            return msgspec.json.decode((self._folder / kind.__name__).read_bytes(), type=kind)
        except OSError:
            return None

    def claim(self) -> bool:
        """Tells whether this is the first of the server's processes to ask, and so the one that is recorded."""
        with contextlib.suppress(OSError):
            self.log_file.touch(exist_ok=False)
            return True
        return False
