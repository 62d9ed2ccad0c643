/* Winograd's weight gradient.
 *
 * A round transforms some patches of the input and of the output gradient. Each task then multiplies
 * them for its own channels and transforms straight back to taps, so the 36 points of the whole
 * gradient are never stored.
 *
 * A tap's rounding error scales with the largest input times the largest gradient of each patch, whether or
 * not they meet in that tap. A 37th product sums this scale. A tap stands if it is not small beside it, or
 * else if its own absolute terms are not, which a few of them mostly show. Any other tap is summed directly.
 * Only half precision has this guard. In float32, a trained network leaves so many taps in doubt that the
 * direct method is as quick. */
#pragma once

#include "convolution/winograd_mapping.h"
#include "convolution/winograd_tiles.h"
#include "threads.h"

#define ROUND_PATCHES 224
#define TASK_BLOCKS (48 / LANES)
#define TASK_CHANNELS (TASK_BLOCKS * LANES)
#define ERROR_SCALE POINTS /* Its place among the points. */
/* The worst error found was 2^-18 of the scale, on images that repeat every four positions. */
#define MOST_SCALE_TO_OWN 1024.0f

typedef struct {
    Patching plan;
    const Layer *layer;
    const Call *call;
    SourcePoints inputs;
    float *gradients; /* [panel][point][patch][column] */
    float *totals;    /* The taps summed over earlier rounds: [panel][block of channels][row][column] */
    char *shares;
    i64 first_run, runs, groups, gradient_point_step, share_bytes, sums_at;
} GradientJob;

#define BLOCK_TAP_FLOATS (LANES * TAPS * TAPS * PANEL_COLUMNS)
#define BLOCK_TOTAL_FLOATS (BLOCK_TAP_FLOATS + LANES * PANEL_COLUMNS) /* With the scales of their errors. */

_Static_assert(BLOCK_TOTAL_FLOATS <= PATCH * MAX_RUN_WIDTH * LANES, "a run's tile also holds taps");

/* One of the 36 products. Row r of the left factor begins at `left + row_offsets[r]`. */
typedef struct {
    const i64 *row_offsets;
    const Step *depth;
    i64 rows, depth_count, vectors, sums_step;
} PatchProduct;

static void multiply_over_patches(const PatchProduct *product, const float *left, const float *panel,
                                  const float *next_panel, float *sums) {
    static const float zeros[PANEL_COLUMNS];
    const i64 depth = product->depth_count, width = product->vectors * LANES;
    const i64 stretch = quotient(depth - 1, ceil_divide(depth, MAX_STRETCH)) + 1;
    float spare_row[PANEL_COLUMNS] = {0};
    Strip strip = {.fetch = FETCH_IN_A_ROW};
    for (i64 top = 0; top < product->rows; top += STRIP_ROWS) {
        for (i64 r = 0; r < STRIP_ROWS; r++) {
            const i64 row = top + r;
            strip.left[r] = left + product->row_offsets[lesser(row, product->rows - 1)];
            strip.sums[r] = row < product->rows ? sums + row * product->sums_step : spare_row;
            strip.ahead[r] = next_panel + lesser(row, width - 1) * depth;
        }
        for (i64 at = 0; at < depth; at += stretch) {
            strip.depth = product->depth + at;
            strip.depth_count = lesser(stretch, depth - at);
            multiply_panel(&strip, panel + at * width, 0, at ? NULL : zeros, product->rows - top,
                           product->vectors);
            for (i64 r = 0; r < STRIP_ROWS; r++) strip.ahead[r] += stretch;
        }
    }
}

INLINE Vector largest_in(Square values, const int side) {
    Vector largest[2] = {broadcast(0), broadcast(0)};
    UNROLL
    for (int i = 0; i < side * side; i++) {
        const Vector v = load(values.first + i / side * values.row_step + i % side * LANES);
        largest[i % 2] = maximum(largest[i % 2], absolute(v));
    }
    return maximum(largest[0], largest[1]);
}

