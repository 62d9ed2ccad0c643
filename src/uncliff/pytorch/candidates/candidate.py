"""Defines what every candidate is."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from uncliff.operators.problem import Problem
from uncliff.pytorch.tensors import Kernel

Build = Callable[[Problem], Kernel | None]


def _always(problem: Problem) -> bool:
    return True


@dataclass(frozen=True)
class Candidate:
    """Describes another way to compute a problem.

    `build` gives a kernel, or None to decline. It must be quick and touch no device. The kernel
    takes the problem's operands and returns new tensors of stock's shapes and dtypes; its caller
    restores stock's strides. It runs below autograd and autocast, and the operators that it calls
    are stock ones.

    `build` says whether the candidate can compute a problem, and `promising` whether it has chance
    enough of winning to be raced. `promising` is asked only about problems that `build` accepts.
    """

    name: str  # Stored in plans, so it never changes.
    title: str  # Fills "fix: ...".
    reason: str  # Why stock loses to it, as a clause.
    build: Build
    lowers_precision: bool = False
    fewer_flops: bool = False  # Than the direct method, so it may pass 100% of the roofline.
    promising: Callable[[Problem], bool] = _always
    order: int = 50  # Lower races earlier, which matters when time runs out.
    also_in_float32: bool = True  # Offer "float32+name" for half-precision convolutions and products.
    waits_for_device: bool = False  # Which stalls a GPU's queue, so only an end-to-end test can approve it.
    operators: Collection[str] | None = None  # The only ones that it is asked about. None means all.
    compiles: bool = False  # Its first call of a problem may take seconds.
    compiles_each_shape: bool = False  # So it races last, only for much of a step, and serves no range.
    skips_search: bool = False  # It calls PyTorch's convolution in a way that starts no library's search.
    last_resort: bool = False  # Costly to try: not beside a native kernel, or one that is far ahead.
    risk: str | None = None  # How it can give a wrong result on some data, as a clause.

    @property
    def unsafe(self) -> bool:
        """Tells whether it is raced and applied only with --unsafe-fixes."""
        return self.lowers_precision or self.risk is not None

    def serves(self, operator: str) -> bool:
        return self.operators is None or operator in self.operators
