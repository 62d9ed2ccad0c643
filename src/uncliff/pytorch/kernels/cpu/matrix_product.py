"""Computes matrix products: mm, addmm with or without an activation, and bmm."""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int64
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.problem import FLOAT_DTYPES, MATRIX_PRODUCTS, Operand, Problem
from uncliff.operators.products import ACTIVATED_PRODUCT
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.epilogue import PLAIN, PRODUCT_TENSORS, Activation, Epilogue
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import Kernel, dtype_name

OPERATORS = (*MATRIX_PRODUCTS, ACTIVATED_PRODUCT)
Multiply = Callable[..., Tensor]  # Takes both factors, then the bias and the epilogue's tensors, if any.


class Arithmetic(IntEnum):
    """Names the instructions that multiply. The last two serve only linear layers in bfloat16."""

    IN_FLOAT32 = 0
    BY_BFLOAT16_DOTS = 1  # AVX512-BF16
    BY_TILES = 2  # AMX


def matmul_kernel(problem: Problem, arithmetic: Arithmetic = Arithmetic.IN_FLOAT32) -> Kernel | None:
    if problem.operator not in OPERATORS or not operands.supported(problem):
        return None
    left, right = problem.operand(-2), problem.operand(-1)
    if len(left.shape) != (3 if problem.operator == "bmm" else 2):
        return None
    if problem.operator not in ("addmm", ACTIVATED_PRODUCT):
        return _product(left, right, None, PLAIN, arithmetic)
    alpha, beta, bias = problem.options.get("alpha", 1), problem.options.get("beta", 1), problem.operand(0)
    if (
        alpha != 1
        or beta not in (0, 1)
        or operands.broadcast_to(bias, (left.shape[0], *right.shape[1:])) is None
    ):
        return None
    activation = Activation.GELU if problem.options.get("use_gelu") else Activation.RELU
    epilogue = Epilogue(activation) if problem.operator == ACTIVATED_PRODUCT else PLAIN
    product = _product(left, right, bias if beta else None, epilogue, arithmetic)
    return product and (lambda bias, left, right: product(left, right, bias))


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    epilogue: Epilogue = PLAIN,
    other: Tensor | None = None,
    unactivated: Tensor | None = None,
) -> Tensor:
    """Computes epilogue(a @ b + bias), for two matrices or two batches of them. The result is contiguous.

    `unactivated`, which must be contiguous, is filled with what goes into the activation.
    """
    product = _cached_product(a.dtype, _layout(a), _layout(b), _layout(bias), epilogue)
    return product(a, b, bias, other, unactivated)


_Layout = tuple[tuple[int, ...], tuple[int, ...]] | None  # Shape and strides.


def _layout(tensor: Tensor | None) -> _Layout:
    return None if tensor is None else (tensor.shape, tensor.stride())


def _operands(dtype: torch.dtype, *layouts: _Layout) -> list[Any]:
    name = dtype_name(dtype)
    if name not in FLOAT_DTYPES:
        raise ValueError(f"The native matrix product takes {', '.join(FLOAT_DTYPES)}, not {name}")
    return [each and Operand(name, tuple(each[0]), each[1]) for each in layouts]


@functools.lru_cache(maxsize=1024)
def _cached_product(
    dtype: torch.dtype, a: _Layout, b: _Layout, bias: _Layout, epilogue: Epilogue
) -> Multiply:
    left, right, addend = _operands(dtype, a, b, bias)
    product = _product(left, right, addend, epilogue)
    if product is None:
        with_bias = f" and add {list(addend.shape)}" if addend else ""
        raise ValueError(f"Cannot multiply {list(left.shape)} by {list(right.shape)}{with_bias}")
    return product


def _encode(tensors: tuple[Operand, Operand, Operand, Operand], epilogue: Epilogue) -> Any:
    """Makes the library's Product of both factors, the result and the addend."""
    *_, batch, rows, columns = 1, *tensors[2].shape
    depth = tensors[0].shape[-1]
    shapes = (batch, rows, depth), (batch, depth, columns), (batch, rows, columns), (batch, rows, columns)
    strides = tuple(each.strides for each in map(operands.broadcast_to, tensors, shapes) if each)
    dtypes = tuple(library.DTYPE_CODES[each.dtype] for each in tensors)
    return library.structure("Product")(batch, rows, columns, depth, dtypes, strides, epilogue.encode())


def _product(
    left: Operand,
    right: Operand,
    bias: Operand | None,
    epilogue: Epilogue,
    arithmetic: Arithmetic = Arithmetic.IN_FLOAT32,
) -> Multiply | None:
    if len(left.shape) not in (2, 3) or right.shape[:-1] != (*left.shape[:-2], left.shape[-1]):
        return None
    result = operands.dense(left.dtype, (*left.shape[:-1], right.shape[-1]))
    addend = operands.broadcast_to(bias or operands.dense(left.dtype, ()), result.shape)
    if addend is None:
        return None
    encoded = _encode((left, right, result, addend), epilogue)
    encoded.arithmetic = arithmetic
    if arithmetic and not library.current().function("has_arithmetic", c_int64, c_char_p)(bytes(encoded)):
        return None
    launch = launcher("multiply", library.structure("OneProduct")(1, encoded), PRODUCT_TENSORS)
    read_left, read_right, read_other = map(operands.reader, (left, right, result))
    read_bias, allocate = operands.reader(bias) if bias else None, operands.allocator(result)

    def product(
        left: Tensor,
        right: Tensor,
        bias: Tensor | None = None,
        other: Tensor | None = None,
        unactivated: Tensor | None = None,
    ) -> Tensor:
        left, right, result = read_left(left), read_right(right), allocate()
        bias = read_bias(bias) if read_bias and bias is not None else None
        if epilogue.combination:
            other = read_other(operands.present(other))
        if unactivated is not None and read_other(unactivated) is not unactivated:
            raise ValueError("The tensor for the unactivated result must be contiguous")
        launch(*operands.addresses(left, right, result, bias, other, unactivated))
        return result

    return product