static void transform_round(const void *context, i64 first, i64 end, i64 share) {
    const GradientJob *job = context;
    const Patching *plan = &job->plan;
    RunSpace *space = (RunSpace *)(job->shares + share * job->share_bytes);
    for (i64 run = first; run < end; run++) {
        for (i64 block = 0; block * LANES < plan->source.channels; block++) {
            const SourcePoints *inputs = &job->inputs;
            transform_source(plan, job->first_run + run, block, *inputs, run * plan->run_patches, space,
                             false);
            float *to = inputs->values + ERROR_SCALE * inputs->point_step + block * inputs->block_step;
            const i64 row_step = (plan->run_patches * PATCH_STEP + TAPS - 1) * LANES;
            for (i64 patch = 0; patch < plan->run_patches; patch++)
                store(to + (run * plan->run_patches + patch) * LANES,
                      largest_in((Square){space->tile + patch * PATCH_STEP * LANES, row_step, LANES}, PATCH));
        }
        Place place = run_place(plan, job->first_run + run);
        for (i64 channel = 0; channel < plan->target.channels; channel += LANES, place.channel_block++) {
            const i64 panel = channel / PANEL_COLUMNS, width = round_up(panel_channels(plan, panel), LANES);
            float *to = job->gradients + panel * (POINTS + 1) * job->gradient_point_step +
                        run * plan->run_patches * width + channel % PANEL_COLUMNS;
            read_padded(space, &plan->target, place);
            for (i64 patch = 0; patch < plan->run_patches; patch++) {
                Square outputs = {space->tile + patch * PATCH_STEP * LANES, place.box.size[WIDTH] * LANES,
                                  LANES};
                transform(points_at(to + patch * width, job->gradient_point_step), outputs, FROM_OUTPUTS);
                store(to + patch * width + ERROR_SCALE * job->gradient_point_step,
                      largest_in(outputs, PATCH_STEP));
            }
        }
    }
}

/* The inputs and gradients that meet in one tap, for the first channel and filter. */
typedef struct {
    i64 input, gradient, rows, width;
} Overlap;

static Overlap overlap_of(const Patching *plan, i64 tap) {
    const Side *input = &plan->source, *output = &plan->target;
    const i64 down = tap / TAPS - plan->padding[HEIGHT], across = tap % TAPS - plan->padding[WIDTH];
    const i64 top = greater(-down, 0), left = greater(-across, 0);
    return (Overlap){(top + down) * input->strides[3] + (left + across) * input->strides[4],
                     top * output->strides[3] + left * output->strides[4],
                     lesser(output->size[HEIGHT], input->size[HEIGHT] - down) - top,
                     lesser(output->size[WIDTH], input->size[WIDTH] - across) - left};
}

INLINE Vector load_strided(const char *row, i64 at, i64 stride, i64 count, const i64 dtype) {
    if (stride == 1) return load_some(element(row, dtype, at), dtype, count);
    float values[LANES] = {0};
    for (i64 i = 0; i < lesser(count, LANES); i++)
        memcpy(element(values, dtype, i), element(row, dtype, (at + i) * stride), item_bytes(dtype));
    return load_as(values, dtype);
}

/* Sums one tap's terms row by row, and stores the sum unless their absolute values reach `enough` first.
 * Gives the number of terms that it took. */
static i64 sum_directly(const Patching *plan, const Overlap *overlap, i64 channel, i64 filter, float enough,
                        float *stored) {
    const i64 *in = plan->source.strides, *out = plan->target.strides;
    const i64 dtype = plan->source.dtype, width = overlap->width;
    Vector total = broadcast(0), sizes = total;
    for (i64 sample = 0; sample < plan->batch; sample++) {
        const char *x = element(plan->source.base, dtype, overlap->input + sample * in[0] + channel * in[1]);
        const char *g =
            element(plan->target.base, dtype, overlap->gradient + sample * out[0] + filter * out[1]);
        Vector plane = broadcast(0);
        for (i64 row = 0; row < overlap->rows; row++) {
            Vector sums = broadcast(0), row_sizes = sums;
            for (i64 at = 0; at < width; at += LANES) {
                const Vector terms = multiply(load_strided(x, at, in[4], width - at, dtype),
                                              load_strided(g, at, out[4], width - at, dtype));
                sums = add(sums, terms), row_sizes = add(row_sizes, absolute(terms));
            }
            plane = add(plane, sums), sizes = add(sizes, row_sizes);
            if (sum_lanes(sizes) >= enough) return (sample * overlap->rows + row + 1) * width;
            x = element(x, dtype, in[3]), g = element(g, dtype, out[3]);
        }
        total = add(total, plane);
    }
    *stored = sum_lanes(total);
    return plan->batch * overlap->rows * width;
}

