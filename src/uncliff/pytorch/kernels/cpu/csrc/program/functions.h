/* Elementary functions on vectors, for any argument, with the usual results for infinities and NaN. */
#pragma once

#include "axis/logarithm.h"
#include "rows/gelu.h"
#include "vectors/rounding.h"

#define ROUNDER 12582912.0f /* Adding it rounds to a whole number, which is then in the low bits. */

INLINE Vector negated(Vector x) { return multiply(x, broadcast(-1)); }
INLINE Vector truth(Mask mask) { return choose(mask, broadcast(1), broadcast(0)); }
INLINE Vector larger_or_nan(Vector a, Vector b) { return choose(is_nan(a), a, maximum(a, b)); }
INLINE Vector smaller_or_nan(Vector a, Vector b) { return choose(is_nan(a), a, minimum(a, b)); }
INLINE Mask is_within(Vector x, float bound) { return is_greater(broadcast(bound), absolute(x)); }

INLINE Vector rounded_to_bfloat16(Vector x) {
#if defined(__GNUC__) || defined(__clang__)
    typedef uint32_t Bits __attribute__((vector_size(sizeof(Vector))));
    return choose(is_nan(x), x, (Vector)(((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) & 0xffff0000));
#else
    return rounded(x, BFLOAT16);
#endif
}

INLINE Vector any_exponential(Vector x) {
    if (in_every_lane(is_within(x, 87))) return exponential(x);
    const Vector large = multiply(scaled_exponential(minimum(broadcast(89.5f), x), -2), broadcast(4));
    return choose(is_greater(x, broadcast(0)), large, gradual_exponential(minimum(broadcast(0), x)));
}

INLINE Vector exponential_less_one(Vector x) {
    static const float series[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
    return choose(is_within(x, 0.35f), multiply(x, polynomial(x, series, 7)),
                  subtract(any_exponential(x), broadcast(1)));
}

INLINE Vector logistic(Vector x) {
    return divide(broadcast(1), add(broadcast(1), any_exponential(negated(x))));
}

INLINE Vector hyperbolic_tangent(Vector x) {
    static const float series[] = {-1382.0f / 155925, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    const Vector faded = exponential(multiply(absolute(x), broadcast(-2))), one = broadcast(1);
    const Vector size = subtract(one, divide(add(faded, faded), add(one, faded)));
    return choose(is_within(x, 0.38f), multiply(x, polynomial(multiply(x, x), series, 6)),
                  if_sign_bit(x, negated(size), size));
}

INLINE Vector any_logarithm(Vector x) {
    static const float series[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
    const Vector zero = broadcast(0), one = broadcast(1);
    const Mask tiny = is_greater(broadcast(FLT_MIN), x);
    const Vector normal = multiply(x, choose(tiny, broadcast(0x1p24f), one));
    /* A float's bits are nearly its logarithm, which splits it into 2^n times a number near 1. */
    const Vector rough = multiply_add(integers_to_floats(normal), broadcast(0x1p-23f), broadcast(-126.914f));
    const Vector shifted = add(rough, broadcast(ROUNDER));
    const Vector near_one = subtract_integers(normal, low_bits_as_exponent(shifted));
    const Vector n = subtract(subtract(shifted, broadcast(ROUNDER)), choose(tiny, broadcast(24), zero));
    const Vector ratio = divide(subtract(near_one, one), add(near_one, one));
    const Vector result = multiply_add(n, broadcast(0.693147181f),
                                       multiply(ratio, polynomial(multiply(ratio, ratio), series, 5)));
    return choose(is_greater(x, zero), choose(is_equal(x, broadcast(INFINITY)), x, result),
                  choose(is_equal(x, zero), broadcast(-INFINITY), broadcast(NAN)));
}

INLINE Vector any_logarithm_of_one_plus(Vector x) {
    return choose(is_within(x, 0.5f), logarithm_of_one_plus(x), any_logarithm(add(x, broadcast(1))));
}

INLINE Vector error_function(Vector x) {
    const float k = 1.12837917f; /* 2 / sqrt(pi), times the terms of Taylor's series. */
    const float series[] = {k / 9360, -k / 1320, k / 216, -k / 42, k / 10, -k / 3, k};
    const Vector below = normal_distribution(multiply(x, broadcast(1.41421356f))).value;
    return choose(is_within(x, 0.6f), multiply(x, polynomial(multiply(x, x), series, 7)),
                  multiply_add(below, broadcast(2), broadcast(-1)));
}

INLINE Vector gelu_slope(Vector x) {
    const Probability p = normal_distribution(x);
    return multiply_add(x, p.slope, p.value);
}

OUTLINE void waves_by_lane(float *values, bool cosine) {
    for (int i = 0; i < LANES; i++) values[i] = cosine ? cosf(values[i]) : sinf(values[i]);
}

INLINE Vector wave(Vector x, const bool cosine) {
    static const float sines[] = {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1};
    static const float cosines[] = {-1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1};
    if (!in_every_lane(is_within(x, 8192))) {
        float values[LANES];
        store(values, x);
        waves_by_lane(values, cosine);
        return load(values);
    }
    const Vector n =
        subtract(multiply_add(x, broadcast(0.636619772f), broadcast(ROUNDER)), broadcast(ROUNDER));
    /* A quarter turn in three parts, the first two short enough to be multiplied exactly. */
    Vector rest = multiply_add(n, broadcast(-1.5703125f), x);
    rest = multiply_add(n, broadcast(-4.837512969970703125e-4f), rest);
    rest = multiply_add(n, broadcast(-7.54978995489e-8f), rest);
    const Vector square = multiply(rest, rest), quarters = cosine ? add(n, broadcast(1)) : n;
    /* Times 256 and then moved to the exponent, a whole number's lowest bit is the sign. */
    const Vector odd = low_bits_as_exponent(multiply_add(quarters, broadcast(256), broadcast(ROUNDER)));
    const Vector halves = round_down(multiply(quarters, broadcast(0.5f)));
    const Vector negative = low_bits_as_exponent(multiply_add(halves, broadcast(256), broadcast(ROUNDER)));
    const Vector size =
        if_sign_bit(odd, polynomial(square, cosines, 6), multiply(rest, polynomial(square, sines, 5)));
    return if_sign_bit(negative, negated(size), size);
}
