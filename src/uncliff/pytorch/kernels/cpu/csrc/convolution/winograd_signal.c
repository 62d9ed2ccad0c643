/* The forward pass and input gradient of a 1-D convolution with seven taps or more, by Winograd's F(4, 4).
 *
 * A block is four outputs, a dilation apart, and the filter is cut into groups of four taps. Each group meets
 * the inputs of the next block, so at each of seven points the work is again a convolution: with a quarter of
 * the taps, along a quarter of the positions. Neighbouring blocks lie in a vector's lanes.
 *
 * Two more products guard the rounding, and come first:
 *   LEAST_TERMS    least tap x inputs that all of a block's outputs meet: at most any one's own terms;
 *   LARGEST_TERMS  largest tap x largest input, in each group: the scale of the error.
 * A tile that fails the guard, as any NaN or infinity makes it do, is computed directly. */
#include "convolution/planar_copies.h"
#include "convolution/planar_products.h"
#include "convolution/winograd_guard.h"

#define BLOCK 4
#define WINDOW (2 * BLOCK - 1) /* The inputs of a block and a group, and as many points. */
#define PAIRS 3
#define MOST_LARGEST_TO_LEAST 96.0f
#define MAX_STRETCH 96
#define TILE_BLOCKS (LANES == 16 ? 192 : 120)

enum { AT_INFINITY = 2 * PAIRS, LEAST_TERMS, LARGEST_TERMS, PLANES };

/* Each is a point, and so is its negative. Among eighths, these magnify rounding the least. */
static const float ROOTS[PAIRS] = {0.25f, 0.875f, 1.75f};

INLINE float square_of(int pair) { return ROOTS[pair % PAIRS] * ROOTS[pair % PAIRS]; }

/* The floor keeps subnormals out of the transforms, and the scale makes the guard overflow before they do. */
INLINE Vector raised_magnitude(Vector largest) {
    const Vector raised = multiply(broadcast(MAGNITUDE_SCALE), maximum(broadcast(LEAST_MAGNITUDE), largest));
    return choose(is_equal(largest, broadcast(0)), largest, raised);
}

typedef struct {
    const Layer *layer;
    const Call *call;
    Ending ending;
    Side source, target;
    i64 taps, groups, dilation, padding, guarded_groups, tiles, tile_blocks, plane;
    /* Filters are [point][target channel][group][source channel], and the direct ones have taps for groups.
     */
    float *filters, *direct_filters, *biases;
    i64 filter_stride, direct_stride, *offsets, *direct_offsets;
    Step *tap_steps, *channel_steps;
    char *shares;
    i64 share_bytes, points_at, sums_at, phases_at;
} SignalJob;

static void transform_filter(const SignalJob *job, i64 channel, const float *taps) {
    const i64 reads = job->source.channels, point_step = job->target.channels * job->filter_stride;
    for (i64 at = 0; at < reads; at += LANES) {
        float *to = job->filters + channel * job->filter_stride + at;
        Vector largest = broadcast(0), spoiled = broadcast(0);
        for (i64 group = 0; group < job->groups; group++) {
            Vector v[BLOCK];
            for (i64 i = 0, tap = group * BLOCK; i < BLOCK; i++, tap++) {
                v[i] =
                    tap < job->taps ? load_some(taps + tap * reads + at, FLOAT32, reads - at) : broadcast(0);
                largest = maximum(largest, absolute(v[i])), spoiled = plus_scaled(spoiled, 0, v[i]);
            }
            UNROLL
            for (int pair = 0; pair < PAIRS; pair++) {
                const float square = square_of(pair);
                const float weight =
                    1 / (2 * ROOTS[pair] * (square - square_of(pair + 1)) * (square - square_of(pair + 2)));
                const Vector even = plus_scaled(v[0], square, v[2]), odd = plus_scaled(v[1], square, v[3]);
                float *point = to + 2 * pair * point_step + group * reads;
                store_some(point, FLOAT32, reads - at, scaled(weight, plus_scaled(even, ROOTS[pair], odd)));
                store_some(point + point_step, FLOAT32, reads - at,
                           scaled(-weight, plus_scaled(even, -ROOTS[pair], odd)));
            }
            store_some(to + AT_INFINITY * point_step + group * reads, FLOAT32, reads - at, v[3]);
        }
        for (i64 group = 0; group < job->guarded_groups; group++) {
            Vector least = scaled(MOST_CREDIT, largest);
            for (i64 tap = group * BLOCK; tap < group * BLOCK + WINDOW; tap++)
                least = minimum(least, absolute(load_some(taps + tap * reads + at, FLOAT32, reads - at)));
            store_some(to + LEAST_TERMS * point_step + group * reads, FLOAT32, reads - at, least);
        }
        store(to + LARGEST_TERMS * point_step, add(raised_magnitude(largest), spoiled));
    }
}

