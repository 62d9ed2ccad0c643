"""Loading the library."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from uncliff.pytorch.kernels import cpu
from uncliff.pytorch.kernels.cpu import interface, library


def test_the_environment_forces_an_instruction_set() -> None:
    script = "from uncliff.pytorch.kernels import cpu; print(cpu.instruction_set())"
    output = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "UNCLIFF_ISA": "portable"}
    )
    assert output.strip() == b"portable"


def test_an_unknown_instruction_set_is_explained() -> None:
    with pytest.raises(library.UnavailableError, match=r"asks for mmx, and this processor runs .*portable"):
        library.load(library.installed_path(), "mmx")


def test_a_damaged_library_is_explained(tmp_path: Path) -> None:
    damaged = tmp_path / "_native.so"
    damaged.write_text("not a library")
    with pytest.raises(library.UnavailableError, match="did not load"):
        library.load(damaged)


def test_a_stale_library_is_explained(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(interface, "VERSION", interface.VERSION + 1)
    with pytest.raises(library.UnavailableError, match="another version"):
        library.load(library.installed_path())


def test_the_kernels_share_pytorchs_threads() -> None:
    assert library.current().parallel == torch.backends.openmp.is_available()


def test_the_peak_rate_is_plausible() -> None:
    assert 1e8 < cpu.peak_flops_per_second() < 1e15
