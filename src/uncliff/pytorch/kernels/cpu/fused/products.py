"""Defines the matrix product and the convolution with an epilogue."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from uncliff.pytorch.kernels.cpu.convolution.fused import convolve
from uncliff.pytorch.kernels.cpu.convolution.layer import Direction
from uncliff.pytorch.kernels.cpu.epilogue import Activation, Combination, Epilogue
from uncliff.pytorch.kernels.cpu.fused.definition import (
    EPILOGUE,
    Arguments,
    Launch,
    code_of,
    define,
    define_native,
    dense_strides,
    empty,
    epilogue_fields,
    in_order,
)

_TENSORS = "LEFT RIGHT RESULT ADDEND OTHER UNACTIVATED"
_SIGNAL_TENSORS = "INPUT WEIGHT OUTPUT BIAS OTHER UNACTIVATED CHANNEL_SCALE"


def _allocate(given: Arguments) -> Any:
    return given.left.new_empty(given.left.shape[0], given.right.shape[1])


def _plan(given: Arguments) -> Launch:
    left, right, bias = given.left, given.right, given.bias
    strides = left.stride(), right.stride(), (right.shape[1], 1), (0, 0 if bias is None else bias.stride(0))
    product = {
        "batch": 1,
        "rows": left.shape[0],
        "columns": right.shape[1],
        "depth": left.shape[1],
        "dtypes": (code_of(left.dtype),) * 4,
        "strides": tuple((0, *each) for each in strides),
        "epilogue": epilogue_fields(given),
    }
    slots = given.slots(_TENSORS, LEFT="left", RIGHT="right", RESULT="output", ADDEND="bias", OTHER="other")
    return Launch("multiply", "OneProduct", {"count": 1, "product": product}, slots)


# `other` is contiguous, in any shape.
PRODUCT = define_native(
    f"product(Tensor left, Tensor right, Tensor? bias, Tensor? other, {EPILOGUE}) -> Tensor output",
    _plan,
    _allocate,
)


def _convolved_shape(given: Arguments) -> list[Any]:
    input, weight, transposed = given.input, given.weight, given.transposed
    shape = [input.shape[0], weight.shape[1] * given.groups if transposed else weight.shape[0]]
    for axis, stride in enumerate(given.stride):
        length, reach = input.shape[2 + axis], given.dilation[axis] * (weight.shape[2 + axis] - 1) + 1
        lost = reach - 2 * given.padding[axis]
        grown = (length - 1) * stride + lost + given.output_padding[axis]
        shape.append(grown if transposed else (length - lost) // stride + 1)
    return shape


def _allocate_convolution(given: Arguments) -> Tensor:
    return empty(given.input, _convolved_shape(given), given.order)


def _convolve(*arguments: Any) -> Tensor:
    order, scale, other, activation, combination, negative_slope = arguments[9:]
    epilogue = Epilogue(Activation(activation), Combination(combination), negative_slope)
    return in_order(convolve(*arguments[:9], epilogue, other, scale), order)  # type: ignore[call-arg]


def _plan_signal(given: Arguments) -> Launch:
    input, weight, bias, transposed = given.input, given.weight, given.bias, given.transposed
    (stride,), (padding,), (dilation,) = given.stride, given.padding, given.dilation
    shape = _convolved_shape(given)
    # A transposed convolution is the input gradient of an ordinary one.
    sides = [("input", input.shape, input.stride()), ("output", shape, dense_strides(shape, range(3)))]
    (source, in_shape, in_strides), (target, out_shape, out_strides) = sides[::-1] if transposed else sides
    fields = {
        "direction": int(Direction.INPUT_GRADIENT if transposed else Direction.FORWARD),
        "dtype": code_of(input.dtype),
        "batch": shape[0],
        "in_channels": in_shape[1],
        "out_channels": out_shape[1],
        "groups": given.groups,
        "multiplier": 1,
        "padding": (0, 0, padding),
        "bias_stride": 0 if bias is None else bias.stride(0),
        "epilogue": epilogue_fields(given),
    }
    sizes = {"in_size": in_shape[2], "out_size": out_shape[2], "kernel": weight.shape[2]}
    fields |= {
        name: (1, 1, size) for name, size in (sizes | {"stride": stride, "dilation": dilation}).items()
    }
    strides = {"input_strides": in_strides, "weight_strides": weight.stride(), "output_strides": out_strides}
    fields |= {name: (*each[:2], 0, 0, each[2]) for name, each in strides.items()}
    names = {"WEIGHT": "weight", "BIAS": "bias", "OTHER": "other", "CHANNEL_SCALE": "scale"}
    return Launch(
        "signal", "Layer", fields, given.slots(_SIGNAL_TENSORS, INPUT=source, OUTPUT=target, **names)
    )


# The arguments of `torch.convolution`, the result's order of axes, and a float32 factor for each output channel.
_CONVOLUTION = (
    "(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool transposed, "
    f"int[] output_padding, int groups, int[] order, Tensor? scale, Tensor? other, {EPILOGUE}) "
    "-> Tensor output"
)
CONVOLUTION: Any = define(
    f"convolution{_CONVOLUTION}",
    _convolve,
    lambda *arguments: _allocate_convolution(Arguments(CONVOLUTION._schema, arguments)),
)
# In one dimension, along contiguous rows, for the layers that the planar kernel takes.
SIGNAL_CONVOLUTION = define_native(f"signal_convolution{_CONVOLUTION}", _plan_signal, _allocate_convolution)
