"""Defines the matrix product and the convolution with an epilogue."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from uncliff.pytorch.kernels.cpu.convolution.fused import convolve
from uncliff.pytorch.kernels.cpu.convolution.layer import Direction
from uncliff.pytorch.kernels.cpu.epilogue import Activation, Combination, Epilogue
from uncliff.pytorch.kernels.cpu.fused.definition import (
    EPILOGUE,
    Launch,
    code_of,
    define,
    define_native,
    dense_strides,
    empty,
    epilogue_fields,
    in_order,
)


def _allocate(left: Tensor, right: Tensor, *_: Any) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _plan(left: Tensor, right: Tensor, bias: Tensor | None, other: Tensor | None, *epilogue: Any) -> Launch:
    strides = left.stride(), right.stride(), (right.shape[1], 1), (0, 0 if bias is None else bias.stride(0))
    product = {
        "batch": 1,
        "rows": left.shape[0],
        "columns": right.shape[1],
        "depth": left.shape[1],
        "dtypes": (code_of(left.dtype),) * 4,
        "strides": tuple((0, *each) for each in strides),
        "epilogue": epilogue_fields(*epilogue),
    }
    return Launch("multiply", "OneProduct", {"count": 1, "product": product}, (0, 1, 7, 2, 3, None))


# `other` is contiguous, in any shape.
PRODUCT = define_native(
    f"product(Tensor left, Tensor right, Tensor? bias, Tensor? other, {EPILOGUE}) -> Tensor",
    _plan,
    _allocate,
)


def _convolved_shape(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> list[Any]:
    strides, paddings, dilations, transposed, extras, groups = geometry
    shape = [input.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for axis, (stride, padding, dilation) in enumerate(zip(strides, paddings, dilations, strict=True)):
        length, lost = input.shape[2 + axis], dilation * (weight.shape[2 + axis] - 1) + 1 - 2 * padding
        shape.append(
            (length - 1) * stride + lost + extras[axis] if transposed else (length - lost) // stride + 1
        )
    return shape


def _allocate_convolution(*arguments: Any) -> Tensor:
    return empty(arguments[0], _convolved_shape(*arguments[:9]), arguments[9])


def _convolve(*arguments: Any) -> Tensor:
    order, scale, other, activation, combination, negative_slope = arguments[9:]
    epilogue = Epilogue(Activation(activation), Combination(combination), negative_slope)
    return in_order(convolve(*arguments[:9], epilogue, other, scale), order)  # type: ignore[call-arg]


def _plan_signal(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Launch:
    (stride,), (padding,), (dilation,), transposed, _, groups = arguments[:6]
    shape = _convolved_shape(input, weight, bias, *arguments[:6])
    # A transposed convolution is the input gradient of an ordinary one.
    sides = [(0, input.shape, input.stride()), (15, shape, dense_strides(shape, range(3)))]
    (source, in_shape, in_strides), (target, out_shape, out_strides) = sides[::-1] if transposed else sides
    fields = {
        "direction": int(Direction.INPUT_GRADIENT if transposed else Direction.FORWARD),
        "dtype": code_of(input.dtype),
        "batch": shape[0],
        "in_channels": in_shape[1],
        "out_channels": out_shape[1],
        "groups": groups,
        "multiplier": 1,
        "padding": (0, 0, padding),
        "bias_stride": 0 if bias is None else bias.stride(0),
        "epilogue": epilogue_fields(*arguments[-3:]),
    }
    sizes = {"in_size": in_shape[2], "out_size": out_shape[2], "kernel": weight.shape[2]}
    fields |= {
        name: (1, 1, size) for name, size in (sizes | {"stride": stride, "dilation": dilation}).items()
    }
    strides = {"input_strides": in_strides, "weight_strides": weight.stride(), "output_strides": out_strides}
    fields |= {name: (*each[:2], 0, 0, each[2]) for name, each in strides.items()}
    return Launch("signal", "Layer", fields, (source, 1, target, 2, 11, None, 10))


# The arguments of `torch.convolution`, the result's order of axes, and a float32 factor for each output channel.
_CONVOLUTION = (
    "(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool transposed, "
    f"int[] output_padding, int groups, int[] order, Tensor? scale, Tensor? other, {EPILOGUE}) -> Tensor"
)
CONVOLUTION = define(f"convolution{_CONVOLUTION}", _convolve, _allocate_convolution)
# In one dimension, along contiguous rows, for the layers that the planar kernel takes.
SIGNAL_CONVOLUTION = define_native(f"signal_convolution{_CONVOLUTION}", _plan_signal, _allocate_convolution)
