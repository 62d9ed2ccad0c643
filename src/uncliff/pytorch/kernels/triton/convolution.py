"""Builds a convolution's kernel, which allocates the results and runs a planned routine on the right device."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from uncliff.operators.problem import CONVOLUTION, Operand, Problem
from uncliff.pytorch.candidates.support.passes import ConvolutionPass
from uncliff.pytorch.candidates.support.strides import channel_order, strides_in_order
from uncliff.pytorch.kernels.triton import configurations
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import Routine, on_device_of
from uncliff.pytorch.kernels.triton.layer import Activation, Layer, Walk


@dataclass(frozen=True)
class TritonKernel:
    problem: Problem
    name: str
    chip: Chip
    layer: Layer
    result: Operand
    routine: Routine

    def with_outputs(self, outputs: tuple[Operand | None, ...]) -> TritonKernel:
        """Gives the same kernel, writing these strides directly."""
        wanted = outputs[0]
        if wanted is None or wanted == self.result or wanted.shape != self.result.shape:
            return self
        return convolution_kernel(self.problem, self.name, self.chip, wanted) or self

    def __call__(self, *operands: Any) -> Any:
        first: Tensor = operands[0]
        with on_device_of(first):
            result = first.new_empty_strided(self.result.shape, self.result.strides)
            if self.layer.direction == "weights":
                return result, self._gradients(first, operands[1], result)
            weight, bias = operands[1:] if self.problem.operator == CONVOLUTION else (operands[2], None)
            self.routine(first, weight, bias, result)
            return result

    def _gradients(self, grad_output: Tensor, input: Tensor, weight_gradient: Tensor) -> Tensor | None:
        """Gives the bias's."""
        sides = (grad_output, input) if self.problem.options["transposed"] else (input, grad_output)
        fused = self.layer.sums_bias and self.name in configurations.DEPTHWISE_NAMES
        bias = grad_output.new_empty(grad_output.shape[1]) if fused else None
        self.routine(*sides, weight_gradient, bias)
        if self.problem.options.get("bias") and not fused:
            return grad_output.sum((0, *range(2, grad_output.dim())))
        return bias


def convolution_kernel(
    problem: Problem, name: str, chip: Chip, result: Operand | None = None
) -> TritonKernel | None:
    if (described := _describe(problem, result)) is None:
        return None
    routine = configurations.plan(described[0], name, chip)
    return routine and TritonKernel(problem, name, chip, *described, routine)


@functools.lru_cache(maxsize=16)
def shortlist(problem: Problem, chip: Chip) -> list[str]:
    described = _describe(problem, None)
    return configurations.shortlist(described[0], chip) if described else []


def _describe(problem: Problem, result: Operand | None) -> tuple[Layer, Operand] | None:
    found = ConvolutionPass.of(problem, any_size=True)
    if found is None or not 1 <= found.rank <= 3 or not _shapes_agree(problem, found):
        return None
    result = result or _usual_result(problem, found)
    first, second = problem.operand(0), problem.operand(1)
    bias = problem.operands[2] if problem.operator == CONVOLUTION else None
    if found.direction == "weights":
        source, target = (first, second) if problem.options["transposed"] else (second, first)
        weight = result
    else:
        source, target = first, result
        weight = second if problem.operator == CONVOLUTION else problem.operand(2)

    backward = found.direction == "backward"
    geometry = zip(found.kernel, found.stride, found.padding, found.dilation, strict=True)
    walks = {axis: Walk.of(backward, *each) for axis, each in enumerate(geometry, start=2)}
    # A 1-D layer is often written as a 2-D one with a width of one. A video may have one frame, or more.
    used = [
        axis
        for axis in walks
        if max(source.shape[axis], target.shape[axis], weight.shape[axis]) > 1
        or walks[axis].padding
        or (axis, found.rank) == (2, 3)
    ]
    axes = (0, *(used or [2]))
    layer = Layer(
        direction=found.direction,
        dtype=problem.dtype,
        groups=found.groups,
        walks=(Walk.of(backward), *(walks[axis] for axis in axes[1:])),
        source=Activation.of(source, axes),
        target=Activation.of(target, axes),
        weight=weight,
        axes=axes,
        bias_stride=bias.strides[0] if bias else 0,
        sums_bias=bool(problem.options.get("bias")) and not problem.options["transposed"],
    )
    return layer, result


def _shapes_agree(problem: Problem, found: ConvolutionPass) -> bool:
    """Tells whether a layer's shapes agree. If not, stock raises, but a kernel would read outside its tensors."""
    if min(*found.stride, *found.dilation, *found.in_size, *found.out_size, found.groups) < 1:
        return False
    if found.in_channels % found.groups or found.out_channels % found.groups:
        return False
    sides = [
        (found.batch, found.in_channels, *found.in_size),
        (found.batch, found.out_channels, *found.out_size),
    ]
    input, output = reversed(sides) if problem.options["transposed"] else sides
    shapes = [each and each.shape for each in problem.operands]
    if problem.operator == CONVOLUTION:
        return shapes in ([input, found.weight_shape, None], [input, found.weight_shape, output[1:2]])
    return shapes == [output, input, found.weight_shape]


def _usual_result(problem: Problem, found: ConvolutionPass) -> Operand:
    if found.direction == "weights":
        shape, channels_last = found.weight_shape, problem.operand(2).channels_last
    elif found.direction == "forward":
        shape, channels_last = (found.batch, found.out_channels, *found.out_size), found.channels_last
    else:
        shape, channels_last = (found.batch, found.in_channels, *found.in_size), found.channels_last
    return Operand(problem.dtype, shape, strides_in_order(shape, channel_order(len(shape), channels_last)))
