"""Runs matrix products on uncliff's Triton kernels. Each tile is a candidate, so the race tunes."""

from uncliff.pytorch.candidates.support.own_kernels import triton_candidate
from uncliff.pytorch.kernels.triton.matmul import (
    MATMUL_NAMES,
    MATMUL_OPERATORS,
    matmul_kernel,
    matmul_shortlist,
)

CANDIDATES = [
    triton_candidate(
        name,
        "Triton matrix product",
        "the BLAS library has no well-tuned kernel for this shape on this card",
        MATMUL_OPERATORS,
        matmul_kernel,
        lambda problem, name, chip: name in matmul_shortlist(problem, chip),
        order=4,
    )
    for name in MATMUL_NAMES
]
