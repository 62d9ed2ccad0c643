"""Reads and writes MIOpen's two spellings of a convolution: `MIOpenDriver` commands and the keys of its databases.

Flags and defaults follow driver/conv_driver.hpp, and keys src/conv/problem_description.cpp, in ROCm/MIOpen.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace

from uncliff.operators.convolution import CONVOLUTION_OPTIONS, Convolution
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT, Operand, Option, Problem
from uncliff.operators.sizes import Sizes

_DTYPE_BY_COMMAND = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16", "convint8": "int8"}
_DTYPE_BY_KEY = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16", "INT8": "int8"}
_PASS_BITS = {CONVOLUTION: 1, INPUT_GRADIENT: 2, WEIGHT_GRADIENT: 4}
_PASS_BY_KEY = {"F": CONVOLUTION, "B": INPUT_GRADIENT, "W": WEIGHT_GRADIENT}
_LONG_FLAGS = {
    "n": "batchsize",
    "c": "in_channels",
    "k": "out_channels",
    "g": "group_count",
    "F": "forw",
    "m": "mode",
    "!": "in_d",
    "H": "in_h",
    "W": "in_w",
    "@": "fil_d",
    "y": "fil_h",
    "x": "fil_w",
    "_": "spatial_dim",
    "$": "pad_d",
    "p": "pad_h",
    "q": "pad_w",
    "#": "conv_stride_d",
    "u": "conv_stride_h",
    "v": "conv_stride_w",
    "^": "dilation_d",
    "l": "dilation_h",
    "j": "dilation_w",
    "z": "pad_mode",
    "%": "trans_output_pad_d",
    "Y": "trans_output_pad_h",
    "X": "trans_output_pad_w",
    "I": "in_layout",
    "f": "fil_layout",
    "O": "out_layout",
}
_SHORT_FLAGS = {long: short for short, long in _LONG_FLAGS.items() if short.isalpha()}
_FLAG = r"[ \t]+(--[a-z_]{2,24}|-[A-Za-z!@#$%^_])[ \t]+(-?[\w./]{1,200})"
COMMAND = re.compile(rf"(?<![\w-])(conv(?:fp16|bfp16|int8)?)((?:{_FLAG}){{3,60}})")
_SIZE = r"\d{1,9}"
KEY = re.compile(
    rf"(?<![\w-])((?:{_SIZE}-){{3,4}})((?:{_SIZE}x){{1,2}}{_SIZE})-((?:{_SIZE}-){{4,5}})"
    rf"((?:(?:{_SIZE}x){{1,2}}{_SIZE}-){{3}})[01]-((?:N[CDHW]{{3,4}}-){{1,3}})(FP32|FP16|BF16|INT8)-([FBW])"
    rf"(?:_g({_SIZE}))?"
)


def driver_problems(line: str, device: str = "cuda:0") -> list[Problem]:
    """Returns a problem for each pass that the line's command runs, or none if it is no valid convolution."""
    if not (command := COMMAND.search(line)):
        return []
    flags = {
        flag[2:] if flag[1] == "-" else _LONG_FLAGS.get(flag[1], flag): value
        for flag, value in re.findall(_FLAG, command[2])
    }
    try:
        layer = _layer_of_flags(flags, _DTYPE_BY_COMMAND[command[1]])
        passes = int(flags.get("forw", 0)) or 7
    except ValueError:
        return []
    last = flags.get("out_layout", "").endswith("C")
    return [problem_of_pass(layer, name, device, last) for name, bit in _PASS_BITS.items() if passes & bit]


