/* The forward pass and the input gradient of the planar convolution. */
#pragma once

#include "convolution/planar_copies.h"
#include "convolution/planar_products.h"
#include "threads.h"

#define LEAST_CHANNELS_AT_ONCE 8
#define MOST_CHANNELS_AT_ONCE 64
#define STEPS_AT_ONCE 192

typedef struct {
    PlanarTiling tiling;
    const Call *call;
    Ending ending;
    i64 depth, chunk_channels, kept_channels, filter_stride;
    bool phases_are_rows; /* They can share loads if each has the same window. */
    /* A filter lists its weights by the target's phase, then the source's channel, then the tap. */
    i64 *phase_starts, *offsets;
    Step *weight_rows, *weight_columns, *bias_columns;
    char *shares;
    i64 share_bytes, filters_at, source_at, sums_at, line_at;
} PlanarJob;

static void list_planar_taps(const PlanarJob *job) {
    const PlanarTiling *tiling = &job->tiling;
    const i64 *weight_strides = tiling->layer->weight_strides, reads = tiling->source.channels;
    const bool backward = tiling->layer->direction == INPUT_GRADIENT;
    i64 at = 0;
    for (i64 phase = 0; phase < tiling->target.phases; phase++) {
        const i64 start = job->phase_starts[phase] = at;
        for (i64 index = 0; index < tiling->taps; index++) {
            const PlanarTap tap = planar_tap(tiling, index);
            if (backward && tap.phase != phase) continue;
            job->offsets[at] = tap.offset + (backward ? 0 : tap.phase * tiling->source_plane);
            job->weight_columns[at++].offset = tap.weight;
        }
        for (const i64 taps = at - start; at < start + reads * taps; at++) {
            job->offsets[at] = job->offsets[at - taps] + tiling->source.phases * tiling->source_plane;
            job->weight_columns[at].offset =
                job->weight_columns[at - taps].offset + weight_strides[!backward];
        }
    }
    job->phase_starts[tiling->target.phases] = at;
    mark_runs(job->weight_columns, at);
    even_steps(job->weight_rows, tiling->target.channels, weight_strides[backward]);
    even_steps(job->bias_columns, tiling->target.channels, tiling->layer->bias_stride);
}

/* A row of weights for each target channel, and after them the biases. */
static void read_group_filters(const PlanarJob *job, i64 group, float *filters) {
    const Layer *layer = job->tiling.layer;
    const i64 dtype = layer->dtype, writes = job->tiling.target.channels;
    const i64 offset = group * (layer->out_channels / layer->groups) * layer->weight_strides[0];
    const Block weights = {element(job->call->tensors[WEIGHT], dtype, offset), dtype};
    const Block block = block_of(weights, job->weight_rows, writes, job->weight_columns, job->depth);
    float *biases = filters + writes * job->filter_stride;
    gather(filters, job->filter_stride, &block);
    const float *scale = job->call->tensors[CHANNEL_SCALE];
    for (i64 row = 0; scale && row < writes; row++)
        scale_vectors(filters + row * job->filter_stride, scale[group * writes + row], job->depth);
    if (!job->call->tensors[BIAS]) {
        memset(biases, 0, writes * sizeof(float));
        return;
    }
    const Block all = {element(job->call->tensors[BIAS], dtype, group * writes * layer->bias_stride), dtype};
    const Block row = block_of(all, &ORIGIN, 1, job->bias_columns, writes);
    gather(biases, 0, &row);
}

/* Both take `rows` target channels, and `channels` of the source from `first`. */
static void correlate_each_phase(const PlanarJob *job, Correlation work, i64 rows, i64 first, i64 channels) {
    const PlanarTiling *tiling = &job->tiling;
    const float *filters = work.filters;
    work.filter_stride = job->filter_stride, work.bias_stride = 1;
    work.sums_stride = tiling->target.phases * tiling->target_plane;
    for (i64 phase = 0; phase < tiling->target.phases; phase++, work.sums += tiling->target_plane) {
        const i64 start = job->phase_starts[phase];
        const i64 taps = quotient(job->phase_starts[phase + 1] - start, tiling->source.channels);
        work.filters = filters + start + first * taps, work.offsets = job->offsets + start;
        work.depth = channels * taps;
        correlate(&work, rows);
    }
}

static void correlate_each_channel(const PlanarJob *job, Correlation work, i64 rows, i64 first,
                                   i64 channels) {
    const i64 phases = job->tiling.target.phases, taps = quotient(job->tiling.taps, phases);
    const float *filters = work.filters + first * taps;
    work.filter_stride = job->phase_starts[1], work.sums_stride = job->tiling.target_plane;
    work.offsets = job->offsets, work.depth = channels * taps;
    for (i64 row = 0; row < rows; row++) {
        for (i64 phase = 0, count; phase < phases; phase += count, work.sums += count * work.sums_stride) {
            count = rows_in_block(phases - phase);
            work.filters = filters + row * job->filter_stride + phase * work.filter_stride;
            correlate(&work, count);
        }
        if (work.biases) work.biases++;
    }
}

static void finish_channels(const Ending *ending, const Channels *channels) {
    const i64 *size = channels->overlap->size, *strides = channels->side->strides, dtype = channels->dtype;
    const i64 rows = size[1] == strides[3] ? 1 : size[0], run = rows == 1 ? size[0] * size[1] : size[1];
    for (i64 c = 0; c < channels->count; c++)
        for (i64 y = 0; y < rows; y++)
            finish_stored(
                ending,
                element(channels->side->base, dtype, channels->offset + c * strides[1] + y * strides[3]),
                dtype, run);
}

/* One thread's workspace. */
typedef struct {
    float *filters;
    Phases source, sums;
} PlanarSpace;

