"""Races a profile's costly problems in the worker, within a budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from uncliff.model.machine import Limits
from uncliff.model.plan import MOST_MEMORY_GROWTH, EntryIndex, entries_from
from uncliff.model.profile import OperatorProfile, Profile
from uncliff.model.race import Entrant, Race
from uncliff.operators.problem import LINEAR_PRODUCTS
from uncliff.operators.sizes import SizeRange, Sizes, sizes_of
from uncliff.race.grouping import Group, group_operators
from uncliff.race.protocol import STOCK, NewSizes, RunRace, TimeWinner
from uncliff.race.reach import ROUTING_SECONDS, ReachFinder, at_sizes, data_axis, without_losses
from uncliff.race.similar import SimilarRaces
from uncliff.race.winner import LEAST_SPEEDUP, SURE_SPEEDUP, is_lean
from uncliff.race.worker import Worker, WorkerLost

NEGLIGIBLE_SHARE = 0.001  # Of the step as it will be.
_SHORTEST_HANG_SECONDS = 4.0
_SHORTEST_GPU_HANG_SECONDS = 40.0  # A first call may compile, or make the library search.
_QUICK_STOCK_SECONDS = 0.1
_FULL_RACE_SECONDS = 0.5  # With its checks, and the other sizes that it times.
_BRIEF, _PATIENT = 0.3, 4.0  # Factors on the time of a final.
_SHARE_WORTH_REPEATING = 0.01  # Of the step.
_UNDISPUTED_SPEEDUP = 8.0  # So far ahead, a winner is checked without running a slow stock kernel again.
_LAST_BATCH_SHRINK = 16
_FEWEST_TELLING_STEPS = 3
_REACH_SHARE = 0.2  # Of the budget, for sizes that were not seen, until every group has raced.
_SHARE_LEFT_TO_SAVE = 0.25  # By a group's own race, once another's winner serves it.
# A compilation is tried for an operator that could still save this share of the step, unless a candidate
# is already this far ahead or near the limit. It is begun only with the least time left, and given up after the most.
_SHARE_WORTH_COMPILING, _SPEEDUP_PAST_COMPILING = 0.1, 4.0
_NEAR_THE_LIMIT = 3.0  # Times the roofline's time.
_COMPILER_BYTES = 180 * 2**20  # What Inductor adds to a script's process.
_LEAST_COMPILE_SECONDS, _MOST_COMPILE_SECONDS = 12.0, 60.0


class RaceScheduler:
    """Chooses which problems to race and for how long, and has the worker race them."""

    def __init__(
        self,
        worker: Worker,
        seconds: float,
        *,
        threads: int,
        unsafe: bool,
        grace_seconds: float = 3.0,
        skip: Collection[str] = (),
        script_bytes: int = 0,
    ) -> None:
        """Sets the budget. A race that began in time may run `grace_seconds` over it."""
        self._grace_seconds = grace_seconds
        self._worker = worker
        self._deadline = time.monotonic() + seconds
        self._threads = threads
        self._unsafe = unsafe
        self._skip, self._script_bytes = skip, script_bytes
        self._disqualified: set[tuple[str, str]] = set()  # Operator and candidate.
        self._similar = SimilarRaces()
        self.unraced_seconds = 0.0  # Of each step, in problems that the budget did not reach.
        self.failures: list[tuple[float, str]] = []  # Likewise where stock itself could not run, and why.

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def race_profile(
        self,
        profile: Profile,
        limits: dict[str, Limits],
        progress: Callable[[int, int], None],
        *,
        any_size: bool = False,
    ) -> list[Race]:
        """Races the groups that could save most. `any_size` extends each win to sizes that were not seen."""
        waiting = [_Waiting(saving, group) for saving, group in by_possible_saving(profile, limits)]
        finder = (
            ReachFinder(self._time_winner, _REACH_SHARE * self.seconds_left, profile) if any_size else None
        )
        races: list[tuple[Group, Race]] = []
        step_seconds, count = profile.step.seconds, len(waiting)
        while waiting and waiting[0].saving > NEGLIGIBLE_SHARE * step_seconds:
            progress(count - len(waiting), count)
            share = waiting[0].saving / sum(max(each.saving, 0.0) for each in waiting)
            _, group, served = waiting.pop(0)
            if self.seconds_left <= 0:
                self.unraced_seconds += 0.0 if served else group.seconds_per_step
                continue
            remaining = sum(each.saving > NEGLIGIBLE_SHARE * step_seconds for each in waiting)
            is_short = self.seconds_left < _FULL_RACE_SECONDS * remaining
            is_brief = is_short and not group.new_sizes() and self._similar.knows(group.leader.problem)
            race = self.race_group(group, share, finder, patience=_BRIEF if is_brief else 1.0)
            self._similar.add(race)
            races.append((group, race))
            if race.winner and not served:
                step_seconds -= group.seconds_per_step * (1 - 1 / race.winner.speedup)
            if race.winner and race.reach:
                waiting, saved_seconds = _after_win(waiting, race, race.winner.speedup)
                step_seconds -= saved_seconds
        for place, (group, race) in enumerate(races):  # A disturbance may have cost these their win.
            is_large = group.seconds_per_step > _SHARE_WORTH_REPEATING * step_seconds
            if is_large and self._similar.is_surprising(race) and self.seconds_left > _FULL_RACE_SECONDS:
                missed = self.unraced_seconds, [*self.failures]  # Whatever happens now, it has had its race.
                again = self.race_group(group, finder=finder, patience=_PATIENT)
                self.unraced_seconds, self.failures = missed
                races[place] = group, again if again.winner else race
        if finder:
            finder.allowed_seconds = math.inf
            races = [(group, finder.completed(group, race)) for group, race in races]
        if profile.loader_workers is not None:
            races = [(group, self._with_last_batch(group.leader, race)) for group, race in races]
        if _has_room_for_compiler(profile):
            races = [(group, self._with_compiled(group, race, limits, step_seconds)) for group, race in races]
        return without_losses([race for _, race in races])

    def race_alone(self, group: Group) -> Race:
        """Races one group with no profile around it. A win is extended only where the sizes keep changing."""
        finder = ReachFinder(self._time_winner, self.seconds_left / 2) if group.new_sizes() else None
        return self.race_group(group, finder=finder)

    def race_runner_up(self, operator: OperatorProfile, race: Race) -> Race:
        """Takes the win from a candidate that needs too much memory, and checks the next in its place."""
        why = "it raised the script's peak memory too far"
        first_time = all(each.detail != why for each in race.entrants)
        entrants = [
            replace(each, outcome="out of memory", detail=why) if each.outcome == "won" else each
            for each in race.entrants
        ]
        faster = {
            each.candidate: each.seconds
            for each in entrants
            if each.outcome == "slower" and each.seconds and LEAST_SPEEDUP * each.seconds < race.stock_seconds
        }
        # There is one more try, so it goes to those that need the least.
        ranked = sorted(faster, key=lambda name: (not is_lean(name), faster[name]))
        for name in ranked if first_time else ():
            if (again := self._race(operator, only=name)).winner:
                others = [each for each in entrants if each.candidate != name]
                again = replace(again, entrants=others + again.entrants)
                return self._over_range(operator, again, race.sizes) if race.sizes else again
        return without_winner(replace(race, entrants=entrants), why)

    def _with_compiled(
        self, group: Group, race: Race, limits: dict[str, Limits], step_seconds: float
    ) -> Race:
        """Races the candidates that compile for each shape, in the time that the others have left."""
        operator, speedup = group.leader, race.winner.speedup if race.winner else 1.0
        # The script's own time may hold page faults and delays that no kernel could save.
        best_seconds = min(operator.call_seconds, race.stock_seconds) / speedup
        least_seconds = _NEAR_THE_LIMIT * _roofline_seconds(operator, limits)
        saving = (best_seconds - least_seconds) * operator.calls_per_step
        worthwhile = saving > _SHARE_WORTH_COMPILING * step_seconds and speedup < _SPEEDUP_PAST_COMPILING
        if not worthwhile or len(group.members) > 1 or self.seconds_left < _LEAST_COMPILE_SECONDS:
            return race
        compiled = self._race(operator, compiling=True)
        others = [each for each in compiled.entrants if each.candidate != STOCK]
        # It serves one shape, and slows the start of the script, so it must be well ahead.
        seconds = compiled.stock_seconds / compiled.winner.speedup if compiled.winner else math.inf
        if SURE_SPEEDUP * seconds > best_seconds:
            slower = without_winner(
                replace(compiled, entrants=others), "its gain would not repay compiling it"
            )
            return replace(race, entrants=race.entrants + slower.entrants)
        return replace(compiled, entrants=without_winner(race, "").entrants + others)

    def race_group(
        self, group: Group, share: float = 1.0, finder: ReachFinder | None = None, *, patience: float = 1.0
    ) -> Race:
        """Races a group's largest problem, then its other sizes. `share` is its due of the time left.

        A brief race, with `patience` under 1, leaves out the candidates that have lost on similar problems.
        """
        leader, new_sizes = group.leader, group.new_sizes() if finder else None
        fair_seconds = min(share, 0.5) * self.seconds_left if leader.on_gpu else None
        race = self._race(leader, fair_seconds=fair_seconds, new_sizes=new_sizes, patience=patience)
        undisputed = race.winner is not None and race.winner.speedup > _UNDISPUTED_SPEEDUP
        may_grow = undisputed or leader.call_seconds < _QUICK_STOCK_SECONDS
        # The margin first, since one check there covers what was seen. A winner may hold only for the latter.
        ranges = [group.size_range(may_grow=may_grow), group.seen_range()]
        if finder and (race := finder.extended(group, race)).reach:
            ranges = [] if _serves_all(EntryIndex(entries_from([race])), group) else ranges[1:]
        for sizes in ranges:
            race = self._over_range(leader, race, sizes) if sizes else race
        return race

    def _time_winner(
        self, operator: OperatorProfile, candidate: str, runs_stock: bool
    ) -> Sequence[float] | None:
        """Returns stock's seconds and the candidate's, nothing if it cannot serve, and None without time."""
        if self.seconds_left + self._grace_seconds / 2 <= 0:
            return None
        try:
            answer = self._worker.ask(
                TimeWinner(operator, candidate, self._threads, runs_stock),
                call_seconds=hang_seconds(operator),
                total_seconds=self.seconds_left + self._grace_seconds,
            )
        except WorkerLost:
            return None if self.seconds_left <= -self._grace_seconds else ()
        return answer.seconds or ()

    def _with_last_batch(self, operator: OperatorProfile, race: Race) -> Race:
        """Extends a win to the smaller batch that ends an epoch, which a few steps do not show."""
        own = sizes_of(operator.problem)
        if own is None or race.reach:
            return race
        axis, least = data_axis(operator), 1 + (operator.problem.operator in LINEAR_PRODUCTS)
        sizes = race.sizes or SizeRange(own, own)
        smallest = list(sizes.smallest)
        smallest[axis] = min(smallest[axis], max(least, own[axis] // _LAST_BATCH_SHRINK))
        return self._over_range(operator, race, SizeRange(tuple(smallest), sizes.largest))

    def _over_range(self, operator: OperatorProfile, race: Race, wanted: SizeRange) -> Race:
        """Extends a win to each end of the range at which it also holds."""
        own = sizes_of(operator.problem)
        if race.winner is None or own is None:
            return race
        checked = race.sizes or SizeRange(own, own)
        smallest, largest = (
            known if checked.holds(end) or not self._wins_at(operator, race, end) else end
            for end, known in ((wanted.smallest, checked.smallest), (wanted.largest, checked.largest))
        )
        return race if smallest == largest else replace(race, sizes=SizeRange(smallest, largest))

    def _wins_at(self, operator: OperatorProfile, race: Race, sizes: Sizes) -> bool:
        stand_in = at_sizes(operator, race, sizes)
        if stand_in is None or race.winner is None or self.seconds_left <= 0:
            return False
        return self._race(stand_in, only=race.winner.candidate).winner is not None

    def _race(
        self,
        operator: OperatorProfile,
        only: str | None = None,
        fair_seconds: float | None = None,
        *,
        compiling: bool = False,
        new_sizes: NewSizes | None = None,
        patience: float = 1.0,
    ) -> Race:
        problem = operator.problem
        lost: list[Entrant] = []
        race = None
        while race is None and self.seconds_left > 0:
            skip = tuple(name for kind, name in self._disqualified if kind == problem.operator)
            skip += self._similar.losers(problem) if patience < 1 else ()
            try:
                answer = self._worker.ask(
                    RunRace(
                        operator,
                        self._unsafe,
                        self._threads,
                        only,
                        (*self._skip, *skip, *(each.candidate for each in lost)),
                        fair_seconds,
                        compiling,
                        new_sizes,
                        self._script_bytes,
                        () if only or compiling else self._similar.winners(problem),
                        patience,
                    ),
                    call_seconds=hang_seconds(operator) + _MOST_COMPILE_SECONDS * compiling,
                    total_seconds=self.seconds_left + self._grace_seconds,
                )
                race = answer.race
                if race is None:
                    lost.append(Entrant(STOCK, "failed", detail=answer.failure or ""))
            except WorkerLost as loss:
                if self.seconds_left <= -self._grace_seconds:
                    break  # The budget ran out, which is no candidate's fault.
                lost.append(Entrant(loss.culprit, loss.outcome, detail=loss.detail))
                if loss.outcome != "out of memory":  # A new worker costs seconds each time.
                    self._disqualified.add((problem.operator, loss.culprit))
            if lost and lost[-1].candidate == STOCK:
                break
        failure = next(
            (each for each in (*lost, *(race.entrants if race else ())) if each.candidate == STOCK), None
        )
        is_first = not only and not compiling
        if failure and is_first and not (race and race.winner):
            self.failures.append((operator.seconds_per_step, failure.detail))
        elif race is None and is_first:
            self.unraced_seconds += operator.seconds_per_step
        if race is None:
            return Race(problem, operator.call_seconds, lost)
        if race.winner and race.stock_seconds * (1 - 1 / race.winner.speedup) < ROUTING_SECONDS:
            race = without_winner(race, "its gain is less than the cost of routing to it")
        return replace(race, entrants=race.entrants + lost)


class _Waiting(NamedTuple):
    saving: float
    group: Group
    served: bool = False  # By the winner of another group.


def _after_win(waiting: list[_Waiting], race: Race, speedup: float) -> tuple[list[_Waiting], float]:
    """Moves back the groups that a winner reaches. Also returns what it saves of them in each step."""
    index, saved_seconds, after = EntryIndex(entries_from([race])), 0.0, []
    for saving, group, served in waiting:
        if not served and _serves_all(index, group):
            saving, served = saving * _SHARE_LEFT_TO_SAVE / speedup, True
            saved_seconds += group.seconds_per_step * (1 - 1 / speedup)
        after.append(_Waiting(saving, group, served))
    return sorted(after, key=lambda each: -each.saving), saved_seconds


def _has_room_for_compiler(profile: Profile) -> bool:
    """Rules out a script so small that the compiler alone would pass the limit on a plan's memory."""
    loaded = bool(profile.step.compiled_seconds)
    return profile.on_gpu or loaded or (MOST_MEMORY_GROWTH - 1) * profile.peak_memory_bytes > _COMPILER_BYTES


