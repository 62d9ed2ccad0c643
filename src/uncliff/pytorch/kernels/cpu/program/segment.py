"""Assembles steps into a program for `csrc/program/program.c`, which runs them in one call."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.kernels.cpu.program.sizes import Size, Varying, formula_of, hint
from uncliff.pytorch.kernels.cpu.program.steps import KernelStep
from uncliff.pytorch.kernels.cpu.program.views import Buffer

_NUMBER, _SUM, _PRODUCT, _QUOTIENT, _LARGER = range(5)
_ALIGNMENT = 64
_KEPT_ARENA_BYTES = 48 << 20  # Fresh pages cost more than a light step does.


class Segment:
    """Runs steps with no Python between them. The buffers that are not `external` live in a workspace.

    A call takes an integer for each of `arguments`: the address of a `Buffer`, or the value of a SymPy expression.
    """

    def __init__(self, steps: Sequence[KernelStep], external: Container[Any]) -> None:
        registers = _Registers()
        addresses, arena_bytes = _plan_arena(steps, external, registers)
        stages = [_stage(step, addresses, registers) for step in steps]
        longest = max(stage[2] + stage[3] for stage in stages)
        header = [len(registers.arguments), len(registers.formulas), len(steps), longest, arena_bytes]
        formulas = [word for formula in registers.formulas for word in formula]
        words = [*header, *formulas, *(word for stage in stages for word in stage)]
        self.arguments = registers.arguments
        program = array("q", [registers.number(each) for each in words]).tobytes()
        self._launch = launcher("replay", program, len(self.arguments), _KEPT_ARENA_BYTES)

    def run(self, *arguments: int) -> None:
        if not self._launch(*arguments):
            raise RuntimeError("A native kernel gave up on its data.")


@dataclass(frozen=True)
class _Register:
    """The arguments come first, so a register's number is known only once they all are."""

    index: int
    is_argument: bool = False


_ARENA = _Register(0)


class _Registers:
    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self.formulas: list[tuple[int, _Register | int, _Register | int]] = []
        self._known: dict[Hashable, _Register] = {}

    def number(self, word: _Register | int) -> int:
        if isinstance(word, int):
            return word
        return word.index + (0 if word.is_argument else len(self.arguments))

    def argument(self, value: Hashable) -> _Register:
        if value not in self._known:
            self._known[value] = _Register(len(self.arguments), is_argument=True)
            self.arguments.append(value)
        return self._known[value]

    def computed(self, operation: int, a: _Register | int, b: _Register | int = 0) -> _Register:
        if (formula := (operation, a, b)) not in self._known:
            self.formulas.append(formula)
            self._known[formula] = _Register(len(self.formulas))
        return self._known[formula]

    def folded(self, operation: int, formulas: Sequence[Any]) -> _Register:
        return functools.reduce(functools.partial(self.computed, operation), map(self.of, formulas))

    def of(self, formula: Any) -> _Register:
        if isinstance(formula, int) or formula.is_Integer:
            return self.computed(_NUMBER, int(formula))
        if formula not in self._known:
            if formula.is_Add or formula.is_Mul:
                self._known[formula] = self.folded(_SUM if formula.is_Add else _PRODUCT, formula.args)
            else:
                self.argument(formula)
        return self._known[formula]


@dataclass(eq=False)
class _Slot:
    """A part of the arena, which buffers take in turn."""

    sizes: dict[Size, None] = field(default_factory=dict)
    hint: int = 0


def _plan_arena(
    steps: Sequence[KernelStep], external: Container[Any], registers: _Registers
) -> tuple[dict[Buffer, _Register], _Register]:
    """Gives the address of each buffer in the arena, and the arena's bytes."""
    used = [
        dict.fromkeys(each.buffer for each in step.tensors if each and each.buffer not in external)
        for step in steps
    ]
    last_uses = {buffer: place for place, buffers in enumerate(used) for buffer in buffers}
    slots: dict[Buffer, _Slot] = {}
    free: list[_Slot] = []
    for place, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in slots:
                slots[buffer] = _take_slot(free, buffer.size_bytes)
        free += [slots[buffer] for buffer in buffers if last_uses[buffer] == place]

    end, starts = registers.of(0), {}
    for slot in dict.fromkeys(slots.values()):
        starts[slot] = registers.computed(_SUM, _ARENA, end)
        size = registers.folded(_LARGER, [0, *map(formula_of, slot.sizes)])
        # A few lines more, so that buffers of equal size do not meet in the same sets of a cache.
        lines = registers.computed(
            _SUM, registers.computed(_QUOTIENT, size, registers.of(_ALIGNMENT)), registers.of(5)
        )
        end = registers.computed(_SUM, end, registers.computed(_PRODUCT, lines, registers.of(_ALIGNMENT)))
    return {buffer: starts[slot] for buffer, slot in slots.items()}, end


def _take_slot(free: list[_Slot], size: Size) -> _Slot:
    """Takes the nearest in size and, among those, the last to be freed, which is likely to be cached."""
    slot = min(
        reversed(free), key=lambda each: (size not in each.sizes, abs(each.hint - hint(size))), default=None
    )
    if slot is None or (size not in slot.sizes and slot.hint > 4 * hint(size)):
        slot = _Slot()
    else:
        free.remove(slot)
    slot.sizes[size], slot.hint = None, max(slot.hint, hint(size))
    return slot


def _stage(step: KernelStep, addresses: dict[Buffer, _Register], registers: _Registers) -> list[Any]:
    patches: list[Any] = []
    words: list[Size] = []
    for place, view in enumerate(step.tensors):
        words.append(view.offset * view.dtype.itemsize if view else 0)
        if view:
            patches += place, addresses.get(view.buffer) or registers.argument(view.buffer)
    words += step.problem
    for place, word in enumerate(words):
        if isinstance(word, Varying):
            patches += place, registers.of(word.formula)
            words[place] = 0
    kernel = ctypes.cast(library.current().function(step.kernel, ctypes.c_int64), ctypes.c_void_p).value
    tensors = len(step.tensors)
    return [kernel, len(patches) // 2, tensors, len(words) - tensors, *patches, *words]
