/* A large contraction, computed on the tiles of `pairs.h`.
 *
 * A task packs a block of the left factor, which stays in the second-level cache. It then packs one panel of
 * the right factor at a time, into the first-level cache, and passes all the rows over it. */
#include "products/estimates.h"
#include "products/fetcher.h"
#include "products/pairs.h"

#define MAX_ROWS 288
#define MAX_COLUMNS 1536
#define MAX_DEPTH 256
#define FINISHED_TOGETHER 128 /* Columns, whose sums are still in the cache. */

/* The start of each thread's workspace. */
typedef struct {
    float right[MAX_DEPTH * TILE_COLUMNS], left_lines[MAX_DEPTH * LANES], left[MAX_ROWS * MAX_DEPTH];
    float column_addends[MAX_COLUMNS + TILE_COLUMNS], row_addends[MAX_ROWS], spare_row[MAX_COLUMNS];
    float scales[MAX_COLUMNS + TILE_COLUMNS];
    float *sum_rows[MAX_ROWS];
    Lines rows[MAX_ROWS / LANES], columns[2];
    Step left_rows[MAX_ROWS], result_rows[MAX_ROWS], addend_rows[MAX_ROWS];
    Step left_depth[MAX_DEPTH], right_depth[MAX_DEPTH];
    Step right_columns[MAX_COLUMNS], result_columns[MAX_COLUMNS], addend_columns[MAX_COLUMNS];
} Tables;

#define SUMS_AT ((sizeof(Tables) / CACHE_LINE + 1) * CACHE_LINE)
_Static_assert(SUMS_AT + MAX_ROWS * (MAX_COLUMNS + LINE_FLOATS) * sizeof(float) <= PRODUCT_WORKSPACE_BYTES,
               "A task fits in a product's workspace");

typedef struct {
    const Work *work;
    Tables *tables;
    Block left, right, result;
    i64 rows, columns, depth, padded_depth, sums_stride;
    float *sums; /* NULL if they are kept in the result. */
    bool scales_rows, scales_columns, sums_begin_as_addend, is_scaled;
} Task;

typedef struct {
    i64 rows, columns, row_blocks, column_blocks, tasks;
    double cycles; /* Of the busiest thread. */
} Division;

static double packing_cycles(const Index *lines, const Index *depth, int tensor) {
    return copy_cycles(depth, lines, tensor) + 1.0 / LANES;
}

static Division divide_into(const Contraction *problem, i64 row_ways, i64 column_ways, i64 threads) {
    const i64 rows = index_size(&problem->rows), columns = index_size(&problem->columns);
    const i64 depth = round_up(index_size(&problem->depth), DEPTH_MULTIPLE);
    Division each = {
        .rows = round_up(ceil_divide(rows, round_up(ceil_divide(rows, MAX_ROWS), row_ways)), TILE_ROWS),
        .columns = round_up(ceil_divide(columns, round_up(ceil_divide(columns, MAX_COLUMNS), column_ways)),
                            TILE_COLUMNS)};
    each.row_blocks = ceil_divide(rows, each.rows), each.column_blocks = ceil_divide(columns, each.columns);
    each.tasks = index_size(&problem->batch) * each.row_blocks * each.column_blocks;
    const double results = (double)each.rows * each.columns;
    const double per_step = 0.4 * results / LANES +
                            each.rows * packing_cycles(&problem->rows, &problem->depth, LEFT) +
                            each.columns * packing_cycles(&problem->columns, &problem->depth, RIGHT);
    each.cycles = ceil_divide(each.tasks, threads) * (per_step * depth + results * storing_cycles(problem));
    return each;
}

static Division divide_among(const Contraction *problem, i64 threads) {
    Division best = divide_into(problem, 1, 1, threads);
    for (i64 row_ways = 1; row_ways <= threads; row_ways++) {
        if (threads % row_ways) continue;
        const Division other = divide_into(problem, row_ways, threads / row_ways, threads);
        if (other.cycles < best.cycles) best = other;
    }
    return best;
}

double paired_cycles(const Contraction *problem, i64 threads) {
    return divide_among(problem, threads).cycles * threads / index_size(&problem->batch);
}

