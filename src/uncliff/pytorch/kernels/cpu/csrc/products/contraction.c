/* Matrix products and dense convolutions. */
#include "products/blocked.h"
#include "products/estimates.h"
#include "products/streamed.h"

double contraction_cycles(const Contraction *problem) { return best_method(problem).cycles; }

static Work work_of(const Contraction *problem, void *const *tensors, i64 threads) {
    const Ending ending = ending_of(problem->epilogue, tensors[RESULT], tensors[OTHER], tensors[UNACTIVATED]);
    return (Work){problem, tensors, ending, best_method(problem).method, threads};
}

static bool streams(const Work *work) {
    return work->method == STREAMED_DOTS || work->method == STREAMED_ROWS;
}

void contract_share(const Contraction *problem, void *const *tensors, i64 thread, i64 threads,
                    char *workspace) {
    const Work work = work_of(problem, tensors, threads);
    if (streams(&work)) {
        StreamedJob job = plan_streamed(&work);
        job.shares = workspace;
        stream_chunks(&job, job.tasks * thread / threads, job.tasks * (thread + 1) / threads, 0);
    } else {
        BlockedJob job = plan_blocked(&work, false);
        const i64 tasks = job.division.tasks;
        job.shares = workspace;
        multiply_blocks(&job, tasks * thread / threads, tasks * (thread + 1) / threads, 0);
    }
}

KERNEL(contract)(const Contraction *problem, const Call *call) {
    double batch = (double)index_size(&problem->batch), rows = (double)index_size(&problem->rows);
    double columns = (double)index_size(&problem->columns), depth = (double)index_size(&problem->depth);
    if (batch * rows * columns == 0) return 0;
    const Work work =
        work_of(problem, call->tensors, threads_for(batch * (rows + 4) * columns * (depth + 4), call));
    return streams(&work) ? contract_streamed(&work, call) : contract_blocked(&work, call);
}
