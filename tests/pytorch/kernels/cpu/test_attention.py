import math
import random

import pytest
import torch

from tests.pytorch.kernels.cpu.problems import Case, attention_cases, check_beside_stock
from tests.pytorch.kernels.cpu.test_accuracy import on_threads
from uncliff.operators.problem import FUSED_ATTENTION
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.attention import attention_kernel
from uncliff.pytorch.kernels.cpu.fused.attention import Options, attend

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="stock cannot share key heads")


def attention(mask=None, **options):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(2, 2, length, 8, generator=generator) for length in (20, 110, 110)]
    return Case(
        FUSED_ATTENTION, (*tensors, mask), {"dropout_p": 0.0, "is_causal": False, "scale": None} | options
    )


def test_random_problems(instruction_set):
    for case in attention_cases(library.INSTRUCTION_SETS.index(instruction_set), 50):
        check_beside_stock(attention_kernel, case)


@pytest.mark.parametrize("threads", [1, 5])
def test_other_thread_counts(threads):
    for case in attention_cases(10 + threads, 10):
        check_beside_stock(lambda problem: on_threads(threads, attention_kernel, problem), case)


def test_a_row_masked_by_the_least_finite_value_is_an_even_mix(instruction_set):
    case = attention(torch.full((20, 110), torch.finfo(torch.float32).min))
    mixed, _ = attention_kernel(case.problem)(*case.tensors)
    torch.testing.assert_close(mixed, case.tensors[2].mean(2, keepdim=True).expand_as(mixed))


def test_large_scores_do_not_overflow(instruction_set):
    check_beside_stock(attention_kernel, attention(scale=100.0))


@pytest.mark.parametrize("key", [0, 109])
def test_a_nan_in_a_key_spoils_its_own_head_alone(instruction_set, key):
    case = attention()
    case.tensors[1][1, 0, key, 3] = torch.nan
    spoiled = attention_kernel(case.problem)(*case.tensors)[0].isnan()
    assert spoiled[1, 0].all() and spoiled.sum() == spoiled[1, 0].numel()


@pytest.mark.parametrize(("keys", "width"), [(1 << 20, 1), (1, 1 << 20), (1 << 15, 128)])
def test_heads_that_need_a_large_workspace_are_declined(keys, width):
    head = torch.empty(1, 1, keys, width, device="meta")
    assert attention_kernel(Case(FUSED_ATTENTION, (head, head, head, None), {}).problem) is None


def test_dropout_and_masks_that_do_not_fit_are_declined():
    for case in (
        attention(dropout_p=0.1),
        attention(torch.ones(20, 100)),
        attention(torch.ones(3, 1, 1, 110)),
    ):
        assert attention_kernel(case.problem) is None


def spelled_out(query, key, value, addend, flags, options):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * options.scale
    if options.adds_to_fill:
        scores = scores.masked_fill(flags == options.hiding_flag, options.fill) + addend
    else:
        scores = (scores + addend).masked_fill(flags == options.hiding_flag, options.fill)
    return scores.softmax(-1) @ value


def test_random_masks_in_both_passes(instruction_set):
    """Windows and padding leave whole blocks of keys to skip, and some queries with nothing to see."""
    choose = random.Random(0).choice
    torch.manual_seed(0)
    for _ in range(60):
        queries, keys, width = choose([1, 2, 4, 5, 17, 70]), choose([1, 9, 97, 200]), choose([3, 8, 40, 72])
        tensors = [torch.randn(2, *each, width) for each in ((4, queries), (2, keys), (2, keys))]
        lead = torch.arange(keys) - torch.arange(queries)[:, None] * choose([0, 1, 3])
        hidden = (lead > choose([0, 50])) | (
            lead < torch.tensor([choose([-999, -9, 2]), -30]).view(2, 1, 1, 1)
        )
        addend = choose([torch.zeros(1), torch.randn(4, 1, keys), torch.finfo().min * (lead.flip(1) < 1)])
        fill, hiding_flag = choose([-math.inf, -1e9, -3.0]), choose([False, True])
        options = Options(0.2, False, True, hiding_flag, choose([False, True]), fill)
        flags = (hidden == hiding_flag).mT.contiguous().mT if choose([False, True]) else hidden == hiding_flag
        leaves, gradient = [each.requires_grad_() for each in tensors], torch.randn_like(tensors[0])
        results = (
            attend(*leaves, options, (0, 2, 1, 3), addend, flags),
            spelled_out(*leaves, addend, flags, options),
        )
        found, expected = ((each, *torch.autograd.grad(each, leaves, gradient)) for each in results)
        torch.testing.assert_close(found[0], expected[0], equal_nan=True, atol=1e-5, rtol=1e-4)
        if not expected[0].isnan().any():
            torch.testing.assert_close(found[1:], expected[1:], atol=1e-4, rtol=1e-4)
