import contextlib
import importlib
import shutil

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.testing import assert_close

from tests.pytorch.regions.test_modules import both_ways
from uncliff.pytorch.policies.activation import activate_policy
from uncliff.pytorch.regions import gpu_graphs, modules
from uncliff.pytorch.regions.strategy import STRATEGIES, Declined

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.drop = nn.Linear(16, 16), nn.Dropout(dropout)

    def forward(self, x):
        return (x + self.drop(self.linear(x).sin())).t()


def train(model, rows):
    torch.manual_seed(0)
    results = []
    for count in rows:
        x = torch.randn(count, 16, requires_grad=True)
        y = model(x)
        gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
        results.append((y, [each.contiguous() for each in gradients]))
    return results, torch.rand(2)


class Counting:
    def __init__(self):
        self.calls = []

    def kernel_for(self, problem, stock):
        kernel = stock()
        return lambda *operands: self.calls.append(problem.operator) or kernel(*operands)


@pytest.fixture
def inductor():
    if not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    # Its probes of the processor's vector instructions take most of the time with an empty cache.
    with torch._inductor.config.patch(
        {"cpp.simdlen": 0, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    ):
        yield STRATEGIES["compile"]
    # Inductor would remember the empty list, and then fail to build its cached vector code.
    importlib.import_module("torch._inductor.cpu_vec_isa").valid_vec_isa_list.cache_clear()


def test_inductor_keeps_stocks_numbers_and_strides_and_calls_the_plans_kernels(inductor):
    model, policy = Block(0.3), Counting()
    stock = train(model, [4, 7])
    with modules.running(Block, inductor, dynamic=True) as runner, contextlib.ExitStack() as undo:
        assert_close(train(model, [4, 7]), stock, check_stride=True)
        activate_policy(policy, ["mm", "addmm"], undo)
        assert_close(train(model, [4, 7]), stock, check_stride=True)
    assert (runner.traces, len(policy.calls)) == (1, 6)


def test_inductor_keeps_stocks_ties_and_range(inductor):
    class Extremes(nn.Module):
        def forward(self, x, counts):
            return nn.functional.layer_norm(x, (16,)), x.std(-1).log(), (counts / 41).floor()

    def script():
        return [Extremes()(torch.randn(3, 16) * scale, torch.arange(500.0)) for scale in (1, 1e-25, 1e30)]

    runner = both_ways(Extremes, script, inductor, equal_nan=True)
    assert runner.served == 3 and "overflow" in runner.why_declined


def test_inductor_declines_without_a_compiler():
    missing = torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")})
    with missing, modules.running(Block, STRATEGIES["compile"]), pytest.raises(Declined, match="no C"):
        Block()(torch.randn(4, 16))


class MockGpu:
    """Replays a call into the tensors of its recording, as a graph does. No GPU is involved."""

    device, has_graphs, can_capture = "cpu", True, True
    captures = replays = 0

    def free_bytes(self):
        return 2**30

    def capture(self, call):
        self.captures += 1
        if not self.can_capture:
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = call()

        def replay():
            self.replays += 1
            for output, fresh in zip(outputs, call(), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)

        return outputs, replay


@pytest.mark.parametrize("can_capture", [True, False])
def test_gpu_graphs_record_each_set_of_weights_and_sizes_that_comes_twice(monkeypatch, can_capture):
    gpu, models, rows = MockGpu(), [Block(), Block()], [4, 5, 4, 4]
    gpu.can_capture = can_capture
    monkeypatch.setattr(gpu_graphs, "gpu_of", lambda device: gpu)
    with modules.running(Block, STRATEGIES["graph"], dynamic=True):
        ours = [train(each, rows) for each in models]
        captures, replays = gpu.captures, gpu.replays
    stock = [train(each, rows) for each in models]
    assert_close(ours, stock, check_stride=True)  # No replay has overwritten an earlier result.
    # The backward pass reads copies, so its recordings serve both models.
    assert (captures, replays) == ((4, 10) if can_capture else (2, 0))


def test_gpu_graphs_decline_the_cpu():
    with modules.running(Block, STRATEGIES["graph"]), pytest.raises(Declined, match="one GPU"):
        Block()(torch.randn(4, 16))
