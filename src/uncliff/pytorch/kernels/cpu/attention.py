"""Implements PyTorch's fused CPU attention, both passes."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace
from torch import Tensor

from uncliff.operators.attention import HEADS_INNERMOST, FusedAttention
from uncliff.operators.problem import FUSED_ATTENTION, Operand, Problem
from uncliff.pytorch.candidates.support.limits import stock_masks_to_nan
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import NativeCall, launcher
from uncliff.pytorch.tensors import Kernel, as_tuple

_MAX_HEAD_ELEMENTS = 1 << 21  # Each thread keeps up to four heads in float32, with padded rows.
_MAX_WIDTH = 1024


def attention_kernel(problem: Problem) -> Kernel | None:
    layer = FusedAttention.of(problem)
    if layer is None or layer.width > _MAX_WIDTH or layer.keys * (layer.width + 16) > _MAX_HEAD_ELEMENTS:
        return None
    forward = problem.operator == FUSED_ATTENTION
    if not operands.supported(replace(problem, operands=problem.operands[: 3 if forward else 5])):
        return None
    if stock_masks_to_nan(problem):
        return None
    if mask := problem.operands[-1]:
        scores = (layer.batch, layer.key_heads * layer.sharing, layer.queries, layer.keys)
        if (mask := operands.broadcast_to(mask, scores)) is None:
            return None
    return (_forward if forward else _backward)(problem, layer, mask)


def _forward(problem: Problem, layer: FusedAttention, mask: Operand | None) -> Kernel:
    query = problem.operand(0)
    results = operands.dense_like(query), operands.in_order("float32", query.shape[:3], HEADS_INNERMOST[:3])
    launch = _launcher(layer, [*problem.operands[:3], mask, *results])
    read, allocate = operands.readers(problem.operands), operands.allocators(results)

    def kernel(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        given, made = read(tensors), allocate()
        if launch(*operands.addresses(*given, *made), *[0] * 6):
            return made
        return as_tuple(stock_kernel(problem)(*tensors))

    return kernel


def _backward(problem: Problem, layer: FusedAttention, mask: Operand | None) -> Kernel | None:
    gradient, query, key, value, mixed, logsumexp = map(problem.operand, range(6))
    if not gradient.shape == mixed.shape == query.shape:
        return None
    if (logsumexp.dtype, logsumexp.shape) != ("float32", query.shape[:3]):
        return None
    results = [operands.in_order(each.dtype, each.shape, HEADS_INNERMOST) for each in (query, key, value)]
    launch = _launcher(layer, [query, key, value, mask, mixed, logsumexp, gradient, *results])
    read, allocate = operands.readers(problem.operands), operands.allocators(results)

    def kernel(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        (gradient, *inputs, mixed, logsumexp, mask), made = read(tensors), allocate()
        launch(*operands.addresses(*inputs, mask, mixed, logsumexp, gradient, *made), 0, 0)
        return made

    return kernel


def _launcher(layer: FusedAttention, tensors: Sequence[Operand | None]) -> NativeCall:
    encoded = library.structure("Attention")(
        **vars(layer),
        dtypes=tuple(library.DTYPE_CODES[each.dtype] if each else 0 for each in tensors),
        strides=tuple(each.strides if each else () for each in tensors),
    )
    return launcher("attend", encoded, tensors=12)
