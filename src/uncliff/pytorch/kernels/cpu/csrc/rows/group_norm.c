/* Group normalisation, both passes, with channels first or last. Two sums for each channel give the moments
 * of its group, and then its output is linear in its input and gradient. */
#include "products/epilogue.h"
#include "rows/tensors.h"
#include "threads.h"
#include "vectors/vectors.h"

/* Of a dense [batch, channels, positions], or [batch, positions, channels]. */
SHARED(GroupNorm, {
    i64 dtype, parameter_dtype, batch, channels, positions, groups, channels_last;
    double epsilon;
    Epilogue epilogue; /* An activation alone, in the forward pass. */
    i64 persists;      /* Whether to keep a result whose infinities and NaNs may differ from stock's. */
});

#define RUN_FLOATS 256

#define TERMS_IN_FLOAT32 16 /* In each lane, before they join a total. */

/* Each array has an entry for every channel of a run of whole groups in one sample. With u the gradient or,
 * in the forward pass, the input less the centre, `sums` are of u, and `products` of u times the input less
 * the centre. The output is (input - centre) * slope + intercept + gradient * gain. */
typedef struct {
    i64 sample, first, count;
    double *sums, *products;
    float *centres, *slopes, *intercepts, *gains;
} Channels;

typedef struct {
    const GroupNorm *layer;
    const Call *call;
    i64 room;       /* Entries in an array of Channels. */
    double *totals; /* Each sample's part of the gradients of the shift and the scale. */
    char *shares;
    volatile bool gave_up;
} Job;

#define BYTES_PER_CHANNEL (i64)(2 * sizeof(double) + 4 * sizeof(float))

static i64 origin(const GroupNorm *layer, const Channels *channels) {
    return channels->sample * layer->channels * layer->positions +
           channels->first * (layer->channels_last ? 1 : layer->positions);
}

/* Adds up to `terms` vectors that lie `step` apart, of which only the first `lanes` count. */
INLINE void add_terms(const Job *job, Vector *sum, Vector *product, Vector centre, i64 at, i64 step,
                      i64 terms, i64 lanes, const bool backward, const i64 dtype) {
    const char *input = job->call->tensors[INPUT], *gradient = job->call->tensors[GRADIENT];
    for (const i64 ahead = greater(TERMS_IN_FLOAT32 * step, 512); terms > 0; terms--, at += step) {
        PREFETCH_FAR(element(input, dtype, at + ahead));
        if (backward) PREFETCH_FAR(element(gradient, dtype, at + ahead));
        const Vector v = subtract(load_some(element(input, dtype, at), dtype, lanes), centre);
        const Vector u = backward ? load_some(element(gradient, dtype, at), dtype, lanes) : v;
        *sum = add(*sum, u), *product = multiply_add(u, v, *product);
    }
}

INLINE void sum_channels(const Job *job, const Channels *channels, const bool backward, const i64 dtype) {
    const i64 start = origin(job->layer, channels), positions = job->layer->positions,
              width = job->layer->channels;
    memset(channels->sums, 0, (size_t)round_up(channels->count, LANES) * sizeof(double));
    memset(channels->products, 0, (size_t)round_up(channels->count, LANES) * sizeof(double));
    for (i64 row = 0; job->layer->channels_last && row < positions; row += TERMS_IN_FLOAT32)
        for (i64 c = 0; c < channels->count; c += LANES) {
            Vector sum = broadcast(0), product = sum;
            add_terms(job, &sum, &product, load(channels->centres + c), start + row * width + c, width,
                      lesser(TERMS_IN_FLOAT32, positions - row), channels->count - c, backward, dtype);
            store_doubles(channels->sums + c, add_doubles(load_doubles(channels->sums + c), to_doubles(sum)));
            store_doubles(channels->products + c,
                          add_doubles(load_doubles(channels->products + c), to_doubles(product)));
        }
    for (i64 c = 0; !job->layer->channels_last && c < channels->count; c++)
        for (i64 at = 0; at < positions; at += TERMS_IN_FLOAT32 * LANES) {
            const i64 from = start + c * positions + at,
                      count = lesser(TERMS_IN_FLOAT32 * LANES, positions - at);
            Vector sum = broadcast(0), product = sum;
            add_terms(job, &sum, &product, broadcast(channels->centres[c]), from, LANES, count / LANES, LANES,
                      backward, dtype);
            if (count % LANES)
                add_terms(job, &sum, &product, first_lanes(channels->centres[c], count % LANES),
                          from + count / LANES * LANES, 0, 1, count % LANES, backward, dtype);
            channels->sums[c] += sum_lanes(sum), channels->products[c] += sum_lanes(product);
        }
}

INLINE void write_vector(void *const *tensors, i64 at, i64 lanes, const Vector *factors, const bool backward,
                         const i64 dtype) {
    const Vector v = subtract(load_some(element(tensors[INPUT], dtype, at), dtype, lanes), factors[0]);
    Vector result = multiply_add(v, factors[1], factors[2]);
    if (backward)
        result =
            multiply_add(load_some(element(tensors[GRADIENT], dtype, at), dtype, lanes), factors[3], result);
    store_some(element(tensors[OUTPUT], dtype, at), dtype, lanes, result);
}

