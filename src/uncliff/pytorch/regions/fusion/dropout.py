"""Draws dropout's masks with our kernel, and leaves the multiplications for a strategy to fuse."""

from __future__ import annotations

from torch.fx import Node

from uncliff.pytorch.kernels.cpu.fused.dropout import DROPOUT_MASK
from uncliff.pytorch.regions.fusion import tails
from uncliff.pytorch.regions.fusion.nodes import require, tensor
from uncliff.pytorch.regions.fusion.tails import aten


def dropout(node: Node) -> None:
    require(node.target in (aten.native_dropout.default, aten.bernoulli.p) and len(node.args) > 1)
    input, rate = node.args[:2]
    require(isinstance(rate, float) and 0 < rate < 1 and not node.kwargs)
    assert isinstance(rate, float)
    serial = len(node.graph.find_nodes(op="call_function", target=DROPOUT_MASK, sort=False))
    if node.target is aten.bernoulli.p:
        require(tensor(input).dtype.itemsize == 2 and tails.is_dense(tensor(input)))
        node.target, node.args = DROPOUT_MASK, (input, rate, serial)
        return

    results = tails.results_of(node)
    backward = list(results[1].users) if 1 in results else []
    require(node.args[2] is not False and 0 in results and tensor(input).dtype == tensor(results[0]).dtype)
    require(all(each.target is aten.native_dropout_backward.default for each in backward))
    mask = tails.inserter(node)(DROPOUT_MASK, input, 1 - rate, serial)
    for old, given in [(results[0], input), *((each, each.args[0]) for each in backward)]:
        insert = tails.inserter(old)
        new = insert(aten.mul.Tensor, insert(aten.mul.Tensor, given, mask), 1 / (1 - rate))
        old.replace_all_uses_with(tails.conformed(new, old, insert))
    for each in (*backward, *results.values(), node):
        node.graph.erase_node(each)
