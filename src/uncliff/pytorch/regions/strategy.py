"""Defines what turns a region's traced graphs into something to run."""

from __future__ import annotations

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


def build_eager(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    """Calls the graph's operators one by one from Python."""
    from torch.fx.graph import _BoxedCodeGen

    graph.graph.set_codegen(_BoxedCodeGen())
    graph.recompile()
    return graph.forward
