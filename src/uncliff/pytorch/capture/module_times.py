"""Times each kind of call of each module, so that regions can be chosen."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from uncliff.errors import tolerate
from uncliff.inprocess.events import ModuleCalled, ModuleTime
from uncliff.inprocess.user_code import users_line
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.hooks.dynamo import hidden, never_compiled
from uncliff.pytorch.regions.calls import CallKind, is_layer, is_watched, kind_of_call
from uncliff.pytorch.regions.modules import can_hook

_MOST_KINDS = 2000


@dataclass
class _Node:
    """Stands for one kind of call within another."""

    index: int
    classes: set[int]
    work: dict[int, int]  # By instance, a hash of the problems that its first call ran.
    sizes: dict[str, int]  # The first, by argument and axis.
    axes: set[str]  # Those that have changed.
    varies: bool = False

    def note_sizes(self, args: Any, kwargs: Any) -> None:
        for name, value in (*enumerate(args), *((k, v) for k, v in kwargs.items() if k.isidentifier())):
            for place, size in enumerate(value.shape if type(value) is torch.Tensor else ()):
                if self.sizes.setdefault(axis := f"{name}:{place}", size) != size:
                    self.axes.add(axis)


class _Begun(NamedTuple):
    node: _Node
    start: float
    operators: int
    heavy_seconds: float
    work: int


class _Thread(threading.local):
    caller = 0  # The index of the innermost node.


class ModuleTimes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread = _Thread()
        self._sizes: dict[str, tuple[dict[str, int], set[str]]] = {}
        self._nodes: dict[tuple[int, str], _Node] = {}

    @never_compiled
    def call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if not (begun := self._begin(module, args, kwargs)):
            return call(module, *args, **kwargs)
        caller, thread.caller = thread.caller, begun.node.index
        try:
            result = call(module, *args, **kwargs)
        finally:
            thread.caller = caller
        self._end(module, begun)
        return result

    @hidden
    def _begin(self, module: nn.Module, args: Any, kwargs: Any) -> _Begun | None:
        recorder, counts = self._recorder, self._recorder.thread
        # What runs in the backward pass is a checkpoint's repeat.
        if (
            is_layer(module)
            or not recorder.observing
            or recorder.in_backward
            or counts.in_loader
            or counts.in_operator
        ):
            return None
        with recorder as now, tolerate(Exception):
            is_eligible = can_hook(module) and not is_watched()
            if is_eligible and (node := self._node(kind_of_call(module, args, kwargs), module)):
                node.note_sizes(args, kwargs)
                return _Begun(node, now, counts.operators, counts.heavy_seconds, counts.work)
        return None

    @hidden
    def _end(self, module: nn.Module, begun: _Begun) -> None:
        node, counts = begun.node, self._recorder.thread
        with self._recorder as now:
            work = counts.work - begun.work
            node.varies |= node.work.setdefault(id(module), work) != work
            total = self._recorder.module_times.setdefault(node.index, ModuleTime())
            total.calls += 1
            total.seconds += now - begun.start
            total.heavy_seconds += counts.heavy_seconds - begun.heavy_seconds
            total.operators += counts.operators - begun.operators
            total.varies, total.axes = node.varies or bool(node.axes), tuple(sorted(node.axes))
            total.classes = len(node.classes)

    def _node(self, kind: CallKind, module: nn.Module) -> _Node | None:
        key = (self._thread.caller, kind.digest)
        if key not in self._nodes and len(self._nodes) < _MOST_KINDS:
            shared = self._sizes.setdefault(kind.digest, ({}, set()))  # One region serves it wherever it is.
            self._nodes[key] = node = _Node(len(self._nodes) + 1, set(), {}, *shared)
            code = inspect.unwrap(type(module).forward).__code__
            file, line = users_line([(code.co_filename, code.co_firstlineno)])
            location = file and f"{file}:{line}"
            name, trains = type(module).__qualname__, torch.is_grad_enabled()
            self._recorder.log.write(ModuleCalled(node.index, key[0], name, kind.digest, trains, location))
        if found := self._nodes.get(key):
            found.classes.add(kind.classes)
        return found
