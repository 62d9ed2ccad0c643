/* A contraction cut into blocks that fit the caches.
 *
 * A task owns a block of the result. It packs a block of the right factor, which stays in the
 * second-level cache, and passes strips of the left factor over it. */
#pragma once

#include "processor.h"
#include "products/contraction.h"
#include "products/fetcher.h"
#include "products/microkernel.h"
#include "threads.h"

#define RIGHT_BLOCK_BYTES (second_cache_bytes() * 3 / 8)
#define MAX_BLOCK_COLUMNS (LANES == 16 ? 256 : 192)
#define MAX_BLOCK_DEPTH 640
#define MAX_BLOCK_ROWS 1632
#define GROUP_ROWS 48 /* Packed and written together: whole strips, and whole vectors if transposed. */

/* When the result is too small to share out, the depth is summed in several parts. */
typedef struct {
    i64 rows, columns, row_blocks, column_blocks, parts, tasks;
} Division;

typedef struct {
    const Contraction *problem;
    const Work *work;
    i64 batch, rows, columns, depth, block_depth, sums_stride, left_stride, part_floats;
    Division division;
    float *part_sums;
    char *shares;
    i64 share_bytes, right_at, left_at, sums_at;
} BlockedJob;

/* The start of each thread's workspace. */
typedef struct {
    Step left_rows[2 * GROUP_ROWS], result_rows[GROUP_ROWS], addend_rows[GROUP_ROWS];
    Step left_depth[MAX_BLOCK_DEPTH], right_depth[MAX_BLOCK_DEPTH], packed_depth[MAX_BLOCK_DEPTH];
    Step right_columns[MAX_BLOCK_COLUMNS], result_columns[MAX_BLOCK_COLUMNS],
        addend_columns[MAX_BLOCK_COLUMNS];
    float column_addends[MAX_BLOCK_COLUMNS], spare_row[MAX_BLOCK_COLUMNS];
} Tables;

typedef struct {
    const BlockedJob *job;
    Tables *tables;
    Block left, right, result, addend;
    const float *row_scales, *column_scales;
    i64 first_row, rows, first_column, columns, panels, panel_starts[MAX_BLOCK_COLUMNS / PANEL_COLUMNS + 1];
    float *packed_right, *packed_left, *sums;
    bool addend_by_row, addend_by_column, sums_in_result, keeps_all_sums;
} BlockTask;

static Division divide_into(const BlockedJob *job, i64 row_ways, i64 column_ways, i64 parts) {
    i64 rows = ceil_divide(job->rows, round_up(ceil_divide(job->rows, MAX_BLOCK_ROWS), row_ways));
    i64 columns =
        ceil_divide(job->columns, round_up(ceil_divide(job->columns, MAX_BLOCK_COLUMNS), column_ways));
    Division division = {.rows = round_up(rows, STRIP_ROWS),
                         .columns = round_up(columns, columns > 2 * PANEL_COLUMNS ? PANEL_COLUMNS : LANES),
                         .parts = parts};
    division.row_blocks = ceil_divide(job->rows, division.rows);
    division.column_blocks = ceil_divide(job->columns, division.columns);
    division.tasks = job->batch * division.row_blocks * division.column_blocks * parts;
    return division;
}

/* In multiply-adds. Packing an element of the right factor, or fetching one of the left, costs several. */
static double busiest_thread_cost(const BlockedJob *job, const Division *division, i64 threads) {
    double rows = (double)division->rows, columns = (double)division->columns;
    double per_step = rows * columns + 1.5 * LANES * columns + LANES * rows;
    double merging = division->parts > 1 ? 2.0 * LANES * division->parts * rows * columns : 0;
    return ceil_divide(division->tasks, threads) * (per_step * (job->depth + 1) / division->parts + merging);
}

static Division divide_among(const BlockedJob *job, i64 threads, bool in_parts) {
    Division best = divide_into(job, 1, 1, 1);
    const bool few_blocks = in_parts && best.tasks < threads;
    for (i64 parts = 1; parts == 1 || (few_blocks && parts <= lesser(threads, job->depth / 256)); parts++) {
        for (i64 ways = threads / parts, row_ways = 1; threads % parts == 0 && row_ways <= ways; row_ways++) {
            if (ways % row_ways) continue;
            Division other = divide_into(job, row_ways, ways / row_ways, parts);
            if (busiest_thread_cost(job, &other, threads) < busiest_thread_cost(job, &best, threads))
                best = other;
        }
    }
    return best;
}

