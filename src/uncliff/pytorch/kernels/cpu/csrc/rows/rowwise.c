/* Applies a function of rows of float32 to tensors in any layout and dtype, a tile at a time.
 *
 * Whole vectors of contiguous float32 are used where they lie; other tiles are copied in and out. */
#include "rows/gelu.h"
#include "rows/layer_norm.h"
#include "rows/rms_norm.h"
#include "rows/tensors.h"
#include "threads.h"
#include "vectors/indices.h"

#define MAX_TILE_ROWS 32 /* A cache line of halves, if the tensor lies transposed. */
#define TILE_FLOATS 2048
#define TRANSPOSED_TILE_COLUMNS 256
#define MOST_MAGNITUDE 1e15f

/* The normalisations come last. */
enum { GELU, GELU_BY_TANH, LAYER_NORM, RMS_NORM };

SHARED(Rowwise, {
    i64 function, dtype, parameter_dtype;
    double epsilon;
    Index rows, columns;
    i64 bounded; /* Whether layer norm gives up on a row near overflow, where stock may give NaN. */
});

typedef struct {
    const Rowwise *problem;
    const Call *call;
    i64 rows, columns, tile_rows, tile_columns, column_tiles, stride;
    i64 share_bytes, steps_at, tiles_at, affine_at, gave_up_at;
} RowwiseJob;

/* One tensor's part in a tile. */
typedef struct {
    Block block;
    Step rows[MAX_TILE_ROWS], *columns;
    i64 stepped_columns; /* How many columns the steps were made for. */
    float *copy;
    bool in_place;
} RowTile;

static char *share_part(const RowwiseJob *job, i64 share, i64 at) {
    return job->call->workspace + share * job->share_bytes + at;
}

static Affine affine_of(const RowwiseJob *job, i64 share) {
    float *first = (float *)share_part(job, share, job->affine_at);
    return (Affine){first, first + job->stride, first + 2 * job->stride, first + 3 * job->stride};
}

static Block parameter_row(const RowwiseJob *job, int which, i64 share) {
    Step *steps = (Step *)share_part(job, share, job->steps_at);
    even_steps(steps, job->columns, 1);
    return (Block){job->call->tensors[which], job->problem->parameter_dtype, &ORIGIN, steps, 1, job->columns};
}

static Affine read_affine(const RowwiseJob *job, i64 share) {
    const Affine affine = affine_of(job, share);
    memset(affine.scale, 0, 4 * job->stride * sizeof(float));
    Block row = parameter_row(job, SCALE, share);
    if (row.base) gather(affine.scale, 0, &row);
    for (i64 at = 0; !row.base && at < job->columns; at++) affine.scale[at] = 1;
    row.base = job->call->tensors[SHIFT];
    if (row.base && !job->call->tensors[GRADIENT]) gather(affine.shift, 0, &row);
    return affine;
}

static void write_affine_gradients(const RowwiseJob *job, i64 shares) {
    const Affine total = affine_of(job, 0);
    for (i64 share = 1; share < shares; share++)
        add_vectors(total.scale_gradient, affine_of(job, share).scale_gradient, 2 * job->stride);
    Block row = parameter_row(job, SCALE_GRADIENT, 0);
    if (row.base) scatter(&row, total.scale_gradient, 0);
    row.base = job->call->tensors[SHIFT];
    if (row.base) scatter(&row, total.shift_gradient, 0);
}

/* Several tiles in a row have columns along one axis, so they can share their steps. */
static void open_row_tile(RowTile *tile, const RowwiseJob *job, int tensor, i64 row, i64 column) {
    const Rowwise *problem = job->problem;
    const i64 rows = lesser(job->tile_rows, job->rows - row);
    const i64 columns = lesser(job->tile_columns, job->columns - column);
    if (tile->stepped_columns != columns) index_steps(tile->columns, &problem->columns, tensor, 0, columns);
    tile->stepped_columns = columns;
    const i64 offset = column * problem->columns.strides[tensor][0];
    const Block whole = {element(job->call->tensors[tensor], problem->dtype, offset), problem->dtype};
    index_steps(tile->rows, &problem->rows, tensor, row, rows);
    tile->block = block_of(whole, tile->rows, rows, tile->columns, columns);
    tile->in_place = problem->dtype == FLOAT32 && columns % LANES == 0 && tile->columns->run >= columns;
    if (!tile->in_place && tensor != OUTPUT) gather(tile->copy, job->stride, &tile->block);
}

static float *tile_row(const RowTile *tile, const RowwiseJob *job, i64 row) {
    if (!tile->block.base) return NULL;
    return tile->in_place ? (float *)tile->block.base + tile->rows[row].offset
                          : tile->copy + row * job->stride;
}

/* A row with an infinity or a NaN has no deviation, and gives NaN as it does on stock. */
static bool nears_overflow(Moments moments) {
    return fabsf(moments.mean) + 1 / moments.inverse_deviation > MOST_MAGNITUDE;
}

