"""Describes the memory that a program's steps read and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from uncliff.pytorch.kernels.cpu.program.sizes import Size, hint

Sizes = tuple[Size, ...]

DTYPE_CODES = {
    dtype: code
    for code, dtype in enumerate(
        (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64, torch.float64)
    )
}
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)


class Unsupported(Exception):
    """Says that native steps cannot do something, so that ATen has to."""


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor. It is complete before any step reads it."""

    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    constant: float | None = None  # What every element is known to be.
    pieces: tuple[int, dict[int, View]] | None = None  # An axis, and by their starts all that is not zero.
    disjoint: bool = False  # No element is written twice, so its writers may run in any order.

    @property
    def whole(self) -> View:
        return View(self, self.sizes, self.strides, 0)

    @property
    def size_bytes(self) -> Size:
        return self.whole.extent * self.dtype.itemsize


class View(NamedTuple):
    buffer: Buffer
    sizes: Sizes
    strides: Sizes
    offset: Size

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def extent(self) -> Size:
        """Counts the elements from the first to the last."""
        extent: Size = 1
        for size, stride in zip(self.sizes, self.strides, strict=True):
            extent = extent + (size - 1) * stride
        return 0 if 0 in self.sizes else extent

    def strides_within(self, sizes: Sequence[Size]) -> Sizes:
        """Gives its strides once it is broadcast to these sizes."""
        missing = len(sizes) - self.rank
        pairs = zip(self.sizes, sizes[missing:], strict=False)
        # Tracing has guarded that two sizes which met are equal, though their formulas may differ.
        if missing < 0 or not all(own in (1, size) or hint(own) == hint(size) > 1 for own, size in pairs):
            raise Unsupported("The sizes are not known to agree.")
        own_strides = zip(self.sizes, self.strides, strict=True)
        return (0,) * missing + tuple(0 if size == 1 else stride for size, stride in own_strides)

    def narrowed(self, axis: int, start: Size, length: Size, step: int = 1) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(sizes), tuple(strides), self.offset + start * self.strides[axis])

    def unsqueezed(self, axes: Sequence[int]) -> View:
        """Inserts axes of size one, which get these places."""
        sizes, strides = list(self.sizes), list(self.strides)
        for axis in sorted(axes):
            sizes.insert(axis, 1)
            strides.insert(axis, 0)
        return View(self.buffer, tuple(sizes), tuple(strides), self.offset)
