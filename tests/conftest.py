import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["UNCLIFF_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.setdefault("UNCLIFF_ROUTING", "python")  # Or any test might start to build the native router.
    os.environ.pop("UNCLIFF_PLAN", None)


@pytest.fixture(autouse=True)
def forget_compiling():
    """uncliff behaves differently in a process that has used torch.compile, and tests share a process."""
    yield
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None)
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    if backends or counters.get("stats"):
        sys.modules["torch._dynamo"].reset()
        counters.clear()
        if backends:
            backends.clear()


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write


@pytest.fixture
def python(tmp_path):
    def python(*words, env=None, input=""):
        return subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            input=input,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return python


@pytest.fixture
def uncliff_command(python):
    return lambda *words, **options: python("-m", "uncliff", *words, **options)
