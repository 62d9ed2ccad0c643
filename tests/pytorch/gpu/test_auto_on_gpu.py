import functools
import time

import pytest
import torch

from tests.examples import operand, product, profiled
from tests.pytorch.gpu.card.device import GB, SimulatedGpu
from uncliff.model.plan import PlanEntry
from uncliff.model.race import Race
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.pytorch.policies.auto import AutoKernels
from uncliff.pytorch.policies.auto_hooks import HookUse, _Window
from uncliff.pytorch.policies.auto_races import AutoRaces
from uncliff.race.grouping import Group
from uncliff.race.protocol import Answer
from uncliff.race.worker import Worker

OPERATOR = profiled(product(64, 64, 64), 0.01)


def test_no_worker_starts_in_memory_that_the_script_holds(card, monkeypatch):
    card.allocate(23 * GB)
    monkeypatch.setattr(Worker, "start", lambda _: pytest.fail("it started"))
    messages = []
    scheduler = AutoRaces(None, messages.append)
    assert [scheduler.race(Group([OPERATOR]), time.monotonic() + 60, 1) for _ in range(2)] == [None, None]
    assert len(messages) == 1 and "put off" in messages[0]


def test_candidates_that_would_stall_the_queue_are_left_out(card, monkeypatch):
    requests = []

    def ask(worker, request, **limits):
        requests.append(request)
        return Answer(race=Race(OPERATOR.problem, 0.01, []))

    monkeypatch.setattr(Worker, "ask", ask)
    assert AutoRaces(None, pytest.fail).race(Group([OPERATOR]), time.monotonic() + 60, 1) is not None
    assert {"fft", "float32+winograd"} <= set(requests[0].skip) and "matmul" not in requests[0].skip


def test_no_worker_starts_for_an_operator_without_a_candidate(card, monkeypatch):
    monkeypatch.setattr(Worker, "start", lambda _: pytest.fail("it started"))
    monkeypatch.setattr("uncliff.pytorch.policies.auto_races.candidates_for", lambda problem: [])
    race = AutoRaces(None, pytest.fail).race(Group([OPERATOR]), time.monotonic() + 60, 1)
    assert (race.winner, race.entrants) == (None, [])


def test_a_winner_is_credited_with_the_gpus_time_for_one_wait(card):
    policy, usage = AutoKernels(0.5, None, pytest.fail), HookUse()
    entry = PlanEntry("matmul", 1.5, product(64, 4, 4), (operand(64, 4),))
    for rows in (64, 128, 256):  # As a cache grows.
        winner = functools.partial(card.launch, rows / 64 * 1e-3)
        kernel = policy._served_on_gpu(product(rows, 4, 4), winner, pytest.fail, entry, usage)
        for _ in range(10):
            kernel()
    assert usage.saved_seconds == pytest.approx(0.5e-3 * (9 + 20 + 40), rel=0.05)
    assert usage.gpu_waits == 1


def test_nothing_is_timed_while_a_graph_is_captured(card, monkeypatch):
    policy = AutoKernels(0.5, None, pytest.fail)
    policy._hooks.hook(["mm"])
    kernel = policy.kernel_for(OPERATOR.problem, lambda: torch.mm)
    with card.capturing():  # Waiting for it now raises.
        result = kernel(torch.eye(64), torch.ones(64, 64))
    assert result.sum() == 64 * 64


def test_shapes_that_never_repeat_cost_few_waits_and_the_others_are_timed_in_turn(card, monkeypatch):
    timed = []
    monkeypatch.setattr(SimulatedGpu, "timed", lambda self, call: (timed.append(call) or call(), 1e-3))
    policy = AutoKernels(0.5, None, pytest.fail)
    policy._hooks.hook(["mm"])
    kernels = {rows: policy.kernel_for(product(rows, 4, 4), lambda: torch.mm) for rows in range(2, 42)}
    counts = []
    for _ in range(2):
        for rows, kernel in kernels.items():
            kernel(torch.ones(rows, 4), torch.ones(4, 4))
        counts.append(len(timed))
        policy._hooks._review(time.monotonic() + len(counts))
    assert counts == [4, 8]


@pytest.mark.parametrize(("seconds", "counted"), [(2e-4, 0.0), (3.2e-3, 3e-3)])
def test_a_window_leaves_the_delay_of_waiting_out_of_each_operators_time(card, monkeypatch, seconds, counted):
    readings = iter([2e-4, seconds])
    monkeypatch.setattr(SimulatedGpu, "timed", lambda self, call: (call(), next(readings)))
    hooks = AutoKernels(0.5, None, pytest.fail)._hooks
    monkeypatch.setattr(hooks, "close_window", lambda: None)
    hooks._window = window = _Window(time.monotonic())
    for name in ("neg", "cos"):
        hooks._observe(schema_of(name), getattr(torch, name), "cpu", (torch.ones(2),), {})
    assert window.seconds == pytest.approx({"neg": 0.0, "cos": counted})
