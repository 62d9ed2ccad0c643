"""Defines which candidate serves which problem, and the process settings. Data, never code."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from uncliff.model.graph import Xla
from uncliff.model.machine import Machine
from uncliff.model.race import Race
from uncliff.model.strides import outputs_alike, row_major_outputs
from uncliff.operators.convolution import Convolution
from uncliff.operators.cost import work
from uncliff.operators.lookup import structure_of
from uncliff.operators.problem import CONVOLUTIONS, LINEAR_PRODUCTS, MATRIX_PRODUCTS, Problem
from uncliff.operators.sizes import (
    Operands,
    Reach,
    SizeRange,
    Sizes,
    fixed_sizes,
    is_dense,
    laid_out_alike,
    layer_key,
    resized,
    sizes_of,
)

PLAN_VERSION = 1
MOST_MEMORY_GROWTH = 1.15  # Of the peak, under a plan.

_DatabaseFile = Annotated[str, Meta(pattern=r"\A\w[\w.+-]{0,200}\.(udb|ufdb)(\.txt)?\Z")]


class PlanEntry(Struct, frozen=True, omit_defaults=True):
    candidate: str
    speedup: float
    problem: Problem
    outputs: Operands  # As stock returns them.
    sizes: SizeRange | None = None
    lowers_precision: bool = False
    unsafe: bool = False  # Chosen under --unsafe-fixes. Without this, an unsafe candidate is not applied.
    reach: Reach | None = None

    def __post_init__(self) -> None:
        if not self.outputs or not all(is_dense(output) for output in self.outputs if output):
            raise ValueError("the outputs' strides do not fit their shapes")
        own_sizes = sizes_of(self.problem)
        if own_sizes is None and self.problem.operator in (*CONVOLUTIONS, *MATRIX_PRODUCTS):
            raise ValueError(f"the operands or options do not fit {self.problem.operator}")
        if self.sizes and not (own_sizes and self.sizes.holds(own_sizes)):
            raise ValueError("the range of sizes leaves out the problem's own")

    @property
    def packs_weights(self) -> bool:
        return self.candidate.startswith("packed-")

    def covers(self, problem: Problem) -> bool:
        """Tells whether the problem's sizes lie among those that were seen, or were raced as a range."""
        if problem.on_any_card() == self.problem.on_any_card():
            return True
        sizes = self.sizes and sizes_of(problem)
        return bool(self.sizes and sizes and self.sizes.holds(sizes))

    def reaches(self, problem: Problem) -> bool:
        sizes = self.reach and sizes_of(problem)
        return bool(self.reach and sizes and self.reach.holds(sizes, work(problem)))

    def outputs_for(self, problem: Problem) -> Operands | None:
        """Returns what stock would for a problem that this entry serves, and None for any other."""
        problem = replace(problem, device=self.problem.device) if self._same_kind(problem) else problem
        if problem == self.problem:
            return self.outputs
        if problem.operator != self.problem.operator or not (self.covers(problem) or self.reaches(problem)):
            return None
        other = resized(self.problem, self.outputs, sizes_of(problem) or ())
        if other is None or not laid_out_alike(other[0], problem):
            return None
        if (structure := structure_of(problem)) and structure.strides == "contiguous":
            return other[1]
        return outputs_alike(self.problem.operands, self.outputs, problem.operands, other[1])

    def _same_kind(self, problem: Problem) -> bool:
        return problem.device != self.problem.device and problem.device_type == self.problem.device_type


def _kind_key(problem: Problem) -> Hashable:
    """Returns a key that is equal for the layers to which a library gives the same kind of kernel."""
    layer = Convolution.of(problem)
    form = layer and (layer.rank, layer.transposed, layer.depthwise, layer.groups > 1)
    return problem.operator, problem.device_type, problem.dtype, form


class Settings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    keep_freed_memory: bool = False
    return_freed_memory: bool = False  # Large tensors stay out of the heap, where their holes raise the peak.
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    xla: Xla | None = None  # TensorFlow only.


