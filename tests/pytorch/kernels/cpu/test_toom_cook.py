from __future__ import annotations

import random

import pytest
import torch

from tests.pytorch.kernels.cpu import problems
from tests.pytorch.kernels.cpu.problems import Case, check
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.convolution import toom_cook
from uncliff.pytorch.kernels.cpu.convolution.toom_cook import toom_cook_kernel
from uncliff.pytorch.racing.operands import hard_operands
from uncliff.pytorch.tensors import as_tuple, dtype_name
from uncliff.race import hard_data

both_block_sizes = pytest.mark.parametrize("length", [101, 701])


def layer_passes(dtype=torch.float16, length=301, channels=(48, 32), taps=3, stride=2) -> list[Case]:
    layer = {"batch": 2, "channels": channels, "groups": 1, "size": (length,), "layout": "contiguous"}
    return problems.convolution_cases(
        random.Random(0), kernel=(taps,), stride=(stride,), padding=(1,), dtype=dtype, **layer
    )


@pytest.fixture
def never_gives_up(monkeypatch) -> None:
    monkeypatch.setattr(toom_cook, "plan_direct", lambda each: pytest.fail("the direct method was needed"))


def test_random_layers(instruction_set, never_gives_up) -> None:
    for case in problems.paired_tap_cases(library.INSTRUCTION_SETS.index(instruction_set), layers=25):
        check(toom_cook_kernel, case, mixes=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_signal_of_several_chunks(never_gives_up, threads) -> None:
    torch.set_num_threads(threads)
    for case in layer_passes(length=18001, channels=(16, 16), taps=7, stride=1):
        check(toom_cook_kernel, case, mixes=True)


def test_a_masked_stretch_gives_exact_zeros(never_gives_up) -> None:
    for case in layer_passes(length=802):
        case.tensors[0][..., 101:170] = 0
        assert_within_own_terms(case)


@both_block_sizes
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_value_reaches_what_it_does_on_stock(value, length) -> None:
    for case in layer_passes(length=length):
        case.tensors[0][1, 3, 41] = value
        check(toom_cook_kernel, case, mixes=True)
        case.tensors[0][1, 3, 41] = 0


def test_a_result_that_cancels_is_summed_again(never_gives_up) -> None:
    """A huge input meets a zero tap, so that the paired products are huge and the result is not."""
    forward, of_input, of_weight = layer_passes(torch.bfloat16)
    (gradient, input, weight), huge = of_input.tensors, 2.0**30
    input[1, 5, 21], weight[7, 5, 2] = huge, 0
    gradient[0, 9, 30], weight[9, 11, 2] = huge, 0
    gradient[1, 4, 11] = 0
    for case in (forward, of_input, of_weight):
        assert_within_own_terms(case)


def assert_within_own_terms(case: Case) -> None:
    result = as_tuple(toom_cook_kernel(case.problem)(*case.tensors))[0]
    exact, terms = case.in_float64()[0].numpy(), case.in_float64(torch.abs)[0].numpy()
    assert hard_data.within_bound(result.double().numpy(), exact, terms, dtype_name(result.dtype))


@both_block_sizes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (3, 1)])
def test_each_error_is_small_beside_its_own_terms(dtype, taps, stride, length) -> None:
    for case in layer_passes(dtype, length, taps=taps, stride=stride):
        for patterns in hard_data.FINITE_ROUNDS.values():
            tensors = hard_operands(case.problem, case.tensors, patterns)
            assert_within_own_terms(Case(case.operator, tensors, case.options))


def test_layers_that_it_declines() -> None:
    for cases in (layer_passes(torch.float32), layer_passes(taps=2), layer_passes(channels=(24, 32))):
        assert not any(toom_cook_kernel(case.problem) for case in cases)
