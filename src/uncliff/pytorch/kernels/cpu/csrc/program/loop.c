/* Interprets a fused loop. Each instruction passes over a block that stays in the first-level cache, so
 * choosing the next one costs little, and memory is read and written once. */
#include "program/functions.h"
#include "program/moves.h"
#include "threads.h"
#include "vectors/sums.h"

#define CACHED_FLOATS 6144
#define FEWEST_BLOCK_FLOATS 512
#define MOST_BLOCK_FLOATS 2048
#define TRANSPOSED_ROWS 16
#define MOST_SQUARES 1e36f

typedef struct {
    const Loop *loop;
    const Layout *layouts;
    const Instruction *code;
    const Call *call;
    i64 columns, block_rows, block_columns, counts[MAX_LOOP_AXES]; /* Of blocks, up to the axis `split`. */
    i64 slot_floats, gave_up_at, sums_at, summed_columns, share_bytes;
} LoopJob;

typedef struct {
    const LoopJob *job;
    i64 starts[MAX_LOOP_AXES], rows, columns;
    i64 width; /* The columns, padded to whole vectors. */
} Tile;

static Place place_of(const Tile *tile, i64 tensor) {
    const Loop *loop = tile->job->loop;
    const Layout *layout = tile->job->layouts + tensor;
    const i64 rank = loop->rank - loop->split;
    i64 offset = 0;
    for (i64 axis = 0; axis <= loop->split; axis++) offset += tile->starts[axis] * layout->strides[axis];
    return (Place){(char *)tile->job->call->tensors[tensor] + offset * bytes_of(layout->dtype),
                   layout->dtype,
                   tile->rows,
                   layout->strides[loop->tile_axis],
                   rank,
                   rank == 1 ? &tile->columns : loop->sizes + loop->split,
                   layout->strides + loop->split};
}

#define EACH_VECTOR(result)                                                                                  \
    for (i64 r = 0; r < rows; r++) {                                                                         \
        const float *xs = a.at + r * a.stride, *ys = b.at + r * b.stride, *zs = c.at + r * c.stride;         \
        float *at = to.at + r * to.stride, *end = at + width;                                                \
        for (; at < end; at += LANES, xs += a.step, ys += b.step, zs += c.step) {                            \
            const Vector x = load(xs), y = load(ys), z = load(zs);                                           \
            (void)y, (void)z;                                                                                \
            store(at, result);                                                                               \
        }                                                                                                    \
    }                                                                                                        \
    break

INLINE Vector arithmetic(const int operation, Vector x, Vector y) {
    if (operation == ADD || operation == SUBTRACT) return operation == ADD ? add(x, y) : subtract(x, y);
    return operation == MULTIPLY ? multiply(x, y) : divide(x, y);
}

/* So light an operation is bound by the loop's own instructions, unless its steps are constants. */
INLINE void sweep(const int operation, Value to, Value a, Value b, i64 rows, i64 width, const bool a_moves,
                  const bool b_moves) {
    for (; rows; rows--, to.at += to.stride, a.at += a.stride, b.at += b.stride) {
        const Vector x = load(a.at), y = load(b.at);
        i64 i = 0;
#define ONE_VECTOR(i)                                                                                        \
    store(to.at + i, arithmetic(operation, a_moves ? load(a.at + i) : x, b_moves ? load(b.at + i) : y))
        for (; i + 4 * LANES <= width; i += 4 * LANES) UP_TO_FOUR(v, 4, ONE_VECTOR(i + v * LANES));
        for (; i < width; i += LANES) ONE_VECTOR(i);
    }
}

#define SWEEP(operation)                                                                                     \
    if (a.step && b.step) sweep(operation, to, a, b, rows, width, true, true);                               \
    else if (b.step) sweep(operation, to, a, b, rows, width, false, true);                                   \
    else if (a.step) sweep(operation, to, a, b, rows, width, true, false);                                   \
    else sweep(operation, to, a, b, rows, width, false, false);                                              \
    break

