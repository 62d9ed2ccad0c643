"""Records a live server's requests, proves a plan on them, and then gets out of its way."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace
from torch.nn import Module

from uncliff.errors import raise_if_interruption, say
from uncliff.inprocess.events import EventWriter, Job
from uncliff.inprocess.server_exchange import (
    RaceRegions,
    Recorded,
    RegionsRaced,
    Replayed,
    ServerExchange,
    StopWatching,
    Try,
    Watch,
)
from uncliff.process.import_hooks import on_import
from uncliff.pytorch.capture.session import start_hooks
from uncliff.pytorch.hooks.dynamo import hidden, is_compiling, never_compiled
from uncliff.pytorch.hooks.observer import current_observer, observe, unobserved
from uncliff.pytorch.policies.activation import activate_plan
from uncliff.pytorch.regions.modules import handle_regions
from uncliff.pytorch.serving.replay import Abandoned, Replayer
from uncliff.pytorch.serving.requests import LONGEST_GAP_SECONDS, RequestRecorder, ServedRequest

_TICK_SECONDS = 0.05
_PAUSE_AWAITED_SECONDS = 2.0  # So that a request seldom sees the kernels change under it.
_LEAST_PATIENCE_SECONDS = 2.0
_USUAL_REQUESTS, _FEWEST_REQUESTS = 8, 3
_MOST_KEPT_BYTES = 2**28
_NO_SEED = -1

_for_life = contextlib.ExitStack()


class _Thread(threading.local):
    in_model = False
    replays = False
    request: ServedRequest | None = None


class _Finished(BaseException):
    """Ends the proof, because uncliff no longer waits for it."""


class LiveServer:
    """One process of a server. Only the first that gets a request is recorded, and all get the plan."""

    def __init__(self, exchange: ServerExchange) -> None:
        self._exchange = exchange
        self._thread = _Thread()
        self._watching = True
        self._watch: Watch | None = None
        self._hooks = contextlib.ExitStack()
        self._room_bytes, self._since = _MOST_KEPT_BYTES, 0.0
        self._idle_since = 0.0
        self._stock_call: Callable[..., Any] = Module._call_impl
        Module._call_impl = self._own_call = self._wrapped(self._stock_call, Module.__call__)  # type: ignore[method-assign]
        on_import("transformers.generation.utils", self._wrap_generate)
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock, self._running = threading.RLock(), 0
        self._recorder: RequestRecorder | None = None
        self._requests: list[ServedRequest] = []  # All, until the recording ends.
        self._recorded: list[ServedRequest] = []
        self._replayer: Replayer | None = None
        self._open: ServedRequest | None = None  # The one that is being recorded.
        if self._watching:
            threading.Thread(target=self._follow, name="uncliff-server", daemon=True).start()

    def _wrap_generate(self) -> None:
        if mixin := getattr(sys.modules["transformers.generation.utils"], "GenerationMixin", None):
            mixin.generate = self._wrapped(mixin.generate, mixin.generate)

    def _wrapped(self, call: Callable[..., Any], replay: Callable[..., Any]) -> Callable[..., Any]:
        thread, is_module_call = self._thread, call is self._stock_call

        @functools.wraps(call)
        @never_compiled
        def watched(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._watching:
                return call(module, *args, **kwargs)
            if thread.replays:
                self._give_way()
            if thread.in_model or thread.replays or next(Module.parameters(module), None) is None:
                return call(module, *args, **kwargs)
            with self._serving(replay, module, (args, kwargs)) as recorder:
                if recorder is None or thread.request is None:
                    return call(module, *args, **kwargs)
                # The recorder's hook lies outside this one, and let the call pass before it was chosen.
                again = functools.partial(
                    Module._call_impl if is_module_call else call, module, *args, **kwargs
                )
                return recorder.taped(thread.request, module, (args, kwargs), again)

        return watched

    @contextlib.contextmanager
    def _serving(
        self, replay: Callable[..., Any], module: Module, inputs: Any
    ) -> Iterator[RequestRecorder | None]:
        request = recorder = None
        with self._lock, self._harmlessly():
            self._running += 1
            if (request := self._request_for(module)) and request is self._open:
                recorder = self._recorder
                with unobserved():
                    self._room_bytes -= request.keep(replay, module, inputs, self._room_bytes)
        self._thread.in_model, start = True, time.monotonic()
        try:
            with recorder.this_thread() if recorder else contextlib.nullcontext():
                yield recorder
        except BaseException:
            if request:
                request.obstacle = "its requests failed"
            raise
        finally:
            self._thread.in_model = False
            with self._lock:
                self._running, self._idle_since = self._running - 1, time.monotonic()
                if request:
                    request.seconds += self._idle_since - start
                    request.call_count, request.ended = request.call_count + 1, self._idle_since

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        """Keeps a failure of uncliff's own from the server."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            say(f"measuring failed ({type(error).__name__}: {error}). The server goes on.")
            self._end_recording()

    @hidden
    def _request_for(self, module: Module) -> ServedRequest | None:
        if self._watch is None and (watch := self._exchange.received(Watch)):
            self._watch = watch
            if self._exchange.claim():
                self._begin_recording(watch)
        if self._recorder is None:
            return None
        earlier = request = self._thread.request
        if request is None or request.opener is module or request.has_paused:
            self._thread.request = request = ServedRequest(module)
            if self._open and (self._open is earlier or self._seems_whole(self._open)):
                self._end_request()
            if self._recorder is None:
                return None
            self._requests.append(request)
            self._open = self._open or request
        request.ended = None
        return request

    def _seems_whole(self, request: ServedRequest) -> bool:
        usual_calls = self._recorded[-1].call_count if self._recorded else 1
        return request.has_paused or (request.ended is not None and request.call_count >= usual_calls)

    def _begin_recording(self, watch: Watch) -> None:
        log = EventWriter(str(self._exchange.log_file))
        self._recorder = RequestRecorder(Job("profile", watch.limit, _NO_SEED, keep_writes=True), log)
        start_hooks(self._recorder, self._hooks)
        if observer := current_observer():
            observe(self._recorder.taping(observer))
        self._since = time.monotonic()

    def _end_request(self) -> None:
        assert self._open and self._recorder
        self._recorder.end_request()
        self._recorded.append(self._open)
        self._open = None
        self._end_recording_if_enough()

    def _end_recording_if_enough(self) -> None:
        assert self._watch
        limit, count = self._watch.limit, len(self._recorded)
        is_late = time.monotonic() - self._since > limit.seconds and count >= _FEWEST_REQUESTS
        if count >= (limit.steps or _USUAL_REQUESTS) or (is_late and limit.steps is None):
            self._end_recording()

    def _end_recording(self) -> None:
        if self._recorder:
            self._recorder = self._open = None
            self._hooks.close()
            self._exchange.send(
                Recorded(os.getpid(), [each.seconds for each in self._requests if each.ended])
            )
            self._requests = []

    def _follow(self) -> None:
        """Does all that takes time, so that no request waits for it."""
        self._thread.replays = True
        with contextlib.suppress(_Finished):
            while True:
                self._tick()
                with self._lock, self._harmlessly():
                    if self._open and self._open.has_paused:
                        self._end_request()
                    elif self._recorder and not self._open:
                        self._end_recording_if_enough()
                if self._recorded and not self._recorder:
                    self._answer_orders()
        self._finish()

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        if self._exchange.received(StopWatching) or not self._exchange.is_open:
            raise _Finished

    def _answer_orders(self) -> None:
        self._replayer = replayer = self._replayer or Replayer(
            self._recorded, self._when_idle, self._give_way
        )
        if not self._exchange.received(RegionsRaced) and (race := self._exchange.received(RaceRegions)):
            raced = RegionsRaced([])
            with self._harmlessly(), self._pausing_for_requests():
                raced = replayer.race_regions(race.plan)
            self._exchange.send(raced)
        if order := self._exchange.received(Try):
            try:
                replayed = replayer.prove(order.plan)
            except Exception as error:
                raise_if_interruption(error)
                replayed = Replayed(f"a replay failed ({type(error).__name__}: {error})")
            self._forget_requests()
            self._exchange.send(replayed)

    def _forget_requests(self) -> None:
        for request in self._recorded:
            request.kept, request.tapes = [], {}
        self._recorded = []

    def _give_way(self) -> None:
        if self._running:
            raise Abandoned

    @contextlib.contextmanager
    def _pausing_for_requests(self) -> Iterator[None]:
        """Makes this thread stand still during requests, even in a trace, which cannot be abandoned.

        A trace is seconds of Python, and a request would wait for the interpreter after each operator. It also
        allocates all the time, so the garbage collector's callback is a free place to stop it. It stops once for
        each request, and not for long, in case it holds a lock that the request needs.
        """
        own, paused_at = threading.get_ident(), -1.0
        patience = max(_LEAST_PATIENCE_SECONDS, 2 * max(each.seconds for each in self._recorded))

        def pause(phase: str, details: object) -> None:
            nonlocal paused_at
            if self._running and paused_at != self._idle_since and threading.get_ident() == own:
                paused_at, deadline = self._idle_since, time.monotonic() + patience
                while self._running and paused_at == self._idle_since and time.monotonic() < deadline:
                    time.sleep(_TICK_SECONDS / 10)

        gc.callbacks.append(pause)
        try:
            yield
        finally:
            gc.callbacks.remove(pause)

    def _when_idle(self, function: Callable[[], Any]) -> Any:
        while True:
            while self._running or time.monotonic() - self._idle_since < LONGEST_GAP_SECONDS:
                self._tick()
            since = self._idle_since
            with contextlib.suppress(Abandoned):
                result = function()
                if not self._running and self._idle_since == since:
                    return result

    def _finish(self) -> None:
        order, deadline = self._exchange.received(StopWatching), time.monotonic() + _PAUSE_AWAITED_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)
        with self._lock, self._harmlessly():
            self._end_recording()
            self._forget_requests()
            replayer, self._replayer, self._watching = self._replayer, None, False
            if Module._call_impl is self._own_call:
                Module._call_impl = self._stock_call  # type: ignore[method-assign]
            if order and order.plan:
                # Only the process that raced the regions has traced them. The others start to at their next run.
                activate_plan(replace(order.plan, regions=[]), _for_life, say)
                if replayer and order.plan.module_regions:
                    handle_regions(replayer.runners_of(order.plan), _for_life)
