/* Adam's update and the gradients' norm, over lists of dense tensors of one dtype, in one pass each.
 *
 * The update rounds wherever PyTorch's loop of operators stores a tensor. PyTorch's own fused kernel does
 * not, and so takes other steps in half precision once the small squares of the gradients underflow. */
#include "threads.h"
#include "vectors/rounding.h"
#include "vectors/sums.h"

/* A kernel's structure is a TensorList, then each tensor's count of elements, and then its own fields. */
SHARED(TensorList, { i64 dtype, count; });

/* Followed by an AdamStep for each parameter. */
SHARED(Adam, { double decay, first_weight, second_beta, second_weight, epsilon; });
SHARED(AdamStep, { double size, correction; });

enum { PARAMETER, GRADIENT, FIRST_MOMENT, SECOND_MOMENT, ADAM_TENSORS };

#define TASK_ELEMENTS 256
#define BYTES_AHEAD 512

typedef struct ListJob ListJob;

/* Works on some whole tasks of one tensor, though its last may be short. */
typedef void Stretch(const ListJob *job, i64 tensor, i64 first, i64 end, i64 share);

struct ListJob {
    const TensorList *list;
    const i64 *sizes;
    const Call *call;
    Stretch *stretch;
};

static void run_stretches(const void *context, i64 first, i64 end, i64 share) {
    const ListJob *job = context;
    for (i64 tensor = 0; tensor < job->list->count && end > 0; tensor++) {
        const i64 size = job->sizes[tensor], tasks = ceil_divide(size, TASK_ELEMENTS);
        if (first < tasks)
            job->stretch(job, tensor, greater(first, 0) * TASK_ELEMENTS, lesser(end * TASK_ELEMENTS, size),
                         share);
        first -= tasks, end -= tasks;
    }
}

static void run_list(const TensorList *list, const Call *call, Stretch *stretch) {
    const ListJob job = {list, (const i64 *)(list + 1), call, stretch};
    i64 tasks = 0;
    for (i64 tensor = 0; tensor < list->count; tensor++)
        tasks += ceil_divide(job.sizes[tensor], TASK_ELEMENTS);
    run_tasks(run_stretches, &job, tasks, threads_for(4.0 * TASK_ELEMENTS * tasks, call));
}

/* Half precision goes through each stage `together` elements at a time. One loop would be a chain of
 * roundings too long for the processor to overlap with the next. */
INLINE void update(const ListJob *job, i64 tensor, i64 first, i64 end, const i64 together, const i64 dtype) {
    const Adam *adam = (const Adam *)(job->sizes + job->list->count);
    const AdamStep own = ((const AdamStep *)(adam + 1))[tensor];
    const Vector decay = broadcast((float)adam->decay), step = broadcast((float)own.size);
    const Vector second_beta = broadcast((float)adam->second_beta);
    const Vector second_weight = broadcast((float)adam->second_weight);
    const Vector correction = broadcast((float)own.correction);
    const Vector epsilon = rounded(broadcast((float)adam->epsilon), dtype);
    /* `lerp` starts from the nearer end. */
    const bool from_gradient = (float)adam->first_weight >= 0.5f;
    const Vector first_weight = broadcast((float)adam->first_weight - from_gradient);
    char *at[ADAM_TENSORS];
    UP_TO_FOUR(i, ADAM_TENSORS,
               at[i] = element(job->call->tensors[i * job->list->count + tensor], dtype, first));
    for (; first < end; first += together) {
        const i64 count = end - first,
                  vectors = together == LANES ? 1 : ceil_divide(lesser(together, count), LANES);
        Vector changes[TASK_ELEMENTS / LANES], roots[TASK_ELEMENTS / LANES];
        for (i64 i = 0; i < vectors; i++) {
            const i64 lanes = count - i * LANES, byte = i * LANES * item_bytes(dtype);
            UP_TO_FOUR(each, ADAM_TENSORS, PREFETCH_FAR(at[each] + byte + BYTES_AHEAD));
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
        for (i64 i = 0; i < vectors; i++)
            roots[i] = divide(rounded(square_root(roots[i]), dtype), correction);
        for (i64 i = 0; i < vectors; i++) roots[i] = rounded(add(rounded(roots[i], dtype), epsilon), dtype);
        for (i64 i = 0; i < vectors; i++) {
            char *parameter = element(at[PARAMETER], dtype, i * LANES);
            const Vector decayed =
                rounded(multiply(load_some(parameter, dtype, count - i * LANES), decay), dtype);
            store_some(parameter, dtype, count - i * LANES, add(decayed, divide(changes[i], roots[i])));
        }
        UP_TO_FOUR(i, ADAM_TENSORS, at[i] = element(at[i], dtype, together));
    }
}

static void update_stretch(const ListJob *job, i64 tensor, i64 first, i64 end, i64 share) {
    (void)share;
    if (job->list->dtype == FLOAT32) update(job, tensor, first, end, LANES, FLOAT32);
    else if (job->list->dtype == FLOAT16) update(job, tensor, first, end, TASK_ELEMENTS, FLOAT16);
    else update(job, tensor, first, end, TASK_ELEMENTS, BFLOAT16);
}

/* Takes all the parameters, then all their gradients, and so on. */
KERNEL(adam)(const TensorList *list, const Call *call) {
    run_list(list, call, update_stretch);
    return 0;
}

static void add_squares(const ListJob *job, i64 tensor, i64 first, i64 end, i64 share) {
    double *sum = (double *)job->call->workspace + share;
    *sum = add_span(*sum, element(job->call->tensors[tensor], FLOAT32, first), NULL, end - first, 0, SQUARES,
                    FLOAT32);
}

/* Takes float32 tensors, and then a float32 for the Euclidean norm of all their elements. */
KERNEL(total_norm)(const TensorList *list, const Call *call) {
    const i64 bytes = call->threads * sizeof(double);
    if (bytes > call->workspace_bytes) return bytes;
    const double *sums = memset(call->workspace, 0, bytes);
    run_list(list, call, add_squares);
    double total = 0;
    for (i64 share = 0; share < call->threads; share++) total += sums[share];
    /* On stock too, a sum that float32 cannot hold gives infinity. */
    *(float *)call->tensors[list->count] = total > FLT_MAX ? INFINITY : (float)sqrt(total);
    return 0;
}
