/* A contraction, and where the elements of its tensors lie. */
#pragma once

#include "products/epilogue.h"
#include "vectors/indices.h"

#define MAX_STREAMED_ROWS 16

enum { BLOCKED, BLOCKED_PACKING_LEFT, STREAMED_DOTS, STREAMED_ROWS };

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

#define contraction_cycles FOR_THIS_SET(uncliff_contraction_cycles)
#define contract_share FOR_THIS_SET(contract_share)

/* Estimates the cycles for one matrix of the batch. */
EXPORT double contraction_cycles(const Contraction *problem);

/* Does one caller's part, as `multiply_share` does. */
void contract_share(const Contraction *problem, void *const *tensors, i64 thread, i64 threads,
                    char *workspace);
