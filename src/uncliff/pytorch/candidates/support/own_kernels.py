"""Makes candidates of uncliff's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable

from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.tensors import Kernel

# The C kernels read half precision themselves, and race first.
native_candidate = functools.partial(Candidate, order=1, also_in_float32=False)


def triton_candidate(
    name: str,
    title: str,
    reason: str,
    operators: tuple[str, ...],
    plan: Callable[[Problem, str, kernels.Chip], Kernel | None],
    is_worth_racing: Callable[[Problem, str, kernels.Chip], bool] = lambda problem, name, chip: True,
    order: int = 2,
) -> Candidate:
    """Offers one configuration of a Triton kernel on the GPUs that Triton can compile for."""

    def build(problem: Problem) -> Kernel | None:
        chip = kernels.chip_of(problem.device) if problem.operator in operators else None
        return plan(problem, name, chip) if chip else None

    def promising(problem: Problem) -> bool:
        chip = kernels.chip_of(problem.device)
        return chip is not None and is_worth_racing(problem, name, chip)

    return Candidate(
        f"triton-{name}",
        title,
        reason,
        build,
        promising=promising,
        order=order,
        also_in_float32=False,
        operators=operators,
        compiles=True,
    )
