"""Runs the race worker for PyTorch."""

from __future__ import annotations

import torch

from uncliff.model.machine import Machine
from uncliff.pytorch.devices import best_device, device_name, framework_build
from uncliff.pytorch.devices.gpus import gpus_in_use
from uncliff.pytorch.kernels.cpu.library import unavailable_reason
from uncliff.pytorch.racing.library_trials import list_kernels, time_stock, tune_product
from uncliff.pytorch.racing.limits import measure_limits
from uncliff.pytorch.racing.process_trials import time_denormals, time_threads
from uncliff.pytorch.racing.race import check_candidate, compile_kernels, race, time_winner
from uncliff.pytorch.racing.timing import spread_threads
from uncliff.pytorch.racing.traced_calls import bound
from uncliff.race import protocol as protocol
from uncliff.race.serving import Announce, serve_requests

_SETTLING_SECONDS, _BRIEF_SETTLING_SECONDS = 2.0, 0.2


def serve(*, is_waited_for: bool = False) -> None:
    """Answers requests. Where a script waits for it, the threads settle briefly, and only before a race."""

    def prepare() -> protocol.Ready:
        torch.set_grad_enabled(False)
        spread_threads(0.0 if is_waited_for else _SETTLING_SECONDS)
        return protocol.Ready(unavailable_reason())

    def answer(request: protocol.Request, announce: Announce) -> protocol.Answer:
        if is_waited_for and isinstance(request, protocol.RunRace) and request.only is None:
            spread_threads(_BRIEF_SETTLING_SECONDS)
        return _answer_and_tidy(request, announce)

    serve_requests(prepare, answer)


def _answer_and_tidy(request: protocol.Request, announce: Announce) -> protocol.Answer:
    try:
        return _answer(request, announce)
    finally:
        for gpu in gpus_in_use():
            gpu.release_cached_memory()


def _answer(request: protocol.Request, announce: Announce) -> protocol.Answer:
    match request:
        case protocol.Describe():
            return _description()
        case protocol.BindCalls():
            return protocol.Answer(problems=[bound(each) for each in request.problems])
        case protocol.MeasureLimits():
            return protocol.Answer(limits=measure_limits(request.device, request.dtypes))
        case protocol.TimeThreads():
            return protocol.Answer(seconds=time_threads(request.operators, request.counts))
        case protocol.TimeDenormals():
            return protocol.Answer(seconds=time_denormals(request.operator))
        case protocol.TimeStock():
            return time_stock(request, announce)
        case protocol.TuneProduct():
            return protocol.Answer(tunable_results=tune_product(request.operator, announce))
        case protocol.ListKernels():
            return protocol.Answer(kernels=list_kernels(request.operator, announce))
        case protocol.CompileKernels():
            compile_kernels(request.operator)
            return protocol.Answer()
        case protocol.TimeWinner():
            return protocol.Answer(seconds=time_winner(request, announce))
        case protocol.CheckCandidate():
            return protocol.Answer(failure=check_candidate(request, announce))
        case protocol.RunRace():
            return protocol.Answer(race=race(request, announce))


def _description() -> protocol.Answer:
    from uncliff.pytorch.kernels import triton

    device = best_device()
    return protocol.Answer(
        machine=Machine(
            framework_build(), {each.partition(":")[0]: device_name(each) for each in ("cpu", device)}
        ),
        device=device,
        missing_gpu_kernels=triton.unavailable_reason() if device.startswith("cuda") else None,
    )
