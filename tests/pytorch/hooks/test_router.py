"""The native router is built once, and gives what routing in Python gives."""

import shutil
import sys
from pathlib import Path

import pytest

from uncliff.pytorch.hooks import router_build
from uncliff.pytorch.kernels.cpu import library

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows routes in Python")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(router_build.ROUTING_VARIABLE)


@pytest.mark.skipif(
    not shutil.which("c++") or bool(library.unavailable_reason()), reason="it needs compilers"
)
def test_the_native_router(python):
    result = python(
        "-m", "tests.pytorch.hooks.native_routing", env={"PYTHONPATH": str(Path(__file__).parents[3])}
    )
    assert result.stdout == "passed\n", result.stderr
    assert router_build.start_build() is None
    router_build.built_path().chmod(0o777)
    assert router_build.built_path() is None  # Anyone could have put code there.


def test_a_failed_build_leaves_a_log_and_is_not_tried_again(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert router_build.start_build() is None
    monkeypatch.setenv("CXX", "false")
    router_build.start_build().wait()
    (log,) = (tmp_path / "cache").glob("*.log")
    assert "status 1" in log.read_text() and not router_build.built_path() and not router_build.start_build()