/* Adds a chunk of the source's channels to every target channel. The last chunk writes those out. */
static void map_chunk(const PlanarJob *job, const PlanarSpace *space, const Visit *visit, i64 first,
                      Upcoming to_read) {
    const PlanarTiling *tiling = &job->tiling;
    const Channels chunk = channels_of(tiling, &tiling->source, visit, first, job->chunk_channels);
    const i64 writes = tiling->target.channels;
    const bool ends = first + chunk.count == tiling->source.channels;
    Phases sums = space->sums;
    read_channels(&space->source, &chunk);
    for (i64 top = 0, rows; top < writes; top += rows) {
        rows = rows_in_block(writes - top);
        const Channels finished = channels_of(tiling, &tiling->target, visit, top, ends ? rows : 0);
        Upcoming to_write = upcoming(finished);
        const Correlation work = {.source = space->source.planes,
                                  .filters = space->filters + top * job->filter_stride,
                                  .biases = first ? NULL : space->filters + writes * job->filter_stride + top,
                                  .sums = sums.planes,
                                  .to_read = &to_read,
                                  .to_write = &to_write,
                                  .length = visit->length};
        if (job->phases_are_rows) correlate_each_channel(job, work, rows, first, chunk.count);
        else correlate_each_phase(job, work, rows, first, chunk.count);
        write_channels(&finished, &sums);
        if (changes_sums(&job->ending)) finish_channels(&job->ending, &finished);
        if (job->kept_channels == writes) sums.planes += rows * tiling->target.phases * sums.plane;
    }
}

static void map_planar_tiles(const void *context, i64 first, i64 end, i64 share) {
    const PlanarJob *job = context;
    const PlanarTiling *tiling = &job->tiling;
    const i64 reads = tiling->source.channels, chunk = job->chunk_channels;
    char *workspace = job->shares + share * job->share_bytes;
    float *line = (float *)(workspace + job->line_at);
    const PlanarSpace space = {
        (float *)(workspace + job->filters_at),
        {(float *)(workspace + job->source_at), line, tiling->source_plane, tiling->pitch},
        {(float *)(workspace + job->sums_at), line, tiling->target_plane, tiling->pitch}};
    Overlap last = NO_OVERLAP_YET;
    Visit visits[2];
    plan_visit(&visits[first % 2], tiling, first);
    for (i64 task = first, filtered_group = -1; task < end; task++) {
        Visit *visit = &visits[task % 2], *next = &visits[1 - task % 2];
        plan_visit(next, tiling, lesser(task + 1, end - 1));
        if (visit->group != filtered_group)
            read_group_filters(job, filtered_group = visit->group, space.filters);
        clear_if_reshaped(space.source.planes, chunk * tiling->source.phases * tiling->source_plane, &last,
                          &visit->source);
        for (i64 channel = 0; channel < reads; channel += chunk) {
            const bool last_chunk = channel + chunk >= reads;
            const Channels following = channels_of(tiling, &tiling->source, last_chunk ? next : visit,
                                                   last_chunk ? 0 : channel + chunk, chunk);
            map_chunk(job, &space, visit, channel, upcoming(following));
        }
    }
}

static i64 planar_mapping(const Layer *layer, const Call *call) {
    PlanarJob job = {
        .tiling = describe_planes(layer, call), .call = call, .ending = layer_ending(layer, call)};
    PlanarTiling *tiling = &job.tiling;
    const i64 reads = tiling->source.channels, writes = tiling->target.channels;
    job.depth = reads * tiling->taps;
    job.filter_stride = staggered(job.depth);
    /* Enough steps to repay the loading and storing of the sums. */
    const i64 at_once =
        greater(LEAST_CHANNELS_AT_ONCE,
                lesser(STEPS_AT_ONCE * tiling->target.phases / tiling->taps, MOST_CHANNELS_AT_ONCE));
    job.chunk_channels = ceil_divide(reads, ceil_divide(reads, at_once));
    job.kept_channels = job.chunk_channels < reads ? writes : lesser(writes, PLANAR_ROWS);
    job.phases_are_rows = writes < lesser(tiling->target.phases, PLANAR_ROWS);
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        job.phases_are_rows &= layer->dilation[axis] == 1 && layer->kernel[axis] % layer->stride[axis] == 0;
    choose_tiles(tiling, job.chunk_channels, job.kept_channels);

    const i64 source_floats = job.chunk_channels * tiling->source.phases * tiling->source_plane;
    const i64 sums_floats = job.kept_channels * tiling->target.phases * tiling->target_plane;
    job.filters_at =
        reserve(&job.share_bytes, (writes * job.filter_stride + staggered(writes)) * sizeof(float));
    job.source_at = reserve(&job.share_bytes, source_floats * sizeof(float));
    job.sums_at = reserve(&job.share_bytes, sums_floats * sizeof(float));
    job.line_at = reserve(&job.share_bytes, tiling->line_floats * sizeof(float));
    i64 bytes = 0;
    const i64 offsets_at = reserve(&bytes, (job.depth + tiling->target.phases + 1) * sizeof(i64));
    const i64 steps_at = reserve(&bytes, (job.depth + 2 * writes) * sizeof(Step));
    const i64 shares_at = reserve(&bytes, tiling->threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    job.offsets = (i64 *)(call->workspace + offsets_at), job.phase_starts = job.offsets + job.depth;
    job.weight_columns = (Step *)(call->workspace + steps_at);
    job.weight_rows = job.weight_columns + job.depth, job.bias_columns = job.weight_rows + writes;
    job.shares = call->workspace + shares_at;

    list_planar_taps(&job);
    run_tasks(map_planar_tiles, &job, layer->groups * layer->batch * tiling->tiles, tiling->threads);
    return 0;
}
