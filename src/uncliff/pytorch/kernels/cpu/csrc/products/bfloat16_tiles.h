/* A linear layer in bfloat16 on AMX's tiles.
 *
 * A tile's first factor runs along the depth, as a stored weight does. So the weights take that part, with
 * no rearranging, the rows of the input become the second factor, and the sums come out transposed. */
#pragma once

#include "products/bfloat16_instructions.h"
#include "products/contraction.h"

#ifdef HAS_BFLOAT16_INSTRUCTIONS
#define TILE_DEPTH (2 * TILE_PAIRS)
#define SQUARE (2 * TILE_ROWS) /* The sums take two tiles by two. */
#define PACKED_ROWS_BYTES (1 << 20)
#define MAX_PACKED_ROWS 512

/* Both packed factors hold pairs of bfloat16, as [step along the depth][two tiles]. */
typedef struct {
    const Work *work;
    Tiles *tiles;
    i64 depth, steps, column_stride;
    float *weights, *inputs;
    Step result_rows[MAX_PACKED_ROWS], addend_rows[MAX_PACKED_ROWS];
} TileJob;

/* Copies one step's depth of a contiguous row, and pads it with zeros. */
INLINE void copy_pairs(float *to, const char *row, i64 step, i64 depth) {
    const i64 first = step * TILE_DEPTH;
    if (depth - first >= TILE_DEPTH) {
        memcpy(to, row + 2 * first, 2 * TILE_DEPTH);
    } else {
        memset(to, 0, 2 * TILE_DEPTH);
        memcpy(to, row + 2 * first, 2 * (depth - first));
    }
}

/* Past the last of `count` columns, that one is repeated. Four distant columns are read at a time. */
static void pack_weights(const TileJob *job, const char *first, i64 count) {
    for (i64 start = 0; start < SQUARE / 4; start++)
        for (i64 step = 0; step < job->steps; step++)
            for (i64 column = start; column < SQUARE; column += SQUARE / 4)
                copy_pairs(job->weights + (step * SQUARE + column) * TILE_PAIRS,
                           first + 2 * lesser(column, count - 1) * job->column_stride, step, job->depth);
}

/* A row of a tile holds one pair from each of TILE_ROWS rows of the input. */
static void pack_inputs(const TileJob *job, const char *left, const Step *rows, i64 count) {
    for (i64 top = 0; top < count; top += TILE_ROWS) {
        float *to = job->inputs + (top / SQUARE * 2 * job->steps + top / TILE_ROWS % 2) * TILE_WORDS;
        for (i64 step = 0; step < job->steps; step++, to += 2 * TILE_WORDS) {
            float pairs[TILE_ROWS][TILE_PAIRS];
            for (i64 r = 0; r < TILE_ROWS; r++)
                copy_pairs(pairs[r], left + 2 * rows[lesser(top + r, count - 1)].offset, step, job->depth);
            for (int r = 0; r < TILE_ROWS; r += LANES) {
                for (int pair = 0; pair < TILE_PAIRS; pair += LANES) {
                    Vector v[LANES];
                    UNROLL
                    for (int i = 0; i < LANES; i++) v[i] = load(pairs[r + i] + pair);
                    transpose(v);
                    UNROLL
                    for (int i = 0; i < LANES; i++) store(to + (pair + i) * TILE_ROWS + r, v[i]);
                }
            }
        }
    }
}

/* Gives the sums as [column][row]. Meanwhile it fetches `lines` cache lines for each step, from `ahead`. */
static void multiply_square(const TileJob *job, const float *inputs, bool tall, const char *ahead, i64 lines,
                            float sums[SQUARE][SQUARE]) {
    const float *weights = job->weights;
    ZERO_TILE(job->tiles, 0);
    ZERO_TILE(job->tiles, 1);
    ZERO_TILE(job->tiles, 2);
    ZERO_TILE(job->tiles, 3);
    for (i64 step = 0; step < job->steps; step++, weights += 2 * TILE_WORDS, inputs += 2 * TILE_WORDS) {
        for (i64 line = 0; line < lines; line++, ahead += CACHE_LINE) PREFETCH_FAR(ahead);
        LOAD_TILE(job->tiles, 4, weights);
        LOAD_TILE(job->tiles, 6, inputs);
        MULTIPLY_TILES(job->tiles, 0, 4, 6);
        LOAD_TILE(job->tiles, 5, weights + TILE_WORDS);
        MULTIPLY_TILES(job->tiles, 2, 5, 6);
        if (!tall) continue;
        LOAD_TILE(job->tiles, 7, inputs + TILE_WORDS);
        MULTIPLY_TILES(job->tiles, 1, 4, 7);
        MULTIPLY_TILES(job->tiles, 3, 5, 7);
    }
    STORE_TILE(job->tiles, 0, sums[0], SQUARE);
    STORE_TILE(job->tiles, 1, sums[0] + TILE_ROWS, SQUARE);
    STORE_TILE(job->tiles, 2, sums[TILE_ROWS], SQUARE);
    STORE_TILE(job->tiles, 3, sums[TILE_ROWS] + TILE_ROWS, SQUARE);
}

