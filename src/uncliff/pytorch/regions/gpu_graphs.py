"""Builds the `graph` strategy's graphs as HIP or CUDA graphs, which launch all of a call's kernels at once.

A recording reads and writes fixed addresses. So there is one for each set of weights and sizes, the other inputs
are copied in, and the results are copied out, where the next replay cannot change them. Where a size keeps
changing, as a key-value cache's does, the pieces between the operators that depend on it are recorded instead.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.devices.gpus import GpuRuntime, gpu_of, is_capturing
from uncliff.pytorch.devices.library_flags import allows_tf32
from uncliff.pytorch.hooks.schema import arguments_by_name
from uncliff.pytorch.regions.strategy import Boxed, Declined, build_eager
from uncliff.pytorch.tensors import span_of
from uncliff.system.threads import is_only_script_thread

_MOST_RECORDINGS = 256
_MOST_MEMORY = 0.25  # Of what is free, for the inputs and results that all of a GPU's recordings keep.
_MOST_WAITING = 4096
_MAY_HOLD_SYMBOLS = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_FEWEST_KERNELS = 4  # Of a piece. Its copies in and out are launches too.


def build(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    values = (node.meta.get("val") for node in graph.graph.nodes)
    devices = {str(each.device) for each in values if isinstance(each, Tensor)}
    gpu = gpu_of(min(devices)) if len(devices) == 1 else None
    if gpu is None or not gpu.has_graphs:  # A replay would skip work on the host, and misread its tensors.
        raise Declined("its tensors are not all on one GPU that has graphs")
    for node in graph.graph.nodes:
        # A recorded pass keeps the seed on the GPU and another on the host, so the two could not be mixed.
        if _argument(node, "dropout_p"):
            raise Declined("its attention has dropout")
        if _argument(node, "storage_offset") is not None:  # An input's copy lies at another.
            raise Declined("it reads memory at a fixed offset")
    return _WholeOrPieces(gpu, graph, _Recordings(gpu, build_eager(graph, example_inputs)))


def _argument(node: Node, name: str) -> Any:
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    return arguments_by_name(node.target, node.args, node.kwargs).get(name)


class _WholeOrPieces:
    """Runs the whole graph's recordings, until a size changes on which little of the graph depends."""

    def __init__(self, gpu: GpuRuntime, graph: GraphModule, whole: Boxed) -> None:
        self._gpu, self._graph, self._run = gpu, graph, whole
        inputs = (node for node in graph.graph.nodes if node.op == "placeholder")
        self._symbols = {
            place: _symbols_of(node)
            for place, node in enumerate(inputs)
            if isinstance(node.meta.get("val"), torch.SymInt)
        }
        self._constant: dict[int, int] | None = None  # The sizes that have not changed, by their place.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if (constant := self._constant) is None:
            self._constant = {place: inputs[place] for place in self._symbols}
        elif any(inputs[place] != size for place, size in constant.items()):
            self._constant = constant = {
                place: size for place, size in constant.items() if inputs[place] == size
            }
            changing = {it for place, own in self._symbols.items() if place not in constant for it in own}
            self._run = _in_pieces(self._gpu, self._graph, changing) or self._run
        return self._run(inputs)


def _in_pieces(gpu: GpuRuntime, whole: GraphModule, changing: set[Any]) -> Boxed | None:
    """Records each run of operators that the changing sizes do not touch. Gives None if those are too few."""
    graph = Graph()
    graph.output(graph.graph_copy(whole.graph, {}))
    pieces: dict[Node, int] = {}  # The odd ones are touched.
    kernels, number = Counter[int](), 0
    for node in (each for each in graph.nodes if each.op == "call_function"):
        if node.target is operator.getitem and node.args[0] in pieces:
            pieces[node] = pieces[node.args[0]]
            continue
        touched = any(changing & _symbols_of(each) for each in (node, *node.all_input_nodes))
        pieces[node] = number = number + (number % 2 != touched)
        is_view = getattr(node.target, "is_view", False)
        kernels[number] += isinstance(node.meta.get("val"), Tensor | tuple) and not is_view
    recorded = [each for each, count in kernels.items() if each % 2 == 0 and count >= _FEWEST_KERNELS]
    if 2 * sum(kernels[each] for each in recorded) < kernels.total():
        return None
    module = GraphModule(whole, graph)
    split = split_module(module, module, lambda node: pieces.get(node, 0), keep_original_order=True)
    for name in (f"submod_{each}" for each in recorded):
        piece = getattr(split, name)
        delattr(split, name)
        setattr(split, name, _recorded(gpu, piece))
    return build_eager(split, ())


