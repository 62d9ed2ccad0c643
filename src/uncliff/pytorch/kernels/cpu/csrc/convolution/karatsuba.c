/* All passes of a wide 1-D convolution, with three multiplications for four by Karatsuba's identity.
 *
 * A block is two neighbouring outputs. Two taps a stride apart meet three of its inputs:
 *   x0 w0 + x1 w1 = (x0 - x1) w0 + x1 (w0 + w1)        x1 w0 + x2 w1 = (x2 - x1) w1 + x1 (w0 + w1)
 * The other taps stay single. Each tensor is a sequence of lines, which are vectors along its channels, and
 * each block's lines are mixed into planes. A pass mixes two tensors, multiplies their planes as matrices,
 * and applies the transpose of the third one's mixing. The weight's blocks are its input channels.
 *
 * A result meets no input but its own, so a NaN does not spread. One that is far smaller than the products
 * which it is the sum of, or is not finite, is summed again directly. */
#include "convolution/layer.h"
#include "products/product.h"
#include "threads.h"

#define WIDTH 2 /* The Layer's only spatial axis. */
#define MAX_TAPS 32
#define MAX_TERMS (3 * MAX_TAPS)
#define STRIP_LINES 64             /* Read or written together, for a tensor that lies transposed. */
#define CHUNK_BYTES (6 << 20)      /* Of the signals' planes, for each thread. */
#define MOST_CHUNK_BYTES (24 << 20)
#define LEAST_SHARE 0x1p-16f       /* Of its largest product, that a result must have to be trusted. */
#define RESULTS_FOR_A_REPAIR 2048  /* More repairs than that would cost more than the direct method. */

enum { PAIRS, SINGLES };
enum { POSITIONS, INPUTS, OUTPUTS }; /* The indices of the products. */

/* A plane takes one of its block's lines with this sign. */
typedef struct {
    float *plane; /* In the first block. */
    i64 block_stride, line;
    float sign;
} Term;

/* One of the three tensors. The terms of a plane are neighbours. */
typedef struct {
    char *base;
    i64 width, lane_stride, sample_stride, sizes[2], line_strides[2];
    i64 padding, advance, window, blocks; /* In lines, and the blocks of a sample. */
    float *planes[2];
    i64 plane_stride, strides[2][3], term_count;
    Term terms[MAX_TERMS];
} Side;

typedef struct {
    const Layer *layer;
    const Call *call;
    Side sides[3];
    i64 counts[2], threads, made;
    i64 origin, first, end; /* Of the signals: the first block in the planes, and the blocks in hand. */
    i64 share_bytes, steps_at, bias_at;
    char *shares, *gave_up;
} Job;

static void add_term(Side *side, int kind, i64 offset, i64 block_stride, i64 line, float sign) {
    side->terms[side->term_count++] = (Term){side->planes[kind] + offset, block_stride, line, sign};
}

/* A signal's singles have a row for each output of a block. The output has one set of planes for all taps. */
static void list_terms(Job *job) {
    Side *input = job->sides + INPUT, *weight = job->sides + WEIGHT, *output = job->sides + OUTPUT;
    const i64 taps = job->layer->kernel[WIDTH], stride = job->layer->stride[WIDTH];
    const i64 row = weight->strides[PAIRS][INPUTS];
    i64 done[2] = {0};
    for (i64 tap = 0; tap < taps; tap++) {
        if (tap / stride % 2) continue;
        const int kind = tap + stride < taps ? PAIRS : SINGLES;
        const i64 at = done[kind]++ * input->width, step = input->strides[kind][POSITIONS];
        if (kind == SINGLES) {
            add_term(weight, kind, at * row, row, tap, 1);
            for (i64 i = 0; i < 2; i++) add_term(input, kind, at + i * step, 2 * step, tap + i * stride, 1);
        }
        for (i64 i = 0; kind == PAIRS && i < 3; i++) {
            if (i < 2) add_term(weight, kind, at * row + i * weight->plane_stride, row, tap, 1);
            if (i > 0) add_term(weight, kind, at * row + i * weight->plane_stride, row, tap + stride, 1);
            add_term(input, kind, at + i * input->plane_stride, step, tap + i * stride, 1);
            if (i != 1) add_term(input, kind, at + i * input->plane_stride, step, tap + stride, -1);
        }
    }
    const i64 step = output->strides[PAIRS][POSITIONS];
    for (i64 i = 0; i < 4; i++) add_term(output, PAIRS, (i + 1) / 2 * output->plane_stride, step, i % 2, 1);
    for (i64 i = 0; job->counts[SINGLES] && i < 2; i++) add_term(output, SINGLES, i * step, 2 * step, i, 1);
}

