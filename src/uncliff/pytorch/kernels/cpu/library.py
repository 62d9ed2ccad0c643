"""Loads the compiled library and picks its instruction set."""

from __future__ import annotations

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from uncliff.pytorch.kernels.cpu import interface, openmp

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # The fastest first.
_SUFFIXES = (".abi3.so", ".so", ".pyd")
_REBUILD = "Install a C compiler, then reinstall uncliff."


class UnavailableError(RuntimeError):
    """The native kernels cannot run here."""


@dataclass(frozen=True)
class Library:
    instruction_set: str
    kernels: interface.Kernels
    parallel: bool


def load(path: Path, forced: str | None = None) -> Library:
    try:
        handle = ctypes.CDLL(str(path))
        version = handle.uncliff_interface_version()
    except (OSError, AttributeError) as error:
        raise UnavailableError(f"The native CPU kernels did not load ({error}). {_REBUILD}") from error
    if version != interface.VERSION:
        raise UnavailableError(
            f"The native CPU kernels were built for another version of uncliff. {_REBUILD}"
        )

    handle.uncliff_kernels.restype = ctypes.POINTER(interface.Kernels)
    runnable = {name: found for name in INSTRUCTION_SETS if (found := handle.uncliff_kernels(name.encode()))}
    name = forced or next(iter(runnable))
    if name not in runnable:
        raise UnavailableError(
            f"UNCLIFF_ISA asks for {name}, and this processor runs {', '.join(runnable)}. "
            "Set it to one of those, or unset it."
        )
    entry_points = openmp.entry_points()
    if entry_points:
        handle.uncliff_use_openmp(*entry_points)
    return Library(name, runnable[name].contents, parallel=entry_points is not None)


def installed_path() -> Path:
    for suffix in _SUFFIXES:
        for path in sorted(Path(__file__).parent.glob(f"_native*{suffix}")):
            return path
    raise UnavailableError(
        "The native CPU kernels (depthwise and dense convolution, matrix product) were not built "
        f"when uncliff was installed. {_REBUILD}"
    )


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
