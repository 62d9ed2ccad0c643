"""Says which operators and calls a policy can serve, and when two calls are the same problem."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import (
    BATCH_NORM,
    BATCH_NORM_BACKWARD,
    CONVOLUTIONS,
    DROPOUT_MASK,
    FUSED_ATTENTION,
    FUSED_ATTENTION_BACKWARD,
    MATRIX_PRODUCTS,
    MPS_LINEARS,
)
from uncliff.operators.recurrent import ONEDNN_LAYERS
from uncliff.pytorch.devices.gpus import GPU_KINDS
from uncliff.pytorch.hooks.overriding import can_hook
from uncliff.pytorch.hooks.schema import OPAQUE, Schema, schema_of
from uncliff.pytorch.tensors import TensorOperands

HEAVY_OPERATORS = (
    *CONVOLUTIONS,
    *MATRIX_PRODUCTS,
    *COMPOSITE_OPERATORS,
    *(MPS_LINEARS if "mps" in GPU_KINDS else ()),
    BATCH_NORM,
    BATCH_NORM_BACKWARD,
    DROPOUT_MASK,
    "baddbmm",
    *ONEDNN_LAYERS,
    FUSED_ATTENTION,
    FUSED_ATTENTION_BACKWARD,
    "native_layer_norm",
    "native_layer_norm_backward",
    "gelu",
    "gelu_backward",
)
HEAVY_NAMES = {*HEAVY_OPERATORS, "convolution_backward"}
_PLAIN_TYPES = {bool, int, float, type(None)}
_NAMED_TYPES = {str, torch.dtype, torch.layout, torch.memory_format, torch.device}
_OPTION_TYPES = {*_PLAIN_TYPES, *_NAMED_TYPES, list}  # A heavy operator's lists hold only sizes and flags.


def is_known(operator: str) -> bool:
    """Says whether a policy can serve this operator, now or once its library is loaded."""
    if operator in COMPOSITE_OPERATORS:
        return hasattr(torch.ops.aten, operator)  # RMS normalisation came with PyTorch 2.4.
    return "::" in operator or is_routable(operator)


def is_routable(operator: str) -> bool:
    try:
        schema = schema_of(operator)
    except LookupError:
        return False
    return operator in HEAVY_OPERATORS or (can_hook(schema.operator.name()) and schema.returns_tensors)


def are_plain_tensors(operands: TensorOperands) -> bool:
    """Says whether these are real numbers on one device, with the first operand among them."""
    if not operands or (first := operands[0]) is None:
        return False
    return all(
        each is None
        or (each.numel() and each.device == first.device and not (each.is_complex() or each.is_neg()))
        for each in operands
    )


def is_routed(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Says whether a policy is asked about this call of plain tensors, once its operator is hooked."""
    operands, name = schema.operands(args, kwargs), schema.name
    if name == "cudnn_batch_norm_backward":  # Its last operand is usually empty, and only cuDNN reads it.
        operands = operands[:-1]
    if not are_plain_tensors(operands):
        return False
    if name not in HEAVY_NAMES:
        is_plain = not schema.is_random and schema.has_plain_result(operands) and "out" not in kwargs
        return is_plain and OPAQUE not in schema.options(args, kwargs).values()
    if not all(type(it) in _OPTION_TYPES or isinstance(it, Tensor) for it in (*args, *kwargs.values())):
        return False
    if name in MPS_LINEARS and not args[0].is_mps:  # Elsewhere it becomes a product.
        return False
    return bool(args[0].is_floating_point() and (args[0].is_cpu or name != DROPOUT_MASK))


def heavy_route_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Gives a quicker key than `call_key`, for operators of floating-point tensors on one device."""
    key: list[Any] = [args[0].device, *kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is list:
            key.append(tuple(value))
        elif type(value) in _PLAIN_TYPES or not isinstance(value, Tensor):  # The first test is much quicker.
            key.append(value)
        else:
            key += (value.shape, value.stride(), value.dtype)
    return tuple(key)


def call_key(values: Iterable[Any], floats: list[float] | None = None) -> tuple[Any, ...]:
    """Gives a key that is equal for calls of any operator that make the same problem.

    Given `floats`, it moves them there, and the key is equal for calls that differ only in them.
    """
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, Tensor):
            key += (value.shape, value.stride(), value.dtype, value.device, value.is_neg())
        elif kind is list:
            key.append(call_key(value, floats))
        elif kind is float and floats is not None and value == value:
            key.append(float)
            floats.append(value)
        elif kind is bool or kind is float:  # 1, 1.0 and True differ.
            key.append(repr(value))
        else:
            key.append(value if kind in _NAMED_TYPES else kind)  # A policy never sees the others.
    return tuple(key)


def general_route_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return call_key((*args, *kwargs, *kwargs.values()))
