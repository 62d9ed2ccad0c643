/* Linear layers in bfloat16, on the processor's own instructions for it. */
#include "processor.h"
#include "products/bfloat16_tiles.h"

#ifdef HAS_BFLOAT16_INSTRUCTIONS
#define add_pair_products dot_pairs
#include "products/dots.h"
#endif

#define MAX_TILED_DEPTH 16384 /* It keeps the packed factors within PRODUCT_WORKSPACE_BYTES. */

static bool runs(i64 arithmetic) {
#if defined(IMITATES_BFLOAT16_INSTRUCTIONS)
    return arithmetic == BY_TILES || arithmetic == BY_BFLOAT16_DOTS;
#elif defined(HAS_BFLOAT16_INSTRUCTIONS)
    return arithmetic == BY_TILES ? runs_bfloat16_tiles()
                                  : arithmetic == BY_BFLOAT16_DOTS && runs_bfloat16_dots();
#else
    return (void)arithmetic, false;
#endif
}

i64 has_arithmetic(const Product *product) {
    const i64 *left = product->strides[LEFT], *right = product->strides[RIGHT], depth = product->depth;
    const bool fits = product->arithmetic == BY_TILES ? left[2] == 1 && depth <= MAX_TILED_DEPTH
                                                      : can_stream(product->rows, depth);
    return fits && product->dtypes[LEFT] == BFLOAT16 && product->dtypes[RIGHT] == BFLOAT16 && depth > 0 &&
           right[1] == 1 && right[2] >= 0 && runs(product->arithmetic);
}

void multiply_bfloat16(const Work *work, i64 arithmetic, i64 thread, char *workspace) {
#ifdef HAS_BFLOAT16_INSTRUCTIONS
    (arithmetic == BY_TILES ? tile_share : dot_share)(work, thread, workspace);
#else
    (void)work, (void)arithmetic, (void)thread, (void)workspace;
#endif
}
