"""Finds how far beyond the sizes that were seen a winner holds."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from uncliff.model.plan import EntryIndex, PlanEntry, entries_from
from uncliff.model.profile import OperatorProfile, Profile
from uncliff.model.race import FirstCalls, Race, Winner
from uncliff.model.strides import row_major_outputs
from uncliff.operators.cost import held_bytes, work
from uncliff.operators.problem import CONVOLUTIONS, HALF_DTYPES, LINEAR_PRODUCTS, MATRIX_PRODUCTS, Problem
from uncliff.operators.sizes import (
    UNBOUNDED,
    Reach,
    SizeRange,
    Sizes,
    fixed_sizes,
    layer_key,
    resized,
    sizes_of,
)
from uncliff.race.grouping import Group

ROUTING_SECONDS = 15e-6  # What sending a call to a candidate costs.
NEW_ROUTE_SECONDS = 2e-4  # Of finding a new size's entry and strides.
SHORTEST_SEARCH_SECONDS = 0.05  # A first call that adds less has only been set up.
_SMALLER, _LARGER = (4, 16, 64, 256, 1024), (4, 32)  # Times the raced work, at which a winner is timed.
_LONGEST_CALL_SECONDS, _MOST_HELD_BYTES = 0.08, 2**25  # A larger call tells nothing that these do not.
_UNTIMED_MARGIN = 2
_KEPT_SHARE = 0.97  # Of stock's speed, at which a winner still holds at a larger size.
_OUT_OF_SIGHT = 4.0  # So far ahead in half precision, stock has no kernel for the dtype.
_SIMILAR_SPEEDUP, _SIMILAR_WORK = 1.5, 16
_LARGEST_FIXED_SIDE = 8  # An axis this short holds coordinates or the like, unless it was seen to vary.
_NARROWEST_LAYER = 16
_KEEP_WEIGHTS = ("packed-", "reused-")  # They would keep a copy for each size.

# Takes a stand-in, a candidate and whether to run stock. Gives both times, none if the candidate cannot
# serve, and None if the time is up.
Timer = Callable[[OperatorProfile, str, bool], Sequence[float] | None]


class _Span(NamedTuple):
    """Says how many times less and more work a winner holds for."""

    less: float
    more: float
    cut_short: bool
    fewest_rows: int = 1  # Of a linear product.


class _Timed(NamedTuple):
    kind: Hashable
    speedup: float
    work: int
    span: _Span


class ReachFinder:
    """Times winners at other sizes. Similar layers with the same winner share what was found."""

    def __init__(self, timer: Timer, allowed_seconds: float, profile: Profile | None = None) -> None:
        self.allowed_seconds = allowed_seconds
        self._timer = timer
        self._timed: list[_Timed] = []
        # A layer of one size pays for a search only once, and is better left to the library.
        self._all_change = profile is not None and _all_convolutions_change(profile)

    def completed(self, group: Group, race: Race) -> Race:
        """Tries again for a win whose reach the time had cut short."""
        return self.extended(group, race) if race.reach and race.reach.cut_short else race

    def extended(self, group: Group, race: Race) -> Race:
        winner, problem, own = race.winner, race.problem, sizes_of(race.problem)
        if winner is None or own is None or any(each in winner.candidate for each in _KEEP_WEIGHTS):
            return race
        axes, amount = _open_axes(group, own), work(problem)
        span = self._span(group.leader, race, winner, axes)
        any_layer = self._is_of_every_layer(race, winner, span)
        ends = [
            (max(1, int(size / span.less)) if axis else 1, UNBOUNDED) if axis in axes else (size, size)
            for axis, size in enumerate(own)
        ]
        if problem.operator in LINEAR_PRODUCTS:
            ends = [
                (min(size, _NARROWEST_LAYER), UNBOUNDED) if any_layer else end
                for size, end in zip(own, ends, strict=True)
            ]
            rows = data_axis(group.leader)
            ends[rows] = (min(own[rows], span.fewest_rows), UNBOUNDED)
        gain_seconds = race.stock_seconds * (1 - 1 / winner.speedup)
        reach = Reach(
            SizeRange(*zip(*ends, strict=True)),
            int(amount * min(1.0, max(1 / span.less, ROUTING_SECONDS / gain_seconds))),
            None if span.more == math.inf else math.ceil(amount * span.more),
            any_layer,
            span.cut_short,
        )
        return replace(race, reach=reach)

    def _is_of_every_layer(self, race: Race, winner: Winner, span: _Span) -> bool:
        problem = race.problem
        is_convolution = problem.operator in CONVOLUTIONS and row_major_outputs(problem) == race.outputs
        first = race.first_calls
        if first and race.is_bound_by_first_calls and first.stock_seconds > SHORTEST_SEARCH_SECONDS:
            return is_convolution and self._all_change
        lacks_kernel = problem.dtype in HALF_DTYPES and problem.device_type == "cpu"
        far_ahead = winner.speedup > _OUT_OF_SIGHT and span.more == math.inf
        return lacks_kernel and far_ahead and (is_convolution or problem.operator in MATRIX_PRODUCTS)

    def _span(self, operator: OperatorProfile, race: Race, winner: Winner, axes: list[int]) -> _Span:
        problem, amount = race.problem, work(race.problem)
        kind = (
            problem.operator,
            problem.device_type,
            problem.dtype,
            winner.candidate,
            race.is_bound_by_first_calls,
        )
        out_of_time = self.allowed_seconds <= 0
        similar = [
            each
            for each in self._timed
            if each.kind == kind
            and each.speedup < _SIMILAR_SPEEDUP * winner.speedup
            and (out_of_time or _ratio(each.speedup, winner.speedup) < _SIMILAR_SPEEDUP)
            and (out_of_time or _ratio(each.work, amount) < _SIMILAR_WORK)
        ]
        if similar:
            return min(similar, key=lambda each: _ratio(each.work, amount)).span
        start = time.monotonic()
        more, cut_above = self._upward(operator, race, winner, axes)
        less, cut_below, smallest = self._downward(operator, race, winner, axes)
        self.allowed_seconds -= time.monotonic() - start
        span = _Span(less, more, cut_above or cut_below, smallest[data_axis(operator)])
        if not span.cut_short and more > 1:  # One layer's loss is no evidence against another.
            self._timed.append(_Timed(kind, winner.speedup, amount, span))
        return span

    def _upward(
        self, operator: OperatorProfile, race: Race, winner: Winner, axes: list[int]
    ) -> tuple[float, bool]:
        held = 1.0
        for other in _scaled(operator, race, axes, _LARGER, grow=True):
            untimed_stock = not (_runs_stock(other, race, winner) or race.is_bound_by_first_calls)
            seconds = other.call_seconds / (winner.speedup if untimed_stock else 1)
            if seconds > _LONGEST_CALL_SECONDS or held_bytes(other.problem) > _MOST_HELD_BYTES:
                break
            speedup, factor = self._speedup(other, race, winner), work(other.problem) / work(race.problem)
            if speedup is None:
                return max(held, _UNTIMED_MARGIN), True
            if speedup < _KEPT_SHARE:
                return math.sqrt(held * factor), False
            held = factor
        return math.inf, False

    def _downward(
        self, operator: OperatorProfile, race: Race, winner: Winner, axes: list[int]
    ) -> tuple[float, bool, Sizes]:
        held, smallest = 1.0, sizes_of(race.problem) or ()
        for other in _scaled(operator, race, axes, _SMALLER, grow=False):
            speedup, factor = self._speedup(other, race, winner), work(race.problem) / work(other.problem)
            sizes = sizes_of(other.problem) or ()
            if speedup is None or speedup < 1:
                # The bound lies between the last size that held and this one.
                between = tuple(math.ceil(math.sqrt(a * b)) for a, b in zip(smallest, sizes, strict=True))
                return math.sqrt(held * factor), speedup is None, between
            held, smallest = factor, sizes
        return held, False, smallest

    def _speedup(self, operator: OperatorProfile, race: Race, winner: Winner) -> float | None:
        if self.allowed_seconds <= 0:
            return None
        seconds = self._timer(operator, winner.candidate, _runs_stock(operator, race, winner))
        if seconds is None:
            return None
        if not seconds:
            return 0.0
        first = race.first_calls or FirstCalls(0.0, 0.0)
        stock_seconds = seconds[0] + first.share * first.stock_seconds
        return stock_seconds / (seconds[1] + first.share * first.winner_seconds + ROUTING_SECONDS)


def without_losses(races: list[Race]) -> list[Race]:
    """Narrows each reach until it leaves out the problems on which its candidate was raced and lost."""
    narrowed = []
    for race in races:
        if race.winner and (reach := race.reach):
            (entry,) = entries_from([race])
            index = EntryIndex([entry])
            for other in races:
                outcome = {each.candidate: each.outcome for each in other.entrants}.get(entry.candidate)
                lost = outcome is not None and (other.winner is None or outcome not in ("won", "slower"))
                if not lost or other is race or not index.find(other.problem):
                    continue
                reach = _short_of(reach, race.problem, other.problem)
            race = replace(race, reach=reach)
        narrowed.append(race)
    return narrowed


def without_entries(entries: list[PlanEntry], dropped: list[PlanEntry]) -> list[PlanEntry]:
    """Removes entries, and keeps their candidates from reaching the same problems through the others."""
    rest = []
    for entry in entries:
        if entry in dropped:
            continue
        for other in dropped:
            if entry.reach and other.candidate == entry.candidate and EntryIndex([entry]).find(other.problem):
                entry = replace(entry, reach=_short_of(entry.reach, entry.problem, other.problem))
        rest.append(entry)
    return rest


def _short_of(reach: Reach, raced: Problem, other: Problem) -> Reach:
    own, amount = work(raced), work(other)
    between = math.isqrt(own * amount)
    if reach.any_layer and fixed_sizes(other) != fixed_sizes(raced) and amount > own:
        return replace(reach, any_layer=False)
    if amount <= own:
        return replace(reach, least_work=max(reach.least_work, between + 1))
    return replace(reach, most_work=min(reach.most_work or between, between))


def data_axis(operator: OperatorProfile) -> int:
    """Returns the place, among its sizes, of the one that grows with the batch."""
    is_product = operator.problem.operator in LINEAR_PRODUCTS
    return int(is_product and all(site.pass_ == "weight gradient" for site in operator.sites))


def at_sizes(operator: OperatorProfile, race: Race, sizes: Sizes) -> OperatorProfile | None:
    """Makes a stand-in for the operator at other sizes, with an estimate of stock's time."""
    other = resized(operator.problem, race.outputs, sizes)
    if other is None:
        return None
    problem, outputs = other
    estimate = race.warm_stock_seconds * work(problem) / work(operator.problem)
    return replace(
        operator, problem=problem, outputs=outputs, calls_per_step=1.0, seconds_per_step=estimate, warm=True
    )


