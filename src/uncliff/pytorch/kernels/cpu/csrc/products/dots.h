/* Dot products with a right factor whose columns are contiguous, such as the weight of a linear layer.
 * It is read from memory once, in place.
 *
 * A core reads memory about twice as fast from several distant places as from one. So a task's columns
 * are cut into bands, and a tile takes one column from each. More rows than a tile holds make several
 * passes over a block of columns, while the next block is fetched.
 *
 * With `add_pair_products` defined, bfloat16 is multiplied as it is, and otherwise it is widened. */
#pragma once

#include "processor.h"
#include "products/contraction.h"
#include "vectors/pairs.h"

#define MAX_BANDS (2 * DOT_COLUMNS)
#define BAND_CHUNK 64    /* Columns of each band that are stored together. */
#define FETCH_BYTES 256  /* How far a single pass looks ahead. */
#define LEFT_BYTES 18432 /* Of a pass's rows, which stay in the first-level cache. */

/* A pass's rows, times `count` neighbouring columns of each band. */
typedef struct {
    const float *left;
    const char *columns[MAX_BANDS], *last_column;
    float *sums;
    i64 depth, count, column_bytes;
    i64 ahead, ahead_per_line, ahead_per_column; /* In bytes from the first column. */
} DotTiles;

#define SUMS_STRIDE (MAX_BANDS * BAND_CHUNK + LINE_FLOATS)

#ifdef add_pair_products
#define TAKES_PAIRS true
#else
#define TAKES_PAIRS false
#define add_pair_products accumulate
#endif

INLINE i64 line_elements(const i64 dtype) { return dtype == FLOAT32 ? CACHE_LINE / 4 : CACHE_LINE / 2; }

/* Gives the `part`-th vector of a cache line's worth of a column. */
INLINE Vector load_part(const char **line, const int part, const i64 dtype) {
    if (TAKES_PAIRS) return load((const float *)*line + part * LANES);
    if (dtype != BFLOAT16) return load_as(element(*line, dtype, part * LANES), dtype);
    FORGET_ORIGIN(*line); /* There is no register to spare for the pairs, so they are loaded twice. */
    const char *pairs = *line + part / 2 * VECTOR_BYTES;
    return part % 2 ? load_odds(pairs) : load_evens(pairs);
}

/* Copies whole lines of a row in the order of `load_part`, to every `step` floats. */
INLINE void arrange_lines(float *to, i64 step, const float *row, i64 lines, const i64 dtype) {
    for (i64 line = 0; line < lines; line++, to += step, row += line_elements(dtype)) {
        for (int at = 0; at < line_elements(dtype); at += LANES * (dtype == FLOAT32 ? 1 : 2)) {
            Vector v[2] = {load(row + at), load(row + at + (dtype == FLOAT32 ? 0 : LANES))};
            if (TAKES_PAIRS) {
                store_as(to + at / 2, BFLOAT16, v[0]), store_as(to + (at + LANES) / 2, BFLOAT16, v[1]);
                continue;
            }
            if (dtype == BFLOAT16) deinterleave(v);
            store(to + at, v[0]);
            if (dtype != FLOAT32) store(to + at + LANES, v[1]);
        }
    }
}

/* The fewer the rows, the more bands it takes to keep memory and arithmetic busy. */
INLINE int band_count(i64 rows) { return rows < DOT_ROWS / 2 ? MAX_BANDS : DOT_COLUMNS; }

INLINE const char *column_of(const DotTiles *tiles, int band, i64 column) {
    const ptrdiff_t room = tiles->last_column - tiles->columns[band];
    return tiles->columns[band] + lesser(column * tiles->column_bytes, room);
}

