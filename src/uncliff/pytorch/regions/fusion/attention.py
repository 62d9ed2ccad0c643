"""Finds attention, spelled out in small operators or whole, and puts our kernel in its place."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from uncliff.pytorch.kernels.cpu.fused.attention import Options, attend
from uncliff.pytorch.kernels.cpu.fused.definition import DTYPES
from uncliff.pytorch.regions.fusion import nodes
from uncliff.pytorch.regions.fusion.nodes import (
    argument,
    equal,
    fix_equal,
    name,
    require,
    source,
    tensor,
    value,
)

HEADS_INNERMOST = [0, 2, 1, 3]
_MOST_DECODED_QUERIES = 4
_NOT_RANDOM = {"to", "contiguous", "reshape", "transpose", "permute", "getitem", "expand", "size"}


class _Operand(NamedTuple):
    """Reads a node as [..., heads, rows, columns]."""

    node: Any
    axes: Sequence[int]
    squeezed: int | None = None  # An axis of size one, which goes first.
    is_copied: bool = False

    @property
    def shape(self) -> list[Any]:
        sizes = [size for axis, size in enumerate(tensor(self.node).shape) if axis != self.squeezed]
        return [sizes[axis] for axis in self.axes]

    def read(self, dtype: torch.dtype) -> Tensor:
        """Applies this to the tensor that has taken the node's place."""
        given: Tensor = self.node if self.squeezed is None else self.node.squeeze(self.squeezed)
        given = given.clone() if self.is_copied else given
        return (given if list(self.axes) == sorted(self.axes) else given.permute(*self.axes)).to(dtype)


class _Product(NamedTuple):
    left: _Operand
    right: _Operand
    axes: Sequence[int]  # Of [..., rows, columns], in the order that the node gives them.


class _Masks(NamedTuple):
    """Holds what happens to the scores before the softmax."""

    options: Options
    factors: tuple[Any, ...] = ()  # Tensors that are constant along the keys, so they can scale the queries.
    addends: tuple[tuple[Any, float, torch.dtype], ...] = ()  # Each with its scale, and its sum's dtype.
    flags: tuple[Any, ...] = ()


def spelled_out(root: Node) -> None:
    """Fuses softmax(query @ key, scaled and masked) @ value."""
    mixing = _product(root)
    require(name(root) != "baddbmm" and list(mixing.left.axes) == sorted(mixing.left.axes))
    weights, dropout = nodes.without_casts(mixing.left.node), 0.0
    if name(weights) == "dropout":
        # Nothing else may draw random numbers in between, and they are drawn in the order of memory.
        passed = nodes.between(weights, root)
        require(all(name(each) in _NOT_RANDOM for each in passed))
        require(nodes.is_row_major(tensor(source(weights))))
        weights, dropout = nodes.without_casts(source(weights)), nodes.dropout_rate(weights)
    require(name(weights) == "softmax" and nodes.axis_of(weights, 1) == tensor(weights).dim() - 1)
    scores, masks = _masked_scores(_unshifted(source(weights)))
    scoring = _product(scores)
    require(list(scoring.axes) == sorted(scoring.axes) and equal(tensor(scores).shape, tensor(weights).shape))

    *outer, rows, columns = scoring.right.axes
    dtype = tensor(root).dtype
    given = (scoring.left, scoring.right._replace(axes=[*outer, columns, rows]), mixing.right)
    operands = _operands(given, dtype, exact=tensor(scores).dtype != dtype)
    require(equal(operands[0].shape[:-1], tensor(scores).shape[:-1]))
    order = [mixing.axes[axis] for axis in _best_order(root)]
    _replace(root, [scores], _attend, operands, masks, dropout, dtype, order, mixing.axes)


