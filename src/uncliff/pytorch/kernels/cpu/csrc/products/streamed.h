/* A few rows times a large matrix, which is read once, in place, in the order that it is stored.
 *
 * The columns have one axis here, and for dot products so has the depth. */
#pragma once

#include "products/contraction.h"
#include "threads.h"

#define PASS_ROWS 4 /* More rows make several passes over each part of the matrix, while it is cached. */
#define DOT_COLUMNS (REGISTERS == 16 ? 3 : 4)
#define DOT_CHUNK_COLUMNS 192
#define ROW_VECTORS 3
#define ROWS_AT_ONCE 16
#define CHUNK_SUMS 16384

typedef struct {
    const float *left;
    const char *right;
    const Step *right_depth; /* Goes on for ROWS_AT_ONCE steps past the depth. */
    float *sums;
    i64 rows, columns, depth, left_stride, right_stride, sums_stride;
    i64 passes, tops[MAX_STREAMED_ROWS / PASS_ROWS + 1];
} Chunk;

INLINE void dot_step(Vector sums[PASS_ROWS][DOT_COLUMNS], const float *left, i64 left_stride,
                     const Vector right[DOT_COLUMNS], const int rows) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        Vector values = load(left + r * left_stride);
        KEEP_IN_REGISTER(values);
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++) sums[r][c] = multiply_add(values, right[c], sums[r][c]);
    }
}

INLINE void dot_tile(const Chunk *chunk, i64 pass, i64 column, const int rows, const i64 dtype) {
    const i64 depth = chunk->depth, left_stride = chunk->left_stride, top = chunk->tops[pass];
    const float *left = chunk->left + top * left_stride;
    const char *columns[DOT_COLUMNS];
    Vector sums[PASS_ROWS][DOT_COLUMNS], right[DOT_COLUMNS];
    UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++) {
        columns[c] =
            element(chunk->right, dtype, lesser(column + c, chunk->columns - 1) * chunk->right_stride);
        UNROLL
        for (int r = 0; r < rows; r++) sums[r][c] = broadcast(0);
    }
    /* The passes over these columns share the fetching of the next ones, so memory never idles. */
    const i64 fetch_bytes = quotient(LANES * item_bytes(dtype) - 1, chunk->passes) + 1;
    i64 ahead = DOT_COLUMNS * chunk->right_stride * item_bytes(dtype) + pass * (depth / LANES) * fetch_bytes;
    i64 at = 0;
    for (; at + LANES <= depth; at += LANES, ahead += fetch_bytes) {
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++) {
            PREFETCH_FAR(columns[c] + ahead);
            right[c] = load_as(element(columns[c], dtype, at), dtype);
        }
        dot_step(sums, left + at, left_stride, right, rows);
    }
    if (at < depth) {
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            right[c] = load_first(element(columns[c], dtype, at), dtype, depth - at);
        dot_step(sums, left + at, left_stride, right, rows);
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            chunk->sums[(top + r) * chunk->sums_stride + column + c] += sum_lanes(sums[r][c]);
    }
}

/* For a right factor whose columns are contiguous, such as the weight of a linear layer. */
INLINE void stream_dots(const Chunk *chunk, const i64 dtype) {
    for (i64 column = 0; column < chunk->columns; column += DOT_COLUMNS) {
        for (i64 pass = 0; pass < chunk->passes; pass++) {
            switch (chunk->tops[pass + 1] - chunk->tops[pass]) {
            case 1: dot_tile(chunk, pass, column, 1, dtype); break;
            case 2: dot_tile(chunk, pass, column, 2, dtype); break;
            case 3: dot_tile(chunk, pass, column, 3, dtype); break;
            default: dot_tile(chunk, pass, column, PASS_ROWS, dtype);
            }
        }
    }
}

