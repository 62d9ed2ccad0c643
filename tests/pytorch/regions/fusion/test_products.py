import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.regions.fusion.comparing import Holding, Region, fused, leaf, randomised
from uncliff.pytorch.regions import replay
from uncliff.pytorch.regions.modules import running
from uncliff.pytorch.regions.strategy import build_eager


def layers(batch=2, rows=5):
    return [leaf(batch, rows, 6), leaf(20, 6), leaf(20), leaf(6, 20)]


def test_a_feed_forward_layer_has_its_activation_and_residual_in_its_products():
    def feed_forward(x, up, bias, down):
        return x + F.linear(F.gelu(F.linear(x, up, bias), approximate="tanh"), down)

    with torch.no_grad():
        counts = fused(feed_forward, layers(), layers(3, 40), dynamic=True)
    assert counts["uncliff.product"] == 2 and not counts["aten.gelu"] and not counts["aten.add.Tensor"]
    assert fused(feed_forward, layers())["uncliff.product"] == 2  # The residual, in each pass.


def test_products_that_share_an_input_are_replayed_together_with_their_epilogues():
    def siblings(x, up, bias, down):
        return F.linear(x, up).relu(), F.linear(x, down.T, bias), F.linear(x, up, bias).tanh()

    assert fused(siblings, layers(), build=replay.build)["uncliff.product"] >= 2


def test_near_misses_keep_their_values():
    def near_misses(x, up, bias, down):
        shared = F.linear(x, up)
        return (
            shared * 2 + shared.relu(),
            F.linear(x, up, bias) + bias,
            F.hardtanh(F.linear(x, up)),
            torch.addmm(bias, x[0], up.T, alpha=2).relu(),
            torch.add(x[0], down[:5, :5] @ x[1], alpha=3),
            x[0, :, :5] @ x[1, :, :5] + x[0, :, :5].T,
            F.linear(x, up).double().relu(),
        )

    with torch.no_grad():
        assert not fused(near_misses, layers())["uncliff.product"]


def test_dropout_draws_stock_numbers_in_any_layout():
    def twice(x, y):
        return F.dropout(x, 0.3) - F.dropout(x, 0.3), F.dropout(y.T, 0.6), F.dropout(y[:, ::2], 0.5)

    assert fused(twice, [leaf(7, 9), leaf(30, 11, dtype=torch.float16)])["uncliff.dropout_mask"] == 4


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU6())
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.SiLU(), nn.BatchNorm2d(16))
        self.project = nn.Sequential(
            nn.ConvTranspose2d(16, 4, 2, 2, bias=False), nn.BatchNorm2d(4, affine=False)
        )

    def forward(self, x):
        return F.leaky_relu(self.project(self.depthwise(self.expand(x))) + x, 0.3)


@pytest.mark.parametrize(
    ("layout", "dtype"), [(torch.contiguous_format, torch.float32), (torch.channels_last, torch.float16)]
)
def test_convolutions_take_their_batch_norms_activations_and_residuals(layout, dtype, monkeypatch):
    monkeypatch.setattr("uncliff.pytorch.regions.fusion.nodes.computes_in", lambda *_: False)
    calls = ([torch.randn(2, 4, *size).to(dtype, memory_format=layout)] for size in [(6, 8), (10, 22)])
    with torch.no_grad():
        counts = fused(randomised(Inverted()).to(dtype).eval(), *calls, dynamic=True)
    assert counts["uncliff.convolution"] == 3 and not any("batch_norm" in each for each in counts)


def test_a_folded_batch_norm_follows_writes_that_no_version_counter_sees():
    region = Region(randomised(Inverted().expand).eval())
    input = torch.randn(1, 4, 5, 5)
    with torch.no_grad(), running(Region, build_eager):
        for each in (*region.parameters(), region.function[1].running_var):
            region(input)
            each.data.view(-1)[1] += 0.5
            torch.testing.assert_close(region(input), region.function(input))


def test_a_vocoder_block_is_native_at_every_length():
    def block(x, up, bias, weight):
        x = F.conv_transpose1d(x, up, bias, stride=4, padding=2, output_padding=1, groups=2)
        return x + F.conv1d(x, weight, dilation=3, padding="same"), F.conv1d(x, weight, bias, stride=2).tanh()

    weights = [nn.Parameter(torch.randn(shape)) for shape in [(4, 3, 8), (6,), (6, 6, 3)]]
    with torch.no_grad():
        counts = fused(
            Holding(block, weights),
            *([leaf(2, 4, length)] for length in (60, 133, 3)),
            dynamic=True,
            build=replay.build,
        )
    assert counts["uncliff.signal_convolution"] == 3


def test_padding_by_nothing_is_no_copy_before_a_convolution_and_stays_one_elsewhere():
    def padded(x, layer):
        return layer(F.pad(x.tanh(), (0, 0, 0, 0))), F.pad(x, (0, 0))

    counts = fused(Holding(padded, [nn.Conv2d(3, 4, 1)]), [leaf(2, 3, 4, 5)])
    assert counts["aten.constant_pad_nd"] == 2  # Those of the second result.
