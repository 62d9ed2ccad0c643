"""The `graph` strategy, where a size keeps changing."""

import pytest
import torch
from torch import nn

from uncliff.pytorch.regions.modules import running
from uncliff.pytorch.regions.strategy import STRATEGIES


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, cache):
        query = self.before(x).cos().mul(2).add(1).sin().tanh().exp().neg().sigmoid()
        weights, _ = (query @ cache.t()).softmax(-1).max(-1, keepdim=True)
        return self.after(query * weights).sin().mul(3).add(x).cos().tanh().exp().neg().sigmoid()


@pytest.mark.parametrize("trains", [False, True])
def test_the_pieces_that_a_growing_cache_does_not_touch_are_replayed(card, trains):
    blocks, launches = [Block(), Block()], []

    def results(x, cache):
        with torch.set_grad_enabled(trains):
            output = blocks[1](blocks[0](x, cache), cache)
        return output, trains and torch.autograd.grad(output.sum(), blocks[0].before.weight)

    calls = [(torch.randn(3, 8), torch.randn(length, 8)) for length in range(9, 15)]
    calls.append((torch.randn(5, 8), calls[0][1]))
    before = card.launches
    expected = [results(*each) for each in calls]
    stock_launches, found = (card.launches - before) / len(calls), []
    with running(Block, STRATEGIES["graph"], dynamic=True):
        for each in calls:
            before = card.launches
            found.append(results(*each))
            launches.append(card.launches - before)
    torch.testing.assert_close(found, expected)  # No later replay has changed an earlier result.
    assert trains or launches[-2] < 0.6 * stock_launches
