"""The Triton attention kernels against stock's definition in float64."""

import math
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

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
from uncliff.operators.problem import ATTENTION, Problem
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute
from uncliff.pytorch.kernels.triton import Chip
from uncliff.pytorch.kernels.triton.attention import ATTENTION_NAMES, attention_kernel
from uncliff.pytorch.racing.both_passes import with_backward
from uncliff.pytorch.racing.checks import Checks, Inaccurate
from uncliff.pytorch.racing.gpu_checks import differs_on_masked_rows
from uncliff.pytorch.racing.reference import Reference
from uncliff.pytorch.tensors import describe

pytestmark = QUIET

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
RADEON, MI300 = GPU or Chip("gfx1100", 48), GPU or Chip("gfx942", 304)


def operands_of(dtype, queries, keys, width, *, batch=1, heads=1, sharing=1, value_width=None):
    torch.manual_seed(queries)
    sides = ((heads * sharing, queries, width), (heads, keys, width), (heads, keys, value_width or width))
    return [
        torch.randn(batch, length, count, size).to(dtype).transpose(1, 2) for count, length, size in sides
    ]


def kernel_for(operands, mask, name="attention", chip=RADEON, **options):
    problem = Problem(
        ATTENTION, DEVICE, tuple(map(describe, (*operands, mask))), options | {"enable_gqa": True}
    )
    return attention_kernel(problem, name, chip)


def stock(query, key, value, mask, **options):
    mask = mask if mask is None or mask.dtype == torch.bool else mask.to(query.dtype)
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, enable_gqa=True, **options
        )


def both_passes(attend, operands, seed):
    leaves = [each.detach().requires_grad_() for each in operands]
    output = attend(*leaves)
    return [each.detach().cpu() for each in (output, *torch.autograd.grad(output, leaves, seed.to(output)))]


def assert_correct(operands, mask=None, name="attention", chip=RADEON, offset=0, seed_scale=1, **options):
    """Allows a few roundings of the largest value, and of the terms that cancel in a gradient."""
    kernel, dtype = kernel_for(operands, mask, name, chip, **options), operands[0].dtype
    seed = (torch.randn(*operands[0].shape[:3], operands[2].shape[3]) * seed_scale).to(dtype)
    moved = [on_device(each, offset) for each in operands]
    results = both_passes(lambda *leaves: kernel(*leaves, on_device(mask, offset))[0], moved, seed)
    exact = both_passes(
        lambda *leaves: stock(*leaves, mask, **options), [each.double() for each in operands], seed
    )
    for result, wanted in zip(results, exact, strict=True):
        assert (result.dtype, result.shape) == (dtype, wanted.shape)
        allowed = max(2 * torch.finfo(dtype).eps, 4e-6) * (float(wanted.abs().max()) + seed_scale / 2)
        torch.testing.assert_close(result.double(), wanted, rtol=0, atol=allowed)
    return results


def test_causal_with_shared_heads():
    assert_correct(operands_of(HALF, 45, 70, 64, heads=2, sharing=3), is_causal=True)


def test_causal_with_more_queries_than_keys():
    assert_correct(operands_of(BRAIN, 150, 70, 16), name="attention-tall", chip=MI300, is_causal=True)


def test_the_widest_heads():
    assert_correct(operands_of(BRAIN, 17, 20, 512))


def test_odd_widths_and_heads_that_are_not_adjacent():
    query, key, value = operands_of(HALF, 9, 33, 21, batch=2, value_width=70)
    assert_correct([query, key.mT.contiguous().mT, value], scale=0.3, offset=1)


@pytest.mark.parametrize("additive", [False, True], ids=["boolean", "additive"])
def test_decoding_splits_the_keys_and_some_splits_see_nothing(additive):
    seen = torch.arange(401) >= torch.tensor([0, 290]).view(2, 1, 1, 1)
    mask = torch.randn(seen.shape).masked_fill(~seen, -math.inf) if additive else seen
    assert_correct(operands_of(SINGLE, 1, 401, 16, batch=2, sharing=4), mask, "attention-split", MI300)


@pytest.mark.parametrize("name", ["attention", "attention-split"])
def test_rows_that_are_all_masked_give_stocks_result(name):
    mask = torch.zeros(4, 40)
    mask[0], mask[1], mask[2, :35] = -math.inf, torch.finfo(SINGLE).min, -math.inf
    output, query_gradient, _, _ = assert_correct(operands := operands_of(SINGLE, 4, 40, 8), mask, name)
    assert not output[0, 0, 0].any() and not query_gradient[0, 0, 0].any()
    torch.testing.assert_close(output[0, 0, 1], operands[2][0, 0].mean(0))


def test_a_nan_reaches_the_rows_that_it_does_in_stock():
    query, key, value = operands_of(SINGLE, 5, 20, 8, heads=3)
    query[0, 0, 2, 1] = key[0, 1, 19, 0] = value[0, 2, 3, 4] = math.nan
    mask = (torch.arange(20) < 19)[None]
    (output,) = kernel_for([query, key, value], mask)(*map(on_device, (query, key, value, mask)))
    torch.testing.assert_close(output.cpu(), stock(query, key, value, mask), equal_nan=True)


def test_a_batch_that_spans_more_than_32_bits(far_apart):  # noqa: F811
    query, key, _ = operands_of(HALF, 3, 20, 8, batch=2)
    far, seed = far_apart(key), torch.randn(query.shape)
    kernel = kernel_for([query, far, far], None)
    near, moved = (
        both_passes(lambda *leaves: kernel(*leaves, None)[0], [on_device(query), each, each], seed)
        for each in (on_device(key), far)
    )
    assert all(map(torch.equal, near, moved))


