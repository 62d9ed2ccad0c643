/* Tiles of a product that take a quarter fewer multiplications, for processors whose adders would sit idle.
 *
 * By Winograd's identity, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two terms depend on
 * one line alone (a row of the left factor, or a column of the right), so they are summed as it is packed.
 * Half of the depth is paired like this, which loads the adders and the multipliers about evenly.
 *
 * The rounding error then follows the norms of the two lines, and not the element's own terms. So each line
 * is scaled by a power of two to one size, and a tile is paired only where its terms must be near those
 * norms. */
#pragma once

#include "vectors/blocks.h"

#define TILE_ROWS (LANES / 2)
#define TILE_COLUMNS (2 * LANES)
/* Two pairs and four plain steps. The second pair is subtracted, so that data with a mean cancels. */
#define ROUND_STEPS 8
#define DEPTH_MULTIPLE (2 * ROUND_STEPS) /* Lines are padded with zeros to this. */

/* Lines are scaled up to a root mean square of 2^30, and never down, so that nothing underflows. */
#define SCALED_EXPONENT 30
#define LARGEST_MEAN_SQUARE 0x1p60f
#define SMALLEST_MEAN_SQUARE 0x1p-120f
#define EXPONENT_BIAS 127

/* A value is small under this share of its line's root mean square. Where two lines together have small
 * values in at most 7/8 of the depth, their terms sum to at least 1/512 of the product of their norms. */
#define SMALL_SHARE 0.125f
#define MOST_SMALL_EIGHTHS 7

/* What is known of the lines in the lanes of one packed vector. */
typedef struct {
    float corrections[LANES], unscalings[LANES];
    i64 small_values[2]; /* The most in any line of each half. */
    bool has_whole_numbers;
} Lines;

static void leave_unscaled(Lines *lines, i64 depth) {
    *lines = (Lines){.small_values = {depth, depth}};
    store(lines->unscalings, broadcast(1));
}

/* False for a NaN too. */
INLINE bool can_scale(Vector squares) {
    return in_every_lane(is_greater(broadcast(LARGEST_MEAN_SQUARE), squares));
}

/* Squares that sum to zero may only have underflowed. */
INLINE Mask zero_lines(const float *values, i64 depth, Vector squares, const int stride) {
    Mask zeros = is_equal(squares, broadcast(0));
    for (i64 at = 0; at < depth && mask_bits(zeros); at++)
        zeros = both(zeros, is_equal(load(values + at * stride), broadcast(0)));
    return zeros;
}

INLINE bool has_whole_line(const float *values, i64 depth, unsigned lanes, const int stride) {
    for (i64 at = 0; at < depth && lanes; at++)
        lanes &= mask_bits(is_equal(load(values + at * stride), round_down(load(values + at * stride))));
    return lanes != 0;
}

INLINE Vector power_of_two(Vector biased_exponent) {
    return low_bits_as_exponent(floats_to_integers(biased_exponent));
}

/* Stores one step of a vector of rows in two strips, each for one tile. */
INLINE void store_in_strips(float *strips, i64 depth, i64 step, Vector v) {
    memcpy(strips + step * TILE_ROWS, &v, VECTOR_BYTES / 2);
    memcpy(strips + (depth + step) * TILE_ROWS, (char *)&v + VECTOR_BYTES / 2, VECTOR_BYTES / 2);
}

