"""The dispatch policy that needs no plan: it races what proves costly, and remembers."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.launch.forked import ForkedWorker
from uncliff.model.decisions import Decision
from uncliff.model.machine import Machine
from uncliff.model.problem import Problem
from uncliff.model.profile import CallSite, OperatorProfile
from uncliff.pytorch import dispatch
from uncliff.pytorch.activation import activate_policy
from uncliff.pytorch.capture.values import statistics_of
from uncliff.pytorch.devices import device_name, framework_build, synchronize
from uncliff.pytorch.planned import PlannedKernels
from uncliff.pytorch.settings import apply_safe_settings
from uncliff.pytorch.tensors import Kernel, as_tuple, describe
from uncliff.race.ledger import Account, Ledger
from uncliff.system.decision_cache import DecisionCache
from uncliff.system.usage import resident_bytes

if TYPE_CHECKING:
    from uncliff.launch.worker import Worker

_WORKER_START_SECONDS = 4.0
_LARGEST_FORK_BYTES = 2**30  # A fork keeps a copy of whatever the script later overwrites.
_QUICK_CALL_SECONDS = 40e-6  # Routing would eat any gain.
_CHECK_INTERVAL_SECONDS = 0.05
_OBSERVED_CALLS = 2


def activate_auto(race_share: float, undo: ExitStack, warn: Callable[[str], None]) -> None:
    apply_safe_settings(undo)
    can_fork = (
        sys.platform == "linux" and not torch.cuda.is_initialized() and resident_bytes() < _LARGEST_FORK_BYTES
    )
    policy = AutoKernels(race_share, ForkedWorker(_serve) if can_fork and race_share else None, warn)
    undo.callback(policy.close)
    atexit.register(policy.close)
    activate_policy(policy, dispatch.HEAVY_OPERATORS, undo)


def _serve() -> None:
    # The fork may have come from within `import torch`, whose lock no thread here will ever release.
    torch.__spec__._initializing = False  # type: ignore[attr-defined]
    from uncliff.pytorch.racing.serve import serve

    dispatch.set_policy(None)
    serve(settle_seconds=0.2)  # The script waits meanwhile.


class _Device:
    """What is known of one device at one thread count."""

    def __init__(self, device: str, threads: int, warn: Callable[[str], None]) -> None:
        self.cache = DecisionCache(
            Machine(framework_build(), {device.partition(":")[0]: device_name(device)}), threads
        )
        self.decisions = self.cache.read()
        self.kernels = PlannedKernels([], self.cache.machine, warn)
        self._use_decisions()

    def add(self, decision: Decision) -> None:
        self.decisions.append(decision)
        self.cache.add(decision)
        self._use_decisions()

    def _use_decisions(self) -> None:
        self.kernels.use([each.entry for each in self.decisions if each.entry], self.cache.machine)


class AutoKernels:
    def __init__(self, race_share: float, forked: ForkedWorker | None, warn: Callable[[str], None]) -> None:
        self._ledger = Ledger(race_share)
        self._forked = forked
        self._warn = warn
        self._worker: Worker | None = None
        self._devices: dict[str, _Device] = {}
        self._owner = os.getpid() if race_share else None
        self._racing = threading.Lock()
        self._next_check = 0.0

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._owner = None
            for process in (self._worker, self._forked):
                if process:
                    process.close()

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        kernels = self._device(problem.device).kernels
        if kernels.entry_for(problem):
            winner = kernels.kernel_for(problem, stock)
            return winner and _unless_deterministic(winner, stock())
        # A forked DataLoader worker uses what is known, and races nothing.
        account = self._ledger.account_for(problem) if os.getpid() == self._owner else None
        return _unless_deterministic(self._metered(problem, account, stock()), stock()) if account else None

    def _device(self, device: str) -> _Device:
        if device not in self._devices:
            self._devices[device] = known = _Device(device, torch.get_num_threads(), self._warn)
            self._ledger.learn(known.decisions)
        return self._devices[device]

    def _metered(self, problem: Problem, account: Account, kernel: Kernel) -> Kernel:
        calls, call_seconds = 0, 0.0

        def metered(*operands: Tensor | None) -> Any:
            nonlocal calls, call_seconds
            calls += 1
            if calls > _OBSERVED_CALLS:  # Waiting for a GPU at every call would slow the script.
                result = kernel(*operands)
            else:
                synchronize(problem.device)
                start = time.perf_counter()
                result = kernel(*operands)
                synchronize(problem.device)
                call_seconds = time.perf_counter() - start
                if call_seconds > _QUICK_CALL_SECONDS:
                    observed = _observed(problem, operands, result, call_seconds)
                    account.add(replace(observed, warm=calls > 1))
            if call_seconds > _QUICK_CALL_SECONDS:
                account.seconds += call_seconds
                self._race_what_is_due()
            return result

        return metered

    def _race_what_is_due(self) -> None:
        now = time.monotonic()
        if now < self._next_check or os.getpid() != self._owner or not self._racing.acquire(blocking=False):
            return
        try:
            ready = self._worker.starts_at_once if self._worker else self._forked is not None
            while account := self._ledger.due(0.0 if ready else _WORKER_START_SECONDS):
                with self._ledger.racing():
                    ready = self._race(account)
        except Exception as error:  # Whatever goes wrong here, the script must go on.
            self._warn(f"racing stopped ({type(error).__name__}: {error}); using what is known.")
            self.close()
        finally:
            self._next_check = time.monotonic() + _CHECK_INTERVAL_SECONDS
            self._racing.release()

    def _race(self, account: Account) -> bool:
        """Gives whether the worker is still there."""
        from uncliff.launch.racing import Racer
        from uncliff.launch.worker import Worker

        self._worker = worker = self._worker or Worker(forked=self._forked)
        group = account.group()
        device = self._device(group.leader.problem.device)
        racer = Racer(
            worker, self._ledger.allowance, threads=device.cache.threads, unsafe=False, grace_seconds=0.0
        )
        race = racer.race_group(group)
        if racer.unraced_seconds:
            account.interruptions += 1
        else:
            device.add(self._ledger.settle(account, race))
            dispatch.forget_routes()
        return worker.starts_at_once


def _observed(
    problem: Problem, operands: tuple[Tensor | None, ...], result: object, seconds: float
) -> OperatorProfile:
    training = torch.is_grad_enabled() or torch._C._current_autograd_node() is not None
    return OperatorProfile(
        problem=problem,
        sites=[CallSite("backward" if training else "forward", None, None, None)],
        backend="",
        calls_per_step=1.0,
        seconds_per_step=seconds,
        first_call_seconds=seconds,
        outputs=tuple(map(describe, as_tuple(result))),
        values=tuple(map(statistics_of, operands)),
    )


def _unless_deterministic(kernel: Kernel, stock: Kernel) -> Kernel:
    """The cache changes between runs, and even within one, so it cannot promise the same bits."""
    return lambda *operands: (stock if torch.are_deterministic_algorithms_enabled() else kernel)(*operands)
