"""Computes element-wise functions that are slow on stock: fractional powers, sines and cosines."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from uncliff.operators.problem import Operand, Problem
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import NativeCall, launcher
from uncliff.pytorch.tensors import Kernel

POWER = "pow.Tensor_Scalar"
WAVES = ("sin", "cos")
_LARGEST_EXPONENT = 4  # The error grows with it.


def power_kernel(problem: Problem) -> Kernel | None:
    """Leaves whole powers and square roots to stock, which has exact and quick ways for the common ones."""
    exponent, input = problem.options.get("exponent"), problem.operand(0)
    if problem.operator != POWER or problem.dtype != "float32" or not operands.supported(problem):
        return None
    if not isinstance(exponent, float) or abs(exponent) > _LARGEST_EXPONENT or not input.elements:
        return None
    exponent = float(np.float32(exponent))
    if exponent.is_integer() or abs(exponent) == 0.5:
        return None
    return _mapping(input, launcher("power", library.structure("Power")(input.elements, exponent), tensors=2))


def wave_kernel(problem: Problem) -> Kernel | None:
    input = problem.operand(0)
    if problem.operator not in WAVES or problem.dtype != "float32" or not operands.supported(problem):
        return None
    described = library.structure("Waves")(input.elements, problem.operator == "cos")
    return _mapping(input, launcher("waves", described, tensors=2)) if input.elements else None


def _mapping(operand: Operand, launch: NativeCall) -> Kernel:
    dense = operands.dense_like(operand)
    read, allocate = operands.reader(dense), operands.allocator(dense)

    def kernel(input: Tensor) -> Tensor:
        given, result = read(input), allocate()
        launch(*operands.addresses(given, result))
        return result

    return kernel
