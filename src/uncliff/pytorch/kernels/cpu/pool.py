"""Switches the pool that keeps freed CPU tensors' pages, within a bound. It is in `csrc/pool.h`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator

import torch

from uncliff.errors import tolerate
from uncliff.pytorch.kernels.cpu import library
from uncliff.system.allocator import keep_freed_memory, release_freed_memory
from uncliff.system.usage import resident_bytes

_OFF, _PAUSED, _ON = range(3)
_users: list[object] = []


def pool_memory(undo: contextlib.ExitStack) -> bool:
    """Serves large tensors from the pool until `undo` is closed. Gives False where there can be none."""
    if (switch := _installed()) is None:
        return False

    def leave() -> None:
        _users.remove(undo)
        switch(_ON if _users else _OFF, resident_bytes())

    if not _users:
        release_freed_memory()  # No large tensor will fill the heap's holes.
        keep_freed_memory(False)  # Large tensors would have raised glibc's thresholds to these.
    _users.append(undo)
    undo.callback(leave)
    switch(_ON, resident_bytes())
    return True


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leaves new tensors to glibc for a while, and keeps the pool's pages."""
    switch = _installed() if _users else None
    if switch:
        switch(_PAUSED, resident_bytes())
    try:
        yield
    finally:
        if switch:
            switch(_ON if _users else _OFF, resident_bytes())


@functools.cache
def _installed() -> Callable[[int, int], None] | None:
    if sys.platform != "linux" or library.unavailable_reason():
        return None
    with tolerate(OSError, AttributeError):
        handle = library.current().handle
        install = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(("uncliff_pool_install", handle))
        torch.UntypedStorage(1, device="cpu")  # A lazy import that is bound later would undo the change.
        if install(ctypes.CDLL("libc10.so", mode=os.RTLD_NOLOAD)._handle):
            return ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int64)(("uncliff_pool_switch", handle))
    return None
