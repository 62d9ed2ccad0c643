"""Turns matrix products and attention into calls of their native kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uncliff.pytorch.kernels.cpu.fused import Launch
from uncliff.pytorch.kernels.cpu.program.sizes import Size
from uncliff.pytorch.kernels.cpu.program.steps import KernelStep, words_of
from uncliff.pytorch.kernels.cpu.program.views import DTYPE_CODES, FLOATS, Buffer, Unsupported, View
from uncliff.pytorch.regions.replay.rules import rule

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_ATTENTION_TENSORS = 12
_WIDEST_HEAD = 1024


@dataclass(frozen=True, eq=False)
class Products:
    """Matrix products that do not depend on each other, and so share one parallel region."""

    problems: tuple[Sequence[Size], ...]
    tensors: tuple[View | None, ...]
    writes: frozenset[Buffer]

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(each.buffer for each in self.tensors if each) - self.writes

    def joined(self, other: Products) -> Products | None:
        if other.reads & self.writes or not other.reads & self.reads:
            return None
        return Products(
            self.problems + other.problems, self.tensors + other.tensors, self.writes | other.writes
        )

    def encoded(self) -> KernelStep:
        words = [len(self.problems), *(word for problem in self.problems for word in problem)]
        return KernelStep("multiply", words, self.tensors, self.writes)


def _require_floats(*tensors: View | None) -> None:
    if any(each and (each.dtype not in FLOATS or 0 in each.sizes) for each in tensors):
        raise Unsupported("The kernel takes floating-point tensors that have elements.")


@rule("mm bmm")
def _product(out: View, left: View, right: View, addend: View | None = None) -> list[Products]:
    _require_floats(out, left, right, addend)
    tensors = (left, right, out, addend)
    batch, rows, columns = (1, *out.sizes)[-3:]
    strides = [(0, *each.strides)[-3:] for each in (left, right, out)]
    problem = words_of(
        "Product",
        batch=batch,
        rows=rows,
        columns=columns,
        depth=left.sizes[-1],
        dtypes=[DTYPE_CODES[(each or out).dtype] for each in tensors],
        strides=[*strides, addend and addend.strides_within((batch, rows, columns))],
    )
    return [Products((problem,), (*tensors, None, None), frozenset({out.buffer}))]


@rule("addmm baddbmm")
def _product_and_sum(
    out: View, addend: View, left: View, right: View, beta: Any, alpha: Any
) -> list[Products]:
    if alpha != 1 or beta not in (0, 1):
        raise Unsupported("The kernel does not scale.")
    return _product(out, left, right, addend if beta else None)


def _attend(
    tensors: Sequence[View | None], outs: Sequence[View], dropout: float, causal: bool, scale: Any
) -> list[KernelStep]:
    query, key, value, mask = tensors[:4]
    assert query and key and value
    _require_floats(*tensors)
    batch, heads, queries, width = query.sizes
    key_heads, keys = key.sizes[1:3]
    if not (isinstance(heads, int) and isinstance(key_heads, int) and isinstance(width, int)):
        raise Unsupported("The heads vary.")
    if dropout or width > _WIDEST_HEAD or heads % key_heads or not isinstance(scale, int | float | None):
        raise Unsupported("The kernel does not have these options.")
    shared = (batch, key_heads, keys, width)
    strides = [each and each.strides for each in tensors]
    strides[1:4] = key.strides_within(shared), value.strides_within(shared), None
    if mask:
        strides[3] = mask.strides_within((batch, heads, queries, keys))
    if 1 in (key.sizes[0], value.sizes[0]) and batch != 1:
        raise Unsupported("The samples share their keys.")
    problem = words_of(
        "Attention",
        batch=batch,
        key_heads=key_heads,
        sharing=heads // key_heads,
        queries=queries,
        keys=keys,
        width=width,
        causal=int(causal),
        scale=width**-0.5 if scale is None else scale,
        dtypes=[each and DTYPE_CODES[each.dtype] for each in tensors],
        strides=strides,
    )
    padded = [*tensors, *[None] * (_ATTENTION_TENSORS - len(tensors))]
    return [KernelStep("attend", problem, padded, frozenset(each.buffer for each in outs))]


@rule(_ATTENTION)
def _attention(outs: Sequence[View], *arguments: Any) -> list[KernelStep]:
    *inputs, dropout, causal, mask, scale = arguments
    return _attend([*inputs, mask, *outs], outs, dropout, causal, scale)


@rule(f"{_ATTENTION}_backward")
def _attention_backward(outs: Sequence[View], gradient: View, *arguments: Any) -> list[KernelStep]:
    *inputs, mixed, logsumexp, dropout, causal, mask, scale = arguments
    return _attend([*inputs, mask, mixed, logsumexp, gradient, *outs], outs, dropout, causal, scale)


def planned(launch: Launch, outs: View | Sequence[View], *arguments: Any) -> list[KernelStep | Products]:
    """Makes the step of one of uncliff's own operators."""
    results = [outs] if isinstance(outs, View) else outs
    tensors = tuple(None if slot is None else [*arguments, *results][slot] for slot in launch.slots)
    problem = words_of(launch.structure, **launch.fields)
    writes = frozenset(each.buffer for each in results)
    if launch.kernel == "multiply" and problem[0] == 1:
        return [Products((problem[1:],), tensors, writes)]
    return [KernelStep(launch.kernel, problem, tensors, writes)]
