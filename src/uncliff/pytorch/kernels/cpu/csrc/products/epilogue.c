/* The activations, and the storing of finished sums. */
#include "products/epilogue.h"

#include "rows/gelu.h"
#include "threads.h"
#include "vectors/rounding.h"
#include "vectors/sigmoids.h"

#define RUN_FLOATS 256

INLINE Vector up_to_six(Vector x) { return minimum(broadcast(6), maximum(broadcast(0), x)); }

#define EACH_VECTOR(value)                                                                                   \
    for (i64 at = 0; at < count; at += LANES) {                                                              \
        const Vector x = load(from + at);                                                                    \
        store(to + at, value);                                                                               \
    }                                                                                                        \
    break

OUTLINE void activate(const Epilogue *epilogue, float *to, const float *from, i64 count) {
    const Vector zero = broadcast(0), slope = broadcast((float)epilogue->negative_slope);
    switch (epilogue->activation) {
    case RELU: EACH_VECTOR(maximum(zero, x));
    case LEAKY_RELU: EACH_VECTOR(choose(is_greater(x, zero), x, multiply(x, slope)));
    case SILU: EACH_VECTOR(multiply(x, logistic(x)));
    case SIGMOID: EACH_VECTOR(logistic(x));
    case TANH: EACH_VECTOR(hyperbolic_tangent(x));
    case RELU6: EACH_VECTOR(up_to_six(x));
    case HARDSWISH: EACH_VECTOR(divide(multiply(x, up_to_six(add(x, broadcast(3)))), broadcast(6)));
    default: gelu_row(to, from, NULL, count, epilogue->activation == GELU_BY_TANH);
    }
}

INLINE Vector slope_of_silu(Vector x) {
    const Vector gate = logistic(x);
    return multiply(gate, multiply_add(x, subtract(broadcast(1), gate), broadcast(1)));
}

/* Multiplies the gradients in `to` by the activation's slope at `from`. */
OUTLINE void apply_slope(const Epilogue *epilogue, float *to, const float *from, i64 count) {
    const Vector zero = broadcast(0), slope = broadcast((float)epilogue->negative_slope);
    switch (epilogue->activation) {
    case RELU: EACH_VECTOR(choose(is_at_least(zero, x), zero, load(to + at)));
    case LEAKY_RELU: EACH_VECTOR(choose(is_greater(x, zero), load(to + at), multiply(load(to + at), slope)));
    case SILU: EACH_VECTOR(multiply(load(to + at), slope_of_silu(x)));
    default: gelu_row(to, from, to, count, epilogue->activation == GELU_BY_TANH);
    }
}

/* Makes results of sums, in place. `other` is in float32. */
INLINE void finish_floats(const Epilogue *epilogue, float *sums, const float *other, i64 count,
                          const i64 dtype) {
    const i64 combination = epilogue->combination;
    for (i64 at = 0; dtype != FLOAT32 && at < count; at += LANES)
        store(sums + at, rounded(load(sums + at), dtype));
    if (combination == TIMES_SLOPE) apply_slope(epilogue, sums, other, count);
    else if (epilogue->activation) activate(epilogue, sums, sums, count);
    for (i64 at = 0; combination == ADD_AFTER && at < count; at += LANES)
        store(sums + at, add(rounded(load(sums + at), dtype), load(other + at)));
}

INLINE void add_before(float *sums, const float *other, i64 count, const i64 dtype) {
    for (i64 at = 0; at < count; at += LANES)
        store(sums + at, add(rounded(load(sums + at), dtype), load(other + at)));
}

INLINE void store_floats(char *to, const float *from, i64 count, const i64 dtype) {
    for (i64 at = 0; at < count; at += LANES)
        store_some(element(to, dtype, at), dtype, count - at, load(from + at));
}

INLINE void finish_run_as(const Ending *ending, char *to, const void *sums, i64 total, const bool stored,
                          const i64 dtype) {
    float values[RUN_FLOATS], other[RUN_FLOATS];
    const i64 combination = ending->epilogue.combination, sums_dtype = stored ? dtype : FLOAT32;
    for (i64 first = 0; first < total; first += RUN_FLOATS, to = element(to, dtype, RUN_FLOATS)) {
        const i64 count = lesser(RUN_FLOATS, total - first);
        for (i64 at = 0; at < count; at += LANES) {
            store(values + at, load_some(element(sums, sums_dtype, first + at), sums_dtype, count - at));
            if (combination)
                store(other + at,
                      load_some(element(beside(to, ending->other), dtype, at), dtype, count - at));
        }
        if (combination == ADD_BEFORE) add_before(values, other, count, dtype);
        if (ending->keeps_unactivated) store_floats(beside(to, ending->unactivated), values, count, dtype);
        finish_floats(&ending->epilogue, values, other, count, dtype);
        store_floats(to, values, count, dtype);
    }
}

