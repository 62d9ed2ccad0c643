"""Computes wide 1-D convolutions in half precision, with up to three eighths fewer multiplications.

Its sums are in float32, and a result's error follows the terms of its neighbours as well as its own.
Only half precision leaves room for that.
"""

from __future__ import annotations

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import Problem
from uncliff.pytorch.kernels.cpu.convolution.dense import plan_direct
from uncliff.pytorch.kernels.cpu.convolution.layer import (
    Compute,
    Direction,
    PassTensors,
    convolution_kernel,
    launch_or_redo,
    weight_gradient_or_redo,
)
from uncliff.pytorch.kernels.cpu.epilogue import CONVOLUTION_TENSORS
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import Kernel

_MAX_TAPS, _MAX_WEIGHTS = 32, 1 << 22  # Mixed, the weights take up to 10 bytes each.
_CHANNEL_MULTIPLE = 16  # The widest vector.
_FEWEST_CHANNELS, _FEWEST_POSITIONS = 128, 128
_SURE_CHANNELS, _SURE_POSITIONS, _SURE_WEIGHTS = 256, 512, 1 << 21
_KEPT_PLANES_BYTES = 24 << 20


def toom_cook_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, _plan)


def repays_its_mixing(layer: Convolution) -> bool:
    """Checks that each mixed input serves enough channels, and each mixed weight enough positions."""
    return min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS and _positions(layer) >= _FEWEST_POSITIONS


def beats_direct_method(layer: Convolution) -> bool:
    """Tells whether the layer is so large that the direct kernel need not race."""
    is_large = min(layer.weight.shape[:2]) >= _SURE_CHANNELS and _positions(layer) >= _SURE_POSITIONS
    is_mostly_pairs = 2 * layer.kernel[0] >= 3 * layer.stride[0]
    return is_large and is_mostly_pairs and layer.weight.elements <= _SURE_WEIGHTS and _fits(layer)


def _positions(layer: Convolution) -> int:
    return layer.batch * min(layer.in_size[0], layer.out_size[0])


def _fits(layer: Convolution) -> bool:
    if (layer.dilation, layer.groups) != ((1,), 1) or layer.input.dtype == "float32" or not layer.batch:
        return False
    whole_vectors = not any(channels % _CHANNEL_MULTIPLE for channels in layer.weight.shape[:2])
    has_pairs = layer.stride[0] < layer.kernel[0] <= _MAX_TAPS
    return whole_vectors and has_pairs and layer.weight.elements <= _MAX_WEIGHTS


def _plan(each: PassTensors) -> Compute | None:
    if not _fits(each.geometry):
        return None
    launch = launcher("toom_cook", each.encode(), CONVOLUTION_TENSORS, _KEPT_PLANES_BYTES)
    guarded = weight_gradient_or_redo if each.direction is Direction.WEIGHT_GRADIENT else launch_or_redo
    return guarded(launch, each, plan_direct)
