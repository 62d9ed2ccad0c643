"""Depthwise convolution, all three passes."""

from __future__ import annotations

from torch import Tensor

from uncliff.model.problem import Problem
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.kernels.cpu.layer import Compute, Direction, Pass, convolution_kernel
from uncliff.pytorch.tensors import Kernel


def depthwise_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, _plan)


def _plan(each: Pass) -> Compute | None:
    channels = each.input.shape[1]
    multiplier = each.output.shape[1] // channels
    if channels == 1 or each.geometry.groups != channels:
        return None
    if each.bias and each.direction is Direction.INPUT_GRADIENT and multiplier > 1:
        return None
    launch = launcher(library.current().kernels.depthwise, each.encode(multiplier))

    def compute(input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None) -> None:
        launch(input.data_ptr(), weight.data_ptr(), output.data_ptr(), 0 if bias is None else bias.data_ptr())

    return compute
