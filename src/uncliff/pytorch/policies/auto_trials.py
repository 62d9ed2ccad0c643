"""Lets uncliff's own CPU kernels take turns with stock on the script's calls, which costs far less than a race."""

from __future__ import annotations

import functools
import random
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace

from uncliff.errors import raise_if_interruption
from uncliff.inprocess.events import Checked
from uncliff.model.machine import Machine
from uncliff.model.plan import MOST_MEMORY_GROWTH, Decision, PlanEntry
from uncliff.model.profile import OperatorProfile
from uncliff.operators.cost import work
from uncliff.operators.lookup import family_of
from uncliff.operators.problem import CONVOLUTIONS, Problem
from uncliff.operators.sizes import group_range, is_dense
from uncliff.pytorch.candidates.registry import candidates_for
from uncliff.pytorch.capture.checking import CallChecks
from uncliff.pytorch.hooks import router_build
from uncliff.pytorch.hooks.observer import unobserved
from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.racing.both_passes import output_gradient, with_backward
from uncliff.pytorch.recurrent.network import gradients_of
from uncliff.pytorch.tensors import Kernel, TensorOperands
from uncliff.race.ledger import Ledger
from uncliff.race.protocol import STOCK
from uncliff.race.timer import median, timed
from uncliff.race.winner import is_lean
from uncliff.system.threads import is_only_script_thread
from uncliff.system.usage import process_usage

_RECURRENT = "recurrent-native"
_SPECIAL_INSTRUCTIONS = "native-matmul-"  # Where a CPU has them, PyTorch's libraries are serious rivals.
_LEAST_SPEEDUP, _CLEAR_LOSS = 1.04, 0.9
_WRAPPERS_SECONDS = 12e-6  # Of a native kernel's turn, in Python that the router will leave out.
_MOST_ROUNDS, _MOST_EXTRA_ROUNDS, _MOST_MISSES = 7, 3, 30
_COPIES_IN_A_CHECK, _SPARE_BYTES = 2, 64 << 20
# By the rounds so far. Such an arm takes no more turns.
_FAR_BEHIND = {2: 1.6, 3: 1.25, 4: 1.2, 5: 1.1, 6: 1.1}
_SLOW_STOCK_SECONDS, _OUT_OF_SIGHT = 0.05, 4.0  # Such a stock kernel is not waited for twice.
_will_have_router = functools.cache(router_build.is_available)


@dataclass
class Calls:
    """Holds the kernels for the calls of one problem."""

    problem: Problem
    stock: Kernel
    kernels: dict[str, Kernel | None] = field(default_factory=dict)  # By candidate.
    stock_has_run: bool = False


def candidates_in_place(operator: OperatorProfile) -> list[str]:
    """Names the candidates for a trial. There are none for a problem that needs a whole race."""
    problem, outputs = operator.problem, operator.outputs
    if problem.device_type != "cpu" or not outputs or not all(is_dense(each) for each in outputs if each):
        return []
    needed = _COPIES_IN_A_CHECK * sum(each.stored_bytes for each in outputs if each)
    if needed > max(_SPARE_BYTES, (MOST_MEMORY_GROWTH - 1) * process_usage().peak_memory_bytes):
        return []
    entered = [each for each, _ in candidates_for(problem)]
    own = [each for each in entered if is_lean(each.name) or each.name == _RECURRENT]
    saves_arithmetic = any(each.fewer_flops and each not in own for each in entered)
    if saves_arithmetic or any(each.name.startswith(_SPECIAL_INSTRUCTIONS) for each in own):
        return []
    return [each.name for each in own]


