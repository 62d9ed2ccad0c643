"""Runs a function as a region, and compares it with stock and with float64."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from uncliff.pytorch.regions.modules import running
from uncliff.pytorch.regions.strategy import build_eager


class Region(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Holding(nn.Module):
    """Gives a function its inputs, and then these parameters or modules."""

    def __init__(self, function, held):
        super().__init__()
        self.function, self.held = function, nn.ParameterList(held)

    def forward(self, *inputs):
        return self.function(*inputs, *[self.held[place] for place in range(len(self.held))])


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def randomised(module):
    for each in module.state_dict().values():
        if each.is_floating_point():
            each.uniform_(0.2, 1)
    return module


def results_of(region, inputs, widen=False):
    """Gives the outputs; then the gradients, the changed state and inputs, and the next random number."""

    def fresh(each):
        copied = each.detach().clone().to(torch.float64 if widen and each.is_floating_point() else each.dtype)
        return copied.requires_grad_(each.requires_grad)

    inputs = [fresh(each) for each in inputs]
    region = copy.deepcopy(region).double() if widen else copy.deepcopy(region)
    torch.manual_seed(1)
    outputs = [each for each in tree_leaves(region(*inputs)) if each is not None]
    rest = [torch.rand(1), *(each.detach() for each in inputs), *region.buffers()]
    if differentiable := [each for each in outputs if each.requires_grad]:
        weights = [torch.randn(each.shape).bfloat16().to(each.dtype) for each in differentiable]
        leaves = [each for each in (*inputs, *region.parameters()) if each.requires_grad]
        rest += torch.autograd.grad(differentiable, leaves, weights, materialize_grads=True)
    return outputs, rest


def strides_of(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_agrees(found, stock, exact):
    """Requires stock's NaNs, and about its error. Where stock is NaN by rounding, float64 has no say."""
    assert (found.dtype, found.shape) == (stock.dtype, stock.shape)
    if not found.is_floating_point():
        assert torch.equal(found, stock)
        return
    assert torch.equal(found.isnan(), stock.isnan()) and torch.equal(found.isinf(), stock.isinf())
    finite = stock.isfinite() & exact.isfinite()
    if finite.any():
        error, allowed = ((each.double() - exact)[finite].abs().max() for each in (found, stock))
        assert error <= 3 * allowed + 8 * torch.finfo(found.dtype).eps * exact[finite].abs().max()


def fused(function, *calls, dynamic=False, widens=True, build=build_eager):
    """Checks each call, which is a list of inputs, and counts the operators of the graphs by name."""
    region, counts = Region(function), Counter()

    def counting(graph, inputs):
        counts.update(str(node.target).removesuffix(".default") for node in graph.graph.nodes)
        return build(graph, inputs)

    expected = [(results_of(region, each), results_of(region, each, widens)) for each in calls]
    with running(Region, counting, dynamic) as runner:
        for inputs, (stock, exact) in zip(calls, expected, strict=True):
            found = results_of(region, inputs)
            assert list(map(strides_of, found[0])) == list(map(strides_of, stock[0]))
            for each in zip(*map(tree_leaves, (found, stock, exact)), strict=True):
                assert_agrees(*(one.detach() for one in each))
    assert runner.traces == 1 or not dynamic
    return counts
