"""Clips gradients by their norm in another form: a loop, `foreach`, or on a CPU in one pass with no idle scaling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from uncliff.model.plan import CLIPPING, OptimizerForm
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.hooks.dynamo import is_compiling, never_compiled
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.updates import total_norm
from uncliff.pytorch.tensors import kind_of_tensor

Update = Callable[[OptimizerForm], None]
# Takes the rule, the form that stock would use, the parameters, and a function that updates them in a form.
Chooser = Callable[[str, OptimizerForm, list[Tensor], Update], None]

_EPSILON = 1e-6  # Stock adds it to the norm.
_MOST_EXACT_ELEMENTS = 1 << 20  # With more, stock's long sum in float32 drifts, and a script would see it.


def replace_clipping(make: Callable[[Callable[..., Tensor]], Callable[..., Tensor]], undo: ExitStack) -> None:
    stock = clip_grad.clip_grad_norm_
    replacement = functools.wraps(stock)(never_compiled(make(stock)))
    for owner in (clip_grad, torch.nn.utils):
        undo.callback(setattr, owner, "clip_grad_norm_", owner.clip_grad_norm_)
        owner.clip_grad_norm_ = replacement  # type: ignore[attr-defined]


def swap_clipping(choose: Chooser, undo: ExitStack) -> None:
    replace_clipping(lambda stock: _swapped(stock, choose), undo)


def _swapped(stock: Callable[..., Tensor], choose: Chooser) -> Callable[..., Tensor]:
    def clip(parameters: Any, max_norm: Any, *args: Any, **options: Any) -> Tensor:
        if is_compiling() or isinstance(parameters, Tensor) or len(args) > 2 or "foreach" in options:
            return stock(parameters, max_norm, *args, **options)
        if not (listed := list(parameters)):  # Stock warns of a generator that is used up.
            return stock(parameters, max_norm, *args, **options)
        gradients = [each.grad for each in listed if each.grad is not None]
        if not _can_swap(gradients):
            return stock(listed, max_norm, *args, **options)
        norms = []

        def update(form: OptimizerForm) -> None:
            if form == "fused" and gradients[0].is_cpu and hasattr(clip_grad, "_get_total_norm"):
                norms.append(norm := _total_norm(gradients, *args, **options))
                if not float(max_norm) / (norm + _EPSILON) >= 1:
                    clip_grad._clip_grads_with_norm_(listed, max_norm, norm)
            else:
                norms.append(stock(listed, max_norm, *args, **options, foreach=form != "loop"))

        choose(CLIPPING, "foreach", listed, update)
        return norms[0]

    return clip


def _total_norm(gradients: list[Tensor], norm_type: Any = 2.0, error_if_nonfinite: bool = False) -> Tensor:
    is_native = float(norm_type) == 2 and not error_if_nonfinite and library.unavailable_reason() is None
    if is_native and all(each.dtype == torch.float32 and each.is_contiguous() for each in gradients):
        large = _MOST_EXACT_ELEMENTS
        return total_norm([torch.linalg.vector_norm(it) if it.numel() > large else it for it in gradients])
    return clip_grad._get_total_norm(gradients, norm_type, error_if_nonfinite)


def is_plain_array(tensor: Tensor) -> bool:
    """Tells whether a kernel may read the tensor's memory as its values."""
    return kind_of_tensor(tensor) is None and not (tensor.is_neg() or tensor._is_zerotensor())


def _can_swap(gradients: list[Tensor]) -> bool:
    if not gradients or torch._C._len_torch_dispatch_stack() or is_capturing():
        return False
    device = gradients[0].device
    return device.type in ("cpu", "cuda") and all(
        type(each) is Tensor and each.device == device and is_plain_array(each) for each in gradients
    )
