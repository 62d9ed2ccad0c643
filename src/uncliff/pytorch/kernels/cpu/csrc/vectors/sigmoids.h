/* The logistic function and the hyperbolic tangent, on vectors. */
#pragma once

#include "vectors/exponential.h"

INLINE Vector logistic(Vector x) {
    const Vector odds = exponential(subtract(broadcast(0), absolute(x)));
    return divide(if_sign_bit(x, odds, broadcast(1)), add(odds, broadcast(1)));
}

INLINE Vector hyperbolic_tangent(Vector x) {
    /* Taylor's series in x * x keeps the relative precision near zero. */
    static const float series[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    const Vector odds = exponential(multiply(absolute(x), broadcast(-2)));
    const Vector far = divide(subtract(broadcast(1), odds), add(broadcast(1), odds));
    return choose(is_greater(broadcast(0.3f), absolute(x)),
                  multiply(x, polynomial(multiply(x, x), series, 5)),
                  if_sign_bit(x, subtract(broadcast(0), far), far));
}
