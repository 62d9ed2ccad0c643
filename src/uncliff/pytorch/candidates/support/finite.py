"""Leaves a call to stock where a NaN or an infinity could reach other results than stock's."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import (
    CONVOLUTION,
    CONVOLUTIONS,
    FUSED_ATTENTION,
    WEIGHT_GRADIENT,
    Operand,
    Problem,
)
from uncliff.operators.sizes import is_dense
from uncliff.pytorch.candidates.candidate import Build, Candidate
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.launch import NativeCall, launcher
from uncliff.pytorch.kernels.cpu.operands import addresses
from uncliff.pytorch.tensors import Kernel, as_tuple, dtype_name


def stock_unless_finite(build: Build) -> Build:
    """Guards a rewrite that spreads one NaN or infinity over its neighbours."""

    def guarded(problem: Problem) -> Kernel | None:
        fast = build(problem)
        if fast is None:
            return None
        stock = stock_kernel(problem)

        def kernel(*operands: Tensor | None) -> Any:
            if is_capturing():  # A graph cannot branch on a value.
                return stock(*operands)
            result = fast(*operands)
            if all(each is None or is_finite(each) for each in as_tuple(result)):
                return result
            del result
            return stock(*operands)

        return kernel

    return guarded


def with_stocks_borders(candidate: Candidate) -> Candidate:
    """Guards a convolution on the CPU against infinity times a zero of the padding.

    Some kernels form that product and others skip it, stock's among them. On a GPU a guard would stall
    the queue: there the Triton kernels skip it, and the other candidates are PyTorch's own kernels.
    """

    def build(problem: Problem) -> Kernel | None:
        fast, layer = candidate.build(problem), Convolution.of(problem)
        if fast is None or layer is None or problem.device_type != "cpu" or not layer.batch:
            return fast
        if math.prod((*layer.kernel, *layer.stride)) == 1 and not any(layer.padding):
            return fast
        of_weights, weight_index = (
            problem.operator == WEIGHT_GRADIENT,
            1 if problem.operator == CONVOLUTION else 2,
        )

        def kernel(*operands: Any) -> Any:
            result = fast(*operands)
            suspects = operands[:2] if of_weights else [operands[weight_index]]
            # A bad weight shows in every sample, and a bad activation in the weight gradient.
            smallest = result[0] if of_weights else min(result.select(0, 0), suspects[0], key=Tensor.numel)
            if is_finite(smallest) or all(map(is_finite, suspects)):
                return result
            del result, smallest
            return stock_kernel(problem)(*operands)

        return kernel

    serves_convolutions = candidate.operators is not None and any(map(candidate.serves, CONVOLUTIONS))
    return dataclasses.replace(candidate, build=build) if serves_convolutions else candidate


def with_stocks_future(candidate: Candidate) -> Candidate:
    """Guards causal attention, where a later key's NaN can pass through a weight of zero within a block."""
    guarded = stock_unless_finite(candidate.build)

    def build(problem: Problem) -> Kernel | None:
        return (guarded if problem.options.get("is_causal") else candidate.build)(problem)

    is_attention = candidate.operators is not None and FUSED_ATTENTION in candidate.operators
    return dataclasses.replace(candidate, build=build) if is_attention else candidate


def is_finite(tensor: Tensor) -> bool:
    """Tests every element in one pass, with no temporary. A float32 sum that overflows may count as infinite."""
    if tensor.is_cpu and (launch := _native_test(tensor.dtype, tensor.shape, tensor.stride())):
        return launch(*addresses(tensor))
    summaries = (tensor.sum(),) if tensor.dtype == torch.float32 else torch.aminmax(tensor)
    return all(map(math.isfinite, summaries))


@functools.lru_cache(maxsize=1024)
def _native_test(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> NativeCall | None:
    """Gives a launch, which unlike PyTorch's sum can be recorded with the kernel that it guards."""
    operand = Operand(dtype_name(dtype), tuple(shape), strides)
    if operand.dtype not in library.DTYPE_CODES or not is_dense(operand) or library.unavailable_reason():
        return None
    described = library.structure("Finite")(library.DTYPE_CODES[operand.dtype], operand.elements)
    return launcher("finite", described, tensors=1)
