"""`uncliff show`."""

from __future__ import annotations

from pathlib import Path

import click

from uncliff.cli.output import Output, output_options


@click.command(short_help="Print or convert a saved report.")
@output_options
@click.argument("report", type=click.Path(path_type=Path, readable=False))
def show(report: Path, files: tuple[Path, ...], stdout_format: str, force: bool) -> None:
    """Print a report that was saved as JSON, with all of its findings and evidence.

    \b
    Example:
      uncliff show report.json -o report.md
    """
    from uncliff.model.storage import load_report

    output = Output(files, stdout_format, force)
    output.check()
    output.deliver(load_report(report), everything=True)
