"""Keeps a region's graph in stock's own operators, for checks and for the gradients that a trace cannot give."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from uncliff.errors import tolerate
from uncliff.pytorch.tensors import span_of

Gradients = Sequence[Tensor | None]
RandomState = list[tuple[torch.Generator, Tensor]]
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"
_C: Any = torch._C


def copy_of(graph: GraphModule) -> GraphModule:
    """Copies a graph's nodes, without their fake tensors."""
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        node.meta = {}
    return GraphModule(graph, nodes)


class Reference:
    """Runs Dynamo's graph as stock would, and leaves its inputs as they are."""

    def __init__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> None:
        self._graph = copy_of(graph)
        self.input_count = len(example_inputs)
        self._devices = {each.device for each in example_inputs if isinstance(each, Tensor)}
        kinds = {"cpu", *(each.type for each in self._devices)}
        self._autocast = [(it, torch.get_autocast_dtype(it), torch.is_autocast_enabled(it)) for it in kinds]
        self.autocast_dtypes = {dtype for _, dtype, enabled in self._autocast if enabled}
        # Tracing finds these out.
        self.draws = False  # Random numbers.
        self.is_plain = False  # It is for inference, and only makes new tensors.
        self.written: list[int] = []  # The places of inputs.
        self.differentiable: list[int] = []  # The places of the outputs that come from the region's own node.
        self.decisive: list[int] = []  # The places of the inputs whose values the gradients depend on.
        self.copied: list[int] = []  # Those of them that a script may write to before the backward pass.

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        with contextlib.ExitStack() as modes:
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            outputs: Sequence[Any] = self._graph.forward(*inputs)
            return outputs

    def with_copies(self, inputs: Sequence[Any], further: Sequence[int] = ()) -> list[Any]:
        """Returns the inputs, with copies of those that the graph writes to, and of any further ones."""
        copies = list(inputs)
        for place in {*self.written, *further}:
            copies[place] = copies[place].clone()
        return copies

    def writes_to_shared_memory(self, inputs: Sequence[Any]) -> bool:
        """Tells whether an input that the graph writes to overlaps another, which would not see the write."""
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        storages = [*map(_C._storage_address, tensors)]
        for written in (inputs[place] for place in self.written):
            if storages.count(storage := _C._storage_address(written)) > 1:
                sharing = (each for each, its in zip(tensors, storages, strict=True) if its == storage)
                first, last = _addresses(written)
                if sum(first <= end and start <= last for start, end in map(_addresses, sharing)) > 1:
                    return True
        return False

    def random_state(self) -> RandomState:
        if not self.draws:
            return []
        generators = [torch.default_generator]
        for device in self._devices - {torch.device("cpu")}:
            module = torch.get_device_module(device)
            cards = getattr(module, "default_generators", None)
            generators.append(cards[device.index] if cards else module._get_default_mps_generator())
        return [(each, each.get_state()) for each in generators]

    @contextlib.contextmanager
    def drawing_from(self, state: RandomState) -> Iterator[None]:
        now = self.random_state()
        restore(state)
        try:
            yield
        finally:
            restore(now)


def _addresses(tensor: Tensor) -> tuple[int, int]:
    """Gives the addresses of a tensor's first and last bytes."""
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.itemsize - 1


def restore(state: RandomState) -> None:
    for generator, values in state:
        generator.set_state(values)


