"""Converts between tensors and their plain descriptions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.problem import Operand

# Takes a problem's operands; gives a tensor or, where the operator does, a tuple of them.
TensorOperands = tuple[Tensor | None, ...]
Kernel = Callable[..., Any]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def describe(tensor: Tensor | None) -> Operand | None:
    if tensor is None:
        return None
    return Operand(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())


def kind_of_tensor(tensor: Tensor) -> str | None:
    """Names what makes a tensor other than a plain array. Gives None for a plain one."""
    if tensor.is_nested or tensor.is_quantized:
        return "nested" if tensor.is_nested else "quantized"
    if tensor.layout != torch.strided:
        return "oneDNN" if tensor.is_mkldnn else "sparse"
    return type(tensor).__name__ if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) else None


def describe_any(value: object) -> Operand | None:
    """Describes a tensor of any kind. One that is not plain counts as a row of the values that it stores."""
    if not isinstance(value, Tensor):
        return None
    if (kind := kind_of_tensor(value)) is None:
        return describe(value)
    stored = value.numel()
    if kind == "sparse":
        stored = value._nnz() * math.prod(value.shape[value.dim() - value.dense_dim() :])
    return Operand(dtype_name(value.dtype), (stored,), (1,))


def span_of(tensor: Tensor) -> int:
    """Counts the elements of memory from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def as_tuple(result: Any) -> tuple[Tensor | None, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Gives the same values with exactly these strides, copied only if they lie differently in memory."""
    actual = tensor.stride()
    if actual == strides:
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, actual, strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
