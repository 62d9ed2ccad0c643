# mypy: ignore-errors
# ruff: noqa: RUF005
"""Adds values at indices, and gathers the gradient of interpolation. One thread writes each sum.

A thread takes a few adjacent columns. Whether they are aligned is decided at run time, so that no size compiles.
"""

import triton
import triton.language as tl

from uncliff.pytorch.kernels.triton.device.indexing import in_units, revealed, unravel

# A key is an offset in the table plus _FIRST. The two below it sort first, and are never written to.
_BAD, _SKIPPED, _FIRST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _dot(coordinates, strides):
    offset = coordinates[0] * strides[0]
    for axis in tl.static_range(1, len(coordinates)):
        offset += coordinates[axis] * strides[axis]
    return offset


@triton.jit
def _with_index(key, indices, numbers, coordinates, inside, WRAPS: tl.constexpr):
    """Moves keys along one axis of the table. `numbers` has the index's strides, and three more for that axis."""
    numbers = revealed(numbers)
    size, stride, skipped = (
        numbers[len(coordinates)],
        numbers[len(coordinates) + 1],
        numbers[len(coordinates) + 2],
    )
    index = tl.load(indices + _dot(coordinates, numbers), inside, other=0).to(tl.int64)
    if WRAPS:
        index = tl.where(index < 0, index + size, index)
    moved = tl.where(index == skipped, _SKIPPED, key + index.to(tl.int32) * stride)
    return tl.where((index >= 0) & (index < size) & (key != _BAD), moved, _BAD)


@triton.jit
def uncliff_scatter_keys(keys, first, second, third, fourth, rows, table_strides, numbers, L: tl.constexpr):
    """Says where in the table each row of values goes."""
    row = tl.program_id(0) * L.threads + tl.arange(0, L.threads)
    coordinates, inside = unravel(row, revealed(rows))
    key = _dot(coordinates, revealed(table_strides)) + _FIRST
    key = _with_index(key, first, numbers[0], coordinates, inside, L.wraps)
    if second is not None:
        key = _with_index(key, second, numbers[1], coordinates, inside, L.wraps)
    if third is not None:
        key = _with_index(key, third, numbers[2], coordinates, inside, L.wraps)
    if fourth is not None:
        key = _with_index(key, fourth, numbers[3], coordinates, inside, L.wraps)
    tl.store(keys + row, key, inside)


@triton.jit
def _sum_chunks(
    table, values, keys, order, left, left_keys, sizes, threads, alpha, UNIT: tl.constexpr, L: tl.constexpr
):
    coordinates, inside = unravel(tl.program_id(0) * L.threads + tl.arange(0, L.threads)[:, None], threads)
    chunk, piece = tl.where(inside, coordinates[0], 0), coordinates[1]
    width, finishes = in_units(sizes[1], UNIT), sizes[3] > 0
    column, start = piece * UNIT + tl.arange(0, UNIT)[None, :], chunk * L.depth
    last = tl.minimum(start + L.depth, sizes[0]) - 1
    first_key = tl.load(keys + start)
    key, head, total = first_key, tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for step in range(0, L.depth, L.batch):
        # A batch's loads come before its stores, past which the compiler would not move them.
        owners, added, olds, writes = [key], [], [], []
        for number in tl.static_range(L.batch):
            row = start + step + number
            used = inside & (row <= last) & (key >= _FIRST)
            following = tl.load(keys + tl.minimum(row + 1, last))
            if order is not None:
                row = tl.load(order + tl.minimum(row, last)).to(tl.int32)
            write = used & (following != key) & (finishes | (key != first_key))
            added = added + [tl.load(values + (row * width + column), used, other=0.0)]
            olds = olds + [tl.load(table + (in_units(key - _FIRST, UNIT) + column), write)]
            owners, writes, key = owners + [following], writes + [write], following
        for number in tl.static_range(L.batch):
            total += added[number].to(tl.float32)
            new = (olds[number].to(tl.float32) + alpha * total).to(table.dtype.element_ty)
            tl.store(table + (in_units(owners[number] - _FIRST, UNIT) + column), new, writes[number])
            ends = owners[number + 1] != owners[number]
            head = tl.where(ends & (owners[number] == first_key), total, head)
            total = tl.where(ends, 0.0, total)
    if finishes:
        place, mask = table + (in_units(key - _FIRST, UNIT) + column), inside & (key >= _FIRST)
        tl.store(
            place, (tl.load(place, mask).to(tl.float32) + alpha * total).to(table.dtype.element_ty), mask
        )
    else:
        tl.store(left + (2 * chunk * width + column), head, inside)
        tl.store(left + ((2 * chunk + 1) * width + column), total, inside)
        tl.store(left_keys + 2 * chunk, first_key, inside & (piece == 0))
        tl.store(left_keys + 2 * chunk + 1, key, inside & (piece == 0))


@triton.jit
def uncliff_scatter_sums(table, values, keys, order, left, left_keys, sizes, threads, alpha, L: tl.constexpr):
    """Sums the rows of equal keys, in chunks of equal length, so that one common index delays nothing.

    A chunk's first and last keys may have rows in other chunks, so their sums are left to the next launch.
    `sizes` are the rows, the width, the columns of a thread, and whether this launch is the last.
    """
    sizes, threads = revealed(sizes), revealed(threads)
    if sizes[2] == L.unit:
        _sum_chunks(table, values, keys, order, left, left_keys, sizes, threads, alpha, L.unit, L)
    else:
        _sum_chunks(table, values, keys, order, left, left_keys, sizes, threads, alpha, 1, L)


@triton.jit
def _sum_taps(source, target, taps, sizes, threads, UNIT: tl.constexpr, L: tl.constexpr):
    thread = tl.program_id(0) * L.threads + tl.arange(0, L.threads)[:, None]
    coordinates, inside = unravel(thread, threads)
    outer, position, piece = coordinates
    inner, lanes = in_units(sizes[1], UNIT), tl.arange(0, UNIT)[None, :]
    first, end = tl.load(taps + position), tl.load(taps + position + 1)
    line = outer * sizes[0] * inner + piece * UNIT + lanes
    total = tl.zeros(line.shape, tl.float32)
    for step in range(0, sizes[3], L.batch):
        for number in tl.static_range(L.batch):
            tap = first + 2 * (step + number)
            used = inside & (tap < end)
            weight = tl.load(taps + tap + 1, used, other=0).to(tl.float32, bitcast=True)
            offset = line + tl.load(taps + tap, used, other=0) * inner
            total += weight * tl.load(source + offset, used, other=0.0).to(tl.float32)
    tl.store(target + (thread * UNIT + lanes), total.to(target.dtype.element_ty), inside)


@triton.jit
def uncliff_sum_taps(source, target, taps, sizes, threads, L: tl.constexpr):
    """Maps the middle axis of [outer, positions, inner].

    `taps` says where in itself each position's pairs of a source and a weight start, and then holds those.
    `sizes` are the source's positions, the inner size, the columns of a thread, and the most taps.
    """
    sizes, threads = revealed(sizes), revealed(threads)
    if sizes[2] == L.unit:
        _sum_taps(source, target, taps, sizes, threads, L.unit, L)
    else:
        _sum_taps(source, target, taps, sizes, threads, 1, L)
