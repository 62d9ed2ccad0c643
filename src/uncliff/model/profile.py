"""Defines what was observed of a script."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from uncliff.model.graph import GraphWork
from uncliff.model.timing import KernelTime
from uncliff.operators.problem import CONVOLUTIONS, Operand, Problem

SitePass = Literal["forward", "input gradient", "weight gradient", "backward", "optimizer"]
StepKind = Literal["optimizer", "backward", "generate", "module", "operator"]
_LEAST_PYTHON_SHARE = 0.02
_LONG_SEARCH_SECONDS = 2.0
_STEP_PARTS = (
    *("seconds", "heavy_operator_seconds", "other_seconds", "python_seconds", "data_seconds"),
    *("compiled_seconds", "waiting_seconds", "system_seconds"),
)


class ValueStatistics(Struct, frozen=True, omit_defaults=True):
    """Holds enough to make values like an operand's, and too little to recover any."""

    mean: float = 0.0
    spread: float = 1.0
    zero_share: float = 0.0
    denormal_share: float = 0.0
    # The rest are known of integers only.
    least: int | None = None
    greatest: int | None = None
    top_shares: tuple[float, ...] = ()  # Of a sample, taken by its commonest 1, 2, 4... values.
    ascending: bool = False


class CallSite(Struct, frozen=True, rename={"pass_": "pass"}):
    pass_: SitePass
    module: str | None
    file: str | None
    line: int | None


class LibraryFlags(Struct, frozen=True, omit_defaults=True):
    """Records how the script had set up its GPU libraries at a call. A race repeats it."""

    library_convolutions: bool = True  # cuDNN or MIOpen.
    benchmark: bool = False
    immediate: bool = False
    deterministic: bool = False
    convolution_tf32: bool = True
    product_tf32: bool = False
    blas: str | None = None
    disabled_attention: tuple[str, ...] = ()


class OperatorProfile(Struct, frozen=True):
    problem: Problem
    sites: list[CallSite]
    backend: str
    calls_per_step: float
    seconds_per_step: float
    first_call_seconds: float
    fixed_weight: bool = False  # A product's weight is a parameter that was not written between calls.
    warm: bool = True  # Whether its time leaves out its first call.
    share_of_steps: float = 1.0  # In which it ran at all.
    outputs: tuple[Operand | None, ...] | None = None  # None where no call finished.
    values: tuple[ValueStatistics | None, ...] = ()
    repeat_share: float = 0.0  # Of its calls, those whose result the same step had computed before.
    flags: LibraryFlags | None = None  # Of a live call on a GPU.
    # False where a race could not repeat the call: it is random, its options or its results' shapes vary
    # with the data, its tensors are not plain, or it calls operators that are raced themselves.
    raceable: bool = True
    operand_names: tuple[str, ...] = ()  # The argument that each operand belongs to.
    new_size_share: float = (
        0.0  # Of its calls, the first at their size, where its layer's sizes keep changing.
    )
    kernels: tuple[KernelTime, ...] = ()  # In steady state, costliest first. Empty without a profiler.

    @property
    def on_gpu(self) -> bool:
        return self.flags is not None or self.problem.device_type != "cpu"

    @property
    def is_miopen_convolution(self) -> bool:
        return self.backend == "MIOpen" and self.problem.operator in CONVOLUTIONS

    @property
    def has_long_search(self) -> bool:
        is_searched = bool(self.new_size_share) and self.is_miopen_convolution
        return is_searched and self.first_call_seconds > _LONG_SEARCH_SECONDS

    @property
    def call_seconds(self) -> float:
        return self.seconds_per_step / self.calls_per_step


class StepTime(Struct, frozen=True):
    """The steady step. Its four parts add up to `seconds`."""

    seconds: float
    heavy_operator_seconds: float
    other_seconds: float
    python_seconds: float | None  # None where it cannot be told from `other_seconds`.
    data_seconds: float
    system_seconds: float = 0.0  # In the kernel, over all threads; spread across the four parts.
    page_faults: float = 0.0
    gpu_busy_seconds: float | None = None  # From a profiler, as is the next.
    gpu_launches: float | None = None
    gpu_wait_seconds: float | None = None  # Left on the GPU once the host had issued its work.
    host_seconds: float | None = None  # Of CPU time.
    # Of a live PyTorch script, these two make up `other_seconds`.
    compiled_seconds: float = 0.0  # In kernels that torch.compile generated.
    waiting_seconds: float = (
        0.0  # Off the processor between operators: asleep, or waiting for a file or a core.
    )
    inner_syncs: float = 0.0  # The script's own waits for the GPU within a forward or backward pass.

    def with_heavy_operators(self, seconds: float) -> StepTime:
        """Gives the same step, with as much of `seconds` in heavy operators as it has room for."""
        room = self.seconds - self.data_seconds - (self.python_seconds or 0.0)
        other = max(0.0, room - seconds)
        compiled = min(self.compiled_seconds, other)
        return replace(
            self,
            heavy_operator_seconds=min(seconds, room),
            other_seconds=other,
            compiled_seconds=compiled,
            waiting_seconds=min(self.waiting_seconds, other - compiled),
        )


