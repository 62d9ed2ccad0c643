"""Builds loops over elements, merges neighbouring ones, and encodes them for `csrc/program/loop.c`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.program.expressions import ROUNDINGS, Expression, expression
from uncliff.pytorch.kernels.cpu.program.sizes import Size, exact_quotient, hint, product
from uncliff.pytorch.kernels.cpu.program.steps import KernelStep, words_of
from uncliff.pytorch.kernels.cpu.program.views import DTYPE_CODES, FLOATS, Buffer, Sizes, Unsupported, View

_MAX_AXES = 5  # One more may be added, for the rows or the columns.
_MAX_INSTRUCTIONS = 160
_LONGEST_ROW = 1 << 18  # A whole row has to fit the workspace, and one thread reduces it.
_LARGEST_TRANSPOSED = 1 << 15
_SHORT_ROW = 8
_SMALL_BLOCK = 256
_WRITES = ("STORE", "COLUMN_SUM")
_ROW_REDUCTIONS = ("ROW_SUM", "ROW_MAX")


class Access(NamedTuple):
    buffer: Buffer
    offset: Size
    strides: Sizes  # Along the loop's axes.


class Instruction(NamedTuple):
    operation: str
    inputs: tuple[int, ...]  # The places of earlier instructions.
    detail: Any = None  # An access, or a constant.


@dataclass(frozen=True, eq=False)
class Loop:
    sizes: Sizes  # The outermost first. None is 1.
    code: tuple[Instruction, ...]
    split: int | None = None  # With a reduction, the first axis of the columns.

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(each.buffer for each in self.accesses("LOAD"))

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(each.buffer for each in self.accesses(*_WRITES))

    @property
    def reduces_rows(self) -> bool:
        return any(each.operation in _ROW_REDUCTIONS for each in self.code)

    def accesses(self, *operations: str) -> list[Access]:
        return [each.detail for each in self.code if each.operation in (operations or ("LOAD", *_WRITES))]

    def with_axes(self, sizes: Sequence[Size], split: int | None, strides: Callable[[Sizes], Any]) -> Loop:
        """Describes the same work along other axes, given how an access's strides change."""
        code = tuple(
            Instruction(operation, inputs, Access(*detail[:2], tuple(strides(detail.strides))))
            if isinstance(detail, Access)
            else Instruction(operation, inputs, detail)
            for operation, inputs, detail in self.code
        )
        return Loop(tuple(sizes), code, split)

    def reordered(self, axes: Sequence[int], split: int | None) -> Loop:
        return self.with_axes([self.sizes[axis] for axis in axes], split, lambda old: [old[a] for a in axes])


def loop_of(sizes: Sizes, stores: Sequence[tuple[View, Any]], reduced: Container[int] | None = None) -> Loop:
    """Makes a loop that stores values in views. Everything is broadcast to the sizes.

    ROW_SUM and ROW_MAX reduce the `reduced` axes. A COLUMN_SUM, which can only be stored, sums the others.
    """
    code: dict[Instruction, int] = {}
    places: dict[Expression, int] = {}

    def access(view: View) -> Access:
        return Access(view.buffer, view.offset, view.strides_within(sizes))

    def place(value: Expression) -> int:
        if value not in places:
            detail = access(value.detail) if value.operation == "LOAD" else value.detail
            instruction = Instruction(value.operation, tuple(map(place, value.inputs)), detail)
            places[value] = code.setdefault(instruction, len(code))
        return places[value]

    for view, given in stores:
        if view.dtype not in (*FLOATS, torch.bool):
            raise Unsupported(f"A loop cannot store {view.dtype}.")
        value = expression(given)
        operation, value = (
            ("COLUMN_SUM", value.inputs[0]) if value.operation == "COLUMN_SUM" else ("STORE", value)
        )
        code.setdefault(Instruction(operation, (place(value),), access(view)), len(code))
    loop = _in_memory_order(Loop(sizes, tuple(code)), reduced)
    if len(loop.sizes) > _MAX_AXES or len(code) > _MAX_INSTRUCTIONS:
        raise Unsupported("The loop is too large.")
    return loop


def memory_order(sizes: Sizes, strides: Sizes) -> list[int]:
    """Gives the axes that are not of size one, the outermost first."""
    return sorted(
        (axis for axis, size in enumerate(sizes) if size != 1), key=lambda axis: -hint(strides[axis])
    )


def _in_memory_order(loop: Loop, reduced: Container[int] | None) -> Loop:
    guide = min(loop.accesses("STORE") + loop.accesses("LOAD"), key=_broadcast_axes, default=None)
    order = memory_order(loop.sizes, guide.strides if guide else (0,) * len(loop.sizes))
    if reduced is None:
        return _coalesced(loop.reordered(order, None))
    rows = [axis for axis in order if axis not in reduced]
    columns = [axis for axis in order if axis in reduced]
    if hint(product(loop.sizes[axis] for axis in columns)) > _LONGEST_ROW:
        raise Unsupported("The rows are too long.")
    # A large block is worth transposing only if more than a plain reduction is done with it.
    is_transposed = columns and order[-1] in rows and hint(product(loop.sizes)) > _LARGEST_TRANSPOSED
    if is_transposed and (len(columns) > 1 or guide not in loop.accesses("STORE")):
        raise Unsupported("The rows are not contiguous.")
    return _coalesced(loop.reordered(rows + columns, len(rows)))


