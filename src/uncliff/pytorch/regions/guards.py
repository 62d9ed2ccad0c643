"""Builds the check that a trace holds for a call, from those of Dynamo's guards that can matter to a region."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


def build_guards(code: types.CodeType, output_graph: Any) -> tuple[Callable[[Any], bool], list[str]]:
    """Gives the check of a frame, and a list that will name each object of its that has been freed."""
    from torch._dynamo.guards import CheckFunctionManager

    freed: list[str] = []

    class Guards(CheckFunctionManager):
        def build_guards(self, sorted_guards: Any, *args: Any, **kwargs: Any) -> Any:
            return super().build_guards(_needed(sorted_guards), *args, **kwargs)

        def invalidate(self, obj_str: str) -> None:  # Dynamo's own only drops an entry of its cache.
            freed.append(obj_str)

    output_graph.skip_guards_check = (
        True  # Dynamo would time them too, after filling 32 MB to empty the caches.
    )
    with _without_marking_guards():
        return Guards(code, output_graph, strict_error=True).guard_manager.root.check, freed


def _needed(guards: list[Any]) -> list[Any]:
    """Leaves out what other checks imply. Each guard costs several misses of the cache in every call."""
    kinds = [getattr(each.inner_create_fn(), "__name__", "") for each in guards]
    # These dictionaries only say how to call a hook, so they are empty while the hooks' own are.
    implied = {
        f"{guard.name}_with_kwargs"
        for guard, kind in zip(guards, kinds, strict=True)
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT"
    }
    return [
        guard
        for guard, kind in zip(guards, kinds, strict=True)
        if guard.name not in implied
        and kind != "AUTOGRAD_SAVED_TENSORS_HOOKS"  # `is_watched` looks for those.
    ]


def _without_marking_guards() -> contextlib.AbstractContextManager[object]:
    """Spares each tensor the search for `mark_dynamic`'s attributes, which would only ask for another trace."""
    manager, name = torch._C._dynamo.guards.GuardManager, "add_dimension_marking_guard"
    if not hasattr(manager, name):
        return contextlib.nullcontext()
    return mock.patch.object(manager, name, lambda *args: None)
