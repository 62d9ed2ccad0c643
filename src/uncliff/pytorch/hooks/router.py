"""Drives the native router, which serves with no Python the calls that a policy has decided."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from array import array
from collections.abc import Iterable, Sequence
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uncliff.errors import tolerate
from uncliff.pytorch.hooks import router_build
from uncliff.pytorch.kernels.cpu.launch import Recording
from uncliff.pytorch.tensors import Kernel

HOOK_KEY_NAME = "TESTING_ONLY_GenericWrapper"  # No tensor has it. The router sends its questions there.
_HOOK_KEY: Any = torch._C._parse_dispatch_key(HOOK_KEY_NAME)
_exclude = torch._C._dispatch_tls_set_dispatch_key_excluded
_ABSENT = -1
_SCALAR_TYPES = {  # As c10::ScalarType numbers them.
    **dict(zip((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), range(5), strict=True)),
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}

_library: ctypes.PyDLL | None = None
_build: subprocess.Popen[bytes] | None = None
_tallies: dict[int, c_int64] = {}  # Never freed, since a call in another thread may be adding to one.


@dataclass
class Route:
    """A policy's kernel, with what the router may do in its place. Wrapping it keeps the call in Python."""

    kernel: Kernel
    bare: Kernel | None = None  # The same work without its wrappers, if its launches may be recorded.
    is_stock: bool = False
    tally: c_int64 | None = None  # Each call adds `work` to it.
    work: int = 0
    calls: int = 0  # In Python.

    def count(self) -> None:
        self.calls += 1
        if self.tally is not None:
            self.tally.value += self.work

    def __call__(self, *operands: Tensor | None) -> Any:
        self.count()
        return self.kernel(*operands)


class Table:
    """Hooks one overload, for good, and holds its routes. Its Python hook must be at HOOK_KEY_NAME."""

    def __init__(self, operator: Any) -> None:
        assert _library is not None
        self._library, schema = _library, operator._schema
        self._table = _library.uncliff_hook(schema.name.encode(), schema.overload_name.encode())

    def forget(self) -> None:
        self._library.uncliff_forget(self._table)

    def remember(self, route: Route | None, recording: Recording | None = None, out: int = _ABSENT) -> None:
        """Has calls like the one that is in this thread's hook replayed, or without a recording left to stock.

        `out` is the place of an argument that stands in for the recording's only result.
        """
        tally, work = (route.tally, route.work) if route else (None, 0)
        if tally is not None:
            _tallies[id(tally)] = tally
        words = array("q", [out, *_words(recording)] if recording else ())
        self._library.uncliff_remember(self._table, tally, work, *words.buffer_info())


def load(path: object = None) -> bool:
    """Loads the router if it has been built, and tells whether it is loaded."""
    global _library
    with tolerate(OSError):
        if _library is None and (path := path or router_build.built_path()):
            library = ctypes.PyDLL(str(path))  # Its functions are too quick to release the interpreter for.
            library.uncliff_hook.argtypes, library.uncliff_hook.restype = (c_char_p, c_char_p), c_void_p
            library.uncliff_enable.argtypes, library.uncliff_forget.argtypes = (c_bool,), (c_void_p,)
            library.uncliff_remember.argtypes = (
                c_void_p,
                ctypes.POINTER(c_int64),
                c_int64,
                c_void_p,
                c_int64,
            )
            _library = library
    return _library is not None


def build_in_background() -> bool:
    """Starts to build the router, at most once. Tells whether a build is still going on."""
    global _build
    _build = _build or router_build.start_build()
    return _build is not None and _build.poll() is None


def enable(enabled: bool) -> None:
    """Lets the router use its routes, or makes it send every call to stock."""
    if _library:
        _library.uncliff_enable(enabled)


def skip_in_this_thread(skips: bool) -> None:
    if _library:
        _exclude(_HOOK_KEY, skips)


def can_replay(recording: Recording) -> bool:
    return all(each.dtype in _SCALAR_TYPES for each in recording.allocations)


def _words(recording: Recording) -> list[int]:
    def listed(values: Sequence[int]) -> Iterable[int]:
        return len(values), *values

    def places(values: Iterable[int | None]) -> Iterable[int]:
        return listed([_ABSENT if each is None else each for each in values])

    words = [*places(recording.results), len(recording.allocations)]
    for shape, strides, dtype in recording.allocations:
        words += _SCALAR_TYPES[dtype], *listed(shape), *listed(strides)
    words.append(len(recording.launches))
    for kernel, problem, tensors, offsets in recording.launches:
        padded = array("q", problem + bytes(-len(problem) % 8))
        words += kernel, *listed(padded), *places(tensors), *listed(offsets)
    return words


def main() -> None:
    """Tries a library that has just been built, so that a wrong one never loads in a script."""
    from uncliff.pytorch.hooks.overriding import override
    from uncliff.pytorch.kernels.cpu.launch import Allocation

    asked = []
    stand_in = Recording(2, [Allocation((3, 2), (1, 3), torch.bfloat16)], [], [2])

    def answer(backend: Any, args: Any, kwargs: Any) -> Any:
        asked.append(len(args[0]))
        table.remember(None, stand_in if len(args[0]) == 3 else None)
        return backend.stock(*args, **kwargs)

    if not load(sys.argv[1]):
        raise SystemExit("The library did not load.")
    override(torch.ops.aten.mm.default, answer, HOOK_KEY_NAME)
    table = Table(torch.ops.aten.mm.default)
    enable(True)
    _, _, stock, replayed = (torch.ones(rows, 4) @ torch.ones(4, 2) for rows in (2, 3, 2, 3))
    found = asked, stock.tolist(), replayed.stride(), replayed.dtype
    if found != ([2, 3], [[4, 4], [4, 4]], (1, 3), torch.bfloat16):
        raise SystemExit(f"The library routed wrongly: {found}")
