"""Defines what a measured process is asked to do, and the log that it keeps.

The log is a file of JSON lines, written as things happen, so it survives a killed script.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Literal, Protocol

import msgspec
from msgspec import Struct, field

from uncliff.errors import UncliffError
from uncliff.model.graph import GraphWork
from uncliff.model.plan import OptimizerForm, Plan
from uncliff.model.profile import CallSite, LibraryFlags, StepKind, ValueStatistics
from uncliff.operators.problem import Operand, Problem

# time: nothing but steps.  profile: every operator.  trial: the plan and stock take turns.
# perturb: stock with rounding noise.  no-grad: modules run without autograd.
# activity: like time, with the GPU's kernels recorded in the last step.  on-cpu: in the GPU's place.
# check: each planned call is computed both ways, and stock's result is used.
# optimizers: the forms of their updates take turns.  regions: modules' strategies and stock take turns.
Mode = Literal[
    "optimizers", "regions", "time", "profile", "trial", "check", "perturb", "no-grad", "activity", "on-cpu"
]


class Limit(Struct, frozen=True):
    """Says when to stop the script."""

    seconds: float  # From its first tensor work.
    startup_seconds: float  # Until its first tensor work.
    steps: int | None = None  # None: when there are enough.
    marks: tuple[StepKind, int] | None = None  # To repeat an earlier run exactly.
    last_step_marks: int = 0  # Of those.


class Job(Struct, frozen=True):
    mode: Mode
    limit: Limit
    seed: int
    plan: Plan | None = None
    expected_errors: int | None = None  # In a repeat, one more ends the process before the script sees it.
    log_file: str = ""
    parent: int = 0
    takes_turns: bool = False  # With another process, so it works only when told to.
    keep_writes: bool = False  # Its work is real, so it is left as it is, and a stop waits for saves.


class Digest(Struct, frozen=True, array_like=True):
    """A loss, or a few random projections of an output, from which no data can be recovered."""

    of: Literal["loss", "output", "tokens", "operator"]
    dtype: str
    numbers: list[float] | None  # None for NaN or infinity.


class Totals(Struct):
    """Adds up what the process has used since it began."""

    data_seconds: float = 0.0
    system_seconds: float = 0.0
    page_faults: int = 0
    bookkeeping_seconds: float = 0.0  # uncliff's own, which no step includes.
    tracing_seconds: float = 0.0  # Of those.
    compiled_seconds: float = 0.0
    waiting_seconds: float = 0.0  # Off the processor, between operators.
    compiled_graphs: int = 0
    peak_memory_bytes: int = 0
    device_peak_bytes: int = 0
    packed_weight_bytes: int = 0
    host_syncs: dict[str, int] = field(default_factory=dict)
    communication_seconds: float = 0.0  # Waiting for other ranks.
    inner_syncs: int = 0  # Of the host syncs, those within a forward or backward pass.
    gpu_wait_seconds: float = 0.0
    host_seconds: float = 0.0
    cpu_fallbacks: dict[str, tuple[str, int, float]] = field(default_factory=dict)  # Line, calls, seconds.


class State(Struct, tag=True, omit_defaults=True):
    """Holds what is known of the script. It is written again whenever it changes."""

    framework: str = ""
    devices: dict[str, str] = field(default_factory=dict)
    threads: int = 1
    seeded: bool = True
    loader_workers: int | None = None  # None without a DataLoader.
    prefetched_batches: int = 0  # That a DataLoader's workers load ahead.
    awaited_model: str | None = None  # The class of a model that is to follow the loop, and has yet to run.
    in_awaited_model: bool = False  # Its first call has begun, and not returned.
    errors: int = 0  # Raised by a module or a backward pass, though the script may have caught them.
    has_optimizer: bool = False
    unfrozen: bool = False  # By uncliff, ahead of the script.
    only_set_up: bool = False  # It has built a model, and has not yet run one.
    outputs_need_grad: bool = False
    warnings: list[str] = field(default_factory=list)
    world_size: int = 1  # Of the script's own process group.
    gpu_environment: dict[str, str] = field(default_factory=dict)
    uses_profiler: bool = False
    has_tracer: bool = False  # It has imported Dynamo, as optimizers and Transformers do.
    why_no_regions: str | None = None  # On this PyTorch.
    timer_is_broken: bool = False  # Of a GPU's events.
    disables_benchmark: bool = False  # It sets `cudnn.benchmark = False`, which undoes a plan's setting.


class Called(Struct, tag=True):
    """Precedes the first call, so that one which never returns is known."""

    index: int
    problem: Problem
    site: CallSite
    backend: str
    flags: LibraryFlags | None = None
    raceable: bool = True
    operand_names: tuple[str, ...] = ()
    by_user: bool = False  # The site's line calls it itself, outside any module.


class NotRaceable(Struct, tag=True):
    """Says that a problem's numbers vary from call to call, or that it calls operators that are recorded too."""

    index: int


