import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from tests.examples import MACHINE
from uncliff.pytorch.policies import auto_regions
from uncliff.pytorch.policies.auto_regions import AutoRegions
from uncliff.pytorch.regions import modules, trials
from uncliff.pytorch.regions.strategy import STRATEGIES, Strategy, build_eager
from uncliff.race.ledger import Ledger
from uncliff.system.decision_cache import DecisionCache

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="this PyTorch has no regions")
NOW = [0.0]
INPUT = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            NOW[0] += 0.1
            TICKS[-1]()
        return x * self.linear(x).sigmoid()


TICKS = [lambda: None]


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Runs a model under AutoRegions, on a clock that only stock and the strategy move."""
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(auto_regions, "may_have_clients", lambda: False)
    monkeypatch.setattr(auto_regions, "has_room_for_tracer", lambda peak_bytes, is_loaded: True)
    monkeypatch.setattr(auto_regions, "uses_compiler", lambda: False)
    clock = type("Clock", (), dict.fromkeys(["monotonic", "perf_counter"], lambda: NOW[0]))
    for module in (auto_regions, trials):
        monkeypatch.setattr(module, "time", clock)
    gate, served = Gate(), []

    def run(calls, allowance, *, seconds=0.01, error=0.0, models=(gate,)):
        def build(graph, inputs):
            def call(values, eager=build_eager(graph, inputs)):  # noqa: B008
                NOW[0] += seconds
                served.append(True)
                return [each + error for each in eager(values)]

            return call

        monkeypatch.setitem(STRATEGIES, "replay", Strategy("replay", build, fuses=False))
        ledger = Ledger(0.0)
        ledger.charge(-allowance)
        with contextlib.closing(AutoRegions(ledger, DecisionCache(MACHINE, 1))) as regions, torch.no_grad():
            TICKS.append(regions.tick)
            were_served = []
            for model in itertools.islice(itertools.cycle(models), calls):
                served.clear()
                output = model(INPUT)
                assert torch.equal(output, INPUT * model.linear(INPUT).sigmoid())
                were_served.append(bool(served))
            regions.save()
            TICKS.pop()
        return [key for key, _ in itertools.groupby(were_served)]

    return run


def test_a_winner_serves_and_starts_the_next_run_only_if_it_repaid_its_tracing(script):
    stock = Gate.forward
    assert script(20, allowance=0) == [False]
    turns = script(1000, allowance=100)
    assert (turns[0], turns[-1], len(turns) > 4, Gate.forward) == (False, True, True, stock)
    assert script(1, allowance=0) == [True]
    assert script(1, allowance=0) == [False]


@pytest.mark.parametrize("fault", [{"seconds": 0.099}, {"error": 0.01}])
def test_a_slow_or_wrong_region_is_given_up_for_good(script, fault):
    assert script(40, allowance=100, **fault)[-1] is False
    assert script(40, allowance=100) == [False]


def test_short_runs_save_up_for_a_trial(script):
    assert script(30, allowance=0.1) == [False]
    assert any(True in script(30, allowance=0.1) for _ in range(30))


def test_a_class_is_given_up_once_two_of_its_kinds_have_gained_nothing(script):
    gates = [Gate() for _ in range(3)]
    for width, gate in enumerate(gates, 1):
        gate.unused = nn.Parameter(torch.zeros(width))
    script(120, allowance=100, seconds=0.1, models=gates)
    assert len(DecisionCache(MACHINE, 1).read_regions()) == 2


def test_no_request_of_a_server_waits_for_a_trace(script, monkeypatch):
    monkeypatch.setattr(auto_regions, "may_have_clients", lambda: True)
    assert script(20, allowance=100) == [False]


def test_a_dear_hook_times_few_calls_and_its_region_is_still_found(script, monkeypatch):
    monkeypatch.setattr(auto_regions, "_HOOK_SECONDS", 0.02)  # A fifth of a call.
    with mock.patch.object(AutoRegions, "_metered", autospec=True, side_effect=AutoRegions._metered) as timed:
        assert script(400, allowance=0) == [False]
    assert 10 < timed.call_count < 40
    assert script(200, allowance=100)[-1] is True
