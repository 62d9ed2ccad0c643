"""Turns well-known messages into findings, one for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from uncliff.doctor.rules import setup_check
from uncliff.doctor.rules.frameworks import WRONG_FRAMEWORK_BUILD
from uncliff.doctor.rules.libraries import KERNEL_COMPILE_FAILED
from uncliff.doctor.rules.memory import OUT_OF_MEMORY
from uncliff.doctor.rules.runtime import INSTALL_INCOMPLETE, MIXED_STACKS, ONE_INDEX, RUNTIME_FAILED
from uncliff.model.facts import Facts, Topic
from uncliff.model.report import Finding, Severity
from uncliff.rules.gpu_host import GPU_TIMER_BROKEN, LAUNCH_BOUND
from uncliff.rules.gpu_kernels import ATTENTION_FALLBACK
from uncliff.rules.rule import GITHUB, Rule
from uncliff.rules.script import HOST_SYNC, RECOMPILES
from uncliff.rules.slow_kernel import SLOW_KERNEL

LIBRARY_FAILED = Rule(
    code="library-failed",
    severity="error",
    link="first kernel",
    explanation="MIOpen or a matrix library returned an error, and the text shows no reason for it.",
    applies_to="PyTorch on ROCm.",
    fix="Update the wheel. `MIOPEN_LOG_LEVEL=5` shows MIOpen's reason, and `torch.backends.cudnn.enabled = False` "
    "bypasses it.",
    sources=(f"{GITHUB}/ROCm/TheRock/issues/1180", f"{GITHUB}/sgl-project/sglang/issues/29590"),
)
PEER_ACCESS_FAILED = Rule(
    code="peer-access-failed",
    severity="error",
    link="runtime",
    explanation="One process cannot share GPU memory with another, so RCCL does not start. Some container images "
    "choose a way of sharing that the host's driver lacks.",
    applies_to="Several AMD GPUs.",
    fix="Try `export HSA_ENABLE_IPC_MODE_LEGACY=0`. `export NCCL_P2P_DISABLE=1` avoids it, with slower collectives.",
    sources=(f"{GITHUB}/ROCm/rocm-systems/issues/2209", f"{GITHUB}/ROCm/vllm/issues/390"),
)
COLLECTIVE_TIMEOUT = Rule(
    code="collective-timeout",
    severity="error",
    link="runtime",
    explanation="A rank waited for the others until its time ran out. In the first collective, the GPUs usually "
    "cannot reach each other. Later, a rank has usually died, is busy elsewhere, or has made other calls.",
    applies_to="Several GPUs, with RCCL or NCCL.",
    fix="Read the log of the rank that did not time out. `TORCH_DISTRIBUTED_DEBUG=DETAIL` finds calls that differ.",
    sources=(f"{GITHUB}/ROCm/vllm/issues/390", f"{GITHUB}/vllm-project/vllm/issues/5484"),
)
_REASONS: tuple[Topic, ...] = (
    "timer",
    "compile failed",
    "no solver",
    "no kernel image",
    "user database",
    "out of memory",
    "GPU fault",
    "BLAS refused",
)


class Symptom(NamedTuple):
    topic: Topic
    rule: Rule
    message: str  # "{}" stands for the topic's value.
    fix: str | None = None
    severity: Severity | None = None
    when: str = ""  # A pattern for the value. Of a topic's rows, the first that fits holds.
    unless: tuple[Topic, ...] = ()


_S = Symptom
_SYMPTOMS = (
    _S(
        "no distributed",
        WRONG_FRAMEWORK_BUILD,
        "This PyTorch was built without torch.distributed, as AMD's builds for Windows have been.",
        "Update the wheel and the package that imports it, or use WSL.",
    ),
    _S(
        "runtime crashed",
        RUNTIME_FAILED,
        "{} crashed with an access violation.",
        "Update the driver and install the wheel for this card. Beside an integrated GPU, choose the card with "
        "HIP_VISIBLE_DEVICES and connect the display to it.",
    ),
    _S(
        "kernel too large",
        KERNEL_COMPILE_FAILED,
        "A Triton kernel needs {} bytes of shared memory, more than this GPU has.",
        "Give it smaller blocks or `num_stages=1`, or use PyTorch's own operator.",
    ),
    _S(
        "timer",
        GPU_TIMER_BROKEN,
        "MIOpen timed a kernel at zero or less: the GPU's timer is wrong, or that kernel failed.",
        when="MIOpen",
    ),
    _S("timer", GPU_TIMER_BROKEN, "The GPU's event timer reads zero or less for real work."),
    _S(
        "solver library missing",
        INSTALL_INCOMPLETE,
        "MIOpen cannot load its Composable Kernel convolutions for {}, so slower solvers serve.",
        "Install the wheel again with the packages for this card, or a newer one. Until then, time the job with "
        "`torch.backends.cudnn.enabled = False`.",
        "warning",
        when=r"gfx(?:90[8a]|942|950|11\d\d|120\d)",
    ),
    _S(
        "solver library missing",
        INSTALL_INCOMPLETE,
        "MIOpen has no Composable Kernel convolutions for {}.",
        "None is needed: other solvers serve.",
        "info",
    ),
    _S("library failed", LIBRARY_FAILED, "MIOpen failed with {}.", when="miopen", unless=_REASONS),
    _S(
        "library failed",
        LIBRARY_FAILED,
        "A matrix product failed with {}.",
        "Update the wheel, avoid 8-bit floats, or `export TORCH_BLAS_PREFER_HIPBLASLT=0`.",
        unless=_REASONS,
    ),
    _S("peer access", PEER_ACCESS_FAILED, "The GPUs' processes cannot share memory."),
    _S(
        "collective timeout",
        COLLECTIVE_TIMEOUT,
        "The first collective never finished, so the GPUs may be unable to reach each other.",
        "Try `export NCCL_P2P_DISABLE=1`. If that helps, boot with `iommu=pt` and switch ACS off in the firmware.",
        when="1$",
    ),
    _S("collective timeout", COLLECTIVE_TIMEOUT, "A collective timed out, because not every rank joined it."),
    _S(
        "capture failed",
        HOST_SYNC,
        "Something waited for the GPU while a graph was being captured, which ends the capture.",
        "Keep `.item()`, `.cpu()` and branches on tensors out of the captured code, and call it once beforehand.",
        "error",
    ),
    _S(
        "profiler hung",
        RUNTIME_FAILED,
        "The profiler waits for a kernel that it has lost track of, as rocprofiler-sdk 1.3.2 can.",
        "Update ROCm's profiler, or run without it.",
        "warning",
    ),
    _S(
        "loader memory",
        OUT_OF_MEMORY,
        "The DataLoader's workers ran out of the host's shared memory. The GPU's memory is not the cause.",
        "Start the container with `--ipc=host` or `--shm-size=8g`, or use fewer workers.",
    ),
    _S(
        "share on CPU",
        OUT_OF_MEMORY,
        "{}% of the model does not fit on the GPU. The CPU computes that part.",
        "Use a smaller quantisation or context.",
    ),
    _S(
        "memory taken",
        OUT_OF_MEMORY,
        "Only {} GiB of the GPU were free as the server started.",
        "End the GPU's other jobs, which `amd-smi process` or `nvidia-smi` lists, or lower `--gpu-memory-utilization`.",
    ),
    _S(
        "no flash attention",
        ATTENTION_FALLBACK,
        "The flash-attn package has no kernels for this card.",
        'Use PyTorch\'s own attention, as with `attn_implementation="sdpa"`. On a Radeon, flash-attn can '
        "instead be built and run with `FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE`.",
        "error",
    ),
    _S(
        "graphs skipped",
        LAUNCH_BOUND,
        "torch.compile did not capture a graph, and launches each kernel by itself. Its reason: {}.",
        "Keep the compiled function's tensors on one GPU, and do not write to its inputs.",
        "info",
    ),
    _S(
        "no cache room",
        OUT_OF_MEMORY,
        "The model's weights leave too little of the GPU's memory for its key-value cache.",
        "Lower `--max-model-len`, raise `--gpu-memory-utilization`, or use a quantised model.",
    ),
    _S(
        "no Triton",
        INSTALL_INCOMPLETE,
        "torch.compile needs Triton for a GPU, and none that works is installed.",
        "Install the Triton that your PyTorch's index offers. Where it has none, do without torch.compile.",
    ),
    _S(
        "no provider",
        WRONG_FRAMEWORK_BUILD,
        "ONNX Runtime is a build for the CPU alone, so its {} provider is ignored.",
        "Install a build for the GPU in its place. On AMD, ask for MIGraphXExecutionProvider: 1.23 dropped ROCm's.",
        "warning",
    ),
    _S(
        "fused kernels absent",
        SLOW_KERNEL,
        "Transformers lacks the fused kernels of this model's recurrent layers, and loops over PyTorch's operators.",
        "Install the packages that its message names.",
    ),
    _S(
        "extension failed",
        MIXED_STACKS,
        "{} was built for another edition of PyTorch.",
        ONE_INDEX,
        "error",
        when="torch",
    ),
    _S(
        "extension failed",
        MIXED_STACKS,
        "{} has no library for this build of PyTorch.",
        "Install its build for this GPU and this PyTorch, or do without it.",
        "error",
    ),
    _S(
        "tiled retry",
        OUT_OF_MEMORY,
        "The VAE ran out of memory, and started again in tiles.",
        "Use the tiled VAE node from the start, so that the failed attempt is saved.",
    ),
    _S(
        "mapping failed",
        OUT_OF_MEMORY,
        "The driver cannot map more of the host's memory for the GPU.",
        "Load the model without mapping its file (`--no-mmap` in llama.cpp), or load a smaller one.",
    ),
    _S(
        "partly loaded",
        OUT_OF_MEMORY,
        "{} MB of a model do not fit on the GPU, and are copied in at every step.",
        "A smaller or quantised model avoids the copies.",
        "info",
    ),
    _S(
        "layers on GPU",
        OUT_OF_MEMORY,
        "Only {} layers are on the GPU. The CPU computes the others.",
        "Use a smaller quantisation or context, or raise `-ngl` if you set it.",
    ),
    _S(
        "sliced attention",
        ATTENTION_FALLBACK,
        "ComfyUI computes attention in slices, without a fused kernel.",
        "Time it with `--use-pytorch-cross-attention` and `TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1`.",
        "info",
        unless=("attention",),
    ),
    _S(
        "recompile limit",
        RECOMPILES,
        "torch.compile compiled one function {} times, and runs it uncompiled from then on.",
        "`TORCH_LOGS=recompiles` shows what changes. For sizes, compile with `dynamic=True`.",
        "warning",
    ),
)


@setup_check
def symptoms(facts: Facts) -> Iterator[Finding]:
    left = dict(facts.topics)
    for each in _SYMPTOMS:
        if (fact := left.get(each.topic)) and re.match(each.when, fact.value):
            del left[each.topic]
            if facts.topics.keys().isdisjoint(each.unless):
                yield each.rule.finding(
                    each.message.format(fact.value), fact.evidence, each.fix, each.severity
                )
