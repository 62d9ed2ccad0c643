"""Runs normalisations, and the gradients of indexing and interpolation, on uncliff's Triton kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.support.own_kernels import triton_candidate
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton import interpolation, norms, scatter
from uncliff.pytorch.kernels.triton.launch import TooLargeError, on_device_of
from uncliff.pytorch.tensors import Kernel

_Planner = Callable[[Problem, kernels.Chip], Kernel | None]


def _candidate(name: str, title: str, reason: str, operators: tuple[str, ...], plan: _Planner) -> Candidate:
    def build(problem: Problem, configuration: str, chip: kernels.Chip) -> Kernel | None:
        try:
            kernel = plan(problem, chip)
        except TooLargeError:
            return None
        if kernel is None:
            return None

        def run(*operands: Any) -> Any:
            with on_device_of(operands[0]):
                return kernel(*operands)

        return run

    return triton_candidate(name, title, reason, operators, build)


CANDIDATES = (
    _candidate(
        "batch-norm",
        "Triton batch normalisation",
        "the library's kernel is slow for this shape, or is compiled for each new one",
        norms.BATCH_NORMS,
        norms.batch_norm_kernel,
    ),
    _candidate(
        "group-norm",
        "Triton group normalisation",
        "PyTorch gives each group one block of threads, so a few large groups leave most of the GPU idle",
        norms.GROUP_NORMS,
        norms.group_norm_kernel,
    ),
    _candidate(
        "rms-norm",
        "Triton RMS normalisation",
        "PyTorch's kernel reads each row more than once",
        norms.RMS_NORMS,
        norms.rms_norm_kernel,
    ),
    _candidate(
        "scatter",
        "Triton sums over sorted indices",
        "PyTorch adds the values of one index one after another",
        scatter.SCATTERS,
        scatter.scatter_kernel,
    ),
    _candidate(
        "interpolation-gradient",
        "Triton interpolation gradient",
        "PyTorch visits every neighbour of every element, in most modes with atomic additions",
        interpolation.INTERPOLATION_GRADIENTS,
        interpolation.interpolation_gradient_kernel,
    ),
)
