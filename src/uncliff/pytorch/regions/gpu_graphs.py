"""Builds the `graph` strategy's graphs as HIP or CUDA graphs, which launch all of a call's kernels at once.

A recording reads and writes fixed addresses. So there is one for each set of weights and sizes, the other inputs
are copied in, and the results are copied out, where the next replay cannot change them.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.devices.gpus import GpuRuntime, gpu_of, is_capturing
from uncliff.pytorch.regions.strategy import Boxed, Declined, build_eager

_MOST_RECORDINGS = 256  # Each keeps the memory of its call.
_MOST_WAITING = 4096


def build(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    values = (node.meta.get("val") for node in graph.graph.nodes)
    devices = {str(each.device) for each in values if isinstance(each, Tensor)}
    gpu = gpu_of(min(devices)) if len(devices) == 1 else None
    if gpu is None or not gpu.has_graphs:  # A replay would skip work on the host, and misread its tensors.
        raise Declined("its tensors are not all on one GPU that has graphs")
    return _Recordings(gpu, build_eager(graph, example_inputs))


class _Recordings:
    """Records a call the second time that it comes. The first lets the libraries search and compile."""

    def __init__(self, gpu: GpuRuntime, eager: Boxed) -> None:
        self._gpu, self._eager = gpu, eager
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self._room = _MOST_RECORDINGS
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if is_capturing() or not self._lock.acquire(blocking=False):
            return self._eager(inputs)
        try:
            key = (_stream_of(inputs), torch.is_inference_mode_enabled(), *map(_key_of, inputs))
            recording = self._recordings.get(key) or self._record(key, inputs)
            return recording.replay(inputs) if recording else self._eager(inputs)
        finally:
            self._lock.release()

    def _record(self, key: Hashable, inputs: list[Any]) -> _Recording | None:
        if key not in self._seen or not self._room:
            if len(self._seen) >= _MOST_WAITING:
                self._seen.clear()
            self._seen.add(key)
            return None
        try:
            self._recordings[key] = _Recording(self._gpu, self._eager, inputs)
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
        self._outputs, self._replay = gpu.capture(lambda: eager(list(self._inputs)))
        self._weights = {
            _storage_of(each) for each in inputs if isinstance(each, Tensor) and _is_weight(each)
        }

    def replay(self, inputs: list[Any]) -> list[Any]:
        for place in self._copied:
            _span(self._inputs[place]).copy_(_span(inputs[place]))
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
    return _is_weight(value) and value.data_ptr(), value.shape, value.stride()


def _stream_of(inputs: list[Any]) -> Hashable:
    """Names the current stream. Replays on two streams could overlap, so they share no recording."""
    device = next(each.device for each in inputs if isinstance(each, Tensor))
    return device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _span(tensor: Tensor) -> Tensor:
    """Views all the memory from a tensor's first element to its last, since an expanded one cannot be written."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))