/* Scales a panel's columns in place, or rows into `strips`. */
INLINE void scale_lines(Lines *lines, float *values, i64 depth, Vector squares, float *strips,
                        const int stride) {
    const Mask zeros = zero_lines(values, depth, squares, stride);
    lines->has_whole_numbers = has_whole_line(values, depth, ALL_LANES & ~mask_bits(zeros), stride);
    const Vector size = square_root(maximum(squares, broadcast(SMALLEST_MEAN_SQUARE)));
    const Vector exponent = round_down(multiply(integers_to_floats(size), broadcast(0x1p-23f)));
    const Vector scale = power_of_two(subtract(broadcast(2 * EXPONENT_BIAS + SCALED_EXPONENT), exponent));
    const Vector limit = multiply(size, broadcast(SMALL_SHARE));
    Vector added = broadcast(0), subtracted = broadcast(0), small[2] = {broadcast(0), broadcast(0)};
    for (i64 step = 0; step < depth; step += ROUND_STEPS, values += ROUND_STEPS * stride) {
        Vector v[ROUND_STEPS];
        UNROLL
        for (int i = 0; i < ROUND_STEPS; i++) {
            v[i] = load(values + i * stride);
            KEEP_IN_REGISTER(v[i]);
            small[i % 2] = count_where(is_greater(limit, absolute(v[i])), small[i % 2]);
            v[i] = multiply(v[i], scale);
            if (stride == TILE_COLUMNS) store(values + i * stride, v[i]);
            else store_in_strips(strips, depth, step + i, v[i]);
        }
        added = accumulate(added, v[0], v[1]);
        subtracted = accumulate(subtracted, v[4], v[5]);
    }
    store(lines->corrections, subtract(subtracted, added));
    /* A line of zeros gives exact zeros, however many small values its neighbours have. */
    const Vector unscaling = power_of_two(subtract(exponent, broadcast(SCALED_EXPONENT)));
    store(lines->unscalings, choose(zeros, broadcast(0), unscaling));
    float counts[LANES];
    store(counts, choose(zeros, broadcast(0), integers_to_floats(add_integers(small[0], small[1]))));
    lines->small_values[0] = lines->small_values[1] = 0;
    UNROLL
    for (int i = 0; i < LANES; i++)
        lines->small_values[i / TILE_ROWS] = greater(lines->small_values[i / TILE_ROWS], (i64)counts[i]);
}

typedef Vector TileSums[TILE_ROWS][2];

INLINE void plain_step(TileSums sums, const float *left, const float *right) {
    Vector columns[2] = {load(right), load(right + LANES)};
    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        const Vector row = broadcast(left[r]);
        sums[r][0] = accumulate(sums[r][0], row, columns[0]);
        sums[r][1] = accumulate(sums[r][1], row, columns[1]);
    }
}

/* Subtracted, it is (a0 - b1)(b0 - a1), whose terms of one line have the other sign. */
INLINE void paired_steps(TileSums sums, const float *left, const float *right, const bool subtracts) {
    Vector columns[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
        columns[i] = load(right + i * LANES);
        KEEP_IN_REGISTER(columns[i]);
    }
    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        const Vector first = broadcast(left[r]), second = broadcast(left[TILE_ROWS + r]);
        UNROLL
        for (int v = 0; v < 2; v++)
            sums[r][v] =
                subtracts
                    ? accumulate(sums[r][v], subtract(first, columns[2 + v]), subtract(columns[v], second))
                    : accumulate(sums[r][v], add(first, columns[2 + v]), add(columns[v], second));
    }
}

INLINE void half_round(TileSums sums, const float *left, const float *right, const bool pairs,
                       const bool subtracts) {
    if (pairs) {
        paired_steps(sums, left, right, subtracts);
    } else {
        plain_step(sums, left, right);
        plain_step(sums, left + TILE_ROWS, right + TILE_COLUMNS);
    }
    plain_step(sums, left + 2 * TILE_ROWS, right + 2 * TILE_COLUMNS);
    plain_step(sums, left + 3 * TILE_ROWS, right + 3 * TILE_COLUMNS);
}

INLINE void sum_tile(TileSums sums, const float *left, const float *right, i64 depth, const bool pairs) {
    const float *const end = left + depth * TILE_ROWS;
    do {
        UP_TO_FOUR(
            half, 4,
            half_round(sums, left + half * 4 * TILE_ROWS, right + half * 4 * TILE_COLUMNS, pairs, half % 2));
        right += DEPTH_MULTIPLE * TILE_COLUMNS;
    } while ((left += DEPTH_MULTIPLE * TILE_ROWS) < end);
}

/* Gives the most small values that a tile's rows may have beside these columns. Sums of whole numbers are
 * exact on stock, and programs count on that. */
INLINE i64 allowed_small_values(const Lines columns[2], i64 depth, bool rows_are_whole) {
    if (rows_are_whole && (columns[0].has_whole_numbers || columns[1].has_whole_numbers)) return -1;
    const i64 *first = columns[0].small_values, *second = columns[1].small_values;
    return depth * MOST_SMALL_EIGHTHS / 8 -
           greater(greater(first[0], first[1]), greater(second[0], second[1]));
}
