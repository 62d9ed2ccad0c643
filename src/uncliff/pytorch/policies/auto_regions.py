"""Chooses the modules that --auto replays, by looking at the stack now and then, and races them in place."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from dataclasses import dataclass, field
from typing import Any, Literal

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
_COSTLY_SHARE, _FAR_COSTLIER = 0.05, 3.0
_QUICK_CALL_SECONDS, _SAMPLED_CALLS = 3e-4, 50  # A trace's guards would eat the gain.
_FEWEST_TURNS, _AMPLE_TURNS, _AMPLE_SECONDS = 4, 30, 0.5
_TURNS_WITHOUT_BACKWARD = 100  # After so many, none is coming.
_LEAST_SPEEDUP = 1.08  # No proof follows, so the margin is wider than a plan's.
_FIRST_KINDS, _PROMISING_SPEEDUP = 2, 1.04
# What a hook adds to a call inside a model, and what hooks may cost in all while they only time calls.
_HOOK_SECONDS, _TIMING_SHARE, _FIRST_TIMING_SECONDS = 50e-6, 0.01, 0.05
_CALL_IMPL, _TRACER = "_call_impl", "torch._dynamo"


# A kind of call is timed on stock until it is due, then takes turns with it, and is served if it wins.
# One that won in an earlier run is known, and is served once it is due.
_Stage = Literal["timed", "in trial", "known", "served", "closed"]


@dataclass
class _Account:
    """Holds what is known of one kind of call."""

    region: Region  # Until it is traced, its `compile_seconds` are an estimate.
    passes: float
    stage: _Stage = "timed"
    is_measured: bool = False  # In this run or an earlier one.
    trial: RegionTrial | None = None
    calls: int = 0
    stock_seconds: float = 0.0  # That all its calls would have taken.
    tracing_seconds: float = 0.0
    sizes: set[tuple[torch.Size, ...]] = field(default_factory=set)
    turns: list[RegionTimed] = field(default_factory=list)
    opened: float = field(default_factory=time.monotonic)

    @property
    def share(self) -> float:
        return self.stock_seconds / max(time.monotonic() - self.opened, 1e-9)

    @property
    def is_waiting(self) -> bool:
        """Tells whether it is yet to be traced, though its calls have taken longer than that would."""
        if self.stage not in ("timed", "known") or self.calls <= 2:
            return False
        return self.stock_seconds >= self.cost_seconds and self.share >= _COSTLY_SHARE

    @property
    def cost_seconds(self) -> float:
        factor = DYNAMIC_FACTOR if len(self.sizes) > 1 and self.stage == "timed" else 1
        return factor * self.region.compile_seconds + IMPORT_SECONDS * (_TRACER not in sys.modules)


class AutoRegions:
    """Begins with blocks that are cheap to trace. As the allowance grows, it tries the modules around them."""

    def __init__(self, ledger: Ledger, cache: DecisionCache) -> None:
        self._ledger, self._cache = ledger, cache
        self._known = {each.region.call: each for each in cache.read_regions()}
        self._accounts: dict[str, _Account] = {}
        self._hooks = contextlib.ExitStack()
        self._hooked: set[str] = set()  # Names of classes, as are the next three.
        self._wanted = {
            it.region.target for it in self._known.values() if _wins(it.region) or it.unspent_seconds
        }
        self._tried = set(self._wanted)
        self._untraceable: set[str] = set()
        self._races_before = 0  # Of operators, as the last trial began. They take turns with regions.
        self._inherited_seconds = 0.0  # Of allowance, from earlier runs.
        self._timing_seconds, self._last_tick = _FIRST_TIMING_SECONDS, time.monotonic()
        self._hook(self._wanted)

    def tick(self) -> None:
        accounts = list(self._accounts.values())
        waiting = [each.cost_seconds for each in accounts if each.is_waiting]
        is_our_turn = self._ledger.races > self._races_before
        is_due = waiting and is_our_turn and _has_room_for_tracer()
        self._ledger.reserved_seconds = min(waiting) if is_due else 0.0
        useless = {each.region.target for each in accounts if each.stage == "closed"}
        useless -= {each.region.target for each in accounts if each.stage != "closed"}
        self._wanted = self._wanted - useless
        if (name := self._outermost_affordable()) and name not in self._tried:
            self._wanted.add(name)
            self._tried.add(name)
        self._hook(self._wanted if self._can_afford_hooks(accounts) else set())

    def _can_afford_hooks(self, accounts: list[_Account]) -> bool:
        """Rations the hooks while no region runs, and assumes that calls went on as before in between."""
        elapsed, self._last_tick = (now := time.monotonic()) - self._last_tick, now
        self._timing_seconds = min(self._timing_seconds + _TIMING_SHARE * elapsed, _FIRST_TIMING_SECONDS)
        for each in accounts if not self._hooked else ():
            each.stock_seconds += (
                elapsed * each.stock_seconds / max(now - elapsed - each.opened, elapsed, 1e-9)
            )
        if any(each.stage in ("in trial", "served") for each in accounts):
            self._timing_seconds = _FIRST_TIMING_SECONDS
        return self._timing_seconds > 0

    def save(self) -> None:
        """Notes for the next run which winners were worth their tracing, and what is left for trials."""
        unspent = round(min(self._ledger.allowance, _LONGEST_TRACE_SECONDS + IMPORT_SECONDS), 1)
        for account in self._accounts.values():
            if account.stage == "timed" and account.is_waiting and unspent > 0 and _has_room_for_tracer():
                self._cache.add_region(RegionDecision(account.region, unspent_seconds=unspent))
            elif account.stage in ("known", "served"):
                region = account.region
                repaid = account.stock_seconds * (1 - 1 / region.speedup) > account.cost_seconds
                if RegionDecision(region, repaid) != self._known.get(region.call):
                    self._cache.add_region(RegionDecision(region, repaid))

    def close(self) -> None:
        self._wanted = set()
        self._hook(set())

    def _hook(self, classes: set[str]) -> None:
        if classes != self._hooked:
            earlier, self._hooks = self._hooks, contextlib.ExitStack()
            if classes:
                handle_calls({name: {"": self._handle} for name in classes}, self._hooks)
            earlier.close()
            self._hooked = classes

    def _outermost_affordable(self) -> str | None:
        """Names the class of the outermost running module that is cheap enough to trace."""
        most = min(max(self._ledger.allowance, _CHEAP_TRACE_SECONDS), _LONGEST_TRACE_SECONDS)
        for module in reversed(running_modules()):
            name = type(module).__qualname__
            may_be_region = not is_layer(module) and can_hook(module) and name not in self._untraceable
            if may_be_region and _tracing_seconds(module) <= most:
                return name
        return None

    def _handle(self, kind: CallKind, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.are_deterministic_algorithms_enabled():
            return forward(module, *args, **kwargs)
        self._timing_seconds -= _HOOK_SECONDS
        account = self._accounts.get(kind.digest) or self._open(kind, module, args, kwargs)
        if account.is_waiting and account.cost_seconds <= self._ledger.allowance:
            self._begin_in_turn(account)
        if account.stage == "in trial":
            self._decide(account)
        if account.stage == "closed":
            return forward(module, *args, **kwargs)
        if account.trial is None:
            return self._metered(account, forward, module, args, kwargs)
        with unobserved():  # A trace's guards cover the thread's dispatch keys.
            if account.stage == "in trial":
                return account.trial(kind, forward, module, args, kwargs)
            result, seconds = account.trial.serve(kind, forward, module, args, kwargs)
        account.stock_seconds += account.passes * seconds * account.region.speedup
        self._ledger.credit(account.passes * seconds * (account.region.speedup - 1))
        return result

    def _open(self, kind: CallKind, module: nn.Module, args: Any, kwargs: Any) -> _Account:
        seconds = _tracing_seconds(module)
        region = Region("module", type(module).__qualname__, "replay", 1.0, kind.digest, False, seconds)
        account = _Account(region, BOTH_PASSES if _trains(module) else 1.0)
        if (known := self._known.get(kind.digest)) and known.unspent_seconds:
            self._ledger.charge(min(0.0, self._inherited_seconds - known.unspent_seconds))
            self._inherited_seconds, known = max(self._inherited_seconds, known.unspent_seconds), None
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        is_out_of_reach = seconds > _LONGEST_TRACE_SECONDS or not all(each.is_cpu for each in tensors)
        if known:
            account.region, account.is_measured = known.region, True
        if is_out_of_reach or (known and not _wins(known.region)):
            account.stage = "closed"
        elif known:
            account.stage = "known"
            if known.repaid:
                self._begin(account, 0.0)
        return self._accounts.setdefault(kind.digest, account)

    def _metered(self, account: _Account, forward: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        result = forward(module, *args, **kwargs)
        account.calls += 1
        account.stock_seconds += account.passes * (time.perf_counter() - start)
        if len(account.sizes) < 2:
            account.sizes.add(tuple(it.shape for it in (*args, *kwargs.values()) if _is_dense(it)))
        if account.calls == _SAMPLED_CALLS and account.stock_seconds < _SAMPLED_CALLS * _QUICK_CALL_SECONDS:
            account.stage = "closed"
        return result

    def _begin_in_turn(self, account: _Account) -> None:
        """Lets far costlier calls go first. Of one class it tries few kinds, unless one of those has gained."""
        accounts = list(self._accounts.values())
        if any(each.is_waiting and each.share > _FAR_COSTLIER * account.share for each in accounts):
            return
        alike = [each for each in accounts if each.region.target == account.region.target]
        tried = [each.region.speedup for each in alike if each.is_measured]
        if account.stage == "timed" and max(tried, default=0.0) < _PROMISING_SPEEDUP:
            if len(tried) >= _FIRST_KINDS:
                account.stage = "closed"
            if len(tried) + sum(each.stage == "in trial" for each in alike) >= _FIRST_KINDS:
                return
        self._begin(account, account.cost_seconds)

    def _begin(self, account: _Account, booked_seconds: float) -> None:
        """Lets its next call be traced. What is booked for that keeps other work from taking the same time."""
        with self._ledger.working():
            # A trace would hold up a request or the other ranks, and a script that compiles has made its choice.
            if may_have_clients() or is_rank() or uses_compiler() or not _has_room_for_tracer():
                account.stage = "closed"
                return
        account.region = replace(account.region, dynamic=account.region.dynamic or len(account.sizes) > 1)

        def note(event: RegionEvent) -> None:
            nonlocal booked_seconds
            if isinstance(event, RegionTraced):
                self._ledger.charge(event.seconds - booked_seconds)
                booked_seconds, account.tracing_seconds = 0.0, account.tracing_seconds + event.seconds
                if event.declined and not account.turns and account.stage == "in trial":
                    self._untraceable.add(account.region.target)
                    self._settle(account, 1.0)
            elif isinstance(event, RegionChecked):
                self._ledger.charge(event.seconds)
                if not event.passed:
                    self._settle(account, 1.0)
            elif not (event.backward and current_observer()):  # It slows stock's many operators most.
                account.turns.append(event)

        self._ledger.charge(booked_seconds)
        self._races_before, self._ledger.reserved_seconds = self._ledger.races, 0.0
        account.trial = RegionTrial([account.region], note)
        account.stage = "served" if account.stage == "known" else "in trial"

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
        account.stage, account.turns = "served" if _wins(account.region) else "closed", []
        account.is_measured = True
        # The parts of a module that cannot be traced must get their turn in the next run too.
        if account.region.target not in self._untraceable:
            with self._ledger.working():
                self._known[account.region.call] = decision = RegionDecision(account.region)
                self._cache.add_region(decision)


def running_modules() -> list[nn.Module]:
    """Gives the modules whose calls this thread is in, innermost first."""
    running = (each.f_locals.get("self") for each in frames() if each.f_code.co_name == _CALL_IMPL)
    return [each for each in running if isinstance(each, nn.Module)]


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
