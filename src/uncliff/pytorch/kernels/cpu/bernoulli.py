"""Draws dropout's masks: the same values from the same random state as stock, and the same state after."""

from __future__ import annotations

import functools
import math
from ctypes import byref, c_int64, c_uint64, c_void_p

import numpy as np
import torch
from torch import Tensor

from uncliff.operators.problem import DROPOUT_MASK, Problem
from uncliff.operators.sizes import is_dense
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import CPU
from uncliff.pytorch.tensors import Kernel, dtype_name
from uncliff.system.threads import is_only_script_thread

_WORDS = 624
# The start of the generator's saved state. Checkpoints hold it, so PyTorch keeps it as it is.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)])


def bernoulli_kernel(problem: Problem) -> Kernel | None:
    if problem.operator != DROPOUT_MASK or not operands.supported(problem):
        return None
    mask, probability = problem.operand(0), problem.options["p"]
    if not isinstance(probability, float) or not 0 <= probability <= 1 or not is_dense(mask):
        return None
    if not _draws_as_stock_does():
        return None
    read = operands.reader(mask)

    def kernel(mask: Tensor) -> Tensor:
        return draw(mask, probability) if read(mask) is mask else mask.bernoulli_(probability)

    return kernel


def draw(mask: Tensor, probability: float) -> Tensor:
    """Does what `bernoulli_` does to a dense floating-point tensor."""
    # The generator's own lock is out of reach, so another thread's draw could be made again.
    if not is_only_script_thread() or not _draws_as_stock_does():
        return mask.bernoulli_(probability)
    _fill(mask, probability, torch.default_generator)
    return mask


def _fill(mask: Tensor, probability: float, generator: torch.Generator) -> None:
    after = generator.get_state()
    state = after.numpy()[: _STATE.itemsize].view(_STATE)[0]
    twister = library.structure("Twister")(used=_WORDS + 1 - int(state["left"]))
    words = np.ctypeslib.as_array(twister.words)
    words[:] = state["words"]
    dtype, threshold = library.DTYPE_CODES[dtype_name(mask.dtype)], math.ceil(probability * 2**53)
    fill = library.current().function(
        "bernoulli", None, c_void_p, c_void_p, c_int64, c_int64, c_uint64, c_int64
    )
    fill(byref(twister), mask.data_ptr(), dtype, mask.numel(), threshold, torch.get_num_threads())
    state["words"], state["next"], state["left"] = words, twister.used, _WORDS + 1 - twister.used
    generator.set_state(after)


@functools.cache
def _draws_as_stock_does() -> bool:
    """Tells whether our masks are stock's. Some builds take theirs from MKL's generator, which is fast already."""
    ours, stock = (torch.Generator().manual_seed(1) for _ in range(2))
    mask = torch.empty(1001, dtype=torch.float32, device=CPU)
    if ours.get_state().numel() < _STATE.itemsize:
        return False
    _fill(mask, 0.7, ours)
    expected = torch.empty_like(mask).bernoulli_(0.7, generator=stock)
    return torch.equal(mask, expected) and torch.equal(ours.get_state(), stock.get_state())
