"""Describes one pass of a convolution, seen as a pass of an ordinary (not transposed) one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT, Operand, Problem
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.epilogue import PLAIN, Epilogue
from uncliff.pytorch.kernels.cpu.launch import NativeCall
from uncliff.pytorch.tensors import Kernel


class Direction(IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


# Takes the input, weight, output and bias, and fills the one that the direction names. A kernel that has
# epilogues may then be given the other operand and the scale.
Compute = Callable[..., object]


@dataclass(frozen=True)
class PassTensors:
    """Holds a pass's tensors. A gradient stands in the place of the tensor that it is the gradient of.

    A transposed convolution is the input gradient of an ordinary one, so there the input and the
    output change places, and the bias goes with the input.
    """

    direction: Direction
    geometry: Convolution
    input: Operand
    weight: Operand
    output: Operand
    bias: Operand | None
    epilogue: Epilogue = PLAIN

    def encode(self, multiplier: int = 1) -> bytes:
        """Encodes the pass as the library's Layer, which always has three spatial axes."""
        layer = self.geometry

        def spatial(values: tuple[int, ...], absent: int = 1) -> tuple[int, ...]:
            return (absent,) * (3 - layer.rank) + values

        def strides(operand: Operand) -> tuple[int, ...]:
            return operand.strides[:2] + spatial(operand.strides[2:], 0)

        encoded = library.structure("Layer")(
            direction=self.direction,
            dtype=library.DTYPE_CODES[self.input.dtype],
            batch=self.input.shape[0],
            in_channels=self.input.shape[1],
            out_channels=self.output.shape[1],
            groups=layer.groups,
            multiplier=multiplier,
            in_size=spatial(self.input.shape[2:]),
            out_size=spatial(self.output.shape[2:]),
            kernel=spatial(layer.kernel),
            stride=spatial(layer.stride),
            padding=spatial(layer.padding, 0),
            dilation=spatial(layer.dilation),
            input_strides=strides(self.input),
            weight_strides=strides(self.weight),
            output_strides=strides(self.output),
            bias_stride=self.bias.strides[0] if self.bias else 0,
            epilogue=self.epilogue.encode(),
        )
        return bytes(encoded)


def sum_over_positions(gradient: Tensor, out: Tensor | None = None) -> Tensor:
    """Computes the bias gradient."""
    return torch.sum(gradient.detach(), (0, *range(2, gradient.dim())), out=out)


def launch_or_redo(
    launch: NativeCall, each: PassTensors, plan_exact: Callable[[PassTensors], Compute | None]
) -> Compute:
    """Redoes exactly a result that the kernel disowns for a NaN or an infinity. Gives whether the first stood."""
    exact = functools.cache(lambda: plan_exact(each))

    def compute(
        input: Tensor,
        weight: Tensor,
        output: Tensor,
        bias: Tensor | None,
        other: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> bool:
        if launch(*operands.addresses(input, weight, output, bias, other, None, scale)):
            return True
        recompute = exact()
        assert recompute is not None
        recompute(input, weight, output, bias)
        return False

    return compute


def weight_gradient_or_redo(
    launch: NativeCall, each: PassTensors, plan_exact: Callable[[PassTensors], Compute | None]
) -> Compute:
    """Does as `launch_or_redo`, for a kernel that leaves out the bias's gradient."""
    attempt = launch_or_redo(launch, each, plan_exact)

    def compute(input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None) -> None:
        if attempt(input, weight, output, bias) and bias is not None:
            sum_over_positions(output, out=bias)

    return compute


def convolution_kernel(problem: Problem, plan: Callable[[PassTensors], Compute | None]) -> Kernel | None:
    layer = Convolution.of(problem)
    if layer is None or not operands.supported(problem) or not _is_valid(layer):
        return None
    if problem.operator == CONVOLUTION:
        return _forward(problem, layer, plan)
    if problem.operand(0).shape != layer.out_shape:
        return None
    return (_input_gradient if problem.operator == INPUT_GRADIENT else _weight_gradient)(problem, layer, plan)


def _is_valid(layer: Convolution) -> bool:
    """Tells whether a layer is valid. Stock is left to report what is wrong with the others."""
    geometry = (layer.in_size, layer.stride, layer.padding, layer.dilation)
    if not 1 <= layer.rank <= 3 or any(len(values) != layer.rank for values in geometry):
        return False
    if min(*layer.weight.shape, *layer.in_size, *layer.stride, *layer.dilation, layer.groups) < 1:
        return False
    if layer.transposed and len(layer.output_padding) != layer.rank:
        return False
    filters, per_group = layer.weight.shape[:2]
    return (
        min(*layer.padding, *layer.output_padding, 0) == 0
        and min(layer.out_size) >= 1
        and filters % layer.groups == 0
        and layer.in_channels == (filters if layer.transposed else per_group * layer.groups)
    )


def result_of(layer: Convolution, shape: tuple[int, ...]) -> Operand:
    return operands.dense(layer.input.dtype, shape, channels_last=operands.stock_is_channels_last(layer))


def _forward(
    problem: Problem, layer: Convolution, plan: Callable[[PassTensors], Compute | None]
) -> Kernel | None:
    result, bias = result_of(layer, layer.out_shape), problem.operands[2]
    if bias and bias.shape != (layer.out_channels,):
        return None
    mapping = _mapping(layer, layer.input, result, bias, plan, of_output=not layer.transposed)
    if mapping is None:
        return None
    read_bias = operands.reader(bias) if bias else None

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None = None, *extras: Tensor | None) -> Tensor:
        return mapping(input, weight, read_bias(bias) if read_bias and bias is not None else None, *extras)

    return kernel


