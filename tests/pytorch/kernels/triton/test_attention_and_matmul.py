"""What Triton attention and products accept, race and compile, judged on descriptions alone."""

import itertools

import pytest
import torch
from msgspec.structs import replace

from uncliff.operators.problem import ATTENTION, Operand, Problem
from uncliff.pytorch.candidates.registry import candidates_for
from uncliff.pytorch.candidates.support.strides import strides_in_order
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton import Chip, arithmetic
from uncliff.pytorch.kernels.triton.attention import ATTENTION_NAMES, attention_kernel
from uncliff.pytorch.kernels.triton.matmul import MATMUL_NAMES, matmul_kernel

pytestmark = pytest.mark.skipif(kernels.unavailable_reason() is not None, reason="needs Triton")

RADEON = Chip("gfx1100", 48)
LENGTHS = (1, 2, 16, 17, 64, 1000, 4096)


def dense(*shape, dtype="float16"):
    return Operand(dtype, shape, strides_in_order(shape, range(len(shape))))


def attention(query=(2, 8, 100, 64), key=(2, 8, 200, 64), value=None, mask=None, **options):
    return Problem(ATTENTION, "cuda:0", (dense(*query), dense(*key), dense(*(value or key)), mask), options)


def product(rows, depth, columns, **options):
    operands = (dense(columns), dense(rows, depth), Operand("float16", (depth, columns), (1, depth)))
    return Problem("addmm", "cuda:0", operands, options)


@pytest.mark.parametrize(
    ("problem", "names"),
    [
        (attention((1, 24, 4096, 128), (1, 24, 4096, 128)), {"attention", "attention-tall"}),
        (attention((1, 1, 16384, 512), (1, 1, 16384, 512)), {"attention"}),
        (attention((1, 32, 1, 128), (1, 8, 5000, 128), enable_gqa=True), {"attention", "attention-split"}),
        (product(1, 4096, 4096), {"matmul-row", "matmul-16x64"}),
        (product(1, 16384, 256), {"matmul-row", "matmul-row-split", "matmul-16x64"}),
        (product(8192, 4096, 4096), {"matmul-128x128", "matmul-128x64", "matmul-64x64"}),
        (product(64, 50000, 64), {"matmul-64x64-split", "matmul-64x64", "matmul-128x64"}),
    ],
)
def test_a_few_suitable_kernels_race_and_only_on_a_gpu(problem, names, monkeypatch):
    def entered(problem):
        return {
            each.name.removeprefix("triton-") for each, _ in candidates_for(problem) if "triton" in each.name
        }

    assert not entered(replace(problem, device="cpu"))
    monkeypatch.setattr(kernels, "chip_of", lambda device: RADEON)
    assert entered(problem) == names


DECLINED_ATTENTION = {
    "dropout": attention(dropout_p=0.1),
    "a mask that learns": attention(mask=dense(100, 200), gradients=(0, 3)),
    "a checkpoint": attention(gradients=(0,), checkpointed=True),
    "a mask beside is_causal": attention(mask=dense(100, 200), is_causal=True),
    "a mask of another size": attention(mask=dense(100, 201)),
    "a mask of integers": attention(mask=dense(100, 200, dtype="int64")),
    "a mask past 32 bits": attention((1, 1, 2**16, 8), (1, 1, 2**16, 8), mask=dense(2**16, 2**16)),
    "shared heads without consent": attention(key=(2, 4, 200, 64)),
    "heads that do not divide": attention(key=(2, 3, 200, 64), enable_gqa=True),
    "a batch that broadcasts": attention(key=(1, 8, 200, 64)),
    "fewer values than keys": attention(value=(2, 8, 199, 64)),
    "too wide": attention((1, 1, 9, 520), (1, 1, 9, 520)),
    "no keys": attention(key=(2, 8, 0, 64)),
    "a scale of zero": attention(scale=0.0),
    "a negative scale": attention(scale=-1.0),
    "too many programs": attention((2**20, 8, 4, 8), (2**20, 8, 4, 8)),
}


@pytest.mark.parametrize("problem", DECLINED_ATTENTION.values(), ids=DECLINED_ATTENTION)
def test_attention_that_stays_on_stock(problem):
    assert all(attention_kernel(attention(), name, RADEON) for name in ATTENTION_NAMES)
    assert not any(attention_kernel(problem, name, RADEON) for name in ATTENTION_NAMES)


DECLINED_PRODUCTS = {
    "empty": product(4, 0, 8),
    "alpha of zero": product(4, 8, 8, alpha=0),
    "a result past 32 bits": product(2**16, 8, 2**16),
    "a factor past 32 bits": product(8, 2**16, 2**16),
    "depths that differ": Problem("mm", "cuda:0", (dense(4, 8), dense(9, 8))),
    "batches that differ": Problem("bmm", "cuda:0", (dense(2, 4, 8), dense(1, 8, 8))),
    "dtypes that differ": Problem("mm", "cuda:0", (dense(4, 8), dense(8, 8, dtype="float32"))),
    "an addend of another size": Problem("addmm", "cuda:0", (dense(7), dense(4, 8), dense(8, 8))),
    "too many programs": Problem("bmm", "cuda:0", (dense(2**26, 2, 2), dense(2**26, 2, 2))),
}


@pytest.mark.parametrize("problem", DECLINED_PRODUCTS.values(), ids=DECLINED_PRODUCTS)
def test_products_that_stay_on_stock(problem):
    assert not any(matmul_kernel(problem, name, RADEON) for name in MATMUL_NAMES)


def compiled(choice, *sizes):
    from benchmarks.triton_checks.assembly import CHIPS, compilations

    return compilations(filter(None, (choice.call(*each) for each in sizes)), CHIPS[choice.target])


@pytest.mark.parametrize(
    ("name", "pass_", "mask", "count"),
    [
        ("attention", "forward", "causal", 1),
        ("attention-split", "forward", "padding", 2),
        ("attention", "backward", "additive", 3),
    ],
)
def test_no_batch_or_length_compiles_attention_again(name, pass_, mask, count):
    from benchmarks.triton_checks.attention import Choice

    sizes = itertools.product((1, 16), LENGTHS[::2], LENGTHS)
    assert (
        list(compiled(Choice("gfx942", name, pass_, "bfloat16", 64, mask, 4), *sizes).values()) == [1] * count
    )


def test_attention_past_two_billion_elements_shares_the_kernel():
    from benchmarks.triton_checks.attention import Choice

    choice = Choice("sm_90", "attention", "forward", "float16", 512, "additive", 4)
    assert compiled(choice, (2, 5, 5), (2, 1, 2**21)).total() == 1


@pytest.mark.parametrize("form", ["forward", "input", "weight"])
@pytest.mark.parametrize("name", ["matmul-128x64", "matmul-row-split"])
def test_no_number_of_tokens_compiles_a_linear_layer_again(name, form):
    from benchmarks.triton_checks.matmul import Choice

    assert set(compiled(Choice("gfx1100", name, form, "float16"), *zip(LENGTHS)).values()) == {1}


def test_a_product_follows_its_own_tf32_setting_and_not_the_convolutions(monkeypatch):
    from benchmarks.triton_checks.matmul import Choice

    def used(target):
        seen = []
        monkeypatch.setattr(
            kernels.launch.Launch, "__call__", lambda self, *_: seen.append(self.constants.arithmetic)
        )
        call = Choice(target, "matmul-64x64", "forward", "float32").call()
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            call()
        return seen

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert arithmetic.convolutions_use_tf32() and not arithmetic.products_use_tf32()
    assert used("sm_80") == ["tf32", "native"]
    assert used("gfx942") == ["native", "native"]
