"""Plans the forward pass or the input gradient as an implicit GEMM."""

from __future__ import annotations

import math
from typing import NamedTuple

from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.arithmetic import Arithmetic, product_for
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.copying import Preparation, as_it_is, reordered
from uncliff.pytorch.kernels.triton.launch import Launch, Routine, TooLargeError, counter, side_numbers
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, Layer, Layout, Walk, blocks
from uncliff.pytorch.kernels.triton.patches import Fit, Patch, fitted, moves_wide, patch_for, tile_named
from uncliff.pytorch.kernels.triton.tiles import GemmTile

_LONG_FOLD = 8


class _Constants(NamedTuple):
    walks: tuple[Walk, ...]
    source: Layout
    target: Layout
    patch: Patch
    arithmetic: Arithmetic
    rows: int
    columns: int
    programs: Sizes  # For (anything, groups, phases, column blocks).
    channels: int  # Of the target, in a group.
    phases: Sizes
    folds: Sizes
    fold_count: int
    shifts: Sizes  # Of a folded axis's first position, to where its phases share their sources.
    group_stride: int
    weight_strides: Sizes  # The target channels', the taps', then the source channels'.
    bias_stride: int
    stores_along_positions: bool
    stored_unit: int  # The adjacent channels in one store, where the kernel groups them itself.


class Phases(NamedTuple):
    """Places a backward stride's phases on each axis: in programs of their own, or folded into the columns."""

    apart: Sizes
    folded: Sizes
    shifts: Sizes
    extents: Sizes  # The positions of one phase.

    @staticmethod
    def of(layer: Layer) -> Phases:
        axes = []
        for walk, size in zip(layer.walks, layer.target.sizes, strict=True):
            count = walk.stride if walk.backward else 1
            # With a tap missing from some phase, a zero in its place would spread an infinity.
            if walk.dilation == 1 and walk.taps % count == 0:
                shift = walk.padding % count
                axes.append((1, count, shift, blocks(size + shift, count)))
            else:
                axes.append((count, 1, 0, blocks(size, count)))
        return Phases(*zip(*axes, strict=True))


def fit_gemm(layer: Layer, tile: GemmTile, chip: Chip, arithmetic: Arithmetic) -> Fit:
    columns = layer.group_targets * math.prod(Phases.of(layer).folded)
    taps = math.prod(blocks(walk.taps, walk.tap_step) for walk in layer.walks)
    fit = fitted(tile, layer, chip, arithmetic, (None, columns, taps * layer.group_sources))
    # A step within one tap has far cheaper addresses, which is worth halving a deep one for.
    return fit._replace(depth=32) if fit.depth == 64 and layer.group_sources % 64 == 32 else fit


def plan_gemm(layer: Layer, tile_name: str, chip: Chip) -> Routine:
    phases = Phases.of(layer)
    fold_count, positions = math.prod(phases.folded), math.prod(phases.extents)
    if positions > MOST_INDICES:
        raise TooLargeError
    strides, prepare = _weight_layout(layer, chip, folds=fold_count > 1)
    produced, summed = (strides[1], strides[0]) if layer.direction == "backward" else strides[:2]
    numbers = (side_numbers(layer.source), side_numbers(layer.target), counter(phases.extents))
    groups_stores = chip.family == "rdna" and fold_count == 1 and moves_wide(layer.target, layer)

    def launch_with(arithmetic: Arithmetic) -> Launch:
        fit = fit_gemm(layer, tile_named(tile_name, chip, layer.dtype, arithmetic), chip, arithmetic)
        programs = (
            layer.groups,
            math.prod(phases.apart),
            blocks(layer.group_targets * fold_count, fit.columns),
        )
        constants = _Constants(
            walks=layer.walks,
            source=layer.source.layout(layer.dtype, wide_rows=False),
            target=layer.target.layout(layer.dtype, wide_rows=False),
            patch=patch_for(layer, fit.depth),
            arithmetic=arithmetic,
            rows=fit.rows,
            columns=fit.columns,
            programs=(0, *programs),
            channels=layer.group_targets,
            phases=phases.apart,
            folds=phases.folded,
            fold_count=fold_count,
            shifts=phases.shifts,
            group_stride=layer.weight.shape[0] // layer.groups * strides[0] if layer.groups > 1 else 0,
            weight_strides=(produced, *layer.tap_strides(strides), summed),
            bias_stride=layer.bias_stride,
            stores_along_positions=not layer.target.channels_adjacent and phases.folded[-1] < _LONG_FOLD,
            stored_unit=layer.widest_vector if groups_stores else 1,
        )
        count = blocks(positions, fit.rows) * math.prod(programs)
        return Launch("gemm.uncliff_gemm_conv", chip, count, numbers, constants, fit.warps, fit.stages)

    product = product_for(chip, layer.dtype, launch_with)
    return lambda source, weight, bias, target: product(source, prepare(weight), bias, target)


def _weight_layout(layer: Layer, chip: Chip, *, folds: bool) -> tuple[Sizes, Preparation]:
    """Lays a weight out to load in vectors along either kind of channel. With neither adjacent, it is copied."""
    weight, vector = layer.weight, layer.widest_vector
    summed, produced = (0, 1) if layer.direction == "backward" else (1, 0)
    choices = {summed: math.gcd(layer.group_sources, vector)}
    # Only NVIDIA's 16-bit instructions read a transposed tile for free. Elsewhere a copy is cheaper.
    worth_a_copy = chip.is_amd or layer.dtype == "float32"
    if (not folds or layer.target.channels_adjacent) and not (worth_a_copy and choices[summed] == vector):
        choices[produced] = math.gcd(layer.group_targets, vector)
    if any(weight.strides[axis] == 1 and width == vector for axis, width in choices.items()):
        return weight.strides, as_it_is
    fastest = max(choices, key=lambda axis: choices[axis])
    return reordered(weight, [1 - fastest, *range(2, len(weight.shape)), fastest])
