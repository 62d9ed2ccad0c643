import pytest
import torch

from tests.pytorch.kernels.cpu.problems import Case, attention_cases, check_beside_stock
from tests.pytorch.kernels.cpu.test_accuracy import on_threads
from uncliff.operators.problem import FUSED_ATTENTION
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.attention import attention_kernel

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


def test_a_nan_behind_a_causal_mask_is_left_to_stock(instruction_set):
    case = attention(is_causal=True)
    case.tensors[2][1, 0, 19, 3] = torch.nan
    stock = torch.nn.functional.scaled_dot_product_attention(*case.tensors[:3], is_causal=True)
    torch.testing.assert_close(attention_kernel(case.problem)(*case.tensors)[0], stock, equal_nan=True)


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