/* These pack a whole vector of lines, and give their sums of squares. They fetch what lies `ahead`. */
INLINE Vector pack_transposing(float *to, const Block *lines, i64 ahead, const int width, const i64 dtype) {
    const char *from[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        from[i] = element(lines->base, dtype, lines->rows->offset + lines->columns[i].offset);
    Vector squares[4] = {broadcast(0), broadcast(0), broadcast(0), broadcast(0)};
    for (i64 step = 0, depth = lines->row_count; step < depth; step += LANES, to += LANES * width) {
        Vector v[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) {
            v[i] = load_as(element(from[i], dtype, step), dtype);
            if (width == LANES) PREFETCH_FAR(element(from[i], dtype, step + ahead));
        }
        transpose(v);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            store(to + i * width, v[i]);
            squares[i % 4] = accumulate(squares[i % 4], v[i], v[i]);
        }
    }
    return add(add(squares[0], squares[1]), add(squares[2], squares[3]));
}

INLINE Vector pack_copying(float *to, const Block *lines, i64 ahead, const int width, const i64 dtype) {
    const char *from = element(lines->base, dtype, lines->columns->offset);
    Vector squares[4] = {broadcast(0), broadcast(0), broadcast(0), broadcast(0)};
    for (const Step *step = lines->rows, *end = step + lines->row_count; step < end;
         step += 4, to += 4 * width) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const Vector v = load_as(element(from, dtype, step[i].offset), dtype);
            if (width == LANES) PREFETCH_FAR(element(from, dtype, step[i].offset + ahead));
            store(to + i * width, v);
            squares[i] = accumulate(squares[i], v, v);
        }
    }
    return add(add(squares[0], squares[1]), add(squares[2], squares[3]));
}

INLINE Vector pack_regular(float *to, const Block *lines, const int width, const i64 dtype) {
    const i64 spacing = lines->columns[1].offset - lines->columns[0].offset;
    if (lines->columns->run >= LANES)
        return pack_copying(to, lines, 2 * CACHE_LINE / item_bytes(dtype), width, dtype);
    return pack_transposing(to, lines, LANES * spacing, width, dtype);
}

/* Packs up to a vector of lines side by side, with zeros for the lines and the steps that are missing.
 * Gives each line's mean square. */
INLINE Vector pack(const Task *task, float *to, const Block *lines, const float *scales, const int width) {
    const bool is_regular = lines->column_count == LANES && task->depth % LANES == 0 && !scales &&
                            (lines->columns->run >= LANES || lines->rows->run >= task->depth);
    const i64 filled = lines->column_count > 0 ? task->depth : 0;
    for (i64 step = filled; step < task->padded_depth; step++) store(to + step * width, broadcast(0));
    Vector squares[2] = {broadcast(0), broadcast(0)};
    if (!is_regular) {
        gather(to, width, lines);
        for (i64 step = 0; scales && step < filled; step++)
            store(to + step * width, multiply(load(to + step * width), load(scales)));
        for (const float *end = to + task->padded_depth * width; to < end; to += 2 * width) {
            squares[0] = accumulate(squares[0], load(to), load(to));
            squares[1] = accumulate(squares[1], load(to + width), load(to + width));
        }
    } else if (lines->dtype == FLOAT32) squares[0] = pack_regular(to, lines, width, FLOAT32);
    else if (lines->dtype == FLOAT16) squares[0] = pack_regular(to, lines, width, FLOAT16);
    else squares[0] = pack_regular(to, lines, width, BFLOAT16);
    return multiply(add(squares[0], squares[1]), broadcast(1.0f / (float)task->padded_depth));
}

/* One line that is too large to scale, or is not finite, leaves the rest of this block of the depth unscaled.
 */
static void pack_left(Task *task, bool scales) {
    Tables *tables = task->tables;
    const i64 depth = task->padded_depth;
    task->is_scaled = scales;
    for (i64 row = 0; row < task->rows; row += LANES) {
        float *strips = tables->left + row * depth, *packed = tables->left_lines;
        const Block lines = block_of(task->left, tables->left_depth, task->depth, tables->left_rows + row,
                                     lesser(LANES, task->rows - row));
        const Vector squares =
            pack(task, packed, &lines, task->scales_rows ? tables->scales + row : NULL, LANES);
        if (!scales) {
            leave_unscaled(tables->rows + row / LANES, depth);
            for (i64 step = 0; step < depth; step++)
                store_in_strips(strips, depth, step, load(packed + step * LANES));
        } else if (can_scale(squares)) {
            scale_lines(tables->rows + row / LANES, packed, depth, squares, strips, LANES);
        } else {
            pack_left(task, false);
            return;
        }
    }
}

static Block right_lines(const Task *task, i64 column, i64 most) {
    return block_of(task->right, task->tables->right_depth, task->depth, task->tables->right_columns + column,
                    lesser(most, task->columns - column));
}

