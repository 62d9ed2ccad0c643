"""Seeded problems with their operands and their whole float64 answers."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import (
    BATCH_NORM,
    BATCH_NORM_BACKWARD,
    CONVOLUTION,
    CONVOLUTIONS,
    FLOAT_DTYPES,
    FUSED_ATTENTION,
    MATRIX_PRODUCTS,
    WEIGHT_GRADIENT,
    Operand,
    Option,
    Problem,
)
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.tensors import as_tuple, describe, dtype_named

ATTENTION = FUSED_ATTENTION
LINEAR_OPERATORS = (*CONVOLUTIONS, *MATRIX_PRODUCTS)
GENERATED_OPERATORS = (
    *(*LINEAR_OPERATORS, "lstm", "gru", BATCH_NORM, BATCH_NORM_BACKWARD),
    *(name + suffix for name in (ATTENTION, "gelu", "native_layer_norm") for suffix in ("", "_backward")),
)


@dataclass(frozen=True, eq=False)
class Case:
    operator: str
    operands: tuple[Tensor | None, ...]
    options: dict[str, Option]

    @functools.cached_property
    def problem(self) -> Problem:
        return Problem(self.operator, "cpu", tuple(map(describe, self.operands)), self.options)

    def in_float64(self, change: Callable[[Tensor], Tensor] = lambda each: each) -> tuple[Tensor | None, ...]:
        operands = [each if each is None else change(each.double().contiguous()) for each in self.operands]
        return as_tuple(stock_kernel(self.problem)(*operands))

    @functools.cached_property
    def exact(self) -> tuple[Tensor | None, ...]:
        return self.in_float64()

    @functools.cached_property
    def magnitudes(self) -> list[float]:
        """The RMS of each output had its terms not cancelled, which is what rounding scales with."""
        sizes = [0.0 if each is None else rms(each) for each in self.exact]
        if self.operator not in LINEAR_OPERATORS:
            return [max(size, 0.25) for size in sizes]
        squares = self.in_float64(torch.square)
        return [
            size if each is None else max(size, rms(each.abs().sqrt()))
            for size, each in zip(sizes, squares, strict=True)
        ]


def rms(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).square().mean().sqrt()) if tensor.numel() else 0.0


class Draw(random.Random):
    """Random sizes and tensors, apart from the global random state."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype_named(self.choice(("float32", *FLOAT_DTYPES)))

    def dense(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self.generator).to(self.dtype)

    def permuted(self, shape: Sequence[int], order: Sequence[int]) -> Tensor:
        restore = [order.index(axis) for axis in range(len(shape))]
        return self.dense([shape[axis] for axis in order]).permute(restore)

    def tensor(self, shape: Sequence[int], usual: str = "plain") -> Tensor:
        layout = self.choice([usual] * 7 + ["plain", "swapped", "shuffled", "gapped", "offset", "expanded"])
        rank = len(shape)
        if layout == "swapped" and rank > 1:  # Channels-last, or a transposed matrix.
            return self.permuted(shape, [0, *range(2, rank), 1] if rank > 2 else [1, 0])
        if layout == "shuffled":
            return self.permuted(shape, self.sample(range(rank), rank))
        if layout == "gapped":
            return self.dense([2 * size for size in shape])[(slice(None, None, 2),) * rank]
        if layout == "offset":
            return self.dense([size + 1 for size in shape])[(slice(1, None),) * rank]
        if layout == "expanded":
            return self.dense([self.choice((1, size)) for size in shape]).expand(tuple(shape))
        return self.dense(shape)


