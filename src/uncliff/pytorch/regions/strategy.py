"""Defines what turns a region's traced graphs into something to run."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import GraphModule

Boxed = Callable[[list[Any]], Sequence[Any]]  # May empty its list, so that inputs are freed early.
Build = Callable[["GraphModule", Sequence[Any]], Boxed]


class Declined(Exception):
    """Says why a region is left to stock."""


@dataclass(frozen=True)
class Strategy:
    """Makes a callable of each functional ATen graph: one for inference, or a forward and a backward one.

    The example inputs are fake tensors and symbolic integers, as is each node's `meta["val"]`. The callable
    must return the strides that those give, and draw the random numbers that the graph's operators would.
    """

    name: str
    build: Build
    fuses: bool = True  # The graphs go through `fusion` first.
    recomputes: bool = False  # The backward graph may repeat light operators, to save fewer tensors.


def _loading(module: str) -> Build:
    """Imports a strategy's code only once there is a graph to build."""
    return lambda graph, inputs: importlib.import_module(f"{__package__}.{module}").build(graph, inputs)


STRATEGIES = {
    each.name: each
    for each in (
        Strategy("replay", _loading("replay")),
        Strategy("compile", _loading("inductor"), recomputes=True),
        Strategy("graph", _loading("gpu_graphs"), fuses=False),
    )
}


def build_eager(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    """Calls the graph's operators one by one from Python."""
    graph.recompile()
    return lambda arguments: graph.forward(*arguments)
