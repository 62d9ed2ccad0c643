"""Follows a plan's entries, as a dispatch policy."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from uncliff.errors import raise_if_interruption, tolerate
from uncliff.model.machine import Machine
from uncliff.model.plan import EntryIndex, PlanEntry
from uncliff.operators.convolution import Convolution
from uncliff.operators.naming import kind_of, shapes_of
from uncliff.operators.problem import ATTENTION, Problem
from uncliff.operators.sizes import Operands, row_major
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.devices import device_name
from uncliff.pytorch.hooks.attention import backend_for
from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute, writes_in_place
from uncliff.pytorch.tensors import Kernel, dtype_named


class PlannedKernels:
    """Gives each problem the kernel that its entry names, and stock wherever that cannot be used."""

    def __init__(self, entries: list[PlanEntry], machine: Machine, warn: Callable[[str], None]) -> None:
        self._machine = machine
        self._warn = warn
        self._warned: dict[str, object] = {}
        self.entries, self._index = list(entries), EntryIndex(entries)

    def add(self, entry: PlanEntry) -> None:
        self.entries.append(entry)
        self._index.add(entry)

    @property
    def operators(self) -> set[str]:
        return {entry.problem.operator for entry in self.entries}

    def find(self, problem: Problem) -> tuple[PlanEntry, Operands] | None:
        """Returns the entry that serves the problem, and the outputs that stock would give."""
        found = self._match(problem)
        return found and found[:2]

    def _match(self, problem: Problem) -> tuple[PlanEntry, Operands, Kernel | None] | None:
        """Finds a problem's entry, with its kernel if that had to be built to learn that it takes the size."""
        for entry, outputs in self._index.matches(problem):
            kernel = None
            if not entry.covers(problem) and (kernel := _if_promising(entry, problem)) is None:
                continue
            if _is_laid_out_as(entry.problem, problem):
                return entry, outputs, kernel
        return None

    def entry_for(self, problem: Problem) -> PlanEntry | None:
        found = self.find(problem)
        return found and found[0]

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Route | None:
        found = self._match(problem)
        if found is None or not self._is_planned_device(problem):
            return None
        entry, outputs, kernel = found
        try:
            if lacks_consent(entry):
                self._warn_once("unsafe", unsafe_notice("the plan", self.entries) + _HOW_TO_RENEW)
                return None
            candidate = all_candidates().get(entry.candidate)
            if kernel is None and candidate and candidate.serves(problem.operator):
                kernel = candidate.build(problem)
            if kernel is not None:
                in_place = writes_in_place(problem)
                whole = substitute(kernel, outputs, in_place=in_place)
                bare = kernel if entry.candidate.startswith("native-") and not in_place else None
                return Route(self._falling_back(entry.candidate, problem, whole, stock), bare)
        except Exception as error:
            raise_if_interruption(error)
            self._warn_once(entry.candidate, _failure_notice(entry.candidate, problem, error))
            return None
        if problem == entry.problem:  # Elsewhere in a range, a candidate is free to decline.
            self._warn_once(entry.candidate, _declining_notice(entry))
        return None

    def decision_along(self, problem: Problem, axis: int) -> Hashable | None:
        """Gives the entry's identity, or "stock" if none serves at any value of this size, or else None."""
        if found := self._index.find(problem):
            return id(found[0])
        return None if self._index.could_serve_along(problem, axis) else "stock"

    def _is_planned_device(self, problem: Problem) -> bool:
        # Asked only now, because asking a GPU its name starts its runtime.
        planned, actual = self._machine.devices.get(problem.device_type), device_name(problem.device)
        if planned != actual:
            self._warn_once(actual, f"the plan was made for {planned}, and this is {actual}; using stock.")
        return planned == actual

    def _falling_back(
        self, name: str, problem: Problem, kernel: Kernel, stock: Callable[[], Kernel]
    ) -> Kernel:
        fallback: Kernel | None = None

        def run(*operands: Tensor | None) -> Any:
            nonlocal fallback
            if fallback is not None:
                return fallback(*operands)
            try:
                return kernel(*operands)
            except Exception as error:
                raise_if_interruption(error)
                if writes_in_place(problem) and _came_from_stock(error):
                    raise  # Stock may have written part of its result, which it must not do twice.
                notice = _failure_notice(name, problem, error)
            # If stock raises too, as for a bad index, the call is at fault, and the candidate stays.
            result = stock()(*operands)
            fallback = stock()
            self._warn_once(name, notice)
            return result

        return run

    def _warn_once(self, subject: str, message: str) -> None:
        first = object()
        if self._warned.setdefault(subject, first) is first:  # One step, since threads may meet here.
            self._warn(message)


