/* Vectors of float32 in the instruction set that is being compiled for, and helpers on top of them.
 *
 * Each set's header defines Vector, LANES, REGISTERS and the same operations.
 * `load_as` and `store_as` convert from and to a dtype; `load_first` and `store_first` touch only
 * the first lanes, and loading leaves the others zero. `maximum` and `minimum` pass on a NaN in their second
 * argument. A comparison with a NaN is false. The operations on integers take a Vector's lanes as int32_t.
 * Doubles has as many lanes as a Vector. */
#pragma once

#include "platform.h"

#if defined(FOR_AVX512)
#include "vectors/avx512.h"
#elif defined(FOR_AVX2)
#include "vectors/avx2.h"
#elif defined(FOR_NEON)
#include "vectors/neon.h"
#else
#include "vectors/portable.h"
#endif

/* Moves of a fixed size compile to single instructions, where one of any size would be a call. */
INLINE void copy_part_of_vector(void *to, const void *from, i64 bytes) {
    i64 done = 0;
    UNROLL
    for (int size = LANES * 2; size >= 2; size /= 2) {
        if (bytes & size) memcpy((char *)to + done, (const char *)from + done, size);
        done += bytes & size;
    }
}

#ifndef HAS_LOAD_FIRST
INLINE Vector load_first(const void *from, i64 dtype, i64 count) {
    if (count == LANES) return load_as(from, dtype);
    float padded[LANES] = {0};
    copy_part_of_vector(padded, from, count * item_bytes(dtype));
    return load_as(padded, dtype);
}
#endif

#ifndef HAS_STORE_FIRST
INLINE void store_first(void *to, i64 dtype, i64 count, Vector v) {
    float padded[LANES];
    store_as(count == LANES ? to : (void *)padded, dtype, v);
    if (count < LANES) copy_part_of_vector(to, padded, count * item_bytes(dtype));
}
#endif

#ifndef HAS_ACCUMULATE
INLINE Vector accumulate(Vector sum, Vector a, Vector b) { return multiply_add(a, b, sum); }
#endif

#define ALL_LANES ((1u << LANES) - 1) /* As `mask_bits` gives them. */

INLINE bool in_every_lane(Mask mask) { return mask_bits(mask) == ALL_LANES; }

#define LINE_FLOATS (CACHE_LINE / (int)sizeof(float))
#define VECTOR_BYTES (LANES * (i64)sizeof(float))

/* Rows an odd number of cache lines apart spread over all the sets of a cache. */
static i64 staggered(i64 floats) { return (ceil_divide(floats, LINE_FLOATS) | 1) * LINE_FLOATS; }

static void add_vectors(float *to, const float *from, i64 floats) {
    for (i64 i = 0; i < floats; i += LANES) store(to + i, add(load(to + i), load(from + i)));
}

INLINE Vector load_some(const void *from, i64 dtype, i64 count) {
    return count >= LANES ? load_as(from, dtype) : load_first(from, dtype, count);
}

INLINE void store_some(void *to, i64 dtype, i64 count, Vector v) {
    if (count >= LANES) store_as(to, dtype, v);
    else store_first(to, dtype, count, v);
}

/* The other lanes are zero. */
INLINE Vector first_lanes(float value, i64 count) {
    const Vector all = broadcast(value);
    return load_first(&all, FLOAT32, count);
}

static float read_scalar(const void *base, i64 dtype, i64 at) {
    return sum_lanes(load_first(element(base, dtype, at), dtype, 1));
}

static void write_scalar(void *base, i64 dtype, i64 at, float value) {
    store_first(element(base, dtype, at), dtype, 1, broadcast(value));
}

/* Zero times a value is zero only if the value is finite. */
static bool all_finite(const float *values, i64 floats) {
    Vector zeros = broadcast(0);
    for (i64 i = 0; i < floats; i += LANES) zeros = add(zeros, multiply(broadcast(0), load(values + i)));
    return sum_lanes(zeros) == 0;
}
