# mypy: ignore-errors
# ruff: noqa: RUF005
"""Turns a flat index into coordinates, and coordinates into taps and addresses."""

import triton
import triton.language as tl


@triton.jit
def revealed(numbers):
    """Undoes `launch.hidden`."""
    return [(each >> 32).to(tl.int32) for each in numbers]


@triton.jit
def revealed64(numbers):
    """Undoes `launch.hidden64`."""
    return [(each - 0x4000000000000000) >> 1 for each in numbers]


@triton.jit
def in_units(number, UNIT: tl.constexpr):
    """Gives a multiple of a power of two unchanged, but so that the compiler knows it, and can load wide."""
    return (number >> (UNIT.bit_length() - 1)) * UNIT


@triton.jit
def strides_of(numbers, LAYOUT: tl.constexpr):
    """Gives the strides.

    Rounding to the unit changes nothing, but shows the compiler that wide loads are aligned.
    """
    given = revealed(numbers)
    strides = []
    for axis in tl.static_range(len(given)):
        if LAYOUT.fixed[axis] >= 0:
            strides = strides + [tl.full([], LAYOUT.fixed[axis], tl.int32)]
        else:
            strides = strides + [given[axis] // LAYOUT.unit * LAYOUT.unit]
    return strides


@triton.jit
def unravel(index, counter):
    """Gives the coordinates in the extents that `launch.counter` describes, and whether they lie inside."""
    coordinates = []
    for axis in tl.static_range(len(counter) // 3 - 1, 0, -1):
        unsigned = index.to(tl.uint32)
        high = tl.umulhi(unsigned, counter[3 * axis + 1].to(tl.uint32))
        quotient = ((high + unsigned) >> counter[3 * axis + 2].to(tl.uint32)).to(tl.int32)
        coordinates = [index - quotient * counter[3 * axis]] + coordinates
        index = quotient
    return [index] + coordinates, index < counter[0]


@triton.jit
def digits(index, extents):
    """Gives coordinates in extents that are constant or uniform, and so cheap to divide by."""
    coordinates = []
    for axis in tl.static_range(len(extents) - 1, 0, -1):
        coordinates = [index % extents[axis]] + coordinates
        index = index // extents[axis]
    return [index] + coordinates


@triton.jit
def constants(VALUES: tl.constexpr):
    values = []
    for index in tl.static_range(len(VALUES)):
        values = values + [tl.full([], VALUES[index], tl.int32)]
    return values


@triton.jit
def first_tap(position, WALK: tl.constexpr):
    """Gives the first tap that reaches a position of the target, and where it reads the source.

    Where no tap reaches it, the tap is one past the kernel's end.
    """
    if WALK.backward and WALK.stride > 1:
        reach = position + WALK.padding
        tap = reach // WALK.common % WALK.tap_step * WALK.inverse % WALK.tap_step
        origin = (reach - tap * WALK.dilation) // WALK.stride
        tap = tl.where(reach % WALK.common == 0, tap, WALK.taps)
    else:
        tap = 0
        origin = position + WALK.padding if WALK.backward else position * WALK.stride - WALK.padding
    return tap, origin
