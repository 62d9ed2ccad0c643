/* Estimates of processor cycles. They only have to rank the ways to compute one contraction. */
#pragma once

#include "processor.h"
#include "products/contraction.h"

#define STREAMED_TASK_CYCLES 300
#define FEWEST_PAIRED_LINES 32
#define LEAST_PAIRED_DEPTH 64

typedef struct {
    i64 method;
    double cycles;
} Estimate;

/* How many elements in a row are neighbours in memory. */
static i64 index_run(const Index *index, int tensor) {
    i64 run = 1;
    for (i64 axis = index->rank - 1; axis >= 0 && index->strides[tensor][axis] == run; axis--)
        run *= index->sizes[axis];
    return run;
}

/* For one element, by the route that `gather` and `scatter` take. */
static double copy_cycles(const Index *rows, const Index *columns, int tensor) {
    const i64 across = lesser(index_run(columns, tensor), LANES),
              down = lesser(index_run(rows, tensor), LANES);
    const double memory = 4.0 / LANES;
    if (across >= lesser(LANES / 2, index_size(columns))) return memory + 2.0 / greater(across, 1);
    if (down >= 3 && down > 2 * across) return memory + 6.0 / down;
    return memory + (across >= 3 ? 4.0 / across : 3);
}

/* For one element of a blocked product, which writes contiguous rows of float32 straight from its registers.
 */
static double storing_cycles(const Contraction *problem) {
    const bool from_registers =
        problem->dtypes[RESULT] == FLOAT32 &&
        index_run(&problem->columns, RESULT) >= lesser(index_size(&problem->columns), 1024);
    return copy_cycles(&problem->rows, &problem->columns, RESULT) / (from_registers ? 4 : 1);
}

static void consider(Estimate *best, i64 method, double cycles) {
    if (cycles < best->cycles) *best = (Estimate){method, cycles};
}

static void consider_streaming(Estimate *best, const Contraction *problem, double writing) {
    const i64 rows = index_size(&problem->rows), columns = index_size(&problem->columns),
              depth = index_size(&problem->depth);
    if (problem->columns.rank > 1 || !can_stream(rows, depth)) return;
    writing += STREAMED_TASK_CYCLES;
    if (problem->depth.rank == 1 && problem->depth.strides[RIGHT][0] == 1 &&
        problem->columns.strides[RIGHT][0] >= 0)
        consider(best, STREAMED_DOTS,
                 (double)rows * columns * (ceil_divide(depth, LANES) * 0.52 + 4) + writing +
                     (double)rows * depth *
                         (copy_cycles(&problem->rows, &problem->depth, LEFT) + 2.0 / LANES));
    const i64 table_bytes = depth * (3 * sizeof(Step) + rows * sizeof(float));
    if (problem->columns.strides[RIGHT][0] == 1 && rows <= MAX_STREAMED_ROWS &&
        table_bytes <= PRODUCT_WORKSPACE_BYTES * 7 / 8) {
        /* Three vectors at a time; a lone one waits for its own sums. */
        const double per_step = columns / (3 * LANES) * (rows > 2 ? 1.8 * rows : 4) +
                                ceil_divide(columns % (3 * LANES), LANES) * 4 * ceil_divide(rows, 4);
        consider(best, STREAMED_ROWS, depth * per_step + writing);
    }
}

static Estimate best_method(const Contraction *problem, bool may_stream, i64 threads) {
    const i64 rows = index_size(&problem->rows), columns = index_size(&problem->columns);
    const double depth = (double)index_size(&problem->depth), vectors = (double)ceil_divide(columns, LANES);
    /* Two multiply-adds a cycle, if there are enough independent sums to hide their latency. */
    const double arithmetic = depth * (vectors > 1 ? vectors : 1.5) * greater(rows, 3) / 2;
    const double writing = (double)rows * columns * copy_cycles(&problem->rows, &problem->columns, RESULT);
    const double packing =
        depth * columns * ceil_divide(rows, 1024) * copy_cycles(&problem->depth, &problem->columns, RIGHT);
    const double blocked = arithmetic + packing + (double)rows * columns * storing_cycles(problem);
    const double left_reads = rows * depth * ceil_divide(columns, 256);
    Estimate best = {BLOCKED_PACKING_LEFT,
                     blocked + left_reads * copy_cycles(&problem->rows, &problem->depth, LEFT)};
    if (problem->dtypes[LEFT] == FLOAT32) {
        /* Read in place, a long stride misses the cache, and a power of two crowds a few of its sets. */
        const i64 stride = problem->depth.strides[LEFT][problem->depth.rank - 1];
        const double misses = (stride % 256 ? 0.25 : 0.35) * arithmetic + 0.3 * left_reads;
        consider(&best, BLOCKED, blocked + (stride > 8 || stride < -8 ? misses : 0));
    }
    if (may_stream) consider_streaming(&best, problem, writing);
    if (has_idle_adders() && lesser(rows, columns) >= FEWEST_PAIRED_LINES && depth >= LEAST_PAIRED_DEPTH)
        consider(&best, PAIRED, paired_cycles(problem, threads));
    return best;
}