/* An operation of one or two values repeats the first as the others. */
OUTLINE void compute(i64 operation, Value to, Value a, Value b, Value c, i64 rows, i64 width) {
    switch (operation) {
    case ADD: SWEEP(ADD);
    case SUBTRACT: SWEEP(SUBTRACT);
    case MULTIPLY: SWEEP(MULTIPLY);
    case DIVIDE: SWEEP(DIVIDE);
    case MAXIMUM: EACH_VECTOR(larger_or_nan(x, y));
    case MINIMUM: EACH_VECTOR(smaller_or_nan(x, y));
    case GREATER: EACH_VECTOR(truth(is_greater(x, y)));
    case AT_LEAST: EACH_VECTOR(truth(is_at_least(x, y)));
    case EQUAL: EACH_VECTOR(truth(is_equal(x, y)));
    case WHERE: EACH_VECTOR(choose(is_equal(x, broadcast(0)), z, y));
    case ABSOLUTE: EACH_VECTOR(absolute(x));
    case FLOOR: EACH_VECTOR(round_down(x));
    case SQRT: EACH_VECTOR(square_root(x));
    case EXP: EACH_VECTOR(any_exponential(x));
    case EXPM1: EACH_VECTOR(exponential_less_one(x));
    case LOG: EACH_VECTOR(any_logarithm(x));
    case LOG1P: EACH_VECTOR(any_logarithm_of_one_plus(x));
    case SIN: EACH_VECTOR(wave(x, false));
    case COS: EACH_VECTOR(wave(x, true));
    case TANH: EACH_VECTOR(hyperbolic_tangent(x));
    case SIGMOID: EACH_VECTOR(logistic(x));
    case ERF: EACH_VECTOR(error_function(x));
    case NORMAL: EACH_VECTOR(normal_distribution(x).value);
    case GELU_SLOPE: EACH_VECTOR(gelu_slope(x));
    case TO_FLOAT16: EACH_VECTOR(rounded(x, FLOAT16));
    case TO_BFLOAT16: EACH_VECTOR(rounded_to_bfloat16(x));
    }
}

INLINE bool is_dense(Value value, i64 width) { return value.stride == (value.step ? width : 0); }

/* A value that is the same along the rows or the columns is computed only once for them. */
static Value apply(const Tile *tile, const Instruction *instruction, const Value *values, float *slot) {
    const Value a = values[instruction->inputs[0]], b = values[instruction->inputs[1]],
                c = values[instruction->inputs[2]];
    const bool by_row = a.stride || b.stride || c.stride, by_column = a.step || b.step || c.step;
    i64 rows = by_row ? tile->rows : 1, width = by_column ? tile->width : LANES;
    Value to = {slot, by_row ? width : 0, by_column ? LANES : 0};
    if (instruction->tensor >= 0 && by_column && rows == tile->rows) {
        const Place place = place_of(tile, instruction->tensor);
        if (is_direct(&place, tile->columns)) to = (Value){(float *)place.base, place.row_stride, LANES};
    }
    if (is_dense(to, width) && is_dense(a, width) && is_dense(b, width) && is_dense(c, width))
        width *= rows, rows = 1;
    compute(instruction->operation, to, a, b, c, rows, width);
    return to;
}

static float highest(const float *row, i64 count) {
    Vector even = broadcast(-INFINITY), odd = even;
    Mask nans = is_nan(even);
    i64 i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        const Vector first = load(row + i), second = load(row + i + LANES);
        even = maximum(first, even), odd = maximum(second, odd);
        nans = either(nans, either(is_nan(first), is_nan(second)));
    }
    float lanes[LANES], best = -INFINITY;
    store(lanes, maximum(even, odd));
    for (int lane = 0; lane < LANES; lane++) best = lanes[lane] > best ? lanes[lane] : best;
    for (; i < count; i++) best = row[i] > best || isnan(row[i]) ? row[i] : best;
    return mask_bits(nans) ? NAN : best;
}

INLINE float short_sum(const float *row, i64 count) {
    Vector sum =
        count % LANES ? load_first(row + count / LANES * LANES, FLOAT32, count % LANES) : broadcast(0);
    for (i64 i = 0; i + LANES <= count; i += LANES) sum = add(sum, load(row + i));
    return sum_lanes(sum);
}

static Value reduce_rows(const Tile *tile, i64 operation, Value from, float *slot) {
    const i64 columns = tile->columns;
    for (i64 r = 0; r < (from.stride ? tile->rows : 1); r++) {
        const float *row = from.at + r * from.stride;
        float result;
        if (operation == ROW_MAX) result = from.step ? highest(row, columns) : row[0];
        else if (!from.step) result = columns ? row[0] * (float)columns : 0;
        else if (columns < 8 * LANES) result = short_sum(row, columns);
        else result = (float)add_span(0, (const char *)row, NULL, columns, 0, DEVIATIONS, FLOAT32);
        store(slot + r * LANES, broadcast(result));
    }
    return (Value){slot, from.stride ? LANES : 0, 0};
}

