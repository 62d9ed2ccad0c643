"""Compiles the Triton kernels side by side. One after another, they would take all of the races' time."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

import psutil

from uncliff.model.evidence import Evidence
from uncliff.operators.lookup import family_of
from uncliff.operators.problem import ATTENTION, CONVOLUTIONS, MATRIX_PRODUCTS
from uncliff.race.protocol import CompileKernels
from uncliff.race.scheduler import NEGLIGIBLE_SHARE, by_possible_saving
from uncliff.race.worker import Worker, WorkerLost
from uncliff.system.cpu import usable_cpus

_MOST_WORKERS = 8
_WORKER_BYTES = 3 * 2**30
_SHORTEST_SECONDS = 10.0  # A worker takes half of these to start.
_NORMS = ("batch normalisation", "group normalisation", "RMS normalisation")


def _has_triton_kernels(operator: str) -> bool:
    """Leaves out the gradients of indexing and interpolation, whose few kernels serve every layer."""
    return operator in (*CONVOLUTIONS, *MATRIX_PRODUCTS, ATTENTION) or family_of(operator).title in _NORMS


def compile_ahead(evidence: Evidence, new_worker: Callable[[dict[str, str]], Worker], seconds: float) -> None:
    """Compiles in racing order. A race compiles whatever is left out here, or fails here."""
    profile, deadline = evidence.profile, time.monotonic() + seconds
    waiting = deque(
        group.leader
        for saving, group in by_possible_saving(profile, evidence.limits)
        if saving > NEGLIGIBLE_SHARE * profile.step.seconds
        and _has_triton_kernels(group.leader.problem.operator)
        and group.leader.problem.device_type == "cuda"
    )
    room = psutil.virtual_memory().available // _WORKER_BYTES
    count = min(_MOST_WORKERS, usable_cpus(), room, len(waiting))
    if count < 2 or seconds < _SHORTEST_SECONDS:
        return

    def work() -> None:
        worker = new_worker({"OMP_NUM_THREADS": "1"})
        with contextlib.closing(worker), contextlib.suppress(WorkerLost, OSError, IndexError):
            worker.start()
            while (left := deadline - time.monotonic()) > 0:
                request = CompileKernels(waiting.popleft())
                if worker.ask(request, call_seconds=left, total_seconds=left).failure:
                    waiting.appendleft(request.operator)  # The GPU may have no room for one more process.
                    return

    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