class Returned(Struct, tag=True):
    index: int
    outputs: tuple[Operand | None, ...]
    seconds: float


class Sampled(Struct, tag=True):
    index: int
    values: tuple[ValueStatistics | None, ...]


class WeightChanged(Struct, tag=True):
    """Says that a product's right operand was written, or is no parameter that can be watched."""

    index: int


class Repeated(Struct, tag=True):
    """Says that a linear layer has the same input as at its previous call."""

    index: int
    since: float  # The script's clock at that call.
    at: float


class Trialled(Struct, tag=True):
    entry: int
    with_plan: bool
    seconds: float


class Updated(Struct, tag=True):
    """Records an optimizer's update of one group of parameters."""

    rule: str
    group: int
    stock_form: OptimizerForm
    form: OptimizerForm
    seconds: float


class Checked(Struct, tag=True):
    """Records an entry's worst call so far, against stock on the same inputs."""

    entry: int
    passed: bool
    difference: float | None  # Relative. None where integers, NaNs or infinities differ.
    stock_error: float | None = None  # Against a higher precision, if the difference needed explaining.


class ModuleCalled(Struct, tag=True):
    """Precedes the first call of one kind, of a module that could be a region."""

    index: int
    caller: int  # The index of the call that it is within, or zero.
    target: str
    call: str
    trains: bool
    location: str | None


class ModuleTime(Struct, array_like=True):
    """Adds up the forward passes of one kind of call."""

    calls: int = 0
    seconds: float = 0.0
    heavy_seconds: float = 0.0
    operators: int = 0
    varies: bool = False  # One module has run different problems from call to call.
    axes: tuple[str, ...] = ()  # Of the tensor arguments, those whose sizes have changed.
    classes: int = 1  # Each needs a trace of its own.


class RegionTraced(Struct, tag=True):
    call: str
    strategy: str
    seconds: float
    declined: str | None = None


class RegionTimed(Struct, tag=True):
    call: str
    strategy: str | None  # None for stock.
    seconds: float
    size: int  # The elements of its tensor arguments.
    backward: bool


class RegionChecked(Struct, tag=True):
    """Records a region's call against stock on the same inputs."""

    call: str
    strategy: str
    passed: bool
    difference: float | None
    seconds: float = 0.0


RegionEvent = RegionTraced | RegionTimed | RegionChecked


class GpuBusy(Struct, tag=True):
    """Records the GPU's busy time and its launches in the last step."""

    seconds: float
    launches: int


class ModelCall(Struct, frozen=True, array_like=True):
    """Records how an outermost module was called."""

    phase: Literal["forward", "prefill", "decoding"]
    gradients: bool
    training: bool
    parameters: int


class Mark(Struct, tag=True):
    """The end of something that may be a step, with the operator calls since the previous mark."""

    kind: StepKind | None  # None only saves progress.
    key: str
    start: float
    end: float
    totals: Totals
    calls: dict[int, tuple[int, float]] = field(default_factory=dict)  # Index: count, seconds.
    digests: list[Digest] = field(default_factory=list)
    graph: GraphWork | None = None  # Of a TensorFlow script.
    observed: bool = True  # False where no operator was hooked, so that the script ran at its own speed.
    model: ModelCall | None = None
    lines: list[tuple[str, str, float]] = field(default_factory=list)  # Sampled: line, callee, seconds.
    modules: dict[int, ModuleTime] = field(default_factory=dict)  # By the index of a `ModuleCalled`.


class SetupEnded(Struct, tag=True):
    """Says that the marks so far were of building a model and its data, and that the clock starts anew."""


class Handover(Struct, tag=True):
    """Says that another framework has shown a better sign of steps. What precedes this is void."""


class Stopped(Struct, tag=True):
    reason: Literal["steps", "budget", "no tensor work"]
    unfinished: tuple[int, float] | None = None  # The call that was running, and for how long.


Event = (
    State
    | Called
    | NotRaceable
    | Returned
    | Sampled
    | WeightChanged
    | Repeated
    | Trialled
    | Updated
    | Checked
    | ModuleCalled
    | RegionEvent
    | GpuBusy
    | Mark
    | SetupEnded
    | Handover
    | Stopped
)


class EventLog(Protocol):
    def write(self, event: Event) -> None: ...


class EventWriter:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0))

    def write(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # A full disk must not fail the script.
            os.write(self._file, msgspec.json.encode(event) + b"\n")


def read_events(path: Path) -> list[Event]:
    # A kill can cut the last line short.
    return decode_events(path.read_bytes().split(b"\n")[:-1])


def decode_events(lines: list[bytes]) -> list[Event]:
    decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
    try:
        return [decoder.decode(line) for line in lines]
    except msgspec.DecodeError as error:
        raise UncliffError(f"The log of the script's run is damaged ({error}). Is the disk full?") from None
