"""Dispatch policies that question a plan inside the real model."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncliff.launch.events import Trialled
from uncliff.model.plan import PlanEntry
from uncliff.model.problem import CONVOLUTION, Problem
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.devices import synchronize
from uncliff.pytorch.planned import PlannedKernels
from uncliff.pytorch.tensors import Kernel, as_tuple
from uncliff.race.heat import SURE_SPEEDUP


class Trial:
    """Stock and each narrow winner take turns, with the model's own caches and allocations."""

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
            call = next(calls)
            # The Thue-Morse sequence, which no pattern of layers falls in step with.
            with_plan = call.bit_count() % 2 == 1
            synchronize(problem.device)
            start = time.perf_counter()
            result = kernels[with_plan](*operands)
            synchronize(problem.device)
            if call >= 2 and recorder.active:  # Each kernel's first call sets it up.
                recorder.log.write(Trialled(number, with_plan, time.perf_counter() - start))
            return result

        return in_turn


class Perturbation:
    """Stock, with noise of one rounding on each result that the plan would compute."""

    def __init__(self, planned: PlannedKernels, *, every_convolution: bool) -> None:
        self._planned = planned
        self._every_convolution = every_convolution
        self._generator = torch.Generator().manual_seed(0)

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        changed = self._every_convolution and problem.operator == CONVOLUTION
        if not changed and self._planned.entry_for(problem) is None:
            return None
        kernel = stock()

        def perturbed(*operands: Tensor | None) -> Any:
            result = kernel(*operands)
            if (first := as_tuple(result)[0]) is not None:
                noise = torch.empty(first.shape, dtype=first.dtype, device="cpu")
                noise.uniform_(-1, 1, generator=self._generator)
                first = first.data  # Autograd may have saved it, and must not see the write.
                first.addcmul_(first, noise.to(first.device), value=torch.finfo(first.dtype).eps)
            return result

        return perturbed
