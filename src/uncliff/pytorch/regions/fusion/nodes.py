"""Reads and replaces the nodes of Dynamo's graph, in which one operation has many spellings."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from uncliff.pytorch.candidates.support.limits import computes_in
from uncliff.pytorch.kernels.cpu.fused.definition import DTYPES
from uncliff.pytorch.tensors import dtype_name

_SYNONYMS = {
    "add": "iadd",
    "sub": "isub subtract",
    "mul": "imul multiply",
    "div": "truediv itruediv true_divide divide",
    "pow": "ipow",
    "matmul": "bmm mm",
    "to": "type type_as float half bfloat16",
    "reshape": "view flatten unflatten view_as reshape_as",
    "transpose": "swapaxes swapdims",
}
_NAMES = {each: usual for usual, others in _SYNONYMS.items() for each in others.split()}
_IN_PLACE = {getattr(operator, f"i{each}") for each in ("add", "sub", "mul", "truediv", "pow", "and", "or")}
_CHANGES_SHAPE = re.compile(
    r"(t|transpose|swap\w+|(un)?squeeze|resize(_as)?|set|as_strided|detach|requires_grad)_"
)
_HIDDEN_WRITERS = {
    "setitem",
    "batch_norm",
    "instance_norm",
    "embedding",
    "embedding_bag",
    "autograd_function_apply",
}
_CONVERSIONS = {"to", "contiguous", "cpu", "long", "int", "bool"}  # They may return their source.
_QUERIES = {"size", "dim", "numel", "stride", "shape", "dtype", "device", "sym_size", "_log_api_usage_once"}
_shares_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Mismatch(Exception):
    """Says that the nodes are not what a rewrite looks for."""


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


def rewrite_each(graph: Graph, rewrite: Callable[[Node], None]) -> None:
    """Offers every node to a rewrite, which changes nothing before it has ruled out a mismatch."""
    for node in list(graph.nodes):
        if node.op.startswith("call") and not node._erased:
            try:
                rewrite(node)
            except Mismatch:
                continue


def value(node: Any) -> Any:
    """Gives the fake tensor or the number that an argument stands for."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def tensor(node: Any, dtypes: Collection[torch.dtype] = DTYPES) -> Tensor:
    """Gives an argument's fake tensor, which must be a plain one on the CPU that is known not to be empty."""
    from torch._subclasses import FakeTensor

    found = value(node)
    require(isinstance(node, Node) and type(found) is FakeTensor and found.device.type == "cpu")
    require(found.layout == torch.strided and found.dtype in dtypes and not found.is_neg())
    require(all(hint(size) > 0 for size in found.shape))
    return found  # type: ignore[no-any-return]


def hint(size: Any) -> int:
    """Gives a size as it was in the traced call, without making the trace depend on it. 0 is for unknown."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Tells whether sizes are equal in every call that the trace serves."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def fix_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Tells whether sizes are equal in the traced call, and if so limits the trace to calls where they are."""
    pairs = list(zip(first, second, strict=False))
    return (
        len(first) == len(second)
        and all(hint(a) == hint(b) for a, b in pairs)
        and all(a == b for a, b in pairs)
    )


def is_row_major(found: Tensor) -> bool:
    strides = [
        hint(stride) for size, stride in zip(found.shape, found.stride(), strict=True) if hint(size) > 1
    ]
    return strides == sorted(strides, reverse=True)


def order_of(found: Tensor) -> list[int]:
    """Gives the axes from outermost to innermost."""
    return sorted(
        range(found.dim()), key=lambda axis: (-hint(found.stride(axis)), hint(found.shape[axis]) == 1)
    )


def stock_has_faster_arithmetic(dtype: torch.dtype) -> bool:
    """Tells whether the processor multiplies in a half precision, which our fused kernels widen."""
    return dtype != torch.float32 and computes_in(dtype_name(dtype), "cpu")


def number(node: Any) -> float | None:
    """Gives the constant that an argument is, or None."""
    found = value(node)
    if isinstance(found, Tensor) and found.dim() == 0 and name(node) in ("full", "tensor", "scalar_tensor"):
        given = argument(node, 1, "fill_value") if name(node) == "full" else argument(node, 0, "data")
        constant = number(given) if found.is_floating_point() and not found.requires_grad else None
        return constant and _rounded(constant, found.dtype)
    if isinstance(found, torch.SymInt | torch.SymFloat):
        return float(found.node.expr) if found.node.expr.is_number else None
    return float(found) if isinstance(found, int | float) else None


