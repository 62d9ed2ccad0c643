/* The loop over time of an LSTM or a GRU, in both passes. Tensors are contiguous float32, time first.
 *
 * A thread owns some of the hidden units, with their weights, and the threads meet once a step. Where the
 * units are too few for that, they share out the samples too. Small weights are not shared out at all, and
 * then no thread waits for another. */
#include "processor.h"
#include "products/packed.h"
#include "products/product.h"
#include "threads.h"
#include "vectors/sigmoids.h"

SHARED(Recurrence, { i64 gates, steps, batch, size, backward; });

#define LSTM_GATES 4
/* Packing costs about as much as two steps. One or two samples wait for memory in any layout. */
#define LEAST_PACKED_STEPS 8
#define LEAST_PACKED_BATCH 3
#define MOST_PACKED_BYTES (128 << 20)

/* GATES comes with the input's share, and leaves activated. HIDDEN is a history that begins with the initial
 * state. So is an LSTM's KEPT, its memory; a GRU's is the hidden share of its last gate at each step.
 * OF_HIDDEN and OF_MEMORY come as the gradients of the last states, and leave as those of the initial ones.
 */
enum { WEIGHT, GATES, HIDDEN, KEPT, BIAS, OF_OUTPUT = BIAS, OF_HIDDEN, OF_MEMORY, OF_GATES, OF_SHARES };

typedef struct {
    const Recurrence *problem;
    const Call *call;
    bool packs;
    i64 sample_ways, unit_ways, part_bytes, sums_stride, sums_at, weights_at;
    i64 first_turn, end_turn; /* A turn is a product, and the update of the units that follows it. */
} Sweep;

/* What one thread owns. */
typedef struct {
    i64 first_sample, samples, first_unit, units;
    char *workspace;
    float *sums; /* Its columns of the product: in the forward pass, those of each gate in turn. */
    Packed weights;
} Part;

/* One vector of one sample at one step. */
typedef struct {
    float *const *tensors;
    const float *shares; /* The hidden state's share of the gates, without the bias. */
    i64 shares_stride, size, index, lanes, in_step, in_history, next, in_gates;
} Unit;

INLINE Vector get(const Unit *unit, int tensor, i64 at) {
    return load_some(unit->tensors[tensor] + at, FLOAT32, unit->lanes);
}
INLINE void put(const Unit *unit, int tensor, i64 at, Vector v) {
    store_some(unit->tensors[tensor] + at, FLOAT32, unit->lanes, v);
}
INLINE Vector gate(const Unit *unit, int index) {
    return get(unit, GATES, unit->in_gates + index * unit->size);
}
INLINE Vector share_of(const Unit *unit, int index) {
    const Vector sum = load_some(unit->shares + index * unit->shares_stride, FLOAT32, unit->lanes);
    return unit->tensors[BIAS] ? add(sum, get(unit, BIAS, index * unit->size + unit->index)) : sum;
}

INLINE Vector put_gate(const Unit *unit, int tensor, int index, Vector v) {
    put(unit, tensor, unit->in_gates + index * unit->size, v);
    return v;
}

INLINE Vector open_gate(const Unit *unit, int index) {
    return put_gate(unit, GATES, index, logistic(add(gate(unit, index), share_of(unit, index))));
}

INLINE Vector complement(Vector v) { return subtract(broadcast(1), v); }
INLINE Vector through_logistic(Vector gradient, Vector y) {
    return multiply(multiply(gradient, complement(y)), y);
}
INLINE Vector through_tangent(Vector gradient, Vector y) {
    return multiply(gradient, complement(multiply(y, y)));
}

INLINE void lstm_forward(const Unit *unit) {
    const Vector input = open_gate(unit, 0), forget = open_gate(unit, 1), output = open_gate(unit, 3);
    const Vector fresh = put_gate(unit, GATES, 2, hyperbolic_tangent(add(gate(unit, 2), share_of(unit, 2))));
    const Vector memory = multiply_add(input, fresh, multiply(forget, get(unit, KEPT, unit->in_history)));
    put(unit, KEPT, unit->next, memory);
    put(unit, HIDDEN, unit->next, multiply(output, hyperbolic_tangent(memory)));
}

INLINE void lstm_backward(const Unit *unit, Vector of_hidden) {
    const Vector input = gate(unit, 0), forget = gate(unit, 1), fresh = gate(unit, 2), output = gate(unit, 3);
    const Vector squashed = hyperbolic_tangent(get(unit, KEPT, unit->next));
    const Vector of_memory =
        add(get(unit, OF_MEMORY, unit->in_step), through_tangent(multiply(of_hidden, output), squashed));
    put_gate(unit, OF_GATES, 0, through_logistic(multiply(of_memory, fresh), input));
    put_gate(unit, OF_GATES, 1,
             through_logistic(multiply(of_memory, get(unit, KEPT, unit->in_history)), forget));
    put_gate(unit, OF_GATES, 2, through_tangent(multiply(of_memory, input), fresh));
    put_gate(unit, OF_GATES, 3, through_logistic(multiply(of_hidden, squashed), output));
    put(unit, OF_MEMORY, unit->in_step, multiply(of_memory, forget));
}

