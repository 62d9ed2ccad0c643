"""Each rule gives stock's values, also for infinities and NaN."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.pytorch.regions.replay.graphs import assert_like_stock, replayed, steps_of, traced

aten = torch.ops.aten
FUNCTIONS = "exp expm1 log log2 log10 log1p sqrt rsqrt tanh sigmoid erf sin cos floor ceil abs reciprocal"
NATIVE = {"loop", "multiply", "attend"}


def arguments():
    sizes = torch.logspace(-44, 38.5, 600, dtype=torch.float64)
    edges = torch.tensor([0, math.inf, math.nan, 0.35, 0.5, 0.6, 1, 87.5, 88.7, 88.8, 103, 8191.9, 8192])
    positive = torch.cat([sizes, edges, torch.linspace(0, 20, 2000), torch.linspace(20, 9000, 500)]).float()
    return torch.cat([positive, -positive])


@pytest.mark.usefixtures("instruction_set")
def test_elementary_functions_are_within_a_few_units_in_the_last_place():
    names = FUNCTIONS.split()
    x = arguments()
    results = replayed(traced(lambda x: [getattr(torch, name)(x) for name in names], [x]))(x)
    for name, result in zip(names, results, strict=True):
        floor = {"sin": 1e-10, "cos": 1e-10, "sigmoid": 1e-38}.get(name, 3e-45)
        exact = getattr(torch, name)(x.double()).float()
        torch.testing.assert_close(
            result, exact, rtol=6e-7, atol=floor, equal_nan=True, msg=lambda m, n=name: n + m
        )


def elementwise(x, y, mask, count):
    return [
        *(x.add(y, alpha=2), x - y, 1 - x, x * y, x / y, x / 3, torch.addcmul(x, y, y, value=0.5)),
        *(
            torch.addcdiv(x, y, x, value=2),
            x.lerp(y, 0.7),
            x**2,
            x**3,
            x.abs() ** 0.5,
            x**-1,
            x**-2,
            x.abs() ** -0.5,
            x**0,
        ),
        *(
            x.sign(),
            torch.maximum(x, y),
            torch.minimum(x, y),
            x.clamp(-1, 0.5),
            x.clamp(max=y),
            x.clamp_min(0),
        ),
        *(torch.where(mask, x, y), x.masked_fill(mask, -math.inf), x * mask, x * count, count.to(x.dtype)),
        *(F.relu(x), F.leaky_relu(x, 0.1), F.silu(x), F.elu(x, 0.5), F.softplus(x, 2, 3), F.hardtanh(x)),
        *(F.hardsigmoid(x), F.hardswish(x), F.threshold(x, 0.5, 2), F.mish(x), F.glu(x, 0)),
        *(x > y, x >= 0.5, x < y, x <= 0, x == y, x != y, x.isnan(), x.isinf(), count > 2, x.bool(), ~mask),
        *(mask & (x > 0), mask | (x > 0), mask ^ (x > 0), torch.full_like(x, 0.3), x + torch.ones_like(x)),
        *(torch.stack([x, y], -1), aten.select_backward(x, [4, 3, 37], 1, -1)),
        *(aten.slice_backward(x, [4, 50], 1, 5, 42, 1), aten.slice_backward(x, [8, 37], 0, 1, 8, 2)),
        *(aten.slice_backward(x, [9, 37], 0, -4, 9, 1), aten.copy(x, y[0])),
        *(F.pad(x, (1, 2, 0, 3), value=0.3), x.roll((1, -5), (0, 1)), x.roll(4, 0)),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_elementwise_operators(dtype):
    torch.manual_seed(0)
    x, y = (torch.randn(4, 37) * 2 for _ in range(2))
    x[0, :4] = y[1, :4] = y[0, 2:6] = torch.tensor([math.inf, -math.inf, math.nan, 0])
    inputs = [x.to(dtype), y.to(dtype), torch.rand(37) > 0.5, torch.arange(4)[:, None]]
    graph = traced(elementwise, inputs)
    assert set(steps_of(graph)) <= NATIVE
    assert_like_stock(elementwise, inputs, replayed(graph)(*inputs))


def with_gradients(x, weight, bias, gradient):
    functions = (
        *(F.relu, F.leaky_relu, F.silu, F.gelu, F.elu, F.softplus, F.hardtanh, F.hardsigmoid, torch.tanh),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x.sigmoid() * weight + bias,
        lambda x: x.softmax(-1) + x.log_softmax(1),
        lambda x: F.layer_norm(x, (19,), weight, bias) + F.layer_norm(x, (5, 19)),
        lambda x: x + x.mean((0, 2), keepdim=True) + x.sum() + x.var(-1, keepdim=True),
        lambda x: F.linear(x, weight * weight[:, None], bias) + x @ x.mT @ x,
        lambda x: F.scaled_dot_product_attention(
            x[None], x[None, :1], x[None, 1:2], is_causal=True, enable_gqa=True
        )[0],
    )
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    x, weight, bias = leaves
    results = [function(x) for function in functions]
    gradients = [torch.autograd.grad(each, leaves, gradient, allow_unused=True) for each in results]
    others = (
        x.amin(1),
        x.std(0),
        x.norm(dim=-1),
        x.norm(1),
        F.batch_norm(x.mT, bias.detach(), weight.detach().abs(), weight, bias),
    )
    return [each.detach() for each in (*results, *others, *sum(gradients, ())) if each is not None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_reductions_and_products_in_both_passes(dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(sizes).to(dtype) for sizes in ((6, 5, 19), (19,), (19,), (6, 5, 19))]
    graph = traced(with_gradients, inputs)
    assert set(steps_of(graph)) - NATIVE <= {"aten.native_batch_norm.default"}
    assert_like_stock(with_gradients, inputs, replayed(graph)(*inputs))


def test_fused_half_precision_rounds_after_each_operator_as_stock_does():
    def chain(x, y):
        return [
            (x * y + y) * x - y,
            (x * 300 * 300).float() / 300,
            x.float().to(torch.bfloat16).float() * 3,
            x == 0.1,
        ]

    torch.manual_seed(0)
    inputs = [torch.randn(500).half(), torch.randn(500).half()]
    inputs[0][0] = 0.1
    for result, stock in zip(replayed(traced(chain, inputs))(*inputs), chain(*inputs), strict=True):
        assert torch.equal(result, stock)


def test_what_float32_cannot_hold_is_left_to_aten():
    def exact(count, wide):
        return [
            count + 1,
            count == count.flip(0),
            count == 2**24,
            wide * 3,
            wide.bool(),
            wide > 0,
            torch.cat([count, count]),
        ]

    inputs = [torch.tensor([2**24, 2**24 + 1]), torch.tensor([1e-300, 1 + 1e-12], dtype=torch.float64)]
    for result, stock in zip(replayed(traced(exact, inputs))(*inputs), exact(*inputs), strict=True):
        assert torch.equal(result, stock)
