# mypy: ignore-errors
"""Computes batched matrix products. A matrix's side is its (batch, row, column) strides."""

import triton
import triton.language as tl

from uncliff.pytorch.kernels.triton.device.indexing import digits, in_units, revealed, revealed64
from uncliff.pytorch.kernels.triton.device.products import (
    at_true_scale,
    is_other_launches_turn,
    multiply_add,
)

_BAND = tl.constexpr(8)  # Blocks of rows that run together, and so share the right factor in the cache.


@triton.jit
def _load(pointer, side, item, row, column, rows, columns, LAYOUT: tl.constexpr):
    strides = [in_units(each, LAYOUT.unit) for each in revealed64(side)]
    if LAYOUT.adjacent == 0:
        down, rows = row, in_units(rows, LAYOUT.unit)
    else:
        down = row * strides[1].to(tl.int32)
    if LAYOUT.adjacent == 1:
        across, columns = column, in_units(columns, LAYOUT.unit)
    else:
        across = column * strides[2].to(tl.int32)
    addresses = pointer + item * strides[0] + (down[:, None] + across[None, :])
    return tl.load(addresses, (row < rows)[:, None] & (column < columns)[None, :], other=0.0)


@triton.jit
def _row_as_column(left, side, item, row, inner, depth, L: tl.constexpr):
    strides = [in_units(each, L.left.unit) for each in revealed64(side)]
    along = inner if L.left.adjacent == 1 else inner * strides[2].to(tl.int32)
    offset = along[:, None] + (row if L.left.adjacent == 0 else row * strides[1].to(tl.int32))[None, :]
    exists = inner < (in_units(depth, L.left.unit) if L.left.adjacent == 1 else depth)
    if L.left.adjacent == 1 and L.right.adjacent == 0 and L.left.unit == L.right.unit:
        # Each thread then loads the part of the row that it needs, so the loop has no barrier.
        offset = tl.broadcast_to(offset, [L.depth, L.columns])
    return tl.load(left + item * strides[0] + offset, exists[:, None], other=0.0)


@triton.jit
def _finish(total, addend, target, factors, sides, item, row, first, sizes, L: tl.constexpr):
    """Stores alpha times the product, plus beta times the addend."""
    total *= factors[0]
    if addend is not None:
        at = tl.arange(0, 1) if L.adds_one_row else row
        terms = _load(
            addend, sides[0], item, at, first + tl.arange(0, L.columns), sizes[0], sizes[1], L.addend
        )
        total += factors[1] * terms.to(tl.float32)
    UNIT: tl.constexpr = L.target.unit
    values = total.to(target.dtype.element_ty)
    strides = [in_units(each, UNIT) for each in revealed64(sides[1])]
    # With three axes, the tile is stored as whole vectors. Triton would store single elements of two on AMD.
    vector = first + tl.arange(0, L.columns // UNIT)[None, :, None] * UNIT
    offset = (row * strides[1].to(tl.int32))[:, None, None] + (vector + tl.arange(0, UNIT)[None, None, :])
    exists = (row < sizes[0])[:, None, None] & (vector < sizes[1])
    tl.store(
        target + item * strides[0] + offset, tl.reshape(values, [L.rows, L.columns // UNIT, UNIT]), exists
    )


@triton.jit
def uncliff_matmul(
    left, right, addend, target, left_peak, right_peak, extents, blocks, alpha, beta,
    left_side, right_side, addend_side, target_side, L: tl.constexpr,
):  # fmt: skip
    """Multiplies one tile over one span of the depth. Each span has a batch item of the target to itself.

    A tile of one row needs no matrix instructions: each thread keeps sums of its own until the end.
    """
    if left_peak is not None:  # noqa: SIM102
        if is_other_launches_turn(left_peak, right_peak, L.arithmetic):
            return
    sizes, counts = revealed(extents), revealed(blocks)  # Rows, columns, depth, and the steps of a span.
    item, split, tile = digits(tl.program_id(0), [counts[0], counts[1], counts[2] * counts[3]])
    band = tile // counts[3] // _BAND * _BAND
    within = tile - band * counts[3]
    height = tl.minimum(counts[2] - band, _BAND)
    row = (band + within % height) * L.rows + tl.arange(0, L.rows)
    first = within // height * L.columns
    column = first + tl.arange(0, L.columns)

    total = tl.zeros([L.depth if L.rows == 1 else L.rows, L.columns], tl.float32)
    for step in range(split * sizes[3], tl.minimum((split + 1) * sizes[3], tl.cdiv(sizes[2], L.depth))):
        inner = step * L.depth + tl.arange(0, L.depth)
        theirs = _load(right, right_side, item, inner, column, sizes[2], sizes[1], L.right)
        if L.rows == 1:
            ours = _row_as_column(left, left_side, item, row, inner, sizes[2], L)
            total += ours.to(tl.float32) * theirs.to(tl.float32)
        else:
            ours = _load(left, left_side, item, row, inner, sizes[0], sizes[2], L.left)
            total = multiply_add(ours, theirs, total, L.arithmetic)
    product = tl.sum(total, 0)[None, :] if L.rows == 1 else at_true_scale(total, L.arithmetic)
    sides = (addend_side, target_side)
    _finish(product, addend, target, (alpha, beta), sides, item * counts[1] + split, row, first, sizes, L)


@triton.jit
def uncliff_matmul_join(
    partials, addend, target, extents, blocks, alpha, beta, side, addend_side, target_side, L: tl.constexpr
):
    """Adds up the spans of part of one row, in a fixed order."""
    sizes = revealed(extents)  # Rows, columns and spans.
    item, at, block = digits(tl.program_id(0), revealed(blocks))
    row, column = at + tl.arange(0, 1), block * L.columns + tl.arange(0, L.columns)
    total = tl.zeros([1, L.columns], tl.float32)
    for split in range(sizes[2]):
        total += _load(partials, side, item * sizes[2] + split, row, column, sizes[0], sizes[1], L.left)
    _finish(
        total,
        addend,
        target,
        (alpha, beta),
        (addend_side, target_side),
        item,
        row,
        block * L.columns,
        sizes,
        L,
    )
