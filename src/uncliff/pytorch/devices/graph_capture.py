"""Captures HIP and CUDA graphs, and leaves the process sound where a capture fails."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from uncliff.errors import tolerate

_Result = TypeVar("_Result")


def capture(device: str, call: Callable[[], _Result]) -> tuple[_Result, Callable[[], None]]:
    with torch.cuda.device(device):
        key = (device, torch.cuda.current_stream().cuda_stream)
        graphs = _by_stream[key] = _by_stream.get(key) or _Graphs(device)
        return graphs.add(call)


class _Graphs:
    """Holds the graphs that one stream replays. They never overlap, so they share their memory.

    They end together, since the end of one may free the BLAS workspace that all of them use.
    """

    def __init__(self, device: str) -> None:
        self._device, self._side, self._pool = device, torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def add(self, call: Callable[[], _Result]) -> tuple[_Result, Callable[[], None]]:
        own = torch.cuda.current_stream()
        self._side.wait_stream(own)
        try:
            with torch.cuda.stream(self._side), _without_collection():
                self._warm_up(call)
                result = self._record(call)
        finally:
            own.wait_stream(self._side)
        place = len(self._graphs) - 1
        return result, lambda: self._graphs[place].replay()

    def _warm_up(self, call: Callable[[], object]) -> None:
        """Runs the call on the capture's stream. hipBLASLt ends the process if it first meets one in a capture."""
        state = torch.cuda.get_rng_state(self._device)
        try:
            call()
        finally:
            torch.cuda.set_rng_state(state, self._device)

    def _record(self, call: Callable[[], _Result]) -> _Result:
        graph = self._begin()
        try:
            return call()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._recover()
                raise

    def _begin(self) -> torch.cuda.CUDAGraph:
        # The first capture makes tensors for the random generator, to which every later one writes.
        with torch.inference_mode(False):
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        return graph

    def _recover(self) -> None:
        """Tells the allocator and the random generator that a failed capture is over. Older PyTorch does not."""
        runtime: Any = torch._C
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with tolerate(AttributeError, RuntimeError):
                getattr(runtime, name)(torch.cuda.current_device(), self._pool)
        with tolerate(RuntimeError):
            graph = self._begin()
            try:
                torch.zeros(1, device=self._device)  # An empty graph gives a warning.
            finally:
                graph.capture_end()


_by_stream: weakref.WeakValueDictionary[tuple[str, int], _Graphs] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Keeps an old graph from being collected. On ROCm its end waits for the device, which a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
