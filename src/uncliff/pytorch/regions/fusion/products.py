"""Makes what follows a matrix product or a convolution its epilogue: batch norm, an activation, a residual."""

from __future__ import annotations

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from uncliff.operators.convolution import CONVOLUTION_OPTIONS, Convolution
from uncliff.operators.problem import Problem
from uncliff.pytorch.kernels.cpu.convolution.planar import has_wide_rows, planar_kernel
from uncliff.pytorch.kernels.cpu.epilogue import PLAIN
from uncliff.pytorch.kernels.cpu.fused.products import CONVOLUTION, PRODUCT, SIGNAL_CONVOLUTION
from uncliff.pytorch.kernels.cpu.operands import dense
from uncliff.pytorch.regions.fusion import nodes, norms, tails
from uncliff.pytorch.regions.fusion.nodes import equal, hint, require, tensor
from uncliff.pytorch.regions.fusion.tails import aten
from uncliff.pytorch.regions.winners import is_better_in_aten
from uncliff.pytorch.tensors import dtype_name


def matrix_product(node: Node) -> None:
    require(node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs)
    require(not is_better_in_aten(node))
    bias, left, right = (None, *node.args)[-3:]
    require(
        all(tensor(each).dtype == tensor(node).dtype for each in node.args) and tails.is_dense(tensor(node))
    )
    require(bias is None or equal(tensor(bias).shape, tensor(node).shape[1:]))
    # An activation whose input the backward pass needs is quicker in a loop of its own.
    tail = tails.tail_of(node, reshapes=True, keeps=False)
    # In a gated layer, one pass over both products takes the activation along at no cost.
    require(tail.epilogue != PLAIN and (tail.other or not tails.next_is_elementwise(tail.last)))
    insert = tails.inserter(tail.last)
    tails.take_over(tail, insert, insert(PRODUCT, left, right, bias, *tail.arguments))
    tails.erase_unused(tail.last)


def convolution(node: Node) -> None:
    """Folds a batch norm into a factor and a bias, which are computed at every call and so follow any change."""
    require(node.target is aten.convolution.default)
    arguments: Sequence[Any] = node.args
    input, weight, bias, *geometry = arguments
    dtype, order = tensor(node).dtype, nodes.order_of(tensor(node))
    require(all(tensor(each).dtype == dtype for each in (input, weight, bias) if each is not None))
    require(not any(isinstance(each, Node) for each in tree_leaves(geometry)))
    require(
        all(len(geometry[at]) == len(order) - 2 for at in (0, 1, 2, 4))
        and tails.is_dense(tensor(node), order)
    )
    require(not nodes.stock_has_faster_arithmetic(dtype))
    # With one position, as in squeeze-and-excitation, a call from Python costs more than a pass over the result.
    require(not equal(tensor(node).shape[2:], [1, 1]))
    norm = nodes.only_user(node)
    normalised = norms.frozen_result(norm) if norm and tails.in_one_pass(node, norm) else None
    tail = tails.tail_of(normalised or node, keeps=False)
    operator = SIGNAL_CONVOLUTION if _is_signal(node) else CONVOLUTION
    # A plain convolution stays with the plan's winner, unless it can run with no planning for each length.
    require(normalised or tail.epilogue != PLAIN or operator is SIGNAL_CONVOLUTION)
    insert, scale = tails.inserter(tail.last), None
    if norm and normalised:
        scale, mean, shift = norms.frozen_factors(norm, insert)
        centre = mean if bias is None else insert(aten.sub.Tensor, mean, bias)
        offset = insert(aten.mul.Tensor, centre, scale)
        bias = insert(aten.neg.default, offset) if shift is None else insert(aten.sub.Tensor, shift, offset)
        bias = bias if dtype == torch.float32 else insert(aten._to_copy.default, bias, dtype=dtype)
    tails.take_over(
        tail, insert, insert(operator, input, weight, bias, *geometry, order, scale, *tail.arguments)
    )
    tails.erase_unused(tail.last)


def idle_padding(node: Node) -> None:
    """Drops the copy that pads a convolution's input by nothing, as TensorFlow's "same" padding of 1x1 layers does."""
    require(node.target is aten.constant_pad_nd.default)
    given: Any = node.args[0]
    require(all(each == 0 for each in tree_leaves(node.args[1])) and tails.lie_alike(node, given))
    convolutions = aten.convolution.default, aten.convolution_backward.default
    is_gradient = given.target is getitem and given.args[0].target in convolutions and nodes.only_user(given)
    require(is_gradient or all(each.target in convolutions for each in node.users))
    node.replace_all_uses_with(given)
    tails.erase_unused(node)


def _is_signal(node: Node) -> bool:
    """Tells whether the planar kernel takes a convolution at every length."""
    input, weight, result = (tensor(each) for each in (*node.args[:2], node))
    if input.dim() != 3 or not all(isinstance(size, int) for size in weight.shape):
        return False
    operands = [
        dense(dtype_name(each.dtype), [hint(size) for size in each.shape]) for each in (input, weight)
    ]
    values: Any = (tuple(each) if isinstance(each, list) else each for each in node.args[3:])
    problem = Problem(
        "convolution", "cpu", (*operands, None), dict(zip(CONVOLUTION_OPTIONS, values, strict=True))
    )
    layer = Convolution.of(problem)
    has_rows = equal([input.stride(2)], [1]) and tails.is_dense(result)
    return has_rows and layer is not None and has_wide_rows(layer) and planar_kernel(problem) is not None
