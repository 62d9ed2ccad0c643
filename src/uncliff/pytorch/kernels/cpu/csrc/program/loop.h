/* A fused loop: element-wise instructions and reductions over one set of axes. */
#pragma once

#include "vectors/vectors.h"

#define MAX_LOOP_AXES 6
#define MAX_INSTRUCTIONS 160

enum { BOOLEAN = BFLOAT16 + 1, INT32, INT64, FLOAT64 }; /* The last three are only loaded. */

/* An instruction takes the values of up to three earlier ones. Comparisons give 0 or 1. BOUNDED takes
 * each row's sum of squared deviations and its mean. It gives the sum, or gives up if they near overflow. */
#define OPERATIONS                                                                                           \
    LOAD, STORE, COPY, CONSTANT, INTEGER, ROW_SUM, ROW_MAX, COLUMN_SUM, ADD, SUBTRACT, MULTIPLY, DIVIDE,     \
        MAXIMUM, MINIMUM, GREATER, AT_LEAST, EQUAL, WHERE, ABSOLUTE, FLOOR, SQRT, EXP, EXPM1, LOG, LOG1P,    \
        SIN, COS, TANH, SIGMOID, ERF, NORMAL, GELU_SLOPE, TO_FLOAT16, TO_BFLOAT16, BOUNDED
enum { OPERATIONS };
#define EXPANDED_TEXT(...) AS_TEXT(__VA_ARGS__)
EXPORT ONE_COPY const char uncliff_loop_operations[] = EXPANDED_TEXT(OPERATIONS);

/* The axes before `split` number the rows, and the others the columns. A block has neighbouring rows along
 * `tile_axis`, and either whole rows, as ROW_SUM and ROW_MAX need, or a part of the one axis of columns.
 * A Loop is followed by a Layout for each of the call's tensors, and then by its instructions. */
SHARED(Loop, { i64 rank, split, tile_axis, whole_rows, tensors, instructions, slots, sizes[MAX_LOOP_AXES]; });

SHARED(Layout, { i64 dtype, strides[MAX_LOOP_AXES]; });

/* `tensor` is what is loaded, stored or summed into. For arithmetic it is where the value is stored later,
 * or -1. COPY reads the tensor `inputs[0]`. `number` is an INTEGER's value, or a CONSTANT's float32 bits. */
SHARED(Instruction, { i64 operation, slot, inputs[3], tensor, number; });

static inline i64 bytes_of(i64 dtype) {
    return dtype == BOOLEAN ? 1 : dtype >= INT64 ? 8 : dtype == INT32 ? 4 : item_bytes(dtype);
}
