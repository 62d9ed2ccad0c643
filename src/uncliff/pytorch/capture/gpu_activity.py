"""Watches how a script uses its GPU: how busy it is, where it waits, and the flags and profilers that it sets."""

from __future__ import annotations

import functools
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from uncliff.errors import tolerate
from uncliff.inprocess.events import GpuBusy
from uncliff.inprocess.measured import stop_within
from uncliff.inprocess.user_code import is_users, users_line
from uncliff.model.profile import StepKind
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.devices.gpus import gpus_in_use
from uncliff.pytorch.devices.kernel_recording import KernelRecording, busy_seconds

_PROFILER_SECONDS, _PROFILER_SLOWDOWN = 20.0, 5  # A profiled step that takes longer has hung.
_SYNC_MESSAGE = "called a synchronizing CUDA operation"


def record_last_step(recorder: Recorder) -> None:
    """Measures how long the GPU is busy in the last step alone, since a profiler slows the host.

    The steps before it give the step's time.
    """
    limit = recorder.job.limit
    recording: KernelRecording | None = None
    ends = [time.monotonic()]

    def at_mark(kind: StepKind) -> None:
        nonlocal recording
        if limit.marks is None or limit.marks[0] != kind:
            return
        remaining = limit.marks[1] - recorder.finder.marks[kind]
        ends.append(time.monotonic())
        with tolerate(RuntimeError):
            if remaining == limit.last_step_marks and (gpus := gpus_in_use()):
                if fresh := gpus[0].kernel_recording():
                    step_seconds = ends[-1] - ends[max(0, len(ends) - 1 - limit.last_step_marks)]
                    stop_within(_PROFILER_SECONDS + _PROFILER_SLOWDOWN * step_seconds)
                    fresh.start()
                    recording = fresh
            elif remaining == 0 and recording:
                launches = recording.stop()
                recorder.log.write(GpuBusy(busy_seconds(launches), len(launches)))

    recorder.at_mark = at_mark


def notice_own_profiler(recorder: Recorder, undo: ExitStack) -> None:
    """Notes when the script uses a profiler, by watching the class that every profiler of PyTorch's makes."""
    profile = torch.autograd.profiler.profile
    initialize = profile.__init__

    @functools.wraps(initialize)
    def watched_initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        recorder.state.uses_profiler |= self.enabled

    profile.__init__ = watched_initialize  # type: ignore[method-assign]
    undo.callback(setattr, profile, "__init__", initialize)


def notice_benchmark_flag(recorder: Recorder, undo: ExitStack) -> None:
    """Tells a script that turns `cudnn.benchmark` off from one that leaves it off."""
    flag = vars(type(torch.backends.cudnn))["benchmark"]
    set_flag = flag.setter

    def watched_set(value: bool) -> None:
        set_flag(value)
        recorder.state.disables_benchmark = not value

    flag.setter = watched_set
    undo.callback(setattr, flag, "setter", set_flag)


def count_host_syncs(recorder: Recorder, undo: ExitStack) -> None:
    """Counts the lines at which the script waits for its GPU, from PyTorch's own debug warnings."""

    def start() -> None:
        if not recorder.active:  # A notebook may start the GPU after the cell that was measured.
            return
        _intercept(recorder, undo)  # Again, since the script may have set up its own warnings meanwhile.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It announces that it is a prototype.
            torch.cuda.set_sync_debug_mode("warn")
        undo.callback(torch.cuda.set_sync_debug_mode, "default")

    _intercept(recorder, undo)
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(start)  # Only if the script starts the GPU itself.


def _intercept(recorder: Recorder, undo: ExitStack) -> None:
    show = warnings.showwarning

    def count_or_show(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any
    ) -> None:
        if not str(message).startswith(_SYNC_MESSAGE):
            show(message, category, filename, lineno, *rest)
        # A call of torch.cuda.synchronize is meant, as when a script times itself.
        elif not recorder.in_bookkeeping and filename != torch.cuda.__file__:
            recorder.totals.inner_syncs += recorder.thread.in_module or recorder.in_backward
            # The warning may name a hook of uncliff's, through which the call has passed.
            file, number = (filename, lineno) if is_users(filename) else users_line()
            line, syncs = f"{Path(file or filename).name}:{number or lineno}", recorder.totals.host_syncs
            syncs[line] = syncs.get(line, 0) + 1

    warnings.filterwarnings("always", message=_SYNC_MESSAGE)
    warnings.showwarning = count_or_show  # type: ignore[assignment]
    undo.callback(setattr, warnings, "showwarning", show)
