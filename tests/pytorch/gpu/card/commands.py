"""Runs uncliff's commands on the card.

Every Python that a command starts is a fork of one process that has imported PyTorch, so it shares the card
and starts in milliseconds. The script's writes are not isolated, which has tests of its own.
"""

import atexit
import contextlib
import dataclasses
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback

import pytest
import torch

from tests.pytorch.gpu.card import kernels
from tests.pytorch.gpu.card.device import Card
from uncliff import startup
from uncliff.cli.main import main
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.hooks import dispatch
from uncliff.system.usage import Usage

_START_SECONDS = 5.0  # To import PyTorch and start the card.
_REAL_SECONDS = 120
_PRELOADED = "pytorch.framework pytorch.capture.session pytorch.racing.serve pytorch.policies.auto run.job"
_PRELOADED += " pytorch.regions.lowering pytorch.regions.gpu_graphs pytorch.regions.trials"


class _Ticker:
    """Ticks at a module's call once virtual time has passed."""

    def __init__(self, tick, seconds):
        def in_module(module, arguments):
            if time.monotonic() >= self._next:
                self._next = time.monotonic() + seconds
                tick()

        self._next = 0.0
        self.stop = torch.nn.modules.module.register_module_forward_pre_hook(in_module).remove


# What would look at this machine, or take real time.
_REPLACED = {
    "uncliff.isolation.sandbox.Sandbox.wrap": lambda self, command, environment: (command, environment),
    "uncliff.run.job.faults_of_setup": lambda machine: [],
    "uncliff.run.planning.planning.load_between": lambda *clocks: None,
    "uncliff.inprocess.step_recorder.process_usage": lambda: Usage(2**26, 0, 0.0),
    "uncliff.pytorch.racing.serve.spread_threads": lambda seconds: None,
    "uncliff.pytorch.policies.auto_hooks._unit_seconds": lambda: Card.current.model.launch_seconds / 8,
    "uncliff.pytorch.policies.auto.Ticker": _Ticker,
    "uncliff.process.child._POLL_SECONDS": 0.004,
}
_for_life = contextlib.ExitStack()


@dataclasses.dataclass
class Outcome:
    status: int
    output: str
    seconds: float  # Virtual ones.


def run_command(model, folder, *words):
    """Runs `uncliff` with these words, in this folder, which is also the user's home."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    seconds = context.RawValue("d")
    process = context.Process(target=_command, args=(model, folder, words, seconds))
    process.start()
    try:
        process.join(_REAL_SECONDS)
    finally:
        process.kill()
    return Outcome(process.exitcode, (folder / "output.txt").read_text(), seconds.value)


@functools.cache
def preload():
    torch.set_num_threads(1)
    sys.modules["triton"] = None
    for name in _PRELOADED.split():
        importlib.import_module(f"uncliff.{name}")
    # Optimizers and regions need these.
    for name in ("_dynamo", "_functorch.aot_autograd", "_inductor.decomposition"):
        importlib.import_module(f"torch.{name}")
    all_candidates()
    _for_life.enter_context(kernels.intercepted())
    gc.freeze()


def _command(model, folder, words, seconds):
    preload()
    os.chdir(folder)
    for name in [each for each in os.environ if each.startswith(("MIOPEN_", "UNCLIFF_", "XDG_"))]:
        del os.environ[name]
    os.environ.update(HOME=str(folder), UNCLIFF_ISOLATION="python", UNCLIFF_ROUTING="python", COLUMNS="200")
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    patch = pytest.MonkeyPatch()
    Card(model).install(patch)
    kernels.install(patch)
    for name, replacement in _REPLACED.items():
        patch.setattr(name, replacement)
    patch.setattr(subprocess, "Popen", _Forked)
    patch.setattr(os, "execve", lambda program, command, environment: _become(command, environment))
    sys.argv = ["uncliff", *words]
    try:
        main()
    finally:
        seconds.value = time.monotonic()


class _Forked(subprocess.Popen):
    def __init__(self, command, **options):
        def start():
            gc.freeze()  # The parent's files are about to be closed under their objects.
            os.closerange(3, 4096)
            _become(command, options.get("env") or os.environ, supervised=True)

        is_python = command[0] == sys.executable
        super().__init__(command, **options, preexec_fn=start if is_python else None)


def _become(command, environment, *, supervised=False):
    """Does what a new Python would with this command, and never returns."""
    status, card, environment = 1, Card.current, dict(environment)
    try:
        os.environ.clear()
        os.environ.update(environment)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        sys.stdout, sys.stderr = (open(each, "w", 1, closefd=False) for each in (1, 2))  # noqa: SIM115
        sys.orig_argv = command
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        atexit._clear()
        gc.enable()
        dispatch.set_policy(None)
        card.start_process()
        card.clock.start_child(_START_SECONDS, supervised=supervised)
        if command[1] == "-c":
            sys.argv = ["-c", *command[3:]]
            exec(command[2], {"__name__": "__main__"})
        else:
            sys.argv = command[1:]
            startup.begin()
            runpy.run_path(os.path.abspath(command[1]), run_name="__main__")  # noqa: PTH100
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        os._exit(status)
