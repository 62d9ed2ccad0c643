# mypy: ignore-errors
"""Computes batch, instance, group and RMS normalisation.

The first three see a tensor as [sets, items, channels, positions], where the items of a set share their statistics.
A program takes a block of channels and one split of a set's tiles, so a huge group is spread over many programs.
`sizes` are the channels, the positions, the tiles in a split, and the channels in a group.
"""

import triton
import triton.language as tl

from uncliff.pytorch.kernels.triton.device.indexing import in_units, revealed, unravel


@triton.jit
def _share(sizes, programs, tiles, L: tl.constexpr):
    """Gives what this program works on, its channels, and the place of each one's statistics."""
    sizes, tiles = revealed(sizes), revealed(tiles)
    set_, split, block = unravel(tl.program_id(0), revealed(programs))[0]
    start = split * sizes[2]
    end = tl.minimum(start + sizes[2], tiles[0] * tiles[3])
    channel = block * L.channels + tl.arange(0, L.channels)
    group = (set_ * sizes[0] + channel) // sizes[3]
    return (sizes, tiles, set_, split, block * L.channels, start, end), channel, channel < sizes[0], group


@triton.jit
def _tile(number, share, UNIT: tl.constexpr, L: tl.constexpr):
    """Gives a tile's 64-bit start, the offsets from there, the positions that exist, and the elements that do."""
    sizes, tiles, set_, _, first, _, _ = share
    item, block = unravel(tl.cast(number, tl.int32), tiles)[0]
    item, start = (set_ * tiles[0] + item).to(tl.int64), block * L.positions
    across, along = tl.arange(0, L.channels)[:, None], tl.arange(0, L.positions)[None, :]
    if L.channels_adjacent:
        channels, positions = in_units(sizes[0], UNIT), sizes[1]
        base, offsets = (item * positions + start) * channels + first, across + along * channels
    else:
        channels, positions = sizes[0], in_units(sizes[1], UNIT)
        base, offsets = (item * channels + first) * positions + start, across * positions + along
    there = start + along < positions
    return base, offsets, there, there & (first + across < channels)


@triton.jit
def _merged(count, mean, squares, added, added_mean):
    """Adds so many values to running moments, by Welford's and Chan's method, in which nothing cancels."""
    root = tl.rsqrt(tl.maximum(count + added, 1.0))  # Far cheaper than a division on AMD.
    distance = added_mean - mean
    step = distance * tl.where(count == 0, tl.minimum(added, 1.0), added * root * root)  # The first is exact.
    return count + added, mean + step, squares + (distance * count) * step


@triton.jit
def _pooled(count, mean, squares):
    """Joins moments along the second axis."""
    total = tl.sum(count, 1, keep_dims=True)
    weights = count * (1 / total)
    centre = tl.sum(weights * mean, 1, keep_dims=True)
    centre += tl.sum(weights * (mean - centre), 1, keep_dims=True)  # What the first sum rounded away.
    distance = mean - centre
    return total, centre, tl.sum(squares + (count * distance) * distance, 1, keep_dims=True)


@triton.jit
def _sum_tiles(input, gradient, centre, place, exists, share, UNIT: tl.constexpr, L: tl.constexpr):
    count = tl.zeros([1, L.positions], tl.float32)
    first = tl.zeros([L.channels, L.positions], tl.float32)
    second = tl.zeros([L.channels, L.positions], tl.float32)
    for number in range(share[5], share[6]):
        base, offsets, there, mask = _tile(number, share, UNIT, L)
        values = tl.load(input + base + offsets, mask, other=0.0).to(tl.float32)
        if gradient is None:
            count, first, second = _merged(count, first, second, there.to(tl.float32), values)
        else:
            factors = tl.load(gradient + base + offsets, mask, other=0.0).to(tl.float32)
            first += factors
            second += factors * (values - centre)
    if gradient is None:
        count, first, second = _pooled(tl.broadcast_to(count, first.shape), first, second)
        tl.store(place + 2, count, exists)
    else:
        first, second = tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)
    tl.store(place, first, exists)
    tl.store(place + 1, second, exists)


