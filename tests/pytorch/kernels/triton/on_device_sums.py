"""The Triton kernels of normalisation, scatters and interpolation, against stock in float64."""

from __future__ import annotations

import math
import random

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import uncliff
from benchmarks.triton_sums import passes_of
from tests.pytorch.kernels.triton.device import CHIPS, DEVICE, GPU, LAYERS, QUIET, on_device
from tests.pytorch.kernels.triton.device import strict_device as strict_device
from uncliff.model.machine import Machine
from uncliff.model.profile import OperatorProfile
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.triton_sums import CANDIDATES
from uncliff.pytorch.devices import device_name, framework_build
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton.launch import Launch
from uncliff.pytorch.racing.checks import Checks
from uncliff.pytorch.racing.operands import make_operands
from uncliff.pytorch.tensors import as_tuple, describe

pytestmark = QUIET
aten = torch.ops.aten
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SEEDS = range(LAYERS)
ALL = [True] * 3


@pytest.fixture
def run(monkeypatch):
    """Calls an operator's Triton kernel on copies. Gives the results, and the operands as it left them."""

    def run(name, *arguments, chip=CHIPS[0], offset=0, **keywords):
        monkeypatch.setattr(kernels, "chip_of", lambda device: chip)
        schema = schema_of(name)
        operands = [on_device(each, offset) for each in schema.operands(arguments, keywords)]
        problem = Problem(name, DEVICE, tuple(map(describe, operands)), schema.options(arguments, keywords))
        (candidate,) = (each for each in CANDIDATES if each.serves(name))
        results = as_tuple(candidate.build(problem)(*operands))
        return [[each if each is None else each.cpu() for each in group] for group in (results, operands)]

    return run


def wide(value):
    if isinstance(value, list):
        return list(map(wide, value))
    is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(torch.float64, copy=True, memory_format=torch.contiguous_format) if is_real else value


def assert_close(result, exact, dtype, terms=None):
    """Allows float32 rounding relative to the terms, which are the largest result by default, and one rounding."""
    assert (result.shape, result.dtype) == (exact.shape, dtype)
    limits, terms = torch.finfo(dtype), exact.abs().max() + 1 if terms is None else terms
    allowed = 2e-6 * terms + limits.eps * (exact.abs() + limits.tiny) / 2
    assert ((result - exact).abs() <= allowed).all(), float(((result - exact).abs() / allowed).max())


