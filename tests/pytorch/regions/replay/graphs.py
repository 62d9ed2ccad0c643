"""Traces functions for the replay strategy, and makes seeded random ones."""

import math
import random

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from uncliff.pytorch.regions.replay import build
from uncliff.pytorch.regions.replay.lowering import Call, lower, variables_in
from uncliff.pytorch.regions.replay.schedule import scheduled


def traced(function, inputs, mode="fake"):
    return make_fx(lambda *given: tuple(function(*given)), tracing_mode=mode)(*inputs)


def replayed(graph):
    built = build(graph, [])
    return lambda *inputs: built(list(inputs))


def steps_of(graph):
    """Names each native step's kernel, and each operator that is left to ATen."""
    lowered = lower(graph)
    units = scheduled(lowered.steps, variables_in(lowered.outputs))
    return [
        name
        for unit in units
        for name in ([str(unit.function)] if isinstance(unit, Call) else [step.kernel for step in unit])
    ]


def assert_like_stock(function, inputs, results):
    """The results have stock's layouts, and are about as near to float64's as stock's are."""
    stock = function(*inputs)
    exact = function(*(each.double() if each.is_floating_point() else each for each in inputs))
    for place, (result, same, wide) in enumerate(zip(results, stock, exact, strict=True)):
        assert (result.shape, result.dtype) == (same.shape, same.dtype), place
        if not result.numel():
            continue
        long = [axis for axis, size in enumerate(same.shape) if size > 1]
        assert [result.stride(axis) for axis in long] == [same.stride(axis) for axis in long], place
        if not result.is_floating_point():
            assert torch.equal(result, same), place
            continue
        finite = same.isfinite() & wide.isfinite()
        torch.testing.assert_close(result[~same.isfinite()], same[~same.isfinite()], equal_nan=True)
        if finite.any():
            scale = max(wide[finite].abs().max().item(), 1)
            allowed = 4 * (same.double() - wide)[finite].abs().max() + 4 * torch.finfo(same.dtype).eps * scale
            assert (result.double() - wide)[finite].abs().max() <= allowed, place


def _axis(x, pick):
    return pick % x.dim()


def _like(x, y):
    """Gives the second tensor if it broadcasts to the first."""
    fits = y.dim() <= x.dim() and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
    return y if fits else x


def _regrouped(x, pick):
    factor = math.gcd(x.shape[-1], 12)
    return x.flatten(-2) if pick % 2 and x.dim() > 1 else x.unflatten(-1, (factor, -1))


def _rotated(x, axis):
    half = x.shape[axis] // 2
    return torch.cat([-x.narrow(axis, half, x.shape[axis] - half), x.narrow(axis, 0, half)], axis)


def _scattered(x, step):
    x = x.contiguous() if torch.__version__ < "2.13" else x  # An expanded one may be declined there.
    return x.slice_scatter(x[1::step] * 3, 0, 1, None, step)


def _product(x, y):
    return x @ _like(x, y).expand_as(x).mT / x.shape[-1] if x.dim() > 1 and x.shape[-2] < 200 else x + 1


# Each takes two earlier values and a random integer.
OPERATIONS = (
    *[lambda x, y, n: x + _like(x, y), lambda x, y, n: x * _like(x, y)] * 3,
    lambda x, y, n: _like(x, y) - 0.5 * x,
    lambda x, y, n: x / (_like(x, y).abs() + 1),
    lambda x, y, n: torch.maximum(x, _like(x, y)),
    lambda x, y, n: torch.where(_like(x, y) > 0, x * _like(x, y), 0.0),
    lambda x, y, n: (F.silu, torch.tanh, torch.sin, F.relu, torch.sigmoid)[n % 5](x),
    lambda x, y, n: x.float().square().to(x.dtype) if x.dtype != torch.float64 else x.square(),
    lambda x, y, n: x.sum(_axis(x, n), keepdim=x.dim() == 1 or n % 3 > 0),
    lambda x, y, n: x.sum(tuple(range(x.dim() - 1))) if x.dim() > 1 else x.sum(0, True),
    lambda x, y, n: x - x.mean((0, -1) if x.dim() > 1 and n % 2 else -1, keepdim=True),
    lambda x, y, n: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt(),
    lambda x, y, n: x.amax(_axis(x, n), keepdim=True) if x.numel() else x - 1,
    lambda x, y, n: x.softmax(_axis(x, n)),
    lambda x, y, n: F.layer_norm(x, x.shape[-1:], eps=0.1) if x.shape[-1] else x - 1,
    lambda x, y, n: x.transpose(_axis(x, n), _axis(x, n // 7)),
    lambda x, y, n: x.transpose(_axis(x, n), _axis(x, n // 7)).contiguous(),
    lambda x, y, n: _regrouped(x, n) if x.numel() and x.dim() < 5 else x - 1,
    lambda x, y, n: x[..., n % 3 :: 1 + n % 2],
    lambda x, y, n: x.unsqueeze(0).expand(3, *x.shape) if x.dim() < 4 else x[:1],
    lambda x, y, n: _rotated(x, _axis(x, n)),
    lambda x, y, n: torch.cat([x, x * 2, _like(x, y).expand_as(x)], _axis(x, n)),
    lambda x, y, n: _scattered(x, 1 + n % 2),
    lambda x, y, n: _product(x, y),
    lambda x, y, n: x.flip(0),  # Left to ATen.
)


def random_inputs(rng, sizes, dtype):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    shapes = [
        sizes,
        sizes[::-1],
        sizes[-1:],
        [rng.choice((1, size)) for size in sizes],
        [*sizes[:-1], sizes[-1] + 3],
    ]
    plain, reverse, row, partial, wide = (
        torch.randn(shape, generator=generator).to(dtype) for shape in shapes
    )
    if rng.random() < 0.2 and plain.numel():
        plain.view(-1)[rng.randrange(plain.numel())] = rng.choice((math.inf, -math.inf, math.nan))
    return [plain, reverse.permute(*reversed(range(len(sizes)))), row, partial, wide[..., 2:-1]]


def random_case(seed, length=14):
    """Gives a function and its inputs."""
    rng = random.Random(seed)
    sizes = [rng.choice((1, 2, 3, 7, 8, 12, 33)) for _ in range(rng.randrange(3))]
    sizes.append(rng.choice((1, 2, 5, 16, 24, 67, 130, 2500 if len(sizes) < 2 else 0)))
    dtype = rng.choice((torch.float32, torch.float32, torch.bfloat16, torch.float16))
    inputs = random_inputs(rng, sizes, dtype)
    plan = [
        (
            rng.choice(OPERATIONS),
            rng.choice((-1, -1, -2, rng.randrange(count))),
            rng.randrange(count),
            rng.randrange(999),
        )
        for count in range(len(inputs), len(inputs) + length)
    ]
    kept = [-1, *(-rng.randrange(1, length) for _ in range(3))]

    def function(*values):
        values = list(values)
        for operation, first, second, number in plan:
            x = values[first] if values[first].numel() < 200_000 else values[0]
            values.append(operation(x, values[second], number))
        return [values[place] for place in kept]

    return function, inputs
