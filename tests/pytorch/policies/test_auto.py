import contextlib
import dataclasses
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import uncliff
from uncliff.formats.storage import load_plan
from uncliff.model.plan import Decision, Decisions
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.policies.activation import activate_policy
from uncliff.pytorch.policies.auto import AutoKernels
from uncliff.pytorch.policies.ticker import Ticker
from uncliff.system.cache import cache_files, read_cached
from uncliff.system.decision_cache import DecisionCache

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


def test_an_unsafe_winner_in_an_old_cache_is_dropped_with_one_message(tmp_path, monkeypatch, plan_for):
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(tmp_path))
    plan, stock = load_plan(plan_for(weight_gradient, "matmul")), weight_gradient()
    cache = DecisionCache(plan.machine, torch.get_num_threads())
    for entry in plan.entries:
        cache.add(Decision(entry.problem, entry, final=True))
    monkeypatch.setitem(
        all_candidates(), "matmul", dataclasses.replace(all_candidates()["matmul"], risk="it leaks")
    )
    with pytest.warns(uncliff.UncliffWarning, match="it leaks") as caught:
        for _ in range(2):
            with uncliff.apply(race_share=0):
                assert torch.equal(weight_gradient(), stock)
    assert (len(caught), cache.read()) == (1, [])


@pytest.mark.parametrize("where", ["main thread", "pool"])
def test_ticks_come_on_the_thread_that_works_and_let_its_exceptions_through(where):
    def work():
        worker.append(threading.get_ident())
        deadline = time.monotonic() + 20
        with pytest.raises(KeyError):
            while time.monotonic() < deadline:
                torch.nn.Identity()(0)

    def tick():
        if [threading.get_ident()] == worker:
            ticker.stop()
            raise KeyError

    worker = []
    gc.collect()  # Python would swallow the error of a tick inside a finalizer of an earlier test's garbage.
    with ThreadPoolExecutor(1) as pool:
        ticker = Ticker(tick, 0.05)
        pool.submit(work).result() if where == "pool" else work()
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_share_outside_its_range_is_refused():
    with pytest.raises(uncliff.UncliffError, match="race_share"):
        uncliff.apply(race_share=10)


def test_an_operator_that_an_earlier_plan_had_hooked_is_timed_once_it_proves_costly():
    x, policy = torch.ones(4, 4), AutoKernels(0.5, None, pytest.fail)
    with contextlib.ExitStack() as undo:
        activate_policy(policy, ["mm"], undo)
        x @ x
        policy._hooks.hook(["mm"])
        x @ x
        assert policy._hooks.usage_of("mm").cost_seconds > 0
