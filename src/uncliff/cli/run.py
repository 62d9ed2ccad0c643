"""`uncliff run`."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from uncliff.cli.output import Output, output_options
from uncliff.cli.script_arguments import ScriptCommand, checked_script
from uncliff.errors import UncliffError
from uncliff.launch.startup import say

if TYPE_CHECKING:
    from uncliff.launch.planning import Options
    from uncliff.launch.script import Script

DEFAULT_PLAN = Path("uncliff.plan.json")


@click.command(cls=ScriptCommand, short_help="Diagnose a script, and write a plan that speeds it up.")
@output_options
@click.option(
    "--plan",
    "plan_file",
    type=click.Path(path_type=Path, readable=False),
    default=DEFAULT_PLAN,
    metavar="FILE",
    show_default=True,
    help="Where to write the plan.",
)
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop the script after N steps.")
@click.option(
    "--budget",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Stop the script this long after its first tensor work, and race for as long.",
)
@click.option("--no-confirm", is_flag=True, help="Run the script only once, and leave the plan unproven.")
@click.option("--unsafe-fixes", is_flag=True, help="Also try fixes that lower precision.")
def run(
    program: list[str],
    files: tuple[Path, ...],
    stdout_format: str,
    force: bool,
    plan_file: Path,
    steps: int | None,
    budget: float | None,
    no_confirm: bool,
    unsafe_fixes: bool,
) -> int:
    """Run an unedited script for a few steps, find its slow layers, race faster equivalents, and prove the gain.

    The script runs more than once, with whatever it writes inside its loop.

    \b
    Example:
      uncliff run -o report.md train.py --batch 64
    """
    from uncliff.launch.planning import Options

    if budget is not None and not math.isfinite(budget):
        raise click.BadParameter("it must be a finite number.", param_hint="'--budget'")
    options = Options(steps, budget, confirm=not no_confirm, unsafe=unsafe_fixes)
    return run_and_report(checked_script(program), options, plan_file, Output(files, stdout_format, force))


def run_and_report(
    script: Script, options: Options, plan_file: Path, output: Output, next_command: str | None = None
) -> int:
    """Gives the exit status. `next_command` replaces the usual advice to apply the plan."""
    from uncliff.launch.diagnosis import ScriptFailed, diagnose
    from uncliff.launch.processes import shell_status
    from uncliff.launch.runner import Runner
    from uncliff.launch.script import shell_line
    from uncliff.model.files import check_writable, write_atomically
    from uncliff.model.storage import to_json
    from uncliff.render.progress import ProgressDisplay
    from uncliff.rules.reporting import report_of

    output.check()
    check_writable(plan_file, "plan", force=output.force)
    if plan_file.resolve() in {path.resolve() for path in output.files}:
        raise UncliffError(f"{plan_file} is named for both the plan and the report. Name two files.")
    if options.confirm:
        say(
            f"{script.title} will run more than once, a few steps each time, with whatever it writes "
            "inside its loop. --no-confirm runs it once."
        )
    runner = Runner(script, output_to_stderr=output.stdout_format != "terminal")
    with contextlib.closing(ProgressDisplay()) as progress:
        try:
            evidence, status = diagnose(runner, options, progress)
        except ScriptFailed as failure:
            say(str(failure))
            return shell_status(failure.status)

    plan = evidence.plan
    if next_command is None and not plan.empty and not status:
        plan_option = [] if plan_file == DEFAULT_PLAN else ["--plan", str(plan_file)]
        next_command = shell_line(["uncliff", "apply", *plan_option, *script.words])
    try:
        # A failed run says nothing against the plan of an earlier one.
        if not status and not (plan.empty and evidence.unproven and plan_file.exists()):
            check_writable(plan_file, "plan", force=output.force)
            write_atomically(plan_file, to_json(plan))
    finally:
        click.echo(err=True)
        output.deliver(report_of(evidence, script.title, next_command))
    return shell_status(status)
