/* Turns the points of a sampling grid into the positions that each reads, and their weights. */
#pragma once

#include "vectors/vectors.h"

enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };

/* Sizes are in the order of a point's coordinates, the innermost axis first. Positions are counted in
 * float32, so a plane has at most 2^24 of them. */
SHARED(Grid, {
    i64 rank, sizes[3], mode, padding, align_corners;
    i64 fused; /* PyTorch rounds a coordinate once, which decides the pixel on a boundary. */
});

#define CHUNK_POINTS 128
#define MOST_CORNERS 16
#define OUTSIDE (-0x1p26f) /* Leaves any position that it is added to below zero. */
#define WHOLE_NUMBERS 0x1.8p23f

/* A corner outside the plane has the position -1. `slopes` are the weights' derivatives. */
typedef struct {
    int32_t positions[MOST_CORNERS][CHUNK_POINTS];
    float weights[MOST_CORNERS][CHUNK_POINTS], slopes[3][MOST_CORNERS][CHUNK_POINTS];
} Corners;

typedef struct {
    Vector value, slope;
} Coordinate;

typedef struct {
    Vector positions[4], weights[4], slopes[4];
} AxisTaps;

INLINE int taps_per_axis(i64 mode) { return mode == NEAREST ? 1 : mode == LINEAR ? 2 : 4; }

INLINE int corner_count(i64 mode, i64 rank) {
    const int taps = taps_per_axis(mode);
    return taps * taps * (rank == 3 ? taps : 1);
}

INLINE Coordinate in_pixels(const Grid *grid, Vector x, float size) {
    const Vector scale = broadcast((grid->align_corners ? size - 1 : size) / 2);
    const float shift = grid->align_corners ? 0 : -0.5f;
    x = add(x, broadcast(1));
    if (!grid->fused) return (Coordinate){add(multiply(x, scale), broadcast(shift)), scale};
#ifdef FOR_PORTABLE
    for (int i = 0; i < LANES; i++) LANE(x, i) = fmaf(LANE(x, i), LANE(scale, i), shift);
    return (Coordinate){x, scale};
#else
    return (Coordinate){multiply_add(x, scale, broadcast(shift)), scale};
#endif
}

/* A coordinate on the border has no slope. */
INLINE Coordinate padded(const Grid *grid, Coordinate x, float size) {
    const Vector zero = broadcast(0), last = broadcast(size - 1);
    if (grid->padding == ZEROS) return x;
    if (grid->padding == REFLECTION && size > 1) {
        const Vector low = broadcast(grid->align_corners ? 0 : -0.5f);
        const Vector period = broadcast(2 * (grid->align_corners ? size - 1 : size));
        const Vector signed_distance = subtract(x.value, low), distance = absolute(signed_distance);
        const Vector forth = subtract(distance, multiply(round_down(divide(distance, period)), period));
        const Vector back = subtract(period, forth);
        x.slope = if_sign_bit(signed_distance, subtract(zero, x.slope), x.slope);
        x.slope = choose(is_greater(forth, back), subtract(zero, x.slope), x.slope);
        x.value = add(minimum(forth, back), low);
    }
    const Mask inside = both(is_greater(x.value, zero), is_greater(last, x.value));
    return (Coordinate){minimum(maximum(x.value, zero), last), choose(inside, x.slope, zero)};
}

/* The cubic weights of the two taps on one side of a point, the nearer at distance t, and their slopes. */
INLINE void cubic_side(AxisTaps *taps, int inner, int outer, Vector t, Vector slope) {
    const Vector rest = subtract(broadcast(1), t), outer_factor = multiply(broadcast(-0.75f), rest);
    taps->weights[inner] =
        multiply_add(multiply(multiply_add(t, broadcast(1.25f), broadcast(-2.25f)), t), t, broadcast(1));
    taps->weights[outer] = multiply(multiply(outer_factor, rest), t);
    taps->slopes[inner] = multiply(multiply(multiply_add(t, broadcast(3.75f), broadcast(-4.5f)), t), slope);
    taps->slopes[outer] =
        multiply(multiply(outer_factor, multiply_add(t, broadcast(-3), broadcast(1))), slope);
}

