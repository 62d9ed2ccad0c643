"""The kernels in Triton's interpreter, and compiled for absent GPUs. Each needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from uncliff.pytorch.kernels.triton import unavailable_reason

HERE = Path(__file__).parent
ROOT = HERE.parents[3]

pytestmark = pytest.mark.skipif(unavailable_reason() is not None, reason=str(unavailable_reason()))


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return lambda *words: subprocess.run(
        [sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True
    )


# The races hook attention for the CPU, which a process cannot do once it has hooked it for GPUs.
@pytest.mark.parametrize("races", [False, True], ids=["kernels", "races"])
def test_the_kernels_agree_with_float64(run, races):
    files = [each for each in sorted(HERE.glob("on_device*.py")) if each.stem.endswith("races") == races]
    result = run("-m", "pytest", "-q", "-p", "no:cacheprovider", *files)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert "skipped" not in result.stdout


def test_a_sample_compiles_to_sound_assembly_for_each_target(run):
    result = run("-m", "benchmarks.triton_checks", "--sample")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert "cases are sound" in result.stderr
    assert "Warning" not in result.stderr
