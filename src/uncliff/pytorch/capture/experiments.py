"""Defines the dispatch policies that question a plan inside the real model."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncliff.inprocess.events import Trialled
from uncliff.model.plan import Plan, PlanEntry
from uncliff.operators.problem import ATTENTION, CONVOLUTIONS, MATRIX_PRODUCTS, Problem
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.devices.library_flags import allows_tf32
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.tensors import Kernel, as_tuple
from uncliff.race.winner import SURE_SPEEDUP

_TF32_EPSILON = 2.0**-10


class Trial:
    """Lets stock and each narrow winner take turns, with the model's own caches and allocations."""

    def __init__(self, recorder: Recorder, planned: PlannedKernels, entries: list[PlanEntry]) -> None:
        self._recorder = recorder
        self._planned = planned
        self._entries = entries

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        winner, entry = self._planned.kernel_for(problem, stock), self._planned.entry_for(problem)
        if winner is None or entry is None or entry.speedup >= SURE_SPEEDUP:
            return winner
        # One call shows neither a recurrent layer's backward pass nor the reuse of a packed weight.
        if problem.options.get("gradients") or entry.packs_weights:
            return winner
        recorder, number = self._recorder, self._entries.index(entry)
        kernels, calls = (stock(), winner), itertools.count()

        def in_turn(*operands: Tensor | None) -> Any:
            if is_capturing():
                return winner(*operands)
            call = next(calls)
            # The Thue-Morse sequence, which no pattern of layers falls in step with.
            with_plan = call.bit_count() % 2 == 1
            result, seconds = timed_on(lambda: kernels[with_plan](*operands), problem.device)
            if call >= 2 and recorder.active:  # Each kernel's first call sets it up.
                recorder.log.write(Trialled(number, with_plan, seconds))
            return result

        return in_turn


class Perturbation:
    """Runs stock, with noise of one rounding on each result that the plan would compute."""

    def __init__(self, planned: PlannedKernels, plan: Plan) -> None:
        self._planned = planned
        self._changed_operators = operators_changed_wholesale(plan)
        self._generators: dict[torch.device, torch.Generator] = {}

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        if problem.operator not in self._changed_operators and self._planned.entry_for(problem) is None:
            return None
        kernel = stock()

        def perturbed(*operands: Tensor | None) -> Any:
            result = kernel(*operands)
            if (
                (first := as_tuple(result)[0]) is not None
                and first.is_floating_point()
                and not is_capturing()
            ):
                noise = torch.empty(first.shape, dtype=first.dtype, device=first.device)
                noise.uniform_(-1, 1, generator=self._generator(first.device))
                first = first.data  # Autograd may have saved it, and must not see the write.
                first.addcmul_(first, noise, value=_rounding(problem, first.dtype))
            return result

        return perturbed

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return self._generators[device]


def operators_changed_wholesale(plan: Plan) -> set[str]:
    """Gives the operators that a setting or a region changes, with or without an entry."""
    startup = plan.startup_settings
    changes = (
        (plan.module_regions, (*CONVOLUTIONS, *MATRIX_PRODUCTS)),
        (startup.cudnn_benchmark or startup.miopen_nhwc, CONVOLUTIONS),
        (startup.miopen_database or startup.miopen_fast_find or startup.miopen_search_cutoff, CONVOLUTIONS),
        (startup.tunable_results or startup.rocblas, MATRIX_PRODUCTS),
        (startup.experimental_attention or startup.ck_attention, (ATTENTION,)),
    )
    return {operator for setting, operators in changes if setting for operator in operators}


def _rounding(problem: Problem, dtype: torch.dtype) -> float:
    """Gives the relative size of one of stock's roundings.

    Its float32 convolutions round to TF32 on recent NVIDIA cards, unless the script forbids it.
    """
    may_be_tf32 = dtype == torch.float32 and problem.device_type == "cuda" and torch.version.hip is None
    if (
        may_be_tf32
        and torch.cuda.get_device_capability(problem.device)[0] >= 8
        and allows_tf32(convolution=problem.operator in CONVOLUTIONS)
    ):
        return _TF32_EPSILON
    return torch.finfo(dtype).eps