def _rounded(constant: float, dtype: torch.dtype) -> float:
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.tensor(constant, dtype=dtype, device="cpu").item()


def _spelling(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, str):
        return node.target
    if node.target is getattr:
        return str(node.args[1])
    module = getattr(node.target, "__module__", None) or ""
    is_known = module.partition(".")[0] in ("torch", "_operator", "math", "builtins")
    return node.target.__name__ if is_known and not module.startswith("torch._ops") else ""


def name(node: Any) -> str:
    """Gives one name to the function, the method, the operator and the form that works in place."""
    spelling = _spelling(node).removesuffix("_")
    return _NAMES.get(spelling, spelling)


def argument(node: Node, place: int, *keywords: str, default: Any = None) -> Any:
    if place < len(node.args):
        return node.args[place]
    return next((node.kwargs[each] for each in keywords if each in node.kwargs), default)


def source(node: Node) -> Any:
    return argument(node, 0, "input")


def operands(node: Node) -> tuple[Any, Any]:
    """Gives both sides of plain arithmetic, with no `alpha`, `rounding_mode` or `out`."""
    require(len(node.args) == 2 and not node.kwargs)
    return node.args[0], node.args[1]


def axis_of(node: Node, place: int) -> int:
    """Gives the one axis that a `dim` argument names, counted from the first."""
    given = argument(node, place, "dim", "axis")
    given = given[0] if isinstance(given, tuple | list) and len(given) == 1 else given
    require(isinstance(given, int) and value(source(node)).dim())
    return given % value(source(node)).dim()  # type: ignore[no-any-return]


def permutation(node: Any) -> list[int] | None:
    """Gives the source's axis for each of a node's, if the node only reorders them."""
    if name(node) not in ("transpose", "permute", "mT", "T", "t") or node.kwargs:
        return None
    axes, given = list(range(value(node).dim())), node.args[1:]
    if name(node) in ("T", "t"):
        return axes[::-1]
    if name(node) == "permute":
        given = given[0] if isinstance(given[0], tuple | list) else given
        return [axes[each] for each in given] if all(isinstance(each, int) for each in given) else None
    first, second = (-2, -1) if name(node) == "mT" else given
    require(isinstance(first, int) and isinstance(second, int))
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def dropout_rate(node: Node) -> float:
    rate = number(argument(node, 1, "p", default=0.5))
    require(rate is not None and 0 <= rate < 1)
    return rate if rate and argument(node, 2, "training", "train", default=True) else 0.0


def keeps_values(node: Any) -> bool:
    """Tells whether a node gives its source's values, to rounding, in the same shape."""
    if name(node) not in ("to", "contiguous", "clone", "reshape", "dropout"):
        return False
    result, given = value(node), value(source(node))
    if not all(isinstance(each, Tensor) and each.dtype in DTYPES and each.is_cpu for each in (result, given)):
        return False
    if _spelling(node) == "view" and result.dtype != given.dtype:
        return False
    return equal(result.shape, given.shape) and (name(node) != "dropout" or not dropout_rate(node))


def without_casts(node: Any) -> Any:
    while keeps_values(node):
        node = source(node)
    return node


def without_widening(node: Any) -> Any:
    """Looks through the nodes that keep values exactly."""
    while keeps_values(node) and value(node).dtype in (torch.float32, value(source(node)).dtype):
        node = source(node)
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_borrowed(node: Node) -> bool:
    """Tells whether a tensor lies in the memory of one of the graph's inputs."""
    given = map(value, node.graph.find_nodes(op="placeholder"))
    return any(isinstance(each, Tensor) and _shares_memory(each, value(node)) for each in given)


def is_handed_out(node: Node) -> bool:
    """Tells whether a tensor may reach the graph's outputs with no copy, in whatever layout it is given."""

    def may_be_view(user: Node) -> bool:
        made, given = value(user), value(node)
        if not isinstance(made, Tensor) or not isinstance(given, Tensor):
            return isinstance(made, tuple | list) or name(user) == "getitem"
        return name(user) in ("contiguous", "reshape") or _shares_memory(made, given)

    return any(user.op == "output" or (may_be_view(user) and is_handed_out(user)) for user in node.users)


