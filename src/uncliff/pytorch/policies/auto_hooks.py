"""Chooses the operators that --auto hooks: those that prove costly, for as long as their hooks pay."""

from __future__ import annotations

import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Iterable
from ctypes import c_int64
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from uncliff.inprocess.user_code import frames
from uncliff.operators.attention import SCALED_DOT_PRODUCT
from uncliff.operators.lookup import family_of
from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import (
    ATTENTION,
    CONVOLUTIONS,
    DROPOUT_MASK,
    INPUT_GRADIENT,
    RMS_NORM,
    WEIGHT_GRADIENT,
)
from uncliff.operators.products import ACTIVATED_PRODUCT
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.devices.gpus import gpu_of, is_capturing
from uncliff.pytorch.hooks import dispatch, observer, routable, router
from uncliff.pytorch.hooks.dynamo import uses_compiler
from uncliff.pytorch.hooks.schema import Schema
from uncliff.pytorch.recurrent.eligibility import saving_is_hooked
from uncliff.pytorch.tensors import Kernel
from uncliff.race.ledger import Ledger
from uncliff.system.cpu import usable_cpus
from uncliff.system.threads import is_only_script_thread

# Costs that cannot be timed from within, as multiples of `_unit_seconds`. They err on the high side.
_CALL_UNITS = (
    36  # Through a hook or the observer. Between kernels, that takes five times as long as in a loop.
)
_METERING_UNITS = 12
_NEW_SHAPE_UNITS = 150
_GPU_WAIT_UNITS = 40
_INSTALL_UNITS = 120_000
# Of --auto's share, these are the most that observing and hooks may take. Races have the rest.
_OBSERVING_PART, _HOOKS_PART = 1 / 4, 1 / 2
_LEAST_PART = 1 / 32  # For observing, once windows find nothing new.
_COSTLY_SHARE, _COSTLY_SECONDS = 0.015, 0.01
_DEAREST_HOOK = 0.25  # Of the operator's own time.
_FEWEST_OBSERVED_CALLS = 2000  # So that a window covers a slow step whole.
_LONGEST_WINDOW_SECONDS, _PAUSE_FACTOR = 30.0, 4
_REVIEW_SECONDS = 1.0  # The longest that a hook which costs too much can stay.
_TRIALS_SECONDS = 0.3
_SHORTEST_REVIEW_SECONDS = 0.24
_RESERVE_SECONDS = 0.1  # For what new shapes may cost a hook before its first review.
_FIRST_HOOKS_SECONDS = 0.2  # What the first hooks may cost while their problems are sorted out.
_SECONDS_WORTH_A_BUILD = 0.2  # Of the native router, in what hooks have cost.
_USELESS_SECONDS, _USELESS_CALLS = 2.0, 200
# Their time is that of the products inside them, which a hook on the whole would hide from their own hooks.
_MADE_OF_PRODUCTS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_LONGEST_GPU_DELAY_SECONDS = 5e-4
_MOST_GPU_WAITS = 4  # For one operator, between two reviews. In decoding, every token brings new shapes.
_ABOVE_THE_HOOKS = (observer.__name__, "torch._library")
_COMPOSITE_LAYERS: dict[str, Any] = {
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
    RMS_NORM: getattr(torch.nn, "RMSNorm", ()),  # It came with PyTorch 2.4.
}
_RECURRENT_LAYERS = {torch.nn.LSTM.forward.__code__: "lstm", torch.nn.GRU.forward.__code__: "gru"}


@dataclass
class HookUse:
    """Holds what one hook has cost and brought since the last review."""

    cost_seconds: float = 0.0
    saved_seconds: float = 0.0
    saved_nanoseconds: c_int64 = field(default_factory=c_int64)  # Routes add to it, with no Python.
    useful: bool = False  # It has paid for itself, or has timed a call that may get a faster kernel.
    refused: bool = False  # It costs too much and could not be removed, so it is to do no more work.
    last_useful: float = field(default_factory=lambda: time.monotonic())
    useless_calls: int = 0
    gpu_waits: int = 0


