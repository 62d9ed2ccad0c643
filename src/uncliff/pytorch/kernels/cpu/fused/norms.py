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
    Arguments,
    Launch,
    code_of,
    define_native,
    dense_strides,
    empty,
    epilogue_fields,
)
from uncliff.pytorch.kernels.cpu.rows import rowwise

_TENSORS = "INPUT GRADIENT OUTPUT SCALE SHIFT SAVED_MEAN SAVED_INVERSE_DEVIATION SCALE_GRADIENT"
_BATCH_TENSORS = f"""{_TENSORS} RUNNING_MEAN RUNNING_VARIANCE NEW_MEAN NEW_VARIANCE RESIDUAL BEFORE_ACTIVATION
    FORWARD_SHIFT"""
_FORWARD = {"INPUT": "input", "OUTPUT": "output", "SCALE": "weight", "SHIFT": "bias"}
_BACKWARD = {
    "INPUT": "input",
    "GRADIENT": "gradient",
    "OUTPUT": "of_input",
    "SCALE": "weight",
    "SHIFT": "of_bias",
    "SCALE_GRADIENT": "of_weight",
}
_MOMENTS = {"SAVED_MEAN": "mean", "SAVED_INVERSE_DEVIATION": "inverse_deviation"}
_MOMENTS_SCHEMA = "Tensor mean, Tensor inverse_deviation"
_GRADIENTS_SCHEMA = "Tensor of_input, Tensor of_weight, Tensor of_bias"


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


def _batch_parameters(given: Arguments) -> tuple[Tensor | None, ...]:
    return given.weight, given.bias, given.running_mean, given.running_variance


def _allocate_batch(given: Arguments) -> tuple[Tensor, ...]:
    input = given.input
    dtype, channels = _parameter_dtype(input, *_batch_parameters(given)), input.shape[1]
    running = 0 if given.running_mean is None else channels
    statistics = (input.new_empty(size, dtype=dtype) for size in (channels, channels, running, running))
    unactivated = input.new_empty(input.shape if given.keeps_unactivated else 0)
    return input.new_empty(input.shape), *statistics, unactivated


def _plan_batch(given: Arguments) -> Launch:
    fields = {"momentum": given.momentum, "epsilon": given.epsilon, "epilogue": epilogue_fields(given)}
    updates = given.running_mean is not None
    slots = given.slots(
        _BATCH_TENSORS,
        **_FORWARD,
        **_MOMENTS,
        RUNNING_MEAN="running_mean",
        RUNNING_VARIANCE="running_variance",
        NEW_MEAN="new_mean" if updates else None,
        NEW_VARIANCE="new_variance" if updates else None,
        RESIDUAL="other",
        BEFORE_ACTIVATION="unactivated" if given.keeps_unactivated else None,
    )
    return Launch("batch_norm", "BatchNorm", _fields(given.input, *_batch_parameters(given)) | fields, slots)


BATCH_NORM = define_native(
    "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_variance, "
    f"float momentum, float epsilon, Tensor? other, {EPILOGUE}, bool keeps_unactivated) "
    f"-> (Tensor output, {_MOMENTS_SCHEMA}, Tensor new_mean, Tensor new_variance, Tensor unactivated)",
    _plan_batch,
    _allocate_batch,
)


def _allocate_batch_backward(given: Arguments) -> tuple[Tensor, ...]:
    input, mean = given.input, given.mean
    passed = input.new_empty(input.shape if given.keeps_passed else 0)
    return input.new_empty(input.shape), mean.new_empty(mean.shape), mean.new_empty(mean.shape), passed


def _plan_batch_backward(given: Arguments) -> Launch:
    passed = "passed" if given.keeps_passed else "of_input"
    slots = given.slots(
        _BATCH_TENSORS,
        **_BACKWARD,
        **_MOMENTS,
        RESIDUAL="other",
        BEFORE_ACTIVATION=passed,
        FORWARD_SHIFT="bias",
    )
    fields = _fields(given.input, given.mean) | {"epilogue": epilogue_fields(given)}
    return Launch("batch_norm", "BatchNorm", fields, slots)


# The epilogue's slope comes first: at `other` or, without one, at the normalised input. `passed` is the
# gradient that has passed through it.
BATCH_NORM_BACKWARD = define_native(
    f"batch_norm_backward(Tensor gradient, Tensor input, {_MOMENTS_SCHEMA}, Tensor? weight, Tensor? bias, "
    f"Tensor? other, {EPILOGUE}, bool keeps_passed) -> ({_GRADIENTS_SCHEMA}, Tensor passed)",
    _plan_batch_backward,
    _allocate_batch_backward,
)