def _all_convolutions_change(profile: Profile) -> bool:
    changing = {layer_key(each.problem) for each in profile.operators if each.new_size_share}
    layers = (each.problem for each in profile.operators if each.problem.operator in CONVOLUTIONS)
    return all(layer_key(each) in changing for each in layers)


def _open_axes(group: Group, own: Sizes) -> list[int]:
    """Lists the sizes that the layer does not fix."""
    seen, operator = group.seen_range() or SizeRange(own, own), group.leader.problem.operator
    return [
        axis
        for axis, size in enumerate(own)
        if axis == data_axis(group.leader)
        or seen.smallest[axis] != seen.largest[axis]
        or operator in CONVOLUTIONS
        or (operator not in LINEAR_PRODUCTS and size > _LARGEST_FIXED_SIDE)
    ]


def _scaled(
    operator: OperatorProfile, race: Race, axes: list[int], factors: Sequence[int], *, grow: bool
) -> Iterator[OperatorProfile]:
    """Yields stand-ins with about these times more or less work, for as long as there are any."""
    own, current = work(operator.problem), operator
    axes = [data_axis(operator)] if operator.problem.operator in LINEAR_PRODUCTS else axes
    for factor in factors:
        earlier = current
        while _ratio(work(current.problem), own) < 0.75 * factor:
            sizes = sizes_of(current.problem) or ()
            # The longest axis changes first.
            steps = (
                at_sizes(operator, race, (*sizes[:axis], size, *sizes[axis + 1 :]))
                for axis in sorted(axes, key=lambda axis: (-sizes[axis], -axis))
                if (size := 2 * sizes[axis] if grow else sizes[axis] // 2)
            )
            step = next(
                (each for each in steps if each and work(each.problem) != work(current.problem)), None
            )
            if step is None:
                break
            current = step
        if current is not earlier:
            yield current


def _runs_stock(operator: OperatorProfile, race: Race, winner: Winner) -> bool:
    if race.is_bound_by_first_calls:
        return False
    return winner.speedup < _OUT_OF_SIGHT or operator.call_seconds < _LONGEST_CALL_SECONDS / 4


def _ratio(a: float, b: float) -> float:
    return max(a / b, b / a)
