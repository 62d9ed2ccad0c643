"""Defines every kernel and tile by name, and the few that are worth racing on a layer."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from uncliff.operators.problem import item_bytes
from uncliff.pytorch.kernels.triton.arithmetic import tile_family, usual_arithmetic
from uncliff.pytorch.kernels.triton.borders import with_exact_borders
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.depthwise import plan_depthwise
from uncliff.pytorch.kernels.triton.depthwise_weights import plan_depthwise_weights
from uncliff.pytorch.kernels.triton.gemm import Phases, fit_gemm, plan_gemm
from uncliff.pytorch.kernels.triton.gemm_weights import fit_gemm_weights, plan_gemm_weights
from uncliff.pytorch.kernels.triton.launch import Routine, TooLargeError
from uncliff.pytorch.kernels.triton.layer import Layer, blocks
from uncliff.pytorch.kernels.triton.patches import Fit, gains_from_staging, staged
from uncliff.pytorch.kernels.triton.slabs import first_slab, in_slabs
from uncliff.pytorch.kernels.triton.tiles import DEPTHWISE_TILES, GEMM_TILES
from uncliff.pytorch.kernels.triton.windows import columns_for

_STAGED = "-staged"
_DEPTHWISE = {f"depthwise-{tile.name}": tile for tile in DEPTHWISE_TILES}
_GEMM = {f"gemm-{tile.name}": tile.name for tiles in GEMM_TILES.values() for tile in tiles}
_LONG_ROW = 15  # Taps, from which a wider piece pays for its registers.
_SMALL_FILTER = 9  # Taps, up to which the caches can make up for reading each row several times.
_LARGE_MULTIPLIER = 16  # From which a depthwise layer fills a matrix instruction's columns.

_MOST_STAGED_BYTES = 2**30  # A larger copy is made slab by slab.
DEPTHWISE_NAMES = tuple(_DEPTHWISE)
GEMM_NAMES = tuple(name + suffix for suffix in ("", _STAGED) for name in _GEMM)


# For each depthwise layer that has run: what its kernel assumes of the width, which is the first that it met.
fitted_widths: dict[Hashable, Hashable] = {}


def plan(layer: Layer, name: str, chip: Chip) -> Routine | None:
    staged_bytes = sum(side.positions * side.channels for side in layer.sides_read) * item_bytes(layer.dtype)
    if layer.fits_32_bits() and not (name.endswith(_STAGED) and staged_bytes > _MOST_STAGED_BYTES):
        return _plan_whole(layer, name, chip)
    return in_slabs(layer, lambda slab: _plan_whole(slab, name, chip) if slab.fits_32_bits() else None)


def _plan_whole(layer: Layer, name: str, chip: Chip) -> Routine | None:
    try:
        routine = (_plan_depthwise if name in _DEPTHWISE else _plan_gemm)(layer, name, chip)
        return routine and with_exact_borders(routine, layer, chip)
    except TooLargeError:
        return None


def _plan_depthwise(layer: Layer, name: str, chip: Chip) -> Routine | None:
    """Plans a kernel that is fitted to the width, and one for any width. A layer's first call compiles both."""
    if not layer.depthwise:
        return None
    tile = _DEPTHWISE[name]
    planner = plan_depthwise_weights if layer.direction == "weights" else plan_depthwise

    def assumed(layer: Layer) -> Hashable:
        layouts = (side.layout(layer.dtype, wide_rows=True) for side in (layer.source, layer.target))
        return *layouts, columns_for(layer, tile.columns)

    fitted, own, least = planner(layer, tile, chip), assumed(layer), assumed(layer.for_any_width)
    general = fitted if own == least else planner(layer.for_any_width, tile, chip)
    if fitted is None or general is None:
        return general or fitted
    key = (name, chip, layer.direction, layer.walks, layer.weight, layer.sums_bias, layer.bias_stride, least)

    def run(*tensors: Any) -> None:
        if key not in fitted_widths:
            fitted_widths[key] = own
            if general is not fitted:
                general(*tensors)
        (fitted if fitted_widths[key] == own else general)(*tensors)

    return run


