"""Trials of kernels on the script's own calls, with scripted times."""

import contextlib
import dataclasses
import itertools
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.examples import product, profiled
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.policies import auto_search, auto_trials
from uncliff.pytorch.policies.activation import activate_policy
from uncliff.pytorch.policies.auto import AutoKernels
from uncliff.pytorch.policies.auto_races import AutoRaces
from uncliff.pytorch.racing.race import check_candidate
from uncliff.pytorch.tensors import describe
from uncliff.race.protocol import CheckCandidate

pytestmark = pytest.mark.skipif(bool(library.unavailable_reason()), reason="it needs the native kernels")
RIGHT = torch.randn(24, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def auto(monkeypatch, tmp_path):
    """Gives a block under --auto, in which a candidate's turn takes this share of the time of stock's."""
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(auto_search, "may_have_clients", lambda: False)
    monkeypatch.setattr(auto_search, "_FAIR_FLOPS", 1.0)  # So that nothing is left to a race.
    monkeypatch.setattr(auto_search.timer, "timed", lambda call: (call(), 0.002))
    monkeypatch.setattr(auto_trials, "is_only_script_thread", lambda: True)
    monkeypatch.setattr(auto_trials, "with_backward", with_backward_of_route)

    @contextlib.contextmanager
    def block(operators, share=0.5, fault=None):
        def own_seconds(kernel, operands):
            return kernel(*operands), 0.002 * (share if isinstance(kernel, Route) else 1)

        monkeypatch.setattr(auto_trials, "_own_seconds", own_seconds)
        monkeypatch.setattr(AutoRaces, "fault_of", lambda *_: fault)
        policy = AutoKernels(0.1, None, pytest.fail)
        policy.ledger.loan_seconds = 1000.0
        with contextlib.ExitStack() as undo:
            activate_policy(policy, (), undo)
            undo.callback(policy.close)
            policy._hooks.hook(operators)
            yield policy

    return block


def with_backward_of_route(problem, kernel, with_backward=auto_trials.with_backward):
    both = with_backward(problem, kernel)
    return Route(both) if isinstance(kernel, Route) else both


def offer(monkeypatch, kernel):
    """Puts this kernel in the place of the native product, and gives the list of its calls' rows."""
    rows = []

    def build(problem):
        return lambda left, right: (rows.append(len(left)), kernel(left, right))[1]

    candidate = dataclasses.replace(all_candidates()["native-matmul"], build=build)
    monkeypatch.setitem(all_candidates(), "native-matmul", candidate)
    return rows


def multiply(rows):
    for count in rows:
        left = torch.randn(count, 24, generator=torch.Generator().manual_seed(count))
        torch.testing.assert_close(left @ RIGHT, (left[:, :, None] * RIGHT).sum(1), atol=1e-4, rtol=1e-4)


def winners(policy):
    return {each.problem.operator for known in policy._devices.values() for each in known.kernels.entries}


def test_a_winner_serves_its_whole_group_of_sizes_in_this_run_and_the_next(auto, monkeypatch):
    served = offer(monkeypatch, torch.mm)
    with auto(["mm"]):
        multiply([*range(40, 52), 33, 64])
    assert served[-2:] == [33, 64]
    served.clear()
    with auto(["mm"]):
        multiply([32, 33, 60, 65])
    assert served == [33, 60]


@pytest.mark.parametrize(("share", "is_tried_again"), [(2.0, False), (1.0, True)])
def test_a_loser_stops_and_only_a_near_tie_is_tried_in_the_next_run(auto, monkeypatch, share, is_tried_again):
    served = offer(monkeypatch, torch.mm)
    with auto(["mm"], share):
        multiply([40] * 30 + [41])
    assert set(served) == {40}
    served.clear()
    with auto(["mm"], share):
        multiply([40] * 8)
    assert bool(served) == is_tried_again


def test_one_turn_of_stock_that_was_held_up_does_not_make_a_winner(auto, monkeypatch):
    offer(monkeypatch, torch.mm)
    of_stock = iter([0.5])

    def own_seconds(kernel, operands):
        return kernel(*operands), 0.003 if isinstance(kernel, Route) else next(of_stock, 0.002)

    with auto(["mm"]) as policy:
        monkeypatch.setattr(auto_trials, "_own_seconds", own_seconds)
        multiply([40] * 30)
    assert (next(of_stock, None), winners(policy)) == (None, set())


def test_a_coarse_clock_of_the_thread_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(time, "thread_time", lambda: 0.01)
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(auto_trials, "_has_thread_clock", auto_trials._has_thread_clock.__wrapped__)
    assert auto_trials._own_seconds(lambda: "result", ()) == ("result", 1)


@pytest.mark.parametrize("kernel", [lambda left, right: left @ right + 0.01, lambda left, right: 1 / 0])
def test_the_script_never_gets_the_result_of_a_wrong_or_failing_kernel(auto, monkeypatch, kernel):
    served = offer(monkeypatch, kernel)
    with auto(["mm"]) as policy:
        multiply([40] * 20)
    assert (served, winners(policy)) == ([40], set())


def test_a_kernel_that_fails_in_the_worker_never_runs_in_the_script(auto, monkeypatch):
    served = offer(monkeypatch, torch.mm)
    with auto(["mm"], fault="it crashed"):
        multiply([10, 20, 40] * 10)
    assert served == []


def test_the_worker_finds_a_kernel_that_is_wrong_only_on_hard_data(monkeypatch):
    problem = Problem("mm", "cpu", (describe(torch.ones(40, 24)), describe(RIGHT)))
    operator = profiled(problem, 0.001, outputs=problem.operands[:1])
    request = CheckCandidate(operator, "native-matmul", torch.get_num_threads())
    assert check_candidate(request, lambda name: None) is None
    offer(monkeypatch, lambda left, right: left @ right + 1e-9)
    assert "further off" in check_candidate(request, lambda name: None)


def test_stocks_error_reaches_the_script_during_a_trial(auto):
    table = torch.randn(50, 8)
    with auto(["index_select"]):
        for _ in range(12):
            table.index_select(0, torch.arange(20))
            for _ in range(2):
                with pytest.raises((IndexError, RuntimeError), match="out of"):
                    table.index_select(0, torch.arange(40, 60))


def test_a_result_too_large_to_hold_twice_is_left_to_a_race():
    operator = profiled(product(2**17, 8, 2**17), 1.0)
    assert auto_trials.candidates_in_place(operator) == []
    assert auto_trials.candidates_in_place(profiled(product(64, 8, 64), 1.0)) == ["native-matmul"]


def test_trials_leave_random_numbers_buffers_and_writes_in_place_as_on_stock(auto):
    def train():
        torch.manual_seed(0)
        gru, norm, sums = nn.GRU(8, 8), nn.BatchNorm1d(4), torch.zeros(3, 4, 8)
        for length in [5, 6, 7] * 6:
            x = F.dropout(norm(gru(torch.randn(length, 4, 8))[0]), 0.5)
            x.square().mean().backward()
            sums.index_add_(0, torch.arange(length) % 3, x.detach())
        return sums, norm.state_dict(), [each.grad for each in gru.parameters()], torch.get_rng_state()

    stock, operators = train(), {"gru", "native_batch_norm", "index_add_"}
    with auto([*operators, "bernoulli_"]) as policy:
        ours = train()
    assert operators <= winners(policy)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
