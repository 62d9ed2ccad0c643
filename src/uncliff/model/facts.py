"""Defines what is known of one machine, whether it was inspected or described in pasted text.

Absent means unknown.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from uncliff.operators.problem import Problem

SNAPSHOT_VERSION = 1
MOST_EVIDENCE = 3

Vendor = Literal["amd", "nvidia", "apple"]
FrameworkBuild = Literal["rocm", "cuda", "metal", "cpu"]
Stage = Literal["import", "devices", "first kernel", "speed"]

# Snapshots store these names: add to them, and never rename one.
Topic = Literal[
    # States, with their values.
    "system",  # Linux, WSL, Windows or macOS.
    "distribution",
    "kernel",
    "processor",
    "usable CPUs",
    "container",
    "container devices",  # What a `docker run` line leaves out.
    "inspected",  # By doctor, and not pasted.
    "PCI scan",  # Present when `gpus` is known to be complete.
    "environment",  # Present when `variables` is.
    "amdgpu",  # "loaded" or "missing", as is the next.
    "nvidia",
    "driver version",
    "module parameters",
    "blacklist",
    "IOMMU",
    "NUMA balancing",
    "kfd",  # "open", "missing", "denied" or "failing", as are the next two.
    "render nodes",
    "nvidia nodes",
    "kfd group",  # Which alone may open it.
    "groups",
    "runtime",  # The tool that listed the GPUs through it.
    "ROCm",
    "ROCm installs",
    "repositories",
    "HIP platform",
    "MIOpen",
    "MIOpen databases",
    "script device",
    "first step",  # Seconds, as is the next.
    "later steps",
    "new shape",  # Seconds of a call at a shape not seen before, and of its repeat.
    "same shape",
    "slow prompt",  # Seconds outside ComfyUI's samplers, as is the next.
    "fast prompt",
    "model loaded",  # In the slow prompt, with no sign that decoding was slow.
    "MIOpen off",
    "dedicated memory",  # An integrated GPU's, in MiB, as are the next three.
    "shared memory",
    "host memory",
    "offered memory",  # By the runtime.
    "profiled steps",  # "first" or "steady".
    "profile totals",  # The GPU's time over the host's.
    "other back end",  # DirectML or ZLUDA, which reach a Radeon from a build for something else.
    "clock under load",  # In MHz, as a writer tells it.
    "solved",  # The writer's last word is that it works.
    # Messages, some with a detail as their value.
    "atomics rejected",
    "driver failed",
    "outside group",
    "runtime failed",
    "driver build failed",
    "driver too old",
    "driver mismatch",
    "module rejected",
    "GPU fault",
    "IOMMU warning",
    "half installed",
    "repository error",
    "tool not found",
    "library missing",
    "library mismatch",
    "foreign extension",
    "MSVC missing",
    "executable stack",
    "WSL runtime",
    "translated Python",
    "no device",
    "no GPU support",
    "no kernel image",
    "invalid override",
    "search",
    "exhaustive search",
    "naive chosen",
    "naive named",
    "workspace",
    "system database",
    "user database",
    "networked database",
    "no solver",
    "compile failed",
    "attention",
    "BLAS refused",
    "CPU fallback",
    "too many workers",
    "non-finite loss",
    "out of memory",
    "tiled retry",
    "mapping failed",
    "partly loaded",
    "layers on GPU",
    "timer",
    "solver library missing",
    "library failed",
    "extension failed",
    "peer access",
    "sliced attention",
    "recompile limit",
    "no distributed",
    "runtime crashed",
    "kernel too large",
    "prompts",  # How many of ComfyUI's were timed.
    "slower later",  # The seconds of a sampler's step in a prompt, and in a later one with the same steps.
    "same work",  # The writer says that those prompts were alike.
    "spilled",  # Gigabytes that Windows keeps in the host's memory for a full GPU.
    "peak memory",  # The allocator's, in MiB.
    "share on CPU",  # Of Ollama's model, in percent.
    "no cache room",
    "memory taken",
    "no flash attention",
    "graphs skipped",
    "capture failed",
    "collective timeout",
    "profiler hung",
    "loader memory",
    "no Triton",
    "no provider",
    "fused kernels absent",
]


class Fact(Struct, frozen=True):
    value: str
    evidence: list[str]


class Variable(Struct, frozen=True, omit_defaults=True):
    value: str
    evidence: list[str]
    for_one_command: bool = False


class Gpu(Struct, omit_defaults=True):
    vendor: Vendor
    name: str | None = None
    architecture: str | None = None  # The silicon's own.
    shown_as: str | None = None  # By the runtime, which an override deceives.
    compute_units: int | None = None
    integrated: bool | None = None
    index: int | None = None  # In the runtime's order, which rocm-smi does not share.
    pci_address: str | None = None
    pci_device: str | None = None
    driver: str | None = None
    link_lanes: int | None = None  # At the narrowest point on the way to the processor.
    most_lanes: int | None = None
    busy_percent: float | None = None
    clock_megahertz: float | None = None
    power_level: str | None = None
    only_named: bool = False  # In prose, not by a tool.
    evidence: list[str] = field(default_factory=list)


class Framework(Struct, omit_defaults=True):
    name: Literal["PyTorch", "TensorFlow"]
    version: str | None = None
    build: FrameworkBuild | None = None
    architectures: list[str] = field(default_factory=list)
    sees_gpu: bool | None = None
    device: str | None = None  # Its default GPU's name.
    threads: int | None = None
    passed: list[Stage] = field(default_factory=list)
    failed: Stage | None = None
    failure: str | None = None  # Completes "The probe ...".
    timed_out: bool = False
    evidence: list[str] = field(default_factory=list)


class Measurement(Struct, frozen=True, omit_defaults=True):
    work: str  # Two figures compare only if this is equal.
    device: str | None  # "CPU", a card or a back end; None for the machine's GPU.
    seconds: float  # For a rate, the time of one item.
    evidence: list[str]
    dtype: str | None = None
    flops: float | None = None  # Done in that time, as is the next.
    bytes_moved: float | None = None
    relative: bool = False  # The text gives only a ratio, so `seconds` has no unit.


class Operation(Struct, omit_defaults=True):
    """A convolution or a matrix product in a library's log."""

    problem: Problem
    evidence: list[str]
    calls: int = 0
    solver: str | None = None
    seconds: float | None = None
    naive_seconds: float | None = None  # In the search.


