"""Applies a plan's process settings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch

from uncliff.model.plan import Plan
from uncliff.pytorch.devices.library_settings import apply_library_settings
from uncliff.pytorch.kernels.cpu.pool import pool_memory
from uncliff.system.allocator import keep_memory, return_memory
from uncliff.system.cpu import usable_cpus


def apply_settings(plan: Plan, undo: ExitStack, warn: Callable[[str], None]) -> None:
    settings = plan.settings
    if plan.startup_settings.flush_denormals and not torch.set_flush_denormal(True):
        warn('this CPU cannot apply the setting "flush_denormals".')
    if settings.keep_freed_memory and not _keep_memory(undo):
        warn('the setting "keep_freed_memory" needs glibc, and was not applied.')
    if settings.return_freed_memory:
        return_memory(undo)
    if settings.threads is not None:
        _cap_threads(settings.threads, undo)
    apply_library_settings(plan.startup_settings, undo, warn)


def apply_safe_settings(undo: ExitStack) -> None:
    """Applies the settings that need no proof."""
    _keep_memory(undo)
    _cap_threads(usable_cpus(), undo)


def _keep_memory(undo: ExitStack) -> bool:
    return pool_memory(undo) or keep_memory(undo, cautious=True)


def _cap_threads(most: int, undo: ExitStack) -> None:
    """Caps the threads for good, since it is often the script itself that asks for too many."""
    set_threads, asked = torch.set_num_threads, torch.get_num_threads()

    def set_capped(count: int) -> None:
        nonlocal asked
        asked = count
        set_threads(min(count, most))

    def restore() -> None:
        torch.set_num_threads = set_threads
        if asked > most:
            set_threads(asked)

    set_capped.__module__, set_capped.__qualname__ = "torch", "set_num_threads"  # So that it pickles.
    torch.set_num_threads = set_capped  # type: ignore[assignment]
    if asked > most:
        set_threads(most)
    undo.callback(restore)
