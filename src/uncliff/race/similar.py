"""Remembers how the candidates did on similar problems, so that a model of many layers needs few full races."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

from uncliff.model.race import Race
from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import MATRIX_PRODUCTS, Problem
from uncliff.operators.sizes import layouts_of, sizes_of
from uncliff.race.winner import is_lean

_FAR_BEHIND = 1.2  # Times the fastest candidate's seconds, multiplied over the races.
_FEWEST_LOSSES_OF_OUR_OWN = 3  # Our kernels win most often, and one race may have been disturbed.
_MOST_THIN_ROWS = 16  # A thinner product is bound by memory.


class SimilarRaces:
    """Holds the races on a CPU so far, by their kind of problem."""

    def __init__(self) -> None:
        self._races: defaultdict[Hashable, list[Race]] = defaultdict(list)

    def add(self, race: Race) -> None:
        if race.problem.device_type == "cpu" and race.entrants and not race.first_calls:
            self._races[_kind(race.problem)].append(race)

    def knows(self, problem: Problem) -> bool:
        return bool(self._races[_kind(problem)])

    def winners(self, problem: Problem) -> tuple[str, ...]:
        return tuple({race.winner.candidate: None for race in self._races[_kind(problem)] if race.winner})

    def is_surprising(self, race: Race) -> bool:
        """Tells a race that stock won, though a candidate in it has won a similar one."""
        winners = self.winners(race.problem)
        is_close = any(each.candidate in winners and each.outcome == "slower" for each in race.entrants)
        return is_close and not race.winner and not race.first_calls

    def losers(self, problem: Problem) -> tuple[str, ...]:
        """Lists the candidates that were never the fastest, and are far behind in all."""
        ratios: defaultdict[str, list[float]] = defaultdict(list)
        for race in self._races[_kind(problem)]:
            seconds = {
                each.candidate: each.seconds
                for each in race.entrants
                if each.seconds and each.outcome in ("won", "slower")
            }
            for name, own in seconds.items():
                ratios[name].append(own / min(seconds.values()))
        winners = self.winners(problem)
        return tuple(
            name
            for name, each in ratios.items()
            if name not in winners and min(each) > 1 and math.prod(each) > _FAR_BEHIND
            if not is_lean(name) or len(each) >= _FEWEST_LOSSES_OF_OUR_OWN
        )


def _kind(problem: Problem) -> Hashable:
    """Returns a key that leaves out the sizes of a problem, and the numbers of its channels."""
    first = problem.operator, problem.device_type, problem.dtype
    if layer := Convolution.of(problem):
        geometry = layer.kernel, layer.stride, layer.dilation, layer.transposed
        return *first, geometry, layer.depthwise, layer.groups > 1, layer.input.channels_last
    if problem.operator in MATRIX_PRODUCTS:
        return *first, layouts_of(problem), *(size <= _MOST_THIN_ROWS for size in sizes_of(problem) or ())
    return *first, layouts_of(problem), tuple(sorted(problem.options.items()))
