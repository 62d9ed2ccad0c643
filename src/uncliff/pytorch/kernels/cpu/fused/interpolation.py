"""Defines interpolation as an operator that tracing leaves whole, and that calls stock's or the plan's kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu.fused.definition import define, empty, in_order


def _allocate(given: Tensor, size: list[Any], backward: bool, *arguments: Any) -> Tensor:
    return empty(given, [*given.shape[:2], *size], arguments[-1])


def _interpolate(
    given: Tensor,
    size: list[int],
    backward: bool,
    name: str,
    aligns_corners: bool | None,
    scales: list[float] | None,
    order: list[int],
) -> Tensor:
    sizes = (given.shape[2:], [*given.shape[:2], *size]) if backward else (size,)
    options = *([] if aligns_corners is None else [aligns_corners]), *(scales or ())
    operator = getattr(torch.ops.aten, f"{name}_backward" if backward else name).default
    return in_order(operator(given, *sizes, *options), order)


# `name` is ATen's, and `size` is the result's in either direction.
INTERPOLATE = define(
    "interpolate(Tensor given, SymInt[] size, bool backward, str name, bool? aligns_corners, float[]? scales, "
    "int[] order) -> Tensor",
    _interpolate,
    _allocate,
)


class Interpolation(torch.autograd.Function):
    """Takes the operator's arguments without `backward`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, size: list[Any], *options: Any) -> Any:
        ctx.size, ctx.options = input.shape[2:], options
        return INTERPOLATE(input, size, False, *options)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return INTERPOLATE(*gradients, ctx.size, True, *ctx.options), *[None] * 5