def convolution_cases(seed: int, kind: str | None = None) -> list[Case]:
    """The three passes of one layer."""
    draw = Draw(seed)
    kind = kind or draw.choice(("any", "any", "plain", "3x3", "depthwise", "depthwise", "patches", "large"))
    rank = {"3x3": 2, "wide 1-D": 1}.get(kind) or draw.choice((1, 1, 2, 2, 2, 3))

    def each_axis(*choices: int) -> tuple[int, ...]:
        return tuple(draw.choice(choices) for _ in range(rank))

    kernel, stride, dilation = each_axis(1, 2, 3, 3, 5), each_axis(1, 1, 2, 3), each_axis(1, 1, 1, 2)
    padding = each_axis(0, 0, 1, 2, 3)
    groups, inputs, outputs = draw.choice((1, 1, 1, 2, 3)), *draw.choices((1, 2, 3, 8, 17), k=2)
    if kind in ("plain", "3x3", "large") or (kind == "depthwise" and draw.random() < 0.5):
        stride = dilation = each_axis(1)
    if kind == "3x3":
        kernel = (3, 3)
    elif kind == "depthwise":
        groups, inputs, outputs = draw.choice((2, 5, 16, 19)), 1, draw.choice((1, 1, 1, 2))
    elif kind == "patches":
        kernel = stride = draw.choice((each_axis(1), each_axis(1, 2, 4)))
        padding, dilation = each_axis(0), each_axis(1)
    elif kind == "large":
        kernel, inputs = each_axis(*{1: (16, 31, 65), 2: (7, 9), 3: (3, 5)}[rank]), draw.choice((1, 2))
    elif kind == "wide 1-D":
        kernel, dilation, groups, inputs, outputs = each_axis(3, 4, 5), (1,), 1, 16, draw.choice((16, 32))

    transposed = draw.random() < 0.25
    spare = {1: (0, 1, 6, 37, 530), 2: (0, 1, 4, 9, 23), 3: (0, 1, 2, 5)}[rank]
    size = tuple(
        draw.choice(spare) + (1 + 2 * pad // step if transposed else max(1, gap * (taps - 1) + 1 - 2 * pad))
        for taps, step, pad, gap in zip(kernel, stride, padding, dilation, strict=True)
    )
    size = tuple(each + (transposed and any(padding)) for each in size)
    extra = tuple(
        draw.randrange(max(pair)) if transposed else 0 for pair in zip(stride, dilation, strict=True)
    )
    options: dict[str, Option] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "transposed": transposed,
        "output_padding": extra,
        "groups": groups,
    }
    usual = draw.choice(("plain", "swapped"))
    batch = 0 if seed % 25 == 0 else draw.choice((1, 2, 3, 5))
    input = draw.tensor((batch, groups * inputs, *size), usual)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = draw.tensor((*channels, *kernel), draw.choice(("plain", usual)))
    bias = draw.tensor((groups * outputs,)) if draw.random() < 0.6 else None

    forward = Case(CONVOLUTION, (input, weight, bias), options)
    layer = Convolution.of(forward.problem)
    assert layer is not None
    return [forward, *gradient_cases(forward, draw.tensor(layer.out_shape, usual))]


def gradient_cases(forward: Case, grad_output: Tensor) -> list[Case]:
    input, weight, bias = forward.operands
    operands = (grad_output, input, weight)
    return [
        Case(CONVOLUTIONS[1], operands, forward.options),
        Case(WEIGHT_GRADIENT, operands, {**forward.options, "bias": bias is not None}),
    ]