class KernelTrial:
    """Handles the calls of one group of sizes. Each candidate is checked against stock before its first turn."""

    def __init__(self, operator: OperatorProfile, names: list[str], machine: Machine, ledger: Ledger) -> None:
        self.operator, self._unchecked = operator, names
        self.lock = threading.Lock()  # A thread that finds it taken runs stock.
        self._ledger, self._machine = ledger, machine
        self._planned: dict[str, PlannedKernels] = {}
        # Of each turn, for one unit of work.
        self._seconds: dict[str, list[float]] = {STOCK: []}
        self._arms = [STOCK]  # Those that still take turns.
        self._misses: Counter[str] = Counter()
        self._order = random.Random(0)  # No pattern of layers falls in step with it.
        # Both passes of a composite operator can be timed only in calls of their own.
        self.makes_extra_calls = bool(gradients_of(operator.problem))

    @property
    def next_to_check(self) -> str | None:
        return next(iter(self._unchecked), None)

    @property
    def had_rivals(self) -> bool:
        """Tells whether any candidate has passed its checks."""
        return bool(self._planned)

    def check(self, calls: Calls, operands: TensorOperands) -> Any:
        """Makes the call on stock, and compares the next candidate with it."""
        outcome: tuple[Any, float] | Exception | None = None

        def stock(*given: Any) -> Any:
            nonlocal outcome
            try:
                outcome = timed(lambda: calls.stock(*given))
            except Exception as error:
                outcome = error
                raise
            return outcome[0]

        if (name := self.next_to_check) is not None:
            try:
                with self._ledger.working():
                    self._compare(name, calls.problem, stock, operands)
            except Exception as error:  # Such as no memory for a second result.
                raise_if_interruption(error)
                if error is outcome:  # The call is at fault.
                    outcome = None
                    raise
                self.drop(name)
        if not isinstance(outcome, tuple):
            return calls.stock(*operands)
        self._ledger.charge(-outcome[1])  # That call was the script's own.
        calls.stock_has_run = True
        return outcome[0]

    def _compare(self, name: str, problem: Problem, stock: Kernel, operands: TensorOperands) -> None:
        leader, draws, found = self.operator, family_of(problem.operator).random, list[Checked]()
        entry = PlanEntry(name, 1.0, leader.problem, leader.outputs or (), group_range(leader.problem))
        planned = PlannedKernels([entry], self._machine, lambda message: self.drop(name))
        both_ways = CallChecks(planned, found.append, may_draw=draws).kernel_for(problem, lambda: stock)
        # Beside another thread, the random state cannot be put back.
        if both_ways is None or (draws and not is_only_script_thread()):
            self._miss(name)
            return
        both_ways(*operands)
        if found and found[0].passed and name in self._unchecked:
            self._planned[name], self._seconds[name] = planned, []
            self._arms.append(name)
            self._unchecked.remove(name)
        else:
            self.drop(name)

    def _miss(self, name: str) -> None:
        """Notes a call that the candidate cannot take. With many, the trial would never end."""
        self._misses[name] += 1
        if self._misses[name] >= _MOST_MISSES:
            self.drop(name)

    def drop(self, name: str) -> None:
        for names in (self._unchecked, self._arms):
            if name in names:
                names.remove(name)
        self._planned.pop(name, None)

    def take_turn(self, calls: Calls, operands: TensorOperands) -> Any:
        fewest = min(len(self._seconds[each]) for each in self._arms)
        name = self._order.choice([each for each in self._arms if len(self._seconds[each]) == fewest])
        if name != STOCK and name not in calls.kernels:
            with self._ledger.working():
                calls.kernels[name] = self._planned[name].kernel_for(calls.problem, lambda: calls.stock)
        if (kernel := calls.stock if name == STOCK else calls.kernels[name]) is None:
            self._miss(name)
            return calls.stock(*operands)
        amount = work(calls.problem)
        if self.makes_extra_calls:
            self._time_both_passes(name, with_backward(calls.problem, kernel), operands, amount)
            return calls.stock(*operands)
        if name == STOCK and not calls.stock_has_run and calls.problem.operator in CONVOLUTIONS:
            with self._ledger.working():  # Stock prepares a kernel at each new size, which may come again.
                kernel(*operands)
        with unobserved():
            result, seconds = _own_seconds(kernel, operands)
        calls.stock_has_run |= name == STOCK
        if stock_seconds := self._seconds[STOCK]:
            self._ledger.charge(max(0.0, seconds - max(stock_seconds) * amount) * (name != STOCK))
        if isinstance(kernel, Route) and kernel.bare and _will_have_router():
            seconds = max(seconds - _WRAPPERS_SECONDS, seconds / 2)
        self._note(name, seconds / amount)
        return result

    def _time_both_passes(self, name: str, kernel: Kernel, operands: TensorOperands, amount: int) -> None:
        try:
            with self._ledger.working(), unobserved():
                self._note(name, _own_seconds(kernel, operands)[1] / amount)
        except Exception as error:
            raise_if_interruption(error)
            self._arms = [STOCK]
        finally:
            output_gradient.cache_clear()

    def _note(self, name: str, seconds: float) -> None:
        self._seconds[name].append(seconds)
        rounds = min((len(self._seconds[each]) for each in self._arms), default=0)
        if not rounds or any(len(self._seconds[each]) > rounds for each in self._arms):
            return
        least = {each: min(self._seconds[each]) for each in self._arms}
        # The median, since a kernel's time may depend on the data.
        best = min(median(self._seconds[each]) for each in self._arms)
        if behind := _FAR_BEHIND.get(rounds):
            self._arms = [each for each in self._arms if least[each] <= behind * best]
        elif STOCK in least:
            # One turn may have been held up, so the calls before the trial must have been as slow.
            amount = work(self.operator.problem)
            stock = min(least[STOCK], self.operator.call_seconds / amount)
            if stock > max(_OUT_OF_SIGHT * best, _SLOW_STOCK_SECONDS / amount):
                self._arms.remove(STOCK)

    def decision(self) -> Decision | None:
        """Gives None while the trial goes on. A decision for stock is final only if no candidate came near."""
        most = _MOST_EXTRA_ROUNDS if self.makes_extra_calls else _MOST_ROUNDS
        if self._unchecked or (
            len(self._arms) > 1 and any(len(self._seconds[it]) < most for it in self._arms)
        ):
            return None
        problem = self.operator.problem
        typical = {name: _typical(self._seconds[name]) for name in self._planned if self._seconds[name]}
        if not typical or not self._seconds[STOCK]:
            return Decision(problem)
        stock, best = _typical(self._seconds[STOCK]), min(typical, key=typical.__getitem__)
        if (speedup := stock / typical[best]) < _LEAST_SPEEDUP:
            return Decision(problem, None, speedup < _CLEAR_LOSS)
        entry = replace(self._planned[best].entries[0], speedup=round(speedup, 2))
        return Decision(problem, entry, True, stock * work(problem))


def _own_seconds(kernel: Kernel, operands: TensorOperands) -> tuple[Any, float]:
    """Times a call. On one thread, it leaves out the time that other processes took from it."""
    clock = time.thread_time if torch.get_num_threads() == 1 and _has_thread_clock() else time.perf_counter
    start = clock()
    result = kernel(*operands)
    return result, max(clock() - start, 1e-7)


@functools.cache
def _has_thread_clock() -> bool:
    """Tells whether a thread's own time is fine enough for one call. In some sandboxes it ticks every 10 ms."""
    return sys.platform == "linux" and len({time.thread_time() for _ in range(8)}) > 2


def _typical(seconds: list[float]) -> float:
    """Gives a time a little below the median, since noise only ever adds to it."""
    return sorted(seconds)[(len(seconds) - 1) * 2 // 5]
