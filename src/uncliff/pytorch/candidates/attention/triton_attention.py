"""Runs attention on uncliff's Triton kernels."""

from uncliff.operators.problem import ATTENTION
from uncliff.pytorch.candidates.support.own_kernels import triton_candidate
from uncliff.pytorch.kernels.triton.attention import ATTENTION_NAMES, attention_kernel, is_worth_racing

CANDIDATES = [
    triton_candidate(
        name,
        "Triton attention kernel",
        "PyTorch has no well-tuned fused attention for this call on this card",
        (ATTENTION,),
        attention_kernel,
        is_worth_racing,
    )
    for name in ATTENTION_NAMES
]
