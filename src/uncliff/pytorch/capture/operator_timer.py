"""The dispatch policy that times every heavy operator."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from uncliff.launch.events import Called, Returned, Sampled, WeightChanged
from uncliff.model.naming import RECURRENT_OPERATORS
from uncliff.model.problem import LINEAR_PRODUCTS, Problem
from uncliff.model.profile import CallSite
from uncliff.pytorch.capture.backends import backend_of
from uncliff.pytorch.capture.composite_backward import in_timed_backward, time_backward
from uncliff.pytorch.capture.fixed_weights import FixedWeights
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.capture.sites import CallSites
from uncliff.pytorch.capture.values import statistics_of
from uncliff.pytorch.devices import device_name, synchronize
from uncliff.pytorch.tensors import Kernel, as_tuple, describe

_SAMPLED_CALLS = (0, 3, 15, 63, 255)  # Values drift as a model trains.


class OperatorTimer:
    def __init__(self, recorder: Recorder, sites: CallSites) -> None:
        self._recorder = recorder
        self._sites = sites
        self._weights = FixedWeights()
        self._next_index = 0

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        recorder, kernel, device = self._recorder, stock(), problem.device
        indices: dict[CallSite, int] = {}
        calls, fixed_weight = 0, problem.operator in LINEAR_PRODUCTS

        def add_backward(site: CallSite, seconds: float) -> None:
            """The time joins the forward call's, and is no call of its own."""
            if site not in indices:
                indices[site] = self._announce(problem, site, ())
            recorder.add_call(indices[site], seconds, calls=0)

        def timed(*operands: Tensor | None) -> Any:
            nonlocal calls, fixed_weight
            if not recorder.active or recorder.thread.in_loader or in_timed_backward():
                return kernel(*operands)
            synchronize(device)
            with recorder:
                recorder.check_budget()
                site = self._sites.of(problem, operands)
                if first := site not in indices:
                    indices[site] = self._announce(problem, site, operands)
                index = indices[site]
                if calls in _SAMPLED_CALLS:
                    recorder.log.write(Sampled(index, tuple(map(statistics_of, operands))))
                calls += 1
                if fixed_weight and not (fixed_weight := self._weights.is_fixed(operands[-1])):
                    recorder.log.write(WeightChanged(index))
            recorder.running = (index, start := time.perf_counter())
            try:
                result = kernel(*operands)
                synchronize(device)
                seconds = time.perf_counter() - start
            finally:
                recorder.running = None
            with recorder:
                recorder.add_call(index, seconds)
                if first:
                    recorder.log.write(Returned(index, tuple(map(describe, as_tuple(result))), seconds))
                if problem.operator in RECURRENT_OPERATORS and problem.options["gradients"]:
                    add_seconds = functools.partial(add_backward, replace(site, pass_="backward"))
                    time_backward(recorder, operands, result, add_seconds)
            return result

        return timed

    def _announce(self, problem: Problem, site: CallSite, operands: tuple[Tensor | None, ...]) -> int:
        state = self._recorder.state
        if problem.device_type not in state.devices:
            state.devices = state.devices | {problem.device_type: device_name(problem.device)}
            self._recorder.log_state()
        self._next_index += 1
        self._recorder.log.write(Called(self._next_index, problem, site, backend_of(problem, operands)))
        return self._next_index