INLINE void write_channels(const Job *job, Channels channels, const bool backward, const i64 dtype) {
    const GroupNorm layer = *job->layer;
    void *const tensors[] = {job->call->tensors[INPUT], job->call->tensors[GRADIENT],
                             job->call->tensors[OUTPUT]};
    const i64 start = origin(&layer, &channels);
    for (i64 row = 0; layer.channels_last && row < layer.positions; row++)
        for (i64 c = 0; c < channels.count; c += LANES) {
            const Vector factors[] = {load(channels.centres + c), load(channels.slopes + c),
                                      load(channels.intercepts + c), load(channels.gains + c)};
            write_vector(tensors, start + row * layer.channels + c, channels.count - c, factors, backward,
                         dtype);
        }
    for (i64 c = 0; !layer.channels_last && c < channels.count; c++) {
        const Vector factors[] = {broadcast(channels.centres[c]), broadcast(channels.slopes[c]),
                                  broadcast(channels.intercepts[c]), broadcast(channels.gains[c])};
        i64 at = start + c * layer.positions;
        const i64 end = at + layer.positions;
        for (; at + LANES <= end; at += LANES) write_vector(tensors, at, LANES, factors, backward, dtype);
        if (at < end) write_vector(tensors, at, end - at, factors, backward, dtype);
    }
}

INLINE void write_activated(const Job *job, Channels channels, const i64 dtype) {
    const GroupNorm layer = *job->layer;
    const Ending ending = ending_of(layer.epilogue, NULL, NULL, NULL);
    const bool last = layer.channels_last;
    const i64 runs = last ? layer.positions : channels.count,
              length = last ? channels.count : layer.positions;
    float values[RUN_FLOATS];
    for (i64 run = 0; run < runs; run++)
        for (i64 first = 0; first < length; first += RUN_FLOATS) {
            const i64 start = origin(&layer, &channels) + run * (last ? layer.channels : length) + first;
            const i64 count = lesser(RUN_FLOATS, length - first);
            const char *input = element(job->call->tensors[INPUT], dtype, start);
            for (i64 at = 0; at < count; at += LANES) {
#define FACTOR(array) (last ? load(channels.array + first + at) : broadcast(channels.array[run]))
                const Vector v =
                    subtract(load_some(element(input, dtype, at), dtype, count - at), FACTOR(centres));
                store(values + at, multiply_add(v, FACTOR(slopes), FACTOR(intercepts)));
            }
            finish_run(&ending, element(job->call->tensors[OUTPUT], dtype, start), dtype, values, count);
        }
}

static float parameter(const Job *job, int which, i64 at, float absent) {
    const void *base = job->call->tensors[which];
    if (!base) return absent;
    return job->layer->parameter_dtype == FLOAT32 ? ((const float *)base)[at]
                                                  : read_scalar(base, job->layer->parameter_dtype, at);
}

/* Sets the forward factors and moves the centres to the means. Gives false if one was too far off to be
 * precise. */
static bool find_moments(const Job *job, const Channels *channels) {
    const GroupNorm *layer = job->layer;
    const i64 size = layer->channels / layer->groups;
    const double count = (double)(size * layer->positions);
    bool precise = true;
    for (i64 first = 0; first < channels->count; first += size) {
        double shift = 0, squares = 0;
        for (i64 c = first; c < first + size; c++)
            shift += channels->sums[c], squares += channels->products[c];
        shift /= count;
        const double variance = squares / count - shift * shift, mean = channels->centres[first] + shift;
        const double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + layer->epsilon);
        const i64 group = channels->sample * layer->groups + (channels->first + first) / size;
        precise &= !(shift * shift > 4 * variance);
        write_scalar(job->call->tensors[SAVED_MEAN], layer->parameter_dtype, group, (float)mean);
        write_scalar(job->call->tensors[SAVED_INVERSE_DEVIATION], layer->parameter_dtype, group,
                     (float)inverse);
        for (i64 c = first; c < first + size; c++) {
            channels->centres[c] = (float)mean;
            channels->slopes[c] = (float)(inverse * parameter(job, SCALE, channels->first + c, 1));
            channels->intercepts[c] = parameter(job, SHIFT, channels->first + c, 0);
        }
    }
    return precise;
}

static void find_gradients(const Job *job, const Channels *channels) {
    const GroupNorm *layer = job->layer;
    const i64 size = layer->channels / layer->groups;
    const double count = (double)(size * layer->positions);
    double *totals = job->totals + 2 * (channels->sample * layer->channels + channels->first);
    for (i64 first = 0; first < channels->count; first += size) {
        const i64 group = channels->sample * layer->groups + (channels->first + first) / size;
        const double inverse = parameter(job, SAVED_INVERSE_DEVIATION, group, 0);
        double sum = 0, projection = 0;
        for (i64 c = first; c < first + size; c++) {
            const double scale = parameter(job, SCALE, channels->first + c, 1);
            sum += scale * channels->sums[c], projection += scale * channels->products[c];
            totals[2 * c] = channels->sums[c], totals[2 * c + 1] = channels->products[c] * inverse;
            channels->gains[c] = (float)(scale * inverse);
        }
        const float slope = (float)(-inverse * inverse * inverse * projection / count),
                    intercept = (float)(-inverse * sum / count);
        for (i64 c = first; c < first + size; c++)
            channels->slopes[c] = slope, channels->intercepts[c] = intercept;
    }
}

