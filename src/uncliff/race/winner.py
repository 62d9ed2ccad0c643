"""Picks the fastest of the accurate candidates for one problem."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from uncliff.model.race import Entrant, Status
from uncliff.race.timer import median

LEAST_SPEEDUP = 1.08  # Anything less is lost in the noise of a real step.
_LEAST_SPEEDUP_OF_A_FAVOURITE = 1.03  # Its wins on similar problems are evidence too.
SURE_SPEEDUP = 1.6  # A model's cold caches and page faults do not undo a win of this size.
ERROR_FACTOR = 8.0  # "Of the stock kernel's order."

_FINALISTS = 2
_CLEAR_LEAD, _FAR_AHEAD = 1.25, 2.0
_LONGEST_RETIMED_SECONDS = 4.0
_HOPELESS_FIRST_CALL = 3.0
_FIRST_CALL_SETUP_SECONDS = 0.005
_HOPELESS_WARM_CALL = 1.35
_FINAL_SECONDS = 0.12
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
_FEWEST_COMPARED_ROUNDS, _MOST_COMPARED_ROUNDS = 2, 8
_COMPARED_SECONDS, _DISPUTED_SECONDS = 0.01, 0.4
# A stock kernel this slow, and this far behind, is not worth waiting for again.
_SLOW_STOCK_SECONDS, _OUT_OF_SIGHT = 0.03, 4.0
# What accumulating in float32 costs a good kernel.
_FLOAT32_ACCUMULATION_ERROR = 5e-7
_PLAINLY_WRONG = 0.05  # Whatever stock's own error.


class Inaccurate(Exception):
    """Names a fault that one figure for the error would not show."""


class Implementation(Protocol):
    """An implementation, bound to the problem's operands."""

    @property
    def name(self) -> str: ...

    @property
    def allowed_error(self) -> float:
        """Gives the error that it may add, which is above zero only for one that may lower precision."""

    def seconds(self) -> float:
        """Times one call."""

    def error(self) -> float:
        """Measures the relative error against float64."""

    def check(self) -> None:
        """Tries it on hard data, and raises Inaccurate for what it gets wrong."""


@dataclass
class RaceResult:
    stock_seconds: float
    entrants: dict[str, Entrant] = field(default_factory=dict)
    winner: str | None = None
    speedup: float = 1.0

    def record(
        self, kernel: Implementation, outcome: Status, seconds: float | None, error: float | None = None
    ) -> None:
        shown_error = error if error is None or math.isfinite(error) else None
        self.entrants[kernel.name] = Entrant(kernel.name, outcome, seconds, shown_error)


def retimed(stock: Implementation, observed_seconds: float) -> float:
    """Times stock again where the script's time is no guide, as when it showed only a first call."""
    if observed_seconds > _LONGEST_RETIMED_SECONDS:
        return observed_seconds
    return min(stock.seconds(), stock.seconds())


def warm_seconds(stock: Implementation, observed_seconds: float | None) -> float:
    """Times stock on a GPU, where the script's own time includes the delay of waiting for each call."""
    if observed_seconds and observed_seconds > _LONGEST_RETIMED_SECONDS:
        return observed_seconds
    first = stock.seconds()
    return first if first > _SLOW_STOCK_SECONDS else median([first, *(stock.seconds() for _ in range(4))])


def pick_winner(
    stock: Implementation,
    candidates: Sequence[Implementation],
    observed_seconds: float,
    rounding_error: Callable[[], float],
    can_wait: Callable[[str], bool] = lambda name: False,
    *,
    favourites: Collection[str] = (),
    patience: float = 1.0,
) -> RaceResult:
    """Times every candidate, then the best few beside stock, and checks the one that would win.

    `observed_seconds` is stock's time in the script, and `rounding_error` that of a perfect kernel.
    A candidate that `can_wait` does not start once another is far ahead of stock. `favourites` need a smaller
    lead, and `patience` scales the time of the final.
    """
    result = RaceResult(observed_seconds)
    while True:
        finalists = _qualify(candidates, result, can_wait)
        _run_final(stock, finalists, observed_seconds, rounding_error, result, favourites, patience)
        # One that is fast and wrong may have kept a sound one out of the final.
        outcomes = {name: entrant.outcome for name, entrant in result.entrants.items()}
        if result.winner or all(outcomes[each.name] == "slower" for each in finalists):
            return result
        candidates = [each for each in candidates if outcomes.get(each.name, "slower") == "slower"]