def _plan_gemm(layer: Layer, name: str, chip: Chip) -> Routine | None:
    tile = _GEMM[name.removesuffix(_STAGED)]
    if all(each.name != tile for each in GEMM_TILES[chip.family]):
        return None
    planner = plan_gemm_weights if layer.direction == "weights" else plan_gemm
    if not name.endswith(_STAGED):
        return planner(layer, tile, chip)
    if not _can_stage(layer):
        return None
    copied, prepare_source, prepare_second = staged(layer, chip)
    routine = planner(copied, tile, chip)

    def on_copies(source: Tensor, second: Tensor, third: Tensor | None, fourth: Tensor | None) -> None:
        routine(prepare_source(source), prepare_second(second), third, fourth)

    return on_copies


def _can_stage(layer: Layer) -> bool:
    return any(gains_from_staging(side, layer) for side in layer.sides_read)


def shortlist(layer: Layer, chip: Chip) -> list[str]:
    """Names the kernels worth racing: at most three of a kind, since each costs a compilation."""
    layer = layer if layer.fits_32_bits() else first_slab(layer)
    names = _depthwise_shortlist(layer, chip) if layer.depthwise else []
    if names and layer.weight.shape[0] // layer.groups < _LARGE_MULTIPLIER:
        return names
    if _can_stage(layer):
        on_copies = [name + _STAGED for name in _best_tiles(staged(layer, chip)[0], chip)[:2]]
        return [*names, *on_copies, *_best_tiles(layer, chip)[:1]]
    return names + _best_tiles(layer, chip)[:3]


def _depthwise_shortlist(layer: Layer, chip: Chip) -> list[str]:
    source = layer.source.layout(layer.dtype, wide_rows=True)
    long_vectors = layer.walks[-1].taps >= _LONG_ROW and source.rows_adjacent and source.unit > 1
    unsuited = 2 if long_vectors else 16
    names = [
        name for name, tile in _DEPTHWISE.items() if tile.columns != unsuited and plan(layer, name, chip)
    ]
    sweeps = [name for name in names if _DEPTHWISE[name].sweeps]
    return sweeps if len(sweeps) > 1 and layer.taps > _SMALL_FILTER else names[:3]


def _best_tiles(layer: Layer, chip: Chip) -> list[str]:
    arithmetic = usual_arithmetic(chip, layer.dtype)
    fit = fit_gemm_weights if layer.direction == "weights" else fit_gemm
    tiles = GEMM_TILES[tile_family(chip, layer.dtype, arithmetic)]
    # Tiles that shrink to one shape count once, under the smallest's name.
    distinct = {(fitted := fit(layer, tile, chip, arithmetic))[:2]: (fitted, tile.name) for tile in tiles}
    ranked = sorted(distinct.values(), key=lambda each: _estimated_cost(layer, each[0], chip))
    return [f"gemm-{name}" for _, name in ranked]


def _estimated_cost(layer: Layer, fit: Fit, chip: Chip) -> float:
    """Estimates the busiest processor's work for one step of the sum: its products, and loads at 32 products each."""
    if layer.direction == "weights":  # Splitting fills the device whatever the tile.
        rounds = blocks(layer.group_targets, fit.rows) * blocks(layer.taps * layer.group_sources, fit.columns)
    else:
        phases = Phases.of(layer)
        columns = blocks(layer.group_targets * math.prod(phases.folded), fit.columns)
        programs = blocks(math.prod(phases.extents), fit.rows) * columns * math.prod(phases.apart)
        rounds = blocks(programs * layer.groups, chip.processors)
    return rounds * (fit.rows * fit.columns + 32 * (fit.rows + fit.columns))
