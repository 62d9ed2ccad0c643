# mypy: ignore-errors
# ruff: noqa: RUF005
"""Computes convolution as a matrix product whose matrix of patches is never written out."""

import triton
import triton.language as tl

from uncliff.pytorch.kernels.triton.device.indexing import (
    constants,
    digits,
    first_tap,
    revealed,
    strides_of,
    unravel,
)
from uncliff.pytorch.kernels.triton.device.products import (
    THREADS_FOLLOW_FIRST_AXIS,
    at_true_scale,
    gather,
    is_other_launches_turn,
    multiply_add,
    patch_entries,
)


@triton.jit
def uncliff_gemm_conv(
    source, weight, bias, target, left_peak, right_peak, source_side, target_side, counter, L: tl.constexpr
):
    """Multiplies [positions, patch] times [patch, channels], forward or backward.

    A strided backward pass is one product for each phase of the stride, over only the taps that reach
    that phase. Phases that read the same sources are folded into the columns of one product.
    """
    if left_peak is not None:  # noqa: SIM102
        if is_other_launches_turn(left_peak, right_peak, L.arithmetic):
            return
    AXES: tl.constexpr = len(L.walks)
    sizes, strides = revealed(source_side[0]), strides_of(source_side[1], L.source)
    row_block, group, phase, column_block = digits(tl.program_id(0), constants(L.programs))
    coordinates, inside = unravel(row_block * L.rows + tl.arange(0, L.rows), revealed(counter))
    phases = digits(phase, constants(L.phases))
    column = column_block * L.columns + tl.arange(0, L.columns)
    channel, folds = _channel_and_folds(column, L)
    column_exists = column < L.channels * L.fold_count

    filters = group * L.group_stride + channel * L.weight_strides[0]
    origins, counts, taps = [], [], 1
    for axis in tl.static_range(AXES):
        tap, origin = first_tap(phases[axis] - L.shifts[axis], L.walks[axis])
        count = tl.maximum(L.walks[axis].taps - tap + L.walks[axis].tap_step - 1, 0) // L.walks[axis].tap_step
        origins = origins + [
            origin + coordinates[axis] * (1 if L.walks[axis].backward else L.walks[axis].stride)
        ]
        counts, taps = counts + [tl.maximum(count, 1)], taps * count
        if axis > 0:
            filters += (tap + folds[axis]) * L.weight_strides[axis]

    total = tl.zeros([L.rows, L.columns], tl.float32)
    if L.patch.blocks_per_tap > 0:
        steps = taps * L.patch.blocks_per_tap
    else:
        steps = (taps * L.patch.channels + L.patch.block - 1) // L.patch.block
    for step in range(steps):
        entries = patch_entries(tl.cast(step, tl.int32), counts, tl.maximum(taps, 1), L.patch)
        patches = gather(source, sizes, strides, group, origins, inside, entries, L)
        within = entries[0] * L.weight_strides[AXES]
        for axis in tl.static_range(1, AXES):
            within += entries[1][axis] * (L.walks[axis].tap_step * L.weight_strides[axis])
        mask = entries[2][:, None] & column_exists[None, :]
        weights = tl.load(weight + (within[:, None] + filters[None, :]), mask, other=0.0)
        total = multiply_add(patches, weights, total, L.arithmetic)

    total = at_true_scale(total, L.arithmetic)
    channel += group * L.channels
    if bias is not None:
        total += tl.load(bias + channel * L.bias_stride, column_exists, other=0.0).to(tl.float32)[None, :]
    rows, columns = (coordinates, phases, inside), (channel, folds, column_exists)
    if L.stored_unit > 1:
        first = column_block * L.columns + tl.arange(0, L.columns // L.stored_unit) * L.stored_unit
        columns = (group * L.channels + first, folds, first < L.channels)
    _scatter(target, target_side, rows, columns, total.to(target.dtype.element_ty), L)


@triton.jit
def _channel_and_folds(column, L: tl.constexpr):
    if L.fold_count == 1:
        channel, fold = column, 0
    elif L.target.channels_adjacent:
        channel, fold = column % L.channels, column // L.channels
    else:
        channel, fold = column // L.fold_count, column % L.fold_count
    return channel, digits(fold, constants(L.folds))


@triton.jit
def _scatter(target, side, rows, columns, values, L: tl.constexpr):
    TURNED: tl.constexpr = (
        L.stores_along_positions != THREADS_FOLLOW_FIRST_AXIS and not L.target.channels_adjacent
    )
    DOWN: tl.constexpr = 0 if TURNED else 1
    sizes, strides = revealed(side[0]), strides_of(side[1], L.target)
    coordinates, phases, inside = rows
    channel, folds, exists = columns
    start, shift = coordinates[0] * strides[0], channel * strides[len(L.walks)]
    mask = tl.expand_dims(inside, DOWN) & tl.expand_dims(exists, 1 - DOWN)
    for axis in tl.static_range(1, len(L.walks)):
        index = coordinates[axis]
        if L.walks[axis].backward and L.walks[axis].stride > 1:
            index = index * L.walks[axis].stride + phases[axis] - L.shifts[axis]
            reached = tl.expand_dims(index, DOWN)
            if L.folds[axis] > 1:
                shift += folds[axis] * strides[axis]
                reached += tl.expand_dims(folds[axis], 1 - DOWN)
            mask &= reached.to(tl.uint32) < sizes[axis]
        start += index * strides[axis]
    offset = tl.expand_dims(start, DOWN) + tl.expand_dims(shift, 1 - DOWN)
    if L.stored_unit > 1:  # Given two axes, Triton stores a product's elements one by one on RDNA.
        vectors = tl.reshape(values, [L.rows, L.columns // L.stored_unit, L.stored_unit])
        lanes = tl.arange(0, L.stored_unit)[None, None, :]
        tl.store(target + (offset[:, :, None] + lanes), vectors, mask[:, :, None])
    else:
        tl.store(target + offset, tl.trans(values) if TURNED else values, mask)


@triton.jit
def uncliff_gemm_conv_weights(
    source,
    gradient,
    partials,
    left_peak,
    right_peak,
    source_side,
    gradient_side,
    counter,
    span,
    L: tl.constexpr,
):
    """Multiplies [channels, positions] times [positions, patch], over one span of the positions."""
    if left_peak is not None:  # noqa: SIM102
        if is_other_launches_turn(left_peak, right_peak, L.arithmetic):
            return
    AXES: tl.constexpr = len(L.walks)
    sizes, strides = revealed(source_side[0]), strides_of(source_side[1], L.source)
    gradient_strides, extents = strides_of(gradient_side[1], L.gradient), revealed(counter)
    split, group, row_block, column_block = digits(tl.program_id(0), constants(L.programs))
    channel = row_block * L.rows + tl.arange(0, L.rows)
    channel_offset = (group * L.channels + channel) * gradient_strides[AXES]
    entries = patch_entries(column_block, constants(L.kernel), tl.full([], L.taps, tl.int32), L.patch)

    TURNED: tl.constexpr = THREADS_FOLLOW_FIRST_AXIS and not L.gradient.channels_adjacent
    DOWN: tl.constexpr = 0 if TURNED else 1
    total = tl.zeros([L.rows, L.patch.block], tl.float32)
    length = revealed(span)[0]
    for start in range(split * length, (split + 1) * length, L.depth):
        position = start + tl.arange(0, L.depth)
        coordinates, inside = unravel(position, extents)
        origins, offset = [], position * gradient_strides[AXES - 1] if L.evenly_spaced else 0
        for axis in tl.static_range(AXES):
            origins = origins + [coordinates[axis] * L.walks[axis].stride - L.walks[axis].padding]
            if not L.evenly_spaced:
                offset += coordinates[axis] * gradient_strides[axis]
        mask = tl.expand_dims(channel < L.channels, DOWN) & tl.expand_dims(inside, 1 - DOWN)
        place = gradient + (tl.expand_dims(channel_offset, DOWN) + tl.expand_dims(offset, 1 - DOWN))
        gradients = tl.load(place, mask, other=0.0)
        patches = gather(source, sizes, strides, group, origins, inside, entries, L)
        total = multiply_add(tl.trans(gradients) if TURNED else gradients, patches, total, L.arithmetic)

    tap = 0
    for axis in tl.static_range(1, AXES):
        tap = tap * L.walks[axis].taps + entries[1][axis]
    if L.patch.blocks_per_tap > 0:
        entry = tap * L.patch.channels + entries[0]
    else:
        entry = column_block * L.patch.block + tl.arange(0, L.patch.block)
    filters = (split * L.programs[1] + group) * L.channels + channel
    place = partials + (filters[:, None] * (L.taps * L.patch.channels) + entry[None, :])
    tl.store(place, at_true_scale(total, L.arithmetic), (channel < L.channels)[:, None] & entries[2][None, :])