INLINE void gru_forward(const Unit *unit) {
    const Vector reset = open_gate(unit, 0), update = open_gate(unit, 1), recalled = share_of(unit, 2);
    const Vector fresh =
        put_gate(unit, GATES, 2, hyperbolic_tangent(multiply_add(reset, recalled, gate(unit, 2))));
    put(unit, KEPT, unit->in_history, recalled);
    put(unit, HIDDEN, unit->next,
        multiply_add(subtract(get(unit, HIDDEN, unit->in_history), fresh), update, fresh));
}

INLINE void gru_backward(const Unit *unit, Vector of_hidden) {
    const Vector reset = gate(unit, 0), update = gate(unit, 1), fresh = gate(unit, 2);
    const Vector of_fresh = through_tangent(multiply(of_hidden, complement(update)), fresh);
    const Vector of_reset = through_logistic(multiply(of_fresh, get(unit, KEPT, unit->in_history)), reset);
    const Vector of_update =
        through_logistic(multiply(of_hidden, subtract(get(unit, HIDDEN, unit->in_history), fresh)), update);
    put_gate(unit, OF_SHARES, 0, put_gate(unit, OF_GATES, 0, of_reset));
    put_gate(unit, OF_SHARES, 1, put_gate(unit, OF_GATES, 1, of_update));
    put_gate(unit, OF_SHARES, 2, multiply(put_gate(unit, OF_GATES, 2, of_fresh), reset));
    put(unit, OF_HIDDEN, unit->in_step, multiply(of_hidden, update));
}

static void update_units(const Sweep *sweep, const Part *part, i64 step) {
    const Recurrence problem = *sweep->problem;
    const i64 size = problem.size, state = problem.batch * size;
    for (i64 row = 0; row < part->samples; row++) {
        for (i64 at = 0; at < part->units; at += LANES) {
            const i64 sample = part->first_sample + row, index = part->first_unit + at;
            const i64 in_step = sample * size + index, in_history = step * state + in_step;
            const Unit unit = {.tensors = (float *const *)sweep->call->tensors,
                               .shares = part->sums + row * sweep->sums_stride + at,
                               .shares_stride = part->units,
                               .size = size,
                               .index = index,
                               .lanes = part->units - at,
                               .in_step = in_step,
                               .in_history = in_history,
                               .next = in_history + state,
                               .in_gates = (step * state + sample * size) * problem.gates + index};
            if (problem.backward) {
                const Vector of_hidden =
                    add(get(&unit, OF_HIDDEN, in_step), get(&unit, OF_OUTPUT, in_history));
                if (problem.gates == LSTM_GATES) lstm_backward(&unit, of_hidden);
                else gru_backward(&unit, of_hidden);
            } else if (problem.gates == LSTM_GATES) lstm_forward(&unit);
            else gru_forward(&unit);
        }
    }
}

/* A GRU's state also reaches the next one directly, and that part of its gradient is there already. */
static void carry_gradient(const Sweep *sweep, const Part *part) {
    const bool adds = sweep->problem->gates != LSTM_GATES;
    for (i64 row = 0; row < part->samples; row++) {
        float *to = (float *)sweep->call->tensors[OF_HIDDEN] +
                    (part->first_sample + row) * sweep->problem->size + part->first_unit;
        for (i64 at = 0; at < part->units; at += LANES) {
            const i64 lanes = part->units - at;
            const Vector sum = load_some(part->sums + row * sweep->sums_stride + at, FLOAT32, lanes);
            store_some(to + at, FLOAT32, lanes, adds ? add(sum, load_some(to + at, FLOAT32, lanes)) : sum);
        }
    }
}

/* The first part is the largest. */
static Part part_of(const Sweep *sweep, i64 index) {
    const Recurrence *problem = sweep->problem;
    const i64 samples = ceil_divide(problem->batch, sweep->sample_ways);
    const i64 units = round_up(ceil_divide(problem->size, sweep->unit_ways), LANES);
    Part part = {.first_sample = index / sweep->unit_ways * samples,
                 .first_unit = index % sweep->unit_ways * units};
    part.samples = lesser(samples, problem->batch - part.first_sample);
    part.units = lesser(units, problem->size - part.first_unit);
    part.weights.depth = problem->size * (problem->backward ? problem->gates : 1);
    part.weights.panels = ceil_divide(part.units * (problem->backward ? 1 : problem->gates), PACKED_COLUMNS);
    return part;
}

static float *own_weights(const Sweep *sweep, const Part *part) {
    const Recurrence *problem = sweep->problem;
    return (float *)sweep->call->tensors[WEIGHT] + part->first_unit * (problem->backward ? 1 : problem->size);
}

