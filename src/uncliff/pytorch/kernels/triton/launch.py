"""Launches a kernel in such a way that a new size compiles nothing.

What a layer fixes goes into a launch's `constants`. Every size and stride that can change goes into its `numbers`,
through `hidden`, `hidden64` or `counter`.
"""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.problem import item_bytes
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.layer import WIDEST_LOAD_BYTES, Activation

# Takes the source and weight, then the bias and the target; or the source and the output's gradient,
# then the weight's gradient and the bias's.
Routine = Callable[[Tensor, Tensor, Any, Any], None]


class TooLargeError(Exception):
    """Says that the problem needs more threads or indices than a launch has."""


@dataclass
class Launch:
    """One launch, with everything but its tensors worked out. The kernel takes (*tensors, *numbers, constants)."""

    kernel: str  # As "module.function" within `device`.
    chip: Chip
    programs: int
    numbers: tuple[object, ...]  # Floats, and tuples of hidden integers.
    constants: object  # A named tuple.
    warps: int
    stages: int = 1
    _compiled: dict[object, Callable[..., None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.programs * self.warps * self.chip.wave >= 2**32:  # HIP counts a grid in threads.
            raise TooLargeError

    def __call__(self, *tensors: Tensor | None) -> None:
        """Launches the kernel.

        Later calls go straight to the compiled one, without Triton's hashing of arguments.
        """
        if not self.programs:
            return
        key = tuple(map(_specialisation, tensors))
        if run := self._compiled.get(key):
            run(*tensors, *self.numbers, self.constants)
            return
        module, _, name = self.kernel.partition(".")
        function = getattr(importlib.import_module(f"{__package__}.device.{module}"), name)
        grid, arguments = (self.programs, 1, 1), (*tensors, *self.numbers, _for_compiler(self.constants))
        # Triton 3.9 warns unless it is told about fusion.
        compiled = function[grid](
            *arguments, num_warps=self.warps, num_stages=self.stages, enable_fp_fusion=True
        )
        if compiled is not None:  # The interpreter compiles nothing.
            self._compiled[key] = compiled[grid]


def _for_compiler(constants: Any) -> Any:
    """Marks every field as constant, since only then can Triton 3.6 hand it to a helper."""
    triton = importlib.import_module("triton")
    if triton.knobs.runtime.interpret:
        return constants
    fields = [
        triton.language.constexpr(_for_compiler(each) if isinstance(each, tuple) else each)
        for each in constants
    ]
    return constants._make(fields) if hasattr(constants, "_make") else tuple(fields)


def _specialisation(tensor: Tensor | None) -> object:
    """Gives what Triton compiles in about a tensor."""
    if tensor is None:
        return None
    small = tensor.untyped_storage().nbytes() < 2**31  # On AMD, for loads with 32-bit offsets.
    return tensor.dtype, tensor.data_ptr() % 16 == 0, small, tensor.get_device()


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Makes a tensor's GPU the current one, which is where Triton launches."""
    elsewhere = tensor.is_cuda and tensor.get_device() != torch.cuda.current_device()
    return torch.cuda.device(tensor.device) if elsewhere else contextlib.nullcontext()


def hidden(numbers: Iterable[int]) -> Sizes:
    """Packs 32-bit numbers as the upper halves of odd 64-bit numbers, so that every size shares one compiled kernel.

    Triton compiles anew for each mix of ones and multiples of 16, and in a tuple cannot be told not to.
    """
    numbers = tuple(numbers)
    if not all(-(2**31) <= each < 2**31 for each in numbers):
        raise TooLargeError
    return tuple((each << 32) + (2**31 + 1 if each >= 0 else 1) for each in numbers)


def hidden64(numbers: Iterable[int]) -> Sizes:
    """Packs numbers that may pass 2^31, such as a batch's stride, in the same way."""
    return tuple(2**62 + 2 * each + 1 for each in numbers)


def load_unit(dtype: str, *numbers: int) -> int:
    """Gives the most elements that one load can take, where these strides and sizes must be whole loads.

    It is compiled in, so give it only numbers whose divisibility the layer fixes.
    """
    return math.gcd(WIDEST_LOAD_BYTES // item_bytes(dtype), *numbers)


def side_numbers(side: Activation) -> tuple[Sizes, Sizes]:
    return hidden(side.sizes), hidden((*side.strides, side.channel_stride))


def counter(extents: Iterable[int]) -> Sizes:
    """Gives each extent, with the multiplier and the shift that divide any index below 2^31 by it."""
    numbers = []
    for extent in extents:
        shift = (extent - 1).bit_length()
        multiplier = (((1 << shift) - extent) << 32) // extent + 1
        numbers += [extent, multiplier - (multiplier >> 31 << 32), shift]  # As a signed number.
    return hidden(numbers)
