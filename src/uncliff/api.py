"""Defines the Python interface."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from contextlib import ExitStack

from uncliff.errors import UncliffError, UncliffWarning, say
from uncliff.formats.storage import load_plan
from uncliff.frameworks import FRAMEWORKS, PYTORCH, framework_of
from uncliff.startup import is_measuring
from uncliff.startup.plans import DEFAULT_RACE_SHARE, Applied, set_onednn, switch_on, switch_on_auto

__all__ = ["Applied", "apply"]


def apply(plan: str | os.PathLike[str] | None = None, *, race_share: float = DEFAULT_RACE_SHARE) -> Applied:
    """Switches faster kernels on, until `undo()` or the end of the `with` block.

    With a plan that `uncliff run` wrote, follows it. Raises UncliffError if the file is missing or
    damaged. A plan from another device or framework build gives an UncliffWarning, and stock kernels.

    With none, races each problem once it has cost enough, for about `race_share` of the time
    that passes, and keeps the results for later runs on this machine. That is for PyTorch only.
    """
    if not 0 <= race_share < 1:
        raise UncliffError(f"race_share must be at least 0 and less than 1, not {race_share}.")
    if is_measuring():
        _warn("apply() is ignored under `uncliff run`, which compares stock with its own plan.")
        return Applied(ExitStack(), active=False, unapplied=[])
    loaded = None if plan is None else load_plan(plan)
    imported = [each for each in FRAMEWORKS if each.module in sys.modules]
    framework = framework_of(loaded.machine) if loaded else next(iter(imported), PYTORCH)
    at_startup = framework not in imported
    if loaded and at_startup:
        set_onednn(loaded)
    try:
        importlib.import_module(framework.module)
    except ImportError as error:
        purpose = f"for {plan}" if loaded else "without a plan"
        raise UncliffError(
            f"uncliff.apply needs {framework.title} {purpose}, and it cannot be imported: {error}."
        ) from None
    if loaded is None:
        return switch_on_auto(framework, _warn, race_share)
    return switch_on(loaded, str(plan), _warn, at_startup=at_startup)


def _warn(message: str) -> None:
    try:
        warnings.warn(f"uncliff: {message}", UncliffWarning, stacklevel=4)
    except UncliffWarning:  # Under -W error, a notice must not end a job that stock can finish.
        say(message)
