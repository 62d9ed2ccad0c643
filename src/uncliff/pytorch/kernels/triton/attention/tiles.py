"""Chooses attention's tiles. They depend on the chip, the dtype and the heads' width, and never on a length."""

from __future__ import annotations

from typing import NamedTuple

from uncliff.operators.problem import Problem
from uncliff.pytorch.kernels.triton.arithmetic import Arithmetic, tile_family
from uncliff.pytorch.kernels.triton.attention.layer import Layer
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.layer import blocks, power_of_two_above

_TALL, _USUAL, SPLIT = ATTENTION_NAMES = ("attention-tall", "attention", "attention-split")
_SMALLEST_SIDE = 16  # Of a matrix instruction.
_FEW_ROWS = 32
_WIDEST_TALL = 128  # Of the heads that leave registers for a tall tile.


class Tile(NamedTuple):
    rows: int
    keys: int
    depth: int  # Of a head's width, in one step of a score's sum.
    columns: int  # Of a head's width, that one program makes.
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile  # For their gradient.
    keys: Tile


# By the widest head that each serves. `single` is float32 on matrix instructions, and `plain` has none.
_TILES = {
    "cdna": {
        64: Tiles(Tile(64, 64, 64, 64, 4, 2), Tile(64, 64, 64, 64, 4, 1), Tile(32, 64, 64, 64, 4, 1)),
        128: Tiles(Tile(64, 32, 128, 128, 4, 2), Tile(64, 32, 128, 128, 4, 1), Tile(32, 64, 128, 128, 4, 1)),
        256: Tiles(Tile(64, 32, 256, 256, 4, 1), Tile(64, 32, 64, 256, 4, 1), Tile(32, 64, 64, 256, 4, 1)),
        512: Tiles(Tile(64, 32, 128, 256, 4, 1), Tile(64, 32, 64, 256, 4, 1), Tile(32, 64, 64, 256, 4, 1)),
    },
    "rdna": {
        64: Tiles(Tile(64, 32, 64, 64, 4, 1), Tile(64, 16, 64, 64, 4, 1), Tile(16, 64, 64, 64, 4, 1)),
        128: Tiles(Tile(64, 16, 128, 128, 4, 1), Tile(64, 32, 32, 128, 4, 1), Tile(32, 64, 32, 128, 8, 1)),
        512: Tiles(Tile(64, 32, 64, 256, 8, 1), Tile(64, 32, 32, 256, 8, 1), Tile(32, 64, 32, 128, 8, 1)),
    },
    "nvidia": {
        64: Tiles(Tile(64, 64, 64, 64, 4, 2), Tile(64, 32, 64, 64, 4, 2), Tile(32, 64, 64, 64, 4, 2)),
        128: Tiles(Tile(64, 32, 128, 128, 4, 2), Tile(64, 32, 128, 128, 4, 2), Tile(16, 64, 128, 128, 4, 2)),
        512: Tiles(Tile(64, 32, 64, 128, 4, 2), Tile(64, 32, 64, 128, 4, 2), Tile(16, 64, 64, 128, 4, 2)),
    },
    "single": {
        64: Tiles(Tile(64, 32, 64, 64, 4, 1), Tile(64, 32, 64, 64, 4, 1), Tile(32, 64, 64, 64, 4, 1)),
        512: Tiles(Tile(64, 32, 64, 128, 4, 1), Tile(64, 32, 32, 128, 4, 1), Tile(16, 64, 32, 128, 4, 1)),
    },
    "plain": {
        512: Tiles(Tile(32, 16, 16, 128, 4, 1), Tile(32, 16, 16, 128, 4, 1), Tile(16, 32, 16, 128, 8, 1)),
    },
}


def arithmetic_for(layer: Layer, chip: Chip) -> Arithmetic:
    """Widens float16 on an MI200, whose flushing would drop the many small weights of a long row."""
    flushed = layer.dtype == "float16" and chip.flushes_half_subnormals
    return "widened" if flushed or (layer.dtype != "float32" and chip.family == "plain") else "native"


def tiles_for(layer: Layer, name: str, chip: Chip) -> Tiles | None:
    arithmetic, widest = arithmetic_for(layer, chip), max(layer.width, layer.value_width)
    kind: str = tile_family(chip, layer.dtype, arithmetic)
    if kind == "cdna" and (layer.dtype == "float32" or arithmetic == "widened"):
        kind = "single"
    elif kind in ("ampere", "hopper"):
        kind = "nvidia"
    forward, queries, keys = next(tiles for most, tiles in _TILES[kind].items() if widest <= most)
    if name == _TALL:
        if kind in ("single", "plain") or widest > _WIDEST_TALL:
            return None
        forward = forward._replace(rows=2 * forward.rows, warps=2 * forward.warps)
    elif name == SPLIT:
        forward = forward._replace(rows=_SMALLEST_SIDE)
    made = zip((forward, queries, keys), (layer.value_width, layer.width, widest), strict=True)
    return Tiles(*(_fitted(tile, widest, columns) for tile, columns in made))


def _fitted(tile: Tile, widest: int, columns: int) -> Tile:
    depth, columns = (max(_SMALLEST_SIDE, power_of_two_above(each)) for each in (widest, columns))
    return tile._replace(depth=min(tile.depth, depth), columns=min(tile.columns, columns))


def is_worth_racing(problem: Problem, name: str, chip: Chip) -> bool:
    """Tells whether a configuration suits the lengths. Keys are split where the rows alone leave the chip idle."""
    layer = Layer.of(problem)
    if layer is None or (tiles := tiles_for(layer, name, chip)) is None:
        return False
    programs = layer.groups * blocks(layer.rows, tiles.forward.rows)
    if name == SPLIT:
        return layer.rows <= _FEW_ROWS or programs < chip.processors
    return name == _USUAL or (layer.rows >= tiles.forward.rows and programs >= chip.processors)