/* Gives the mean of a few values from all over a group, or 0 if that is not finite. */
static float sampled_mean(const Job *job, i64 start, const i64 dtype) {
    const GroupNorm *layer = job->layer;
    const i64 size = layer->channels / layer->groups, positions = layer->positions;
    float sum = 0;
    for (i64 i = 1; i < 16; i += 2) {
        const i64 c = size * i / 16, at = positions * i / 16;
        sum += read_scalar(job->call->tensors[INPUT], dtype,
                           start + (layer->channels_last ? at * layer->channels + c : c * positions + at));
    }
    return isfinite(sum) ? sum / 8 : 0;
}

INLINE void run_channels(Job *job, const Channels *channels, const bool backward, const i64 dtype) {
    const GroupNorm *layer = job->layer;
    const i64 size = layer->channels / layer->groups;
    for (i64 first = 0; first < channels->count; first += size) {
        const i64 group = channels->sample * layer->groups + (channels->first + first) / size;
        const float centre = backward
                                 ? parameter(job, SAVED_MEAN, group, 0)
                                 : sampled_mean(job,
                                                origin(layer, channels) +
                                                    first * (layer->channels_last ? 1 : layer->positions),
                                                dtype);
        for (i64 c = first; c < first + size; c++) channels->centres[c] = centre;
    }
    for (int attempt = 0; attempt < 2; attempt++) {
        sum_channels(job, channels, backward, dtype);
        if (backward || find_moments(job, channels)) break;
    }
    /* Whether an infinity gives an infinity or a NaN depends on how the formula is arranged. */
    for (i64 c = 0; c < channels->count; c++)
        if (!isfinite(channels->products[c])) job->gave_up = true;
    if (backward) find_gradients(job, channels);
    if (!backward && layer->epilogue.activation) write_activated(job, *channels, dtype);
    else if (job->call->tensors[OUTPUT]) write_channels(job, *channels, backward, dtype);
}

static void run_groups(const void *context, i64 first, i64 end, i64 share) {
    Job *job = (Job *)context;
    const GroupNorm *layer = job->layer;
    const i64 size = layer->channels / layer->groups, room = job->room;
    double *sums = (double *)(job->shares + share * room * BYTES_PER_CHANNEL);
    float *floats = (float *)(sums + 2 * room);
    memset(floats, 0, 4 * (size_t)room * sizeof(float));
    for (i64 groups; first < end; first += groups) {
        const i64 group = first % layer->groups;
        /* With channels first, one group at a time stays in the cache. */
        groups = layer->channels_last ? lesser(end - first, layer->groups - group) : 1;
        const Channels channels = {first / layer->groups, group * size, groups * size, sums,
                                   sums + room,           floats,       floats + room, floats + 2 * room,
                                   floats + 3 * room};
#define AS(dtype)                                                                                            \
    job->call->tensors[GRADIENT] ? run_channels(job, &channels, true, dtype)                                 \
                                 : run_channels(job, &channels, false, dtype)
        if (layer->dtype == FLOAT32) AS(FLOAT32);
        else if (layer->dtype == FLOAT16) AS(FLOAT16);
        else AS(BFLOAT16);
    }
}

KERNEL(group_norm)(const GroupNorm *layer, const Call *call) {
    const i64 planes = layer->batch * layer->channels,
              threads = threads_for(4.0 * (double)planes * (double)layer->positions, call);
    Job job = {layer, call, round_up(layer->channels, LINE_FLOATS), (double *)call->workspace, NULL, false};
    i64 bytes = 0;
    reserve(&bytes, 2 * planes * (i64)sizeof(double));
    const i64 shares_at = reserve(&bytes, threads * job.room * BYTES_PER_CHANNEL);
    if (bytes > call->workspace_bytes) return bytes;
    job.shares = call->workspace + shares_at;
    run_tasks(run_groups, &job, layer->batch * layer->groups, threads);
    if (job.gave_up && !layer->persists) return GAVE_UP;
    if (!call->tensors[GRADIENT]) return 0;
    for (i64 sample = 1; sample < layer->batch; sample++)
        for (i64 at = 0; at < 2 * layer->channels; at++)
            job.totals[at] += job.totals[2 * sample * layer->channels + at];
    for (i64 at = 0; at < 2 * layer->channels; at++) {
        void *gradient = call->tensors[at % 2 ? SCALE_GRADIENT : SHIFT];
        if (gradient) write_scalar(gradient, layer->parameter_dtype, at / 2, (float)job.totals[at]);
    }
    return 0;
}