static void prepare_filters(const void *context, i64 first, i64 end, i64 share) {
    const SignalJob *job = context;
    const Layer *layer = job->layer;
    const i64 dtype = layer->dtype, reads = job->source.channels, padded = round_up(reads, LANES);
    const bool backward = layer->direction == INPUT_GRADIENT;
    const float *scale = job->call->tensors[CHANNEL_SCALE];
    const void *bias = job->call->tensors[BIAS];
    float *gathered = (float *)(job->shares + share * job->share_bytes + job->points_at);
    for (i64 channel = first; channel < end; channel++) {
        char *weights = element(job->call->tensors[WEIGHT], dtype, channel * layer->weight_strides[backward]);
        float *taps = job->direct_filters + channel * job->direct_stride;
        gather(gathered, padded,
               &(Block){weights, dtype, job->tap_steps, job->channel_steps, job->taps, reads});
        if (scale) scale_vectors(gathered, scale[channel], job->taps * padded);
        for (i64 tap = 0; tap < job->taps; tap++)
            read_line(taps + tap * reads,
                      (char *)(gathered + (backward ? job->taps - 1 - tap : tap) * padded), reads, FLOAT32);
        transform_filter(job, channel, taps);
        job->biases[channel] = bias ? read_scalar(bias, dtype, channel * layer->bias_stride) : 0;
    }
}

/* Some neighbouring outputs of one sample. */
typedef struct {
    i64 sample, first, length, blocks;
    float *line, *points, *sums, *phases;
} SignalTile;

static void place_tile(SignalTile *tile, const SignalJob *job, i64 index) {
    const i64 span = BLOCK * job->dilation;
    tile->sample = index / job->tiles;
    tile->first = index % job->tiles * job->tile_blocks * BLOCK;
    tile->length = lesser(job->tile_blocks * BLOCK, job->target.size[WIDTH] - tile->first);
    tile->blocks = tile->length / span * job->dilation + lesser(tile->length % span, job->dilation);
}

static char *row_of(const Side *side, const SignalTile *tile, i64 channel, i64 position) {
    return element(side->base, side->dtype,
                   tile->sample * side->strides[0] + channel * side->strides[1] + position);
}

/* Gives a channel's inputs in float32, padding included: in place if it can, and otherwise in `line`. */
static const float *read_inputs(const SignalJob *job, const SignalTile *tile, i64 channel, float *line,
                                i64 count) {
    const i64 first = tile->first - job->padding, dtype = job->source.dtype;
    const i64 before = lesser(greater(-first, 0), count);
    const i64 stored = greater(lesser(job->source.size[WIDTH] - first, count) - before, 0);
    const char *from = row_of(&job->source, tile, channel, first + before);
    if (dtype == FLOAT32 && stored == count) return (const float *)from;
    memset(line, 0, before * sizeof(float));
    read_line(line + before, from, stored, dtype);
    memset(line + before + stored, 0, (count - before - stored) * sizeof(float));
    return line;
}

/* Sorts a line by the place that each element has in its block. Each copy overwrites the excess of the last.
 */
static void split_phases(float *phases, i64 plane, const float *line, i64 blocks, i64 dilation) {
    for (i64 at = 0; dilation == 1 && at < blocks; at += LANES, line += BLOCK * LANES) {
        Vector low[2] = {load(line), load(line + LANES)},
               high[2] = {load(line + 2 * LANES), load(line + 3 * LANES)};
        deinterleave(low), deinterleave(high);
        UP_TO_FOUR(parity, 2, {
            Vector v[2] = {low[parity], high[parity]};
            deinterleave(v);
            store(phases + parity * plane + at, v[0]), store(phases + (parity + 2) * plane + at, v[1]);
        });
    }
    for (i64 at = 0; dilation > 1 && at < blocks; at += dilation, line += BLOCK * dilation)
        for (i64 x = 0; x < dilation; x += LANES)
            UP_TO_FOUR(i, BLOCK, store(phases + i * plane + at + x, load(line + i * dilation + x)));
}

static void join_phases(float *line, const float *phases, i64 plane, i64 blocks, i64 dilation) {
    if (dilation == 1) interleave_phases(line, phases, plane, blocks, BLOCK);
    for (i64 at = 0; dilation > 1 && dilation <= LANES && at < blocks;
         at += dilation, line += BLOCK * dilation)
        UP_TO_FOUR(i, BLOCK, store(line + i * dilation, load(phases + i * plane + at)));
    for (i64 at = 0; dilation > LANES && at < blocks; at += dilation)
        for (int i = 0; i < BLOCK; i++, line += dilation)
            for (i64 x = 0; x < dilation; x += LANES) store(line + x, load(phases + i * plane + at + x));
}

