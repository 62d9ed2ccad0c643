/* Matrix products for callers in C, which need no planning in Python and no allocation. */
#pragma once

#include "products/epilogue.h"

/* result = epilogue(left @ right + addend), for each of `batch` matrices.
 *
 * `dtypes` and `strides` are in the order LEFT, RIGHT, RESULT, ADDEND. A tensor's strides are along the
 * batch, its rows and its columns, and are 0 where it is broadcast. Dtypes may be mixed. */
SHARED(Product, {
    i64 batch, rows, columns, depth, dtypes[4], strides[4][3];
    Epilogue epilogue;
    i64 arithmetic;
});

/* The last two are AVX512-BF16 and AMX. A product that they cannot compute here is computed in float32. */
enum { IN_FLOAT32, BY_BFLOAT16_DOTS, BY_TILES };

#define PRODUCT_WORKSPACE_BYTES (3 << 20)

#define has_arithmetic FOR_THIS_SET(uncliff_has_arithmetic)
#define multiply_share FOR_THIS_SET(multiply_share)

/* Tells whether a product would be computed by the bfloat16 instructions that it asks for. */
EXPORT i64 has_arithmetic(const Product *product);

/* Computes the part of a product that falls to one of `threads` callers, and waits for no other.
 *
 * `tensors` has PRODUCT_TENSORS addresses, NULL for an absent one. `workspace` is the caller's own, has
 * PRODUCT_WORKSPACE_BYTES and is aligned to 64. Products that differ only in their addresses, addends and
 * epilogues are divided alike, so one can take another's result as OTHER with no barrier between them. */
void multiply_share(const Product *product, void *const *tensors, i64 thread, i64 threads, char *workspace);
