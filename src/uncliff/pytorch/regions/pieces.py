"""Cuts Dynamo's graph wherever a script could tell one node of autograd's from stock's many.

All results of a lowered graph come from one node. So no gradient would flow from a loss to the logits that are
handed out beside it, and a backward pass through one branch would free what another branch has saved.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from uncliff.pytorch.regions.reference import Reference
from uncliff.pytorch.regions.strategy import Declined

_MOST_PIECES = 64


@dataclass(frozen=True)
class Piece:
    """A run of nodes. A slot is a place among the whole graph's inputs, followed by each piece's results."""

    graph: GraphModule
    example_inputs: list[Any]
    slots: list[int]  # Of its inputs.


@dataclass(frozen=True)
class Pieces:
    pieces: list[Piece]
    output_slots: list[int]
    viewed: set[int]  # The whole graph's inputs whose memory a piece passes on to another.

    def chained(
        self, lowered: Sequence[tuple[Callable[..., Any], Reference]], whole: Reference
    ) -> Callable[..., Any]:
        """Returns a function that calls the lowered pieces in turn, and tells `whole` what they do."""
        written: list[list[int]] = []
        differentiable, first = set[int](), whole.input_count
        for piece, (_, reference) in zip(self.pieces, lowered, strict=True):
            written.append([piece.slots[place] for place in reference.written])
            differentiable.update(first + place for place in reference.differentiable)
            first += len(_outputs(piece.graph.graph))
        whole.written = sorted(set[int]().union(*written))
        if any(slot >= whole.input_count or slot in self.viewed for slot in whole.written):
            raise Declined("it writes to a tensor after it has handed out another")
        whole.draws = any(reference.draws for _, reference in lowered)
        whole.differentiable = [at for at, slot in enumerate(self.output_slots) if slot in differentiable]
        calls = [(call, piece.slots) for piece, (call, _) in zip(self.pieces, lowered, strict=True)]
        early, output_slots = sorted(set[int]().union(*written[:-1])), self.output_slots

        def run(*inputs: Any) -> Any:
            values, originals = [*inputs], [inputs[slot].clone() for slot in early]
            try:
                for call, slots in calls:
                    values += call(*map(values.__getitem__, slots))
            except Exception:  # Stock is about to make the whole call.
                for slot, original in zip(early, originals, strict=True):
                    inputs[slot].data.copy_(original)
                raise
            return [values[slot] for slot in output_slots]

        return run


def cut(module: GraphModule, example_inputs: Sequence[Any]) -> Pieces | None:
    """Gives the pieces in the graph's order, or None if it can stay whole."""
    runs = list(_runs(module.graph))
    if len(runs) == 1:
        return None
    if len(runs) > _MOST_PIECES or not torch.is_grad_enabled():
        raise Declined("it hands out tensors that others of its results are computed from")
    placeholders = module.graph.find_nodes(op="placeholder")
    slots = {_identity(node): slot for slot, node in reversed([*enumerate(placeholders)])}
    sizes = [node for node in placeholders if isinstance(_value(node), torch.SymInt)]
    examples, pieces, passed_on = [*example_inputs], [], list[Any]()
    for place, run in enumerate(runs):
        graph, copies = Graph(), dict[Node, Node]()
        own, inputs = set(run), dict[int, Node]()  # By their slots.
        for node in (*sizes, *(each for user in run for each in user.all_input_nodes if each not in own)):
            if node.op == "get_attr":
                copies[node] = copies.get(node) or graph.node_copy(node)
                continue
            if (slot := slots[_identity(node)]) not in inputs:
                with graph.inserting_after(next(reversed(inputs.values()), None) or graph._root):
                    inputs[slot] = graph.placeholder(f"given_{slot}")
                inputs[slot].meta = copy.copy(node.meta)
                if node.op != "placeholder":
                    passed_on.append(_value(node))
            copies[node] = inputs[slot]
        for node in run:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        wanted = {_identity(node) for node in run if any(user not in own for user in node.users)}
        # Where several nodes stand for one tensor, the last has seen every write to it.
        results = {_identity(node): node for node in run if _identity(node) in wanted - slots.keys()}
        graph.output(tuple(copies[node] for node in results.values()))
        pieces.append(Piece(GraphModule(module, graph), [examples[slot] for slot in inputs], [*inputs]))
        for identity, node in results.items():
            slots[identity] = len(examples)
            examples.append(_stand_in(_value(node)) if place + 1 < len(runs) else None)
    tensors = [each for each in passed_on if isinstance(each, Tensor)]
    viewed = {
        slot
        for slot, node in enumerate(placeholders)
        if isinstance(given := _value(node), Tensor)
        and any(torch._C._is_alias_of(given, each) for each in tensors)  # type: ignore[attr-defined]
    }
    return Pieces(pieces, [slots[_identity(node)] for node in _outputs(module.graph)], viewed)


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """Ends a run before a result of it that is handed out is used, before another branch goes on, and before
    a weight that serves other results: a script may update one head, and then go back through another."""
    handed_out = {_identity(node) for node in _outputs(graph) if _has_history(node)}
    branches, served = _branches(graph), _results_served(graph)
    run, made, branch, results = list[Node](), set[int](), None, None
    for node in (each for each in graph.nodes if each.op.startswith("call")):
        if _passes_gradients(node):
            used = {_identity(each) for each in node.all_input_nodes} - {_identity(node)}
            if used & made or branches.get(node, branch) is not (branch or branches.get(node)):
                yield run
                run, made, branch, results = [], set(), None, None
            elif results and served.get(node, results) != results:
                # The views that it reads go with it, or the run's results would share memory.
                end = len(run) - sum(1 for _ in itertools.takewhile(_is_view, reversed(run)))
                if any(map(_has_history, run[:end])):
                    yield run[:end]
                    run, made = run[end:], made & set(map(_identity, run[end:]))
            branch, results = branches.get(node, branch), served.get(node, results)
        if _identity(node) in handed_out and _identity(node) not in map(_identity, node.all_input_nodes):
            made.add(_identity(node))
        run.append(node)
    yield run


