"""Implements `uncliff run`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from uncliff.cli.options import OWN_WORDS, ScriptCommand, Seconds, plan_option, script_of
from uncliff.cli.output import Output, output_options
from uncliff.formats.files import DEFAULT_PLAN


@click.command(cls=ScriptCommand, short_help="Diagnose a script, and write a plan that speeds it up.")
@output_options
@plan_option("Where to write the plan.", DEFAULT_PLAN)
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop the script after N steps.")
@click.option(
    "--budget",
    type=Seconds(),
    help="Stop the script this long after its first tensor work, and race for as long.",
)
@click.option("--no-confirm", is_flag=True, help="Run the script only once, and leave the plan unproven.")
@click.option(
    "--keep-writes", is_flag=True, help="Run the script only once, and let it change the real files."
)
@click.option(
    "--serve",
    is_flag=True,
    help="Measure a server as it serves: it keeps its writes, and goes on until Ctrl-C.",
)
@click.option("--unsafe-fixes", is_flag=True, help="Also try fixes that can change results.")
def run(
    program: list[str],
    output: Output,
    plan_file: Path,
    steps: int | None,
    budget: float | None,
    no_confirm: bool,
    keep_writes: bool,
    serve: bool,
    unsafe_fixes: bool,
) -> int:
    """Run an unedited script for a few steps, find its slow layers, race faster equivalents, and prove the gain.

    The script runs more than once. What it writes outside download and compile caches is discarded.

    \b
    Example:
      uncliff run -o report.md train.py --batch 64
      uncliff run --serve uvicorn app:app
      torchrun --nproc-per-node 8 -m uncliff run train.py
    """
    from uncliff.process.environment import become
    from uncliff.run.cluster.place import place_in_cluster
    from uncliff.run.job import RunJob
    from uncliff.run.planning.planning import Options
    from uncliff.run.recording.launchers import with_launcher_first

    options = Options(steps, budget, confirm=not no_confirm, unsafe=unsafe_fixes, keep_writes=keep_writes)
    job = RunJob(script_of(program), options, plan_file, output)
    if serve:
        return job.as_server()
    if launcher := with_launcher_first(job.script, ["run", *click.get_current_context().meta[OWN_WORDS]]):
        launcher.check()
        return become(launcher.command(), dict(os.environ))
    return job.in_cluster(place) if (place := place_in_cluster()) else job.alone()
