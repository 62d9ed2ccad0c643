"""Runs the Triton kernels' real launch path against a driver that has no GPU, and reads what was compiled."""

from __future__ import annotations

import contextlib
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from uncliff.operators.problem import Problem
from uncliff.pytorch.kernels.triton import Chip
from uncliff.pytorch.tensors import dtype_named

# Processors, and the KiB of shared memory that one program may use.
_TARGETS = {
    "gfx90a": (110, 64),
    "gfx942": (304, 64),
    "gfx950": (256, 160),
    "gfx1030": (40, 64),
    "gfx1100": (48, 64),
    "gfx1151": (20, 64),
    "gfx1201": (32, 64),
    "sm_80": (108, 99),  # It has 163, but its family's least is what the tiles must fit.
    "sm_90": (132, 227),
}
CHIPS = {name: Chip(name, processors) for name, (processors, _) in _TARGETS.items()}

_MATRIX = re.compile(r"v_mfma|v_wmma|HMMA|HGMMA")
_MULTIPLY_ADDS = {
    r"v_pk_fma_f32|v_dual_fma.*:: v_dual_fma": 2,
    r"v_fma(?!_mix_f32 \S+ \S+ 1\.0)|v_dual_fma|.*:: v_dual_fma|FFMA": 1,
}
_ATOMIC = re.compile(r"(?:global|buffer|flat)_atomic|ATOMG?\b|REDG?\b")
_AMD_LOAD = re.compile(r"(?:global|buffer)_load_(\w+)")
_AMD_BYTES = {
    "dwordx4": 16,
    "b128": 16,
    "dwordx3": 12,
    "b96": 12,
    "dwordx2": 8,
    "b64": 8,
    "dword": 4,
    "b32": 4,
}
_NVIDIA_BYTES = {".128": 16, ".64": 8, ".U16": 2}

Call = Callable[[], object]  # Launches kernels, on tensors of the meta device.


@dataclass(frozen=True)
class Assembly:
    kernel: str
    constants: tuple  # What the launch compiled in.
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop: list[str]  # The instructions of the loop that does the most arithmetic, or all if there is none.
    instructions: list[str]

    @property
    def matrix_instructions(self) -> int:
        return sum(bool(_MATRIX.match(each)) for each in self.loop)

    @property
    def multiply_adds(self) -> int:
        return sum(map(_multiply_adds, self.loop))

    @property
    def load_bytes(self) -> Counter[int]:
        """How many of the loop's loads from global memory have each width."""
        return Counter(filter(None, map(_load_bytes, self.loop)))


class Needs(NamedTuple):
    """What a kernel's assembly must show."""

    matrix_instructions: bool = False
    load_bytes: int = 0  # Of its widest load, at least.
    narrowest_load_bytes: int = 0
    spilled_bytes: int = 0  # At most.
    stream_bytes: int = 0  # Of its widest load, in any loop or none, at least.


class Case(NamedTuple):
    """One call to compile for one target."""

    target: str
    name: str
    call: Call
    needs: Callable[[Assembly], Needs] = lambda assembly: Needs()

    def faults(self, assembly: Assembly) -> list[str]:
        needs, loads = self.needs(assembly), assembly.load_bytes
        widest = max(map(_load_bytes, assembly.instructions))
        found = {
            "atomic operations": any(map(_ATOMIC.match, assembly.instructions)),
            f"no load of {needs.stream_bytes} bytes anywhere": widest < needs.stream_bytes,
            f"spills {assembly.spilled_bytes} bytes": assembly.spilled_bytes > needs.spilled_bytes,
            "too much shared memory": assembly.shared_bytes > 1024 * _TARGETS[self.target][1],
            "no matrix instruction in the loop": needs.matrix_instructions > assembly.matrix_instructions,
            f"no load of {needs.load_bytes} bytes": max(loads, default=0) < needs.load_bytes,
            "narrow loads": min(loads, default=0) < needs.narrowest_load_bytes,
        }
        return [fault for fault, present in found.items() if present]


def call_of(kernel: Callable[..., object], problem: Problem) -> Call:
    """Gives the call of a kernel on operands that take no memory."""
    operands = [
        each and torch.empty_strided(each.shape, each.strides, dtype=dtype_named(each.dtype), device="meta")
        for each in problem.operands
    ]
    return lambda: kernel(*operands)


class _AbsentGpu:
    """What Triton asks of a driver."""

    def __init__(self, chip: Chip) -> None:
        self.chip, self.launches = chip, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**30},
            load_binary=lambda *_: (None, None, 0, 0, 1024),
        )

    def get_current_target(self) -> GPUTarget:
        if self.chip.is_amd:
            return GPUTarget("hip", self.chip.architecture, self.chip.wave)
        return GPUTarget("cuda", int(self.chip.architecture.removeprefix("sm_")), self.chip.wave)

    def get_current_device(self) -> str:
        return self.chip.architecture

    def get_current_stream(self, device: str) -> int:
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append((source.fn, metadata.hash, arguments))


