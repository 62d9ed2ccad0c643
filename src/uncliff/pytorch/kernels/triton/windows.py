"""Finds which columns a depthwise thread loads, and which products it forms from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.layer import Layer, Layout, Walk, blocks

_CHANNEL_PADDING = 1.15  # The most by which idle threads may swell the channels.


class Window(NamedTuple):
    """The columns that a thread loads, and its terms.

    Each adds a factor times a slot's column to one of the sums.
    """

    taps: int
    vector: int  # Adjacent columns in one load.
    starts: Sizes  # Of the loads, from the thread's anchor.
    sums: Sizes
    factors: Sizes
    slots: Sizes

    @property
    def loaded(self) -> int:
        return len(self.starts) * self.vector


class Block(NamedTuple):
    """Says what one program works on."""

    positions: int
    channels: int
    columns: int
    channel_blocks: int
    threads: int
    converts_first: bool  # AMD chips do two float32 multiply-adds at once, but one that reads float16.


def _window(taps: int, vector: int, sums: Sequence[Sequence[tuple[int, int]]]) -> Window:
    """Makes a window from its sums, each of which is a list of (factor, column)."""
    # By factor, so that each term is independent of the one before it.
    terms = sorted((factor, index, column) for index, each in enumerate(sums) for factor, column in each)
    factors, indices, columns = (tuple(term[part] for term in terms) for part in range(3))
    starts = sorted({column // vector * vector for column in columns})
    slots = (starts.index(column // vector * vector) * vector + column % vector for column in columns)
    return Window(taps, vector, tuple(starts), indices, factors, tuple(slots))


def _column(walk: Walk, output: int, tap: int) -> int | None:
    if not walk.backward:
        return output * walk.stride + tap * walk.dilation - walk.padding
    column, phase = divmod(output + walk.padding - tap * walk.dilation, walk.stride)
    return None if phase else column


def output_window(walk: Walk, columns: int, taps: int, vector: int) -> Window:
    """Makes a window with a sum for each output column, with taps as the factors."""
    reads = [[(tap, _column(walk, output, tap)) for tap in range(taps)] for output in range(columns)]
    return _window(taps, vector, [[(tap, at) for tap, at in each if at is not None] for each in reads])


def tap_window(walk: Walk, columns: int, taps: int, vector: int) -> Window:
    """Makes a window with a sum for each tap, with the gradient's columns as the factors."""
    reads = [[(output, _column(walk, output, tap)) for output in range(columns)] for tap in range(taps)]
    return _window(taps, vector, [[(output, at) for output, at in each if at is not None] for each in reads])


def row_vector(layout: Layout, *moves: int) -> int:
    """Gives the columns in one load, which every move of the anchor must keep aligned."""
    return math.gcd(layout.unit, *moves) if layout.rows_adjacent else 1


def columns_for(layer: Layer, wanted: int) -> int:
    """Chooses a thread's columns.

    They cover whole periods of a backward stride, and if they can, divide the width.
    """
    walk = layer.walks[-1]
    if walk.backward and walk.stride > 1:
        return max(1, wanted // walk.stride) * walk.stride
    width, sides = layer.target.sizes[-1], (layer.source, layer.target)
    unaligned = width % 2 == 1 or all(side.channels_adjacent for side in sides)
    return 7 if wanted == 8 and width in (7, 14, 28) and unaligned and not layer.target.any_width else wanted


def block_for(layer: Layer, columns: int, chip: Chip, fits: Callable[[int], bool]) -> Block:
    """Chooses what one program works on.

    Threads go along the channels where either side has them adjacent, and otherwise along the rows.

    `fits` says whether a thread has the registers for so many channels.
    """
    channels, sides = layer.target.channels, (layer.source, layer.target)
    converts_first = chip.family in ("cdna", "rdna") and layer.dtype == "float16"
    if not any(side.channels_adjacent for side in sides):
        return Block(64, 1, columns, channels, 64, converts_first)
    vector = 1
    if layer.source.channels == channels and all(side.channels_adjacent for side in sides):
        vector = math.gcd(*(side.layout(layer.dtype, wide_rows=False).unit for side in sides))
        while vector > 1 and not fits(vector):
            vector //= 2
    lanes = chip.wave
    while lanes > 1 and blocks(channels, lanes * vector) * lanes * vector > _CHANNEL_PADDING * channels:
        lanes //= 2
    return Block(128 // lanes, lanes * vector, columns, blocks(channels, lanes * vector), 128, converts_first)
