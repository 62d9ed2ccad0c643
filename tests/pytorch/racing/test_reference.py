from __future__ import annotations

import math

import pytest
import torch
from msgspec.structs import replace

from tests.pytorch.candidates.cases import Case, Draw, generated_cases
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.racing import reference
from uncliff.pytorch.racing.reference import Reference


def _product(dtype: torch.dtype = torch.float32) -> Case:
    draw = Draw(0)
    draw.dtype = dtype
    return Case("mm", (draw.dense((100, 70)), draw.dense((70, 90))), {})


@pytest.mark.parametrize("chunk_elements", [512, 1 << 20])
def test_samples_match_the_whole_float64_answer(monkeypatch: pytest.MonkeyPatch, chunk_elements: int) -> None:
    monkeypatch.setattr(reference.sliced, "SAMPLED_ELEMENTS", 0)
    monkeypatch.setattr(reference.sampling, "CHUNK_ELEMENTS", chunk_elements)
    for case in generated_cases():
        measure = Reference(case.problem, case.operands)
        assert measure.error(case.exact) < 1e-9, case.problem
        if case.exact[0] is not None and case.exact[0].numel():
            assert measure.error((case.exact[0] * 1.5 + 1, *case.exact[1:])) > 0.1, case.problem


def test_a_huge_image_on_a_gpu_is_checked_at_its_far_corner(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(reference.convolution, "MOST_POSITIONS", 16)
    cut = 0
    for case in generated_cases():
        if case.problem.operator in (CONVOLUTION, INPUT_GRADIENT) and case.exact[0].numel():
            measure = Reference(replace(case.problem, device="cuda:0"), case.operands)
            assert measure.error(case.exact) < 1e-9 and measure.samples[0].values.numel(), case.problem
            cut += measure.samples[0].values.shape[2:] != case.exact[0].shape[2:]
    assert cut >= 10


def test_group_norm_on_a_large_image_is_checked_on_one_group(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(reference.sliced, "_MOST_RESULTS", 1)
    input, gradient, weight = torch.randn(3, 6, 5, 4), torch.randn(3, 6, 5, 4), torch.randn(6)
    sizes = {"N": 3, "C": 6, "HxW": 20, "group": 2}
    forward = Case("native_group_norm", (input, weight, None), sizes | {"eps": 1e-5})
    saved = (each.float() for each in forward.exact[1:])
    options = sizes | {"output_mask": (True, True, False)}
    for case in (forward, Case("native_group_norm_backward", (gradient, input, *saved, weight), options)):
        measure = Reference(case.problem, case.operands)
        assert reference.has_reference(case.problem) and measure.samples[0].values.numel() == 60
        assert measure.error(case.exact) < 1e-9
        assert measure.error((case.exact[0], case.exact[1] + 1, case.exact[2])) > 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_stock_is_near_the_rounding_error(dtype: torch.dtype) -> None:
    case = _product(dtype)
    measure = Reference(case.problem, case.operands)
    assert torch.finfo(dtype).eps / 8 < measure.rounding_error < torch.finfo(dtype).eps / 2
    error = measure.error(stock_kernel(case.problem)(*case.operands))
    assert measure.rounding_error <= error < 20 * measure.rounding_error


@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e3])
def test_a_wrong_edge_is_always_seen(corner: tuple[int, int], value: float) -> None:
    case = _product()
    result = stock_kernel(case.problem)(*case.operands)
    result[corner] = value
    assert Reference(case.problem, case.operands).error(result) > 1


def test_a_result_of_the_wrong_form_is_infinitely_wrong() -> None:
    case = _product()
    measure, result = Reference(case.problem, case.operands), case.exact[0]
    assert result is not None
    for wrong in (result.mT, result[:-1], None, (result, result)):
        assert measure.error(wrong) == math.inf


def test_nan_agrees_only_beside_finite_values_that_agree() -> None:
    left, right = _product().operands
    assert left is not None and right is not None
    left[0, 0] = math.nan
    case = Case("mm", (left, right), {})
    measure = Reference(case.problem, case.operands)
    assert measure.error(left @ right) < 1e-6
    assert measure.error((left @ right).nan_to_num()) == math.inf
    left[:, 0] = math.nan
    assert Reference(case.problem, case.operands).error(left @ right) == math.inf


def test_overflow_of_the_dtype_is_not_an_error() -> None:
    left = torch.tensor([[300.0], [1.0]], dtype=torch.float16)
    case = Case("mm", (left, left.mT), {})
    assert Reference(case.problem, case.operands).error((left.float() @ left.float().mT).half()) == 0


def test_a_layer_too_large_for_memory_is_sampled() -> None:
    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(()).expand(shape)

    options = {"stride": (1,), "padding": (0,), "dilation": (1,), "output_padding": (0,)}
    operands = (ones(100_000, 64, 1002), ones(50_000, 64, 3), None)
    case = Case("convolution", operands, {**options, "transposed": False, "groups": 1})
    assert (
        Reference(case.problem, case.operands).error(torch.tensor(192.0).expand(100_000, 50_000, 1000)) == 0
    )


def test_leaves_the_global_random_state_alone() -> None:
    cases = generated_cases()[::40]
    state = torch.get_rng_state()
    for case in cases:
        Reference(case.problem, case.operands)
    assert torch.equal(torch.get_rng_state(), state)
