"""Serves without a plan: this dispatch policy tries candidates on what proves costly, and remembers."""

from __future__ import annotations

import atexit
import contextlib
import gc
import sys
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from uncliff.model.machine import Machine
from uncliff.model.plan import PlanEntry
from uncliff.operators.cost import work
from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import CONVOLUTIONS, Problem
from uncliff.process.forked import ForkedWorker
from uncliff.pytorch.devices import device_name, framework_build, timed_on
from uncliff.pytorch.devices.gpus import gpu_of, gpus_in_use, is_capturing
from uncliff.pytorch.devices.library_flags import allows_tf32
from uncliff.pytorch.hooks import dispatch, router
from uncliff.pytorch.hooks.routable import HEAVY_OPERATORS
from uncliff.pytorch.policies.activation import activate_policy, is_serving
from uncliff.pytorch.policies.auto_hooks import AutoHooks, HookUse
from uncliff.pytorch.policies.auto_races import AutoRaces, is_rank
from uncliff.pytorch.policies.auto_regions import AutoRegions, running_modules
from uncliff.pytorch.policies.auto_search import Knowledge, Search
from uncliff.pytorch.policies.settings import apply_safe_settings
from uncliff.pytorch.policies.ticker import Ticker
from uncliff.pytorch.regions.optimizers import settle_optimizers
from uncliff.pytorch.regions.winners import respect_winners
from uncliff.pytorch.tensors import Kernel
from uncliff.race.ledger import Ledger
from uncliff.system.decision_cache import DecisionCache, operators_with_winners
from uncliff.system.usage import resident_bytes

_LARGEST_FORK_BYTES = 2**30  # A fork keeps a copy of whatever the script later overwrites.
_TICK_SECONDS, _SAVING_SECONDS = 0.1, 2.0
# As a script begins to compute, its first trials may borrow this share of that time, up to these seconds.
_LOAN_SHARE, _MOST_LOAN_SECONDS = 0.3, 1.2
_FIRST_TRIAL_SECONDS = 0.35
_MOST_ROUTES = 2048


def activate_auto(race_share: float, undo: contextlib.ExitStack, warn: Callable[[str], None]) -> None:
    apply_safe_settings(undo)
    can_fork = (
        sys.platform == "linux" and not torch.cuda.is_initialized() and resident_bytes() < _LARGEST_FORK_BYTES
    )
    policy = AutoKernels(race_share, ForkedWorker(_serve) if can_fork and race_share else None, warn)
    activate_policy(policy, (), undo)
    respect_winners(policy.entry_for, undo)
    undo.callback(policy.close)
    atexit.register(policy.stop_racing)
    undo.callback(atexit.unregister, policy.stop_racing)
    policy.start()
    if race_share:
        settle_optimizers(lambda: is_serving(policy) and not is_rank(), undo)


def _serve() -> None:
    gc.freeze()  # A collection would copy every page that holds an object.
    # The fork may have come from within `import torch`, whose lock no thread here will ever release.
    torch.__spec__._initializing = False  # type: ignore[attr-defined]
    from uncliff.pytorch.racing.serve import serve

    dispatch.set_policy(None)
    serve(is_waited_for=True)