_HOW_TO_RENEW = ' Run "uncliff run SCRIPT" for a new plan.'


def lacks_consent(entry: PlanEntry) -> bool:
    """Tells an entry that names an unsafe candidate, but was not chosen under --unsafe-fixes."""
    candidate = all_candidates().get(entry.candidate)
    return candidate is not None and candidate.unsafe and not (entry.unsafe or entry.lowers_precision)


def unsafe_notice(source: str, entries: list[PlanEntry]) -> str:
    names = sorted({entry.candidate for entry in entries if lacks_consent(entry)})
    return _needing_consent(source, names)


def _needing_consent(source: str, names: list[str]) -> str:
    risks = ", ".join(f'"{name}" ({all_candidates()[name].risk or "it lowers precision"})' for name in names)
    return f"{source} names fixes that now need --unsafe-fixes: {risks}. Stock runs in their place."


def _declining_notice(entry: PlanEntry) -> str:
    """Says why an entry cannot serve its own problem. A risky pass may have become a candidate of its own."""
    successors = [
        name
        for name, each in all_candidates().items()
        if each.unsafe and name.startswith(f"{entry.candidate}-") and each.serves(entry.problem.operator)
    ]
    if successors:
        return _needing_consent("the plan", successors) + _HOW_TO_RENEW
    return f'"{entry.candidate}" is not available here; using stock.'


def _if_promising(entry: PlanEntry, problem: Problem) -> Kernel | None:
    """Lets a candidate decline a size that was not raced, such as one that would take too much memory."""
    # On a GPU, such an entry spares a search at each size, beside which even a poor kernel is quick.
    spares_search = entry.reach is not None and entry.reach.any_layer and problem.device_type != "cpu"
    with tolerate(Exception):
        candidate = all_candidates()[entry.candidate]
        kernel = candidate.build(problem) if candidate.serves(problem.operator) else None
        return kernel if kernel is not None and (spares_search or candidate.promising(problem)) else None
    return None


def _is_laid_out_as(raced: Problem, problem: Problem) -> bool:
    """Tells whether stock lays both results out alike.

    PyTorch picks a convolution's library by size, and not all of them return channels-last. Attention's back
    ends differ likewise.
    """
    if problem.operator == ATTENTION:
        device = problem.device
        return raced == problem or backend_for(raced, device) == backend_for(problem, device)
    layers = [each for each in map(Convolution.of, (raced, problem)) if each]
    if not layers or layers[0] == layers[1]:
        return True
    if all(each == row_major(each.dtype, each.shape) for each in (layers[1].input, layers[1].weight)):
        return True

    def library(layer: Convolution) -> object:
        input, weight = (
            torch.empty_strided(
                each.shape, each.strides, dtype=dtype_named(each.dtype), device=problem.device
            )
            for each in (layer.input, layer.weight)
        )
        return torch._C._select_conv_backend(input, weight, None, *layer.arguments)

    with tolerate(RuntimeError):
        return library(layers[0]) == library(layers[1])
    return False


def _came_from_stock(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == stock_kernel.__module__ for frame, _ in frames)


def _failure_notice(name: str, problem: Problem, error: Exception) -> str:
    where = f"{kind_of(problem)} {shapes_of(problem)}"
    return f'"{name}" failed on {where} ({type(error).__name__}: {error}); using stock.'
