/* Tells whether Winograd's rounding is small beside each output's own terms.
 *
 * The transforms mix a whole patch and a whole filter, so an output's rounding error scales with the
 * largest of each, whether or not the output depends on them. Two more products over the channels
 * are taken beside the 36:
 *   OWN_TERMS    least tap x least 3x3 sum in the patch: at most any output's sum of absolute terms;
 *   MIXED_TERMS  (largest tap x largest input) squared: the square of the error's scale. */
#pragma once

#include "convolution/winograd_transforms.h"

enum { OWN_TERMS = POINTS, MIXED_TERMS, GUARDED_POINTS };

/* With these two, the worst error found was about 100 roundings of an output's own terms, and a trained
 * ResNet's layers pass. A flat filter gets no credit beyond the usual, since its errors can add up. */
#define MOST_MIXED_TO_OWN 32.0f
#define MOST_CREDIT 0.125f
/* Magnitudes are raised to a floor and scaled, so that the product of two squares does not underflow. */
#define LEAST_MAGNITUDE 0x1p-51f
#define MAGNITUDE_SCALE 0x1p20f

INLINE Vector squared_magnitude(Vector largest) {
    const Vector raised = multiply(broadcast(MAGNITUDE_SCALE), maximum(broadcast(LEAST_MAGNITUDE), largest));
    return choose(is_equal(largest, broadcast(0)), largest, multiply(raised, raised));
}

INLINE void bound_taps(float *points, i64 point_step, Square taps) {
    Vector least = broadcast(FLT_MAX), largest = broadcast(0);
    UNROLL
    for (int i = 0; i < TAPS * TAPS; i++) {
        const Vector size =
            absolute(load(taps.first + i / TAPS * taps.row_step + i % TAPS * taps.column_step));
        least = minimum(least, size), largest = maximum(largest, size);
    }
    store(points + OWN_TERMS * point_step, minimum(least, scaled(MOST_CREDIT, largest)));
    store(points + MIXED_TERMS * point_step, squared_magnitude(largest));
}

/* Only the patch's first `rows` and `columns` of outputs lie inside the image. */
INLINE void bound_inputs(float *points, i64 point_step, Square inputs, i64 rows, i64 columns) {
    Vector across[PATCH][PATCH_STEP], least = broadcast(FLT_MAX), largest = broadcast(0);
    UNROLL
    for (int row = 0; row < PATCH; row++) {
        Vector v[PATCH];
        UNROLL
        for (int i = 0; i < PATCH; i++)
            v[i] = absolute(load(inputs.first + row * inputs.row_step + i * LANES));
        const Vector left = maximum(v[0], maximum(v[1], v[2])), right = maximum(v[3], maximum(v[4], v[5]));
        largest = maximum(largest, maximum(left, right));
        UNROLL
        for (int i = 0; i < PATCH_STEP; i += 2) {
            const Vector shared = add(v[i + 1], v[i + 2]);
            across[row][i] = add(v[i], shared), across[row][i + 1] = add(shared, v[i + 3]);
        }
        if (row < TAPS - 1 || row - (TAPS - 1) >= rows) continue;
        UNROLL
        for (int i = 0; i < PATCH_STEP; i++)
            if (i < columns)
                least = minimum(least, add(add(across[row - 2][i], across[row - 1][i]), across[row][i]));
    }
    store(points + OWN_TERMS * point_step, columns > 0 ? least : broadcast(0));
    store(points + MIXED_TERMS * point_step, columns > 0 ? squared_magnitude(largest) : broadcast(0));
}

INLINE bool is_bounded(const float *sums, i64 point_step) {
    const Vector mixed = square_root(load(sums + MIXED_TERMS * point_step));
    const Vector needed = scaled(1 / (MOST_MIXED_TO_OWN * MAGNITUDE_SCALE * MAGNITUDE_SCALE), mixed);
    const Mask fine = is_at_least(load(sums + OWN_TERMS * point_step), needed);
    return in_every_lane(fine);
}
