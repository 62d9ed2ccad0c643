"""Builds attention's kernel, which autograd can follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.problem import Operands, Problem
from uncliff.operators.sizes import Sizes
from uncliff.pytorch.candidates.support.limits import stock_masks_to_nan
from uncliff.pytorch.hooks.attention import chosen_backend, composite_kernel
from uncliff.pytorch.hooks.dynamo import hidden
from uncliff.pytorch.hooks.substitute import Differentiable
from uncliff.pytorch.kernels.triton.attention.layer import Layer
from uncliff.pytorch.kernels.triton.attention.passes import Passes
from uncliff.pytorch.kernels.triton.attention.tiles import SPLIT, tiles_for
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.recurrent.eligibility import are_plain
from uncliff.pytorch.recurrent.network import gradients_of
from uncliff.pytorch.tensors import TensorOperands

_MATH = 0
_MOST_LINES = 2**25  # Rows or keys of all heads. It keeps every grid within 2^32 threads.
_MOST_SPLIT_ROWS = 2**16  # Each has a program, and a float32 copy of its output.


def attention_kernel(problem: Problem, name: str, chip: Chip) -> Differentiable | None:
    layer = Layer.of(problem)
    if layer is None or stock_masks_to_nan(problem) or 3 in gradients_of(problem):
        return None
    if problem.options.get("checkpointed") or (tiles := tiles_for(layer, name, chip)) is None:
        return None
    if layer.groups * max(layer.rows, layer.keys, 64) > _MOST_LINES:
        return None
    if name == SPLIT and layer.groups * layer.rows > _MOST_SPLIT_ROWS:
        return None
    return _Kernel(_Attention(problem, Passes(layer, chip, tiles, name == SPLIT)))


@dataclass(frozen=True)
class _Attention:
    problem: Problem
    passes: Passes
    strides: Sizes | None = None  # Of stock's output.

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor]:
        operands, width = (query, key, value), value.shape[3]
        if not torch.is_grad_enabled() or not any(each.requires_grad for each in operands):
            output = self.passes.forward(operands, mask, self.strides, keeps_sums=False)[0]
            return (_cut(output, width),)
        # Where stock keeps a copy or nothing, the script is free to change the original in place.
        copies = chosen_backend(self.problem, (*operands, mask)) == _MATH
        if copies:
            operands = (query.clone(), key.clone(), value.clone())
        if mask is not None and (copies or mask.dtype == torch.bool):
            mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())].clone()
        output = _cut(_Attend.apply(self, *operands, mask), width)  # type: ignore[no-untyped-call]
        return (output.clone() if copies else output,)


@dataclass(frozen=True)
class _Kernel(Differentiable):
    kernel: _Attention

    def with_outputs(self, outputs: Operands) -> _Kernel:
        """Gives the same kernel, writing these strides directly."""
        wanted = outputs[0]
        if wanted is None or wanted.shape[3] != self.kernel.passes.layer.value_width:
            return self
        return _Kernel(replace(self.kernel, strides=wanted.strides))


def _cut(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else tensor[..., :width]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: _Attention, *operands: Any) -> Tensor:
        output, sums = attention.passes.forward(operands[:3], operands[3], attention.strides, keeps_sums=True)
        ctx.attention = attention
        ctx.save_for_backward(*operands, output, sums)
        return output

    @staticmethod
    @hidden
    def backward(ctx: Any, *gradients: Tensor) -> TensorOperands:
        (*operands, mask, output, sums), needed = ctx.saved_tensors, ctx.needs_input_grad[1:4]
        if torch.is_grad_enabled() or not are_plain(gradients):
            gradient = _cut(gradients[0], operands[2].shape[3])
            return None, *_stock_gradients(ctx.attention.problem, operands, mask, gradient, needed), None
        found = ctx.attention.passes.backward(operands, mask, (output, sums), gradients[0], needed)
        triples = zip(found, operands, needed, strict=True)
        return (
            None,
            *(_cut(each, of.shape[3]) if is_needed else None for each, of, is_needed in triples),
            None,
        )


def _stock_gradients(
    problem: Problem,
    operands: Sequence[Tensor],
    mask: Tensor | None,
    gradient: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Repeats the forward pass on stock, whose gradients can be differentiated and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        aliases = [each.view_as(each) for each in operands]  # Or one tensor given twice would count twice.
        wanted = [alias for alias, is_needed in zip(aliases, needed, strict=True) if is_needed]
        outputs = composite_kernel(problem)(*aliases, mask)
        found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=differentiable))
    return [next(found) if is_needed else None for is_needed in needed]
