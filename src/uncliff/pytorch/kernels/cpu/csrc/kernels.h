/* Every kernel, compiled once for each instruction set.
 *
 * The including file defines Vector, LANES, REGISTERS, KERNELS and the operations on vectors.
 * `load_as` and `store_as` convert from and to a dtype; `load_first` and `store_first` touch only
 * the first lanes, and loading leaves the others zero. */
#include "threads.h"

#define VECTOR_BYTES (LANES * (i64)sizeof(float))

/* Waking the team costs more than it saves on less work than this, counted in multiply-adds. */
static i64 threads_for(double work, const Call *call) { return work < 1e5 ? 1 : call->threads; }

#include "blocks.h"
#include "peak.h"

#include "depthwise_tiles.h"

#include "depthwise_sweep.h"
#include "depthwise_weight_gradient.h"

static i64 depthwise(const Depthwise *layer, const Call *call) {
    if (layer->direction == WEIGHT_GRADIENT) return depthwise_weight_gradient(layer, call);
    return depthwise_sweep(layer, call);
}

const Kernels KERNELS = {LANES, 0, depthwise, NULL, multiply_add_in_registers};
