"""Defines cross-entropy over many classes: of given logits, or of a linear layer whose logits are never whole."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.fused.definition import code_of, define
from uncliff.pytorch.kernels.cpu.launch import launcher

_CHUNK_BYTES = 8 << 20
_FEWEST_CHUNK_ROWS = 1024  # Each chunk packs the weight twice, and adds to the whole of its gradient.


def _floats(like: Tensor, *shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _run_rows(
    logits: Tensor,
    targets: Tensor,
    ignored: int,
    smoothing: float,
    statistics: Tensor,
    losses: Tensor | None = None,
    factors: Tensor | None = None,
    gradient: Tensor | None = None,
) -> None:
    logits, targets = logits if logits.stride(1) == 1 else logits.contiguous(), targets.contiguous()
    strides = logits.stride(0), 0 if gradient is None else gradient.stride(0)
    loss = library.structure("CrossEntropy")(
        code_of(logits.dtype), *logits.shape, *strides, ignored, smoothing
    )
    addresses = operands.addresses(logits, targets, losses, statistics, factors, gradient)
    if not launcher("cross_entropy", loss, len(addresses))(*addresses):
        wrong = targets[(targets != ignored) & ((targets < 0) | (targets >= logits.shape[1]))]
        raise IndexError(f"Target {int(wrong[0])} is out of bounds.")


def _allocate_losses(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _floats(logits, logits.shape[0]), _floats(logits, logits.shape[0], 2)


def _losses(logits: Tensor, targets: Tensor, ignored: int, smoothing: float) -> tuple[Tensor, Tensor]:
    losses, statistics = _allocate_losses(logits)
    _run_rows(logits, targets, ignored, smoothing, statistics, losses)
    return losses, statistics


def _allocate_gradient(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _gradient(
    logits: Tensor, targets: Tensor, ignored: int, smoothing: float, statistics: Tensor, factors: Tensor
) -> Tensor:
    gradient = _allocate_gradient(logits)
    _run_rows(
        logits, targets, ignored, smoothing, statistics.contiguous(), None, factors.contiguous(), gradient
    )
    return gradient


def _allocate_linear(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    wanted = arguments[-1]
    shapes = (input.shape, weight.shape, weight.shape[:1])
    gradients = (
        _floats(input, *(shape if want else (0,))) for shape, want in zip(shapes, wanted, strict=True)
    )
    return _floats(input, input.shape[0]), *gradients


def _linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignored: int,
    smoothing: float,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """Gives each row's loss, and the gradients of their sum while a chunk's logits are at hand."""
    results = _allocate_linear(input, weight, wanted)
    losses, of_input, of_weight, of_bias = results
    count, classes = len(input), len(weight)
    chunks = max(1, count // max(_FEWEST_CHUNK_ROWS, _CHUNK_BYTES // (4 * classes)))
    step = -(-count // chunks)
    # Rows a power of two apart would crowd a few of the cache's sets.
    buffer, statistics = _floats(input, step, (-(-classes // 16) | 1) * 16), _floats(input, step, 2)
    ones = _floats(input, step).fill_(1)
    for first in range(0, count, step):
        rows = slice(first, first + step)
        logits = buffer[: min(step, count - first), :classes]
        _multiply(logits, input[rows], weight.T, bias)
        gradient = logits if any(wanted) else None
        _run_rows(logits, targets[rows], ignored, smoothing, statistics, losses[rows], ones, gradient)
        if wanted[0]:
            _multiply(of_input[rows], logits, weight)
        if wanted[1]:
            _multiply(of_weight, logits.T, input[rows], of_weight if first else None)
        if wanted[2]:
            _multiply(of_bias[None], ones[None, : len(logits)], logits, of_bias if first else None)
    return results


def _multiply(result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None) -> None:
    tensors = left, right, result, result if addend is None else addend.expand(result.shape)
    product = library.structure("Product")(
        1,
        *result.shape,
        left.shape[1],
        tuple(code_of(each.dtype) for each in tensors),
        tuple((0, *each.stride()) for each in tensors),
    )
    launch = launcher("multiply", library.structure("OneProduct")(1, product), 6)
    launch(*operands.addresses(left, right, result, addend, None, None))


_LOSS = "Tensor targets, int ignored, float smoothing"
CROSS_ENTROPY = define(
    f"cross_entropy(Tensor logits, {_LOSS}) -> (Tensor, Tensor)", _losses, _allocate_losses
)
CROSS_ENTROPY_BACKWARD = define(
    f"cross_entropy_backward(Tensor logits, {_LOSS}, Tensor statistics, Tensor factors) -> Tensor",
    _gradient,
    _allocate_gradient,
)
LINEAR_CROSS_ENTROPY = define(
    f"linear_cross_entropy(Tensor input, Tensor weight, Tensor? bias, {_LOSS}, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _linear,
    _allocate_linear,
)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, *options: Any) -> Any:
        losses, statistics = CROSS_ENTROPY(logits, targets, *options)
        ctx.save_for_backward(logits, targets, statistics)
        ctx.options = options
        return losses

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        logits, targets, statistics = ctx.saved_tensors
        return CROSS_ENTROPY_BACKWARD(logits, targets, *ctx.options, statistics, *gradients), None, None, None


class _SummedLinearLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        losses, *gradients = LINEAR_CROSS_ENTROPY(*arguments)
        ctx.wanted = arguments[-1]
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.wanted, strict=True)
        return *(each * gradients[0] if want else None for each, want in pairs), None, None, None, None


def row_losses(logits: Tensor, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    """Gives each row's loss in float32, differentiably."""
    return _Losses.apply(logits, targets, ignored, smoothing)  # type: ignore[no-untyped-call,no-any-return]


def summed_linear_losses(
    input: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignored: int, smoothing: float
) -> Tensor:
    """Gives the sum of the losses of a linear layer's logits in float32, differentiably."""
    wanted = [
        torch.is_grad_enabled() and each is not None and each.requires_grad for each in (input, weight, bias)
    ]
    return _SummedLinearLosses.apply(input, weight, bias, targets, ignored, smoothing, wanted)  # type: ignore[no-untyped-call,no-any-return]
