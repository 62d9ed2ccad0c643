/* A contraction, and where the elements of its tensors lie. */
#pragma once

#include "products/product.h"
#include "vectors/indices.h"

#define MAX_STREAMED_ROWS 16
#define MAX_DOT_ROWS 256
/* A tile of dot products. Its sums fill three quarters of the registers. */
#define DOT_ROWS (REGISTERS == 16 ? 4 : 6)
#define DOT_COLUMNS (REGISTERS == 16 ? 3 : 4)

enum { BLOCKED, BLOCKED_PACKING_LEFT, STREAMED_DOTS, STREAMED_ROWS, PAIRED };

/* result[batch, row, column] = epilogue(addend[batch, row, column]
 *                              + sum over depth of left[batch, row, depth] * right[batch, depth, column])
 * Each of the four indices runs over several axes, the last one fastest. */
SHARED(Contraction, {
    i64 dtypes[4], origins[4];
    Index batch, rows, columns, depth;
    Epilogue epilogue;
});

/* A contraction that is about to run. */
typedef struct {
    const Contraction *problem;
    void *const *tensors;
    Ending ending;
    const float *scale; /* Laid out as the addend is, which varies by row or by column. */
    i64 method, threads;
} Work;

/* One matrix of the batch, as a block that still lacks its rows and columns. */
static Block matrix(const Work *work, int tensor, i64 batch) {
    Step step;
    index_steps(&step, &work->problem->batch, tensor, batch, 1);
    i64 dtype = work->problem->dtypes[tensor], offset = work->problem->origins[tensor] + step.offset;
    return (Block){.base = work->tensors[tensor] ? element(work->tensors[tensor], dtype, offset) : NULL,
                   .dtype = dtype};
}

/* The whole left factor is widened into the workspace. */
static bool can_stream(i64 rows, i64 depth) {
    return rows <= MAX_DOT_ROWS && depth > 0 && rows * depth <= 1 << 18;
}

/* Streamed work is shared out by the batch, and then by columns. */
typedef struct {
    i64 ways, columns, tasks;
} ColumnShares;

static ColumnShares column_shares(const Work *work) {
    const i64 batch = index_size(&work->problem->batch), columns = work->problem->columns.sizes[0];
    const i64 ways = batch < 4 * work->threads ? work->threads / common_divisor(batch, work->threads) : 1;
    ColumnShares shares = {.columns = round_up(ceil_divide(columns, ways), columns > 64 * ways ? 16 : 1)};
    shares.ways = ceil_divide(columns, shares.columns);
    shares.tasks = batch * shares.ways;
    return shares;
}

#define stream_dots FOR_THIS_SET(stream_dots)
#define multiply_bfloat16 FOR_THIS_SET(multiply_bfloat16)
#define stream_rows FOR_THIS_SET(stream_rows)
#define multiply_in_pairs FOR_THIS_SET(multiply_in_pairs)
#define paired_cycles FOR_THIS_SET(paired_cycles)
#define contraction_cycles FOR_THIS_SET(uncliff_contraction_cycles)
#define contract_all FOR_THIS_SET(contract_all)
#define contract_share FOR_THIS_SET(contract_share)

/* These do one thread's part, in PRODUCT_WORKSPACE_BYTES. The columns have one axis. */
void stream_dots(const Work *work, i64 thread, char *workspace);
void stream_rows(const Work *work, i64 thread, char *workspace);
void multiply_bfloat16(const Work *work, i64 arithmetic, i64 thread, char *workspace);

/* Does the same, with columns of any axes. */
void multiply_in_pairs(const Work *work, i64 thread, char *workspace);

/* These estimate the cycles for one matrix of the batch, summed over the threads. */
double paired_cycles(const Contraction *problem, i64 threads);
EXPORT double contraction_cycles(const Contraction *problem);

/* Does one caller's part, as `multiply_share` does. */
void contract_share(const Contraction *problem, void *const *tensors, i64 thread, i64 threads,
                    char *workspace);

/* Does all of it on the call's threads, which may then share out the depth too. Returns as a kernel does. */
i64 contract_all(const Contraction *problem, void *const *tensors, const float *scale, const Call *call);
