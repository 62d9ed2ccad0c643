"""The card's queue, memory, timer, profiler and graphs, behind `torch.cuda`'s names."""

import contextlib
import dataclasses
import functools
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

from tests.pytorch.gpu.card.clock import Clock, shared_numbers
from uncliff.inprocess import user_code
from uncliff.operators.problem import Problem
from uncliff.pytorch.devices import gpus
from uncliff.pytorch.devices.kernel_recording import RecordedLaunch
from uncliff.pytorch.racing import operands

SCALE = 2**12
GB = 2**30 // SCALE
_SHORTEST_KERNEL_SECONDS = 2e-6
_CONTEXT_BYTES = GB // 2  # What each process takes of the card before any tensor.
_MOST_PROCESSES = 64
_FOLDER = str(Path(__file__).parent)
# uncliff's own amounts of a GPU's memory, which shrink with the card's.
_BYTE_CONSTANTS = (
    "uncliff.pytorch.devices.gpus._LARGEST_CACHE_BYTES",
    "uncliff.pytorch.racing.limits.GPU_COPY_BYTES",
    "uncliff.pytorch.policies.auto_races._GPU_RUNTIME_BYTES",
    "uncliff.pytorch.candidates.support.limits.WORKSPACE_BYTES",
    "uncliff.race.reach._MOST_HELD_BYTES",
    "uncliff.run.proof.turns._SMALL_GPU_BYTES",
)


@dataclasses.dataclass
class Cliff:
    """A layer for which MIOpen has only its naive kernel. `seconds` are each pass's, at `flops`."""

    weight: tuple
    flops: int
    seconds: dict


@dataclasses.dataclass
class Model:
    """Describes a card and its libraries. The defaults are a sound RX 7900 XTX's."""

    name: str = "Simulated Radeon"
    architecture: str = "gfx1100"
    compute_units: int = 48
    flops_per_second: float = 61e12
    bytes_per_second: float = 960e9
    memory_bytes: int = 24 * GB
    launch_seconds: float = 12e-6  # Of the host's time, with Python's.
    wait_seconds: float = 30e-6  # To learn that the card has finished.
    cliffs: tuple = ()
    search_seconds: float = 0.05  # For each pass of a convolution at a new shape.
    cut_off_search_seconds: float | None = None  # With MIOPEN_SEARCH_CUTOFF, on a release that has it.
    guess_seconds: float | None = None  # With no search, the kernel that MIOpen guesses is still compiled.
    guess_slowdown: float = 1.0
    norm_search_seconds: float = 0.0
    own_slowdown: float = 2.4  # Of PyTorch's own convolution, against a sound kernel of MIOpen's.
    own_norm_slowdown: float = 1.2
    event_milliseconds: float | None = None  # What a timer that has failed reads.
    profiler: str = "works"  # Or "hangs", or "absent".


