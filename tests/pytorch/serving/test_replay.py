from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.examples import reaching_entry
from uncliff.inprocess.events import RegionChecked, RegionTimed
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, Region
from uncliff.pytorch.devices import device_name, framework_build
from uncliff.pytorch.policies import planned
from uncliff.pytorch.regions.calls import kind_of_call
from uncliff.pytorch.regions.modules import is_supported
from uncliff.pytorch.serving.replay import Replayer
from uncliff.pytorch.serving.requests import ServedRequest


def test_an_entry_that_takes_over_a_failed_ones_calls_is_checked_too(monkeypatch):
    def slightly_wrong(self, problem, stock):
        return self.find(problem) and (lambda left, right: stock()(left, right) * 1.01)

    monkeypatch.setattr(planned.PlannedKernels, "kernel_for", slightly_wrong)
    monkeypatch.setattr(planned, "_if_promising", lambda name, problem: torch.mm)
    model = torch.nn.Linear(32, 16, bias=False)
    model.weight.data = torch.ones(32, 16).t()
    request = ServedRequest(model)
    request.keep(torch.nn.Module.__call__, model, ((torch.ones(8, 32),), {}), 2**20)
    machine = Machine(framework_build(), {"cpu": device_name("cpu")})
    plan = Plan(machine=machine, entries=[reaching_entry(64), reaching_entry(8)])
    assert Replayer([request], lambda function: function()).prove(plan).failed_entries == [0, 1]


class Snake(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.full((4, 1), 0.5))

    def forward(self, x):
        return x + torch.sin(self.alpha * x) ** 2 / self.alpha


@pytest.mark.skipif(not is_supported(), reason="regions need a newer PyTorch")
def test_regions_are_raced_and_proven_in_the_replays_thread_and_keep_their_traces():
    model, requests, served_meanwhile = Snake(), [], []
    with torch.inference_mode():
        for length in (141, 153, 160, 172):
            requests.append(request := ServedRequest(model))
            request.keep(torch.nn.Module.__call__, model, ((torch.randn(1, 4, length),), {}), 2**20)
        call = kind_of_call(model, *request.kept[0].inputs).digest
    region = Region("module", "Snake", "replay", 1.0, call, dynamic=True)
    plan = Plan(machine=Machine(framework_build(), {"cpu": device_name("cpu")}), regions=[region])

    replayer = Replayer(requests, lambda function: function())
    events = replayer.race_regions(plan).events
    assert {each.strategy for each in events if isinstance(each, RegionTimed)} == {None, "replay"}
    assert {each.passed for each in events if isinstance(each, RegionChecked)} == {True}
    (runner,) = replayer.runners_of(plan).values()

    def beside_a_request(function):
        before = runner.served
        with ThreadPoolExecutor() as others:
            others.submit(torch.inference_mode()(model), torch.ones(1, 4, 33)).result()
        served_meanwhile.append(runner.served - before)
        return function()

    replayer._when_idle, before = beside_a_request, runner.served
    replayed = replayer.prove(plan)
    assert replayed.difference < 1e-5 and replayed.at_new_sizes and not any(served_meanwhile)
    assert (runner.traces, runner.served - before) == (1, len(requests) + len(replayed.plan_seconds))
