"""Records the operators of a model's call, so that they can run again without any of the model's Python.

Tensors are followed by their storage, so views need no record. Weights are shared with the server, and
every other tensor that comes from outside is copied. A random operator's result is such a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten

from uncliff.operators.problem import Problem
from uncliff.pytorch.hooks.schema import Schema
from uncliff.pytorch.serving.side_effects import CONSTANTS, SideEffect, draws_random, written_by
from uncliff.pytorch.tensors import Kernel, kind_of_tensor

_OVERWRITING = ("fill_", "zero_", "copy_")
_CONSTANTS = (*CONSTANTS, torch.layout, torch.memory_format)
_STEP_BYTES = 1500  # What a step's own record takes.

ChooseKernel = Callable[[Problem, Kernel], Kernel]  # Gives the kernel for a composite, from stock's.


class _View(NamedTuple):
    slot: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(slots=True)
class _Step:
    kernel: Kernel
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[int | None]  # The slot of each new storage.
    problem: Problem | None  # Of a composite.


@dataclass
class Room:
    """The memory that all tapes may yet take."""

    bytes: int

    def take(self, size_bytes: int) -> None:
        if size_bytes > self.bytes:
            raise SideEffect("its requests are too large to keep")
        self.bytes -= size_bytes


class Tape:
    def __init__(self, room: Room) -> None:
        self.repeats = 1  # Calls of the same model at the same sizes, for which this one stands.
        self.obstacle: str | None = "its requests failed"  # Until the call has ended.
        self._room = room
        # Weak, since a server may move its model off the GPU to make room for another.
        self._weights: set[StorageWeakRef] = set()
        self._slots: dict[StorageWeakRef, int] = {}
        self._shared: dict[int, StorageWeakRef] = {}
        self._copies: dict[int, tuple[UntypedStorage, torch.device]] = {}
        self._blanks: dict[int, tuple[int, torch.device]] = {}
        self._steps: list[_Step] = []
        self._last_use: dict[int, int] = {}
        self._outputs: list[_View] = []
        self.live_outputs: tuple[Tensor, ...] = ()

    def begin(self, weights: Iterable[Tensor]) -> None:
        self._weights = {StorageWeakRef(each.untyped_storage()) for each in weights if _is_plain(each)}

    def before_operator(self, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Records a call that is about to run. `after` must follow it."""
        operator = schema.operator
        written = written_by(operator, args, kwargs)
        if draws_random(operator, args, kwargs):
            self._steps.append(_Step(_nothing, [], {}, [], None))
            for tensor in written:  # Its next reader finds it unknown, and copies it.
                self._slots.pop(StorageWeakRef(tensor.untyped_storage()), None)
            return
        if operator.namespace != "aten":
            raise SideEffect(f"its model calls {operator}, whose effects are unknown")
        is_overwritten = schema.name.startswith(_OVERWRITING) or "out" in kwargs
        for tensor in written:
            storage = tensor.untyped_storage()
            if StorageWeakRef(storage) in self._weights:
                raise SideEffect(f"its model writes to its own weights ({operator})")
            is_whole = is_overwritten and tensor.nbytes == storage.nbytes()
            if is_whole and StorageWeakRef(storage) not in self._slots:
                self._blanks[self._new_slot(storage)] = storage.nbytes(), tensor.device
        self._add(operator, args, kwargs, None)

    def before_composite(self, problem: Problem, stock: Kernel, operands: tuple[Any, ...]) -> None:
        if problem.options.get("gradients") or problem.options.get("dropout_p"):
            raise SideEffect(f"its model calls {problem.operator} as in training")
        self._add(stock, operands, {}, problem)

    def after(self, result: Any) -> None:
        if (step := self._steps[-1]).kernel is not _nothing:
            for tensor in _tensors(result):
                is_new = StorageWeakRef(storage := tensor.untyped_storage()) not in self._slots
                step.results.append(self._new_slot(storage) if is_new else None)

    def end(self, output: Any) -> None:
        outputs = [each for each in _tensors(output) if each.is_floating_point()]
        self._room.take(sum(each.nbytes for each in outputs))
        self._outputs = [self._view(each) for each in outputs]
        self.live_outputs = tuple(each.detach().to("cpu", copy=True) for each in outputs)
        self._slots, self.obstacle = {}, None

    def prepared(self, route: ChooseKernel, between_steps: Callable[[], None]) -> Callable[[], list[Tensor]]:
        """Puts the inputs in place, and gives a function that runs the operators once."""
        storages = {slot: _copied(storage, device) for slot, (storage, device) in self._copies.items()}
        for slot, weak in self._shared.items():
            if (storage := UntypedStorage._new_with_weak_ptr(weak.cdata)) is None:
                raise SideEffect("its model was unloaded")
            storages[slot] = storage
        ending: dict[int, list[int]] = {}
        for slot, place in self._last_use.items():
            ending.setdefault(place, []).append(slot)

        def real(value: Any) -> Any:
            if type(value) is not _View:
                return [real(each) for each in value] if type(value) is list else value
            if value.slot not in storages:
                size_bytes, device = self._blanks[value.slot]
                storages[value.slot] = UntypedStorage(size_bytes, device=device)
            storage = storages[value.slot]
            empty = torch.empty(0, dtype=value.dtype, device=storage.device)
            return empty.set_(storage, value.offset, value.shape, value.strides)

        def play() -> list[Tensor]:
            for place, step in enumerate(self._steps):
                between_steps()
                kernel = route(step.problem, step.kernel) if step.problem else step.kernel
                result = kernel(*real(step.args), **{name: real(it) for name, it in step.kwargs.items()})
                for slot, tensor in zip(step.results, _tensors(result), strict=True):
                    if slot is not None:
                        storages[slot] = tensor.untyped_storage()
                for slot in ending.get(place, ()):
                    storages.pop(slot, None)
            return [real(each) for each in self._outputs]

        return play

    def _add(
        self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], problem: Problem | None
    ) -> None:
        self._room.take(_STEP_BYTES)
        named = {name: self._kept(value) for name, value in kwargs.items()}
        self._steps.append(_Step(kernel, self._kept(args), named, [], problem))

    def _kept(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._kept(each) for each in value]
        if isinstance(value, Tensor):
            return self._view(value)
        if not isinstance(value, _CONSTANTS):
            raise SideEffect(f"an operator of its model is given a {type(value).__name__}")
        return value

    def _view(self, tensor: Tensor) -> _View:
        if not _is_plain(tensor):
            raise SideEffect("its model uses tensors that are not plain")
        storage = tensor.untyped_storage()
        if (slot := self._slots.get(key := StorageWeakRef(storage))) is None:
            slot = self._new_slot(storage)
            if key in self._weights:
                self._shared[slot] = key
            else:
                self._room.take(storage.nbytes())
                self._copies[slot] = _copied(storage, torch.device("cpu")), tensor.device
        self._last_use[slot] = len(self._steps)
        return _View(slot, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _new_slot(self, storage: UntypedStorage) -> int:
        # The weak reference keeps another storage from taking this one's address.
        slot = self._slots[StorageWeakRef(storage)] = len(self._last_use)
        self._last_use[slot] = len(self._steps) - 1
        return slot


def _nothing() -> None:
    pass


def _is_plain(tensor: Tensor) -> bool:
    return kind_of_tensor(tensor) is None and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg())


def _tensors(value: Any) -> list[Tensor]:
    return (
        [value]
        if isinstance(value, Tensor)
        else [it for it in tree_flatten(value)[0] if isinstance(it, Tensor)]
    )


def _copied(storage: UntypedStorage, device: torch.device) -> UntypedStorage:
    copy: UntypedStorage = UntypedStorage(storage.nbytes(), device=device).copy_(storage)
    return copy
