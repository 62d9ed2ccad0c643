/* Winograd's forward pass and input gradient.
 *
 * The smaller side, patches or weights, is transformed first and shared by the threads. Each task then takes
 * a part of the other side through its transform, the products and the transform back, while that part is
 * still in the cache.
 *
 * A last tensor has a byte for each sample, which is set if the direct method must redo it. */
#pragma once

#include "convolution/winograd_products.h"
#include "convolution/winograd_tiles.h"
#include "threads.h"

#define TASK_PATCHES 40
#define MAX_SHARED_PATCHES 96

enum { REJECTED = CONVOLUTION_TENSORS };

typedef struct {
    Patching plan;
    const Layer *layer;
    const Call *call;
    Ending ending;
    SourcePoints points; /* Of the whole source, or of one task's. */
    float *weights;      /* All of them: [panel][point][source channel][column] */
    char *shares;
    i64 tasks, blocks, weight_point_step, share_bytes, own_at, sums_at, taps_at;
} MappingJob;

#define SUMS_PER_PATCH (GUARDED_POINTS * PANEL_COLUMNS + LINE_FLOATS)

static i64 panel_width(const MappingJob *job, i64 panel) {
    return round_up(panel_channels(&job->plan, panel), LANES);
}

/* Transforms one block of source channels, for one panel. */
static void transform_taps(const MappingJob *job, float *to, i64 panel, i64 block, char *workspace) {
    const i64 count = lesser(LANES, job->plan.source.channels - block * LANES), step = job->weight_point_step;
    const i64 columns = panel_channels(&job->plan, panel), width = panel_width(job, panel);
    const float *scale = job->call->tensors[CHANNEL_SCALE];
    float *rows = (float *)(workspace + job->taps_at);
    WeightRows weights;
    locate_weights(&weights, job->layer, job->call, block * LANES, count, panel, columns);
    gather(rows, PANEL_COLUMNS, &weights.block);
    for (i64 column = 0; scale && column < width; column += LANES) {
        const Vector factors = load_some(scale + panel * PANEL_COLUMNS + column, FLOAT32, columns - column);
        for (float *at = rows + column; at < rows + weights.block.row_count * PANEL_COLUMNS;
             at += PANEL_COLUMNS)
            store(at, multiply(load(at), factors));
    }
    for (i64 channel = 0; channel < count; channel++) {
        for (i64 column = 0; column < width; column += LANES, to += LANES) {
            Square taps = taps_of(rows + column, &weights, channel, job->layer->direction == INPUT_GRADIENT);
            transform(points_at(to, step), taps, FROM_TAPS);
            bound_taps(to, step, taps);
        }
    }
    for (i64 point = 0; count < LANES && point < GUARDED_POINTS; point++)
        memset(to + point * step, 0, (LANES - count) * width * sizeof(float));
}

static Vector load_bias(const MappingJob *job, i64 channel) {
    const Layer *layer = job->layer;
    if (!job->call->tensors[BIAS]) return broadcast(0);
    const i64 count = lesser(LANES, job->plan.target.channels - channel);
    Step lanes[LANES];
    float bias[LANES];
    even_steps(lanes, count, layer->bias_stride);
    char *base = element(job->call->tensors[BIAS], layer->dtype, channel * layer->bias_stride);
    gather(bias, 0, &(Block){base, layer->dtype, &ORIGIN, lanes, 1, count});
    return load(bias);
}

/* Adds the bias, and tells whether the sums were finite. */
static bool add_bias(float *tile, i64 floats, Vector bias) {
    Vector zeros[PATCH_STEP] = {broadcast(0), broadcast(0), broadcast(0), broadcast(0)};
    for (float *end = tile + floats; tile < end; tile += PATCH_STEP * LANES) {
        UP_TO_FOUR(i, PATCH_STEP, {
            const Vector sums = load(tile + i * LANES);
            zeros[i] = multiply_add(sums, broadcast(0), zeros[i]);
            store(tile + i * LANES, add(sums, bias));
        });
    }
    return sum_lanes(add(add(zeros[0], zeros[1]), add(zeros[2], zeros[3]))) == 0;
}