/* Without tensors for the moments, both passes compute them. */
static void layer_norm_row(const RowwiseJob *job, i64 row, float *to, const float *input,
                           const float *gradient, Affine affine, i64 share) {
    void *means = job->call->tensors[SAVED_MEAN], *inverses = job->call->tensors[SAVED_INVERSE_DEVIATION];
    const i64 dtype = job->problem->parameter_dtype;
    const Moments moments = gradient && means
                                ? (Moments){read_scalar(means, dtype, row), read_scalar(inverses, dtype, row)}
                                : moments_of(input, job->columns, job->problem->epsilon);
    if (job->problem->bounded && nears_overflow(moments)) *share_part(job, share, job->gave_up_at) = 1;
    if (gradient) differentiate_row(to, input, gradient, job->columns, affine, moments);
    else normalise_row(to, input, job->columns, affine, moments);
    if (gradient || !means) return;
    write_scalar(means, dtype, row, moments.mean);
    write_scalar(inverses, dtype, row, moments.inverse_deviation);
}

static void run_row_tiles(const void *context, i64 first, i64 end, i64 share) {
    const RowwiseJob *job = context;
    const i64 function = job->problem->function;
    const Affine affine = function >= LAYER_NORM ? read_affine(job, share) : (Affine){0};
    const bool carries = function == RMS_NORM && job->call->tensors[SCALE_GRADIENT];
    i64 rows_done = 0;
    *share_part(job, share, job->gave_up_at) = 0;
    RowTile tiles[OUTPUT + 1] = {0};
    for (int tensor = INPUT; tensor <= OUTPUT; tensor++) {
        tiles[tensor].columns = (Step *)share_part(job, share, job->steps_at) + tensor * job->tile_columns;
        tiles[tensor].copy =
            (float *)share_part(job, share, job->tiles_at) + tensor * job->tile_rows * job->stride;
    }
    for (i64 task = first; task < end; task++) {
        const i64 top = task / job->column_tiles * job->tile_rows;
        for (int tensor = INPUT; tensor <= OUTPUT; tensor++)
            if (job->call->tensors[tensor])
                open_row_tile(&tiles[tensor], job, tensor, top, task % job->column_tiles * job->tile_columns);
        for (i64 r = 0; r < tiles[INPUT].block.row_count; r++) {
            const float *input = tile_row(&tiles[INPUT], job, r),
                        *gradient = tile_row(&tiles[GRADIENT], job, r);
            float *to = tile_row(&tiles[OUTPUT], job, r);
            if (function == LAYER_NORM) layer_norm_row(job, top + r, to, input, gradient, affine, share);
            else if (function == RMS_NORM)
                rms_norm_row(to, input, gradient, job->columns, affine, job->problem->epsilon);
            else gelu_row(to, input, gradient, tiles[INPUT].block.column_count, function == GELU_BY_TANH);
            if (carries) carry_scale_gradient(affine, job->columns, ++rows_done);
        }
        if (!tiles[OUTPUT].in_place) scatter(&tiles[OUTPUT].block, tiles[OUTPUT].copy, job->stride);
    }
    if (carries) carry_scale_gradient(affine, job->columns, 0);
}

/* An activation's columns have one axis. */
KERNEL(rowwise)(const Rowwise *problem, const Call *call) {
    RowwiseJob job = {problem, call, index_size(&problem->rows), index_size(&problem->columns)};
    bool transposed = false;
    for (int tensor = INPUT; tensor <= OUTPUT; tensor++)
        transposed |= problem->columns.strides[tensor][problem->columns.rank - 1] > 1;
    const bool whole_rows = problem->function >= LAYER_NORM;
    const i64 widest = transposed && job.rows > 1 ? TRANSPOSED_TILE_COLUMNS : TILE_FLOATS;
    job.tile_columns = whole_rows ? job.columns : lesser(job.columns, widest);
    const i64 tile_floats = transposed ? MAX_TILE_ROWS * TILE_FLOATS : TILE_FLOATS;
    job.tile_rows = lesser(ceil_divide(tile_floats, job.tile_columns), lesser(MAX_TILE_ROWS, job.rows));
    job.column_tiles = ceil_divide(job.columns, job.tile_columns);
    job.stride = staggered(job.tile_columns);
    job.steps_at = reserve(&job.share_bytes, 3 * job.tile_columns * sizeof(Step));
    job.tiles_at = reserve(&job.share_bytes, 3 * job.tile_rows * job.stride * sizeof(float));
    job.affine_at = reserve(&job.share_bytes, 4 * job.stride * sizeof(float));
    job.gave_up_at = reserve(&job.share_bytes, 1);

    const i64 tasks = ceil_divide(job.rows, job.tile_rows) * job.column_tiles;
    const i64 shares = lesser(tasks, threads_for(8.0 * job.rows * job.columns, call));
    if (shares * job.share_bytes > call->workspace_bytes) return shares * job.share_bytes;
    run_tasks(run_row_tiles, &job, tasks, shares);
    for (i64 share = 0; share < shares; share++)
        if (*share_part(&job, share, job.gave_up_at)) return GAVE_UP;
    if (whole_rows && call->tensors[GRADIENT]) write_affine_gradients(&job, shares);
    return 0;
}
