import time

import pytest
import torch

import uncliff
from uncliff.model.decisions import Decisions
from uncliff.system.cache import cache_files, read_cached

torch.manual_seed(0)
LAYER = torch.nn.Conv2d(64, 64, 9, padding=8, dilation=2, groups=64)
IMAGES = torch.randn(4, 64, 24, 24)


def weight_gradient():
    return torch.autograd.grad(LAYER(IMAGES).square().sum(), LAYER.weight)[0]


def winners():
    stores = filter(None, (read_cached(path, Decisions) for path in cache_files()))
    return {each.problem.operator for stored in stores for each in stored.decisions if each.entry}


def test_a_costly_problem_is_raced_remembered_and_skipped_when_deterministic(
    tmp_path, monkeypatch, uncliff_command
):
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(tmp_path))
    stock, state, deadline = weight_gradient(), torch.get_rng_state(), time.monotonic() + 60
    with uncliff.apply(race_share=0.9):
        while "convolution_weight_gradient" not in winners() and time.monotonic() < deadline:
            weight_gradient()
    assert torch.equal(torch.get_rng_state(), state)

    with uncliff.apply(race_share=0):
        cached = weight_gradient()
        torch.use_deterministic_algorithms(True)
        try:
            deterministic = weight_gradient()
        finally:
            torch.use_deterministic_algorithms(False)
    assert not torch.equal(cached, stock)
    torch.testing.assert_close(cached, stock, rtol=1e-4, atol=1e-2)
    assert torch.equal(deterministic, stock)

    (tmp_path / "notes.json").write_text("mine")
    assert "convolution_weight_gradient 4x64x24x24" in uncliff_command("cache").stdout
    assert uncliff_command("cache", "clear").returncode == 0
    assert (winners(), (tmp_path / "notes.json").read_text()) == (set(), "mine")


def test_a_share_outside_its_range_is_refused():
    with pytest.raises(uncliff.UncliffError, match="race_share"):
        uncliff.apply(race_share=10)