static BlockTask open_block(const BlockedJob *job, i64 block, i64 share) {
    const Contraction *problem = job->problem;
    const Division *division = &job->division;
    char *workspace = job->shares + share * job->share_bytes;
    i64 batch = block / division->column_blocks / division->row_blocks;
    BlockTask task = {.job = job,
                      .tables = (Tables *)workspace,
                      .left = matrix(job->work, LEFT, batch),
                      .right = matrix(job->work, RIGHT, batch),
                      .result = matrix(job->work, RESULT, batch),
                      .addend = matrix(job->work, ADDEND, batch),
                      .first_row = block / division->column_blocks % division->row_blocks * division->rows,
                      .first_column = block % division->column_blocks * division->columns,
                      .packed_right = (float *)(workspace + job->right_at),
                      .packed_left = (float *)(workspace + job->left_at),
                      .sums = (float *)(workspace + job->sums_at)};
    if (job->work->scale) {
        Step step;
        index_steps(&step, &problem->batch, ADDEND, batch, 1);
        *(varies(&problem->rows, ADDEND) ? &task.row_scales : &task.column_scales) =
            job->work->scale + step.offset;
    }
    task.rows = lesser(division->rows, job->rows - task.first_row);
    task.columns = lesser(division->columns, job->columns - task.first_column);
    index_steps(task.tables->result_columns, &problem->columns, RESULT, task.first_column, task.columns);
    /* Panels of nearly equal width, since a narrow one cannot keep the arithmetic units busy. */
    i64 vectors = ceil_divide(task.columns, LANES);
    task.panels = ceil_divide(vectors, PANEL_VECTORS);
    for (i64 panel = 0; panel <= task.panels; panel++)
        task.panel_starts[panel] = vectors * panel / task.panels * LANES;
    return task;
}

static void prepare_addend(BlockTask *task) {
    const Contraction *problem = task->job->problem;
    Tables *tables = task->tables;
    task->addend_by_row = task->addend.base && varies(&problem->rows, ADDEND);
    task->addend_by_column = task->addend.base && (!task->addend_by_row || varies(&problem->columns, ADDEND));
    memset(tables->column_addends, 0, sizeof tables->column_addends);
    memset(tables->spare_row, 0, sizeof tables->spare_row);
    if (!task->addend_by_column) return;
    index_steps(tables->addend_columns, &problem->columns, ADDEND, task->first_column, task->columns);
    Block row = block_of(task->addend, &ORIGIN, 1, tables->addend_columns, task->columns);
    if (!task->addend_by_row) gather(tables->column_addends, 0, &row);
}

static void pack_right(const BlockTask *task, i64 first, i64 depth) {
    const Tables *tables = task->tables;
    index_steps(task->tables->right_depth, &task->job->problem->depth, RIGHT, first, depth);
    /* Contiguous rows are read across all the panels, a few at a time, to follow the memory. */
    const i64 batch = tables->right_columns[0].run >= task->columns ? 2 * ROWS_AHEAD : depth;
    for (i64 row = 0; row < depth; row += batch) {
        for (i64 panel = 0; panel < task->panels; panel++) {
            i64 start = task->panel_starts[panel], width = task->panel_starts[panel + 1] - start;
            Block block = block_of(task->right, tables->right_depth + row, lesser(batch, depth - row),
                                   tables->right_columns + start, lesser(width, task->columns - start));
            gather(task->packed_right + start * depth + row * width, width, &block);
        }
    }
}

static void scale_right(const BlockTask *task, i64 depth) {
    Step steps[MAX_BLOCK_COLUMNS];
    float scales[MAX_BLOCK_COLUMNS];
    index_steps(steps, &task->job->problem->columns, ADDEND, task->first_column, task->columns);
    gather(scales, 0, &(Block){(void *)task->column_scales, FLOAT32, &ORIGIN, steps, 1, task->columns});
    float *at = task->packed_right;
    for (i64 panel = 0; panel < task->panels; panel++)
        for (i64 row = 0; row < depth; row++)
            for (i64 c = task->panel_starts[panel]; c < task->panel_starts[panel + 1];
                 c += LANES, at += LANES)
                store(at, multiply(load(at), load(scales + c)));
}

static void scale_left(const BlockTask *task, i64 first, i64 rows, i64 depth) {
    Step steps[GROUP_ROWS];
    index_steps(steps, &task->job->problem->rows, ADDEND, first, rows);
    for (i64 r = 0; r < rows; r++)
        scale_vectors(task->packed_left + r * task->job->left_stride, task->row_scales[steps[r].offset],
                      depth);
}

