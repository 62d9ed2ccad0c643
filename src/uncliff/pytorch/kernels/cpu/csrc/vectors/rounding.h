/* The value that a tensor of some dtype would hold. */
#pragma once

#include "vectors/vectors.h"

INLINE Vector rounded(Vector v, const i64 dtype) {
    float narrow[LANES];
    if (dtype == FLOAT32) return v;
    store_as(narrow, dtype, v);
    return load_as(narrow, dtype);
}
