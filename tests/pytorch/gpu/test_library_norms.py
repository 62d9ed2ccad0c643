"""Batch normalisation, moved between MIOpen and PyTorch's own kernel."""

import pytest
import torch

from tests.examples import operand
from uncliff.model.plan import entries_from
from uncliff.operators.problem import Problem
from uncliff.operators.sizes import resized
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.racing.operands import make_operands
from uncliff.pytorch.racing.race import race
from uncliff.race.protocol import RunRace
from uncliff.run.recording.profiling import profile_of

AXES = (0, 2)


@pytest.mark.parametrize("kind", ["batch", "instance", "evaluation"])
def test_each_pass_is_recorded_and_lost_to_pytorchs_own_kernel_at_any_length(record, card, kind):
    card.model.own_norm_slowdown = 0.2

    class Norm(torch.nn.BatchNorm1d):
        def forward(self, x):
            running = (None, None) if kind == "instance" else (self.running_mean, self.running_var)
            return torch.miopen_batch_norm(
                x, self.weight, self.bias, *running, kind != "evaluation", 0.1, 1e-5
            )[0]

    model, input = Norm(8), torch.randn(1 if kind == "instance" else 4, 8, 600)
    profile = profile_of(record(lambda: model(input).square().sum().backward()))
    operators = [each for each in profile.operators if each.problem.operator.startswith("miopen")]
    assert len(operators) == (1 if kind == "evaluation" else 2)
    skip = tuple(all_candidates().keys() - {"no-miopen-norm"})
    for operator in operators:
        with torch.no_grad():
            result = race(RunRace(operator, False, torch.get_num_threads(), skip=skip), lambda _: None)
        assert [entry.candidate for entry in entries_from([result])] == ["no-miopen-norm"], result.entrants
        assert resized(operator.problem, result.outputs, (len(input), 700))[1][0].strides == (5600, 700, 1)
        if operator.problem.operator.endswith("backward"):
            made = make_operands(operator)
            torch.testing.assert_close(made[5], made[0].mean(AXES))


def test_the_running_statistics_are_updated_as_by_stock():
    options = {"training": True, "exponential_average_factor": 0.25, "epsilon": 1e-5}
    kernel = all_candidates()["no-miopen-norm"].build(
        Problem("miopen_batch_norm", "cuda:0", (operand(4, 3, 9),), options)
    )
    input, mean, variance = torch.randn(4, 3, 9), torch.zeros(3), torch.ones(3)
    kernel(input, torch.ones(3), torch.zeros(3), mean, variance)
    torch.testing.assert_close((mean, variance), (0.25 * input.mean(AXES), 0.75 + 0.25 * input.var(AXES)))
    assert (
        all_candidates()["no-cudnn-norm"].build(
            Problem("cudnn_batch_norm", "cuda:0", (operand(4, 3, 9),), options)
        )
        is None
    )


@pytest.mark.parametrize(("slowdown", "wins"), [(3.0, True), (1.0, False)])
def test_channels_last_training_goes_to_miopen_where_that_is_faster(record, card, slowdown, wins):
    card.model.own_norm_slowdown = slowdown
    model, input = torch.nn.BatchNorm2d(8), torch.randn(4, 8, 12, 12).to(memory_format=torch.channels_last)
    profile = profile_of(record(lambda: model(input).square().sum().backward()))
    operators = [each for each in profile.operators if "batch_norm" in each.problem.operator]
    skip = tuple(all_candidates().keys() - {"miopen-nhwc-norm"})
    with torch.no_grad():
        races = [
            race(RunRace(each, False, torch.get_num_threads(), skip=skip), lambda _: None)
            for each in operators
        ]
    assert [it.outcome for each in races for it in each.entrants] == ["won" if wins else "slower"] * 2
