"""Checks and allocates the tensors that a kernel reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import FLOAT_DTYPES, Operand, Problem
from uncliff.pytorch.candidates.support.strides import channel_order, memory_order, strides_in_order
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.launch import CPU
from uncliff.pytorch.tensors import TensorOperands, dtype_named
from uncliff.system.allocator import ALWAYS_FRESH_BYTES, prefer_huge_pages

_CONST_DATA_PTR: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)


def supported(problem: Problem) -> bool:
    return (
        problem.device_type == "cpu"
        and problem.dtype in FLOAT_DTYPES
        and all(operand is None or operand.dtype == problem.dtype for operand in problem.operands)
        and library.unavailable_reason() is None
    )


def parameter_dtype(input: Operand, parameters: Sequence[Operand | None]) -> str:
    """Gives the dtype of a normalisation's parameters: its input's or, as under autocast, float32."""
    return "float32" if any(each and each.dtype == "float32" for each in parameters) else input.dtype


def in_order(dtype: str, shape: Sequence[int], order: Sequence[int]) -> Operand:
    return Operand(dtype, tuple(shape), strides_in_order(shape, order))


def dense(dtype: str, shape: Sequence[int], *, channels_last: bool = False) -> Operand:
    return in_order(dtype, shape, channel_order(len(shape), channels_last))


def dense_like(operand: Operand) -> Operand:
    return in_order(operand.dtype, operand.shape, memory_order(operand.shape, operand.strides))


def broadcast_to(operand: Operand, shape: tuple[int, ...]) -> Operand | None:
    """Broadcasts an operand to a shape, or gives None if it does not broadcast."""
    missing = len(shape) - len(operand.shape)
    if missing < 0 or any(
        own not in (1, size) for own, size in zip(operand.shape, shape[missing:], strict=True)
    ):
        return None
    own_strides = (
        0 if size == 1 else stride for size, stride in zip(operand.shape, operand.strides, strict=True)
    )
    return Operand(operand.dtype, shape, (0,) * missing + tuple(own_strides))


def stock_is_channels_last(layer: Convolution) -> bool:
    """Tells whether PyTorch returns this layer's results channels-last. It never does in one dimension."""
    return layer.rank > 1 and (_looks_channels_last(layer.input) or _looks_channels_last(layer.weight))


def _looks_channels_last(operand: Operand) -> bool:
    """Repeats PyTorch's own test, which settles the ambiguous cases of size-one axes as contiguous."""
    least = operand.strides[1]
    if least == 0:
        return False
    for axis in (1, *range(len(operand.shape) - 1, 1, -1), 0):
        if operand.strides[axis] < least or (axis == 0 and least == operand.strides[1]):
            return False
        least = operand.strides[axis] * operand.shape[axis]
    return True


def allocator(operand: Operand) -> Callable[[], Tensor]:
    dtype = dtype_named(operand.dtype)
    allocate = functools.partial(torch.empty_strided, operand.shape, operand.strides, dtype=dtype, device=CPU)
    if operand.stored_bytes < ALWAYS_FRESH_BYTES:
        return allocate

    def in_huge_pages() -> Tensor:
        tensor = allocate()
        prefer_huge_pages(tensor.data_ptr(), operand.stored_bytes)
        return tensor

    return in_huge_pages


def allocators(
    results: Sequence[Operand], wanted: Sequence[int] | None = None
) -> Callable[[], TensorOperands]:
    """Gives a function that allocates the results. `wanted` is a backward operator's output mask."""
    mask = [True] * len(results) if wanted is None else wanted
    each_one = [allocator(each) if want else None for each, want in zip(results, mask, strict=True)]
    return lambda: tuple([allocate() if allocate else None for allocate in each_one])


def addresses(*tensors: Tensor | None) -> list[int]:
    """Gives the addresses of tensors that are new, or are only read."""
    return [0 if each is None else _CONST_DATA_PTR(each) for each in tensors]


def reader(operand: Operand) -> Callable[[Tensor], Tensor]:
    """Gives a tensor that is safe to read as this operand: the kernels trust addresses blindly."""
    shape, strides, dtype = operand.shape, operand.strides, dtype_named(operand.dtype)

    def conforming(tensor: Tensor) -> Tensor:
        if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
            raise ValueError(
                f"This kernel was built for {operand.dtype} {list(shape)} on the CPU, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
        if tensor.stride() == strides and not tensor.is_neg():
            return tensor
        return _restrided(tensor, strides)

    return conforming


def readers(given: Sequence[Operand | None]) -> Callable[[Sequence[Tensor | None]], TensorOperands]:
    each_one = [reader(each) if each else None for each in given]

    def conforming(tensors: Sequence[Tensor | None]) -> TensorOperands:
        pairs = zip(each_one, tensors, strict=True)
        return tuple([read(present(tensor)) if read else None for read, tensor in pairs])

    return conforming


def present(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise ValueError("This kernel was built for an operand that is absent")
    return tensor


def _restrided(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    axes = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if not tensor.is_neg() and all(size <= 1 or actual == planned for size, actual, planned in axes):
        return tensor
    extent = 1
    for stride, size in sorted((planned, size) for size, _, planned in axes if size > 1):
        if stride < extent:
            raise ValueError(
                f"This kernel was built for the overlapping strides {strides}, not {tensor.stride()}"
            )
        extent += stride * (size - 1)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=CPU).copy_(tensor)
