"""Times every operator that the script calls, and logs its problem, its site and its values."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.inprocess.events import Called, NotRaceable, Returned, Sampled, WeightChanged
from uncliff.inprocess.user_code import is_called_by_user, is_users
from uncliff.model.profile import CallSite
from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import LINEAR_PRODUCTS, Problem
from uncliff.pytorch.capture.backends import backend_of
from uncliff.pytorch.capture.composite_backward import in_timed_backward, time_backward
from uncliff.pytorch.capture.observed_calls import ObservedCall
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.capture.sites import CallSites
from uncliff.pytorch.capture.unchanged_operands import FixedWeights, Repeats
from uncliff.pytorch.capture.values import statistics_of
from uncliff.pytorch.devices import device_name, timed_on
from uncliff.pytorch.devices.gpus import gpu_of, is_capturing
from uncliff.pytorch.devices.library_flags import current_flags
from uncliff.pytorch.hooks.observer import unobserved
from uncliff.pytorch.hooks.routable import HEAVY_OPERATORS, is_routed
from uncliff.pytorch.tensors import Kernel, TensorOperands, as_tuple, describe_any

_SAMPLED_CALLS = (0, 3, 15, 63, 255)  # Values drift as a model trains.
_FEWEST_SAMPLED_ELEMENTS = 2**12  # A lighter call costs less than routing it to a candidate would.
_CALL_SECONDS = 10e-6  # Of a heavy operator's time, that of dispatching or launching it.
_GPU_VARIABLES = (
    *("AMD_", "GPU_", "HIP_", "HIPBLASLT_", "HSA_", "MIOPEN_", "ROCBLAS_", "ROCR_"),
    *("CUBLAS", "CUDA_", "CUDNN_", "NVIDIA_TF32", "DISABLE_ADDMM", "PYTORCH_", "TORCH_", "TRITON_"),
)


@dataclass
class _Calls:
    """Stands for the calls of one problem."""

    problem: Problem
    raceable: bool = True
    operand_names: tuple[str, ...] = ()
    sampled: bool = True
    count: int = 0
    indices: dict[CallSite, int] = field(default_factory=dict)


class OperatorTimer:
    """Serves as the dispatch policy for heavy operators, and as the observer of all others.

    A policy also sees the heavy operators that others call, and each gradient of a convolution apart.
    """

    def __init__(self, recorder: Recorder, sites: CallSites) -> None:
        self._recorder = recorder
        self._sites = sites
        self._weights = FixedWeights()
        self._next_index = 0
        self._observed: dict[tuple[Any, ...], _Calls | None] = {}
        self._at_site: dict[tuple[Any, ...], tuple[_Calls, tuple[float, ...]]] = {}

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        recorder, kernel = self._recorder, stock()
        if not self._is_known_kind(problem):
            return None
        calls, repeats = _Calls(problem), Repeats(problem, recorder.log)
        fixed_weight = problem.operator in LINEAR_PRODUCTS and gpu_of(problem.device) is None

        def add_backward(site: CallSite, seconds: float) -> None:
            """Adds the time to the forward call's. It is no call of its own."""
            if site not in calls.indices:
                self._announce(calls, site, ())
            recorder.add_call(calls.indices[site], seconds, calls=0)

        def measured(*operands: Tensor | None) -> Any:
            nonlocal fixed_weight
            if not self._is_measuring():
                return kernel(*operands)
            with unobserved():
                recorder.end_setup()
                with recorder as now:
                    site = self._sites.of(problem, operands)
                    index, first = self._begin(calls, site, operands)
                    if fixed_weight and not (fixed_weight := self._weights.is_fixed(operands[-1])):
                        recorder.log.write(WeightChanged(index))
                    if fixed_weight:
                        repeats.note(index, operands, now)
                run = functools.partial(self._run, calls, index, first, lambda: kernel(*operands))
                if problem.operator not in COMPOSITE_OPERATORS:
                    return run()
                result = recorder.run_composite(problem, kernel, operands, run)
                if problem.options["gradients"]:
                    with recorder:
                        add_seconds = functools.partial(add_backward, replace(site, pass_="backward"))
                        time_backward(recorder, operands, result, add_seconds)
            return result

        return measured

    def observe(self, call: ObservedCall) -> Any:
        if not self._is_measuring():
            return call.run()
        with self._recorder, torch._C.DisableTorchFunction():
            shape_key, floats = call.key()
            calls = self._observed.get(shape_key) or self._first_calls(shape_key, call)
            if calls is not None:
                site = self._sites.of(calls.problem, call.operands)
                calls = self._with_floats(calls, call, (shape_key, site), floats) if floats else calls
                index, first = self._begin(calls, site, call.operands)
        return call.run() if calls is None else self._run(calls, index, first, call.run)

    def _is_measuring(self) -> bool:
        recorder = self._recorder
        return (
            recorder.active
            and recorder.observing
            and not (recorder.thread.in_loader or in_timed_backward() or is_capturing())
        )

    def _first_calls(self, key: tuple[Any, ...], call: ObservedCall) -> _Calls | None:
        if key not in self._observed:
            problem = call.problem()
            known = problem is not None and self._is_known_kind(problem)
            self._observed[key] = _calls_of(problem, call) if problem and known else None
        return self._observed[key]

    def _with_floats(
        self, alike: _Calls, call: ObservedCall, key: tuple[Any, ...], floats: tuple[float, ...]
    ) -> _Calls:
        """Keeps a site's first numbers. A learning rate that decays would make a new problem at each step."""
        if key not in self._at_site:
            problem = call.problem() or alike.problem
            self._at_site[key] = (alike if problem == alike.problem else _calls_of(problem, call), floats)
        calls, first_floats = self._at_site[key]
        if floats != first_floats:
            self._exclude(calls)
        return calls

    def _exclude(self, calls: _Calls) -> None:
        if calls.raceable and calls.indices:
            calls.raceable = False
            self._recorder.log.write(NotRaceable(min(calls.indices.values())))

    def _begin(self, calls: _Calls, site: CallSite, operands: TensorOperands) -> tuple[int, bool]:
        """Gives the index of the problem at this site, and whether this is its first call there."""
        recorder = self._recorder
        recorder.check_budget()
        recorder.end_gap()
        if first := site not in calls.indices:
            self._announce(calls, site, operands)
        index = calls.indices[site]
        if calls.count in _SAMPLED_CALLS and calls.sampled and calls.raceable:
            recorder.log.write(Sampled(index, tuple(map(statistics_of, operands))))
        calls.count += 1
        return index, first

    def _run(self, calls: _Calls, index: int, first: bool, run: Callable[[], Any]) -> Any:
        recorder, thread, totals = self._recorder, self._recorder.thread, self._recorder.totals
        outer, recorder.running = recorder.running, (index, time.perf_counter())
        operators_before, bookkeeping_before = thread.operator_seconds, totals.bookkeeping_seconds
        in_operator, thread.in_operator = thread.in_operator, True
        try:
            result, seconds = timed_on(run, calls.problem.device)
        finally:
            thread.in_operator = in_operator
            recorder.running = outer if in_operator else None
        with recorder:
            if inner_seconds := thread.operator_seconds - operators_before:
                seconds = max(0.0, seconds - inner_seconds - totals.bookkeeping_seconds + bookkeeping_before)
                self._exclude(calls)
            thread.operator_seconds += seconds
            thread.operators, thread.work = thread.operators + 1, thread.work + id(calls)
            if calls.problem.operator in HEAVY_OPERATORS:
                thread.heavy_seconds += max(0.0, seconds - _CALL_SECONDS)
            recorder.add_call(index, seconds)
            if first:
                with torch._C.DisableTorchFunction():
                    recorder.log.write(Returned(index, tuple(map(describe_any, as_tuple(result))), seconds))
            recorder.begin_gap()
        return result

    def _is_known_kind(self, problem: Problem) -> bool:
        """Says whether this is the first kind of card that the script used. A plan serves one kind."""
        state, device, device_type = self._recorder.state, problem.device, problem.device_type
        name = device_name(device)
        if device_type not in state.devices:
            state.devices = state.devices | {device_type: name}
        first = state.devices[device_type]
        if (
            name != first
            and (text := f"{device} ({name}) is left on stock: a plan serves one kind of GPU.")
            not in state.warnings
        ):
            self._recorder.warn(text)
        return name == first

    def _announce(self, calls: _Calls, site: CallSite, operands: TensorOperands) -> None:
        recorder, problem, flags = self._recorder, calls.problem, None
        if gpu_of(problem.device):
            flags = current_flags()
            recorder.state.gpu_environment = {
                name: value for name, value in os.environ.items() if name.startswith(_GPU_VARIABLES)
            }
        recorder.log_state()
        calls.indices[site] = self._next_index = self._next_index + 1
        # A composite's backward pass is announced without operands, and after its forward pass.
        backend = backend_of(problem, operands) if operands else ""
        called = Called(self._next_index, problem, site, backend, flags, calls.raceable, calls.operand_names)
        called.by_user = site.module is None and site.pass_ == "forward" and is_called_by_user()
        recorder.log.write(called)


def _calls_of(problem: Problem, call: ObservedCall) -> _Calls:
    schema = call.schema
    raceable = call.is_plain and is_routed(schema, call.args, call.kwargs) and _worker_can_load(schema.name)
    large = any(each.elements >= _FEWEST_SAMPLED_ELEMENTS for each in problem.operands if each)
    # A small table may be read through many indices, and a few indices may select much of a large one.
    indexed = any(each.dtype.startswith("int") for each in problem.operands if each)
    return _Calls(problem, raceable, tuple(schema.operand_names(problem.options)), large or indexed)


def _worker_can_load(operator: str) -> bool:
    """Says whether the operator is PyTorch's or an installed package's. The worker runs none of the user's code."""
    namespace = operator.rpartition("::")[0]
    file = getattr(sys.modules.get(namespace), "__file__", None)
    return not namespace or (file is not None and not is_users(file))
