"""Every kernel against float64."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial

import pytest
import torch

from tests.pytorch.kernels.cpu import problems
from tests.pytorch.kernels.cpu.problems import Case, any_native_kernel, check
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT, Problem
from uncliff.pytorch.kernels.cpu import contraction, library
from uncliff.pytorch.kernels.cpu.convolution import dense
from uncliff.pytorch.kernels.cpu.convolution.dense import dense_convolution_kernel
from uncliff.pytorch.kernels.cpu.convolution.depthwise import grouped_kernel
from uncliff.pytorch.kernels.cpu.matrix_product import matmul_kernel
from uncliff.pytorch.tensors import Kernel

NON_FINITE = (float("nan"), float("inf"), -float("inf"))


def test_random_problems(instruction_set: str) -> None:
    for case in problems.mixed_cases(library.INSTRUCTION_SETS.index(instruction_set), layers=40):
        check(any_native_kernel, case)


def test_large_problems(instruction_set: str) -> None:
    for case in problems.large_cases(0):
        check(any_native_kernel, case)


def test_narrow_groups(instruction_set: str) -> None:
    for case in problems.grouped_cases(library.INSTRUCTION_SETS.index(instruction_set), layers=20):
        check(grouped_kernel, case)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_other_thread_counts(threads: int) -> None:
    for case in problems.large_cases(threads):
        check(partial(on_threads, threads, any_native_kernel), case)
    for case in problems.winograd_cases(threads, layers=3):
        check(partial(on_threads, threads, problems.any_winograd_kernel), case, mixes=True)


def on_threads(threads: int, build: Callable[[Problem], Kernel], problem: Problem) -> Kernel:
    """The reference keeps the default count, since more threads than cores make it crawl."""
    default = torch.get_num_threads()

    def kernel(*tensors: torch.Tensor | None) -> object:
        torch.set_num_threads(threads)
        result = build(problem)(*tensors)
        torch.set_num_threads(default)
        return result

    return kernel


def test_schedules_that_the_estimate_would_not_pick(monkeypatch: pytest.MonkeyPatch) -> None:
    rng, schedules = random.Random(0), contraction._arrangements
    monkeypatch.setattr(contraction, "_arrangements", lambda each: [rng.choice(list(schedules(each)))])
    for case in (*problems.random_convolutions(5, 40, depthwise=False), *problems.random_products(5, 200)):
        check(any_native_kernel, case)


def test_a_source_staged_in_pieces(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(dense, "MAX_STAGED_BYTES", 20_000)
    for case in problems.random_convolutions(6, 30, depthwise=False):
        check(dense_convolution_kernel, case)


def test_nan_and_infinity_reach_exactly_the_results_that_depend_on_them(instruction_set: str) -> None:
    rng = random.Random(7)
    for case in problems.mixed_cases(7, layers=12):
        # The other factor of a convolution meets the padding, where 0 x infinity has no one answer.
        spoiled = {CONVOLUTION: 0, INPUT_GRADIENT: 0}.get(case.operator, -1)
        if "transposed" in case.options and spoiled:
            spoiled = 0 if case.options["transposed"] else 1
        tensors = list(case.tensors)
        values = tensors[spoiled] = tensors[spoiled].clone()
        if values.numel():
            values[tuple(map(rng.randrange, values.shape))] = rng.choice(NON_FINITE)
        check(any_native_kernel, Case(case.operator, tuple(tensors), case.options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_is_read_and_rounded_as_pytorch_does(
    instruction_set: str, dtype: torch.dtype
) -> None:
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    scales = torch.tensor([[1.0], [1.5], [0.3]], dtype=dtype)
    case = Case("mm", (scales, values), {})
    result = matmul_kernel(case.problem)(*case.tensors)
    torch.testing.assert_close(
        result, (scales.float() * values.float()).to(dtype), rtol=0, atol=0, equal_nan=True
    )


def test_offsets_past_two_to_the_31() -> None:
    """Only the rows that are written take up memory."""
    stride = 2**30 + 64
    try:
        memory = torch.empty(2 * stride + 4096, dtype=torch.float16)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GB of address space")
    input = memory.as_strided((3, 16, 20), (stride, 20, 1)).normal_()
    options = {"stride": (1,), "padding": (0,), "dilation": (1,), "output_padding": (0,), "transposed": False}
    for groups, taps in ((16, 3), (1, 3), (1, 1)):
        weight = torch.randn(16, 16 // groups, taps).half()
        check(any_native_kernel, Case(CONVOLUTION, (input, weight, None), {**options, "groups": groups}))
    check(any_native_kernel, Case("mm", (torch.randn(40, 3).half(), input[:, 0]), {}))
    check(any_native_kernel, Case("mm", (torch.randn(2, 20).half(), input[:, 0].T), {}))
