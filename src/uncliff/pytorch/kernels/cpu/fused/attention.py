"""Defines attention with masks, shared key heads and dropout, and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu.fused.definition import (
    Arguments,
    Launch,
    code_of,
    define_native,
    dense_strides,
    empty,
)


class Options(NamedTuple):
    """Holds the fields of the C kernel's structure that no tensor gives."""

    scale: float
    causal: bool = False
    spelled_out: bool = False
    hiding_flag: bool = False
    adds_to_fill: bool = False
    fill: float = -float("inf")
    kept_scale: float = 1.0


# Every tensor has four axes, and the last three have the scores' shape. `order` lays out the results.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? addend, Tensor? flags, Tensor? kept, float scale, "
    "bool causal, bool spelled_out, bool hiding_flag, bool adds_to_fill, float fill, float kept_scale, "
    "int[] order"
)
_TENSORS = """QUERY KEY VALUE MASK MIXED LOGSUMEXP MIXED_GRADIENT QUERY_GRADIENT KEY_GRADIENT VALUE_GRADIENT
    FLAGS KEPT"""
_OPERANDS = {"QUERY": "query", "KEY": "key", "VALUE": "value"}
_OTHERS = {"MASK": "addend", "FLAGS": "flags", "KEPT": "kept", "MIXED": "mixed", "LOGSUMEXP": "statistics"}
_IN_ORDER = (0, 1, 2, 3)

_Layout = tuple[torch.dtype, Sequence[Any]]  # With the strides.


def _statistics_shape(given: Arguments) -> tuple[Any, ...]:
    return (*given.query.shape[:3], 1 + given.spelled_out)


def _launch(given: Arguments, made: dict[str, _Layout], **gradients: str) -> Launch:
    def layout(name: str | None) -> _Layout:
        if name in made:
            return made[name]
        tensor = name and getattr(given, name)
        return (tensor.dtype, tensor.stride()) if isinstance(tensor, Tensor) else (torch.float32, (0,) * 4)

    query, key, names = given.query, given.key, _OPERANDS | _OTHERS | gradients
    layouts = [layout(names.get(each)) for each in _TENSORS.split()]
    fields = {
        "batch": query.shape[0],
        "key_heads": key.shape[1],
        "sharing": query.shape[1] // key.shape[1],
        "queries": query.shape[2],
        "keys": key.shape[2],
        "width": query.shape[3],
        "dtypes": tuple(0 if dtype == torch.bool else code_of(dtype) for dtype, _ in layouts),
        "strides": tuple(tuple(strides) for _, strides in layouts),
    }
    options = {name: getattr(given, name) for name in Options._fields}
    return Launch("attend", "Attention", fields | options, given.slots(_TENSORS, **names))


def _plan(given: Arguments) -> Launch:
    made: dict[str, _Layout] = {
        "mixed": (given.query.dtype, dense_strides(given.query.shape, given.order)),
        "statistics": (torch.float32, dense_strides(_statistics_shape(given), _IN_ORDER)),
    }
    return _launch(given, made)


def _allocate(given: Arguments) -> tuple[Tensor, Tensor]:
    statistics = empty(given.query, _statistics_shape(given), _IN_ORDER, torch.float32)
    return empty(given.query, given.query.shape, given.order), statistics


def _plan_backward(given: Arguments) -> Launch:
    operands = {f"of_{name}": getattr(given, name) for name in _OPERANDS.values()}
    made: dict[str, _Layout] = {
        name: (each.dtype, dense_strides(each.shape, given.order)) for name, each in operands.items()
    }
    gradients = {f"{tensor}_GRADIENT": f"of_{name}" for tensor, name in _OPERANDS.items()}
    return _launch(given, made, MIXED_GRADIENT="gradient", **gradients)


def _allocate_backward(given: Arguments) -> tuple[Tensor, ...]:
    return tuple(empty(each, each.shape, given.order) for each in (given.query, given.key, given.value))


ATTENTION = define_native(f"attention({_ARGUMENTS}) -> (Tensor mixed, Tensor statistics)", _plan, _allocate)
ATTENTION_BACKWARD = define_native(
    f"attention_backward({_ARGUMENTS}, Tensor mixed, Tensor statistics, Tensor gradient) "
    "-> (Tensor of_query, Tensor of_key, Tensor of_value)",
    _plan_backward,
    _allocate_backward,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        mixed, statistics = ATTENTION(*arguments)
        ctx.save_for_backward(*arguments[:6], mixed, statistics)
        ctx.options = arguments[6:]
        return mixed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        *tensors, mixed, statistics = ctx.saved_tensors
        found = ATTENTION_BACKWARD(*tensors, *ctx.options, mixed, statistics, *gradients)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _copied(mask: Tensor | None) -> Tensor | None:
    """Copies a mask, with the axes that were expanded shrunk to one."""
    if mask is None:
        return None
    return mask[tuple(slice(1 if type(each) is int and not each else None) for each in mask.stride())].clone()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    order: Sequence[int],
    addend: Tensor | None = None,
    flags: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Computes attention over two to four axes, differentiably. It draws the numbers that stock's dropout would."""
    missing = 4 - query.dim()
    if missing:
        query, key, value = (each[(None,) * missing] for each in (query, key, value))
    scores = (*query.shape[:3], key.shape[2])
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value)):
        # A script may write to a mask that stock would not have saved for the backward pass.
        addend = _copied(addend) if options.spelled_out or dropout else addend
        flags = flags if options.spelled_out else _copied(flags)
    addend, flags = (None if each is None else each.detach().expand(scores) for each in (addend, flags))
    kept = None
    if dropout:
        kept = query.new_empty(scores, dtype=torch.bfloat16).bernoulli_(1 - dropout)
        options = options._replace(kept_scale=1 / (1 - dropout))
    order = [*range(missing), *(missing + axis for axis in order)]
    mixed: Tensor = _Attention.apply(query, key, value, addend, flags, kept, *options, order)  # type: ignore[no-untyped-call]
    return mixed.squeeze(tuple(range(missing))) if missing else mixed