def _recorded(gpu: GpuRuntime, piece: GraphModule) -> Callable[..., Any]:
    is_single = isinstance(piece.graph.output_node().args[0], Node)
    forward = piece.forward
    recordings = _Recordings(gpu, lambda inputs: [forward(*inputs)] if is_single else forward(*inputs) or ())
    return lambda *inputs: recordings(list(inputs))[0] if is_single else recordings(list(inputs))


def _symbols_of(node: Node) -> set[Any]:
    values = tree_leaves(node.meta.get("val"))
    return {it for each in values if isinstance(each, _MAY_HOLD_SYMBOLS) for it in free_symbols(each)}


class _Shared:
    """Holds all of one GPU's recordings. They share memory, so one must copy its results out before the next runs."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.recordings = weakref.WeakSet[_Recording]()


_shared = defaultdict[str, _Shared](_Shared)


class _Recordings:
    """Records a call the second time that it comes. The first lets the libraries search and compile."""

    def __init__(self, gpu: GpuRuntime, eager: Boxed) -> None:
        self._gpu, self._eager = gpu, eager
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self._room = _MOST_RECORDINGS
        self._shared = _shared[gpu.device]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if is_capturing() or not self._shared.lock.acquire(blocking=False):
            return self._eager(inputs)
        try:
            modes = (torch.is_inference_mode_enabled(), allows_tf32(convolution=False))
            key = (_stream_of(self._gpu), *modes, *map(_key_of, inputs))
            recording = self._recordings.get(key) or self._record(key, inputs)
            return recording.replay(inputs) if recording else self._eager(inputs)
        finally:
            self._shared.lock.release()

    def _record(self, key: Hashable, inputs: list[Any]) -> _Recording | None:
        # During a capture, PyTorch refuses another thread's random numbers.
        if key not in self._seen or not self._room or not is_only_script_thread():
            if len(self._seen) >= _MOST_WAITING:
                self._seen.clear()
            self._seen.add(key)
            return None
        if sum(each.held_bytes for each in self._shared.recordings) > _MOST_MEMORY * self._gpu.free_bytes():
            self._room = 0
            return None
        try:
            self._recordings[key] = recording = _Recording(self._gpu, self._eager, inputs)
            self._shared.recordings.add(recording)
            self._room -= 1
        except RuntimeError as error:  # It waits for the device, or memory ran out.
            raise_if_interruption(error)
            self._room = 0
        return self._recordings.get(key)


class _Recording:
    def __init__(self, gpu: GpuRuntime, eager: Boxed, inputs: list[Any]) -> None:
        self._copied = [
            place for place, it in enumerate(inputs) if isinstance(it, Tensor) and not _is_weight(it)
        ]
        self._inputs = list(inputs)
        for place in self._copied:
            self._inputs[place] = inputs[place].new_empty_strided(inputs[place].shape, inputs[place].stride())
        self._copy_in(inputs)
        self._outputs, self._replay = gpu.capture(lambda: eager(list(self._inputs)))
        self._weights = {
            _storage_of(each) for each in inputs if isinstance(each, Tensor) and _is_weight(each)
        }
        kept = (each for each in (*self._inputs, *self._outputs) if isinstance(each, Tensor))
        sizes = {_storage_of(each): each.untyped_storage().nbytes() for each in kept}
        self.held_bytes = sum(size for storage, size in sizes.items() if storage not in self._weights)

    def _copy_in(self, inputs: list[Any]) -> None:
        for place in self._copied:
            _flat(self._inputs[place]).copy_(_flat(inputs[place]))

    def replay(self, inputs: list[Any]) -> list[Any]:
        self._copy_in(inputs)
        self._replay()
        copies: dict[int, Tensor] = {}  # Results that share memory go on sharing it.

        def copied(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if (storage := _storage_of(value)) in self._weights:
                return value.detach()
            if storage not in copies:
                length = value.untyped_storage().nbytes() // value.element_size()
                copies[storage] = value.as_strided((length,), (1,), 0).clone()
            place = (value.storage_offset(), value.shape, value.stride())
            return value.new_empty(0).set_(copies[storage].untyped_storage(), *place)

        return [copied(each) for each in self._outputs]


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def _key_of(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    return _is_weight(value) and value.data_ptr(), value.shape, value.stride(), value.is_cpu


def _stream_of(gpu: GpuRuntime) -> Hashable:
    """Names the current stream. Replays on two streams could overlap, so they share no recording."""
    return gpu.device != "cpu" and torch.cuda.current_stream(gpu.device).cuda_stream


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flat(tensor: Tensor) -> Tensor:
    """Views all the memory from a tensor's first element to its last, since an expanded one cannot be written."""
    return tensor.as_strided((span_of(tensor) if tensor.numel() else 0,), (1,))