@triton.jit
def uncliff_norm_sums(input, gradient, means, partials, sizes, programs, tiles, L: tl.constexpr):
    """Writes [sets, channels, splits, 3]: the mean, the squares around it and the count.

    With a gradient, the first two are its sum and the sum of its products with the centred input.
    """
    share, channel, exists, group = _share(sizes, programs, tiles, L)
    centre = 0.0
    if gradient is not None:
        centre = tl.load(means + group, exists, other=0.0).to(tl.float32)[:, None]
    splits = revealed(programs)[3]
    place = partials + 3 * ((share[2] * share[0][0] + channel[:, None]) * splits + share[3])
    # Both forms are in one kernel, so that a size with another alignment compiles nothing.
    if L.channels_adjacent or share[0][1] % L.unit == 0:
        _sum_tiles(input, gradient, centre, place, exists[:, None], share, L.unit, L)
    else:
        _sum_tiles(input, gradient, centre, place, exists[:, None], share, 1, L)


@triton.jit
def _move_towards(place, value, momentum):
    old = tl.load(place).to(tl.float32)
    tl.debug_barrier()  # Every thread reads what one of them writes.
    tl.store(place, (momentum * value + (1 - momentum) * old).to(place.dtype.element_ty))


@triton.jit
def uncliff_norm_statistics(
    partials,
    means,
    scales,
    saved_means,
    saved_scales,
    running_means,
    running_variances,
    numbers,
    epsilon,
    momentum,
    L: tl.constexpr,
):
    """Joins one group's partial moments. A scale is the inverse of a deviation."""
    entries, group = revealed(numbers)[0], tl.program_id(0) + tl.zeros([1, 1], tl.int32)
    count = tl.zeros([1, L.positions], tl.float32)
    mean, squares = tl.zeros_like(count), tl.zeros_like(count)
    for start in range(0, entries, L.positions):
        entry = start + tl.arange(0, L.positions)[None, :]
        place, mask = partials + 3 * (group * entries + entry), entry < entries
        squares += tl.load(place + 1, mask, other=0.0)
        added, added_mean = tl.load(place + 2, mask, other=0.0), tl.load(place, mask, other=0.0)
        count, mean, squares = _merged(count, mean, squares, added, added_mean)
    count, mean, squares = _pooled(count, mean, squares)
    scale = tl.rsqrt(squares / count + epsilon)
    tl.store(means + group, mean)
    tl.store(scales + group, scale)
    if saved_means is not None:
        tl.store(saved_means + group, mean.to(saved_means.dtype.element_ty))
        tl.store(saved_scales + group, scale.to(saved_scales.dtype.element_ty))
    if running_means is not None:
        _move_towards(running_means + group, mean, momentum)
        _move_towards(running_variances + group, squares / (count - 1), momentum)


