import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.regions.fusion.comparing import Holding, fused, leaf, randomised
from uncliff.pytorch.regions import replay


def block_of(function, *norms):
    return randomised(Holding(function, norms))


def residual(x, y, first, second, shortcut):
    z = second(F.relu(first(x), inplace=True))
    z += shortcut(y)
    return F.relu(z)


def test_a_residual_block_trains_with_no_operator_between_its_norms():
    block = block_of(residual, *(nn.BatchNorm2d(3) for _ in range(3)))
    counts = fused(
        block,
        *([leaf(*shape), leaf(*shape)] for shape in [(2, 3, 5, 7), (4, 3, 19, 17), (5, 3, 2, 2)]),
        dynamic=True,
    )
    assert counts["uncliff.batch_norm"] == counts["uncliff.batch_norm_backward"] == 3
    assert not counts["aten.relu"] and not counts["aten.threshold_backward"]


def light_activations(x, first, second, third):
    return F.hardswish(third(F.silu(second(F.relu6(first(x), inplace=True)), inplace=True)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_activations_of_mobile_networks_take_no_pass_of_their_own(dtype):
    block = block_of(light_activations, *(nn.BatchNorm2d(3) for _ in range(3)))
    for norm in block.held:
        norm.weight.data *= 8  # So that each bound is passed.
    calls = ([leaf(*shape, dtype=dtype)] for shape in [(2, 3, 5, 7), (5, 3, 2, 2)])
    counts = fused(block, *calls, dynamic=True)
    assert counts["uncliff.batch_norm_backward"] == 3
    left = [name for name in counts if "hard" in name or "silu" in name]
    assert not [name for name in left if dtype == torch.float32 or "backward" in name]


def other_endings(x, y, batch, instance):
    shared = batch(x)
    return (
        F.silu(batch(y)) + x,
        F.leaky_relu(shared, 0.2),
        shared * 2,
        F.relu6(instance(x)),
        batch(x * y).add(y, alpha=2),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_endings_and_results_that_are_used_twice(dtype):
    block = block_of(other_endings, nn.BatchNorm1d(3, affine=False), nn.InstanceNorm1d(3, affine=True)).to(
        dtype
    )
    assert fused(block, [leaf(2, 3, 21, dtype=dtype) for _ in range(2)])["uncliff.batch_norm"] == 4


@pytest.mark.parametrize("training", [False, True])
def test_group_norm_keeps_each_layout(training):
    block = block_of(lambda x, y, norm: (F.silu(norm(x)), F.silu(norm(y))), nn.GroupNorm(3, 12))
    with torch.set_grad_enabled(training):
        counts = fused(block, [leaf(2, 12, 17, 19), leaf(2, 5, 3, 12).permute(0, 3, 1, 2)])
    left = counts["aten.native_group_norm"]  # PyTorch 2.14 traces a channels-last result as contiguous.
    assert left <= (torch.__version__ >= "2.14")
    assert (counts["uncliff.group_norm"], counts["aten.silu"]) == (2 - left, 2 if training else left)


def test_a_transposed_input_gives_stock_strides_and_dropout():
    block = block_of(lambda x, norm: F.dropout(norm(x.mT), 0.5).mT, nn.BatchNorm1d(3))
    counts = fused(block, [leaf(2, 20, 3)])
    assert counts["uncliff.batch_norm"] == counts["uncliff.batch_norm_backward"] == 1


def test_half_precision_images_with_float32_parameters():
    block = block_of(lambda x, group, batch: batch(group(x)).relu(), nn.GroupNorm(2, 4), nn.BatchNorm2d(4))
    counts = fused(block, [leaf(2, 4, 5, 5, dtype=torch.bfloat16)], build=replay.build)
    assert counts["uncliff.batch_norm_backward"] == counts["uncliff.group_norm_backward"] == 1
