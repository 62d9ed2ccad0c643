"""Says why memory ran out, and how much of the machine's an integrated GPU may use."""

from __future__ import annotations

import re
from collections.abc import Iterator

from uncliff.doctor.rules import setup_check
from uncliff.doctor.rules.selection import working_gpus
from uncliff.model.facts import Facts
from uncliff.model.report import Finding
from uncliff.model.units import duration
from uncliff.rules.rule import GITHUB, PYTORCH_ISSUES, ROCM_ISSUES, Rule

_COMFYUI = f"{GITHUB}/Comfy-Org/ComfyUI/issues"
_GIGABYTES = {"GiB": 1.0, "MiB": 2.0**-10, "KiB": 2.0**-20, "bytes": 2.0**-30}
_AMOUNT = r"(\d{1,9}(?:\.\d{1,3})?) ([GMK]iB|bytes)"
# In the message of PyTorch's allocator, now and before 2.1.
_FIGURES = {
    "wanted": f"allocate {_AMOUNT}",
    "total": f"capac?it?y of {_AMOUNT}|{_AMOUNT} total capacity",
    "free": f"{_AMOUNT} (?:is )?free",
    "allowed": f"{_AMOUNT} allowed",
    "used": f"{_AMOUNT} (?:is allocated by|already allocated)",
    "unused": f"{_AMOUNT} is reserved by",
    "reserved": f"{_AMOUNT} reserved in total",
}

OUT_OF_MEMORY = Rule(
    code="out-of-memory",
    explanation="The device ran out of memory, or a program took a slower path because it did. Fragmentation is "
    "the cause where the allocator holds enough unused memory for the request, but not in one piece.",
    applies_to="Any GPU.",
    fix="Use a smaller batch or picture, half precision or tiles, and end the GPU's other jobs.",
    sources=(f"{PYTORCH_ISSUES}/175431", f"{ROCM_ISSUES}/5405", f"{GITHUB}/ollama/ollama/issues/8447"),
)
APU_MEMORY_LIMIT = Rule(
    code="apu-memory-limit",
    severity="info",
    link="runtime",
    explanation="An integrated GPU may use the memory set aside in the firmware, or the part that Linux shares "
    "with it, which is half by default. It is a warning when the runtime offers much less than either.",
    applies_to="Strix Halo on Linux.",
    fix="Set the firmware's share to its least, and boot with `ttm.pages_limit=N`, at 262144 for each GiB.",
    sources=(
        f"{GITHUB}/ROCm/rocm-systems/issues/351",
        f"{GITHUB}/ROCm/TheRock/issues/1054",
        f"{PYTORCH_ISSUES}/107605",
    ),
)

MEMORY_SPILL = Rule(
    code="memory-spill",
    explanation="The GPU's own memory is full, and the driver keeps the rest in the host's, across PCIe. The job "
    "gets no error, and runs several times slower. ComfyUI can come to this in its second prompt, with memory that "
    "the first left behind.",
    applies_to="Windows and WSL; ComfyUI on any system.",
    fix="Use a smaller batch or picture, and close the GPU's other programs. In ComfyUI, try `--reserve-vram 2` or "
    "`--disable-smart-memory`, or free its memory between prompts.",
    sources=(f"{_COMFYUI}/9922", f"{_COMFYUI}/12672", f"{_COMFYUI}/14475"),
)


def _is_strix_halo(facts: Facts) -> bool:
    return {gpu.architecture for gpu in working_gpus(facts)} == {"gfx1151"}


@setup_check
def out_of_memory(facts: Facts) -> Iterator[Finding]:
    if "out of memory" in facts.topics:
        cause, fix = _cause(facts.value("out of memory") or "")
        if not fix and _is_strix_halo(facts) and facts.value("system") in (None, "Linux"):
            fix = f"{OUT_OF_MEMORY.fix} To give this GPU more: {APU_MEMORY_LIMIT.fix}"
        yield OUT_OF_MEMORY.finding(
            f"The GPU ran out of memory.{cause}", facts.evidence("out of memory"), fix
        )


