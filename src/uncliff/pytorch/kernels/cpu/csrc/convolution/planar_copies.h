/* Copies between a tensor's channels and the planes of a planar tile. */
#pragma once

#include "convolution/planar_tiles.h"

/* Some channels of a visit, on one side. */
typedef struct {
    const PlanarSide *side;
    const Overlap *overlap;
    i64 offset, count, dtype;
} Channels;

INLINE Channels channels_of(const PlanarTiling *tiling, const PlanarSide *side, const Visit *visit, i64 first,
                            i64 count) {
    const Overlap *overlap = side == &tiling->source ? &visit->source : &visit->target;
    const i64 channel = visit->group * side->channels + first;
    const i64 offset = visit->sample * side->strides[0] + channel * side->strides[1] + overlap->offset;
    return (Channels){side, overlap, offset, lesser(count, side->channels - first), tiling->layer->dtype};
}

/* Copies write only the overlap, so planes are cleared whenever its shape changes. */
INLINE void clear_if_reshaped(float *planes, i64 floats, Overlap *last, const Overlap *next) {
    if (memcmp(last->skipped, next->skipped, sizeof last->skipped) ||
        memcmp(last->size, next->size, sizeof last->size))
        memset(planes, 0, floats * sizeof(float));
    *last = *next;
}

static const Overlap NO_OVERLAP_YET = {.size = {-1, -1}};

/* Rows are copied in order, since each writes zeros up to a vector past its end. */
INLINE void read_line(float *to, const char *from, i64 count, const i64 dtype) {
    i64 x = 0;
    for (; x + LANES <= count; x += LANES) store(to + x, load_as(element(from, dtype, x), dtype));
    if (x < count) store(to + x, load_first(element(from, dtype, x), dtype, count - x));
}

INLINE void write_line(char *to, const float *from, i64 count, const i64 dtype) {
    if (count < LANES) store_first(to, dtype, count, load(from));
    for (i64 x = 0; x + LANES < count; x += LANES) store_as(element(to, dtype, x), dtype, load(from + x));
    if (count >= LANES) store_as(element(to, dtype, count - LANES), dtype, load(from + count - LANES));
}

INLINE void read_alternating(float *evens, float *odds, const char *from, i64 count, const i64 dtype) {
    for (i64 x = 0; x < count; x += 2 * LANES) {
        Vector v[2] = {load_some(element(from, dtype, x), dtype, count - x), broadcast(0)};
        if (x + LANES < count) v[1] = load_some(element(from, dtype, x + LANES), dtype, count - x - LANES);
        deinterleave(v);
        store(evens + x / 2, v[0]), store(odds + x / 2, v[1]);
    }
}

INLINE void write_alternating(char *to, const float *evens, const float *odds, i64 count, const i64 dtype) {
    for (i64 x = 0; x < count; x += 2 * LANES) {
        Vector v[2] = {load(evens + x / 2), load(odds + x / 2)};
        interleave(v);
        store_some(element(to, dtype, x), dtype, count - x, v[0]);
        if (x + LANES < count) store_some(element(to, dtype, x + LANES), dtype, count - x - LANES, v[1]);
    }
}

/* The planes of one channel's phases, and a line that serves strides above two. */
typedef struct {
    float *planes, *line;
    i64 plane, pitch;
} Phases;

/* Each round of interleaving the first half with the second rotates the bits of an element's index by one. */
INLINE void interleave_phases(float *to, const float *from, i64 plane, i64 columns, const int step) {
    for (i64 x = 0; x < columns; x += LANES, to += step * LANES) {
        Vector v[8], next[8];
        UNROLL
        for (int i = 0; i < step; i++) v[i] = load(from + i * plane + x);
        UNROLL
        for (int round = 1; round < step; round *= 2) {
            UNROLL
            for (int i = 0; i < step; i += 2)
                next[i] = v[i / 2], next[i + 1] = v[(i + step) / 2], interleave(next + i);
            UNROLL
            for (int i = 0; i < step; i++) v[i] = next[i];
        }
        UNROLL
        for (int i = 0; i < step; i++) store(to + i * LANES, v[i]);
    }
}

