"""Computes depthwise convolution, and grouped convolution with many narrow groups. All three passes."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import Operand, Problem
from uncliff.pytorch.kernels.cpu import operands
from uncliff.pytorch.kernels.cpu.convolution.layer import Compute, Direction, PassTensors, convolution_kernel
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import Kernel

_MOST_GROUP_CHANNELS = 16  # A wider group fills the vectors of the dense kernel.


def depthwise_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, plan_depthwise)


def grouped_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, _plan_grouped)


def has_many_groups(layer: Convolution) -> bool:
    """Checks that groups fill the vectors better than a group's channels, which the dense kernel takes."""
    return layer.groups >= layer.weight.shape[1]


def _plan_grouped(each: PassTensors) -> Compute | None:
    """Plans one group in each lane. Its input channels become a new spatial axis, which the kernel spans."""
    layer, reads = each.geometry, each.weight.shape[1]
    if layer.rank > 2 or layer.groups == 1 or not 1 < reads <= _MOST_GROUP_CHANNELS:
        return None
    if each.bias and each.direction is Direction.INPUT_GRADIENT:
        return None

    def with_depth(operand: Operand, channels: int) -> Operand:
        depth, stride = operand.shape[1] // channels, operand.strides[1]
        shape = (operand.shape[0], channels, depth, *operand.shape[2:])
        return Operand(operand.dtype, shape, (operand.strides[0], depth * stride, *operand.strides[1:]))

    weight = with_depth(each.weight, 1)
    geometry = replace(
        layer,
        weight=weight,
        stride=(1, *layer.stride),
        padding=(0, *layer.padding),
        dilation=(1, *layer.dilation),
    )
    input, output = with_depth(each.input, layer.groups), with_depth(each.output, each.output.shape[1])
    return plan_depthwise(replace(each, geometry=geometry, input=input, weight=weight, output=output))


def plan_depthwise(each: PassTensors) -> Compute | None:
    channels = each.input.shape[1]
    multiplier = each.output.shape[1] // channels
    if channels == 1 or each.geometry.groups != channels:
        return None
    if each.bias and each.direction is Direction.INPUT_GRADIENT and multiplier > 1:
        return None
    launch = launcher("depthwise", each.encode(multiplier))

    def compute(input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None) -> None:
        launch(*operands.addresses(input, weight, output, bias))

    return compute