static void pack_right(Task *task, i64 column) {
    Tables *tables = task->tables;
    Vector squares[2];
    for (i64 v = 0, first = column; v < 2; v++, first += LANES) {
        const Block lines = right_lines(task, first, LANES);
        squares[v] = pack(task, tables->right + v * LANES, &lines,
                          task->scales_columns ? tables->scales + first : NULL, TILE_COLUMNS);
    }
    if (task->is_scaled && !(can_scale(squares[0]) && can_scale(squares[1]))) pack_left(task, false);
    for (int v = 0; v < 2; v++) {
        if (!task->is_scaled) leave_unscaled(tables->columns + v, task->padded_depth);
        else
            scale_lines(tables->columns + v, tables->right + v * LANES, task->padded_depth, squares[v], NULL,
                        TILE_COLUMNS);
    }
}

INLINE void multiply_tile(const Task *task, i64 row, i64 column, bool adds_to_sums, const bool pairs) {
    const Tables *tables = task->tables;
    const Lines *rows = tables->rows + row / LANES, *columns = tables->columns;
    const i64 lane = row % LANES;
    TileSums sums;
    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        UNROLL
        for (int v = 0; v < 2; v++)
            sums[r][v] = pairs ? add(broadcast(rows->corrections[lane + r]), load(columns[v].corrections))
                               : broadcast(0);
    }
    sum_tile(sums, tables->left + row * task->padded_depth, tables->right, task->padded_depth, pairs);
    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        float *to = tables->sum_rows[row + r] + column;
        const Vector unscaling = broadcast(rows->unscalings[lane + r]);
        UNROLL
        for (int v = 0; v < 2; v++) {
            const Vector before = adds_to_sums ? load(to + v * LANES)
                                               : add(load(tables->column_addends + column + v * LANES),
                                                     broadcast(tables->row_addends[row + r]));
            store(to + v * LANES,
                  multiply_add(multiply(sums[r][v], unscaling), load(columns[v].unscalings), before));
        }
    }
}

OUTLINE void multiply_panel(const Task *task, i64 column, bool adds_to_sums) {
    const Tables *tables = task->tables;
    const Block next = right_lines(task, column + TILE_COLUMNS, TILE_COLUMNS);
    Fetcher fetcher = fetcher_of(&next, ceil_divide(task->rows, TILE_ROWS));
    const i64 allowed[2] = {allowed_small_values(tables->columns, task->padded_depth, false),
                            allowed_small_values(tables->columns, task->padded_depth, true)};
    for (size_t row = 0; row < (size_t)task->rows; row += TILE_ROWS) {
        const Lines *rows = tables->rows + row / LANES;
        fetch_some(&fetcher);
        if (rows->small_values[row / TILE_ROWS % 2] <= allowed[rows->has_whole_numbers])
            multiply_tile(task, row, column, adds_to_sums, true);
        else multiply_tile(task, row, column, adds_to_sums, false);
    }
}

static void finish_columns(const Task *task, i64 first, i64 count) {
    const Tables *tables = task->tables;
    const Ending *ending = &task->work->ending;
    const Block result =
        block_of(task->result, tables->result_rows, task->rows, tables->result_columns + first, count);
    if (task->sums) finish_block(ending, &result, task->sums + first, task->sums_stride);
    for (i64 row = 0; !task->sums && changes_sums(ending) && row < task->rows; row++)
        finish_run(ending, tables->sum_rows[row] + first, FLOAT32, tables->sum_rows[row] + first, count);
}

/* Reads the addend and the scale, which is laid out as the addend is. */
static void read_addends(Task *task, i64 batch, i64 first_row, i64 first_column) {
    const Work *work = task->work;
    const Contraction *problem = work->problem;
    Tables *tables = task->tables;
    const Block addend = matrix(work, ADDEND, batch);
    memset(tables->row_addends, 0, round_up(task->rows, LANES) * sizeof(float));
    memset(tables->column_addends, 0, round_up(task->columns, TILE_COLUMNS) * sizeof(float));
    if (!addend.base && !work->scale) return;
    const Step *rows = index_steps(tables->addend_rows, &problem->rows, ADDEND, first_row, task->rows);
    const Step *columns =
        index_steps(tables->addend_columns, &problem->columns, ADDEND, first_column, task->columns);
    const bool by_row = varies(&problem->rows, ADDEND);
    Block line = block_of(addend, &ORIGIN, 1, by_row ? rows : columns, by_row ? task->rows : task->columns);
    if (task->sums_begin_as_addend) {
        const Block whole = block_of(addend, rows, task->rows, columns, task->columns);
        if (task->sums) gather(task->sums, task->sums_stride, &whole);
    } else if (addend.base) {
        gather(by_row ? tables->row_addends : tables->column_addends, 0, &line);
    }
    if (!work->scale) return;
    Step step;
    line.base = (void *)(work->scale + index_steps(&step, &problem->batch, ADDEND, batch, 1)->offset);
    line.dtype = FLOAT32;
    memset(tables->scales, 0, sizeof tables->scales);
    gather(tables->scales, 0, &line);
    task->scales_rows = by_row, task->scales_columns = !by_row;
}

