/* Gives up if a dense tensor holds a NaN or an infinity. */
#include "threads.h"
#include "vectors/vectors.h"

#define STRIP_BYTES 256

SHARED(Finite, { i64 dtype, count; });

typedef struct {
    const char *values;
    i64 bytes;
    uint32_t exponents; /* Their bits in a word, which holds one value or two. */
    char *found;        /* For each share. */
} FiniteJob;

/* Adding one to an exponent of all ones carries into the sign's place. */
INLINE uint32_t carries(const char *strip, uint32_t exponents, uint32_t ones) {
    uint32_t sums = 0;
    for (int at = 0; at < STRIP_BYTES; at += 4) {
        uint32_t word;
        memcpy(&word, strip + at, 4);
        sums |= (word & exponents) + ones;
    }
    return sums & ~exponents;
}

static void check_strips(const void *given, i64 first, i64 end, i64 share) {
    const FiniteJob *job = given;
    uint32_t ones = job->exponents & ~(job->exponents << 1), found = 0;
    for (i64 at = first * STRIP_BYTES; at < end * STRIP_BYTES; at += STRIP_BYTES) {
        if (job->bytes - at >= STRIP_BYTES) {
            found |= carries(job->values + at, job->exponents, ones);
        } else {
            char last[STRIP_BYTES] = {0};
            memcpy(last, job->values + at, (size_t)(job->bytes - at));
            found |= carries(last, job->exponents, ones);
        }
    }
    job->found[share] = found != 0;
}

KERNEL(finite)(const Finite *problem, const Call *call) {
    static const uint32_t exponents[] = {
        [FLOAT32] = 0x7f800000, [FLOAT16] = 0x7c007c00, [BFLOAT16] = 0x7f807f80};
    i64 threads = threads_for((double)problem->count, call),
        bytes = problem->count * item_bytes(problem->dtype);
    if (call->workspace_bytes < threads) return threads;
    FiniteJob job = {call->tensors[0], bytes, exponents[problem->dtype], call->workspace};
    memset(job.found, 0, (size_t)threads);
    run_tasks(check_strips, &job, ceil_divide(bytes, STRIP_BYTES), threads);
    return memchr(job.found, 1, (size_t)threads) ? GAVE_UP : 0;
}
