/* Batch normalisation in training, of a contiguous tensor. One channel at a time, so that its several
 * passes read memory once. */
#include "products/epilogue.h"
#include "rows/tensors.h"
#include "threads.h"
#include "vectors/sigmoids.h"
#include "vectors/sums.h"

/* The new statistics may be the running ones. RESIDUAL and BEFORE_ACTIVATION are the epilogue's OTHER and
 * UNACTIVATED.
 *
 * In a backward pass, the epilogue's slope comes first. It is taken at RESIDUAL or, without one, at the
 * forward pass's output, which is computed again with FORWARD_SHIFT. BEFORE_ACTIVATION then receives that
 * gradient, and may be the OUTPUT. */
enum { NEW_MEAN = RUNNING_VARIANCE + 1, NEW_VARIANCE, RESIDUAL, BEFORE_ACTIVATION, FORWARD_SHIFT };

/* Of a contiguous [batch, channels, positions]. */
SHARED(BatchNorm, {
    i64 dtype, parameter_dtype, batch, channels, positions;
    double momentum, epsilon;
    Epilogue epilogue;
});

#define RUN_FLOATS 256

typedef struct {
    const BatchNorm *layer;
    const Call *call;
    int gradient; /* The tensor that has the gradient of the normalised values. */
} BatchNormJob;

INLINE double sum_channel(const BatchNormJob *job, int tensor, i64 channel, float centre, const int terms,
                          const i64 dtype) {
    const BatchNorm *layer = job->layer;
    void *const *tensors = job->call->tensors;
    double total = 0;
    for (i64 sample = 0; sample < layer->batch; sample++) {
        const i64 plane = (sample * layer->channels + channel) * layer->positions;
        const char *factors = terms == PRODUCTS ? element(tensors[job->gradient], dtype, plane) : NULL;
        total = add_span(total, element(tensors[tensor], dtype, plane), factors, layer->positions, centre,
                         terms, dtype);
    }
    return total;
}

static float read_parameter(const BatchNormJob *job, int which, i64 channel, float absent) {
    const void *base = job->call->tensors[which];
    if (!base) return absent;
    return job->layer->parameter_dtype == FLOAT32 ? ((const float *)base)[channel]
                                                  : read_scalar(base, job->layer->parameter_dtype, channel);
}

static void write_parameter(const BatchNormJob *job, int which, i64 channel, double value) {
    void *base = job->call->tensors[which];
    if (base && job->layer->parameter_dtype == FLOAT32) ((float *)base)[channel] = (float)value;
    else if (base) write_scalar(base, job->layer->parameter_dtype, channel, (float)value);
}

static void update_running(const BatchNormJob *job, int which, i64 channel, double value) {
    const double momentum = job->layer->momentum;
    const double kept = (1 - momentum) * read_parameter(job, which, channel, 0);
    write_parameter(job, which - RUNNING_MEAN + NEW_MEAN, channel, momentum * value + kept);
}

/* output = (input - mean) * slope + intercept, and in the backward pass + gradient * gain. */
typedef struct {
    float mean, slope, intercept, gain;
} Line;

INLINE Vector on_line(Line line, const char *input, const char *gradient, i64 at, i64 lanes,
                      const i64 dtype) {
    Vector v = subtract(load_some(element(input, dtype, at), dtype, lanes), broadcast(line.mean));
    v = multiply_add(v, broadcast(line.slope), broadcast(line.intercept));
    return gradient
               ? multiply_add(load_some(element(gradient, dtype, at), dtype, lanes), broadcast(line.gain), v)
               : v;
}

/* Fetches the same run of the next channel meanwhile, from the input and from `next`. */
INLINE void write_run(char *to, Line line, const char *input, const char *gradient, const char *next,
                      i64 count, i64 positions, const i64 to_dtype, const i64 dtype) {
    /* The last vector overlaps the one before. It is read first, since `to` may be the gradient. */
    const i64 last = greater(count - LANES, 0);
    const Vector end = on_line(line, input, gradient, last, count, dtype);
    for (i64 at = 0; at < last; at += LANES) {
        PREFETCH_FAR(element(input, dtype, positions + at));
        PREFETCH_FAR(element(next, dtype, positions + at));
        store_as(element(to, to_dtype, at), to_dtype, on_line(line, input, gradient, at, LANES, dtype));
    }
    store_some(element(to, to_dtype, last), to_dtype, count, end);
}