/* Replaces the taps that rounding may have blurred. Tells whether they were few enough. */
static bool mend_taps(const Patching *plan, i64 panel, i64 block, const WeightRows *weights, float *taps,
                      const float *scales) {
    const i64 channels = weights->block.row_count / (TAPS * TAPS), columns = weights->block.column_count;
    const i64 terms = plan->batch * volume(plan->target.size);
    const bool has_rows = plan->source.strides[4] == 1 && plan->target.strides[4] == 1;
    i64 allowed = BLOCK_TAP_FLOATS * terms / (has_rows ? 6 : 48);
    Overlap overlaps[TAPS * TAPS];
    for (i64 tap = 0; tap < TAPS * TAPS; tap++) overlaps[tap] = overlap_of(plan, tap);
    for (i64 channel = 0; channel < channels; channel++) {
        for (i64 column = 0; column < columns; column += LANES) {
            float enough[LANES];
            store(enough, scaled(1 / MOST_SCALE_TO_OWN, load(scales + channel * PANEL_COLUMNS + column)));
            const i64 input = block * LANES + channel, filter = panel * PANEL_COLUMNS + column;
            for (i64 tap = 0; tap < TAPS * TAPS; tap++) {
                const i64 row = channel * weights->channel_step + tap * weights->tap_step;
                float *values = taps + row * PANEL_COLUMNS + column;
                unsigned small = mask_bits(is_greater(load(enough), absolute(load(values))));
                for (small &= (1u << lesser(columns - column, LANES)) - 1; small; small &= small - 1) {
                    const i64 i = lowest_bit(small);
                    allowed -= sum_directly(plan, overlaps + tap, input, filter + i, enough[i], values + i);
                }
                if (allowed < 0) return false;
            }
        }
    }
    return true;
}

/* Turns the points of one block of channels into taps, and after the last round writes them out. */
static void add_taps(const GradientJob *job, i64 panel, i64 block, float *sums, RunSpace *space) {
    const Patching *plan = &job->plan;
    const i64 channels = lesser(LANES, plan->source.channels - block * LANES),
              columns = panel_channels(plan, panel);
    const bool is_first = job->first_run == 0, is_last = job->first_run + job->runs == plan->runs;
    float *taps = space->tile, *scales = taps + BLOCK_TAP_FLOATS;
    WeightRows weights;
    locate_weights(&weights, job->layer, job->call, block * LANES, channels, panel, columns);
    for (i64 channel = 0; channel < channels; channel++, sums += SUMS_PER_PATCH)
        for (i64 column = 0; column < columns; column += LANES) {
            transform(taps_of(taps + column, &weights, channel, false),
                      points_at(sums + column, PANEL_COLUMNS), TO_TAPS);
            store(scales + channel * PANEL_COLUMNS + column,
                  load(sums + ERROR_SCALE * PANEL_COLUMNS + column));
        }

    float *totals =
        job->totals + (panel * ceil_divide(plan->source.channels, LANES) + block) * BLOCK_TOTAL_FLOATS;
    for (i64 at = BLOCK_TAP_FLOATS; at < BLOCK_TAP_FLOATS + channels * PANEL_COLUMNS; at += PANEL_COLUMNS) {
        if (!is_first) add_vectors(taps + at, totals + at, columns);
        if (!is_last) memcpy(totals + at, taps + at, PANEL_COLUMNS * sizeof(float));
    }
    for (i64 at = 0; at < weights.block.row_count * PANEL_COLUMNS; at += PANEL_COLUMNS) {
        if (!is_first) add_vectors(taps + at, totals + at, columns);
        if (!is_last) memcpy(totals + at, taps + at, PANEL_COLUMNS * sizeof(float));
        else if (!all_finite(taps + at, columns)) space->gave_up = true;
    }
    if (!is_last || space->gave_up) return;
    space->gave_up = plan->source.dtype != FLOAT32 && !mend_taps(plan, panel, block, &weights, taps, scales);
    scatter(&weights.block, taps, PANEL_COLUMNS);
}

