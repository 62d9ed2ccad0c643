"""The fast convolutions keep their speed on ordinary data, and are right on the rest."""

import pytest
import torch
from torch.nn.functional import conv1d, conv2d

from tests.pytorch.candidates.cases import Case, gradient_cases
from tests.pytorch.candidates.checks import FINITE_PATTERNS, checks_for
from uncliff.operators.problem import FUSED_ATTENTION
from uncliff.pytorch.candidates.convolution import fft
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.candidates.support.finite import is_finite
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu.convolution import winograd
from uncliff.pytorch.racing.operands import hard_operands


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def layer(input, weight, padding=0):
    sizes = {"stride": (1,), "padding": (padding,), "dilation": (1,), "output_padding": (0,)}
    options = {name: each * (input.dim() - 2) for name, each in sizes.items()}
    return Case(
        "convolution",
        (input, weight, None),
        {**options, "transposed": False, "groups": input.shape[1] // weight.shape[1]},
    )


def run(name, case):
    return all_candidates()[name].build(case.problem)(*case.operands)


@pytest.fixture
def without_stock(monkeypatch):
    monkeypatch.setattr(fft, "stock_kernel", None)


def test_fft_leaves_silence_silent_and_energy_positive(without_stock):
    energy, window = (
        torch.randn(3, 1, 12_000).square(),
        torch.hann_window(1001, periodic=False).view(1, 1, -1),
    )
    energy[1, :, 3000:] = 0
    ours, exact = (
        run("fft", layer(energy, window, 500)),
        conv1d(energy.double(), window.double(), padding=500),
    )
    assert torch.equal(ours == 0, exact == 0) and (exact == 0).sum() > 8000
    torch.testing.assert_close(ours, exact.float(), rtol=1e-5, atol=0)


def test_fft_counts_a_masks_pixels_exactly(without_stock):
    mask, box = torch.zeros(2, 1, 120, 120), torch.ones(1, 1, 25, 25)
    mask[:, :, 40:80, 30:70] = 1
    assert torch.equal(run("fft", layer(mask, box, 12)), conv2d(mask, box, padding=12))


@pytest.mark.parametrize("size", [1e3, 1e6, 1e30])
def test_fft_keeps_a_later_outlier_out_of_the_past(size):
    signal, weight = torch.randn(1, 4, 3000), torch.randn(4, 1, 200)
    before = run("fft", layer(signal, weight))
    signal[..., 2500] = size
    torch.testing.assert_close(
        run("fft", layer(signal, weight))[..., :2301], before[..., :2301], rtol=1e-5, atol=1e-4
    )


def test_fft_sums_directly_in_every_pass(monkeypatch, without_stock):
    monkeypatch.setattr(fft, "_LEAST_CERTAIN", 1e-3)
    for name in ("_convolve", "_correlate"):  # Spoils the results that the guard must not trust.
        transform = getattr(fft, name)
        monkeypatch.setattr(
            fft, name, lambda *given, f=transform: torch.nn.functional.hardshrink(f(*given), 0.1)
        )
    forward = layer(torch.randn(2, 4, 12, 15), torch.randn(6, 2, 5, 4), 2)
    for case in (forward, *gradient_cases(forward, torch.randn(2, 6, 12, 16))):
        result = run("fft", case)
        result = result[0] if isinstance(result, tuple) else result
        assert (case.exact[0].abs() < 0.1).any()
        torch.testing.assert_close(result, case.exact[0].float(), rtol=1e-4, atol=1e-4)


@pytest.fixture
def redone(monkeypatch):
    """Lists the batch sizes for which Winograd's kernel plans the direct one."""
    sizes, plan = [], winograd.plan_direct
    monkeypatch.setattr(
        winograd, "plan_direct", lambda each: (sizes.append(each.input.shape[0]), plan(each))[1]
    )
    return sizes


def test_winograd_keeps_rectified_inputs_and_redoes_only_a_hard_sample(redone):
    case = layer(torch.randn(4, 32, 13, 18).relu(), torch.randn(24, 32, 3, 3), 1)
    for each in (case, gradient_cases(case, torch.randn(4, 24, 13, 18))[0]):
        run("native-winograd", each)
    assert redone == []
    case.operands[0][2, 5, 6, 6] = 1e6
    checks_for(case, all_candidates()["native-winograd"].build(case.problem)).elements_are_right(
        case.operands, "an outlier"
    )
    assert redone == [1]


@pytest.mark.parametrize(
    "kept", [[[1, 1, 1], [1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 1, 0], [0, 0, 0]]], ids=["causal", "one-hot"]
)
def test_winograd_respects_a_masked_filter(kept):
    input = torch.rand(2, 16, 12, 12)
    input[:, :, :6] = 0
    case = layer(input, torch.rand(16, 16, 3, 3) * torch.tensor(kept), 1)
    assert torch.equal(run("native-winograd", case) == 0, case.exact[0] == 0)


@pytest.mark.parametrize("patterns", FINITE_PATTERNS, ids=lambda each: "+".join(p.__name__ for p in each))
def test_winograd_on_hard_inputs_with_ordinary_weights(patterns):
    """Hard weights alone would send every sample to the direct kernel."""

    forward = layer(torch.randn(5, 24, 14, 19), torch.randn(20, 24, 3, 3), 1)
    for case in (forward, gradient_cases(forward, torch.randn(5, 20, 14, 19))[0]):
        operands = (hard_operands(case.problem, case.operands, patterns)[0], *case.operands[1:])
        checks_for(case, all_candidates()["native-winograd"].build(case.problem)).elements_are_right(
            operands, ""
        )


@pytest.mark.skipif(not hasattr(torch.ops.aten, FUSED_ATTENTION), reason="this PyTorch has no such operator")
@pytest.mark.parametrize("name", ["native-attention", "attention-matmul"])
@pytest.mark.parametrize("later", [33, 70, 99])
def test_a_later_nan_reaches_no_more_of_causal_attention_than_in_stock(name, later):
    query, key, value = torch.randn(3, 1, 2, 100, 16)
    value[:, :, later] = torch.nan
    case = Case(
        FUSED_ATTENTION, (query, key, value, None), {"dropout_p": 0.0, "is_causal": True, "scale": None}
    )
    stock = stock_kernel(case.problem)(*case.operands)[0]
    assert torch.equal(run(name, case)[0].isnan(), stock.isnan())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_bad_value_is_found_wherever_it_lies(dtype):
    for count, bad in zip((1, 63, 129, 200_001), (torch.inf, -torch.inf, torch.nan, torch.inf), strict=True):
        around = torch.full((count + 2,), torch.nan, dtype=dtype)
        for place in (0, count // 2, count - 1):
            values = around[1:-1].fill_(-1.5)
            values[-1] = torch.finfo(dtype).max
            assert is_finite(values)
            values[place] = bad
            assert not is_finite(values)
