"""The Triton convolution kernels against float64."""

from __future__ import annotations

import dataclasses
import math
import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import uncliff
from tests.pytorch.kernels.cpu.problems import Case, tensor
from tests.pytorch.kernels.triton.device import (
    CHIPS,
    DEVICE,
    GPU,
    LAYERS,
    QUIET,
    interpreter,
    on_device,
    strict_device,  # noqa: F401
)
from tests.pytorch.kernels.triton.layers import BRAIN, CHOSEN, FIRST, HALF, LAST, Chosen, random_layer
from uncliff.model.machine import Machine
from uncliff.operators.problem import CONVOLUTION, WEIGHT_GRADIENT
from uncliff.pytorch.devices import device_name, framework_build
from uncliff.pytorch.kernels.triton import (
    DEPTHWISE_NAMES,
    GEMM_NAMES,
    Chip,
    configurations,
    convolution_kernel,
    slabs,
)
from uncliff.pytorch.kernels.triton.convolution import TritonKernel
from uncliff.pytorch.kernels.triton.layer import Layer
from uncliff.pytorch.tensors import as_tuple, describe

pytestmark = QUIET


@pytest.fixture(autouse=True)
def no_layer_has_run(monkeypatch):
    monkeypatch.setattr(configurations, "fitted_widths", {})


def kernel_for(case, name, chip=CHIPS[0]):
    return convolution_kernel(replace(case.problem, device=DEVICE), name, chip)


def results_of(kernel, case, offset=0):
    results = as_tuple(kernel(*(on_device(each, offset) for each in case.tensors)))
    return [None if each is None else each.cpu() for each in results]


def assert_correct(kernel, case, offset=0):
    """Allows float32 rounding relative to the sum of magnitudes, then one rounding to the dtype."""
    where = f"{kernel.name} for {kernel.chip} on {case.problem}"
    expected = zip(case.in_float64(), case.in_float64(torch.abs), strict=True)
    for result, (exact, scale) in zip(results_of(kernel, case, offset), expected, strict=True):
        if exact is None:
            assert result is None, where
            continue
        assert (result.shape, result.dtype) == (exact.shape, case.tensors[0].dtype), where
        finite, limits = exact.isfinite(), torch.finfo(result.dtype)
        allowed = 1e-6 * scale + limits.eps * (exact.abs() + limits.tiny) / 2
        assert ((result - exact).abs() <= allowed)[finite].all(), where
        torch.testing.assert_close(result[~finite].double(), exact[~finite], equal_nan=True, msg=where)


@pytest.mark.parametrize("layer", CHOSEN.values(), ids=CHOSEN)
def test_chosen_layers(layer):
    for case in layer.cases():
        assert_correct(kernel_for(case, layer.configuration), case)


def with_operand(case, index, change):
    tensors = list(case.tensors)
    tensors[index] = change(tensors[index].clone())
    return Case(case.operator, tuple(tensors), case.options)


@pytest.mark.parametrize("outlier", [False, True], ids=["lifted", "widened"])
def test_float16_subnormals_survive_an_mi200(outlier, monkeypatch):
    def tiny(values):
        values *= 2.0**-19
        values[0, 0, 0] = 64 * outlier
        return values

    layer = CHOSEN["audio"]
    cases = [with_operand(case, 0, tiny) for case in layer.cases()]
    if not GPU:
        interpreter.flush_half_subnormals(monkeypatch)
        with pytest.raises(AssertionError):
            assert_correct(kernel_for(cases[1], layer.configuration, Chip("gfx942", 60)), cases[1])
    for case in cases:
        assert_correct(kernel_for(case, layer.configuration, GPU or Chip("gfx90a", 60)), case)