def whole(root: Node) -> None:
    """Replaces `scaled_dot_product_attention`, so that repeated heads and boolean masks need no copy."""
    require(name(root) == "scaled_dot_product_attention")
    given = [argument(root, place, each) for place, each in enumerate(("query", "key", "value"))]
    axes, dtype = range(tensor(root).dim()), tensor(root).dtype
    operands = _operands([_Operand(each, list(axes)) for each in given], dtype, exact=False)
    mask, dropout = argument(root, 3, "attn_mask"), nodes.number(argument(root, 4, "dropout_p", default=0.0))
    scale, causal = root.kwargs.get("scale"), argument(root, 5, "is_causal", default=False)
    require(dropout is not None and dropout < 1 and (scale is None or nodes.number(scale) is not None))
    require(isinstance(causal, bool) and (mask is None or not causal))
    require(mask is None or not tensor(mask, (torch.bool, *DTYPES)).requires_grad)
    arguments = operands, mask, dropout, causal, nodes.number(scale), dtype, _best_order(root)
    _replace(root, (), _attend_whole, *arguments)


def _replace(root: Node, absorbed: Sequence[Node], function: Any, operands: Any, *arguments: Any) -> None:
    """Replaces attention, and copies the operands and the result where the script can write to them.

    Our kernel saves those tensors themselves for the backward pass, where stock may save copies.
    """
    trains = tensor(root).requires_grad
    operands = [each._replace(is_copied=trains and nodes.is_borrowed(each.node)) for each in operands]
    fused = nodes.replace(root, absorbed, function, operands, *arguments)
    if trains and nodes.is_handed_out(fused):
        with fused.graph.inserting_after(fused):
            copy = fused.graph.call_method("clone", (fused,))
        copy.meta = fused.meta.copy()
        fused.replace_all_uses_with(copy, lambda user: user is not copy)


def _product(node: Any) -> _Product:
    if name(node) == "einsum":
        return _einsum(node)
    require(name(node) in ("matmul", "baddbmm"))
    if name(node) == "baddbmm":
        require(len(node.args) == 3 and node.kwargs.get("beta", 1) in (0, 1) and "out" not in node.kwargs)
    left, right = node.args[1:] if name(node) == "baddbmm" else nodes.operands(node)
    axes = list(range(tensor(node).dim()))
    require(tensor(left).dim() == tensor(right).dim() == len(axes) >= 2)
    return _Product(_Operand(left, axes), _Operand(right, axes), axes)


