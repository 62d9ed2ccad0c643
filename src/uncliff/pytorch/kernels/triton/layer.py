"""Describes one pass of a convolution as the kernels see it: a source, a target, and how taps join them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from uncliff.operators.problem import Operand, item_bytes
from uncliff.operators.sizes import Sizes

WIDEST_LOAD_BYTES = 16
MOST_INDICES = 2**31 - 2**16  # Leaves room for a last block that overhangs.
_MOST_STRIDE = 2**15  # The search for a phase's first tap squares it.


class Walk(NamedTuple):
    """Says how the taps of one axis follow each other."""

    backward: bool
    taps: int
    stride: int
    padding: int
    dilation: int
    tap_step: int  # Between the taps that reach one position of the target.
    gap: int  # Between the places of the source that they read.
    common: int  # The greatest divisor of the stride and the dilation.
    inverse: int  # Of the dilation modulo the stride, both without that divisor.

    @staticmethod
    def of(backward: bool, taps: int = 1, stride: int = 1, padding: int = 0, dilation: int = 1) -> Walk:
        common = math.gcd(stride, dilation)
        step, gap = (stride // common, -dilation // common) if backward else (1, dilation)
        return Walk(
            backward, taps, stride, padding, dilation, step, gap, common, pow(dilation // common, -1, step)
        )


class Layout(NamedTuple):
    """Says what is compiled in about a side's strides. It stays the same as the batch and the image change."""

    fixed: Sizes  # -1 for a stride that is given at launch.
    unit: int  # Divides those, and the width of rows that are adjacent.
    channels_adjacent: bool
    rows_adjacent: bool


@dataclass(frozen=True)
class Activation:
    """An activation or its gradient. Its axes are (batch, *spatial)."""

    channels: int
    channel_stride: int
    sizes: Sizes
    strides: Sizes
    any_width: bool = False  # The kernel must serve other widths too, and so cannot rely on this one.

    @staticmethod
    def of(operand: Operand, axes: Sizes) -> Activation:
        strides = [
            stride if size > 1 else 0 for size, stride in zip(operand.shape, operand.strides, strict=True)
        ]
        sizes = tuple(operand.shape[axis] for axis in axes)
        return Activation(operand.shape[1], strides[1], sizes, tuple(strides[axis] for axis in axes))

    @property
    def positions(self) -> int:
        return math.prod(self.sizes)

    @property
    def span(self) -> int:
        steps = zip((*self.sizes, self.channels), (*self.strides, self.channel_stride), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def channels_adjacent(self) -> bool:
        return self.channel_stride == 1

    @property
    def evenly_spaced(self) -> bool:
        steps = [self.strides[-1] * math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        return all(size == 1 or a == b for size, a, b in zip(self.sizes, steps, self.strides, strict=True))

    def as_channels_last(self) -> Activation:
        strides = (self.channels * math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes)))
        return replace(self, channel_stride=1, strides=tuple(strides))

    def layout(self, dtype: str, *, wide_rows: bool) -> Layout:
        """Gives the layout.

        `wide_rows` is for a kernel that can use aligned rows.
        """
        pitch = self.strides[-1]
        compiled_in = pitch <= 1 or (self.channels_adjacent and pitch == self.channels)
        fixed = (
            *[-1] * (len(self.sizes) - 1),
            pitch if compiled_in else -1,
            1 if self.channels_adjacent else -1,
        )
        given = [
            each for each, known in zip((*self.strides, self.channel_stride), fixed, strict=True) if known < 0
        ]
        rows_adjacent, widest = wide_rows and pitch == 1, WIDEST_LOAD_BYTES // item_bytes(dtype)
        if rows_adjacent:
            unit = 1 if self.any_width else math.gcd(widest, self.sizes[-1], *given)
        else:
            unit = math.gcd(widest, self.channels, *given) if self.channels_adjacent else 1
        return Layout(fixed, unit, self.channels_adjacent, rows_adjacent)


@dataclass(frozen=True)
class Layer:
    """One pass of a convolution. The weight gradient reads the target too, which is then the output's gradient."""

    direction: Literal["forward", "backward", "weights"]
    dtype: str
    groups: int
    walks: tuple[Walk, ...]
    source: Activation
    target: Activation
    weight: Operand  # The one that is read or, for its gradient, written.
    axes: Sizes  # Of the tensors, for each walk.
    bias_stride: int
    sums_bias: bool

    @property
    def kernel(self) -> Sizes:
        return tuple(walk.taps for walk in self.walks)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def group_sources(self) -> int:
        return self.source.channels // self.groups

    @property
    def group_targets(self) -> int:
        return self.target.channels // self.groups

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    @property
    def sides_read(self) -> tuple[Activation, ...]:
        return (self.source, self.target) if self.direction == "weights" else (self.source,)

    @property
    def widest_vector(self) -> int:
        return WIDEST_LOAD_BYTES // item_bytes(self.dtype)

    @property
    def for_any_width(self) -> Layer:
        return replace(
            self, source=replace(self.source, any_width=True), target=replace(self.target, any_width=True)
        )

    def tap_strides(self, weight_strides: Sizes) -> Sizes:
        """Gives the weight's stride for each spatial axis."""
        return tuple(weight_strides[axis] for axis in self.axes[1:])

    def fits_32_bits(self) -> bool:
        weight = Activation.of(
            self.weight, tuple(axis for axis in range(len(self.weight.shape)) if axis != 1)
        )
        reaches = [
            max(read, written) + 2 * walk.padding + (walk.taps + 1) * walk.dilation * walk.stride
            for walk, read, written in zip(self.walks, self.source.sizes, self.target.sizes, strict=True)
        ]
        # Part of an address, which may lie in the padding, can be added to a pointer by itself.
        overhang = sum(
            (walk.padding + walk.stride + walk.taps * walk.dilation) * stride
            for walk, stride in zip(self.walks[1:], self.source.strides[1:], strict=True)
        )
        spans = (
            self.source.span + overhang,
            self.target.span,
            weight.span,
            self.bias_stride * self.target.channels,
        )
        counts = (side.positions * side.channels for side in (self.source, self.target))
        strides_fit = all(walk.stride <= _MOST_STRIDE for walk in self.walks)
        return strides_fit and max(*spans, *counts, *reaches) <= MOST_INDICES


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two_above(size: int) -> int:
    return 1 << (size - 1).bit_length()
