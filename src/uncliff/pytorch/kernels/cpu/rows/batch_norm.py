"""Computes batch normalisation in training, both passes. Stock is quick when channels are last."""

from __future__ import annotations

import math

from msgspec.structs import replace
from torch import Tensor

from uncliff.operators.problem import BATCH_NORM, BATCH_NORM_BACKWARD, Operand, Problem
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import NativeCall, launcher
from uncliff.pytorch.tensors import Kernel


def batch_norm_kernel(problem: Problem) -> Kernel | None:
    """Updates the running statistics in place, as stock does."""
    if problem.operator not in (BATCH_NORM, BATCH_NORM_BACKWARD):
        return None
    backward, options = problem.operator == BATCH_NORM_BACKWARD, problem.options
    images, parameters = problem.operands[: 1 + backward], problem.operands[1 + backward :]
    input, momentum, epsilon = problem.operand(0), options.get("momentum", 0.0), options["eps"]
    if not options["train" if backward else "training"] or not operands.supported(
        replace(problem, operands=images)
    ):
        return None
    if not isinstance(momentum, float) or not isinstance(epsilon, float) or len(input.shape) < 3:
        return None
    batch, channels, *size = input.shape
    if input.elements == 0 or math.prod(size) < library.current().lanes:
        return None
    image = operands.dense(input.dtype, input.shape)
    parameter = operands.dense(operands.parameter_dtype(input, parameters), (channels,))
    if any(each != image for each in images) or any(each and each != parameter for each in parameters):
        return None

    dtypes = (library.DTYPE_CODES[each.dtype] for each in (image, parameter))
    encoded = library.structure("BatchNorm")(*dtypes, batch, channels, math.prod(size), momentum, epsilon)
    launch = launcher("batch_norm", encoded, tensors=15)
    return (_backward if backward else _forward)(problem, launch, (image, parameter, parameter))


def _forward(problem: Problem, launch: NativeCall, results: tuple[Operand, ...]) -> Kernel | None:
    if (problem.operands[3] is None) != (problem.operands[4] is None):
        return None
    read, allocate = operands.readers(problem.operands), operands.allocators(results)

    def kernel(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        (input, scale, shift, *running), made = read(tensors), allocate()
        updated = [0 if each is None else each.data_ptr() for each in running]
        addresses = operands.addresses(input, None, made[0], scale, shift, *made[1:], None)
        launch(*addresses, *updated, *updated, 0, 0, 0)
        return made

    return kernel


def _backward(problem: Problem, launch: NativeCall, results: tuple[Operand, ...]) -> Kernel | None:
    wanted = problem.options.get("output_mask")
    if not isinstance(wanted, tuple) or None in problem.operands[-2:]:
        return None
    read, allocate = operands.readers(problem.operands), operands.allocators(results, wanted)

    def kernel(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient, input, scale, _, _, *saved = read(tensors)
        of_input, of_scale, of_shift = made = allocate()
        launch(*operands.addresses(input, gradient, of_input, scale, of_shift, *saved, of_scale), *[0] * 7)
        return made

    return kernel
