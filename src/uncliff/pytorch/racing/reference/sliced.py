"""Computes the float64 answer to any operator: stock's own, on slices along the axes that are independent."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.operators.cost import flops
from uncliff.operators.family import elements
from uncliff.operators.lookup import structure_of
from uncliff.operators.problem import FLOAT_DTYPES, Problem
from uncliff.operators.sizes import IndependentAxis, cut_down, independent_axes
from uncliff.pytorch.candidates.normalization.library import without_library
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.racing.reference import sampling
from uncliff.pytorch.racing.reference.sampling import (
    Indices,
    OperandSequence,
    Picks,
    Sample,
    Samples,
    spread,
    take,
)
from uncliff.pytorch.tensors import as_tuple

SAMPLED_ELEMENTS = 1 << 16
_MOST_ELEMENTS = 1 << 25
_MOST_RESULTS = 1 << 23  # The checks hold several float64 copies of each.
_FLOPS_PER_ELEMENT = 64


def fits_in_float64(problem: Problem) -> bool:
    """Tells whether the smallest slice is small enough to compute."""
    axes = independent_axes(problem)
    smallest = cut_down(problem, [min(axis.size, 2) for axis in axes])
    outputs = structure.outputs if (structure := structure_of(smallest)) else ()
    made = max((elements(each) for each in outputs if each), default=0)
    return _elements(smallest) <= _MOST_ELEMENTS and made <= _MOST_RESULTS


def sliced_samples(problem: Problem, operands: OperandSequence) -> Samples:
    """Samples each floating-point output along the axes that it has, and sums it over the others."""
    # cuDNN's empty workspace of bytes is no data.
    has_data = all(each.elements for each in problem.operands if each and each.dtype != "uint8")
    axes = independent_axes(problem) if has_data else []
    samples = _evaluate(problem, operands, axes, _picks(problem, axes, axes))
    by_kept: dict[tuple[int, ...], Samples] = {}
    for index, sample in enumerate(samples):
        kept = tuple(at for at, axis in enumerate(axes) if axis.outputs[index] is not None) if sample else ()
        if sample and len(kept) < len(axes):
            if kept not in by_kept:
                by_kept[kept] = _summed(problem, operands, axes, [axes[at] for at in kept])
            samples[index] = by_kept[kept][index]
    return samples


def _elements(problem: Problem) -> int:
    return max(each.elements for each in problem.operands if each)


def _picks(problem: Problem, axes: list[IndependentAxis], cut: list[IndependentAxis]) -> list[Sequence[int]]:
    """Halves the longest of the axes that may be cut, until the work is small."""
    counts = [axis.size for axis in axes]
    work = max(_elements(problem), flops(problem) / _FLOPS_PER_ELEMENT)
    while work > SAMPLED_ELEMENTS:
        count, at = max(((counts[at], at) for at, axis in enumerate(axes) if axis in cut), default=(0, 0))
        if count <= 2:
            break
        counts[at] = math.ceil(count / 2)
        work *= counts[at] / count
    return [spread(axis.size, count) for axis, count in zip(axes, counts, strict=True)]


def _summed(
    problem: Problem, operands: OperandSequence, axes: list[IndependentAxis], kept: list[IndependentAxis]
) -> Samples:
    """Adds up chunks of the longest axis that is not kept. Only outputs that lack that axis come out right."""
    picks = _picks(problem, axes, kept)
    length, at = max((axis.size, at) for at, axis in enumerate(axes) if axis not in kept)
    step = max(1, length * sampling.CHUNK_ELEMENTS // _elements(cut_down(problem, list(map(len, picks)))))
    totals: Samples = []
    for start in range(0, length, step):
        picks[at] = range(start, min(start + step, length))
        part = _evaluate(problem, operands, axes, picks)
        for index, (total, sample) in enumerate(zip(totals, part, strict=False)):
            if total and sample and axes[at].outputs[index] is None:
                total.values.add_(sample.values)
        totals = totals or part
    return totals


def _evaluate(
    problem: Problem, operands: OperandSequence, axes: list[IndependentAxis], picks: list[Sequence[int]]
) -> Samples:
    def placed(tensor: Tensor, places: list[int | None]) -> Picks:
        chosen: dict[int | None, Indices] = dict(zip(places, picks, strict=True))
        return tuple(map(chosen.get, range(tensor.dim())))

    parts = [
        None if each is None else take(each, placed(each, [axis.operands[index] for axis in axes]))
        for index, each in enumerate(operands)
    ]
    outputs = widened_stock(cut_down(problem, list(map(len, picks))) if axes else problem, parts)
    samples: Samples = []
    for index, output in enumerate(outputs):
        if output is None or not output.is_floating_point() or not output.numel():
            samples.append(None)
            continue
        places = [axis.outputs[index] for axis in axes]
        whole = {place: axis.size for place, axis in zip(places, axes, strict=True)}
        shape = tuple(whole.get(place, size) for place, size in enumerate(output.shape))
        samples.append(Sample(shape, placed(output, places), output.cpu().double()))
    return samples


def widened_stock(problem: Problem, operands: OperandSequence) -> tuple[Tensor | None, ...]:
    """Runs stock on copies in float64, or in float32 on the device if it has no other kernel."""

    def run(device: str, dtype: str) -> tuple[Tensor | None, ...]:
        options = {name: dtype if value in FLOAT_DTYPES else value for name, value in problem.options.items()}
        if options.get("half_to_float"):
            options["half_to_float"] = False
        copies = [
            each
            if each is None
            else each.to(
                device,
                getattr(torch, dtype) if each.is_floating_point() else each.dtype,
                copy=True,
                memory_format=torch.contiguous_format,
            )
            for each in operands
        ]
        widened = replace(problem, options=options)
        return as_tuple((without_library(widened) or stock_kernel(widened))(*copies))

    try:
        return run("cpu", "float64")
    except (RuntimeError, TypeError):
        return run(problem.device, "float32")
