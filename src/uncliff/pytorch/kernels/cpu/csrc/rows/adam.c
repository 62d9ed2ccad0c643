/* Adam's update of one dense tensor in half precision, in one pass.
 *
 * It rounds wherever PyTorch's loop of operators stores a tensor. PyTorch's own fused kernel does not, and so
 * takes other steps once the small squares of the gradients underflow. */
#include "threads.h"
#include "vectors/rounding.h"

SHARED(Adam, {
    i64 dtype, count;
    double decay, first_weight, second_beta, second_weight, correction, epsilon, step;
});

enum { PARAMETER, GRADIENT, FIRST_MOMENT, SECOND_MOMENT };

#define TASK_ELEMENTS 256

typedef struct {
    const Adam *problem;
    void *const *tensors;
} AdamJob;

INLINE void update(const AdamJob *job, i64 first, i64 count, const i64 dtype) {
    const Adam *adam = job->problem;
    const Vector decay = broadcast((float)adam->decay), step = broadcast((float)adam->step);
    const Vector second_beta = broadcast((float)adam->second_beta);
    const Vector second_weight = broadcast((float)adam->second_weight);
    const Vector correction = broadcast((float)adam->correction);
    const Vector epsilon = rounded(broadcast((float)adam->epsilon), dtype);
    /* `lerp` starts from the nearer end. */
    const bool from_gradient = (float)adam->first_weight >= 0.5f;
    const Vector first_weight = broadcast((float)adam->first_weight - from_gradient);
    char *at[4];
    UP_TO_FOUR(i, 4, at[i] = element(job->tensors[i], dtype, first));
    /* One loop would be a chain of roundings too long for the processor to overlap with the next. */
    Vector changes[TASK_ELEMENTS / LANES], roots[TASK_ELEMENTS / LANES];
    for (i64 i = 0; i * LANES < count; i++) {
        const i64 lanes = count - i * LANES, byte = i * LANES * item_bytes(dtype);
        const Vector gradient = load_some(at[GRADIENT] + byte, dtype, lanes);
        const Vector old = load_some(at[FIRST_MOMENT] + byte, dtype, lanes);
        const Vector mean =
            multiply_add(first_weight, subtract(gradient, old), from_gradient ? gradient : old);
        const Vector kept =
            rounded(multiply(load_some(at[SECOND_MOMENT] + byte, dtype, lanes), second_beta), dtype);
        const Vector square = multiply_add(multiply(second_weight, gradient), gradient, kept);
        store_some(at[FIRST_MOMENT] + byte, dtype, lanes, mean);
        store_some(at[SECOND_MOMENT] + byte, dtype, lanes, square);
        changes[i] = multiply(step, rounded(mean, dtype)), roots[i] = rounded(square, dtype);
    }
    for (i64 i = 0; i * LANES < count; i++)
        roots[i] = divide(rounded(square_root(roots[i]), dtype), correction);
    for (i64 i = 0; i * LANES < count; i++) roots[i] = rounded(add(rounded(roots[i], dtype), epsilon), dtype);
    for (i64 i = 0; i * LANES < count; i++) {
        char *parameter = element(at[PARAMETER], dtype, i * LANES);
        const Vector decayed =
            rounded(multiply(load_some(parameter, dtype, count - i * LANES), decay), dtype);
        store_some(parameter, dtype, count - i * LANES, add(decayed, divide(changes[i], roots[i])));
    }
}

static void update_elements(const void *context, i64 first, i64 end, i64 share) {
    (void)share;
    const AdamJob *job = context;
    for (i64 at = first * TASK_ELEMENTS; at < end * TASK_ELEMENTS; at += TASK_ELEMENTS) {
        const i64 count = lesser(TASK_ELEMENTS, job->problem->count - at);
        if (job->problem->dtype == FLOAT16) update(job, at, count, FLOAT16);
        else update(job, at, count, BFLOAT16);
    }
}

KERNEL(adam)(const Adam *problem, const Call *call) {
    run_tasks(update_elements, &(AdamJob){problem, call->tensors}, ceil_divide(problem->count, TASK_ELEMENTS),
              threads_for(16.0 * problem->count, call));
    return 0;
}
