/* All passes of a wide 1-D convolution with fewer multiplications, by the Toom-Cook method.
 *
 * A block is two or four neighbouring outputs. Two taps a stride apart meet one more input than that, and
 * need only as many products. With two outputs:
 *
 *     x0 w0 + x1 w1 = (x0 - x1) w0 + x1 (w0 + w1)
 *     x1 w0 + x2 w1 = (x2 - x1) w1 + x1 (w0 + w1)
 *
 * The other taps stay single. Each tensor is a sequence of lines, which are vectors along its channels, and
 * each block's lines are mixed into planes. A pass mixes two tensors, multiplies their planes as matrices,
 * and applies the transpose of the third one's mixing. The weight's blocks are its input channels.
 *
 * A result that is far smaller than the products which it is the sum of, or is not finite, is summed again
 * directly. So neither a NaN nor an outlier's rounding error reaches the rest of its block. */
#include "convolution/layer.h"
#include "products/product.h"
#include "threads.h"

#define WIDTH 2 /* The Layer's only spatial axis. */
#define MAX_TAPS 32
#define MAX_BLOCK 4
#define MAX_TERMS (9 * MAX_TAPS)
#define STRIP_LINES 64        /* Read or written together, for a tensor that lies transposed. */
#define CHUNK_BYTES (8 << 20) /* Of the signals' planes, for each thread. */
#define MOST_CHUNK_BYTES (24 << 20)
#define LEAST_SHARE 0x1p-16f      /* Of its largest product, that a result must have to be trusted. */
#define RESULTS_FOR_A_REPAIR 2048 /* More repairs than that would cost more than the direct method. */

#define LEAST_FOR_LARGE_BLOCKS 384 /* Outputs, which must repay the weight's two more planes. */
#define LEAST_OWN_BLOCKS 96        /* With so many for each, the threads need not share a product. */

/* For each plane of a pair of taps, its factors of the lines of the input, the weight and the output. */
typedef struct {
    i64 outputs;
    float factors[MAX_BLOCK + 1][3][MAX_BLOCK + 1];
} Method;

static const Method SMALL_BLOCKS = {
    2, {{{1, -1}, {1}, {1}}, {{0, 1}, {1, 1}, {1, 1}}, {{0, -1, 1}, {0, 1}, {0, 1}}}};
/* At the points 0, 1, -1, 2 and infinity. */
static const Method LARGE_BLOCKS = {4,
                                    {{{2, -1, -2, 1}, {0.5f}, {1}},
                                     {{0, 2, 1, -1}, {0.5f, 0.5f}, {1, 1, 1, 1}},
                                     {{0, -2, 3, -1}, {1 / 6.0f, -1 / 6.0f}, {1, -1, 1, -1}},
                                     {{0, -1, 0, 1}, {1 / 6.0f, 1 / 3.0f}, {1, 2, 4, 8}},
                                     {{0, 2, -1, -2, 1}, {0, 1}, {0, 0, 0, 1}}}};

enum { PAIRS, SINGLES };
enum { POSITIONS, INPUTS, OUTPUTS }; /* The indices of the products. */

/* A plane takes one of its block's lines, times a factor. */
typedef struct {
    i64 plane, block_stride, line; /* `plane` is its offset in the first block. */
    float factor;
} Term;

/* One of the three tensors. The terms of a plane are neighbours. */
typedef struct {
    char *base;
    i64 width, lane_stride, sample_stride, sizes[2], line_strides[2];
    i64 padding, advance, window, blocks; /* In lines, and the blocks of a sample. */
    float *planes;                        /* Those of the pairs, and then the singles. */
    i64 plane_stride, strides[2][3], term_count;
    Term terms[MAX_TERMS];
} Side;

