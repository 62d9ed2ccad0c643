"""Finds the activation and residual that follow a node of a functional ATen graph, and adds nodes to one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from uncliff.pytorch.kernels.cpu.epilogue import PLAIN, Activation, Combination, Epilogue
from uncliff.pytorch.kernels.cpu.fused.definition import dense_strides
from uncliff.pytorch.regions.fusion.nodes import argument, equal, order_of, value

aten = torch.ops.aten

_ACTIVATIONS = {
    aten.relu.default: Activation.RELU,
    aten.leaky_relu.default: Activation.LEAKY_RELU,
    aten.gelu.default: Activation.GELU,
    aten.silu.default: Activation.SILU,
    aten.sigmoid.default: Activation.SIGMOID,
    aten.tanh.default: Activation.TANH,
    aten.hardtanh.default: Activation.RELU6,
    aten.hardswish.default: Activation.HARDSWISH,
}
_SLOPES = {
    aten.threshold_backward.default: Activation.RELU,
    aten.leaky_relu_backward.default: Activation.LEAKY_RELU,
    aten.gelu_backward.default: Activation.GELU,
    aten.silu_backward.default: Activation.SILU,
    aten.hardtanh_backward.default: Activation.RELU6,
    aten.hardswish_backward.default: Activation.HARDSWISH,
}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


@dataclass(frozen=True)
class Tail:
    """Holds what one kernel can take over after its own result."""

    last: Node
    epilogue: Epilogue = PLAIN
    other: Node | None = None
    unactivated: Node | None = None  # The activation's input, if something else reads it too.
    view: Node | None = None  # The last that gave another shape.

    @property
    def arguments(self) -> tuple[Node | None, int, int, float]:
        return self.other, *as_arguments(self.epilogue)


def as_arguments(epilogue: Epilogue) -> tuple[int, int, float]:
    return int(epilogue.activation), int(epilogue.combination), epilogue.negative_slope


def epilogue_of(node: Node, table: dict[Any, Activation] = _ACTIVATIONS) -> Epilogue | None:
    activation, first = table.get(node.target), 1 + (table is _SLOPES)
    if activation is Activation.GELU and node.kwargs.get("approximate") == "tanh":
        activation = Activation.GELU_BY_TANH
    if activation is Activation.LEAKY_RELU:
        slope = argument(node, first, "negative_slope", default=0.01)
        return Epilogue(activation, negative_slope=float(slope)) if isinstance(slope, int | float) else None
    expected = {Activation.RELU6: (0, 6), Activation.RELU: (0,) * (first - 1)}
    return (
        None
        if activation is None or node.args[first:] != expected.get(activation, ())
        else Epilogue(activation)
    )


def slope_of(node: Node) -> Epilogue | None:
    """Recognises an activation's backward operator, whose second argument is where it takes the slope."""
    found = epilogue_of(node, _SLOPES)
    return found and found._replace(combination=Combination.TIMES_SLOPE)


def is_dense(found: Tensor, order: Sequence[int] | None = None) -> bool:
    """Tells whether a tensor is contiguous, or has its axes in this order, in every call."""
    expected = dense_strides(found.shape, range(found.dim()) if order is None else order)
    axes = zip(found.shape, found.stride(), expected, strict=True)
    return all(equal([size], [1]) or equal([stride], [wanted]) for size, stride, wanted in axes)


def lie_alike(first: Any, second: Any) -> bool:
    a, b = value(first), value(second)
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or a.dtype != b.dtype or a.device != b.device:
        return False
    axes = zip(a.shape, a.stride(), b.stride(), strict=False)
    return equal(a.shape, b.shape) and all(equal([size], [1]) or equal([s], [t]) for size, s, t in axes)


def in_one_pass(first: Node, second: Node) -> bool:
    return first.meta.get("partitioner_tag") == second.meta.get("partitioner_tag")


def undetached(node: Any) -> Any:
    while isinstance(node, Node) and node.target in (aten.detach.default, aten.alias.default):
        node = node.args[0]
    return node


def tail_of(node: Node, *, reshapes: bool = False, combines: bool = True, keeps: bool = True) -> Tail:
    """Follows a node's result for as long as one epilogue, with these abilities, can stand for its users."""
    tail = Tail(node)
    while longer := _extended(tail, reshapes, combines, keeps):
        tail = longer
    return tail