static Value bounded(const Tile *tile, Value squares, Value means, float *slot, char *gave_up) {
    for (i64 r = 0; r < (squares.stride ? tile->rows : 1); r++) {
        const float sum = squares.at[r * squares.stride], mean = means.at[r * means.stride];
        if (sum + mean * mean > MOST_SQUARES) *gave_up = 1;
        store(slot + r * LANES, broadcast(sum));
    }
    return (Value){slot, squares.stride ? LANES : 0, 0};
}

static void add_columns(const Tile *tile, Value from, double *sums) {
    for (i64 c = 0; c < tile->width; c += LANES, from.at += from.step) {
        Vector sum = load(from.at);
        for (i64 r = 1; r < tile->rows; r++) sum = add(sum, load(from.at + r * from.stride));
        store_doubles(sums + c, add_doubles(load_doubles(sums + c), to_doubles(sum)));
    }
}

static void copy_rows(const Place *to, const Place *from, i64 columns) {
    const i64 bytes = bytes_of(to->dtype);
    for (i64 r = 0; r < to->rows; r++)
        memcpy(to->base + r * to->row_stride * bytes, from->base + r * from->row_stride * bytes,
               columns * bytes);
}

static void run_tile(const Tile *tile, char *workspace) {
    const LoopJob *job = tile->job;
    double *sums = (double *)(workspace + job->sums_at) + tile->starts[job->loop->split];
    Value values[MAX_INSTRUCTIONS];
    for (i64 i = 0; i < job->loop->instructions; i++) {
        const Instruction *instruction = job->code + i;
        const i64 input = instruction->inputs[0];
        float *slot = (float *)workspace + instruction->slot * job->slot_floats;
        Place place, source;
        switch (instruction->operation) {
        case LOAD:
            place = place_of(tile, instruction->tensor);
            values[i] = load_block(&place, slot, tile->columns, tile->width);
            break;
        case STORE:
            place = place_of(tile, instruction->tensor);
            store_block(&place, values[input], tile->columns);
            break;
        case COPY:
            place = place_of(tile, instruction->tensor), source = place_of(tile, input);
            copy_rows(&place, &source, tile->columns);
            break;
        case CONSTANT:
        case INTEGER:
            store(slot, instruction->operation == INTEGER ? broadcast((float)instruction->number)
                                                          : from_bits((int32_t)instruction->number));
            values[i] = (Value){slot, 0, 0};
            break;
        case ROW_SUM:
        case ROW_MAX: values[i] = reduce_rows(tile, instruction->operation, values[input], slot); break;
        case BOUNDED:
            values[i] = bounded(tile, values[input], values[instruction->inputs[1]], slot,
                                workspace + job->gave_up_at);
            break;
        case COLUMN_SUM:
            add_columns(tile, values[input], sums);
            sums += job->summed_columns;
            break;
        default: values[i] = apply(tile, instruction, values, slot);
        }
    }
}

static void run_tiles(const void *context, i64 first, i64 end, i64 share) {
    const LoopJob *job = context;
    const Loop *loop = job->loop;
    const i64 split = loop->split, tile_axis = loop->tile_axis;
    Tile tile = {.job = job};
    i64 position[MAX_LOOP_AXES];
    for (i64 axis = split, rest = first; axis >= 0; rest /= job->counts[axis--])
        position[axis] = rest % job->counts[axis];
    for (i64 task = first; task < end; task++) {
        memcpy(tile.starts, position, sizeof position);
        tile.starts[tile_axis] *= job->block_rows, tile.starts[split] *= job->block_columns;
        tile.rows = lesser(job->block_rows, loop->sizes[tile_axis] - tile.starts[tile_axis]);
        tile.columns = lesser(job->block_columns, job->columns - tile.starts[split]);
        tile.width = (tile.columns + LANES - 1) / LANES * LANES;
        run_tile(&tile, job->call->workspace + share * job->share_bytes);
        for (i64 axis = split; axis >= 0 && ++position[axis] == job->counts[axis]; axis--) position[axis] = 0;
    }
}

