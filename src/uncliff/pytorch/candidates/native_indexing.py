"""Provides uncliff's own CPU kernels for indexing, masks, reductions, scans, softmax, selection and group norm."""

from __future__ import annotations

from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.support.axes import axis_of
from uncliff.pytorch.candidates.support.own_kernels import native_candidate
from uncliff.pytorch.kernels.cpu.axis import reduction, scan, selection, softmax
from uncliff.pytorch.kernels.cpu.indexing import embeddings, gathers, masks, scatters, search
from uncliff.pytorch.kernels.cpu.rows import group_norm


def _has_several_lines(problem: Problem) -> bool:
    """Tells whether there are lines enough for the vector lanes, each of which takes one.

    Only with its costly logarithms does stock lose to a single lane.
    """
    input = problem.operand(0)
    return problem.operator in scan.LOGARITHMIC or input.elements >= 4 * input.shape[axis_of(problem) or 0]


CANDIDATES = (
    native_candidate(
        name="native-gather",
        title="native gather",
        reason="PyTorch works out an address for each element, where whole rows could be copied",
        operators=gathers.OPERATORS,
        build=gathers.gather_kernel,
    ),
    native_candidate(
        name="native-scatter",
        title="native scatter",
        reason="PyTorch writes one element at a time, with atomic additions or on one thread, or sorts the indices",
        operators=scatters.OPERATORS,
        build=scatters.scatter_kernel,
    ),
    native_candidate(
        name="native-embedding-gradient",
        title="native embedding gradient",
        reason="PyTorch makes a library call for each index, or sorts the indices",
        operators=embeddings.OPERATORS,
        build=embeddings.embedding_gradient_kernel,
    ),
    native_candidate(
        name="native-masking",
        title="native masking",
        reason="PyTorch tests the mask one element at a time",
        operators=masks.OPERATORS,
        build=masks.masking_kernel,
    ),
    native_candidate(
        name="native-search",
        title="native binary search",
        reason="PyTorch looks for one value at a time, and the processor cannot predict its branches",
        operators=search.OPERATORS,
        build=search.search_kernel,
    ),
    native_candidate(
        name="native-reduction",
        title="native reduction",
        reason="PyTorch reduces along this axis one element at a time",
        operators=reduction.OPERATORS,
        build=reduction.reduction_kernel,
    ),
    native_candidate(
        name="native-scan",
        title="native scan",
        reason="PyTorch scans one line at a time, where neighbouring lines could share a vector",
        operators=scan.OPERATORS,
        build=scan.scan_kernel,
        promising=_has_several_lines,
    ),
    native_candidate(
        name="native-softmax",
        title="native softmax",
        reason="PyTorch's loop leaves its vectors idle along this axis, or reads memory several times",
        operators=softmax.OPERATORS,
        build=softmax.softmax_kernel,
    ),
    native_candidate(
        name="native-selection",
        title="native selection",
        reason="PyTorch copies each line with its positions, and compares one pair at a time",
        operators=selection.OPERATORS,
        build=selection.selection_kernel,
    ),
    native_candidate(
        name="native-group-norm",
        title="native group normalisation",
        reason="PyTorch's loop for it is slow in this dtype or layout",
        operators=group_norm.OPERATORS,
        build=group_norm.group_norm_kernel,
    ),
)
