"""Gives the same problem at other sizes, so that one winner can serve shapes that vary."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from uncliff.operators.family import Axes, Axis, Structure
from uncliff.operators.lookup import structure_of
from uncliff.operators.problem import Operand, Option, Problem
from uncliff.operators.problem import Operands as Operands

Sizes = tuple[int, ...]
UNBOUNDED = 2**31 - 1


class SizeRange(Struct, frozen=True):
    smallest: Sizes
    largest: Sizes

    def holds(self, sizes: Sizes) -> bool:
        if len(sizes) != len(self.smallest):
            return False
        return all(a <= size <= b for a, size, b in zip(self.smallest, sizes, self.largest, strict=True))


class Reach(Struct, frozen=True, omit_defaults=True):
    """The sizes, beyond those that were seen, at which a winner serves. Work is as `cost.work` counts it."""

    sizes: SizeRange
    least_work: int
    most_work: int | None = None
    any_layer: bool = False  # The cause lies in the dtype or the library, so other layers share it.
    cut_short: bool = False  # A bound is where the time ran out, and not where stock caught up.

    def holds(self, sizes: Sizes, work: int) -> bool:
        return self.least_work <= work <= (self.most_work or work) and self.sizes.holds(sizes)


def _ranged(problem: Problem) -> Structure | None:
    structure = structure_of(problem)
    return structure if structure and structure.free and structure.strides != "unknown" else None


def sizes_of(problem: Problem) -> Sizes | None:
    """Returns the sizes that change with the data, or None where only exact shapes can be served.

    They are (batch, *spatial) of a convolution's input, and (*batch, rows, inner, columns) of a product.
    """
    structure = _ranged(problem)
    return tuple(axis.size for axis in structure.free) if structure else None


@functools.lru_cache(maxsize=1024)
def fixed_sizes(problem: Problem) -> Hashable:
    """Returns what the layer fixes: the operands' other sizes, and the options that hold no free size."""
    structure = _ranged(problem)
    free, held = (structure.free, structure.options) if structure else ((), {})
    shapes = tuple(
        operand and tuple(size for size, axis in _labelled(operand, axes) if not axis.follows(free))
        for operand, axes in _paired(problem.operands, structure.operands if structure else ())
    )
    options = dict(problem.options)
    for name, axes in held.items():
        options[name] = tuple(None if axis.follows(free) else axis.size for axis in _listed(axes))
    return shapes, tuple(sorted(options.items()))


def layouts_of(problem: Problem) -> Hashable:
    """Returns each operand's dtype, and the order of its axes in memory."""
    return tuple(
        each and (each.dtype, tuple(sorted(range(len(each.shape)), key=lambda axis: -each.strides[axis])))
        for each in problem.operands
    )


def layer_key(problem: Problem) -> Hashable:
    """Returns a key that one layer's calls share at every size. All products of one layout share it."""
    return problem.operator, problem.device_type, fixed_sizes(problem), layouts_of(problem)


def group_key(problem: Problem) -> Hashable:
    """Returns a key that is equal for problems of one layout whose sizes lie within the same powers of two."""
    sizes = sizes_of(problem)
    if sizes is None:
        return problem
    return layer_key(problem), tuple((size - 1).bit_length() for size in sizes)


