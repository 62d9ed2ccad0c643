"""The source of a convolution, padded and in float32 where it has to be."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from uncliff.model.problem import Operand
from uncliff.pytorch.kernels.cpu import operands


class Staging:
    """Holds the given ranges of the source, which may reach into its padding.

    The copy is no larger than those ranges: windows are never unfolded. Where windows overlap, one
    conversion of half precision here saves one for each tap later.
    """

    def __init__(self, source: Operand, ranges: Sequence[range], *, windows_overlap: bool) -> None:
        stored = [
            range(max(each.start, 0), min(each.stop, size))
            for each, size in zip(ranges, source.shape, strict=True)
        ]
        self._padded = stored != list(ranges)
        self.copies = self._padded or (windows_overlap and source.dtype != "float32")
        if not self.copies:
            self.operand, self.origin = source, 0
            return
        shape = [len(each) for each in ranges]
        self.operand = operands.dense("float32", shape, channels_last=source.channels_last)
        self.origin = -_offset(ranges, self.operand)  # Where element zero of the source would lie.
        self._allocate = operands.allocator(self.operand)
        self._stored_shape = tuple(len(each) for each in stored)
        self._from = (source.strides, _offset(stored, source))
        self._to = (self.operand.strides, self.origin + _offset(stored, self.operand))

    def __call__(self, source: Tensor) -> Tensor:
        if not self.copies:
            return source
        staged = self._allocate()
        if self._padded:
            staged.zero_()
        if all(self._stored_shape):
            strides, offset = self._from
            stored = source.detach().as_strided(self._stored_shape, strides, source.storage_offset() + offset)
            staged.as_strided(self._stored_shape, *self._to).copy_(stored)
        return staged


def _offset(ranges: Sequence[range], operand: Operand) -> int:
    return sum(each.start * stride for each, stride in zip(ranges, operand.strides, strict=True))
