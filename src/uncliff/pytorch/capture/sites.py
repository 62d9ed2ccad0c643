"""Tells who called an operator: the pass, the module, and the user's file and line."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor

from uncliff.inprocess.user_code import models_line, users_line
from uncliff.model.profile import CallSite, SitePass
from uncliff.operators.problem import INPUT_GRADIENT, WEIGHT_GRADIENT, Problem
from uncliff.operators.products import PRODUCTS

_MAX_REMEMBERED_CALLS = 100_000
_MOST_VIEWS = 64
_PRODUCT_NODES = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward")
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # Not in a state_dict either.
_peek_sequence_number = getattr(torch._C._autograd, "_get_sequence_nr", None)


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []
        self.next_node: int | None = None  # The first of autograd's sequence numbers that has no site.


class CallSites:
    def __init__(self, in_optimizer: Callable[[], bool]) -> None:
        self._in_optimizer = in_optimizer
        self.running = _Running()
        self._names: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
        # By autograd's sequence number: the forward site and its weight's address.
        self._forward: dict[int, tuple[CallSite, int]] = {}
        # Each thread numbers its nodes from zero, and on a GPU a checkpoint is recomputed on autograd's own.
        self._recomputed: dict[int, tuple[CallSite, int]] = {}
        self._recomputing_pass = -1

    def learn_names(self, root: torch.nn.Module) -> None:
        for name, module in root.named_modules():
            if name or self._known_name(module) is None:
                plain = (
                    ".".join(part for part in name.split(".") if part not in _WRAPPERS)
                    or type(module).__name__
                )
                self._names[id(module)] = (weakref.ref(module), plain)

    def of(self, problem: Problem, operands: tuple[Tensor | None, ...]) -> CallSite:
        node = torch._C._current_autograd_node()
        # Checkpointing runs forward passes again in the middle of the backward one.
        if node is None or (self.running.modules and torch.is_grad_enabled()):
            return self._forward_site(problem, operands, recomputed=node is not None)
        number, inner_pass = node._sequence_nr(), torch._C._current_graph_task_id() != self._recomputing_pass
        known = (self._recomputed.get(number) if inner_pass else None) or self._forward.get(number)
        site, weight_address = known or (CallSite("backward", None, *users_line()), 0)
        pass_: SitePass = "backward"
        if problem.operator == INPUT_GRADIENT:
            pass_ = "input gradient"
        elif problem.operator == WEIGHT_GRADIENT:
            pass_ = "weight gradient"
        elif weight_address and problem.operator in PRODUCTS and node.name().startswith(_PRODUCT_NODES):
            reads_weight = any(_address(each) == weight_address for each in operands)
            pass_ = "input gradient" if reads_weight else "weight gradient"
        return replace(site, pass_=pass_)

    def _forward_site(
        self, problem: Problem, operands: tuple[Tensor | None, ...], *, recomputed: bool
    ) -> CallSite:
        if recomputed:
            self._recomputing_pass = torch._C._current_graph_task_id()
        else:
            self._recomputed.clear()
        updates = self._in_optimizer() and not self.running.modules and not torch.is_grad_enabled()
        site = CallSite("optimizer" if updates else "forward", self._module_name(), *models_line())
        if _peek_sequence_number:
            self._claim_nodes(site, problem, operands, self._recomputed if recomputed else self._forward)
        return site

    def _claim_nodes(
        self,
        site: CallSite,
        problem: Problem,
        operands: tuple[Tensor | None, ...],
        sites: dict[int, tuple[CallSite, int]],
    ) -> None:
        """Gives this site the nodes made since the last call: its own, and those of the views before it."""
        assert _peek_sequence_number is not None
        running, end = self.running, _peek_sequence_number()
        start, running.next_node = running.next_node, end
        if start == end:
            return
        if len(self._forward) >= _MAX_REMEMBERED_CALLS:
            self._forward.clear()
        for number in range(max(start or 0, end - _MOST_VIEWS), end):
            sites[number] = (site, 0)
        if problem.operator in PRODUCTS:
            left, right = operands[-2:]
            weight = left if _is_parameter(left) and not _is_parameter(right) else right
            sites[end - 1] = (site, _address(weight))

    def _module_name(self) -> str | None:
        modules = self.running.modules
        if not modules:
            return None
        if self._known_name(innermost := modules[-1]) is None:
            # A function that a library wraps in a module of no model is part of its caller.
            is_function = len(modules) > 1 and not (innermost._parameters or innermost._modules)
            caller = next(filter(self._known_name, reversed(modules)), None)
            # To search the whole model for it at each operator would take long.
            if not is_function or caller is None or _holds(caller, innermost):
                self.learn_names(modules[0])
            if is_function:
                return next(filter(None, map(self._known_name, reversed(modules))), None)
            if self._known_name(innermost) is None:
                self.learn_names(innermost)
        return self._known_name(innermost)

    def _known_name(self, module: torch.nn.Module) -> str | None:
        known = self._names.get(id(module))
        return known[1] if known and known[0]() is module else None


def _holds(module: torch.nn.Module, part: torch.nn.Module) -> bool:
    return any(each is part for each in module.modules())


def _address(tensor: Tensor | None) -> int:
    """Identifies where a tensor begins. `data_ptr` would copy a storage that is shared lazily."""
    return 0 if tensor is None else hash((tensor.untyped_storage()._cdata, tensor.storage_offset()))


def _is_parameter(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(
        tensor if tensor._base is None else tensor._base, torch.nn.Parameter
    )
