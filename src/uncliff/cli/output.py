"""Where a report goes. Shared by every command that makes one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from uncliff.errors import UncliffError

if TYPE_CHECKING:
    from uncliff.model.report import Report

_Command = TypeVar("_Command", bound=Callable[..., Any])
_FORMAT_BY_SUFFIX = {".json": "json", ".md": "markdown", ".markdown": "markdown"}


def output_options(command: _Command) -> _Command:
    command = click.option("--force", is_flag=True, help="Overwrite files that uncliff did not write.")(
        command
    )
    command = click.option(
        "--format",
        "stdout_format",
        type=click.Choice(["terminal", "json", "markdown"]),
        default="terminal",
        help="What goes to standard output.",
    )(command)
    return click.option(
        "-o",
        "--output",
        "files",
        multiple=True,
        type=click.Path(path_type=Path, readable=False),
        metavar="FILE",
        help="Also save the report, as .json or .md. May be repeated.",
    )(command)


@dataclass(frozen=True)
class Output:
    files: tuple[Path, ...]
    stdout_format: str
    force: bool

    def check(self) -> None:
        from uncliff.model.files import check_writable

        for path in self.files:
            if path.suffix.lower() not in _FORMAT_BY_SUFFIX:
                raise UncliffError(f"Cannot tell a format from the name {path}. End it with .json or .md.")
            check_writable(path, "report", force=self.force)

    def deliver(self, report: Report, *, everything: bool = False) -> None:
        """Neither a closed pipe nor a full disk loses the other's copy."""
        from uncliff.model.files import write_atomically
        from uncliff.render.terminal import print_report

        try:
            if self.stdout_format == "terminal":
                print_report(report, sys.stdout, everything=everything)
            else:
                click.echo(_rendered(report, self.stdout_format), nl=False)
        finally:
            self.check()  # The script may have written there since.
            for path in self.files:
                write_atomically(path, _rendered(report, _FORMAT_BY_SUFFIX[path.suffix.lower()]))


def _rendered(report: Report, format_name: str) -> str:
    from uncliff.model.storage import to_json
    from uncliff.render.markdown import to_markdown

    return to_json(report) if format_name == "json" else to_markdown(report)
