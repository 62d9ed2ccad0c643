/* The zeros and ones that PyTorch's serial loop would draw from its Mersenne Twister, and the state
 * that it would leave. Whole blocks of the twister are made at once, in loops that compilers vectorise. */
#include "vectors/vectors.h"

#define TWISTER_WORDS 624

SHARED(Twister, {
    i64 used; /* How many of the words have been drawn. */
    uint32_t words[TWISTER_WORDS];
});

#define TWISTER_REACH 397
#define BLOCK_DRAWS (TWISTER_WORDS / 2)
#define BLOCKS_AT_ONCE 4
#define HIGH_BITS 0x1fffff
#define BITS_OF_ONE 0x3f800000

/* Writes the block that follows the one before `to`, as in the recurrence itself. */
INLINE void next_block(uint32_t *to) {
    for (int at = 0; at < TWISTER_WORDS; at++) {
        const uint32_t word = to[at - TWISTER_WORDS], next = to[at - TWISTER_WORDS + 1];
        const uint32_t joined = (word & 0x80000000u) | (next & 0x7fffffffu);
        to[at] = to[at - TWISTER_WORDS + TWISTER_REACH] ^ joined >> 1 ^ ((0u - (next & 1)) & 0x9908b0dfu);
    }
}

INLINE uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680u;
    word ^= word << 15 & 0xefc60000u;
    return word ^ word >> 18;
}

/* A draw is two words, the high one first. Its low 53 bits are compared with the threshold. The high word
 * settles all but one draw in two million. */
INLINE void judge_draws(uint32_t *restrict ones, const uint32_t *restrict words, uint64_t threshold) {
    const int32_t high_limit = (int32_t)(threshold >> 32);
    int32_t ties = 0;
    for (int i = 0; i < BLOCK_DRAWS; i++) {
        uint64_t both; /* Compilers do not vectorise a loop that skips every other word. */
        memcpy(&both, words + 2 * i, sizeof both);
        const int32_t high = (int32_t)(tempered((uint32_t)both) & HIGH_BITS);
        ones[i] = -(high < high_limit) & BITS_OF_ONE;
        ties |= -(high == high_limit);
    }
    for (int i = 0; ties && i < BLOCK_DRAWS; i++)
        if ((int32_t)(tempered(words[2 * i]) & HIGH_BITS) == high_limit)
            ones[i] = -(tempered(words[2 * i + 1]) < (uint32_t)threshold) & BITS_OF_ONE;
}

EXPORT void FOR_THIS_SET(uncliff_bernoulli)(Twister *twister, void *mask, i64 dtype, i64 count,
                                            uint64_t threshold) {
    /* The state is the block at `current`. A block's worth of draws goes on into the one after it. */
    uint32_t words[(BLOCKS_AT_ONCE + 1) * TWISTER_WORDS + 1] = {0}, *current = words;
    float ones[BLOCK_DRAWS + LANES] = {0};
    memcpy(words, twister->words, sizeof twister->words);
    for (i64 done = 0; done < count; done += BLOCK_DRAWS) {
        if (current == words + BLOCKS_AT_ONCE * TWISTER_WORDS)
            current = memcpy(words, current, sizeof twister->words);
        const i64 draws = lesser(BLOCK_DRAWS, count - done);
        next_block(current + TWISTER_WORDS);
        if (dtype == FLOAT32 && draws == BLOCK_DRAWS) {
            judge_draws((uint32_t *)mask + done, current + twister->used, threshold);
        } else {
            judge_draws((uint32_t *)ones, current + twister->used, threshold);
            for (i64 at = 0; at < draws; at += LANES)
                store_some(element(mask, dtype, done + at), dtype, draws - at, load(ones + at));
        }
        twister->used += 2 * draws;
        if (twister->used > TWISTER_WORDS) twister->used -= TWISTER_WORDS, current += TWISTER_WORDS;
    }
    memcpy(twister->words, current, sizeof twister->words);
}