static void transform_inputs(const SignalJob *job, const SignalTile *tile, i64 channel) {
    const i64 dilation = job->dilation, plane = job->plane, step = job->source.channels * plane;
    const i64 blocks = round_up(tile->blocks, LANES),
              windows = round_up(blocks + (job->groups - 1) * dilation, LANES);
    const i64 split = windows + dilation, floats = BLOCK * (split + greater(dilation, LANES)) + LANES;
    split_phases(tile->phases, plane, read_inputs(job, tile, channel, tile->line, floats), split, dilation);
    float *const points = tile->points + channel * plane;
    for (i64 at = 0; at < windows; at += LANES) {
        Vector v[WINDOW], largest = broadcast(0), common = broadcast(0), any = broadcast(0);
        UNROLL
        for (int i = 0; i < WINDOW; i++) {
            v[i] = load(tile->phases + i % BLOCK * plane + i / BLOCK * dilation + at);
            largest = i ? maximum(largest, absolute(v[i])) : absolute(v[i]);
            if (i >= BLOCK - 1) common = i == BLOCK - 1 ? absolute(v[i]) : add(common, absolute(v[i]));
        }
        UNROLL
        for (int pair = 0; pair < PAIRS; pair++) {
            const float sum = square_of(pair + 1) + square_of(pair + 2),
                        product = square_of(pair + 1) * square_of(pair + 2);
            const Vector even = plus_scaled(plus_scaled(v[4], -sum, v[2]), product, v[0]);
            const Vector odd = plus_scaled(plus_scaled(v[5], -sum, v[3]), product, v[1]);
            store(points + 2 * pair * step + at, any = plus_scaled(odd, ROOTS[pair], even));
            store(points + (2 * pair + 1) * step + at, plus_scaled(odd, -ROOTS[pair], even));
            if (pair == PAIRS - 1)
                store(points + AT_INFINITY * step + at,
                      plus_scaled(plus_scaled(plus_scaled(v[6], -sum, v[4]), product, v[2]), -square_of(pair),
                                  even));
        }
        /* `any` and `common` together depend on every input, so no NaN is lost. */
        store(points + LEAST_TERMS * step + at, common);
        store(points + LARGEST_TERMS * step + at,
              plus_scaled(raised_magnitude(largest), 0, add(any, common)));
    }
}

/* Leaves in each block the sum of the magnitudes that it meets through all the groups. */
static void add_up_groups(const SignalJob *job, const SignalTile *tile) {
    float *magnitudes = tile->points + LARGEST_TERMS * job->source.channels * job->plane;
    for (i64 channel = 0; channel < job->source.channels; channel++, magnitudes += job->plane) {
        for (i64 at = 0; at < tile->blocks; at += LANES) {
            Vector sum = load(magnitudes + at);
            for (i64 group = 1; group < job->groups; group++)
                sum = add(sum, load(magnitudes + at + group * job->dilation));
            store(magnitudes + at, sum);
        }
    }
}

/* The transform back magnifies the rounding of these sums, so they are taken in short stretches. */
static void correlate_channels(const SignalJob *job, Correlation work) {
    const i64 stretch = ceil_divide(work.depth, ceil_divide(work.depth, MAX_STRETCH));
    for (i64 left = job->target.channels, rows; left > 0; left -= rows) {
        rows = rows_in_block(left);
        Correlation part = work;
        for (i64 done = 0; done < work.depth; done += stretch, part.biases = NULL) {
            part.filters = work.filters + done, part.offsets = work.offsets + done;
            part.depth = lesser(stretch, work.depth - done);
            correlate(&part, rows);
        }
        work.filters += rows * work.filter_stride, work.biases += rows * work.bias_stride;
        work.sums += rows * work.sums_stride;
    }
}

static void multiply_plane(const SignalJob *job, const SignalTile *tile, i64 point, Upcoming upcoming[2]) {
    static const float zero;
    const i64 reads = job->source.channels, writes = job->target.channels;
    /* At infinity a group is its last tap, which an incomplete one lacks. */
    const i64 last_counts[] = {job->taps / BLOCK, job->guarded_groups, 1};
    const i64 groups = point < AT_INFINITY ? job->groups : last_counts[point - AT_INFINITY];
    correlate_channels(job, (Correlation){.source = tile->points + point * reads * job->plane,
                                          .filters = job->filters + point * writes * job->filter_stride,
                                          .biases = &zero,
                                          .offsets = job->offsets,
                                          .sums = tile->sums + point * writes * job->plane,
                                          .to_read = upcoming,
                                          .to_write = upcoming + 1,
                                          .depth = groups * reads,
                                          .filter_stride = job->filter_stride,
                                          .sums_stride = job->plane,
                                          .length = tile->blocks});
}

