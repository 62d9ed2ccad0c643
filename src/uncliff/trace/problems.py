"""Works out what one recorded call computes: its shapes, its least cost, and its Problems where enough was recorded."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from uncliff.model.timing import TimedOperator
from uncliff.operators import problem as operators
from uncliff.operators.attention import ATTENTION_BACKWARD
from uncliff.operators.convolution import CONVOLUTION_OPTIONS, Convolution
from uncliff.operators.copies import COPY
from uncliff.operators.cost import bytes_moved, flops, limit_is_reachable
from uncliff.operators.family import spellings
from uncliff.operators.lookup import GENERIC, family_of, pass_of, structure_of
from uncliff.operators.positional import Argument, problem_of_call
from uncliff.operators.problem import Operand, Option, Problem
from uncliff.operators.products import PRODUCTS
from uncliff.operators.sizes import row_major
from uncliff.trace.naming import (
    ATTENTION,
    CONVOLUTION,
    HEAVY,
    PRODUCT,
    family_in_trace,
    neutral_name,
    passes_on,
    shapes_text,
)
from uncliff.trace.readers.events import Signature

_BACK_ENDS = (
    "conv1d",
    "conv2d",
    "conv3d",
    *(f"{each}_convolution" for each in ("cudnn", "miopen", "miopen_depthwise")),
)
# Old traces have no options. These change a call's cost too little to matter.
_HARMLESS_GUESSES: dict[str, Option] = {"dim": -1, "normalized_shape": (1,), "group": 1}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::half": "float16",
    "half": "float16",
    "c10::bfloat16": "bfloat16",
    "long int": "int64",
    "long": "int64",
    "long long": "int64",
    "__int64": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
}
_NOT_TENSORS = ("", "scalar", "scalarlist", "genericlist", "tensorlist", "none", "device", "string")
_MOST_ELEMENTS = 2**48
_Sizes = Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=_MOST_ELEMENTS)]], msgspec.Meta(max_length=64)]


class Arguments:
    def __init__(self, signature: Signature) -> None:
        dims, types, strides = map(_listed, (signature.dims, signature.types, signature.strides))
        self._values = _listed(signature.values)
        self.tensors = [_operand(*each) for each in itertools.zip_longest(dims, types, strides)]
        self.has_strides = bool(strides)
        # A list's tensors have no dtype in a trace.
        self.are_complete = bool(self._values) and "TensorList" not in types

    def tensor(self, index: int) -> Operand | None:
        return self.tensors[index] if index < len(self.tensors) else None

    def values(self) -> list[Option]:
        """Lists the arguments' values, with None for a tensor or for what was not recorded."""
        return [_option(each) for each in self._values]

    def in_order(self) -> list[Argument]:
        return [tensor or value for tensor, value in itertools.zip_longest(self.tensors, self.values())]


def _listed(text: bytes) -> list[Any]:
    try:
        found = msgspec.json.decode(text) if text else []
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    return found if isinstance(found, list) else []


def _operand(shape: Any, dtype: Any, strides: Any) -> Operand | None:
    shape, strides = _sizes(shape), _sizes(strides)
    if shape is None or math.prod(shape) > _MOST_ELEMENTS:
        return None
    name = dtype.lower() if isinstance(dtype, str) else "unknown"
    # Old versions call a plain number "Int" or "Bool", and the oldest record no types.
    if name in _NOT_TENSORS or (not shape and (name != dtype and "::" not in name)):
        return None
    dense = row_major(_DTYPES.get(name, name.removeprefix("c10::")), tuple(shape))
    return replace(dense, strides=tuple(strides)) if strides and len(strides) == len(shape) else dense


def _sizes(value: Any) -> list[int] | None:
    """Reads sizes, even where a tool that rewrote the file made 8 into 8.0."""
    try:
        return msgspec.convert(value, _Sizes, strict=False)
    except msgspec.ValidationError:
        return None


def _option(text: Any) -> Option:
    """Reads a value such as "[2, 2]", "False" or "0."."""
    if not isinstance(text, str):
        return None
    if text.startswith("["):
        items = [_option(item.strip(" [")) for item in text[1:-1].split(",") if item.strip()]
        numbers = tuple(item for item in items if isinstance(item, int | float))
        return numbers if len(numbers) == len(items) else None
    if text in ("inf", "-inf", "nan"):  # As a problem's options hold them.
        return text
    if text in ("True", "False"):
        return text == "True"
    try:
        number = float(text)
    except ValueError:
        return None
    if not abs(number) <= _MOST_ELEMENTS:
        return None
    return int(number) if text.lstrip("-").isdecimal() else number


def described(signature: Signature, device: str, *, in_backward: bool) -> TimedOperator:
    """Makes a row with no time in it yet."""
    name, operator = signature.name.removeprefix("aten::"), neutral_name(signature.name)
    says_backward = pass_of(name) != "forward"
    # A checkpointed layer runs forwards again in the backward pass.
    backward = says_backward or (
        in_backward and (operator != CONVOLUTION or not name.endswith(("convolution", *_BACK_ENDS)))
    )
    arguments = Arguments(signature)
    tensors = [] if family_in_trace(signature.name).costless else [each for each in arguments.tensors if each]
    problems: tuple[Problem, ...] = ()
    with contextlib.suppress(LookupError, ValueError, ArithmeticError):  # Not recorded, or not as expected.
        if operator == CONVOLUTION:
            tensors = _input_and_weight(name, tensors)
            problems = _convolutions(name, arguments, device)
        elif operator == PRODUCT:
            tensors = tensors[1:3] if _adds_a_term(name) else tensors[:2]
            problems = _products(name, arguments, device)
        elif operator == ATTENTION and "scaled_dot_product" in name:
            tensors = tensors[says_backward:]
            problems = (
                _attention(arguments, device, says_backward, backward, composite=name == operators.ATTENTION),
            )
        elif operator != ATTENTION and tensors and "::" in signature.name and not passes_on(signature.name):
            problems = _any_other(name, arguments, device)
    return TimedOperator(
        operator=operator,
        pass_="backward" if backward else "forward",
        shapes=shapes_text(operator, [each.shape for each in tensors]),
        dtype=tensors[0].dtype if tensors and tensors[0].dtype != "unknown" else None,
        calls=0.0,
        seconds=0.0,
        problems=problems if operator in HEAVY or arguments.are_complete else (),
        flops=sum(map(flops, problems)),
        bytes_moved=sum(map(bytes_moved, problems)),
    )


