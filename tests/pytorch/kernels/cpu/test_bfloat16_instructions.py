"""Linear layers on AVX512-BF16 and AMX, or on the portable build's imitation of them."""

from __future__ import annotations

import random
from functools import partial

import pytest
import torch

from tests.pytorch.kernels.cpu.problems import Case, bfloat16_layers, check
from tests.pytorch.kernels.cpu.test_accuracy import NON_FINITE, on_threads
from uncliff.pytorch.kernels.cpu.matrix_product import Arithmetic, matmul_kernel


@pytest.fixture(params=[Arithmetic.BY_BFLOAT16_DOTS, Arithmetic.BY_TILES])
def build(request, instruction_set):
    builder = partial(matmul_kernel, arithmetic=request.param)
    if instruction_set != "portable" and builder(next(bfloat16_layers(0, 1)).problem) is None:
        pytest.skip(f"{instruction_set} has no {request.param.name} on this processor")
    return builder


def test_random_layers(build):
    for index, case in enumerate(bfloat16_layers(0, 40)):
        check(partial(on_threads, 1 + index % 3, build), case)


def test_nan_and_infinity_reach_exactly_the_results_that_depend_on_them(build):
    rng = random.Random(0)
    for case in bfloat16_layers(1, 12):
        spoiled = rng.choice(case.tensors[-2:])
        spoiled[(*map(rng.randrange, spoiled.shape[:-1]), -1)] = rng.choice(NON_FINITE)
        check(build, case)


def test_float32_is_never_rounded_and_other_layouts_are_declined(build):
    input, weight = torch.randn(20, 64), torch.randn(48, 64)
    assert build(Case("mm", (input.bfloat16(), weight.bfloat16().T), {}).problem)
    for factors in (
        (input, weight.T),
        (input.half(), weight.half().T),
        (input.bfloat16(), weight.T.contiguous().bfloat16()),
    ):
        assert build(Case("mm", factors, {}).problem) is None
