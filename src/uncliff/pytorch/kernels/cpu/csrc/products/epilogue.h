/* What a product or a convolution does to its sums, bias included, before it stores them.
 *
 * Each step rounds to the result's dtype, as separate operators would. */
#pragma once

#include "vectors/blocks.h"

/* OTHER and UNACTIVATED have the result's dtype and strides. OTHER may be the
 * result itself. UNACTIVATED receives what goes into the activation, for a backward pass. */
enum { LEFT, RIGHT, RESULT, ADDEND, OTHER, UNACTIVATED, PRODUCT_TENSORS };
/* A convolution may also have a contiguous float32 factor for the weights of each channel that it makes. */
enum { CHANNEL_SCALE = PRODUCT_TENSORS, CONVOLUTION_TENSORS };

enum { IDENTITY, RELU, LEAKY_RELU, GELU, GELU_BY_TANH, SILU, SIGMOID, TANH, RELU6, HARDSWISH };

enum {
    ALONE,      /* f(sums) */
    ADD_AFTER,  /* f(sums) + other */
    ADD_BEFORE, /* f(sums + other) */
    TIMES_SLOPE /* sums * f'(other), for RELU, LEAKY_RELU, both GELUs and SILU */
};

SHARED(Epilogue, {
    i64 activation, combination;
    double negative_slope;
});

/* An epilogue with its tensors, each given as its distance in bytes from the result. */
typedef struct {
    Epilogue epilogue;
    ptrdiff_t other, unactivated;
    bool keeps_unactivated;
} Ending;

static Ending ending_of(Epilogue epilogue, const void *result, const void *other, const void *unactivated) {
    return (Ending){epilogue, (ptrdiff_t)((uintptr_t)other - (uintptr_t)result),
                    (ptrdiff_t)((uintptr_t)unactivated - (uintptr_t)result), unactivated != NULL};
}

INLINE char *beside(const void *result, ptrdiff_t bytes) { return (char *)((uintptr_t)result + bytes); }

static bool changes_sums(const Ending *ending) {
    return ending->epilogue.activation || ending->epilogue.combination || ending->keeps_unactivated;
}

/* Whether the result still holds an operand, so that partial sums cannot be kept in it. */
static bool reads_result(const Ending *ending) { return ending->epilogue.combination && !ending->other; }

static void scale_vectors(float *values, float scale, i64 floats) {
    for (i64 i = 0; i < floats; i += LANES) store(values + i, multiply(load(values + i), broadcast(scale)));
}

#define finish_run FOR_THIS_SET(finish_run)
#define finish_stored FOR_THIS_SET(finish_stored)
#define finish_block FOR_THIS_SET(finish_block)

/* Stores `count` neighbouring results. `sums` may be `to`. */
void finish_run(const Ending *ending, void *to, i64 dtype, const float *sums, i64 count);

/* Finishes sums that are already stored in the result, which therefore cannot be OTHER. */
void finish_stored(const Ending *ending, void *result, i64 dtype, i64 count);

/* Stores a block, as `scatter` does. It may overwrite the sums. */
void finish_block(const Ending *ending, const Block *result, float *sums, i64 stride);
