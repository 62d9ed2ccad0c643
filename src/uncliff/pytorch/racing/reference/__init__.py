"""Computes the float64 answer to a problem, on slices small enough to cost milliseconds."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.naming import RECURRENT_OPERATORS
from uncliff.operators.problem import (
    ATTENTION,
    CONVOLUTIONS,
    DROPOUT_MASK,
    FUSED_ATTENTION,
    FUSED_ATTENTION_BACKWARD,
    MATRIX_PRODUCTS,
    RMS_NORM,
    Problem,
)
from uncliff.pytorch.racing.reference import attention, sampling
from uncliff.pytorch.racing.reference.convolution import convolution_samples
from uncliff.pytorch.racing.reference.group_norm import has_small_groups, last_group_samples
from uncliff.pytorch.racing.reference.recurrent import recurrent_samples
from uncliff.pytorch.racing.reference.rms_norm import rms_norm_samples
from uncliff.pytorch.racing.reference.sampling import (
    OperandSequence,
    Sample,
    Samples,
    in_float64,
    spread,
    take,
)
from uncliff.pytorch.racing.reference.sliced import fits_in_float64, sliced_samples
from uncliff.pytorch.tensors import as_tuple

CHECK_SEED = 0

_FUSED_ATTENTION = (FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD)
SUMS_OF_PRODUCTS = (*CONVOLUTIONS, *MATRIX_PRODUCTS, ATTENTION, *_FUSED_ATTENTION, *RECURRENT_OPERATORS)


def has_reference(problem: Problem) -> bool:
    if problem.operator == ATTENTION:
        return attention.can_check(problem)
    return (
        problem.operator in (*SUMS_OF_PRODUCTS, DROPOUT_MASK)
        or fits_in_float64(problem)
        or has_small_groups(problem)
    )


class Reference:
    """Measures results against float64, which is computed once, on the CPU."""

    def __init__(self, problem: Problem, operands: OperandSequence) -> None:
        with torch.no_grad():
            self.samples = _samples(problem, operands)
        floats = (each.dtype for each in operands if each is not None and each.is_floating_point())
        dtype = next(floats, torch.float32)
        self.rounding_error: float = max(
            (relative_error(each.values.to(dtype), each.values) for each in self.samples if each),
            default=0.0,
        )

    def error(self, result: Any) -> float:
        """Returns the worst relative RMS error of any output, or infinity if the result cannot be right."""
        outputs = as_tuple(result)
        if len(outputs) != len(self.samples):
            return math.inf
        worst = 0.0
        for output, sample in zip(outputs, self.samples, strict=True):
            if sample is None:
                continue
            if not isinstance(output, Tensor) or output.shape != sample.whole_shape:
                return math.inf
            worst = max(worst, relative_error(take(output, sample.picks), sample.values))
        return worst


def relative_error(actual: Tensor, exact: Tensor) -> float:
    # A value past the dtype's range rightly rounds to infinity.
    finite = exact.to(actual.dtype).isfinite()
    if not torch.equal(actual.isfinite(), finite) or (finite.numel() and not finite.any()):
        return math.inf
    exact = exact.where(finite, 0.0)
    difference = float((actual.double().where(finite, 0.0) - exact).norm())
    if difference == 0:
        return 0.0
    size = float(exact.norm())
    return difference / size if size else math.inf


def _samples(problem: Problem, operands: OperandSequence) -> Samples:
    if any(operand is not None and operand.numel() == 0 for operand in operands):
        return sliced_samples(problem, operands)
    if layer := Convolution.of(problem):
        return convolution_samples(problem, layer, operands)
    if problem.operator in MATRIX_PRODUCTS:
        return [_matrix_product(problem, operands)]
    if problem.operator == DROPOUT_MASK:
        return [_mask(problem, operands)]
    if problem.operator in RECURRENT_OPERATORS:
        return recurrent_samples(problem, operands)
    if problem.operator == ATTENTION:
        return attention.attention_samples(problem, operands)
    if problem.operator == RMS_NORM:
        return rms_norm_samples(problem, operands)
    if problem.operator in _FUSED_ATTENTION:
        return attention.fused_attention_samples(problem, operands)
    if has_small_groups(problem) and not fits_in_float64(problem):
        return last_group_samples(problem, operands)
    return sliced_samples(problem, operands)


def _matrix_product(problem: Problem, operands: OperandSequence) -> Sample:
    left, right = operands[-2:]
    *batch, height, depth = problem.operand(-2).shape
    width = problem.operand(-1).shape[-1]
    items = tuple(spread(size, 4) for size in batch)
    # A thin result gets more of its long side, so that the error is a mean over enough values.
    rows, columns = spread(height, max(24, 256 // width)), spread(width, max(24, 256 // height))
    step = max(1, sampling.CHUNK_ELEMENTS // 256)
    total = torch.zeros((), dtype=torch.float64, device="cpu")
    for start in range(0, depth, step):
        inner = range(start, min(start + step, depth))
        total = total + in_float64(left, (*items, rows, inner)) @ in_float64(right, (*items, inner, columns))
    if problem.operator == "addmm":
        alpha, beta = (problem.options.get(name, 1) for name in ("alpha", "beta"))
        assert operands[0] is not None and isinstance(alpha, int | float) and isinstance(beta, int | float)
        total = total * alpha if alpha else torch.zeros_like(total)
        if beta:
            total += beta * in_float64(operands[0].expand(height, width), (rows, columns))
    return Sample((*batch, height, width), (*items, rows, columns), total)


def _mask(problem: Problem, operands: OperandSequence) -> Sample:
    """Draws the mask as stock does, from the seed that every checked call starts from."""
    mask, probability = operands[0], problem.options["p"]
    assert mask is not None and isinstance(probability, float)
    drawn = torch.empty_like(mask).bernoulli_(
        probability, generator=torch.Generator(mask.device).manual_seed(CHECK_SEED)
    )
    picks = tuple(spread(size, max(2, round(4096 ** (1 / mask.dim())))) for size in mask.shape)
    return Sample(tuple(mask.shape), picks, in_float64(drawn, picks))