/* Some neighbouring blocks of one sample, and those of their lines that the tensor has. */
typedef struct {
    i64 sample, first, blocks, place; /* `place` is the first block's row in the planes. */
    i64 skipped;                      /* Lines of padding before the stored ones. */
    Block stored;
    Step *steps;
    float *lines;
} Strip;

static i64 strip_blocks(const Side *side) { return greater(STRIP_LINES / side->advance, 1); }

static Strip open_strip(const Job *job, int tensor, i64 block, i64 end, i64 share, bool whole_windows) {
    const Side *side = job->sides + tensor;
    char *workspace = job->shares + share * job->share_bytes;
    Strip strip = {block / side->blocks, block % side->blocks, .lines = (float *)workspace};
    strip.blocks = lesser(lesser(strip_blocks(side), end - block), side->blocks - strip.first);
    strip.place = tensor == WEIGHT ? block : block - job->origin;
    const i64 first = strip.first * side->advance - side->padding;
    const i64 lines = strip.blocks * side->advance + (whole_windows ? side->window - side->advance : 0);
    strip.skipped = lesser(greater(-first, 0), lines);
    const i64 count = greater(lesser(side->sizes[0] * side->sizes[1] - first, lines) - strip.skipped, 0);
    Step *lanes = (Step *)(workspace + job->steps_at), *rows = lanes + side->width;
    even_steps(lanes, side->width, side->lane_stride);
    nested_steps(rows, first + strip.skipped, count, 2, side->sizes, side->line_strides);
    strip.stored = (Block){element(side->base, job->layer->dtype, strip.sample * side->sample_stride),
                           job->layer->dtype, rows, lanes, count, side->width};
    if (whole_windows) {
        const i64 line_bytes = staggered(side->width) * sizeof(float), filled = strip.skipped + count;
        memset(workspace, 0, strip.skipped * line_bytes);
        memset(workspace + filled * line_bytes, 0, (lines - filled) * line_bytes);
    }
    return strip;
}

static void mix_blocks(const Job *job, int tensor, i64 first, i64 end, i64 share) {
    const Side *side = job->sides + tensor;
    const i64 width = side->width, stride = staggered(width);
    while (first < end) {
        const Strip strip = open_strip(job, tensor, first, end, share, true);
        gather(strip.lines + strip.skipped * stride, stride, &strip.stored);
        for (i64 block = 0; block < strip.blocks; block++) {
            const float *lines = strip.lines + block * side->advance * stride;
            for (const Term *term = side->terms, *stop = term + side->term_count; term < stop; term++) {
                float *to = term->plane + (strip.place + block) * term->block_stride;
                const float *one = lines + term->line * stride;
                if (term + 1 == stop || term[1].plane != term->plane) {
                    for (i64 at = 0; at < width; at += LANES) store(to + at, load(one + at));
                    continue;
                }
                const float *other = lines + (++term)->line * stride;
                const Vector sign = broadcast(term->sign);
                for (i64 at = 0; at < width; at += LANES)
                    store(to + at, multiply_add(sign, load(other + at), load(one + at)));
            }
        }
        first += strip.blocks;
    }
}

static void mix_weight(const void *job, i64 first, i64 end, i64 share) {
    mix_blocks(job, WEIGHT, first, end, share);
}

static void mix_signals(const void *context, i64 first, i64 end, i64 share) {
    const Job *job = context;
    if (job->made != INPUT) mix_blocks(job, INPUT, job->origin + first, job->origin + end, share);
    if (job->made != OUTPUT) mix_blocks(job, OUTPUT, job->origin + first, job->origin + end, share);
}

static float strided_dot(const char *a, i64 a_stride, const char *b, i64 b_stride, i64 count, i64 dtype) {
    Vector sum = broadcast(0);
    for (i64 done = 0; done < count; done += 8 * LANES) {
        uint16_t halves[2][8 * LANES] = {0};
        for (i64 i = 0; i < lesser(8 * LANES, count - done); i++) {
            halves[0][i] = ((const uint16_t *)a)[(done + i) * a_stride];
            halves[1][i] = ((const uint16_t *)b)[(done + i) * b_stride];
        }
        for (i64 i = 0; i < 8 * LANES; i += LANES)
            sum = multiply_add(load_as(halves[0] + i, dtype), load_as(halves[1] + i, dtype), sum);
    }
    return sum_lanes(sum);
}

