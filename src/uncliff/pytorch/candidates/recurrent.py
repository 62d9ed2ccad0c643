"""Computes LSTM and GRU as one big input product and a tight loop, on each matrix library."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from uncliff.operators.naming import RECURRENT_OPERATORS
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.support.limits import is_ordinary
from uncliff.pytorch.candidates.support.products import ONEDNN, Affine, onednn_affine
from uncliff.pytorch.hooks.substitute import Differentiable
from uncliff.pytorch.kernels.cpu.library import unavailable_reason
from uncliff.pytorch.kernels.cpu.matrix_product import matmul
from uncliff.pytorch.recurrent.cells import NATIVE_CELLS, RecurrentCell, cells_on
from uncliff.pytorch.recurrent.network import Network
from uncliff.pytorch.recurrent.unrolled import unrolled
from uncliff.pytorch.tensors import Kernel

_MOST_GATE_ELEMENTS = 2**31 - 1


def _stock_affine(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _has_native(problem: Problem) -> bool:
    return problem.device_type == "cpu" and unavailable_reason() is None


def _has_onednn(problem: Problem) -> bool:
    return ONEDNN.serves(problem.device_type, "float32")


def _candidate(
    name: str,
    library: str,
    cells: dict[str, RecurrentCell],
    all_steps: Affine,
    available: Callable[[Problem], bool],
    order: int,
) -> Candidate:
    def build(problem: Problem) -> Kernel | None:
        network = Network.of(problem)
        if network is None or not is_ordinary(problem) or not available(problem):
            return None
        first, second, _ = problem.operand(0).shape
        if first * second * problem.operand(-1).shape[0] > _MOST_GATE_ELEMENTS:
            return None
        return Differentiable(functools.partial(unrolled, network, cells[network.operator], all_steps))

    return Candidate(
        name=name,
        title=f"one input product and a tight loop{library}",
        reason="PyTorch's recurrent kernel spends too long on each time step for this shape and dtype",
        operators=RECURRENT_OPERATORS,
        build=build,
        # A loop in Python has no chance beside the one in C.
        promising=lambda problem: cells is NATIVE_CELLS or not _has_native(problem),
        order=order,
        also_in_float32=False,
    )


CANDIDATES = [
    _candidate("recurrent-native-steps", ", with native steps", NATIVE_CELLS, _stock_affine, _has_native, 5),
    _candidate("recurrent-native", ", on native products", NATIVE_CELLS, matmul, _has_native, 6),
    _candidate("recurrent-onednn", ", on oneDNN", cells_on(onednn_affine), onednn_affine, _has_onednn, 7),
    _candidate("recurrent-loop", "", cells_on(_stock_affine), _stock_affine, lambda problem: True, 8),
]