def _einsum(node: Node) -> _Product:
    equation, *given = node.args
    given = list(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else given
    require(isinstance(equation, str) and len(given) == 2 and "->" in equation)
    terms = str(equation).replace(" ", "").replace("->", ",").split(",")
    left, right, result = (
        term.replace("...", "01234567"[: tensor(each).dim() + 3 - len(term)])
        for term, each in zip(terms, (*given, node), strict=True)
    )
    outer = [each for each in left if each in right and each in result]
    rows, columns = ([each for each in result if each not in other] for other in (right, left))
    depth = [each for each in left if each not in result]
    require(len(rows) == len(columns) == len(depth) == 1)
    # The scores' order of axes leads, whether they are the result or the left factor.
    makes_scores = result.endswith(rows[0] + columns[0]) and not left.endswith(rows[0] + depth[0])
    outer.sort(key=(result if makes_scores else left).index)
    wanted = (outer + rows + depth, outer + depth + columns, outer + rows + columns)
    pairs = zip((left, right, result), wanted, strict=True)
    require(all(sorted(term) == sorted(set(each)) for term, each in pairs))
    return _Product(
        _Operand(given[0], [left.index(each) for each in wanted[0]]),
        _Operand(given[1], [right.index(each) for each in wanted[1]]),
        [wanted[2].index(each) for each in result],
    )


def _is_product(node: Any) -> bool:
    return name(node) in ("matmul", "baddbmm", "einsum")


def _unshifted(node: Any) -> Any:
    """Looks through the subtraction of each row's highest score, which a softmax ignores."""
    node = nodes.without_casts(node)
    if name(node) != "sub":
        return node
    scores, highest = nodes.operands(node)
    while name(highest) in ("detach", "values") or (name(highest) == "getitem" and highest.args[1] == 0):
        highest = source(highest)
    is_shift = (
        name(highest) in ("amax", "max") and source(highest) is scores and argument(highest, 2, "keepdim")
    )
    return scores if is_shift and nodes.axis_of(highest, 1) == tensor(scores).dim() - 1 else node


def _masked_scores(node: Any, depth: int = 8) -> tuple[Node, _Masks]:
    """Follows scores back to their product."""
    node = nodes.without_casts(node)
    if _is_product(node):
        masks = _Masks(Options(1.0, spelled_out=True))
        if name(node) == "baddbmm":
            masks = _scaled(masks, nodes.number(node.kwargs.get("alpha", 1)))
            masks = _added(masks, node.args[0], node) if node.kwargs.get("beta", 1) else masks
        return node, masks
    require(depth)
    if name(node) == "masked_fill":
        scores, masks = _masked_scores(source(node), depth - 1)
        return scores, _filled(masks, argument(node, 1, "mask"), True, argument(node, 2, "value"))
    if name(node) == "where":
        require(len(node.args) == 3)
        flags, chosen, other = (
            node.args[at] for at in ((1, 0, 2) if node.op == "call_method" else (0, 1, 2))
        )
        hides = nodes.number(chosen) is not None
        scores, masks = _masked_scores(other if hides else chosen, depth - 1)
        return scores, _filled(masks, flags, hides, chosen if hides else other)
    require(name(node) in ("add", "sub", "mul", "div"))
    first, second = nodes.operands(node)
    try:
        scores, masks = _masked_scores(first, depth - 1)
    except nodes.Mismatch:
        require(name(node) in ("add", "mul"))
        (scores, masks), second = _masked_scores(second, depth - 1), first
    if name(node) in ("add", "sub"):
        return scores, _added(masks, second, node, -1.0 if name(node) == "sub" else 1.0)
    power = -1 if name(node) == "div" else 1
    if (constant := _constant(second, scores)) is not None:
        require(constant > 0)
        return scores, _scaled(masks, constant**power)
    require(not masks.addends and not masks.flags and equal(tensor(second).shape[-1:] or [1], [1]))
    return scores, masks._replace(factors=(*masks.factors, (second, power)))


def _constant(node: Any, scores: Node) -> float | None:
    """Gives a scale. One that follows from the heads' width fixes that width for the trace."""
    found, width = value(node), _product(scores).left.shape[-1]
    are_symbolic = isinstance(found, torch.SymFloat | torch.SymInt) and isinstance(width, torch.SymInt)
    if are_symbolic and found.node.expr.free_symbols <= width.node.expr.free_symbols:
        int(width)
    return nodes.number(node)


def _scaled(masks: _Masks, factor: float | None) -> _Masks:
    if factor is None or not math.isfinite(factor):
        raise nodes.Mismatch
    options = masks.options._replace(scale=masks.options.scale * factor)
    if masks.flags:
        options = options._replace(fill=options.fill * factor)
    addends = tuple((node, scale * factor, dtype) for node, scale, dtype in masks.addends)
    return masks._replace(options=options, addends=addends)


def _added(masks: _Masks, addend: Any, total: Node, sign: float = 1.0) -> _Masks:
    require(not tensor(addend).requires_grad)  # The kernel gives it no gradient.
    if masks.flags and masks.options.fill != -math.inf:
        require(masks.options.adds_to_fill or not masks.addends)
        masks = masks._replace(options=masks.options._replace(adds_to_fill=True))
    return masks._replace(addends=(*masks.addends, (addend, sign, tensor(total).dtype)))


def _filled(masks: _Masks, flags: Any, hiding_flag: bool, given: Any) -> _Masks:
    fill = nodes.number(given)
    if fill is None or not fill < math.inf:
        raise nodes.Mismatch
    tensor(flags, (torch.bool,))
    require(not masks.flags or (masks.options.fill == fill and not masks.options.adds_to_fill))
    return masks._replace(
        options=masks.options._replace(fill=fill), flags=(*masks.flags, (flags, hiding_flag))
    )


def _operands(given: Sequence[_Operand], dtype: torch.dtype, exact: bool) -> list[_Operand]:
    """Checks the query, key and value. They are rounded to `dtype`, as autocast does, unless `exact`."""
    query, key, values = (_unwrapped(each) for each in given)
    if (
        (once := _unrepeated(key))
        and (values_once := _unrepeated(values))
        and fix_equal(once.shape, values_once.shape)
    ):
        key, values = once, values_once
    require(not exact or all(tensor(each.node).dtype == dtype for each in (query, key)))
    require(2 <= len(query.axes) == len(key.axes) <= 4 and fix_equal(key.shape, values.shape))
    require(fix_equal([*query.shape[:-3], query.shape[-1]], [*key.shape[:-3], key.shape[-1]]))
    if len(query.axes) > 2 and not equal(query.shape[-3:-2], key.shape[-3:-2]):
        require(fix_equal([query.shape[-3] % key.shape[-3]], [0]))
    require(
        nodes.hint(query.shape[-2]) <= _MOST_DECODED_QUERIES or not nodes.stock_has_faster_arithmetic(dtype)
    )
    return [query, key, values]


def _unwrapped(operand: _Operand) -> _Operand:
    node, axes = nodes.without_widening(operand.node), operand.axes
    while moved := nodes.permutation(node):
        node, axes = nodes.without_widening(source(node)), [moved[axis] for axis in axes]
    return _Operand(node, axes)


def _unrepeated(operand: _Operand) -> _Operand | None:
    """Gives the heads that an operand has several copies of, side by side."""
    if len(operand.axes) < 3:
        return None
    node, heads = operand.node, operand.axes[-3]
    if name(node) == "repeat_interleave" and argument(node, 2, "dim") is not None:
        is_even = nodes.number(argument(node, 1, "repeats")) and nodes.axis_of(node, 2) == heads
        return operand._replace(node=source(node)) if is_even else None
    if name(node) != "reshape" or name(copies := source(node)) not in ("expand", "repeat"):
        return None
    shape, repeated, once = (list(tensor(each).shape) for each in (node, copies, source(copies)))
    single = [*repeated[: heads + 1], 1, *repeated[heads + 2 :]]
    if len(repeated) != len(shape) + 1 or not equal(once, single):
        return None
    merged = [*repeated[:heads], repeated[heads] * repeated[heads + 1], *repeated[heads + 2 :]]
    return _Operand(source(copies), operand.axes, heads + 1) if equal(shape, merged) else None


def _best_order(root: Node) -> list[int]:
    """Gives stock's layout or, if the only use is a copy with its axes reordered, the layout of that copy."""
    user = nodes.only_user(root)
    while user and name(user) == "reshape" and nodes.keeps_values(user):
        user = nodes.only_user(user)
    if user and (order := nodes.permutation(user)):
        copy = nodes.only_user(user)
        if name(copy) in ("contiguous", "reshape") and nodes.is_row_major(value(copy)):
            return order
    return nodes.order_of(tensor(root))


def _attend(
    operands: Sequence[_Operand],
    masks: _Masks,
    dropout: float,
    dtype: torch.dtype,
    order: list[int],
    axes: list[int],
) -> Tensor:
    query, key, values = (each.read(dtype) for each in operands)
    for factor, power in masks.factors:
        query = (query * factor if power > 0 else query / factor).to(dtype)
    addends = [(each if scale == 1 else each * scale).to(total) for each, scale, total in masks.addends]
    addend = functools.reduce(torch.add, addends) if addends else None
    flags, hiding_flag = masks.flags[0] if masks.flags else (None, False)
    if len(masks.flags) > 1:
        hidden = (each if hides else ~each for each, hides in masks.flags)
        flags, hiding_flag = functools.reduce(torch.logical_or, hidden), True
    options = masks.options._replace(hiding_flag=hiding_flag)
    mixed = attend(query, key, values, options, order, addend, flags, dropout)
    return mixed if list(axes) == sorted(axes) else mixed.permute(*axes)


def _attend_whole(
    operands: Sequence[_Operand],
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    dtype: torch.dtype,
    order: list[int],
) -> Tensor:
    query, key, values = (each.read(dtype) for each in operands)
    return like_stock(query, key, values, mask, dropout, causal, scale, order)


def like_stock(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    order: Sequence[int] = HEADS_INNERMOST,
    spelled_out: bool = False,
) -> Tensor:
    """Computes `scaled_dot_product_attention` on our kernel."""
    options = Options(int(query.shape[-1]) ** -0.5 if scale is None else scale, causal, spelled_out)
    if mask is not None and mask.dtype == torch.bool:
        return attend(query, key, values, options, order, flags=mask, dropout=dropout)
    if mask is not None and torch.is_autocast_enabled("cpu"):
        mask = mask.to(query.dtype)
    return attend(query, key, values, options, order, addend=mask, dropout=dropout)
