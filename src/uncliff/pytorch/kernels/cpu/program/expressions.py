"""Spells out arithmetic on the elements of views, for a loop to do in float32."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from uncliff.pytorch.kernels.cpu.program.sizes import Varying
from uncliff.pytorch.kernels.cpu.program.views import DTYPE_CODES, Unsupported, View

ROUNDINGS = {torch.float16: "TO_FLOAT16", torch.bfloat16: "TO_BFLOAT16"}


class Expression:
    """One of the operations in `csrc/program/loop.h`. Its inputs may be views, sizes and numbers too."""

    def __init__(self, operation: str, *inputs: Any, detail: Any = None) -> None:
        self.operation, self.inputs, self.detail = operation, tuple(map(expression, inputs)), detail

    def __add__(self, other: Any) -> Expression:
        return Expression("ADD", self, other)

    def __sub__(self, other: Any) -> Expression:
        return Expression("SUBTRACT", self, other)

    def __rsub__(self, other: Any) -> Expression:
        return Expression("SUBTRACT", other, self)

    def __mul__(self, other: Any) -> Expression:
        return self if isinstance(other, int | float) and other == 1 else Expression("MULTIPLY", self, other)

    def __truediv__(self, other: Any) -> Expression:
        return Expression("DIVIDE", self, other)

    def __rtruediv__(self, other: Any) -> Expression:
        return Expression("DIVIDE", other, self)

    def __neg__(self) -> Expression:
        return self * -1

    def __gt__(self, other: Any) -> Expression:
        return Expression("GREATER", self, other)

    def __lt__(self, other: Any) -> Expression:
        return Expression("GREATER", other, self)

    def __ge__(self, other: Any) -> Expression:
        return Expression("AT_LEAST", self, other)

    def __le__(self, other: Any) -> Expression:
        return Expression("AT_LEAST", other, self)

    __radd__, __rmul__ = __add__, __mul__


def expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, View) and value.buffer.constant is not None:
        return expression(value.buffer.constant)
    if isinstance(value, View) and value.dtype in DTYPE_CODES:
        return Expression("LOAD", detail=value)
    if isinstance(value, Varying):
        return Expression("INTEGER", detail=value)
    if isinstance(value, int | float):
        return Expression("CONSTANT", detail=ctypes.c_int32.from_buffer(ctypes.c_float(value)).value)
    raise Unsupported(f"A loop cannot compute with {type(value).__name__}.")


def rounded(value: Any, dtype: torch.dtype) -> Expression:
    """Gives what a floating-point or boolean tensor would hold of a value."""
    if dtype == torch.bool:
        return 1 - Expression("EQUAL", value, 0)
    return Expression(ROUNDINGS[dtype], value) if dtype in ROUNDINGS else expression(value)