def _branches(graph: Graph) -> dict[Node, Node]:
    """Gives, for each node that gradients connect with a result, the first result that they connect it with."""
    branches: dict[Node, Node] = {}
    for result in _outputs(graph):
        waiting = [result]
        while waiting:
            if (node := waiting.pop()) not in branches and _passes_gradients(node):
                branches[node] = result
                waiting += (*node.all_input_nodes, *node.users)
    return branches


def _results_served(graph: Graph) -> dict[Node, set[int]]:
    """Gives, for each node that reads a trained weight, the results whose gradients reach it."""
    reached = {node: {_identity(node)} for node in _outputs(graph) if _has_history(node)}
    for node in filter(_passes_gradients, reversed(graph.nodes)):
        reached[node] = reached.get(node, set()).union(*(reached.get(user, ()) for user in node.users))
    inputs = ((node, _value(node)) for node in graph.find_nodes(op="placeholder"))
    weights = (node for node, value in inputs if isinstance(value, nn.Parameter) and value.requires_grad)
    return {user: reached[user] for node in weights for user in node.users if reached.get(user)}


def _is_view(node: Node) -> bool:
    made, given = _value(node), [*map(_value, node.all_input_nodes[:1])]
    if not (given and isinstance(made, Tensor) and isinstance(given[0], Tensor)):
        return False
    return made is not given[0] and torch._C._is_alias_of(made, given[0])  # type: ignore[attr-defined]


def _outputs(graph: Graph) -> list[Node]:
    return tree_leaves(graph.output_node().args)


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _identity(node: Node) -> int:
    """Is equal for nodes that give the very same tensor, as after `contiguous()` or a write in place."""
    return id(value if isinstance(value := _value(node), Tensor) else node)


def _has_history(node: Node) -> bool:
    leaves = tree_leaves(_value(node)) if node.op.startswith("call") else ()
    return any(getattr(each, "requires_grad", False) for each in leaves)


def _passes_gradients(node: Node) -> bool:
    is_write = getattr(node.target, "__name__", "") == "setitem"
    return _has_history(node) or (is_write and any(map(_has_history, node.all_input_nodes)))


def _stand_in(value: Any) -> Any:
    """Makes a later piece's example of a value that an earlier piece gives."""
    if isinstance(value, torch.SymInt):
        return value
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise Declined("it hands out a tensor in the middle of a context, or of an operator's results")
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return made.requires_grad_(value.requires_grad)