def _extended(tail: Tail, reshapes: bool, combines: bool, keeps: bool) -> Tail | None:
    last, (activation, combination, _) = tail.last, tail.epilogue
    user, shared = min(last.users, default=None), len(last.users) > 1
    if user is None or user.op != "call_function" or not in_one_pass(last, user) or tail.unactivated:
        return None
    if user.target in _RESHAPES:
        return replace(tail, last=user, view=user) if reshapes and not shared else None
    if not lie_alike(last, user):
        return None
    if not activation and (found := epilogue_of(user)) and (keeps or not shared):
        before = Combination.ADD_BEFORE if combination else Combination.ALONE
        kept = last if shared else None
        return replace(tail, last=user, epilogue=found._replace(combination=before), unactivated=kept)
    if shared:
        return None
    is_by_one = user.target in (aten.mul.Tensor, aten.div.Tensor) and user.args[1] == 1
    if is_by_one or user.target is aten.clone.default:
        return replace(tail, last=user)
    others = [each for each in user.args[:2] if each is not last]
    if not combines or combination or len(others) != 1 or not lie_alike(last, other := others[0]):
        return None
    assert isinstance(other, Node)
    if user.target is aten.add.Tensor and user.kwargs.get("alpha", 1) == 1:
        return replace(
            tail, last=user, epilogue=tail.epilogue._replace(combination=Combination.ADD_AFTER), other=other
        )
    return None


def inserter(place: Node) -> Callable[..., Node]:
    """Gives a function that adds a call, with its fake value, before a node and in that node's pass."""
    mode = torch._guards.detect_fake_mode([value(each) for each in (place, *place.all_input_nodes)])
    assert mode is not None
    inherited = {
        key: each for key, each in place.meta.items() if key in ("partitioner_tag", "seq_nr", "stack_trace")
    }

    def insert(target: Any, *arguments: Any, **options: Any) -> Node:
        with place.graph.inserting_before(place):
            node = place.graph.call_function(target, arguments, options)
        with mode, torch.no_grad(), torch._C._DisableAutocast():
            node.meta = {**inherited, "val": target(*torch.fx.node.map_arg(arguments, value), **options)}
        return node

    return insert


def conformed(node: Any, like: Any, insert: Callable[..., Node]) -> Any:
    """Gives a node the dtype and the layout of a dense one, with a copy if it needs one."""
    if value(node).dtype != value(like).dtype:
        node = insert(aten._to_copy.default, node, dtype=value(like).dtype)
    if lie_alike(node, like):
        return node
    order = order_of(value(like))
    copy = insert(
        aten.clone.default, insert(aten.permute.default, node, order), memory_format=torch.contiguous_format
    )
    return insert(aten.permute.default, copy, [order.index(axis) for axis in range(len(order))])


def results_of(node: Node) -> dict[int, Node]:
    """Gives the nodes that take each result of an operator that has several."""
    return {each.args[1]: each for each in node.users if each.target is operator.getitem}  # type: ignore[misc]


def take_over(tail: Tail, insert: Callable[..., Node], fused: Node, unactivated: int | None = None) -> None:
    """Gives the tail's uses to the fused node's first result, and those of its activation's input to another."""
    for old, place in ((tail.unactivated, unactivated), (tail.last, 0)):
        if old is not None:
            new = insert(operator.getitem, fused, place) if isinstance(value(fused), tuple) else fused
            # Autograd must not know that an output is a view, or it could refuse a write to it.
            new = insert(aten._unsafe_view.default, new, tail.view.args[1]) if tail.view else new
            old.replace_all_uses_with(new, lambda user: user is not tail.last)


def erase_unused(node: Node) -> None:
    """Removes a node that was replaced, and then whatever only it used. Random draws stay."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    for each in results_of(node).values():
        if not each.users:
            node.graph.erase_node(each)
    if node.op == "call_function" and not node._erased and not node.users and not is_random:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase_unused(each)


def next_is_elementwise(node: Node) -> bool:
    user = min(node.users, default=None)
    return user is not None and torch.Tag.pointwise in getattr(user.target, "tags", ())
