"""Computes sums of products over strided axes, which is what matrix products and convolutions both are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_double
from dataclasses import dataclass, replace
from typing import NamedTuple

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.epilogue import CONVOLUTION_TENSORS, PLAIN, Epilogue
from uncliff.pytorch.kernels.cpu.launch import NativeCall, launcher

_MAX_STREAMED_ROWS = 16


class StridedAxis(NamedTuple):
    """A size, and the stride along it in each tensor."""

    size: int
    left: int = 0
    right: int = 0
    result: int = 0
    addend: int = 0


Index = tuple[StridedAxis, ...]


@dataclass(frozen=True)
class Contraction:
    """Describes result[batch, rows, columns] = addend[...] + left[batch, rows, depth] @ right[batch, depth, columns]

    Dtypes and origins (the offset of the first element) are in the order left, right, result, addend.
    """

    batch: Index
    rows: Index
    columns: Index
    depth: Index
    dtypes: tuple[str, str, str, str]
    origins: tuple[int, int, int, int] = (0, 0, 0, 0)
    epilogue: Epilogue = PLAIN

    def transposed(self) -> Contraction:
        """Gives the same sums, with the factors exchanged."""

        def exchanged(index: Index) -> Index:
            return tuple(
                StridedAxis(size, right, left, result, addend) for size, left, right, result, addend in index
            )

        return Contraction(
            batch=exchanged(self.batch),
            rows=exchanged(self.columns),
            columns=exchanged(self.rows),
            depth=exchanged(self.depth),
            dtypes=(self.dtypes[1], self.dtypes[0], *self.dtypes[2:]),
            origins=(self.origins[1], self.origins[0], *self.origins[2:]),
            epilogue=self.epilogue,
        )


class _Arrangement(NamedTuple):
    encoded: bytes
    repeats: int  # Of the matrix that the library estimates.
    exchanges_factors: bool


def contraction_launcher(contraction: Contraction) -> NativeCall:
    """Takes the addresses of both factors, the result, the addend, the epilogue's two tensors and the scale."""
    cycles = library.current().function("contraction_cycles", c_double, c_char_p)
    best = min(_arrangements(contraction), key=lambda each: each.repeats * cycles(each.encoded))
    launch = launcher("contract", best.encoded, CONVOLUTION_TENSORS)
    if best.exchanges_factors:
        return lambda left, right, *others: launch(right, left, *others)
    return launch


def _arrangements(contraction: Contraction) -> Iterator[_Arrangement]:
    """Yields every arrangement: either factor can be packed, and each index can follow either of its tensors."""
    for exchanges, each in ((False, contraction), (True, contraction.transposed())):
        for rows, columns, depth in itertools.product(
            _orders(each.rows, "left", "result"),
            _orders(each.columns, "right", "result"),
            _orders(each.depth, "left", "right"),
        ):
            arranged = replace(each, batch=merged_axes(each.batch), rows=rows, columns=columns, depth=depth)
            yield _Arrangement(_encode(arranged), 1, exchanges)
            # Streaming follows one axis of columns, so each step of the others is a product of its own.
            batch = merged_axes(arranged.batch + columns[:-1])
            if len(columns) > 1 and len(batch) <= library.MAX_AXES and _size(rows) <= _MAX_STREAMED_ROWS:
                streamed = replace(arranged, batch=batch, columns=columns[-1:])
                yield _Arrangement(_encode(streamed), _size(columns[:-1]), exchanges)


def _orders(index: Index, *tensors: str) -> list[Index]:
    orders = (sorted(index, key=lambda axis: -abs(getattr(axis, tensor))) for tensor in tensors)
    return list(dict.fromkeys(map(merged_axes, orders)))


def merged_axes(index: Sequence[StridedAxis]) -> Index:
    merged: list[StridedAxis] = []
    for axis in index:
        if axis.size == 0:
            return (StridedAxis(0),)
        if merged and merged[-1][1:] == tuple(stride * axis.size for stride in axis[1:]):
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        elif axis.size > 1:
            merged.append(axis)
    return tuple(merged) or (StridedAxis(1),)


def _size(index: Index) -> int:
    return math.prod(axis.size for axis in index)


def _encode(each: Contraction) -> bytes:
    dtypes = tuple(library.DTYPE_CODES[dtype] for dtype in each.dtypes)
    indices = map(library.index_of, (each.batch, each.rows, each.columns, each.depth))
    return bytes(library.structure("Contraction")(dtypes, each.origins, *indices, each.epilogue.encode()))
