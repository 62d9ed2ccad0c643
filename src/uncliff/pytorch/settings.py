"""A plan's process settings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch

from uncliff.model.plan import Plan
from uncliff.system.allocator import keep_freed_memory

_keeping_plans = 0


def apply_settings(plan: Plan, undo: ExitStack, warn: Callable[[str], None]) -> None:
    settings = plan.settings
    if plan.startup_settings.flush_denormals and not torch.set_flush_denormal(True):
        warn('this CPU cannot apply the setting "flush_denormals".')
    if settings.keep_freed_memory:
        if keep_freed_memory(True):
            _count_keeping(1)
            undo.callback(_count_keeping, -1)
        else:
            warn('the setting "keep_freed_memory" needs glibc, and was not applied.')
    if settings.threads is not None:
        _cap_threads(settings.threads, undo)


def _count_keeping(change: int) -> None:
    global _keeping_plans
    _keeping_plans += change
    if not _keeping_plans:
        keep_freed_memory(False)


def _cap_threads(most: int, undo: ExitStack) -> None:
    """A cap and not a default, since it is often the script itself that asks for too many."""
    set_threads, asked = torch.set_num_threads, torch.get_num_threads()

    def set_capped(count: int) -> None:
        nonlocal asked
        asked = count
        set_threads(min(count, most))

    def restore() -> None:
        torch.set_num_threads = set_threads
        set_threads(asked)

    torch.set_num_threads = set_capped  # type: ignore[assignment]
    set_capped(asked)
    undo.callback(restore)