@dataclass
class _Window:
    """A stretch in which every operator is timed."""

    start: float
    calls: int = 0
    cost_seconds: float = 0.0
    last_return: float = 0.0
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    hooked: set[str] = field(default_factory=set)
    recurrent_call: FrameType | None = None


class AutoHooks:
    """Observes in short windows that grow rarer, hooks what they find costly, and charges for both."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._unit = _unit_seconds()
        self._usage: dict[str, HookUse] = {}
        self._window: _Window | None = None
        self._window_seconds = 1.0
        self._last_window_end = self._next_window = self._last_review = time.monotonic()
        self._can_observe = True
        self._observing_part = _OBSERVING_PART
        self._too_dear = False
        self._heavy_had_router: bool | None = None
        self._grace_seconds = self._total_seconds = 0.0
        self._ever_hooked: set[str] = set()
        self._gpu_delay = _LONGEST_GPU_DELAY_SECONDS  # What a wait adds to a call: the quickest call's time.

    def hook(self, operators: Iterable[str]) -> None:
        for name in map(_hook_name, operators):
            dispatch.hook_operators([name])
            if name not in self._usage or self._usage[name].refused:
                self._usage.setdefault(name, HookUse()).refused = False
                dispatch.forget_routes()  # A hook that was already there has been sending its calls to stock.

    def hook_heavy(self) -> None:
        """Hooks the operators that are costly in most models: once, and again when the router has been built."""
        if self._heavy_had_router is not (has_router := router.is_loaded()):
            self._heavy_had_router = has_router
            self.hook_likely({*routable.HEAVY_OPERATORS, ACTIVATED_PRODUCT}.difference(COMPOSITE_OPERATORS))

    def hook_likely(self, operators: set[str]) -> None:
        """Hooks operators without waiting for a window to show that they are costly."""
        self._grace_seconds = _FIRST_HOOKS_SECONDS
        # A hook that cannot be removed costs little only in the router, or beside a convolution.
        self.hook(
            operators if is_only_script_thread() or router.is_loaded() else operators & set(CONVOLUTIONS)
        )

    def hook_layers(self, running: list[torch.nn.Module]) -> None:
        """Hooks the composite operator of a layer that a tick has found at work, and so is likely to be costly."""
        names = {name for name, kind in _COMPOSITE_LAYERS.items() for it in running if isinstance(it, kind)}
        if not uses_compiler():
            self.hook(names - self._usage.keys())

    @property
    def has_found_work(self) -> bool:
        return bool(self._ever_hooked)

    def usage_of(self, operator: str) -> HookUse | None:
        """Returns None for an operator that only a plan has hooked."""
        return self._usage.get(_hook_name(operator))

    def charge_new_shape(self, usage: HookUse, timed_seconds: float) -> None:
        usage.cost_seconds += timed_seconds + _NEW_SHAPE_UNITS * self._unit

    def charge_metering(self, usage: HookUse) -> None:
        usage.cost_seconds += _METERING_UNITS * self._unit

    def may_wait_for_gpu(self, usage: HookUse) -> bool:
        """Tells whether one more call may be timed, and if so charges for its wait."""
        if usage.gpu_waits >= _MOST_GPU_WAITS:
            return False
        usage.gpu_waits += 1
        usage.cost_seconds += _GPU_WAIT_UNITS * self._unit + self._gpu_delay
        return True

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._last_review >= _SHORTEST_REVIEW_SECONDS:
            self._review(now)
        if self._can_observe and uses_compiler():  # Each window would make it compile again.
            self._stop_observing()
        elif window := self._window:
            observer.observe_this_thread()
            self._hook_costly(window, now)
            if window.calls >= _FEWEST_OBSERVED_CALLS and now - window.start >= self._window_seconds:
                self.close_window()
        elif self._can_observe and now >= self._next_window and self._can_afford_window():
            self._window = _Window(now)
            if not observer.observe(self._observe):
                self._stop_observing()

    def build_router(self, *, has_ended: bool) -> None:
        """Has the router built once hooks have cost enough: on a spare CPU, or else after the script."""
        if self._total_seconds < _SECONDS_WORTH_A_BUILD or router.is_loaded():
            return
        if has_ended:
            router.build_in_background()
        # Even at the lowest priority, a compiler can make two spinning threads share one core.
        elif torch.get_num_threads() < usable_cpus() and not _may_be_dispatching():
            dispatch.allow_build()
            dispatch.consider_build()

    def close_window(self) -> None:
        if observer.current_observer() == self._observe:
            observer.observe(None)
        window, self._window, now = self._window, None, time.monotonic()
        if window:
            self._hook_costly(window, now)
            is_news = not window.hooked <= self._ever_hooked
            self._ever_hooked |= window.hooked
            self._observing_part = _OBSERVING_PART if is_news else max(self._observing_part / 2, _LEAST_PART)
            self._last_window_end, self._next_window = now, now + _PAUSE_FACTOR * self._window_seconds
            self._window_seconds = min(2 * self._window_seconds, _LONGEST_WINDOW_SECONDS)

    def close(self) -> None:
        self.close_window()
        for name in list(self._usage):
            self._unhook(name)

    def _can_afford_window(self) -> bool:
        if self._ever_hooked:
            spare = self._ledger.allowance
        else:  # Trials that are waiting come first.
            install = 0.0 if observer.is_installed() else _INSTALL_UNITS * self._unit
            spare = (
                self._ledger.allowance_with_loan - install - _TRIALS_SECONDS * bool(self._ledger.loan_seconds)
            )
        return observer.current_observer() is None and spare > _RESERVE_SECONDS

    def _stop_observing(self) -> None:
        self.close_window()
        self._can_observe = False
        self.hook_heavy()

    def _observe(
        self,
        schema: Schema,
        stock: Kernel,
        device_type: str | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        window, cost = self._window, _CALL_UNITS * self._unit
        if window is None:
            return stock(*args, **kwargs)
        on_gpu = device_type is not None and gpu_of(device_type) is not None
        start = time.monotonic()
        if on_gpu and not is_capturing():
            tensors = (each for each in schema.operands(args, kwargs) if isinstance(each, torch.Tensor))
            device = next((str(each.device) for each in tensors if not each.is_cpu), "cpu")
            result, seconds = timed_on(lambda: stock(*args, **kwargs), device)
            self._gpu_delay = delay = min(self._gpu_delay, seconds)
            seconds -= delay
            # Without the wait, the host's work since the last call would have overlapped the GPU's.
            cost += _GPU_WAIT_UNITS * self._unit + delay + min(seconds, start - window.last_return)
        else:
            result = stock(*args, **kwargs)
            seconds = time.monotonic() - start
        if device_type is not None:
            _count(window, schema.name, seconds, on_gpu)
        window.calls += 1
        window.cost_seconds += cost
        window.last_return = now = time.monotonic()
        self._ledger.charge(cost)
        most = self._observing_part * self._ledger.share * (now - self._last_window_end)
        if window.cost_seconds > most or self._ledger.allowance_with_loan <= 0:
            with self._ledger.working():
                self.close_window()
        return result

    def _hook_costly(self, window: _Window, now: float) -> None:
        if self._ledger.allowance_with_loan < _RESERVE_SECONDS:
            return
        elapsed = now - window.start
        lasting = _HOOKS_PART * self._ledger.share * elapsed
        # A hook that can be removed may cost more for a while: a winner would repay it.
        passing = self._ledger.allowance_with_loan / _REVIEW_SECONDS * elapsed
        for name, seconds in sorted(window.seconds.copy().items(), key=lambda pair: -pair[1]):
            if seconds < max(_COSTLY_SHARE * elapsed, _COSTLY_SECONDS):
                break
            # In the router, a call costs next to nothing once it is settled.
            cost = window.counts[name] * (_METERING_UNITS if router.is_loaded() else _CALL_UNITS) * self._unit
            affordable = cost <= lasting or (cost <= passing and _can_unhook(name))
            can_race = routable.is_known(_hook_name(name)) and (
                name == DROPOUT_MASK or not family_of(name).random
            )
            if affordable and can_race and name not in _MADE_OF_PRODUCTS and cost <= _DEAREST_HOOK * seconds:
                lasting, passing = lasting - cost, passing - cost
                self.hook({name} - window.hooked)  # Once, so that a review has the last word.
                window.hooked.add(name)

    def _review(self, now: float) -> None:
        """Charges what the hooks have cost, and removes those that are too dear or of no use."""
        net_seconds: dict[str, float] = {}
        for name, usage in self._usage.copy().items():
            calls = dispatch.take_call_count(name)
            saved, usage.saved_nanoseconds.value = usage.saved_nanoseconds.value, 0
            cost = calls * _CALL_UNITS * self._unit + usage.cost_seconds
            net = cost - usage.saved_seconds - saved / 1e9
            self._total_seconds += cost
            usage.useful |= saved / 1e9 > cost
            net_seconds[name] = max(0.0, net)
            self._ledger.credit(max(0.0, -net))
            usage.useless_calls = 0 if usage.useful else usage.useless_calls + calls
            usage.last_useful = now if usage.useful else usage.last_useful
            usage.cost_seconds, usage.saved_seconds, usage.useful, usage.gpu_waits = 0.0, 0.0, False, 0
            if usage.useless_calls > _USELESS_CALLS and now - usage.last_useful > _USELESS_SECONDS:
                self._unhook(name)
        total = sum(net_seconds.values())
        self._ledger.charge(total)
        excess = total - _HOOKS_PART * self._ledger.share * (now - self._last_review)
        forgiven = min(max(excess, 0.0), self._grace_seconds)
        excess, self._grace_seconds = excess - forgiven, self._grace_seconds - forgiven
        self.build_router(has_ended=False)
        # Twice in a row while there is time, since a kernel's first use costs more than its later ones.
        was_too_dear, self._too_dear, self._last_review = self._too_dear, excess > 0, now
        for name in sorted(net_seconds, key=net_seconds.__getitem__, reverse=True):
            if excess > 0 and (was_too_dear or self._ledger.allowance_with_loan < _RESERVE_SECONDS):
                excess -= net_seconds[name]
                self._unhook(name)

    def _unhook(self, name: str) -> None:
        if _can_unhook(name) and not _may_be_dispatching():
            dispatch.unhook_operator(name)
            self._usage.pop(name, None)
        elif usage := self._usage.get(name):
            usage.refused = True


def _count(window: _Window, name: str, seconds: float, on_gpu: bool) -> None:
    """Adds a call to its operator's total, and to that of the layer or attention that it is part of."""
    window.seconds[name] += seconds
    window.counts[name] += 1
    caller: FrameType | None = sys._getframe()
    while caller and caller.f_globals.get("__name__", "").startswith("uncliff."):
        caller = caller.f_back
    if layer := _RECURRENT_LAYERS.get(caller.f_code) if caller else None:
        window.seconds[layer] += seconds
        window.counts[layer] += caller is not window.recurrent_call
    elif on_gpu and (name == "_safe_softmax" or family_of(name) is SCALED_DOT_PRODUCT):
        window.seconds[ATTENTION] += seconds
        window.counts[ATTENTION] += 1
    window.recurrent_call = caller if layer else None


def _can_unhook(operator: str) -> bool:
    return operator not in COMPOSITE_OPERATORS and is_only_script_thread()


def _may_be_dispatching() -> bool:
    """Tells whether a call may be on its way down to a hook. PyTorch would fail it, were the hook gone."""
    modules = (each.f_globals.get("__name__", "") for each in frames())
    return any(str(each).startswith(_ABOVE_THE_HOOKS) for each in modules) or saving_is_hooked()


def _hook_name(operator: str) -> str:
    """Gives one name to the two gradients of a convolution, which share a hook."""
    return INPUT_GRADIENT if operator in (WEIGHT_GRADIENT, "convolution_backward") else operator


def _unit_seconds() -> float:
    """Times a little Python of the kind that a hook runs, one or two microseconds' worth."""
    arguments = (1, [2, 3], 0.5, None)
    return min(timeit.repeat(lambda: routable.call_key(arguments), number=50, repeat=5)) / 50
