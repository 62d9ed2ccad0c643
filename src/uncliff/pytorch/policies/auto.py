"""Serves without a plan: this dispatch policy races what proves costly, and remembers."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from uncliff.errors import raise_if_interruption
from uncliff.model.machine import Machine
from uncliff.model.plan import Decision, PlanEntry
from uncliff.model.profile import CallSite, OperatorProfile
from uncliff.operators.cost import work
from uncliff.operators.problem import CONVOLUTIONS, Problem
from uncliff.process.forked import ForkedWorker
from uncliff.pytorch.capture.backends import backend_of
from uncliff.pytorch.cluster.shared_races import SharedRace
from uncliff.pytorch.devices import device_name, framework_build, timed_on
from uncliff.pytorch.devices.gpus import gpu_of, is_capturing
from uncliff.pytorch.devices.library_flags import allows_tf32, current_flags
from uncliff.pytorch.hooks import dispatch
from uncliff.pytorch.policies.activation import activate_policy, is_serving
from uncliff.pytorch.policies.auto_hooks import AutoHooks, HookUse
from uncliff.pytorch.policies.auto_races import AutoRaces, is_rank, may_have_clients, with_values
from uncliff.pytorch.policies.auto_regions import AutoRegions
from uncliff.pytorch.policies.planned import PlannedKernels, lacks_consent, unsafe_notice
from uncliff.pytorch.policies.settings import apply_safe_settings
from uncliff.pytorch.policies.ticker import Ticker
from uncliff.pytorch.regions.optimizers import settle_optimizers
from uncliff.pytorch.regions.winners import respect_winners
from uncliff.pytorch.tensors import Kernel, TensorOperands, as_tuple, describe
from uncliff.race import timer
from uncliff.race.grouping import Group
from uncliff.race.ledger import Account, Ledger
from uncliff.system.decision_cache import DecisionCache, operators_with_winners
from uncliff.system.usage import resident_bytes

_LARGEST_FORK_BYTES = 2**30  # A fork keeps a copy of whatever the script later overwrites.
_QUICK_CALL_SECONDS = 40e-6  # Routing would eat any gain.
_TICK_SECONDS = 0.25
_PROFILED_CALLS = 2  # Of each problem. Waiting for a GPU at every call would slow the script.
_SHORTEST_SEARCH_SECONDS = 1e-3
_MOST_ROUTES = 2048
_STOPPING_SECONDS = 0.1  # To end a race that has run out of time.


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
    # The fork may have come from within `import torch`, whose lock no thread here will ever release.
    torch.__spec__._initializing = False  # type: ignore[attr-defined]
    from uncliff.pytorch.racing.serve import serve

    dispatch.set_policy(None)
    serve(settle_seconds=0.2)  # The script waits meanwhile.


class _Device:
    """Holds what is known of one kind of device at one thread count."""

    def __init__(self, machine: Machine, threads: int, warn: Callable[[str], None]) -> None:
        self.cache = DecisionCache(machine, threads)
        self.decisions = self.cache.read()
        entries = [each.entry for each in self.decisions if each.entry]
        if refused := [each for each in entries if lacks_consent(each)]:
            warn(f"{unsafe_notice('the cache', refused)} Those layers will be raced again.")
            self.decisions = [each for each in self.decisions if each.entry not in refused]
            self.cache.remove([each.problem for each in refused])
        self.kernels = PlannedKernels([each for each in entries if each not in refused], machine, warn)

    def add(self, decision: Decision) -> None:
        self.cache.add(decision)
        if decision.entry:
            self.kernels.use([*self.kernels.entries, decision.entry])
        dispatch.forget_routes()


class AutoKernels:
    """Serves known winners, times the other calls of hooked operators, and races the costliest."""

    def __init__(self, race_share: float, forked: ForkedWorker | None, warn: Callable[[str], None]) -> None:
        self.ledger = Ledger(race_share)
        self._hooks = AutoHooks(self.ledger)
        self._races = AutoRaces(forked, warn)
        cpu = Machine(framework_build(), {"cpu": device_name("cpu")})
        self._regions = AutoRegions(self.ledger, DecisionCache(cpu, torch.get_num_threads()))
        self._warn = warn
        self._devices: dict[str, _Device] = {}  # By name, so that cards of one kind share their races.
        self._owner = os.getpid() if race_share else None  # A forked child uses what is known, and no more.
        self._ticker: Ticker | None = None
        self._busy = threading.Lock()
        self._races_in_background = False
        self._routes = 0
        # Seconds for each unit of work, by an entry's problem. None for an entry that has run, but was not timed.
        self._gpu_savings: dict[Problem, float | None] = {}

    def start(self) -> None:
        with self.ledger.working():
            known = operators_with_winners(framework_build())
            if self._owner:
                # Other operators can come in floods of tiny calls, so they wait until they prove costly.
                known &= set(CONVOLUTIONS)
                self._ticker = Ticker(self.tick, _TICK_SECONDS)
            self._hooks.hook(known)

    def stop_racing(self) -> None:
        if os.getpid() == self._owner:
            self._owner = None
            if self._ticker:
                self._ticker.stop()
            self._hooks.close_window()
            self._races.close()
            self._regions.save()

    def close(self) -> None:
        self.stop_racing()
        self._regions.close()
        if is_serving(self):
            self._hooks.close()

    def tick(self) -> None:
        if os.getpid() != self._owner or not self._busy.acquire(blocking=False):
            return
        with self._own_work():
            if is_serving(self) and not torch.are_deterministic_algorithms_enabled():
                self._hooks.tick()
                self._regions.tick()
            else:
                self._hooks.close_window()

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Charges for the block, keeps its failure from the script, and then releases `_busy`."""
        try:
            with self.ledger.working():
                yield
        except Exception as error:
            raise_if_interruption(error)
            self._warn(f"racing stopped ({type(error).__name__}: {error}); using what is known.")
            self.stop_racing()
        finally:
            self._busy.release()

    def entry_for(self, problem: Problem) -> PlanEntry | None:
        return self._device(problem).kernels.entry_for(problem)

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        self._routes += 1
        if self._routes % _MOST_ROUTES == 0:  # Shapes may never repeat.
            dispatch.forget_routes()
        usage = self._hooks.usage_of(problem.operator)
        if usage is None:
            return None
        kernels = None if usage.refused else self._device(problem).kernels
        start = time.monotonic()
        kernel = self._route(problem, stock, kernels, usage) if kernels else None
        self._hooks.charge_new_shape(usage, time.monotonic() - start)
        return kernel

    def _route(
        self, problem: Problem, stock: Callable[[], Kernel], kernels: PlannedKernels, usage: HookUse
    ) -> Kernel | None:
        if entry := kernels.entry_for(problem):
            winner = kernels.kernel_for(problem, stock)
            if winner and gpu_of(problem.device):
                return self._served_on_gpu(problem, winner, stock, entry, usage)
            return winner and _served(winner, stock, entry.speedup, usage)
        account = self.ledger.account_for(problem) if os.getpid() == self._owner else None
        return self._metered(problem, account, stock(), usage) if account else None

    def _served_on_gpu(
        self, problem: Problem, winner: Kernel, stock: Callable[[], Kernel], entry: PlanEntry, usage: HookUse
    ) -> Kernel:
        """Credits a winner with the GPU's time, of which the host sees nothing. One call of each entry is timed."""
        has_run, amount, savings = False, work(problem), self._gpu_savings

        def served(*operands: Tensor | None) -> Any:
            nonlocal has_run
            # A first call may compile or search, which a graph that is being captured does not allow.
            if torch.are_deterministic_algorithms_enabled() or (not has_run and is_capturing()):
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

    def _device(self, problem: Problem) -> _Device:
        name = device_name(device := problem.device)
        if name not in self._devices:
            # A winner built on products is as accurate as stock only under the precision that it was checked in.
            precision = ", TF32 products" if gpu_of(device) and allows_tf32(convolution=False) else ""
            machine = Machine(framework_build() + precision, {problem.device_type: name})
            with self.ledger.working():
                known = _Device(machine, torch.get_num_threads(), self._warn)
                self.ledger.learn(known.decisions)
            self._devices.setdefault(name, known)
        return self._devices[name]

    def _metered(self, problem: Problem, account: Account, kernel: Kernel, usage: HookUse) -> Kernel:
        calls, seconds, next_check, on_gpu = 0, 0.0, 0.0, gpu_of(problem.device) is not None

        def metered(*operands: Tensor | None) -> Any:
            nonlocal calls, seconds, next_check
            if usage.refused or torch.are_deterministic_algorithms_enabled() or (on_gpu and is_capturing()):
                return kernel(*operands)
            is_first, taken = not calls, 0.0
            if not on_gpu or (calls < _PROFILED_CALLS and self._hooks.may_wait_for_gpu(usage)):
                result, taken = timed_on(lambda: kernel(*operands), problem.device)
            elif is_first:  # A search holds the host up, so it shows without a wait.
                result, host_seconds = timer.timed(lambda: kernel(*operands))
                taken = host_seconds if host_seconds > _SHORTEST_SEARCH_SECONDS else 0.0
            else:
                result = kernel(*operands)
            calls += is_first or taken > 0
            may_be_search = on_gpu and is_first
            seconds = taken if taken and not may_be_search else seconds
            if max(seconds, taken) < _QUICK_CALL_SECONDS:
                return result
            start = time.monotonic()
            if taken and calls <= _PROFILED_CALLS:
                account.add(_profile_of(problem, operands, result, taken, warm=calls > 1))
            account.seconds += seconds
            account.search_seconds += taken if may_be_search else 0.0
            account.calls += 1
            usage.useful = True
            usage.cost_seconds += time.monotonic() - start
            if start >= next_check:
                next_check = start + _TICK_SECONDS
                self._race_if_due(account, problem, operands)
            return result

        return metered

    def _race_if_due(self, account: Account, problem: Problem, operands: tuple[Tensor | None, ...]) -> None:
        if os.getpid() != self._owner or not self._busy.acquire(blocking=False):
            return
        with self._own_work():
            if self._races_in_background or not self.ledger.is_due(
                account, self._races.setup_seconds(problem.device) + _STOPPING_SECONDS
            ):
                return
            race = (account, with_values(account.group(), operands), self._device(problem))
            if may_have_clients():
                self._races_in_background = True
                threading.Thread(
                    target=self._settle_aside, args=race, name="uncliff-race", daemon=True
                ).start()
            else:  # The script waits, so that its work does not distort the race.
                self._settle(*race)

    def _settle_aside(self, account: Account, group: Group, device: _Device) -> None:
        try:
            with self.ledger.working():
                self._settle(account, group, device)
        except Exception as error:
            raise_if_interruption(error)
            if self._owner:  # Otherwise the worker was closed under it.
                self._warn(f"racing stopped ({type(error).__name__}: {error}); using what is known.")
                self.stop_racing()
        finally:
            self._races_in_background = False

    def _settle(self, account: Account, group: Group, device: _Device) -> None:
        """Races the account's group, unless another rank does."""
        deadline = time.monotonic() + self.ledger.allowance - _STOPPING_SECONDS
        problem = group.leader.problem
        shared = SharedRace(
            device.cache.machine, device.cache.threads, problem, again=account.earlier is not None
        )
        if outcome := shared.outcome():
            decision, seconds = outcome
            self.ledger.charge(seconds)  # That rank's race held this one up too.
            self.ledger.learn([decision])
            device.add(decision)
        elif shared.claim():
            race = None
            try:
                race = self._races.race(group, deadline, device.cache.threads)
            finally:
                if race is None:
                    account.failed_races += 1
                    shared.release()
            if race is not None:
                device.add(decision := self.ledger.settle(account, race))
                shared.publish(decision)


def _profile_of(
    problem: Problem, operands: TensorOperands, result: object, seconds: float, *, warm: bool
) -> OperatorProfile:
    backward = problem.options.get("gradients") or torch._C._current_autograd_node() is not None
    return OperatorProfile(
        problem=problem,
        sites=[CallSite("backward" if backward else "forward", None, None, None)],
        backend=backend_of(problem, operands) if gpu_of(problem.device) else "",
        calls_per_step=1.0,
        seconds_per_step=seconds,
        first_call_seconds=seconds,
        warm=warm,
        outputs=tuple(map(describe, as_tuple(result))),
        flags=current_flags() if gpu_of(problem.device) else None,
    )


def _served(winner: Kernel, stock: Callable[[], Kernel], speedup: float, usage: HookUse) -> Kernel:
    def served(*operands: Tensor | None) -> Any:
        # The cache changes between runs, and even within one, so it cannot promise the same bits.
        if torch.are_deterministic_algorithms_enabled():
            return stock()(*operands)
        start = time.monotonic()
        result = winner(*operands)
        usage.saved_seconds += (time.monotonic() - start) * (speedup - 1)
        usage.useful = True
        return result

    return served
