"""Tunes the C library's allocator, which serves every CPU tensor."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from uncliff.errors import tolerate

ALWAYS_FRESH_BYTES = 32 * 2**20  # From here glibc maps new pages for every tensor, unless told not to.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MADV_DONTNEED, _MADV_HUGEPAGE = 4, 14
_HUGE_PAGE_BYTES = 2 * 2**20
# Any mallopt call stops glibc adjusting its thresholds. These are the values that it works up to.
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: ALWAYS_FRESH_BYTES, _M_TRIM_THRESHOLD: 64 * 2**20}
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# Large tensors stay out of the heap, where they could fragment it, so this needs no proof of memory.
_CAUTIOUS = _USUAL | {_M_TRIM_THRESHOLD: 2**30}
_RETURNING = _USUAL | {_M_MMAP_THRESHOLD: 4 * 2**20}
_keeping: list[bool] = []  # For each plan that keeps freed memory, whether cautiously.


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(None)
    return library if hasattr(library, "gnu_get_libc_version") else None


def can_keep_freed_memory() -> bool:
    return _glibc() is not None


def keep_freed_memory(keep: bool, *, cautious: bool = False) -> bool:
    """Stops glibc handing freed tensors back, only to fault their pages in again. False without glibc."""
    library = _glibc()
    if library is None:
        return False
    for parameter, value in ((_CAUTIOUS if cautious else _KEEPING) if keep else _USUAL).items():
        library.mallopt(parameter, value)
    return True


def prefer_huge_pages(address: int, size_bytes: int) -> None:
    """Asks for huge pages under memory that is about to be filled: one fault then maps 2 MB."""
    start, end = -(-address // _HUGE_PAGE_BYTES), (address + size_bytes) // _HUGE_PAGE_BYTES
    if end > start and (library := _glibc()):
        length = ctypes.c_size_t((end - start) * _HUGE_PAGE_BYTES)
        library.madvise(ctypes.c_void_p(start * _HUGE_PAGE_BYTES), length, _MADV_HUGEPAGE)


def release_freed_memory() -> None:
    if library := _glibc():
        library.malloc_trim(0)


def release_library_pages(path: str | None) -> None:
    """Lets go of a loaded library's pages that are only copies of its file. Any that it needs again come back."""
    if not (library := _glibc()) or not path:
        return
    with tolerate(OSError):
        name = re.escape(bytes(Path(path).resolve()))
        read_only = rb"^(\w+)-(\w+) r-[-x]p .* " + name + rb"\n((?:[A-Z].*\n)+)"
        for first, last, facts in re.findall(read_only, Path("/proc/self/smaps").read_bytes(), re.MULTILINE):
            # A page that was written to would lose its changes.
            if re.findall(rb"\n(?:Anonymous|Swap): +(\d+)", facts) == [b"0", b"0"]:
                start, end = int(first, 16), int(last, 16)
                library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_DONTNEED)


def return_memory(undo: ExitStack) -> None:
    """Gives each tensor of a few megabytes pages of its own, until `undo` is closed.

    glibc cannot reuse an aligned block for another of the same size, so by chance a heap holds several.
    """
    if library := _glibc():
        undo.callback(lambda: keep_freed_memory(bool(_keeping), cautious=all(_keeping)))
        for parameter, value in _RETURNING.items():
            library.mallopt(parameter, value)


def keep_memory(undo: ExitStack, *, cautious: bool) -> bool:
    """Keeps freed memory until `undo` is closed. Returns False without glibc."""

    def release() -> None:
        _keeping.remove(cautious)
        keep_freed_memory(bool(_keeping), cautious=all(_keeping))

    _keeping.append(cautious)
    undo.callback(release)
    return keep_freed_memory(True, cautious=all(_keeping))
