"""Computes convolution along contiguous rows: in 1-D, or in 2-D with few channels in a group. All three passes."""

from __future__ import annotations

import math

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import Problem
from uncliff.pytorch.kernels.cpu.convolution.dense import plan_direct
from uncliff.pytorch.kernels.cpu.convolution.depthwise import plan_depthwise
from uncliff.pytorch.kernels.cpu.convolution.layer import (
    Compute,
    Direction,
    PassTensors,
    convolution_kernel,
    launch_or_redo,
)
from uncliff.pytorch.kernels.cpu.epilogue import CONVOLUTION_TENSORS
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import Kernel

_MOST_CHANNELS = 16  # On the narrower side of a group. More fill the vectors of the dense kernel.
# These bound the workspace.
_MAX_GROUP_WEIGHTS = 1 << 15
_MAX_SIGNAL_WEIGHTS = 1 << 19
_MAX_PHASES = 16
_MAX_WINDOW = 1 << 12
_MAX_GROUP_CHANNELS = 1024


def planar_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, plan_planar)


def has_wide_rows(layer: Convolution) -> bool:
    """Checks that a row outweighs its halo, which is computed and then dropped, and fills some vectors."""
    width = (layer.in_size if layer.transposed else layer.out_size)[-1]
    halo = (layer.kernel[-1] - 1) * layer.dilation[-1] // layer.stride[-1]
    return width >= (max(8, 2 * halo) if layer.rank > 1 else 48)


def plan_planar(each: PassTensors) -> Compute | None:
    layer = each.geometry
    if layer.rank > 2 or layer.batch == 0 or not _fits(each):
        return None
    if any(side.strides[-1] != 1 and side.shape[-1] > 1 for side in (each.input, each.output)):
        return None
    launch = launcher("planar", each.encode(), CONVOLUTION_TENSORS)
    return launch_or_redo(launch, each, lambda same: plan_depthwise(same) or plan_direct(same))


def _fits(each: PassTensors) -> bool:
    layer, inputs = each.geometry, each.weight.shape[1]
    outputs = each.weight.shape[0] // layer.groups
    # The weight gradient holds all of a group's input channels at once.
    narrow = inputs if each.direction is Direction.WEIGHT_GRADIENT else min(inputs, outputs)
    # Along one long row, wide layers too fill the vectors, and a new length needs no planning.
    is_signal = layer.rank == 1 and each.direction is not Direction.WEIGHT_GRADIENT
    window = math.prod((taps - 1) * gap + 1 for taps, gap in zip(layer.kernel, layer.dilation, strict=True))
    return (
        (narrow <= _MOST_CHANNELS or is_signal)
        and max(inputs, outputs) <= _MAX_GROUP_CHANNELS
        and each.weight.elements // layer.groups <= (_MAX_SIGNAL_WEIGHTS if is_signal else _MAX_GROUP_WEIGHTS)
        and math.prod(layer.stride) <= _MAX_PHASES
        and window <= _MAX_WINDOW
    )
