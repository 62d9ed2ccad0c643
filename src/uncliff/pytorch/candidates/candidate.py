"""What every candidate is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from uncliff.model.problem import Problem
from uncliff.pytorch.tensors import Kernel


@dataclass(frozen=True)
class Candidate:
    """Another way to compute a problem.

    `build` gives a kernel, or None to decline. It must be quick and touch no device. The kernel
    takes the problem's operands and returns new tensors of stock's shapes and dtypes; its caller
    restores stock's strides. It runs below autograd and autocast, and the operators that it calls
    are stock ones.
    """

    name: str  # Stored in plans, so it never changes.
    title: str  # Fills "fix: ...".
    reason: str  # Why stock loses to it, as a clause.
    build: Callable[[Problem], Kernel | None]
    lowers_precision: bool = False
