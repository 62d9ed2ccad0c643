import pytest

from uncliff.inprocess.events import ModuleCalled, RegionChecked, RegionTimed, RegionTraced
from uncliff.run.planning.region_choice import ModuleCalls, choose_regions
from uncliff.run.proof.region_race import module_trials, winning_trials
from uncliff.run.recording.recording import Recording


def module(name, calls, light, operators, *inner):
    called = ModuleCalled(1, 0, name, name, False, None)
    return ModuleCalls(called, calls, 1.0, light, operators, False, 1, list(inner))


def model(layers, in_blocks, outside):
    block = module("Block", layers, in_blocks, 50, module("Norm", 2 * layers, in_blocks / 3, 6))
    return [module("Model", 1, in_blocks + outside, 50 * layers + 10, block)]


@pytest.mark.parametrize(
    ("modules", "seconds", "chosen"),
    [
        (model(6, 0.2, 0.2), 8, ["Model"]),  # Its head and loss count.
        (model(6, 0.2, 0.2), 1, ["Block"]),
        (model(30, 0.5, 0.02), 100, ["Block"]),  # The little outside its blocks would not repay the tracing.
        (model(6, 0.03, 0.02), 8, []),
        (model(6, 0.2, 0.2), 0, []),
    ],
)
def test_what_repays_its_tracing_is_chosen(modules, seconds, chosen):
    assert [each.module.called.target for each in choose_regions(modules, 1.0, seconds)] == chosen


def turns(call, strategy, seconds_an_element, sizes):
    cold = RegionTimed(call, strategy, 9.0, 1, False)
    return [cold, *(RegionTimed(call, strategy, seconds_an_element * each, each, False) for each in sizes)]


@pytest.mark.parametrize(
    ("compiled", "agrees", "winner"),
    [(0.0049, True, "replay"), (0.004, True, "compile"), (0.004, False, "replay")],
)
def test_a_declined_models_block_goes_to_its_fastest_right_strategy(compiled, agrees, winner):
    events = [
        RegionTraced("Model", "replay", 0.5, "it is not one graph"),
        *(RegionTraced("Block", each, 2.0) for each in ("compile", "replay")),
        RegionChecked("Block", "compile", agrees, 0.1),
        *turns("Block", None, 0.01, [2]),
        *turns("Block", "replay", 0.005, [8]),
        *turns("Block", "compile", compiled, [4]),
    ]
    trials = module_trials(choose_regions(model(6, 0.2, 0.2), 1.0, 8), Recording(events, 0, 1.0))
    assert (trials[0].objection, trials[-1].speedup) == ("it is not one graph", pytest.approx(2.0))
    assert [(each.target, each.strategy) for each in winning_trials(trials, 1.0)] == [("Block", winner)]
    assert winning_trials(trials, 100.0) == []
