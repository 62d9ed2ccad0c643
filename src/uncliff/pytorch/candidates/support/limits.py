"""Says what the rewrites take on, and what each device lets them spend."""

from __future__ import annotations

import functools
import math
import platform

import torch

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import FLOAT_DTYPES, MATRIX_PRODUCTS, WEIGHT_GRADIENT, Problem

WORKSPACE_BYTES = 16 << 20
_MOST_ELEMENTS = 2**31 - 1


def is_ordinary(problem: Problem, *, any_size: bool = False) -> bool:
    """Tells whether a problem has one floating dtype, is not empty, and fits some libraries' 32-bit indices."""
    operands = [operand for operand in problem.operands if operand is not None]
    if not operands or any(operand.dtype != operands[0].dtype for operand in operands):
        return False
    sizes = [operand.elements for operand in operands]
    if layer := Convolution.of(problem):
        sizes.append(math.prod(layer.out_shape))
    elif problem.operator in MATRIX_PRODUCTS:
        sizes.append(math.prod(operands[-2].shape[:-1]) * operands[-1].shape[-1])
    return operands[0].dtype in FLOAT_DTYPES and min(sizes) > 0 and (any_size or max(sizes) <= _MOST_ELEMENTS)


def stock_is_unsafe(problem: Problem, channels_last: bool) -> bool:
    """Tells whether this is a kind of 3-D layer on which PyTorch 2.13 can return uninitialised memory or hang."""
    layer = Convolution.of(problem)
    if layer is None or layer.rank != 3 or not channels_last or problem.device_type != "cpu":
        return False
    one_channel = 1 in (layer.in_channels, layer.out_channels)
    return one_channel or (problem.dtype == "bfloat16" and problem.operator == WEIGHT_GRADIENT)


def stock_masks_to_nan(attention: Problem) -> bool:
    """Tells whether a fully masked row gives NaN, not zero, as it did until PyTorch 2.5."""
    return attention.operands[-1] is not None and torch.__version__ < "2.5"


def workspace_bytes(problem: Problem) -> int:
    """Gives the room for one chunk. A CPU likes it near its cache; an accelerator needs more to stay busy."""
    return WORKSPACE_BYTES * (1 if problem.device_type == "cpu" else 4)


def has_fast_arithmetic(problem: Problem) -> bool:
    """Tells whether the device computes in the problem's dtype, rather than emulating it."""
    return problem.dtype == "float32" or computes_in(problem.dtype, problem.device_type)


@functools.cache
def computes_in(half_dtype: str, device_type: str) -> bool:
    if device_type != "cpu":
        return True
    if half_dtype == "bfloat16" and platform.machine().lower() in ("x86_64", "amd64"):
        # oneDNN also claims support where it emulates.
        probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
        if probe is not None and not probe():
            return False
    return onednn_supports(half_dtype)


@functools.cache
def onednn_supports(dtype: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == "float32":
        return True
    probe = getattr(
        torch.ops.mkldnn, f"_is_mkldnn_{'fp16' if dtype == 'float16' else 'bf16'}_supported", None
    )
    return probe is not None and bool(probe())
