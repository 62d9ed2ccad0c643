"""Triton candidates through a whole race, and then through the hooks, at a size that was not raced."""

import contextlib

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from tests.pytorch.kernels.triton.device import DEVICE, GPU, QUIET, strict_device  # noqa: F401
from uncliff.model.machine import Machine
from uncliff.model.plan import PlanEntry
from uncliff.model.profile import CallSite, OperatorProfile
from uncliff.operators.problem import ATTENTION, Problem
from uncliff.operators.sizes import UNBOUNDED, Reach, SizeRange, sizes_of
from uncliff.pytorch.devices import gpus
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton.launch import Launch
from uncliff.pytorch.policies.activation import activate_policy
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.racing.race import race
from uncliff.pytorch.racing.setup import BoundKernel
from uncliff.pytorch.tensors import as_tuple, describe
from uncliff.race.protocol import STOCK, RunRace

pytestmark = QUIET


class HostGpu(gpus.GpuRuntime):
    """Makes the CPU count as a GPU, where alone attention is hooked."""

    dispatch_key = "CPU"
    in_use = classmethod(lambda cls: [])
    name = wait = release_cached_memory = wake = lambda self: None
    free_bytes = peak_bytes = lambda self: 2**30


@pytest.fixture
def launched(monkeypatch):
    """Lists the kernels that are launched. Every candidate's time is a tenth of stock's."""
    if not GPU:
        monkeypatch.setitem(gpus.GPU_KINDS, "cpu", HostGpu)
        monkeypatch.setattr(kernels, "chip_of", lambda device: kernels.Chip("gfx1100", 1))
    monkeypatch.setattr(BoundKernel, "seconds", lambda self: 0.02 if self.name == STOCK else 0.002)
    names, launch = [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda self, *it: (names.append(self.kernel), launch(self, *it)))
    return names


@contextlib.contextmanager
def serving_the_winner(candidate, operator, operands, **options):
    problem = Problem(operator, DEVICE, tuple(map(describe, operands)), options)
    outputs = tuple(map(describe, as_tuple(stock_kernel(problem)(*operands))))
    sites = [CallSite(each, None, None, None) for each in ("forward", "backward")]
    profile = OperatorProfile(problem, sites, "", 1, 0.02, 0.02, outputs=outputs)
    with torch.no_grad():
        result = race(RunRace(profile, False, torch.get_num_threads(), only=candidate), lambda name: None)
    assert result.winner, result.entrants
    count = len(sizes_of(problem))
    reach = Reach(SizeRange((1,) * count, (UNBOUNDED,) * count), 0)
    entry = PlanEntry(candidate, 10.0, problem, result.outputs, reach=reach)
    planned = PlannedKernels([entry], Machine("", {}), pytest.fail)
    with contextlib.ExitStack() as undo:
        activate_policy(planned, planned.operators, undo)
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def test_attention_serves_both_passes(launched):
    def operands(length):
        heads = [randn(1, length, 2, 16).transpose(1, 2).requires_grad_() for _ in range(3)]
        return *heads, torch.ones(1, 1, length, length, dtype=torch.bool, device=DEVICE).tril()

    def both_passes(*tensors):
        output = scaled_dot_product_attention(*tensors)
        return output, *torch.autograd.grad(output.sum(), tensors[:3])

    other = operands(13)
    expected = both_passes(*other)
    options = {"dropout_p": 0.0, "is_causal": False, "scale": None, "gradients": (0, 1, 2)}
    with serving_the_winner("triton-attention", ATTENTION, operands(9), **options):
        launched.clear()
        found = both_passes(*other)
    assert len(launched) == 4 and launched[-1] == "attention.uncliff_attention_backward_keys"
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)
    assert found[0].stride() == expected[0].stride()


def test_a_product_serves_a_linear_layer(launched):
    weight, bias, other = randn(24, 16), randn(24), randn(7, 16)
    expected = linear(other, weight, bias)
    operands = (bias, randn(5, 16), weight.t())
    with serving_the_winner("triton-matmul-16x64", "addmm", operands, beta=1, alpha=1):
        launched.clear()
        found = linear(other, weight, bias)
    assert set(launched) == {"matmul.uncliff_matmul"}
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2, check_stride=True)
