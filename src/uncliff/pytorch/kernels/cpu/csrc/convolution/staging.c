/* Copies a box of a tensor into contiguous float32, with zeros wherever the box leaves the tensor. */
#include "threads.h"
#include "vectors/vectors.h"

/* The axes are in the order of the copy's memory. From `first`, `stored` places of each lie inside the
 * tensor, and the first of those has the offset `origin`. */
SHARED(Staging, { i64 dtype, origin, sizes[5], first[5], stored[5], strides[5]; });

typedef struct {
    const Staging *box;
    const void *source;
    float *copy;
} StagingJob;

/* The last vector overlaps the one before. */
INLINE void widen_row(float *to, const char *from, i64 count, i64 stride, const i64 dtype) {
    const i64 lanes = stride == 1 ? lesser(count, LANES) : 1;
    for (i64 next = 0; next < count; next += lanes) {
        const i64 at = lesser(next, count - lanes);
        store_some(to + at, FLOAT32, lanes, load_some(element(from, dtype, at * stride), dtype, lanes));
    }
}

/* A plane has the last two axes. */
INLINE void stage_plane(const StagingJob *job, i64 plane, const i64 dtype) {
    const Staging *box = job->box;
    const i64 width = box->sizes[4], floats = box->sizes[3] * width;
    float *to = job->copy + plane * floats;
    memset(to, 0, floats * sizeof(float));
    i64 offset = box->origin;
    for (int axis = 2; axis >= 0; plane /= box->sizes[axis--]) {
        const i64 place = plane % box->sizes[axis] - box->first[axis];
        if (place < 0 || place >= box->stored[axis]) return;
        offset += place * box->strides[axis];
    }
    for (i64 row = 0; row < box->stored[3]; row++, offset += box->strides[3])
        widen_row(to + (box->first[3] + row) * width + box->first[4], element(job->source, dtype, offset),
                  box->stored[4], box->strides[4], dtype);
}

static void stage_planes(const void *context, i64 first, i64 end, i64 share) {
    const StagingJob *job = context;
    (void)share;
    for (i64 plane = first; plane < end; plane++) {
        if (job->box->dtype == FLOAT32) stage_plane(job, plane, FLOAT32);
        else if (job->box->dtype == FLOAT16) stage_plane(job, plane, FLOAT16);
        else stage_plane(job, plane, BFLOAT16);
    }
}

/* Takes the tensor and the copy. */
KERNEL(stage)(const Staging *box, const Call *call) {
    const i64 planes = box->sizes[0] * box->sizes[1] * box->sizes[2];
    run_tasks(stage_planes, &(StagingJob){box, call->tensors[0], call->tensors[1]}, planes,
              threads_for(4.0 * planes * box->sizes[3] * box->sizes[4], call));
    return 0;
}
