"""Describes any convolution problem as one of three passes of a layer that is not transposed.

A transposed layer is an ordinary one run backwards, so a rewrite that supplies the three passes
serves both kinds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import CONVOLUTION, WEIGHT_GRADIENT, Problem
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.candidates.support.limits import is_ordinary, onednn_supports, workspace_bytes
from uncliff.pytorch.candidates.support.splitting import in_pieces
from uncliff.pytorch.candidates.support.strides import channel_order, empty_in_order
from uncliff.pytorch.tensors import Kernel


@dataclass(frozen=True)
class ConvolutionPass:
    direction: Literal["forward", "backward", "weights"]
    batch: int
    groups: int
    in_channels: int
    out_channels: int
    in_size: Sizes
    out_size: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    channels_last: bool  # The layout that stock most likely answers in.
    workspace_bytes: int

    @staticmethod
    def of(problem: Problem, *, any_size: bool = False) -> ConvolutionPass | None:
        layer = Convolution.of(problem)
        if layer is None or not is_ordinary(problem, any_size=any_size) or min(layer.padding) < 0:
            return None
        sides = [(layer.in_channels, layer.in_size), (layer.out_channels, layer.out_size)]
        if layer.transposed:
            if any(extra >= step for extra, step in zip(layer.output_padding, layer.stride, strict=True)):
                return None  # No ordinary layer maps such an output back to the input's size.
            sides.reverse()
        forward = (problem.operator == CONVOLUTION) != layer.transposed
        return ConvolutionPass(
            direction="weights"
            if problem.operator == WEIGHT_GRADIENT
            else "forward"
            if forward
            else "backward",
            batch=layer.batch,
            groups=layer.groups,
            in_channels=sides[0][0],
            out_channels=sides[1][0],
            in_size=sides[0][1],
            out_size=sides[1][1],
            kernel=layer.kernel,
            stride=layer.stride,
            padding=layer.padding,
            dilation=layer.dilation,
            channels_last=layer.rank > 1
            and (layer.input.channels_last or (layer.weight.channels_last and math.prod(layer.kernel) > 1)),
            workspace_bytes=workspace_bytes(problem),
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.group_inputs == 1

    @property
    def strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def weight_shape(self) -> Sizes:
        return (self.out_channels, self.group_inputs, *self.kernel)

    def new_input(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape = (self.batch, self.in_channels, *self.in_size)
        return empty_in_order(like, shape, channel_order(len(shape), self.channels_last), dtype)

    def new_output(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape = (self.batch, self.out_channels, *self.out_size)
        return empty_in_order(like, shape, channel_order(len(shape), self.channels_last), dtype)


@dataclass(frozen=True)
class Rewrite:
    # Each of the first two takes the input or the output, the weight and the bias.
    forward: Callable[[ConvolutionPass, Tensor, Tensor, Tensor | None], Tensor] | None
    backward: Callable[[ConvolutionPass, Tensor, Tensor, Tensor | None], Tensor] | None
    weights: Callable[[ConvolutionPass, Tensor, Tensor], Tensor] | None  # input, output
    accepts: Callable[[ConvolutionPass], bool] = lambda layer: True

    def build(self, problem: Problem) -> Kernel | None:
        layer = ConvolutionPass.of(problem)
        if layer is None or not self.accepts(layer):
            return None
        if layer.direction == "weights":
            return self._weight_gradient(problem, layer)
        compute = self.forward if layer.direction == "forward" else self.backward
        if compute is None:
            return None
        if problem.operator == CONVOLUTION:
            return lambda input, weight, bias: compute(layer, input, weight, bias)
        return lambda grad_output, input, weight: compute(layer, grad_output, weight, None)

    def build_for_float32(self, problem: Problem) -> Kernel | None:
        """Builds only in float32, for a rewrite whose transforms need the spare digits."""
        return self.build(problem) if problem.dtype == "float32" else None

    def build_in_pieces(self, problem: Problem) -> Kernel | None:
        """Builds in pieces, for a rewrite whose temporaries are about as large as its operands."""
        return None if self.build(problem) is None else in_pieces(problem, self.build)

    def _weight_gradient(self, problem: Problem, layer: ConvolutionPass) -> Kernel | None:
        compute = self.weights
        if compute is None:
            return None
        transposed, with_bias = problem.options["transposed"], problem.options.get("bias")

        def kernel(grad_output: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
            sides = (grad_output, input) if transposed else (input, grad_output)
            return compute(layer, *sides).to(weight.dtype), _bias_gradient(grad_output) if with_bias else None

        return kernel


def promising_when(condition: Callable[[ConvolutionPass, Problem], bool]) -> Callable[[Problem], bool]:
    return lambda problem: (layer := ConvolutionPass.of(problem)) is not None and condition(layer, problem)


def is_common_on_onednn(layer: ConvolutionPass, problem: Problem) -> bool:
    """Tells whether it is a dense 3x3 layer with whole vectors of channels, which oneDNN tunes in every pass."""
    plain = layer.kernel == (3, 3) and layer.groups == 1 and not layer.strided and not layer.dilated
    served = problem.device_type == "cpu" and problem.dtype == "float32" and onednn_supports("float32")
    return plain and served and layer.in_channels % 16 == layer.out_channels % 16 == 0


def add_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result.add_(bias.reshape(-1, *[1] * (result.dim() - 2)))


def mirrored(weight: Tensor, groups: int) -> Tensor:
    """Gives the weight with which a forward convolution computes the backward pass."""
    swapped: Tensor = weight.unflatten(0, (groups, -1)).transpose(1, 2)
    return swapped.flip(list(range(3, swapped.dim()))).flatten(0, 1)


def reversed_pass(layer: ConvolutionPass) -> ConvolutionPass:
    """Gives the forward pass that, with `mirrored` weights, is an unstrided layer's backward pass.

    Its padding may be negative, which crops.
    """
    axes = zip(layer.kernel, layer.padding, layer.dilation, strict=True)
    return replace(
        layer,
        direction="forward",
        in_channels=layer.out_channels,
        out_channels=layer.in_channels,
        in_size=layer.out_size,
        out_size=layer.in_size,
        padding=tuple(gap * (taps - 1) - pad for taps, pad, gap in axes),
    )


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.convolution(input, weight, bias, stride, padding, dilation, False, (0,), groups)


def weight_gradient(
    input: Tensor,
    output: Tensor,
    kernel: Sizes,
    groups: int,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
) -> Tensor:
    unread = input.new_empty(output.shape[1], input.shape[1] // groups, *kernel)
    gradient: Tensor = torch.ops.aten.convolution_backward.default(
        output, input, unread, None, stride, padding, dilation, False, (0,), groups, (False, True, False)
    )[1]
    return gradient


def _bias_gradient(grad_output: Tensor) -> Tensor:
    return grad_output.sum((0, *range(2, grad_output.dim())), dtype=torch.float32).to(grad_output.dtype)
