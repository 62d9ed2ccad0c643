import random
from functools import partial

import pytest
import torch

from tests.pytorch.kernels.cpu.problems import Case, check, convolution_cases, planar_cases
from tests.pytorch.kernels.cpu.test_accuracy import NON_FINITE, on_threads
from uncliff.operators.problem import WEIGHT_GRADIENT
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.convolution.planar import planar_kernel


def test_random_layers(instruction_set):
    for case in planar_cases(library.INSTRUCTION_SETS.index(instruction_set), layers=60):
        check(planar_kernel, case)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_other_thread_counts(threads):
    for case in planar_cases(10 + threads, layers=10):
        check(partial(on_threads, threads, planar_kernel), case)


def test_nan_and_infinity_reach_exactly_the_results_that_depend_on_them(instruction_set):
    rng = random.Random(0)
    for case in planar_cases(7, layers=20):
        spoiled = int(case.operator == WEIGHT_GRADIENT and not case.options["transposed"])
        tensors = list(case.tensors)
        values = tensors[spoiled] = tensors[spoiled].clone()
        values[tuple(map(rng.randrange, values.shape))] = rng.choice(NON_FINITE)
        check(planar_kernel, Case(case.operator, tuple(tensors), case.options))


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (11, 1), (8, 4), (16, 8)])
def test_a_wide_signal_has_a_forward_pass_and_an_input_gradient(instruction_set, taps, stride):
    layer = {"batch": 2, "channels": (70, 37), "groups": 1, "size": (301,), "layout": "contiguous"}
    *mappings, weights = convolution_cases(
        random.Random(0), kernel=(taps,), stride=(stride,), padding=(taps // 3,), **layer
    )
    for case in mappings:
        check(planar_kernel, case)
    assert planar_kernel(weights.problem) is None


def test_rows_with_gaps_between_them():
    forward, *_ = convolution_cases(
        random.Random(0),
        batch=2,
        channels=(3, 5),
        groups=1,
        size=(20, 40),
        kernel=(3, 3),
        layout="contiguous",
    )
    input, *rest = forward.tensors
    check(planar_kernel, Case(forward.operator, (input[:, :, ::2, 3:30], *rest), forward.options))


@pytest.mark.parametrize(
    "changes",
    [
        {"channels": (32, 32)},
        {"layout": "channels-last"},
        {"batch": 0},
        {"size": (9, 9, 9), "kernel": (3, 3, 3)},
        {"stride": (5, 5)},
    ],
)
def test_other_layers_are_declined(changes):
    layer = {"batch": 2, "channels": (3, 8), "size": (9, 9), "kernel": (3, 3), "layout": "contiguous"}
    for given, accepted in ((layer, True), (layer | changes, False)):
        cases = convolution_cases(random.Random(0), groups=1, dtype=torch.float16, **given)
        assert [planar_kernel(case.problem) is not None for case in cases] == [accepted] * 3
