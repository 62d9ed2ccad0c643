"""Defines batch, group, layer and RMS normalisation, and their backward passes.

The images of batch and group norm are dense, and those of one call have one layout. Parameters are contiguous,
and have one dtype.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu.fused.definition import (
    EPILOGUE,
    Launch,
    code_of,
    define_native,
    dense_strides,
    empty,
    epilogue_fields,
)
from uncliff.pytorch.kernels.cpu.rows import rowwise


def _parameter_dtype(input: Tensor, *parameters: Tensor | None) -> torch.dtype:
    return next((each.dtype for each in parameters if each is not None), input.dtype)


def _fields(input: Tensor, *parameters: Tensor | None) -> dict[str, Any]:
    return {
        "dtype": code_of(input.dtype),
        "parameter_dtype": code_of(_parameter_dtype(input, *parameters)),
        "batch": input.shape[0],
        "channels": input.shape[1],
        "positions": math.prod(input.shape[2:]),
    }


def _allocate_batch(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    dtype, channels = _parameter_dtype(input, *arguments[:4]), input.shape[1]
    running = 0 if arguments[2] is None else channels
    sizes = channels, channels, running, running
    statistics = (input.new_empty(size, dtype=dtype) for size in sizes)
    return input.new_empty(input.shape), *statistics, input.new_empty(input.shape if arguments[-1] else 0)


def _plan_batch(input: Tensor, *arguments: Any) -> Launch:
    parameters, (momentum, epsilon, _, *epilogue, keeps_unactivated) = arguments[:4], arguments[4:]
    fields = {"momentum": momentum, "epsilon": epsilon, "epilogue": epilogue_fields(*epilogue)}
    updated = (None, None) if parameters[2] is None else (15, 16)
    slots = 0, None, 12, 1, 2, 13, 14, None, 3, 4, *updated, 7, 17 if keeps_unactivated else None, None
    return Launch("batch_norm", "BatchNorm", _fields(input, *parameters) | fields, slots)


# Gives the output, the saved mean and inverse deviation, the new running statistics, and the activation's input.
BATCH_NORM = define_native(
    "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, float momentum, "
    f"float epsilon, Tensor? other, {EPILOGUE}, bool keeps_unactivated) -> ({', '.join(['Tensor'] * 6)})",
    _plan_batch,
    _allocate_batch,
)


def _allocate_batch_backward(
    gradient: Tensor, input: Tensor, mean: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    passed = input.new_empty(input.shape if arguments[-1] else 0)
    return input.new_empty(input.shape), mean.new_empty(mean.shape), mean.new_empty(mean.shape), passed


def _plan_batch_backward(gradient: Tensor, input: Tensor, mean: Tensor, *arguments: Any) -> Launch:
    *epilogue, keeps_passed = arguments[4:]
    slots = 1, 0, 11, 4, 13, 2, 3, 12, None, None, None, None, 6, 14 if keeps_passed else 11, 5
    fields = _fields(input, mean) | {"epilogue": epilogue_fields(*epilogue)}
    return Launch("batch_norm", "BatchNorm", fields, slots)


# The epilogue's slope comes first: at `other` or, without one, at the normalised input. The last result is the
# gradient that has passed through it.
BATCH_NORM_BACKWARD = define_native(
    "batch_norm_backward(Tensor gradient, Tensor input, Tensor mean, Tensor inverse_deviation, Tensor? weight, "
    f"Tensor? bias, Tensor? other, {EPILOGUE}, bool keeps_passed) -> (Tensor, Tensor, Tensor, Tensor)",
    _plan_batch_backward,
    _allocate_batch_backward,
)


def _image_like(input: Tensor, channels_last: bool) -> Tensor:
    return empty(input, input.shape, [0, *range(2, input.dim()), 1] if channels_last else range(input.dim()))


def _allocate_group(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, channels_last: bool, *_: Any
) -> tuple[Tensor, ...]:
    dtype = _parameter_dtype(input, weight, bias)
    statistics = (input.new_empty(input.shape[0], groups, dtype=dtype) for _ in range(2))
    return _image_like(input, channels_last), *statistics


def _plan_group(input: Tensor, weight: Tensor | None, bias: Tensor | None, *arguments: Any) -> Launch:
    groups, channels_last, epsilon, *epilogue = arguments
    fields = {"groups": groups, "channels_last": channels_last, "epsilon": epsilon, "persists": 1}
    fields |= _fields(input, weight, bias) | {"epilogue": epilogue_fields(*epilogue)}
    return Launch("group_norm", "GroupNorm", fields, (0, None, 9, 1, 2, 10, 11, None))


GROUP_NORM = define_native(
    "group_norm(Tensor input, Tensor? weight, Tensor? bias, int groups, bool channels_last, float epsilon, "
    f"{EPILOGUE}) -> (Tensor, Tensor, Tensor)",
    _plan_group,
    _allocate_group,
)


def _allocate_group_backward(
    gradient: Tensor, input: Tensor, mean: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    return _image_like(input, arguments[-1]), mean.new_empty(input.shape[1]), mean.new_empty(input.shape[1])


def _plan_group_backward(gradient: Tensor, input: Tensor, mean: Tensor, *arguments: Any) -> Launch:
    fields = {"groups": mean.shape[1], "channels_last": arguments[-1], "persists": 1}
    return Launch("group_norm", "GroupNorm", fields | _fields(input, mean), (1, 0, 6, 4, 8, 2, 3, 7))


GROUP_NORM_BACKWARD = define_native(
    "group_norm_backward(Tensor gradient, Tensor input, Tensor mean, Tensor inverse_deviation, Tensor? weight, "
    "bool channels_last) -> (Tensor, Tensor, Tensor)",
    _plan_group_backward,
    _allocate_group_backward,
)


def _row_fields(input: Tensor, gradient: Tensor, *arguments: Any) -> dict[str, Any]:
    weight, bias, centres, epsilon, order = arguments
    strides = input.stride(), gradient.stride(), dense_strides(input.shape, order)

    def index(axes: slice) -> dict[str, Any]:
        sizes = tuple(input.shape[axes])
        return {"rank": len(sizes), "sizes": sizes, "strides": tuple(tuple(each[axes]) for each in strides)}

    return {
        "function": rowwise.LAYER_NORM if centres else rowwise.RMS_NORM,
        "dtype": code_of(input.dtype),
        "parameter_dtype": code_of(_parameter_dtype(input, weight, bias)),
        "epsilon": epsilon,
        "rows": index(slice(-1)),
        "columns": index(slice(-1, None)),
    }


def _plan_rows(input: Tensor, *arguments: Any) -> Launch:
    fields = _row_fields(input, input, *arguments) | {"bounded": 1}
    return Launch("rowwise", "Rowwise", fields, (0, None, 6, 1, 2, None, None, None))


def _plan_rows_backward(gradient: Tensor, input: Tensor, *arguments: Any) -> Launch:
    of_weight, of_bias = (
        None if each is None else slot for each, slot in zip(arguments, (8, 9), strict=False)
    )
    slots = 1, 0, 7, 2, of_bias, None, None, of_weight
    return Launch("rowwise", "Rowwise", _row_fields(input, gradient, *arguments), slots)


def _allocate_rows_backward(gradient: Tensor, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    parameters = (input.new_empty(0) if each is None else torch.empty_like(each) for each in arguments[:2])
    return empty(input, input.shape, arguments[-1]), *parameters


# Along the last of two to five axes, in any layout. It is layer norm if it `centres`, and else RMS norm with no bias.
_ROWS = "Tensor input, Tensor? weight, Tensor? bias, bool centres, float epsilon, int[] order"
ROW_NORM = define_native(
    f"row_norm({_ROWS}) -> Tensor", _plan_rows, lambda input, *rest: empty(input, input.shape, rest[-1])
)
ROW_NORM_BACKWARD = define_native(
    f"row_norm_backward(Tensor gradient, {_ROWS}) -> (Tensor, Tensor, Tensor)",
    _plan_rows_backward,
    _allocate_rows_backward,
)


class RowNorm(torch.autograd.Function):
    """Takes the operator's arguments, and saves no tensor but those."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:3])
        ctx.options = arguments[3:]
        return ROW_NORM(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        pairs = zip(
            ctx.saved_tensors, ROW_NORM_BACKWARD(*gradients, *ctx.saved_tensors, *ctx.options), strict=True
        )
        return *(None if given is None else found for given, found in pairs), None, None, None
