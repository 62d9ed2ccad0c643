"""Races beside a running script, which keeps its memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.model.profile import OperatorProfile
from uncliff.model.race import Race
from uncliff.model.units import size
from uncliff.operators.cost import held_bytes
from uncliff.process.forked import ForkedWorker
from uncliff.pytorch.candidates.registry import all_candidates, candidates_for
from uncliff.pytorch.devices.gpus import gpu_of
from uncliff.race.grouping import Group
from uncliff.race.protocol import CheckCandidate
from uncliff.system.miopen_database import NO_SEARCH

if TYPE_CHECKING:
    from uncliff.race.worker import Worker

_WAKE_SECONDS, _START_SECONDS, _GPU_START_SECONDS = 0.2, 4.0, 8.0
_GPU_RUNTIME_BYTES = 2**30  # A second process's context and libraries.
_COPIES = 4
_CHECK_SECONDS = 5.0


def with_values(group: Group, operands: Sequence[Tensor | None]) -> Group:
    """Has the group raced on values like these operands'."""
    from uncliff.pytorch.capture.values import statistics_of

    values = tuple(map(statistics_of, operands))
    return Group([replace(each, values=values) for each in group.members], group.also_seen)


def is_rank() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def may_have_clients() -> bool:
    """Tells whether this process listens for requests, which no race may hold up. Ranks listen for each other."""
    import psutil

    from uncliff.inprocess.servers import any_listens

    return not is_rank() and any_listens([psutil.Process()])


class AutoRaces:
    """Holds the worker that races for a script without a plan."""

    def __init__(self, forked: ForkedWorker | None, warn: Callable[[str], None]) -> None:
        self._forked, self._warn = forked, warn
        self._lacked_memory = False
        self._cpu_worker: Worker | None = None

    def close(self) -> None:
        for process in (self._cpu_worker, self._forked):
            if process:
                process.close()

    def setup_seconds(self, device: str) -> float:
        """Estimates the time before a race on this device could begin."""
        if gpu_of(device):
            return _GPU_START_SECONDS
        if self._cpu_worker:
            return 0.0 if self._cpu_worker.starts_at_once else _START_SECONDS
        return _WAKE_SECONDS if self._forked else _START_SECONDS

    def fault_of(self, operator: OperatorProfile, candidate: str, threads: int) -> str | None:
        """Has the worker make a winner's checks of a CPU candidate. A crash or a hang is a fault too."""
        from uncliff.race.worker import WorkerLost

        request, seconds = (
            CheckCandidate(operator, candidate, threads),
            _CHECK_SECONDS + operator.call_seconds,
        )
        try:
            return self._for_cpu().ask(request, call_seconds=seconds, total_seconds=2 * seconds).failure
        except WorkerLost as loss:
            return loss.detail

    def _for_cpu(self) -> Worker:
        from uncliff.race.worker import Worker

        self._cpu_worker = self._cpu_worker or Worker(forked=self._forked)
        return self._cpu_worker

    def race(self, group: Group, deadline: float, threads: int) -> Race | None:
        """Returns None where time or memory ran out."""
        # These are slow to import, and a warm start never races.
        from uncliff.race.scheduler import RaceScheduler
        from uncliff.race.worker import Worker

        problem = group.leader.problem
        gpu = gpu_of(problem.device)
        skip = [name for name, each in all_candidates().items() if gpu and each.waits_for_device]
        if all(each.name in skip for each, _ in candidates_for(problem)):  # No worker need start.
            return Race(problem, group.leader.call_seconds, [])
        if gpu:
            gpu.wait()
            needed = _COPIES * held_bytes(problem) + _GPU_RUNTIME_BYTES
            if gpu.free_bytes() < needed:
                gpu.release_cached_memory()
            if (free := gpu.free_bytes()) < needed:
                if not self._lacked_memory:
                    self._warn(
                        f"a race was put off: it needs {size(needed)} of the GPU, and {size(free)} is free. "
                        '"uncliff run" races after the script has ended.'
                    )
                self._lacked_memory = True
                return None
            guesses = any(each.has_long_search for each in group.members)  # Their times say what one costs.
            # Not the fork, which is older than the script's variables.
            worker = Worker(environment=NO_SEARCH if guesses else None)
        else:
            worker = self._for_cpu()
        scheduler = RaceScheduler(
            worker, deadline - time.monotonic(), threads=threads, unsafe=False, grace_seconds=0.0, skip=skip
        )
        try:
            race = scheduler.race_alone(group)
        finally:
            if gpu:  # The script may yet need all of the GPU's memory.
                worker.close()
        return None if scheduler.unraced_seconds or scheduler.failures else race
