"""Describes a call of one kernel, whose structure may hold sizes that vary."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.program.sizes import Size, Varying
from uncliff.pytorch.kernels.cpu.program.views import Buffer, View


@dataclass(frozen=True, eq=False)
class KernelStep:
    kernel: str  # As in the C sources' `KERNEL(name)`.
    problem: Sequence[Size]
    tensors: Sequence[View | None]
    writes: frozenset[Buffer]

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(each.buffer for each in self.tensors if each) - self.writes


def words_of(structure: str, **fields: Any) -> list[Size]:
    """Lays out a shared structure of eight-byte fields. What is left out is zero."""
    return _words(library.structure(structure), fields)


def _words(ctype: Any, value: Any) -> list[Size]:
    count = ctypes.sizeof(ctype) // 8
    if value is None:
        return [0] * count
    if ctype is ctypes.c_int64:
        return [value if isinstance(value, Varying) else int(value)]
    if ctype is ctypes.c_double:
        return [ctypes.c_int64.from_buffer(ctypes.c_double(value)).value]
    if isinstance(value, Mapping):
        if unknown := value.keys() - dict(ctype._fields_).keys():
            raise KeyError(f"{ctype.__name__} has no field {min(unknown)}")
        return [word for name, kind in ctype._fields_ for word in _words(kind, value.get(name))]
    words = [word for item in value for word in _words(ctype._type_, item)]
    return words + [0] * (count - len(words))
