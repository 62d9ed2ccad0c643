/* One pass of a convolution. */
#pragma once

#include "products/epilogue.h"

/* Tensors have five axes: batch, channel, depth, height, width. A gradient takes the place of the
 * tensor that it is the gradient of. The planar and Winograd kernels take CONVOLUTION_TENSORS. */
enum { INPUT, WEIGHT, OUTPUT, BIAS };
enum { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT };

SHARED(Layer, {
    i64 direction, dtype, batch, in_channels, out_channels, groups;
    i64 multiplier; /* Output channels for each input channel if depthwise, and otherwise 1. */
    i64 in_size[3], out_size[3], kernel[3], stride[3], padding[3], dilation[3];
    i64 input_strides[5], weight_strides[5], output_strides[5], bias_stride;
    Epilogue epilogue;
});

static Ending layer_ending(const Layer *layer, const Call *call) {
    const void *target = call->tensors[layer->direction == INPUT_GRADIENT ? INPUT : OUTPUT];
    return ending_of(layer->epilogue, target, call->tensors[OTHER], call->tensors[UNACTIVATED]);
}
