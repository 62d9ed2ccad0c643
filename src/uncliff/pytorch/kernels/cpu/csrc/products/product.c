/* Chooses how to compute a product of plain strided matrices. */
#include "products/product.h"

#include "products/contraction.h"
#include "threads.h"

enum { ALONG_BATCH, ALONG_ROWS, ALONG_COLUMNS };

/* The transpose of a product is the product of the transposes, exchanged. */
static Product transposed(const Product *product) {
    Product other = *product;
    other.rows = product->columns, other.columns = product->rows;
    for (int tensor = LEFT; tensor <= ADDEND; tensor++) {
        const int from = tensor > RIGHT ? tensor : RIGHT - tensor;
        other.dtypes[tensor] = product->dtypes[from];
        other.strides[tensor][ALONG_BATCH] = product->strides[from][ALONG_BATCH];
        other.strides[tensor][ALONG_ROWS] = product->strides[from][ALONG_COLUMNS];
        other.strides[tensor][ALONG_COLUMNS] = product->strides[from][ALONG_ROWS];
    }
    return other;
}

static Index one_axis(i64 size, i64 left, i64 right, i64 result, i64 addend) {
    return (Index){1, {size}, {{left}, {right}, {result}, {addend}}};
}

static Contraction as_contraction(const Product *product) {
    const i64 *left = product->strides[LEFT], *right = product->strides[RIGHT];
    const i64 *result = product->strides[RESULT], *addend = product->strides[ADDEND];
    Contraction problem = {.batch = one_axis(product->batch, left[0], right[0], result[0], addend[0]),
                           .rows = one_axis(product->rows, left[1], 0, result[1], addend[1]),
                           .columns = one_axis(product->columns, 0, right[2], result[2], addend[2]),
                           .depth = one_axis(product->depth, left[2], right[1], 0, 0),
                           .epilogue = product->epilogue};
    memcpy(problem.dtypes, product->dtypes, sizeof problem.dtypes);
    return problem;
}

/* Makes the contraction, with the factors exchanged if that is cheaper. */
static Contraction cheaper_contraction(const Product *product, void *const *given, void **tensors) {
    const Product exchanged = transposed(product);
    const Contraction as_given = as_contraction(product), other = as_contraction(&exchanged);
    memcpy(tensors, given, PRODUCT_TENSORS * sizeof *tensors);
    if (contraction_cycles(&other) >= contraction_cycles(&as_given)) return as_given;
    tensors[LEFT] = given[RIGHT], tensors[RIGHT] = given[LEFT];
    return other;
}

void multiply_share(const Product *product, void *const *tensors, i64 thread, i64 threads, char *workspace) {
    if (!product->batch || !product->rows || !product->columns) return;
    if (product->arithmetic && has_arithmetic(product)) {
        const Contraction problem = as_contraction(product);
        const Ending ending =
            ending_of(product->epilogue, tensors[RESULT], tensors[OTHER], tensors[UNACTIVATED]);
        multiply_bfloat16(&(Work){&problem, tensors, ending, .threads = threads}, product->arithmetic, thread,
                          workspace);
    } else {
        void *arranged[PRODUCT_TENSORS];
        const Contraction problem = cheaper_contraction(product, tensors, arranged);
        contract_share(&problem, arranged, thread, threads, workspace);
    }
}

/* Such as a narrow layer's weight gradient, whose result is too small to share out well. */
static bool is_mostly_depth(const Product *product, i64 threads) {
    const double results = (double)product->batch * product->rows * product->columns;
    return !product->arithmetic && product->depth >= 2048 && results <= 4096.0 * threads;
}

typedef struct {
    const Product *products;
    const Call *call;
    i64 count, threads;
} Series;

static void multiply_shares(const void *context, i64 first, i64 end, i64 share) {
    const Series *series = context;
    for (i64 thread = first; thread < end; thread++)
        for (i64 i = 0; i < series->count; i++)
            multiply_share(series->products + i, series->call->tensors + i * PRODUCT_TENSORS, thread,
                           series->threads, series->call->workspace + share * PRODUCT_WORKSPACE_BYTES);
}

/* A series of one, in the form that the kernel takes. */
SHARED(OneProduct, {
    i64 count;
    Product product;
});

/* Takes a count and that many products, each with its own PRODUCT_TENSORS in the call. */
KERNEL(multiply)(const i64 *count, const Call *call) {
    Series series = {(const Product *)(count + 1), call, *count};
    double work = 0;
    for (const Product *each = series.products; each < series.products + *count; each++)
        work += (double)each->batch * (each->rows + 4) * each->columns * (each->depth + 4);
    series.threads = threads_for(work, call);
    if (*count == 1 && is_mostly_depth(series.products, series.threads)) {
        void *arranged[PRODUCT_TENSORS];
        const Contraction problem = cheaper_contraction(series.products, call->tensors, arranged);
        return contract_all(&problem, arranged, NULL, call);
    }
    if (series.threads * PRODUCT_WORKSPACE_BYTES > call->workspace_bytes)
        return series.threads * PRODUCT_WORKSPACE_BYTES;
    run_tasks(multiply_shares, &series, series.threads, series.threads);
    return 0;
}
