"""The race worker's main loop."""

from __future__ import annotations

import os
import queue
import threading

import msgspec
import torch

from uncliff.launch import worker_protocol as protocol
from uncliff.pytorch.kernels.cpu import unavailable_reason
from uncliff.pytorch.racing.contest import Announce, race
from uncliff.pytorch.racing.limits import measure_limits
from uncliff.pytorch.racing.process_trials import time_denormals, time_threads
from uncliff.pytorch.racing.timing import spread_threads
from uncliff.system.allocator import keep_freed_memory, release_freed_memory
from uncliff.system.usage import resident_bytes

_SPARE_BYTES = 2**27


def serve(settle_seconds: float = 2.0) -> None:
    """Requests come on standard input, and replies go to standard output."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # A candidate that prints must not garble a reply.
    requests: queue.Queue[protocol.Request] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()

    def send(reply: protocol.Reply) -> None:
        replies.write(msgspec.json.encode(reply) + b"\n")

    torch.set_grad_enabled(False)
    # Page faults would be charged to whoever allocates first. The trial in the model counts them.
    keep_freed_memory(True)
    spread_threads(settle_seconds)
    send(protocol.Ready(unavailable_reason()))
    idle_bytes = resident_bytes()
    while True:
        request = requests.get()
        try:
            send(_answer(request, lambda name: send(protocol.Running(name))))
        except Exception as error:
            send(protocol.Answer(failure=f"{type(error).__name__}: {error}".splitlines()[0]))
        if resident_bytes() > idle_bytes + _SPARE_BYTES:
            release_freed_memory()


def _answer(request: protocol.Request, announce: Announce) -> protocol.Answer:
    if isinstance(request, protocol.MeasureLimits):
        return protocol.Answer(limits=measure_limits(request.device, request.dtypes))
    if isinstance(request, protocol.TimeThreads):
        return protocol.Answer(seconds=time_threads(request.operators, request.counts))
    if isinstance(request, protocol.TimeDenormals):
        return protocol.Answer(seconds=time_denormals(request.operator))
    return protocol.Answer(race=race(request, announce))


def _read_requests(requests: queue.Queue[protocol.Request]) -> None:
    try:
        for line in os.fdopen(0, "rb"):
            requests.put(msgspec.json.decode(line, type=protocol.Request))
    finally:
        os._exit(0)  # uncliff has gone, perhaps while a candidate hangs.
