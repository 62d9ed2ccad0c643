/* Cross-entropy of rows of logits with a class for each, and its gradient. A row is read from memory once. */
#include "threads.h"
#include "vectors/exponential.h"

/* TARGETS are i64. LOSSES and FACTORS are float32 with one value a row, and STATISTICS has two: the highest
 * logit, and the logarithm of the sum of exponentials. With LOSSES the statistics are written, and otherwise
 * read. With a GRADIENT, which may be the logits themselves, each row's is multiplied by its factor. */
enum { LOGITS, TARGETS, LOSSES, STATISTICS, FACTORS, GRADIENT };

SHARED(CrossEntropy, {
    i64 dtype, rows, classes, logits_stride, gradient_stride, ignored;
    double smoothing;
});

typedef struct {
    const CrossEntropy *loss;
    const Call *call;
} Job;

#define CLASSES_IN_FLOAT32 (64 * LANES)

INLINE float highest_of(const char *logits, i64 classes, const i64 dtype) {
    Vector most[4];
    float lanes[LANES], highest = -INFINITY;
    UP_TO_FOUR(i, 4, most[i] = broadcast(highest));
    i64 at = 0;
    for (; at + 4 * LANES <= classes; at += 4 * LANES)
        UP_TO_FOUR(i, 4, most[i] = maximum(most[i], load_as(element(logits, dtype, at + i * LANES), dtype)));
    store(lanes, maximum(maximum(most[0], most[1]), maximum(most[2], most[3])));
    /* A NaN may be lost here. It reaches the sum. */
    for (int i = 0; i < LANES; i++) highest = fmaxf(highest, lanes[i]);
    for (; at < classes; at++) highest = fmaxf(highest, read_scalar(logits, dtype, at));
    return highest;
}

/* Sums the logits less the highest, and their exponentials, which it keeps if there is a `kept`. */
INLINE void sum_row(const char *logits, i64 classes, i64 ahead, float highest, float *kept, double *plain,
                    double *exponentials, const i64 dtype) {
    const i64 whole = classes - classes % LANES;
    for (i64 at = 0; at < whole;) {
        Vector sum = broadcast(0), total = sum;
        for (const i64 end = lesser(whole, at + CLASSES_IN_FLOAT32); at < end; at += LANES) {
            PREFETCH_FAR(element(logits, dtype, at + ahead));
            const Vector x = subtract(load_as(element(logits, dtype, at), dtype), broadcast(highest));
            const Vector weight = exponential(x);
            if (kept) store(kept + at, weight);
            sum = add(sum, x), total = add(total, weight);
        }
        *plain += sum_lanes(sum), *exponentials += sum_lanes(total);
    }
    for (i64 at = whole; at < classes; at++) {
        const float x = read_scalar(logits, dtype, at) - highest, weight = expf(x);
        if (kept) kept[at] = weight;
        *plain += x, *exponentials += weight;
    }
}

INLINE void run_row(const Job *job, i64 row, const i64 dtype) {
    const CrossEntropy *loss = job->loss;
    void *const *tensors = job->call->tensors;
    const i64 classes = loss->classes, target = ((const i64 *)tensors[TARGETS])[row],
              ahead = loss->logits_stride;
    const bool counts = target != loss->ignored;
    const char *logits = element(tensors[LOGITS], dtype, row * loss->logits_stride);
    char *gradient =
        tensors[GRADIENT] ? element(tensors[GRADIENT], dtype, row * loss->gradient_stride) : NULL;
    float *statistics = (float *)tensors[STATISTICS] + 2 * row, *losses = tensors[LOSSES];
    float *kept = losses && dtype == FLOAT32 ? (float *)gradient : NULL;
    const float chosen = counts ? read_scalar(logits, dtype, target) : 0;
    if (losses) {
        double plain = 0, exponentials = 0;
        statistics[0] = highest_of(logits, classes, dtype);
        sum_row(logits, classes, ahead, statistics[0], kept, &plain, &exponentials, dtype);
        const double rest = log(exponentials), own = rest - ((double)chosen - statistics[0]);
        const double smoothed =
            (1 - loss->smoothing) * own + loss->smoothing * (rest - plain / (double)classes);
        statistics[1] = (float)rest;
        losses[row] = (float)(!counts ? 0 : loss->smoothing ? smoothed : own);
    }
    if (!gradient) return;
    const float factor = counts ? ((const float *)tensors[FACTORS])[row] : 0;
    const float spread = (float)(-factor * loss->smoothing / (double)classes);
    const Vector highest = broadcast(statistics[0]), gain = broadcast((float)(factor * exp(-statistics[1])));
    for (i64 at = 0; kept && at < classes; at += LANES)
        store_some(kept + at, FLOAT32, classes - at,
                   multiply_add(load_some(kept + at, FLOAT32, classes - at), gain, broadcast(spread)));
    for (i64 at = 0; !kept && at < classes; at += LANES) {
        const Vector weight =
            exponential(subtract(load_some(element(logits, dtype, at), dtype, classes - at), highest));
        store_some(element(gradient, dtype, at), dtype, classes - at,
                   multiply_add(weight, gain, broadcast(spread)));
    }
    if (!counts) return;
    const double excess = expm1((double)chosen - statistics[0] - statistics[1]) + loss->smoothing;
    write_scalar(gradient, dtype, target, (float)(factor * excess + spread));
}

static void run_rows(const void *context, i64 first, i64 end, i64 share) {
    const Job *job = context;
    (void)share;
    for (i64 row = first; row < end; row++) {
        if (job->loss->dtype == FLOAT32) run_row(job, row, FLOAT32);
        else if (job->loss->dtype == FLOAT16) run_row(job, row, FLOAT16);
        else run_row(job, row, BFLOAT16);
    }
}

/* Gives up on a target that is no class. */
KERNEL(cross_entropy)(const CrossEntropy *loss, const Call *call) {
    const i64 *targets = call->tensors[TARGETS];
    for (i64 row = 0; row < loss->rows; row++)
        if (targets[row] != loss->ignored && (targets[row] < 0 || targets[row] >= loss->classes))
            return GAVE_UP;
    run_tasks(run_rows, &(Job){loss, call}, loss->rows,
              threads_for(8.0 * (double)loss->rows * (double)loss->classes, call));
    return 0;
}