/* Gives one result by its definition. `line` counts a signal's padding too. */
static float sum_directly(const Job *job, i64 sample, i64 line, i64 lane) {
    const Layer *layer = job->layer;
    const i64 *x = layer->input_strides, *w = layer->weight_strides, *y = layer->output_strides;
    const i64 taps = layer->kernel[WIDTH], stride = layer->stride[WIDTH], padding = layer->padding[WIDTH];
    const i64 dtype = layer->dtype, length = layer->in_size[WIDTH], outputs = layer->out_size[WIDTH];
    const char *input = job->sides[INPUT].base, *weight = job->sides[WEIGHT].base;
    const char *output = job->sides[OUTPUT].base;
    float sum = 0;
    for (i64 tap = 0; job->made != WEIGHT && tap < taps; tap++) {
        const i64 read = line * stride + tap - padding, written = (line - tap) / stride;
        if (job->made == OUTPUT && read >= 0 && read < length)
            sum += strided_dot(element(input, dtype, sample * x[0] + read * x[4]), x[1],
                               element(weight, dtype, lane * w[0] + tap * w[4]), w[1], layer->in_channels, dtype);
        if (job->made == INPUT && line >= tap && (line - tap) % stride == 0 && written < outputs)
            sum += strided_dot(element(output, dtype, sample * y[0] + written * y[4]), y[1],
                               element(weight, dtype, lane * w[1] + tap * w[4]), w[0], layer->out_channels, dtype);
    }
    for (sample = 0; job->made == WEIGHT && sample < layer->batch; sample++) {
        const i64 shift = line % taps - padding, first = ceil_divide(greater(-shift, 0), stride);
        const i64 end = lesser(outputs, ceil_divide(length - shift, stride));
        const i64 read = sample * x[0] + line / taps * x[1] + (first * stride + shift) * x[4];
        sum += strided_dot(element(input, dtype, read), stride * x[4],
                           element(output, dtype, sample * y[0] + lane * y[1] + first * y[4]), y[4], end - first, dtype);
    }
    return sum;
}

/* The products that make up one line of the result. */
typedef struct {
    const float *planes[MAX_TERMS];
    float signs[MAX_TERMS];
    i64 count;
} Sum;

/* A line of the input also lies in the windows of earlier blocks. */
static void list_products(Sum *sum, const Side *side, const Strip *strip, i64 line) {
    sum->count = 0;
    for (i64 block = line / side->advance, at = line % side->advance;
         at < side->window && strip->first + block >= 0; block--, at += side->advance) {
        for (const Term *term = side->terms; term < side->terms + side->term_count; term++) {
            if (term->line != at) continue;
            sum->planes[sum->count] = term->plane + (strip->place + block) * term->block_stride;
            sum->signs[sum->count++] = term->sign;
        }
    }
}

/* Stores sums from `at` onwards, and stops after a vector with lanes that are not to be trusted. */
INLINE unsigned add_products(float *to, const Sum *sum, i64 *at, i64 width, const i64 count) {
    unsigned doubtful = 0;
    i64 lane = *at;
    for (; lane < width && !doubtful; lane += LANES) {
        Vector total = broadcast(0), largest = broadcast(0);
        for (i64 i = 0; i < count; i++) {
            const Vector product = load(sum->planes[i] + lane);
            total = multiply_add(broadcast(sum->signs[i]), product, total);
            largest = maximum(largest, absolute(product));
        }
        store(to + lane, total);
        const Vector margin = multiply_add(largest, broadcast(-LEAST_SHARE), absolute(total));
        doubtful = mask_bits(is_at_least(margin, broadcast(0))) ^ ((1u << LANES) - 1);
    }
    *at = lane;
    return doubtful;
}