class Card:
    current = None

    def __init__(self, model):
        self.model, self.clock = model, Clock()
        self._processes = shared_numbers(2 * _MOST_PROCESSES)  # Each one's id, and the bytes that it holds.
        self.start_process()

    def start_process(self):
        self.busy_until, self.waits, self.launches = 0.0, 0, 0
        self.allocated = self.peak = 0
        self.graph = self.profile = self._slot = None
        self.searched, self._storages = set(), set()
        self.on_host = self.generator_captures = False
        self.stream, self.blas_streams = _Stream(), set()

    def launch(self, seconds=0.0, name="elementwise_kernel"):
        """Queues a kernel, for which the host does not wait."""
        self.launches += 1
        self.clock.advance(self.model.launch_seconds)
        self.queue(seconds, name)

    def queue(self, seconds, name):
        start = max(self.busy_until, self.clock.now)
        self.busy_until = start + max(seconds, _SHORTEST_KERNEL_SECONDS)
        if self.profile is not None:
            self.profile.append(RecordedLaunch(start, self.busy_until, name))

    def wait(self, until=None):
        if self.graph is not None:
            self.graph.append(None)  # The capture is spoilt.
            raise RuntimeError("HIP error: operation not permitted when stream is capturing")
        if (seconds := (self.busy_until if until is None else until) - self.clock.now) > 0:
            self.waits += 1
            self.clock.advance(seconds + self.model.wait_seconds)

    @contextlib.contextmanager
    def host(self):
        """Keeps the block's operators off the card."""
        before, self.on_host = self.on_host, True
        try:
            yield
        finally:
            self.on_host = before

    @contextlib.contextmanager
    def capturing(self):
        self.blas_streams.add(self.stream)  # As a script's warm-up would.
        self.graph = graph = []
        try:
            yield graph
        finally:
            self.graph = None

    def free_bytes(self):
        others = sum(held for slot, held in self._living() if slot != self._slot)
        return max(0, int(self.model.memory_bytes - others - _CONTEXT_BYTES - self.allocated))

    def allocate(self, size_bytes):
        """Takes memory, or gives it back. A script calls it for weights that it need not make."""
        nearly_full = sum(self._processes[1::2]) + size_bytes + _CONTEXT_BYTES > self.model.memory_bytes
        if size_bytes > 0 and nearly_full and size_bytes > self.free_bytes():
            raise torch.cuda.OutOfMemoryError(f"HIP out of memory. Tried to allocate {size_bytes} bytes.")
        if self._slot is None:
            self._slot = min({*range(0, len(self._processes), 2)} - {slot for slot, _ in self._living()})
            self._processes[self._slot] = os.getpid()
        self.allocated += size_bytes
        self.peak = max(self.peak, self.allocated)
        self._processes[self._slot + 1] = _CONTEXT_BYTES + self.allocated

    def hold(self, tensor):
        """Counts a tensor's memory for as long as it lives."""
        storage, known = tensor.untyped_storage(), self._storages
        if (key := storage._cdata) not in known:
            self.allocate(size_bytes := storage.nbytes())
            known.add(key)

            def release():
                known.discard(key)
                if known is self._storages:  # A fork inherits its parent's tensors, but not their memory.
                    self.allocate(-size_bytes)

            weakref.finalize(storage, release).atexit = False

    def _living(self):
        for slot in range(0, len(self._processes), 2):
            if (pid := int(self._processes[slot])) and psutil.pid_exists(pid):
                yield slot, self._processes[slot + 1]
            elif pid:
                self._processes[slot] = self._processes[slot + 1] = 0

    def install(self, patch):
        """Puts the card in this process, until `patch` is undone."""
        self.clock.install(patch)
        patch.setattr(Card, "current", self)
        patch.setitem(gpus.GPU_KINDS, "cpu", SimulatedGpu)
        patch.setitem(gpus.GPU_KINDS, "cuda", gpus.CudaGpu)  # It is never in use, and lets plans name it.
        patch.setattr(gpus, "_gpu", functools.cache(gpus._gpu.__wrapped__))
        patch.setattr(Problem, "device_type", property(_device_type))
        patch.setattr(torch.version, "hip", "7.2")
        patch.setitem(sys.modules, "triton", None)
        patch.delattr(torch._C, "_cuda_endAllocateToPool", raising=False)  # A GPU build has the real one.
        for name, function in self._torch_cuda().items():
            patch.setattr(torch.cuda, name, function)
        distance = user_code._distance  # The card's code stands for the runtime's, and is not the user's.
        patch.setattr(user_code, "_distance", lambda file: 2 if file.startswith(_FOLDER) else distance(file))
        for name in _BYTE_CONSTANTS:
            module, _, constant = name.rpartition(".")
            patch.setattr(name, getattr(__import__(module, fromlist=[constant]), constant) // SCALE)
        patch.setattr(operands, "_shaped", self.host()(operands._shaped))

    def _torch_cuda(self):
        card, model = self, self.model

        class Event:
            def __init__(self, enable_timing=False):
                self.record()

            def record(self, stream=None):
                self.at = max(card.clock.now, card.busy_until)

            def synchronize(self):
                card.wait(self.at)

            def elapsed_time(self, end):
                failed = model.event_milliseconds
                return 1e3 * (end.at - self.at) if failed is None else failed

        @contextlib.contextmanager
        def on_stream(stream):
            before, card.stream = card.stream, stream
            try:
                yield
            finally:
                card.stream = before

        def properties(device):
            return SimpleNamespace(
                name=model.name,
                gcnArchName=f"{model.architecture}:xnack-",
                multi_processor_count=model.compute_units,
                total_memory=model.memory_bytes,
            )

        return {
            "Event": Event,
            "current_device": lambda: 0,
            "CUDAGraph": _Graph,
            "Stream": _Stream,
            "graph_pool_handle": object,
            "device": contextlib.nullcontext,
            "stream": on_stream,
            "current_stream": lambda device=None: self.stream,
            "synchronize": lambda device=None: self.wait(),
            "get_device_properties": properties,
            "get_rng_state": lambda device: torch.get_rng_state(),
            "set_rng_state": lambda state, device: torch.set_rng_state(state),
            "mem_get_info": lambda device: (self.free_bytes(), model.memory_bytes),
            "memory_reserved": lambda device: self.allocated,
            "memory_stats_as_nested_dict": lambda device: {"allocated_bytes": {"all": {"peak": self.peak}}},
            "reset_peak_memory_stats": lambda device: setattr(self, "peak", self.allocated),
        }


def _device_type(problem):
    kind = problem.device.partition(":")[0]
    return "cuda" if kind == "cpu" else kind


class SimulatedGpu(gpus.CudaGpu):
    """uncliff's own runtime, apart from what it asks of PyTorch's C++."""

    dispatch_key = "CPU"

    @classmethod
    def in_use(cls):
        return ["cpu"] if Card.current.peak else []

    @classmethod
    def is_capturing(cls):
        return Card.current.graph is not None

    def kernel_recording(self):
        return None if Card.current.model.profiler == "absent" else _Profiler()

    def wake(self):
        pass


class _Stream:
    """All streams share the card's one queue."""

    @property
    def cuda_stream(self):
        return id(self)

    def record_event(self):
        return torch.cuda.Event()

    def wait_stream(self, other):
        pass


class _Graph:
    def capture_begin(self, pool, capture_error_mode):
        card = Card.current
        self._random_state = torch.get_rng_state()
        self._kernels, card.generator_captures = [], True
        card.graph = self._kernels

    def capture_end(self):
        card = Card.current
        card.graph = None
        torch.set_rng_state(self._random_state)
        for kernel in filter(None, reversed(self._kernels)):  # Nothing has run yet.
            kernel.undo()
        if not all(self._kernels):  # As in PyTorch 2.9, the generator is then not told.
            raise RuntimeError("HIP error: operation failed due to a previous error during capture")
        card.generator_captures = False

    def replay(self):
        Card.current.launch()
        for kernel in self._kernels:
            kernel.replay()


class _Profiler:
    def start(self):
        if Card.current.model.profiler == "hangs":
            Card.current.clock.hang()
        Card.current.profile = []

    def stop(self):
        launches, Card.current.profile = Card.current.profile, None
        return launches