static Line forward_line(const BatchNormJob *job, i64 channel, double mean, double inverse, int shift) {
    /* From the statistics as they are saved, so that the backward pass finds the same signs. */
    const float slope = (float)inverse * read_parameter(job, SCALE, channel, 1);
    return (Line){(float)mean, slope, read_parameter(job, shift, channel, 0), 0};
}

/* The activations that usually follow a batch norm have loops of their own, which take one pass. RELU6 stands
 * for RELU too. Their last vector overlaps the one before. */
static int direct_activation(const BatchNormJob *job) {
    const Epilogue *epilogue = &job->layer->epilogue;
    const bool keeps = job->call->tensors[BEFORE_ACTIVATION] && !job->call->tensors[GRADIENT];
    if (epilogue->combination == ADD_AFTER || keeps) return IDENTITY;
    if (epilogue->activation == RELU || epilogue->activation == RELU6) return RELU6;
    return epilogue->activation == SILU || epilogue->activation == HARDSWISH ? (int)epilogue->activation
                                                                             : IDENTITY;
}

/* A NaN bounds nothing, not even infinity. */
static Vector upper_bound(const BatchNormJob *job) {
    return broadcast(job->layer->epilogue.activation == RELU ? NAN : 6);
}

INLINE Vector clamped(Vector x, Vector bound) {
    return choose(is_at_least(x, bound), bound, maximum(broadcast(0), x));
}

INLINE Vector activated(Vector x, Vector bound, const int activation) {
    if (activation == SILU) return multiply(x, logistic(x));
    if (activation == RELU6) return clamped(x, bound);
    return divide(multiply(x, clamped(add(x, broadcast(3)), bound)), bound);
}

INLINE Vector through_slope(Vector gradient, Vector x, Vector bound, const int activation) {
    const Vector zero = broadcast(0), one = broadcast(1);
    if (activation == RELU6)
        return choose(either(is_at_least(zero, x), is_at_least(x, bound)), zero, gradient);
    if (activation == SILU) {
        const Vector gate = logistic(x);
        return multiply(multiply(gradient, gate), multiply_add(x, subtract(one, gate), one));
    }
    const Vector inside = multiply(gradient, multiply_add(x, broadcast(1.0f / 3), broadcast(0.5f)));
    return choose(is_at_least(broadcast(-3), x), zero, choose(is_greater(broadcast(3), x), inside, gradient));
}

INLINE void activate_plane(const BatchNormJob *job, i64 offset, Line line, const int activation,
                           const i64 dtype) {
    void *const *tensors = job->call->tensors;
    const char *input = element(tensors[INPUT], dtype, offset);
    const char *residual = tensors[RESIDUAL] ? element(tensors[RESIDUAL], dtype, offset) : NULL;
    char *to = element(tensors[OUTPUT], dtype, offset);
    const i64 positions = job->layer->positions, lanes = lesser(positions, LANES);
    const Vector bound = upper_bound(job);
    for (i64 next = 0; next < positions; next += LANES) {
        const i64 at = lesser(next, positions - lanes);
        Vector v = on_line(line, input, NULL, at, lanes, dtype);
        PREFETCH_FAR(element(input, dtype, positions + at));
        if (residual) v = add(v, load_some(element(residual, dtype, at), dtype, lanes));
        store_some(element(to, dtype, at), dtype, lanes, activated(v, bound, activation));
    }
}

