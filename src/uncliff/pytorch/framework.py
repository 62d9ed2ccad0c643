"""Puts PyTorch behind the interface that `uncliff.frameworks` declares."""

from __future__ import annotations

from typing import TYPE_CHECKING

from uncliff.frameworks import PYTORCH

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from contextlib import ExitStack

    from uncliff.bench.protocol import BenchEvent, BenchJob
    from uncliff.frameworks import Framework
    from uncliff.inprocess.events import EventLog, Job
    from uncliff.inprocess.measured import Stopper
    from uncliff.model.plan import Plan


class _PyTorch:
    def record_process(self, job: Job, log: EventLog, stopper: Stopper) -> None:
        with PYTORCH.hooking():
            from uncliff.pytorch.capture.session import record_process
        record_process(job, log, stopper)

    def record_cell(self, job: Job, log: EventLog, stopper: Stopper, undo: ExitStack) -> Callable[[], None]:
        with PYTORCH.hooking():
            from uncliff.pytorch.capture.session import start_recording
        return start_recording(job, log, stopper, undo).retire

    def record_server(self, folder: str) -> None:
        from uncliff.inprocess.server_exchange import ServerExchange

        with PYTORCH.hooking():
            from uncliff.pytorch.serving.server import LiveServer
        LiveServer(ServerExchange(folder))

    def why_foreign(self, plan: Plan) -> str | None:
        with PYTORCH.hooking():
            from uncliff.pytorch.policies.activation import why_foreign
        return why_foreign(plan)

    def activate_plan(self, plan: Plan, undo: ExitStack, warn: Callable[[str], None]) -> None:
        from uncliff.pytorch.policies.activation import activate_plan

        activate_plan(plan, undo, warn)

    def activate_auto(self, race_share: float, undo: ExitStack, warn: Callable[[str], None]) -> None:
        with PYTORCH.hooking():
            from uncliff.pytorch.policies.auto import activate_auto
        activate_auto(race_share, undo, warn)

    def build_router(self) -> None:
        from uncliff.pytorch.hooks.router_build import build

        build()

    def serve_races(self) -> None:
        from uncliff.pytorch.racing.serve import serve

        serve()

    def probe(self) -> None:
        from uncliff.pytorch.probe import main

        main()

    def run_benchmark(self, folder: str, started: float) -> None:
        from uncliff.bench.child import serve_job

        def events(job: BenchJob) -> Iterator[BenchEvent]:
            # Imported here, so that a failure is reported as the job's.
            from uncliff.pytorch.bench.jobs import carry_out

            yield from carry_out(job, started)

        serve_job(folder, events)


FRAMEWORK: Framework = _PyTorch()
