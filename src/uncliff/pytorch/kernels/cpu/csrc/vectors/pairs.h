/* A vector's worth of bfloat16 widens more cheaply into its even and its odd elements than into halves. */
#pragma once

#include "vectors/vectors.h"

#if defined(FOR_AVX512)
INLINE Vector load_evens(const void *from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(from), 16));
}
INLINE Vector load_odds(const void *from) { return _mm512_and_ps(load(from), from_bits(-65536)); }
#elif defined(FOR_AVX2)
INLINE Vector load_evens(const void *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_loadu_si256(from), 16));
}
INLINE Vector load_odds(const void *from) {
    __m256i zero = _mm256_setzero_si256();
#if defined(__GNUC__) && !defined(__clang__)
    /* Making a zero anew costs nothing, and keeping one would cost a register. */
    __asm__ volatile("vpxor %x0, %x0, %x0" : "=x"(zero));
#endif
    return _mm256_castsi256_ps(_mm256_blend_epi16(zero, _mm256_loadu_si256(from), 0xaa));
}
#elif defined(FOR_NEON)
INLINE Vector load_evens(const void *from) {
    return vreinterpretq_f32_u16(vtrn1q_u16(vdupq_n_u16(0), vld1q_u16((const uint16_t *)from)));
}
INLINE Vector load_odds(const void *from) {
    return vreinterpretq_f32_u16(vtrn2q_u16(vdupq_n_u16(0), vld1q_u16((const uint16_t *)from)));
}
#else
INLINE Vector load_evens(const void *from) {
    Vector v = broadcast(0);
    EACH_LANE(v, WITH_BITS((uint32_t)((const uint16_t *)from)[2 * i] << 16));
}
INLINE Vector load_odds(const void *from) { return load_evens((const uint16_t *)from + 1); }
#endif
