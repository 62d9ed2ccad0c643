"""Runs convolution on uncliff's Triton kernels.

Each tile is a candidate, so the race tunes and the plan remembers.
"""

from uncliff.operators.problem import CONVOLUTIONS
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.support.own_kernels import triton_candidate
from uncliff.pytorch.kernels import triton as kernels


def _candidate(configuration: str, title: str, reason: str) -> Candidate:
    return triton_candidate(
        configuration,
        title,
        reason,
        CONVOLUTIONS,
        kernels.convolution_kernel,
        lambda problem, name, chip: name in kernels.shortlist(problem, chip),
    )


CANDIDATES = (
    *(
        _candidate(
            name, "Triton depthwise kernel", "the library's depthwise kernel reuses little of what it loads"
        )
        for name in kernels.DEPTHWISE_NAMES
    ),
    *(
        _candidate(name, "Triton implicit GEMM", "the library has no well-tuned matrix kernel for this layer")
        for name in kernels.GEMM_NAMES
    ),
)
