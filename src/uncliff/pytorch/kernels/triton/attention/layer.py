"""Describes a call of attention as the kernels see it."""

from __future__ import annotations

from typing import NamedTuple

from uncliff.operators.problem import ATTENTION, FLOAT_DTYPES, Operand, Problem
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.launch import load_unit
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, blocks

_WIDEST_HEAD = 512
_SCALES = (2.0**-60, 2.0**60)  # A barred score times any other scale could be NaN or positive.


class Layer(NamedTuple):
    dtype: str
    batch: int
    key_heads: int
    sharing: int  # Query heads for each key head.
    queries: int
    keys: int
    width: int  # Both widths are filled up to whole loads.
    value_width: int
    scale: float
    causal: bool
    mask_dtype: str | None

    @staticmethod
    def of(problem: Problem) -> Layer | None:
        """Returns None for dropout, for operands that broadcast, and for whatever stock refuses."""
        if problem.operator != ATTENTION or problem.dtype not in FLOAT_DTYPES:
            return None
        options, mask = problem.options, problem.operands[3]
        if options.get("dropout_p") or any(problem.operand(index).dtype != problem.dtype for index in (1, 2)):
            return None
        query, key, value = (problem.operand(index).shape for index in range(3))
        if not len(query) == len(key) == len(value) == 4 or 0 in query + key + value:
            return None
        if query[::3] != key[::3] or key[:3] != value[:3] or max(key[3], value[3]) > _WIDEST_HEAD:
            return None
        if query[1] % key[1] or not (options.get("enable_gqa") or key[1] in (1, query[1])):
            return None
        scale = query[3] ** -0.5 if options.get("scale") is None else options["scale"]
        if not isinstance(scale, int | float) or not _SCALES[0] <= scale <= _SCALES[1]:
            return None
        unit = load_unit(problem.dtype)
        layer = Layer(
            dtype=problem.dtype,
            batch=query[0],
            key_heads=key[1],
            sharing=query[1] // key[1],
            queries=query[2],
            keys=key[2],
            width=blocks(key[3], unit) * unit,
            value_width=blocks(value[3], unit) * unit,
            scale=float(scale),
            causal=bool(options.get("is_causal")),
            mask_dtype=mask.dtype if mask else None,
        )
        fits = max(layer.rows, layer.keys) * max(layer.width, layer.value_width) <= MOST_INDICES
        return layer if fits and (mask is None or layer._takes(mask)) else None

    @property
    def groups(self) -> int:
        return self.batch * self.key_heads

    @property
    def rows(self) -> int:
        return self.sharing * self.queries

    @property
    def unit(self) -> int:
        return load_unit(self.dtype)

    def _takes(self, mask: Operand) -> bool:
        if self.causal or mask.dtype not in ("bool", "float32", self.dtype) or not 2 <= len(mask.shape) <= 4:
            return False
        scores = (self.batch, self.key_heads * self.sharing, self.queries, self.keys)
        if any(size not in (1, whole) for size, whole in zip(mask.shape[::-1], scores[::-1], strict=False)):
            return False
        return reach(side_of(mask.shape, mask.strides), self.sharing, *scores[2:]) <= MOST_INDICES


def side_of(shape: Sizes, strides: Sizes) -> Sizes:
    """Gives four strides, with zero for an axis that is missing or has one element."""
    given = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (4 - len(shape)) + tuple(given)


def reach(side: Sizes, heads: int, length: int, width: int) -> int:
    """Gives the largest offset within one group, which the kernels hold in 32 bits."""
    return (heads - 1) * side[1] + (length - 1) * side[2] + (width - 1) * side[3]
