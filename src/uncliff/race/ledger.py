"""Keeps the accounts of racing without a plan: the time that it may take, and which race is due."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from uncliff.model.plan import Decision, entries_from
from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Race
from uncliff.operators.problem import Problem
from uncliff.operators.sizes import group_key, sizes_of
from uncliff.race.grouping import Group

_WORTH_RACING_SECONDS = 0.2
_WORTH_RACING_ONCE_SECONDS = 1.0  # For a problem that came only once, and may never return.
_FIXED_RACE_SECONDS = 0.4
_FIXED_GPU_RACE_SECONDS = 10.0  # Candidates compile, or make the library search.
_LONGEST_TIMED_CALL_SECONDS = 0.3  # A slower stock kernel is usually not run again.
_REINVESTED = 0.75
_FEWEST_CHANGING_SIZES, _LEAST_NEW_SHARE = 5, 0.02
_MOST_LOSSES = 3
_MOST_MEMBERS = 16
_MOST_ACCOUNTS, _MOST_SETTLED = 512, 20_000
# No trial in the model follows, so the margin is wider than a plan's.
_LEAST_SPEEDUP = 1.15


@dataclass
class Account:
    """Holds what one layer has cost on stock, over the similar sizes that share a race."""

    members: dict[Problem, OperatorProfile] = field(default_factory=dict)
    earlier: Problem | None = None  # A member that has already won, at its own sizes only.
    seconds: float = 0.0
    calls: int = 0
    first_calls: int = 0  # Each at a new size.
    search_seconds: float = 0.0  # Of a GPU's first calls. They count only once the sizes keep changing.
    failed_races: int = 0
    is_raceable: bool = True  # False while it waits for a trial in the script, or is in one.
    progress: Any = None  # What the search keeps beside it.
    closed: bool = False  # It was settled, or made room for another.

    def add(self, member: OperatorProfile) -> None:
        known = self.members.get(member.problem)
        self.first_calls += not member.warm
        if known and member.warm:
            self.members[member.problem] = replace(member, first_call_seconds=known.first_call_seconds)
        elif not known and len(self.members) < _MOST_MEMBERS:
            self.members[member.problem] = member

    @property
    def new_size_share(self) -> float:
        """Gives the share of its calls that come at a new size, or 0 unless the sizes keep changing."""
        share = self.first_calls / max(self.calls, self.first_calls, 1)
        return share if len(self.members) >= _FEWEST_CHANGING_SIZES and share >= _LEAST_NEW_SHARE else 0.0

    def group(self) -> Group:
        members = [replace(each, new_size_share=self.new_size_share) for each in self.members.values()]
        return Group(members, sizes_of(self.earlier) if self.earlier else None)

    @property
    def priority(self) -> float:
        """Ranks it among the accounts, with 0 for one that is not worth a race."""
        least = _WORTH_RACING_SECONDS if self.calls > 1 else _WORTH_RACING_ONCE_SECONDS
        seconds = self.seconds + (self.search_seconds if self.new_size_share else 0.0)
        return (
            seconds / 2.0**self.failed_races
            if self.members and self.is_raceable and seconds >= least
            else 0.0
        )

    @property
    def race_seconds(self) -> float:
        """Estimates its race, at double the time after each one that did not finish."""
        call = min(max(member.call_seconds for member in self.members.values()), _LONGEST_TIMED_CALL_SECONDS)
        races = 3 if self.earlier or len(self.members) > 1 else 1
        leader = self.group().leader
        retiming = 0.0 if leader.warm or leader.has_long_search else 2 * leader.call_seconds
        fixed = _FIXED_GPU_RACE_SECONDS if leader.on_gpu else _FIXED_RACE_SECONDS
        return (fixed + retiming + 4 * call * races) * 2.0**self.failed_races


class Ledger:
    """Holds all of uncliff's own work to a share of the time that passes, and of the time that it has saved."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.spent_seconds = 0.0
        self.reserved_seconds = 0.0  # For a region, which cheaper races would otherwise keep waiting.
        self.loan_seconds = 0.0  # For the cheap work that finds most gains. Later shares repay it.
        self.races = 0
        self._earned_seconds = 0.0
        self._start = time.monotonic()
        self._accounts: dict[Hashable, Account] = {}
        self._final: set[Hashable] = set()
        self._earlier: dict[Hashable, Problem] = {}
        self._losses: Counter[Hashable] = Counter()  # In a row, by kind.

    @property
    def allowance(self) -> float:
        """Gives the seconds that may be spent now."""
        return self.share * (time.monotonic() - self._start) + self._earned_seconds - self.spent_seconds

    @property
    def allowance_with_loan(self) -> float:
        return self.allowance + self.loan_seconds

    def charge(self, seconds: float) -> None:
        self.spent_seconds += seconds

    def credit(self, saved_seconds: float) -> None:
        self._earned_seconds += _REINVESTED * saved_seconds if self.share else 0.0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.charge(time.monotonic() - start)

    def learn(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if decision.final:
                self.leave_alone(decision.problem)
            else:
                self._close(key := group_key(decision.problem))
                self._earlier[key] = decision.problem

    def leave_alone(self, problem: Problem) -> None:
        """Closes the account of the problem's group for the rest of this run."""
        if len(self._final) >= _MOST_SETTLED:  # Shapes may never repeat.
            self._final.clear()
        self._close(key := group_key(problem))
        self._final.add(key)

    def settled_group(self, problem: Problem) -> Hashable | None:
        return key if (key := group_key(problem)) in self._final else None

    def account_for(self, problem: Problem) -> Account | None:
        """Returns the problem's account, or None where stock is settled."""
        key = group_key(problem)
        if key in self._final or self._is_hopeless(problem):
            return None
        if key not in self._accounts and len(self._accounts) >= _MOST_ACCOUNTS:
            by_cost = sorted(self._accounts.copy().items(), key=lambda pair: pair[1].seconds)
            for cheap, _ in by_cost[: _MOST_ACCOUNTS // 2]:
                self._close(cheap)
        return self._accounts.setdefault(key, Account(earlier=self._earlier.get(key)))

    def is_due(self, account: Account, setup_seconds: float) -> bool:
        """Tells whether the account is among the costliest, and its race fits in the allowance."""
        if (member := next(iter(account.members), None)) and self._is_hopeless(member):
            self._close(group_key(member))
        if account.closed or not account.priority or self.allowance < setup_seconds + _FIXED_RACE_SECONDS:
            return False
        # Not the costliest alone, which may belong to a part of the script that is over.
        highest = max((each.priority for each in self._accounts.copy().values()), default=0.0)
        needed = setup_seconds + account.race_seconds + self.reserved_seconds
        return account.priority >= highest / 2 and needed <= self.allowance

    def settle(self, account: Account, race: Race) -> Decision:
        self.races += 1
        won = race.winner is not None and race.winner.speedup >= _LEAST_SPEEDUP
        kind = _kind_of(race.problem)
        self._losses[kind] = 0 if won else self._losses[kind] + (sizes_of(race.problem) is None)
        entries = entries_from([race if won else replace(race, winner=None)])
        # A second race of a layer tries a range. Whatever that leaves out stays with stock.
        is_final = not won or account.earlier is not None
        decision = Decision(race.problem, entries[0] if entries else None, is_final, race.stock_seconds * won)
        self.learn([decision])
        return decision

    def _is_hopeless(self, problem: Problem) -> bool:
        """Tells an operator that needs a race at every size, and whose races stock keeps winning."""
        return self._losses[_kind_of(problem)] >= _MOST_LOSSES and sizes_of(problem) is None

    def _close(self, key: Hashable) -> None:
        if account := self._accounts.pop(key, None):
            account.closed, account.progress = True, None


def _kind_of(problem: Problem) -> Hashable:
    return problem.operator, problem.device, problem.dtype
