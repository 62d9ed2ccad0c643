"""Calls a kernel, lending it a workspace, and records such calls so that they can be made with no Python."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from struct import Struct
from typing import Any, NamedTuple, SupportsBytes

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uncliff.errors import tolerate
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.tensors import Kernel, as_tuple
from uncliff.system.allocator import ALWAYS_FRESH_BYTES

CPU = torch.device("cpu")

# Takes the tensors' addresses; 0 stands for an absent one. False means that the kernel gave up.
NativeCall = Callable[..., bool]

_GAVE_UP = -1
_ALIGNMENT = 64
# Fresh pages cost more than a small kernel does, so a workspace is kept unless it is unusually large.
_KEPT_BYTES = 16 << 20
_KEPT_BYTES_PER_THREAD = 4 << 20
_PLAIN_KERNELS = {
    "multiply",
    "planar",
    "winograd_signal",
    "depthwise",
    "rowwise",
    "batch_norm",
    "waves",
    "finite",
}
# What a recorded kernel may do with tensors. None of it depends on their values, or on where they lie.
_QUESTIONS = {"shape", "size", "stride", "dim", "ndim", "numel", "__len__", "element_size", "is_contiguous"}
_QUESTIONS |= {"dtype", "device", "is_cpu", "is_neg"}
_ADDRESSES, _VIEWS = {"data_ptr", "const_data_ptr"}, {"detach", "select"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided"}


class _Workspace:
    def __init__(self, size_bytes: int) -> None:
        self._memory = np.empty(size_bytes + _ALIGNMENT - 1, np.uint8)
        self.address = -(-self._memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self.size_bytes = size_bytes


class _PerThread(threading.local):
    recorder: _Recorder | None = None


_per_thread = _PerThread()
_spare: list[_Workspace] = []  # Shared, since a server may start a thread for each request.


def launcher(name: str, described: SupportsBytes, tensors: int = 4, extra_kept_bytes: int = 0) -> NativeCall:
    """Prepares calls of the C sources' `KERNEL(name)`, given the `library.structure` that it takes."""
    kernel, problem = library.current().function(name, c_int64, c_char_p, c_char_p), bytes(described)
    pack, thread_count = Struct(f"P2q{tensors}P").pack, torch.get_num_threads  # Packs a Call.

    def launch(*addresses: int) -> bool:
        if recorder := _per_thread.recorder:
            recorder.launch(name, kernel, problem, addresses)
            return True
        try:
            workspace = _spare.pop()
        except IndexError:
            workspace = _Workspace(0)
        threads, kept = thread_count(), workspace
        while (
            needed := kernel(problem, pack(workspace.address, workspace.size_bytes, threads, *addresses))
        ) > 0:
            workspace = _Workspace(needed)
            if needed <= _KEPT_BYTES + extra_kept_bytes + threads * _KEPT_BYTES_PER_THREAD:
                kept = workspace
        _spare.append(kept)
        return bool(needed != _GAVE_UP)

    return launch


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Allocation:
        return Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def layout(self) -> object:
        strides = [stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        return self.shape, strides, self.dtype


class RecordedLaunch(NamedTuple):
    name: str
    kernel: int  # The C function's address.
    problem: bytes
    tensors: list[int | None]
    offsets: list[int]  # In bytes, from each tensor's first element.


class Recording(NamedTuple):
    """Holds all that a kernel does, unless a launch gives up.

    A tensor is named by its place among the arguments, followed by the allocations.
    """

    argument_count: int
    allocations: list[Allocation]
    launches: list[RecordedLaunch]
    results: list[int | None]

    @property
    def suits_other_sizes(self) -> bool:
        """Tells whether its launches hold plain sizes and strides, and leave every choice by size to C."""
        return all(each.name in _PLAIN_KERNELS for each in self.launches)

    def giving(self, wanted: Sequence[Allocation | None]) -> Recording | None:
        """Gives the results exactly these strides, or None if their elements would lie elsewhere."""
        allocations = dict(enumerate(self.allocations, self.argument_count))
        made = [None if place is None else allocations[place] for place in self.results]
        if [each and each.layout for each in made] != [each and each.layout for each in wanted]:
            return None
        allocations |= {place: it for place, it in zip(self.results, wanted, strict=True) if place and it}
        return self._replace(allocations=[*allocations.values()])


def record(kernel: Kernel, arguments: Sequence[Any]) -> Recording | None:
    """Calls the kernel without launching anything. Gives None if it does more than allocate and launch.

    The kernel must reach C through `launcher` alone, and keep no state.
    """
    with tolerate(Exception):
        with torch._C.DisableTorchFunction():  # One tensor may be given twice.
            aliases = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        _per_thread.recorder = recorder = _Recorder(aliases)
        try:
            with recorder:
                results = as_tuple(kernel(*aliases))
        finally:
            _per_thread.recorder = None
        return recorder.recording(results)
    return None


class _Recorder(TorchFunctionMode):
    """Follows a kernel's tensors, and raises ValueError or KeyError at anything that cannot be replayed."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._tensors, self._first_new = list(arguments), len(arguments)
        # By each tensor's id: its place or that of the one which it views, and itself, so that the id lasts.
        self._places = {id(it): (place, it) for place, it in enumerate(arguments) if isinstance(it, Tensor)}
        self._addresses: dict[int, tuple[int | None, int]] = {0: (None, 0)}
        self._launched = {0}
        self._launches: list[RecordedLaunch] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if not any(name in each for each in (_QUESTIONS, _ADDRESSES, _VIEWS, _ALLOCATIONS)):
            raise ValueError(f"the kernel calls {name}")
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            if name in _ALLOCATIONS:
                if result.nbytes >= ALWAYS_FRESH_BYTES:
                    raise ValueError("Python asks for huge pages under such a tensor")
                self._places[id(result)] = len(self._tensors), result
                self._tensors.append(result)
                return result
            place = self._places[id(args[0])][0]
            if name in _VIEWS:
                self._places[id(result)] = place, result
            elif name in _ADDRESSES:
                where = place, result - self._tensors[place].data_ptr()
                if self._addresses.setdefault(result, where) != where:
                    raise ValueError("two tensors start at one address")
        return result

    def launch(self, name: str, kernel: Any, problem: bytes, addresses: Sequence[int]) -> None:
        places, offsets = zip(*(self._addresses[each] for each in addresses), strict=True)
        self._launched.update(addresses)
        self._launches.append(
            RecordedLaunch(name, ctypes.cast(kernel, c_void_p).value or 0, problem, [*places], [*offsets])
        )

    def recording(self, results: Sequence[Tensor | None]) -> Recording | None:
        new = self._tensors[self._first_new :]
        place_of = {id(each): place for place, each in enumerate(new, self._first_new)}
        places = [None if each is None else place_of.pop(id(each)) for each in results]
        if not self._launches or self._launched != self._addresses.keys():  # An address went elsewhere.
            return None
        return Recording(self._first_new, [*map(Allocation.of, new)], self._launches, places)