def product_cases(seed: int) -> list[Case]:
    draw = Draw(seed)
    height, depth, width = sizes = draw.choices((1, 1, 2, 3, 7, 16, 33, 70, 129), k=3)
    if seed % 15 == 0:
        sizes[seed // 15 % 3] = 0
        height, depth, width = sizes
    left = draw.tensor((height, depth), draw.choice(("plain", "plain", "swapped")))
    right = draw.tensor((depth, width), draw.choice(("plain", "swapped")))
    addend = draw.tensor(draw.choice([(width,)] * 5 + [(height, width), (height, 1), (1, width), (1,), ()]))
    beta, alpha = draw.choice([(1, 1)] * 6 + [(0, 1), (0.5, -2.0), (1, 0), (1.0, 0.25)])
    batch = 0 if seed % 20 == 1 else draw.choice((1, 2, 5))
    stacks = [
        draw.tensor((batch, rows, columns)) if draw.random() < 0.5 else draw.tensor((batch, columns, rows)).mT
        for rows, columns in ((height, depth), (depth, width))
    ]
    return [
        Case("mm", (left, right), {}),
        Case("addmm", (addend, left, right), {"beta": beta, "alpha": alpha}),
        Case("bmm", tuple(stacks), {}),
        Case(
            "_addmm_activation",
            (addend, left, right),
            {"beta": beta, "alpha": alpha, "use_gelu": seed % 2 == 0},
        ),
    ]


def attention_cases(seed: int) -> list[Case]:
    draw = Draw(seed)
    batch, key_heads, width = draw.choice((1, 2, 3)), draw.choice((1, 2, 3)), draw.choice((1, 8, 17))
    heads = key_heads * (draw.choice((1, 1, 2)) if torch.__version__ >= "2.9" else 1)
    queries, keys = draw.choices((1, 2, 9, 40, 67), k=2)
    query, key, value = (
        draw.permuted((batch, count, length, width), draw.choice(([0, 1, 2, 3], [0, 2, 1, 3])))
        for count, length in ((heads, queries), (key_heads, keys), (key_heads, keys))
    )
    causal, mask = draw.random() < 0.3, None
    if not causal and draw.random() < 0.6:
        full = (batch, heads, queries, keys)
        mask = draw.dense(draw.choice((full, full[2:], (batch, 1, 1, keys), (1, heads, queries, keys))))
        hidden = draw.dense(mask.shape) > 0.5
        hidden[..., 0] = False
        if draw.random() < 0.4 and torch.__version__ >= "2.5":
            hidden[..., 0, :] = True
        mask.masked_fill_(hidden, -torch.inf)
    options: dict[str, Option] = {"dropout_p": 0.0, "is_causal": causal, "scale": draw.choice((None, 0.3))}
    forward = Case(ATTENTION, (query, key, value, mask), options)
    return [forward, attention_gradient_case(forward, draw.dense(query.shape))]


def attention_gradient_case(forward: Case, grad_output: Tensor) -> Case:
    *tensors, mask = forward.operands
    output, logsumexp = stock_kernel(forward.problem)(*forward.operands)
    return Case(f"{ATTENTION}_backward", (grad_output, *tensors, output, logsumexp, mask), forward.options)


def normalisation_cases(seed: int) -> list[Case]:
    draw = Draw(seed)
    shape = draw.choices((1, 3, 8, 21), k=draw.choice((1, 2, 2, 3))) + draw.choices((5, 16, 37))
    if seed % 15 == 0:
        shape[0] = 0
    input, gradient = (draw.tensor(shape, draw.choice(("plain", "shuffled"))) for _ in range(2))
    normalized = tuple(shape[-2:] if len(shape) > 2 and draw.random() < 0.2 else shape[-1:])
    weight, bias = (draw.dense(normalized) if draw.random() < 0.8 else None for _ in range(2))
    _, mean, rstd = torch.native_layer_norm(input, normalized, weight, bias, 1e-5)
    wanted = (draw.random() < 0.9, weight is not None, bias is not None)
    approximate = {"approximate": draw.choice(("none", "tanh"))}
    return [
        Case("native_layer_norm", (input, weight, bias), {"normalized_shape": normalized, "eps": 1e-5}),
        Case(
            "native_layer_norm_backward",
            (gradient, input, mean, rstd, weight, bias),
            {"normalized_shape": normalized, "output_mask": wanted},
        ),
        Case("gelu", (input,), approximate),
        Case("gelu_backward", (gradient, input), approximate),
    ]


def batch_norm_cases(seed: int) -> list[Case]:
    """tests/pytorch/kernels/cpu has the running statistics, which it changes in place."""
    draw = Draw(seed)
    shape = (draw.choice((1, 2, 5)), draw.choice((1, 3, 8)), *draw.choice(((33,), (5, 7), (2, 3, 9))))
    weight, bias = (draw.dense(shape[1:2]) if draw.random() < 0.8 else None for _ in range(2))
    options: dict[str, Option] = {"training": True, "momentum": 0.1, "eps": 1e-5}
    input = draw.tensor(shape)
    _, *saved = torch.native_batch_norm(input, weight, bias, None, None, True, 0.1, 1e-5)
    wanted = (True, weight is not None, weight is not None)
    return [
        Case(BATCH_NORM, (input, weight, bias, None, None), options),
        Case(
            BATCH_NORM_BACKWARD,
            (draw.dense(shape), input, weight, None, None, *saved),
            {"train": True, "eps": 1e-5, "output_mask": wanted},
        ),
    ]


def recurrent_cases(seed: int) -> list[Case]:
    """The forward pass. tests/pytorch/recurrent has the gradients."""
    draw = Draw(seed)
    operator, states, gates = draw.choice((("lstm", 2, 4), ("gru", 1, 3)))
    steps, batch, features, size = draw.choices((1, 2, 5, 17), k=4)
    layers, directions = draw.choices((1, 2), k=2)
    has_biases, batch_first = draw.choices((False, True), k=2)
    operands = [draw.tensor((batch, steps, features) if batch_first else (steps, batch, features))]
    operands += [draw.tensor((layers * directions, batch, size)) for _ in range(states)]
    for cell in range(layers * directions):
        widths = (features if cell < directions else directions * size, size)
        operands += [draw.tensor((gates * size, width)) / width**0.5 for width in widths]
        operands += [draw.tensor((gates * size,)) for _ in range(2 * has_biases)]
    options: dict[str, Option] = {
        "has_biases": has_biases,
        "num_layers": layers,
        "dropout": 0.0,
        "train": False,
        "bidirectional": directions == 2,
        "batch_first": batch_first,
        "gradients": (),
    }
    return [Case(operator, tuple(operands), options)]


@functools.cache
def generated_cases() -> list[Case]:
    families = [(convolution_cases, 160), (product_cases, 90), (normalisation_cases, 40)]
    families += [(recurrent_cases, 24), (batch_norm_cases, 24)]
    if hasattr(torch.ops.aten, ATTENTION):
        families.append((attention_cases, 50))
    families.append((functools.partial(convolution_cases, kind="wide 1-D"), 12))
    return [case for generate, count in families for seed in range(count) for case in generate(seed)]


def described(shape: Sequence[int], dtype: str = "float32") -> Operand:
    return Operand(dtype, tuple(shape), torch.empty(tuple(shape), device="meta").stride())


def described_layer(
    input: Sequence[int], weight: Sequence[int], dtype: str = "float32", **options: Option
) -> list[Problem]:
    """The three passes of a layer, with no memory behind them."""
    defaults = {"stride": (1,), "padding": (0,), "dilation": (1,), "output_padding": (0,)}
    options = {**defaults, "transposed": False, "groups": 1, **options}
    forward = Problem(CONVOLUTION, "cpu", (described(input, dtype), described(weight, dtype), None), options)
    layer = Convolution.of(forward)
    assert layer is not None
    operands = (described(layer.out_shape, dtype), *forward.operands[:2])
    return [
        forward,
        Problem(CONVOLUTIONS[1], "cpu", operands, options),
        Problem(WEIGHT_GRADIENT, "cpu", operands, {**options, "bias": False}),
    ]