/* The target is dense, so either its rows or its channels are contiguous. */
static void finish_place(const MappingJob *job, const Place *place, i64 panel) {
    const Side *target = &job->plan.target;
    const i64 *strides = target->strides, *first = place->box.first,
              channels = panel_channels(&job->plan, panel);
    const i64 width = lesser(place->box.size[WIDTH], target->size[WIDTH] - first[WIDTH]);
    const bool by_rows = strides[4] == 1, whole_rows = by_rows && width == strides[3];
    const i64 rows = place->box.size[HEIGHT], run = whole_rows ? rows * width : by_rows ? width : channels;
    i64 offset = place->sample * strides[0] + panel * PANEL_COLUMNS * strides[1] +
                 first[HEIGHT] * strides[3] + first[WIDTH] * strides[4];
    for (i64 row = 0; row < (whole_rows ? 1 : rows); row++, offset += strides[3])
        for (i64 i = 0; i < (by_rows ? channels : width); i++)
            finish_stored(&job->ending,
                          element(target->base, target->dtype, offset + i * strides[by_rows ? 1 : 4]),
                          target->dtype, run);
}

static void write_runs(const MappingJob *job, i64 first, i64 runs, i64 panel, char *workspace) {
    const Patching *plan = &job->plan;
    RunSpace *space = (RunSpace *)workspace;
    float *sums = (float *)(workspace + job->sums_at);
    Vector biases[PANEL_VECTORS];
    for (i64 v = 0; v * LANES < panel_channels(plan, panel); v++)
        biases[v] = load_bias(job, panel * PANEL_COLUMNS + v * LANES);
    for (i64 run = first; run < first + runs; run++, sums += plan->run_patches * SUMS_PER_PATCH) {
        Place place = run_place(plan, run);
        const i64 row_step = place.box.size[WIDTH] * LANES;
        place.box.size[HEIGHT] = lesser(PATCH_STEP, plan->target.size[HEIGHT] - place.box.first[HEIGHT]);
        for (i64 v = 0; v * LANES < panel_channels(plan, panel); v++) {
            bool accepted = true;
            for (i64 patch = 0; patch < plan->run_patches; patch++) {
                Square outputs = {space->tile + patch * PATCH_STEP * LANES, row_step, LANES};
                float *points = sums + patch * SUMS_PER_PATCH + v * LANES;
                transform(outputs, points_at(points, PANEL_COLUMNS), TO_OUTPUTS);
                accepted &= is_bounded(points, PANEL_COLUMNS);
            }
            accepted &= add_bias(space->tile, place.box.size[HEIGHT] * row_step, biases[v]);
            if (!accepted) ((char *)job->call->tensors[REJECTED])[place.sample] = 1;
            place.channel_block = panel * PANEL_VECTORS + v;
            write_tile(&plan->target, &place, space->tile, space->positions);
        }
        if (changes_sums(&job->ending)) finish_place(job, &place, panel);
    }
}

/* Takes all the points of some blocks of channels. `product` has those of the first point. */
static void multiply_points(const MappingJob *job, PointProduct product) {
    const float *first_patches = product.patches;
    product.block_step = job->points.block_step, product.sums_step = SUMS_PER_PATCH;
    for (i64 point = 1; point <= GUARDED_POINTS; point++, product.sums += PANEL_COLUMNS) {
        product.next_patches =
            point < GUARDED_POINTS ? product.patches + job->points.point_step : first_patches;
        product.next_weights = product.weights + job->weight_point_step;
        multiply_at_point(&product);
        product.patches = product.next_patches, product.weights = product.next_weights;
    }
}

static void transform_all_taps(const void *context, i64 first, i64 end, i64 share) {
    const MappingJob *job = context;
    for (i64 task = first; task < end; task++) {
        const i64 panel = task / job->blocks, block = task % job->blocks;
        float *to = job->weights + panel * GUARDED_POINTS * job->weight_point_step;
        transform_taps(job, to + block * LANES * panel_width(job, panel), panel, block,
                       job->shares + share * job->share_bytes);
    }
}

