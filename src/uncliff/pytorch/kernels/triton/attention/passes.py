"""Plans and launches the two passes of attention, below autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uncliff.operators.sizes import Sizes
from uncliff.pytorch.candidates.support.strides import memory_order, strides_in_order
from uncliff.pytorch.kernels.triton.arithmetic import Arithmetic
from uncliff.pytorch.kernels.triton.attention.layer import Layer, reach, side_of
from uncliff.pytorch.kernels.triton.attention.tiles import Tile, Tiles, arithmetic_for
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import Launch, hidden, hidden64, on_device_of
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, WIDEST_LOAD_BYTES, blocks, power_of_two_above

_MOST_SPLITS = 64
_FEWEST_KEYS = 128  # Of a split.
_JOINED_COLUMNS = 64
_TABLE_ELEMENTS = 4096  # That one program reads of each tensor, for the table of rows.
_KEPT_PLANS = 256


class _Constants(NamedTuple):
    sharing: int
    width: int
    value_width: int
    unit: int
    arithmetic: Arithmetic
    rows: int
    keys: int
    depth: int
    columns: int
    parts: int  # Programs that share a head's width.
    adds_mask: bool = False
    causal: bool = False
    mask_has_rows: bool = False
    splits_keys: bool = False


class Passes(NamedTuple):
    """Runs a layer on one chip. Results have the layer's widths, which may be more than the operands'."""

    layer: Layer
    chip: Chip
    tiles: Tiles
    splits_keys: bool

    def forward(
        self, operands: Sequence[Tensor], mask: Tensor | None, strides: Sizes | None, *, keeps_sums: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Gives the output, with these strides if it can, and what the backward pass needs of each row."""
        layer, query = self.layer, operands[0]
        rows = layer.groups * layer.rows
        with on_device_of(query):
            query, key, value = map(self._loadable, operands)
            output = self._target(query, (*query.shape[:3], layer.value_width), strides)
            sums = query.new_empty(2 * rows, dtype=torch.float32) if keeps_sums else None
            attend, join, splits = _plan_forward(self, _layouts(query, key, value, mask, output))
            if join is None:
                attend(query, key, value, mask, output, sums)
            else:
                partials = query.new_empty(splits * rows * layer.value_width, dtype=torch.float32)
                partial_sums = partials.new_empty(2 * splits * rows)
                attend(query, key, value, mask, partials, partial_sums)
                join(partials, partial_sums, output, sums)
        return output, sums

    def backward(
        self,
        operands: Sequence[Tensor],
        mask: Tensor | None,
        results: tuple[Tensor, Tensor],
        gradient: Tensor,
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        output, sums = results
        with on_device_of(output):
            query, key, value, gradient = map(self._loadable, (*operands, gradient))
            made = (needed[0], *[needed[1] or needed[2]] * 2)
            targets = [
                self._target(each, each.shape, _dense_strides(each.shape, each.stride())) if is_made else None
                for each, is_made in zip((query, key, value), made, strict=True)
            ]
            layouts = _layouts(query, key, value, mask, gradient, output, *targets)
            make_table, of_queries, of_keys, length = _plan_backward(self, layouts)
            table = sums.new_empty(self.layer.groups * 3 * length)
            make_table(output, gradient, sums, table)
            if made[0]:
                of_queries(query, key, value, mask, gradient, table, targets[0])
            if made[1]:
                of_keys(query, key, value, mask, gradient, table, *targets[1:])
        return targets

    def _suits(self, shape: Sizes, strides: Sizes) -> bool:
        return _suits(self.layer.unit, shape[1] // self.layer.key_heads, shape, strides)

    def _loadable(self, tensor: Tensor) -> Tensor:
        """Gives a tensor whose heads are whole, aligned loads: this one, or a copy filled up with zeros."""
        if tensor.data_ptr() % WIDEST_LOAD_BYTES == 0 and self._suits(tensor.shape, tensor.stride()):
            return tensor
        *outer, width = tensor.shape
        filled = blocks(width, self.layer.unit) * self.layer.unit
        copy = (tensor.new_empty if filled == width else tensor.new_zeros)((*outer, filled))
        copy[..., :width] = tensor
        return copy

    def _target(self, like: Tensor, shape: Sizes, strides: Sizes | None) -> Tensor:
        if strides and self._suits(shape, strides):
            return like.new_empty_strided(shape, strides)
        return like.new_empty(shape)

    def launch(
        self, kernel: str, tile: Tile, width: int, counts: Sizes, numbers: Sequence[object], **constants: bool
    ) -> Launch:
        """Plans a kernel that makes `width` columns. `counts` are its blocks of lines, its splits, then sizes."""
        layer, parts = self.layer, blocks(width, tile.columns)
        grid = (layer.groups, *counts[:2], parts)
        extents = hidden((layer.key_heads, layer.rows, *counts[2:], layer.width, layer.value_width))
        fixed = (layer.sharing, layer.width, layer.value_width, layer.unit)
        arithmetic = arithmetic_for(layer, self.chip)
        return Launch(
            f"attention.uncliff_{kernel}",
            self.chip,
            math.prod(grid),
            (extents, hidden(grid), *numbers),
            _Constants(*fixed, arithmetic, *tile[:4], parts, **constants),
            tile.warps,
            tile.stages,
        )


_Layouts = tuple[tuple[Sizes, Sizes], ...]


def _layouts(*tensors: Tensor | None) -> _Layouts:
    return tuple(((), ()) if each is None else (each.shape, each.stride()) for each in tensors)


@functools.lru_cache(_KEPT_PLANS)
def _dense_strides(shape: Sizes, strides: Sizes) -> Sizes:
    """Gives strides in the same order, so that a gradient passes back through a transposition without a copy."""
    return strides_in_order(shape, memory_order(shape, strides))


@functools.lru_cache(_KEPT_PLANS)
def _suits(unit: int, heads: int, shape: Sizes, strides: Sizes) -> bool:
    side = side_of(shape, strides)
    aligned = side[3] == 1 and math.gcd(unit, shape[3], *side[:3]) == unit
    return aligned and reach(side, heads, *shape[2:]) <= MOST_INDICES


def _scoring(layer: Layer, mask: tuple[Sizes, Sizes]) -> dict[str, bool]:
    side = side_of(*mask)
    return {
        "adds_mask": layer.mask_dtype not in (None, "bool"),
        "causal": layer.causal,
        "mask_has_rows": bool(side[2] or (side[1] and layer.sharing > 1)),
    }


def _sides(layouts: _Layouts) -> list[Sizes]:
    """Gives each tensor's strides. Only the mask, which is the fourth, needs its last."""
    return [hidden64(side_of(*each)[: 3 + (place == 3)]) for place, each in enumerate(layouts)]


@functools.lru_cache(_KEPT_PLANS)
def _plan_forward(passes: Passes, layouts: _Layouts) -> tuple[Launch, Launch | None, int]:
    layer, tile, sides = passes.layer, passes.tiles.forward, _sides(layouts)
    row_blocks, splits, scoring = blocks(layer.rows, tile.rows), 1, _scoring(layer, layouts[3])
    if passes.splits_keys:
        wanted = 4 * passes.chip.processors // (layer.groups * row_blocks)
        splits = max(1, min(wanted, _MOST_SPLITS, layer.keys // _FEWEST_KEYS))
    span = blocks(layer.keys, splits * tile.keys) * tile.keys
    splits = blocks(layer.keys, span)
    counts, numbers = (row_blocks, splits, layer.keys, span), (layer.scale, *sides)
    attend = passes.launch(
        "attention", tile, layer.value_width, counts, numbers, **scoring, splits_keys=passes.splits_keys
    )
    if not passes.splits_keys:
        return attend, None, splits
    join = passes.launch(
        "attention_join",
        Tile(1, _MOST_SPLITS, 1, _JOINED_COLUMNS, warps=4, stages=1),
        layer.value_width,
        (layer.rows, 1, splits, 0),
        (layer.scale, sides[4]),
        adds_mask=scoring["adds_mask"],
    )
    return attend, join, splits


@functools.lru_cache(_KEPT_PLANS)
def _plan_backward(passes: Passes, layouts: _Layouts) -> tuple[Launch, Launch, Launch, int]:
    layer, (_, by_rows, by_keys) = passes.layer, passes.tiles
    *read, output, query_target, key_target, value_target = _sides(layouts)
    scoring, columns = _scoring(layer, layouts[3]), power_of_two_above(layer.value_width)
    whole_rows = Tile(_TABLE_ELEMENTS // columns, 1, 1, columns, warps=4, stages=1)
    tallest = max(by_rows.rows, by_keys.rows)
    length = blocks(layer.rows, tallest) * tallest
    return (
        passes.launch(
            "attention_backward_rows",
            whole_rows,
            layer.value_width,
            (blocks(length, whole_rows.rows), 1, layer.keys, length),
            (output, read[4]),
        ),
        passes.launch(
            "attention_backward_queries",
            by_rows,
            layer.width,
            (blocks(layer.rows, by_rows.rows), 1, layer.keys, length),
            (layer.scale, *read, query_target),
            **scoring,
        ),
        passes.launch(
            "attention_backward_keys",
            by_keys,
            max(layer.width, layer.value_width),
            (blocks(layer.keys, by_keys.keys), 1, layer.keys, length),
            (layer.scale, *read, key_target, value_target),
            **scoring,
        ),
        length,
    )
