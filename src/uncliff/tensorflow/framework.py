"""Puts TensorFlow behind the interface that `uncliff.frameworks` declares."""

from __future__ import annotations

from typing import TYPE_CHECKING

from uncliff.errors import UncliffError
from uncliff.frameworks import TENSORFLOW

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from contextlib import ExitStack

    from uncliff.bench.protocol import BenchEvent, BenchJob
    from uncliff.frameworks import Framework
    from uncliff.inprocess.events import EventLog, Job
    from uncliff.inprocess.measured import Stopper
    from uncliff.model.plan import Plan


class _TensorFlow:
    def record_process(self, job: Job, log: EventLog, stopper: Stopper) -> None:
        with TENSORFLOW.hooking():
            from uncliff.tensorflow.capture.session import record_process
        record_process(job, log, stopper)

    def record_cell(self, job: Job, log: EventLog, stopper: Stopper, undo: ExitStack) -> Callable[[], None]:
        raise UncliffError('%%uncliff is for PyTorch. Use "uncliff run NOTEBOOK".')

    def record_server(self, folder: str) -> None:
        raise UncliffError("--serve measures PyTorch models only.")

    def why_foreign(self, plan: Plan) -> str | None:
        with TENSORFLOW.hooking():
            from uncliff.tensorflow.policies.activation import why_foreign
        return why_foreign(plan)

    def activate_plan(self, plan: Plan, undo: ExitStack, warn: Callable[[str], None]) -> None:
        from uncliff.tensorflow.policies.activation import activate_plan

        activate_plan(plan, undo, warn)

    def activate_auto(self, race_share: float, undo: ExitStack, warn: Callable[[str], None]) -> None:
        raise UncliffError(
            'TensorFlow needs a plan, since a graph is fixed once it has run. Make one with "uncliff run SCRIPT".'
        )

    def build_router(self) -> None:
        pass

    def serve_races(self) -> None:
        from uncliff.tensorflow.racing.serve import serve

        serve()

    def probe(self) -> None:
        from uncliff.tensorflow.probe import main

        main()

    def run_benchmark(self, folder: str, started: float) -> None:
        from uncliff.bench.child import serve_job

        def events(job: BenchJob) -> Iterator[BenchEvent]:
            # Imported here, so that a failure is reported as the job's.
            from uncliff.tensorflow.bench.jobs import carry_out

            yield from carry_out(job, started)

        serve_job(folder, events)


FRAMEWORK: Framework = _TensorFlow()
