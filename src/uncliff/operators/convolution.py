"""Describes convolutions, and the geometry that their three passes share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from uncliff.operators.family import Axis, Family, Structure, axes_of, by, suffixed
from uncliff.operators.problem import (
    CONVOLUTION,
    CONVOLUTIONS,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Operand,
    Problem,
)

# In the order that ATen's convolutions take them.
CONVOLUTION_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_PerAxis = tuple[int, ...]


@dataclass(frozen=True)
class Convolution:
    input: Operand
    weight: Operand
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    transposed: bool
    groups: int
    same: bool = False  # TensorFlow's SAME, which may pad one side more than the other.

    @staticmethod
    @lru_cache(maxsize=256)
    def of(problem: Problem) -> Convolution | None:
        if problem.operator not in CONVOLUTIONS:
            return None
        first = 0 if problem.operator == CONVOLUTION else 1
        weight = problem.operand(first + 1)
        rank = len(weight.shape) - 2
        return Convolution(
            input=problem.operand(first),
            weight=weight,
            stride=problem.numbers("stride", rank),
            padding=problem.numbers("padding", rank),
            dilation=problem.numbers("dilation", rank),
            output_padding=problem.numbers("output_padding", rank),
            transposed=bool(problem.options["transposed"]),
            groups=problem.number("groups"),
            same=bool(problem.options.get("same")),
        )

    @property
    def arguments(self) -> tuple[_PerAxis, _PerAxis, _PerAxis, bool, _PerAxis, int]:
        """Lists the options in the order that ATen's convolutions take them."""
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def batch(self) -> int:
        return self.input.shape[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    @property
    def in_channels(self) -> int:
        return self.input.shape[1]

    @property
    def out_channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.in_channels

    @property
    def in_size(self) -> tuple[int, ...]:
        return self.input.shape[2:]

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(self.out_side(axis, size) for axis, size in enumerate(self.in_size))

    def out_side(self, axis: int, size: int) -> int:
        """Returns the output's size along a spatial axis, for an input of this size."""
        reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1 - 2 * self.padding[axis]
        if self.transposed:
            return (size - 1) * self.stride[axis] + reach + self.output_padding[axis]
        return -(-size // self.stride[axis]) if self.same else (size - reach) // self.stride[axis] + 1

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.batch, self.out_channels, *self.out_size)

    @property
    def is_valid(self) -> bool:
        """Says whether the shapes and options fit each other. Only stock may refuse those that do not."""
        per_axis = (self.stride, self.dilation, self.padding, self.output_padding, self.in_size)
        if any(len(each) != self.rank for each in per_axis):
            return False
        filters, each_group = self.weight.shape[:2]
        return (
            min(self.groups, *self.stride, *self.dilation) > 0
            and min(*self.padding, *self.output_padding) >= 0
            and all(
                extra < (stride if self.transposed else 1)
                for stride, extra in zip(self.stride, self.output_padding, strict=True)
            )
            and filters % self.groups == 0
            and self.in_channels == (filters if self.transposed else each_group * self.groups)
            and min(self.out_shape) > 0
        )

    @property
    def flops(self) -> int:
        """Counts one pass, by the direct method, with taps on the padding counted."""
        positions = math.prod(self.in_size if self.transposed else self.out_size)
        return 2 * self.batch * positions * self.weight.elements


def _convolution(problem: Problem) -> Structure | None:
    layer = Convolution.of(problem)
    if layer is None or not layer.rank == len(layer.in_size) > 0 or layer.groups < 1:
        return None
    batch, _, *sides = image = axes_of(layer.input)
    weight, bias = axes_of(layer.weight), (Axis(layer.out_channels),)
    result = (batch, *bias, *(Axis.derived(partial(layer.out_side, n), side) for n, side in enumerate(sides)))
    outputs = {CONVOLUTION: [result], INPUT_GRADIENT: [image], WEIGHT_GRADIENT: [weight]}
    variety = "transposed " if layer.transposed else "depthwise " if layer.depthwise else ""
    return Structure(
        [image, weight, None] if problem.operator == CONVOLUTION else [result, image, weight],
        outputs[problem.operator],
        free=(batch, *sides),
        independent=(batch,),
        flops=layer.flops,
        reads={INPUT_GRADIENT: {1: 0}, WEIGHT_GRADIENT: {2: 0}}.get(problem.operator, {}),
        title=f"{variety}convolution",
        shapes=_described(layer),
    )


def _described(layer: Convolution) -> str:
    parts = [f"{by(layer.input.shape)} to {layer.out_channels} channels", f"kernel {by(layer.kernel)}"]
    for name, values in (("stride", layer.stride), ("dilation", layer.dilation)):
        if set(values) != {1}:
            parts.append(f"{name} {by(values)}")
    if layer.groups > 1 and not layer.depthwise:
        parts.append(f"{layer.groups} groups")
    if layer.input.channels_last:
        parts.append("channels last")
    return ", ".join(parts)


_BACK_ENDS = """cudnn_convolution cudnn_convolution_transpose miopen_convolution miopen_convolution_transpose
    miopen_depthwise_convolution mkldnn_convolution mps_convolution _mps_convolution _conv_depthwise2d
    conv_depthwise3d _slow_conv2d slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d
    slow_conv_transpose3d _nnpack_spatial_convolution"""
CONVOLUTIONAL = Family(
    "convolution",
    CONVOLUTION,
    structure=_convolution,
    input_gradient=INPUT_GRADIENT,
    weight_gradient=WEIGHT_GRADIENT,
    aliases=f"""_convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d convolution_overrideable convolution_backward_overrideable thnn_conv2d
        _slow_conv2d_forward slow_conv3d slow_conv3d_forward {_BACK_ENDS} {suffixed(_BACK_ENDS)}""",
    kernels=r"conv(?!ert|ersion)|^igemm_|im[23]d2col|im2col|col2im|vol2col|col2vol|winograd|fprop|dgrad|wgrad"
    r"|[sh]\d*cudnn_\d|implicit_gemm|^fft2d_",
)
FAMILIES = (CONVOLUTIONAL,)
