"""Makes the activation and the residual that follow a matrix product its epilogue."""

from __future__ import annotations

from torch.fx import Node

from uncliff.pytorch.kernels.cpu.epilogue import PLAIN
from uncliff.pytorch.kernels.cpu.fused.products import PRODUCT
from uncliff.pytorch.regions.fusion import tails
from uncliff.pytorch.regions.fusion.nodes import equal, require, tensor
from uncliff.pytorch.regions.fusion.tails import aten


def matrix_product(node: Node) -> None:
    require(node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs)
    bias, left, right = (None, *node.args)[-3:]
    require(
        all(tensor(each).dtype == tensor(node).dtype for each in node.args) and tails.is_dense(tensor(node))
    )
    require(bias is None or equal(tensor(bias).shape, tensor(node).shape[1:]))
    tail = tails.tail_of(node, reshapes=True)
    # In a gated layer, one pass over both products takes the activation along at no cost.
    require(tail.epilogue != PLAIN and (tail.other or not tails.next_is_elementwise(tail.last)))
    insert = tails.inserter(tail.last)
    fused = insert(PRODUCT, left, right, bias, *tail.arguments, tail.unactivated is not None)
    tails.take_over(tail, insert, fused, unactivated=1)
    tails.erase_unused(tail.last)
