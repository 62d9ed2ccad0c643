"""Gives up parts of a plan, the least valuable first, when it takes too much memory."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from uncliff.frameworks import PYTORCH, framework_of
from uncliff.model.plan import Plan, PlanEntry
from uncliff.operators.cost import held_bytes
from uncliff.race.reach import without_entries
from uncliff.race.winner import is_lean
from uncliff.system.allocator import can_keep_freed_memory

# Takes the entries that have to go, and gives those that take their places.
RunnersUp = Callable[[list[PlanEntry]], list[PlanEntry]]


def leaner(plan: Plan, excess_bytes: int, why: str, runners_up: RunnersUp) -> tuple[Plan, str] | None:
    """Returns the next plan to try, with a note on what changed, or None if nothing is left to give up."""
    settings = plan.settings
    if settings.xla in ("fusible", "whole"):
        plan = replace(plan, settings=replace(settings, xla=None))
        return plan, f"The XLA setting was dropped: with it, {why}."
    has_foreach = any(each.strategy == "foreach" for each in plan.regions)
    # Only PyTorch has regions, and there the setting has a bound, so they are the likelier cause.
    if settings.keep_freed_memory and not (has_foreach or plan.module_regions):
        plan = replace(plan, settings=replace(settings, keep_freed_memory=False))
        return plan, f"The allocator setting was dropped: with it, {why}."
    if plan.startup_settings.cudnn_benchmark:
        plan = replace(plan, startup_settings=replace(plan.startup_settings, cudnn_benchmark=False))
        return plan, f"`cudnn.benchmark` was dropped: with it, {why}."
    if has_foreach:  # It makes all its temporaries at once.
        plan = replace(plan, regions=[each for each in plan.regions if each.strategy != "foreach"])
        return plan, f"The optimizer's foreach form was dropped: with it, {why}."
    # A candidate's workspace is at most a few times its problem.
    large = [entry for entry in plan.entries if 4 * held_bytes(entry.problem, entry.outputs) >= excess_bytes]
    dropped = [entry for entry in large if not is_lean(entry.candidate)]
    if plan.module_regions and not dropped:
        plan = replace(plan, regions=plan.optimizer_regions)
        return plan, f"The modules' regions were dropped: with them, {why}."
    if large and not dropped and not settings.return_freed_memory and _uses_the_heap(plan):
        # These kernels hold no more than stock's do, so the growth is likely holes in the heap.
        plan = replace(plan, settings=replace(settings, return_freed_memory=True))
        return plan, f"Large tensors were made to go back to the system once freed: otherwise {why}."
    if not (dropped := dropped or large):
        return None
    successors = runners_up(dropped)
    entries = without_entries(plan.entries, dropped) + successors
    replaced = f" The next fastest took the place of {len(successors)}." if successors else ""
    plan = replace(plan, entries=entries, settings=replace(settings, return_freed_memory=False))
    return plan, f"{len(dropped)} of the largest fixes had to go: with them, {why}.{replaced}"


def _uses_the_heap(plan: Plan) -> bool:
    on_cpu = all(entry.problem.device == "cpu" for entry in plan.entries)
    return on_cpu and framework_of(plan.machine) is PYTORCH and can_keep_freed_memory()