INLINE void dot_tile(const DotTiles *tiles, i64 column, const int rows, const i64 dtype) {
    const int bands = band_count(rows), line = line_elements(dtype),
              parts = line / LANES / (TAKES_PAIRS ? 2 : 1);
    const i64 ahead_step = tiles->ahead_per_line - CACHE_LINE;
    const float *left = tiles->left, *const end = left + tiles->depth / line * line * rows;
    const char *columns[MAX_BANDS];
    Vector sums[DOT_ROWS][MAX_BANDS], held[MAX_BANDS];
    UNROLL
    for (int c = 0; c < bands; c++) {
        columns[c] = column_of(tiles, c, column);
        UNROLL
        for (int r = 0; r < rows; r++) sums[r][c] = broadcast(0);
    }
    i64 ahead = tiles->ahead + column * (tiles->ahead_per_column - tiles->column_bytes);
    for (; left < end; left += rows * line, ahead += ahead_step) {
        UNROLL
        for (int c = 0; c < bands; c++) {
            FORGET_ORIGIN(columns[c]);
            PREFETCH_NEAR(columns[c] + ahead);
        }
        UNROLL
        for (int part = 0; part < parts; part++) {
            /* Whichever side has fewer vectors is held in registers, and the other passes by. */
            const bool by_rows = bands < MAX_BANDS;
            const int holds = by_rows ? bands : rows, passes = by_rows ? rows : bands;
            UP_TO_FOUR(i, holds,
                       held[i] = by_rows ? load_part(&columns[i], part, dtype)
                                         : load(left + i * line + part * LANES));
            UNROLL
            for (int j = 0; j < passes; j++) {
                const Vector passing =
                    by_rows ? load(left + j * line + part * LANES) : load_part(&columns[j], part, dtype);
                UP_TO_FOUR(i, holds, {
                    Vector *sum = by_rows ? &sums[j][i] : &sums[i][j];
                    *sum = add_pair_products(*sum, held[i], passing);
                });
            }
        }
        UNROLL
        for (int c = 0; c < bands; c++) columns[c] += CACHE_LINE;
    }
    float *const to = tiles->sums + column;
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int c = 0; c < bands; c++) to[r * SUMS_STRIDE + c * BAND_CHUNK] += sum_lanes(sums[r][c]);
    }
}

INLINE void dot_tiles(const DotTiles *tiles, const int rows, const i64 dtype) {
    for (i64 column = 0; column < tiles->count; column++) {
        FORGET_ORIGIN(tiles);
        dot_tile(tiles, column, rows, dtype);
    }
}

/* Adds what follows the last whole line of the depth. */
INLINE void dot_rest(const DotTiles *tiles, i64 rows, const i64 dtype) {
    const i64 line = line_elements(dtype), rest = tiles->depth % line, first = tiles->depth - rest;
    for (i64 column = 0; rest && column < tiles->count; column++) {
        for (int c = 0; c < band_count(rows); c++) {
            const char *right = element(column_of(tiles, c, column), dtype, first);
            for (i64 r = 0; r < rows; r++) {
                Vector sum = broadcast(0);
                for (i64 at = 0; at < rest; at += LANES)
                    sum = multiply_add(load(tiles->left + first * rows + r * line + at),
                                       load_some(element(right, dtype, at), dtype, rest - at), sum);
                tiles->sums[r * SUMS_STRIDE + c * BAND_CHUNK + column] += sum_lanes(sum);
            }
        }
    }
}

INLINE void dot_as(const DotTiles *tiles, i64 rows, const i64 dtype) {
    if (rows == DOT_ROWS) dot_tiles(tiles, DOT_ROWS, dtype);
    else if (rows == 1) dot_tiles(tiles, 1, dtype);
    else if (rows == 2) dot_tiles(tiles, 2, dtype);
#if DOT_ROWS == 6
    else if (rows == 4) dot_tiles(tiles, 4, dtype);
    else if (rows == 5) dot_tiles(tiles, 5, dtype);
#endif
    else dot_tiles(tiles, 3, dtype);
    dot_rest(tiles, rows, dtype);
}

OUTLINE void dot(const DotTiles *tiles, i64 rows, i64 dtype) {
    if (TAKES_PAIRS || dtype == BFLOAT16) dot_as(tiles, rows, BFLOAT16);
    else if (dtype == FLOAT32) dot_as(tiles, rows, FLOAT32);
    else dot_as(tiles, rows, FLOAT16);
}

