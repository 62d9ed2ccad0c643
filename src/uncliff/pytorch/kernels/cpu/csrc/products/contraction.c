/* Matrix products and dense convolutions. */
#include "products/blocked.h"
#include "products/estimates.h"

double contraction_cycles(const Contraction *problem) { return best_method(problem, true, 1).cycles; }

static Work work_of(const Contraction *problem, void *const *tensors, const float *scale, i64 threads) {
    const Ending ending = ending_of(problem->epilogue, tensors[RESULT], tensors[OTHER], tensors[UNACTIVATED]);
    /* A scale is applied to the weights as they are packed. */
    i64 method = best_method(problem, !scale, threads).method;
    if (scale && method == BLOCKED && varies(&problem->rows, ADDEND)) method = BLOCKED_PACKING_LEFT;
    return (Work){problem, tensors, ending, scale, method, threads};
}

static bool is_blocked(const Work *work) {
    return work->method == BLOCKED || work->method == BLOCKED_PACKING_LEFT;
}

/* The other methods work alone on each thread, in PRODUCT_WORKSPACE_BYTES. */
static void work_alone(const Work *work, i64 thread, char *workspace) {
    if (work->method == PAIRED) multiply_in_pairs(work, thread, workspace);
    else (work->method == STREAMED_DOTS ? stream_dots : stream_rows)(work, thread, workspace);
}

void contract_share(const Contraction *problem, void *const *tensors, i64 thread, i64 threads,
                    char *workspace) {
    const Work work = work_of(problem, tensors, NULL, threads);
    if (!is_blocked(&work)) {
        work_alone(&work, thread, workspace);
    } else {
        BlockedJob job = plan_blocked(&work, false);
        const i64 tasks = job.division.tasks;
        job.shares = workspace;
        multiply_blocks(&job, tasks * thread / threads, tasks * (thread + 1) / threads, 0);
    }
}

typedef struct {
    Work work;
    char *workspace;
} SharedJob;

static void work_on_shares(const void *context, i64 first, i64 end, i64 share) {
    const SharedJob *job = context;
    for (i64 thread = first; thread < end; thread++)
        work_alone(&job->work, thread, job->workspace + share * PRODUCT_WORKSPACE_BYTES);
}

i64 contract_all(const Contraction *problem, void *const *tensors, const float *scale, const Call *call) {
    double batch = (double)index_size(&problem->batch), rows = (double)index_size(&problem->rows);
    double columns = (double)index_size(&problem->columns), depth = (double)index_size(&problem->depth);
    if (batch * rows * columns == 0) return 0;
    const i64 threads = threads_for(batch * (rows + 4) * columns * (depth + 4), call);
    const Work work = work_of(problem, tensors, scale, threads);
    if (is_blocked(&work)) return contract_blocked(&work, call);
    if (threads * PRODUCT_WORKSPACE_BYTES > call->workspace_bytes) return threads * PRODUCT_WORKSPACE_BYTES;
    run_tasks(work_on_shares, &(SharedJob){work, call->workspace}, threads, threads);
    return 0;
}

KERNEL(contract)(const Contraction *problem, const Call *call) {
    return contract_all(problem, call->tensors, call->tensors[CHANNEL_SCALE], call);
}
