"""Finds cross-entropy over many classes, with the linear layer before it if nothing else reads the logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from uncliff.pytorch.kernels.cpu.fused.losses import row_losses, summed_linear_losses
from uncliff.pytorch.regions.fusion import nodes
from uncliff.pytorch.regions.fusion.nodes import argument, equal, hint, name, require, source, tensor

_FEWEST_CLASSES = 256


class _Loss(NamedTuple):
    ignored: int
    smoothing: float
    reduction: str
    dtype: torch.dtype


def cross_entropy(root: Node) -> None:
    """Fuses `cross_entropy`, or `nll_loss` of `log_softmax`, with classes as targets and no class weights."""
    require(name(root) in ("cross_entropy", "nll_loss"))
    targets, ignored = argument(root, 1, "target"), argument(root, 4, "ignore_index", default=-100)
    reduction = argument(root, 6, "reduction", default="mean")
    smoothing = nodes.number(argument(root, 7, "label_smoothing", default=0.0))
    require(
        all(argument(root, *each) is None for each in ((2, "weight"), (3, "size_average"), (5, "reduce")))
    )
    require(isinstance(ignored, int) and reduction in ("none", "sum", "mean"))
    if smoothing is None or not 0 <= smoothing <= 1:
        raise nodes.Mismatch
    shape = tensor(source(root)).shape
    require(len(shape) >= 2 and hint(shape[1]) >= _FEWEST_CLASSES)
    require(nodes.fix_equal(tensor(targets, (torch.int64,)).shape, [shape[0], *shape[2:]]))
    loss = _Loss(ignored, smoothing, reduction, tensor(root).dtype)

    logits, absorbed = _rows_of(source(root), 1), []
    if name(root) == "nll_loss":
        require(name(logits) == "log_softmax" and nodes.axis_of(logits, 1) == tensor(logits).dim() - 1)
        logits, absorbed = _rows_of(source(logits), -1), [logits]
    require(hint(tensor(logits).stride(-1)) == 1)
    try:
        _with_linear_layer(root, logits, targets, loss)
    except nodes.Mismatch:
        nodes.replace(root, absorbed, _of_logits, logits, targets, loss, nodes.is_borrowed(logits))


def _rows_of(node: Any, class_axis: int) -> Any:
    """Gives the earliest node with the same rows of logits in the same order, and the classes along its last axis."""
    node, rank = nodes.without_widening(node), tensor(node).dim()
    if class_axis % rank != rank - 1:
        require(nodes.permutation(node) == [0, rank - 1, *range(1, rank - 1)])
        node = nodes.without_widening(source(node))
    while name(node) == "reshape" and equal(tensor(node).shape[-1:], tensor(source(node)).shape[-1:]):
        require(tensor(node).dtype == tensor(source(node)).dtype)
        node = nodes.without_widening(source(node))
    return node


def _with_linear_layer(root: Node, logits: Node, targets: Node, loss: _Loss) -> None:
    require(name(logits) == "linear" and loss.reduction != "none")
    input, weight, bias = source(logits), argument(logits, 1, "weight"), argument(logits, 2, "bias")
    dtype = tensor(logits).dtype
    require(
        tensor(weight).dim() == 2 and (bias is None or equal(tensor(bias).shape, tensor(logits).shape[-1:]))
    )
    require(
        tensor(input).dtype == tensor(weight).dtype == dtype and not nodes.stock_has_faster_arithmetic(dtype)
    )
    # With fewer rows, the weight's gradient that waits for the backward pass is larger than the logits.
    require(hint(tensor(targets, (torch.int64,)).numel()) >= hint(tensor(weight).shape[1]))
    nodes.replace(root, [logits], _of_linear_layer, input, weight, bias, targets, loss)


def _reduced(total: Tensor, targets: Tensor, loss: _Loss) -> Tensor:
    if loss.reduction == "mean":
        count = (targets != loss.ignored).sum()
        # With every row ignored, stock's loss is NaN and its gradients are zero.
        total = torch.where(count > 0, total / count.clamp(min=1), torch.nan)
    return total.to(loss.dtype)


def _of_logits(logits: Tensor, targets: Tensor, loss: _Loss, is_borrowed: bool) -> Tensor:
    if is_borrowed and logits.requires_grad:  # Stock does not save them, so the script may write to them.
        logits = logits.clone()
    losses = row_losses(
        logits.reshape(-1, logits.shape[-1]), targets.reshape(-1), loss.ignored, loss.smoothing
    )
    if loss.reduction == "none":
        return losses.view(targets.shape).to(loss.dtype)
    return _reduced(losses.sum(), targets, loss)


def _of_linear_layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, loss: _Loss
) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    total = summed_linear_losses(rows, weight, bias, targets.reshape(-1), loss.ignored, loss.smoothing)
    return _reduced(total, targets, loss)
