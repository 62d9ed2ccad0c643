"""Checks a region against stock on one call's own inputs, without making the call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.capture.checking import relative_difference
from uncliff.pytorch.regions.reference import Reference, strides_of
from uncliff.pytorch.regions.tracing import Frame, Trace

# A relative difference that a block's roundings explain, by its least precise type.
_ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2.0**-8, torch.bfloat16: 2.0**-5}
_TIMES_SENSITIVITY = 8.0


class Comparison(NamedTuple):
    passed: bool
    difference: float | None  # Relative. None where strides, integers, NaNs or infinities differ.


class _Results(NamedTuple):
    outputs: list[Tensor | None]  # With the inputs that were written to.
    gradients: list[Tensor | None]
    layout: list[object]  # All that must be equal.


def compare_with_stock(trace: Trace, frame: Frame) -> Comparison | None:
    """Compares outputs, gradients, strides and random numbers.

    Gives None if stock itself refuses the inputs, and raises if only the region does.
    """
    inputs, reference = trace.graph_inputs(frame), trace.reference
    try:
        stock = _results(reference, reference, inputs)
    except Exception as error:
        raise_if_interruption(error)
        return None
    ours = _results(trace.compiled, reference, inputs)
    if ours.layout != stock.layout or not math.isfinite(difference := _difference(ours, stock)):
        return Comparison(False, None)
    dtypes = {each.dtype for each in (*inputs, *stock.outputs) if isinstance(each, Tensor)}
    if difference <= max(_ROUNDING.get(each, 0.0) for each in dtypes | reference.autocast_dtypes):
        return Comparison(True, difference)
    # What one rounding of the inputs does to stock shows how much this call amplifies rounding.
    noisy = _results(reference, reference, [_with_noise(each) for each in inputs])
    return Comparison(difference <= _TIMES_SENSITIVITY * _difference(noisy, stock) < math.inf, difference)


def _results(function: Callable[..., Any], reference: Reference, given: Sequence[Any]) -> _Results:
    # The script's hooks on its tensors must not see these gradients.
    inputs = reference.with_copies([_detached(each) for each in given])
    with reference.drawing_from(reference.random_state()), _forgetting_casts():
        values = [*function(*inputs), *(inputs[place] for place in reference.written)]
        layout: list[object] = [state.numpy().tobytes() for _, state in reference.random_state()]
    gradients: list[Tensor | None] = []
    if outputs := [values[place] for place in reference.differentiable]:
        leaves = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
        weights = [_noise_like(each) for each in outputs]
        with torch.autocast(outputs[0].device.type, enabled=False):
            gradients += torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    layout += [_layout(each) for each in values] + [each is None for each in gradients]
    return _Results([each.detach() for each in values if isinstance(each, Tensor)], gradients, layout)


def _forgetting_casts() -> contextlib.ExitStack:
    """Keeps autocast from holding on to its casts of the detached weights."""
    stack = contextlib.ExitStack()
    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)
    return stack


def _detached(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.requires_grad or not torch.is_grad_enabled():
        return value
    return value.detach().requires_grad_()


def _layout(value: Any) -> object:
    if not isinstance(value, Tensor):
        return value if isinstance(value, int) else None
    return value.dtype, value.shape, strides_of(value)


def _difference(ours: _Results, stock: _Results) -> float:
    with torch.no_grad():
        of_outputs = relative_difference(tuple(ours.outputs), tuple(stock.outputs))
        return max(of_outputs, relative_difference(tuple(ours.gradients), tuple(stock.gradients)))


def _noise_like(tensor: Tensor) -> Tensor:
    noise = torch.empty(tensor.shape).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
    return noise.to(tensor.device, tensor.dtype)


def _with_noise(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    with torch.no_grad():
        noisy = value.clone().mul_(1 + torch.finfo(value.dtype).eps * _noise_like(value))
        noisy = noisy.where(noisy.isfinite(), value)  # A mask may hold the largest number there is.
    return noisy.requires_grad_(value.requires_grad and torch.is_grad_enabled())