/* Multiplies a group of rows by the packed block, from `first` rows into the task's block. */
static void multiply_group(const BlockTask *task, i64 first, i64 rows, i64 depth, bool begins, bool ends) {
    const BlockedJob *job = task->job;
    const Index *index = &job->problem->rows;
    const bool packs = job->work->method == BLOCKED_PACKING_LEFT;
    Tables *tables = task->tables;
    float *sums = task->sums + (task->keeps_all_sums ? first * job->sums_stride : 0);
    first += task->first_row;
    const i64 known_rows = lesser(rows + (packs ? GROUP_ROWS : STRIP_ROWS), job->rows - first);
    const Step *left_rows = index_steps(tables->left_rows, index, LEFT, first, known_rows);
    if (ends || task->sums_in_result) index_steps(tables->result_rows, index, RESULT, first, rows);
    Block left = block_of(task->left, left_rows, rows, tables->left_depth, depth);
    if (packs) gather(task->packed_left, job->left_stride, &left);
    if (task->row_scales) scale_left(task, first, rows, depth);
    Block next =
        block_of(task->left, left_rows + rows, packs ? known_rows - rows : 0, tables->left_depth, depth);
    Fetcher fetcher = fetcher_of(&next, ceil_divide(rows, STRIP_ROWS) * task->panels);

    float row_addends[GROUP_ROWS] = {0};
    const float *column_addends = begins ? tables->column_addends : NULL;
    if (begins && task->addend_by_row) {
        const Step *addend_rows = index_steps(tables->addend_rows, index, ADDEND, first, rows);
        Block column = block_of(task->addend, &ORIGIN, 1, addend_rows, rows);
        Block whole = block_of(task->addend, addend_rows, rows, tables->addend_columns, task->columns);
        if (task->addend_by_column) gather(sums, job->sums_stride, &whole), column_addends = NULL;
        else gather(row_addends, 0, &column);
    }

    Strip strip = {.depth = packs ? tables->packed_depth : tables->left_depth, .depth_count = depth};
    strip.in_a_row = depth && strip.depth->run >= depth;
    for (i64 top = 0; top < rows; top += STRIP_ROWS) {
        for (i64 r = 0; r < STRIP_ROWS; r++) {
            i64 row = lesser(top + r, rows - 1);
            strip.left[r] = packs ? task->packed_left + row * job->left_stride
                                  : (float *)left.base + left_rows[row].offset;
            if (!packs)
                strip.ahead[r] =
                    (float *)left.base + left_rows[lesser(row + STRIP_ROWS, known_rows - 1)].offset;
            strip.row_addends[r] = row_addends[row];
            if (top + r >= rows) strip.sums[r] = tables->spare_row;
            else if (!task->sums_in_result) strip.sums[r] = sums + row * job->sums_stride;
            else
                strip.sums[r] = (float *)task->result.base + tables->result_rows[row].offset +
                                tables->result_columns->offset;
        }
        for (i64 panel = 0; panel < task->panels; panel++) {
            i64 start = task->panel_starts[panel], vectors = (task->panel_starts[panel + 1] - start) / LANES;
            fetch_some(&fetcher);
            strip.fetch = !packs && panel == task->panels / 2 ? FETCH_BY_DEPTH : FETCH_NOTHING;
            multiply_panel(&strip, task->packed_right + start * depth, start, column_addends, rows - top,
                           vectors);
        }
    }
    Block result = block_of(task->result, tables->result_rows, rows, tables->result_columns, task->columns);
    const Ending *ending = &job->work->ending;
    if (ends && !task->sums_in_result) finish_block(ending, &result, sums, job->sums_stride);
    for (i64 row = 0; ends && task->sums_in_result && changes_sums(ending) && row < rows; row++) {
        float *stored = (float *)result.base + result.rows[row].offset + result.columns->offset;
        finish_run(ending, stored, FLOAT32, stored, task->columns);
    }
}