@pytest.mark.parametrize("name", ["audio", "mobile", "strips", "vocoder", "dilated", "long-row"])
def test_nan_and_infinity_reach_only_their_own_outputs(name):
    def poisoned(values):
        values[0, 0].view(-1)[0], values[1, 0].view(-1)[-1] = math.nan, -math.inf
        values[(1, 0, *(size // 2 for size in values.shape[2:]))] = math.inf
        return values

    layer = CHOSEN[name]
    for clean in layer.cases():
        case = with_operand(clean, 0, poisoned)
        kernel = kernel_for(case, layer.configuration)
        if case.operator != WEIGHT_GRADIENT:
            assert_correct(kernel, case)
            continue
        assert torch.equal(results_of(kernel, case)[0].isfinite().cpu(), untouched_by_poison(case, 0))


def untouched_by_poison(case, index):
    """Marks the results that have no term with a non-finite value of this operand."""
    marks = [each if each is None else torch.ones_like(each) for each in case.tensors]
    marks[index] = (~case.tensors[index].isfinite()).to(marks[index].dtype)
    if case.operator == CONVOLUTION and marks[2] is not None:
        marks[2].zero_()
    return dataclasses.replace(case, tensors=tuple(marks)).in_float64()[0] == 0


@pytest.mark.parametrize("name", ["mobile", "vocoder", "dilated"])
def test_an_infinite_weight_does_not_meet_the_padding(name):
    def poisoned(values):
        values[(0,) * values.dim()] = math.inf
        return values

    layer = CHOSEN[name]
    for clean, index in zip(layer.cases(), (1, 2), strict=False):
        case = with_operand(clean, index, poisoned)
        result, finite = (
            results_of(kernel_for(case, layer.configuration), case)[0].cpu(),
            untouched_by_poison(case, index),
        )
        assert torch.equal(result.isfinite(), finite)
        torch.testing.assert_close(
            result[finite].double(), clean.in_float64()[0][finite], rtol=0.02, atol=0.1
        )


@pytest.mark.parametrize("name", ["mobile", "resnet-down"])
def test_a_second_call_repeats_the_first_and_may_be_unaligned(name):
    layer = CHOSEN[name]
    case = layer.cases()[2]
    kernel = kernel_for(case, layer.configuration)
    assert torch.equal(results_of(kernel, case)[0], results_of(kernel, case)[0])
    assert_correct(kernel, case, offset=1)


def test_a_plan_trains_a_model_on_the_kernels(plan_for, monkeypatch):
    torch.manual_seed(0)
    layers = (
        nn.Conv1d(1, 8, 5, stride=2),
        nn.Tanh(),
        nn.Conv1d(8, 8, 3, groups=8),
        nn.ConvTranspose1d(8, 2, 4, 2),
    )
    model, sound = nn.Sequential(*layers).to(DEVICE), torch.randn(2, 1, 30, device=DEVICE)

    def step():
        output = model(sound)
        return output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))

    served, call = [], TritonKernel.__call__
    monkeypatch.setattr(
        TritonKernel, "__call__", lambda self, *rest: (call(self, *rest), served.append(self.name))[0]
    )
    monkeypatch.setattr("uncliff.pytorch.kernels.triton.chip_of", lambda device: CHIPS[0])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    machine = Machine(framework_build(), {sound.device.type: device_name(DEVICE)})
    with uncliff.apply(plan_for(step, "triton-depthwise-row2", "triton-gemm-64x64", machine=machine)):
        planned = step()
    assert Counter(served) == {"depthwise-row2": 3, "gemm-64x64": 5}
    torch.testing.assert_close(planned, step(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("depthwise", [True, False], ids=["depthwise", "gemm"])
@pytest.mark.parametrize("seed", range(LAYERS))
def test_random_layers(seed, depthwise):
    """Odd sizes, sizes of one, and sliced, permuted and expanded operands, into any layout of result."""
    rng = random.Random(seed)
    for case in random_layer(seed, depthwise=depthwise):
        chip = rng.choice(CHIPS)
        kernels = [kernel_for(case, name, chip) for name in (DEPTHWISE_NAMES if depthwise else GEMM_NAMES)]
        kernel = rng.choice([each for each in kernels if each])
        layout = rng.choice(("contiguous", "channels-last", "permuted"))
        wanted = describe(tensor(rng, kernel.result.shape, case.tensors[0].dtype, layout))
        kernel = kernel.with_outputs((wanted,))
        assert kernel.result == wanted
        assert_correct(kernel, case, offset=rng.choice((0, 0, 1)))


def cut_into_slabs(patch, case, count):
    """Makes the layer too large for one launch, by about this factor."""
    whole, fits = kernel_for(case, "gemm-64x64").layer, Layer.fits_32_bits
    largest = max(side.positions * side.channels for side in (whole.source, whole.target))
    patch.setattr(slabs, "SLAB_BYTES", largest * case.tensors[0].element_size() // count)
    patch.setattr(Layer, "fits_32_bits", lambda self: self != whole and fits(self))


@pytest.mark.parametrize("name", ["causal-video", "mobile", "vocoder"])
def test_a_large_layer_runs_in_slabs(name, monkeypatch):
    layer = CHOSEN.get(name) or Chosen("gemm-64x64", BRAIN, FIRST, (3, 4), 1, (5, 12, 4), (3, 3, 3))
    for case in layer._replace(batch=1 + (name == "vocoder")).cases():
        with monkeypatch.context() as patch:
            cut_into_slabs(patch, case, 3 if name == "vocoder" else 1.4)
            kernel = kernel_for(case, layer.configuration)
            assert kernel.routine.__module__ == slabs.__name__
            assert_correct(kernel, case)


def test_rdna_stores_whole_vectors_of_a_groups_channels():
    layer = Chosen("gemm-64x64", HALF, LAST, (48, 16), 2, (3, 5), (1, 3), padding=1, stride=2, batch=1)
    for case in layer.cases()[:2]:
        assert_correct(kernel_for(case, layer.configuration, GPU or Chip("gfx1100", 60)), case)


def test_a_second_width_runs_on_the_kernel_for_any_width():
    layer = Chosen("depthwise-row8", HALF, FIRST, (2, 2), 2, (7,), (3,), padding=1, batch=1)
    for width in (7, 16):
        for case in layer._replace(size=(width,)).cases():
            assert_correct(kernel_for(case, layer.configuration), case)
    assert len(configurations.fitted_widths) == 3


def test_tf32_rounds_to_nearest_and_keeps_nan(monkeypatch):
    def positive(values):
        values.abs_()
        values[0, 0, 0] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # CUDA's own NaN.
        return values

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    if not GPU:
        interpreter.cut_to_tf32(monkeypatch)
    layer = CHOSEN["audio"]._replace(dtype=torch.float32)
    case = with_operand(with_operand(layer.cases()[0], 0, positive), 1, torch.abs)
    (result,) = results_of(kernel_for(case, layer.configuration, GPU or Chip("sm_90", 60)), case)
    (exact,) = case.in_float64()
    assert torch.equal(result.isnan(), exact.isnan())
    assert abs((result / exact).nanmean() - 1) < 5e-5  # Cutting would give 7e-4.
