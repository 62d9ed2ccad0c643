"""Finds the operators of a graph whose last bit matters, which a strategy must leave to stock's kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Graph, Node

_STEPS = {"floor", "ceil", "round", "trunc", "frac", "floor_divide", "remainder", "fmod", "bucketize"}
_CASTS = {"_to_copy", "convert_element_type"}
# Every kernel gives the same bits for these.
_EXACT = {"add", "sub", "rsub", "mul", "neg", "abs", "sqrt", "where", "minimum", "maximum", "clamp", "clone"}


def decided_by_last_bit(graph: Graph) -> set[Node]:
    """Gives the inexact element-wise nodes whose results are then rounded to whole numbers.

    `floor(log2(8))` is 2 if the logarithm is one bit too low, and buckets of positions meet such ties at every call.
    """
    sources: set[Node] = set()
    found = set()
    for node in reversed(graph.nodes):
        name = getattr(node.target, "_opname", "")
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        passes_on = is_pointwise or name in _CASTS or getattr(node.target, "is_view", False)
        if _is_step(node, name) or (node in sources and passes_on):
            sources.update(filter(_is_floating, node.all_input_nodes))
        if node in sources and is_pointwise and name not in _EXACT | _CASTS | _STEPS:
            found.add(node)
    return found


def _is_step(node: Node, name: str) -> bool:
    if name in _CASTS:
        return not _is_floating(node) and node.meta["val"].dtype != torch.bool
    return name in _STEPS or bool(node.kwargs.get("rounding_mode"))


def _is_floating(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()
