"""Compute in another precision, around stock or any other candidate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.model.problem import (
    CONVOLUTIONS,
    HALF_DTYPES,
    INPUT_GRADIENT,
    MATRIX_PRODUCTS,
    WEIGHT_GRADIENT,
    Problem,
)
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.stock import stock_kernel
from uncliff.pytorch.tensors import Kernel, dtype_named

_OPERATORS = (*CONVOLUTIONS, *MATRIX_PRODUCTS)
# A gradient reads only the shape and layout of the tensor that it is the gradient of.
_UNREAD_OPERAND = {INPUT_GRADIENT: 1, WEIGHT_GRADIENT: 2}


def in_float32(inner: Candidate | None = None) -> Candidate:
    def build(problem: Problem) -> Kernel | None:
        if problem.dtype not in HALF_DTYPES:
            return None
        return _converted(problem, "float32", inner.build if inner else stock_kernel)

    return Candidate(
        name=f"float32+{inner.name}" if inner else "float32",
        title=f"{inner.title}, in float32" if inner else "compute in float32",
        reason="PyTorch has no fast half-precision kernel for it on this device",
        build=build,
        lowers_precision=bool(inner and inner.lowers_precision),
    )


def in_bfloat16() -> Candidate:
    def build(problem: Problem) -> Kernel | None:
        return _converted(problem, "bfloat16", stock_kernel) if problem.dtype == "float32" else None

    return Candidate(
        name="bfloat16",
        title="compute in bfloat16 (lowers precision)",
        reason="this device's bfloat16 arithmetic is faster than its float32",
        build=build,
        lowers_precision=True,
    )


def _converted(problem: Problem, dtype: str, build: Callable[[Problem], Kernel | None]) -> Kernel | None:
    if problem.operator not in _OPERATORS:
        return None
    retyped = tuple(operand and replace(operand, dtype=dtype) for operand in problem.operands)
    inner = build(replace(problem, operands=retyped))
    if inner is None:
        return None
    working, original = dtype_named(dtype), dtype_named(problem.dtype)
    unread = _UNREAD_OPERAND.get(problem.operator)

    def convert(index: int, operand: Tensor | None) -> Tensor | None:
        if operand is None:
            return None
        return torch.empty_like(operand, dtype=working) if index == unread else operand.to(working)

    def kernel(*operands: Tensor | None) -> Any:
        result = inner(*(convert(index, operand) for index, operand in enumerate(operands)))
        if isinstance(result, Tensor):
            return result.to(original)
        return tuple(None if part is None else part.to(original) for part in result)

    return kernel
