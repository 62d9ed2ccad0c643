"""Lets the native router serve new sizes of a layer, once a few sizes have been decided alike.

When one size of a layer changes, its other sizes, its strides and a plain kernel's arguments usually change in
proportion, so the router's words for its calls lie on a line. Three calls on a line let the router replay every
size between them, and never one beyond. A layer that is left to stock at every size stays there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import Problem
from uncliff.operators.sizes import UNBOUNDED, fixed_sizes, sizes_of
from uncliff.pytorch.hooks.router import WORK_STEPS, Point, Route, Table

# Takes a problem and the place of one of its sizes. Two values of that size with an equal answer share their
# decision with all that lie between. "stock" holds for every value, and None for no other.
DecisionAlong = Callable[[Problem, int], Hashable | None]

_FEWEST_POINTS = 3
_MOST_MISFITS = 4  # Of one line. Each has cost a recording.
_MOST_LINES, _MOST_LAYERS = 512, 8192  # The router searches the lines in turn.


@dataclass
class _Line:
    number: int
    is_unbounded: bool
    points: dict[int, Point] = field(default_factory=dict)  # By size.
    misfits: int = 0


@dataclass
class Place:
    line: _Line
    size: int

    def add(self, table: Table, route: Route | None, launches: Sequence[int] | None) -> None:
        """Extends the line to the call that is in this thread's hook. None says that it suits no other size."""
        line = self.line
        if launches is None or (point := table.point(route, launches)) is None:
            line.misfits += 1
            return
        points = line.points | {self.size: point}
        (low, first), *inner, (high, last) = sorted(points.items()) * (2 if len(points) == 1 else 1)
        if not all(_lies_between(first, last, high - low, each, size - low) for size, each in inner):
            line.points, line.misfits = {self.size: point}, line.misfits + 1
            return
        line.points = {low: first, **dict(inner[:1]), high: last}
        if len(points) >= _FEWEST_POINTS and first.key != last.key:
            steps = math.gcd(high - low, *(b - a for a, b in _pairs(first, last)))
            changes = [(b - a) // steps for a, b in _pairs(first, last)]
            length, work = len(first.key), (last.work - first.work) * WORK_STEPS // steps
            step = Point(changes[:length], changes[length:], work)
            served = range(-UNBOUNDED, UNBOUNDED) if line.is_unbounded else range(steps + 1)
            table.remember_line(line.number, route, first, step, served)


class SizeLines:
    """Holds the lines of one operator under one policy."""

    def __init__(self) -> None:
        self._layers: set[Hashable] = set()  # Each with all of its sizes but one.
        self._lines: dict[Hashable, _Line] = {}

    def place_of(self, problems: list[Problem], along: DecisionAlong, route: Route | None) -> Place | None:
        """Takes the problems of a new call. Gives None unless one size alone sets it apart from an earlier one."""
        sizes, fixed = sizes_of(problems[0]) or (), tuple(map(fixed_sizes, problems))
        if len(self._layers) >= _MOST_LAYERS:
            self._layers.clear()
        layers = [(fixed, problems[0].dtype, sizes[:axis], sizes[axis + 1 :]) for axis in range(len(sizes))]
        varying = [axis for axis, layer in enumerate(layers) if layer in self._layers]
        self._layers.update(layers)
        is_stock = route is None or route.is_stock
        for axis in varying:
            decisions = tuple(along(each, axis) for each in problems)
            if None in decisions:
                continue
            name = layers[axis], decisions, is_stock, route is None, sizes[axis] % _period(problems[0], axis)
            if name not in self._lines and len(self._lines) < _MOST_LINES:
                self._lines[name] = _Line(len(self._lines), is_stock and set(decisions) == {"stock"})
            if (line := self._lines.get(name)) and line.misfits < _MOST_MISFITS:
                return Place(line, sizes[axis])
        return None


def _period(problem: Problem, axis: int) -> int:
    """Gives the step of this size at which the result's grows evenly."""
    layer = Convolution.of(problem)
    return max(1, layer.stride[axis - 1]) if layer and axis and not layer.transposed else 1


def _pairs(first: Point, last: Point) -> Iterator[tuple[int, int]]:
    return zip(first.key + first.launches, last.key + last.launches, strict=True)


def _lies_between(first: Point, last: Point, length: int, point: Point, distance: int) -> bool:
    if len({(len(each.key), len(each.launches)) for each in (first, last, point)}) > 1:
        return False
    words = zip(_pairs(first, last), point.key + point.launches, strict=True)
    return all((b - a) * distance == (word - a) * length for (a, b), word in words)
