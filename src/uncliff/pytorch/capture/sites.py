"""Who called an operator: the pass, the module, and the user's file and line."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from msgspec.structs import replace
from torch import Tensor

import uncliff
from uncliff.model.problem import INPUT_GRADIENT, WEIGHT_GRADIENT, Problem
from uncliff.model.profile import CallSite, Pass

_MAX_REMEMBERED_CALLS = 100_000
_PRODUCT_NODES = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward")
_OURS_OR_TORCHS = tuple(f"{Path(package.__file__ or '').parent}{os.sep}" for package in (uncliff, torch))
_DEMO = str(Path(__file__).parents[1] / "demo")
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"
_peek_sequence_number = getattr(torch._C._autograd, "_get_sequence_nr", None)


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []


class CallSites:
    def __init__(self) -> None:
        self.running = _Running()
        self._names: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
        # By autograd's sequence number: the forward site and its weight's address.
        self._forward: dict[int, tuple[CallSite, int]] = {}

    def learn_names(self, root: torch.nn.Module) -> None:
        for name, module in root.named_modules():
            if name or self._known_name(module) is None:
                # torch.compile wraps the model in a module of its own.
                plain = name.removeprefix("_orig_mod").lstrip(".") or type(module).__name__
                self._names[id(module)] = (weakref.ref(module), plain)

    def of(self, problem: Problem, operands: tuple[Tensor | None, ...]) -> CallSite:
        node = torch._C._current_autograd_node()
        # Checkpointing runs forward passes again in the middle of the backward one.
        if node is None or (self.running.modules and torch.is_grad_enabled()):
            return self._forward_site(problem, operands)
        site, weight_address = self._forward.get(
            node._sequence_nr(), (CallSite("forward", None, None, None), 0)
        )
        pass_: Pass = "backward"
        if problem.operator == INPUT_GRADIENT:
            pass_ = "input gradient"
        elif problem.operator == WEIGHT_GRADIENT:
            pass_ = "weight gradient"
        elif weight_address and node.name().startswith(_PRODUCT_NODES):
            reads_weight = any(_address(each) == weight_address for each in operands)
            pass_ = "input gradient" if reads_weight else "weight gradient"
        return replace(site, pass_=pass_)

    def _forward_site(self, problem: Problem, operands: tuple[Tensor | None, ...]) -> CallSite:
        site = CallSite("forward", self._module_name(), *_users_line())
        if torch.is_grad_enabled() and _peek_sequence_number:
            if len(self._forward) >= _MAX_REMEMBERED_CALLS:
                self._forward.clear()
            weight_address = 0
            if problem.operator.endswith("mm"):
                left, right = operands[-2:]
                weight = left if _is_parameter(left) and not _is_parameter(right) else right
                weight_address = _address(weight)
            # Autograd has just made this call's node.
            self._forward[_peek_sequence_number() - 1] = (site, weight_address)
        return site

    def _module_name(self) -> str | None:
        modules = self.running.modules
        if not modules:
            return None
        for root in (modules[0], modules[-1]):
            if self._known_name(modules[-1]) is None:
                self.learn_names(root)
        return self._known_name(modules[-1])

    def _known_name(self, module: torch.nn.Module) -> str | None:
        known = self._names.get(id(module))
        return known[1] if known and known[0]() is module else None


def stack_signature() -> int:
    """The same for every call that the program reaches by the same path."""
    return hash(
        tuple(
            (id(frame.f_code), frame.f_lasti)
            for frame in _frames()
            if _distance(frame.f_code.co_filename) < 2
        )
    )


def _address(tensor: Tensor | None) -> int:
    """Not `data_ptr`, which a watch on the weight would take for a write."""
    return 0 if tensor is None else hash((tensor.untyped_storage()._cdata, tensor.storage_offset()))


def _is_parameter(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(
        tensor if tensor._base is None else tensor._base, torch.nn.Parameter
    )


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _users_line() -> tuple[str | None, int | None]:
    """The innermost line of the user's; for an installed program, the innermost outside PyTorch."""
    library_line: tuple[str | None, int | None] = (None, None)
    for frame in _frames():
        file = frame.f_code.co_filename
        distance = _distance(file)
        if distance == 0:
            return _shown(file), frame.f_lineno
        if distance == 1 and library_line[0] is None:
            library_line = (_shown(file), frame.f_lineno)
    return library_line


@functools.cache
def _distance(file: str) -> int:
    """0 for the user's own code, 1 for a library's or generated code, 2 for Python's, PyTorch's and ours."""
    if file.startswith(_DEMO):
        return 0
    if file.startswith(_OURS_OR_TORCHS) or file.startswith("<frozen"):
        return 2
    if any(part in file for part in ("site-packages", "dist-packages", "torchinductor", "<eval_with_key>")):
        return 1
    return 2 if file.startswith(_STANDARD_LIBRARY) else 0


@functools.cache
def _shown(file: str) -> str:
    path = Path(file)
    if file.startswith(_DEMO):
        return path.name
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file.rpartition(f"site-packages{os.sep}")[2] if "site-packages" in file else path.name
