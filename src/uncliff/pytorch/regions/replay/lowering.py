"""Turns a graph's nodes into native steps and, where no rule applies, calls from Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from uncliff.pytorch.kernels.cpu.fused import PLANNERS
from uncliff.pytorch.kernels.cpu.program.sizes import Size, size_from
from uncliff.pytorch.kernels.cpu.program.views import Buffer, Unsupported, View
from uncliff.pytorch.regions.replay import elementwise, kernels, reductions  # noqa: F401 (they add their rules)
from uncliff.pytorch.regions.replay.rules import RULES, Rule
from uncliff.pytorch.regions.rounding import decided_by_last_bit
from uncliff.pytorch.regions.strategy import Declined
from uncliff.pytorch.regions.winners import is_better_in_aten

_SCALARS = (torch.SymFloat, torch.SymBool, int, float)
# Their results' places follow from the fake tensors alone.
_VIEWS = """alias detach diagonal expand permute select slice split split_with_sizes squeeze t transpose unbind
    unfold unsafe_split unsqueeze view _unsafe_view"""
_VIEW_NAMES = frozenset(_VIEWS.split())


class Opaque:
    """A value that only Python can use, such as a float that varies or a sparse tensor."""


Variable = Buffer | Opaque


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # A variable, None, or a tuple of results.
    mutates: bool

    @property
    def reads(self) -> frozenset[Variable]:
        return frozenset(variables_in((self.args, self.kwargs)))

    @property
    def writes(self) -> frozenset[Variable]:
        return frozenset(variables_in(self.result))


@dataclass
class Lowered:
    inputs: list[Any] = field(default_factory=list)  # Views, sizes and opaque values.
    constants: dict[Variable, Any] = field(default_factory=dict)
    steps: list[Any] = field(default_factory=list)
    outputs: tuple[Any, ...] = ()


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) and not isinstance(value, View):
        for item in value:
            yield from leaves_of(item)
    else:
        yield value


def variables_in(value: Any) -> Iterator[Variable]:
    for leaf in leaves_of(value):
        if isinstance(leaf, View | Opaque):
            yield leaf.buffer if isinstance(leaf, View) else leaf


def lower(module: GraphModule) -> Lowered:
    lowered, values = Lowered(), dict[Node, Any]()
    on_stock = decided_by_last_bit(module.graph)
    for node in module.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = _described(node.meta.get("val", Opaque))
            lowered.inputs.append(Opaque() if values[node] is None else values[node])
        elif node.op == "get_attr":
            constant = operator.attrgetter(node.target)(module)
            values[node] = _described(constant if isinstance(constant, Tensor) else Opaque)
            lowered.constants[next(variables_in(values[node]))] = constant
        elif node.op == "output":
            lowered.outputs = tuple(args[0])
        elif node.op == "call_function":
            values[node] = _lower_call(node, args, dict(kwargs), lowered.steps, node in on_stock)
        else:
            raise Declined(f"its graph has a {node.op} node")
    return lowered


def size_of(value: int | torch.SymInt) -> Size:
    if isinstance(value, int):
        return value
    if value.node.hint is None:
        raise Declined("a size in it depends on the data")
    return size_from(value.node.expr, int(value.node.hint))


def _described(fake: Any) -> Any:
    """Gives new variables for a node's fake value."""
    if isinstance(fake, list | tuple):
        return tuple(map(_described, fake))
    if isinstance(fake, torch.SymInt) or type(fake) is int:
        return size_of(fake)
    if isinstance(fake, Tensor) and _is_plain(fake):
        return Buffer(fake.dtype, tuple(map(size_of, fake.shape)), tuple(map(size_of, fake.stride()))).whole
    return None if fake is None else Opaque()


def _is_plain(fake: Tensor) -> bool:
    is_special = fake.is_neg() or fake.is_conj() or fake.is_quantized or fake.is_nested
    return fake.device.type == "cpu" and fake.layout == torch.strided and not is_special


def _lower_call(
    node: Node, args: tuple[Any, ...], kwargs: dict[str, Any], steps: list[Any], on_stock: bool
) -> Any:
    target, fake = node.target, node.meta.get("val", Opaque)
    assert callable(target)
    if target is operator.getitem and isinstance(args[0], tuple) and not isinstance(args[0], View):
        return args[0][args[1]]
    if isinstance(fake, torch.SymInt):
        return size_of(fake)
    mutates = target._schema.is_mutable if isinstance(target, OpOverload) else not isinstance(fake, _SCALARS)
    if isinstance(target, OpOverload) and not any(
        isinstance(each, Opaque) for each in leaves_of((args, kwargs))
    ):
        if target.namespace == "aten" and target._opname in _VIEW_NAMES and target._overloadname != "dtype":
            source: Any = node.args[0]
            return _viewed(args[0], source.meta["val"], fake)
        if not on_stock and (rule := _rule_for(node, target)):
            try:
                result = _described(fake)
                if kwargs.get("pin_memory") or not all(
                    isinstance(each, View | None) for each in leaves_of(result)
                ):
                    raise Unsupported("The result is not a plain tensor.")
                if any(map(_overlaps_itself, leaves_of(result))):  # As PyTorch 2.9 traces some scatters.
                    raise Declined(f"the traced result of {target} overlaps itself")
                steps += rule(result, *_in_schema_order(target, args, kwargs))
                return result
            except Unsupported:
                pass
    result = _described(fake)
    steps.append(Call(target, args, kwargs, result, mutates))
    for variable in variables_in((args, kwargs)):
        if isinstance(variable, Buffer):
            # The call may change it, or return a view that a later one changes.
            variable.constant = variable.pieces = None
    if mutates:  # It may change the source of any piece.
        for variable in (each for step in steps for each in step.writes if isinstance(each, Buffer)):
            variable.pieces = None
    return result


def _overlaps_itself(view: View | None) -> bool:
    if view is None or 0 in view.sizes:
        return False
    return any(stride == 0 and size != 1 for size, stride in zip(view.sizes, view.strides, strict=True))


def _rule_for(node: Node, target: OpOverload) -> Rule | None:
    if target not in PLANNERS:
        return None if is_better_in_aten(node) else RULES.get(str(target))
    fakes: Any = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    launch = PLANNERS[target](*_in_schema_order(target, *fakes))
    fields = tree_map_only(torch.SymInt, size_of, launch.fields)
    return functools.partial(kernels.planned, launch._replace(fields=fields))


def _viewed(source: View, fake_source: Tensor, fake: Any) -> Any:
    if isinstance(fake, list | tuple):
        return tuple(_viewed(source, fake_source, each) for each in fake)
    offset = source.offset + size_of(fake.storage_offset()) - size_of(fake_source.storage_offset())
    return View(source.buffer, tuple(map(size_of, fake.shape)), tuple(map(size_of, fake.stride())), offset)


def _in_schema_order(target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    rest = target._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
