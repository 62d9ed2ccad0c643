"""Defines the matrix product with an epilogue."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from uncliff.pytorch.kernels.cpu.fused.definition import (
    EPILOGUE,
    Launch,
    code_of,
    define_native,
    epilogue_fields,
)


def _allocate(left: Tensor, right: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape = left.shape[0], right.shape[1]
    return left.new_empty(shape), left.new_empty(shape if arguments[-1] else 0)


def _plan(left: Tensor, right: Tensor, bias: Tensor | None, other: Tensor | None, *arguments: Any) -> Launch:
    *epilogue, keeps_unactivated = arguments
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
    slots = 0, 1, 8, 2, 3, 9 if keeps_unactivated else None
    return Launch("multiply", "Products", {"count": 1, "series": (product,)}, slots)


# `other` is contiguous, in any shape. The second result is what went into the activation, or else empty.
PRODUCT = define_native(
    f"product(Tensor left, Tensor right, Tensor? bias, Tensor? other, {EPILOGUE}, "
    "bool keeps_unactivated) -> (Tensor, Tensor)",
    _plan,
    _allocate,
)
