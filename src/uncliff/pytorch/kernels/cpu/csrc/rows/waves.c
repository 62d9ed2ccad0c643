/* Computes the sine or the cosine of dense float32. */
#include "program/functions.h"
#include "threads.h"

SHARED(Waves, { i64 count, cosine; });

typedef struct {
    const Waves *problem;
    const float *input;
    float *output;
} WavesJob;

INLINE void fill_waves(const WavesJob *job, i64 at, i64 end, const bool cosine) {
    for (; at + LANES <= end; at += LANES) store(job->output + at, wave(load(job->input + at), cosine));
    if (at < end) {
        float last[LANES] = {0};
        memcpy(last, job->input + at, (size_t)(end - at) * sizeof(float));
        store(last, wave(load(last), cosine));
        memcpy(job->output + at, last, (size_t)(end - at) * sizeof(float));
    }
}

static void fill_vectors(const void *context, i64 first, i64 end, i64 share) {
    const WavesJob *job = context;
    (void)share;
    if (job->problem->cosine) fill_waves(job, first * LANES, lesser(end * LANES, job->problem->count), true);
    else fill_waves(job, first * LANES, lesser(end * LANES, job->problem->count), false);
}

KERNEL(waves)(const Waves *problem, const Call *call) {
    run_tasks(fill_vectors, &(WavesJob){problem, call->tensors[0], call->tensors[1]},
              ceil_divide(problem->count, LANES), threads_for(8.0 * problem->count, call));
    return 0;
}