static void unmix_blocks(const void *context, i64 first, i64 end, i64 share) {
    const Job *job = context;
    const Side *side = job->sides + job->made;
    const i64 width = side->width, stride = staggered(width), start = job->made == WEIGHT ? 0 : job->first;
    const float *bias = job->made != WEIGHT && job->call->tensors[BIAS] ? (float *)(job->call->workspace + job->bias_at) : NULL;
    i64 repairs_left = LANES + (end - first) * side->advance * width / RESULTS_FOR_A_REPAIR;
    Sum sum;
    while (first < end) {
        const Strip strip = open_strip(job, job->made, start + first, start + end, share, false);
        for (i64 row = 0, line = strip.skipped; row < strip.stored.row_count; row++, line++) {
            float *to = strip.lines + row * stride;
            list_products(&sum, side, &strip, line);
            for (i64 at = 0; at < width;) {
                unsigned doubtful = sum.count == 1   ? add_products(to, &sum, &at, width, 1)
                                    : sum.count == 2 ? add_products(to, &sum, &at, width, 2)
                                    : sum.count == 3 ? add_products(to, &sum, &at, width, 3)
                                                     : add_products(to, &sum, &at, width, sum.count);
                for (; doubtful; doubtful &= doubtful - 1) {
                    if ((job->gave_up[share] = repairs_left-- == 0)) return;
                    const i64 lane = at - LANES + lowest_bit(doubtful);
                    to[lane] = sum_directly(job, strip.sample, strip.first * side->advance + line, lane);
                }
            }
            if (bias) add_vectors(to, bias, width);
        }
        scatter(&strip.stored, strip.lines, stride);
        first += strip.blocks;
    }
}

/* For each direction: the left factor, the right one and the result; then their rows, depth and columns. */
static const int ROLES[3][6] = {[FORWARD] = {INPUT, WEIGHT, OUTPUT, POSITIONS, INPUTS, OUTPUTS},
                                [INPUT_GRADIENT] = {OUTPUT, WEIGHT, INPUT, POSITIONS, OUTPUTS, INPUTS},
                                [WEIGHT_GRADIENT] = {INPUT, OUTPUT, WEIGHT, INPUTS, POSITIONS, OUTPUTS}};

static void multiply_planes(const void *context, i64 first, i64 end, i64 share) {
    const Job *job = context;
    const int *roles = ROLES[job->layer->direction], rows = roles[3], depth = roles[4], columns = roles[5];
    const int axes[4][2] = {{rows, depth}, {depth, columns}, {rows, columns}, {rows, columns}};
    for (int kind = PAIRS; kind <= SINGLES && job->counts[kind]; kind++) {
        const i64 sizes[3] = {(job->end - job->origin) * (kind == PAIRS ? 1 : 2),
                              job->counts[kind] * job->layer->in_channels, job->layer->out_channels};
        Product product = {kind == PAIRS ? 3 : 1, sizes[rows], sizes[columns], sizes[depth]};
        void *tensors[PRODUCT_TENSORS] = {0};
        /* The weight's gradient adds to that of the earlier chunks. */
        for (int role = LEFT; role <= (job->made == WEIGHT && job->first ? ADDEND : RESULT); role++) {
            const Side *side = job->sides + roles[lesser(role, RESULT)];
            tensors[role] = side->planes[kind];
            product.strides[role][0] = side->plane_stride;
            for (int i = 0; i < 2; i++) product.strides[role][1 + i] = side->strides[kind][axes[role][i]];
        }
        for (i64 thread = first; thread < end; thread++)
            multiply_share(&product, tensors, thread, job->threads, job->shares + share * job->share_bytes);
    }
}

static bool unmix(const Job *job, i64 blocks) {
    memset(job->gave_up, 0, job->threads);
    run_tasks(unmix_blocks, job, blocks, job->threads);
    return !memchr(job->gave_up, 1, job->threads);
}

static void describe_sides(Job *job) {
    const Layer *layer = job->layer;
    const i64 *x = layer->input_strides, *w = layer->weight_strides, *y = layer->output_strides;
    const i64 taps = layer->kernel[WIDTH], stride = layer->stride[WIDTH], padding = layer->padding[WIDTH];
    const i64 inputs = layer->in_channels, outputs = layer->out_channels, row = staggered(outputs);
    const i64 blocks = job->made == INPUT ? ceil_divide(layer->in_size[WIDTH] + padding, 2 * stride)
                                          : ceil_divide(layer->out_size[WIDTH], 2);
    void *const *tensors = job->call->tensors;
    job->sides[INPUT] = (Side){tensors[INPUT], inputs, x[1], x[0], {1, layer->in_size[WIDTH]}, {0, x[4]},
                               padding, 2 * stride, taps + stride, blocks};
    job->sides[OUTPUT] =
        (Side){tensors[OUTPUT], outputs, y[1], y[0], {1, layer->out_size[WIDTH]}, {0, y[4]}, 0, 2, 2, blocks};
    job->sides[WEIGHT] = (Side){tensors[WEIGHT], outputs, w[0], 0, {inputs, taps}, {w[1], w[4]}, 0, taps, taps, inputs};
    for (i64 tap = 0; tap < taps; tap++)
        if (tap / stride % 2 == 0) job->counts[tap + stride < taps ? PAIRS : SINGLES]++;
    for (int kind = PAIRS; kind <= SINGLES; kind++) {
        i64 *of_input = job->sides[INPUT].strides[kind], *of_weight = job->sides[WEIGHT].strides[kind];
        i64 *of_output = job->sides[OUTPUT].strides[kind];
        of_input[POSITIONS] = job->counts[kind] ? staggered(job->counts[kind] * inputs) : 0;
        of_output[POSITIONS] = job->counts[kind] ? row : 0;
        of_weight[INPUTS] = row;
        of_input[INPUTS] = of_output[OUTPUTS] = of_weight[OUTPUTS] = 1;
    }
}