def _any_other(name: str, arguments: Arguments, device: str) -> tuple[Problem, ...]:
    """Gives no problem where its cost would mislead, as when a trace lacks the indices of `tensor[indices]`."""
    problem, family = problem_of_call(name, device, arguments.in_order()), family_of(name)
    if not arguments.are_complete:
        problem = replace(problem, options=problem.options | _HARMLESS_GUESSES)
    known = family is GENERIC or structure_of(problem) is not None
    may_be_a_transfer = family is COPY and not limit_is_reachable(problem)
    typed = all(each.dtype != "unknown" for each in problem.operands if each)
    return (problem,) if known and typed and not may_be_a_transfer else ()


def _input_and_weight(name: str, tensors: list[Operand]) -> list[Operand]:
    if name == "convolution_backward":
        return tensors[1:3]
    # Before PyTorch 1.11, each back end had its own, which took the input first.
    return [tensors[0], tensors[2]] if name.endswith("convolution_backward") else tensors[:2]


def _convolutions(name: str, arguments: Arguments, device: str) -> tuple[Problem, ...]:
    values, operands = arguments.values(), tuple(map(arguments.tensor, range(3)))
    found = []
    if name in ("convolution", "_convolution"):
        found.append(
            Problem(
                operators.CONVOLUTION,
                device,
                operands,
                dict(zip(CONVOLUTION_OPTIONS, values[3:9], strict=True)),
            )
        )
    elif name in _BACK_ENDS:  # Where a trace was filtered, or a program calls one itself.
        lists = [each for each in values if isinstance(each, tuple)][:3]
        padding, stride, dilation = (lists[1], lists[0], lists[2]) if name.startswith("conv") else lists
        groups = next((each for each in values if type(each) is int), 0)
        geometry = (stride, padding, dilation, False, (0,) * len(stride), groups)
        found.append(
            Problem(
                operators.CONVOLUTION, device, operands, dict(zip(CONVOLUTION_OPTIONS, geometry, strict=True))
            )
        )
    elif name == "convolution_backward" and isinstance(mask := values[10], tuple):
        options = dict(zip(CONVOLUTION_OPTIONS, values[4:10], strict=True))
        if mask[0]:
            found.append(Problem(operators.INPUT_GRADIENT, device, operands, options))
        if mask[1]:
            found.append(
                Problem(operators.WEIGHT_GRADIENT, device, operands, options | {"bias": bool(mask[2])})
            )
    for problem in found:
        layer = Convolution.of(problem)
        assert layer is not None
        fits = layer.rank == len(layer.in_size) > 0 and layer.groups > 0 and min(layer.out_shape) > 0
        if not fits or problem.dtype == "unknown":
            return ()
    return tuple(found)


def _adds_a_term(product: str) -> bool:
    return spellings(product)[-1] in ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")


def _products(name: str, arguments: Arguments, device: str) -> tuple[Problem, ...]:
    *bias, left, right = map(arguments.tensor, range(3 if _adds_a_term(name) else 2))
    if not (
        name in PRODUCTS and left and right and structure_of(Problem(name, device, (*bias, left, right)))
    ):
        return ()
    if name == "addmm" and not arguments.has_strides:  # A linear layer's weight is stored transposed.
        right = replace(right, strides=(1, right.shape[0]))
    scales = [each for each in arguments.values() if isinstance(each, int | float)]
    options: dict[str, Option] = dict(
        zip(("beta", "alpha"), scales[:2] if len(scales) > 1 else (1, 1), strict=True)
    )
    known = left.dtype != "unknown" and left.elements and right.elements
    return (Problem(name, device, (*bias, left, right), options if bias else {}),) if known else ()


def _attention(
    arguments: Arguments, device: str, says_backward: bool, backward: bool, *, composite: bool
) -> Problem:
    """Reads any back end's call: each lists its dropout, and whether it is causal is the next truth value."""
    query, key, value = (arguments.tensor(says_backward + index) for index in range(3))
    if not (query and key and value and min(len(each.shape) for each in (query, key, value)) > 1):
        raise ValueError("attention needs three matrices")
    values = arguments.values()
    place = next((index for index, each in enumerate(values) if isinstance(each, float)), len(values))
    flags = [each for each in values[place:] if isinstance(each, bool)]
    reals = [each for each in values[place:] if isinstance(each, float)]
    options: dict[str, Option] = {
        "dropout_p": reals[0] if reals else 0.0,
        "is_causal": flags[0] if flags else False,
        "scale": reals[1] if len(reals) > 1 else None,
    }
    if len(query.shape) > 2 and query.shape[-3] != key.shape[-3:][0]:
        options["enable_gqa"] = True
    operands = (query, key, value, arguments.tensor(3) if composite else None)
    if backward:
        return Problem(ATTENTION_BACKWARD, device, (query, *operands), options)
    return Problem(operators.ATTENTION, device, operands, options)