class StartupSettings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Holds the settings that must precede the framework's import."""

    flush_denormals: bool = False  # Threads inherit it only from the one that starts them.
    # A GPU library reads these once, or keeps the first kernel that it picks for a shape.
    cudnn_benchmark: bool = False
    miopen_nhwc: Literal["on", "off"] | None = None
    miopen_database: dict[_DatabaseFile, bytes] = {}  # Tuned records, by file.
    tunable_results: str = ""  # TunableOp's, as its CSV.
    miopen_fast_find: bool = False
    miopen_search_cutoff: bool = False
    rocblas: Literal["tensile", "hipblaslt"] | None = None  # The kernels that it is to use.
    experimental_attention: bool = False
    ck_attention: bool = False
    onednn: bool | None = None  # TensorFlow only, as is the next.
    inter_op_threads: Annotated[int, Meta(ge=1, le=4096)] | None = None


BOTH_PASSES = 2.5  # A module's time in training, as a multiple of its forward pass's.
OptimizerForm = Literal["loop", "foreach", "fused"]
CLIPPING = "clipping"  # Of gradients. It is raced like the rule of an update.
LEAST_OPTIMIZER_SPEEDUP = 1.3  # Each form has had only a few turns.
# An argument's place or name, and one of its axes.
_Axis = Annotated[str, Meta(pattern=r"\A\w+:\d+\Z")]
ModuleStrategy = Literal["replay", "compile", "graph"]


class Region(Struct, frozen=True, omit_defaults=True):
    """A fix above the operator."""

    kind: Literal["optimizer", "module"]
    target: str  # The rule of an update ("adam", "adamw", "sgd", "clipping"), or a class's qualified name.
    strategy: OptimizerForm | ModuleStrategy
    speedup: float
    # The rest are of a module.
    call: str = ""  # A digest of its layers, its mode and its arguments' ranks. Empty for all its calls.
    dynamic: bool = False  # Its sizes vary.
    compile_seconds: float = 0.0
    axes: tuple[_Axis, ...] | None = None  # Those of its tensor arguments that vary. None for all.

    def __post_init__(self) -> None:
        if (self.kind == "module") != (self.strategy in get_args(ModuleStrategy)):
            raise ValueError(f'"{self.strategy}" is no strategy for the kind "{self.kind}"')


def entries_from(races: list[Race]) -> list[PlanEntry]:
    return [
        PlanEntry(
            won.candidate,
            round(won.speedup, 2),
            race.problem,
            race.outputs,
            race.sizes,
            won.lowers_precision,
            won.unsafe,
            race.reach,
        )
        for race in races
        if (won := race.winner)
    ]


def layer_digests(problem: Problem) -> tuple[str, str]:
    """Returns short names for a problem's layer, and for that layer at about these sizes."""
    sizes = sizes_of(problem) or ()
    weight: tuple[int, ...] = ()
    if sizes and problem.operator in LINEAR_PRODUCTS:
        left = problem.operand(-2)  # It is transposed in a weight's gradient, which sums over the batch.
        weight = sizes[::2] if left.strides[0] < left.strides[1] else sizes[1:]
    layer = repr((layer_key(problem), weight))
    scale = repr([size.bit_length() for size in sizes])
    return f"{zlib.crc32(layer.encode()):08x}", f"{zlib.crc32((layer + scale).encode()):08x}"


def layers_beside(entries: list[PlanEntry], problems: Iterable[Problem]) -> str:
    """Lists, for `Plan.seen_layers`, the layers of the operators that these entries serve."""
    operators = {entry.problem.operator for entry in entries}
    digests = {digest for each in problems if each.operator in operators for digest in layer_digests(each)}
    return " ".join(sorted(digests))


