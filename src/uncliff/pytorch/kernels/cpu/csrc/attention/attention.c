/* Fused attention, both passes. */
#include "attention/backward.h"
#include "attention/decoding.h"
#include "attention/forward.h"

KERNEL(attend)(const Attention *layer, const Call *call) {
    if (!layer->batch || !layer->key_heads) return 0;
    if (call->tensors[MIXED_GRADIENT]) return attention_backward(layer, call);
    return suits_decoding(layer, call) ? attention_decoding(layer, call) : attention_forward(layer, call);
}
