/* The inner loop of the planar convolution: each weight, times a plane at that weight's offset. */
#pragma once

#include "convolution/planar_copies.h"

/* A few planes of the target, from some channels of the source. */
typedef struct {
    const float *source, *filters, *biases; /* Without biases it adds to the sums. */
    const i64 *offsets;
    float *sums;
    Upcoming *to_read, *to_write;
    i64 depth, filter_stride, bias_stride, sums_stride, length;
} Correlation;

INLINE void correlate_chunk(const Correlation *work, i64 at, const int rows, const int vectors) {
    /* Whichever factor has fewer vectors waits in registers. */
    const bool holds_weights = rows <= vectors;
    const int held_count = holds_weights ? rows : vectors, other_count = holds_weights ? vectors : rows;
    Vector sums[PLANAR_ROWS][8], held[PLANAR_ROWS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = broadcast(0);
    for (i64 d = 0; d < work->depth; d++) {
        const float *from = work->source + at + work->offsets[d], *weights = work->filters + d;
        UNROLL
        for (int i = 0; i < held_count; i++)
            held[i] = holds_weights ? broadcast(weights[i * work->filter_stride]) : load(from + i * LANES);
        UNROLL
        for (int j = 0; j < other_count; j++) {
            Vector other =
                holds_weights ? load(from + j * LANES) : broadcast(weights[j * work->filter_stride]);
            KEEP_IN_REGISTER(other);
            UNROLL
            for (int i = 0; i < held_count; i++) {
                Vector *sum = holds_weights ? &sums[i][j] : &sums[j][i];
                *sum = accumulate(*sum, held[i], other);
            }
        }
    }
    UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        const int r = i / vectors, v = i % vectors;
        float *to = work->sums + r * work->sums_stride + at + v * LANES;
        store(to, add(sums[r][v], work->biases ? broadcast(work->biases[r * work->bias_stride]) : load(to)));
    }
}

INLINE void correlate_rows(const Correlation *given, const int rows) {
    const Correlation work = *given;
    const int vectors = PLANAR_VECTORS(rows), half = (vectors + 1) / 2;
    i64 at = 0;
    for (; work.length - at > half * LANES; at += vectors * LANES) {
        request_some(work.to_read), request_some(work.to_write);
        correlate_chunk(&work, at, rows, vectors);
    }
    if (at < work.length) correlate_chunk(&work, at, rows, half);
}

OUTLINE void correlate(const Correlation *work, i64 rows) {
    switch (rows) {
    case 1: correlate_rows(work, 1); break;
    case 2: correlate_rows(work, 2); break;
    case 3: correlate_rows(work, 3); break;
    default: correlate_rows(work, PLANAR_ROWS);
    }
}
