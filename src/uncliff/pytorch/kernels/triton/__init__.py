"""Provides kernels for AMD and NVIDIA GPUs.

They use the Triton that came with PyTorch, at their first call.
"""

from uncliff.pytorch.kernels.triton.chips import Chip, chip_of, unavailable_reason
from uncliff.pytorch.kernels.triton.configurations import DEPTHWISE_NAMES, GEMM_NAMES
from uncliff.pytorch.kernels.triton.convolution import convolution_kernel, shortlist

__all__ = [
    "DEPTHWISE_NAMES",
    "GEMM_NAMES",
    "Chip",
    "chip_of",
    "convolution_kernel",
    "shortlist",
    "unavailable_reason",
]
