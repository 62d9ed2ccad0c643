/* Raises dense float32 to a fractional power, as 2 to the power of exponent * log2(x). */
#include "threads.h"
#include "vectors/exponential.h"

#define STRIP 256

enum { INPUT, OUTPUT };

SHARED(Power, {
    i64 count;
    double exponent; /* A float32. */
});

typedef struct {
    const Power *problem;
    const Call *call;
} PowerJob;

/* Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the low bits. */
#define ROUNDER (12582912.0f + 127)

/* For x and its power well within the normal range. The stages are loops of their own, since a processor
 * overlaps several short chains of operations but not long ones. */
INLINE void raise_strip(float *to, const float *from, float power) {
    /* Fits of log2((1 + s) / (1 - s)) / s in powers of s * s, and of 2^r within a half of zero. */
    static const float logarithm[] = {0.43173492f, 0.576714456f, 0.961798847f, 2.88539004f};
    static const float series[] = {
        0.000154614478f, 0.00133908668f, 0.00961805694f, 0.0555035695f, 0.240226507f, 0.693147182f, 1.0f};
    const Vector rounder = broadcast(ROUNDER), one = broadcast(1);
    float wholes[STRIP];
    for (int at = 0; at < STRIP; at += LANES) {
        /* The bits of a float are nearly its logarithm. This leaves a mantissa between 0.707 and 1.414. */
        const Vector x = load(from + at),
                     bits = integers_to_floats(subtract_integers(x, broadcast(0.70710678f)));
        const Vector binary = round_down(multiply(bits, broadcast(0x1p-23f)));
        const Vector mantissa = multiply(x, low_bits_as_exponent(subtract(rounder, binary)));
        PREFETCH_FAR(from + at + 4 * STRIP), PREFETCH_FAR(to + at + 4 * STRIP);
        store(wholes + at, binary), store(to + at, divide(subtract(mantissa, one), add(mantissa, one)));
    }
    /* The high part is short enough to be multiplied exactly by a binary exponent. */
    const float high = (float)(int)(power * 1024) / 1024;
    for (int at = 0; at < STRIP; at += LANES) {
        const Vector s = load(to + at), binary = load(wholes + at), large = multiply(broadcast(high), binary);
        const Vector fraction = multiply(s, polynomial(multiply(s, s), logarithm, 4));
        const Vector small =
            multiply_add(broadcast(power), fraction, multiply(broadcast(power - high), binary));
        const Vector rounded = add(add(large, small), rounder);
        store(wholes + at, rounded), store(to + at, add(subtract(large, subtract(rounded, rounder)), small));
    }
    for (int at = 0; at < STRIP; at += LANES)
        store(to + at,
              multiply(polynomial(load(to + at), series, 7), low_bits_as_exponent(load(wholes + at))));
}

/* Sets the powers of zero, and of what is negative, not finite or beyond the limit. */
INLINE void mend_strip(float *to, const float *from, float power, float limit) {
    const Vector largest = broadcast(limit), smallest = broadcast(1 / limit);
    for (int at = 0; at < STRIP; at += LANES) {
        const Vector x = load(from + at);
        const Mask is_zero = is_equal(x, broadcast(0));
        const unsigned served =
            mask_bits(either(is_zero, both(is_greater(x, smallest), is_greater(largest, x))));
        store(to + at, choose(is_zero, broadcast(power > 0 ? 0 : INFINITY), load(to + at)));
        for (int i = 0; served != ALL_LANES && i < LANES; i++)
            if (!(served >> i & 1)) to[at + i] = powf(from[at + i], power);
    }
}

static void raise_strips(const void *context, i64 first, i64 end, i64 share) {
    const PowerJob *job = context;
    const float power = (float)job->problem->exponent, limit = exp2f(120 / fmaxf(1, fabsf(power)));
    float last_input[STRIP] = {0}, last_output[STRIP];
    (void)share;
    for (i64 at = first * STRIP; at < end * STRIP; at += STRIP) {
        const i64 left = job->problem->count - at;
        const float *from = (float *)job->call->tensors[INPUT] + at;
        float *const output = (float *)job->call->tensors[OUTPUT] + at, *to = output;
        if (left < STRIP) from = memcpy(last_input, from, left * sizeof(float)), to = last_output;
        raise_strip(to, from, power);
        mend_strip(to, from, power, limit);
        if (left < STRIP) memcpy(output, to, left * sizeof(float));
    }
}

KERNEL(power)(const Power *problem, const Call *call) {
    run_tasks(raise_strips, &(PowerJob){problem, call}, ceil_divide(problem->count, STRIP),
              threads_for(8.0 * problem->count, call));
    return 0;
}
