/* One pass of fused attention. */
#pragma once

#include "threads.h"
#include "vectors/vectors.h"

/* Each tensor is [batch, heads, rows, columns]. With a MIXED_GRADIENT it is the backward pass. */
enum {
    QUERY,
    KEY,
    VALUE,
    MASK, /* Added to the scaled scores. */
    MIXED,
    LOGSUMEXP,
    MIXED_GRADIENT,
    QUERY_GRADIENT,
    KEY_GRADIENT,
    VALUE_GRADIENT,
    FLAGS, /* Bytes that say which scores `fill` replaces. */
    KEPT   /* Dropout's zeros and ones. */
};
#define ATTENTION_TENSORS 12

SHARED(Attention, {
    i64 batch, key_heads;
    i64 sharing; /* Query heads for each key head. */
    i64 queries, keys, width, causal;
    double scale;
    i64 dtypes[ATTENTION_TENSORS], strides[ATTENTION_TENSORS][4];
    /* Follows a plain softmax: a query that sees nothing gives NaN, not zero. LOGSUMEXP then has two columns,
     * the highest score and the rest, since their sum would lose the rest beside a score such as -1e9. */
    i64 spelled_out;
    i64 hiding_flag;  /* 0 or 1. */
    i64 adds_to_fill; /* Whether MASK is added after the fill, and not before. */
    double fill, kept_scale;
});

static i64 attention_threads(const Attention *layer, const Call *call) {
    const double heads = (double)layer->batch * (double)layer->key_heads * (double)layer->sharing;
    return threads_for(heads * (layer->queries + LANES) * layer->keys * (2 * layer->width + 16), call);
}

/* Takes the exponentials of up to four vectors that are not positive, with their steps interleaved. It is
 * quicker than `exponential`, and its error is about that of rounding its argument. It gives exactly 0 below
 * -87.7; a NaN passes. */
INLINE void weights_of(Vector *x, const int count) {
    /* 2^f within a half of zero, good to 1e-7. */
    static const float series[] = {0.00132647352f, 0.00967151753f, 0.0555073377f,
                                   0.24022242f,    0.693146978f,   1.0f};
    const Vector rounder = broadcast(12582912.0f + 127), to_base_two = broadcast(1.44269504f);
    Vector rounded[4], sums[4];
    UP_TO_FOUR(i, count, x[i] = maximum(broadcast(-88), x[i]));
    UP_TO_FOUR(i, count, rounded[i] = multiply_add(x[i], to_base_two, rounder));
    UP_TO_FOUR(i, count, x[i] = multiply_add(x[i], to_base_two, subtract(rounder, rounded[i])));
    UP_TO_FOUR(i, count, sums[i] = broadcast(series[0]));
    UNROLL
    for (int term = 1; term < 6; term++)
        UP_TO_FOUR(i, count, sums[i] = multiply_add(sums[i], x[i], broadcast(series[term])));
    UP_TO_FOUR(i, count, x[i] = multiply(sums[i], low_bits_as_exponent(rounded[i])));
}

INLINE Vector weight_of(Vector x) {
    weights_of(&x, 1);
    return x;
}

/* A plain sum of scores and a mask in half precision is rounded, so a large addend absorbs the score. */
INLINE Vector add_mask(Vector scores, Vector addends, i64 dtype) {
    float rounded[LANES];
    if (dtype == FLOAT32) return add(scores, addends);
    store_as(rounded, dtype, add(scores, addends));
    return load_as(rounded, dtype);
}

static i64 masked_dtype(const Attention *layer) { return layer->spelled_out ? layer->dtypes[MASK] : FLOAT32; }

/* Gives the factor that makes a query's weights sum to one, and its columns of LOGSUMEXP. */
static float finish_softmax(const Attention *layer, float highest, float total, float *first, float *second) {
    const bool gives_zero = total == 0 && !layer->spelled_out;
    *second = gives_zero ? 0 : logf(total);
    *first = layer->spelled_out ? highest : gives_zero ? 0 : highest + *second;
    return gives_zero ? 0 : 1 / total;
}
