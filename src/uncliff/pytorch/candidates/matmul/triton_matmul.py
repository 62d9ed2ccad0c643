"""Runs matrix products on uncliff's Triton kernels. Each tile is a candidate, so the race tunes."""

from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton.matmul import (
    MATMUL_NAMES,
    MATMUL_OPERATORS,
    matmul_kernel,
    matmul_shortlist,
)
from uncliff.pytorch.tensors import Kernel


def _candidate(name: str) -> Candidate:
    def build(problem: Problem) -> Kernel | None:
        chip = kernels.chip_of(problem.device)
        return matmul_kernel(problem, name, chip) if chip else None

    def promising(problem: Problem) -> bool:
        chip = kernels.chip_of(problem.device)
        return chip is not None and name in matmul_shortlist(problem, chip)

    return Candidate(
        f"triton-{name}",
        "Triton matrix product",
        "the BLAS library has no well-tuned kernel for this shape on this card",
        build,
        promising=promising,
        order=4,
        also_in_float32=False,
        operators=MATMUL_OPERATORS,
        compiles=True,
    )


CANDIDATES = [_candidate(name) for name in MATMUL_NAMES]
