"""Runs a layer that is too large for one launch as the same layer on slabs, in bounded memory.

Each slab is copied out, so its addresses fit in 32 bits, and it needs no kernel that a small image does not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.operators.problem import item_bytes
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.launch import Routine
from uncliff.pytorch.kernels.triton.layer import Activation, Layer, Walk, blocks

SLAB_BYTES = 2**28  # Of each side.


class _Cut(NamedTuple):
    """One axis of a slab. Its first few targets take the slab's edge for padding, and are thrown away."""

    source: range
    target: range
    discarded: int


def _cut(walk: Walk, sources: int, start: int, end: int) -> _Cut:
    """Finds what makes the targets from `start` to `end`. Both sides move by whole strides, which keeps the taps."""
    reach = (walk.taps - 1) * walk.dilation
    if walk.backward:
        moves = min(blocks(start + walk.padding - reach, walk.stride), start // walk.stride, sources - 1)
        first, first_target = max(moves, 0), max(moves, 0) * walk.stride
        last = (end - 1 + walk.padding) // walk.stride
    else:
        moves = min(start - blocks(walk.padding, walk.stride), (sources - 1) // walk.stride)
        first, first_target = max(moves, 0) * walk.stride, max(moves, 0)
        last = (end - 1) * walk.stride - walk.padding + reach
    return _Cut(
        range(first, max(first, min(last, sources - 1)) + 1), range(first_target, end), start - first_target
    )


def _cuts(layer: Layer) -> list[list[_Cut]]:
    """Cuts the batch first, and then the axes whose slabs overlap least, until both sides are small."""
    sizes, counts = layer.target.sizes, [1] * len(layer.walks)
    while True:
        steps = list(map(blocks, sizes, counts))
        cuts = [
            [_cut(walk, sources, start, min(start + step, size)) for start in range(0, size, step)]
            for walk, sources, size, step in zip(layer.walks, layer.source.sizes, sizes, steps, strict=True)
        ]
        elements = max(
            layer.source.channels * math.prod(max(len(each.source) for each in axis) for axis in cuts),
            layer.target.channels * math.prod(max(len(each.target) for each in axis) for axis in cuts),
        )
        if elements * item_bytes(layer.dtype) <= SLAB_BYTES or max(steps) == 1:
            return cuts
        room = [
            step / ((walk.taps - 1) * walk.dilation + 1)
            for step, walk in zip(steps, layer.walks, strict=True)
        ]
        room[-1] /= 4  # Long rows copy faster.
        axis = 0 if steps[0] > 1 else max((room[at], at) for at, step in enumerate(steps) if step > 1)[1]
        counts[axis] = max(counts[axis] + 1, counts[axis] * 5 // 4)


def _dense(side: Activation, sizes: Sizes) -> Activation:
    if side.channels_adjacent:
        return replace(side, sizes=sizes).as_channels_last()
    plane = math.prod(sizes[1:])
    strides = (side.channels * plane, *(math.prod(sizes[axis + 1 :]) for axis in range(1, len(sizes))))
    return replace(side, sizes=sizes, strides=strides, channel_stride=plane if side.channels > 1 else 0)


def _slab(layer: Layer, cuts: Sequence[_Cut]) -> Layer:
    source = _dense(layer.source, tuple(len(each.source) for each in cuts))
    return replace(
        layer, source=source, target=_dense(layer.target, tuple(len(each.target) for each in cuts))
    )


def first_slab(layer: Layer) -> Layer:
    return _slab(layer, [axis[0] for axis in _cuts(layer)])


def _view(tensor: Tensor, side: Activation, ranges: Sequence[range] = ()) -> Tensor:
    """Views a part of a side as (*positions, channels)."""
    whole = tensor.as_strided((*side.sizes, side.channels), (*side.strides, side.channel_stride))
    return whole[tuple(slice(each.start, each.stop) for each in ranges)]


def _empty(like: Tensor, side: Activation) -> Tensor:
    return _view(like.new_empty(side.positions * side.channels), side)


def in_slabs(layer: Layer, plan: Callable[[Layer], Routine | None]) -> Routine | None:
    slabs = [(cuts, _slab(layer, cuts)) for cuts in itertools.product(*_cuts(layer))]
    routines: dict[Layer, Any] = {slab: plan(slab) for slab in {slab for _, slab in slabs}}
    if not all(routines.values()):
        return None

    def sides_of(cuts: Sequence[_Cut], slab: Layer, source: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        """Gives a slab's source, room for its target, and the part that is kept, of that room and of the whole."""
        copy = _empty(source, slab.source).copy_(_view(source, layer.source, [each.source for each in cuts]))
        room = _empty(source, slab.target)
        whole = _view(target, layer.target, [each.target[each.discarded :] for each in cuts])
        return copy, room, room[tuple(slice(each.discarded, None) for each in cuts)], whole

    def results(source: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
        for cuts, slab in slabs:
            copy, room, kept, whole = sides_of(cuts, slab, source, target)
            routines[slab](copy, weight, bias, room)
            whole.copy_(kept)
            del copy, room, kept

    def weight_gradient(source: Tensor, gradient: Tensor, *wanted: Tensor | None) -> None:
        def in_float32() -> list[Any]:
            return [each if each is None else torch.zeros_like(each, dtype=torch.float32) for each in wanted]

        totals, parts = in_float32(), in_float32()
        for cuts, slab in slabs:
            copy, room, kept, whole = sides_of(cuts, slab, source, gradient)
            if kept.shape != room.shape:
                room.zero_()
            kept.copy_(whole)
            routines[slab](copy, room, *parts)
            totals = [
                total if part is None else total + part for total, part in zip(totals, parts, strict=True)
            ]
            del copy, room, kept
        for each, total in zip(wanted, totals, strict=True):
            if each is not None:
                each.copy_(total)

    return weight_gradient if layer.direction == "weights" else results
