"""Loading the library."""

from __future__ import annotations

import ctypes
import graphlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.peak import peak_flops_per_second


def test_the_environment_forces_an_instruction_set() -> None:
    script = "from uncliff.pytorch.kernels.cpu import library; print(library.instruction_set())"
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
    monkeypatch.setattr(library, "INTERFACE_VERSION", library.INTERFACE_VERSION + 1)
    with pytest.raises(library.UnavailableError, match="another version"):
        library.load(library.installed_path())


def test_a_kernel_or_structure_that_the_library_lacks_is_explained() -> None:
    with pytest.raises(library.UnavailableError, match="another version"):
        library.current().function("absent", None)
    with pytest.raises(library.UnavailableError, match="another version"):
        library.structure("Absent")


def test_a_structure_has_the_fields_that_c_declares() -> None:
    contraction = library.structure("Contraction")(depth=library.index_of([(5, 1, 2), (6, 3, 4)]))
    assert ctypes.sizeof(contraction) == 8 * (8 + 4 * 21 + 3)
    assert [list(each) for each in contraction.depth.strides[:2]] == [[1, 3, 0, 0], [2, 4, 0, 0]]
    with pytest.raises(AttributeError):
        library.structure("Contraction")(dept=1)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_each_header_compiles_alone_and_none_includes_itself() -> None:
    sources = Path(library.__file__).with_name("csrc")
    headers = {path.relative_to(sources).as_posix(): path.read_text() for path in sources.rglob("*.h")}
    graphlib.TopologicalSorter(
        {name: re.findall(r'#include "(.+)"', text) for name, text in headers.items()}
    ).prepare()
    portable = [name for name in headers if Path(name).stem not in ("avx512", "avx2", "neon")]
    flags = ("-std=c11", "-fsyntax-only", "-Werror=implicit-function-declaration", "-I.", "-xc")
    compiled = subprocess.run(["cc", *flags, *portable], cwd=sources, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_the_kernels_share_pytorchs_threads() -> None:
    assert library.current().parallel == torch.backends.openmp.is_available()


def test_the_peak_rate_is_plausible() -> None:
    assert 1e8 < peak_flops_per_second() < 1e15
