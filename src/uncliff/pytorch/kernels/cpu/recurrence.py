"""Runs the loop over time of an LSTM or a GRU."""

from __future__ import annotations

from torch import Tensor

from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import launcher

_KEPT_PACKED_BYTES = 32 << 20  # The workspace holds a copy of the weight.


def recur(weight: Tensor, gates: Tensor, *others: Tensor | None, backward: bool) -> None:
    """Takes contiguous float32 tensors, in the order that csrc/products/recurrence.c lists them."""
    (steps, batch, width), size = gates.shape, weight.shape[1]
    problem = library.structure("Recurrence")(width // size, steps, batch, size, backward)
    launch = launcher("recur", problem, 2 + len(others), _KEPT_PACKED_BYTES)
    launch(*operands.addresses(weight, gates, *others))
