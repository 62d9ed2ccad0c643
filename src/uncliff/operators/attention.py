"""Describes scaled dot-product attention, whole or as PyTorch's fused CPU operator."""

from __future__ import annotations

from dataclasses import dataclass

from uncliff.operators.family import Axes, Axis, Family, Structure, axes_of, broadcast, elements, suffixed
from uncliff.operators.problem import ATTENTION, FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD, Problem

ATTENTION_BACKWARD = f"{ATTENTION}_backward"  # Only in a trace: (output gradient, query, key, value, mask).
HEADS_INNERMOST = (0, 2, 1, 3)  # The order of axes in which stock gives logsumexp and the gradients.


@dataclass(frozen=True)
class FusedAttention:
    batch: int
    key_heads: int
    sharing: int  # Query heads for each key head.
    queries: int
    keys: int
    width: int
    scale: float
    causal: bool

    @staticmethod
    def of(problem: Problem) -> FusedAttention | None:
        """Returns None for dropout, and for operands that do not fit each other."""
        if problem.operator not in (FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD):
            return None
        first = int(problem.operator == FUSED_ATTENTION_BACKWARD)
        query, key, value = (problem.operand(first + index).shape for index in range(3))
        if problem.options.get("dropout_p") or not len(query) == len(key) == 4 or 0 in query + key:
            return None
        if key != value or query[::3] != key[::3] or query[1] % key[1]:
            return None
        mask = problem.operands[-1]
        if mask and (mask.dtype not in (problem.dtype, "float32") or len(mask.shape) not in (2, 4)):
            return None
        scale = problem.options.get("scale")
        return FusedAttention(
            batch=query[0],
            key_heads=key[1],
            sharing=query[1] // key[1],
            queries=query[2],
            keys=key[2],
            width=query[3],
            scale=scale if isinstance(scale, int | float) else query[3] ** -0.5,
            causal=bool(problem.options.get("is_causal")),
        )


def _attention(problem: Problem) -> Structure:
    backward = problem.operator in (ATTENTION_BACKWARD, FUSED_ATTENTION_BACKWARD)
    fused = problem.operator in (FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD)
    given = [problem.operand(backward + place) for place in range(3)]
    *outer, queries, width = axes_of(given[0])
    # Several query heads may share one of the key's.
    pairs = zip(broadcast(given[1:], without_last=2)[::-1], [*outer[::-1], *[None] * 8], strict=False)
    key_outer = [same if same and same.size == own.size else own for own, same in pairs][::-1]
    keys, value_width = Axis(given[1].shape[-2]), Axis(given[2].shape[-1])
    inputs = [(*outer, queries, width), (*key_outer, keys, width), (*key_outer, keys, value_width)]
    result, mask = (*outer, queries, value_width), (*outer, queries, keys)
    outputs: list[Axes] = [result, (*outer, queries)] if fused else [result]
    one_product = 2 * elements(inputs[0]) * keys.size // (2 if problem.options.get("is_causal") else 1)
    return Structure(
        [result, *inputs, *(outputs if fused else ()), mask] if backward else [*inputs, mask],
        inputs if backward else outputs,
        free=(*outer[:1], queries, keys),
        independent=tuple(axis for axis in outer if axis in key_outer),
        strides="unknown" if problem.operator == ATTENTION_BACKWARD else "by order",
        flops=one_product * (4 if backward else 6 if problem.options.get("gradients") else 2),
    )


_BACK_ENDS = """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable"""
SCALED_DOT_PRODUCT = Family(
    "attention",
    f"{ATTENTION} {FUSED_ATTENTION}",
    f"{ATTENTION_BACKWARD} {FUSED_ATTENTION_BACKWARD}",
    _attention,
    aliases=f"""{_BACK_ENDS} {suffixed(_BACK_ENDS)}
        _scaled_dot_product_attention_math _scaled_dot_product_attention_math_for_mps
        _flash_attention_forward _flash_attention_backward _efficient_attention_forward
        _efficient_attention_backward _cudnn_attention_forward _cudnn_attention_backward""",
    kernels=r"attn|attention|fmha|flash_(?:fwd|bwd)|sdpa|^bwd_(?:kernel_(?:dk_dv|dq|fuse)|preprocess)",
)
FAMILIES = (SCALED_DOT_PRODUCT,)
