# mypy: ignore-errors
"""Provides kernels that only move or add up memory."""

import triton
import triton.language as tl

from uncliff.pytorch.kernels.triton.device.indexing import constants, digits, revealed, strides_of, unravel


@triton.jit
def uncliff_to_channels_last(source, target, source_side, counter, programs, unit, L: tl.constexpr):
    """Copies a tensor to channels-last. `counter` covers the positions of one batch item."""
    if L.source.unit > 1 and revealed(unit)[0] == L.source.unit:
        _transpose(source, target, source_side, counter, programs, L.source, L)
    else:
        _transpose(source, target, source_side, counter, programs, L.unaligned, L)


@triton.jit
def _transpose(source, target, source_side, counter, programs, LAYOUT: tl.constexpr, L: tl.constexpr):
    strides, extents = strides_of(source_side[1], LAYOUT), revealed(counter)
    item, position_block, channel_block = unravel(tl.program_id(0), revealed(programs))[0]
    position = position_block * L.block + tl.arange(0, L.block)
    channel = channel_block * L.block + tl.arange(0, L.block)
    coordinates = unravel(position, extents)[0]
    offset, count = item * strides[0], 1
    for axis in tl.static_range(len(coordinates)):
        offset += coordinates[axis] * strides[axis + 1]
        count *= extents[3 * axis]
    count = count // LAYOUT.unit * LAYOUT.unit
    mask = (channel < L.channels)[:, None] & (position < count)[None, :]
    tile = tl.load(source + (channel[:, None] * strides[len(coordinates) + 1] + offset[None, :]), mask)
    tl.store(target + (channel[:, None] + ((item * count + position) * L.channels)[None, :]), tile, mask)


@triton.jit
def uncliff_conv_add_partials(partials, weight, bias, count, L: tl.constexpr):
    """Adds partial sums in a fixed order, so that a gradient repeats bit for bit, as with atomics it would not."""
    splits = revealed(count)[0]
    index = tl.program_id(0) * L.width + tl.arange(0, L.width)
    totals = tl.zeros([L.depth, L.width], tl.float32)
    for start in range(0, splits, L.depth):
        split = start + tl.arange(0, L.depth)
        mask = (split < splits)[:, None] & (index < L.size)[None, :]
        totals += tl.load(partials + (split[:, None] * L.size + index[None, :]), mask, other=0.0)
    total = tl.sum(totals, 0).to(weight.dtype.element_ty)

    coordinates = digits(index, constants(L.shape))
    offset = 0
    for axis in tl.static_range(len(coordinates)):
        offset += coordinates[axis] * L.strides[axis]
    tl.store(weight + offset, total, index < L.weights)
    if bias is not None:
        tl.store(bias + (index - L.weights), total, (index >= L.weights) & (index < L.size))
