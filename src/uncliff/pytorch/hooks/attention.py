"""Describes a call of `scaled_dot_product_attention` on a GPU as a problem.

The operands are query, key, value and mask. As for a recurrent layer, both passes are one problem,
since what one back end's forward pass saves only its own backward pass can read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uncliff.errors import tolerate
from uncliff.operators.naming import MATH_ATTENTION
from uncliff.operators.problem import ATTENTION, Option, Problem
from uncliff.pytorch.tensors import Kernel, dtype_named

_ARGUMENTS = ("dropout_p", "is_causal", "scale", "enable_gqa")
_BACKEND_NAMES = {0: MATH_ATTENTION, 1: "flash attention", 2: "memory-efficient attention", 3: "cuDNN"}


def split_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[tuple[Tensor | None, ...], dict[str, Option]]:
    options: dict[str, Option] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if enable_gqa:  # Older builds do not know it.
        options["enable_gqa"] = True
    return (query, key, value, attn_mask), options


def call_composite(*args: Any, **kwargs: Any) -> Any:
    """Calls PyTorch's own implementation, whatever overrides the operator."""
    overload = getattr(torch.ops.aten, ATTENTION).default
    return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def composite_kernel(problem: Problem) -> Kernel:
    """Gives stock's kernel, which returns a tuple as every composite's kernel does."""
    arguments = _arguments_of(problem)
    return lambda *operands: (call_composite(*operands, **arguments),)


def chosen_backend(problem: Problem, operands: Sequence[Any]) -> int:
    """Gives the back end that stock would choose, as `torch.nn.attention.SDPBackend` numbers them."""
    query, key, value, mask = operands
    return int(torch._fused_sdp_choice(query, key, value, mask, **_arguments_of(problem)))


def backend_for(problem: Problem, device: str) -> int | None:
    """Gives the back end that stock would choose for any operands of a problem, or None if it has none."""
    followed = problem.numbers("gradients") if problem.options.get("gradients") else ()
    with tolerate(RuntimeError):
        operands = [
            each
            and torch.empty_strided(
                each.shape,
                each.strides,
                dtype=dtype_named(each.dtype),
                device=device,
                requires_grad=place in followed,
            )
            for place, each in enumerate(problem.operands)
        ]
        return chosen_backend(problem, operands)
    return None


def backend_name(problem: Problem, operands: Sequence[Any]) -> str:
    return _BACKEND_NAMES.get(chosen_backend(problem, operands), "PyTorch's own kernel")


def _arguments_of(problem: Problem) -> dict[str, Any]:
    return {name: problem.options[name] for name in _ARGUMENTS if name in problem.options}
