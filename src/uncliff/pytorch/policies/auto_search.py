"""Looks for a faster kernel for each problem that has none yet, and remembers what it finds.

On a CPU, uncliff's own kernels get a trial in the script first. What is still slow is raced in the worker.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uncliff.errors import raise_if_interruption
from uncliff.model.machine import Machine
from uncliff.model.plan import Decision
from uncliff.model.profile import CallSite, OperatorProfile
from uncliff.operators.cost import bytes_moved, flops
from uncliff.operators.problem import Problem
from uncliff.pytorch.capture.backends import backend_of
from uncliff.pytorch.cluster.shared_races import SharedRace
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.devices.gpus import gpu_of, is_capturing
from uncliff.pytorch.devices.library_flags import current_flags
from uncliff.pytorch.hooks import dispatch
from uncliff.pytorch.policies.auto_hooks import AutoHooks, HookUse
from uncliff.pytorch.policies.auto_races import AutoRaces, is_rank, may_have_clients, with_values
from uncliff.pytorch.policies.auto_trials import Calls, KernelTrial, candidates_in_place
from uncliff.pytorch.policies.planned import PlannedKernels, lacks_consent, unsafe_notice
from uncliff.pytorch.tensors import Kernel, TensorOperands, as_tuple, describe
from uncliff.race import timer
from uncliff.race.grouping import Group
from uncliff.race.ledger import Account, Ledger
from uncliff.system.decision_cache import DecisionCache

_QUICK_CALL_SECONDS = 40e-6  # Routing would eat any gain.
_PROFILED_CALLS = 2  # Of each problem. Waiting for a GPU at every call would slow the script.
_SHORTEST_SEARCH_SECONDS = 1e-3
_WORTH_A_TRIAL_SECONDS, _WORTH_A_TRIAL_AT_ONCE_SECONDS = 0.003, 0.2
_HOOKS_RESERVE_SECONDS = 0.15  # Without it, the next review would remove the hooks.
# The worker's checks of a candidate take some seconds, and the time of some calls.
_CHECK_SECONDS, _CALLS_IN_A_CHECK, _LONGEST_CHECKED_CALL_SECONDS = 0.03, 4, 0.1
_MOST_FAULTS = 2
# A CPU kernel that beats these rates on each thread leaves too little for a race to win.
_FAIR_FLOPS, _FAIR_BYTES, _THREADS_THAT_FILL_MEMORY = 15e9, 2e9, 4
_RACE_CHECK_SECONDS = 0.25
_STOPPING_SECONDS = 0.1  # To end a race that has run out of time.


class Knowledge:
    """Holds what is known of one kind of device at one thread count."""

    def __init__(self, machine: Machine, threads: int, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self.cache, self._ledger = DecisionCache(machine, threads), ledger
        self.kernels = PlannedKernels([], machine, warn)
        self.stock_seconds: dict[Problem, float] = {}  # By an entry's problem.
        self.checked: set[Hashable] = set()  # Each `_use_of` a candidate that has passed the worker's checks.
        self.faults: Counter[Hashable] = Counter()
        self._unsaved: list[Decision] = []
        decisions = self.cache.read()
        if refused := [each.entry for each in decisions if each.entry and lacks_consent(each.entry)]:
            warn(f"{unsafe_notice('the cache', refused)} Those layers will be raced again.")
            self.cache.remove([each.problem for each in refused])
        for each in decisions:
            if each.entry not in refused:
                self._use(each)

    def add(self, decision: Decision) -> None:
        self._use(decision)
        self._unsaved.append(decision)

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if unsaved:
            self.cache.add(*unsaved)

    def _use(self, decision: Decision) -> None:
        if entry := decision.entry:
            self.stock_seconds[entry.problem] = decision.stock_seconds
            self.checked.add(_use_of(entry.candidate, entry.problem))
            self.kernels.add(entry)
        self._ledger.learn([decision])


@dataclass
class _Progress:
    """Holds how far the search for one account's kernel has come."""

    account: Account
    known: Knowledge
    trial: KernelTrial | None = None
    quick_calls: int = 0
    next_race_check: float = 0.0