typedef struct {
    const Layer *layer;
    const Call *call;
    const Method *method;
    Side sides[3];
    i64 counts[2], threads, made;
    i64 chunk, overlap;     /* Blocks at a time, and the earlier ones whose windows reach into them. */
    i64 origin, first, end; /* Of the signals: the first block in the planes, and the blocks in hand. */
    i64 share_bytes, steps_at, team_floats;
    char *shares, *gave_up;
    float *bias;
} Job;

static i64 planes_at(const Job *job, const Side *side, int kind) {
    return kind == PAIRS ? 0 : (job->method->outputs + 1) * side->plane_stride;
}

/* Lists the planes of the `place`-th pair or single, whose first line is `line`. A signal's singles have a
 * row for each output of a block. */
static void add_terms(Job *job, int tensor, int kind, i64 place, i64 line, i64 spacing) {
    Side *side = job->sides + tensor;
    const i64 outputs = job->method->outputs,
              row = side->strides[kind][tensor == WEIGHT ? INPUTS : POSITIONS];
    const i64 at = planes_at(job, side, kind) + place * job->layer->in_channels * side->strides[kind][INPUTS];
    const i64 singles = tensor == WEIGHT ? 1 : outputs;
    for (i64 i = 0; kind == SINGLES && i < singles; i++)
        side->terms[side->term_count++] = (Term){at + i * row, singles * row, line + i * spacing, 1};
    for (i64 plane = 0; kind == PAIRS && plane <= outputs; plane++) {
        const float *factors = job->method->factors[plane][tensor];
        for (i64 i = 0; i <= outputs; i++)
            if (factors[i])
                side->terms[side->term_count++] =
                    (Term){at + plane * side->plane_stride, row, line + i * spacing, factors[i]};
    }
}

/* The output has one set of planes for all the pairs, and one for all the singles. */
static void list_terms(Job *job) {
    const i64 taps = job->layer->kernel[WIDTH], stride = job->layer->stride[WIDTH];
    i64 done[2] = {0};
    for (i64 tap = 0; tap < taps; tap++) {
        if (tap / stride % 2) continue;
        const int kind = tap + stride < taps ? PAIRS : SINGLES;
        if (!done[kind]) add_terms(job, OUTPUT, kind, 0, 0, 1);
        add_terms(job, INPUT, kind, done[kind], tap, stride);
        add_terms(job, WEIGHT, kind, done[kind]++, tap, stride);
    }
}

/* Some neighbouring blocks of one sample, and those of their lines that the tensor has. */
typedef struct {
    i64 sample, first, blocks, place; /* `place` is the first block's row in the planes. */
    i64 skipped;                      /* Lines of padding before the stored ones. */
    Block stored;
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
                           job->layer->dtype,
                           rows,
                           lanes,
                           count,
                           side->width};
    if (whole_windows) {
        const i64 line_bytes = staggered(side->width) * sizeof(float), filled = strip.skipped + count;
        memset(workspace, 0, strip.skipped * line_bytes);
        memset(workspace + filled * line_bytes, 0, (lines - filled) * line_bytes);
    }
    return strip;
}

INLINE void mix_line(float *to, const float *lines, i64 stride, const Term *terms, i64 width,
                     const int count) {
    const float *from[4];
    Vector factors[4];
    UP_TO_FOUR(i, count, from[i] = lines + terms[i].line * stride, factors[i] = broadcast(terms[i].factor));
    for (i64 at = 0; at < width; at += LANES) {
        Vector sum = multiply(factors[0], load(from[0] + at));
        UP_TO_FOUR(i, count - 1, sum = multiply_add(factors[i + 1], load(from[i + 1] + at), sum));
        store(to + at, sum);
    }
}

static void narrow_line(char *to, i64 dtype, const float *line, i64 width) {
    for (i64 at = 0; dtype == FLOAT16 && at < width; at += LANES)
        store_as(to + 2 * at, FLOAT16, load(line + at));
    for (i64 at = 0; dtype == BFLOAT16 && at < width; at += LANES)
        store_as(to + 2 * at, BFLOAT16, load(line + at));
}