INLINE AxisTaps axis_taps(const Grid *grid, Coordinate x, float size, float pitch, const int mode) {
    const Vector zero = broadcast(0), one = broadcast(1);
    AxisTaps taps;
    if (mode != CUBIC) x = padded(grid, x, size);
    const Vector below = round_down(x.value), t = subtract(x.value, below);
    if (mode == NEAREST) {
        taps.positions[0] = subtract(add(x.value, broadcast(WHOLE_NUMBERS)), broadcast(WHOLE_NUMBERS));
        taps.weights[0] = one, taps.slopes[0] = zero;
    } else if (mode == LINEAR) {
        taps.positions[0] = below, taps.weights[0] = subtract(one, t),
        taps.slopes[0] = subtract(zero, x.slope);
        taps.positions[1] = add(below, one), taps.weights[1] = t, taps.slopes[1] = x.slope;
    } else {
        cubic_side(&taps, 1, 0, t, x.slope);
        cubic_side(&taps, 2, 3, subtract(one, t), subtract(zero, x.slope));
        for (int i = 0; i < 4; i++)
            taps.positions[i] = padded(grid, (Coordinate){add(below, broadcast(i - 1.0f)), zero}, size).value;
    }
    UNROLL
    for (int i = 0; i < taps_per_axis(mode); i++) {
        const Mask inside =
            both(is_at_least(taps.positions[i], zero), is_greater(broadcast(size), taps.positions[i]));
        taps.positions[i] = choose(inside, multiply(taps.positions[i], broadcast(pitch)), broadcast(OUTSIDE));
    }
    return taps;
}

INLINE void load_points(Vector coordinates[3], const float *points, i64 count, const int rank) {
    if (rank == 2 && count >= LANES) {
        coordinates[0] = load(points), coordinates[1] = load(points + LANES);
        deinterleave(coordinates);
        return;
    }
    UNROLL
    for (int axis = 0; axis < rank; axis++) {
        float lanes[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) lanes[i] = points[lesser(i, count - 1) * rank + axis];
        coordinates[axis] = load(lanes);
    }
}

INLINE bool find_corners_as(Corners *corners, const Grid *grid, const float *points, i64 count,
                            bool with_slopes, const int mode, const int rank) {
    /* Further out, reflection loses whole pixels, and PyTorch's kernels each lose different ones. */
    const Vector furthest = broadcast(grid->padding == REFLECTION ? 0x1p22f : FLT_MAX);
    const int per_axis = taps_per_axis(mode);
    for (i64 at = 0; at < count; at += LANES) {
        Vector coordinates[3];
        AxisTaps axes[3];
        load_points(coordinates, points + at * rank, count - at, rank);
        float pitch = 1;
        UNROLL
        for (int axis = 0; axis < rank; axis++) {
            const float size = (float)grid->sizes[axis];
            const Coordinate x = in_pixels(grid, coordinates[axis], size);
            if (!in_every_lane(is_at_least(furthest, absolute(x.value)))) return false;
            axes[axis] = axis_taps(grid, x, size, pitch, mode);
            pitch *= size;
        }
        UNROLL
        for (int corner = 0; corner < corner_count(mode, rank); corner++) {
            const int x = corner % per_axis, y = corner / per_axis % per_axis,
                      z = corner / per_axis / per_axis;
            const Vector in_depth = rank == 3 ? axes[2].weights[z] : broadcast(1);
            const Vector in_plane = multiply(axes[0].weights[x], axes[1].weights[y]);
            Vector position = add(axes[0].positions[x], axes[1].positions[y]);
            if (rank == 3) position = add(position, axes[2].positions[z]);
            store((float *)corners->positions[corner] + at,
                  floats_to_integers(maximum(position, broadcast(-1))));
            store(corners->weights[corner] + at, rank == 3 ? multiply(in_plane, in_depth) : in_plane);
            if (!with_slopes) continue;
            store(corners->slopes[0][corner] + at,
                  multiply(multiply(axes[0].slopes[x], axes[1].weights[y]), in_depth));
            store(corners->slopes[1][corner] + at,
                  multiply(multiply(axes[0].weights[x], axes[1].slopes[y]), in_depth));
            if (rank == 3) store(corners->slopes[2][corner] + at, multiply(in_plane, axes[2].slopes[z]));
        }
    }
    return true;
}

/* False if a coordinate is not finite, or too large. */
OUTLINE bool find_corners(Corners *corners, const Grid *grid, const float *points, i64 count,
                          bool with_slopes) {
    if (grid->mode == CUBIC) return find_corners_as(corners, grid, points, count, with_slopes, CUBIC, 2);
    if (grid->mode == LINEAR)
        return grid->rank == 2 ? find_corners_as(corners, grid, points, count, with_slopes, LINEAR, 2)
                               : find_corners_as(corners, grid, points, count, with_slopes, LINEAR, 3);
    return grid->rank == 2 ? find_corners_as(corners, grid, points, count, false, NEAREST, 2)
                           : find_corners_as(corners, grid, points, count, false, NEAREST, 3);
}
