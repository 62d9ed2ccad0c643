"""Decides which inputs a region copies for its backward pass, since a script may write to what stock does not save."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from uncliff.pytorch.regions.fusion import tails
from uncliff.pytorch.regions.fusion.nodes import hint, order_of, value
from uncliff.pytorch.regions.reference import Reference

_SMALL_BYTES = 1 << 16


def saved_by_stock(joint: GraphModule) -> set[int]:
    """Gives the storages that the backward pass reads, before anything is fused or computed twice."""
    calls = (node for node in joint.graph.nodes if node.op == "call_function")
    backward = (node for node in calls if node.meta.get("partitioner_tag") == "is_backward")
    return _storages(each for node in backward for each in node.all_input_nodes)


def copy_inputs(
    forward: GraphModule, results: int, stocks: set[int], reference: Reference, given: Sequence[Any]
) -> None:
    """Has the forward graph save copies of the inputs that stock does not save, and tells the reference which
    further inputs a repeated pass needs. A copy is small, or no larger than a tensor that is saved anyway."""
    output, inputs = forward.graph.output_node(), forward.graph.find_nodes(op="placeholder")
    returned: Any = output.args[0]
    saved = [each for each in returned[results:] if _storages([each])]
    writable = _storages(inputs) - stocks
    exposed = [each for each in saved if _storages([each]) <= writable]
    most_bytes = max([_SMALL_BYTES, *(_bytes(each) for each in saved if each not in exposed)])
    copies = {
        each: tails.inserter(output)(torch.ops.aten.clone.default, each)
        for each in exposed
        if _bytes(each) <= most_bytes and tails.is_dense(value(each), order_of(value(each)))
    }
    output.args = (type(returned)([*returned[:results], *(copies.get(it, it) for it in returned[results:])]),)
    forward.recompile()

    sources = set(saved)
    for node in reversed(forward.graph.nodes):
        if node in sources:
            sources.update(node.all_input_nodes)
    guarded = _storages(each for each in saved if each not in copies)
    reference.decisive = [place for place, node in enumerate(inputs) if node in sources and _storages([node])]
    reference.copied = [
        place
        for place in reference.decisive
        # The result of an earlier piece is neither kind.
        if type(given[place]) is Tensor or _is_unsaved_bias(given[place], inputs[place], stocks)
        if not _storages([inputs[place]]) <= guarded and _bytes(inputs[place]) <= most_bytes
    ]


def _is_unsaved_bias(given: Any, node: Node, stocks: set[int]) -> bool:
    return type(given) is nn.Parameter and _bytes(node) <= _SMALL_BYTES and not _storages([node]) & stocks


def _storages(nodes: Iterable[Any]) -> set[int]:
    tensors = (each for each in map(value, nodes) if isinstance(each, Tensor))
    return {each.untyped_storage()._cdata for each in tensors if each.layout == torch.strided}


def _bytes(node: Node) -> int:
    return int(math.prod(map(hint, value(node).shape)) * value(node).itemsize)
