"""Opens up the attention inside `nn.MultiheadAttention` and PyTorch's Transformer layers.

Dynamo keeps each of these as one node, whose parts no other pass could reach.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from uncliff.pytorch.kernels.cpu.fused.attention import Options, attend
from uncliff.pytorch.regions.fusion import nodes
from uncliff.pytorch.regions.fusion.attention import HEADS_INNERMOST, like_stock
from uncliff.pytorch.regions.fusion.nodes import name, require, tensor

_KEY_PADDING = 1  # A mask type. The others broadcast to the scores as they are.


def open_up(node: Node) -> None:
    require(
        name(node)
        in ("multi_head_attention_forward", "_transformer_encoder_layer_fwd", "_native_multi_head_attention")
    )
    dtype = tensor(nodes.source(node)).dtype
    require(not nodes.stock_has_faster_arithmetic(dtype) and not torch.is_autocast_enabled("cpu"))
    if name(node) == "_transformer_encoder_layer_fwd":
        require(len(node.args) == 20)
        node.target = _encoder_layer
    elif name(node) == "_native_multi_head_attention":
        require(len(node.args) == 13 and _drops_weights(node))
        node.target = _self_attention
    else:
        bound = inspect.signature(F.multi_head_attention_forward).bind(*node.args, **node.kwargs)
        masks = [bound.arguments.get(each) for each in ("attn_mask", "key_padding_mask")]
        require(not any(each is not None and nodes.value(each).requires_grad for each in masks))
        require(not bound.arguments["training"] or (nodes.number(bound.arguments["dropout_p"]) or 0) < 1)
        spelled_out = bound.arguments.get("need_weights", True)
        if spelled_out:
            require(_drops_weights(node))
            bound.arguments.update(need_weights=False, is_causal=False)
        node.target, node.args, node.kwargs = _multi_head_attention, (spelled_out, *bound.args), bound.kwargs


def _drops_weights(node: Node) -> bool:
    return all(name(user) == "getitem" and user.args[1] == 0 for user in node.users)


def _multi_head_attention(spelled_out: bool, *args: Any, **kwargs: Any) -> Any:
    """Runs PyTorch's own function, with our attention where it calls stock's."""
    stock = F.multi_head_attention_forward
    attention = functools.partial(like_stock, spelled_out=spelled_out)
    scope = vars(F) | {"scaled_dot_product_attention": attention, "has_torch_function": lambda _: False}
    return types.FunctionType(stock.__code__, scope, None, stock.__defaults__)(*args, **kwargs)


def _self_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, None]:
    if query is key is value:
        projected = F.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    query, key, value = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
    if mask is not None:
        # Stock's fast path hides a score wherever the mask is not zero, whatever its dtype.
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool()
    options = Options(int(width // heads) ** -0.5, spelled_out=True, hiding_flag=True)
    mixed = attend(query, key, value, options, HEADS_INNERMOST, flags=mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _encoder_layer(input: Tensor, *arguments: Any) -> Tensor:
    layer, (uses_gelu, norms_first, epsilon), norms = arguments[:6], arguments[6:9], arguments[9:13]
    up, down, (mask, mask_type) = arguments[13:15], arguments[15:17], arguments[17:]

    def attention(x: Tensor) -> Tensor:
        return _self_attention(x, x, x, *layer, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in ((attention, norms[:2]), (feed_forward, norms[2:])):
        if norms_first:
            input = block(F.layer_norm(input, weight.shape, weight, bias, epsilon)) + input
        else:
            input = F.layer_norm(block(input) + input, weight.shape, weight, bias, epsilon)
    return input
