/* The distances between two sets of finite vectors, and their gradient. All are contiguous float32. */
#include "threads.h"
#include "vectors/blocks.h"

#define TILE_ROWS 4
#define TILE_VECTORS (REGISTERS / 8)
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define BLOCK_FLOATS (32 << 10) /* Of the right set, to stay in the second cache. */
#define TASK_ROWS 64
#define LISTED_COLUMNS 256
#define SUM_VECTORS 4

enum { MANHATTAN, EUCLIDEAN, CHEBYSHEV };
/* With a GRADIENT it is the backward pass. */
enum { LEFT, RIGHT, DISTANCES, GRADIENT, LEFT_GRADIENT };

/* Between [batch, rows, depth] and [batch, columns, depth]. */
SHARED(Distances, { i64 norm, batch, rows, columns, depth; });

typedef struct {
    const Distances *problem;
    const Call *call;
    i64 block_columns, column_blocks, row_blocks, share_bytes, steps_at;
} DistanceJob;

static float *row_of(const DistanceJob *job, int tensor, i64 batch, i64 row) {
    const Distances *problem = job->problem;
    const i64 length = tensor == DISTANCES || tensor == GRADIENT ? problem->columns : problem->depth;
    return (float *)job->call->tensors[tensor] +
           (batch * (tensor == RIGHT ? problem->columns : problem->rows) + row) * length;
}

/* Terms are added in stock's order, so equal distances stay equal. */
INLINE void measure_tile(const Distances *problem, const float *left, i64 rows, const float *panel,
                         i64 columns, float *to, const int norm) {
    Vector sums[TILE_ROWS][TILE_VECTORS], one = broadcast(1);
    const float *lefts[TILE_ROWS];
    KEEP_IN_REGISTER(one);
    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        lefts[r] = left + lesser(r, rows - 1) * problem->depth;
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = broadcast(0);
    }
    for (i64 at = 0, depth = problem->depth; at < depth; at++, panel += TILE_COLUMNS) {
        UNROLL
        for (int r = 0; r < TILE_ROWS; r++) {
            const Vector own = broadcast(lefts[r][at]);
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                const Vector difference = subtract(own, load(panel + v * LANES));
                /* Many processors can do a multiply-add beside the subtraction, but not a second addition. */
                if (norm == MANHATTAN) sums[r][v] = accumulate(sums[r][v], absolute(difference), one);
                else if (norm == EUCLIDEAN) sums[r][v] = accumulate(sums[r][v], difference, difference);
                else sums[r][v] = maximum(sums[r][v], absolute(difference));
            }
        }
    }
    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            if (r < rows && v * LANES < columns)
                store_some(to + r * problem->columns + v * LANES, FLOAT32, columns - v * LANES,
                           norm == EUCLIDEAN ? square_root(sums[r][v]) : sums[r][v]);
    }
}

static void measure_blocks(const void *context, i64 first, i64 end, i64 share) {
    const DistanceJob *job = context;
    const Distances *problem = job->problem;
    const i64 depth = problem->depth;
    float *panels = (float *)(job->call->workspace + share * job->share_bytes);
    Step *along = (Step *)((char *)panels + job->steps_at), across[TILE_COLUMNS];
    even_steps(along, depth, 1), even_steps(across, TILE_COLUMNS, depth);
    for (i64 task = first; task < end; task++) {
        const i64 top = task % job->row_blocks * TASK_ROWS, bottom = lesser(top + TASK_ROWS, problem->rows);
        const i64 block = task / job->row_blocks, batch = block / job->column_blocks;
        const i64 start = block % job->column_blocks * job->block_columns;
        const i64 columns = lesser(job->block_columns, problem->columns - start);
        for (i64 c = 0; c < columns; c += TILE_COLUMNS) {
            float *panel = panels + c * depth;
            const i64 count = lesser(TILE_COLUMNS, columns - c);
            if (task == first || top == 0) {
                if (count < TILE_COLUMNS) memset(panel, 0, depth * TILE_COLUMNS * sizeof(float));
                gather(panel, TILE_COLUMNS,
                       &(Block){row_of(job, RIGHT, batch, start + c), FLOAT32, along, across, depth, count});
            }
            for (i64 r = top; r < bottom; r += TILE_ROWS) {
                const float *left = row_of(job, LEFT, batch, r);
                float *to = row_of(job, DISTANCES, batch, r) + start + c;
                if (problem->norm == MANHATTAN)
                    measure_tile(problem, left, bottom - r, panel, count, to, MANHATTAN);
                else if (problem->norm == EUCLIDEAN)
                    measure_tile(problem, left, bottom - r, panel, count, to, EUCLIDEAN);
                else measure_tile(problem, left, bottom - r, panel, count, to, CHEBYSHEV);
            }
        }
    }
}

/* The columns of one row whose gradient is not zero. After a minimum or a top-k they are few. */
typedef struct {
    const float *rights[LISTED_COLUMNS];
    float factors[LISTED_COLUMNS], distances[LISTED_COLUMNS];
    i64 count;
} Terms;

