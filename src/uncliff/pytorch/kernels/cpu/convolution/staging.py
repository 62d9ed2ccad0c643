"""Prepares the source of a convolution, padded and in float32 where it has to be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from uncliff.operators.problem import Operand
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import launcher

_ABSENT_AXIS = 1, 0, 1, 0


class Staging:
    """Holds the given ranges of the source, which may reach into its padding.

    The copy is no larger than those ranges: windows are never unfolded. `widens` asks for a copy of half
    precision even without padding, since one conversion here can save one for each tap later.
    """

    def __init__(self, source: Operand, ranges: Sequence[range], *, widens: bool) -> None:
        stored = [
            range(max(each.start, 0), min(each.stop, size))
            for each, size in zip(ranges, source.shape, strict=True)
        ]
        self.copies = stored != list(ranges) or (widens and source.dtype != "float32")
        if not self.copies:
            self.operand, self.origin = source, 0
            return
        shape = [len(each) for each in ranges]
        self.operand = operands.dense("float32", shape, channels_last=source.channels_last)
        self.origin = -_offset(ranges, self.operand)  # Where element zero of the source would lie.
        axes = [
            (len(whole), inner.start - whole.start, len(inner), stride)
            for whole, inner, stride in zip(ranges, stored, source.strides, strict=True)
        ]
        if source.channels_last:
            axes.append(axes.pop(1))
        if len(axes) == 3:  # The threads share out all but the last two axes.
            axes.insert(2, _ABSENT_AXIS)
        fields = zip(*[_ABSENT_AXIS] * (5 - len(axes)), *axes, strict=True)
        box = library.structure("Staging")(
            library.DTYPE_CODES[source.dtype], _offset(stored, source), *fields
        )
        self._launch = launcher("stage", box, tensors=2)

    def __call__(self, source: Tensor, space: Tensor | None) -> Tensor:
        if not self.copies:
            return source
        self._launch(*operands.addresses(source, space))
        return operands.present(space)


def space_for(stagings: Iterable[Staging]) -> Callable[[], Tensor | None]:
    """Gives a function that allocates the memory which these take in turn."""
    floats = [each.operand.elements for each in stagings if each.copies]
    return operands.allocator(operands.dense("float32", (max(1, *floats),))) if floats else lambda: None


def _offset(ranges: Sequence[range], operand: Operand) -> int:
    return sum(each.start * stride for each, stride in zip(ranges, operand.strides, strict=True))