def test_it_passes_the_checks_of_a_race_against_the_math_back_end():
    dtype = HALF
    operands = [*map(on_device, (*operands_of(dtype, 40, 50, 32, sharing=2), torch.randn(40, 50).to(dtype)))]
    options = {"enable_gqa": True, "gradients": (0, 1, 2)}
    problem = Problem(ATTENTION, DEVICE, tuple(map(describe, operands)), options)
    ours, stocks = (
        with_backward(problem, each)
        for each in (attention_kernel(problem, "attention", RADEON), stock_kernel(problem))
    )
    reference = Reference(problem, operands)
    with sdpa_kernel(SDPBackend.MATH):
        assert reference.error(ours(*operands)) < 2 * reference.error(stocks(*operands))
        assert not differs_on_masked_rows(problem, operands, ours, stocks)


@pytest.mark.parametrize("dtype", [BRAIN, SINGLE])
def test_a_race_allows_the_rounding_of_a_row_with_one_key_but_no_wrong_gradient(dtype):
    operands = (*map(on_device, operands_of(dtype, 60, 60, 32)), None)
    problem = Problem(
        ATTENTION, DEVICE, tuple(map(describe, operands)), {"is_causal": True, "gradients": (0, 1, 2)}
    )
    ours = with_backward(problem, attention_kernel(problem, "attention", RADEON))
    stocks = with_backward(problem, stock_kernel(problem))

    def wrong(*operands):
        output, of_query, *others = stocks(*operands)
        return output, of_query.roll(1, 2), *others

    with sdpa_kernel(SDPBackend.MATH):
        Checks(problem, operands, ours, stocks).run_all()
        with pytest.raises(Inaccurate):
            Checks(problem, operands, wrong, stocks).run_all()


def test_huge_scores_stay_finite():
    query, key, value = operands_of(SINGLE, 5, 40, 8)
    (output,) = kernel_for([query, key, value], None)(
        *map(on_device, (query * 1e18, key * 1e18, value, None))
    )
    torch.testing.assert_close(output.cpu()[0, 0], value[0, 0, (query @ key.mT)[0, 0].argmax(1)])


def test_small_float16_gradients_survive_an_mi200(monkeypatch):
    operands = operands_of(HALF, 30, 30, 16)
    if not GPU:
        interpreter.flush_half_subnormals(monkeypatch)
        with pytest.raises(AssertionError):
            assert_correct(operands, chip=MI300, seed_scale=2**-13)
    assert_correct(operands, chip=GPU or Chip("gfx90a", 110), seed_scale=2**-13)


def test_it_writes_stocks_strides_and_needs_only_some_gradients():
    query, key, value = map(on_device, operands_of(SINGLE, 6, 7, 8, heads=2))
    run = substitute(kernel_for([query, key, value], None), (describe(query),))
    (output,) = run(query, key, value.requires_grad_(), None)
    assert output.stride() == query.stride()
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), value) for each in (output, stock(query, key, value, None)))
    )


def test_what_the_math_back_end_allows_still_works():
    """It keeps neither its operands nor its output, and its gradient has a gradient."""

    def run(attend):
        leaf = on_device(operands_of(SINGLE, 5, 5, 6)[0]).requires_grad_()
        query, mask = leaf * 2, torch.ones(5, 5, dtype=torch.bool, device=DEVICE).tril()
        with sdpa_kernel(SDPBackend.MATH):
            output = attend(query, leaf, leaf, mask).mul_(3)
            query.zero_(), mask.zero_()
            (first,) = torch.autograd.grad(output.square().sum(), leaf, retain_graph=True)
            (again,) = torch.autograd.grad(output.square().sum(), leaf, create_graph=True)
        return first, *torch.autograd.grad(again.square().sum(), leaf)

    def ours(*operands):
        return kernel_for(operands[:3], operands[3])(*operands)[0]

    torch.testing.assert_close(run(ours), run(stock), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("seed", range(LAYERS))
def test_random_attention(seed):
    """Sizes of one, every kind of mask and of broadcast, and operands that are sliced or expanded."""
    rng = random.Random(seed)
    dtype, chip = rng.choice((HALF, BRAIN, SINGLE)), rng.choice(CHIPS)
    batch, heads, sharing = rng.choice(((1, 1, 1), (2, 1, 1), (1, 2, 2), (2, 1, 3), (2, 2, 1)))
    queries, keys = rng.choice((1, 2, 16, 35)), rng.choice((1, 5, 32, 67))
    width = rng.choice((1, 8, 20, 40, 64, 136 if batch * heads == 1 else 16))
    operands = operands_of(
        dtype,
        queries,
        keys,
        width,
        batch=batch,
        heads=heads,
        sharing=sharing,
        value_width=rng.choice((width, 24)),
    )
    changes = (
        lambda each: each,
        lambda each: each.contiguous(),
        lambda each: each[:1].expand(each.shape),
        lambda each: torch.cat([each, each], 3)[..., : each.shape[3]],
        lambda each: each.repeat_interleave(2, 3)[..., ::2],
    )
    operands = [rng.choice(changes)(each) for each in operands]
    kind, mask = rng.choice(("none", "causal", "boolean", "boolean", dtype, SINGLE)), None
    if kind not in ("none", "causal"):
        shape = [rng.choice((1, size, size)) for size in (batch, heads * sharing, queries, keys)]
        mask = torch.randn(shape[rng.randrange(3) :])
        mask = mask > -0.5 if kind == "boolean" else mask.to(kind)
        mask = rng.choice((mask, mask.mT.contiguous().mT))
    name = rng.choice([each for each in ATTENTION_NAMES if kernel_for(operands, mask, each, chip)])
    assert_correct(operands, mask, name, chip, rng.choice((0, 0, 1)), is_causal=kind == "causal")
