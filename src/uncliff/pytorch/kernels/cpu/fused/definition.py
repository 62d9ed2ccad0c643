"""Registers operators that change no argument and return new tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.operators.problem import Operand
from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import dtype_name

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
EPILOGUE = "int activation, int combination, float negative_slope"  # In a schema.
_KEPT_PLANS = 256
_LIBRARY = torch.library.Library("uncliff", "FRAGMENT")


class Launch(NamedTuple):
    """Describes one call of a C kernel. Only `fields` depends on sizes, and those may be symbolic."""

    kernel: str
    structure: str
    fields: dict[str, Any]  # An array is a tuple, and an inner structure a dictionary.
    slots: tuple[int | None, ...]  # For each of the kernel's tensors, its place in the arguments and results.


class Arguments:
    """Holds one call's arguments as attributes, under the names that the operator's schema gives them."""

    def __init__(self, schema: Any, values: Sequence[Any]) -> None:
        self._names = [each.name for each in (*schema.arguments, *schema.returns)]
        self._values = dict(zip(self._names, values, strict=False))

    def __getattr__(self, name: str) -> Any:
        return self._values[name]

    def slots(self, tensors: str, **names: str | None) -> tuple[int | None, ...]:
        """Fills a kernel's `tensors`, which are listed as in its C source, with these arguments and results."""
        filled = dict.fromkeys(tensors.split()) | names
        assert len(filled) == len(tensors.split())
        return tuple(None if name is None else self._names.index(name) for name in filled.values())


# The operators that are one call of a C kernel, which a native program can make without Python.
PLANNERS: dict[Any, Callable[..., Launch]] = {}


def define(
    schema: str, kernel: Callable[..., Any], allocate: Callable[..., Any], tags: Sequence[Any] = ()
) -> Any:
    """Registers an operator. `allocate` makes its results and leaves them empty, which is all that tracing needs."""
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, kernel, "CPU")
    _LIBRARY.impl(name, allocate, "Meta")
    return getattr(torch.ops.uncliff, name).default


def define_native(
    schema: str, plan: Callable[[Arguments], Launch], allocate: Callable[[Arguments], Any]
) -> Any:
    """Registers an operator that is one call of a C kernel. Its schema names its results too."""
    calls: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def kernel(*arguments: Any) -> Any:
        key = library.current(), *map(_signature, arguments)
        if (call := calls.get(key)) is None:
            if len(calls) >= _KEPT_PLANS:
                calls.clear()
            given = Arguments(operator._schema, arguments)
            call = calls[key] = _prepare(plan(given), allocate(given))
        return call(*arguments)

    operator = define(schema, kernel, lambda *arguments: allocate(Arguments(operator._schema, arguments)))
    PLANNERS[operator] = lambda *arguments: plan(Arguments(operator._schema, arguments))
    return operator


def _prepare(launch: Launch, examples: Tensor | tuple[Tensor, ...]) -> Callable[..., Any]:
    slots = launch.slots
    run = launcher(launch.kernel, _structure(launch.structure, launch.fields), len(slots))
    is_single = isinstance(examples, Tensor)
    made = [examples] if isinstance(examples, Tensor) else examples
    allocate = operands.allocators(
        [Operand(dtype_name(each.dtype), tuple(each.shape), each.stride()) for each in made]
    )

    def call(*arguments: Any) -> Any:
        results = allocate()
        tensors = (*arguments, *results)
        if not run(*operands.addresses(*[None if slot is None else tensors[slot] for slot in slots])):
            raise RuntimeError("A native kernel gave up on its data.")
        return results[0] if is_single else results

    return call


def _signature(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    return tuple(argument) if isinstance(argument, list) else argument


def _structure(name: str, fields: dict[str, Any]) -> Any:
    structure = library.structure(name)
    kinds = dict(structure._fields_)
    inner = {
        key: _structure(kinds[key].__name__, each) for key, each in fields.items() if isinstance(each, dict)
    }
    return structure(**fields | inner)


def epilogue_fields(given: Arguments) -> dict[str, Any]:
    return {name: getattr(given, name) for name in ("activation", "combination", "negative_slope")}


def code_of(dtype: torch.dtype) -> int:
    return library.DTYPE_CODES[dtype_name(dtype)]


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """Gives the strides of axes that lie in this order, outermost first, without comparing any size."""
    strides: list[Any] = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def empty(
    like: Tensor, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    strides = dense_strides(shape, order)
    return torch.empty_strided(shape, strides, dtype=dtype or like.dtype, device=like.device)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Gives a new tensor the strides that `empty` promised while tracing. It seldom takes a copy."""
    strides = dense_strides(tensor.shape, order)
    if tensor.stride() == strides:
        return tensor
    if tensor.permute(*order).is_contiguous():
        return tensor.as_strided_(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
