"""Groups a server's calls of its models into requests, and keeps their inputs in memory."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_flatten, tree_map_only

from uncliff.errors import raise_if_interruption
from uncliff.inprocess.events import EventLog, Job, ModelCall
from uncliff.inprocess.step_recorder import StepRecorder
from uncliff.model.profile import StepKind
from uncliff.operators.problem import Problem
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.hooks.observer import Observer, unobserved
from uncliff.pytorch.hooks.schema import Schema
from uncliff.pytorch.serving.side_effects import CONSTANTS, SideEffect
from uncliff.pytorch.serving.tape import Room, Tape
from uncliff.pytorch.tensors import Kernel, TensorOperands

LONGEST_GAP_SECONDS = 0.25  # Between two calls of one request.
_TAPE_BYTES = 2**28


@dataclass
class KeptCall:
    """An outermost call of a model, with copies of its inputs and the modes that it ran in."""

    function: Callable[..., Any]  # Takes the module first.
    module: Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    gradients: bool = field(default_factory=torch.is_grad_enabled)
    autocast: dict[str, torch.dtype] = field(default_factory=lambda: _autocast_dtypes())

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            for device_type, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device_type, dtype))
            yield


@dataclass
class ServedRequest:
    """One thread's calls of models, until it pauses or calls the first of them again."""

    opener: Module
    seconds: float = 0.0
    call_count: int = 0
    ended: float | None = None  # When its latest call did. None during a call.
    kept: list[KeptCall] = field(default_factory=list)
    obstacle: str | None = None  # Why its calls cannot be made again.
    tapes: dict[tuple[Any, ...], Tape] = field(default_factory=dict)  # By model and sizes.

    @property
    def has_paused(self) -> bool:
        return (ended := self.ended) is not None and time.monotonic() - ended > LONGEST_GAP_SECONDS

    def keep(self, function: Callable[..., Any], module: Module, inputs: Any, room_bytes: int) -> int:
        """Copies a call's inputs, and gives the memory that this took."""
        leaves = tree_flatten(inputs)[0]
        for leaf in leaves:
            is_plain = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
            if not (is_plain or isinstance(leaf, CONSTANTS)):
                self.obstacle = f"its model is given a {type(leaf).__name__}, which a call may change"
                return 0
        if (size_bytes := sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))) > room_bytes:
            self.obstacle = "its inputs are too large to keep"
            return 0
        self.kept.append(KeptCall(function, module, copied(inputs)))
        return size_bytes


def copied(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.detach().clone(), inputs)


def _autocast_dtypes() -> dict[str, torch.dtype]:
    if hasattr(torch, "get_autocast_dtype"):
        kinds = ("cpu", "cuda", "xpu")
        return {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    on_cpu = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
    return on_cpu | ({"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {})


class _NeverStops:
    overdue = False

    def __init__(self) -> None:
        self.save_progress: Callable[[], tuple[int, float] | None] = lambda: None

    def work_began(self) -> None:
        pass

    def stop(self, *, enough_steps: bool = False) -> None:
        pass


class RequestRecorder(Recorder):
    """Records one thread's call at a time. Its clock stands still between calls, and each request is a step."""

    def __init__(self, job: Job, log: EventLog) -> None:
        self._in_call = _InCall()
        self._room, self._tape = Room(_TAPE_BYTES), cast(Tape | None, None)
        super().__init__(job, log, _NeverStops())
        self.setting_up, self.has_model = False, True
        with self as self._request_start:
            self._paused = time.perf_counter()

    @property
    def active(self) -> bool:
        return self._in_call.active and self._is_alive

    @active.setter
    def active(self, alive: bool) -> None:
        self._is_alive = alive

    @contextlib.contextmanager
    def this_thread(self) -> Iterator[None]:
        assert self._origin is not None
        self._origin += time.perf_counter() - self._paused
        self._in_call.active = True
        self.begin_gap()
        try:
            yield
        finally:
            self._in_call.active, self._paused = False, time.perf_counter()

    def taped(self, request: ServedRequest, module: Module, inputs: Any, call: Callable[[], Any]) -> Any:
        """Makes a model's call, with a tape of it unless the request has one at these sizes."""
        with self:
            sizes = (each.shape for each in tree_flatten(inputs)[0] if type(each) is Tensor)
            if tape := request.tapes.get(key := (id(module), *sizes)):
                tape.repeats += 1
            else:
                request.tapes[key] = self._tape = Tape(self._room)
        try:
            self._on_tape(Tape.begin, Module.parameters(module))
            output = call()
            self._on_tape(Tape.end, output)
        finally:
            self._tape = None
        return output

    def taping(self, observer: Observer) -> Observer:
        def observe(
            schema: Schema, stock: Kernel, device_type: str | None, args: Any, kwargs: dict[str, Any]
        ) -> Any:
            self._on_tape(Tape.before_operator, schema, args, kwargs)
            result = observer(schema, stock, device_type, args, kwargs)
            self._on_tape(Tape.after, result)
            return result

        return observe

    def run_composite(
        self, problem: Problem, stock: Kernel, operands: TensorOperands, run: Callable[[], Any]
    ) -> Any:
        self._on_tape(Tape.before_composite, problem, stock, operands)
        result = run()
        self._on_tape(Tape.after, result)
        return result

    def _on_tape(self, method: Callable[..., None], *arguments: Any) -> None:
        if (tape := self._tape) and self.active:
            with self, unobserved(), torch._C.DisableTorchFunction():
                try:
                    method(tape, *arguments)
                except (SideEffect, Exception) as error:  # Nothing may fail a request.
                    raise_if_interruption(error)
                    tape.obstacle, self._tape = str(error), None

    def end_request(self) -> None:
        self.after_mark = lambda kind, key, now: None  # Requests differ, so none can stand in for another.
        self.state.awaited_model, self.state.in_awaited_model = None, False
        with self.this_thread():
            StepRecorder.mark(self, "module", "request", self._request_start)
            with self as now:
                self._request_start = now

    def mark(
        self, kind: StepKind, key: str, start: float | None = None, model: ModelCall | None = None
    ) -> None:
        pass

    def may_stop(self, kind: StepKind, key: str, now: float) -> None:
        pass


class _InCall(threading.local):
    active = False