/* Also adds to the sums of the gradients that pass, and of those times the input less its mean. */
INLINE void pass_plane(const BatchNormJob *job, i64 offset, Line line, double sums[2], const int activation,
                       const i64 dtype) {
    void *const *tensors = job->call->tensors;
    const char *input = element(tensors[INPUT], dtype, offset),
               *gradient = element(tensors[GRADIENT], dtype, offset);
    const char *other = tensors[RESIDUAL] ? element(tensors[RESIDUAL], dtype, offset) : NULL;
    char *to = element(tensors[BEFORE_ACTIVATION], dtype, offset);
    const i64 positions = job->layer->positions, lanes = lesser(positions, LANES);
    const Vector zero = broadcast(0), bound = upper_bound(job);
    for (i64 next = 0; next < positions;) {
        Vector plain = zero, products = zero;
        for (const i64 end = lesser(positions, next + SUMMED_IN_FLOAT32 / 2); next < end; next += LANES) {
            const i64 at = lesser(next, positions - lanes);
            const Vector centred =
                subtract(load_some(element(input, dtype, at), dtype, lanes), broadcast(line.mean));
            const Vector v = other ? load_some(element(other, dtype, at), dtype, lanes)
                                   : multiply_add(centred, broadcast(line.slope), broadcast(line.intercept));
            Vector passed =
                through_slope(load_some(element(gradient, dtype, at), dtype, lanes), v, bound, activation);
            store_some(element(to, dtype, at), dtype, lanes, passed);
            if (at < next) passed = choose(is_greater(first_lanes(1, next - at), zero), zero, passed);
            plain = add(plain, passed), products = multiply_add(passed, centred, products);
        }
        sums[0] += sum_lanes(plain), sums[1] += sum_lanes(products);
    }
}

/* With `sums`, it takes the gradient back through the activation. */
INLINE void activate_channel(const BatchNormJob *job, i64 channel, Line line, double *sums, const i64 dtype) {
    const int activation = direct_activation(job);
    for (i64 sample = 0; sample < job->layer->batch; sample++) {
        const i64 offset = (sample * job->layer->channels + channel) * job->layer->positions;
        if (sums && activation == RELU6) pass_plane(job, offset, line, sums, RELU6, dtype);
        else if (sums && activation == SILU) pass_plane(job, offset, line, sums, SILU, dtype);
        else if (sums) pass_plane(job, offset, line, sums, HARDSWISH, dtype);
        else if (activation == RELU6) activate_plane(job, offset, line, RELU6, dtype);
        else if (activation == SILU) activate_plane(job, offset, line, SILU, dtype);
        else activate_plane(job, offset, line, HARDSWISH, dtype);
    }
}

INLINE void write_channel(const BatchNormJob *job, i64 channel, Line line, const bool backward,
                          const i64 dtype) {
    void *const *tensors = job->call->tensors;
    const i64 positions = job->layer->positions;
    const Ending ending =
        ending_of(job->layer->epilogue, tensors[OUTPUT], tensors[RESIDUAL], tensors[BEFORE_ACTIVATION]);
    float values[RUN_FLOATS];
    for (i64 sample = 0; sample < job->layer->batch; sample++) {
        const i64 offset = (sample * job->layer->channels + channel) * positions;
        const char *from = element(tensors[INPUT], dtype, offset);
        const char *next = element(tensors[backward            ? GRADIENT
                                           : tensors[RESIDUAL] ? RESIDUAL
                                                               : INPUT],
                                   dtype, offset);
        char *to = element(tensors[OUTPUT], dtype, offset);
        if (backward)
            write_run(to, line, from, element(tensors[job->gradient], dtype, offset), next, positions,
                      positions, dtype, dtype);
        else if (!changes_sums(&ending))
            write_run(to, line, from, NULL, next, positions, positions, dtype, dtype);
        else
            for (i64 at = 0; at < positions; at += RUN_FLOATS) {
                const i64 count = lesser(RUN_FLOATS, positions - at);
                write_run((char *)values, line, element(from, dtype, at), NULL, element(next, dtype, at),
                          count, positions, FLOAT32, dtype);
                finish_run(&ending, element(to, dtype, at), dtype, values, count);
            }
    }
}

/* Takes the gradient back through the activation. */
INLINE void apply_slope(const BatchNormJob *job, i64 channel, Line line, const i64 dtype) {
    void *const *tensors = job->call->tensors;
    const i64 positions = job->layer->positions;
    float gradients[RUN_FLOATS], outputs[RUN_FLOATS];
    for (i64 sample = 0; sample < job->layer->batch; sample++)
        for (i64 at = 0; at < positions; at += RUN_FLOATS) {
            const i64 offset = (sample * job->layer->channels + channel) * positions + at;
            const i64 count = lesser(RUN_FLOATS, positions - at);
            const char *from = element(tensors[INPUT], dtype, offset),
                       *gradient = element(tensors[GRADIENT], dtype, offset);
            char *to = element(tensors[BEFORE_ACTIVATION], dtype, offset);
            char *other = tensors[RESIDUAL] ? element(tensors[RESIDUAL], dtype, offset) : (char *)outputs;
            if (!tensors[RESIDUAL]) write_run(other, line, from, NULL, from, count, 0, dtype, dtype);
            for (i64 i = 0; i < count; i += LANES)
                store(gradients + i, load_some(element(gradient, dtype, i), dtype, count - i));
            const Ending ending = ending_of(job->layer->epilogue, to, other, NULL);
            finish_run(&ending, to, dtype, gradients, count);
        }
}

