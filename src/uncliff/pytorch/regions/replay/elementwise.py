"""Spells out ATen's element-wise operators, fills and copies as loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uncliff.pytorch.kernels.cpu.program.expressions import Expression, expression, rounded
from uncliff.pytorch.kernels.cpu.program.loops import Loop, loop_of
from uncliff.pytorch.kernels.cpu.program.sizes import Size, Varying, hint
from uncliff.pytorch.kernels.cpu.program.views import FLOATS, Unsupported, View
from uncliff.pytorch.regions.replay.rules import rule

Formula = Callable[..., Any]


def _operation(name: str) -> Callable[..., Expression]:
    return functools.partial(Expression, name)


where, equal, larger, smaller = map(_operation, ("WHERE", "EQUAL", "MAXIMUM", "MINIMUM"))
exp, expm1, log, log1p, sqrt = map(_operation, ("EXP", "EXPM1", "LOG", "LOG1P", "SQRT"))
tanh, sigmoid, normal, absolute = map(_operation, ("TANH", "SIGMOID", "NORMAL", "ABSOLUTE"))

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # (1 + tanh u) / 2 is the sigmoid of 2u.
_EXACT_INTEGERS = 1 << 24
_MOST_PIECES = 16  # Each partial sum lists them all, though only the last one runs.


def _number(value: Any) -> float:
    if not isinstance(value, int | float):
        raise Unsupported("The option is not a constant.")
    return value


def _clamp(x: Expression, low: Any = None, high: Any = None) -> Expression:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


def _power(x: Expression, exponent: Any) -> Any:
    exponent = _number(exponent)
    if exponent in (-0.5, -1, -2):
        return 1 / _power(x, -exponent)
    if exponent == 0.5:
        return sqrt(x)
    if exponent in (0, 1, 2, 3, 4):
        return math.prod([x] * int(exponent), start=1)
    raise Unsupported("ATen computes other powers more exactly.")


def _gelu_gate(x: Expression, approximate: str) -> Expression:
    return (
        normal(x)
        if approximate == "none"
        else sigmoid(x * (x * x * (_TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    )


def _gelu_backward(gradient: Expression, x: Expression, approximate: str) -> Expression:
    if approximate == "none":
        return gradient * Expression("GELU_SLOPE", x)
    gate = _gelu_gate(x, approximate)
    return gradient * (gate + x * gate * (1 - gate) * (x * x * (3 * _TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))


def _elu_backward(
    gradient: Expression, alpha: float, scale: float, rate: float, is_result: bool, x: Any
) -> Any:
    negative = x + alpha * scale if is_result else exp(x * rate) * (alpha * scale)
    return where(x <= 0, gradient * rate * negative, gradient * scale)


def _lerp(start: Expression, end: Expression, weight: Any) -> Expression:
    weight = expression(weight)
    return where(absolute(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


# The first argument, and every tensor, is an expression. `g` is the gradient of the result `y`.
_ARITHMETIC: dict[str, Formula] = {
    "sub.Tensor sub.Scalar": lambda a, b, alpha: a - expression(b) * alpha,
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha: expression(b) - a * alpha,
    "mul.Tensor mul.Scalar": lambda a, b: a * b,
    "div.Tensor div.Scalar": lambda a, b: a / b,
    "addcmul": lambda a, b, c, value: a + b * value * c,
    "addcdiv": lambda a, b, c, value: a + b * value / c,
    "lerp.Scalar lerp.Tensor": _lerp,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow.Tensor_Scalar": _power,
    "abs": absolute,
    "sign sgn": lambda x: (x > 0) - (x < 0),
    "ceil": lambda x: -Expression("FLOOR", -x),
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    **{
        name: _operation(name.upper())
        for name in ["floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf"]
    },
    "maximum clamp_min clamp_min.Tensor": larger,
    "minimum clamp_max clamp_max.Tensor": smaller,
    "clamp clamp.Tensor hardtanh": _clamp,
    "where.self": where,
    "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: where(mask, value, x),
    "relu": lambda x: larger(x, 0),
    "threshold": lambda x, bound, value: where(x <= bound, value, x),
    "threshold_backward": lambda g, x, bound: where(x <= bound, 0, g),
    "hardtanh_backward": lambda g, x, low, high: where((x > low) * (x < high), g, 0),
    "leaky_relu _prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: where(x > 0, g, g * slope),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": lambda x, approximate: x * _gelu_gate(x, approximate),
    "gelu_backward": _gelu_backward,
    "elu": lambda x, alpha, scale, rate: where(x <= 0, expm1(x * rate) * (alpha * scale), x * scale),
    "elu_backward": _elu_backward,
    "softplus": lambda x, beta, bound: where(x * beta > bound, x, log1p(exp(x * beta)) / beta),
    "softplus_backward": lambda g, x, beta, bound: where(x * beta > bound, g, g * sigmoid(x * beta)),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: where((x > -3) * (x < 3), g / 6, 0),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "native_dropout_backward": lambda g, mask, scale: g * mask * scale,
}
_COMPARISONS: dict[str, Formula] = {
    "eq.Tensor eq.Scalar": equal,
    "ne.Tensor ne.Scalar": lambda a, b: 1 - equal(a, b),
    "gt.Tensor gt.Scalar": lambda a, b: a > b,
    "lt.Tensor lt.Scalar": lambda a, b: a < b,
    "ge.Tensor ge.Scalar": lambda a, b: a >= b,
    "le.Tensor le.Scalar": lambda a, b: a <= b,
    "isnan": lambda x: 1 - equal(x, x),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isneginf": lambda x: equal(x, -math.inf),
}
_LOGIC: dict[str, Formula] = {
    "logical_not bitwise_not": lambda a: 1 - a,
    "logical_and bitwise_and.Tensor": lambda a, b: a * b,
    "logical_or bitwise_or.Tensor": larger,
    "logical_xor bitwise_xor.Tensor": lambda a, b: 1 - equal(a, b),
}


def _store(out: View, value: Any) -> list[Loop]:
    return [] if 0 in out.sizes else [loop_of(out.sizes, [(out, value)])]


def _arithmetic(formula: Formula, out: View, first: Any, *others: Any) -> list[Loop]:
    def operand(value: Any) -> Any:
        if not isinstance(value, View | Varying):
            return value
        is_integral = isinstance(value, View) and value.dtype in (torch.int32, torch.int64)
        return rounded(value, out.dtype) if is_integral else expression(value)

    if out.dtype not in FLOATS:
        raise Unsupported("Loops compute in float32.")
    return _store(out, formula(expression(operand(first)), *map(operand, others)))


def _comparison(formula: Formula, out: View, *operands: Any) -> list[Loop]:
    tensors = [each for each in operands if isinstance(each, View)]
    dtype, *others = {each.dtype for each in [each for each in tensors if each.rank] or tensors}
    # Converting an integer keeps its order among the small ones.
    small = [isinstance(each, int) and abs(each) < _EXACT_INTEGERS for each in operands[1:]]
    if others or not (dtype in FLOATS or (dtype in (torch.bool, torch.int32, torch.int64) and all(small))):
        raise Unsupported("The comparison would not be exact.")
    common = dtype if dtype in FLOATS else torch.float32
    return _store(out, formula(*(_converted(each, common) for each in operands)))


def _logic(formula: Formula, out: View, *operands: Any) -> list[Loop]:
    if any(not isinstance(each, View) or each.dtype != torch.bool for each in (out, *operands)):
        raise Unsupported("Loops do logic only on booleans.")
    return _store(out, formula(*map(expression, operands)))


for _lower, _formulas in ((_arithmetic, _ARITHMETIC), (_comparison, _COMPARISONS), (_logic, _LOGIC)):
    for _names, _formula in _formulas.items():
        rule(_names)(functools.partial(_lower, _formula))


def _converted(value: Any, dtype: torch.dtype) -> Expression:
    if isinstance(value, View) and value.dtype == torch.float64 and dtype == torch.bool:
        raise Unsupported("A tiny double would become zero.")
    return expression(value) if isinstance(value, View) and value.dtype == dtype else rounded(value, dtype)


@rule("clone _to_copy lift_fresh_copy")
def _copy(out: View, source: Any, *options: Any) -> list[Loop]:
    return _store(out, _converted(source, out.dtype) if out.dtype == torch.bool else source)


@rule("copy")
def _overwrite(out: View, target: View, source: View, non_blocking: bool) -> list[Loop]:
    return _copy(out, source)


def _fill(out: View, value: Any) -> list[Loop]:
    loops = _copy(out, value)
    if isinstance(value, int | float) and (out.dtype == torch.float32 or value in (0, 1)):
        out.buffer.constant = value
    return loops


rule("zeros zeros_like new_zeros")(lambda out, *_: _fill(out, 0))
rule("ones ones_like new_ones")(lambda out, *_: _fill(out, 1))
rule("scalar_tensor")(lambda out, value, *_: _fill(out, value))
rule("full full_like fill.Scalar")(lambda out, like, value, *_: _fill(out, value))
rule("new_full")(lambda out, like, sizes, value, *_: _fill(out, value))
rule("empty.memory_format empty_like new_empty")(lambda out, *_: [])


@rule("cat")
def _cat(out: View, pieces: Sequence[View], axis: int) -> list[Loop]:
    out.buffer.disjoint = True
    loops: list[Loop] = []
    start: Size = 0
    for piece in pieces:
        if piece.sizes != (0,):  # Such a piece fits any other.
            loops += _copy(out.narrowed(axis, start, piece.sizes[axis]), piece)
            start = start + piece.sizes[axis]
    return loops


@rule("stack")
def _stack(out: View, pieces: Sequence[View], axis: int) -> list[Loop]:
    return _cat(out, [piece.unsqueezed([axis % out.rank]) for piece in pieces], axis)


def _place(out: View, around: Any, piece: View, axis: int, start: Any, step: Any = 1) -> list[Loop]:
    """Copies a piece into a slice of the result, and fills the rest from a tensor or with a number."""
    size, length = out.sizes[axis], piece.sizes[axis]
    if length == size:
        return _copy(out, piece)
    start = start or 0
    if not isinstance(start, int) or not isinstance(step, int):
        raise Unsupported("The slice's place varies.")
    if start < 0:
        if isinstance(size, Varying) and length != -start:
            raise Unsupported("The slice may be cut off at the beginning.")
        start = max(size + start, 0) if isinstance(size, int) else size + start
    inside = _copy(out.narrowed(axis, start, length, step), piece)
    # A slice that may be empty can start beyond the end.
    if step != 1 or length == 0 or (isinstance(length, Varying) and start != 0):
        return _copy(out, around) + inside
    out.buffer.disjoint = True
    for part in ((0, start), (start + length, size - start - length)):
        inside += _copy(
            out.narrowed(axis, *part), around.narrowed(axis, *part) if isinstance(around, View) else around
        )
    return inside


@rule("slice_scatter")
def _slice_scatter(
    out: View, base: Any, piece: View, axis: int, start: Any, end: Any, step: Any
) -> list[Loop]:
    return _place(out, base, piece, axis, start, step)


@rule("select_scatter")
def _select_scatter(out: View, base: Any, piece: View, axis: int, index: Any) -> list[Loop]:
    return _place(out, base, piece.unsqueezed([axis % out.rank]), axis, index)


@rule("slice_backward")
def _slice_backward(
    out: View, piece: View, sizes: Any, axis: int, start: Any, end: Any, step: Any
) -> list[Loop]:
    if step == 1 and all(isinstance(each, int) for each in (start, piece.sizes[axis], out.sizes[axis])):
        out.buffer.pieces = axis % out.rank, {slice(start, None).indices(hint(out.sizes[axis]))[0]: piece}
    return _place(out, 0, piece, axis, start, step)


@rule("select_backward")
def _select_backward(out: View, piece: View, sizes: Any, axis: int, index: Any) -> list[Loop]:
    return _slice_backward(out, piece.unsqueezed([axis % out.rank]), sizes, axis, index, None, 1)


@rule("add.Tensor add.Scalar")
def _add(out: View, a: Any, b: Any, alpha: Any) -> list[Loop]:
    """Adds. The gradients of a tensor's separate slices are laid side by side, without their zeros."""
    both = [
        each.buffer.pieces
        for each in (a, b)
        if isinstance(each, View) and each.buffer.pieces and each == each.buffer.whole
        if (each.sizes, each.dtype) == (out.sizes, out.dtype)
    ]
    if alpha == 1 and len(both) == 2 and (axis := both[0][0]) == both[1][0]:
        pieces = sorted([*both[0][1].items(), *both[1][1].items()], key=lambda each: each[0])
        ends = [0, *(start + hint(piece.sizes[axis]) for start, piece in pieces)]
        starts = [*(start for start, _ in pieces), hint(out.sizes[axis])]
        gaps = [(end, start - end) for end, start in zip(ends, starts, strict=True)]
        if all(length >= 0 for _, length in gaps) and len(dict(pieces)) == len(pieces) <= _MOST_PIECES:
            out.buffer.pieces, out.buffer.disjoint = (axis, dict(pieces)), True
            parts = [(out.narrowed(axis, start, piece.sizes[axis]), piece) for start, piece in pieces]
            zeros = [(out.narrowed(axis, *gap), 0) for gap in gaps]
            return [loop for part in (*parts, *zeros) for loop in _copy(*part)]
    return _arithmetic(lambda a, b, alpha: a + expression(b) * alpha, out, a, b, alpha)


