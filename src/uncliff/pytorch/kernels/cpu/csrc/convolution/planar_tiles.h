/* Convolution in one or two dimensions with neighbouring positions in a vector's lanes, for layers with
 * too few channels to fill them.
 *
 * A tile is copied to planes of float32, one for each channel and each phase of the stride, padded with
 * zeros. Every tap is then one offset along a flat array. The columns that make up the halo are computed
 * too, and dropped. */
#pragma once

#include "convolution/tiles.h"
#include "threads.h"

#define PLANAR_CHUNK (8 * LANES) /* The most positions that are computed together. */
#define NARROW_TILE_BYTES (24 * 1024)
#define WIDE_TILE_BYTES (128 * 1024)

/* Position p of the grid, in phase f, is element origin + p * step + f. The axes are height and width. */
typedef struct {
    char *base;
    i64 channels; /* In one group. */
    const i64 *size, *strides;
    i64 step[2], origin[2], phases;
} PlanarSide;

typedef struct {
    const Layer *layer;
    PlanarSide source, target;
    i64 halo[2], grid[2], tile[2], tile_counts[2], tiles, taps, threads;
    i64 pitch, source_plane, target_plane, line_floats;
} PlanarTiling;

/* Part of one channel's grid. */
typedef struct {
    i64 first[2], size[2];
} Patch;

static i64 flat_length(const PlanarTiling *tiling, const i64 size[2]) {
    return (size[0] - 1) * tiling->pitch + size[1];
}

static void measure_planes(PlanarTiling *tiling) {
    const i64 *tile = tiling->tile, *halo = tiling->halo;
    for (int axis = 0; axis < 2; axis++)
        tiling->tile_counts[axis] = ceil_divide(tiling->grid[axis], tile[axis]);
    tiling->tiles = tiling->tile_counts[0] * tiling->tile_counts[1];
    tiling->pitch = tile[1] + halo[1];
    /* With room for the whole vectors that copies write, and the whole chunks that are computed. */
    const i64 room = flat_length(tiling, tile) + PLANAR_CHUNK;
    tiling->target_plane = staggered(room);
    tiling->source_plane = staggered(room + halo[0] * tiling->pitch + halo[1]);
    tiling->line_floats = (tiling->pitch + LANES) * tiling->layer->stride[WIDTH] + LANES;
}

/* Halves the tiles until the planes held at once fit a cache and every thread has some. */
static void choose_tiles(PlanarTiling *tiling, i64 source_channels, i64 target_channels) {
    const i64 sources = source_channels * tiling->source.phases,
              targets = target_channels * tiling->target.phases;
    const i64 images = tiling->layer->batch * tiling->layer->groups;
    i64 *tile = tiling->tile;
    memcpy(tile, tiling->grid, sizeof tiling->grid);
    for (;;) {
        measure_planes(tiling);
        const i64 length = flat_length(tiling, tile);
        const i64 bytes = (sources * tiling->source_plane + targets * tiling->target_plane) * sizeof(float);
        const bool fits = bytes <= (length > 1024 ? NARROW_TILE_BYTES : WIDE_TILE_BYTES);
        if (length <= 2 * PLANAR_CHUNK || (fits && images * tiling->tiles >= tiling->threads)) return;
        if (tile[0] > 1 && tile[0] >= 4 * tiling->halo[0]) tile[0] = ceil_divide(tile[0], 2);
        else if (tile[1] > 4 * tiling->halo[1] + 2 * PLANAR_CHUNK)
            tile[1] = round_up(tile[1] / 2, PLANAR_CHUNK);
        else return;
    }
}

