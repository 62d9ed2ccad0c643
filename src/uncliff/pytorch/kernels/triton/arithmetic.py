"""Chooses which instructions multiply an implicit GEMM's tiles, so that the result is what stock's settings promise."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from uncliff.pytorch.kernels.triton.chips import Chip, ChipKind

# `lifted` scales float16 out of its subnormal range first, and `widened` converts to float32.
Arithmetic = Literal["native", "tf32", "lifted", "widened"]
# Takes the two factors, then the kernel's other tensors.
DeviceProduct = Callable[..., None]


def convolutions_use_tf32() -> bool:
    """Tells whether cuDNN may use TF32 for a convolution now."""
    cudnn = torch.backends.cudnn
    if not cudnn.enabled or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    convolutions = getattr(cudnn, "conv", None)  # Where it exists, reading the older flag can raise.
    return bool(cudnn.allow_tf32 if convolutions is None else convolutions.fp32_precision == "tf32")


def products_use_tf32() -> bool:
    """Tells whether cuBLAS may use TF32 for a matrix product now."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def has_tf32(chip: Chip, dtype: str) -> bool:
    """Tells whether TF32 may serve. PyTorch's flag is cuDNN's and on by default, so on AMD it is no consent."""
    return dtype == "float32" and chip.family in ("ampere", "hopper")


def usual_arithmetic(
    chip: Chip, dtype: str, uses_tf32: Callable[[], bool] = convolutions_use_tf32
) -> Arithmetic:
    if has_tf32(chip, dtype) and uses_tf32():
        return "tf32"
    if dtype == "float16" and chip.flushes_half_subnormals:
        return "lifted"
    return "widened" if dtype != "float32" and chip.family == "plain" else "native"


def tile_family(chip: Chip, dtype: str, arithmetic: Arithmetic) -> ChipKind:
    on_matrix_cores = dtype != "float32" or arithmetic == "tf32" or chip.family == "cdna"
    return chip.family if on_matrix_cores else "plain"


def product_for(
    chip: Chip,
    dtype: str,
    launch_with: Callable[[Arithmetic], DeviceProduct],
    uses_tf32: Callable[[], bool] = convolutions_use_tf32,
) -> DeviceProduct:
    """Chooses the launches of a product.

    They take two more tensors, the factors' largest magnitudes, where lifting needs them.
    """
    usual = usual_arithmetic(chip, dtype, uses_tf32)
    if has_tf32(chip, dtype):
        fast, exact = launch_with("tf32"), launch_with("native")
        return lambda *tensors: (fast if uses_tf32() else exact)(*tensors, None, None)
    launch = launch_with(usual)
    if usual != "lifted":
        return lambda *tensors: launch(*tensors, None, None)
    widened = launch_with("widened")

    def lifted_or_widened(*tensors: Tensor | None) -> None:
        peaks = [torch.linalg.vector_norm(each, math.inf) for each in tensors[:2]]
        launch(*tensors, *peaks)
        widened(*tensors, *peaks)

    return lifted_or_widened