/* Singles are plain copies, so they keep the tensor's dtype. */
static void mix_blocks(const Job *job, int tensor, i64 first, i64 end, i64 share) {
    const Side *side = job->sides + tensor;
    const i64 singles = planes_at(job, side, SINGLES), dtype = job->layer->dtype;
    const i64 width = side->width, stride = staggered(width);
    while (first < end) {
        const Strip strip = open_strip(job, tensor, first, end, share, true);
        gather(strip.lines + strip.skipped * stride, stride, &strip.stored);
        for (i64 block = 0; block < strip.blocks; block++) {
            const float *lines = strip.lines + block * side->advance * stride;
            for (const Term *term = side->terms, *stop = term + side->term_count, *next; term < stop;
                 term = next) {
                for (next = term; next < stop && next->plane == term->plane;) next++;
                const i64 at = term->plane + (strip.place + block) * term->block_stride;
                float *to = side->planes + at;
                if (at >= singles)
                    narrow_line(element(side->planes + singles, dtype, at - singles), dtype,
                                lines + term->line * stride, width);
                else if (next - term == 1) mix_line(to, lines, stride, term, width, 1);
                else if (next - term == 2) mix_line(to, lines, stride, term, width, 2);
                else if (next - term == 3) mix_line(to, lines, stride, term, width, 3);
                else mix_line(to, lines, stride, term, width, 4);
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

/* Finds the line of the other signal that a tap brings to a signal's line, or gives NULL for padding. The
 * input's lines are counted with its padding. */
static const char *source_line(const Job *job, i64 sample, i64 line, i64 tap) {
    const Side *source = job->sides + (job->made == OUTPUT ? INPUT : OUTPUT);
    const i64 stride = job->layer->stride[WIDTH];
    if (job->made == INPUT && (line - tap) % stride) return NULL;
    const i64 at = job->made == INPUT ? (line - tap) / stride : line * stride + tap - source->padding;
    if (at < 0 || at >= source->sizes[1]) return NULL;
    return element(source->base, job->layer->dtype,
                   sample * source->sample_stride + at * source->line_strides[1]);
}

/* Such a line lies in a stretch that is padded or masked. Next to one that does not, all of it is doubtful.
 */
static bool meets_only_zeros(const Job *job, i64 sample, i64 line) {
    const Side *source = job->sides + (job->made == OUTPUT ? INPUT : OUTPUT);
    for (i64 tap = 0; tap < job->layer->kernel[WIDTH]; tap++) {
        const uint16_t *values = (const uint16_t *)source_line(job, sample, line, tap);
        for (i64 lane = 0; values && lane < source->width; lane++)
            if (values[lane * source->lane_stride] & 0x7fff) return false;
    }
    return true;
}

/* Gives one result by its definition. */
static float sum_directly(const Job *job, i64 sample, i64 line, i64 lane) {
    const Layer *layer = job->layer;
    const i64 *x = layer->input_strides, *w = layer->weight_strides, *y = layer->output_strides;
    const i64 taps = layer->kernel[WIDTH], stride = layer->stride[WIDTH], padding = layer->padding[WIDTH];
    const i64 dtype = layer->dtype, length = layer->in_size[WIDTH], outputs = layer->out_size[WIDTH];
    const char *input = job->sides[INPUT].base, *weight = job->sides[WEIGHT].base;
    const char *output = job->sides[OUTPUT].base;
    const bool backward = job->made == INPUT;
    const Side *source = job->sides + (backward ? OUTPUT : INPUT);
    float sum = 0;
    for (i64 tap = 0; job->made != WEIGHT && tap < taps; tap++) {
        const char *values = source_line(job, sample, line, tap);
        const char *weights = element(weight, dtype, lane * w[backward] + tap * w[4]);
        if (values)
            sum += strided_dot(values, source->lane_stride, weights, w[!backward], source->width, dtype);
    }
    for (sample = 0; job->made == WEIGHT && sample < layer->batch; sample++) {
        const i64 shift = line % taps - padding, first = ceil_divide(greater(-shift, 0), stride);
        const i64 end = lesser(outputs, ceil_divide(length - shift, stride));
        const i64 read = sample * x[0] + line / taps * x[1] + (first * stride + shift) * x[4];
        sum += strided_dot(element(input, dtype, read), stride * x[4],
                           element(output, dtype, sample * y[0] + lane * y[1] + first * y[4]), y[4],
                           end - first, dtype);
    }
    return sum;
}

/* The products that make up one line of the result. */
typedef struct {
    const float *planes[MAX_TERMS];
    float factors[MAX_TERMS];
    i64 count;
} Sum;

/* A line of the input also lies in the windows of earlier blocks. */
static void list_products(Sum *sum, const Side *side, const Strip *strip, i64 line) {
    sum->count = 0;
    for (i64 block = line / side->advance, at = line % side->advance;
         at < side->window && strip->first + block >= 0; block--, at += side->advance) {
        for (const Term *term = side->terms; term < side->terms + side->term_count; term++) {
            if (term->line != at) continue;
            sum->planes[sum->count] =
                side->planes + term->plane + (strip->place + block) * term->block_stride;
            sum->factors[sum->count++] = term->factor;
        }
    }
}

/* Stores the sums, and tells whether all are to be trusted. */
INLINE bool add_products(float *to, float *margins, const Sum *sum, i64 width, const i64 count) {
    Mask trusted = is_equal(broadcast(0), broadcast(0));
    for (i64 lane = 0; lane < width; lane += LANES) {
        Vector total = broadcast(0), largest = broadcast(0);
        for (i64 i = 0; i < count; i++) {
            const Vector product = multiply(broadcast(sum->factors[i]), load(sum->planes[i] + lane));
            total = add(total, product), largest = maximum(largest, absolute(product));
        }
        const Vector margin = multiply_add(largest, broadcast(-LEAST_SHARE), absolute(total));
        store(to + lane, total), store(margins + lane, margin);
        trusted = both(trusted, is_at_least(margin, broadcast(0)));
    }
    return in_every_lane(trusted);
}

/* Sums again the results whose margins are negative or NaN, unless they are too many. */
static bool repair_line(const Job *job, float *to, const float *margins, i64 sample, i64 line,
                        i64 *repairs_left) {
    const bool is_zero = job->made != WEIGHT && meets_only_zeros(job, sample, line);
    for (i64 lane = 0; lane < job->sides[job->made].width; lane++) {
        if (is_zero && isfinite(margins[lane])) to[lane] = 0;
        else if (margins[lane] >= 0) continue;
        else if ((*repairs_left)-- > 0) to[lane] = sum_directly(job, sample, line, lane);
        else return false;
    }
    return true;
}

static void unmix_blocks(const void *context, i64 first, i64 end, i64 share) {
    const Job *job = context;
    const Side *side = job->sides + job->made;
    const i64 width = side->width, stride = staggered(width), start = job->made == WEIGHT ? 0 : job->first;
    i64 repairs_left = LANES + (end - first) * side->advance * width / RESULTS_FOR_A_REPAIR;
    Sum sum;
    while (first < end) {
        const Strip strip = open_strip(job, job->made, start + first, start + end, share, false);
        float *margins = strip.lines + strip.stored.row_count * stride;
        for (i64 row = 0, line = strip.skipped; row < strip.stored.row_count; row++, line++) {
            float *to = strip.lines + row * stride;
            list_products(&sum, side, &strip, line);
            const bool trusted = sum.count == 1 ? add_products(to, margins, &sum, width, 1)
                                                : add_products(to, margins, &sum, width, sum.count);
            if (!trusted && !repair_line(job, to, margins, strip.sample, strip.first * side->advance + line,
                                         &repairs_left)) {
                job->gave_up[share] = true;
                return;
            }
            if (job->bias) add_vectors(to, job->bias, width);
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
        const i64 sizes[3] = {(job->end - job->origin) * (kind == PAIRS ? 1 : job->method->outputs),
                              job->counts[kind] * job->layer->in_channels, job->layer->out_channels};
        Product product = {kind == PAIRS ? job->method->outputs + 1 : 1, sizes[rows], sizes[columns],
                           sizes[depth]};
        void *tensors[PRODUCT_TENSORS] = {0};
        /* The weight's gradient adds to that of the earlier chunks. */
        for (int role = LEFT; role <= (job->made == WEIGHT && job->first ? ADDEND : RESULT); role++) {
            const Side *side = job->sides + roles[lesser(role, RESULT)];
            tensors[role] = side->planes + planes_at(job, side, kind);
            product.dtypes[role] = kind == SINGLES && role < RESULT ? job->layer->dtype : FLOAT32;
            product.strides[role][0] = side->plane_stride;
            for (int i = 0; i < 2; i++) product.strides[role][1 + i] = side->strides[kind][axes[role][i]];
        }
        for (i64 thread = first; thread < end; thread++)
            multiply_share(&product, tensors, thread, job->threads, job->shares + share * job->share_bytes);
    }
}

static void describe_sides(Job *job) {
    const Layer *layer = job->layer;
    const i64 *x = layer->input_strides, *w = layer->weight_strides, *y = layer->output_strides;
    const i64 taps = layer->kernel[WIDTH], stride = layer->stride[WIDTH], padding = layer->padding[WIDTH];
    const i64 inputs = layer->in_channels, outputs = layer->out_channels, row = staggered(outputs);
    const i64 block = job->method->outputs;
    const i64 blocks = job->made == INPUT ? ceil_divide(layer->in_size[WIDTH] + padding, block * stride)
                                          : ceil_divide(layer->out_size[WIDTH], block);
    void *const *tensors = job->call->tensors;
    job->sides[INPUT] = (Side){tensors[INPUT],
                               inputs,
                               x[1],
                               x[0],
                               {1, layer->in_size[WIDTH]},
                               {0, x[4]},
                               padding,
                               block * stride,
                               taps + (block - 1) * stride,
                               blocks};
    job->sides[OUTPUT] = (Side){tensors[OUTPUT], outputs, y[1],  y[0],  {1, layer->out_size[WIDTH]},
                                {0, y[4]},       0,       block, block, blocks};
    job->sides[WEIGHT] =
        (Side){tensors[WEIGHT], outputs, w[0], 0, {inputs, taps}, {w[1], w[4]}, 0, taps, taps, inputs};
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

static void run_chunks(Job *job, i64 first, i64 end) {
    const i64 chunk = ceil_divide(end - first, ceil_divide(end - first, job->chunk));
    for (job->first = first; job->first < end && !memchr(job->gave_up, 1, job->threads);
         job->first = job->end) {
        job->origin = greater(job->first - job->overlap, 0), job->end = lesser(job->first + chunk, end);
        run_tasks(mix_signals, job, job->end - job->origin, job->threads);
        run_tasks(multiply_planes, job, job->threads, job->threads);
        if (job->made != WEIGHT) run_tasks(unmix_blocks, job, job->end - job->first, job->threads);
    }
}

static void run_own_chunks(const void *context, i64 first, i64 end, i64 share) {
    Job own = *(const Job *)context;
    own.threads = 1, own.gave_up += share, own.shares += share * own.share_bytes;
    own.sides[INPUT].planes += share * own.team_floats, own.sides[OUTPUT].planes += share * own.team_floats;
    run_chunks(&own, first, end);
}

/* Gives the floats of a side's planes, which have room for this many blocks. */
static i64 size_planes(Job *job, int tensor, i64 blocks) {
    Side *side = job->sides + tensor;
    const int along = tensor == WEIGHT ? INPUTS : POSITIONS;
    const i64 pairs = tensor == WEIGHT ? job->counts[PAIRS] : 1;
    const i64 singles = tensor == WEIGHT ? job->counts[SINGLES] : job->method->outputs;
    side->plane_stride = pairs * blocks * side->strides[PAIRS][along];
    return planes_at(job, side, SINGLES) + singles * blocks * side->strides[SINGLES][along];
}

/* Takes half precision, whole vectors of channels, and more taps than the stride. */
KERNEL(toom_cook)(const Layer *layer, const Call *call) {
    const bool is_long = layer->out_size[WIDTH] >= 8 * MAX_BLOCK &&
                         layer->batch * layer->out_size[WIDTH] >= LEAST_FOR_LARGE_BLOCKS;
    Job job = {layer, call, is_long ? &LARGE_BLOCKS : &SMALL_BLOCKS, .made = ROLES[layer->direction][RESULT]};
    describe_sides(&job);
    Side *input = job.sides + INPUT, *weight = job.sides + WEIGHT, *output = job.sides + OUTPUT;
    const i64 blocks = layer->batch * input->blocks;
    job.threads = threads_for((double)blocks * input->width * output->width, call);
    job.overlap = job.made == INPUT ? (input->window - 1) / input->advance : 0;

    const i64 block_bytes = (size_planes(&job, INPUT, 1) + size_planes(&job, OUTPUT, 1)) * sizeof(float);
    const i64 fitting = lesser(blocks, lesser(job.threads * CHUNK_BYTES, MOST_CHUNK_BYTES) / block_bytes);
    const i64 teams = job.made != WEIGHT && fitting >= LEAST_OWN_BLOCKS * job.threads ? job.threads : 1;
    job.chunk = greater(ceil_divide(fitting, teams), lesser(blocks, STRIP_LINES));
    const i64 input_floats = size_planes(&job, INPUT, job.chunk + job.overlap);
    job.team_floats = input_floats + size_planes(&job, OUTPUT, job.chunk + job.overlap);

    const i64 widest = staggered(greater(input->width, output->width));
    const i64 lines = greater(STRIP_LINES, input->advance) + MAX_TAPS;
    reserve(&job.share_bytes, lines * widest * sizeof(float));
    job.steps_at = reserve(&job.share_bytes, (lines + widest) * sizeof(Step));
    job.share_bytes = greater(job.share_bytes, PRODUCT_WORKSPACE_BYTES);
    i64 bytes = 0;
    const i64 weights_at = reserve(&bytes, size_planes(&job, WEIGHT, weight->blocks) * sizeof(float));
    const i64 signals_at = reserve(&bytes, teams * job.team_floats * sizeof(float));
    const i64 bias_at = reserve(&bytes, widest * sizeof(float)), gave_up_at = reserve(&bytes, job.threads);
    const i64 shares_at = reserve(&bytes, job.threads * job.share_bytes);
    if (bytes > call->workspace_bytes) return bytes;
    weight->planes = (float *)(call->workspace + weights_at);
    input->planes = (float *)(call->workspace + signals_at), output->planes = input->planes + input_floats;
    job.gave_up = memset(call->workspace + gave_up_at, 0, job.threads),
    job.shares = call->workspace + shares_at;
    list_terms(&job);

    if (job.made != WEIGHT && call->tensors[BIAS]) {
        Step *steps = (Step *)job.shares;
        even_steps(steps, job.sides[job.made].width, layer->bias_stride);
        job.bias = (float *)(call->workspace + bias_at);
        gather(job.bias, 0,
               &(Block){call->tensors[BIAS], layer->dtype, &ORIGIN, steps, 1, job.sides[job.made].width});
    }
    if (job.made != WEIGHT) run_tasks(mix_weight, &job, weight->blocks, job.threads);
    if (teams > 1) run_tasks(run_own_chunks, &job, blocks, teams);
    else run_chunks(&job, 0, blocks);
    if (job.made == WEIGHT) run_tasks(unmix_blocks, &job, weight->blocks, job.threads);
    return memchr(job.gave_up, 1, job.threads) ? GAVE_UP : 0;
}