static bool passes_guard(const SignalJob *job, const SignalTile *tile) {
    const i64 step = job->target.channels * job->plane;
    const float share = 1 / (MOST_LARGEST_TO_LEAST * MAGNITUDE_SCALE * MAGNITUDE_SCALE);
    const float *own = tile->sums + LEAST_TERMS * step;
    for (const float *end = own + step; own < end; own += job->plane) {
        for (i64 at = 0; at < tile->blocks; at += LANES) {
            const unsigned wanted = (1u << lesser(LANES, tile->blocks - at)) - 1;
            /* The difference of two infinities fails. */
            const Vector margin = plus_scaled(load(own + at), -share, load(own + step + at));
            if (~mask_bits(is_at_least(margin, broadcast(0))) & wanted) return false;
        }
    }
    return true;
}

static void transform_outputs(const SignalJob *job, const SignalTile *tile, i64 channel) {
    const i64 plane = job->plane, step = job->target.channels * plane;
    const float *sums = tile->sums + channel * plane;
    const Vector bias = broadcast(job->biases[channel]);
    for (i64 at = 0; at < tile->blocks; at += LANES) {
        Vector v[BLOCK] = {broadcast(0), broadcast(0), broadcast(0), load(sums + AT_INFINITY * step + at)};
        UNROLL
        for (int pair = 0; pair < PAIRS; pair++) {
            const Vector plus = load(sums + 2 * pair * step + at),
                         minus = load(sums + (2 * pair + 1) * step + at);
            const Vector even = add(plus, minus), odd = subtract(plus, minus);
            v[0] = add(v[0], even), v[2] = plus_scaled(v[2], square_of(pair), even);
            v[1] = plus_scaled(v[1], ROOTS[pair], odd),
            v[3] = plus_scaled(v[3], ROOTS[pair] * square_of(pair), odd);
        }
        UP_TO_FOUR(i, BLOCK, store(tile->phases + i * plane + at, add(v[i], bias)));
    }
    join_phases(tile->line, tile->phases, plane, tile->blocks, job->dilation);
}

static void write_outputs(const SignalJob *job, const SignalTile *tile, i64 channel, const float *line) {
    finish_run(&job->ending, row_of(&job->target, tile, channel, tile->first), job->target.dtype, line,
               tile->length);
}

static void compute_directly(const SignalJob *job, const SignalTile *tile, Upcoming upcoming[2]) {
    const i64 stride = BLOCK * job->plane, count = tile->length + (job->taps - 1) * job->dilation;
    for (i64 channel = 0; channel < job->source.channels; channel++) {
        float *line = tile->points + channel * stride;
        memmove(line, read_inputs(job, tile, channel, line, count), count * sizeof(float));
    }
    correlate_channels(job,
                       (Correlation){tile->points, job->direct_filters, job->biases, job->direct_offsets,
                                     tile->sums, upcoming, upcoming + 1, job->taps * job->source.channels,
                                     job->direct_stride, 1, stride, tile->length});
    for (i64 channel = 0; channel < job->target.channels; channel++)
        write_outputs(job, tile, channel, tile->sums + channel * stride);
}

static Upcoming rows_of(const Side *side, const SignalTile *tile, i64 first) {
    const i64 bytes = item_bytes(side->dtype);
    return (Upcoming){row_of(side, tile, 0, first), side->channels, side->strides[1] * bytes,
                      tile->length * bytes, 1};
}

static void map_tiles(const void *context, i64 first, i64 end, i64 share) {
    const SignalJob *job = context;
    char *workspace = job->shares + share * job->share_bytes;
    SignalTile tile = {.line = (float *)workspace,
                       .points = (float *)(workspace + job->points_at),
                       .sums = (float *)(workspace + job->sums_at),
                       .phases = (float *)(workspace + job->phases_at)},
               next;
    /* Whole chunks are computed, and what an earlier call left past the blocks could be slow subnormals. */
    memset(tile.points, 0, job->sums_at - job->points_at);
    for (i64 index = first; index < end; index++) {
        place_tile(&tile, job, index), place_tile(&next, job, lesser(index + 1, end - 1));
        Upcoming upcoming[2] = {rows_of(&job->source, &next, next.first),
                                rows_of(&job->target, &tile, tile.first)};
        for (i64 channel = 0; channel < job->source.channels; channel++)
            transform_inputs(job, &tile, channel);
        add_up_groups(job, &tile);
        multiply_plane(job, &tile, LARGEST_TERMS, upcoming),
            multiply_plane(job, &tile, LEAST_TERMS, upcoming);
        if (!passes_guard(job, &tile)) {
            compute_directly(job, &tile, upcoming);
            continue;
        }
        for (i64 point = 0; point <= AT_INFINITY; point++) multiply_plane(job, &tile, point, upcoming);
        for (i64 channel = 0; channel < job->target.channels; channel++) {
            transform_outputs(job, &tile, channel);
            write_outputs(job, &tile, channel, tile.line);
        }
    }
}