typedef struct {
    const Work *work;
    i64 rows, depth, left_floats, bands, passes, part_depth, block_columns, column_bytes;
    float *left, *sums;
    Step *steps, *result_rows, *addend_rows;
    /* Of the task in hand. */
    Block right, result, addend;
    i64 first_column, columns, band_columns;
} Dots;

/* Passes have nearly equal heights, since a low one cannot keep the arithmetic units busy. */
static i64 pass_top(const Dots *job, i64 pass) { return quotient(job->rows * pass, job->passes); }

/* Multiplies every row by `count` columns of each band, from `first`. */
static void dot_block(const Dots *job, i64 first, i64 count) {
    const i64 dtype = job->right.dtype, size = item_bytes(dtype), step = job->column_bytes;
    const char *right = (const char *)job->right.base + job->first_column * step;
    DotTiles tiles = {.count = count, .column_bytes = step, .ahead = FETCH_BYTES, .ahead_per_column = step};
    tiles.ahead_per_line = ceil_divide(CACHE_LINE, job->passes);
    i64 fetched = job->block_columns * step;
    for (i64 pass = 0, top = 0, rows; pass < job->passes; pass++, top += rows) {
        rows = pass_top(job, pass + 1) - top;
        for (i64 at = 0; at < job->depth; at += job->part_depth) {
            tiles.depth = lesser(job->part_depth, job->depth - at);
            tiles.left = job->left + top * job->left_floats + at * rows;
            tiles.sums = job->sums + top * SUMS_STRIDE + first % BAND_CHUNK;
            tiles.last_column = right + (job->columns - 1) * step + at * size;
            for (i64 band = 0; band < job->bands; band++)
                tiles.columns[band] =
                    right + lesser(band * job->band_columns + first, job->columns - 1) * step + at * size;
            if (job->passes > 1) {
                tiles.ahead = fetched - at * size;
                tiles.ahead_per_column = quotient(tiles.depth * size, job->passes);
                fetched += count * tiles.ahead_per_column;
            }
            dot(&tiles, rows, dtype);
        }
    }
}

/* Gives the part of a tensor that one band has in the chunk that begins at `first`. */
static Block band_block(const Dots *job, int tensor, i64 band, i64 first) {
    const i64 stride = job->work->problem->columns.strides[tensor][0],
              start = band * job->band_columns + first;
    const i64 count = lesser(lesser(BAND_CHUNK, job->band_columns - first), job->columns - start);
    Block block = tensor == RESULT ? job->result : job->addend;
    block.base = element(block.base, block.dtype, (job->first_column + start) * stride);
    even_steps(job->steps, count, stride);
    return block_of(block, tensor == RESULT ? job->result_rows : job->addend_rows, job->rows, job->steps,
                    count);
}

static void dot_columns(const Dots *job) {
    for (i64 first = 0; first < job->band_columns; first += BAND_CHUNK) {
        const i64 end = lesser(first + BAND_CHUNK, job->band_columns);
        for (i64 r = 0; r < job->rows; r++)
            memset(job->sums + r * SUMS_STRIDE, 0, job->bands * BAND_CHUNK * sizeof(float));
        for (i64 band = 0; job->addend.base && band < job->bands; band++) {
            const Block addend = band_block(job, ADDEND, band, first);
            gather(job->sums + band * BAND_CHUNK, SUMS_STRIDE, &addend);
        }
        for (i64 at = first; at < end; at += job->block_columns)
            dot_block(job, at, lesser(job->block_columns, end - at));
        for (i64 band = 0; band < job->bands; band++) {
            const Block result = band_block(job, RESULT, band, first);
            finish_block(&job->work->ending, &result, job->sums + band * BAND_CHUNK, SUMS_STRIDE);
        }
    }
}