static bool adds_in_place(const Work *work) {
    const Contraction *problem = work->problem;
    const Index *indices[] = {&problem->batch, &problem->rows, &problem->columns};
    for (int i = 0; i < 3; i++)
        if (memcmp(indices[i]->strides[ADDEND], indices[i]->strides[RESULT], indices[i]->rank * sizeof(i64)))
            return false;
    return problem->dtypes[ADDEND] == FLOAT32 && matrix(work, ADDEND, 0).base == matrix(work, RESULT, 0).base;
}

static Task open_task(const Work *work, const Division *division, i64 index, char *workspace) {
    const Contraction *problem = work->problem;
    Tables *tables = (Tables *)workspace;
    const i64 batch = index / division->row_blocks / division->column_blocks;
    const i64 row = index / division->column_blocks % division->row_blocks * division->rows;
    const i64 column = index % division->column_blocks * division->columns;
    Task task = {.work = work,
                 .tables = tables,
                 .left = matrix(work, LEFT, batch),
                 .right = matrix(work, RIGHT, batch),
                 .result = matrix(work, RESULT, batch),
                 .rows = lesser(division->rows, index_size(&problem->rows) - row),
                 .columns = lesser(division->columns, index_size(&problem->columns) - column),
                 .sums_stride = staggered(division->columns),
                 .sums_begin_as_addend = work->tensors[ADDEND] && varies(&problem->rows, ADDEND) &&
                                         varies(&problem->columns, ADDEND)};
    index_steps(tables->left_rows, &problem->rows, LEFT, row, task.rows);
    index_steps(tables->result_rows, &problem->rows, RESULT, row, task.rows);
    index_steps(tables->right_columns, &problem->columns, RIGHT, column, task.columns);
    index_steps(tables->result_columns, &problem->columns, RESULT, column, task.columns);
    if (task.result.dtype != FLOAT32 || task.columns % TILE_COLUMNS ||
        (task.sums_begin_as_addend && !adds_in_place(work)) || tables->result_columns->run < task.columns ||
        reads_result(&work->ending))
        task.sums = (float *)(workspace + SUMS_AT);
    float *first = (float *)task.result.base + (task.sums ? 0 : tables->result_columns->offset);
    for (i64 r = 0; r < round_up(task.rows, TILE_ROWS); r++) {
        if (task.sums) tables->sum_rows[r] = task.sums + r * task.sums_stride;
        else tables->sum_rows[r] = r < task.rows ? first + tables->result_rows[r].offset : tables->spare_row;
    }
    read_addends(&task, batch, row, column);
    return task;
}

static void run_task(Task *task) {
    const Index *index = &task->work->problem->depth;
    const i64 depth = index_size(index);
    const i64 block_depth = round_up(ceil_divide(depth, ceil_divide(depth, MAX_DEPTH)), DEPTH_MULTIPLE);
    for (i64 at = 0; at < depth; at += block_depth) {
        task->depth = lesser(block_depth, depth - at);
        task->padded_depth = round_up(task->depth, DEPTH_MULTIPLE);
        index_steps(task->tables->left_depth, index, LEFT, at, task->depth);
        index_steps(task->tables->right_depth, index, RIGHT, at, task->depth);
        pack_left(task, true);
        for (i64 first = 0; first < task->columns; first += FINISHED_TOGETHER) {
            const i64 count = lesser(FINISHED_TOGETHER, task->columns - first);
            for (i64 column = first; column < first + count; column += TILE_COLUMNS) {
                pack_right(task, column);
                multiply_panel(task, column, at || task->sums_begin_as_addend);
            }
            if (at + task->depth == depth) finish_columns(task, first, count);
        }
    }
}

void multiply_in_pairs(const Work *work, i64 thread, char *workspace) {
    const Division division = divide_among(work->problem, work->threads);
    for (i64 index = division.tasks * thread / work->threads;
         index < division.tasks * (thread + 1) / work->threads; index++) {
        Task task = open_task(work, &division, index, workspace);
        run_task(&task);
    }
}
