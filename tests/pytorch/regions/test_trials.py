import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uncliff.inprocess.events import RegionChecked, RegionTimed, RegionTraced
from uncliff.model.plan import Region
from uncliff.pytorch.regions import modules
from uncliff.pytorch.regions.strategy import STRATEGIES, Strategy, build_eager
from uncliff.pytorch.regions.trials import start_trials

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    def forward(self, x):
        return self.layers(x).sin()


class Outer(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.inner, self.breaks = Inner(), breaks

    def forward(self, x):
        return self.inner(x) * (2 if self.breaks and x.sum() > 0 else 1)


def train(model_of, steps):
    torch.manual_seed(0)
    model, hooked = model_of(), []
    next(model.parameters()).register_hook(hooked.append)
    for _ in range(steps):
        model(torch.randn(4, 8)).square().sum().backward()
    return model.state_dict(), hooked, torch.rand(2)


def on_trial(model_of, steps, *targets, timed=True):
    """Trains with these regions on trial, which must change nothing, and returns the log."""
    log = []
    with contextlib.ExitStack() as undo:
        start_trials(
            [Region("module", each, "replay", 1.0) for each in targets], log.append, undo, timed=timed
        )
        results = train(model_of, steps)
    assert_close(results, train(model_of, steps), atol=1e-4, rtol=1e-4)
    return {
        kind: [it for it in log if isinstance(it, kind)]
        for kind in (RegionChecked, RegionTimed, RegionTraced)
    }


@pytest.mark.parametrize("breaks", [False, True])
def test_both_passes_take_turns_and_a_part_stands_in_for_a_declined_whole(breaks):
    log = on_trial(lambda: Outer(breaks), 4, "Outer", "Inner")
    turns = [(each.strategy, each.backward) for each in log[RegionTimed]]
    assert turns == [
        (arm, backward) for arm in (None, "replay", "replay", None) for backward in (False, True)
    ]
    assert [each.passed for each in log[RegionChecked]] == [True]
    assert [bool(each.declined) for each in log[RegionTraced]] == (
        [False, True, False] if breaks else [False]
    )


def scaled(outputs):
    return [each * 1.001 if torch.is_tensor(each) and each.shape == (4, 8) else each for each in outputs]


def by_columns(outputs):
    return [
        each.t().contiguous().t() if each is not None and each.shape == (4, 8) else each for each in outputs
    ]


def wrong_gradients(outputs):
    return [each if each is None or each.shape != (8, 8) else each.t().clone() for each in outputs]


def drawing(outputs):
    if all(each is not None for each in outputs):  # In the forward pass.
        torch.rand(1)
    return outputs


@pytest.mark.parametrize("spoil", [scaled, by_columns, wrong_gradients, drawing])
def test_a_wrong_strategy_is_caught_before_it_has_a_turn(spoil, monkeypatch):
    def build(graph, inputs):
        run = build_eager(graph, inputs)
        return lambda arguments: spoil(run(arguments))

    monkeypatch.setitem(STRATEGIES, "replay", Strategy("replay", build, fuses=False))
    log = on_trial(Inner, 2, "Inner")
    assert ([each.passed for each in log[RegionChecked]], log[RegionTimed]) == ([False], [])


def test_checks_alone_leave_every_call_to_stock():
    log = on_trial(Inner, 3, "Inner", timed=False)
    assert ([each.passed for each in log[RegionChecked]], log[RegionTimed]) == ([True] * 3, [])
