"""Proves a plan inside a server, by replaying recorded requests both ways while it is idle."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_flatten

from uncliff.errors import say, tolerate
from uncliff.inprocess.events import Checked, RegionEvent, RegionTimed
from uncliff.inprocess.server_exchange import RegionsRaced, Replayed
from uncliff.model.plan import Plan, Region
from uncliff.model.report import Round
from uncliff.operators.problem import Problem
from uncliff.pytorch.capture.checking import CallChecks, relative_difference
from uncliff.pytorch.devices.gpus import gpus_in_use
from uncliff.pytorch.hooks import dispatch
from uncliff.pytorch.hooks.dynamo import uses_compiler
from uncliff.pytorch.kernels.cpu import pool
from uncliff.pytorch.policies.activation import activate_policy
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.regions.calls import CallKind
from uncliff.pytorch.regions.modules import Handler, handle_regions
from uncliff.pytorch.regions.runner import Runner
from uncliff.pytorch.regions.tracing import Forward
from uncliff.pytorch.regions.trials import RegionTrial
from uncliff.pytorch.serving.new_sizes import RequestsAtNewSizes
from uncliff.pytorch.serving.requests import ServedRequest, copied
from uncliff.pytorch.serving.side_effects import SideEffect, no_side_effects, stand_in
from uncliff.pytorch.tensors import Kernel
from uncliff.race.statistics import is_decided, sequential_speedup
from uncliff.system.usage import resident_bytes

_REGION_TURNS = 24  # Requests.
_MOST_PAIRS = 200
_FEWEST_PAIRS = 6
_VAGUE_INTERVAL = 1.25
_LARGEST_TAPE_ERROR = 0.01
_AMPLE_SECONDS = 20.0  # Of timed replays.

_Pairing = Callable[[ServedRequest], tuple[ServedRequest, ServedRequest] | None]
_Result = TypeVar("_Result")


class Abandoned(BaseException):
    """Ends a replay, because a request has come."""


class Replayer:
    """Replays kept requests. Meanwhile every other thread stays on stock's kernels and modules.

    `when_idle` calls a function in a pause between requests, and again if a request cut it short.
    `give_way` raises Abandoned if one has come.
    """

    def __init__(
        self,
        requests: list[ServedRequest],
        when_idle: Callable[[Callable[[], Any]], Any],
        give_way: Callable[[], None] = lambda: None,
    ) -> None:
        self._recorded, self._when_idle, self._give_way = requests, when_idle, give_way
        self._requests = [each for each in requests if each.kept and not each.obstacle]
        self._models: dict[int, tuple[torch.nn.Module, list[Tensor]]] = {}
        self._thread = threading.get_ident()
        self._runners: dict[tuple[str, str], Runner] = {}  # By target and kind of call.
        self._by_tape = self._on_stock = False
        self._policy: dispatch.Policy | None = None
        self._composites: dict[Problem, Kernel] = {}

    def race_regions(self, plan: Plan) -> RegionsRaced:
        """Lets the regions take turns with stock's modules, both on the plan's kernels."""
        raced, earlier_bytes = RegionsRaced([]), resident_bytes()
        if isinstance(self._baseline, str) or self._by_tape:  # A tape calls no module.
            return raced
        events: list[RegionEvent] = []
        trials = {each: RegionTrial([each], events.append) for each in plan.module_regions}

        def take_turn(request: ServedRequest) -> None:
            raced.events.extend(each for each in events if not isinstance(each, RegionTimed))
            events.clear()  # Any times are of an attempt that a request disturbed.
            self._call(request)

        with self._set_up(plan) as undo:
            self._use(PlannedKernels(plan.entries, plan.machine, say), plan, undo)
            handle_regions({it: self._in_this_thread(trial) for it, trial in trials.items()}, undo)
            for request in itertools.islice(itertools.cycle(self._requests), _REGION_TURNS):
                self._idly(take_turn, request)
                raced.events.extend(events)
                events.clear()
        for region, trial in trials.items():
            self._runners[region.target, region.call] = runner = trial.runners[region]
            runner.stop_tracing()  # A request would wait for it.
        return replace(raced, added_bytes=resident_bytes() - earlier_bytes)

    def runners_of(self, plan: Plan) -> dict[Region, Handler]:
        return {each: self._runners[each.target, each.call] for each in plan.module_regions}

    def prove(self, plan: Plan) -> Replayed:
        if isinstance(outputs := self._baseline, str):
            return Replayed(outputs)
        with self._set_up(plan) as undo:
            entries, failed = plan.entries, list[int]()
            while True:  # Another entry may reach the calls of one that goes.
                checks = self._check_calls(replace(plan, entries=entries))
                if not (wrong := {plan.entries.index(entries[it.entry]) for it in checks if not it.passed}):
                    break
                failed = sorted({*failed, *wrong})
                entries = [entry for number, entry in enumerate(plan.entries) if number not in failed]
                if not entries and not plan.regions:
                    return Replayed(failed_entries=failed)
            self._use(PlannedKernels(entries, plan.machine, say), plan, undo)
            runners = self.runners_of(plan)
            handle_regions({it: self._in_this_thread(each) for it, each in runners.items()}, undo)
            differences = [
                relative_difference(self._idly(self._call, request)[0], stock)
                for request, stock in zip(self._requests, outputs, strict=True)
                if stock
            ]
            at_new_sizes = None if self._by_tape else self._at_new_sizes()
            times = at_new_sizes or self._take_turns(lambda request: (request, request))
        of_calls = [each.difference or 0.0 for each in checks]
        worst = max(differences or of_calls, default=0.0)
        difference = worst if math.isfinite(worst) else None
        return Replayed(
            None,
            failed,
            times.stock_seconds,
            times.plan_seconds,
            len(outputs),
            difference,
            not differences,
            bool(at_new_sizes),
            by_tape=self._by_tape,
        )

    @functools.cached_property
    def _baseline(self) -> list[tuple[Tensor, ...]] | str:
        """Gives each request's outputs on stock, or why the requests cannot be replayed."""
        if uses_compiler():
            return "it uses torch.compile, which a replay would make compile again"
        try:
            return self._stock_outputs()
        except SideEffect as effect:
            return str(effect)

    def _stock_outputs(self) -> list[tuple[Tensor, ...]]:
        """Calls the models again if that can leave no trace, and otherwise plays the tapes of their operators."""
        with contextlib.suppress(SideEffect), tolerate(Exception):  # The model may not let itself be copied.
            if self._requests:
                return [self._idly(self._guarded, each) for each in self._requests]
        self._by_tape, self._models = True, {}
        obstacles = [
            [tape.obstacle for tape in each.tapes.values() if tape.obstacle] for each in self._recorded
        ]
        self._requests = [
            it for it, own in zip(self._recorded, obstacles, strict=True) if it.tapes and not own
        ]
        if not self._requests:
            raise SideEffect(next(itertools.chain(*obstacles), "no request ended"))
        outputs = [self._idly(self._call, each)[0] for each in self._requests]
        for request, replayed in zip(self._requests, outputs, strict=True):
            live = tuple(each for tape in request.tapes.values() for each in tape.live_outputs)
            if relative_difference(tuple(each.cpu() for each in replayed), live) > _LARGEST_TAPE_ERROR:
                raise SideEffect(
                    "its model computes outside PyTorch's operators, or its weights have changed"
                )
        return outputs

    @contextlib.contextmanager
    def _set_up(self, plan: Plan) -> Iterator[contextlib.ExitStack]:
        with dispatch.only_this_thread(), contextlib.ExitStack() as undo:
            if plan.settings.keep_freed_memory:
                pool.pool_memory(undo)
            yield undo

    def _use(self, policy: dispatch.Policy, plan: Plan, undo: contextlib.ExitStack) -> None:
        operators = {entry.problem.operator for entry in plan.entries}
        self._policy, self._composites = policy, {}
        self._when_idle(lambda: activate_policy(policy, operators, undo))

    def _in_this_thread(self, handler: Handler) -> Handler:
        def handle(kind: CallKind, forward: Forward, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            if self._on_stock or threading.get_ident() != self._thread:
                return forward(module, *args, **kwargs)
            return handler(kind, forward, module, args, kwargs)

        return handle

    @contextlib.contextmanager
    def _stock_turn(self) -> Iterator[None]:
        self._on_stock = True
        dispatch.pause(True)
        try:
            with pool.paused():
                yield
        finally:
            self._on_stock = False
            dispatch.pause(False)

    def _idly(self, function: Callable[[ServedRequest], _Result], request: ServedRequest) -> _Result:
        result: _Result = self._when_idle(lambda: function(request))
        return result

    def _guarded(self, request: ServedRequest) -> tuple[Tensor, ...]:
        for call in request.kept:
            if id(call.module) not in self._models:
                self._models[id(call.module)] = stand_in(call.module)
        with no_side_effects([tensor for _, shared in self._models.values() for tensor in shared]):
            return self._call(request)[0]

    def _check_calls(self, plan: Plan) -> list[Checked]:
        checks: list[Checked] = []
        policy = CallChecks(PlannedKernels(plan.entries, plan.machine, say), checks.append, may_draw=False)
        with contextlib.ExitStack() as undo:
            self._use(policy, plan, undo)
            for request in self._requests:
                self._idly(self._call, request)
        return checks

    def _at_new_sizes(self) -> Round | None:
        with tolerate(Exception):  # The model may not take such a length.
            times = self._take_turns(RequestsAtNewSizes(self._requests).pair_from)
            return times if len(times.stock_seconds) >= _FEWEST_PAIRS else None
        return None

    def _take_turns(self, pair_from: _Pairing) -> Round:
        times = Round([], [])
        for request in itertools.islice(itertools.cycle(self._requests), _MOST_PAIRS):
            timed = functools.partial(self._pair, pair_from=pair_from, number=len(times.stock_seconds))
            if (seconds := self._idly(timed, request)) is None:
                continue
            times.stock_seconds.append(seconds[0])
            times.plan_seconds.append(seconds[1])
            count = len(times.stock_seconds)
            if count % 2 == 0 and count >= max(_FEWEST_PAIRS, len(self._requests)) and _is_enough(times):
                break
        return times

    def _pair(
        self, request: ServedRequest, *, pair_from: _Pairing, number: int
    ) -> tuple[float, float] | None:
        """Times stock and the plan, which take turns to go first."""
        if (pair := pair_from(request)) is None:
            return None
        seconds = {}
        for is_stock, each in zip((number % 2 == 1, number % 2 == 0), pair, strict=True):
            with self._stock_turn() if is_stock else contextlib.nullcontext():
                seconds[is_stock] = self._call(each)[1]
        return seconds[True], seconds[False]

    def _call(self, request: ServedRequest) -> tuple[tuple[Tensor, ...], float]:
        """Gives the request's outputs and its time. Tokens are left out, since a near tie may flip them."""
        if self._by_tape:
            return self._play(request)
        outputs, seconds = [], 0.0
        for call in request.kept:
            with call.modes():
                args, kwargs = copied(call.inputs)
                start = _now()
                output = call.function(self._models[id(call.module)][0], *args, **kwargs)
                seconds += _now() - start
            leaves = (each for each in tree_flatten(output)[0] if isinstance(each, Tensor))
            outputs += [each.detach() for each in leaves if each.is_floating_point()]
        return tuple(outputs), seconds

    def _play(self, request: ServedRequest) -> tuple[tuple[Tensor, ...], float]:
        def route(problem: Problem, stock: Kernel) -> Kernel:
            if self._on_stock or self._policy is None:
                return stock
            if (known := self._composites.get(problem)) is None:
                known = self._composites[problem] = self._policy.kernel_for(problem, lambda: stock) or stock
            return known

        outputs, seconds = [], 0.0
        with torch.inference_mode():
            for tape in request.tapes.values():
                play = tape.prepared(route, self._give_way)
                start = _now()
                outputs += play()
                seconds += tape.repeats * (_now() - start)
        return tuple(outputs), seconds


def _is_enough(times: Round) -> bool:
    speedup = sequential_speedup([times], separate_processes=False)
    seconds = sum(times.stock_seconds + times.plan_seconds)
    is_vague = speedup.high > _VAGUE_INTERVAL * speedup.low and seconds < _AMPLE_SECONDS / 4
    return seconds > _AMPLE_SECONDS or (is_decided(speedup) and not is_vague)


def _now() -> float:
    for gpu in gpus_in_use():
        gpu.wait()
    return time.perf_counter()
