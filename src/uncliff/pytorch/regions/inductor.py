"""Builds the `compile` strategy's graphs with Inductor, which keeps what it compiled in its own cache.

Products and convolutions stay calls of PyTorch's operators, so they still reach the plan's winners.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_map

from uncliff.pytorch.devices.gpus import gpu_of
from uncliff.pytorch.regions.rounding import decided_by_last_bit
from uncliff.pytorch.regions.strategy import Boxed, Declined

_SETTINGS = {
    "fallback_random": True,  # Stock's operators draw the numbers.
    "reorder_for_locality": False,  # Or they would draw them in another order.
    "reorder_for_peak_memory": False,
    "emulate_precision_casts": True,
    "layout_optimization": False,  # The winners were raced on stock's layouts.
    "comprehensive_padding": False,
    "freezing": False,
    "max_autotune": False,
    "triton.cudagraphs": False,
    "compile_threads": 1,  # No pool of processes is left beside the script.
}
_LEFT_WHOLE = ("mm", "addmm", "bmm", "baddbmm", "convolution_backward", "native_dropout")
_VARIANCES = ("var", "std", "var_mean", "std_mean")
_MOST_MAGNITUDE = 1e15


class _LikeStock(torch.fx.Interpreter):
    """Runs a graph with the range that stock's statistics have on a CPU.

    It adds a last result for each layer norm, which tells whether a row nears overflow.
    """

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.overflows: list[Tensor] = []

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "_opname", "")
        if name not in (*_VARIANCES, "native_layer_norm") or not args[0].is_cpu or args[0].is_complex():
            return target(*args, **kwargs)
        if name in _VARIANCES:
            widened = target(args[0].double(), *args[1:], **kwargs)
            return tree_map(lambda each: each.to(args[0].dtype), widened)
        _, mean, inverse_deviation = result = target(*args, **kwargs)
        self.overflows.append(~(mean.float().abs() + 1 / inverse_deviation.float() < _MOST_MAGNITUDE).all())
        return result

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        return *args[0], *self.overflows


def build(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor import compile_fx, config, decomposition
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    _decline_without_compiler(example_inputs)
    mode = torch._guards.detect_fake_mode(example_inputs)
    assert mode is not None
    settings = {name: value for name, value in _SETTINGS.items() if name in config.get_config_copy()}
    with config.patch(settings), V.set_fake_mode(mode), torch.no_grad(), torch._C._DisableAutocast():
        table = {
            operator: rule
            for operator, rule in decomposition.select_decomp_table().items()
            if operator.name().removeprefix("aten::").partition(".")[0] not in _LEFT_WHOLE
        }
        strides = [_strides_of(each) for each in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
        interpreter = _LikeStock(graph)
        with mode, enable_python_dispatcher():
            lowered = make_fx(interpreter.run, decomposition_table=table)(*example_inputs)
        lowered.graph.eliminate_dead_code()
        lowered.recompile()
        for node in decided_by_last_bit(lowered.graph):
            node.meta["should_fallback"] = True
        count = len(strides)
        strides += [()] * len(interpreter.overflows)
        places = [place for place, each in enumerate(strides) if each is not None]
        lowered.graph.output_node().meta.update(
            original_output_strides=strides, user_visible_output_idxs=places
        )
        compiled: Boxed = compile_fx.compile_fx_inner(lowered, example_inputs)

    def checked(arguments: list[Any]) -> Sequence[Any]:
        results = compiled(arguments)
        if any(results[count:]):
            raise Declined("a layer norm in it meets values near overflow")
        return results[:count]

    return checked if len(strides) > count else compiled


def _strides_of(output: object) -> tuple[int, ...] | None:
    value = output.meta.get("val") if isinstance(output, torch.fx.Node) else None
    return value.stride() if isinstance(value, Tensor) else None


def _decline_without_compiler(example_inputs: Sequence[Any]) -> None:
    from torch._inductor import cpp_builder, exc

    if any(isinstance(each, Tensor) and gpu_of(str(each.device)) for each in example_inputs):
        if importlib.util.find_spec("triton") is None:
            raise Declined("Triton is not installed")
        return
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise Declined("no C++ compiler is installed") from None
