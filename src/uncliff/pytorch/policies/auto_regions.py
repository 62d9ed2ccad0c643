"""Chooses the modules that --auto replays, by looking at the stack now and then, and races them in place."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from uncliff.inprocess.events import RegionChecked, RegionEvent, RegionTimed, RegionTraced
from uncliff.inprocess.user_code import frames
from uncliff.model.plan import BOTH_PASSES, Region, RegionDecision
from uncliff.model.tracing_cost import (
    DYNAMIC_FACTOR,
    IMPORT_SECONDS,
    OPERATORS_A_MODULE,
    has_room_for_tracer,
    seconds_to_trace,
)
from uncliff.pytorch.hooks.dynamo import uses_compiler
from uncliff.pytorch.hooks.observer import current_observer, unobserved
from uncliff.pytorch.policies.auto_races import is_rank, may_have_clients
from uncliff.pytorch.regions.calls import CallKind, is_layer
from uncliff.pytorch.regions.modules import can_hook, handle_calls
from uncliff.pytorch.regions.tracing import Forward
from uncliff.pytorch.regions.trials import RegionTrial
from uncliff.race.ledger import Ledger
from uncliff.race.timer import typical_seconds
from uncliff.system.decision_cache import DecisionCache
from uncliff.system.usage import process_usage

_MOST_COUNTED_MODULES = 1000
_CHEAP_TRACE_SECONDS, _LONGEST_TRACE_SECONDS = 2.5, 8.0
_COSTLY_SHARE, _COSTLY_SECONDS = 0.02, 0.1
_QUICK_CALL_SECONDS, _SAMPLED_CALLS = 3e-4, 50  # A trace's guards would eat the gain.
_FEWEST_TURNS, _AMPLE_TURNS, _AMPLE_SECONDS = 4, 30, 0.5
_TURNS_WITHOUT_BACKWARD = 100  # After so many, none is coming.
_LEAST_SPEEDUP = 1.08  # No proof follows, so the margin is wider than a plan's.
_CALL_IMPL, _TRACER = "_call_impl", "torch._dynamo"


@dataclass
class _Account:
    """Holds what is known of one kind of call."""

    region: Region  # Until it is traced, its `compile_seconds` are an estimate.
    passes: float
    is_decided: bool = False
    starts_at_once: bool = False  # The last run repaid its tracing.
    is_closed: bool = False
    trial: RegionTrial | None = None
    calls: int = 0
    stock_seconds: float = 0.0  # That all its calls would have taken.
    tracing_seconds: float = 0.0
    sizes: set[tuple[torch.Size, ...]] = field(default_factory=set)
    turns: list[RegionTimed] = field(default_factory=list)
    opened: float = field(default_factory=time.monotonic)

    @property
    def is_costly(self) -> bool:
        least = max(_COSTLY_SECONDS, _COSTLY_SHARE * (time.monotonic() - self.opened))
        return not self.is_closed and self.calls > 2 and self.stock_seconds >= least

    @property
    def cost_seconds(self) -> float:
        factor = DYNAMIC_FACTOR if len(self.sizes) > 1 and not self.is_decided else 1
        return factor * self.region.compile_seconds + IMPORT_SECONDS * (_TRACER not in sys.modules)


class AutoRegions:
    """Begins with blocks that are cheap to trace. As the allowance grows, it tries the modules around them."""

    def __init__(self, ledger: Ledger, cache: DecisionCache) -> None:
        self._ledger, self._cache = ledger, cache
        self._known = {each.region.call: each for each in cache.read_regions()}
        self._accounts: dict[str, _Account] = {}
        self._hooks = contextlib.ExitStack()
        self._hooked: set[str] = set()  # Names of classes, as are the next two.
        self._tried: set[str] = set()
        self._untraceable: set[str] = set()
        self._races_before = 0  # Of operators, as the last trial began. They take turns with regions.
        self._hook({each.region.target for each in self._known.values() if _wins(each.region)})

    def tick(self) -> None:
        accounts = list(self._accounts.values())
        waiting = [each.cost_seconds for each in accounts if each.is_costly and not each.trial]
        is_our_turn = self._ledger.races > self._races_before
        is_due = waiting and is_our_turn and _has_room_for_tracer()
        self._ledger.reserved_seconds = min(waiting) if is_due else 0.0
        useless = {each.region.target for each in accounts if each.is_closed}
        useless -= {each.region.target for each in accounts if not each.is_closed}
        self._hook((self._hooked - useless) | set(itertools.islice(self._new_classes(), 1)))

    def save(self) -> None:
        """Notes for the next run which winners were worth their tracing in this one."""
        for account in self._accounts.values():
            if account.is_decided and _wins(region := account.region) and not account.is_closed:
                repaid = account.stock_seconds * (1 - 1 / region.speedup) > account.cost_seconds
                if RegionDecision(region, repaid) != self._known.get(region.call):
                    self._cache.add_region(RegionDecision(region, repaid))

    def close(self) -> None:
        self._hook(set())

    def _hook(self, classes: set[str]) -> None:
        if classes != self._hooked:
            earlier, self._hooks = self._hooks, contextlib.ExitStack()
            if classes:
                handle_calls({name: {"": self._handle} for name in classes}, self._hooks)
            earlier.close()
            self._hooked = classes
            self._tried |= classes

    def _new_classes(self) -> Iterator[str]:
        """Gives the outermost of the running modules that is cheap enough, unless its class has had its chance."""
        most = min(max(self._ledger.allowance, _CHEAP_TRACE_SECONDS), _LONGEST_TRACE_SECONDS)
        running = [each.f_locals.get("self") for each in frames() if each.f_code.co_name == _CALL_IMPL]
        for module in reversed(running):
            if not isinstance(module, nn.Module) or is_layer(module) or not can_hook(module):
                continue
            name = type(module).__qualname__
            if name not in self._untraceable and _tracing_seconds(module) <= most:
                yield from {name} - self._tried
                return

    def _handle(self, kind: CallKind, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        account = self._accounts.get(kind.digest) or self._open(kind, module, args, kwargs)
        if account.is_closed or torch.are_deterministic_algorithms_enabled():
            return forward(module, *args, **kwargs)
        call = (kind, forward, module, args, kwargs)
        if account.trial is None and self._is_due(account):
            self._begin(account)
        if account.trial and not account.is_decided:
            self._decide(account)
        if account.trial is None or account.is_closed:
            return self._metered(account, *call[1:])
        if account.is_decided:
            return self._served(account, account.trial, call)
        with unobserved():
            return account.trial(*call)

    def _open(self, kind: CallKind, module: nn.Module, args: Any, kwargs: Any) -> _Account:
        seconds = _tracing_seconds(module)
        region = Region("module", type(module).__qualname__, "replay", 1.0, kind.digest, False, seconds)
        account = _Account(region, BOTH_PASSES if _trains(module) else 1.0)
        if known := self._known.get(kind.digest):
            account.region, account.is_decided, account.starts_at_once = known.region, True, known.repaid
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        is_out_of_reach = seconds > _LONGEST_TRACE_SECONDS or not all(each.is_cpu for each in tensors)
        account.is_closed = is_out_of_reach or (account.is_decided and not _wins(account.region))
        return self._accounts.setdefault(kind.digest, account)

    def _metered(self, account: _Account, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        result = forward(module, *args, **kwargs)
        account.calls += 1
        account.stock_seconds += account.passes * (time.perf_counter() - start)
        if len(account.sizes) < 2:
            account.sizes.add(tuple(it.shape for it in (*args, *kwargs.values()) if _is_dense(it)))
        if account.calls == _SAMPLED_CALLS:
            account.is_closed |= account.stock_seconds < _SAMPLED_CALLS * _QUICK_CALL_SECONDS
        return result

    def _is_due(self, account: _Account) -> bool:
        is_affordable = account.is_costly and account.cost_seconds <= self._ledger.allowance
        return is_affordable or account.starts_at_once

    def _begin(self, account: _Account) -> None:
        with self._ledger.working():
            # A trace would hold up a request or the other ranks, and a script that compiles has made its choice.
            is_barred = may_have_clients() or is_rank() or uses_compiler()
            account.is_closed = is_barred or not _has_room_for_tracer()
        if account.is_closed:
            return
        account.region = replace(account.region, dynamic=account.region.dynamic or len(account.sizes) > 1)
        booked = 0.0 if account.starts_at_once else account.cost_seconds

        def note(event: RegionEvent) -> None:
            nonlocal booked
            if isinstance(event, RegionTraced):
                self._ledger.charge(event.seconds - booked)
                booked, account.tracing_seconds = 0.0, account.tracing_seconds + event.seconds
                if event.declined and not account.turns and not account.is_decided:
                    self._untraceable.add(account.region.target)
                    self._settle(account, 1.0)
            elif isinstance(event, RegionChecked):
                self._ledger.charge(event.seconds)
                if not event.passed:
                    self._settle(account, 1.0)
            elif not (event.backward and current_observer()):  # It slows stock's many operators most.
                account.turns.append(event)

        self._ledger.charge(booked)
        self._races_before, self._ledger.reserved_seconds = self._ledger.races, 0.0
        account.trial = RegionTrial([account.region], note)

    def _decide(self, account: _Account) -> None:
        stock, ours = ([it for it in account.turns if it.strategy == arm] for arm in (None, "replay"))
        forward, backward = (
            min(sum(it.backward == is_backward for it in arm) for arm in (stock, ours))
            for is_backward in (False, True)
        )
        is_ample = forward >= _AMPLE_TURNS or sum(each.seconds for each in account.turns) > _AMPLE_SECONDS
        has_both = account.passes == 1 or backward >= _FEWEST_TURNS
        if forward >= _TURNS_WITHOUT_BACKWARD and not has_both:
            stock, ours = ([it for it in arm if not it.backward] for arm in (stock, ours))
        elif forward < _FEWEST_TURNS or not (is_ample and has_both):
            return
        self._settle(account, typical_seconds(stock) / typical_seconds(ours))

    def _settle(self, account: _Account, speedup: float) -> None:
        seconds = round(account.tracing_seconds, 1)
        account.region = replace(account.region, speedup=round(speedup, 2), compile_seconds=seconds)
        account.is_decided, account.is_closed, account.turns = True, not _wins(account.region), []
        # The parts of a module that cannot be traced must get their turn in the next run too.
        if account.region.target not in self._untraceable:
            with self._ledger.working():
                self._known[account.region.call] = decision = RegionDecision(account.region)
                self._cache.add_region(decision)

    def _served(self, account: _Account, trial: RegionTrial, call: tuple[Any, ...]) -> Any:
        ((region, runner),) = trial.runners.items()
        with unobserved():  # A trace's guards cover the thread's dispatch keys.
            found = runner.find(*call)
            passes = found and trial.passes(region, *found)
        if not (found and passes):
            return call[1](call[2], *call[3], **call[4])
        start = time.perf_counter()
        result = runner.run(call[0], *found)
        seconds, speedup = account.passes * (time.perf_counter() - start), account.region.speedup
        account.stock_seconds += seconds * speedup
        self._ledger.credit(seconds * (speedup - 1))
        return result


def _wins(region: Region) -> bool:
    return region.speedup >= _LEAST_SPEEDUP


def _has_room_for_tracer() -> bool:
    return has_room_for_tracer(process_usage().peak_memory_bytes, is_loaded=_TRACER in sys.modules)


def _trains(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in nn.Module.parameters(module))


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested


def _tracing_seconds(module: nn.Module) -> float:
    parts = itertools.islice(nn.Module.modules(module), _MOST_COUNTED_MODULES)
    operators = OPERATORS_A_MODULE * sum(1 for _ in parts)
    return seconds_to_trace(operators, trains=torch.is_grad_enabled(), dynamic=False)
