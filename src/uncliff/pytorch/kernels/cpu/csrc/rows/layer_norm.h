/* Layer normalisation of one row of float32, which is padded with zeros to a whole number of vectors. */
#pragma once

#include "vectors/sums.h"

typedef struct {
    float mean, inverse_deviation;
} Moments;

/* Padded like the rows. */
typedef struct {
    float *scale, *shift, *scale_gradient, *shift_gradient;
} Affine;

INLINE double sum_row(const float *row, i64 count, float centre, const int terms) {
    return add_span(0, (const char *)row, NULL, count, centre, terms, FLOAT32);
}

INLINE Vector standardised(const float *input, Moments moments) {
    return multiply(subtract(load(input), broadcast(moments.mean)), broadcast(moments.inverse_deviation));
}

static Moments moments_of(const float *input, i64 count, double epsilon) {
    const float centre = rough_mean((const char *)input, count, FLOAT32);
    const float mean = (float)(centre + sum_row(input, count, centre, DEVIATIONS) / count);
    return (Moments){mean, 1 / sqrtf((float)(sum_row(input, count, mean, SQUARES) / count + epsilon))};
}

static void normalise_row(float *to, const float *input, i64 count, Affine affine, Moments moments) {
    for (i64 at = 0; at < count; at += LANES)
        store(to + at, multiply_add(standardised(input + at, moments), load(affine.scale + at),
                                    load(affine.shift + at)));
}

/* Adds the row's part to the parameters' gradients, and writes the input's gradient if there is a `to`. */
static void differentiate_row(float *to, const float *input, const float *gradient, i64 count, Affine affine,
                              Moments moments) {
    double sum = 0, projection = 0;
    for (i64 at = 0; at < count;) {
        Vector sums = broadcast(0), projections = broadcast(0);
        for (const i64 end = lesser(count, at + SUMMED_IN_FLOAT32); at < end; at += LANES) {
            const Vector g = load(gradient + at), weighted = multiply(g, standardised(input + at, moments));
            const Vector scale = load(affine.scale + at);
            store(affine.scale_gradient + at, add(load(affine.scale_gradient + at), weighted));
            store(affine.shift_gradient + at, add(load(affine.shift_gradient + at), g));
            sums = multiply_add(g, scale, sums);
            projections = multiply_add(weighted, scale, projections);
        }
        sum += sum_lanes(sums), projection += sum_lanes(projections);
    }
    const Vector slope = broadcast((float)(-projection / count)),
                 intercept = broadcast((float)(-sum / count));
    for (i64 at = 0; to && at < count; at += LANES) {
        const Vector correction = multiply_add(standardised(input + at, moments), slope, intercept);
        /* Rounded as it was in the sum, so that a row of one element cancels exactly. */
        const Vector scaled = multiply(load(gradient + at), load(affine.scale + at));
        store(to + at, multiply(add(scaled, correction), broadcast(moments.inverse_deviation)));
    }
}
