"""The `uncliff` command."""

from __future__ import annotations

import io
import signal
import sys

import click

from uncliff import __version__
from uncliff.cli.apply import apply
from uncliff.cli.cache import cache
from uncliff.cli.demo import demo
from uncliff.cli.run import run
from uncliff.cli.show import show
from uncliff.errors import UncliffError
from uncliff.launch.startup import say


@click.group(
    commands=[run, apply, show, cache, demo], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="uncliff")
def uncliff() -> None:
    """Find the slow layer in an unedited PyTorch script, fix it, and prove the gain.

    \b
    Example:
      uncliff run train.py --batch 64      # writes uncliff.plan.json
      uncliff apply train.py --batch 64    # the same script, faster
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Unwinding is what kills the child processes.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(uncliff.main(prog_name="uncliff", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        say("interrupted.")
        sys.exit(130)
    except UncliffError as error:
        say(str(error))
        sys.exit(2)
