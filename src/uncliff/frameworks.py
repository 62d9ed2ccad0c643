"""Lists the frameworks that uncliff supports, and what it needs of each.

Code outside a framework's own package reaches it only through `FrameworkInfo.load`. Every Python
process that has UNCLIFF_PLAN set imports this file, so it imports almost nothing.
"""

from __future__ import annotations

import contextlib
import importlib
import sys

from uncliff.errors import UncliffError

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Literal, Protocol

    from uncliff.inprocess.events import EventLog, Job
    from uncliff.inprocess.measured import Stopper
    from uncliff.model.machine import Machine
    from uncliff.model.plan import Plan

    class Framework(Protocol):
        """Describes what a framework's package offers. Each method imports only what it needs."""

        # In the user's process.

        def record_process(self, job: Job, log: EventLog, stopper: Stopper) -> None:
            """Records this process from now until it ends."""

        def record_cell(
            self, job: Job, log: EventLog, stopper: Stopper, undo: contextlib.ExitStack
        ) -> Callable[[], None]:
            """Records until `undo` is closed, and returns a function that ends the recording sooner."""

        def record_server(self, folder: str) -> None:
            """Follows the messages of `uncliff run --serve` in the folder. Raises UncliffError if it cannot."""

        def why_foreign(self, plan: Plan) -> str | None:
            """Says why the plan is not for this machine or this build, if it is not."""

        def activate_plan(self, plan: Plan, undo: contextlib.ExitStack, warn: Callable[[str], None]) -> None:
            """Switches the plan on until `undo` is closed."""

        def activate_auto(
            self, race_share: float, undo: contextlib.ExitStack, warn: Callable[[str], None]
        ) -> None:
            """Races beside the script until `undo` is closed. Raises UncliffError if that needs a plan."""

        # In the command's own process, without importing the framework.

        def build_router(self) -> None:
            """Builds, once for each installation, whatever makes the routing of calls cheap."""

        # As the main program of one of uncliff's child processes.

        def serve_races(self) -> None:
            """Answers the requests of `race.protocol`."""

        def probe(self) -> None:
            """Tries the framework stage by stage, for `uncliff doctor`."""

        def run_benchmark(self, folder: str, started: float) -> None:
            """Carries out the job of `uncliff bench` that lies in the folder."""


class FrameworkInfo:
    """Describes what is known of a framework without importing it."""

    def __init__(
        self, module: str, title: Literal["PyTorch", "TensorFlow"], adapter: str, *, tunes_gpus: bool
    ) -> None:
        self.module = module  # What a script imports.
        self.title = title
        self.tunes_gpus = tunes_gpus  # Whether it compiles, lists and tunes GPU kernels on request.
        self._adapter = adapter

    def load(self) -> Framework:
        framework: Framework = importlib.import_module(self._adapter).FRAMEWORK
        return framework

    @contextlib.contextmanager
    def hooking(self) -> Iterator[None]:
        """Turns a failure to import uncliff's hooks, which use private names, into an UncliffError."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            version = getattr(sys.modules.get(self.module), "__version__", "")
            raise UncliffError(f"uncliff cannot hook into {self.module} {version}: {error}.") from None


PYTORCH = FrameworkInfo("torch", "PyTorch", "uncliff.pytorch.framework", tunes_gpus=True)
TENSORFLOW = FrameworkInfo("tensorflow", "TensorFlow", "uncliff.tensorflow.framework", tunes_gpus=False)
FRAMEWORKS = (PYTORCH, TENSORFLOW)


def framework_named(name: str) -> FrameworkInfo:
    """Finds a framework by its title or its module."""
    return next(each for each in FRAMEWORKS if name in (each.title, each.module))


def framework_of(machine: Machine) -> FrameworkInfo:
    """Finds the framework that ran on the machine."""
    return next((each for each in FRAMEWORKS if machine.framework.startswith(each.module)), PYTORCH)
