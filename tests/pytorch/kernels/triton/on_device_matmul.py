"""The Triton matrix products against float64."""

import math
import random

import pytest
import torch

from tests.pytorch.kernels.triton.device import (
    CHIPS,
    DEVICE,
    GPU,
    LAYERS,
    QUIET,
    far_apart,  # noqa: F401
    interpreter,
    on_device,
    strict_device,  # noqa: F401
)
from uncliff.operators.problem import Problem
from uncliff.pytorch.kernels.triton import Chip
from uncliff.pytorch.kernels.triton.matmul import MATMUL_NAMES, MATMUL_OPERATORS, matmul_kernel
from uncliff.pytorch.tensors import describe

pytestmark = QUIET

MI300 = GPU or Chip("gfx942", 304)


def kernel_for(operator, operands, name, chip=MI300, **options):
    return matmul_kernel(Problem(operator, DEVICE, tuple(map(describe, operands)), options), name, chip)


def assert_correct(operator, operands, name, chip=MI300, offset=0, **options):
    """Allows float32 rounding relative to the sum of magnitudes, then one rounding to the dtype."""
    result = kernel_for(operator, operands, name, chip, **options)(
        *(on_device(each, offset) for each in operands)
    )
    stock, limits = getattr(torch, operator), torch.finfo(operands[0].dtype)
    exact = stock(*(each.double() for each in operands), **options)
    scale = stock(*(each.double().abs() for each in operands), **{k: abs(v) for k, v in options.items()})
    assert (result.shape, result.dtype) == (exact.shape, operands[0].dtype)
    assert ((result.cpu() - exact).abs() <= 1e-6 * scale + limits.eps * (exact.abs() + limits.tiny) / 2).all()


@pytest.mark.parametrize("name", MATMUL_NAMES)
def test_a_linear_layer_on_each_tile(name):
    torch.manual_seed(0)
    rows, depth = 2 if "row" in name else 70, 2056 if name == "matmul-row-split" else 520
    bias, input, weight = (torch.randn(shape).bfloat16() for shape in ((72,), (rows, depth), (72, depth)))
    if kernel_for("addmm", (bias, input, weight.T), name) is None:
        pytest.skip("this card has no such tile")
    assert_correct("addmm", (bias, input, weight.T), name)


@pytest.mark.parametrize("name", ["matmul-64x64", "matmul-row-split"])
def test_factors_that_span_more_than_32_bits(name, far_apart):  # noqa: F811
    far = far_apart(values := torch.randn(2, 2, 8).bfloat16())
    result = kernel_for("bmm", (far, far.mT), name)(far, far.mT)
    torch.testing.assert_close(result.cpu(), values @ values.mT)


def test_a_last_band_of_rows_that_is_not_full():
    assert_correct("bmm", (torch.randn(2, 170, 8), torch.randn(2, 8, 130)), "matmul-16x64")


@pytest.mark.parametrize("name", ["matmul-64x64", "matmul-row-split"])
def test_with_beta_zero_a_nan_in_the_addend_is_left_out(name):
    operands = (torch.full((3, 5), math.nan), torch.randn(3, 4), torch.randn(4, 5))
    assert_correct("addmm", operands, name, beta=0, alpha=-2)


@pytest.mark.parametrize("outlier", [0, 64], ids=["lifted", "widened"])
def test_float16_subnormals_survive_a_product_on_an_mi200(outlier, monkeypatch):
    left, right = (torch.randn(20, 300) * 2**-19).half(), torch.randn(300, 24).half()
    left[0, 0] = outlier
    if not GPU:
        interpreter.flush_half_subnormals(monkeypatch)
        with pytest.raises(AssertionError):
            assert_correct("mm", (left, right), "matmul-64x64")
    assert_correct("mm", (left, right), "matmul-64x64-split", GPU or Chip("gfx90a", 110))


@pytest.mark.parametrize("seed", range(3 * LAYERS))
def test_random_products(seed):
    """Sizes of one, every broadcast of the addend, and operands that are transposed, sliced or expanded."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    operator, dtype = rng.choice(MATMUL_OPERATORS), rng.choice((torch.float16, torch.bfloat16, torch.float32))
    batch = [rng.choice((1, 2))] if operator.startswith("b") else []
    rows, columns, depth = (
        rng.choice((1, 1, 3, 8, 24, 67)),
        rng.choice((1, 8, 13, 72)),
        rng.choice((1, 7, 64, 328)),
    )
    changes = (
        lambda each: each,
        lambda each: each.mT.contiguous().mT,
        lambda each: each[:1].expand(each.shape),
        lambda each: torch.cat([each, each], -1)[..., : each.shape[-1]],
        lambda each: each.repeat_interleave(2, -1)[..., ::2],
    )
    shapes, options = [(*batch, rows, depth), (*batch, depth, columns)], {}
    operands = [rng.choice(changes)(torch.randn(shape).to(dtype)) for shape in shapes]
    if "add" in operator:
        shape = [rng.choice((1, size, size)) for size in (*batch, rows, columns)][rng.choice((0, 0, 1, 3)) :]
        addend = torch.randn(shape).to(dtype)
        operands.insert(0, rng.choice(changes)(addend) if len(shape) > 1 else addend)
        options = {"alpha": rng.choice((1, 0.5, -3)), "beta": rng.choice((1, 1, -0.25))}
    chip = rng.choice(CHIPS)
    names = [
        each
        for each in MATMUL_NAMES
        if kernel_for(operator, operands, each, chip) and (rows < 9 or "row" not in each)
    ]
    assert_correct(operator, operands, rng.choice(names), chip, rng.choice((0, 0, 1)), **options)