/* Takes half precision, whole vectors of channels, and more taps than the stride. */
KERNEL(karatsuba)(const Layer *layer, const Call *call) {
    Job job = {layer, call, .made = ROLES[layer->direction][RESULT]};
    describe_sides(&job);
    Side *input = job.sides + INPUT, *weight = job.sides + WEIGHT, *output = job.sides + OUTPUT;
    const i64 blocks = layer->batch * input->blocks, row = weight->strides[PAIRS][INPUTS];
    job.threads = threads_for((double)blocks * input->width * output->width, call);

    i64 block_floats = 0;
    for (int kind = PAIRS; kind <= SINGLES; kind++)
        block_floats += (kind == PAIRS ? 3 : 2) * (input->strides[kind][POSITIONS] + output->strides[kind][POSITIONS]);
    const i64 fitting = lesser(job.threads * CHUNK_BYTES, MOST_CHUNK_BYTES) / sizeof(float) / block_floats;
    const i64 chunk = ceil_divide(blocks, ceil_divide(blocks, greater(fitting, STRIP_LINES)));
    /* Earlier blocks whose windows reach into a chunk are computed again. */
    const i64 overlap = job.made == INPUT ? (input->window - 1) / input->advance : 0;
    i64 bytes = 0, planes_at[3][2];
    for (int tensor = INPUT; tensor <= OUTPUT; tensor++) {
        for (int kind = SINGLES; kind >= PAIRS; kind--) {
            Side *side = job.sides + tensor;
            side->plane_stride = tensor == WEIGHT ? job.counts[kind] * input->width * row
                                                  : (chunk + overlap) * side->strides[kind][POSITIONS];
            const i64 planes = kind == PAIRS ? 3 : tensor == WEIGHT ? 1 : 2;
            planes_at[tensor][kind] = reserve(&bytes, planes * side->plane_stride * sizeof(float));
        }
    }
    const i64 widest = staggered(greater(input->width, output->width)), lines = STRIP_LINES + 2 * MAX_TAPS;
    reserve(&job.share_bytes, lines * widest * sizeof(float));
    job.steps_at = reserve(&job.share_bytes, (lines + widest) * sizeof(Step));
    job.share_bytes = greater(job.share_bytes, PRODUCT_WORKSPACE_BYTES);
    job.bias_at = reserve(&bytes, widest * sizeof(float));
    const i64 gave_up_at = reserve(&bytes, job.threads), shares_at = reserve(&bytes, job.threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    job.gave_up = call->workspace + gave_up_at, job.shares = call->workspace + shares_at;
    for (int i = 0; i < 6; i++) job.sides[i / 2].planes[i % 2] = (float *)(call->workspace + planes_at[i / 2][i % 2]);
    list_terms(&job);

    if (job.made != WEIGHT) {
        Step *steps = (Step *)job.shares;
        const Block bias = {call->tensors[BIAS], layer->dtype, &ORIGIN, steps, 1, job.sides[job.made].width};
        even_steps(steps, bias.column_count, layer->bias_stride);
        if (bias.base) gather((float *)(call->workspace + job.bias_at), 0, &bias);
        run_tasks(mix_weight, &job, weight->blocks, job.threads);
    }
    for (; job.first < blocks; job.first = job.end) {
        job.origin = greater(job.first - overlap, 0), job.end = lesser(job.first + chunk, blocks);
        run_tasks(mix_signals, &job, job.end - job.origin, job.threads);
        run_tasks(multiply_planes, &job, job.threads, job.threads);
        if (job.made != WEIGHT && !unmix(&job, job.end - job.first)) return GAVE_UP;
    }
    return job.made == WEIGHT && !unmix(&job, weight->blocks) ? GAVE_UP : 0;
}
