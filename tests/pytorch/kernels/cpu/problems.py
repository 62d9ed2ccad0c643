"""Seeded random problems for the native kernels, and their check against float64."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import (
    BATCH_NORM,
    BATCH_NORM_BACKWARD,
    CONVOLUTION,
    FUSED_ATTENTION,
    FUSED_ATTENTION_BACKWARD,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Problem,
)
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu.convolution.dense import dense_convolution_kernel
from uncliff.pytorch.kernels.cpu.convolution.depthwise import depthwise_kernel
from uncliff.pytorch.kernels.cpu.convolution.winograd import winograd_kernel, winograd_weight_kernel
from uncliff.pytorch.kernels.cpu.matrix_product import matmul_kernel
from uncliff.pytorch.kernels.cpu.rows.gelu import gelu_kernel
from uncliff.pytorch.kernels.cpu.rows.layer_norm import layer_norm_kernel
from uncliff.pytorch.kernels.cpu.rows.rms_norm import rms_norm_kernel
from uncliff.pytorch.tensors import Kernel, as_tuple, describe

DTYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("contiguous", "contiguous", "channels-last", "channels-last", "permuted", "sliced", "expanded")


@dataclass
class Case:
    operator: str
    tensors: tuple[Tensor | None, ...]
    options: dict

    @property
    def problem(self) -> Problem:
        return Problem(self.operator, "cpu", tuple(map(describe, self.tensors)), self.options)

    def in_float64(self, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> tuple:
        widened = (None if each is None else change(each.double().contiguous()) for each in self.tensors)
        return as_tuple(stock_kernel(self.problem)(*widened))


def tensor(rng: random.Random, shape: tuple[int, ...], dtype: torch.dtype, layout: str = "") -> Tensor:
    layout = layout or rng.choice(LAYOUTS)
    order = list(range(len(shape)))
    if layout == "channels-last" and len(shape) > 1:
        order = [0, *order[2:], 1] if len(shape) > 2 else [1, 0]
    elif layout == "permuted":
        rng.shuffle(order)
    stored, steps = list(shape), [1] * len(shape)
    axis = rng.randrange(len(shape))
    if layout == "sliced":
        stored[axis], steps[axis] = 2 * shape[axis], 2
    elif layout == "expanded":
        stored[axis] = 1
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = torch.randn([stored[axis] for axis in order], generator=generator).to(dtype)
    values = values.permute([order.index(axis) for axis in range(len(shape))])
    return values[tuple(slice(None, None, step) for step in steps)].expand(shape)


def convolution_cases(
    rng: random.Random,
    *,
    batch: int,
    channels: tuple[int, int],
    groups: int,
    size: tuple[int, ...],
    kernel: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    layout: str = "",
    transposed: bool = False,
    **geometry: tuple[int, ...],
) -> list[Case]:
    """All three passes of one layer."""
    rank, (inputs, outputs) = len(size), channels
    ones, zeros = (1,) * rank, (0,) * rank
    options = {"stride": ones, "padding": zeros, "dilation": ones, "output_padding": zeros, **geometry}
    options |= {"transposed": transposed, "groups": groups}
    filters = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    input = tensor(rng, (batch, inputs, *size), dtype, layout)
    weight = tensor(rng, (*filters, *kernel), dtype, layout and "contiguous")
    bias = tensor(rng, (outputs,), dtype) if rng.random() < 0.6 else None
    forward = Case(CONVOLUTION, (input, weight, bias), options)
    gradient = tensor(rng, Convolution.of(forward.problem).out_shape, dtype, layout)
    return [
        forward,
        Case(INPUT_GRADIENT, (gradient, input, weight), options),
        Case(WEIGHT_GRADIENT, (gradient, input, weight), {**options, "bias": bias is not None}),
    ]


def random_convolutions(seed: int, layers: int, *, depthwise: bool) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(layers):
        rank, transposed = rng.choice((1, 2, 2, 3)), rng.random() < 0.25
        if depthwise:
            groups = rng.choice((2, 3, 8, 17, 35))
            channels = (groups, groups * (1 if transposed else rng.choice((1, 1, 2, 3))))
        else:
            groups = rng.choice((1, 1, 1, 2, 3))
            per_group = (1 if groups == 1 else 2, 2, 3, 8, 17, 70 // rank // groups)
            channels = (groups * rng.choice(per_group), groups * rng.choice(per_group))
        kernel = tuple(rng.randint(1, (20, 8, 3)[rank - 1]) for _ in range(rank))
        stride, dilation = (tuple(rng.choice((1, 1, 1, 2, 3, 4)) for _ in range(rank)) for _ in range(2))
        reach = [(taps - 1) * spacing for taps, spacing in zip(kernel, dilation, strict=True)]
        padding = tuple(rng.randint(0, each // 2 if transposed else each + 1) for each in reach)
        least = [1 if transposed else max(1, r + 1 - 2 * p) for r, p in zip(reach, padding, strict=True)]
        yield from convolution_cases(
            rng,
            batch=rng.choice((0, 1, 1, 1, 2, 2, 3, 3)),
            channels=channels,
            groups=groups,
            size=tuple(each + rng.choice((0, rng.randint(0, (90, 18, 5)[rank - 1]))) for each in least),
            kernel=kernel,
            dtype=rng.choice(DTYPES),
            transposed=transposed,
            stride=stride,
            padding=padding,
            dilation=dilation,
            output_padding=tuple(rng.randrange(each) if transposed else 0 for each in stride),
        )


def random_products(seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(count):
        sizes = (0, 1, 1, 2, 5, 8, 13, 16, 17, 49, 64, 100, 131, 300)
        rows, depth, columns, dtype = *(rng.choice(sizes) for _ in range(3)), rng.choice(DTYPES)
        operator = rng.choice(("mm", "addmm", "bmm"))
        batch = (rng.choice((0, 1, 3, 3)),) if operator == "bmm" else ()
        factors = tensor(rng, (*batch, rows, depth), dtype), tensor(rng, (*batch, depth, columns), dtype)
        if operator == "addmm":
            shape = rng.choice(((columns,), (columns,), (1,), (rows, 1), (rows, columns)))
            yield Case(
                operator, (tensor(rng, shape, dtype), *factors), {"alpha": 1, "beta": rng.choice((0, 1, 1))}
            )
        else:
            yield Case(operator, factors, {})


def bfloat16_layers(seed: int, count: int) -> Iterator[Case]:
    """Linear layers, whose factors both run along the depth."""
    rng = random.Random(seed)
    for _ in range(count):
        rows, columns = rng.choice((1, 2, 5, 16, 17, 33, 70)), rng.choice((2, 31, 32, 75, 200))
        depth, batch = rng.choice((2, 31, 32, 64, 101, 1300)), rng.choice(((), (), (3,)))
        left, right = (
            tensor(rng, (*batch, size, depth + 1), torch.bfloat16, "contiguous")[..., 1:]
            for size in (rows, columns)
        )
        if batch:
            yield Case("bmm", (left, right.mT), {})
        else:
            bias = tensor(rng, rng.choice(((columns,), (rows, 1), (rows, columns))), torch.bfloat16)
            yield Case("addmm", (bias, left, right.T), {})


def any_winograd_kernel(problem: Problem) -> Kernel | None:
    return winograd_kernel(problem) or winograd_weight_kernel(problem)


def check(build: Callable[[Problem], Kernel | None], case: Case, *, mixes: bool = False) -> None:
    """Allows float32 rounding relative to the sum of magnitudes, then one rounding to the dtype.

    A kernel that `mixes` neighbouring results is held to the largest such sum.
    """
    kernel = build(case.problem)
    assert kernel is not None, case.problem
    results = as_tuple(kernel(*case.tensors))
    for result, exact, scale in zip(results, case.in_float64(), case.in_float64(torch.abs), strict=True):
        if exact is None:
            assert result is None
            continue
        assert (result.shape, result.dtype) == (exact.shape, case.tensors[0].dtype), case.problem
        finite, limits = exact.isfinite(), torch.finfo(result.dtype)
        scale = 4 * scale.nan_to_num(0, 0).max() if mixes else scale
        allowed = 1e-6 * scale + limits.eps * (exact.abs() + limits.tiny) / 2
        assert ((result - exact).abs() <= allowed)[finite].all(), case.problem
        torch.testing.assert_close(result[~finite].double(), exact[~finite], equal_nan=True)


def large_cases(seed: int) -> Iterator[Case]:
    """Large enough to span several tiles, blocks and threads."""
    rng = random.Random(seed)
    for layout, dtype in (("contiguous", torch.bfloat16), ("channels-last", torch.float32)):
        for channels, groups, size, kernel, stride in (
            ((36, 36), 36, (45, 47), (7, 7), (1, 1)),
            ((18, 36), 18, (50, 61), (3, 3), (2, 2)),
            ((3, 3), 3, (2600,), (257,), (1,)),
            ((2, 2), 2, (24, 20), (31, 31), (1, 1)),
            ((17, 17), 17, (11, 12, 15), (3, 3, 3), (1, 1, 1)),
            ((80, 32), 1, (11, 13), (3, 3), (1, 1)),
            ((3, 16), 1, (90, 90), (4, 4), (2, 2)),
            ((1, 12), 1, (5000,), (10,), (5,)),
            ((20, 2), 1, (1500,), (7,), (1,)),
        ):
            yield from convolution_cases(
                rng,
                batch=2,
                channels=channels,
                groups=groups,
                size=size,
                kernel=kernel,
                stride=stride,
                padding=tuple(taps // 2 for taps in kernel),
                dtype=dtype,
                layout=layout,
            )
        for rows, depth, columns in (
            (1700, 20, 48),
            (50, 1400, 290),
            (20, 9000, 20),
            (3, 70, 6000),
            (1, 101, 900),
            (5, 2500, 410),
        ):
            factors = (
                tensor(rng, (rows, depth), dtype, "contiguous"),
                tensor(rng, (depth, columns), dtype, layout),
            )
            yield Case("addmm", (tensor(rng, (columns,), dtype), *factors), {})


def winograd_cases(seed: int, layers: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(layers):
        batch, size = rng.choice(((1, (5, 7)), (3, (9, 14)), (1, (6, 135)), (2, (46, 45))))
        yield from convolution_cases(
            rng,
            batch=batch,
            channels=(rng.choice((1, 16, 19, 53)), rng.choice((3, 16, 35, 70))),
            groups=1,
            size=size,
            kernel=(3, 3),
            dtype=rng.choice(DTYPES),
            transposed=rng.random() < 0.25,
            padding=(rng.randrange(3), rng.randrange(3)),
        )


def signal_cases(seed: int, layers: int) -> Iterator[Case]:
    """The forward pass and input gradient of 1-D layers with many taps."""
    rng = random.Random(seed)
    for _ in range(layers):
        taps, dilation = rng.choice((7, 7, 8, 9, 10, 11, 15, 33)), rng.choice((1, 1, 2, 3, 5, 8, 9, 32))
        reach, transposed = (taps - 1) * dilation, rng.random() < 0.25
        padding = rng.choice((0, reach // 2, reach // 2 if transposed else reach + 3))
        yield from convolution_cases(
            rng,
            batch=rng.choice((1, 1, 3)),
            channels=(rng.choice((2, 16, 19)), rng.choice((1, 6, 17))),
            groups=1,
            size=(max(reach + 1 - 2 * padding, 2) + rng.choice((0, 5, 130, 1500)),),
            kernel=(taps,),
            dtype=rng.choice(DTYPES),
            layout="contiguous",
            transposed=transposed,
            padding=(padding,),
            dilation=(dilation,),
        )[:2]


def paired_tap_cases(seed: int, layers: int) -> Iterator[Case]:
    """All passes of 1-D layers in half precision, with more taps than their stride."""
    rng = random.Random(seed)
    for _ in range(layers):
        stride, transposed = rng.choice((1, 2, 2, 3, 5)), rng.random() < 0.25
        taps = rng.choice((stride + 1, 2 * stride, rng.randint(stride + 1, 32)))
        padding = rng.choice((0, (taps - 1) // 2, 0 if transposed else taps + 2))
        yield from convolution_cases(
            rng,
            batch=rng.choice((1, 2, 3)),
            channels=(rng.choice((16, 48)), rng.choice((16, 32))),
            groups=1,
            size=(taps + rng.choice((0, 3, rng.randint(0, 200), 400 * stride)),),
            kernel=(taps,),
            dtype=rng.choice((torch.float16, torch.bfloat16)),
            layout=rng.choice(("contiguous", "channels-last", "permuted", "sliced")),
            transposed=transposed,
            stride=(stride,),
            padding=(padding,),
            output_padding=(rng.randrange(stride) if transposed else 0,),
        )


def grouped_cases(seed: int, layers: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(layers):
        rank, groups = rng.choice((1, 2, 2)), rng.choice((2, 8, 16, 19))
        kernel = tuple(rng.choice((1, 3, 3, 4)) for _ in range(rank))
        yield from convolution_cases(
            rng,
            batch=rng.choice((1, 3)),
            channels=(groups * rng.choice((2, 4, 9)), groups * rng.choice((1, 4, 5))),
            groups=groups,
            size=tuple(rng.choice((7, 8, 30)) for _ in range(rank)),
            kernel=kernel,
            dtype=rng.choice(DTYPES),
            stride=tuple(rng.choice((1, 1, 2)) for _ in range(rank)),
            dilation=tuple(rng.choice((1, 1, 2)) for _ in range(rank)),
            padding=tuple(rng.randrange(taps) for taps in kernel),
        )


def planar_cases(seed: int, layers: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(layers):
        rank, transposed = rng.choice((1, 2, 2)), rng.random() < 0.25
        groups, narrow = rng.choice((1, 1, 2, 9)), rng.choice((1, 1, 2, 3, 11))
        channels = (groups * narrow, groups * rng.choice((1, 1, 2, 3, 4, 7, 19)))
        kernel = tuple(rng.randint(1, (33, 7)[rank - 1]) for _ in range(rank))
        stride = tuple(rng.choice((1, 1, 2, 2, 3, (9, 4)[rank - 1], (8, 4)[rank - 1])) for _ in range(rank))
        dilation = tuple(rng.choice((1, 1, 1, 2, 3)) for _ in range(rank))
        reach = [(taps - 1) * spacing for taps, spacing in zip(kernel, dilation, strict=True)]
        padding = tuple(rng.randint(0, each // 2 if transposed else each + 2) for each in reach)
        least = [1 if transposed else max(1, r + 1 - 2 * p) for r, p in zip(reach, padding, strict=True)]
        spare = rng.choice((((0,), (50,), (4000,)), ((0, 0), (9, 33), (70, 41), (3, 700)))[rank - 1])
        yield from convolution_cases(
            rng,
            batch=rng.choice((1, 1, 3)),
            channels=channels[::-1] if transposed else channels,
            groups=groups,
            size=tuple(
                a + rng.randint(b // 2, b) // (1 + 3 * transposed) for a, b in zip(least, spare, strict=True)
            ),
            kernel=kernel,
            dtype=rng.choice(DTYPES),
            layout="contiguous",
            transposed=transposed,
            stride=stride,
            padding=padding,
            dilation=dilation,
            output_padding=tuple(rng.randrange(each) if transposed else 0 for each in stride),
        )


def rowwise_cases(seed: int, count: int) -> Iterator[Case]:
    """Both passes of GELU and of layer normalisation."""
    rng = random.Random(seed)
    for _ in range(count):
        shape = rng.choice(((5,), (3, 1), (70, 64), (2, 37, 300), (3, 4, 5, 21), (3, 2, 2100), (130, 9, 48)))
        dtype, normalized = rng.choice(DTYPES), shape[-rng.choice((1, 1, 2)) :]
        input, gradient = (tensor(rng, shape, dtype) for _ in range(2))
        form = {"approximate": rng.choice(("none", "tanh"))}
        yield Case("gelu", (input,), form)
        yield Case("gelu_backward", (gradient, input), form)
        own_dtype = rng.choice((dtype, torch.float32))
        scale, shift = (
            tensor(rng, normalized, own_dtype, "contiguous") if rng.random() < 0.8 else None for _ in range(2)
        )
        if scale is None and shift is not None:
            shift = shift.to(dtype)  # Stock's backward pass takes the parameters' dtype from the scale.
        options = {"normalized_shape": normalized}
        yield Case("native_layer_norm", (input, scale, shift), options | {"eps": 1e-5})
        _, *statistics = torch.native_layer_norm(input, normalized, scale, shift, 1e-5)
        wanted = (rng.random() < 0.8, scale is not None, shift is not None and rng.random() < 0.8)
        tensors = (gradient, input, *statistics, scale, shift)
        yield Case("native_layer_norm_backward", tensors, options | {"output_mask": wanted})


def rms_norm_cases(seed: int, count: int) -> Iterator[tuple[Case, Tensor]]:
    """Each call comes with the gradient of its output."""
    rng = random.Random(seed)
    while count and hasattr(torch, "rms_norm"):
        shape = rng.choice(((5,), (3, 2), (70, 64), (2, 37, 300), (3, 4, 5, 21), (3, 2, 2100), (130, 9, 48)))
        dtype, normalized = rng.choice(DTYPES), shape[-rng.choice((1, 1, 2)) :]
        input, gradient = (tensor(rng, shape, dtype) for _ in range(2))
        weight = tensor(rng, normalized, dtype) if rng.random() < 0.8 else None
        followed = (0,) if weight is None else rng.choice(((0,), (1,), (0, 1)))
        tensors = [each if each is None else each.detach() for each in (input, weight)]
        for place in followed:
            tensors[place].requires_grad_()
        options = {"normalized_shape": normalized, "eps": 1e-5, "gradients": followed}
        if rms_norm_kernel((case := Case("rms_norm", tuple(tensors), options)).problem):
            count -= 1
            yield case, gradient


def both_passes(kernel: Callable, tensors: tuple, gradient: Tensor) -> tuple[Tensor, ...]:
    (output,) = kernel(*tensors)
    leaves = [each for each in tensors if each is not None and each.requires_grad]
    return output, *torch.autograd.grad(output, leaves, gradient)


def attention_cases(seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(count if torch.__version__ >= "2.9" else 0):
        batch, key_heads, sharing = rng.choice((1, 2)), rng.choice((1, 3)), rng.choice((1, 1, 2))
        queries, keys = rng.choice((1, 7, 64, 131)), rng.choice((1, 20, 96, 205))
        width, dtype = rng.choice((1, 17, 64, 100)), rng.choice(DTYPES)
        query, key, value, gradient = (
            tensor(rng, (batch, length, key_heads * heads, width), dtype, "contiguous").transpose(1, 2)
            for length, heads in ((queries, sharing), (keys, 1), (keys, 1), (queries, sharing))
        )
        causal, mask, scores = rng.random() < 0.3, None, (*query.shape[:3], keys)
        if not causal and rng.random() < 0.7:
            shape = rng.choice((scores, scores[2:], (batch, 1, 1, keys)))
            mask = tensor(rng, shape, dtype, "contiguous")
            mask[mask > 0.5] = -torch.inf
            mask[..., 0, : rng.choice((0, 100, keys))] = -torch.inf  # A whole block of keys, or all of them.
        options = {"dropout_p": 0.0, "is_causal": causal, "scale": rng.choice((None, 0.3))}
        forward = Case(FUSED_ATTENTION, (query, key, value, mask), options)
        yield forward
        results = stock_kernel(forward.problem)(*forward.tensors)
        yield Case(FUSED_ATTENTION_BACKWARD, (gradient, query, key, value, *results, mask), options)


def check_beside_stock(build: Callable[[Problem], Kernel | None], case: Case) -> None:
    """For operators that are not linear: stock's dtypes, and about as near to float64 as stock is."""
    results, stock = (as_tuple(each(case.problem)(*case.tensors)) for each in (build, stock_kernel))
    for result, peer, exact in zip(results, stock, case.in_float64(), strict=True):
        assert (result is None) == (peer is None), case.problem
        if result is not None:
            assert (result.shape, result.dtype) == (peer.shape, peer.dtype), case.problem
            rounding = max(torch.finfo(result.dtype).eps, 2e-6) * max(exact.abs().max(), 1)
            assert (result - exact).abs().max() <= max(rounding, 4 * (peer - exact).abs().max()), case.problem


