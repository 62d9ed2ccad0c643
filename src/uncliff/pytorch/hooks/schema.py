"""Converts between a call of any PyTorch operator and a problem's operands and options."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.errors import raise_if_interruption
from uncliff.operators.problem import DROPOUT_MASK, INPUT_GRADIENT, WEIGHT_GRADIENT, Option
from uncliff.pytorch.tensors import TensorOperands

_ATEN_NAMES = {
    INPUT_GRADIENT: "convolution_backward",
    WEIGHT_GRADIENT: "convolution_backward",
    DROPOUT_MASK: "bernoulli_.float",
}
_TENSOR_TYPES = ("Tensor", "Optional[Tensor]")
_TENSOR_LIST_TYPES = ("List[Tensor]", "List[Optional[Tensor]]", "Optional[List[Tensor]]")
_NAMED_VALUES = (torch.dtype, torch.layout, torch.memory_format)
_NON_FINITE = ("inf", "-inf", "nan")  # JSON has no numbers for them.
OPAQUE = "<opaque>"  # Stands for an argument that is not plain data, such as a generator.


class _Argument(NamedTuple):
    name: str
    type: str
    default: Any
    is_written: bool


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Names the arguments of a call of an overload, and adds the defaults of those that it leaves out."""
    arguments = operator._schema.arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return {**defaults, **dict(zip((each.name for each in arguments), args, strict=False)), **kwargs}


class Schema:
    """Describes one overload of an operator.

    Its operands are its tensor arguments, with each list of them flattened and the list's length among
    the options. A number in a tensor's place, as in `x * 2`, is an absent operand and an option.
    """

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        name = operator.name().removeprefix("aten::")
        self.name: str = DROPOUT_MASK if name == _ATEN_NAMES[DROPOUT_MASK] else name
        self._arguments = [
            _Argument(
                each.name,
                str(each.real_type),
                each.default_value,
                each.alias_info is not None and each.alias_info.is_write,
            )
            for each in operator._schema.arguments
        ]
        self._tensors = [
            (position, each)
            for position, each in enumerate(self._arguments)
            if each.type in _TENSOR_TYPES + _TENSOR_LIST_TYPES
        ]
        self.writes = any(each.is_written for each in self._arguments)
        self.is_random: bool = torch.Tag.nondeterministic_seeded in operator.tags

    def operands(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TensorOperands:
        found: list[Tensor | None] = []
        for position, argument in self._tensors:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if isinstance(value, Tensor):
                found.append(value)
            elif argument.type in _TENSOR_LIST_TYPES:
                found += [each if isinstance(each, Tensor) else None for each in value or ()]
            else:
                found.append(None)
        return tuple(found)

    def options(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Option]:
        options: dict[str, Option] = {}
        # The dispatcher leaves out trailing arguments that have their default values.
        for position, (name, kind, default, _) in enumerate(self._arguments):
            value = args[position] if position < len(args) else kwargs.get(name, default)
            if kind in _TENSOR_LIST_TYPES:
                numbers = any(each is not None and not isinstance(each, Tensor) for each in value or ())
                options[name] = OPAQUE if numbers else None if value is None else len(value)
            elif kind not in _TENSOR_TYPES or not (value is None or isinstance(value, Tensor)):
                options[name] = _as_option(value)
        return options

    def operand_names(self, options: Mapping[str, Option]) -> list[str]:
        """Gives the argument that each operand belongs to."""
        return [each.name for each in self._of_each_operand(options)]

    def written(self, options: Mapping[str, Option]) -> list[int]:
        """Gives the places of the operands that the operator writes to."""
        return [place for place, each in enumerate(self._of_each_operand(options)) if each.is_written]

    def keywords(self, options: Mapping[str, Option]) -> Callable[[TensorOperands], dict[str, Any]]:
        """Gives a function from a problem's operands to all of the operator's arguments, by name."""
        kinds = {each.name: each.type for each in self._arguments}
        fixed = {name: _as_argument(value, kinds.get(name, "")) for name, value in options.items()}
        places: dict[str, int | slice] = {}
        start = 0
        for _, argument in self._tensors:
            count = _count(argument, options)
            if argument.type in _TENSOR_LIST_TYPES and options.get(argument.name) is not None:
                places[argument.name] = slice(start, start + count)
            elif argument.name not in options:
                places[argument.name] = start
            start += count
        return lambda operands: fixed | {name: operands[place] for name, place in places.items()}

    def has_plain_result(self, operands: TensorOperands) -> bool:
        """Says whether the results' shapes follow from the operands' shapes, whatever their values."""
        tags = self.operator.tags
        if self.name in ("index.Tensor", "_unsafe_index.Tensor"):
            return all(each is None or each.dtype not in (torch.bool, torch.uint8) for each in operands[1:])
        return (
            torch.Tag.dynamic_output_shape not in tags
            and torch.Tag.data_dependent_output not in tags
            and self.returns_tensors
        )

    @functools.cached_property
    def returns_tensors(self) -> bool:
        returns = self.operator._schema.returns
        return bool(returns) and all(str(each.type) == "Tensor" for each in returns)

    def _of_each_operand(self, options: Mapping[str, Option]) -> list[_Argument]:
        return [each for _, each in self._tensors for _ in range(_count(each, options))]


def _count(argument: _Argument, options: Mapping[str, Option]) -> int:
    if argument.type in _TENSOR_TYPES:
        return 1
    length = options.get(argument.name)
    return length if isinstance(length, int) else 0


def _as_option(value: object) -> Option:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, _NAMED_VALUES):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, list | tuple) and all(
        isinstance(each, int | float) and math.isfinite(each) for each in value
    ):
        return tuple(value)
    return OPAQUE


def _as_argument(value: Option, kind: str) -> Any:
    if not isinstance(value, str) or kind in ("str", "Optional[str]"):
        return value
    if value in _NON_FINITE:
        return float(value)
    named = vars(torch).get(value)
    return named if isinstance(named, _NAMED_VALUES) else value


def aten_name(operator: str) -> str:
    """Gives the name that PyTorch's dispatcher has for a problem's operator."""
    return _ATEN_NAMES.get(operator, operator)


@functools.cache
def schema_of(operator: str) -> Schema:
    """Finds an operator by its name in a problem. Raises LookupError if this process does not have it."""
    namespace, _, name = aten_name(operator).rpartition("::")
    name, _, overload = name.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace or "aten"), name), overload or "default")
    except (AttributeError, RuntimeError) as error:
        raise_if_interruption(error)
        found = None
    if not isinstance(found, torch._ops.OpOverload):
        raise LookupError(f"PyTorch has no operator named {operator}")
    return Schema(found)


_listeners: list[Callable[[str], None]] = []


def on_new_operator(listener: Callable[[str], None]) -> None:
    """Calls the listener with "namespace::name" when Python first looks up an operator of a library."""
    if not _listeners:
        look_up = torch._ops._OpNamespace.__getattr__

        @functools.wraps(look_up)
        def look_up_and_tell(namespace: Any, name: str) -> Any:
            packet = look_up(namespace, name)
            if namespace.name != "aten":
                for each in _listeners:
                    each(f"{namespace.name}::{name}")
            return packet

        torch._ops._OpNamespace.__getattr__ = look_up_and_tell  # type: ignore[method-assign]
    _listeners.append(listener)