KERNEL(winograd_signal)(const Layer *layer, const Call *call) {
    const bool backward = layer->direction == INPUT_GRADIENT;
    const Side input = input_side(layer, call), output = output_side(layer, call);
    SignalJob job = {layer,
                     call,
                     layer_ending(layer, call),
                     backward ? output : input,
                     backward ? input : output,
                     .taps = layer->kernel[WIDTH],
                     .dilation = layer->dilation[WIDTH]};
    const i64 reads = job.source.channels, writes = job.target.channels, dilation = job.dilation,
              length = job.target.size[WIDTH];
    if (!layer->batch || !length) return 0;
    job.groups = ceil_divide(job.taps, BLOCK);
    job.padding = backward ? (job.taps - 1) * dilation - layer->padding[WIDTH] : layer->padding[WIDTH];
    job.guarded_groups = (job.taps - WINDOW) / BLOCK + 1;
    const i64 threads = threads_for((double)layer->batch * length * reads * writes * job.taps, call);
    const i64 columns = ceil_divide(length, BLOCK * dilation),
              most_columns = greater(TILE_BLOCKS / dilation, 1);
    job.tiles = round_up(ceil_divide(columns, most_columns), threads / common_divisor(layer->batch, threads));
    job.tile_blocks = (job.tiles > 8 * threads ? most_columns : ceil_divide(columns, job.tiles)) * dilation;
    job.tiles = ceil_divide(length, BLOCK * job.tile_blocks);
    job.plane = staggered(job.tile_blocks + (job.groups + 1) * dilation + 4 * LANES);
    job.filter_stride = staggered(job.groups * reads + LANES),
    job.direct_stride = staggered(job.taps * reads + LANES);

    const i64 plane_bytes = job.plane * sizeof(float);
    reserve(&job.share_bytes, (BLOCK + 1) * plane_bytes);
    job.points_at = reserve(&job.share_bytes, (PLANES * reads + BLOCK) * plane_bytes +
                                                  job.taps * round_up(reads, LANES) * sizeof(float));
    job.sums_at = reserve(&job.share_bytes, PLANES * writes * plane_bytes);
    job.phases_at = reserve(&job.share_bytes, BLOCK * plane_bytes);
    i64 bytes = 0;
    const i64 filters_at = reserve(&bytes, PLANES * writes * job.filter_stride * sizeof(float));
    const i64 direct_at = reserve(&bytes, writes * (job.direct_stride + 1) * sizeof(float));
    const i64 offsets_at = reserve(&bytes, (job.groups + job.taps) * reads * sizeof(i64));
    const i64 steps_at = reserve(&bytes, (job.taps + reads) * sizeof(Step));
    const i64 shares_at = reserve(&bytes, threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    job.filters = (float *)(call->workspace + filters_at),
    job.direct_filters = (float *)(call->workspace + direct_at);
    job.biases = job.direct_filters + writes * job.direct_stride;
    job.offsets = (i64 *)(call->workspace + offsets_at),
    job.direct_offsets = job.offsets + job.groups * reads;
    job.tap_steps = (Step *)(call->workspace + steps_at), job.channel_steps = job.tap_steps + job.taps;
    job.shares = call->workspace + shares_at;

    even_steps(job.tap_steps, job.taps, layer->weight_strides[4]);
    even_steps(job.channel_steps, reads, layer->weight_strides[!backward]);
    for (i64 tap = 0, at = 0; tap < job.taps; tap++) {
        for (i64 channel = 0; channel < reads; channel++, at++) {
            job.direct_offsets[at] = channel * BLOCK * job.plane + tap * dilation;
            if (tap < job.groups) job.offsets[at] = channel * job.plane + tap * dilation;
        }
    }
    run_tasks(prepare_filters, &job, writes, threads);
    run_tasks(map_tiles, &job, layer->batch * job.tiles, threads);
    return 0;
}
