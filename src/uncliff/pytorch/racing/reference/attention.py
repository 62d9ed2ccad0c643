"""Computes the float64 answer to attention, for a few of its heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uncliff.operators.problem import FUSED_ATTENTION_BACKWARD, Problem
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.racing.both_passes import output_gradient
from uncliff.pytorch.racing.reference.sampling import Sample, Samples, in_float64, spread
from uncliff.pytorch.recurrent.network import gradients_of

_MOST_SCORES = 2**22


def can_check(problem: Problem) -> bool:
    """Rules out dropout, a mask that learns, and operands that broadcast."""
    query, key, value = (problem.operand(index).shape for index in range(3))
    plain = query[0] == key[0] and key[:3] == value[:3] and query[1] % key[1] == 0
    return plain and not problem.options.get("dropout_p") and 3 not in gradients_of(problem)


def attention_samples(problem: Problem, operands: Sequence[Any]) -> Samples:
    """Computes both passes by the definition, for the last head of keys and the queries that share it.

    It works on the operands' device, since a long sequence would take the CPU minutes.
    """
    *tensors, mask = operands
    query, key, value = tensors
    sharing, followed = query.shape[1] // key.shape[1], gradients_of(problem)
    counts, shape = (sharing, 1, 1), (*query.shape[:3], value.shape[3])
    leaves = [
        each.detach()[-1, -count:].double().requires_grad_()
        for each, count in zip(tensors, counts, strict=True)
    ]
    seed = output_gradient(shape, 0, query.dtype, query.device)[-1, -sharing:]
    if mask is not None:
        mask = mask.detach().expand(*query.shape[:3], key.shape[2])[-1, -sharing:]
    outputs, step = [], max(1, _MOST_SCORES // (sharing * key.shape[2]))
    terms = [torch.zeros_like(each) for each in leaves[:2] if followed]
    for start in range(0, query.shape[2], step):
        rows = slice(start, start + step)
        with torch.set_grad_enabled(bool(followed)):
            weights = _weights(problem, leaves, mask, rows)
            output = weights @ leaves[2]
        if followed:
            output.backward(seed[:, rows].double())
            with torch.no_grad():
                # A score's gradient is a difference, which stays zero where one key has all the weight.
                sizes = weights * (seed[:, rows].double().abs() @ leaves[2].abs().mT) * abs(_scale(problem))
                sizes += weights * sizes.sum(2, keepdim=True)
                terms[0][:, rows] = sizes @ leaves[1].abs()
                terms[1] += (sizes.mT @ leaves[0][:, rows].abs()).sum(0)
        outputs.append(output.detach())

    def sample(whole: Sequence[int], values: Any, terms: Tensor | None = None) -> Sample:
        picks = (range(whole[0] - 1, whole[0]), range(whole[1] - len(values), whole[1]))
        return Sample(tuple(whole), picks, values[None].cpu(), None if terms is None else terms[None].cpu())

    gradients = [
        sample(tensors[index].shape, leaves[index].grad, *terms[index : index + 1]) for index in followed
    ]
    return [sample(shape, torch.cat(outputs, 1)), *gradients]


def _scale(problem: Problem) -> float:
    scale = problem.options.get("scale")
    return scale if isinstance(scale, int | float) else float(problem.operand(0).shape[3] ** -0.5)


def _weights(problem: Problem, leaves: list[Tensor], mask: Tensor | None, rows: slice) -> Tensor:
    scores = leaves[0][:, rows] @ leaves[1].mT * _scale(problem)
    if problem.options.get("is_causal"):
        later = torch.ones(scores.shape[1:], dtype=torch.bool, device=scores.device).triu(1 + rows.start)
        scores = scores.masked_fill(later, -math.inf)
    if mask is not None:
        part = mask[:, rows]
        scores = scores.masked_fill(~part, -math.inf) if part.dtype == torch.bool else scores + part
    return scores.softmax(2)


def fused_attention_samples(problem: Problem, operands: Sequence[Any]) -> Samples:
    """Runs one pass of the CPU's fused operator on two heads of keys, with the queries that share them."""
    batch, heads = problem.operand(0).shape[:2]
    key_heads = problem.operand(2).shape[1]
    items, kept = spread(batch, 2), spread(key_heads, 2)
    sharing = heads // key_heads
    heads_of = {key_heads: kept, heads: [head * sharing + each for head in kept for each in range(sharing)]}
    *tensors, mask = operands
    parts = [in_float64(each, (items, heads_of[each.shape[1]])) for each in tensors]
    if mask is not None:
        mask = in_float64(mask.expand(batch, heads, -1, -1), (items, heads_of[heads]))
    outputs = stock_kernel(problem)(*parts, mask)
    counts = (heads, key_heads, key_heads) if problem.operator == FUSED_ATTENTION_BACKWARD else (heads, heads)
    return [
        Sample((batch, count, *output.shape[2:]), (items, heads_of[count]), output)
        for output, count in zip(outputs, counts, strict=True)
    ]