INLINE void move_line(Phases phases, float *row, char *elements, i64 count, i64 step, i64 skipped,
                      const bool reads, const i64 dtype) {
    if (step == 1) {
        if (reads) read_line(row + skipped, elements, count, dtype);
        else write_line(elements, row + skipped, count, dtype);
    } else if (step == 2) {
        float *evens = row + (skipped & 1) * phases.plane + (skipped >> 1);
        float *odds = row + (~skipped & 1) * phases.plane + ((skipped + 1) >> 1);
        if (reads) read_alternating(evens, odds, elements, count, dtype);
        else write_alternating(elements, evens, odds, count, dtype);
    } else if (!reads && (step == 4 || step == 8)) {
        /* Whole positions go to the line, which so begins with the `skipped` elements of the first. */
        const i64 lead = skipped % step, columns = ceil_divide(lead + count, step);
        if (step == 4) interleave_phases(phases.line, row + skipped / 4, phases.plane, columns, 4);
        else interleave_phases(phases.line, row + skipped / 8, phases.plane, columns, 8);
        write_line(elements, phases.line + lead, count, dtype);
    } else {
        if (reads) read_line(phases.line, elements, count, dtype);
        for (i64 first = 0, phase = skipped % step, column = skipped / step; first < step; first++) {
            float *at = row + phase * phases.plane + column;
            for (i64 x = first; x < count; x += step, at++) {
                if (reads) *at = phases.line[x];
                else phases.line[x] = *at;
            }
            if (++phase == step) phase = 0, column++;
        }
        if (!reads) write_line(elements, phases.line, count, dtype);
    }
}

INLINE void move_lines(Phases phases, const Channels *channels, const i64 step, const bool reads,
                       const i64 dtype) {
    const PlanarSide *side = channels->side;
    const Overlap overlap = *channels->overlap;
    const i64 row_step = side->step[0], row_bytes = side->strides[3] * item_bytes(dtype);
    const i64 first_row = floor_divide(overlap.skipped[0], row_step);
    for (i64 c = 0; c < channels->count; c++, phases.planes += side->phases * phases.plane) {
        char *elements = element(side->base, dtype, channels->offset + c * side->strides[1]);
        i64 row = first_row, phase = overlap.skipped[0] - row * row_step;
        for (i64 y = 0; y < overlap.size[0]; y++, elements += row_bytes) {
            move_line(phases, phases.planes + phase * step * phases.plane + row * phases.pitch, elements,
                      overlap.size[1], step, overlap.skipped[1], reads, dtype);
            if (++phase == row_step) phase = 0, row++;
        }
    }
}

INLINE void move_channels_as(Phases phases, const Channels *channels, const bool reads, const i64 dtype) {
    const i64 step = channels->side->step[1];
    if (step == 1) move_lines(phases, channels, 1, reads, dtype);
    else if (step == 2) move_lines(phases, channels, 2, reads, dtype);
    else move_lines(phases, channels, step, reads, dtype);
}

INLINE void move_channels(Phases phases, const Channels *channels, const bool reads) {
    if (channels->overlap->size[1] == 0) return;
    if (channels->dtype == FLOAT32) move_channels_as(phases, channels, reads, FLOAT32);
    else if (channels->dtype == FLOAT16) move_channels_as(phases, channels, reads, FLOAT16);
    else move_channels_as(phases, channels, reads, BFLOAT16);
}

OUTLINE void read_channels(const Phases *to, const Channels *from) { move_channels(*to, from, true); }
OUTLINE void write_channels(const Channels *to, const Phases *from) { move_channels(*from, to, false); }

/* Memory to request while the arithmetic goes on: the same span in each of some channels. */
typedef struct {
    const char *base;
    i64 channels, channel_bytes, span_bytes, bursts, done_bytes;
} Upcoming;

INLINE Upcoming upcoming(Channels channels) {
    const i64 *size = channels.overlap->size, *strides = channels.side->strides,
              bytes = item_bytes(channels.dtype);
    return (Upcoming){element(channels.side->base, channels.dtype, channels.offset), channels.count,
                      strides[1] * bytes, ((size[0] - 1) * strides[3] + size[1]) * bytes, 4};
}

INLINE void request_some(Upcoming *next) {
    for (int burst = 0; burst < next->bursts && next->channels > 0; burst++) {
        UNROLL
        for (int line = 0; line < 4; line++) PREFETCH_FAR(next->base + next->done_bytes + line * CACHE_LINE);
        next->done_bytes += 4 * CACHE_LINE;
        if (next->done_bytes < next->span_bytes) continue;
        next->base += next->channel_bytes, next->channels--, next->done_bytes = 0;
    }
}
