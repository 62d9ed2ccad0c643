/* Products with a right factor that is packed once and then used many times, often by only a few rows.
 *
 * The packed matrix is read in the order of its memory. Each part of a panel serves all the rows, a few at
 * a time, while the next part is fetched. */
#pragma once

#include "vectors/blocks.h"

#define PACKED_ROWS 4
#define PACKED_VECTORS (REGISTERS == 16 ? 3 : 4)
#define PACKED_COLUMNS (PACKED_VECTORS * LANES)
#define PACKED_STEPS 4   /* In a round of the unrolled loop. */
#define PACKED_DEPTH 384 /* Of a part, which stays in the cache beside the next. */
#define ROUND_BYTES (PACKED_STEPS * PACKED_VECTORS * VECTOR_BYTES)

/* Laid out as [panel][depth][PACKED_COLUMNS]. The last panel is padded with zeros. */
typedef struct {
    float *values;
    i64 depth, panels;
} Packed;

static void pack_panels(const Packed *packed, Block matrix) {
    const i64 panel_floats = packed->depth * PACKED_COLUMNS;
    memset(packed->values + (packed->panels - 1) * panel_floats, 0, panel_floats * sizeof(float));
    /* Contiguous rows are read across all the panels, a few at a time, to follow the memory. */
    const i64 at_once = matrix.rows->run > 1 ? packed->depth : ROWS_AHEAD;
    for (i64 row = 0; row < packed->depth; row += at_once) {
        for (i64 panel = 0, column = 0; panel < packed->panels; panel++, column += PACKED_COLUMNS) {
            const Block part =
                block_of(matrix, matrix.rows + row, lesser(at_once, packed->depth - row),
                         matrix.columns + column, lesser(PACKED_COLUMNS, matrix.column_count - column));
            gather(packed->values + panel * panel_floats + row * PACKED_COLUMNS, PACKED_COLUMNS, &part);
        }
    }
}

typedef struct {
    const float *left, *right;
    float *sums;
    const char *ahead;
    i64 depth, left_stride, sums_stride, ahead_step;
} PackedTile;

typedef Vector PackedSums[PACKED_ROWS][PACKED_VECTORS];

INLINE void packed_step(PackedSums sums, const float *const *left, i64 at, const float *panel,
                        const int rows) {
    Vector right[PACKED_VECTORS];
    UP_TO_FOUR(v, PACKED_VECTORS, right[v] = load(panel + v * LANES));
    UP_TO_FOUR(r, rows, {
        const Vector value = broadcast(left[r][at]);
        UP_TO_FOUR(v, PACKED_VECTORS, sums[r][v] = accumulate(sums[r][v], value, right[v]));
    });
}

/* Adds to the sums. Each round of steps fetches half as much as it reads. */
INLINE void packed_tile(const PackedTile *tile, const int rows) {
    PackedSums sums;
    const float *left[PACKED_ROWS], *panel = tile->right;
    const char *ahead = tile->ahead;
    const i64 depth = tile->depth;
    UP_TO_FOUR(r, rows, {
        left[r] = tile->left + r * tile->left_stride;
        UP_TO_FOUR(v, PACKED_VECTORS, sums[r][v] = broadcast(0));
    });
    i64 at = 0;
    for (; at + PACKED_STEPS <= depth; at += PACKED_STEPS, ahead += tile->ahead_step) {
        UNROLL
        for (int byte = 0; byte < ROUND_BYTES / 2; byte += CACHE_LINE) PREFETCH_FAR(ahead + byte);
        UNROLL
        for (int i = 0; i < PACKED_STEPS; i++, panel += PACKED_COLUMNS)
            packed_step(sums, left, at + i, panel, rows);
    }
    for (; at < depth; at++, panel += PACKED_COLUMNS) packed_step(sums, left, at, panel, rows);
    float *to = tile->sums;
    UNROLL
    for (int r = 0; r < rows; r++, to += tile->sums_stride)
        UP_TO_FOUR(v, PACKED_VECTORS, store(to + v * LANES, add(sums[r][v], load(to + v * LANES))));
}

OUTLINE void multiply_packed_tile(const PackedTile *tile, i64 rows) {
    if (rows >= PACKED_ROWS) packed_tile(tile, PACKED_ROWS);
    else if (rows == 3) packed_tile(tile, 3);
    else if (rows == 2) packed_tile(tile, 2);
    else packed_tile(tile, 1);
}

/* The left factor is contiguous, and the sums have whole panels. A caller that alternates `descending` starts
 * each product with the panels that the last one left in the caches. The result is the same. */
static void multiply_packed(float *sums, i64 sums_stride, const float *left, i64 rows, const Packed *packed,
                            bool descending) {
    const i64 depth = packed->depth, panel_floats = depth * PACKED_COLUMNS,
              passes = ceil_divide(rows, PACKED_ROWS);
    PackedTile tile = {.left_stride = depth, .sums_stride = sums_stride};
    tile.ahead_step = ROUND_BYTES / passes;
    memset(sums, 0, rows * sums_stride * sizeof(float));
    for (i64 done = 0; done < packed->panels; done++) {
        const i64 panel = descending ? packed->panels - 1 - done : done;
        for (i64 at = 0; at < depth; at += PACKED_DEPTH) {
            tile.depth = lesser(PACKED_DEPTH, depth - at);
            tile.right = packed->values + panel * panel_floats + at * PACKED_COLUMNS;
            const bool turns = descending && panel > 0 && at + tile.depth == depth;
            tile.ahead =
                (const char *)(tile.right + tile.depth * PACKED_COLUMNS - (turns ? 2 * panel_floats : 0));
            for (i64 top = 0; top < rows;
                 top += PACKED_ROWS, tile.ahead += tile.depth / PACKED_STEPS * tile.ahead_step) {
                tile.left = left + top * depth + at;
                tile.sums = sums + top * sums_stride + panel * PACKED_COLUMNS;
                multiply_packed_tile(&tile, rows - top);
            }
        }
    }
}