/* A residual or a ReLU in float32 takes one pass. */
INLINE void finish_lightly(const Ending *ending, float *to, const float *sums, i64 count, const bool adds) {
    const float *other = (const float *)beside(to, ending->other);
    const Vector none = broadcast(-INFINITY), floor = ending->epilogue.activation ? broadcast(0) : none;
    const bool before = ending->epilogue.combination == ADD_BEFORE;
    const Vector first_floor = before ? none : floor, last_floor = before ? floor : none;
    for (i64 at = 0; at < count; at += LANES) {
        Vector v = maximum(first_floor, load_some(sums + at, FLOAT32, count - at));
        if (adds) v = maximum(last_floor, add(v, load_some(other + at, FLOAT32, count - at)));
        store_some(to + at, FLOAT32, count - at, v);
    }
}

void finish_run(const Ending *ending, void *to, i64 dtype, const float *sums, i64 count) {
    const Epilogue *epilogue = &ending->epilogue;
    if (dtype == FLOAT16) finish_run_as(ending, to, sums, count, false, FLOAT16);
    else if (dtype == BFLOAT16) finish_run_as(ending, to, sums, count, false, BFLOAT16);
    else if (epilogue->activation > RELU || epilogue->combination > ADD_BEFORE || ending->keeps_unactivated)
        finish_run_as(ending, to, sums, count, false, FLOAT32);
    else if (epilogue->combination) finish_lightly(ending, to, sums, count, true);
    else finish_lightly(ending, to, sums, count, false);
}

void finish_stored(const Ending *ending, void *result, i64 dtype, i64 count) {
    if (dtype == FLOAT32) finish_run(ending, result, FLOAT32, result, count);
    else finish_run_as(ending, result, result, count, true, dtype);
}

/* Finishes up to LANES rows of up to RUN_FLOATS columns, in any layout. */
OUTLINE void finish_tile(const Ending *ending, Block tile, float *sums, i64 stride) {
    float other[LANES][RUN_FLOATS];
    Block beside_tile = tile;
    beside_tile.base = beside(tile.base, ending->other);
    if (ending->epilogue.combination) gather(other[0], RUN_FLOATS, &beside_tile);
    for (i64 r = 0; ending->epilogue.combination == ADD_BEFORE && r < tile.row_count; r++)
        add_before(sums + r * stride, other[r], tile.column_count, tile.dtype);
    beside_tile.base = beside(tile.base, ending->unactivated);
    if (ending->keeps_unactivated) scatter(&beside_tile, sums, stride);
    for (i64 r = 0; r < tile.row_count; r++)
        finish_floats(&ending->epilogue, sums + r * stride, other[r], tile.column_count, tile.dtype);
    scatter(&tile, sums, stride);
}

void finish_block(const Ending *ending, const Block *result, float *sums, i64 stride) {
    const i64 rows = result->row_count, columns = result->column_count;
    if (rows <= 0 || columns <= 0) return;
    if (!changes_sums(ending)) {
        scatter(result, sums, stride);
    } else if (result->columns->run >= columns) {
        for (i64 r = 0; r < rows; r++)
            finish_run(ending,
                       element(result->base, result->dtype, result->rows[r].offset + result->columns->offset),
                       result->dtype, sums + r * stride, columns);
    } else {
        for (i64 r = 0; r < rows; r += LANES)
            for (i64 c = 0; c < columns; c += RUN_FLOATS)
                finish_tile(ending,
                            block_of(*result, result->rows + r, lesser(LANES, rows - r), result->columns + c,
                                     lesser(RUN_FLOATS, columns - c)),
                            sums + r * stride + c, stride);
    }
}

SHARED(Finishing, {
    i64 dtype, count;
    Epilogue epilogue;
});

typedef struct {
    const Finishing *problem;
    char *result;
    Ending ending;
} FinishingJob;

static void finish_runs(const void *context, i64 first, i64 end, i64 share) {
    (void)share;
    const FinishingJob *job = context;
    const i64 dtype = job->problem->dtype;
    finish_stored(&job->ending, element(job->result, dtype, first * RUN_FLOATS), dtype,
                  lesser(end * RUN_FLOATS, job->problem->count) - first * RUN_FLOATS);
}

/* Applies an epilogue in place, after a kernel that has none. Takes the result and the other operand. */
KERNEL(finish)(const Finishing *problem, const Call *call) {
    const FinishingJob job = {problem, call->tensors[0],
                              ending_of(problem->epilogue, call->tensors[0], call->tensors[1], NULL)};
    run_tasks(finish_runs, &job, ceil_divide(problem->count, RUN_FLOATS),
              threads_for(4.0 * problem->count, call));
    return 0;
}