def _cause(message: str) -> tuple[str, str | None]:
    """Returns what the allocator's figures show, and the fix if that is not simply to use less."""
    found = {}
    for name, pattern in _FIGURES.items():
        if match := re.search(pattern, " ".join(message.split())):
            amount, unit = filter(None, match.groups())
            found[name] = float(amount) * _GIGABYTES[unit]
    if not {"wanted", "total", "free", "used"} <= found.keys():
        return "", None
    wanted, total, free, used = (found[name] for name in ("wanted", "total", "free", "used"))
    unused = found.get("unused", max(found.get("reserved", 0) - used, 0))
    asked, others = f" It asked for {wanted:.3g} GiB", total - free - used - unused
    if wanted > total:
        return f"{asked} at once, and has {total:.3g} GiB in all.", None
    if used + unused + wanted > found.get("allowed", float("inf")):
        fix = "Raise the share given to `torch.cuda.set_per_process_memory_fraction`."
        return f"{asked}, and the process is held to {found['allowed']:.3g} GiB.", fix
    if free > wanted + total / 10:
        return (
            f"{asked}, which the driver refused with {free:.3g} GiB free.",
            "Update the driver and the wheel.",
        )
    if unused + free >= wanted and unused >= total / 20:
        return (
            f"{asked} while PyTorch held {unused:.3g} GiB unused in smaller pieces: fragmentation is the cause.",
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or call `torch.cuda.empty_cache()` first.",
        )
    if others >= max(total / 4, wanted - free):
        fix = "End the GPU's other jobs, which `amd-smi process` or `nvidia-smi` lists."
        return (
            f"{asked}, and {others:.3g} of its {total:.3g} GiB are held outside this process's PyTorch.",
            fix,
        )
    return f"{asked}, with {used:.3g} of its {total:.3g} GiB in use.", None


@setup_check
def spill(facts: Facts) -> Iterator[Finding]:
    gpus = working_gpus(facts)
    peak, offered = facts.number("peak memory") or 0, facts.number("offered memory") or 0
    has_own_memory = not any(gpu.integrated for gpu in gpus)
    slowdown = ""
    if steps := re.fullmatch(r"(\d+\.\d+) (\d+\.\d+)", facts.value("slower later") or ""):
        fast, slow = (duration(float(each)) for each in steps.groups())
        slowdown = f"A sampler's step took {fast}, and {slow} in the next prompt."
    evidence = facts.evidence("slower later", "same work")
    if has_own_memory and (spilled := facts.value("spilled")):
        message = f"The GPU's memory is full, and {spilled} GB more are in the host's. {slowdown}"
        yield MEMORY_SPILL.finding(message.strip(), facts.evidence("spilled") + evidence)
    elif has_own_memory and len(gpus) <= 1 and 0 < 1.05 * offered < peak:
        message = f"PyTorch held {peak / 1024:.3g} GiB on a GPU that has {offered / 1024:.3g} GiB. {slowdown}"
        yield MEMORY_SPILL.finding(
            message.strip(), facts.evidence("peak memory", "offered memory") + evidence
        )
    elif slowdown and "same work" in facts.topics:
        yield MEMORY_SPILL.finding(
            f"{slowdown} Memory that the first left behind is the usual cause.", evidence
        )
    elif slowdown:  # The log does not show a picture's size.
        message = (
            f"{slowdown} If both did the same work, memory that the first left behind is the usual cause."
        )
        yield MEMORY_SPILL.finding(message, evidence, severity="info")


@setup_check
def integrated_limit(facts: Facts) -> Iterator[Finding]:
    own, shared = facts.number("dedicated memory") or 0, facts.number("shared memory") or 0
    host, offered = facts.number("host memory") or 0, facts.number("offered memory") or 0
    if not _is_strix_halo(facts) or len(facts.gpus) > 1 or not (most := max(own, shared)):
        return
    evidence = facts.evidence("offered memory", "dedicated memory", "shared memory", "host memory")
    if 0 < offered < 0.6 * most:
        message = (
            f"The runtime offers {offered / 1024:.3g} GiB of the {most / 1024:.3g} GiB that the driver has."
        )
        fix = f"Update the kernel and the wheel. If it stays: {APU_MEMORY_LIMIT.fix}"
        yield APU_MEMORY_LIMIT.finding(message, evidence, fix, "warning")
    elif shared and most < 0.6 * (host + own) and host:
        message = f"The GPU may use {most / 1024:.3g} GiB of this machine's {(host + own) / 1024:.3g} GiB."
        yield APU_MEMORY_LIMIT.finding(message, evidence)
