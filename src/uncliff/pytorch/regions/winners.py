"""Says which matrix products of a graph are better left to ATen, where the plan's kernels serve them."""

from __future__ import annotations

import sys

import torch
from torch.fx import Node

from uncliff.operators.problem import MATRIX_PRODUCTS, Operand, Problem
from uncliff.pytorch.candidates.support.limits import computes_in
from uncliff.pytorch.hooks import dispatch
from uncliff.pytorch.tensors import dtype_name

# Below these, leaving a native program costs more than another kernel can save.
_FEWEST_MULTIPLICATIONS = 1 << 24
_FEWEST_ROWS = 17


def is_better_in_aten(node: Node) -> bool:
    """Tells a large product that the plan gives to another kernel, or for which the library has special hardware."""
    name = getattr(node.target, "_opname", None)
    if name not in MATRIX_PRODUCTS:
        return False
    operands = tuple(_operand(each.meta["val"]) for each in node.args if isinstance(each, Node))
    left, right = operands[-2:]
    rows, columns = left.shape[-2], right.shape[-1]
    if (
        min(rows, columns) < _FEWEST_ROWS
        or torch.Size(left.shape).numel() * columns < _FEWEST_MULTIPLICATIONS
    ):
        return False
    options = {"beta": 1, "alpha": 1} if name == "addmm" else {}
    if entry := dispatch.planned_entry(Problem(name, "cpu", operands, {**options})):
        return not entry.candidate.startswith("native-")
    return sys.platform == "darwin" if left.dtype == "float32" else computes_in(left.dtype, "cpu")


def _operand(fake: torch.Tensor) -> Operand:
    """Describes a tensor as it was in the traced call, and adds no guard."""
    shape, strides = (
        tuple(each if isinstance(each, int) else int(each.node.hint or 0) for each in numbers)
        for numbers in (fake.shape, fake.stride())
    )
    return Operand(dtype_name(fake.dtype), shape, strides)
