"""Reaches work that comes after the first steps: a diffusion model's decoder, or layers that train later."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from uncliff.errors import tolerate
from uncliff.inprocess.code_ahead import names_ahead, unfreezing_lies_ahead
from uncliff.inprocess.steps import FEWEST_LOOP_CALLS, is_stage_sized
from uncliff.inprocess.user_code import is_outside_framework, outward_from
from uncliff.pytorch.capture.recorder import Recorder

_MOST_SEARCHES = 3


def parameter_count(module: Module) -> int:
    if torch._C._is_tracing():  # Sizes would become part of the trace.
        return 0
    return sum(each.numel() for each in Module.parameters(module) if not is_lazy(each))


def unfreeze_ahead_of_script(model: Module) -> bool:
    """Lets every layer learn at once, if the script would do so later. Tells whether it did."""
    frozen = [
        each for each in Module.parameters(model) if each.is_floating_point() and not each.requires_grad
    ]
    if not frozen or not unfreezing_lies_ahead(sys._getframe()):
        return False
    for each in frozen:
        each.requires_grad_()
    return True


class LateStages:
    """Keeps the recorder from stopping a loop while such a model is still to come."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: WeakIdKeyDictionary = WeakIdKeyDictionary()  # By module: count, first and latest call.
        self._call_count = self._searches = 0
        self._awaited: set[int] = set()

    def before_call(self, module: Module) -> None:
        recorder = self._recorder
        self._call_count += 1
        count, first, _ = self._calls.get(module, (0, self._call_count, 0))
        self._calls[module] = (count + 1, first, self._call_count)
        recorder.state.in_awaited_model = id(module) in self._awaited and not count
        if id(module) in self._awaited or recorder.finder.outranked("module"):
            self._searches, recorder.state.awaited_model = _MOST_SEARCHES, None
        elif count + 1 == FEWEST_LOOP_CALLS and not (recorder.awaited or self._awaited):
            self._searches += 1
            if self._searches <= _MOST_SEARCHES and (idle := self._idle_models(module, first)):
                self._awaited = {id(part) for model in idle for part in Module.modules(model)}
                recorder.state.awaited_model = type(max(idle, key=parameter_count)).__name__

    def _idle_models(self, repeated: Module, loop_start: int) -> list[Module]:
        """Lists the models that the code ahead names, and of which no part has run since the loop began."""
        in_loop = [module for module, (_, _, latest) in self._calls.items() if latest >= loop_start]
        busy = {id(part) for module in in_loop for part in Module.modules(module)}
        size = parameter_count(repeated)
        return [
            model
            for model in {id(each): each for each in _models_ahead()}.values()
            if busy.isdisjoint(map(id, Module.modules(model)))
            and is_stage_sized(parameter_count(model), size)
        ]


def _models_ahead() -> Iterator[Module]:
    for frame in outward_from(sys._getframe()):
        if not is_outside_framework(frame.f_code.co_filename):
            continue
        names, variables = names_ahead(frame), {**frame.f_globals, **frame.f_locals}
        named = [variables[name] for name in names if name in variables]
        attributes = (value for each in named for name, value in _attributes(each).items() if name in names)
        yield from (each for each in (*named, *attributes) if issubclass(type(each), Module))


def _attributes(owner: object) -> dict[str, Any]:
    """Reads an object's attributes, and a module's parts, without its own `__getattr__`."""
    found: dict[str, Any] = {}
    with tolerate(Exception):  # It has none, or is a proxy with nothing behind it.
        found |= object.__getattribute__(owner, "__dict__")
        if issubclass(type(owner), Module):
            found |= dict(found["_modules"].items())
    return found
