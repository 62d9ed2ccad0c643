"""Finds layer and RMS normalisation that has a backward pass, spelled out in small operators or whole.

Without a backward pass, a strategy's own loops are as quick, and can take in the neighbouring operators.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.fused.norms import RowNorm
from uncliff.pytorch.kernels.cpu.rows.rowwise import MAX_ROW_ELEMENTS
from uncliff.pytorch.regions.fusion import nodes
from uncliff.pytorch.regions.fusion.nodes import argument, equal, name, require, source, tensor, value

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}


class _Deviation(NamedTuple):
    """Stands for a tensor, or for a tensor less its mean along an axis."""

    input: Any
    centres: bool
    axis: int


def spelled_out(node: Node) -> None:
    """Starts from the node that divides by the deviation, and takes in the weight and the bias that follow."""
    require(name(node) in ("mul", "div"))
    numerator, factor = nodes.operands(node)
    if name(node) == "mul" and _power(numerator)[1] == -0.5:
        numerator, factor = factor, numerator
    total, power = _power(factor)
    require(power == (-0.5 if name(node) == "mul" else 0.5) and name(total) == "add")
    variance, epsilon = sorted(nodes.operands(total), key=lambda each: nodes.number(each) is not None)
    absorbed = [nodes.without_casts(variance)]
    deviation, weight, bias = _deviation_in(absorbed[0], absorbed), None, None
    if _deviation(numerator, deviation.axis, absorbed) != deviation:
        require(name(numerator) == "mul")
        scaled, weight = sorted(nodes.operands(numerator), key=lambda each: _is_per_channel(each, deviation))
        require(
            _is_per_channel(weight, deviation) and _deviation(scaled, deviation.axis, absorbed) == deviation
        )

    while user := nodes.only_user(node):
        other = next((each for each in user.args if each is not node), None)
        takes_vector = (
            len(user.args) == 2 and not user.kwargs and bias is None and _is_per_channel(other, deviation)
        )
        if takes_vector and name(user) == "mul" and weight is None:
            weight = other
        elif takes_vector and name(user) == "add" and deviation.centres:
            bias = other
        elif name(user) != "to" or source(user) is not node or not nodes.keeps_values(user):
            break
        node = user
    # Stock saves neither the bias nor an input that it only subtracts from, so a script may write to them.
    is_unsaved = deviation.centres and name(absorbed[0]) == "mean" and nodes.is_borrowed(deviation.input)
    _replace(node, absorbed, deviation, weight, bias, nodes.number(epsilon), (is_unsaved, bias is not None))


def whole(node: Node) -> None:
    require(name(node) in ("layer_norm", "rms_norm"))
    centres, normalised = name(node) == "layer_norm", argument(node, 1, "normalized_shape")
    require(isinstance(normalised, tuple | list) and len(normalised) == 1)
    epsilon = argument(node, 3 + centres, "eps", default=1e-5 if centres else None)
    if epsilon is None and tensor(source(node)).dtype == torch.float32:
        epsilon = torch.finfo(torch.float32).eps
    deviation = _Deviation(source(node), centres, tensor(node).dim() - 1)
    bias = argument(node, 3, "bias") if centres else None
    _replace(node, [], deviation, argument(node, 2, "weight"), bias, nodes.number(epsilon))


def _step(node: Any) -> tuple[Any, float] | None:
    """Gives the base and the exponent of a node that takes a constant power."""
    if name(node) in _POWERS:
        return source(node), _POWERS[name(node)]
    if name(node) == "pow" and (exponent := nodes.number(argument(node, 1, "exponent"))):
        return source(node), exponent
    return (
        (node.args[1], -1.0) if name(node) == "div" and nodes.number(nodes.operands(node)[0]) == 1 else None
    )


def _power(node: Any) -> tuple[Any, float]:
    node, power = nodes.without_casts(node), 1.0
    while step := _step(node):
        node, power = nodes.without_casts(step[0]), power * step[1]
    return node, power


def _reduced_axis(node: Any) -> int:
    require(argument(node, 3 if name(node) == "var" else 2, "keepdim") is True)
    return nodes.axis_of(node, 1)


def _deviation_in(variance: Any, absorbed: list[Node]) -> _Deviation:
    require(name(variance) in ("mean", "var"))
    axis, squares = _reduced_axis(variance), nodes.without_casts(source(variance))
    if name(variance) == "var":
        require(argument(variance, 2, "unbiased", "correction", default=True) in (False, 0))
        return _Deviation(nodes.without_widening(source(variance)), True, axis)
    if (step := _step(squares)) and step[1] == 2:
        return _deviation(step[0], axis, absorbed)
    require(name(squares) == "mul")
    first, second = (_deviation(each, axis, absorbed) for each in nodes.operands(squares))
    require(first == second)
    return first


def _deviation(node: Any, axis: int, absorbed: list[Node]) -> _Deviation:
    """Adds the mean, if there is one, to the absorbed nodes."""
    node = nodes.without_widening(node)
    if name(node) == "sub":
        input, mean = map(nodes.without_widening, nodes.operands(node))
        if (
            name(mean) == "mean"
            and nodes.without_widening(source(mean)) is input
            and _reduced_axis(mean) == axis
        ):
            absorbed.append(mean)
            return _Deviation(input, True, axis)
    return _Deviation(node, False, axis)


def _is_per_channel(node: Any, deviation: _Deviation) -> bool:
    if not isinstance(found := value(node), Tensor):
        return False
    shape = [size if axis == deviation.axis else 1 for axis, size in enumerate(tensor(deviation.input).shape)]
    return equal([1] * (len(shape) - found.dim()) + list(found.shape), shape)


def _replace(
    root: Node,
    absorbed: list[Node],
    deviation: _Deviation,
    weight: Any,
    bias: Any,
    epsilon: float | None,
    copies: tuple[bool, bool] = (False, False),
) -> None:
    input, result = tensor(deviation.input), tensor(root)
    require(epsilon is not None and result.requires_grad and equal(input.shape, result.shape))
    require(
        2 <= input.dim() <= library.MAX_AXES + 1
        and nodes.hint(input.shape[deviation.axis]) <= MAX_ROW_ELEMENTS
    )
    require(len({tensor(each).dtype for each in (weight, bias) if each is not None}) < 2)
    nodes.replace(
        root,
        absorbed,
        _normalise,
        deviation,
        weight,
        bias,
        epsilon,
        result.dtype,
        nodes.order_of(result),
        copies,
    )


def _normalise(
    deviation: _Deviation,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
    order: list[int],
    copies: tuple[bool, bool],
) -> Tensor:
    input, centres, axis = deviation
    input = input.clone() if copies[0] else input
    bias = bias.clone() if copies[1] and bias is not None else bias
    input = input.to(torch.promote_types(input.dtype, dtype))
    axes = [*(each for each in range(len(order)) if each != axis), axis]
    is_last = axis == len(order) - 1
    weight, bias = (each if each is None else each.flatten().contiguous() for each in (weight, bias))
    arguments = weight, bias, centres, epsilon, [axes.index(each) for each in order]
    result: Tensor = RowNorm.apply(input if is_last else input.movedim(axis, -1), *arguments)  # type: ignore[no-untyped-call]
    return (result if is_last else result.movedim(-1, axis)).to(dtype)
