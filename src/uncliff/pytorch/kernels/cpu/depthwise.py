"""Depthwise convolution, all three passes."""

from __future__ import annotations

from torch import Tensor

from uncliff.model.problem import Operand, Problem
from uncliff.pytorch.kernels.cpu import interface, library
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.kernels.cpu.layer import Compute, Direction, Pass, convolution_kernel
from uncliff.pytorch.tensors import Kernel


def depthwise_kernel(problem: Problem) -> Kernel | None:
    return convolution_kernel(problem, _plan)


def _plan(each: Pass) -> Compute | None:
    layer = each.geometry
    batch, channels = each.input.shape[:2]
    multiplier = each.output.shape[1] // channels
    if layer.groups == 1 or layer.groups != channels:
        return None
    if each.bias and each.direction is Direction.INPUT_GRADIENT and multiplier > 1:
        return None
    missing = 3 - layer.rank

    def spatial(values: tuple[int, ...], absent: int = 1) -> tuple[int, ...]:
        return (absent,) * missing + values

    def strides(operand: Operand) -> tuple[int, ...]:
        return operand.strides[:2] + spatial(operand.strides[2:], 0)

    description = interface.Depthwise(
        direction=each.direction,
        dtype=interface.DTYPE_CODES[each.input.dtype],
        batch=batch,
        channels=channels,
        multiplier=multiplier,
        in_size=spatial(each.input.shape[2:]),
        out_size=spatial(each.output.shape[2:]),
        kernel=spatial(layer.kernel),
        stride=spatial(layer.stride),
        padding=spatial(layer.padding, 0),
        dilation=spatial(layer.dilation),
        input_strides=strides(each.input),
        weight_strides=strides(each.weight),
        output_strides=strides(each.output),
        bias_stride=each.bias.strides[0] if each.bias else 0,
    )
    launch = launcher(library.current().kernels.depthwise, bytes(description))

    def compute(input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None) -> None:
        launch(input.data_ptr(), weight.data_ptr(), output.data_ptr(), 0 if bias is None else bias.data_ptr())

    return compute
