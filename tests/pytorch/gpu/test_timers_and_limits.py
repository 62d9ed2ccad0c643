"""CUDA's and HIP's timing, graphs and limits."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from uncliff.pytorch.devices.gpus import CudaGpu, gpu_of
from uncliff.pytorch.devices.library_flags import Switch
from uncliff.pytorch.racing import limits


@pytest.mark.parametrize(("reading", "broken"), [(None, False), (0.0, True), (-1.78, True)])
def test_kernels_get_their_true_times_whatever_the_events_read(card, reading, broken):
    card.model.event_milliseconds, gpu = reading, gpu_of("cpu")
    for seconds in (0.01, 0.002, 0.02) * 2:
        assert gpu.queued_seconds(partial(card.launch, seconds)) == pytest.approx(seconds, abs=1e-4)
        assert gpu.timed(partial(card.launch, seconds))[1] == pytest.approx(seconds, abs=1e-4)
    assert gpu.timer_is_broken is broken


def test_one_reading_that_is_far_too_short_gives_way_to_the_clock(card):
    card.model.event_milliseconds, gpu = 0.01, gpu_of("cpu")
    assert gpu.timed(partial(card.launch, 0.02))[1] == pytest.approx(0.02, abs=1e-4)
    assert not gpu.timer_is_broken


def test_a_graph_runs_only_when_replayed_on_the_tensors_that_it_was_captured_with(device):
    if not (gpu := gpu_of(device)).has_graphs:
        pytest.skip("this device has no graphs")
    input, count = torch.ones(4, device=device), torch.zeros((), device=device)
    result, replay = gpu.capture(lambda: (count.add_(1), (input * 2).cos())[1])
    input.fill_(0.25)
    count.sub_(1)  # It has run once, to warm up.
    replay()
    torch.testing.assert_close((result.cpu(), float(count)), (torch.full((4,), 0.5).cos(), 1.0))


def test_free_memory_is_estimated_where_the_runtime_cannot_tell(monkeypatch):
    def refuse(index):
        raise RuntimeError("HIP error: invalid argument")

    monkeypatch.setattr(torch.cuda, "mem_get_info", refuse)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=24))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 22)
    assert CudaGpu("cuda:0").free_bytes() == 2


@pytest.mark.parametrize(
    ("name", "units", "rates", "teraflops"),
    [
        ("A new card, gfx9999", 40, {"Cublas": 4, "Cublaslt": 32}, 32),
        ("AMD Radeon RX 9070 XT, gfx1201", 32, {"Cublas": 1.25, "Cublaslt": 1.25}, 0.4 * 48.66),
        ("AMD Radeon RX 9070 XT, gfx1201", 32, {"Cublas": 30, "Cublaslt": 1.25}, 30),
        ("AMD Instinct MI300X, gfx942", 38, {"Cublas": 12, "Cublaslt": 12}, 12),  # An eighth of the card.
    ],
)
def test_a_slow_library_does_not_set_the_limit(card, monkeypatch, name, units, rates, teraflops):
    if not hasattr(torch._C, "_BlasBackend"):
        pytest.skip("this PyTorch has no choice of BLAS")
    chosen = [torch._C._BlasBackend.Cublas]
    monkeypatch.setattr(limits, "BLAS", Switch(lambda: chosen[-1], chosen.append))
    monkeypatch.setattr(limits, "_product_rate", lambda device, dtype: rates[chosen[-1].name] * 1e12)
    monkeypatch.setattr(limits, "_bandwidth", lambda device: 1e11)
    card.model.name, card.model.architecture = name.split(", ")
    card.model.compute_units = units
    assert limits.measure_limits("cpu", []).flops_per_second == {"float32": pytest.approx(teraflops * 1e12)}
