"""Spells out ATen's reductions, softmax and layer norm as loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from uncliff.pytorch.kernels.cpu.program.expressions import Expression, expression
from uncliff.pytorch.kernels.cpu.program.loops import Loop, loop_of, memory_order
from uncliff.pytorch.kernels.cpu.program.sizes import Size, hint, product
from uncliff.pytorch.kernels.cpu.program.views import FLOATS, Unsupported, View
from uncliff.pytorch.regions.replay.elementwise import absolute, equal, exp, larger, log, sqrt, where
from uncliff.pytorch.regions.replay.rules import rule

total, highest = functools.partial(Expression, "ROW_SUM"), functools.partial(Expression, "ROW_MAX")

_MOST_TERMS = 4  # So short a sum is written out.
_FEWEST_COLUMNS = 8
_TINY_VARIANCE, _MAGNIFICATION = 2.0**-100, 2.0**90


def _axes(x: View, given: int | Sequence[int] | None) -> list[int]:
    if x.dtype not in FLOATS or 0 in x.sizes:
        raise Unsupported("Loops reduce only floating-point tensors that have elements.")
    axes = [given] if isinstance(given, int) else given or range(x.rank)
    return sorted(axis % x.rank for axis in axes) if x.rank else []


def _count(x: View, axes: Sequence[int]) -> Size:
    return product(x.sizes[axis] for axis in axes)


def _kept(out: View, x: View, axes: Sequence[int]) -> View:
    """Views a result with the axes that were reduced."""
    if out.dtype not in (x.dtype, FLOATS[0]):
        raise Unsupported("ATen converts the input first.")
    return out if out.rank == x.rank else out.unsqueezed(axes)


def _sum_into(out: View, x: View, axes: Sequence[int], value: Expression) -> Loop:
    order, kept = memory_order(x.sizes, x.strides), [axis for axis in range(x.rank) if axis not in axes]
    is_reduced = [axis in axes for axis in order]
    if is_reduced == sorted(is_reduced, reverse=True) and hint(_count(x, kept)) >= _FEWEST_COLUMNS:
        return loop_of(x.sizes, [(_kept(out, x, axes), Expression("COLUMN_SUM", value))], kept)
    return loop_of(x.sizes, [(_kept(out, x, axes), total(value))], axes)


def _sum(out: View, x: View, given: Any, averages: bool) -> list[Loop]:
    axes = _axes(x, given)
    count = _count(x, axes)
    if isinstance(count, int) and count <= _MOST_TERMS:
        terms = [x]
        for axis in axes:
            terms = [term.narrowed(axis, at, 1) for term in terms for at in range(hint(x.sizes[axis]))]
        value = sum(map(expression, terms[1:]), expression(terms[0]))
        kept = _kept(out, x, axes)
        return [loop_of(kept.sizes, [(kept, value / count if averages else value)])]
    if averages:
        return [loop_of(x.sizes, [(_kept(out, x, axes), total(x) / count)], axes)]
    return [_sum_into(out, x, axes, expression(x))]


rule("sum")(lambda out, x, dtype: _sum(out, x, None, False))
rule("mean")(lambda out, x, dtype: _sum(out, x, None, True))
rule("sum.dim_IntList")(lambda out, x, axes, *_: _sum(out, x, axes, False))
rule("mean.dim")(lambda out, x, axes, *_: _sum(out, x, axes, True))


def _reduce(outs: View | Sequence[View], x: View, given: Any, formula: Callable[..., Any]) -> list[Loop]:
    """Stores what a formula makes of the input and the length of its rows."""
    axes = _axes(x, given)
    values = formula(expression(x), _count(x, axes))
    pairs = [(outs, values)] if isinstance(outs, View) else zip(outs, values, strict=True)
    return [loop_of(x.sizes, [(_kept(out, x, axes), value) for out, value in pairs], axes)]


def _freedom(count: Size, correction: Any) -> Any:
    return (
        count if correction == 0 else larger(expression(count) - (1 if correction is None else correction), 0)
    )


def _moments(x: Expression, count: Size, correction: Any = 0) -> tuple[Expression, Expression]:
    """Gives the variance and the mean. Near overflow the call is left to stock, which sums in another way."""
    mean = total(x) / count
    return Expression("BOUNDED", total((x - mean) * (x - mean)), mean) / _freedom(count, correction), mean


def _deviation(x: Expression, count: Size, correction: Any) -> Expression:
    """Magnifies the values whose squares would underflow, since stock takes them in float64."""
    variance, mean = _moments(x, count, correction)
    magnified = (x - mean) * _MAGNIFICATION
    tiny = sqrt(total(magnified * magnified) / _freedom(count, correction)) / _MAGNIFICATION
    return where(variance < _TINY_VARIANCE, tiny, sqrt(variance))


def _norm(x: Expression, order: Any) -> Expression:
    if order not in (1, 2):
        raise Unsupported("ATen computes the other norms.")
    return sqrt(total(x * x)) if order == 2 else total(absolute(x))


def _softmax(x: Expression, masked_rows_are_zero: bool = False) -> Expression:
    weights = exp(x - highest(x))
    result = weights * (1 / total(weights))
    return where(equal(highest(x), float("-inf")), 0, result) if masked_rows_are_zero else result


def _log_softmax(x: Expression) -> Expression:
    shifted = x - highest(x)
    return shifted - log(total(exp(shifted)))


rule("amax")(lambda out, x, axes, keeps: _reduce(out, x, axes, lambda x, n: highest(x)))
rule("amin")(lambda out, x, axes, keeps: _reduce(out, x, axes, lambda x, n: -highest(-x)))
rule("var.correction")(
    lambda out, x, axes, c, keeps: _reduce(out, x, axes, lambda x, n: _moments(x, n, c)[0])
)
rule("std.correction")(lambda out, x, axes, c, keeps: _reduce(out, x, axes, lambda x, n: _deviation(x, n, c)))
rule("linalg_vector_norm")(
    lambda out, x, order, axes, *_: _reduce(out, x, axes, lambda x, n: _norm(x, order))
)
rule("_softmax")(lambda out, x, axis, widens: _reduce(out, x, axis, lambda x, n: _softmax(x)))
rule("_safe_softmax")(lambda out, x, axis, dtype: _reduce(out, x, axis, lambda x, n: _softmax(x, True)))
rule("_log_softmax")(lambda out, x, axis, widens: _reduce(out, x, axis, lambda x, n: _log_softmax(x)))


@rule("_softmax_backward_data")
def _softmax_backward(out: View, gradient: View, y: View, axis: int, dtype: Any) -> list[Loop]:
    return _reduce(out, gradient, axis, lambda g, n: (g - total(g * y)) * y)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: View, gradient: View, y: View, axis: int, dtype: Any) -> list[Loop]:
    return _reduce(out, gradient, axis, lambda g, n: g - exp(y) * total(g))


@rule("native_layer_norm")
def _layer_norm(
    outs: Sequence[View],
    x: View,
    shape: Sequence[Size],
    weight: View | None,
    bias: View | None,
    epsilon: float,
) -> list[Loop]:
    def formula(x: Expression, count: Size) -> tuple[Expression, ...]:
        variance, mean = _moments(x, count)
        scale = 1 / sqrt(variance + epsilon)
        y = (x - mean) * scale * (weight or 1)
        return y + bias if bias else y, mean, scale

    return _reduce(outs, x, range(x.rank - len(shape), x.rank), formula)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    outs: Sequence[View], gradient: View, x: View, shape: Sequence[Size], *saved: Any
) -> list[Loop]:
    mean, scale, weight, _, wanted = saved
    axes, leading = _axes(x, range(x.rank - len(shape), x.rank)), range(x.rank - len(shape))
    normalised, weighted = (expression(x) - mean) * scale, expression(gradient) * (weight or 1)
    count = _count(x, axes)
    of_input = (
        weighted - total(weighted) / count - normalised * (total(weighted * normalised) / count)
    ) * scale
    loops = [loop_of(x.sizes, [(outs[0], of_input)], axes)] if wanted[0] else []
    sums = zip(outs[1:], (normalised * gradient, expression(gradient)), wanted[1:], strict=True)
    return loops + [_sum_into(out, x, leading, value) for out, value, is_wanted in sums if is_wanted]
