"""Products and convolutions that end in an activation and a second operand."""

from __future__ import annotations

import itertools
import random

import pytest
import torch
from torch.nn import functional

from tests.pytorch.kernels.cpu import problems
from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import CONVOLUTION
from uncliff.pytorch.kernels.cpu import matrix_product
from uncliff.pytorch.kernels.cpu.convolution import fused
from uncliff.pytorch.kernels.cpu.epilogue import Activation, Combination, Epilogue

ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.LEAKY_RELU: lambda x: functional.leaky_relu(x, 0.25),
    Activation.GELU: functional.gelu,
    Activation.GELU_BY_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.SILU: functional.silu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.TANH: torch.tanh,
    Activation.RELU6: functional.relu6,
    Activation.HARDSWISH: functional.hardswish,
}
EPILOGUES = [
    Epilogue(activation, combination, 0.25)
    for activation, combination in itertools.product(Activation, Combination)
    if combination is not Combination.TIMES_SLOPE or Activation.RELU <= activation <= Activation.SILU
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def forget_other_instruction_sets():
    yield
    for cache in (matrix_product._cached_product, fused._fused):
        cache.cache_clear()


def by_separate_operators(epilogue, sums, other):
    def activate(x):
        return ACTIVATIONS[epilogue.activation](x.float()).to(x.dtype)

    if epilogue.combination is Combination.TIMES_SLOPE:
        other = other.clone().requires_grad_()
        return torch.autograd.grad(activate(other), other, sums)[0]
    return {
        Combination.ALONE: activate(sums),
        Combination.ADD_AFTER: activate(sums) + other,
        Combination.ADD_BEFORE: activate(sums + other),
    }[epilogue.combination]


def eighths(*shape, dtype):
    """Gives values whose products add up exactly, in any order."""
    return (torch.randint(-4, 5, shape) / 8).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes", [(1, 70, 301), (5, 64, 40), (53, 700, 32), (30, 45, 520), (70, 33, 2), (3, 0, 9), (18, 2050, 17)]
)
def test_an_epilogue_equals_separate_operators(instruction_set, dtype, sizes):
    torch.manual_seed(0)
    rows, depth, columns = sizes
    left, bias = eighths(rows, depth, dtype=dtype), eighths(columns, dtype=dtype)
    rights = eighths(columns, depth, dtype=dtype).T, eighths(depth, columns, dtype=dtype)
    other = torch.randn(rows, columns).to(dtype)
    for epilogue, right in zip(EPILOGUES, itertools.cycle(rights)):
        sums = torch.addmm(bias.float(), left.float(), right.float()).to(dtype)
        unactivated = torch.empty_like(other)
        actual = matrix_product.matmul(left, right, bias, epilogue, other, unactivated)
        torch.testing.assert_close(actual, by_separate_operators(epilogue, sums, other))
        adds = epilogue.combination is Combination.ADD_BEFORE
        assert torch.equal(unactivated, sums + other if adds else sums)


@pytest.mark.parametrize("activation", list(Activation))
def test_an_activation_is_precise_at_every_scale_and_passes_nan(instruction_set, activation):
    magnitudes = torch.logspace(-20, 20, 801)
    values = torch.cat([magnitudes, -magnitudes, torch.tensor([0, torch.nan])])[None]
    actual = matrix_product.matmul(torch.ones(1, 1), values, None, Epilogue(activation, negative_slope=0.25))
    expected = ACTIVATIONS[activation](values.double()).float()
    floor = 0 if activation is Activation.TANH else 1e-8
    torch.testing.assert_close(actual, expected, rtol=4e-6, atol=floor, equal_nan=True)


def test_a_combination_needs_its_operand():
    square = torch.ones(4, 4)
    with pytest.raises(ValueError, match="absent"):
        matrix_product.matmul(square, square, None, Epilogue(combination=Combination.ADD_AFTER))


def test_a_fused_convolution_equals_separate_operators(instruction_set):
    rng = random.Random(0)
    layers = itertools.chain(
        problems.mixed_cases(1, layers=15),
        problems.planar_cases(1, 15),
        problems.winograd_cases(1, 12),
        problems.signal_cases(1, 12),
        problems.grouped_cases(1, 4),
    )
    for case in (each for each in layers if each.operator == CONVOLUTION):
        (input, weight, bias), layer = case.tensors, Convolution.of(case.problem)
        epilogue = rng.choice([each for each in EPILOGUES if each.combination is not Combination.TIMES_SLOPE])
        other = (
            problems.tensor(rng, layer.out_shape, input.dtype)
            if layer.batch
            else input.new_empty(layer.out_shape)
        )
        scale = problems.tensor(rng, (layer.out_channels,), torch.float32) / weight[0].numel() ** 0.5
        if layer.batch > 1 and input.is_contiguous():
            input[1].view(-1)[::7] *= 1000  # Winograd's guard then has one sample redone.
        actual = fused.convolve(input, weight, bias, *layer.arguments, epilogue, other, scale)

        per_channel = (-1, *[1] * layer.rank)
        sums, terms = (
            torch.convolution(change(input.double()), change(weight.double()), None, *layer.arguments)
            * change(scale).view(per_channel)
            for change in (torch.clone, torch.abs)
        )
        sums += 0 if bias is None else bias.view(per_channel)
        expected = by_separate_operators(epilogue, sums, other.double())
        allowed = max(4 * torch.finfo(input.dtype).eps, 2e-5) * (terms + sums.abs() + 4) * (1 + other.abs())
        assert ((actual - expected).abs() <= allowed)[expected.abs() < 6e4].all(), (case.problem, epilogue)