def drawn(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    return rng, DTYPES[seed % 3], {"chip": rng.choice(CHIPS), "offset": rng.choice((0, 0, 1))}


def image(shape, dtype, channels_last=False):
    values = (2 * torch.randn(shape) + 1).to(dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values


def image_shape(rng, channels):
    return rng.choice((1, 2, 3)), channels, *rng.choice(((5,), (8, 33), (7, 7), (3, 4, 5), (301,)))


@pytest.mark.parametrize("seed", SEEDS)
def test_batch_norm(seed, run):
    rng, dtype, where = drawn(seed)
    channels = rng.choice((1, 3, 17, 72))
    shape = (37, channels) if seed == 3 else image_shape(rng, min(channels, 17))
    input, gradient = (image(shape, dtype, seed % 2 == 1 or rng.random() < 0.2) for _ in range(2))
    kept = rng.choice((dtype, torch.float32))
    weight, bias, *running = ((torch.rand(shape[1]) + 0.5).to(kept) for _ in range(4))
    if seed % 4 == 2:
        weight, bias, running = None, None, [None, None]
    moved = wide(running)
    exact = aten.native_batch_norm(*wide([input, weight, bias]), *moved, True, 0.3, 1e-3)
    results, left = run("native_batch_norm", input, weight, bias, *running, True, 0.3, 1e-3, **where)
    assert results[0].stride() == input.stride()
    for result, wanted, each in zip(results, exact, (dtype, torch.float32, torch.float32), strict=True):
        assert_close(result, wanted, each)
    for result, wanted in zip(left[3:], moved, strict=True):
        assert result is None or assert_close(result, wanted, kept) is None

    mask = [True, weight is not None, weight is not None]
    arguments = [gradient, input, weight, *running, *results[1:], True, 1e-3, mask]
    found, _ = run("native_batch_norm_backward", *arguments, **where)
    exact = aten.native_batch_norm_backward(*wide(arguments))
    assert_close(found[0], exact[0], dtype)
    for result, wanted in zip(found[1:], exact[1:], strict=True):
        assert wanted is None or assert_close(result, wanted, kept, input.numel() / shape[1]) is None

    if weight is not None:
        arguments = [input, weight, bias, *running, False, 0.3, 1e-3]
        (output, mean, scale), left = run("native_batch_norm", *arguments, **where)
        assert_close(output, aten.native_batch_norm(*wide(arguments))[0], dtype)
        assert torch.equal(mean, running[0].float()) and all(map(torch.equal, left[3:], running))
        assert_close(scale, (running[1].double() + 1e-3).rsqrt(), torch.float32)


@pytest.mark.parametrize("name", ["miopen_batch_norm", "cudnn_batch_norm"])
def test_a_librarys_batch_norm_is_the_native_one(name, run, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_cudnn_batch_norm_reserve_space_size", lambda *_: 0, raising=False)
    input, gradient = (image((2, 3, 4, 5), torch.float16) for _ in range(2))
    weight, bias, *running = (torch.rand(3) for _ in range(4))
    for training in (False, True):
        arguments = (input, weight, bias, *running, training, 0.3, 1e-3)
        (ours, left), (native, native_left) = run(name, *arguments), run("native_batch_norm", *arguments)
        assert all(
            map(torch.equal, [*ours[: 1 + 2 * training], *left], [*native[: 1 + 2 * training], *native_left])
        )
        assert [each.numel() for each in ours[1:]] == [3 * training] * 2 + [0] * name.startswith("cudnn")
    ours, _ = run(f"{name}_backward", input, gradient, weight, *running, *native[1:], 1e-3, *ours[3:])
    native, _ = run(
        "native_batch_norm_backward", gradient, input, weight, *running, *native[1:], True, 1e-3, ALL
    )
    assert all(map(torch.equal, ours, native))


@pytest.mark.parametrize("seed", SEEDS)
def test_group_norm(seed, run):
    rng, dtype, where = drawn(seed)
    groups, members = rng.choice(((1, 5), (3, 1), (2, 10), (4, 2)))
    shape = image_shape(rng, groups * members)
    input, gradient = (image(shape, dtype, seed % 2 == 1) for _ in range(2))
    weight, bias = (None if seed % 4 == 2 else torch.randn(shape[1]).to(dtype) for _ in range(2))
    sizes = [*shape[:2], math.prod(shape[2:]), groups]
    arguments = [input, weight, bias, *sizes, 1e-3]
    results, _ = run("native_group_norm", *arguments, **where)
    for result, exact in zip(results, aten.native_group_norm(*wide(arguments)), strict=True):
        assert_close(result, exact, dtype)

    mask = [seed != 5, weight is not None, weight is not None]
    arguments = [gradient, input, *results[1:], weight, *sizes, mask]
    found, _ = run("native_group_norm_backward", *arguments, **where)
    exact = aten.native_group_norm_backward(*wide(arguments))
    for result, wanted, terms in zip(found, exact, (None, *[input.numel() / shape[1]] * 2), strict=True):
        assert result is None if wanted is None else assert_close(result, wanted, dtype, terms) is None


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_huge_group_is_split_and_its_variance_survives_a_large_mean(channels_last, run, monkeypatch):
    programs, launch = [], Launch.__call__
    monkeypatch.setattr(
        Launch, "__call__", lambda self, *rest: programs.append(self.programs) or launch(self, *rest)
    )
    input = image((1, 40, 999), torch.float32, channels_last) + 30_000
    input[0, 0, 0] = 29_000
    (_, mean, scale), _ = run("native_group_norm", input, None, None, 1, 40, 999, 1, 0.0)
    assert programs[0] >= 6
    assert abs(mean - input.double().mean()) < 0.002  # One step of float32.
    assert abs(scale * input.double().std(correction=0) - 1) < 2e-5


def test_constant_and_non_finite_channels_keep_to_themselves(run):
    input = image((2, 4, 131), torch.float32)
    input[:, 0], input[1, 1, 130], input[0, 2, 0] = 12345.678, math.nan, math.inf
    (output, _, _), _ = run("native_batch_norm", input, None, None, None, None, True, 0.1, 1e-5)
    assert not output[:, 0].any() and output[:, 1:3].isnan().all() and output[:, 3].isfinite().all()


@pytest.mark.parametrize("seed", SEEDS)
def test_rms_norm(seed, run):
    rng, dtype, where = drawn(seed)
    normalized = rng.choice(((1,), (96,), (3, 7), (2050,)))
    shape = (*rng.choice(((), (5,), (2, 9))), *normalized) if seed else (190, *(normalized := (200,)))
    input, gradient = (
        torch.randn(shape[::-1]).to(dtype).permute(*range(len(shape))[::-1]),
        image(shape, dtype),
    )
    weight = None if seed % 4 == 2 else torch.randn(normalized).to(dtype)
    where |= {"chip": CHIPS[1]}
    (output, scales), _ = run("_fused_rms_norm", input, normalized, weight, 1e-3, **where)
    exact_input, exact_weight = wide([input, torch.ones(normalized) if weight is None else weight])
    exact_input.requires_grad_(), exact_weight.requires_grad_()
    exact_scales = (exact_input.square().mean(tuple(range(-len(normalized), 0)), True) + 1e-3).rsqrt()
    exact = exact_input * exact_scales * exact_weight
    assert_close(output, exact.detach(), dtype)
    assert_close(scales, exact_scales.detach(), torch.float32)

    exact.backward(gradient.double())
    mask = [True, weight is not None]
    found, _ = run("_fused_rms_norm_backward", gradient, input, normalized, scales, weight, mask, **where)
    assert_close(found[0], exact_input.grad, dtype, 10 * scales.max())
    assert found[1] is None if weight is None else assert_close(found[1], exact_weight.grad, dtype) is None


def indices(shape, limit, common=0.0):
    return torch.where(torch.rand(shape) < common, limit // 2, torch.randint(limit, shape))


def scatters(dtype):
    def values(*shape):
        return torch.randn(shape).to(dtype)

    rows, columns = indices((9, 1), 5) - 5, indices((4,), 6).int()
    return {
        "embedding": ("embedding_dense_backward", values(3, 23, 8), indices((3, 23), 9, 0.5), 9, 2, False),
        "one token": ("embedding_dense_backward", values(5), indices((), 3), 3, -1, False),
        "one common index": ("index_add_", values(40, 4), 0, indices((700,), 40, 0.9), values(700, 4)),
        "all distinct": ("index_add", values(3, 70).t(), 0, torch.randperm(70)[:65].int(), values(65, 3)),
        "middle axis": ("index_add_", values(2, 5, 2, 4), -3, indices((17,), 5), values(2, 17, 2, 4)),
        "messages": ("scatter_add", values(6, 7), 0, indices((33, 1), 6).expand(33, 4), values(40, 9)),
        "elements": ("scatter_add_", values(4, 5, 3), 1, indices((3, 7, 3), 5), values(3, 7, 3)),
        "subscripts": ("_index_put_impl_", values(5, 6, 4), [rows, columns], values(4), True, True),
        "apart": ("index_put", values(2, 5, 3, 6), [None, rows, None, columns], values(9, 4, 2, 3), True),
    }


@pytest.mark.parametrize("seed", range(max(LAYERS, len(scatters(torch.float32)))))
def test_scatters(seed, run):
    _, dtype, where = drawn(seed)
    calls = list(scatters(DTYPES[(seed + seed // 9) % 3]).values())
    name, *arguments = calls[seed % len(calls)]
    dtype, keywords = arguments[0].dtype, {"alpha": 0.5} if name == "index_add" else {}
    stock = schema_of(name).operator
    sizes = [
        each.abs() if isinstance(each, torch.Tensor) and each.dtype == dtype else each for each in arguments
    ]
    (result,), left = run(name, *arguments, **where, **keywords)
    assert_close(result, stock(*wide(arguments), **keywords), dtype, stock(*wide(sizes), **keywords))
    assert torch.equal(left[0], result if name.endswith("_") else arguments[0])


def test_a_non_finite_value_reaches_only_its_own_index(run):
    index, source = torch.arange(80) // 5, torch.ones(80, 2)
    source[31, 0], source[64, 1] = math.inf, math.nan
    (result,), _ = run("index_add", torch.zeros(16, 2), 0, index, source)
    torch.testing.assert_close(result, torch.zeros(16, 2).index_add(0, index, source), equal_nan=True)


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
def test_a_bad_index_is_an_error_and_is_never_written(bad, run, monkeypatch):
    arguments = (
        torch.zeros(5, 3),
        [torch.tensor([1, bad, -1]), torch.tensor([0, 2, 1])],
        torch.ones(3),
        True,
    )
    if not GPU:  # There the error ends the context.
        with pytest.raises(RuntimeError, match="out of bounds"):
            run("index_put_", *arguments)
    verdicts = []
    monkeypatch.setattr(torch, "_assert_async", lambda good, message: verdicts.append(bool(good)))
    (result,), _ = run("index_put_", *arguments)
    run("index_add_", torch.zeros(5), 0, torch.tensor([0, -1]), torch.ones(2))
    assert verdicts == [False, False] and result.nonzero().tolist() == [[1, 0], [4, 1]]


MODES = ("bilinear2d", "nearest1d", "trilinear3d", "bicubic2d", "nearest3d", "linear1d", "nearest2d")


@pytest.mark.parametrize("seed", SEEDS)
def test_interpolation_gradients(seed, run):
    rng, dtype, where = drawn(seed)
    mode = MODES[seed % len(MODES)]
    sides = [rng.choice((1, 2, 4, 5)) for _ in range(int(mode[-2]))]
    size = [rng.choice((side, 2 * side, 3 * side + 1, 2)) for side in sides[:-1]] + [
        sides[-1] + rng.choice((3, 7))
    ]
    shape = [2, rng.choice((3, 4)), *sides]
    gradient = image((*shape[:2], *size), dtype, rng.random() < 0.5)
    arguments = [gradient, size, shape, *[rng.random() < 0.5] * ("nearest" not in mode)]
    (result,), _ = run(f"upsample_{mode}_backward", *arguments, **where)
    # Stock's float64 kernels place the samples in float64.
    stock = schema_of(f"upsample_{mode}_backward").operator
    exact = stock(gradient.float(), *arguments[1:]) if "nearest" in mode else stock(*wide(arguments))
    assert_close(result, exact.double(), dtype, 8 * gradient.numel() / result.numel() + 8)


@pytest.mark.parametrize("name", ["instance-norm", "bicubic-nhwc"])
def test_a_kernel_passes_the_checks_of_a_race(name, monkeypatch):
    monkeypatch.setattr(kernels, "chip_of", lambda device: CHIPS[0])
    for described in passes_of(name, "float32", (1, 3, 3, 5)).values():
        problem = replace(described, device=DEVICE)
        (candidate,) = (each for each in CANDIDATES if each.serves(problem.operator))
        operands = make_operands(OperatorProfile(problem, [], "", 1, 1, 0))
        Checks(problem, operands, candidate.build(problem), stock_kernel(problem)).run_all()


def test_a_plan_trains_a_model_on_the_kernels(plan_for, monkeypatch):
    torch.manual_seed(0)
    layers = (nn.Embedding(5, 6), nn.BatchNorm1d(4), nn.Upsample(9, mode="linear"), nn.GroupNorm(2, 4))
    model, tokens = nn.Sequential(*layers).to(DEVICE), torch.randint(5, (3, 4), device=DEVICE)

    def step():
        layers[1].reset_running_stats()
        output = model(tokens)
        gradients = torch.autograd.grad(output.sin().sum(), list(model.parameters()))
        return output, *gradients, layers[1].running_var.clone()

    launched, launch = [], Launch.__call__
    monkeypatch.setattr(
        Launch, "__call__", lambda self, *rest: launched.append(self.kernel) or launch(self, *rest)
    )
    monkeypatch.setattr(kernels, "chip_of", lambda device: CHIPS[0])
    machine = Machine(framework_build(), {tokens.device.type: device_name(DEVICE)})
    with uncliff.apply(plan_for(step, *(each.name for each in CANDIDATES), machine=machine)):
        planned = step()
    counts = [launched.count(name) for name in ("norms.uncliff_norm_apply", "gradients.uncliff_sum_taps")]
    assert counts == [4, 1] and "gradients.uncliff_scatter_sums" in launched
    torch.testing.assert_close(planned, step(), rtol=1e-4, atol=1e-4)
