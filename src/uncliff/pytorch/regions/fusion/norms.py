"""Gives batch, instance and group normalisation our kernels, with the activation and residual beside them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from uncliff.pytorch.kernels.cpu.epilogue import PLAIN, Activation, Epilogue
from uncliff.pytorch.kernels.cpu.fused import norms
from uncliff.pytorch.regions.fusion import tails
from uncliff.pytorch.regions.fusion.nodes import hint, name, require, tensor, value
from uncliff.pytorch.regions.fusion.tails import aten

_TRAINING = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
_FROZEN = aten._native_batch_norm_legit_no_training.default
_FEWEST_POSITIONS = 16


def dense_input(node: Node) -> None:
    """In Dynamo's graph, gives a batch norm the copy that stock makes of an input with unusual strides.

    Our kernel can then take it, and its traced result has stock's strides, which it otherwise lacks.
    """
    require(name(node) == "batch_norm" and node.args)
    image, layout = tensor(node.args[0]), torch._prims_common.suggest_memory_format(tensor(node.args[0]))
    require(layout is torch.contiguous_format and not tails.is_dense(image))
    with node.graph.inserting_before(node):
        node.update_arg(0, node.graph.call_method("contiguous", node.args[:1]))


def batch_norm(node: Node) -> None:
    require(node.target in _TRAINING)
    input, *parameters, training, momentum, epsilon = node.args
    parameters = [*parameters, None, None][:4]
    require(training and isinstance(momentum, int | float) and isinstance(epsilon, int | float))
    _require_planes(input, parameters)
    results = _results(node)
    tail = tails.tail_of(results[0])
    # The statistics must be ready for their own users.
    if any(user < tail.last for place, each in results.items() if place for user in each.users):
        tail = tails.Tail(results[0])
    insert = tails.inserter(tail.last)
    keeps = tail.unactivated is not None
    fused = insert(norms.BATCH_NORM, input, *parameters, momentum, epsilon, *tail.arguments, keeps)
    _take_over(tail, results, insert, fused, unactivated=5)


def batch_norm_backward(node: Node) -> None:
    """Must run before the forward pass is fused, whose activation may then need to keep nothing."""
    require(node.target is aten.native_batch_norm_backward.default and node.args[7] is True)
    gradient, input, weight, *running, mean, inverse = map(tails.undetached, node.args[:7])
    _require_planes(input, [weight, *running, mean, inverse])
    require(tensor(gradient).dtype == tensor(input).dtype)
    slope, other, bias = PLAIN, None, None
    found = tails.slope_of(gradient)
    if (
        found
        and all(tails.lie_alike(each, input) for each in gradient.args[:2])
        and min(gradient.users) is node
    ):
        slope, (gradient, other), passed = found, gradient.args[:2], gradient
        if forward := _norm_before(other, slope, input, mean):
            other, bias = None, forward.args[2]
    keeps = slope != PLAIN and len(passed.users) > 1
    insert = tails.inserter(node)
    gradient = tails.conformed(gradient, input, insert)
    arguments = gradient, input, mean, inverse, weight, bias, other, *tails.as_arguments(slope), keeps
    fused = insert(norms.BATCH_NORM_BACKWARD, *arguments)
    if keeps:
        passed.replace_all_uses_with(insert(operator.getitem, fused, 3))
    _replace_results(tails.results_of(node), insert, fused, conforms=True)
    if slope != PLAIN:
        tails.erase_unused(passed)


def _norm_before(at: Any, slope: Epilogue, input: Any, mean: Any) -> Node | None:
    """Gives the forward node, if the slope is taken at its output and the backward pass can repeat that exactly."""
    at = tails.undetached(at)
    if at.target is aten.clone.default:  # An activation that works in place keeps a copy.
        at = at.args[0]
    if slope.activation is Activation.RELU and at.target is aten.relu.default:
        at = at.args[0]
    if not at.target is mean.target is operator.getitem or at.args != (mean.args[0], 0):
        return None
    forward: Node = at.args[0]
    is_exact = value(mean).dtype == torch.float32
    return forward if is_exact and forward.target in _TRAINING and forward.args[0] is input else None


def frozen_result(node: Node) -> Node | None:
    """Gives the output of a batch norm on its running statistics, if that is all that is used of it."""
    if node.target is not _FROZEN or isinstance(node.args[-1], Node):
        return None
    results = tails.results_of(node)
    is_alone = 0 in results and not any(each.users for place, each in results.items() if place)
    return results[0] if is_alone and tails.lie_alike(results[0], node.args[0]) else None


def frozen_factors(node: Node, insert: Callable[..., Node]) -> tuple[Node, Node, Node | None]:
    """Gives the scale, the mean and the shift of such a batch norm, in float32."""
    weight, bias, mean, variance = (
        each
        if each is None or value(each).dtype == torch.float32
        else insert(aten._to_copy.default, each, dtype=torch.float32)
        for each in node.args[1:5]
    )
    scale = insert(aten.rsqrt.default, insert(aten.add.Tensor, variance, node.args[-1]))
    return scale if weight is None else insert(aten.mul.Tensor, scale, weight), mean, bias  # type: ignore[return-value]


def frozen_batch_norm(node: Node) -> None:
    """Spells out a batch norm that no convolution took, so that a strategy can fuse it with its neighbours."""
    require(old := frozen_result(node))
    assert old is not None
    input, insert = node.args[0], tails.inserter(node)
    shape = [-1, *[1] * (tensor(input).dim() - 2)]
    scale, mean, shift = (
        each and insert(aten.view.default, each, shape) for each in frozen_factors(node, insert)
    )
    new = insert(aten.mul.Tensor, insert(aten.sub.Tensor, input, mean), scale)
    new = new if shift is None else insert(aten.add.Tensor, new, shift)
    old.replace_all_uses_with(tails.conformed(new, old, insert))
    tails.erase_unused(old)


def group_norm(node: Node) -> None:
    require(node.target is aten.native_group_norm.default)
    input, weight, bias, *_, groups, epsilon = node.args
    require(isinstance(groups, int) and isinstance(epsilon, int | float))
    _require_parameters(input, [weight, bias])
    results, channels_last = _results(node), _is_channels_last(input)
    require(tails.lie_alike(results[0], input))
    tail = tails.tail_of(results[0], combines=False, keeps=False)
    insert = tails.inserter(node)
    arguments = input, weight, bias, groups, channels_last, epsilon, *tails.as_arguments(tail.epilogue)
    _take_over(tail, results, insert, insert(norms.GROUP_NORM, *arguments))


def group_norm_backward(node: Node) -> None:
    require(node.target is aten.native_group_norm_backward.default)
    gradient, input, mean, inverse, weight = map(tails.undetached, node.args[:5])
    _require_parameters(input, [mean, inverse, weight])
    results, channels_last = tails.results_of(node), _is_channels_last(input)
    require(tensor(gradient).dtype == tensor(input).dtype)
    insert = tails.inserter(node)
    gradient = tails.conformed(gradient, input, insert)
    fused = insert(norms.GROUP_NORM_BACKWARD, gradient, input, mean, inverse, weight, channels_last)
    _replace_results(results, insert, fused, conforms=True)


def _is_channels_last(input: Any) -> bool:
    image = tensor(input)
    if tails.is_dense(image):
        return False
    require(image.dim() in (4, 5) and tails.is_dense(image, [0, *range(2, image.dim()), 1]))
    return True


def _require_planes(input: Any, parameters: Sequence[Any]) -> None:
    image = tensor(input)
    require(
        image.dim() > 2
        and tails.is_dense(image)
        and math.prod(map(hint, image.shape[2:])) >= _FEWEST_POSITIONS
    )
    _require_parameters(input, parameters)


def _require_parameters(input: Any, parameters: Sequence[Any]) -> None:
    given = [tensor(each) for each in parameters if each is not None]
    require(all(tails.is_dense(each) and each.dtype == given[0].dtype for each in given))
    require(not given or given[0].dtype in (torch.float32, tensor(input).dtype))


def _results(node: Node) -> dict[int, Node]:
    results = tails.results_of(node)
    require(0 in results and len(results) == len(node.users))
    return results


def _take_over(
    tail: tails.Tail,
    results: dict[int, Node],
    insert: Callable[..., Node],
    fused: Node,
    unactivated: int | None = None,
) -> None:
    tails.take_over(tail, insert, fused, unactivated)
    _replace_results({place: each for place, each in results.items() if place}, insert, fused)
    tails.erase_unused(tail.last)


def _replace_results(
    results: dict[int, Node], insert: Callable[..., Node], fused: Node, conforms: bool = False
) -> None:
    for place, old in results.items():
        if old.users:
            new = insert(operator.getitem, fused, place)
            old.replace_all_uses_with(tails.conformed(new, old, insert) if conforms else new)
    for old in results.values():
        tails.erase_unused(old)
