"""Turns Dynamo's graph into functional ATen graphs with AOTAutograd, and has a strategy build each."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from uncliff.pytorch.regions.strategy import Strategy

if TYPE_CHECKING:
    from torch.fx import GraphModule

_SETTINGS = {
    "donated_buffer": False,  # Or `retain_graph=True` raises.
    "force_non_lazy_backward_lowering": True,  # A failure must come before the call, while stock can take it.
    "backward_pass_autocast": "off",
    "enable_autograd_cache": False,
}


def lower(graph: GraphModule, example_inputs: Sequence[Any], strategy: Strategy) -> Callable[..., Any]:
    """Returns a function that takes the graph's inputs, and that autograd can follow."""
    from torch._functorch import config, partitioners
    from torch._functorch.aot_autograd import aot_module_simplified

    name = "uncliff.pytorch.regions.fusion"
    fusion = importlib.import_module(name) if strategy.fuses and importlib.util.find_spec(name) else None

    def build(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        built = strategy.build(aten, inputs)

        def boxed(arguments: list[Any]) -> Sequence[Any]:
            return built(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def build_inference(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        return build(fusion.fuse(aten, inputs) if fusion else aten, inputs)

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
        if fusion:
            joint = fusion.fuse(
                joint, [node.meta.get("val") for node in joint.graph.find_nodes(op="placeholder")]
            )
        if strategy.recomputes:
            return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
        return partitioners.default_partition(joint, inputs, **options)

    if fusion:
        graph = fusion.before_autograd(graph)
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with config.patch(settings), torch.fx.traceback.preserve_node_meta():
        return aot_module_simplified(
            graph,
            example_inputs,
            fw_compiler=build,
            bw_compiler=build,
            inference_compiler=build_inference,
            partition_fn=partition,
        )
