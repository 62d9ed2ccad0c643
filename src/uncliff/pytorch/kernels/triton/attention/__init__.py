"""Computes `scaled_dot_product_attention` and its gradients in memory that grows only with the lengths."""

from uncliff.pytorch.kernels.triton.attention.kernel import attention_kernel
from uncliff.pytorch.kernels.triton.attention.tiles import ATTENTION_NAMES, is_worth_racing

__all__ = ["ATTENTION_NAMES", "attention_kernel", "is_worth_racing"]