def _image_like(input: Tensor, channels_last: bool) -> Tensor:
    return empty(input, input.shape, [0, *range(2, input.dim()), 1] if channels_last else range(input.dim()))


def _allocate_group(given: Arguments) -> tuple[Tensor, ...]:
    input, dtype = given.input, _parameter_dtype(given.input, given.weight, given.bias)
    statistics = (input.new_empty(input.shape[0], given.groups, dtype=dtype) for _ in range(2))
    return _image_like(input, given.channels_last), *statistics


def _plan_group(given: Arguments) -> Launch:
    fields = {"groups": given.groups, "channels_last": given.channels_last, "epsilon": given.epsilon}
    fields |= _fields(given.input, given.weight, given.bias)
    fields |= {"epilogue": epilogue_fields(given), "persists": 1}
    return Launch("group_norm", "GroupNorm", fields, given.slots(_TENSORS, **_FORWARD, **_MOMENTS))


GROUP_NORM = define_native(
    "group_norm(Tensor input, Tensor? weight, Tensor? bias, int groups, bool channels_last, float epsilon, "
    f"{EPILOGUE}) -> (Tensor output, {_MOMENTS_SCHEMA})",
    _plan_group,
    _allocate_group,
)


def _allocate_group_backward(given: Arguments) -> tuple[Tensor, ...]:
    parameters = (given.mean.new_empty(given.input.shape[1]) for _ in range(2))
    return _image_like(given.input, given.channels_last), *parameters


def _plan_group_backward(given: Arguments) -> Launch:
    fields = {"groups": given.mean.shape[1], "channels_last": given.channels_last, "persists": 1}
    fields |= _fields(given.input, given.mean)
    return Launch("group_norm", "GroupNorm", fields, given.slots(_TENSORS, **_BACKWARD, **_MOMENTS))


GROUP_NORM_BACKWARD = define_native(
    f"group_norm_backward(Tensor gradient, Tensor input, {_MOMENTS_SCHEMA}, Tensor? weight, bool channels_last) "
    f"-> ({_GRADIENTS_SCHEMA})",
    _plan_group_backward,
    _allocate_group_backward,
)


def _row_fields(given: Arguments, gradient: Tensor) -> dict[str, Any]:
    input = given.input
    strides = input.stride(), gradient.stride(), dense_strides(input.shape, given.order)

    def index(axes: slice) -> dict[str, Any]:
        sizes = tuple(input.shape[axes])
        return {"rank": len(sizes), "sizes": sizes, "strides": tuple(tuple(each[axes]) for each in strides)}

    return {
        "function": rowwise.LAYER_NORM if given.centres else rowwise.RMS_NORM,
        "dtype": code_of(input.dtype),
        "parameter_dtype": code_of(_parameter_dtype(input, given.weight, given.bias)),
        "epsilon": given.epsilon,
        "rows": index(slice(-1)),
        "columns": index(slice(-1, None)),
    }


def _plan_rows(given: Arguments) -> Launch:
    fields = _row_fields(given, given.input) | {"bounded": 1}
    return Launch("rowwise", "Rowwise", fields, given.slots(_TENSORS, **_FORWARD))


def _allocate_rows(given: Arguments) -> Tensor:
    return empty(given.input, given.input.shape, given.order)


def _plan_rows_backward(given: Arguments) -> Launch:
    wanted = {
        "SCALE_GRADIENT": None if given.weight is None else "of_weight",
        "SHIFT": None if given.bias is None else "of_bias",
    }
    slots = given.slots(_TENSORS, **{**_BACKWARD, **wanted})
    return Launch("rowwise", "Rowwise", _row_fields(given, given.gradient), slots)


def _allocate_rows_backward(given: Arguments) -> tuple[Tensor, ...]:
    parameters = given.weight, given.bias
    gradients = (given.input.new_empty(0) if it is None else torch.empty_like(it) for it in parameters)
    return _allocate_rows(given), *gradients


# Along the last of two to five axes, in any layout. It is layer norm if it `centres`, and else RMS norm with no bias.
_ROWS = "Tensor input, Tensor? weight, Tensor? bias, bool centres, float epsilon, int[] order"
ROW_NORM = define_native(f"row_norm({_ROWS}) -> Tensor output", _plan_rows, _allocate_rows)
ROW_NORM_BACKWARD = define_native(
    f"row_norm_backward(Tensor gradient, {_ROWS}) -> ({_GRADIENTS_SCHEMA})",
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
