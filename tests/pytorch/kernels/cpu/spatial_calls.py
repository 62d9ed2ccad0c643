"""Seeded calls of pooling, resampling, padding, folding and distances, both passes, as stock receives them."""

import functools
import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.spatial.native import CANDIDATES
from uncliff.pytorch.hooks.schema import Schema
from uncliff.pytorch.tensors import as_tuple, describe

NATIVE = {operator: each for each in CANDIDATES for operator in each.operators}


class Call(NamedTuple):
    problem: Problem
    tensors: tuple


class Recorder(TorchDispatchMode):
    """Keeps the calls that stock served."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.name().removeprefix("aten::") in NATIVE:
            schema = Schema(function)
            tensors = tuple(each.detach() for each in schema.operands(args, kwargs or {}))
            problem = Problem(
                schema.name, "cpu", tuple(map(describe, tensors)), schema.options(args, kwargs or {})
            )
            self.calls.append(Call(problem, tensors))
        return result


class Draw(random.Random):
    def __init__(self, seed, longest=14):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.longest, self.dtype = longest, torch.float32

    def flag(self):
        return self.random() < 0.5

    def numbers(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def sizes(self, rank):
        return self.numbers(
            rank, 1, round(self.longest ** (2.2 / (rank + 0.2))) if rank < 3 else self.longest // 2
        )

    def tensor(self, *shape):
        """Gives ordinary values, ties, or runs of zeros beside outliers and non-finite values, in any layout."""
        values = torch.randn(shape, generator=self.generator)
        kind, chance = self.randrange(4), torch.rand(shape, generator=self.generator)
        if kind == 1:
            values = values.round()
        elif kind > 1:
            values *= chance > 0.8
            specials = (3e3, -3e3) if kind == 2 else (math.nan, math.inf, -math.inf, math.nan)
            for special in specials if values.numel() else ():
                values.view(-1)[self.randrange(values.numel())] = special
        values, layout = values.to(self.dtype), self.randrange(5)
        if layout < 2 and len(shape) > 2:
            return values.movedim(1, -1).contiguous().movedim(-1, 1)
        return values.repeat_interleave(2, -1)[..., ::2] if layout == 2 else values

    def image(self, rank, unbatched=True):
        batch = () if unbatched and self.random() < 0.15 else (self.randint(1, 3),)
        return self.tensor(*batch, self.choice((1, 2, 3, 5, 8, 19, 36)), *self.sizes(rank))


def pooling(draw):
    rank, kind = draw.randint(1, 3), draw.choice(("avg", "max"))
    if draw.random() < 0.3:
        pool = getattr(F, f"adaptive_{kind}_pool{rank}d")
        return functools.partial(pool, output_size=draw.sizes(rank)), draw.image(rank)
    kernel = draw.numbers(rank, 1, 6)
    options = {"kernel_size": kernel, "padding": [draw.randint(0, each // 2) for each in kernel]}
    options |= {"stride": draw.choice((None, 1, draw.numbers(rank, 1, 4))), "ceil_mode": draw.flag()}
    if kind == "max":
        options |= {"dilation": draw.choice((1, draw.numbers(rank, 1, 3))), "return_indices": True}
    else:
        options["count_include_pad"] = draw.flag()
        if rank > 1 and draw.random() < 0.3:
            options["divisor_override"] = draw.choice((1, 3, -2))
    return functools.partial(getattr(F, f"{kind}_pool{rank}d"), **options), draw.image(rank)


def interpolation(draw):
    rank = draw.choice((1, 2, 2, 2, 3))
    smooth = {1: ("linear",), 2: ("bilinear", "bicubic") * 2, 3: ("trilinear",)}[rank]
    options = {"mode": draw.choice(("nearest", "nearest-exact", *smooth))}
    if options["mode"] in smooth:
        options |= {"align_corners": draw.flag(), "antialias": rank == 2 and draw.flag()}
    if draw.flag():
        options["size"] = draw.sizes(rank)
    else:
        options["scale_factor"] = [
            draw.choice((0.3, 0.5, 1.0, 1.04, 1.5, 2.0, 2.07, 3.0)) for _ in range(rank)
        ]
    return functools.partial(F.interpolate, **options), draw.image(rank, unbatched=False)


def padding(draw):
    rank, mode = draw.randint(1, 3), draw.choice(("constant", "reflect", "replicate", "slice"))
    if mode == "slice":
        index = (*[slice(None)] * draw.randint(0, rank), slice(draw.randint(-4, 2), None, draw.randint(1, 4)))
        return (lambda x: x[index]), draw.image(rank)
    amounts = draw.numbers(2 * rank, -1 if mode == "constant" else 0, 3)
    value = draw.choice((0, 1.5, -math.inf)) if mode == "constant" else None
    return functools.partial(F.pad, pad=amounts, mode=mode, value=value), draw.image(rank)


def folding(draw):
    ranges = {"kernel_size": (1, 4), "stride": (1, 3), "padding": (0, 2), "dilation": (1, 2)}
    options = {name: draw.numbers(2, *each) for name, each in ranges.items()}
    return functools.partial(F.unfold, **options), draw.image(2)


def grid_sampling(draw):
    rank = draw.randint(2, 3)
    image = draw.image(rank, unbatched=False)
    grid = torch.rand(len(image), *draw.sizes(rank), rank, generator=draw.generator) * 2 - 1
    grid *= draw.choice((1, 1.3, 6))
    options = {
        "mode": draw.choice(("bilinear", "nearest", "bicubic")[: 5 - rank]),
        "align_corners": draw.flag(),
    }
    options["padding_mode"] = draw.choice(("zeros", "border", "reflection"))
    return functools.partial(F.grid_sample, **options), image, grid.to(draw.dtype)


def distances(draw):
    draw.dtype = torch.float32
    depth, batches = draw.choice((1, 3, 8, 37, 70)), draw.choice((((), ()), ((2,), (2,)), ((3, 1), (2,))))
    sets = (draw.tensor(*batch, draw.randint(1, 5 * draw.longest), depth) for batch in batches)
    p = draw.choice((1, 2, math.inf))
    return functools.partial(torch.cdist, p=p, compute_mode="donot_use_mm_for_euclid_dist"), *sets


def powers(draw):
    draw.dtype = torch.float32
    return functools.partial(torch.pow, exponent=draw.uniform(-3, 4)), draw.image(2)


def waves(draw):
    draw.dtype = torch.float32
    return draw.choice((torch.sin, torch.cos)), draw.image(2)


FAMILIES = (pooling, interpolation, padding, folding, grid_sampling, distances, powers, waves)


def both_passes(draw, function, *inputs):
    """Records the calls of a function and of its gradient. It gives none that stock refuses."""
    leaves = [each.detach().requires_grad_(index == 0 or draw.flag()) for index, each in enumerate(inputs)]
    recorder = Recorder()
    try:
        with recorder:
            output = as_tuple(function(*leaves))[0]
        gradient = draw.tensor(*output.shape)
        # Stock writes outside its gradient for a window that lies wholly in the padding.
        if not any(
            each.problem.operator.startswith("max") and not native_kernel(each.problem)
            for each in recorder.calls
        ):
            with recorder:
                output.backward(gradient)
    except (RuntimeError, ValueError):
        pass
    return recorder.calls


def native_kernel(problem):
    return NATIVE[problem.operator].build(problem)


def recorded(function, *inputs):
    with Recorder() as recorder:
        function(*inputs)
    return recorder.calls[0]


@functools.cache
def random_calls(family, count, seed=0, longest=14):
    draw, calls = Draw(seed, longest), []
    while len(calls) < count:
        draw.dtype = draw.choice((torch.float32, torch.float32, torch.float16, torch.bfloat16))
        calls += both_passes(draw, *family(draw))
    return calls
