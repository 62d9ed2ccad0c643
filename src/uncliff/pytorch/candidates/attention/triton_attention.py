"""Runs attention on uncliff's Triton kernels."""

from uncliff.operators.problem import ATTENTION, Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton.attention import ATTENTION_NAMES, attention_kernel, is_worth_racing
from uncliff.pytorch.tensors import Kernel


def _candidate(name: str) -> Candidate:
    def build(problem: Problem) -> Kernel | None:
        chip = kernels.chip_of(problem.device)
        return attention_kernel(problem, name, chip) if chip else None

    def promising(problem: Problem) -> bool:
        chip = kernels.chip_of(problem.device)
        return chip is not None and is_worth_racing(problem, name, chip)

    return Candidate(
        f"triton-{name}",
        "Triton attention kernel",
        "PyTorch has no well-tuned fused attention for this call on this card",
        build,
        promising=promising,
        order=2,
        also_in_float32=False,
        operators=(ATTENTION,),
        compiles=True,
    )


CANDIDATES = [_candidate(name) for name in ATTENTION_NAMES]
