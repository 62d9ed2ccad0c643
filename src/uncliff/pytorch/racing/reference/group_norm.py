"""Computes the float64 answer to group normalisation for one group, where a whole image is too large."""

from __future__ import annotations

import math

from msgspec.structs import replace

from uncliff.operators.problem import Problem
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.racing.reference.sampling import OperandSequence, Picks, Sample, Samples, in_float64

_FORWARD, _BACKWARD = "native_group_norm", "native_group_norm_backward"
_MOST_ELEMENTS = 1 << 24


def has_small_groups(problem: Problem) -> bool:
    if problem.operator not in (_FORWARD, _BACKWARD):
        return False
    return 0 < math.prod(problem.operand(0).shape[1:]) <= _MOST_ELEMENTS * problem.number("group")


def last_group_samples(problem: Problem, operands: OperandSequence) -> Samples:
    """Samples the last group of the last item. The parameters' gradients are summed over all the items."""
    shape, groups, backward = problem.operand(0).shape, problem.number("group"), problem.operator == _BACKWARD
    channels = range(shape[1] - shape[1] // groups, shape[1])
    kernel = stock_kernel(
        replace(problem, options=problem.options | {"N": 1, "C": len(channels), "group": 1})
    )
    samples: Samples = [None] * 3
    for item in range(0 if backward else shape[0] - 1, shape[0]):
        image: Picks = (range(item, item + 1), channels)
        statistic: Picks = (image[0], range(groups - 1, groups))
        read = [image, image, statistic, statistic, (channels,)] if backward else [image, *[(channels,)] * 2]
        parts = [
            None if each is None else in_float64(each, at) for each, at in zip(operands, read, strict=True)
        ]
        small: tuple[tuple[int, ...], Picks] = (
            (shape[1:2], (channels,)) if backward else ((shape[0], groups), statistic)
        )
        for index, (output, place) in enumerate(
            zip(kernel(*parts), [(shape, image), small, small], strict=True)
        ):
            if output is not None:
                earlier = samples[index] if index else None
                samples[index] = Sample(*place, output + earlier.values if earlier else output)
    return samples
