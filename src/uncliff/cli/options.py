"""Defines the kinds of argument that several commands take."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from uncliff.run.recording.script import Script

Command = TypeVar("Command", bound=Callable[..., Any])

OWN_WORDS = "uncliff.own_words"  # In a context's `meta`: the words before the program.
PATH = click.Path(path_type=Path, readable=False)  # Whoever opens it gives a better message.
force_option = click.option("--force", is_flag=True, help="Overwrite files that uncliff did not write.")


def plan_option(help: str, default: object = None) -> Callable[[Command], Command]:
    return click.option(
        "--plan", "plan_file", type=PATH, default=default, metavar="FILE", show_default=True, help=help
    )


class Seconds(click.types.FloatParamType):
    """Takes a time limit. click's own range lets NaN through."""

    name = "seconds"

    def __init__(self, most: int = 10**7) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not 0 < (seconds := float(super().convert(value, param, ctx))) <= self._most:
            self.fail(
                f"it must be a finite number of seconds above zero, and at most {self._most:,}.", param, ctx
            )
        return seconds


class ScriptCommand(click.Command):
    """Leaves everything from the script's name on to the script, and passes those words as `program`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with_value = {
            name
            for each in self.params
            if isinstance(each, click.Option) and not each.is_flag
            for name in each.opts
        }
        end = 0
        while (
            end < len(args)
            and args[end].startswith("-")
            and args[end] not in ("-", "--")
            and args[end][:2] != "-m"
        ):
            end += 2 if args[end] in with_value else 1
        own_words = args[:end]
        rest = super().parse_args(ctx, list(own_words))
        program = args[end + 1 :] if args[end : end + 1] == ["--"] else args[end:]
        if program and program[0].startswith("-m") and program[0] != "-m":
            program = ["-m", program[0][2:], *program[1:]]
        if program in ([], ["-m"]) and not ctx.resilient_parsing:
            raise click.UsageError("Name a script, or a module with -m.", ctx)
        ctx.params["program"], ctx.meta[OWN_WORDS] = program, own_words
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | NOTEBOOK | COMMAND | -m MODULE)", "[ARGS]..."]


def script_of(program: list[str]) -> Script:
    from uncliff.run.recording.script import Script

    is_module = program[0] == "-m"
    return Script(program[is_module], tuple(program[is_module + 1 :]), is_module)