class AutoKernels:
    """Serves known winners, and gives the other calls of hooked operators to the search."""

    is_repeatable = False  # The cache changes between runs, and even within one.

    def __init__(self, race_share: float, forked: ForkedWorker | None, warn: Callable[[str], None]) -> None:
        self.ledger = Ledger(race_share)
        self._hooks = AutoHooks(self.ledger)
        self._search = Search(self.ledger, self._hooks, AutoRaces(forked, warn), self._give_up)
        cpu = Machine(framework_build(), {"cpu": device_name("cpu")})
        self._regions = AutoRegions(self.ledger, DecisionCache(cpu, torch.get_num_threads()))
        self._warn = warn
        self._devices: dict[str, Knowledge] = {}  # By name, so that cards of one kind share their races.
        self._ticker: Ticker | None = None
        self._routes = 0
        self._first_work: float | None = None  # When a module or a costly operator was first seen.
        self._awaited: set[str] = set()  # Operators with known winners, to be hooked then.
        self._next_saving = 0.0
        # Seconds for each unit of work, by an entry's problem. None for an entry that has run, but was not timed.
        self._gpu_savings: dict[Problem, float | None] = {}

    def start(self) -> None:
        with self.ledger.working():
            known = operators_with_winners(framework_build())
            if self._search.is_on:
                known -= set(COMPOSITE_OPERATORS)  # Their hooks stay for good.
                if not router.is_loaded():  # Without it, a flood of tiny calls would be slowed.
                    self._awaited, known = known & set(HEAVY_OPERATORS), known & set(CONVOLUTIONS)
                self._ticker = Ticker(self.tick, _TICK_SECONDS)
            self._hooks.hook(known)

    def stop_racing(self) -> None:
        if self._search.is_on:
            self._search.stop()
            if self._ticker:
                self._ticker.stop()
            self._hooks.close_window()
            self._hooks.build_router(has_ended=True)
            self._regions.save()
            self._save()

    def _give_up(self, error: Exception) -> None:
        self._warn(f"racing stopped ({type(error).__name__}: {error}); using what is known.")
        self.stop_racing()

    def close(self) -> None:
        self.stop_racing()
        self._regions.close()
        if is_serving(self):
            self._hooks.close()

    def tick(self) -> None:
        self._search.alone(self._look_around)

    def _look_around(self) -> None:
        if not is_serving(self) or torch.are_deterministic_algorithms_enabled():
            self._hooks.close_window()
            return
        self._start_early()
        self._hooks.tick()
        self._regions.tick()
        if time.monotonic() >= self._next_saving:
            self._save()

    def _start_early(self) -> None:
        """Hooks the likeliest operators once a model runs on the CPU, and soon lends the time for the first trials."""
        if gpus_in_use():
            return
        running, now = running_modules(), time.monotonic()
        self._hooks.hook_layers(running)
        if self._first_work is None and (running or self._hooks.has_found_work):
            self._first_work = now
            self._hooks.hook_likely(self._awaited)
        if self._first_work is not None:
            self.ledger.loan_seconds = min(_LOAN_SHARE * (now - self._first_work), _MOST_LOAN_SECONDS)
            if self.ledger.allowance_with_loan > _FIRST_TRIAL_SECONDS:  # Until then, hooks would only cost.
                self._hooks.hook_heavy()

    def _save(self) -> None:
        self._next_saving = time.monotonic() + _SAVING_SECONDS
        for each in list(self._devices.values()):
            each.save()

    def entry_for(self, problem: Problem) -> PlanEntry | None:
        return self._device(problem).kernels.entry_for(problem)

    def decision_along(self, problem: Problem, axis: int) -> Hashable | None:
        """Gives the identity of a CPU problem's entry, or else that of its group once stock has kept it."""
        if problem.device_type != "cpu":
            return None
        entry = self.entry_for(problem)
        return id(entry) if entry else self.ledger.settled_group(problem)

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        self._routes += 1
        if self._routes % _MOST_ROUTES == 0:  # Shapes may never repeat.
            dispatch.forget_routes()
        usage = self._hooks.usage_of(problem.operator)
        if usage is None:
            return None
        device = None if usage.refused else self._device(problem)
        start = time.monotonic()
        kernel = self._route(problem, stock, device, usage) if device else None
        self._hooks.charge_new_shape(usage, time.monotonic() - start)
        return kernel

    def _route(
        self, problem: Problem, stock: Callable[[], Kernel], device: Knowledge, usage: HookUse
    ) -> Kernel | None:
        if entry := device.kernels.entry_for(problem):
            if (winner := device.kernels.kernel_for(problem, stock)) is None:
                return None
            if gpu_of(problem.device):
                return self._served_on_gpu(problem, winner, stock, entry, usage)
            seconds = device.stock_seconds[entry.problem] * work(problem) / work(entry.problem)
            winner.tally, winner.work = (
                usage.saved_nanoseconds,
                1 + int(1e9 * seconds * (1 - 1 / entry.speedup)),
            )
            return winner
        return self._search.kernel_for(problem, stock, device, usage)

    def _served_on_gpu(
        self, problem: Problem, winner: Kernel, stock: Callable[[], Kernel], entry: PlanEntry, usage: HookUse
    ) -> Kernel:
        """Credits a winner with the GPU's time, of which the host sees nothing. One call of each entry is timed."""
        has_run, amount, savings = False, work(problem), self._gpu_savings

        def served(*operands: Tensor | None) -> Any:
            nonlocal has_run
            # A first call may compile or search, which a graph that is being captured does not allow.
            if not has_run and is_capturing():
                return stock()(*operands)
            saving, usage.useful = savings.get(entry.problem), True
            # Sizes may never repeat, so a call of the same entry at another size counts.
            is_warm = has_run or (entry.reach is not None and entry.problem in savings)
            if saving is None and is_warm and not is_capturing() and self._hooks.may_wait_for_gpu(usage):
                result, seconds = timed_on(lambda: winner(*operands), problem.device)
                savings[entry.problem] = saving = seconds * (entry.speedup - 1) / amount
            else:
                savings[entry.problem], result = saving, winner(*operands)
            has_run = True
            usage.saved_seconds += (saving or 0.0) * amount
            return result

        return served

    def _device(self, problem: Problem) -> Knowledge:
        name = device_name(device := problem.device)
        if name not in self._devices:
            # A winner built on products is as accurate as stock only under the precision that it was checked in.
            precision = ", TF32 products" if gpu_of(device) and allows_tf32(convolution=False) else ""
            machine = Machine(framework_build() + precision, {problem.device_type: name})
            with self.ledger.working():
                self._devices.setdefault(
                    name, Knowledge(machine, torch.get_num_threads(), self.ledger, self._warn)
                )
        return self._devices[name]
