"""Provides the steps around a main kernel: changing an operand's layout, and adding up partial sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uncliff.operators.problem import Operand
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.candidates.support.strides import strides_in_order
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import (
    Launch,
    Routine,
    TooLargeError,
    counter,
    hidden,
    load_unit,
    side_numbers,
)
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, Activation, Layer, Layout, blocks

Preparation = Callable[[Tensor], Tensor]

_TRANSPOSED_BLOCK = 64
_SUMMED_BLOCK = 1024
_LARGE_GRADIENT = 2**16  # Enough weights to fill the device without sharing out the splits.


class _Transposition(NamedTuple):
    source: Layout  # Where its rows are aligned.
    unaligned: Layout
    channels: int
    block: int


class _Summation(NamedTuple):
    shape: Sizes
    strides: Sizes
    weights: int
    size: int  # With the bias.
    width: int
    depth: int


def as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def reordered(weight: Operand, order: Sequence[int]) -> tuple[Sizes, Preparation]:
    """Gives a weight's strides with its axes in this order, and the copy that gives them."""
    shape, strides = weight.shape, strides_in_order(weight.shape, order)
    if all(size == 1 or a == b for size, a, b in zip(shape, strides, weight.strides, strict=True)):
        return strides, as_it_is
    return strides, lambda tensor: tensor.new_empty_strided(shape, strides).copy_(tensor)


def to_channels_last(side: Activation, dtype: str, chip: Chip) -> Preparation:
    merged = _with_image_merged(side)
    layout = merged.layout(dtype, wide_rows=len(merged.sizes) == 2)
    widest = load_unit(dtype) if layout.rows_adjacent else 1
    image = merged.sizes[1:]
    programs = (
        side.sizes[0],
        blocks(math.prod(image), _TRANSPOSED_BLOCK),
        blocks(side.channels, _TRANSPOSED_BLOCK),
    )
    numbers = (side_numbers(merged), counter(image), counter(programs), hidden([layout.unit]))
    constants = _Transposition(
        layout._replace(unit=widest), layout._replace(unit=1), side.channels, _TRANSPOSED_BLOCK
    )
    launch = Launch(
        "copying.uncliff_to_channels_last", chip, math.prod(programs), numbers, constants, warps=4
    )
    size = side.positions * side.channels

    def copy(tensor: Tensor) -> Tensor:
        staged = tensor.new_empty(size)
        launch(tensor, staged)
        return staged

    return copy


def _with_image_merged(side: Activation) -> Activation:
    sizes, strides = list(side.sizes), list(side.strides)
    while len(sizes) > 2 and (sizes[-2] == 1 or strides[-2] == sizes[-1] * strides[-1]):
        sizes[-2:], strides[-2:] = [sizes[-2] * sizes[-1]], strides[-1:]
    return replace(side, sizes=tuple(sizes), strides=tuple(strides))


def in_splits(
    layer: Layer,
    chip: Chip,
    splits: int,
    order: Sequence[int],
    compute: Callable[[Tensor, Tensor, Tensor], None],
    *,
    with_bias: bool,
) -> Routine:
    """Plans a weight gradient whose `compute` writes each split's sums in float32, with the axes in `order`."""
    weight = layer.weight
    size = weight.elements + with_bias * layer.target.channels
    if splits * size > MOST_INDICES:
        raise TooLargeError
    depth = 2 if size >= _LARGE_GRADIENT else 32
    shape, strides = (tuple(values[axis] for axis in order) for values in (weight.shape, weight.strides))
    constants = _Summation(shape, strides, weight.elements, size, _SUMMED_BLOCK // depth, depth)
    programs = blocks(size, constants.width)
    add = Launch(
        "copying.uncliff_conv_add_partials",
        chip,
        programs,
        (hidden([splits]),),
        constants,
        warps=128 // chip.wave,
    )

    def routine(
        source: Tensor, gradient: Tensor, weight_gradient: Tensor, bias_gradient: Tensor | None
    ) -> None:
        partials = source.new_empty(splits * size, dtype=torch.float32)
        compute(source, gradient, partials)
        add(partials, weight_gradient, bias_gradient if with_bias else None)

    return routine
