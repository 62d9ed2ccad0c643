/* The loop over time of an LSTM or a GRU, in both passes. Tensors are contiguous float32, time first. */
#include "products/product.h"
#include "threads.h"
#include "vectors/sigmoids.h"

SHARED(Recurrence, { i64 gates, steps, batch, size, backward; });

#define LSTM_GATES 4

/* GATES comes with the input's share, and leaves activated. HIDDEN is a history that begins with the initial
 * state. So is an LSTM's KEPT, its memory; a GRU's is the hidden share of its last gate at each step.
 * OF_HIDDEN and OF_MEMORY come as the gradients of the last states, and leave as those of the initial ones.
 */
enum { WEIGHT, GATES, HIDDEN, KEPT, BIAS, OF_OUTPUT = BIAS, OF_HIDDEN, OF_MEMORY, OF_GATES, OF_SHARES };

typedef struct {
    const Recurrence *problem;
    const Call *call;
    Product product;
    void *factors[PRODUCT_TENSORS];
    float *shares; /* The hidden state's share of this step's gates. */
    i64 step, threads, row_vectors;
} Sweep;

/* One vector of one sample at one step. */
typedef struct {
    float *const *tensors;
    const float *shares;
    i64 size, lanes, in_step, in_history, next, in_gates;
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
    return load_some(unit->shares + index * unit->size, FLOAT32, unit->lanes);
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

static void update_units(const void *context, i64 first, i64 end, i64 share) {
    (void)share;
    const Sweep *sweep = context;
    const Recurrence problem = *sweep->problem;
    const i64 size = problem.size, state = problem.batch * size;
    i64 sample = first / sweep->row_vectors, at = first % sweep->row_vectors * LANES;
    for (i64 task = first; task < end; task++, at += LANES) {
        if (at >= size) at = 0, sample++;
        const i64 in_step = sample * size + at, in_history = sweep->step * state + in_step;
        const i64 in_shares = sample * problem.gates * size + at;
        const Unit unit = {(float *const *)sweep->call->tensors,
                           sweep->shares + in_shares,
                           size,
                           size - at,
                           in_step,
                           in_history,
                           in_history + state,
                           sweep->step * problem.gates * state + in_shares};
        if (problem.backward) {
            const Vector of_hidden = add(get(&unit, OF_HIDDEN, in_step), get(&unit, OF_OUTPUT, in_history));
            if (problem.gates == LSTM_GATES) lstm_backward(&unit, of_hidden);
            else gru_backward(&unit, of_hidden);
        } else if (problem.gates == LSTM_GATES) lstm_forward(&unit);
        else gru_forward(&unit);
    }
}

static void multiply_step(const void *context, i64 first, i64 end, i64 share) {
    const Sweep *sweep = context;
    for (i64 thread = first; thread < end; thread++)
        multiply_share(&sweep->product, sweep->factors, thread, sweep->threads,
                       sweep->call->workspace + share * PRODUCT_WORKSPACE_BYTES);
}

KERNEL(recur)(const Recurrence *problem, const Call *call) {
    const i64 batch = problem->batch, size = problem->size, width = problem->gates * size;
    /* The threads are woken at every step, and pass the state to one another, so that takes more work to
     * repay. */
    Sweep sweep = {problem, call, .threads = threads_for((batch + 4.0) * width * size / 8, call),
                   .row_vectors = ceil_divide(size, LANES)};
    const i64 unit_threads = threads_for(16.0 * batch * size, call), units = batch * sweep.row_vectors;
    i64 bytes = sweep.threads * PRODUCT_WORKSPACE_BYTES;
    const i64 shares_at = reserve(&bytes, batch * width * sizeof(float));
    if (bytes > call->workspace_bytes) return bytes;
    sweep.shares = (float *)(call->workspace + shares_at);
    sweep.factors[RIGHT] = call->tensors[WEIGHT];
    if (problem->backward) {
        sweep.product =
            (Product){1, batch, size, width, .strides = {{0, width, 1}, {0, size, 1}, {0, size, 1}}};
        sweep.product.epilogue.combination = problem->gates == LSTM_GATES ? ALONE : ADD_AFTER;
        sweep.factors[RESULT] = sweep.factors[OTHER] = call->tensors[OF_HIDDEN];
        for (sweep.step = problem->steps - 1; sweep.step >= 0; sweep.step--) {
            run_tasks(update_units, &sweep, units, unit_threads);
            sweep.factors[LEFT] = (float *)call->tensors[OF_SHARES] + sweep.step * batch * width;
            run_tasks(multiply_step, &sweep, sweep.threads, sweep.threads);
        }
    } else {
        sweep.product = (Product){1, batch, width, size,
                                  .strides = {{0, size, 1}, {0, 1, size}, {0, width, 1}, {0, 0, 1}}};
        sweep.factors[RESULT] = sweep.shares, sweep.factors[ADDEND] = call->tensors[BIAS];
        for (; sweep.step < problem->steps; sweep.step++) {
            sweep.factors[LEFT] = (float *)call->tensors[HIDDEN] + sweep.step * batch * size;
            run_tasks(multiply_step, &sweep, sweep.threads, sweep.threads);
            run_tasks(update_units, &sweep, units, unit_threads);
        }
    }
    return 0;
}
