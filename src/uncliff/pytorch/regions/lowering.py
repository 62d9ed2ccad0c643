"""Turns Dynamo's graph into functional ATen graphs with AOTAutograd, and has a strategy build each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from uncliff.pytorch.hooks.schema import arguments_by_name
from uncliff.pytorch.regions import pieces
from uncliff.pytorch.regions.reference import Reference, copy_of, with_every_gradient
from uncliff.pytorch.regions.strategy import Boxed, Build, Declined, Strategy
from uncliff.pytorch.tensors import kind_of_tensor

_SETTINGS = {
    "donated_buffer": False,  # Or `retain_graph=True` raises.
    "backward_pass_autocast": "off",
    "enable_autograd_cache": False,
}
_OWN_OUTPUTS = ("non_alias", "unsafe_view_alias", "custom_function_view")  # Of AOTAutograd's kinds of output.
_UNVERSIONED_WRITERS = ("batch_norm", "instance_norm", "_get_data_attr")
# What a trace makes of the operators that fill a tensor with random numbers.
_FILLS = (
    "bernoulli",
    "cauchy",
    "exponential",
    "geometric",
    "log_normal",
    "normal_functional",
    "random",
    "uniform",
)
_ENCODER_LAYER, _KEY_PADDING = "_transformer_encoder_layer_fwd", 1  # The second is a type of mask.


def lower(
    graph: GraphModule, example_inputs: Sequence[Any], strategy: Strategy
) -> tuple[Callable[..., Any], Reference]:
    """Returns a function that takes the graph's inputs and that autograd can follow, and stock's like it."""
    _remove_idle_dropout(graph)
    _decline_what_would_show(graph, example_inputs)
    if (parts := pieces.cut(graph, example_inputs)) is None:
        return _lower_piece(graph, example_inputs, strategy)
    whole = Reference(graph, example_inputs)
    lowered = [_lower_piece(each.graph, each.example_inputs, strategy) for each in parts.pieces]
    return parts.chained(lowered, whole), whole


def _lower_piece(
    graph: GraphModule, example_inputs: Sequence[Any], strategy: Strategy
) -> tuple[Callable[..., Any], Reference]:
    from torch._functorch import config, partitioners
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._inductor import config as inductor_config
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    from uncliff.pytorch.regions import fusion, saving

    reference, unversioned = Reference(graph, example_inputs), _written_without_versions(graph)
    plain: list[Boxed] = []
    given = [*example_inputs]

    def build(aten: GraphModule, inputs: Sequence[Any], make: Build = strategy.build) -> Any:
        built = make(aten, inputs)

        def boxed(arguments: list[Any]) -> Sequence[Any]:
            return built(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def build_forward(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        _note_effects(reference, trains=True)
        return build(aten, inputs)

    def build_backward(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        return build(aten, inputs, functools.partial(_for_any_gradient, strategy.build))

    def build_inference(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        is_plain = _note_effects(reference, trains=False)
        built = build(fused(aten), inputs)
        if is_plain:
            plain.append(built)
        return built

    def fused(aten: GraphModule) -> GraphModule:
        _decline_other_draws(aten)
        reference.draws = any(map(_draws, aten.graph.nodes))
        return fusion.after_autograd(aten) if strategy.fuses else aten

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
        recomputing = partitioners.min_cut_rematerialization_partition
        split = recomputing if strategy.recomputes else partitioners.default_partition
        stocks = saving.saved_by_stock(joint)
        draws = sum(map(_draws, fused(joint).graph.nodes))
        for node in joint.graph.nodes:  # PyTorch 2.9 takes a node without this for a tuple.
            if isinstance(value := node.meta.get("val"), Tensor) and "tensor_meta" not in node.meta:
                node.meta["tensor_meta"] = _extract_tensor_metadata(value, include_contiguity=False)
        with inductor_config.patch(fallback_random=False):  # Or the backward pass would draw again.
            passes = split(joint, inputs, **options)
        if sum(_draws(node) for each in passes for node in each.graph.nodes) != draws:
            raise Declined("it draws random numbers that it does not use")
        saving.copy_inputs(passes[0], options["num_fwd_outputs"], stocks, reference, given)
        _make_gradients_contiguous(*passes)
        return passes

    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    keeping_unused_draws = inductor_config.patch(fallback_random=True)
    with (
        config.patch(settings),
        _both_passes(),
        keeping_unused_draws,
        torch.fx.traceback.preserve_node_meta(),
    ):
        compiled = aot_module_simplified(
            fusion.before_autograd(graph) if strategy.fuses else graph,
            example_inputs,
            fw_compiler=build_forward,  # type: ignore[arg-type]
            bw_compiler=build_backward,  # type: ignore[arg-type]
            inference_compiler=build_inference,  # type: ignore[arg-type]
            partition_fn=partition,
        )
    given.clear()  # PyTorch 2.9 keeps `partition`, which would keep the first call's tensors alive.
    if plain and not torch.is_grad_enabled() and not reference.autocast_dtypes:
        reference.is_plain = True  # AOTAutograd's wrappers would have nothing to do.
        return lambda *inputs: plain[0]([*inputs]), reference
    if places := [place for place in reference.written if place in unversioned]:
        compiled = _keeping_versions(compiled, places)
    return with_every_gradient(compiled, reference) if reference.differentiable else compiled, reference


def _both_passes() -> Any:
    """Has the backward graph built at once. A failure must come before the call, while stock can take it."""
    from torch._functorch import aot_autograd, config

    if hasattr(config, "force_non_lazy_backward_lowering"):
        return config.patch(force_non_lazy_backward_lowering=True)
    prepare = aot_autograd.prepare_aot_module_simplified  # In PyTorch 2.9 it is only an argument.
    at_once = functools.partial(prepare, force_non_lazy_backward_lowering=True)
    return mock.patch.object(aot_autograd, "prepare_aot_module_simplified", at_once)


def _remove_idle_dropout(graph: GraphModule) -> None:
    """Removes each dropout that is switched off. Stock returns its very input, and a trace would return a copy."""
    for node in graph.graph.find_nodes(op="call_function", target=nn.functional.dropout):
        given = dict(zip(("input", "p", "training"), node.args, strict=False), **node.kwargs)
        if given.get("p") == 0 or given.get("training") is False:
            node.replace_all_uses_with(given["input"])
            graph.graph.erase_node(node)
    graph.recompile()


def _written_without_versions(graph: GraphModule) -> set[int]:
    """Gives the places of the inputs that stock may write to unseen by autograd, such as running statistics."""
    return {
        place
        for place, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if any(getattr(user.target, "__name__", "") in _UNVERSIONED_WRITERS for user in node.users)
    }


def _keeping_versions(compiled: Callable[..., Any], places: list[int]) -> Any:
    """Hides the writes to these inputs from autograd, since an earlier call on stock may have saved them."""

    def run(*inputs: Any) -> Any:
        tensors = tuple(inputs[place] for place in places if not inputs[place].is_inference())
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensors):
            return compiled(*inputs)

    return run


def _for_any_gradient(build: Build, aten: GraphModule, inputs: Sequence[Any]) -> Boxed:
    """Builds a backward graph, whose gradients no guard has seen, and whose caller may have switched autocast on.

    A gradient may be batched, or lazily zero or negated. Its memory then does not hold its values.
    """
    placeholders = aten.graph.find_nodes(op="placeholder")
    places = [place for place, node in enumerate(placeholders) if node.name.startswith("tangents")]
    operators = copy_of(aten)
    built = build(aten, inputs)

    def run(arguments: list[Any]) -> Sequence[Any]:
        with torch._C._DisableAutocast():
            if all(_is_in_memory(arguments[place]) for place in places):
                return built(arguments)
            outputs: Sequence[Any] = torch.fx.Interpreter(operators).run(*arguments)
            return outputs

    return run


def _is_in_memory(gradient: Any) -> bool:
    if not isinstance(gradient, Tensor):
        return True
    return torch._C._has_storage(gradient) and not (gradient.is_neg() or gradient._is_zerotensor())


def decline_nested_tensors(graph: GraphModule, module: nn.Module) -> None:
    """Declines an `nn.TransformerEncoder` that would skip the padding. It takes another path while it is traced."""
    is_padded = any(
        getattr(node.target, "__name__", "") == _ENCODER_LAYER and node.args[-1] == _KEY_PADDING
        for node in graph.graph.nodes
    )
    if is_padded and any(getattr(each, "use_nested_tensor", False) for each in nn.Module.modules(module)):
        raise Declined("it uses nested tensors")


def _decline_what_would_show(graph: GraphModule, example_inputs: Sequence[Any]) -> None:
    for each in example_inputs:
        if isinstance(each, Tensor) and (type(each) not in (Tensor, nn.Parameter) or kind_of_tensor(each)):
            raise Declined("one of its tensors is not a plain array")
    for node in graph.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "autograd_function_apply":  # Its trace gives wrong gradients of gradients, and no error.
            raise Declined("it has a backward pass of its own")
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise Declined(f"it uses {name}")


def _note_effects(reference: Reference, *, trains: bool) -> bool:
    """Tells the reference what AOTAutograd has found out. Returns whether the graph only makes new tensors."""
    found = torch._guards.TracingContext.get().fw_metadata
    assert found is not None
    if len(found.input_info) != reference.input_count:
        raise Declined("it writes to tensors that share memory")
    if any(each.mutates_metadata or (each.mutates_data and each.requires_grad) for each in found.input_info):
        raise Declined("it changes the shape of an argument, or writes to one that has a gradient")
    reference.written = [place for place, each in enumerate(found.input_info) if each.mutates_data]
    found.dynamic_outputs = False  # Or the results would get an attribute, which is pickled with them.
    if trains:
        found.bw_donated_idxs = []  # Or the backward pass goes by the setting that it finds as it runs.
        kinds = {
            place: each.output_type.name for place, each in enumerate(found.output_info) if each.requires_grad
        }
        if any("intermediate" in kind for kind in kinds.values()):
            raise Declined("its results share memory")
        reference.differentiable = [place for place, kind in kinds.items() if kind in _OWN_OUTPUTS]
    effects = (reference.written, found.num_outputs_aliased, found.num_intermediate_bases, found.tokens)
    return not any(effects) and found.grad_enabled_mutation is None


def _decline_other_draws(aten: GraphModule) -> None:
    """Declines the operators that draw other random numbers than those which they stand for in stock."""
    from uncliff.pytorch.regions.fusion.nodes import order_of, value

    operators = torch.ops.aten
    for node in aten.graph.nodes:
        if node.target is operators.native_dropout.default and node.args[1] == 1:  # Stock draws nothing.
            raise Declined("its dropout drops everything")
        if getattr(node.target, "_opname", "") in _FILLS and node.target is not operators.bernoulli.default:
            # Stock fills a tensor in the order of its memory. The trace fills a dense copy, or a contiguous one.
            filled = value(node.args[0])
            if not _lies_in(filled, None if node.target is operators.bernoulli.p else order_of(filled)):
                raise Declined("it draws random numbers into a tensor that is not contiguous")


def _make_gradients_contiguous(forward: GraphModule, backward: GraphModule) -> None:
    """Gives each contiguous input a contiguous gradient, which a script may view as it does stock's.

    A trace cannot follow stock's layout, which depends on that of the incoming gradient. Autograd or an earlier
    region would mostly have made the same copy.
    """
    from uncliff.pytorch.regions.fusion.nodes import value
    from uncliff.pytorch.regions.fusion.tails import aten, inserter

    output = backward.graph.output_node()
    returned: Any = output.args[0]
    gradients = list(returned)
    for place, node in enumerate(forward.graph.find_nodes(op="placeholder")[: len(gradients)]):
        found = value(gradients[place])
        is_strided = isinstance(found, Tensor) and found.layout == torch.strided
        if is_strided and _lies_in(value(node)) and not _lies_in(found):
            gradients[place] = inserter(output)(
                aten.clone.default, gradients[place], memory_format=torch.contiguous_format
            )
    output.args = (type(returned)(gradients),)
    backward.recompile()


def _lies_in(tensor: Tensor, order: Sequence[int] | None = None) -> bool:
    """Tells whether a fake tensor is contiguous in the traced call, or dense with its axes in this order."""
    from uncliff.pytorch.regions.fusion.nodes import hint

    step = 1
    for axis in reversed(order or range(tensor.dim())):
        if hint(tensor.shape[axis]) > 1 and hint(tensor.stride(axis)) != step:
            return False
        step *= hint(tensor.shape[axis])
    return True


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(arguments_by_name(node.target, node.args, node.kwargs).get("dropout_p", True))