/* Lays each pass out as [line][row][element]. The rest after the whole lines keeps its order. */
static void prepare_left(const Dots *job, Block left) {
    const Contraction *problem = job->work->problem;
    const i64 stride = problem->depth.strides[LEFT][0], dtype = problem->dtypes[RIGHT],
              line = line_elements(dtype);
    const Step *all_rows = index_steps(job->result_rows, &problem->rows, LEFT, 0, job->rows);
    even_steps(job->steps, lesser(MAX_DOT_ROWS, job->depth), stride);
    for (i64 pass = 0, top = 0, rows; pass < job->passes; pass++, top += rows) {
        rows = pass_top(job, pass + 1) - top;
        for (i64 at = 0; at < job->depth; at += MAX_DOT_ROWS) {
            const i64 count = lesser(MAX_DOT_ROWS, job->depth - at), lines = quotient(count, line);
            float gathered[DOT_ROWS][MAX_DOT_ROWS];
            Block part = block_of(left, all_rows + top, rows, job->steps, count);
            part.base = element(left.base, left.dtype, at * stride);
            gather(gathered[0], MAX_DOT_ROWS, &part);
            for (i64 r = 0; r < rows; r++) {
                float *to = job->left + top * job->left_floats + at * rows + r * line;
                if (dtype == BFLOAT16) arrange_lines(to, rows * line, gathered[r], lines, BFLOAT16);
                else if (dtype == FLOAT16) arrange_lines(to, rows * line, gathered[r], lines, FLOAT16);
                else arrange_lines(to, rows * line, gathered[r], lines, FLOAT32);
                for (i64 i = lines * line; i < count; i += LANES)
                    store(to + lines * line * (rows - 1) + i, load(gathered[r] + i));
            }
        }
    }
    index_steps(job->result_rows, &problem->rows, RESULT, 0, job->rows);
    index_steps(job->addend_rows, &problem->rows, ADDEND, 0, job->rows);
}

static void dot_share(const Work *work, i64 thread, char *workspace) {
    const Contraction *problem = work->problem;
    Step steps[3][MAX_DOT_ROWS];
    Dots job = {.work = work,
                .rows = index_size(&problem->rows),
                .depth = problem->depth.sizes[0],
                .column_bytes = problem->columns.strides[RIGHT][0] * item_bytes(problem->dtypes[RIGHT]),
                .sums = (float *)workspace,
                .steps = steps[0],
                .result_rows = steps[1],
                .addend_rows = steps[2]};
    job.left = job.sums + job.rows * SUMS_STRIDE;
    job.left_floats = round_up(job.depth, line_elements(BFLOAT16));
    job.bands = band_count(job.rows);
    job.passes = ceil_divide(job.rows, DOT_ROWS);
    job.part_depth = job.depth, job.block_columns = BAND_CHUNK;
    if (job.passes > 1) {
        const i64 parts = ceil_divide(job.depth * DOT_ROWS * sizeof(float), LEFT_BYTES);
        job.part_depth = round_up(ceil_divide(job.depth, parts), line_elements(BFLOAT16));
        const i64 tile_bytes = job.bands * job.depth * item_bytes(problem->dtypes[RIGHT]);
        while (job.block_columns > 1 && job.block_columns * tile_bytes > second_cache_bytes() / 4)
            job.block_columns /= 2;
    }
    const ColumnShares shares = column_shares(work);
    const void *prepared = NULL;
    for (i64 task = shares.tasks * thread / work->threads; task < shares.tasks * (thread + 1) / work->threads;
         task++) {
        const i64 batch = quotient(task, shares.ways);
        job.first_column = (task - batch * shares.ways) * shares.columns;
        job.columns = lesser(shares.columns, problem->columns.sizes[0] - job.first_column);
        job.band_columns = ceil_divide(job.columns, job.bands);
        job.right = matrix(work, RIGHT, batch);
        job.result = matrix(work, RESULT, batch);
        job.addend = matrix(work, ADDEND, batch);
        const Block left = matrix(work, LEFT, batch);
        if (left.base != prepared) prepare_left(&job, left);
        prepared = left.base;
        dot_columns(&job);
    }
}
