from __future__ import annotations

import random

import pytest
import torch

from tests.pytorch.kernels.cpu import problems
from tests.pytorch.kernels.cpu.problems import Case, check
from uncliff.operators.problem import WEIGHT_GRADIENT
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.convolution.dense import plan_direct
from uncliff.pytorch.kernels.cpu.convolution.layer import (
    Compute,
    PassTensors,
    convolution_kernel,
    launch_or_redo,
)
from uncliff.pytorch.kernels.cpu.convolution.winograd import winograd_kernel
from uncliff.pytorch.kernels.cpu.epilogue import CONVOLUTION_TENSORS
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.racing.operands import hard_operands
from uncliff.pytorch.tensors import as_tuple
from uncliff.race import hard_data


def layer_passes(channels: int, size: int) -> list[Case]:
    return problems.convolution_cases(
        random.Random(0),
        batch=2,
        channels=(channels, channels),
        groups=1,
        size=(size, size),
        kernel=(3, 3),
        padding=(1, 1),
        layout="contiguous",
    )


def test_random_problems(instruction_set: str) -> None:
    for case in problems.winograd_cases(library.INSTRUCTION_SETS.index(instruction_set), layers=10):
        check(problems.any_winograd_kernel, case, mixes=True)


def test_the_error_is_a_few_roundings_of_float32() -> None:
    for case in layer_passes(channels=128, size=14):
        result, exact = (
            as_tuple(problems.any_winograd_kernel(case.problem)(*case.tensors))[0],
            case.in_float64()[0],
        )
        assert (result - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_value_does_not_spread_to_its_patch(value: float) -> None:
    for case in layer_passes(channels=16, size=9):
        case.tensors[1 if case.operator == WEIGHT_GRADIENT else 0][1, 2, 4, 4] = value
        check(problems.any_winograd_kernel, case, mixes=True)
        case.tensors[1 if case.operator == WEIGHT_GRADIENT else 0][1, 2, 4, 4] = 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [9, 46])
def test_a_half_weight_gradient_keeps_each_error_small_beside_its_own_terms(dtype, layout, size) -> None:
    (case,) = (each for each in layer_passes(channels=20, size=size) if each.operator == WEIGHT_GRADIENT)
    gradient, image, weight = (each.clone() for each in case.tensors)
    image[:, 3, 1:] = 0  # The filter's last row never meets this channel.
    image[:, 5, 4, 4], gradient[:, 7] = 2.0**12, 0
    gradient[:, 7, 6, 6] = 1  # No tap reaches from here to the large value.
    tensors = tuple(each.to(dtype, memory_format=layout) for each in (gradient / 4, image, weight))
    hard = Case(WEIGHT_GRADIENT, tensors, case.options)
    error = winograd_kernel(hard.problem)(*tensors)[0] - hard.in_float64()[0]
    assert (error.abs() <= torch.finfo(dtype).eps * hard.in_float64(torch.abs)[0]).all()


def test_random_signals(instruction_set: str) -> None:
    for case in problems.signal_cases(library.INSTRUCTION_SETS.index(instruction_set), layers=30):
        check(winograd_kernel, case, mixes=True)


@pytest.mark.parametrize(
    ("taps", "length", "kernel"), [(7, 500, "winograd_signal"), (7, 90, "planar"), (5, 500, "planar")]
)
def test_a_native_program_gets_the_kernel_that_suits_its_length(taps: int, length: int, kernel: str) -> None:
    layer = {"batch": 1, "channels": (16, 16), "groups": 1, "size": (length,), "layout": "contiguous"}
    case = problems.convolution_cases(random.Random(0), kernel=(taps,), **layer)[0]

    def result_of(name: str) -> torch.Tensor:
        def plan(each: PassTensors) -> Compute:
            return launch_or_redo(launcher(name, each.encode(), CONVOLUTION_TENSORS), each, plan_direct)

        return convolution_kernel(case.problem, plan)(*case.tensors)

    assert torch.equal(result_of("signal"), result_of(kernel))


def signal_passes(taps: int, dilation: int) -> list[Case]:
    layer = {"batch": 1, "channels": (16, 16), "groups": 1, "size": (2001,), "layout": "contiguous"}
    geometry = {"kernel": (taps,), "dilation": (dilation,), "padding": (taps // 2 * dilation,)}
    return problems.convolution_cases(random.Random(0), **layer, **geometry)[:2]


some_signals = pytest.mark.parametrize(("taps", "dilation"), [(7, 1), (11, 3), (21, 2)])


@some_signals
def test_the_guard_passes_an_ordinary_signal_to_its_ends(taps: int, dilation: int) -> None:
    for case in signal_passes(taps, dilation):
        case.tensors[0].relu_()
        result, exact = winograd_kernel(case.problem)(*case.tensors), case.in_float64()[0]
        assert (result - exact).norm() < 1e-6 * exact.norm()
        # A NaN has its tile computed directly, and so with other roundings.
        for spoiled, compared in ((200, slice(0, 100)), (-1, slice(-70, -50))):
            source = case.tensors[0].clone()
            source[..., spoiled] = torch.nan
            direct = winograd_kernel(case.problem)(source, *case.tensors[1:])[..., compared]
            assert direct.isfinite().all()
            assert (result[..., compared] != direct).float().mean() > 0.5


@some_signals
@pytest.mark.parametrize("pattern", ["outliers", "runs_of_zeros", "wide_range", "masks", "one_hot_rows"])
@pytest.mark.parametrize("in_weights", [False, True])
def test_a_signal_keeps_each_error_small_beside_its_own_terms(
    taps: int, dilation: int, pattern: str, in_weights: bool
) -> None:
    for case in signal_passes(taps, dilation):
        tensors, index = list(case.tensors), in_weights and (1 if case.operator == "convolution" else 2)
        tensors[index] = hard_operands(case.problem, case.tensors, [getattr(hard_data, pattern)])[index]
        hard = Case(case.operator, tuple(tensors), case.options)
        error = winograd_kernel(case.problem)(*tensors) - hard.in_float64()[0]
        assert (error.abs() <= 1e-5 * hard.in_float64(torch.abs)[0]).all()


@some_signals
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_value_does_not_spread_along_a_signal(taps: int, dilation: int, value: float) -> None:
    for case in signal_passes(taps, dilation):
        case.tensors[0][0, 3, 1::483] = value
        check(winograd_kernel, case, mixes=True)
        case.tensors[0].nan_to_num_(0, 0)