INLINE void normalise_channel(const BatchNormJob *job, i64 channel, const i64 dtype) {
    const double count = (double)(job->layer->batch * job->layer->positions), epsilon = job->layer->epsilon;
    const i64 positions = job->layer->positions;
    const float centre =
        rough_mean(element(job->call->tensors[INPUT], dtype, channel * positions), positions, dtype);
    const double mean = centre + sum_channel(job, INPUT, channel, centre, DEVIATIONS, dtype) / count;
    const double squares = sum_channel(job, INPUT, channel, (float)mean, SQUARES, dtype);
    const double inverse = squares == 0 && epsilon == 0 ? 0 : 1 / sqrt(squares / count + epsilon);
    write_parameter(job, SAVED_MEAN, channel, mean);
    write_parameter(job, SAVED_INVERSE_DEVIATION, channel, inverse);
    update_running(job, RUNNING_MEAN, channel, mean);
    update_running(job, RUNNING_VARIANCE, channel, squares / (count - 1));
    const Line line = forward_line(job, channel, mean, inverse, SHIFT);
    if (direct_activation(job)) activate_channel(job, channel, line, NULL, dtype);
    else write_channel(job, channel, line, false, dtype);
}

INLINE void differentiate_channel(const BatchNormJob *job, i64 channel, const i64 dtype) {
    const double count = (double)(job->layer->batch * job->layer->positions);
    const float mean = read_parameter(job, SAVED_MEAN, channel, 0);
    const double inverse = read_parameter(job, SAVED_INVERSE_DEVIATION, channel, 0);
    const double gain = inverse * read_parameter(job, SCALE, channel, 1);
    const Line forward = forward_line(job, channel, mean, inverse, FORWARD_SHIFT);
    double sums[2] = {0};
    if (direct_activation(job)) {
        activate_channel(job, channel, forward, sums, dtype);
    } else {
        if (job->gradient != GRADIENT) apply_slope(job, channel, forward, dtype);
        sums[0] = sum_channel(job, job->gradient, channel, 0, DEVIATIONS, dtype);
        sums[1] = sum_channel(job, INPUT, channel, mean, PRODUCTS, dtype);
    }
    const double of_shift = sums[0], of_scale = sums[1] * inverse;
    write_parameter(job, SCALE_GRADIENT, channel, of_scale);
    write_parameter(job, SHIFT, channel, of_shift);
    const Line line = {mean, (float)(-gain * inverse * of_scale / count), (float)(-gain * of_shift / count),
                       (float)gain};
    if (job->call->tensors[OUTPUT]) write_channel(job, channel, line, true, dtype);
}

INLINE void run_channel(const BatchNormJob *job, i64 channel, const i64 dtype) {
    if (job->call->tensors[GRADIENT]) differentiate_channel(job, channel, dtype);
    else normalise_channel(job, channel, dtype);
}

static void run_channels(const void *context, i64 first, i64 end, i64 share) {
    const BatchNormJob *job = context;
    (void)share;
    for (i64 channel = first; channel < end; channel++) {
        if (job->layer->dtype == FLOAT32) run_channel(job, channel, FLOAT32);
        else if (job->layer->dtype == FLOAT16) run_channel(job, channel, FLOAT16);
        else run_channel(job, channel, BFLOAT16);
    }
}

KERNEL(batch_norm)(const BatchNorm *layer, const Call *call) {
    const double elements = (double)layer->batch * (double)layer->channels * (double)layer->positions;
    const BatchNormJob job = {layer, call,
                              layer->epilogue.combination == TIMES_SLOPE ? BEFORE_ACTIVATION : GRADIENT};
    run_tasks(run_channels, &job, layer->channels, threads_for(4 * elements, call));
    return 0;
}
