"""Says which matrix products of a graph are better left to ATen, where the plan's kernels serve them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from uncliff.model.plan import PlanEntry
from uncliff.operators.problem import MATRIX_PRODUCTS, Operand, Problem
from uncliff.pytorch.candidates.support.limits import computes_in
from uncliff.pytorch.tensors import dtype_name

if TYPE_CHECKING:
    from torch.fx import Node

FindEntry = Callable[[Problem], PlanEntry | None]

# Below these, leaving a native program costs more than another kernel can save.
_FEWEST_MULTIPLICATIONS = 1 << 24
_FEWEST_ROWS = 17
_GROWTH = 8  # A later call may well have this many times the rows, if they vary.

_plans: list[FindEntry] = []


def respect_winners(entry_for: FindEntry, undo: ExitStack) -> None:
    """Lets the regions that are traced from now on see a plan's entries."""
    _plans.append(entry_for)
    undo.callback(_plans.remove, entry_for)


def is_better_in_aten(node: Node) -> bool:
    """Tells a large product that the plan gives to another kernel, or that has special hardware."""
    name = getattr(node.target, "_opname", None)
    if name not in MATRIX_PRODUCTS:
        return False
    operands = tuple(_operand(each.meta["val"]) for each in node.args if isinstance(each, torch.fx.Node))
    left, right = operands[-2:]
    rows, columns = left.shape[-2], right.shape[-1]
    varies = not isinstance(node.meta["val"].shape[-2], int)
    work = torch.Size(left.shape).numel() * columns * (_GROWTH if varies else 1)
    if min(rows, columns) < _FEWEST_ROWS or work < _FEWEST_MULTIPLICATIONS:
        return False
    options = {"beta": 1, "alpha": 1} if name == "addmm" else {}
    if _plans and (entry := _plans[-1](Problem(name, "cpu", operands, {**options}))):
        return entry.candidate != "native-matmul"
    return sys.platform == "darwin" if left.dtype == "float32" else computes_in(left.dtype, "cpu")


def _operand(fake: torch.Tensor) -> Operand:
    """Describes a tensor as it was in the traced call, and adds no guard."""
    shape, strides = (
        tuple(each if isinstance(each, int) else int(each.node.hint or 0) for each in numbers)
        for numbers in (fake.shape, fake.stride())
    )
    return Operand(dtype_name(fake.dtype), shape, strides)