static void pack_weights(const Sweep *sweep, const Part *part) {
    const Recurrence *problem = sweep->problem;
    const i64 size = problem->size, depth = part->weights.depth;
    const i64 sizes[2] = {problem->backward ? 1 : problem->gates, part->units};
    const i64 strides[2] = {size * size, problem->backward ? 1 : size};
    Step *rows = (Step *)part->workspace, *columns = rows + depth;
    even_steps(rows, depth, problem->backward ? size : 1);
    nested_steps(columns, 0, sizes[0] * sizes[1], 2, sizes, strides);
    pack_panels(&part->weights,
                (Block){own_weights(sweep, part), FLOAT32, rows, columns, depth, sizes[0] * sizes[1]});
}

static void multiply_step(const Sweep *sweep, const Part *part, i64 step) {
    const Recurrence *problem = sweep->problem;
    const i64 size = problem->size, depth = part->weights.depth;
    float *left = (float *)sweep->call->tensors[problem->backward ? OF_SHARES : HIDDEN] +
                  (step * problem->batch + part->first_sample) * depth;
    if (sweep->packs) {
        multiply_packed(part->sums, sweep->sums_stride, left, part->samples, &part->weights, step % 2);
        return;
    }
    const Product product = {
        problem->backward ? 1 : problem->gates, part->samples, part->units, depth,
        .strides = {{0, depth, 1},
                    {size * size, problem->backward ? size : 1, problem->backward ? 1 : size},
                    {part->units, sweep->sums_stride, 1}}};
    void *const tensors[PRODUCT_TENSORS] = {left, own_weights(sweep, part), part->sums};
    multiply_share(&product, tensors, 0, 1, part->workspace);
}

/* The backward pass begins with an update and ends with a product, so it has one more turn. */
static void take_turns(const void *context, i64 first, i64 end, i64 share) {
    (void)share;
    const Sweep *sweep = context;
    const Recurrence *problem = sweep->problem;
    for (i64 index = first; index < end; index++) {
        Part part = part_of(sweep, index);
        if (part.samples <= 0 || part.units <= 0) continue;
        part.workspace = sweep->call->workspace + index * sweep->part_bytes;
        part.sums = (float *)(part.workspace + sweep->sums_at);
        part.weights.values = (float *)(part.workspace + sweep->weights_at);
        if (sweep->packs && sweep->first_turn == 0) pack_weights(sweep, &part);
        for (i64 turn = sweep->first_turn; turn < sweep->end_turn; turn++) {
            const i64 step = problem->backward ? problem->steps - turn : turn;
            if (step < problem->steps) multiply_step(sweep, &part, step);
            if (problem->backward && turn > 0) carry_gradient(sweep, &part);
            if (turn < problem->steps) update_units(sweep, &part, step - problem->backward);
        }
    }
}

KERNEL(recur)(const Recurrence *problem, const Call *call) {
    const i64 batch = problem->batch, size = problem->size, width = problem->gates * size;
    const i64 weight_bytes = width * size * sizeof(float), turns = problem->steps + problem->backward;
    Sweep sweep = {problem, call};
    sweep.packs = problem->steps >= LEAST_PACKED_STEPS && batch >= LEAST_PACKED_BATCH &&
                  weight_bytes <= MOST_PACKED_BYTES;
    const bool apart = weight_bytes <= 2 * second_cache_bytes() && batch >= PACKED_ROWS * call->threads;
    /* Threads that pass the state to one another at every step take more work to repay. */
    const i64 threads = threads_for((batch + 4.0) * width * size * (apart ? turns : 0.125), call);
    const i64 wide_ways = apart ? 1 : greater(size / (2 * PACKED_COLUMNS), 1);
    sweep.sample_ways = greater(lesser(threads / wide_ways, batch / PACKED_ROWS), 1);
    sweep.unit_ways = threads / sweep.sample_ways;
    const i64 parts = sweep.sample_ways * sweep.unit_ways;

    const Part largest = part_of(&sweep, 0);
    const i64 columns = largest.weights.panels * PACKED_COLUMNS, depth = largest.weights.depth;
    sweep.sums_stride = staggered(columns);
    reserve(&sweep.part_bytes, sweep.packs ? (depth + columns) * (i64)sizeof(Step) : PRODUCT_WORKSPACE_BYTES);
    sweep.sums_at = reserve(&sweep.part_bytes, largest.samples * sweep.sums_stride * sizeof(float));
    sweep.weights_at = reserve(&sweep.part_bytes, sweep.packs ? depth * columns * sizeof(float) : 0);
    if (parts * sweep.part_bytes > call->workspace_bytes) return parts * sweep.part_bytes;

    for (; sweep.first_turn < turns; sweep.first_turn = sweep.end_turn) {
        sweep.end_turn = sweep.unit_ways == 1 ? turns : sweep.first_turn + 1;
        run_tasks(take_turns, &sweep, parts, parts);
    }
    return 0;
}
