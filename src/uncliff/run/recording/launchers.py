"""Moves a launcher of many ranks outside `uncliff run`, since each rank needs an uncliff of its own."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

from uncliff.errors import UncliffError
from uncliff.run.recording.script import Script, shell_line

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_ACCELERATE = (
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
)
_SEVERAL_RANKS = re.compile(r"--(nproc[-_a-z]*|nnodes|num[-_](processes|machines))[ =](?!1\b)|--multi[-_]gpu")
_OTHERS = ("srun", "mpirun", "mpiexec", "deepspeed", "deepspeed.launcher.runner")


def with_launcher_first(script: Script, command: list[str]) -> Script | None:
    """Gives the launcher with `uncliff COMMAND` as its program, or None for a launcher of one rank and any other.

    Where the launcher's own options cannot be told from its program, it raises UncliffError with the likely line.
    """
    name = script.name if script.is_module else Path(script.name).name.removesuffix(".exe")
    if name not in (*_TORCHRUN, *_ACCELERATE, *_OTHERS):
        return None
    words = list(script.arguments)
    if name not in _OTHERS and not _SEVERAL_RANKS.search(" ".join(words)):
        return None
    at = next(
        (
            at
            for at, word in enumerate(words)
            if word.endswith((".py", ".ipynb")) or word in ("-m", "--module")
        ),
        None,
    )
    options, program = (["OPTIONS"], ["SCRIPT"]) if at is None else (words[:at], words[at:])
    program = ["-m", *program[1:]] if program[0] == "--module" else program
    if name not in _OTHERS and at is not None and _are_only_options(options):
        return replace(script, arguments=(*options, "-m", "uncliff", *command, *program))
    if name in _TORCHRUN:
        line = ["torchrun", *options, "-m", "uncliff"]
    elif name in _ACCELERATE:
        line = ["accelerate", "launch", *(word for word in options if word != "launch"), "-m", "uncliff"]
    elif name.startswith("deepspeed"):
        line = ["deepspeed", "--no_local_rank", *options, "--module", "uncliff"]
    else:
        line = [name, *(word for word in options if not Path(word).name.startswith("python")), "uncliff"]
    raise UncliffError(
        f"{name} starts the ranks, and each rank needs an uncliff of its own. Put the launcher first:\n"
        f"  {shell_line([*line, *command, *program])}"
    )


def _are_only_options(words: list[str]) -> bool:
    """Rules out a program among the words, which the launcher would run with its writes real."""
    return not any(
        word.replace("_", "-").startswith(("--no-p", "--run"))
        or (before.replace("_", "-") != "--config-file" and os.path.isfile(word))  # noqa: PTH113
        for before, word in itertools.pairwise(["", *words])
    )