/* Adds up to ROWS_AT_ONCE rows of the matrix, from `at`, each scaled by the left factor. */
INLINE void scaled_tile(const Chunk *chunk, i64 pass, i64 at, i64 column, const int rows, const int vectors,
                        const i64 dtype) {
    const i64 top = chunk->tops[pass], left_stride = chunk->left_stride;
    const i64 lanes = lesser(LANES, chunk->columns - column), count = lesser(ROWS_AT_ONCE, chunk->depth - at);
    const float *left = chunk->left + top * left_stride + at;
    const char *base = element(chunk->right, dtype, column);
    const Step *steps = chunk->right_depth + at, *ahead = steps + (pass ? 0 : count);
    Vector sums[PASS_ROWS][ROW_VECTORS], right[ROW_VECTORS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = broadcast(0);
    for (i64 i = 0; i < count; i++) {
        const char *from = element(base, dtype, steps[i].offset);
        UNROLL
        for (int byte = 0; byte < vectors * LANES * item_bytes(dtype); byte += CACHE_LINE)
            PREFETCH_FAR(element(base, dtype, ahead[i].offset) + byte);
        UNROLL
        for (int v = 0; v < vectors; v++)
            right[v] = vectors > 1 || lanes == LANES ? load_as(element(from, dtype, v * LANES), dtype)
                                                     : load_first(from, dtype, lanes);
        UNROLL
        for (int r = 0; r < rows; r++) {
            Vector scale = broadcast(left[r * left_stride + i]);
            UNROLL
            for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(scale, right[v], sums[r][v]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        float *to = chunk->sums + (top + r) * chunk->sums_stride + column;
        UNROLL
        for (int v = 0; v < vectors; v++) store(to + v * LANES, add(load(to + v * LANES), sums[r][v]));
    }
}

INLINE void scaled_tiles(const Chunk *chunk, i64 at, i64 column, const int vectors, const i64 dtype) {
    for (i64 pass = 0; pass < chunk->passes; pass++) {
        switch (chunk->tops[pass + 1] - chunk->tops[pass]) {
        case 1: scaled_tile(chunk, pass, at, column, 1, vectors, dtype); break;
        case 2: scaled_tile(chunk, pass, at, column, 2, vectors, dtype); break;
        case 3: scaled_tile(chunk, pass, at, column, 3, vectors, dtype); break;
        default: scaled_tile(chunk, pass, at, column, PASS_ROWS, vectors, dtype);
        }
    }
}

/* For a right factor whose rows are contiguous. */
INLINE void stream_rows(const Chunk *chunk, const i64 dtype) {
    for (i64 at = 0; at < chunk->depth; at += ROWS_AT_ONCE) {
        i64 column = 0;
        for (; column + ROW_VECTORS * LANES <= chunk->columns; column += ROW_VECTORS * LANES)
            scaled_tiles(chunk, at, column, ROW_VECTORS, dtype);
        for (; column < chunk->columns; column += LANES) scaled_tiles(chunk, at, column, 1, dtype);
    }
}

INLINE void stream_as(const Chunk *chunk, i64 method, const i64 dtype) {
    if (method == STREAMED_DOTS) stream_dots(chunk, dtype);
    else stream_rows(chunk, dtype);
}

OUTLINE void stream(const Chunk *chunk, i64 method, i64 dtype) {
    if (dtype == FLOAT32) stream_as(chunk, method, FLOAT32);
    else if (dtype == FLOAT16) stream_as(chunk, method, FLOAT16);
    else stream_as(chunk, method, BFLOAT16);
}

typedef struct {
    const Work *work;
    Chunk shape;
    char *shares;
    i64 chunks, tasks, share_bytes, steps_at, right_depth_at, left_at, sums_at;
} StreamedJob;

static void stream_chunks(const void *context, i64 first, i64 end, i64 share) {
    const StreamedJob *job = context;
    const Contraction *problem = job->work->problem;
    char *workspace = job->shares + share * job->share_bytes;
    Step rows[MAX_STREAMED_ROWS], *steps = (Step *)(workspace + job->steps_at);
    float *left = (float *)(workspace + job->left_at);
    Chunk chunk = job->shape;
    chunk.left = left;
    chunk.sums = (float *)(workspace + job->sums_at);
    if (job->work->method == STREAMED_ROWS) {
        Step *depth = (Step *)(workspace + job->right_depth_at);
        chunk.right_depth = index_steps(depth, &problem->depth, RIGHT, 0, chunk.depth);
        for (i64 i = 0; i < ROWS_AT_ONCE; i++) depth[chunk.depth + i] = depth[chunk.depth - 1];
    }
    const void *gathered_left = NULL;
    for (i64 task = first; task < end; task++) {
        const i64 batch = task / job->chunks, column = task % job->chunks * job->shape.columns;
        chunk.columns = lesser(job->shape.columns, problem->columns.sizes[0] - column);
        Block blocks[4];
        for (int tensor = LEFT; tensor <= ADDEND; tensor++) {
            Block block = matrix(job->work, tensor, batch);
            if (block.base)
                block.base = element(block.base, block.dtype, column * problem->columns.strides[tensor][0]);
            blocks[tensor] =
                block_of(block, rows, chunk.rows, steps, tensor == LEFT ? chunk.depth : chunk.columns);
        }
        if (blocks[LEFT].base != gathered_left) {
            index_steps(rows, &problem->rows, LEFT, 0, chunk.rows);
            index_steps(steps, &problem->depth, LEFT, 0, chunk.depth);
            gather(left, chunk.left_stride, &blocks[LEFT]);
            gathered_left = blocks[LEFT].base;
        }
        if (blocks[ADDEND].base) {
            index_steps(rows, &problem->rows, ADDEND, 0, chunk.rows);
            even_steps(steps, chunk.columns, problem->columns.strides[ADDEND][0]);
            gather(chunk.sums, chunk.sums_stride, &blocks[ADDEND]);
        } else {
            memset(chunk.sums, 0, chunk.rows * chunk.sums_stride * sizeof(float));
        }
        chunk.right = blocks[RIGHT].base;
        stream(&chunk, job->work->method, blocks[RIGHT].dtype);
        index_steps(rows, &problem->rows, RESULT, 0, chunk.rows);
        even_steps(steps, chunk.columns, problem->columns.strides[RESULT][0]);
        finish_block(&job->work->ending, &blocks[RESULT], chunk.sums, chunk.sums_stride);
    }
}

static StreamedJob plan_streamed(const Work *work) {
    const Contraction *problem = work->problem;
    const i64 threads = work->threads;
    const bool dots = work->method == STREAMED_DOTS;
    const i64 batch = index_size(&problem->batch), columns = problem->columns.sizes[0];
    Chunk shape = {.rows = index_size(&problem->rows), .depth = index_size(&problem->depth)};
    /* Passes of nearly equal height, since a low one cannot keep the arithmetic units busy. */
    shape.passes = ceil_divide(shape.rows, PASS_ROWS);
    for (i64 pass = 0; pass <= shape.passes; pass++) shape.tops[pass] = shape.rows * pass / shape.passes;
    i64 chunks = ceil_divide(columns, dots ? DOT_CHUNK_COLUMNS : CHUNK_SUMS / greater(shape.rows, PASS_ROWS));
    if (batch < 4 * threads) chunks = round_up(chunks, threads / common_divisor(batch, threads));
    shape.columns = round_up(ceil_divide(columns, chunks), dots ? DOT_COLUMNS * 4 : ROW_VECTORS * LANES);
    shape.right_stride = problem->columns.strides[RIGHT][0];
    shape.left_stride = staggered(shape.depth);
    shape.sums_stride = staggered(shape.columns);

    StreamedJob job = {.work = work, .shape = shape, .chunks = ceil_divide(columns, shape.columns)};
    job.tasks = batch * job.chunks;
    job.steps_at = reserve(&job.share_bytes, greater(shape.depth, shape.columns) * sizeof(Step));
    job.right_depth_at = reserve(&job.share_bytes, dots ? 0 : (shape.depth + ROWS_AT_ONCE) * sizeof(Step));
    job.left_at = reserve(&job.share_bytes, shape.rows * shape.left_stride * sizeof(float));
    job.sums_at = reserve(&job.share_bytes, shape.rows * shape.sums_stride * sizeof(float));
    return job;
}

static i64 contract_streamed(const Work *work, const Call *call) {
    StreamedJob job = plan_streamed(work);
    if (work->threads * job.share_bytes > call->workspace_bytes) return work->threads * job.share_bytes;
    job.shares = call->workspace;
    run_tasks(stream_chunks, &job, job.tasks, work->threads);
    return 0;
}
