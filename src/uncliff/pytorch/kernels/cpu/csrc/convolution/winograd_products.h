/* The products over the channels, one at each of Winograd's points.
 *
 * Both factors are padded with zeros to whole blocks of LANES channels. */
#pragma once

#include "products/microkernel.h"

/* The transform back magnifies the rounding of these sums, so they are taken in short stretches. */
#define MAX_STRETCH 48
#define STRETCH_BLOCKS (MAX_STRETCH / LANES)
#define FETCHED_LINES (LANES / 4) /* Of weights, for each STEPS_AT_ONCE. */
#define STEPS_AT_ONCE (UNROLLED_STEPS < LANES ? UNROLLED_STEPS : LANES)

typedef struct {
    const float *patches; /* [block of channels][patch][lane] */
    const float *weights; /* [channel][column] */
    float *sums;
    i64 rows, vectors, blocks, block_step, sums_step;
    bool adds; /* To what the sums hold. */
    /* The next product's factors, which are fetched meanwhile. */
    const float *next_patches, *next_weights;
} PointProduct;

typedef struct {
    const char *patches, *weights;
    i64 weight_step;
} NextFactors;

INLINE void multiply_patches(const PointProduct *product, NextFactors *next, i64 top, i64 stretch,
                             const int rows, const int vectors) {
    const float *patches = product->patches + top * LANES, *weights = product->weights;
    const char *next_patches = next->patches, *next_weights = next->weights;
    const i64 block_step = product->block_step, weight_step = next->weight_step;
    for (i64 done = 0; done < product->blocks; done += stretch) {
        Vector sums[STRIP_ROWS][PANEL_VECTORS];
        UNROLL
        for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = broadcast(0);
        for (i64 left = lesser(stretch, product->blocks - done); left > 0; left--, patches += block_step) {
            UNROLL
            for (int line = 0; line < (rows * VECTOR_BYTES + CACHE_LINE - 1) / CACHE_LINE; line++)
                PREFETCH_FAR(next_patches + line * CACHE_LINE);
            next_patches += rows * VECTOR_BYTES;
            for (int lane = 0; lane < LANES; lane += STEPS_AT_ONCE, next_weights += weight_step) {
                const float *left[STRIP_ROWS];
                UNROLL
                for (int r = 0; r < rows; r++) left[r] = patches + r * LANES + lane;
                UNROLL
                for (int line = 0; line < FETCHED_LINES; line++)
                    PREFETCH_FAR(next_weights + line * CACHE_LINE);
                UNROLL
                for (int i = 0; i < STEPS_AT_ONCE; i++, weights += vectors * LANES)
                    multiply_step(sums, left, i, weights, rows, vectors);
            }
        }
        float *to = product->sums + top * product->sums_step;
        const bool adds = done || product->adds;
        UNROLL
        for (int r = 0; r < rows; r++, to += product->sums_step) {
            UP_TO_FOUR(v, vectors,
                       store(to + v * LANES, adds ? add(sums[r][v], load(to + v * LANES)) : sums[r][v]));
        }
    }
    next->patches = next_patches, next->weights = next_weights;
}

INLINE void multiply_strips(const PointProduct *product, const int vectors) {
    const i64 strips = ceil_divide(product->rows, STRIP_ROWS);
    const i64 stretch = quotient(product->blocks - 1, ceil_divide(product->blocks, STRETCH_BLOCKS)) + 1;
    NextFactors next = {
        (const char *)product->next_patches, (const char *)product->next_weights,
        lesser(quotient(STEPS_AT_ONCE * vectors * VECTOR_BYTES - 1, strips) + 1, FETCHED_LINES * CACHE_LINE)};
    /* Strips of nearly equal height, since a low one cannot keep the arithmetic units busy. */
    const i64 low = quotient(product->rows, strips), taller = product->rows - low * strips;
    for (i64 strip = 0, top = 0, rows; strip < strips; strip++, top += rows) {
        switch (rows = low + (strip < taller)) {
        case 1: multiply_patches(product, &next, top, stretch, 1, vectors); break;
        case 2: multiply_patches(product, &next, top, stretch, 2, vectors); break;
        case 3: multiply_patches(product, &next, top, stretch, 3, vectors); break;
        case 4: multiply_patches(product, &next, top, stretch, 4, vectors); break;
        case 5: multiply_patches(product, &next, top, stretch, 5, vectors); break;
        default: multiply_patches(product, &next, top, stretch, 6, vectors);
        }
    }
}

OUTLINE void multiply_at_point(const PointProduct *product) {
    if (product->vectors == PANEL_VECTORS) multiply_strips(product, PANEL_VECTORS);
#if PANEL_VECTORS == 4
    else if (product->vectors == 3) multiply_strips(product, 3);
    else if (product->vectors == 2) multiply_strips(product, 2);
#endif
    else multiply_strips(product, 1);
}
