"""Runs the loop over time of an LSTM or a GRU."""

from __future__ import annotations

from torch import Tensor

from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import launcher


def recur(weight: Tensor, gates: Tensor, *others: Tensor | None, backward: bool) -> None:
    """Takes contiguous float32 tensors, in the order that csrc/products/recurrence.c lists them."""
    (steps, batch, width), size = gates.shape, weight.shape[1]
    problem = library.structure("Recurrence")(width // size, steps, batch, size, backward)
    launcher("recur", problem, 2 + len(others))(*operands.addresses(weight, gates, *others))
