import contextlib

import pytest
import torch
from torch import nn

from tests.examples import reaching_entry
from uncliff.cli.ipython import CellLog
from uncliff.inprocess.events import Job, Limit
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan
from uncliff.pytorch.capture.session import start_hooks
from uncliff.pytorch.devices import device_name, framework_build
from uncliff.pytorch.hooks.observer import current_observer, observe
from uncliff.pytorch.policies import planned
from uncliff.pytorch.serving.replay import Abandoned, Replayer
from uncliff.pytorch.serving.requests import RequestRecorder, ServedRequest

SEEN = []


class Stateful(nn.Module):
    def __init__(self, after=lambda self, x: x):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 16, bias=False), nn.BatchNorm1d(16)
        self.linear.weight.data = torch.randn(32, 16).t()
        self.recurrent, self.after = nn.LSTM(16, 4), after
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        SEEN.append(len(x))
        hidden = self.norm(self.linear(x + torch.randn_like(x)))
        halves = torch.empty(len(x), 16)
        halves[:, :8], halves[:, 8:] = hidden[:, 8:], nn.functional.dropout(hidden)[:, :8] * 2
        self.total += halves.sum(0)
        return self.after(self, self.recurrent(torch.zeros(1, 16) + halves + self.total)[0].t()[1:])


def served(model, *inputs):
    request, recorder = ServedRequest(model), RequestRecorder(Job("profile", Limit(60, 60), -1), CellLog(60))
    with contextlib.ExitStack() as undo, torch.no_grad():
        start_hooks(recorder, undo)
        observe(recorder.taping(current_observer()))
        for each in inputs:
            with recorder.this_thread():
                recorder.taped(request, model, each, lambda each=each: model(each))
    return request


def proof_of(request, give_way=lambda: None):
    plan = Plan(machine=Machine(framework_build(), {"cpu": device_name("cpu")}), entries=[reaching_entry(8)])
    return Replayer([request], lambda function: function(), give_way).prove(plan)


def plan_scales_by(factor, monkeypatch):
    def kernel_for(self, problem, stock):
        return self.find(problem) and (lambda left, right: stock()(left, right) * factor)

    monkeypatch.setattr(planned.PlannedKernels, "kernel_for", kernel_for)
    monkeypatch.setattr(planned, "_if_promising", lambda name, problem: torch.mm)


def test_a_model_with_state_and_random_numbers_is_proven_and_left_as_it_was(monkeypatch):
    plan_scales_by(1, monkeypatch)
    model = Stateful()
    request = served(model, torch.randn(8, 32), torch.randn(8, 32), torch.randn(7, 32))
    state, generator, calls = [each.clone() for each in model.buffers()], torch.get_rng_state(), len(SEEN)
    replayed = proof_of(request)
    assert (replayed.declined, replayed.by_tape, replayed.difference) == (None, True, 0)
    assert [tape.repeats for tape in request.tapes.values()] == [2, 1]
    assert all(map(torch.equal, [*state, generator], [*model.buffers(), torch.get_rng_state()]))
    assert len(SEEN) == calls


def test_a_wrong_fix_is_found_on_the_tape(monkeypatch):
    plan_scales_by(1.01, monkeypatch)
    assert proof_of(served(Stateful(), torch.randn(8, 32))).failed_entries == [0]


def changes_unseen(model, x):
    x.numpy()[:] += 1
    return x * 2


@pytest.mark.parametrize(
    ("after", "why"),
    [(changes_unseen, "outside PyTorch's"), (lambda model, x: model.norm.bias.add_(1), "own weights")],
)
def test_a_tape_that_cannot_stand_for_the_call_is_not_played(after, why):
    assert why in proof_of(served(Stateful(after), torch.randn(8, 32))).declined


def test_a_tape_does_not_keep_an_unloaded_model_in_memory():
    request = served(model := Stateful(), torch.randn(8, 32))
    model.double()
    assert "unloaded" in proof_of(request).declined


def test_a_tape_gives_way_to_a_request():
    def give_way():
        raise Abandoned

    with pytest.raises(Abandoned):
        proof_of(served(Stateful(), torch.randn(8, 32)), give_way)
