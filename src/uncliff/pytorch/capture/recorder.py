"""Records a PyTorch script."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from uncliff.inprocess.events import EventLog, Job, Mark, ModelCall, ModuleTime, State
from uncliff.inprocess.line_sampler import LineSampler
from uncliff.inprocess.measured import Stopper
from uncliff.inprocess.step_recorder import StepRecorder
from uncliff.model.profile import StepKind
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.matmul.weight_cache import kept_bytes
from uncliff.pytorch.devices import device_name, device_peak_bytes, framework_build
from uncliff.pytorch.devices.gpus import GpuRuntime, gpus_in_use, is_capturing
from uncliff.pytorch.hooks.dynamo import compiled_graphs
from uncliff.pytorch.tensors import Kernel, TensorOperands

_SHORTEST_WAIT_SECONDS = 0.002
_TIME_SLICE_SECONDS = 0.015  # A shorter wait may be another process's turn.


class _Thread(threading.local):
    in_loader = False
    in_module = False
    in_operator = False
    in_optimizer = False
    operator_seconds = heavy_seconds = 0.0
    operators = work = 0  # A count of the calls, and a sum that tells their problems.
    gap: tuple[float, float, float] | None = None  # The clock, CPU time and time for data, as it began.
    makes_steps = False  # A thread that only fetches ahead is not the model waiting.


class Recorder(StepRecorder):
    def __init__(self, job: Job, log: EventLog, stopper: Stopper) -> None:
        self.in_backward = False
        self.thread = _Thread()
        self.has_model = False
        self.lines = LineSampler(self)
        self.at_mark: Callable[[StepKind], None] = lambda kind: None
        self.module_times: dict[int, ModuleTime] = {}  # Since the last mark.
        self._gpus: list[GpuRuntime] = []
        super().__init__(job, log, stopper, State(framework_build(), {"cpu": device_name("cpu")}))
        self.setting_up = True

    @property
    def uses_gpu(self) -> bool:
        return bool(self._gpus)

    def end_setup(self) -> None:
        """Begins the job. Call it at a module, a heavy operator, a backward pass or an optimizer step."""
        if self.setting_up:
            self.setting_up, self.thread.gap = False, None
            if self.awaited == "module":
                self.awaited = None
            if self.has_model:
                self.start_again()

    def run_composite(
        self, problem: Problem, stock: Kernel, operands: TensorOperands, run: Callable[[], Any]
    ) -> Any:
        """Runs a call that is hooked above autograd, which the observer is not shown."""
        return run()

    def leave_out_tracing(self, seconds: float) -> None:
        """Takes a region's tracing, which comes once, out of the step in which it came."""
        self.totals.tracing_seconds += seconds
        self.totals.bookkeeping_seconds += seconds

    def begin_gap(self) -> None:
        self.thread.gap = (self._clock(), time.thread_time(), self.totals.data_seconds)

    def end_gap(self) -> None:
        """Counts the time since the last operator in which this thread was off the processor."""
        thread = self.thread
        if thread.gap and thread.makes_steps and not (self.in_backward or thread.in_operator):
            since, cpu_seconds, data_seconds = thread.gap
            seconds = self._clock() - since - (self.totals.data_seconds - data_seconds)
            if seconds > _SHORTEST_WAIT_SECONDS:
                busy = time.thread_time() - cpu_seconds
                self.totals.waiting_seconds += max(0.0, seconds - busy)
                if busy > _SHORTEST_WAIT_SECONDS or seconds > _TIME_SLICE_SECONDS:
                    self.lines.note_long_pause()

    def _clock(self) -> float:
        """Reads a clock that stands still during bookkeeping, where a wait is no part of the step."""
        return (
            self._own_since if self.in_bookkeeping else time.perf_counter()
        ) - self.totals.bookkeeping_seconds

    def __enter__(self) -> float:
        self.synchronize()  # Or the GPU would go on working while the script's clock stands still.
        return super().__enter__()

    def synchronize(self) -> None:
        self._gpus = gpus = self._gpus or gpus_in_use()
        if gpus and not is_capturing():
            start = time.perf_counter()
            for gpu in gpus:
                gpu.wait()
            self.totals.gpu_wait_seconds += time.perf_counter() - start

    def log_state(self) -> None:
        self.state.only_set_up = self.setting_up and self.has_model
        super().log_state()

    def is_seeded(self) -> bool:
        return torch.initial_seed() != self.job.seed

    def mark(
        self, kind: StepKind, key: str, start: float | None = None, model: ModelCall | None = None
    ) -> None:
        if self.active and not is_capturing():  # Nothing runs while a graph is captured, so that is no step.
            self.thread.makes_steps = True
            self.lines.follow_this_thread()
            super().mark(kind, key, start, model)

    def complete(self, mark: Mark) -> None:
        totals = mark.totals
        mark.modules, self.module_times = self.module_times, {}
        totals.packed_weight_bytes = kept_bytes()
        totals.compiled_graphs = compiled_graphs()
        totals.host_seconds = time.process_time() - totals.bookkeeping_seconds
        if mark.kind:  # The others come from the watchdog's thread, which must leave the GPU alone.
            self._gpus = gpus_in_use()
            self.state.timer_is_broken |= any(gpu.timer_is_broken for gpu in self._gpus)
            totals.device_peak_bytes = device_peak_bytes()
            if self.job.mode != "profile":  # That run's output is shown, and may include the peak.
                for gpu in self._gpus:
                    gpu.restart_peak()
            self.state.has_tracer = "torch._dynamo" in sys.modules
            self.state.threads = torch.get_num_threads()
            self.at_mark(mark.kind)