def group_range(problem: Problem) -> SizeRange | None:
    """Returns the sizes that share the problem's `group_key`."""
    if (sizes := sizes_of(problem)) is None:
        return None
    largest = tuple(1 << (size - 1).bit_length() for size in sizes)
    return SizeRange(tuple(size // 2 + 1 for size in largest), largest)


def resized(problem: Problem, outputs: Operands, sizes: Sizes) -> tuple[Problem, Operands] | None:
    """Returns the problem and stock's outputs at other `sizes_of`, or None where they are not certain."""
    structure = _ranged(problem)
    if structure is None or len(sizes) != len(structure.free):
        return None
    wanted = dict(zip(structure.free, sizes, strict=True))
    other = with_axes(problem, structure, wanted)
    if other is None or not _strides_are_certain(problem, outputs, structure, wanted):
        return None
    results = []
    for output, axes in _paired(outputs, structure.outputs):
        if output and axes and any(axis.follows(structure.free) for axis in axes):
            if output.shape != tuple(axis.size for axis in axes):
                return None
            shape = tuple(axis.at(wanted) for axis in axes)
            output = (
                row_major(output.dtype, shape) if structure.strides == "contiguous" else relaid(output, shape)
            )
        results.append(output)
    return other, tuple(results)


def _strides_are_certain(
    problem: Problem, outputs: Operands, structure: Structure, wanted: Mapping[Axis, int]
) -> bool:
    if structure.strides == "contiguous":  # Another device or version may not keep to it.
        return all(
            _order(each, skip_ones=True) == sorted(_order(each, skip_ones=True)) for each in outputs if each
        )
    # The strides of an axis of one do not tell where it lies in memory, unless it is the outermost.
    tensors = chain(_paired(problem.operands, structure.operands), _paired(outputs, structure.outputs))
    return not any(
        size == axis.size != axis.at(wanted)
        and 1 in (size, axis.at(wanted))
        and (axis is not structure.free[0] or 0 < tensor.strides[place] < max(tensor.strides))
        for tensor, axes in tensors
        if tensor
        for place, (size, axis) in enumerate(_labelled(tensor, axes))
    )


def with_axes(problem: Problem, structure: Structure, wanted: Mapping[Axis, int]) -> Problem | None:
    """Returns the problem with other sizes for some axes, or None if the operator would refuse them."""
    every = chain(*filter(None, (*structure.operands, *structure.outputs)))
    changing = list(wanted)
    if any(axis.follows(changing) and axis.at(wanted) < axis.least for axis in every):
        return None

    def follow(operand: Operand, axes: Axes | None) -> Operand:
        labelled = list(_labelled(operand, axes))
        if not any(axis.follows(changing) for _, axis in labelled):
            return operand
        # An axis that broadcasts still does.
        return relaid(
            operand, tuple(axis.at(wanted) if size == axis.size else size for size, axis in labelled)
        )

    options: dict[str, Option] = {
        name: held.at(wanted) if isinstance(held, Axis) else tuple(axis.at(wanted) for axis in held)
        for name, held in structure.options.items()
    }
    operands = tuple(
        each and follow(each, axes) for each, axes in _paired(problem.operands, structure.operands)
    )
    return replace(problem, operands=operands, options=problem.options | options)


def laid_out_alike(a: Problem, b: Problem) -> bool:
    """Says whether stock gives both problems outputs with the same strides."""
    structure = structure_of(a)
    if structure is None or structure.strides not in ("contiguous", "by order"):
        return a == b

    # Either may have operands that are slices of a wider tensor.
    def outline(problem: Problem) -> list[object]:
        operands = (
            each and (each.dtype, each.shape, _order(each, skip_ones=True)) for each in problem.operands
        )
        return [problem.operator, problem.device_type, problem.options, *operands]

    return outline(a) == outline(b)


class IndependentAxis(NamedTuple):
    """An axis along which a slice of the outputs needs only the same slice of the operands.

    It has its place in each tensor. None is for an operand that is needed whole (it lacks the axis, or
    broadcasts along it), and for an output that sums over the axis, and so cannot be had from a slice.
    """

    size: int
    operands: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


def independent_axes(problem: Problem) -> list[IndependentAxis]:
    structure = structure_of(problem)
    if structure is None:
        return []

    def place(operand: Operand | None, axes: Axes | None, axis: Axis) -> int | None:
        labelled = list(_labelled(operand, axes)) if operand else []
        return labelled.index((axis.size, axis)) if (axis.size, axis) in labelled else None

    return [
        IndependentAxis(
            axis.size,
            tuple(place(each, axes, axis) for each, axes in _paired(problem.operands, structure.operands)),
            tuple(axes.index(axis) if axes and axis in axes else None for axes in structure.outputs),
        )
        for axis in structure.independent
    ]


def cut_down(problem: Problem, sizes: Sequence[int]) -> Problem:
    """Returns the problem with these sizes for its `independent_axes`, in its options too."""
    structure = structure_of(problem)
    wanted = dict(zip(structure.independent if structure else (), sizes, strict=True))
    return (structure and with_axes(problem, structure, wanted)) or problem


def halved(problem: Problem) -> list[Problem | None]:
    """Returns the problem with each free or independent size halved in turn; None where one cannot be."""
    structure = structure_of(problem)
    if structure is None:
        return []
    axes = dict.fromkeys((*structure.free, *structure.independent))
    return [with_axes(problem, structure, {axis: axis.size // 2}) for axis in axes]


def index_limits(problem: Problem) -> dict[int, int]:
    """Maps the place of each operand that holds indices to the number that they must stay below."""
    structure = structure_of(problem)
    return {place: axis.size for place, axis in structure.indices.items()} if structure else {}


def _paired(tensors: Operands, axes: Sequence[Axes | None]) -> Iterator[tuple[Operand | None, Axes | None]]:
    return zip(tensors, chain(axes, repeat(None)), strict=False)


def _labelled(operand: Operand, axes: Axes | None) -> Iterator[tuple[int, Axis]]:
    """Pairs each size with its axis, from the last, as broadcasting does."""
    own = map(Axis, operand.shape) if axes is None else axes[max(0, len(axes) - len(operand.shape)) :]
    return zip(operand.shape, own, strict=False)


def _listed(held: Axis | Axes) -> Axes:
    return (held,) if isinstance(held, Axis) else held


def relaid(operand: Operand, shape: Sizes) -> Operand:
    """Makes a dense operand of this shape, with its axes in the same order in memory."""
    return stored(operand.dtype, shape, [axis for axis in _order(operand) if operand.strides[axis]])


def row_major(dtype: str, shape: Sizes) -> Operand:
    return stored(dtype, shape, range(len(shape)))


def stored(dtype: str, shape: Sizes, order: Sequence[int]) -> Operand:
    """Makes a dense operand whose axes lie in this order, outermost first. Any left out is expanded."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return Operand(dtype, shape, tuple(strides))


def is_dense(operand: Operand) -> bool:
    """Says whether its elements fill a block of memory, each exactly once."""
    stride = 1
    for axis in reversed(_order(operand, skip_ones=True)):
        if operand.strides[axis] != stride:
            return False
        stride *= operand.shape[axis]
    return True


def _order(operand: Operand, *, skip_ones: bool = False) -> list[int]:
    axes = [axis for axis, size in enumerate(operand.shape) if size > 1 or not skip_ones]
    # An axis of one has the same stride as the axis just outside it.
    return sorted(axes, key=lambda axis: (-operand.strides[axis], operand.shape[axis] == 1))