static void multiply_round(const void *context, i64 first, i64 end, i64 share) {
    const GradientJob *job = context;
    const Patching *plan = &job->plan;
    const i64 blocks = ceil_divide(plan->source.channels, LANES), patches = job->runs * plan->run_patches;
    char *workspace = job->shares + share * job->share_bytes;
    float *sums = (float *)(workspace + job->sums_at);
    Step depth[ROUND_PATCHES];
    i64 row_offsets[TASK_CHANNELS];
    even_steps(depth, patches, LANES);
    for (i64 row = 0; row < TASK_CHANNELS; row++)
        row_offsets[row] = row / LANES * job->inputs.block_step + row % LANES;

    for (i64 task = first; task < end && !((RunSpace *)workspace)->gave_up; task++) {
        const i64 panel = task / job->groups, group = task % job->groups;
        const i64 start = blocks * group / job->groups, stop = blocks * (group + 1) / job->groups;
        const float *inputs = job->inputs.values + start * job->inputs.block_step;
        const float *gradients = job->gradients + panel * (POINTS + 1) * job->gradient_point_step;
        PatchProduct product = {row_offsets,
                                depth,
                                lesser(stop * LANES, plan->source.channels) - start * LANES,
                                patches,
                                ceil_divide(panel_channels(plan, panel), LANES),
                                SUMS_PER_PATCH};
        for (i64 point = 0; point <= ERROR_SCALE; point++, gradients += job->gradient_point_step)
            multiply_over_patches(&product, inputs + point * job->inputs.point_step, gradients,
                                  gradients + job->gradient_point_step, sums + point * PANEL_COLUMNS);
        for (i64 block = start; block < stop; block++)
            add_taps(job, panel, block, sums + (block - start) * LANES * SUMS_PER_PATCH,
                     (RunSpace *)workspace);
    }
}

static void clear_outcomes(char *shares, i64 share_bytes, i64 threads) {
    for (i64 share = 0; share < threads; share++)
        ((RunSpace *)(shares + share * share_bytes))->gave_up = false;
}

static i64 outcome(const char *shares, i64 share_bytes, i64 threads) {
    for (i64 share = 0; share < threads; share++)
        if (((const RunSpace *)(shares + share * share_bytes))->gave_up) return GAVE_UP;
    return 0;
}

static i64 winograd_weight_gradient(const Layer *layer, const Call *call) {
    GradientJob job = {.plan = plan_patches(layer, call), .layer = layer, .call = call};
    const Patching *plan = &job.plan;
    const i64 threads = call->threads, panels = panel_count(plan),
              blocks = ceil_divide(plan->source.channels, LANES);
    const i64 rounds = ceil_divide(plan->runs, ROUND_PATCHES / plan->run_patches);
    const i64 round_runs = ceil_divide(plan->runs, rounds), patches = round_runs * plan->run_patches;
    job.groups =
        lesser(round_up(ceil_divide(blocks, TASK_BLOCKS), threads / common_divisor(panels, threads)), blocks);
    job.inputs = source_points_shape(plan, patches);
    job.gradient_point_step = staggered(patches * PANEL_COLUMNS);
    reserve(&job.share_bytes, sizeof(RunSpace));
    job.sums_at = reserve(&job.share_bytes, TASK_CHANNELS * SUMS_PER_PATCH * sizeof(float));

    i64 bytes = 0, inputs_at = reserve(&bytes, (POINTS + 1) * job.inputs.point_step * sizeof(float));
    i64 gradients_at = reserve(&bytes, panels * (POINTS + 1) * job.gradient_point_step * sizeof(float));
    i64 totals_at = reserve(&bytes, rounds > 1 ? panels * blocks * BLOCK_TOTAL_FLOATS * sizeof(float) : 0);
    i64 shares_at = reserve(&bytes, threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    job.inputs.values = (float *)(call->workspace + inputs_at);
    job.gradients = (float *)(call->workspace + gradients_at);
    job.totals = (float *)(call->workspace + totals_at);
    job.shares = call->workspace + shares_at;

    clear_outcomes(job.shares, job.share_bytes, threads);
    for (; job.first_run < plan->runs; job.first_run += round_runs) {
        job.runs = lesser(round_runs, plan->runs - job.first_run);
        run_tasks(transform_round, &job, job.runs, threads);
        run_tasks(multiply_round, &job, panels * job.groups, threads);
    }
    return outcome(job.shares, job.share_bytes, threads);
}
