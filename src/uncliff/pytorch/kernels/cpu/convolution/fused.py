"""Computes a convolution together with the light operators that follow it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.convolution import CONVOLUTION_OPTIONS, Convolution
from uncliff.operators.problem import CONVOLUTION, Operand, Problem
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.convolution import depthwise, planar, winograd
from uncliff.pytorch.kernels.cpu.convolution.dense import plan_direct
from uncliff.pytorch.kernels.cpu.convolution.layer import (
    Compute,
    PassTensors,
    convolution_kernel,
    result_of,
)
from uncliff.pytorch.kernels.cpu.epilogue import PLAIN, Epilogue
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import Kernel, describe, dtype_named

_MOST_SEPARATE_GROUPS = 4


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    epilogue: Epilogue = PLAIN,
    other: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """Computes epilogue(convolution(input, weight * scale) + bias), with the strides of stock's convolution.

    `scale` has a factor for each output channel.
    """
    bias = None if bias is None else bias.contiguous()
    values = tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(output_padding), groups
    options: dict[str, Any] = dict(zip(CONVOLUTION_OPTIONS, values, strict=True))
    problem = Problem(CONVOLUTION, "cpu", (describe(input), describe(weight), describe(bias)), options)
    return _fused(problem, epilogue)(input, weight, bias, other, scale)


@functools.lru_cache(maxsize=1024)
def _fused(problem: Problem, epilogue: Epilogue) -> Callable[..., Tensor]:
    layer = Convolution.of(problem)
    assert layer is not None
    kernel = convolution_kernel(problem, lambda each: _plan(replace(each, epilogue=epilogue)))
    kernel = kernel or _in_two_steps(problem, layer, epilogue)
    read_other = operands.reader(result_of(layer, layer.out_shape))
    read_scale = operands.reader(Operand("float32", (layer.out_channels,), (1,)))

    def fused(
        input: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        other = read_other(operands.present(other)) if epilogue.combination else None
        result: Tensor = kernel(
            input, weight, bias, other, None if scale is None else read_scale(scale.float())
        )
        return result

    return fused


def _plan(each: PassTensors) -> Compute | None:
    """Plans with the likeliest of the kernels that have epilogues."""
    layer = each.geometry
    if layer.groups > _MOST_SEPARATE_GROUPS and depthwise.has_many_groups(layer):
        return None
    if winograd.repays_its_transforms(layer) and (planned := winograd.plan_winograd(each)):
        return planned
    return (planar.plan_planar(each) if planar.has_wide_rows(layer) else None) or plan_direct(each)


def _in_two_steps(problem: Problem, layer: Convolution, epilogue: Epilogue) -> Kernel:
    """Scales the weights first, and finishes the result in a pass of its own."""
    if not operands.supported(problem):
        raise ValueError("The native convolution takes float32, float16 or bfloat16 operands of one dtype")
    given = layer.input, operands.dense_like(layer.weight), problem.operands[2]
    problem = Problem(CONVOLUTION, "cpu", given, problem.options)
    native = depthwise.depthwise_kernel(problem) or depthwise.grouped_kernel(problem)
    native = native or convolution_kernel(problem, plan_direct)
    result = result_of(layer, layer.out_shape)
    finishing = library.structure("Finishing")(
        library.DTYPE_CODES[result.dtype], result.elements, epilogue.encode()
    )
    finish, read_result = launcher("finish", finishing, tensors=2), operands.reader(result)

    def kernel(
        input: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        if scale is not None:
            by_group = (layer.groups, 1, -1) if layer.transposed else (layer.groups, -1, 1)
            scaled = weight.unflatten(0, (layer.groups, -1)) * scale.view(*by_group, *[1] * layer.rank)
            weight = scaled.flatten(0, 1).to(dtype_named(result.dtype))
        sums = (
            native(input, weight, bias)
            if native
            else torch.convolution(input, weight, bias, *layer.arguments)
        )
        sums = read_result(sums)
        if epilogue != PLAIN:
            finish(*operands.addresses(sums, other))
        return sums

    return kernel