static void map_runs(const void *context, i64 first, i64 end, i64 share) {
    const MappingJob *job = context;
    const Patching *plan = &job->plan;
    char *workspace = job->shares + share * job->share_bytes;
    SourcePoints points = job->points;
    points.values = (float *)(workspace + job->own_at);
    for (i64 task = first; task < end; task++) {
        const i64 start = plan->runs * task / job->tasks, runs = plan->runs * (task + 1) / job->tasks - start;
        for (i64 block = 0; block < job->blocks; block++)
            for (i64 run = 0; run < runs; run++)
                transform_source(plan, start + run, block, points, run * plan->run_patches,
                                 (RunSpace *)workspace, true);
        for (i64 panel = 0; panel < panel_count(plan); panel++) {
            const float *weights = job->weights + panel * GUARDED_POINTS * job->weight_point_step;
            multiply_points(job, (PointProduct){points.values, weights, (float *)(workspace + job->sums_at),
                                                runs * plan->run_patches, panel_width(job, panel) / LANES,
                                                job->blocks});
            write_runs(job, start, runs, panel, workspace);
        }
    }
}

static void transform_all_patches(const void *context, i64 first, i64 end, i64 share) {
    const MappingJob *job = context;
    const Patching *plan = &job->plan;
    for (i64 block = first; block < end; block++)
        for (i64 run = 0; run < plan->runs; run++)
            transform_source(plan, run, block, job->points, run * plan->run_patches,
                             (RunSpace *)(job->shares + share * job->share_bytes), true);
}

static void map_panels(const void *context, i64 first, i64 end, i64 share) {
    const MappingJob *job = context;
    const Patching *plan = &job->plan;
    char *workspace = job->shares + share * job->share_bytes;
    float *weights = (float *)(workspace + job->own_at);
    const i64 stretches = ceil_divide(job->blocks, STRETCH_BLOCKS);
    for (i64 panel = first; panel < end; panel++) {
        const i64 width = panel_width(job, panel);
        for (i64 stretch = 0; stretch < stretches; stretch++) {
            const i64 start = job->blocks * stretch / stretches,
                      stop = job->blocks * (stretch + 1) / stretches;
            for (i64 block = start; block < stop; block++)
                transform_taps(job, weights + (block - start) * LANES * width, panel, block, workspace);
            multiply_points(job, (PointProduct){job->points.values + start * job->points.block_step, weights,
                                                (float *)(workspace + job->sums_at),
                                                plan->runs * plan->run_patches, width / LANES, stop - start,
                                                .adds = stretch > 0});
        }
        write_runs(job, 0, plan->runs, panel, workspace);
    }
}

static i64 winograd_mapping(const Layer *layer, const Call *call) {
    MappingJob job = {
        .plan = plan_patches(layer, call), .layer = layer, .call = call, .ending = layer_ending(layer, call)};
    const Patching *plan = &job.plan;
    const i64 threads = call->threads, panels = panel_count(plan);
    job.blocks = ceil_divide(plan->source.channels, LANES);
    const i64 patches = plan->runs * plan->run_patches;
    const bool by_panels =
        patches <= lesser(MAX_SHARED_PATCHES, plan->target.channels) && panels >= lesser(threads, plan->runs);
    const i64 task_runs = by_panels ? plan->runs : TASK_PATCHES / plan->run_patches;
    job.tasks = lesser(round_up(ceil_divide(plan->runs, task_runs), threads), plan->runs);
    job.points = source_points_shape(plan, task_runs * plan->run_patches);
    job.weight_point_step = staggered((by_panels ? MAX_STRETCH : job.blocks * LANES) * PANEL_COLUMNS);
    const i64 point_bytes = GUARDED_POINTS * job.points.point_step * sizeof(float);
    const i64 panel_bytes = GUARDED_POINTS * job.weight_point_step * sizeof(float);
    reserve(&job.share_bytes, sizeof(RunSpace));
    job.taps_at = reserve(&job.share_bytes, LANES * TAPS * TAPS * PANEL_COLUMNS * sizeof(float));
    job.own_at = reserve(&job.share_bytes, by_panels ? panel_bytes : point_bytes);
    job.sums_at = reserve(&job.share_bytes, task_runs * plan->run_patches * SUMS_PER_PATCH * sizeof(float));

    i64 bytes = 0;
    reserve(&bytes, by_panels ? point_bytes : panels * panel_bytes);
    const i64 shares_at = reserve(&bytes, threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    job.shares = call->workspace + shares_at;
    if (by_panels) {
        job.points.values = (float *)call->workspace;
        run_tasks(transform_all_patches, &job, job.blocks, threads);
        run_tasks(map_panels, &job, panels, threads);
    } else {
        job.weights = (float *)call->workspace;
        run_tasks(transform_all_taps, &job, panels * job.blocks, threads);
        run_tasks(map_runs, &job, job.tasks, threads);
    }
    return 0;
}
