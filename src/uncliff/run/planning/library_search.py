"""Races the GPU libraries' start-up settings, each in a fresh process, against what the plan already gives."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from uncliff.model.evidence import Evidence
from uncliff.model.plan import EntryIndex, StartupSettings, entries_from
from uncliff.model.profile import OperatorProfile
from uncliff.model.trials import LibraryTrial
from uncliff.model.units import counted, duration
from uncliff.operators.problem import Problem
from uncliff.race.protocol import Answer, Request, TimeStock, TuneProduct
from uncliff.race.scheduler import without_winner
from uncliff.race.winner import is_of_stocks_order
from uncliff.race.worker import Worker, WorkerLost
from uncliff.run.planning.library_variations import (
    OperatorKind,
    Variation,
    is_bound_by_first_calls,
    variations_for,
)
from uncliff.system import miopen_database

StartWorker = Callable[[dict[str, str]], Worker]  # With these further variables.

_LEAST_SPEEDUP = 1.1  # Two processes differ by a few percent.
_LEAST_SAVING = 0.02  # Of the step.
_SHORTEST_TRIAL_SECONDS = 10.0
_SEARCH_SHARE = 0.6  # Of the time that is left. The rest is for timing its results.


class _Timing(NamedTuple):
    seconds: float
    error: float | None
    keeps_subnormals: bool

    def is_as_accurate_as(self, stock: _Timing) -> bool:
        close = self.error is not None and is_of_stocks_order(self.error, stock.error or 0.0)
        return close and (self.keeps_subnormals or not stock.keeps_subnormals)


class _Result(NamedTuple):
    trial: LibraryTrial
    settings: StartupSettings
    beaten: set[Problem]  # Those whose entry it makes needless.
    gain_seconds: float  # Over those entries.


class LibrarySearch:
    def __init__(
        self, evidence: Evidence, start_worker: StartWorker, seconds: float, *, unsafe: bool, advice: str
    ) -> None:
        self._evidence, self._start_worker, self._unsafe = evidence, start_worker, unsafe
        self._advice, self._first_calls = advice, is_bound_by_first_calls(evidence)
        self._deadline = time.monotonic() + seconds
        self._stock: dict[Problem, _Timing] = {}

    def run(self, announce: Callable[[str], None]) -> None:
        """Adds the trials to the evidence, and the winners to its plan."""
        evidence = self._evidence
        variations = list(variations_for(evidence))
        if not variations:
            return
        announce("Timing the libraries in a fresh process")
        operators = {each.problem: each for variation in variations for each in variation.operators}
        self._stock = self._timed(
            list(operators.values()), StartupSettings(), {} if self._first_calls else None
        )
        results: list[tuple[OperatorKind, _Result]] = []
        for variation in variations:
            announce(f"Trying {variation.name}")
            notes = len(evidence.notes)
            if result := self._try(variation):
                results.append((variation.kind, result))
            elif self._seconds_left < _SHORTEST_TRIAL_SECONDS and len(evidence.notes) == notes:
                evidence.notes.append(f"There was no time to try {variation.title}. {self._advice}")
        self._adopt(results)

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _try(self, variation: Variation) -> _Result | None:
        operators = [each for each in variation.operators if each.problem in self._stock]
        if not operators or self._seconds_left < _SHORTEST_TRIAL_SECONDS:
            return None
        settings, variables = variation.settings, variation.variables
        if variation.search:
            (operators, settings), variables = self._searched(variation, operators), {}
            if settings == StartupSettings():
                return None
        timings = self._timed(operators, settings, variables)
        timed = [each for each in operators if each.problem in timings]
        return (
            self._judged(variation, settings, timed, timings, complete=timed == operators) if timed else None
        )

    def _searched(
        self, variation: Variation, operators: list[OperatorProfile]
    ) -> tuple[list[OperatorProfile], StartupSettings]:
        """Returns the operators whose search ended in time, and its results."""
        seconds = _SEARCH_SHARE * self._seconds_left
        deadline = time.monotonic() + seconds
        finished: list[OperatorProfile] = []
        settings = StartupSettings()
        with self._fresh_worker(variation.variables) as (worker, folder):
            for operator in operators:
                tunable = variation.search == "tunable"
                answer = _ask(
                    worker,
                    TuneProduct(operator) if tunable else TimeStock(operator, StartupSettings()),
                    deadline,
                )
                if answer is None:
                    done = f"{len(finished)} of {counted(len(operators), 'problem')} done"
                    self._evidence.notes.append(
                        f"The trial of {variation.title} "
                        + (
                            f"was cut off after {duration(seconds)}, with {done}. {self._advice}"
                            if time.monotonic() >= deadline
                            else f"ended its process, with {done}."
                        )
                    )
                    break
                if answer.failure is None:
                    finished.append(operator)
                    # Read after each, since a search that is cut short leaves half its records.
                    records = {} if tunable else miopen_database.records_in(folder)
                    settings = StartupSettings(
                        miopen_database=records, tunable_results=answer.tunable_results
                    )
        return finished, settings

    def _timed(
        self, operators: list[OperatorProfile], settings: StartupSettings, variables: dict[str, str] | None
    ) -> dict[Problem, _Timing]:
        timings = {}
        with self._fresh_worker(variables) as (worker, _):
            for operator in operators:
                if (answer := _ask(worker, TimeStock(operator, settings), self._deadline)) is None:
                    break
                if answer.seconds:
                    warm, first = answer.seconds[0], answer.seconds[-1]
                    seconds = warm + self._first_calls * operator.new_size_share * max(0.0, first - warm)
                    timings[operator.problem] = _Timing(seconds, answer.error, answer.keeps_subnormals)
        return timings

    @contextlib.contextmanager
    def _fresh_worker(self, variables: dict[str, str] | None) -> Iterator[tuple[Worker, Path]]:
        """Starts a worker whose files go to a scratch folder. With None, the worker is set up as the script was."""
        with tempfile.TemporaryDirectory(prefix="uncliff-", ignore_cleanup_errors=True) as folder:
            private = {
                miopen_database.PATH_VARIABLE: folder,
                "PYTORCH_TUNABLEOP_FILENAME": str(Path(folder, "tunableop.csv")),
                "UNCLIFF_CACHE_DIR": folder,
            } | ({"MIOPEN_CUSTOM_CACHE_DIR": folder} if self._first_calls else {})
            with contextlib.closing(
                self._start_worker({} if variables is None else private | variables)
            ) as worker:
                yield worker, Path(folder)

    def _judged(
        self,
        variation: Variation,
        settings: StartupSettings,
        operators: list[OperatorProfile],
        timings: dict[Problem, _Timing],
        *,
        complete: bool,
    ) -> _Result:
        index = EntryIndex(self._evidence.plan.entries)
        before = after = planned = saving = replaced = 0.0
        beaten, accurate = set(), True
        for operator in operators:
            stock, timing = self._stock[operator.problem], timings[operator.problem]
            seconds = operator.seconds_per_step * timing.seconds / stock.seconds
            found = index.find(operator.problem)
            with_entry = operator.seconds_per_step / found[0].speedup if found else operator.seconds_per_step
            before, after = before + operator.seconds_per_step, after + seconds
            # An entry stays unless it is clearly beaten, and one for a range serves sizes that were not timed.
            ranged = found and (found[0].sizes or (self._first_calls and found[0].reach))
            if found and (ranged or with_entry < _LEAST_SPEEDUP * seconds):
                continue
            beaten.add(operator.problem)
            planned, saving = planned + with_entry, saving + with_entry - seconds
            replaced += operator.seconds_per_step - with_entry
            accurate &= timing.is_as_accurate_as(stock)
        wins = (
            planned > _LEAST_SPEEDUP * (planned - saving)
            and saving > _LEAST_SAVING * self._evidence.expected_step_seconds()
        )
        objection = self._objection(variation, complete=complete, accurate=accurate) if wins else None
        problems = [each.problem for each in operators]
        trial = LibraryTrial(
            variation.name,
            variation.title,
            problems,
            before,
            after,
            saving + replaced,
            wins and not objection,
            objection,
        )
        return _Result(trial, settings, beaten, saving)

    def _objection(self, variation: Variation, *, complete: bool, accurate: bool) -> str | None:
        if not complete:
            return "some of the layers failed with it, or were not timed"
        if not accurate:
            return "its results were not shown to be as accurate as stock's"
        if variation.risk and not (variation.allowed_if_unsafe and self._unsafe):
            return variation.risk + ("; --unsafe-fixes allows it" if variation.allowed_if_unsafe else "")
        return None

    def _adopt(self, results: list[tuple[OperatorKind, _Result]]) -> None:
        evidence = self._evidence
        ranked = sorted(results, key=lambda pair: pair[1].gain_seconds)
        best = list({kind: result for kind, result in ranked if result.trial.planned}.values())
        startup = evidence.plan.startup_settings
        for trial, settings, beaten, _ in best:
            startup = replace(startup, **{name: value for name, value in asdict(settings).items() if value})
            needless = [race for race in evidence.races if race.winner and race.problem in beaten]
            evidence.races = [
                without_winner(race, f"stock is faster with {trial.title}") if race in needless else race
                for race in evidence.races
            ]
        names = {result.trial.name for result in best}
        trials = [replace(result.trial, planned=result.trial.name in names) for _, result in results]
        evidence.plan = replace(evidence.plan, startup_settings=startup, entries=entries_from(evidence.races))
        evidence.trials = replace(evidence.trials, libraries=trials)


def _ask(worker: Worker, request: Request, deadline: float) -> Answer | None:
    """Returns the answer, or None once the worker is lost or the time is up."""
    with contextlib.suppress(WorkerLost):
        if (seconds := deadline - time.monotonic()) > 0:
            return worker.ask(request, call_seconds=seconds, total_seconds=seconds)
    return None