def _broadcast_axes(access: Access) -> int:
    return access.strides.count(0)


def _coalesced(loop: Loop) -> Loop:
    """Joins neighbouring axes along which every access continues."""
    all_strides = {each.strides for each in loop.accesses()}
    kept: list[int] = []
    sizes: list[Size] = []
    for axis, size in enumerate(loop.sizes):
        if kept and axis != loop.split and all(each[axis - 1] == each[axis] * size for each in all_strides):
            kept[-1], sizes[-1] = axis, sizes[-1] * size
        else:
            kept.append(axis)
            sizes.append(size)
    if len(kept) == len(loop.sizes):
        return loop
    split = None if loop.split is None else sum(axis < loop.split for axis in kept)
    return loop.with_axes(sizes, split, lambda old: [old[axis] for axis in kept])


def merged(first: Loop, second: Loop) -> Loop | None:
    """Gives one loop that does the work of both, if they share an access and the order allows it."""
    if len(first.code) + len(second.code) > _MAX_INSTRUCTIONS:
        return None
    if not all(each.disjoint for each in first.writes & second.writes):
        return None
    for form in _forms(first, second):
        if (pair := _aligned(first, form)) and (loop := _joined(*pair)):
            return loop
    return None


def _forms(first: Loop, second: Loop) -> Iterator[Loop]:
    """Yields the ways of writing the second loop that may match the first."""
    yield second
    if second.split is not None:
        return
    if first.reduces_rows:  # It may work on the reductions' results.
        columns = product(first.sizes[first.split :])
        yield second.with_axes((*second.sizes, columns), len(second.sizes), lambda old: (*old, 0))
    for access in second.accesses("LOAD"):  # It may be a copy that changes the order of the rows.
        order = memory_order(second.sizes, access.strides)
        if access.buffer in first.writes and order != sorted(order) and order[-1] == len(order) - 1:
            yield second.reordered(order, None)


def _aligned(first: Loop, second: Loop) -> tuple[Loop, Loop] | None:
    """Divides the axes of both loops until they are the same."""
    rests = [list(first.sizes), list(second.sizes)]
    sizes: list[Size] = []
    parts: list[list[tuple[int, Size]]] = [[], []]  # For each new axis, its old one and its steps in that.
    steps: list[Size] = [1, 1]
    while rests[0] and rests[1]:
        size = min(rests[0][-1], rests[1][-1], key=hint)
        sizes.insert(0, size)
        for side, rest in enumerate(rests):
            quotient = 1 if rest[-1] == size else exact_quotient(rest[-1], size)
            if quotient is None:
                return None
            parts[side].insert(0, (len(rest) - 1, steps[side]))
            rest[-1], steps[side] = quotient, steps[side] * size
            if quotient == 1:
                rest.pop()
                steps[side] = 1
    if rests[0] or rests[1] or len(sizes) > _MAX_AXES:
        return None

    def divided(loop: Loop, axes: list[tuple[int, Size]]) -> Loop:
        if len(axes) == len(loop.sizes):
            return loop
        split = None if loop.split is None else sum(axis < loop.split for axis, _ in axes)
        return loop.with_axes(sizes, split, lambda old: [old[axis] * step for axis, step in axes])

    return divided(first, parts[0]), divided(second, parts[1])


def _joined(first: Loop, second: Loop) -> Loop | None:
    splits = {first.split, second.split} - {None}
    if len(splits) > 1 or not set(first.accesses()) & set(second.accesses("LOAD")):
        return None
    code = {instruction: place for place, instruction in enumerate(first.code)}
    stored = {each.detail: each.inputs[0] for each in first.code if each.operation == "STORE"}
    places: list[int] = []
    for operation, inputs, detail in second.code:
        instruction = Instruction(operation, tuple(places[each] for each in inputs), detail)
        if operation == "LOAD" and detail.buffer in first.writes:
            if detail not in stored:
                return None
            # Rounded as if it had gone through memory, so that fusing changes no result.
            instruction, rounding = first.code[stored[detail]], ROUNDINGS.get(detail.buffer.dtype)
            exact = instruction.operation == "LOAD" and instruction.detail.buffer.dtype == detail.buffer.dtype
            if rounding and not exact and instruction.operation != rounding:
                instruction = Instruction(rounding, (stored[detail],))
        places.append(code.setdefault(instruction, len(code)))
    return Loop(first.sizes, tuple(code), splits.pop() if splits else None)


