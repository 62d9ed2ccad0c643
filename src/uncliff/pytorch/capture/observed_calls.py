"""Turns what the observer shows into calls that can be timed and taken for steps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from uncliff.operators.copies import TRANSFER
from uncliff.operators.problem import Problem
from uncliff.pytorch.hooks.dispatch import reaches_policy
from uncliff.pytorch.hooks.observer import observe
from uncliff.pytorch.hooks.routable import call_key
from uncliff.pytorch.hooks.schema import Schema
from uncliff.pytorch.tensors import Kernel, describe_any, kind_of_tensor

_is_tracing = torch._C._is_tracing


class ObservedCall:
    """Holds one call of an operator that is not among the heavy ones."""

    __slots__ = ("args", "is_plain", "kwargs", "operands", "schema", "stock")

    def __init__(
        self, schema: Schema, stock: Kernel, is_plain: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.schema, self.stock, self.is_plain, self.args, self.kwargs = schema, stock, is_plain, args, kwargs
        self.operands = schema.operands(args, kwargs)

    def run(self) -> Any:
        return self.stock(*self.args, **self.kwargs)

    def key(self) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        """Gives a key that is equal for calls that differ only in their floats, and those floats."""
        if not self.is_plain:
            problem = self.problem()
            return ((problem.operator, problem.operands) if problem else ()), ()
        floats: list[float] = []
        key = call_key((self.schema.name, *self.kwargs, *self.args, *self.kwargs.values()), floats)
        return key, tuple(floats)

    def problem(self) -> Problem | None:
        """Gives None for a call that works on no real tensor."""
        tensors = [each for each in self.operands if each is not None]
        if not tensors or any(each.is_meta for each in tensors):
            return None
        device = next((each.device for each in tensors if not each.is_cpu), tensors[0].device)
        operands = tuple(map(describe_any, self.operands))
        if self.schema.name == "copy_" and tensors[0].device != tensors[-1].device:
            return Problem(TRANSFER, str(device), operands)
        if kind := next(filter(None, map(kind_of_tensor, tensors)), None):
            return Problem(f"{kind} {self.schema.name}", str(device), tuple(filter(None, operands)))
        if operands[0] is None:  # As in `2 - x`.
            operands = tuple(filter(None, operands))
        return Problem(self.schema.name, str(device), operands, self.schema.options(self.args, self.kwargs))


def show_calls_to(handler: Callable[[ObservedCall], Any], undo: ExitStack) -> bool:
    """Shows the handler each call that the dispatch policy does not see. Gives False if PyTorch refuses."""

    def observer(
        schema: Schema, stock: Kernel, device_type: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        plain = device_type is not None
        if _is_tracing() or (plain and reaches_policy(schema, args, kwargs)):
            return stock(*args, **kwargs)
        return handler(ObservedCall(schema, stock, plain, args, kwargs))

    undo.callback(observe, None)
    return observe(observer)
