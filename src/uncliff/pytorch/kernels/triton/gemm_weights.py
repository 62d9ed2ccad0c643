"""Plans the weight gradient as an implicit GEMM whose long sum is split among programs."""

from __future__ import annotations

import math
from typing import NamedTuple

from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.arithmetic import Arithmetic, product_for, usual_arithmetic
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.copying import in_splits
from uncliff.pytorch.kernels.triton.launch import (
    Launch,
    Routine,
    TooLargeError,
    counter,
    hidden,
    side_numbers,
)
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, Layer, Layout, Walk, blocks
from uncliff.pytorch.kernels.triton.patches import Fit, Patch, fitted, patch_for, tile_named
from uncliff.pytorch.kernels.triton.tiles import GemmTile

_SPAN_UNIT = 64  # A multiple of every tile's depth.
_SHORTEST_SPAN = 256
_PROGRAMS_PER_PROCESSOR = 2


class _Constants(NamedTuple):
    walks: tuple[Walk, ...]
    source: Layout
    gradient: Layout
    evenly_spaced: bool  # The gradient's positions, whose addresses then need no coordinates.
    patch: Patch
    arithmetic: Arithmetic
    rows: int
    depth: int
    programs: Sizes  # For (anything, groups, row blocks, column blocks).
    channels: int  # Of the gradient, in a group.
    kernel: Sizes
    taps: int


def fit_gemm_weights(layer: Layer, tile: GemmTile, chip: Chip, arithmetic: Arithmetic) -> Fit:
    fit = fitted(tile, layer, chip, arithmetic, (layer.group_targets, layer.taps * layer.group_sources, None))
    # Hopper wants TF32 tiles transposed, which its asynchronous copies would do one element at a time.
    return fit._replace(stages=1) if arithmetic == "tf32" and chip.family == "hopper" else fit


def plan_gemm_weights(layer: Layer, tile_name: str, chip: Chip) -> Routine:
    def constants_for(arithmetic: Arithmetic) -> tuple[_Constants, Fit]:
        fit = fit_gemm_weights(layer, tile_named(tile_name, chip, layer.dtype, arithmetic), chip, arithmetic)
        patch = patch_for(layer, fit.columns)._replace(channels_fastest=True)  # As the sums are stored.
        return _Constants(
            walks=layer.walks,
            source=layer.source.layout(layer.dtype, wide_rows=False),
            gradient=layer.target.layout(layer.dtype, wide_rows=False),
            evenly_spaced=layer.target.channels_adjacent and layer.target.evenly_spaced,
            patch=patch,
            arithmetic=arithmetic,
            rows=fit.rows,
            depth=fit.depth,
            programs=(0, layer.groups, blocks(layer.group_targets, fit.rows), patch.blocks(layer.taps)),
            channels=layer.group_targets,
            kernel=layer.kernel,
            taps=layer.taps,
        ), fit

    tiles = math.prod(constants_for(usual_arithmetic(chip, layer.dtype))[0].programs[1:])
    positions = layer.target.positions
    wanted = max(1, min(_PROGRAMS_PER_PROCESSOR * chip.processors // tiles, positions // _SHORTEST_SPAN))
    span = blocks(blocks(positions, wanted), _SPAN_UNIT) * _SPAN_UNIT
    splits = blocks(positions, span)
    if splits * span > MOST_INDICES:
        raise TooLargeError
    numbers = (
        side_numbers(layer.source),
        side_numbers(layer.target),
        counter(layer.target.sizes),
        hidden([span]),
    )

    def launch_with(arithmetic: Arithmetic) -> Launch:
        constants, fit = constants_for(arithmetic)
        programs = splits * math.prod(constants.programs[1:])
        return Launch(
            "gemm.uncliff_gemm_conv_weights", chip, programs, numbers, constants, fit.warps, fit.stages
        )

    order = [0, *range(2, len(layer.weight.shape)), 1]
    return in_splits(layer, chip, splits, order, product_for(chip, layer.dtype, launch_with), with_bias=False)