/* Multiplies the packed rows by up to SQUARE columns. */
static void multiply_columns(const TileJob *job, i64 batch, i64 rows, i64 first, i64 count) {
    const Work *work = job->work;
    const Block result = matrix(work, RESULT, batch), addend = matrix(work, ADDEND, batch);
    const char *weights = element(matrix(work, RIGHT, batch).base, BFLOAT16, first * job->column_stride);
    const char *ahead = weights + 2 * SQUARE * job->column_stride;
    const i64 lines = ceil_divide(SQUARE, ceil_divide(rows, SQUARE));
    Step along[SQUARE], across[SQUARE], result_columns[SQUARE], addend_columns[SQUARE];
    even_steps(along, SQUARE, 1), even_steps(across, SQUARE, SQUARE);
    index_steps(result_columns, &work->problem->columns, RESULT, first, count);
    index_steps(addend_columns, &work->problem->columns, ADDEND, first, count);
    pack_weights(job, weights, count);
    for (i64 top = 0; top < rows; top += SQUARE, ahead += job->steps * lines * CACHE_LINE) {
        const i64 height = lesser(SQUARE, rows - top);
        float transposed[SQUARE][SQUARE], sums[SQUARE][SQUARE];
        multiply_square(job, job->inputs + top * job->steps * TILE_PAIRS, height > TILE_ROWS, ahead, lines,
                        transposed);
        gather(sums[0], SQUARE, &(Block){transposed, FLOAT32, along, across, height, SQUARE});
        if (addend.base) {
            const Block addends = block_of(addend, job->addend_rows + top, height, addend_columns, count);
            gather(transposed[0], SQUARE, &addends);
            for (i64 r = 0; r < height; r++) add_vectors(sums[r], transposed[r], count);
        }
        const Block block = block_of(result, job->result_rows + top, height, result_columns, count);
        finish_block(&work->ending, &block, sums[0], SQUARE);
    }
}

static void tile_share(const Work *work, i64 thread, char *workspace) {
    const Contraction *problem = work->problem;
    Tiles tiles;
    TileJob job = {work, &tiles, problem->depth.sizes[0],
                   .column_stride = problem->columns.strides[RIGHT][0]};
    job.steps = ceil_divide(job.depth, TILE_DEPTH);
    job.weights = (float *)workspace, job.inputs = job.weights + job.steps * 2 * TILE_WORDS;
    const i64 rows = index_size(&problem->rows);
    const i64 most = lesser(PACKED_ROWS_BYTES / (job.steps * 2 * TILE_WORDS * 4) * SQUARE, MAX_PACKED_ROWS);
    const ColumnShares shares = column_shares(work);
    open_tiles(&tiles);
    const i64 end = shares.tasks * (thread + 1) / work->threads;
    for (i64 task = shares.tasks * thread / work->threads; task < end; task++) {
        const i64 batch = task / shares.ways, first = task % shares.ways * shares.columns;
        const i64 stop = lesser(first + shares.columns, problem->columns.sizes[0]);
        for (i64 top = 0; top < rows; top += most) {
            const i64 count = lesser(most, rows - top);
            pack_inputs(&job, matrix(work, LEFT, batch).base,
                        index_steps(job.result_rows, &problem->rows, LEFT, top, count), count);
            index_steps(job.result_rows, &problem->rows, RESULT, top, count);
            index_steps(job.addend_rows, &problem->rows, ADDEND, top, count);
            for (i64 column = first; column < stop; column += SQUARE)
                multiply_columns(&job, batch, count, column, lesser(SQUARE, stop - column));
        }
    }
    CLOSE_TILES(&tiles);
}
#endif
