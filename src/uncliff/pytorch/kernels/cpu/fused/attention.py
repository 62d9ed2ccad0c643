"""Defines attention with masks, shared key heads and dropout, and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu.fused.definition import Launch, code_of, define_native, dense_strides, empty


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
_ARGUMENT_COUNT = 14
_IN_ORDER = (0, 1, 2, 3)


def _statistics_shape(query: Tensor, options: Options) -> tuple[Any, ...]:
    return (*query.shape[:3], 1 + options.spelled_out)


def _launch(arguments: Sequence[Any], made: Sequence[Any], slots: tuple[int | None, ...]) -> Launch:
    """`made` has the results' dtypes and strides."""
    query, key = arguments[:2]
    given = [(each.dtype, each.stride()) if isinstance(each, Tensor) else None for each in arguments]
    tensors = [None if slot is None else [*given, *made][slot] for slot in slots]
    fields = {
        "batch": query.shape[0],
        "key_heads": key.shape[1],
        "sharing": query.shape[1] // key.shape[1],
        "queries": query.shape[2],
        "keys": key.shape[2],
        "width": query.shape[3],
        "dtypes": tuple(code_of(each[0]) if each and each[0] != torch.bool else 0 for each in tensors),
        "strides": tuple(tuple(each[1]) if each else (0, 0, 0, 0) for each in tensors),
    }
    return Launch(
        "attend", "Attention", fields | Options(*arguments[6 : _ARGUMENT_COUNT - 1])._asdict(), slots
    )


def _plan(*arguments: Any) -> Launch:
    query, options, order = arguments[0], Options(*arguments[6:-1]), arguments[-1]
    made = [
        (query.dtype, dense_strides(query.shape, order)),
        (torch.float32, dense_strides(_statistics_shape(query, options), _IN_ORDER)),
    ]
    return _launch(
        arguments, made, (0, 1, 2, 3, _ARGUMENT_COUNT, _ARGUMENT_COUNT + 1, None, None, None, None, 4, 5)
    )


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor]:
    query, options, order = arguments[0], Options(*arguments[6:-1]), arguments[-1]
    statistics = empty(query, _statistics_shape(query, options), _IN_ORDER, torch.float32)
    return empty(query, query.shape, order), statistics


def _plan_backward(*arguments: Any) -> Launch:
    made = [(each.dtype, dense_strides(each.shape, arguments[_ARGUMENT_COUNT - 1])) for each in arguments[:3]]
    return _launch(arguments, made, (0, 1, 2, 3, *range(_ARGUMENT_COUNT, _ARGUMENT_COUNT + 6), 4, 5))


def _allocate_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(empty(each, each.shape, arguments[_ARGUMENT_COUNT - 1]) for each in arguments[:3])


ATTENTION = define_native(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", _plan, _allocate)
ATTENTION_BACKWARD = define_native(
    f"attention_backward({_ARGUMENTS}, Tensor mixed, Tensor statistics, Tensor gradient) -> (Tensor, Tensor, Tensor)",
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
        return *found, *[None] * (_ARGUMENT_COUNT - 3)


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