def _run_final(
    stock: Implementation,
    finalists: list[Implementation],
    observed_seconds: float,
    rounding_error: Callable[[], float],
    result: RaceResult,
    favourites: Collection[str],
    patience: float,
) -> None:
    if not finalists:
        return
    fastest = result.entrants[finalists[0].name].seconds or 0.0
    skip_stock = observed_seconds > max(_SLOW_STOCK_SECONDS, _OUT_OF_SIGHT * fastest)
    if not skip_stock:
        stock.seconds()
    samples = _interleave(finalists if skip_stock else [stock, *finalists], result, patience)
    stock_samples = samples.pop(stock.name, None)
    if stock_samples:
        result.stock_seconds = median(stock_samples)

    stock_error = functools.cache(stock.error)
    for kernel in sorted(
        (each for each in finalists if each.name in samples), key=lambda r: median(samples[r.name])
    ):
        own = samples[kernel.name]
        ratios = sorted(
            a / b for a, b in zip(stock_samples or [observed_seconds] * len(own), own, strict=True)
        )
        result.record(kernel, "slower", median(own))
        is_ahead = median(ratios) >= LEAST_SPEEDUP and ratios[len(ratios) // 4] > 1
        is_favoured = kernel.name in favourites and median(ratios) >= _LEAST_SPEEDUP_OF_A_FAVOURITE
        if result.winner or not (is_ahead or is_favoured):
            continue
        if (error := _guarded(kernel, kernel.error, result)) is None:
            continue
        accurate = _is_accurate(kernel, error, rounding_error(), stock_error)
        result.record(kernel, "won" if accurate else "inaccurate", median(own), error)
        if accurate and _guarded(kernel, functools.partial(_passes_checks, kernel), result):
            result.winner, result.speedup = kernel.name, median(ratios)


def compare(
    stock: Implementation,
    kernel: Implementation,
    stock_seconds: float | None,
    rounding_error: Callable[[], float],
) -> list[float] | None:
    """Returns the least seconds of stock and of one kernel in a few calls, or None if it is inaccurate.

    Given `stock_seconds`, stock is not timed. Calls go on for longer while the kernel is not ahead.
    """
    least, spent = [stock_seconds or math.inf, math.inf], 0.0
    for round_number in range(_MOST_COMPARED_ROUNDS):
        allowed = _COMPARED_SECONDS if least[0] > LEAST_SPEEDUP * least[1] else _DISPUTED_SECONDS
        if round_number >= _FEWEST_COMPARED_ROUNDS and spent > allowed:
            break
        for place, each in enumerate((stock, kernel)):
            if place or stock_seconds is None:
                seconds = each.seconds()
                least[place], spent = min(least[place], seconds), spent + seconds
    return least if _is_accurate(kernel, kernel.error(), rounding_error(), stock.error) else None


def fault_of(kernel: Implementation, stock: Implementation, rounding_error: float) -> str | None:
    """Makes a winner's checks, and says what they found wrong."""
    if not _is_accurate(kernel, kernel.error(), rounding_error, stock.error):
        return "its error is larger than stock's"
    try:
        kernel.check()
    except Inaccurate as fault:
        return str(fault)
    return None


def _is_accurate(
    kernel: Implementation, error: float, rounding_error: float, stock_error: Callable[[], float]
) -> bool:
    surely_fine = max(2 * rounding_error, _FLOAT32_ACCUMULATION_ERROR, kernel.allowed_error)
    return error <= surely_fine or (error < _PLAINLY_WRONG and is_of_stocks_order(error, stock_error()))


def _passes_checks(kernel: Implementation) -> bool:
    kernel.check()
    return True


def is_lean(candidate: str) -> bool:
    """Tells the candidates that need next to no memory beside their results."""
    return candidate.startswith("native-")


def is_of_stocks_order(error: float, stock_error: float) -> bool:
    return error <= _FLOAT32_ACCUMULATION_ERROR or (
        error < _PLAINLY_WRONG and error <= ERROR_FACTOR * stock_error < math.inf
    )


def _qualify(
    candidates: Sequence[Implementation], result: RaceResult, can_wait: Callable[[str], bool]
) -> list[Implementation]:
    best = result.stock_seconds
    times: dict[str, float] = {}
    for kernel in candidates:
        if _FAR_AHEAD * best < result.stock_seconds and can_wait(kernel.name):
            continue
        seconds = _guarded(kernel, kernel.seconds, result)
        if seconds is not None and seconds < _HOPELESS_FIRST_CALL * best + _FIRST_CALL_SETUP_SECONDS:
            again = _guarded(kernel, kernel.seconds, result)
            seconds = again and min(seconds, again)
        if seconds is not None:
            times[kernel.name] = seconds
            result.record(kernel, "slower", seconds)
            best = min(best, seconds)
    hopeful = [
        kernel for kernel in candidates if times.get(kernel.name, math.inf) < _HOPELESS_WARM_CALL * best
    ]
    return sorted(hopeful, key=lambda kernel: times[kernel.name])[:_FINALISTS]


def _interleave(kernels: list[Implementation], result: RaceResult, patience: float) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {kernel.name: [] for kernel in kernels}
    for round_number in range(_MOST_ROUNDS):
        allowed = _DISPUTED_SECONDS if _is_disputed(samples.get(kernels[0].name), samples) else _FINAL_SECONDS
        if round_number >= _FEWEST_ROUNDS and sum(map(sum, samples.values())) > allowed * patience:
            break
        for kernel in kernels if round_number % 2 else reversed(kernels):
            if kernel.name in samples:
                if (seconds := _guarded(kernel, kernel.seconds, result)) is None:
                    del samples[kernel.name]
                else:
                    samples[kernel.name].append(seconds)
    return samples


def _is_disputed(first: list[float] | None, samples: dict[str, list[float]]) -> bool:
    """Tells whether a kernel is well ahead of the first at its best, and yet has lost a round to it."""
    if not first:
        return False
    return any(
        _CLEAR_LEAD * min(own) < min(first) and any(map(operator.ge, own, first)) for own in samples.values()
    )


def _guarded(kernel: Implementation, action: Callable[[], float], result: RaceResult) -> float | None:
    try:
        return action()
    except Inaccurate as fault:
        timed = result.entrants[kernel.name].seconds
        result.entrants[kernel.name] = Entrant(kernel.name, "inaccurate", timed, detail=str(fault))
        return None
    except Exception as error:
        message = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        no_memory = (
            isinstance(error, MemoryError) or "out of memory" in message or "allocate memory" in message
        )
        outcome: Status = "out of memory" if no_memory else "failed"
        result.entrants[kernel.name] = Entrant(kernel.name, outcome, detail=message)
        return None
