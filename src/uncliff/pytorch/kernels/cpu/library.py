"""Loads the compiled library, picks its instruction set, and reads the structures that it declares."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.kernels.cpu import openmp

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # The fastest first.
INTERFACE_VERSION = 8
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2}
MAX_AXES = 4  # Of an Index.

_SCALARS = {"i64": ctypes.c_int64, "double": ctypes.c_double, "uint32_t": ctypes.c_uint32}
_SUFFIXES = (".abi3.so", ".so", ".pyd")
_REBUILD = "Install a C compiler, then reinstall uncliff."
_STALE = f"The native CPU kernels were built for another version of uncliff. {_REBUILD}"


class UnavailableError(RuntimeError):
    """Says that the native kernels cannot run here."""


@dataclass(frozen=True)
class Library:
    handle: ctypes.CDLL
    instruction_set: str
    lanes: int
    parallel: bool

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        """Finds a function of this instruction set, given the ctypes of its result and arguments."""
        try:
            return _function(self.handle, f"uncliff_{name}_{self.instruction_set}", result, arguments)
        except AttributeError as error:
            raise UnavailableError(_STALE) from error


@functools.cache
def _function(handle: ctypes.CDLL, name: str, result: Any, arguments: tuple[Any, ...]) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, handle))


def load(path: Path, forced: str | None = None) -> Library:
    try:
        handle = ctypes.CDLL(str(path))
        version = handle.uncliff_interface_version()
    except (OSError, AttributeError) as error:
        raise_if_interruption(error)
        raise UnavailableError(f"The native CPU kernels did not load ({error}). {_REBUILD}") from error
    if version != INTERFACE_VERSION:
        raise UnavailableError(_STALE)

    runnable = {name: lanes for name in INSTRUCTION_SETS if (lanes := handle.uncliff_lanes(name.encode()))}
    name = forced or next(iter(runnable))
    if name not in runnable:
        raise UnavailableError(
            f"UNCLIFF_ISA asks for {name}, and this processor runs {', '.join(runnable)}. "
            "Set it to one of those, or unset it."
        )
    entry_points = openmp.entry_points()
    if entry_points:
        handle.uncliff_use_openmp(*entry_points)
    return Library(handle, name, runnable[name], parallel=entry_points is not None)


def installed_path() -> Path:
    for suffix in _SUFFIXES:
        for path in sorted(Path(__file__).parent.glob(f"_native*{suffix}")):
            return path
    raise UnavailableError(f"The native CPU kernels were not built when uncliff was installed. {_REBUILD}")


@functools.cache
def _outcome() -> Library | str:
    try:
        return load(installed_path(), os.environ.get("UNCLIFF_ISA"))
    except UnavailableError as error:
        return str(error)


def current() -> Library:
    outcome = _outcome()
    if isinstance(outcome, str):
        raise UnavailableError(outcome)
    return outcome


def unavailable_reason() -> str | None:
    outcome = _outcome()
    return outcome if isinstance(outcome, str) else None


def instruction_set() -> str | None:
    return None if unavailable_reason() else current().instruction_set


@functools.cache
def structure(name: str) -> Any:
    """Makes the ctypes structure that the C sources declare with `SHARED(name, ...)`."""
    try:
        text = ctypes.c_char.in_dll(current().handle, f"uncliff_fields_of_{name}")
    except ValueError as error:
        raise_if_interruption(error)
        raise UnavailableError(_STALE) from error
    fields = []
    for kind, declarators in re.findall(r"(\w+) ([^;]+);", ctypes.string_at(ctypes.addressof(text)).decode()):
        for declarator in declarators.split(","):
            field, *sizes = re.findall(r"\w+", declarator)
            ctype: Any = _SCALARS.get(kind) or structure(kind)
            for size in reversed(sizes):
                ctype = ctype * int(size)
            fields.append((field, ctype))
    # With no instance dictionary, a misspelt field is an error.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def index_of(axes: Sequence[Sequence[int]]) -> Any:
    """Makes an Index of axes, each of which is a size and then its stride in each tensor."""
    sizes, *strides = zip(*axes, strict=True)
    return structure("Index")(len(axes), sizes, tuple(strides))