def with_stocks_layouts(
    compiled: Callable[..., Any], reference: Reference, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Copies each result that a trace lays out otherwise than stock.

    PyTorch's fake tensors can be wrong about channels-last, as they are after a view with a batch of one,
    and Inductor drops a concatenation with an empty tensor.
    """
    inputs = [each.node.hint if isinstance(each, torch.SymInt) else each for each in example_inputs]
    orders: dict[int, tuple[int, ...]] = {}
    if not reference.draws and any(isinstance(each, Tensor) and each.dim() > 2 for each in inputs):
        with tolerate(Exception):  # The call itself will fail.
            for place, pair in enumerate(zip(compiled(*inputs), reference(*inputs), strict=True)):
                if isinstance(stock := pair[1], Tensor) and strides_of(pair[0]) != strides_of(stock):
                    orders[place] = stock.dim_order()

    def run(*given: Any) -> Any:
        outputs = list(compiled(*given))
        for place, order in orders.items():
            ours = outputs[place]
            target = torch.empty_permuted(ours.shape, order, dtype=ours.dtype, device=ours.device)
            outputs[place] = target.copy_(ours)
        return outputs

    return run if orders else compiled


def strides_of(tensor: Tensor) -> list[int]:
    """Gives the strides that matter: those of axes with more than one element."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1] if tensor.numel() else []


def with_every_gradient(compiled: Callable[..., Any], reference: Reference) -> Callable[..., Any]:
    """Adds what AOTAutograd lacks: gradients of gradients, sparse ones, and None for an input that no used
    output reads.

    In those cases the forward pass is repeated on stock, whose gradients replace the region's.
    """

    def run(*given: Any) -> Any:
        inputs, state = reference.with_copies(given, reference.copied), reference.random_state()
        outputs = compiled(*given)
        node = outputs[reference.differentiable[0]].grad_fn
        numbers = {place: outputs[place].output_nr for place in reference.differentiable}
        node.repeat = repeat = _Repeat(reference, inputs, state, numbers)
        node.register_hook(repeat.after_backward)
        if not hasattr(node._forward_cls, "takes_sparse"):
            _take_sparse_gradients(node._forward_cls)
        return outputs

    return run


class _Repeat:
    """Holds what it takes to repeat one call on stock."""

    def __init__(
        self, reference: Reference, inputs: list[Any], state: RandomState, numbers: dict[int, int]
    ) -> None:
        self._reference, self._inputs, self._state, self._numbers = reference, inputs, state, numbers
        self._places = [place for place, each in enumerate(inputs) if getattr(each, "requires_grad", False)]
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        decisive = (self._inputs[place] for place in self._reference.decisive)
        return [each._version for each in decisive if not each.is_inference()]

    def is_stale(self) -> bool:
        """Tells whether the script has written to an input that the gradients depend on."""
        return self._versions != self._versions_now()

    def after_backward(self, gradients: Gradients, incoming: Gradients) -> Gradients | None:
        """Takes the region's gradient of each tensor among the inputs, and gives any that replace them."""
        replaced = None
        if torch.is_grad_enabled() or any(incoming[number] is None for number in self._numbers.values()):
            if (is_stale := self.is_stale()) and torch.is_grad_enabled():
                raise RuntimeError(_MODIFIED)
            pairs = zip(self._inputs, self.gradients(incoming), strict=True)
            found = [gradient for each, gradient in pairs if isinstance(each, Tensor)]
            # If it is stale, the repeated pass only tells which gradients are None.
            replaced = tuple(
                None if own is None or its is None else own if is_stale or own.layout != its.layout else its
                for own, its in zip(gradients, found, strict=True)
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._inputs.clear()
        return replaced

    def gradients(self, incoming: Gradients) -> Gradients:
        """Gives stock's gradient of each input."""
        reference, places = self._reference, self._places
        used = {place: it for place, number in self._numbers.items() if (it := incoming[number]) is not None}
        if not used:
            return [None] * len(self._inputs)
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad(), reference.drawing_from(self._state):
            inputs = reference.with_copies(self._inputs)
            for place in places:  # One input may have been computed from another, which must not count twice.
                given = inputs[place]  # The script may have frozen it since.
                inputs[place] = (
                    given.view_as(given) if given.requires_grad else given.detach().requires_grad_()
                )
            outputs = reference(*inputs)
        found = torch.autograd.grad(
            [outputs[place] for place in used],
            [inputs[place] for place in places],
            list(used.values()),
            create_graph=creates_graph,
            allow_unused=True,
        )
        return [*map(dict(zip(places, found, strict=True)).get, range(len(inputs)))]


def _take_sparse_gradients(function: Any) -> None:
    """Wraps the backward pass of one trace's autograd function. No hook may change a gradient's layout."""
    traced, is_boxed = function.backward, getattr(function, "boxed_grads_call", False)

    def backward(node: Any, *arguments: Any) -> Any:
        incoming = arguments[0] if is_boxed else arguments
        if all(each is None or each.layout == torch.strided for each in incoming):
            return traced(node, *arguments)
        dense = [each if each is None else each.to_dense() for each in incoming]
        own = traced(node, dense) if is_boxed else traced(node, *dense)  # It checks and frees what was saved.
        return own if node.repeat.is_stale() else tuple(node.repeat.gradients(incoming))

    function.backward, function.takes_sparse = staticmethod(backward), True