static void list_terms(Terms *terms, const DistanceJob *job, i64 batch, i64 row, i64 start, i64 end) {
    const float *gradient = row_of(job, GRADIENT, batch, row),
                *distances = row_of(job, DISTANCES, batch, row);
    const float *rights = row_of(job, RIGHT, batch, 0);
    const i64 depth = job->problem->depth;
    const bool divides = job->problem->norm == EUCLIDEAN;
    i64 count = 0;
    for (i64 at = start; at < end; at += LANES) {
        if (mask_bits(is_equal(load_some(gradient + at, FLOAT32, end - at), broadcast(0))) ==
            ALL_LANES)
            continue;
        for (i64 c = at; c < lesser(at + LANES, end); c++) {
            terms->rights[count] = rights + c * depth, terms->distances[count] = distances[c];
            terms->factors[count] = divides ? gradient[c] / distances[c] : gradient[c];
            count += gradient[c] != 0 && !(divides && distances[c] == 0);
        }
    }
    terms->count = count;
}

INLINE void add_terms(const Terms *terms, const float *left, float *to, i64 at, i64 lanes, const int vectors,
                      const int norm) {
    Vector own[SUM_VECTORS], sums[SUM_VECTORS];
    const Vector zero = broadcast(0);
    UP_TO_FOUR(v, vectors, own[v] = load_some(left + at + v * LANES, FLOAT32, lanes), sums[v] = zero);
    for (i64 term = 0; term < terms->count; term++) {
        const Vector factor = broadcast(terms->factors[term]);
        UP_TO_FOUR(v, vectors, {
            Vector slope = subtract(own[v], load_some(terms->rights[term] + at + v * LANES, FLOAT32, lanes));
            if (norm != EUCLIDEAN) {
                Mask flat = is_equal(slope, zero);
                if (norm == CHEBYSHEV)
                    flat = either(flat, is_greater(broadcast(terms->distances[term]), absolute(slope)));
                slope = choose(flat, zero, if_sign_bit(slope, broadcast(-1), broadcast(1)));
            }
            sums[v] = multiply_add(factor, slope, sums[v]);
        });
    }
    UP_TO_FOUR(v, vectors,
               store_some(to + at + v * LANES, FLOAT32, lanes,
                          add(sums[v], load_some(to + at + v * LANES, FLOAT32, lanes))));
}

INLINE void add_row(const Terms *terms, const float *left, float *to, i64 depth, const int norm) {
    i64 at = 0;
    for (; at + SUM_VECTORS * LANES <= depth; at += SUM_VECTORS * LANES)
        add_terms(terms, left, to, at, LANES, SUM_VECTORS, norm);
    for (; at < depth; at += LANES) add_terms(terms, left, to, at, depth - at, 1, norm);
}

static void differentiate_rows(const void *context, i64 first, i64 end, i64 share) {
    const DistanceJob *job = context;
    const Distances *problem = job->problem;
    const i64 depth = problem->depth, step = lesser(LISTED_COLUMNS, job->block_columns);
    Terms terms;
    (void)share;
    memset(row_of(job, LEFT_GRADIENT, 0, first), 0, (end - first) * depth * sizeof(float));
    for (i64 top = first; top < end; top += TASK_ROWS)
        for (i64 start = 0; start < problem->columns; start += step)
            for (i64 task = top; task < lesser(top + TASK_ROWS, end); task++) {
                list_terms(&terms, job, task / problem->rows, task % problem->rows, start,
                           lesser(start + step, problem->columns));
                const float *left = row_of(job, LEFT, 0, task);
                float *to = row_of(job, LEFT_GRADIENT, 0, task);
                if (!terms.count) continue;
                if (problem->norm == MANHATTAN) add_row(&terms, left, to, depth, MANHATTAN);
                else if (problem->norm == EUCLIDEAN) add_row(&terms, left, to, depth, EUCLIDEAN);
                else add_row(&terms, left, to, depth, CHEBYSHEV);
            }
}

static bool is_finite(const float *values, i64 count) {
    float tail[LANES];
    store(tail, load_first(values + count - count % LANES, FLOAT32, count % LANES));
    return all_finite(values, count - count % LANES) && all_finite(tail, LANES);
}

KERNEL(distances)(const Distances *problem, const Call *call) {
    const i64 rows = problem->batch * problem->rows, depth = problem->depth;
    const i64 threads = threads_for(2.0 * rows * problem->columns * depth, call);
    DistanceJob job = {problem, call,
                       round_up(lesser(ceil_divide(BLOCK_FLOATS, depth), problem->columns), TILE_COLUMNS)};
    job.column_blocks = ceil_divide(problem->columns, job.block_columns);
    job.row_blocks = ceil_divide(problem->rows, TASK_ROWS);
    reserve(&job.share_bytes, job.block_columns * depth * sizeof(float));
    job.steps_at = reserve(&job.share_bytes, depth * sizeof(Step));
    const i64 tasks = problem->batch * job.column_blocks * job.row_blocks, shares = lesser(tasks, threads);
    if (!call->tensors[GRADIENT] && shares * job.share_bytes > call->workspace_bytes)
        return shares * job.share_bytes;
    if (!is_finite(call->tensors[LEFT], rows * depth) ||
        !is_finite(call->tensors[RIGHT], problem->batch * problem->columns * depth))
        return GAVE_UP;
    if (call->tensors[GRADIENT]) run_tasks(differentiate_rows, &job, rows, threads);
    else run_tasks(measure_blocks, &job, tasks, shares);
    return 0;
}