@triton.jit
def _scattered_store(target, step):
    index = tl.arange(0, 64) * step
    tl.store(target + index[:, None] * step + index[None, :], 1.0)


def threads_follow_first_axis() -> bool:
    """Of a tile in which Triton can prove no axis contiguous."""
    source = triton.compiler.ASTSource(_scattered_store, {"target": "*fp32", "step": "i32"})
    compiled = triton.compile(source, GPUTarget("hip", "gfx942", 64), {"enable_fp_fusion": True})
    return "order = [0, 1]" in compiled.asm["ttgir"]


@contextlib.contextmanager
def _absent(chip: Chip) -> Iterator[_AbsentGpu]:
    gpu = _AbsentGpu(chip)
    try:
        with mock.patch.object(triton.runtime.driver, "_active", gpu):
            yield gpu
    finally:
        for function, _, _ in gpu.launches:
            function.device_caches.clear()  # Their launchers belong to this driver.


def compilations(calls: Iterable[Call], chip: Chip) -> Counter[str]:
    """Counts how often each kernel would be compiled, by the keys of Triton's own cache. It compiles nothing.

    Triton compiles once more for a tensor that is not aligned to 16 bytes and, on AMD, for one of 2 GiB or more.
    """
    keys = set()

    def note(function, key, *_):
        keys.add((function.__name__, key))

    with _absent(chip), mock.patch.object(triton.JITFunction, "_do_compile", note):
        for call in calls:
            call()
    return Counter(name for name, _ in keys)


def compile_call(call: Call, chip: Chip) -> list[Assembly]:
    """Compiles each kernel that one call launches."""
    with _absent(chip) as gpu:
        call()
        count = len(gpu.launches)
        call()
        first, second = gpu.launches[:count], gpu.launches[count:]
        # A first call may also launch a kernel for other sizes.
        if not second or any(each not in map(_described, first) for each in map(_described, second)):
            raise AssertionError("the second call, which skips Triton's dispatch, launched something else")
        compiled = {
            each.hash: each
            for function, _, _ in first
            for each in function.device_caches[chip.architecture][0].values()
        }
        constants = {key: _plain(arguments[-1]) for _, key, arguments in first}
        return [_read(compiled[key], each, chip) for key, each in constants.items()]


def _plain(constants):
    """Undoes the marking of constants for the compiler."""
    value = constants.value if isinstance(constants, tl.constexpr) else constants
    if not isinstance(value, tuple):
        return value
    return value._make(map(_plain, value)) if hasattr(value, "_make") else tuple(map(_plain, value))


def _described(launch) -> list[object]:
    """Without the last argument, which is compiled in."""
    _, key, arguments = launch
    plain = [each for each in arguments[:-1] if isinstance(each, int | tuple | torch.Tensor | None)]
    return [key, *((each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in plain)]


def _read(compiled, constants: tuple, chip: Chip) -> Assembly:
    if chip.is_amd:
        text = compiled.asm["amdgcn"]
        registers, spilled = (
            _number(r"\.vgpr_count:\s*(\d+)", text),
            _number(r"\.private_segment_fixed_size:\s*(\d+)", text),
        )
        spilled = max(spilled, 4 * _number(r"\.vgpr_spill_count:\s*(\d+)", text))
        lines = [line.partition(";")[0].strip() for line in text.splitlines()]
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
            text = _output(triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name)
        registers, spilled = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        lines = [re.sub(r"/\*.*?\*/|@!?U?P\w ", "", line).strip() for line in text.splitlines()]
    lines = [line for line in lines if line.endswith(":") or line[:1].isalpha()]
    return Assembly(
        compiled.name, constants, registers, spilled, compiled.metadata.shared, _busiest_loop(lines), lines
    )


def _busiest_loop(lines: list[str]) -> list[str]:
    """A loop runs from a label to the last branch back to it. Of nested ones, the inner one counts."""
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    ends = {}
    for place, line in enumerate(lines):
        branch = re.match(r"(?:s_c?branch|BRA).*?(\.L\w+)", line)
        if branch and labels.get(branch[1], place) < place:
            ends[labels[branch[1]]] = place
    loops = [lines[start : end + 1] for start, end in ends.items()]

    def work(loop: list[str]) -> int:
        return sum(100 if _MATRIX.match(each) else _multiply_adds(each) for each in loop)

    busy = [loop for loop in loops if 2 * work(loop) >= max(map(work, loops)) > 0]
    return [line for line in min(busy, key=len, default=lines) if not line.endswith(":")]


def _multiply_adds(instruction: str) -> int:
    return next((count for pattern, count in _MULTIPLY_ADDS.items() if re.match(pattern, instruction)), 0)


def _load_bytes(instruction: str) -> int:
    if load := _AMD_LOAD.match(instruction):
        return _AMD_BYTES.get(load[1], 2)
    if re.match(r"LDG(STS)?\.", instruction):
        return next((size for mark, size in _NVIDIA_BYTES.items() if mark in instruction.split()[0]), 4)
    return 0


def _number(pattern: str, text: str) -> int:
    return int(re.search(pattern, text)[1])


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