static PlanarTiling describe_planes(const Layer *layer, const Call *call) {
    PlanarSide input = {call->tensors[INPUT], layer->in_channels / layer->groups, layer->in_size + HEIGHT,
                        layer->input_strides, .phases = layer->stride[HEIGHT] * layer->stride[WIDTH]};
    PlanarSide output = {call->tensors[OUTPUT],
                         layer->out_channels / layer->groups,
                         layer->out_size + HEIGHT,
                         layer->output_strides,
                         {1, 1},
                         .phases = 1};
    const bool backward = layer->direction == INPUT_GRADIENT;
    PlanarTiling tiling = {.layer = layer, .taps = volume(layer->kernel)};
    for (int axis = 0; axis < 2; axis++) {
        const i64 stride = layer->stride[HEIGHT + axis], padding = layer->padding[HEIGHT + axis];
        const i64 skipped = backward ? padding / stride : 0; /* Positions that hold nothing but padding. */
        tiling.halo[axis] = (layer->kernel[HEIGHT + axis] - 1) * layer->dilation[HEIGHT + axis] / stride;
        tiling.grid[axis] =
            backward ? ceil_divide(input.size[axis] + padding, stride) - skipped : output.size[axis];
        input.step[axis] = stride;
        input.origin[axis] = skipped * stride - padding;
        output.origin[axis] = backward ? skipped - tiling.halo[axis] : 0;
    }
    tiling.source = backward ? output : input, tiling.target = backward ? input : output;
    const double results =
        (double)layer->batch * (double)layer->out_channels * (double)volume(layer->out_size);
    tiling.threads = threads_for(results * (input.channels * tiling.taps + 16), call);
    return tiling;
}

/* The phase of the input that a tap belongs to, and its offset along the source's planes. */
typedef struct {
    i64 phase, offset, weight;
} PlanarTap;

static PlanarTap planar_tap(const PlanarTiling *tiling, i64 tap) {
    const Layer *layer = tiling->layer;
    const i64 place[2] = {tap / layer->kernel[WIDTH], tap % layer->kernel[WIDTH]};
    PlanarTap result = {0};
    for (int axis = 0; axis < 2; axis++) {
        const i64 reach = place[axis] * layer->dilation[HEIGHT + axis], stride = layer->stride[HEIGHT + axis];
        const i64 shift =
            layer->direction == INPUT_GRADIENT ? tiling->halo[axis] - reach / stride : reach / stride;
        result.phase = result.phase * stride + reach % stride;
        result.offset = result.offset * tiling->pitch + shift;
        result.weight += place[axis] * layer->weight_strides[3 + axis];
    }
    return result;
}

INLINE Patch target_patch(const PlanarTiling *tiling, i64 tile) {
    const i64 row = quotient(tile, tiling->tile_counts[1]),
              place[2] = {row, tile - row * tiling->tile_counts[1]};
    Patch patch;
    for (int axis = 0; axis < 2; axis++) {
        patch.first[axis] = place[axis] * tiling->tile[axis];
        patch.size[axis] = lesser(tiling->tile[axis], tiling->grid[axis] - patch.first[axis]);
    }
    return patch;
}

/* The elements of a patch that lie inside the tensor: `skipped` of them come before, on each axis. */
typedef struct {
    i64 offset, skipped[2], size[2];
} Overlap;

INLINE void find_overlap(Overlap *overlap, const PlanarSide *side, const Patch *patch, const i64 halo[2]) {
    overlap->offset = 0;
    UNROLL
    for (int axis = 0; axis < 2; axis++) {
        const i64 start = side->origin[axis] + patch->first[axis] * side->step[axis],
                  first = greater(start, 0);
        const i64 end = start + (patch->size[axis] + halo[axis]) * side->step[axis];
        overlap->skipped[axis] = first - start;
        overlap->size[axis] = greater(lesser(end, side->size[axis]) - first, 0);
        overlap->offset += first * side->strides[3 + axis];
    }
}

/* One tile of one group of one sample. */
typedef struct {
    i64 group, sample, length;
    Overlap source, target;
} Visit;

/* Visits are numbered by group, then sample, then tile. */
static void plan_visit(Visit *visit, const PlanarTiling *tiling, i64 index) {
    const i64 image = quotient(index, tiling->tiles);
    const Patch patch = target_patch(tiling, index - image * tiling->tiles);
    visit->group = quotient(image, tiling->layer->batch);
    visit->sample = image - visit->group * tiling->layer->batch;
    visit->length = flat_length(tiling, patch.size);
    find_overlap(&visit->source, &tiling->source, &patch, tiling->halo);
    find_overlap(&visit->target, &tiling->target, &patch, (const i64[]){0, 0});
}

/* Target channels are taken up to four at a time, in blocks of nearly equal height. */
#define PLANAR_ROWS 4

static i64 rows_in_block(i64 remaining) {
    return ceil_divide(remaining, ceil_divide(remaining, PLANAR_ROWS));
}

/* How many vectors of sums each of so many rows has room for. */
#define PLANAR_VECTORS(rows) (REGISTERS * 3 / 4 / (rows) < 8 ? REGISTERS * 3 / 4 / (rows) : 8)
