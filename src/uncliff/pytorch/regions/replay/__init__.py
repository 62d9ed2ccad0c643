"""Runs a region's graphs as native programs, with no Python between operators and no compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.regions.replay.lowering import lower, variables_in
from uncliff.pytorch.regions.replay.schedule import scheduled
from uncliff.pytorch.regions.replay.wrapper import wrapped
from uncliff.pytorch.regions.strategy import Boxed, Declined


def build(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    if library.unavailable_reason():
        raise Declined("the native CPU kernels are not available")
    lowered = lower(graph)
    return wrapped(lowered, scheduled(lowered.steps, variables_in(lowered.outputs)))