def _serves_all(index: EntryIndex, group: Group) -> bool:
    return all(index.find(member.problem) for member in group.members)


def by_possible_saving(profile: Profile, limits: dict[str, Limits]) -> list[tuple[float, Group]]:
    """Returns the groups in racing order, each with the most that a fix could save of a step."""

    def saving(operator: OperatorProfile) -> float:
        least = ROUTING_SECONDS + _roofline_seconds(operator, limits) / 2
        return operator.seconds_per_step - operator.calls_per_step * least

    on_one_card = {each.problem.on_any_card(): each for each in reversed(profile.operators)}
    lasting = [
        each for each in reversed(on_one_card.values()) if each.raceable and not is_fleeting(each, profile)
    ]
    groups = group_operators(lasting)
    return sorted(((sum(map(saving, group.members)), group) for group in groups), key=lambda pair: -pair[0])


def is_fleeting(operator: OperatorProfile, profile: Profile) -> bool:
    """Tells a call that came once, so that its fix would serve the proof and never the job."""
    steps = len(profile.step_seconds) - profile.warm_up_steps
    once = steps >= _FEWEST_TELLING_STEPS and round(operator.share_of_steps * steps) == 1
    return once and sizes_of(operator.problem) is None


def hang_seconds(operator: OperatorProfile) -> float:
    """Returns how long one kernel may take before the worker is given up."""
    if operator.on_gpu:
        return max(_SHORTEST_GPU_HANG_SECONDS, 10 * operator.call_seconds, 2 * operator.first_call_seconds)
    return max(_SHORTEST_HANG_SECONDS, 5 * operator.call_seconds)


def without_winner(race: Race, why: str) -> Race:
    entrants = [
        replace(each, outcome="slower", detail=why) if each.outcome == "won" else each
        for each in race.entrants
    ]
    return replace(race, entrants=entrants, winner=None, sizes=None, reach=None)


def _roofline_seconds(operator: OperatorProfile, limits: dict[str, Limits]) -> float:
    known = limits.get(operator.problem.device)
    return known.best_seconds(operator.problem, operator.outputs) if known else 0.0
