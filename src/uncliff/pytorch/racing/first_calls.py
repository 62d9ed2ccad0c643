"""Adds the cost of first calls to a race, for a layer whose sizes keep changing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from uncliff.model.profile import OperatorProfile
from uncliff.model.race import FirstCalls
from uncliff.operators.convolution import CONVOLUTIONAL
from uncliff.operators.lookup import family_of
from uncliff.operators.problem import CONVOLUTIONS, Problem
from uncliff.operators.sizes import resized, sizes_of
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.hooks import router_build
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute, writes_in_place
from uncliff.pytorch.kernels.cpu.launch import record
from uncliff.pytorch.racing.operands import make_operands, with_own_targets
from uncliff.pytorch.racing.setup import BoundKernel, RaceSetup
from uncliff.pytorch.tensors import Kernel
from uncliff.race.protocol import STOCK, NewSizes
from uncliff.race.reach import NEW_ROUTE_SECONDS, SHORTEST_SEARCH_SECONDS
from uncliff.race.winner import Implementation

_LONGEST_CPU_CALL_SECONDS = 0.05  # Beside a longer one, a CPU library's set-up is lost in the noise.
_HOPELESS = 1.35
_NOTICEABLE_SHARE = 0.1  # Of a warm call. More is measured twice, since noise only adds.
_SURE_SECONDS = 0.25
# A first call in the script that is this many times the worker's met a search.
_SEARCH_FACTOR, _GPU_SEARCH_FACTOR = 8.0, 2.0

_met: set[Hashable] = set()  # Libraries remember a size for the life of the process.


class FirstCallTimer:
    """Times each kernel's first call at a size of its own, since many kernels share a library's memory."""

    def __init__(self, setup: RaceSetup, new_sizes: NewSizes, stock: BoundKernel) -> None:
        self._setup, self._new_sizes = setup, new_sizes
        _met.add(_remembered(setup.operator, setup.problem))
        warm = min(stock.seconds(), stock.seconds())
        self._measures = setup.gpu is not None or warm < _LONGEST_CPU_CALL_SECONDS
        own = self._measured(STOCK, warm)
        # The script's process may have a slower library than the worker's, or have set it up another way.
        in_script = new_sizes.first_call_seconds
        factor = _GPU_SEARCH_FACTOR if setup.gpu else _SEARCH_FACTOR
        only_in_script = (
            setup.problem.operator in CONVOLUTIONS
            and in_script > max(SHORTEST_SEARCH_SECONDS, factor * (warm + own))
            and _calls_the_library(stock)
        )
        self._library_seconds = in_script - warm - own if only_in_script else 0.0
        self._extra_seconds = {STOCK: own + self._library_seconds}
        self.stock_seconds = self._best_seconds = warm + new_sizes.share * self._extra_seconds[STOCK]

    def charged(self, kernel: BoundKernel) -> Implementation:
        """Returns the kernel with its share of first calls in each time."""
        return _Charged(
            kernel.name, kernel.allowed_error, lambda: self._seconds(kernel), kernel.error, kernel.check
        )

    def result(self, winner: str | None) -> FirstCalls:
        extra = self._extra_seconds
        return FirstCalls(self._new_sizes.share, extra[STOCK], extra.get(winner or "", 0.0))

    def _seconds(self, kernel: BoundKernel) -> float:
        extra, name = self._extra_seconds, kernel.name
        may_search = name not in extra and self._library_seconds and not all_candidates()[name].skips_search
        if may_search and _calls_the_library(kernel):
            extra[name] = extra[STOCK]
        warm = kernel.seconds()
        if name not in extra:
            if warm > _HOPELESS * self._best_seconds:
                return warm
            extra[name] = (
                0.0 if self._needs_no_set_up(name) else NEW_ROUTE_SECONDS + self._measured(name, warm)
            )
        seconds = warm + self._new_sizes.share * extra[name]
        self._best_seconds = min(self._best_seconds, seconds)
        return seconds

    def _needs_no_set_up(self, name: str) -> bool:
        """Tells whether the native router will serve this candidate's new sizes by itself."""
        if not name.startswith("native-") or not router_build.is_available():
            return False
        kernel = all_candidates()[name].build(self._setup.problem)
        recording = kernel and record(kernel, self._setup.operands)
        return bool(recording and recording.suits_other_sizes)

    def _measured(self, name: str, warm_seconds: float) -> float:
        if not self._measures:
            return 0.0
        seconds = self._beyond_a_warm_call(name)
        if _NOTICEABLE_SHARE * warm_seconds < self._new_sizes.share * seconds and seconds < _SURE_SECONDS:
            seconds = min(seconds, self._beyond_a_warm_call(name))
        return seconds

    def _beyond_a_warm_call(self, name: str) -> float:
        if (operator := self._at_a_new_size()) is None:
            return 0.0
        problem = operator.problem
        operands = with_own_targets(problem, make_operands(operator))
        with self._setup.running(name):
            kernel, building = timed_on(lambda: _built(name, operator), "cpu")
            first, second = (timed_on(lambda: kernel(*operands), problem.device)[1] for _ in range(2))
        return max(0.0, first - second) + (0.0 if name == STOCK else building)

    def _at_a_new_size(self) -> OperatorProfile | None:
        operator, axis = self._setup.operator, self._new_sizes.axis
        own = sizes_of(operator.problem) or ()
        for size in itertools.count(own[axis] + 1):
            other = resized(operator.problem, operator.outputs or (), (*own[:axis], size, *own[axis + 1 :]))
            if other is None or size > 1.5 * own[axis] + 16:
                break
            if (key := _remembered(operator, other[0])) not in _met:
                _met.add(key)
                return replace(operator, problem=other[0], outputs=other[1])
        return None


@dataclass
class _Charged:
    name: str
    allowed_error: float
    seconds: Callable[[], float]
    error: Callable[[], float]
    check: Callable[[], None]


def _remembered(operator: OperatorProfile, problem: Problem) -> Hashable:
    """Names what a call leaves warm. To make a norm's backward operands, its forward pass runs at that size too."""
    is_library_norm = operator.backend == "MIOpen" and problem.operator not in CONVOLUTIONS
    return (family_of(problem.operator), problem.operand(0).shape) if is_library_norm else problem


def _built(name: str, operator: OperatorProfile) -> Kernel:
    """Builds a kernel as a plan does, with stock where the candidate declines."""
    problem = operator.problem
    kernel = None if name == STOCK else all_candidates()[name].build(problem)
    if kernel is None:
        return stock_kernel(problem)
    return substitute(kernel, operator.outputs or (), in_place=writes_in_place(problem))


def _calls_the_library(kernel: BoundKernel) -> bool:
    """Tells whether a kernel calls any of PyTorch's convolutions."""
    called: set[str] = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with kernel.setup.running(kernel.name), Watch():  # type: ignore[no-untyped-call]
        kernel.kernel(*kernel.operands(timed=False))
    return any(family_of(name) is CONVOLUTIONAL for name in called)