class Plan(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal["uncliff-plan"] = "uncliff-plan"
    format_version: int = PLAN_VERSION
    machine: Machine
    settings: Settings = field(default_factory=Settings)
    startup_settings: StartupSettings = field(default_factory=StartupSettings)
    layout: Literal["channels-last"] | None = None  # Only in old plans. It changed strides, so it is ignored.
    entries: list[PlanEntry] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    seen_layers: str = ""  # Digests, which tell a layer that was left to stock from one that was never seen.
    other_machines: list[Plan] = field(default_factory=list)  # For a mixed cluster's other kinds of rank.

    @property
    def module_regions(self) -> list[Region]:
        return [each for each in self.regions if each.kind == "module"]

    @property
    def optimizer_regions(self) -> list[Region]:
        return [each for each in self.regions if each.kind != "module"]

    @property
    def compile_seconds(self) -> float:
        return sum(each.compile_seconds for each in self.regions)

    @property
    def empty(self) -> bool:
        return self == Plan(machine=self.machine, seen_layers=self.seen_layers)


class EntryIndex:
    """Finds the entries that serve a problem on any card."""

    def __init__(self, entries: list[PlanEntry]) -> None:
        self._exact: dict[Problem, PlanEntry] = {}
        self._operators: set[str] = set()
        self._ranged: dict[Hashable, list[PlanEntry]] = {}
        self._reaching: dict[Hashable, list[_Reaching]] = {}
        for entry in entries:
            self.add(entry)

    def add(self, entry: PlanEntry) -> None:
        problem = entry.problem
        self._exact[problem.on_any_card()] = entry
        if entry.sizes or entry.reach:
            self._operators.add(problem.operator)
        if entry.sizes:
            self._ranged.setdefault((problem.operator, fixed_sizes(problem)), []).append(entry)
        if entry.reach:
            is_row_major = problem.operator in CONVOLUTIONS and row_major_outputs(problem) == entry.outputs
            known = _Reaching(entry, entry.reach, fixed_sizes(problem), work(problem), is_row_major)
            self._reaching.setdefault(_kind_key(problem), []).append(known)

    def find(self, problem: Problem) -> tuple[PlanEntry, Operands] | None:
        return next(self.matches(problem), None)

    def matches(self, problem: Problem) -> Iterator[tuple[PlanEntry, Operands]]:
        """Yields each with stock's outputs: an exact one, ranges, then those that reach it, nearest first."""
        if entry := self._exact.get(problem.on_any_card()):
            yield entry, entry.outputs
            return
        if problem.operator not in self._operators or (sizes := sizes_of(problem)) is None:
            return
        for entry in self._ranged.get((problem.operator, fixed_sizes(problem)), ()):
            if entry.sizes and entry.sizes.holds(sizes) and (outputs := entry.outputs_for(problem)):
                yield entry, outputs
        for near in self._nearest(problem, sizes):
            # The first way is the quicker, and the only one for another convolution's weight and options.
            plain = row_major_outputs(problem) if near.is_row_major else None
            if outputs := plain or near.entry.outputs_for(problem):
                yield near.entry, outputs

    def could_serve_along(self, problem: Problem, axis: int) -> bool:
        """Tells whether any entry might serve this problem at another value of one of its sizes."""
        sizes, fixed = sizes_of(problem) or (), fixed_sizes(problem)
        for entry in self._exact.values():
            if entry.problem.operator != problem.operator or (own := sizes_of(entry.problem)) is None:
                continue
            ranges = filter(
                None, (SizeRange(own, own), entry.sizes, entry.reach.sizes if entry.reach else None)
            )
            if any(
                it.holds((*sizes[:axis], *it.smallest[axis : axis + 1], *sizes[axis + 1 :])) for it in ranges
            ) and ((entry.reach and entry.reach.any_layer) or fixed_sizes(entry.problem) == fixed):
                return True
        return False

    def _nearest(self, problem: Problem, sizes: Sizes) -> list[_Reaching]:
        if not (reaching := self._reaching.get(_kind_key(problem))):
            return []
        fixed, amount = fixed_sizes(problem), work(problem)
        near = [
            each
            for each in reaching
            if (each.reach.any_layer or each.fixed == fixed) and each.reach.holds(sizes, amount)
        ]
        return sorted(near, key=lambda each: (each.fixed != fixed, abs(math.log(each.work / amount))))


class _Reaching(NamedTuple):
    entry: PlanEntry
    reach: Reach
    fixed: Hashable
    work: int
    is_row_major: bool  # Of a convolution.


class Decision(Struct, frozen=True, omit_defaults=True):
    problem: Problem
    entry: PlanEntry | None = None  # None where stock won.
    final: bool = False  # Shapes like this one need no further race.
    stock_seconds: float = 0.0  # Of one call, where a candidate won.


class RegionDecision(Struct, frozen=True, omit_defaults=True):
    region: Region  # With the speed-up that it measured, which may be no gain.
    repaid: bool = False  # In the last run, it saved more time than its tracing took.
    # Where it is yet to be tried, the allowance that earlier runs left for that.
    unspent_seconds: float = 0.0


class Decisions(Struct, frozen=True):
    """Holds what racing without a plan has settled on one machine."""

    machine: Machine
    threads: int
    decisions: list[Decision]
    regions: list[RegionDecision] = field(default_factory=list)