class Search:
    """Times the calls that it is given, and spends the ledger's allowance on them."""

    def __init__(
        self, ledger: Ledger, hooks: AutoHooks, races: AutoRaces, on_failure: Callable[[Exception], None]
    ) -> None:
        self._ledger, self._hooks, self._races, self._on_failure = ledger, hooks, races, on_failure
        self._owner = os.getpid() if ledger.share else None
        self._busy = threading.Lock()
        self._works_in_background = False

    @property
    def is_on(self) -> bool:
        """Tells whether this process searches. A forked child uses what is known, and no more."""
        return os.getpid() == self._owner

    def stop(self) -> None:
        self._owner = None
        self._races.close()

    def alone(self, work: Callable[[], None]) -> None:
        """Does some of --auto's own work, unless other such work is under way."""
        if self.is_on and self._busy.acquire(blocking=False):
            try:
                with self._own_work():
                    work()
            finally:
                self._busy.release()

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Charges for the block, and keeps its failure from the script."""
        try:
            with self._ledger.working():
                yield
        except Exception as error:
            raise_if_interruption(error)
            if self.is_on:  # Otherwise the worker was closed under it.
                self._on_failure(error)

    def kernel_for(
        self, problem: Problem, stock: Callable[[], Kernel], known: Knowledge, usage: HookUse
    ) -> Kernel | None:
        """Gives stock's kernel with a clock around it, or None where nothing more is to be tried."""
        if not self.is_on or (account := self._ledger.account_for(problem)) is None:
            return None
        on_gpu = gpu_of(problem.device) is not None
        if (progress := account.progress) is None:  # Read once, since another thread may close the account.
            progress = _Progress(account, known)
            account.progress, account.is_raceable = progress, on_gpu
        if on_gpu:
            return self._metered_on_gpu(problem, stock(), progress, usage)
        return self._metered(Calls(problem, stock()), progress, usage)

    def _is_over(self, account: Account) -> bool:
        if is_over := account.closed or not self.is_on:
            dispatch.ask_again()
        return is_over

    def _metered(self, calls: Calls, progress: _Progress, usage: HookUse) -> Kernel:
        problem, account, count = calls.problem, progress.account, 0

        def metered(*operands: Tensor | None) -> Any:
            nonlocal count
            if self._is_over(account) or usage.refused:
                return calls.stock(*operands)
            self._hooks.charge_metering(usage)
            if (trial := progress.trial) and trial.lock.acquire(blocking=False):
                try:
                    if make_call := self._next_in_trial(trial, progress.known, operands):
                        usage.useful, result = True, make_call(calls, operands)
                        self._end_if_decided(trial, progress)
                        return result
                finally:
                    trial.lock.release()
            result, seconds = timer.timed(lambda: calls.stock(*operands))
            count, calls.stock_has_run, start = count + 1, True, time.monotonic()
            if seconds < _QUICK_CALL_SECONDS:
                progress.quick_calls += 1
                if progress.quick_calls > account.calls + _PROFILED_CALLS:
                    self._ledger.leave_alone(problem)
                return result
            if count <= _PROFILED_CALLS:
                account.add(_profile_of(problem, operands, result, seconds, warm=count > 1))
            account.seconds += seconds
            account.calls += 1
            usage.useful = True
            usage.cost_seconds += time.monotonic() - start
            if account.is_raceable:
                self._race_if_due(progress, problem, operands)
            elif not progress.trial and self._is_worth_a_trial(account):
                self.alone(lambda: self._begin_trial(progress))
            return result

        return metered

    def _metered_on_gpu(
        self, problem: Problem, kernel: Kernel, progress: _Progress, usage: HookUse
    ) -> Kernel:
        account, calls, seconds = progress.account, 0, 0.0

        def metered(*operands: Tensor | None) -> Any:
            nonlocal calls, seconds
            if self._is_over(account) or usage.refused or is_capturing():
                return kernel(*operands)
            is_first, taken = not calls, 0.0
            if calls < _PROFILED_CALLS and self._hooks.may_wait_for_gpu(usage):
                result, taken = timed_on(lambda: kernel(*operands), problem.device)
            elif is_first:  # A search holds the host up, so it shows without a wait.
                result, host_seconds = timer.timed(lambda: kernel(*operands))
                taken = host_seconds if host_seconds > _SHORTEST_SEARCH_SECONDS else 0.0
            else:
                result = kernel(*operands)
            calls += is_first or taken > 0
            seconds = taken if taken and not is_first else seconds
            if max(seconds, taken) < _QUICK_CALL_SECONDS:
                return result
            start = time.monotonic()
            if taken and calls <= _PROFILED_CALLS:
                account.add(_profile_of(problem, operands, result, taken, warm=calls > 1))
            account.seconds += seconds
            account.search_seconds += taken if is_first else 0.0
            account.calls += 1
            usage.useful = True
            usage.cost_seconds += time.monotonic() - start
            self._race_if_due(progress, problem, operands)
            return result

        return metered

    @property
    def _spare_seconds(self) -> float:
        return self._ledger.allowance_with_loan - _HOOKS_RESERVE_SECONDS

    def _is_worth_a_trial(self, account: Account) -> bool:
        least = _WORTH_A_TRIAL_SECONDS if account.calls > _PROFILED_CALLS else _WORTH_A_TRIAL_AT_ONCE_SECONDS
        return bool(account.members) and account.seconds >= least and self._spare_seconds > 0

    def _begin_trial(self, progress: _Progress) -> None:
        leader = progress.account.group().leader
        # Ranks share the results of races, so that all compute alike.
        if names := [] if is_rank() else candidates_in_place(leader):
            progress.trial = KernelTrial(leader, names, progress.known.cache.machine, self._ledger)
        else:
            self._leave_to_races(progress.account, was_tried=False)

    def _next_in_trial(
        self, trial: KernelTrial, known: Knowledge, operands: TensorOperands
    ) -> Callable[[Calls, TensorOperands], Any] | None:
        """Gives what the trial is to do with this call, or None while it must wait."""
        if (name := trial.next_to_check) is None:
            return trial.take_turn if not trial.makes_extra_calls or self._spare_seconds > 0 else None
        use = _use_of(name, trial.operator.problem)
        call_seconds = min(trial.operator.call_seconds, _LONGEST_CHECKED_CALL_SECONDS)
        seconds = self._races.setup_seconds("cpu") + _CHECK_SECONDS + _CALLS_IN_A_CHECK * call_seconds

        def check_in_worker(operator: OperatorProfile) -> None:
            """Keeps a candidate that crashes, or fails on hard data, from ever running in the script."""
            if self._races.fault_of(operator, name, known.cache.threads) is None:
                known.checked.add(use)
            else:
                known.faults[use] += 1
                trial.drop(name)

        def ask() -> None:
            operator = with_values(Group([trial.operator]), operands).leader
            self._in_worker(functools.partial(check_in_worker, operator))

        if use in known.checked:
            return trial.check if self._spare_seconds > call_seconds else None
        if known.faults[use] >= _MOST_FAULTS:
            trial.drop(name)
        elif self._spare_seconds > seconds and not self._works_in_background:
            self.alone(ask)
        return None

    def _end_if_decided(self, trial: KernelTrial, progress: _Progress) -> None:
        if (decision := trial.decision()) is None:
            return
        progress.trial = None
        if not decision.entry:
            self._leave_to_races(progress.account, was_tried=trial.had_rivals)
        if decision.entry or (decision.final and progress.account.closed):
            progress.known.add(decision)

    def _leave_to_races(self, account: Account, *, was_tried: bool) -> None:
        """Lets a CPU's account be raced in the worker, unless too little could be won."""
        leader, threads = account.group().leader, torch.get_num_threads()
        arithmetic, moved = flops(leader.problem), bytes_moved(leader.problem, leader.outputs)
        fair_seconds = _QUICK_CALL_SECONDS + arithmetic / (_FAIR_FLOPS * threads)
        fair_seconds += moved / (_FAIR_BYTES * min(threads, _THREADS_THAT_FILL_MEMORY))
        # The rate is low for arithmetic, so it counts only once uncliff's kernels have failed to beat stock.
        if (arithmetic and not was_tried) or leader.call_seconds > fair_seconds:
            account.is_raceable = True
        else:
            self._ledger.leave_alone(leader.problem)

    def _race_if_due(self, progress: _Progress, problem: Problem, operands: TensorOperands) -> None:
        def race() -> None:
            setup_seconds = self._races.setup_seconds(problem.device) + _STOPPING_SECONDS
            if not self._works_in_background and self._ledger.is_due(progress.account, setup_seconds):
                group = with_values(progress.account.group(), operands)
                self._in_worker(functools.partial(self._settle, progress.account, group, progress.known))

        if (now := time.monotonic()) >= progress.next_race_check:
            progress.next_race_check = now + _RACE_CHECK_SECONDS
            self.alone(race)

    def _in_worker(self, ask: Callable[[], None]) -> None:
        """Makes the script wait, so that its work does not distort a race, unless it may have clients."""

        def aside() -> None:
            try:
                with self._own_work():
                    ask()
            finally:
                self._works_in_background = False

        if may_have_clients():
            self._works_in_background = True
            threading.Thread(target=aside, name="uncliff-race", daemon=True).start()
        else:
            ask()

    def _settle(self, account: Account, group: Group, known: Knowledge) -> None:
        """Races the account's group, unless another rank does."""
        deadline = time.monotonic() + self._ledger.allowance - _STOPPING_SECONDS
        cache, problem = known.cache, group.leader.problem
        shared = SharedRace(cache.machine, cache.threads, problem, again=account.earlier is not None)
        if outcome := shared.outcome():
            decision, seconds = outcome
            self._ledger.charge(seconds)  # That rank's race held this one up too.
            known.add(decision)
        elif shared.claim():
            race = None
            try:
                race = self._races.race(group, deadline, cache.threads)
            finally:
                if race is None:
                    account.failed_races += 1
                    shared.release()
            if race is not None:
                known.add(decision := self._ledger.settle(account, race))
                shared.publish(decision)
        if account.closed:
            known.save()
            dispatch.forget_routes()  # A winner may reach the sizes of other accounts.


def _use_of(candidate: str, problem: Problem) -> Hashable:
    return candidate, problem.operator, problem.dtype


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
