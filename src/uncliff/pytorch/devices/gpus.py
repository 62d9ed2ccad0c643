"""Wraps all that uncliff asks of a GPU's runtime. ROCm answers to the name `cuda`."""

from __future__ import annotations

import abc
import functools
import time
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from uncliff.errors import raise_if_interruption, tolerate
from uncliff.pytorch.devices import graph_capture
from uncliff.pytorch.devices.kernel_recording import KernelRecording
from uncliff.race import timer
from uncliff.system.cpu import cpu_name

_Result = TypeVar("_Result")
_LARGEST_CACHE_BYTES = 2**28  # An MI300's.
_WAKING_SECONDS = 0.02
_LONGEST_DELAY_SECONDS = 1e-3  # Of starting a call and of learning that it has ended.
_LONGEST_EVICTION_SECONDS = 0.01
_LEAST_EVENT_SHARE = 0.25  # Of the time by the clock.
_MOST_IMPOSSIBLE_READINGS = 2


class GpuRuntime(abc.ABC):
    dispatch_key: str
    has_graphs = False

    def __init__(self, device: str) -> None:
        self.device = device
        self._impossible_readings = 0

    @property
    def timer_is_broken(self) -> bool:
        """Tells whether its events have been seen to read zero or less for real work, as HIP's can."""
        return self._impossible_readings > _MOST_IMPOSSIBLE_READINGS

    @classmethod
    @abc.abstractmethod
    def in_use(cls) -> list[str]:
        """Lists the devices on which this process has allocated, without starting a runtime."""

    @classmethod
    def is_capturing(cls) -> bool:
        """Tells whether this thread is recording a graph, in which nothing may wait for the device."""
        return False

    @abc.abstractmethod
    def name(self) -> str: ...

    def compute_units(self) -> int | None:
        return None

    @abc.abstractmethod
    def wait(self) -> None:
        """Waits for the current stream only. Another may hold a collective that waits for other ranks."""

    @abc.abstractmethod
    def free_bytes(self) -> int: ...

    @abc.abstractmethod
    def peak_bytes(self) -> int: ...

    def restart_peak(self) -> None:  # noqa: B027
        """Restarts the peak from what is allocated now."""

    @abc.abstractmethod
    def release_cached_memory(self) -> None: ...

    def kernel_recording(self) -> KernelRecording | None:
        """Gives a recording of kernels, or None without a profiler."""
        return None

    def capture(self, call: Callable[[], _Result]) -> tuple[_Result, Callable[[], None]]:
        """Runs a call once, and then records its kernels as a graph. Gives the recorded result and the replay.

        Each replay reads the tensors that the call read, and fills that result, which the next replay of any graph
        may overwrite. It raises RuntimeError if the call waits for the device.
        """
        raise RuntimeError(f"{self.device} has no graphs")

    def timed(self, call: Callable[[], _Result]) -> tuple[_Result, float]:
        """Gives the result and the seconds of one call on an idle device."""
        return timer.timed(call, self.wait)

    def queued_seconds(self, call: Callable[[], object]) -> float:
        """Gives what a call costs among others."""
        return timer.queued_seconds(call, self.wait)

    def wake(self) -> None:
        """Keeps the device busy for a moment, since its clocks fall while the host compiles."""
        work, end = torch.zeros(2**22, device=self.device), time.perf_counter() + _WAKING_SECONDS
        while time.perf_counter() < end:
            work.tanh_()
            self.wait()  # Or a slow GPU is left seconds of work.


