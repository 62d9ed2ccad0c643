"""Seeded random networks, in which any result may have several uses, are fused and then replayed."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.regions.fusion.comparing import Holding, fused, leaf, randomised
from uncliff.pytorch.regions import replay

LAYERS = (
    lambda: nn.Linear(6, 6),
    lambda: nn.Linear(6, 6, bias=False),
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Conv2d(4, 4, 1, groups=4, bias=False),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.BatchNorm2d(4, affine=False),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.InstanceNorm2d(4),
)
LIGHT = (
    *[lambda x, y: x + y, lambda x, y: F.relu(x)] * 3,
    lambda x, y: y + x,
    lambda x, y: x * y.sigmoid(),
    lambda x, y: F.gelu(x),
    lambda x, y: F.silu(x),
    lambda x, y: F.leaky_relu(x, 0.1),
    lambda x, y: F.hardswish(x),
    lambda x, y: x.clone() / 1,
    lambda x, y: F.dropout(x, 0.2),
    lambda x, y: x.mT,
    lambda x, y: x.contiguous(memory_format=torch.channels_last),
)


def network(seed, layers=5):
    """Gives a module, and whether it trains."""
    rng = random.Random(seed)
    steps = []
    for layer in range(layers):
        steps.append((layer, rng.choice((-1, -1, rng.randrange(len(steps) + 1))), 0))
        for _ in range(rng.randrange(3)):
            steps.append((rng.choice(LIGHT), rng.choice((-1, -1, -1, -2)), rng.randrange(len(steps) + 1)))
    extra, trains = rng.randrange(1, len(steps)), seed % 2 == 0

    def forward(x, *modules):
        values = [x]
        for step, first, second in steps:
            values.append(
                modules[step](values[first]) if isinstance(step, int) else step(values[first], values[second])
            )
        return (values[-1] + values[extra],) if trains else (values[-1], values[extra])

    return randomised(Holding(forward, [rng.choice(LAYERS)() for _ in range(layers)])).train(trains), trains


@pytest.mark.parametrize("seed", [0, 3, 18])
def test_random_networks_agree_with_float64(seed):
    module, trains = network(seed)
    with torch.set_grad_enabled(trains):
        assert any("uncliff" in each for each in fused(module, [leaf(2, 4, 6, 6)], build=replay.build))
