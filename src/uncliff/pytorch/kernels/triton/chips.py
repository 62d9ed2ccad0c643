"""Finds which GPU a kernel is planned for, and whether Triton can run there."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from uncliff.errors import raise_if_interruption

ChipKind = Literal["cdna", "rdna", "ampere", "hopper", "plain"]

_OLDEST_TRITON = (3, 5)
_FIRST_WITHOUT_GFX10 = (3, 9)


@dataclass(frozen=True)
class Chip:
    architecture: str  # As "gfx90a" or "sm_80".
    processors: int  # Compute units, work-group processors or multiprocessors.

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def family(self) -> ChipKind:
        """Names the chip's kind. `plain` has no matrix instructions that Triton uses."""
        if not self.is_amd:
            return "plain" if self._capability < 80 else "hopper" if self._capability == 90 else "ampere"
        if re.fullmatch(r"gfx9(08|0a|[45]\d)", self.architecture):
            return "cdna"
        return "rdna" if re.fullmatch(r"gfx1[12]\w\w", self.architecture) else "plain"

    @property
    def wave(self) -> int:
        return 64 if re.fullmatch(r"gfx\w\w\w", self.architecture) else 32

    @property
    def flushes_half_subnormals(self) -> bool:
        """Tells whether the chip's matrix instructions flush float16's subnormal numbers to zero."""
        return self.architecture == "gfx90a"

    @property
    def _capability(self) -> int:
        return int(self.architecture.removeprefix("sm_"))


def chip_of(device: str) -> Chip | None:
    """Gives a device's chip, or None where the kernels cannot run."""
    return _gpu(device) if device.startswith("cuda") and unavailable_reason() is None else None


@functools.cache
def _gpu(device: str) -> Chip | None:
    if not torch.cuda.is_available() or (torch.device(device).index or 0) >= torch.cuda.device_count():
        return None
    found = torch.cuda.get_device_properties(device)
    name = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    chip = Chip(name, found.multi_processor_count)
    return chip if has_target(chip) else None


def has_target(chip: Chip) -> bool:
    """Tells whether the installed Triton compiles for a chip. None does for Vega or older."""
    if not chip.is_amd or chip.family != "plain":
        return True
    return chip.wave == 32 and (triton_version() or _FIRST_WITHOUT_GFX10) < _FIRST_WITHOUT_GFX10


def triton_version() -> tuple[int, int] | None:
    """Reads the version from Triton's source, since importing it is slow and its distribution has many names."""
    try:
        spec = importlib.util.find_spec("triton")
        source = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
    except (ImportError, OSError, ValueError) as error:
        raise_if_interruption(error)
        return None
    found = re.search(r"""^__version__ = ['"](\d+)\.(\d+)""", source, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


@functools.cache
def unavailable_reason() -> str | None:
    """Says why Triton cannot be used, without importing it."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return "TRITON_INTERPRET is set, and Triton's interpreter is slow and computes bfloat16 wrongly"
    if (version := triton_version()) is None:
        return "Triton is not installed"
    if version < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        return f"Triton {version[0]}.{version[1]} is installed, and uncliff's kernels need {oldest} or later"
    return None