def batch_norm_gradient_cases(seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for forward in batch_norm_cases(seed, count):
        input, scale, _, *running = forward.tensors
        _, *saved = stock_kernel(forward.problem)(*forward.tensors)
        gradient = tensor(rng, input.shape, input.dtype, "contiguous")
        wanted = (rng.random() < 0.8, scale is not None, scale is not None and rng.random() < 0.8)
        options = {"train": True, "eps": 1e-5, "output_mask": wanted}
        yield Case(BATCH_NORM_BACKWARD, (gradient, input, scale, *running, *saved), options)


def batch_norm_cases(seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(count):
        dtype, channels = rng.choice(DTYPES), rng.choice((1, 3, 20))
        shape = (rng.choice((1, 2, 5)), channels, *rng.choice(((16,), (7, 7), (3, 5, 9), (41, 59))))
        input = tensor(rng, shape, dtype, "contiguous") + rng.choice((0, 0, 30))
        own_dtype = rng.choice((dtype, torch.float32))
        parameters = [tensor(rng, (channels,), own_dtype, "contiguous").abs() for _ in range(4)]
        kept = [rng.random() < 0.8, rng.random() < 0.8, *[rng.random() < 0.8] * 2]
        options = {"training": True, "momentum": rng.choice((0.1, 1.0)), "eps": 1e-5}
        given = (each if keep else None for each, keep in zip(parameters, kept, strict=True))
        yield Case(BATCH_NORM, (input, *given), options)


def any_native_kernel(problem: Problem) -> Kernel | None:
    return depthwise_kernel(problem) or dense_convolution_kernel(problem) or matmul_kernel(problem)


def rowwise_kernel(problem: Problem) -> Kernel | None:
    return gelu_kernel(problem) or layer_norm_kernel(problem)


def mixed_cases(seed: int, layers: int) -> Iterator[Case]:
    yield from random_convolutions(seed, layers, depthwise=True)
    yield from random_convolutions(seed, layers, depthwise=False)
    yield from random_products(seed, 4 * layers)
