"""Which operators get rounding noise when stock's own sensitivity is measured."""

import pytest

from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, StartupSettings
from uncliff.operators.problem import CONVOLUTIONS
from uncliff.pytorch.capture.experiments import operators_changed_wholesale


@pytest.mark.parametrize("setting", ["cudnn_benchmark", "miopen_fast_find", "miopen_search_cutoff"])
def test_a_setting_that_picks_other_kernels_changes_every_convolution(setting):
    plan = Plan(machine=Machine("torch", {}), startup_settings=StartupSettings(**{setting: True}))
    assert operators_changed_wholesale(plan) == set(CONVOLUTIONS)