static void multiply_blocks(const void *context, i64 first, i64 end, i64 share) {
    const BlockedJob *job = context;
    const Contraction *problem = job->problem;
    const i64 parts = job->division.parts;
    for (i64 index = first; index < end; index++) {
        BlockTask task = open_block(job, index / parts, share);
        Tables *tables = task.tables;
        const i64 part = index % parts, begin = job->depth * part / parts,
                  stop = job->depth * (part + 1) / parts;
        if (part) task.addend.base = NULL;
        if (parts > 1) task.sums = job->part_sums + index * job->part_floats;
        prepare_addend(&task);
        task.keeps_all_sums = parts > 1 || job->depth > job->block_depth;
        task.sums_in_result = parts == 1 && task.result.dtype == FLOAT32 && task.columns % LANES == 0 &&
                              tables->result_columns->run >= task.columns &&
                              !(task.addend_by_row && task.addend_by_column) &&
                              !reads_result(&job->work->ending);
        index_steps(tables->right_columns, &problem->columns, RIGHT, task.first_column, task.columns);
        if (index == first) even_steps(tables->packed_depth, job->block_depth, 1);
        for (i64 at = begin; at == begin || at < stop; at += job->block_depth) {
            const i64 depth = lesser(job->block_depth, stop - at);
            pack_right(&task, at, depth);
            if (task.column_scales) scale_right(&task, depth);
            index_steps(tables->left_depth, &problem->depth, LEFT, at, depth);
            for (i64 row = 0; row < task.rows; row += GROUP_ROWS)
                multiply_group(&task, row, lesser(GROUP_ROWS, task.rows - row), depth, at == begin,
                               parts == 1 && at + depth == stop);
        }
    }
}

static void merge_parts(const void *context, i64 first, i64 end, i64 share) {
    const BlockedJob *job = context;
    const i64 groups = ceil_divide(job->division.rows, GROUP_ROWS), parts = job->division.parts;
    for (i64 index = first; index < end; index++) {
        BlockTask task = open_block(job, index / groups, share);
        const i64 top = index % groups * GROUP_ROWS, rows = lesser(GROUP_ROWS, task.rows - top);
        float *sums = job->part_sums + index / groups * parts * job->part_floats + top * job->sums_stride;
        for (i64 part = 1; part < parts; part++)
            for (i64 at = 0; at < rows * job->sums_stride; at += job->sums_stride)
                add_vectors(sums + at, sums + at + part * job->part_floats, task.columns);
        const Step *steps =
            index_steps(task.tables->result_rows, &job->problem->rows, RESULT, task.first_row + top, rows);
        Block result = block_of(task.result, steps, rows, task.tables->result_columns, task.columns);
        finish_block(&job->work->ending, &result, sums, job->sums_stride);
    }
}

static BlockedJob plan_blocked(const Work *work, bool in_parts) {
    const Contraction *problem = work->problem;
    BlockedJob job = {.problem = problem,
                      .work = work,
                      .batch = index_size(&problem->batch),
                      .rows = index_size(&problem->rows),
                      .columns = index_size(&problem->columns),
                      .depth = index_size(&problem->depth)};
    const Division division = job.division = divide_among(&job, work->threads, in_parts);
    const i64 row_bytes = division.columns * sizeof(float),
              depth = greater(ceil_divide(job.depth, division.parts), 1);
    const i64 depth_blocks = ceil_divide(depth, lesser(RIGHT_BLOCK_BYTES / row_bytes, MAX_BLOCK_DEPTH));
    job.block_depth = round_up(ceil_divide(depth, depth_blocks), LANES);
    job.left_stride = staggered(job.block_depth);
    job.sums_stride = staggered(division.columns);
    job.part_floats = division.parts > 1 ? division.rows * job.sums_stride : 0;
    const i64 kept_rows = job.depth > job.block_depth && division.parts == 1 ? division.rows : GROUP_ROWS;
    reserve(&job.share_bytes, sizeof(Tables));
    job.right_at = reserve(&job.share_bytes, job.block_depth * row_bytes);
    job.left_at = reserve(&job.share_bytes, GROUP_ROWS * job.left_stride * sizeof(float));
    job.sums_at = reserve(&job.share_bytes, kept_rows * job.sums_stride * sizeof(float));
    return job;
}

static i64 contract_blocked(const Work *work, const Call *call) {
    BlockedJob job = plan_blocked(work, true);
    const Division division = job.division;
    const i64 threads = work->threads;
    i64 bytes = 0, parts_at = reserve(&bytes, division.tasks * job.part_floats * sizeof(float));
    i64 shares_at = reserve(&bytes, threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    job.part_sums = (float *)(call->workspace + parts_at);
    job.shares = call->workspace + shares_at;

    run_tasks(multiply_blocks, &job, division.tasks, threads);
    if (division.parts > 1)
        run_tasks(merge_parts, &job, division.tasks / division.parts * ceil_divide(division.rows, GROUP_ROWS),
                  threads);
    return 0;
}
