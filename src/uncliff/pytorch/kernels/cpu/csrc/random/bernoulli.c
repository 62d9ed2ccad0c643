/* The zeros and ones that PyTorch's serial loop would draw from its Mersenne Twister, and the state
 * that it would leave. Whole blocks of the twister are made at once, in loops that compilers vectorise. */
#include "threads.h"
#include "vectors/vectors.h"

#define TWISTER_WORDS 624

SHARED(Twister, {
    i64 used; /* How many of the words have been drawn. */
    uint32_t words[TWISTER_WORDS];
});

#define TWISTER_REACH 397
#define BLOCK_DRAWS (TWISTER_WORDS / 2)
#define BLOCKS_AT_ONCE 4
#define BLOCKS_FOR_A_THREAD 256
#define MOST_THREADS 4 /* Each twists through all the blocks before its own. */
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

typedef struct {
    Twister before, *after;
    void *mask;
    i64 dtype, count;
    uint64_t threshold;
} Drawing;

/* Twisting is the lesser part of the work, so a thread finds its own state and waits for no other. */
static void draw_blocks(const void *context, i64 first, i64 end, i64 share) {
    (void)share;
    const Drawing *job = context;
    /* The state is the block at `current`. A block's worth of draws goes on into the one after it. */
    uint32_t words[(BLOCKS_AT_ONCE + 1) * TWISTER_WORDS] = {0}, *current = words;
    float ones[BLOCK_DRAWS + LANES] = {0};
    i64 used = job->before.used;
    memcpy(words, job->before.words, sizeof job->before.words);
    for (i64 block = 0; block < end; block++) {
        if (current == words + BLOCKS_AT_ONCE * TWISTER_WORDS)
            current = memcpy(words, current, sizeof job->before.words);
        const i64 draws = lesser(BLOCK_DRAWS, job->count - block * BLOCK_DRAWS);
        char *mask = element(job->mask, job->dtype, block * BLOCK_DRAWS);
        const bool in_place = job->dtype == FLOAT32 && draws == BLOCK_DRAWS;
        next_block(current + TWISTER_WORDS);
        if (block >= first) judge_draws(in_place ? (void *)mask : ones, current + used, job->threshold);
        for (i64 at = 0; block >= first && !in_place && at < draws; at += LANES)
            store_some(element(mask, job->dtype, at), job->dtype, draws - at, load(ones + at));
        used += 2 * draws;
        if (used > TWISTER_WORDS) used -= TWISTER_WORDS, current += TWISTER_WORDS;
    }
    if (end * BLOCK_DRAWS < job->count) return;
    job->after->used = used;
    memcpy(job->after->words, current, sizeof job->after->words);
}

EXPORT void FOR_THIS_SET(uncliff_bernoulli)(Twister *twister, void *mask, i64 dtype, i64 count,
                                            uint64_t threshold, i64 threads) {
    const i64 blocks = ceil_divide(count, BLOCK_DRAWS);
    run_tasks(draw_blocks, &(Drawing){*twister, twister, mask, dtype, count, threshold}, blocks,
              lesser(lesser(threads, MOST_THREADS), 1 + blocks / BLOCKS_FOR_A_THREAD));
}