class CudaGpu(GpuRuntime):
    dispatch_key = "CUDA"
    has_graphs = True

    @classmethod
    def in_use(cls) -> list[str]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [f"cuda:{index}" for index in range(count) if cls._has_allocated(index)]

    @classmethod
    def _has_allocated(cls, index: int) -> bool:
        peak = cls(f"cuda:{index}")._counted_peak()
        return torch._C._cuda_hasPrimaryContext(index) if peak is None else peak > 0  # type: ignore[attr-defined]

    @classmethod
    def is_capturing(cls) -> bool:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def name(self) -> str:
        properties = torch.cuda.get_device_properties(self.device)
        architecture = getattr(properties, "gcnArchName", "").partition(":")[0] if torch.version.hip else ""
        return f"{properties.name}, {architecture or f'sm_{properties.major}{properties.minor}'}"

    def compute_units(self) -> int | None:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def wait(self) -> None:
        # An event, since PyTorch would report a stream's wait as one of the script's.
        torch.cuda.current_stream(self.device).record_event().synchronize()

    def free_bytes(self) -> int:
        index = torch.device(self.device).index
        with tolerate(RuntimeError):  # Some builds for APUs on Windows cannot tell.
            return int(torch.cuda.mem_get_info(torch.cuda.current_device() if index is None else index)[0])
        return int(
            torch.cuda.get_device_properties(self.device).total_memory
            - torch.cuda.memory_reserved(self.device)
        )

    def peak_bytes(self) -> int:
        if (peak := self._counted_peak()) is not None:
            return peak
        return int(torch.cuda.get_device_properties(self.device).total_memory) - self.free_bytes()

    def _counted_peak(self) -> int | None:
        """Gives the allocator's peak, or None under an allocator of the script's own, which keeps no statistics."""
        try:
            statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        except RuntimeError as error:
            raise_if_interruption(error)
            return None
        return int(statistics["allocated_bytes"]["all"]["peak"]) if statistics else 0

    def restart_peak(self) -> None:
        if self._counted_peak():
            torch.cuda.reset_peak_memory_stats(self.device)

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def kernel_recording(self) -> KernelRecording | None:
        return KernelRecording.of("CUDA")

    def capture(self, call: Callable[[], _Result]) -> tuple[_Result, Callable[[], None]]:
        return graph_capture.capture(self.device, call)

    def timed(self, call: Callable[[], _Result]) -> tuple[_Result, float]:
        if self.timer_is_broken:
            return super().timed(call)
        self.wait()
        result, seconds, clock_seconds = self._between_events(call, _LONGEST_DELAY_SECONDS)
        return result, seconds or clock_seconds

    def queued_seconds(self, call: Callable[[], object]) -> float:
        if self.timer_is_broken:
            return super().queued_seconds(call)
        # This evicts the operands from the cache, and gives the host a head start.
        self._eviction_buffer.sum()
        return self._between_events(call, _LONGEST_EVICTION_SECONDS)[1] or super().queued_seconds(call)

    def _between_events(
        self, call: Callable[[], _Result], slack: float
    ) -> tuple[_Result, float | None, float]:
        """Gives the result, its seconds unless the clock belies the events, and the clock's seconds.

        The seconds are the device's or the host's: in a model they overlap, and the longer sets the pace.
        """
        stream = torch.cuda.current_stream(self.device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        since = time.perf_counter()
        start.record(stream)
        result, host_seconds = timer.timed(call)
        end.record(stream)
        end.synchronize()
        clock, events = time.perf_counter() - since, start.elapsed_time(end) / 1e3
        self._impossible_readings += events < 0 or (events == 0 and clock - host_seconds > slack)
        credible = events > max(0.0, _LEAST_EVENT_SHARE * (clock - slack))
        return result, max(events, host_seconds) if credible else None, clock

    @functools.cached_property
    def _eviction_buffer(self) -> torch.Tensor:
        return torch.zeros(min(_LARGEST_CACHE_BYTES, self.free_bytes() // 8) // 4, device=self.device)


class MetalGpu(GpuRuntime):
    dispatch_key = "MPS"

    @classmethod
    def in_use(cls) -> list[str]:
        return ["mps:0"] if torch.backends.mps.is_available() and torch.mps.current_allocated_memory() else []

    def name(self) -> str:
        return f"MPS on {cpu_name()}"

    def wait(self) -> None:
        torch.mps.synchronize()

    def free_bytes(self) -> int:
        available = int(psutil.virtual_memory().available)
        if not hasattr(torch.mps, "recommended_max_memory"):
            return available
        return min(available, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())

    def peak_bytes(self) -> int:
        """Gives what is allocated now. MPS keeps no peak, but this is read near it, as a forward pass ends."""
        return torch.mps.current_allocated_memory()

    def release_cached_memory(self) -> None:
        torch.mps.empty_cache()


# Only those that this PyTorch was built for.
GPU_KINDS: dict[str, type[GpuRuntime]] = {}
if torch.backends.cuda.is_built():
    GPU_KINDS["cuda"] = CudaGpu
if torch.backends.mps.is_built():
    GPU_KINDS["mps"] = MetalGpu


def gpu_of(device: str) -> GpuRuntime | None:
    """Gives a device's GPU, or None for the CPU, without starting a runtime."""
    kind = GPU_KINDS.get(device.partition(":")[0])
    return _gpu(kind, device) if kind else None


@functools.cache
def _gpu(kind: type[GpuRuntime], device: str) -> GpuRuntime:
    return kind(device)


def gpus_in_use() -> list[GpuRuntime]:
    return [_gpu(kind, device) for kind in GPU_KINDS.values() for device in kind.in_use()]


def is_capturing() -> bool:
    return any(kind.is_capturing() for kind in GPU_KINDS.values())
