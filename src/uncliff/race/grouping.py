"""Chooses the problems to race: one for each shape that stays, and one for each layer whose shapes vary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from uncliff.model.profile import OperatorProfile
from uncliff.operators.cost import work
from uncliff.operators.problem import MATRIX_PRODUCTS
from uncliff.operators.sizes import SizeRange, Sizes, group_key, layer_key, sizes_of
from uncliff.race.protocol import NewSizes

_FEWEST_FIXED_SIBLINGS = 3  # More shapes than this, so alike, are one layer's.
_WIDEST_GROUP = 4  # Times the work, among the sizes of a layer whose sizes keep changing.
_SHRINK, _GROW = 2, 1.5


@dataclass(frozen=True)
class Group:
    members: list[OperatorProfile]
    also_seen: Sizes | None = None  # In an earlier run.

    @property
    def leader(self) -> OperatorProfile:
        return max(self.members, key=lambda member: work(member.problem))

    @property
    def seconds_per_step(self) -> float:
        return sum(member.seconds_per_step for member in self.members)

    def new_sizes(self) -> NewSizes | None:
        """Returns None unless the layer's sizes keep changing."""
        first_calls = sorted(each.first_call_seconds for each in self.members if each.new_size_share)
        own = sizes_of(self.leader.problem)
        if not first_calls or own is None or self.leader.outputs is None:
            return None
        new_calls = sum(each.calls_per_step * each.new_size_share for each in self.members)
        seen = self.seen_range() or SizeRange(own, own)
        axis = max(range(len(own)), key=lambda axis: (seen.smallest[axis] != seen.largest[axis], own[axis]))
        share = new_calls / sum(each.calls_per_step for each in self.members)
        return NewSizes(share, axis, first_calls[len(first_calls) // 4])

    def seen_range(self) -> SizeRange | None:
        """Returns the range of the sizes that were seen, or None where none varies."""
        seen = {
            sizes for sizes in (self.also_seen, *(sizes_of(each.problem) for each in self.members)) if sizes
        }
        axes = list(zip(*seen, strict=True))
        return SizeRange(tuple(map(min, axes)), tuple(map(max, axes))) if len(seen) > 1 else None

    def size_range(self, *, may_grow: bool) -> SizeRange | None:
        """Returns the range that was seen, with a margin for the sizes that were not."""
        if (seen := self.seen_range()) is None:
            return None
        ends = [
            _with_margin(low, high, may_grow) for low, high in zip(seen.smallest, seen.largest, strict=True)
        ]
        return SizeRange(tuple(low for low, _ in ends), tuple(high for _, high in ends))


def _with_margin(low: int, high: int, may_grow: bool) -> tuple[int, int]:
    if low == high:
        return low, high
    return max(min(2, low), low // _SHRINK), int(high * _GROW) if may_grow else high


def _always_differs(operator: OperatorProfile) -> bool:
    """Tells a layer with new sizes at each step. A product's key does not tell its layer from others."""
    return operator.new_size_share > 0 and operator.problem.operator not in MATRIX_PRODUCTS


def group_operators(operators: list[OperatorProfile]) -> list[Group]:
    layers: defaultdict[Hashable, list[OperatorProfile]] = defaultdict(list)
    largest: dict[Hashable, OperatorProfile] = {}
    for operator in sorted(filter(_always_differs, operators), key=lambda each: work(each.problem)):
        largest[layer_key(operator.problem)] = operator
    for operator in operators:
        # Requests fall on both sides of a power of two, and a winner's reach covers the smaller ones.
        leader = largest[layer_key(operator.problem)] if _always_differs(operator) else operator
        leader = leader if work(leader.problem) <= _WIDEST_GROUP * work(operator.problem) else operator
        layers[group_key(leader.problem), operator.repeat_share > 0].append(operator)
    groups = []
    for members in layers.values():
        if len(members) > _FEWEST_FIXED_SIBLINGS or any(member.share_of_steps < 1 for member in members):
            groups.append(Group(members))
        else:
            groups += [Group([member]) for member in members]
    return groups
