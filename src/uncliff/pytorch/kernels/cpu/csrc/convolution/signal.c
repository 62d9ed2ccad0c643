/* Chooses the kernel for a 1-D layer that the planar one takes, for a caller whose lengths keep changing. */
#include "convolution/tiles.h"

KERNEL(planar)(const Layer *layer, const Call *call);
KERNEL(winograd_signal)(const Layer *layer, const Call *call);

/* These are the limits by which `winograd.py` offers its 1-D kernel to a race. */
static bool suits_winograd(const Layer *layer) {
    const i64 narrow = lesser(layer->in_channels, layer->out_channels),
              wide = greater(layer->in_channels, layer->out_channels);
    return layer->groups == 1 && layer->stride[WIDTH] == 1 && layer->kernel[WIDTH] >= 7 &&
           layer->dilation[WIDTH] <= 32 && narrow >= 16 && wide <= 128 && layer->out_size[WIDTH] >= 384;
}

KERNEL(signal)(const Layer *layer, const Call *call) {
    return suits_winograd(layer) ? FOR_THIS_SET(uncliff_winograd_signal)(layer, call)
                                 : FOR_THIS_SET(uncliff_planar)(layer, call);
}
