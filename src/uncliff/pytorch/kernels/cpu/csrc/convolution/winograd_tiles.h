/* Winograd's method covers each image with patches. They are moved a run at a time: some neighbours
 * in one row of patches. */
#pragma once

#include "convolution/tiles.h"
#include "convolution/winograd_guard.h"
#include "products/microkernel.h"

#define MAX_RUN_PATCHES 32
#define MAX_RUN_WIDTH (MAX_RUN_PATCHES * PATCH_STEP + TAPS - 1)

typedef struct {
    Side source, target;
    i64 batch, padding[3], run_patches, runs_across, runs_down, runs;
} Patching;

/* What a thread needs to move runs. */
typedef struct {
    float tile[PATCH * MAX_RUN_WIDTH * LANES];
    Step positions[MAX_RUN_WIDTH];
    bool gave_up;
} RunSpace;

/* The input gradient is a forward pass over the output gradient, with the taps reversed. */
static Patching plan_patches(const Layer *layer, const Call *call) {
    const Side input = input_side(layer, call), output = output_side(layer, call);
    const bool backward = layer->direction == INPUT_GRADIENT;
    Patching plan = {
        .source = backward ? output : input, .target = backward ? input : output, .batch = layer->batch};
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        plan.padding[axis] = backward ? TAPS - 1 - layer->padding[axis] : layer->padding[axis];
    const i64 across = ceil_divide(plan.target.size[WIDTH], PATCH_STEP);
    plan.run_patches = ceil_divide(across, ceil_divide(across, MAX_RUN_PATCHES));
    plan.runs_across = ceil_divide(across, plan.run_patches);
    plan.runs_down = ceil_divide(plan.target.size[HEIGHT], PATCH_STEP);
    plan.runs = layer->batch * plan.runs_down * plan.runs_across;
    return plan;
}

/* A run's place in the target. It may reach past the right and bottom edges. */
static Place run_place(const Patching *plan, i64 run) {
    const i64 width = plan->run_patches * PATCH_STEP, row = run / plan->runs_across;
    Box box = {{0, row % plan->runs_down * PATCH_STEP, run % plan->runs_across * width},
               {1, PATCH_STEP, width}};
    return (Place){.sample = row / plan->runs_down, .box = box};
}

/* Reads a box with zeros wherever it leaves the tensor. */
static void read_padded(RunSpace *space, const Side *side, Place place) {
    const i64 top = place.box.first[HEIGHT], rows = place.box.size[HEIGHT],
              row_floats = place.box.size[WIDTH] * LANES;
    const i64 above = lesser(greater(-top, 0), rows),
              stored = greater(lesser(side->size[HEIGHT] - top, rows) - above, 0);
    place.box.first[HEIGHT] += above;
    place.box.size[HEIGHT] = stored;
    memset(space->tile, 0, above * row_floats * sizeof(float));
    read_tile(space->tile + above * row_floats, side, &place, space->positions);
    memset(space->tile + (above + stored) * row_floats, 0,
           (rows - above - stored) * row_floats * sizeof(float));
}

/* The transformed source, as [point][block of channels][patch][lane]. */
typedef struct {
    float *values;
    i64 block_step, point_step;
} SourcePoints;

static SourcePoints source_points_shape(const Patching *plan, i64 patches) {
    const i64 block_step = staggered(patches * LANES);
    return (SourcePoints){NULL, block_step,
                          staggered(ceil_divide(plan->source.channels, LANES) * block_step)};
}

static void transform_source(const Patching *plan, i64 run, i64 block, SourcePoints points, i64 first_patch,
                             RunSpace *space, bool guarded) {
    Place place = run_place(plan, run);
    const i64 rows = plan->target.size[HEIGHT] - place.box.first[HEIGHT],
              columns = plan->target.size[WIDTH] - place.box.first[WIDTH];
    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        place.box.first[axis] -= plan->padding[axis];
        place.box.size[axis] += TAPS - 1;
    }
    place.channel_block = block;
    read_padded(space, &plan->source, place);
    float *to = points.values + block * points.block_step + first_patch * LANES;
    for (i64 patch = 0; patch < plan->run_patches; patch++, to += LANES) {
        Square inputs = {space->tile + patch * PATCH_STEP * LANES, place.box.size[WIDTH] * LANES, LANES};
        transform(points_at(to, points.point_step), inputs, FROM_INPUTS);
        if (guarded) bound_inputs(to, points.point_step, inputs, rows, columns - patch * PATCH_STEP);
    }
}

/* The target's channels form panels, all of full width but the last. */
static i64 panel_count(const Patching *plan) { return ceil_divide(plan->target.channels, PANEL_COLUMNS); }

static i64 panel_channels(const Patching *plan, i64 panel) {
    return lesser(PANEL_COLUMNS, plan->target.channels - panel * PANEL_COLUMNS);
}

/* The weights between up to LANES source channels and one panel: a row for each channel and tap. */
typedef struct {
    Step rows[LANES * TAPS * TAPS], columns[PANEL_COLUMNS];
    Block block;
    i64 channel_step, tap_step; /* In rows. They follow the order of the weights in memory. */
} WeightRows;

static void locate_weights(WeightRows *weights, const Layer *layer, const Call *call, i64 first_channel,
                           i64 channels, i64 panel, i64 columns) {
    const bool backward = layer->direction == INPUT_GRADIENT;
    const i64 *strides = layer->weight_strides, source_stride = strides[!backward],
              target_stride = strides[backward];
    const i64 rows = channels * TAPS * TAPS;
    if (source_stride == 1) {
        nested_steps(weights->rows, 0, rows, 3, (i64[]){TAPS, TAPS, channels},
                     (i64[]){strides[3], strides[4], 1});
        weights->channel_step = 1, weights->tap_step = channels;
    } else {
        nested_steps(weights->rows, 0, rows, 3, (i64[]){channels, TAPS, TAPS},
                     (i64[]){source_stride, strides[3], strides[4]});
        weights->channel_step = TAPS * TAPS, weights->tap_step = 1;
    }
    even_steps(weights->columns, columns, target_stride);
    char *base = element(call->tensors[WEIGHT], layer->dtype,
                         first_channel * source_stride + panel * PANEL_COLUMNS * target_stride);
    weights->block = (Block){base, layer->dtype, weights->rows, weights->columns, rows, columns};
}

static Square taps_of(float *rows, const WeightRows *weights, i64 channel, bool reversed) {
    const i64 step = weights->tap_step * PANEL_COLUMNS;
    float *first = rows + channel * weights->channel_step * PANEL_COLUMNS;
    return reversed ? (Square){first + (TAPS * TAPS - 1) * step, -TAPS * step, -step}
                    : (Square){first, TAPS * step, step};
}