def pruned(loop: Loop, needed: Container[Any]) -> Loop:
    """Leaves out the stores to other buffers, and what only they use."""
    live: set[int] = set()
    for place, each in reversed(list(enumerate(loop.code))):
        if place in live or (each.operation in _WRITES and each.detail.buffer in needed):
            live.update((place, *each.inputs))
    places = {old: new for new, old in enumerate(sorted(live))}
    code = [loop.code[old] for old in places]
    return replace(
        loop, code=tuple(each._replace(inputs=tuple(places[i] for i in each.inputs)) for each in code)
    )


def encoded(loop: Loop) -> KernelStep:
    loop = _with_rows_and_columns(_coalesced(loop))
    split = loop.split or 0
    tensors = {access: index for index, access in enumerate(dict.fromkeys(loop.accesses()))}
    instructions, slots = _instructions(loop, tensors)
    stores_by_row = any(not any(each.strides[split:]) for each in loop.accesses("STORE"))
    words = words_of(
        "Loop",
        rank=len(loop.sizes),
        split=split,
        tile_axis=_tile_axis(loop, split),
        whole_rows=int(loop.reduces_rows or stores_by_row or len(loop.sizes) > split + 1),
        tensors=len(tensors),
        instructions=len(instructions),
        slots=slots,
        sizes=loop.sizes,
    )
    for access in tensors:
        words += words_of("Layout", dtype=DTYPE_CODES[access.buffer.dtype], strides=access.strides)
    words += [word for instruction in instructions for word in instruction]
    views = [View(each.buffer, loop.sizes, each.strides, each.offset) for each in tensors]
    return KernelStep("loop", words, views, loop.writes)


def _with_rows_and_columns(loop: Loop) -> Loop:
    """Gives the loop at least one axis of each."""
    rank, split = len(loop.sizes), loop.split
    if split is None:
        split = max(rank - 1, 0)
        if rank > 1 and hint(loop.sizes[-1]) < min(_SHORT_ROW, hint(loop.sizes[-2])):
            loop = loop.reordered([*range(rank - 2), rank - 1, rank - 2], None)
    before, after = int(split == 0), int(split == rank)
    sizes = (1,) * before + loop.sizes + (1,) * after
    return loop.with_axes(sizes, split + before, lambda old: (0,) * before + old + (0,) * after)


def _tile_axis(loop: Loop, split: int) -> int:
    rows, columns = range(split - 1, -1, -1), hint(product(loop.sizes[split:]))
    across = [each.strides for each in loop.accesses() if hint(each.strides[-1]) > 1]
    transposed = [axis for axis in rows if any(strides[axis] == 1 for strides in across)]
    return max(transposed or rows, key=lambda axis: min(hint(loop.sizes[axis]) * columns, _SMALL_BLOCK))


def _instructions(loop: Loop, tensors: dict[Access, int]) -> tuple[list[list[Size]], int]:
    """Gives the words of each instruction, and the number of slots that their values share."""

    def is_copy(each: Instruction) -> bool:
        source = loop.code[each.inputs[0]] if each.operation == "STORE" else each
        return (
            source is not each
            and source.operation == "LOAD"
            and source.detail.buffer.dtype == each.detail.buffer.dtype
            and source.detail.strides[loop.split :] == each.detail.strides[loop.split :] == (1,)
        )

    copies = {place for place, each in enumerate(loop.code) if is_copy(each)}
    others = [(place, each) for place, each in enumerate(loop.code) if place not in copies]
    last_uses = {used: place for place, each in others for used in each.inputs}
    targets = {each.inputs[0]: tensors[each.detail] for _, each in others if each.operation == "STORE"}
    words: list[list[Size]] = []
    places: dict[int, int] = {}
    slots: dict[int, int] = {}
    free: list[int] = []
    count = 0
    for place, (operation, inputs, detail) in enumerate(loop.code):
        if place in copies:
            source = tensors[loop.code[inputs[0]].detail]
            words.append([_operation_codes()["COPY"], 0, source, 0, 0, tensors[detail], 0])
        elif place in last_uses or operation in _WRITES:
            if operation not in _WRITES:
                # Taken before the inputs' slots are free, since a broadcast input is read again and again.
                slots[place], count = (free.pop(), count) if free else (count, count + 1)
            free += [slots[used] for used in dict.fromkeys(inputs) if last_uses[used] == place]
            three = ([places[used] for used in inputs] * 3 or [0] * 3)[:3]
            tensor, number = (
                (tensors[detail], 0) if isinstance(detail, Access) else (targets.get(place, -1), detail)
            )
            places[place] = len(words)
            words.append([_operation_codes()[operation], slots.get(place, 0), *three, tensor, number or 0])
    return words, count


@functools.cache
def _operation_codes() -> dict[str, int]:
    text = ctypes.c_char.in_dll(library.current().handle, "uncliff_loop_operations")
    names = ctypes.string_at(ctypes.addressof(text)).decode().split(",")
    return {name.strip(): code for code, name in enumerate(names)}