static void choose_blocks(LoopJob *job) {
    const Loop *loop = job->loop;
    const i64 floats =
        lesser(greater(CACHED_FLOATS / greater(loop->slots, 1), FEWEST_BLOCK_FLOATS), MOST_BLOCK_FLOATS);
    const i64 rows = greater(loop->sizes[loop->tile_axis], 1);
    i64 fewest_rows = 1;
    for (const Layout *layout = job->layouts; layout < job->layouts + loop->tensors; layout++)
        if (layout->strides[loop->tile_axis] == 1 && layout->strides[loop->rank - 1] > 1)
            fewest_rows = lesser(TRANSPOSED_ROWS, rows);
    job->block_columns = job->columns;
    if (!loop->whole_rows && job->columns > floats / fewest_rows) {
        const i64 parts = ceil_divide(job->columns, floats / fewest_rows);
        job->block_columns = round_up(ceil_divide(job->columns, parts), LINE_FLOATS);
    }
    const i64 width = round_up(greater(job->block_columns, 1), LANES);
    job->block_rows = lesser(lesser(greater(floats / width, fewest_rows), MAX_TILE_ROWS), rows);
    job->slot_floats = staggered(job->block_rows * width + LANES);
}

/* Adds the shares' sums in a fixed order, and stores them. */
static void store_column_sums(const LoopJob *job, i64 shares) {
    char *at = job->call->workspace + job->sums_at;
    for (const Instruction *each = job->code; each < job->code + job->loop->instructions; each++) {
        if (each->operation != COLUMN_SUM) continue;
        for (i64 c = 0; c < job->columns; c += LANES) {
            Doubles sum = load_doubles((double *)at + c);
            for (i64 share = 1; share < shares; share++)
                sum = add_doubles(sum, load_doubles((double *)(at + share * job->share_bytes) + c));
            store((float *)at + c, to_floats(sum));
        }
        Tile tile = {.job = job, .rows = 1, .columns = job->columns};
        const Place place = place_of(&tile, each->tensor);
        store_block(&place, (Value){(float *)at, 0, LANES}, job->columns);
        at += job->summed_columns * sizeof(double);
    }
}

KERNEL(loop)(const Loop *loop, const Call *call) {
    const Layout *layouts = (const Layout *)(loop + 1);
    LoopJob job = {loop, layouts, (const Instruction *)(layouts + loop->tensors), call, .columns = 1};
    for (i64 axis = loop->split; axis < loop->rank; axis++) job.columns *= loop->sizes[axis];
    if (job.columns == 0 && !loop->whole_rows) return 0;
    choose_blocks(&job);
    i64 tasks = job.counts[loop->split] = loop->whole_rows ? 1 : ceil_divide(job.columns, job.block_columns);
    double elements = (double)job.columns;
    for (i64 axis = 0; axis < loop->split; axis++) {
        job.counts[axis] = ceil_divide(loop->sizes[axis], axis == loop->tile_axis ? job.block_rows : 1);
        tasks *= job.counts[axis], elements *= (double)loop->sizes[axis];
    }
    i64 column_sums = 0;
    for (i64 i = 0; i < loop->instructions; i++) column_sums += job.code[i].operation == COLUMN_SUM;
    job.summed_columns = round_up(job.columns, LANES);
    const i64 sums_bytes = column_sums * job.summed_columns * sizeof(double);
    reserve(&job.share_bytes, loop->slots * job.slot_floats * sizeof(float));
    job.gave_up_at = reserve(&job.share_bytes, 1);
    job.sums_at = reserve(&job.share_bytes, sums_bytes);
    const i64 shares =
        greater(lesser(tasks, threads_for(elements * (double)(loop->instructions + 2), call)), 1);
    if (shares * job.share_bytes > call->workspace_bytes) return shares * job.share_bytes;

    for (i64 share = 0; share < shares; share++)
        memset(call->workspace + share * job.share_bytes + job.gave_up_at, 0,
               job.share_bytes - job.gave_up_at);
    if (tasks) run_tasks(run_tiles, &job, tasks, shares);
    for (i64 share = 0; share < shares; share++)
        if (call->workspace[share * job.share_bytes + job.gave_up_at]) return GAVE_UP;
    if (column_sums) store_column_sums(&job, shares);
    return 0;
}
