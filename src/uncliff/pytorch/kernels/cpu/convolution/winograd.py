"""Computes 3x3 and long 1-D convolutions by Winograd's method. A guard sends hard data to the direct method."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import HALF_DTYPES, WEIGHT_GRADIENT, Problem
from uncliff.pytorch.kernels.cpu import operands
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

_MAX_WEIGHTS = 1 << 22  # Transformed, they take 17 bytes each.
_FEWEST_CHANNELS, _FEWEST_POSITIONS = 16, 72
_FEWEST_SIGNAL_TAPS, _FEWEST_SIGNAL_POSITIONS = 7, 384
_MAX_SIGNAL_CHANNELS, _MAX_SIGNAL_WEIGHTS, _MAX_SIGNAL_DILATION = 128, 1 << 20, 32


def winograd_kernel(problem: Problem) -> Kernel | None:
    """Builds the forward pass, the input gradient or, in half precision, the weight gradient."""
    if problem.operator == WEIGHT_GRADIENT and problem.dtype in HALF_DTYPES:
        return convolution_kernel(problem, _plan_weight_gradient)
    return convolution_kernel(problem, plan_winograd)


def winograd_weight_kernel(problem: Problem) -> Kernel | None:
    """Builds float32's weight gradient, in which a tap's error depends on inputs that only other taps meet."""
    return None if problem.dtype in HALF_DTYPES else convolution_kernel(problem, _plan_weight_gradient)


def has_enough_channels(layer: Convolution) -> bool:
    """Checks that a transformed patch serves enough channels."""
    return min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS


def repays_its_transforms(layer: Convolution) -> bool:
    """Also checks that a transformed weight serves enough positions."""
    if layer.rank == 1:
        return has_enough_channels(layer) and layer.out_size[0] >= _FEWEST_SIGNAL_POSITIONS
    return has_enough_channels(layer) and layer.batch * math.prod(layer.out_size) >= _FEWEST_POSITIONS


def _fits(each: PassTensors) -> bool:
    layer = each.geometry
    if (layer.kernel, layer.stride, layer.dilation, layer.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    # A tap that meets only padding has a gradient of exactly zero, which rounding would blur.
    roomy = min(*each.input.shape[2:], *each.output.shape[2:]) >= 3 and max(layer.padding) <= 2
    return roomy and layer.batch > 0 and each.weight.elements <= _MAX_WEIGHTS


def fits_signal(layer: Convolution) -> bool:
    """Tells whether the 1-D kernel takes a layer whose rows are contiguous, at any length and batch size."""
    if layer.rank != 1 or layer.stride != (1,) or layer.groups != 1:
        return False
    small = (
        max(layer.weight.shape[:2]) <= _MAX_SIGNAL_CHANNELS and layer.weight.elements <= _MAX_SIGNAL_WEIGHTS
    )
    return small and layer.kernel[0] >= _FEWEST_SIGNAL_TAPS and layer.dilation[0] <= _MAX_SIGNAL_DILATION


def _plan_signal(each: PassTensors) -> Compute | None:
    if (
        each.direction is Direction.WEIGHT_GRADIENT
        or each.input.strides[-1] != 1
        or each.output.strides[-1] != 1
    ):
        return None
    return launch_or_redo(launcher("winograd_signal", each.encode(), CONVOLUTION_TENSORS), each, plan_direct)


def plan_winograd(each: PassTensors) -> Compute | None:
    if fits_signal(each.geometry):
        return _plan_signal(each)
    if each.direction is Direction.WEIGHT_GRADIENT or not _fits(each):
        return None
    launch, batch = launcher("winograd", each.encode(), CONVOLUTION_TENSORS + 1), each.geometry.batch

    @functools.cache
    def direct(samples: int) -> Compute:
        input, output = (
            replace(side, shape=(samples, *side.shape[1:])) for side in (each.input, each.output)
        )
        planned = plan_direct(dataclasses.replace(each, input=input, output=output))
        assert planned is not None
        return planned

    def compute(
        input: Tensor,
        weight: Tensor,
        output: Tensor,
        bias: Tensor | None,
        other: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> None:
        rejected = np.zeros(batch, np.bool_)
        launch(*operands.addresses(input, weight, output, bias, other, None, scale), rejected.ctypes.data)
        samples = rejected.nonzero()[0].tolist()
        if 2 * len(samples) > batch:
            direct(batch)(input, weight, output, bias, other, scale)
        else:
            for at in samples:
                one = slice(at, at + 1)
                direct(1)(input[one], weight, output[one], bias, None if other is None else other[one], scale)

    return compute


def _plan_weight_gradient(each: PassTensors) -> Compute | None:
    if each.direction is not Direction.WEIGHT_GRADIENT or not _fits(each):
        return None
    # Only the direct method confines a NaN or an infinity to the results that depend on it.
    launch = launcher("winograd", each.encode(), CONVOLUTION_TENSORS)
    return weight_gradient_or_redo(launch, each, plan_direct)
