"""Imports PyTorch's tracer, without the memory of two libraries that it imports and that a region never uses."""

from __future__ import annotations

import importlib
import sys
import types
from pathlib import Path
from typing import Any

from uncliff.errors import tolerate
from uncliff.pytorch.regions.strategy import Declined
from uncliff.system.allocator import release_library_pages

_TRACER = "torch._dynamo"
# These import NetworkX at their top, and use it only to choose what a backward pass recomputes.
_NETWORKX_USERS = [
    f"torch._functorch._activation_checkpointing.{name}"
    for name in ("graph_info_provider", "knapsack_evaluator")
]


def load_tracer() -> None:
    """Imports Dynamo whole, so that the script's own `torch.compile` finds all as it would on stock."""
    if _TRACER not in sys.modules:
        if hidden := _hidden_standard_modules():
            raise Declined(f"the tracer might import the script's own {min(hidden)}.py in place of Python's")
        _import_triton()
        importlib.import_module(_TRACER)
    if "networkx" not in sys.modules and _NETWORKX_USERS[0] not in sys.modules:
        _import_without_networkx()


def _hidden_standard_modules() -> set[str]:
    """Finds files beside the script that importing Dynamo could run, such as a `profile.py`."""
    names = {each.stem for each in Path(sys.path[0]).glob("*.py")} if sys.path else set()
    return (names & sys.stdlib_module_names) - sys.modules.keys() - {"test"}


def _import_triton() -> None:
    """Imports Triton ahead of Dynamo, and gives back the 60 MB of LLVM that were read only to start it."""
    if "triton" not in sys.modules:
        with tolerate(ImportError):
            release_library_pages(importlib.import_module("triton._C.libtriton").__file__)


def _import_without_networkx() -> None:
    sys.modules["networkx"] = stand_in = _NetworkX("networkx")
    try:
        with tolerate(ImportError):  # Another release has other modules.
            for name in _NETWORKX_USERS:
                importlib.import_module(name)
    finally:
        stand_in.withdraw()


class _NetworkX(types.ModuleType):
    """Stands in for NetworkX, and imports it at the first use that is not in their annotations."""

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1)
        is_annotation = caller.f_globals.get("__name__") in _NETWORKX_USERS and name == "DiGraph"
        if is_annotation and sys.modules.get(self.__name__) is self:
            return object
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)
