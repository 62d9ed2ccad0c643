# mypy: ignore-errors
"""Computes attention and its gradients a block of scores at a time, so that the scores are never stored.

A group is one head of keys in one batch item. Its rows are its queries, each with every head that shares those keys.
`sizes` are the key heads, the rows, the keys, a length that is the kernel's own, and the two widths.
A side is (batch, head, position) strides, and lines are (pointer, offsets, which exist) of some rows or keys.
A program makes `L.columns` of a head's width, so wide heads take several, which each work out the scores.

A line past the end reads the last one again, and gets a weight of zero. Masking it would cost a branch for each load
where Triton has no buffer loads for AMD, as in version 3.5.
"""

import triton
import triton.language as tl

from uncliff.pytorch.kernels.triton.device.indexing import digits, in_units, revealed, revealed64
from uncliff.pytorch.kernels.triton.device.products import THREADS_FOLLOW_FIRST_AXIS, multiply_add

_LOG2_E = tl.constexpr(1.4426950408889634)
_BARRED = tl.constexpr(float("-inf"))


@triton.jit
def _row_lines(pointer, side, group, row, sizes, L: tl.constexpr, UNIT: tl.constexpr):
    strides = [in_units(each, UNIT) for each in revealed64(side)]
    pointer += group // sizes[0] * strides[0] + group % sizes[0] * L.sharing * strides[1]
    read = tl.minimum(row, sizes[1] - 1)
    offset = read // L.sharing * strides[2].to(tl.int32)
    if L.sharing > 1:
        offset += read % L.sharing * strides[1].to(tl.int32)
    return pointer, offset, row < sizes[1]


@triton.jit
def _key_lines(pointer, side, group, key, sizes, L: tl.constexpr):
    strides = [in_units(each, L.unit) for each in revealed64(side)]
    pointer += group // sizes[0] * strides[0] + group % sizes[0] * strides[1]
    return pointer, tl.minimum(key, sizes[2] - 1) * strides[2].to(tl.int32), key < sizes[2]


@triton.jit
def _load(lines, start, BLOCK: tl.constexpr, WIDTH: tl.constexpr, OVERHANGS: tl.constexpr):
    column = start + tl.arange(0, BLOCK)
    addresses = lines[0] + (lines[1][:, None] + column[None, :])
    return tl.load(addresses, (column < WIDTH)[None, :], other=0.0) if OVERHANGS else tl.load(addresses)


@triton.jit
def _step(lines, start, WIDTH: tl.constexpr, L: tl.constexpr):
    return _load(lines, start, L.depth, WIDTH, WIDTH % L.depth > 0)


@triton.jit
def _part(lines, start, WIDTH: tl.constexpr, L: tl.constexpr):
    return _load(lines, start, L.columns, WIDTH, L.parts * L.columns > WIDTH)