def _input_gradient(
    problem: Problem, layer: Convolution, plan: Callable[[PassTensors], Compute | None]
) -> Kernel | None:
    result = result_of(layer, layer.input.shape)
    mapping = _mapping(layer, problem.operand(0), result, None, plan, of_output=layer.transposed)
    return mapping and (lambda grad_output, input, weight: mapping(grad_output, weight, None))


def _mapping(
    layer: Convolution,
    source: Operand,
    result: Operand,
    bias: Operand | None,
    plan: Callable[[PassTensors], Compute | None],
    *,
    of_output: bool,
) -> Callable[..., Tensor] | None:
    if of_output:
        compute = plan(PassTensors(Direction.FORWARD, layer, source, layer.weight, result, bias))
    else:
        compute = plan(PassTensors(Direction.INPUT_GRADIENT, layer, result, layer.weight, source, bias))
    if compute is None:
        return None
    read_source, read_weight = operands.reader(source), operands.reader(layer.weight)
    allocate = operands.allocator(result)

    def mapping(source: Tensor, weight: Tensor, *others: Tensor | None) -> Tensor:
        result = allocate()
        if of_output:
            compute(read_source(source), read_weight(weight), result, *others)
        else:
            compute(result, read_weight(weight), read_source(source), *others)
        return result

    return mapping


def _weight_gradient(
    problem: Problem, layer: Convolution, plan: Callable[[PassTensors], Compute | None]
) -> Kernel | None:
    gradient, result = problem.operand(0), result_of(layer, layer.weight.shape)
    bias = operands.dense(problem.dtype, (layer.out_channels,)) if problem.options.get("bias") else None
    if layer.transposed:
        compute = plan(PassTensors(Direction.WEIGHT_GRADIENT, layer, gradient, result, layer.input, None))
    else:
        compute = plan(PassTensors(Direction.WEIGHT_GRADIENT, layer, layer.input, result, gradient, bias))
    if compute is None:
        return None
    read_gradient, read_input = operands.reader(gradient), operands.reader(layer.input)
    allocate_weight, allocate_bias = operands.allocator(result), bias and operands.allocator(bias)

    def kernel(grad_output: Tensor, input: Tensor, weight: Tensor) -> Any:
        grad_weight = allocate_weight()
        if layer.transposed:
            compute(read_gradient(grad_output), grad_weight, read_input(input), None)
            return grad_weight, sum_over_positions(grad_output) if bias else None
        grad_bias = allocate_bias() if allocate_bias else None
        compute(read_input(input), grad_weight, read_gradient(grad_output), grad_bias)
        return grad_weight, grad_bias

    return kernel
