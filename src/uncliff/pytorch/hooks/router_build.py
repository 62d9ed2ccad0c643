"""Builds the native router against the user's PyTorch, once, and finds it in the cache."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from uncliff.errors import tolerate
from uncliff.process.environment import own_program, plain_environment
from uncliff.system.cache import cache_file

ROUTING_VARIABLE = "UNCLIFF_ROUTING"  # "python" does without the native router.
_SOURCE = Path(__file__).with_name("router.cpp")
LOWEST_PRIORITY = 19
_LONGEST_BUILD_SECONDS, _LONGEST_IDLE_BUILD_SECONDS = 180, 3600
_FLAGS = ("-O1", "-g0", "-w", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden")


def built_path() -> Path | None:
    """Gives the library, unless it is missing, unwanted, or could have been written by another user."""
    with tolerate(OSError):
        if sys.platform != "win32" and (path := _path()):
            status = path.stat()
            return path if status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022 else None
    return None


def is_available() -> bool:
    """Tells whether the library is there, or can be built."""
    with tolerate(OSError):
        return bool(built_path()) or _can_build()
    return False


def start_build() -> subprocess.Popen[bytes] | None:
    """Starts a process that builds the library, unless it is there, has failed before, or has no compiler."""
    with tolerate(OSError):
        if _can_build():
            quiet = subprocess.DEVNULL
            return subprocess.Popen(
                own_program(__name__), stdin=quiet, stdout=quiet, stderr=quiet, env=plain_environment()
            )
    return None


def build() -> None:
    if process := start_build():
        process.wait()


def main() -> None:
    """Builds the library and tries it. A log in its place says why that failed."""
    import filelock

    if sys.platform == "win32" or (path := _path()) is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    log = path.with_suffix(".log")
    seconds = _LONGEST_IDLE_BUILD_SECONDS if os.nice(0) == LOWEST_PRIORITY else _LONGEST_BUILD_SECONDS
    # Ranks and workers all come here at once.
    with filelock.FileLock(path.with_suffix(".lock"), timeout=0), tempfile.TemporaryDirectory() as folder:
        if path.exists():
            return
        made = str(Path(folder, path.name))
        for command in (_compiling(made), own_program("uncliff.pytorch.hooks.router", made)):
            done = subprocess.run(command, capture_output=True, timeout=seconds, cwd=folder)
            if done.returncode:
                log.write_bytes(f"{shlex.join(command)}\nstatus {done.returncode}\n".encode() + done.stderr)
                return
        partial = Path(shutil.copyfile(made, path.with_suffix(".partial")))
        partial.chmod(0o755)
        partial.replace(path)


def _can_build() -> bool:
    path = _path()
    return bool(path and not path.exists() and not path.with_suffix(".log").exists() and _compiler())


def _compiling(output: str) -> list[str]:
    torch = _torch_folder()
    settings = (torch / "share/cmake/Torch/TorchConfig.cmake").read_text(encoding="utf-8")
    standard = re.search(r"CXX_STANDARD (\d+)", settings)
    return [
        *_compiler(),
        *_FLAGS,
        f"-std=c++{standard[1] if standard else 17}",
        *re.findall(r"-D_GLIBCXX_USE_CXX11_ABI=\d", settings),
        *("-isystem", str(torch / "include"), str(_SOURCE), "-o", output),
        *(f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX") or "c++")
    return named if named and shutil.which(named[0]) else []


def _path() -> Path | None:
    if sys.platform == "win32" or os.environ.get(ROUTING_VARIABLE) == "python":
        return None
    return cache_file("router", *_identity(), suffix=".so")


@functools.cache
def _identity() -> tuple[object, ...]:
    torch = _torch_folder()
    sizes = [each.stat().st_size for each in sorted(torch.glob("lib/libtorch_cpu.*"))]
    return _SOURCE.read_bytes(), (torch / "version.py").read_bytes(), sizes


def _torch_folder() -> Path:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise FileNotFoundError("PyTorch is not installed")
    return Path(found.origin).parent
