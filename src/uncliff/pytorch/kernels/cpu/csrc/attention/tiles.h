/* The small products of attention. They are too shallow to repay the tables of the general inner loop. */
#pragma once

#include "vectors/vectors.h"

#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)
#define TILE_COLUMNS (TILE_VECTORS * LANES)

/* A matrix of float32, whose element (r, d) is at r * stride + d * depth_stride. */
typedef struct {
    const float *base;
    i64 rows, stride, depth, depth_stride;
} Factor;

/* Products are added to the sums, or else scaled and stored, with each column's greatest kept in `highest`.
 */
typedef struct {
    float *sums;
    i64 stride;
    bool adds;
    float scale, *highest;
} Target;

INLINE void multiply_tile(const Target *to, const Factor *left, i64 top, const float *right, const int rows,
                          const int vectors) {
    Vector sums[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = broadcast(0);
    const i64 stride = left->stride, depth_stride = left->depth_stride;
    const float *upper = left->base + top * stride, *lower = upper + (rows > 3 ? 3 * stride : 0);
    for (const float *end = right + left->depth * vectors * LANES; right < end; right += vectors * LANES) {
        Vector columns[TILE_VECTORS];
        UP_TO_FOUR(v, vectors, columns[v] = load(right + v * LANES));
        UNROLL
        for (int r = 0; r < rows; r++) {
            const Vector value = broadcast((r < 3 ? upper : lower)[r % 3 * stride]);
            UP_TO_FOUR(v, vectors, sums[r][v] = accumulate(sums[r][v], value, columns[v]));
        }
        upper += depth_stride, lower += depth_stride;
    }
    const i64 step = to->stride;
    float *first = to->sums + top * step, *highest = to->highest;
    if (to->adds) {
        UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            float *at = first + i / vectors * step + i % vectors * LANES;
            store(at, add(sums[i / vectors][i % vectors], load(at)));
        }
        return;
    }
    const Vector scale = broadcast(to->scale);
    UP_TO_FOUR(v, vectors, {
        Vector most = broadcast(-INFINITY);
        UNROLL
        for (int r = 0; r < rows; r++) {
            const Vector scaled = multiply(sums[r][v], scale);
            store(first + r * step + v * LANES, scaled);
            most = maximum(most, scaled);
        }
        if (highest) store(highest + v * LANES, maximum(most, load(highest + v * LANES)));
    });
}

INLINE void multiply_tiles(const Target *to, const Factor *left, const float *right, const int vectors) {
    const i64 rows = left->rows;
    i64 top = 0;
    /* Two tiles of four keep the multipliers busier than one of six and one of two. */
    for (; rows - top >= 6 && rows - top != 8; top += 6) multiply_tile(to, left, top, right, 6, vectors);
    for (; rows - top >= 4; top += 4) multiply_tile(to, left, top, right, 4, vectors);
    for (; rows - top >= 2; top += 2) multiply_tile(to, left, top, right, 2, vectors);
    if (top < rows) multiply_tile(to, left, top, right, 1, vectors);
}

/* The right factor is dense, and its `columns` are a whole number of vectors up to TILE_COLUMNS. */
OUTLINE void multiply_into(const Target *to, const Factor *left, const float *right, i64 columns) {
    if (columns == LANES) multiply_tiles(to, left, right, 1);
#if TILE_VECTORS == 4
    else if (columns == 2 * LANES) multiply_tiles(to, left, right, 2);
    else if (columns == 3 * LANES) multiply_tiles(to, left, right, 3);
#endif
    else multiply_tiles(to, left, right, TILE_VECTORS);
}