class ProfileRow(Struct, frozen=True):
    kind: Literal[
        "naive convolution",
        "communication",
        "data loading",
        "launches",
        "math attention",
        "operator",
        "CPU operator",
        "kernel",
    ]
    share: float | None  # Of the GPU's time for a kernel, else of the host's.
    evidence: list[str]
    name: str = ""  # Of an operator or a kernel, as is the next.
    seconds: float = 0.0  # Its own time in one call.


class Facts(Struct, omit_defaults=True):
    gpus: list[Gpu] = field(default_factory=list)
    frameworks: list[Framework] = field(default_factory=list)
    topics: dict[Topic, Fact] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    packages: dict[str, Fact] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    profile: list[ProfileRow] = field(default_factory=list)

    def learn(self, topic: Topic, value: str, *evidence: str) -> None:
        """Records a fact. The first value stands, unless it says that a part works and this one does not."""
        known = self.topics.get(topic)
        if known is None or (known.value in ("loaded", "open") and value != known.value):
            self.topics[topic] = Fact(value, list(evidence[:MOST_EVIDENCE]))
        elif known.value == value or not (known.value and value):
            lines = list(dict.fromkeys([*known.evidence, *evidence]))
            self.topics[topic] = Fact(known.value or value, lines[:MOST_EVIDENCE])

    def value(self, topic: Topic) -> str | None:
        return self.topics[topic].value if topic in self.topics else None

    def number(self, topic: Topic) -> float | None:
        try:
            return float(self.value(topic) or "")
        except ValueError:
            return None

    def evidence(self, *topics: Topic) -> list[str]:
        return [line for topic in topics if topic in self.topics for line in self.topics[topic].evidence]

    def framework(self, name: Literal["PyTorch", "TensorFlow"]) -> Framework:
        """Adds it if it is new."""
        if all(each.name != name for each in self.frameworks):
            self.frameworks.append(Framework(name))
        return next(each for each in self.frameworks if each.name == name)


class Snapshot(Struct, frozen=True, kw_only=True):
    """Holds what `uncliff doctor --save` writes: facts and no findings, so later rules can judge it."""

    format: Literal["uncliff-snapshot"] = "uncliff-snapshot"
    format_version: int = SNAPSHOT_VERSION
    facts: Facts