def _writes_in_place(node: Node) -> bool:
    """Tells whether a node returns its own source, with other values."""
    given = value(source(node)) if node.op.startswith("call") else None
    if not isinstance(given, Tensor) or value(node) is not given:
        return False
    return _is_spelled_in_place(node) or not (name(node) in _CONVERSIONS or keeps_values(node))


def _is_spelled_in_place(node: Node) -> bool:
    spelling = _spelling(node)
    return node.target in _IN_PLACE or (spelling.endswith("_") and spelling not in ("and_", "or_"))


def _may_have_effects(node: Node) -> bool:
    """Tells whether a node may write to a tensor, or switch a mode such as autocast."""
    spelling = _spelling(node)
    if not node.op.startswith("call") or spelling in _QUERIES or isinstance(value(node), _SYMBOLIC):
        return False
    if not spelling or spelling in _HIDDEN_WRITERS or value(node) is None or "out" in node.kwargs:
        return not node.meta.get("fused")
    return _is_spelled_in_place(node) or _writes_in_place(node)


def prepare(graph: Graph) -> bool:
    """Makes each use of a changed tensor follow the node that changed it, and drops unused sizes and results.

    Returns False if a tensor changes its shape in place, since the fake tensors then mislead.
    """
    if any(_CHANGES_SHAPE.fullmatch(_spelling(node)) for node in graph.nodes):
        return False
    for node in reversed(graph.nodes):
        is_query = _spelling(node) in _QUERIES or (
            name(node) == "getitem" and _spelling(node.args[0]) in _QUERIES
        )
        is_unused_result = name(node) == "getitem" and isinstance(value(node.args[0]), tuple)
        if (is_query or is_unused_result) and not node.users:
            graph.erase_node(node)
    for node in graph.nodes:
        if _writes_in_place(node) and (changed := source(node)).op != "placeholder":
            for user in [each for each in changed.users if each > node]:
                user.replace_input_with(changed, node)
    return True


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(arguments, found.append)
    return found


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _made_from(root: Node, inputs: Collection[Node]) -> list[Node]:
    """Gives the nodes on the paths from the inputs to the root, in the graph's order and without the inputs."""
    ancestors, waiting, earliest = set(), [root], min(inputs)
    while waiting:
        node = waiting.pop()
        if node not in ancestors and node > earliest:
            ancestors.add(node)
            waiting += node.all_input_nodes if node not in inputs else ()
    found: list[Node] = []
    for node in sorted(ancestors.difference(inputs)):
        if (
            not isinstance(value(node), _SYMBOLIC)
            and _spelling(node) not in _QUERIES
            and any(each in inputs or each in found for each in node.all_input_nodes)
        ):
            found.append(node)
    return found


def replace(root: Node, absorbed: Iterable[Node], function: Callable[..., Tensor], *arguments: Any) -> Node:
    """Puts a call of a function, which AOTAutograd will trace, in the place of the root.

    The `absorbed` nodes, with all between them and the root, must have no other use.
    """
    inputs, absorbed = set(_nodes_in(arguments)), set(absorbed) - {root}
    inner = _made_from(root, inputs)
    private = {root, *absorbed}.union(*(_made_from(root, [each]) for each in absorbed))
    require(
        private.isdisjoint(inputs)
        and all(user in private for node in private - {root} for user in node.users)
    )
    # The inputs are now read later, and what was written in place is not written.
    require(not any(_may_have_effects(node) for node in between(inner[0].prev, root) if node not in private))
    storages = {id(value(each).untyped_storage()) for each in inputs if isinstance(value(each), Tensor)}
    for node in filter(_may_have_effects, private):
        require(source(node) in private and id(value(node).untyped_storage()) not in storages)

    with root.graph.inserting_before(root):
        fused = root.graph.call_function(function, arguments)
    fused.meta = {**root.meta, "fused": True}
    root.replace_all_uses_with(fused)
    for node in sorted({*inner, *private}, reverse=True):
        if not node.users:
            root.graph.erase_node(node)
    return fused
