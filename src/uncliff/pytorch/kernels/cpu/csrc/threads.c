/* Linking an OpenMP runtime would start a second pool of spinning threads beside PyTorch's. The
 * loader hands over the entry points of PyTorch's own instead. */
#include "threads.h"

#include "platform.h"

typedef struct {
    int32_t reserved_1, flags, reserved_2, reserved_3;
    const char *source;
} KmpLocation;

typedef void GompParallel(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
typedef void KmpFork(KmpLocation *, int32_t arguments, void (*body)(int32_t *, int32_t *, void *), ...);
typedef int TeamQuery(void);

static GompParallel *gomp_parallel;
static KmpFork *kmp_fork;
static TeamQuery *thread_number, *team_size;

typedef struct {
    Tasks *tasks;
    const void *job;
    i64 task_count, shares;
} Loop;

EXPORT void uncliff_use_openmp(GompParallel *gomp, KmpFork *kmp, TeamQuery *number, TeamQuery *size) {
    gomp_parallel = gomp;
    kmp_fork = kmp;
    thread_number = number;
    team_size = size;
}

static void run_shares(const Loop *loop, i64 first, i64 step) {
    for (i64 share = first; share < loop->shares; share += step) {
        i64 begin = loop->task_count * share / loop->shares;
        loop->tasks(loop->job, begin, loop->task_count * (share + 1) / loop->shares, share);
    }
}

/* The runtime may grant fewer threads than there are shares. */
static void team_member(void *loop) { run_shares(loop, thread_number(), team_size()); }

static void kmp_team_member(int32_t *global_number, int32_t *bound_number, void *loop) {
    (void)global_number, (void)bound_number;
    team_member(loop);
}

void run_tasks(Tasks *tasks, const void *job, i64 task_count, i64 threads) {
    static KmpLocation location = {0, 2, 0, 22, ";unknown;unknown;0;0;;"};
    Loop loop = {tasks, job, task_count, lesser(task_count, threads)};
    /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
    if (loop.shares > 1 && gomp_parallel) gomp_parallel(team_member, &loop, 0, 0);
    else if (loop.shares > 1 && kmp_fork) kmp_fork(&location, 1, kmp_team_member, &loop);
    else run_shares(&loop, 0, 1);
}