@rule("constant_pad_nd")
def _pad(out: View, x: View, amounts: Sequence[Any], value: Any) -> list[Loop]:
    if not all(isinstance(each, int) and each >= 0 for each in amounts):
        raise Unsupported("The padding varies, or crops.")
    out.buffer.disjoint = True
    loops: list[Loop] = []
    for pair, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = x.rank - 1 - pair
        loops += _copy(out.narrowed(axis, 0, before), value)
        loops += _copy(out.narrowed(axis, before + x.sizes[axis], after), value)
        out = out.narrowed(axis, before, x.sizes[axis])
    return loops + _copy(out, x)


@rule("roll")
def _roll(out: View, x: View, shifts: Sequence[Any], axes: Sequence[int]) -> list[Loop]:
    if not axes or len({axis % max(x.rank, 1) for axis in axes}) < len(axes) or not x.rank:
        raise Unsupported("ATen flattens the tensor, or rolls an axis twice.")
    out.buffer.disjoint = True
    pairs = [(out, x)]
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.sizes[axis]
        if not (isinstance(size, int) and isinstance(shift, int) and size):
            raise Unsupported("The shift's place varies.")
        moved, rest = shift % size, size - shift % size
        pairs = [
            (to.narrowed(axis, start, length), source.narrowed(axis, origin, length))
            for to, source in pairs
            for start, origin, length in ((0, rest, moved), (moved, 0, rest))
        ]
    return [loop for pair in pairs for loop in _copy(*pair)]


@rule("glu")
def _glu(out: View, both: View, axis: int) -> list[Loop]:
    half = out.sizes[axis]
    value, gate = both.narrowed(axis, 0, half), both.narrowed(axis, half, half)
    return _arithmetic(lambda a, b: a * sigmoid(b), out, value, gate)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(outs: Sequence[View], x: View, *arguments: Any) -> list[Loop]:
    *parameters, _, epsilon = arguments
    # Under autocast, the trace has the wrong dtype for them, and ATen's backward pass would refuse it.
    if x.dtype not in FLOATS or any(0 not in it.sizes or it.dtype != parameters[2].dtype for it in outs[1:]):
        raise Unsupported("ATen gives the saved statistics.")
    weight, bias, mean, variance = (each and each.unsqueezed(range(1, x.rank - 1)) for each in parameters)
    y = (expression(x) - mean) * (1 / sqrt(expression(variance) + epsilon) * (weight or 1))
    return _store(outs[0], y + bias if bias else y)