@triton.jit
def uncliff_norm_gradient_sums(
    partials, scales, weight, terms, weight_gradient, bias_gradient, numbers, count, L: tl.constexpr
):
    """Joins the partial sums of one group, for the input's gradient, and of one channel, for the parameters'."""
    sets, channels, splits, members = revealed(numbers)
    program, lanes = tl.program_id(0), tl.arange(0, L.positions)
    if program < sets * channels // members:
        first, second = tl.zeros([L.positions], tl.float32), tl.zeros([L.positions], tl.float32)
        for start in range(0, members * splits, L.positions):
            mask, entry = start + lanes < members * splits, program * members * splits + start + lanes
            factor = 1.0
            if weight is not None:
                factor = tl.load(weight + entry // splits % channels, mask, other=0.0).to(tl.float32)
            first += factor * tl.load(partials + 3 * entry, mask, other=0.0)
            second += factor * tl.load(partials + 3 * entry + 1, mask, other=0.0)
        tl.store(terms + 2 * program, tl.sum(first) / count)
        tl.store(terms + 2 * program + 1, tl.sum(second) / count * tl.load(scales + program).to(tl.float32))
    if weight is not None:  # noqa: SIM102
        if program < channels:
            of_bias, of_weight = tl.zeros([L.positions], tl.float32), tl.zeros([L.positions], tl.float32)
            for start in range(0, sets * splits, L.positions):
                exists, row = start + lanes < sets * splits, (start + lanes) // splits * channels + program
                place = partials + 3 * (row * splits + (start + lanes) % splits)
                scale = tl.load(scales + row // members, exists, other=0.0).to(tl.float32)
                of_bias += tl.load(place, exists, other=0.0)
                of_weight += scale * tl.load(place + 1, exists, other=0.0)
            tl.store(weight_gradient + program, tl.sum(of_weight).to(weight.dtype.element_ty))
            tl.store(bias_gradient + program, tl.sum(of_bias).to(weight.dtype.element_ty))


@triton.jit
def _write_tiles(input, gradient, result, factors, share, UNIT: tl.constexpr, L: tl.constexpr):
    centre, slope, shift, gain = factors
    for number in range(share[5], share[6]):
        base, offsets, _, mask = _tile(number, share, UNIT, L)
        values = (tl.load(input + base + offsets, mask).to(tl.float32) - centre[:, None]) * slope[:, None]
        values += shift[:, None]
        if gradient is not None:
            values += tl.load(gradient + base + offsets, mask).to(tl.float32) * gain[:, None]
        tl.store(result + base + offsets, values.to(result.dtype.element_ty), mask)


@triton.jit
def uncliff_norm_apply(
    input,
    gradient,
    result,
    means,
    scales,
    weight,
    bias,
    terms,
    saved_means,
    saved_scales,
    sizes,
    programs,
    tiles,
    epsilon,
    L: tl.constexpr,
):
    """Writes the output or the input's gradient. In evaluation, `scales` holds variances."""
    share, channel, exists, group = _share(sizes, programs, tiles, L)
    centre = tl.load(means + group, exists, other=0.0).to(tl.float32)
    scale = tl.load(scales + group, exists, other=1.0).to(tl.float32)
    if L.evaluates:
        scale = tl.rsqrt(scale + epsilon)
    if saved_means is not None:
        tl.store(saved_means + group, centre, exists & (share[3] == 0))
        tl.store(saved_scales + group, scale, exists & (share[3] == 0))
    gain, shift = scale, tl.zeros_like(scale)
    if weight is not None:
        gain *= tl.load(weight + channel, exists, other=0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + channel, exists, other=0.0).to(tl.float32)
    slope = gain
    if gradient is not None:
        shift = -scale * tl.load(terms + 2 * group, exists, other=0.0)
        slope = -scale * (scale * tl.load(terms + 2 * group + 1, exists, other=0.0))
    if L.channels_adjacent or share[0][1] % L.unit == 0:
        _write_tiles(input, gradient, result, (centre, slope, shift, gain), share, L.unit, L)
    else:
        _write_tiles(input, gradient, result, (centre, slope, shift, gain), share, 1, L)


@triton.jit
def uncliff_rms_norm(input, gradient, result, scales, weight, partials, numbers, epsilon, L: tl.constexpr):
    """Computes either pass for a span of rows, each of which is read once. `partials` get the weight's gradient."""
    rows, span = revealed(numbers)
    down, column = tl.arange(0, L.rows)[:, None], tl.arange(0, L.columns)[None, :]
    offsets, exists = down * L.width + column, column < L.width
    factors, total = 1.0, tl.zeros([L.rows, L.columns], tl.float32)
    if weight is not None:
        factors = tl.load(weight + column, exists, other=0.0).to(tl.float32)
    first = tl.program_id(0) * span
    for start in range(first, first + tl.minimum(span, rows - first), L.rows):
        base, there = tl.cast(start, tl.int64) * L.width, start + down < rows
        values = tl.load(input + base + offsets, there & exists, other=0.0).to(tl.float32)
        if gradient is None:
            scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / L.width + epsilon)
            tl.store(scales + start + down, scale, there)
            values = values * scale * factors
        else:
            scale = tl.load(scales + start + down, there, other=0.0)
            given = tl.load(gradient + base + offsets, there & exists, other=0.0).to(tl.float32)
            values *= scale
            total += given * values
            given *= factors
            values = scale * (given - values * (tl.sum(given * values, 1, keep_dims=True) / L.width))
        tl.store(result + base + offsets, values.to(result.dtype.element_ty), there & exists)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * L.width + column, tl.sum(total, 0, keep_dims=True), exists)
