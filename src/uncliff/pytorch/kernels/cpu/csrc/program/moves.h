/* Moves a loop's blocks between tensors and rows of float32. */
#pragma once

#include "program/loop.h"
#include "vectors/blocks.h"

#define MAX_TILE_ROWS 128
#define TRANSPOSED_COLUMNS 64
#define STAGED_HALVES 256 /* Scattered ones are brought together, and then converted as vectors. */

/* Part of a block's values. A `step` of 0 means one vector for a whole row, and a `stride` of 0 one row for
 * all of them. */
typedef struct {
    float *at;
    i64 stride, step;
} Value;

/* Where a block lies in one tensor. Its columns have `rank` axes. */
typedef struct {
    char *base;
    i64 dtype, rows, row_stride, rank;
    const i64 *sizes, *strides;
} Place;

#define LOAD_EACH(type)                                                                                      \
    for (i64 i = 0; i < count; i++) to[i] = (float)((const type *)from)[i * stride]

/* Runs a statement in which `dtype` is a constant. */
#define WITH_DTYPE(given, ...)                                                                               \
    switch (given) {                                                                                         \
        CASE_OF_DTYPE(FLOAT32, __VA_ARGS__)                                                                  \
        CASE_OF_DTYPE(FLOAT16, __VA_ARGS__) CASE_OF_DTYPE(BFLOAT16, __VA_ARGS__)                             \
    }
#define CASE_OF_DTYPE(constant, ...)                                                                         \
    case constant: {                                                                                         \
        const i64 dtype = constant;                                                                          \
        __VA_ARGS__;                                                                                         \
    } break;

INLINE void load_floats(float *to, const char *from, i64 count, const i64 dtype) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load_as(element(from, dtype, i), dtype));
    if (i < count) store(to + i, load_first(element(from, dtype, i), dtype, count - i));
}

static void load_truths(float *restrict to, const uint8_t *restrict from, i64 count) {
    i64 i = 0;
    for (; i + 32 <= count; i += 32)
        for (int lane = 0; lane < 32; lane++) to[i + lane] = (float)(int32_t)(from[i + lane] != 0);
    for (; i < count; i++) to[i] = from[i] != 0;
}

static void store_truths(uint8_t *restrict to, const float *restrict from, i64 count) {
    i64 i = 0;
    for (; i + 32 <= count; i += 32)
        for (int lane = 0; lane < 32; lane++) to[i + lane] = from[i + lane] != 0;
    for (; i < count; i++) to[i] = from[i] != 0;
}

/* It may write up to a vector past the run. */
static void load_run(float *to, const char *from, i64 dtype, i64 stride, i64 count) {
    if (stride == 0 && count > 1) {
        load_run(to, from, dtype, 1, 1);
        const Vector all = broadcast(to[0]);
        for (i64 i = 0; i < count; i += LANES) store(to + i, all);
    } else if (stride == 1 && dtype == FLOAT32) load_floats(to, from, count, FLOAT32);
    else if (stride == 1 && dtype == BFLOAT16) load_floats(to, from, count, BFLOAT16);
    else if (stride == 1 && dtype == FLOAT16) load_floats(to, from, count, FLOAT16);
    else if (stride == 1 && dtype == BOOLEAN) load_truths(to, (const uint8_t *)from, count);
    else if (dtype == FLOAT32) LOAD_EACH(float);
    else if (dtype == INT32) LOAD_EACH(int32_t);
    else if (dtype == INT64) LOAD_EACH(i64);
    else if (dtype == FLOAT64) LOAD_EACH(double);
    else if (dtype == BOOLEAN) LOAD_EACH(bool);
    else
        for (i64 done = 0; done < count; done += STAGED_HALVES) {
            uint16_t halves[STAGED_HALVES];
            const i64 some = lesser(STAGED_HALVES, count - done);
            for (i64 i = 0; i < some; i++) halves[i] = ((const uint16_t *)from)[(done + i) * stride];
            load_run(to + done, (const char *)halves, dtype, 1, some);
        }
}

INLINE void store_floats(char *to, const float *from, i64 step, i64 count, const i64 dtype) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES, from += step) store_as(element(to, dtype, i), dtype, load(from));
    if (i < count) store_first(element(to, dtype, i), dtype, count - i, load(from));
}

static void store_run(char *to, i64 dtype, i64 stride, const float *from, i64 step, i64 count) {
    if (stride == 0) count = lesser(count, 1);
    if (stride == 1 && dtype == FLOAT32) store_floats(to, from, step, count, FLOAT32);
    else if (stride == 1 && dtype == BFLOAT16) store_floats(to, from, step, count, BFLOAT16);
    else if (stride == 1 && dtype == FLOAT16) store_floats(to, from, step, count, FLOAT16);
    else if (stride == 1 && step) store_truths((uint8_t *)to, from, count);
    else if (dtype == FLOAT32)
        for (i64 i = 0; i < count; i++) ((float *)to)[i * stride] = from[step ? i : 0];
    else if (dtype == BOOLEAN)
        for (i64 i = 0; i < count; i++) to[i * stride] = from[step ? i : 0] != 0;
    else
        for (i64 done = 0; done < count; done += STAGED_HALVES) {
            uint16_t halves[STAGED_HALVES];
            const i64 some = lesser(STAGED_HALVES, count - done);
            store_run((char *)halves, dtype, 1, from + (step ? done : 0), step, some);
            for (i64 i = 0; i < some; i++) ((uint16_t *)to)[(done + i) * stride] = halves[i];
        }
}