class CpuFallback(Struct, frozen=True):
    """An operator that the GPU has no kernel for. Calls and seconds are of each step."""

    operator: str
    location: str
    calls: float
    seconds: float


class SlowLine(Struct, frozen=True):
    """A line of the user's that takes time outside the model. Seconds and calls are of each step."""

    location: str
    seconds: float
    callee: str = ""  # The library's function in which most of that time goes.
    small_calls: float = 0.0  # Of operators, where their number is what costs the time.


class WholeRun(Struct, frozen=True):
    """Says where the time of the recorded run went, in seconds."""

    parts: dict[str, float]
    finished: bool
    unreached_model: str | None = None  # The class of one that was to follow the loop.


class Profile(Struct, frozen=True):
    step_kind: StepKind | None  # None where no step finished.
    step_seconds: list[float]
    warm_up_steps: int
    step: StepTime
    operators: list[OperatorProfile]  # Costliest first.
    peak_memory_bytes: int
    threads: int
    loader_workers: int | None = None  # None without a DataLoader.
    first_non_finite_step: int | None = None
    host_syncs: dict[str, float] = field(default_factory=dict)  # By line, in each step.
    recompiles: list[int] = field(default_factory=list)  # The later steps in which a graph was compiled.
    cpu_fallbacks: list[CpuFallback] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # GPU variables that the script set itself.
    gpu_peak_bytes: int = 0
    warmed_up: bool = False  # Before the recording began.
    graph: GraphWork | None = None  # None unless the script is TensorFlow's.
    phases: dict[str, float] = field(default_factory=dict)  # Shares of the steady step, in their order.
    slow_lines: list[SlowLine] = field(default_factory=list)  # Costliest first.
    whole_run: WholeRun | None = None
    hook_seconds: float = 0.0  # Of the step, the most that may be the cost of recording it.

    @property
    def on_gpu(self) -> bool:
        if not self.operators:  # As when a graph is replayed.
            return self.gpu_peak_bytes > 0 or self.step.gpu_busy_seconds is not None
        return any(each.on_gpu for each in self.operators)

    @property
    def searches_at_new_sizes(self) -> bool:
        """Tells whether a GPU's library keeps meeting new sizes, at each of which it may search or compile."""
        return any(
            each.new_size_share
            and each.on_gpu
            and (each.problem.operator in CONVOLUTIONS or each.backend == "MIOpen")
            for each in self.operators
        )

    @property
    def has_long_searches(self) -> bool:
        """Tells whether MIOpen takes so long at each new size that no race can afford to let it search."""
        return any(each.has_long_search for each in self.operators)

    def scaled_to(self, seconds: float) -> Profile:
        """Gives the same profile for a step of this length, with each part at its share.

        What the hooks cost comes off Python's part first.
        """
        step, taken = self.step, 0.0
        if step.python_seconds and step.seconds > seconds:
            least = min(step.python_seconds / step.seconds, _LEAST_PYTHON_SHARE) * seconds
            taken = min(step.seconds - seconds, self.hook_seconds, step.python_seconds - least)
            step = replace(step, seconds=step.seconds - taken, python_seconds=step.python_seconds - taken)
        factor = seconds / step.seconds if step.seconds else 1.0
        parts = {name: part * factor for name in _STEP_PARTS if (part := getattr(step, name))}
        operators = [
            replace(each, seconds_per_step=each.seconds_per_step * factor) for each in self.operators
        ]
        taken_a_call = taken / (sum(each.calls_per_step for each in self.operators) or 1.0)
        lines = [
            replace(each, seconds=max(0.0, each.seconds - each.small_calls * taken_a_call) * factor)
            for each in self.slow_lines
        ]
        return replace(
            self, step=replace(step, **parts), operators=operators, slow_lines=lines, hook_seconds=0.0
        )

    @property
    def steady(self) -> bool:
        """Tells whether first-call cost could be left out."""
        return self.warmed_up or 0 < self.warm_up_steps < len(self.step_seconds)
