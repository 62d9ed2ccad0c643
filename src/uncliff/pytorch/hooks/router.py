"""Drives the native router, which serves with no Python the calls that a policy has decided."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from array import array
from collections.abc import Iterable, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.errors import tolerate
from uncliff.pytorch.hooks import router_build
from uncliff.pytorch.kernels.cpu.launch import Recording
from uncliff.pytorch.tensors import Kernel

HOOK_KEY_NAME = "TESTING_ONLY_GenericWrapper"  # No tensor has it. The router sends its questions there.
_HOOK_KEY: Any = torch._C._parse_dispatch_key(HOOK_KEY_NAME)
_exclude = torch._C._dispatch_tls_set_dispatch_key_excluded
EVERY_THREAD = _ABSENT = -1
WORK_STEPS = 1024  # A line gives the growth of its work over this many steps.
_SCALAR_TYPES = {  # As c10::ScalarType numbers them.
    **dict(zip((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), range(5), strict=True)),
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result comes first.
    "hook": (c_void_p, c_char_p, c_char_p),
    "serve": (None, c_int64, c_int64),
    "forget": (None, c_void_p),
    "asked": (c_int64, c_void_p, c_void_p),
    "remember": (None, c_void_p, ctypes.POINTER(c_int64), c_int64, c_void_p, c_int64),
    "remember_line": (None, c_void_p, c_int64, ctypes.POINTER(c_int64), c_void_p),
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


class Point(NamedTuple):
    """Holds a call and its route, as the router's words."""

    key: list[int]
    launches: list[int]
    work: int


class Table:
    """Hooks one overload, for good, and holds its routes. Its Python hook must be at HOOK_KEY_NAME."""

    def __init__(self, operator: Any) -> None:
        assert _library is not None
        self._library, schema = _library, operator._schema
        self._table = _library.uncliff_hook(schema.name.encode(), schema.overload_name.encode())

    def forget(self) -> None:
        self._library.uncliff_forget(self._table)

    def remember(self, route: Route | None, launches: Sequence[int] = ()) -> None:
        """Has calls like the one that is in this thread's hook replayed, or without launches left to stock."""
        words = array("q", launches)
        self._library.uncliff_remember(
            self._table, _tally(route), route.work if route else 0, *words.buffer_info()
        )

    def point(self, route: Route | None, launches: Sequence[int]) -> Point | None:
        """Describes the call that is in this thread's hook."""
        key = ctypes.POINTER(c_int64)()
        length = self._library.uncliff_asked(self._table, ctypes.byref(key))
        return Point(key[:length], list(launches), route.work if route else 0) if length else None

    def remember_line(
        self, number: int, route: Route | None, first: Point, step: Point, steps: range
    ) -> None:
        """Serves the call that lies each of these numbers of steps from the first. See WORK_STEPS."""
        words = array("q")
        for point in (first, step):
            words.extend((*_listed(point.key), *_listed(point.launches), point.work))
        words.extend((steps[0], steps[-1]))
        self._library.uncliff_remember_line(self._table, number, _tally(route), words.buffer_info()[0])


def _tally(route: Route | None) -> c_int64 | None:
    return None if route is None or route.tally is None else _tallies.setdefault(id(route.tally), route.tally)


def load(path: object = None) -> bool:
    """Loads the router if it has been built, and tells whether it is loaded."""
    global _library
    with tolerate(OSError):
        if _library is None and (path := path or router_build.built_path()):
            library = ctypes.PyDLL(str(path))  # Its functions are too quick to release the interpreter for.
            for name, (result, *arguments) in _SIGNATURES.items():
                function = getattr(library, f"uncliff_{name}")
                function.restype, function.argtypes = result, arguments
            _library = library
    return _library is not None


def is_loaded() -> bool:
    return _library is not None


def build_in_background() -> bool:
    """Starts to build the router, at most once. Tells whether a build is still going on."""
    global _build
    if _build is None and (_build := router_build.start_build()) and sys.platform != "win32":
        with tolerate(OSError):  # Or it would hold up the script's threads.
            os.setpriority(os.PRIO_PROCESS, _build.pid, router_build.LOWEST_PRIORITY)
            if sys.platform == "linux":
                os.sched_setscheduler(_build.pid, os.SCHED_IDLE, os.sched_param(0))
    return _build is not None and _build.poll() is None


def serve(thread: int, *, in_deterministic_mode: bool = True) -> None:
    """Takes a thread's identifier, EVERY_THREAD or 0. The router sends other threads' calls to stock."""
    if _library:
        _library.uncliff_serve(thread, in_deterministic_mode)


def skip_in_this_thread(skips: bool) -> None:
    if _library:
        _exclude(_HOOK_KEY, skips)


def encoded(recording: Recording, out: int = _ABSENT) -> list[int] | None:
    """Gives a recording as the router's words. `out` is the place of an argument that is to hold the result."""

    def places(values: Iterable[int | None]) -> Iterable[int]:
        return _listed([_ABSENT if each is None else each for each in values])

    words = [out, *places(recording.results), len(recording.allocations)]
    for shape, strides, dtype in recording.allocations:
        if dtype not in _SCALAR_TYPES:
            return None
        words += _SCALAR_TYPES[dtype], *_listed(shape), *_listed(strides)
    words.append(len(recording.launches))
    for launch in recording.launches:
        problem = array("q", launch.problem + bytes(-len(launch.problem) % 8))
        words += launch.kernel, *_listed(problem), *places(launch.tensors), *_listed(launch.offsets)
    return words


def _listed(values: Sequence[int]) -> Iterable[int]:
    return len(values), *values


def main() -> None:
    """Tries a library that has just been built, so that a wrong one never loads in a script."""
    from uncliff.pytorch.hooks.overriding import override
    from uncliff.pytorch.kernels.cpu.launch import Allocation

    asked = []
    stand_in = encoded(Recording(2, [Allocation((3, 2), (1, 3), torch.bfloat16)], [], [2])) or ()

    def answer(backend: Any, args: Any, kwargs: Any) -> Any:
        asked.append(len(args[0]))
        table.remember(None, stand_in if len(args[0]) == 3 else ())
        return backend.stock(*args, **kwargs)

    if not load(sys.argv[1]):
        raise SystemExit("The library did not load.")
    override(torch.ops.aten.mm.default, answer, HOOK_KEY_NAME)
    table = Table(torch.ops.aten.mm.default)
    serve(EVERY_THREAD)
    _, _, stock, replayed = (torch.ones(rows, 4) @ torch.ones(4, 2) for rows in (2, 3, 2, 3))
    found = asked, stock.tolist(), replayed.stride(), replayed.dtype
    if found != ([2, 3], [[4, 4], [4, 4]], (1, 3), torch.bfloat16):
        raise SystemExit(f"The library routed wrongly: {found}")