/* The offset of a run of the last axis of columns, given its number. */
INLINE i64 run_offset(const Place *place, i64 run) {
    i64 offset = 0;
    for (i64 axis = place->rank - 2; axis > 0; axis--) {
        const i64 outer = quotient(run, place->sizes[axis]);
        offset += (run - outer * place->sizes[axis]) * place->strides[axis];
        run = outer;
    }
    return offset + run * place->strides[0];
}

static bool varies_by_column(const Place *place) {
    for (i64 axis = 0; axis < place->rank; axis++)
        if (place->strides[axis]) return true;
    return false;
}

static bool is_transposed(const Place *place) {
    return place->row_stride == 1 && place->rows > 2 && place->rank == 1 && place->strides[0] > 1 &&
           place->dtype <= BFLOAT16;
}

static void move_transposed(const Place *place, Value value, bool stores) {
    Step rows[MAX_TILE_ROWS], columns[TRANSPOSED_COLUMNS];
    even_steps(rows, place->rows, 1);
    even_steps(columns, TRANSPOSED_COLUMNS, place->strides[0]);
    for (i64 c = 0; c < place->sizes[0]; c += TRANSPOSED_COLUMNS) {
        const Block block = {element(place->base, place->dtype, c * place->strides[0]),
                             place->dtype,
                             rows,
                             columns,
                             place->rows,
                             lesser(TRANSPOSED_COLUMNS, place->sizes[0] - c)};
        if (stores) scatter(&block, value.at + c, value.stride);
        else gather(value.at + c, value.stride, &block);
    }
}

/* Whether vectors can be read from the tensor, and written to it, as they are. */
static bool is_direct(const Place *place, i64 columns) {
    const bool in_a_row = place->rank == 1 && place->strides[0] == 1;
    return place->dtype == FLOAT32 && in_a_row && columns && columns % LANES == 0;
}

static Value load_block(const Place *place, float *slot, i64 columns, i64 width) {
    if (is_direct(place, columns)) return (Value){(float *)place->base, place->row_stride, LANES};
    const i64 rows = place->row_stride ? place->rows : 1, bytes = bytes_of(place->dtype);
    if (!varies_by_column(place)) {
        float values[MAX_TILE_ROWS + LANES];
        load_run(values, place->base, place->dtype, rows > 1 ? place->row_stride : 1, rows);
        for (i64 r = 0; r < rows; r++) store(slot + r * LANES, broadcast(values[r]));
        return (Value){slot, place->row_stride ? LANES : 0, 0};
    }
    const Value value = {slot, place->row_stride ? width : 0, LANES};
    if (is_transposed(place)) {
        move_transposed(place, value, false);
        return value;
    }
    const i64 length = place->sizes[place->rank - 1], stride = place->strides[place->rank - 1];
    if (place->rank == 1 && stride == 1 && place->dtype <= BFLOAT16) {
        WITH_DTYPE(place->dtype,
                   for (i64 r = 0; r < rows; r++) load_floats(
                       slot + r * width, element(place->base, dtype, r * place->row_stride), columns, dtype));
        return value;
    }
    for (i64 r = 0; r < rows; r++, slot += width) {
        /* Stale bits in the padding could be subnormal, which is slow. */
        if (columns < width) store(slot + width - LANES, broadcast(0));
        for (i64 run = 0, c = 0; c < columns; run++, c += length)
            load_run(slot + c, place->base + (r * place->row_stride + run_offset(place, run)) * bytes,
                     place->dtype, stride, length);
    }
    return value;
}

static void store_block(const Place *place, Value value, i64 columns) {
    if ((char *)value.at == place->base) return;
    if (is_transposed(place) && value.step) {
        move_transposed(place, value, true);
        return;
    }
    if (place->rank == 1 && place->strides[0] == 1 && place->dtype <= BFLOAT16) {
        WITH_DTYPE(place->dtype, for (i64 r = 0; r < place->rows; r++)
                                     store_floats(element(place->base, dtype, r * place->row_stride),
                                                  value.at + r * value.stride, value.step, columns, dtype));
        return;
    }
    const bool varies = varies_by_column(place);
    const i64 length = varies ? place->sizes[place->rank - 1] : 1, bytes = bytes_of(place->dtype);
    for (i64 r = 0; r < place->rows; r++)
        for (i64 run = 0, c = 0; c < (varies ? columns : 1); run++, c += length)
            store_run(place->base + (r * place->row_stride + run_offset(place, run)) * bytes, place->dtype,
                      place->strides[place->rank - 1], value.at + r * value.stride + (value.step ? c : 0),
                      value.step, length);
}