@triton.jit
def _store(lines, start, values, WIDTH: tl.constexpr, L: tl.constexpr):
    """Stores whole vectors. Given two axes, Triton stores single elements on AMD, and 3.5 compiles ten times longer."""
    vector = start + tl.arange(0, L.columns // L.unit)[None, :, None] * L.unit
    column, mask = vector + tl.arange(0, L.unit)[None, None, :], lines[2][:, None, None]
    if L.parts * L.columns > WIDTH:
        mask &= vector < WIDTH
    vectors = tl.reshape(values.to(lines[0].dtype.element_ty), [values.shape[0], L.columns // L.unit, L.unit])
    tl.store(lines[0] + (lines[1][:, None, None] + column), vectors, mask)


@triton.jit
def _dot_products(held, left, right, width, WIDTH: tl.constexpr, L: tl.constexpr):
    """Multiplies each left line by each right one. `held` is all of the left, if one step covers the width.

    The loop ends at a number that is not compiled in, or it would be unrolled, and spill.
    """
    total = tl.zeros([left[1].shape[0], right[1].shape[0]], tl.float32)
    if L.depth >= WIDTH:
        total = multiply_add(held, tl.trans(_step(right, 0, WIDTH, L)), total, L.arithmetic)
    else:
        for start in range(0, width, L.depth):
            ours, theirs = _step(left, start, WIDTH, L), _step(right, start, WIDTH, L)
            total = multiply_add(ours, tl.trans(theirs), total, L.arithmetic)
    return total


@triton.jit
def _add_weighted(total, weights, values, L: tl.constexpr):
    if L.arithmetic == "native":
        weights = weights.to(values.dtype)
    return multiply_add(weights, values, total, L.arithmetic)


@triton.jit
def _mask_entries(mask, side, group, row, key, sizes, DOWN: tl.constexpr, L: tl.constexpr):
    """Loads a tile of the mask, whose keys lie along axis `DOWN`, with neighbouring threads on neighbouring keys."""
    pointer, offset, _ = _row_lines(mask, side[:3], group, row, sizes, L, 1)
    along = tl.minimum(key, sizes[2] - 1) * revealed64(side)[3].to(tl.int32)
    FOLLOWED: tl.constexpr = 0 if THREADS_FOLLOW_FIRST_AXIS else 1
    if L.mask_has_rows:
        entries = tl.load(pointer + (tl.expand_dims(offset, FOLLOWED) + tl.expand_dims(along, 1 - FOLLOWED)))
        if DOWN != FOLLOWED:
            entries = tl.trans(entries)
    else:
        entries = tl.expand_dims(tl.load(pointer + along), 1 - DOWN)
    return entries


@triton.jit
def _masked(products, mask, side, group, row, key, sizes, scale, DOWN: tl.constexpr, L: tl.constexpr):
    """Gives the scores of products whose keys lie along axis `DOWN`.

    Scores are scaled here only if a mask is added to them. A mask may hold the least finite number, so they are
    never multiplied by more until the highest has been taken off.
    """
    exists = tl.expand_dims(key < sizes[2], 1 - DOWN)
    if mask is not None:
        entries = _mask_entries(mask, side, group, row, key, sizes, DOWN, L)
        if L.adds_mask:
            products = products * scale + entries.to(tl.float32)
        else:  # Added, as in stock, so that a NaN shows.
            products += tl.where(entries != 0, 0.0, _BARRED)
    if L.causal:
        exists = exists & (tl.expand_dims(key, 1 - DOWN) <= tl.expand_dims(row // L.sharing, DOWN))
    return tl.where(exists, products, _BARRED)


@triton.jit
def _weights(scores, highest, scale, L: tl.constexpr):
    return tl.exp2((scores - highest) * (_LOG2_E if L.adds_mask else scale * _LOG2_E))


@triton.jit
def _finite(highest):
    """Gives zero for a row that has met only barred keys, so that its weights are zero and not NaN."""
    return tl.where(highest == _BARRED, 0.0, highest)


@triton.jit
def _inverse(total):
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def _place(blocks, L: tl.constexpr):
    """Gives a program's group, its block of lines, its split and its first column."""
    group, block, split, part = digits(tl.program_id(0), revealed(blocks))
    return group, block, split, part * L.columns if L.parts > 1 else tl.full([], 0, tl.int32)


@triton.jit
def _keys_seen(block, sizes, L: tl.constexpr):
    return tl.minimum(sizes[2], (block * L.rows + L.rows - 1) // L.sharing + 1) if L.causal else sizes[2]


@triton.jit
def uncliff_attention(
    query, key, value, mask, output, sums, extents, blocks, scale,
    query_side, key_side, value_side, mask_side, output_side, L: tl.constexpr,
):  # fmt: skip
    """Attends over one span of the keys. `sums` takes each row's highest score, and its weights' inverse sum.

    With split keys, `output` is dense [groups, rows, splits, width], and neither it nor the sum is divided.
    The two statistics stay apart, since a logarithm added to a mask's -1e38 would be lost.
    """
    sizes, counts = revealed(extents), revealed(blocks)
    group, block, split, column = _place(blocks, L)
    block = counts[1] - 1 - block  # The longest causal programs start first.
    row = block * L.rows + tl.arange(0, L.rows)
    queries = _row_lines(query, query_side, group, row, sizes, L, L.unit)
    held = _step(queries, 0, L.width, L)

    highest, total = tl.full([L.rows], _BARRED, tl.float32), tl.zeros([L.rows], tl.float32)
    mixed = tl.zeros([L.rows, L.columns], tl.float32)
    first = split * sizes[3]
    for start in range(first, tl.minimum(first + sizes[3], _keys_seen(block, sizes, L)), L.keys):
        at = start + tl.arange(0, L.keys)
        products = _dot_products(
            held, queries, _key_lines(key, key_side, group, at, sizes, L), sizes[4], L.width, L
        )
        scores = _masked(products, mask, mask_side, group, row, at, sizes, scale, 1, L)
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights = _weights(scores, _finite(raised)[:, None], scale, L)
        fading = _weights(highest, _finite(raised), scale, L)
        values = _part(_key_lines(value, value_side, group, at, sizes, L), column, L.value_width, L)
        mixed = _add_weighted(mixed * fading[:, None], weights, values, L)
        highest, total = raised, total * fading + tl.sum(weights, 1)

    if L.splits_keys:
        before = group.to(tl.int64) * sizes[1] * counts[2]
        index = row * counts[2] + split
        lines = (output + before * L.value_width, index * L.value_width, queries[2])
    else:
        before, index = group.to(tl.int64) * sizes[1], row
        highest, total = _finite(highest), _inverse(total)
        mixed *= total[:, None]
        lines = _row_lines(output, output_side, group, row, sizes, L, L.unit)
    _store(lines, column, mixed, L.value_width, L)
    if sums is not None:
        writes = queries[2] & (column == 0)
        tl.store(sums + 2 * before + 2 * index, highest, writes)
        tl.store(sums + 2 * before + (2 * index + 1), total, writes)


@triton.jit
def uncliff_attention_join(
    partials, partial_sums, output, sums, extents, blocks, scale, side, L: tl.constexpr
):
    """Joins the splits of one row, of which there are at most `L.keys`."""
    sizes = revealed(extents)  # With the splits in place of the keys.
    group, row, _, column = _place(blocks, L)
    index, split = group.to(tl.int64) * sizes[1] + row, tl.arange(0, L.keys)
    exists, partial_sums = split < sizes[2], partial_sums + 2 * index * sizes[2]
    highests = tl.load(partial_sums + 2 * split, exists, other=_BARRED)
    highest = _finite(tl.max(highests))
    shares = _weights(highests, highest, scale, L)
    inverse = _inverse(tl.sum(shares * tl.load(partial_sums + (2 * split + 1), exists, other=0.0)))
    lines = (
        partials + index * sizes[2] * L.value_width,
        tl.minimum(split, sizes[2] - 1) * L.value_width,
        exists,
    )
    mixed = tl.sum(_part(lines, column, L.value_width, L) * shares[:, None], 0) * inverse
    lines = _row_lines(output, side, group, row + tl.arange(0, 1), sizes, L, L.unit)
    _store(lines, column, mixed[None, :], L.value_width, L)
    if sums is not None:
        tl.store(sums + 2 * index, highest, column == 0)
        tl.store(sums + 2 * index + 1, inverse, column == 0)


@triton.jit
def uncliff_attention_backward_rows(
    output, gradient, sums, table, extents, blocks, side, gradient_side, L: tl.constexpr
):
    """Makes a table of [groups, 3, rows], filled up with rows of no weight so that it loads wide and with no mask.

    Beside the two `sums` it has the weighted mean of a row's weights' gradients: its output times that one's gradient.
    """
    sizes = revealed(extents)
    group, block, _, _ = _place(blocks, L)
    row = block * L.rows + tl.arange(0, L.rows)
    outputs = _part(_row_lines(output, side, group, row, sizes, L, L.unit), 0, L.value_width, L)
    lines = _row_lines(gradient, gradient_side, group, row, sizes, L, L.unit)
    products = outputs.to(tl.float32) * _part(lines, 0, L.value_width, L).to(tl.float32)
    sums += 2 * group.to(tl.int64) * sizes[1]
    table += 3 * group.to(tl.int64) * sizes[3]
    tl.store(table + row, tl.load(sums + 2 * row, lines[2], other=-_BARRED), row < sizes[3])
    tl.store(table + sizes[3] + row, tl.load(sums + (2 * row + 1), lines[2], other=0.0), row < sizes[3])
    tl.store(table + 2 * sizes[3] + row, tl.sum(products, 1), row < sizes[3])


@triton.jit
def _statistics(table, group, row, sizes, L: tl.constexpr):
    length = in_units(sizes[3], L.rows)
    table += 3 * group.to(tl.int64) * length
    return tl.load(table + row), tl.load(table + length + row), tl.load(table + 2 * length + row)


@triton.jit
def _weights_again(scores, highest, scale, L: tl.constexpr):
    """Gives the forward pass's weights. Beside a mask's huge number, a score may round far up the second time."""
    return _weights(tl.where(scores > highest, highest, scores) if L.adds_mask else scores, highest, scale, L)


@triton.jit
def uncliff_attention_backward_queries(
    query, key, value, mask, gradient, table, target, extents, blocks, scale,
    query_side, key_side, value_side, mask_side, gradient_side, target_side, L: tl.constexpr,
):  # fmt: skip
    sizes = revealed(extents)
    group, block, _, column = _place(blocks, L)
    block = revealed(blocks)[1] - 1 - block
    row = block * L.rows + tl.arange(0, L.rows)
    queries = _row_lines(query, query_side, group, row, sizes, L, L.unit)
    gradients = _row_lines(gradient, gradient_side, group, row, sizes, L, L.unit)
    held_queries, held_gradients = (
        _step(queries, 0, L.width, L),
        _step(gradients, 0, L.value_width, L),
    )
    highest, inverse, mean = _statistics(table, group, row, sizes, L)

    total = tl.zeros([L.rows, L.columns], tl.float32)
    for start in range(0, _keys_seen(block, sizes, L), L.keys):
        at = start + tl.arange(0, L.keys)
        keys = _key_lines(key, key_side, group, at, sizes, L)
        values = _key_lines(value, value_side, group, at, sizes, L)
        products = _dot_products(held_queries, queries, keys, sizes[4], L.width, L)
        scores = _masked(products, mask, mask_side, group, row, at, sizes, scale, 1, L)
        # Undivided, the weights stay in float16's range.
        weights = _weights_again(scores, highest[:, None], scale, L)
        slopes = _dot_products(held_gradients, gradients, values, sizes[5], L.value_width, L) - mean[:, None]
        total = _add_weighted(total, weights * slopes, _part(keys, column, L.width, L), L)
    total *= (inverse * scale)[:, None]
    _store(_row_lines(target, target_side, group, row, sizes, L, L.unit), column, total, L.width, L)


@triton.jit
def uncliff_attention_backward_keys(
    query, key, value, mask, gradient, table, key_target, value_target, extents, blocks, scale,
    query_side, key_side, value_side, mask_side, gradient_side, key_target_side, value_target_side, L: tl.constexpr,
):  # fmt: skip
    """Gives the gradients of a block of keys and values. It visits every row that sees them, so needs no atomics."""
    sizes = revealed(extents)
    group, block, _, column = _place(blocks, L)
    at = block * L.keys + tl.arange(0, L.keys)
    keys = _key_lines(key, key_side, group, at, sizes, L)
    values = _key_lines(value, value_side, group, at, sizes, L)
    held_keys, held_values = _step(keys, 0, L.width, L), _step(values, 0, L.value_width, L)

    key_total, value_total = (
        tl.zeros([L.keys, L.columns], tl.float32),
        tl.zeros([L.keys, L.columns], tl.float32),
    )
    first = tl.minimum(block * L.keys, sizes[1] // L.sharing) * L.sharing if L.causal else 0
    for step in range(first // L.rows, tl.cdiv(sizes[1], L.rows)):
        row = step * L.rows + tl.arange(0, L.rows)
        queries = _row_lines(query, query_side, group, row, sizes, L, L.unit)
        gradients = _row_lines(gradient, gradient_side, group, row, sizes, L, L.unit)
        highest, inverse, mean = _statistics(table, group, row, sizes, L)
        products = _dot_products(held_keys, keys, queries, sizes[4], L.width, L)
        scores = _masked(products, mask, mask_side, group, row, at, sizes, scale, 0, L)
        weights = _weights_again(scores, highest[None, :], scale, L) * inverse[None, :]
        value_total = _add_weighted(value_total, weights, _part(gradients, column, L.value_width, L), L)
        slopes = _dot_products(held_values, values, gradients, sizes[5], L.value_width, L) - mean[None, :]
        key_total = _add_weighted(key_total, weights * slopes, _part(queries, column, L.width, L), L)
    _store(
        _key_lines(key_target, key_target_side, group, at, sizes, L), column, key_total * scale, L.width, L
    )
    _store(
        _key_lines(value_target, value_target_side, group, at, sizes, L),
        column,
        value_total,
        L.value_width,
        L,
    )