def database_problem(line: str, device: str = "cuda:0") -> Problem | None:
    """Reads a key of the find or performance database, which stores a transposed layer as its mirror."""
    if not (key := KEY.search(line)):
        return None
    first, kernel, (*second, batch), geometry = (
        tuple(map(int, re.findall(r"\d+", key[n]))) for n in (1, 2, 3, 4)
    )
    rank, groups, dtype, operator = len(kernel), int(key[8] or 1), _DTYPE_BY_KEY[key[6]], _PASS_BY_KEY[key[7]]
    if not len(first) == len(second) == rank + 1 or len(geometry) != 3 * rank or not groups:
        return None
    # A gradient's key names the output first.
    source, result = (first, tuple(second)) if operator == CONVOLUTION else (tuple(second), first)
    layouts = [name.endswith("C") for name in key[5].split("-")[:-1]] * 3
    source_last, result_last = (
        (layouts[0], layouts[2]) if operator == CONVOLUTION else (layouts[2], layouts[0])
    )
    layer = Convolution(
        input=dense_operand(dtype, (batch, *source), source_last),
        weight=dense_operand(dtype, (result[0], source[0] // groups, *kernel), layouts[1]),
        padding=geometry[:rank],
        stride=geometry[rank : 2 * rank],
        dilation=geometry[2 * rank :],
        output_padding=(0,) * rank,
        transposed=False,
        groups=groups,
    )
    if not _possible(layer, result[0]) or layer.out_size != result[1:]:
        return None
    return problem_of_pass(layer, operator, device, result_last)


def driver_command(problem: Problem) -> str | None:
    """Returns the command that runs this pass alone, if MIOpenDriver has one. One dimension becomes a row."""
    layer = Convolution.of(problem)
    program = next((name for name, dtype in _DTYPE_BY_COMMAND.items() if dtype == problem.dtype), None)
    if layer is None or program is None or not 1 <= layer.rank <= 3:
        return None
    axes = "dhw" if layer.rank == 3 else "hw"

    def spatial(name: str, values: Sizes, absent: int) -> list[tuple[str, object]]:
        values = (absent,) * (len(axes) - len(values)) + values
        return [(f"{name}_{axis}", value) for axis, value in zip(axes, values, strict=True)]

    flags = [("batchsize", layer.batch), ("in_channels", layer.in_channels), *spatial("in", layer.in_size, 1)]
    flags += [("out_channels", layer.out_channels), *spatial("fil", layer.kernel, 1)]
    flags += spatial("pad", layer.padding, 0) + spatial("conv_stride", layer.stride, 1)
    flags += spatial("dilation", layer.dilation, 1)
    if layer.transposed and any(layer.output_padding):
        flags += spatial("trans_output_pad", layer.output_padding, 0)
    if layer.rank == 3:
        flags.append(("spatial_dim", 3))
    words = [f"-{_SHORT_FLAGS.get(name, '-' + name)} {value}" for name, value in flags]
    if layer.rank > 1 and (counts_as_nhwc(layer.input) or counts_as_nhwc(layer.weight)):
        words += [f"--{name}_layout N{axes.upper()}C" for name in ("in", "fil", "out")]
    mode = "trans" if layer.transposed else "conv"
    words.append(f"-m {mode} -g {layer.groups} -F {_PASS_BITS[problem.operator]} -t 1")
    return " ".join(["MIOpenDriver", program, *words])


def counts_as_nhwc(operand: Operand) -> bool:
    # With one position, both layouts are the same.
    return operand.channels_last and math.prod(operand.shape[2:]) > 1


def _layer_of_flags(flags: dict[str, str], dtype: str) -> Convolution:
    def number(name: str, default: int) -> int:
        if not 0 <= (value := int(flags.get(name, default))) < 2**31:
            raise ValueError(name)
        return value

    def spatial(name: str, default: int) -> Sizes:
        return tuple(number(f"{name}_{axis}", default) for axis in ("dhw" if rank == 3 else "hw"))

    rank, groups = number("spatial_dim", 2), max(number("group_count", 1), 1)
    inputs, outputs, transposed = (
        number("in_channels", 3),
        number("out_channels", 32),
        flags.get("mode") == "trans",
    )
    filters = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    sizes, kernel = spatial("in", 32), spatial("fil", 3)
    layer = Convolution(
        input=dense_operand(
            dtype, (number("batchsize", 100), inputs, *sizes), flags.get("in_layout", "").endswith("C")
        ),
        weight=dense_operand(dtype, (*filters, *kernel), flags.get("fil_layout", "").endswith("C")),
        stride=spatial("conv_stride", 1),
        padding=spatial("pad", 0),
        dilation=spatial("dilation", 1),
        output_padding=spatial("trans_output_pad", 0) if transposed else (0,) * rank,
        transposed=transposed,
        groups=groups,
    )
    if rank not in (2, 3) or 0 in layer.stride:
        raise ValueError("not a convolution")
    if (
        not transposed
        and {1} in (set(layer.dilation), set(kernel))
        and flags.get("pad_mode") in ("same", "valid")
    ):
        reach = (
            taps - (size % step or step) for size, taps, step in zip(sizes, kernel, layer.stride, strict=True)
        )
        layer = replace(
            layer, padding=tuple(max(each, 0) // 2 * (flags["pad_mode"] == "same") for each in reach)
        )
    if not _possible(layer, outputs):
        raise ValueError("not a convolution")
    return layer


def _possible(layer: Convolution, out_channels: int) -> bool:
    if min(*layer.input.shape, *layer.weight.shape, *layer.stride, *layer.dilation) < 1:
        return False
    return not (layer.in_channels % layer.groups or out_channels % layer.groups) and min(layer.out_size) > 0


def dense_operand(dtype: str, shape: Sizes, channels_last: bool) -> Operand:
    order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
    strides = {
        axis: math.prod(shape[later] for later in order[place + 1 :]) for place, axis in enumerate(order)
    }
    return Operand(dtype, shape, tuple(strides[axis] for axis in range(len(shape))))


def problem_of_pass(layer: Convolution, operator: str, device: str, output_channels_last: bool) -> Problem:
    options: dict[str, Option] = {name: getattr(layer, name) for name in CONVOLUTION_OPTIONS}
    if operator == CONVOLUTION:
        return Problem(operator, device, (layer.input, layer.weight, None), options)
    if operator == WEIGHT_GRADIENT:
        options["bias"] = False
    gradient = dense_operand(layer.input.dtype, layer.out_shape, output_channels_last)
    return Problem(operator, device, (gradient, layer.input, layer.weight), options)
