import torch
import torch.nn.functional as F

from tests.pytorch.regions.fusion.comparing import fused, leaf


def layers(batch=2, rows=5):
    return [leaf(batch, rows, 6), leaf(20, 6), leaf(20), leaf(6, 20)]


def test_a_feed_forward_layer_has_its_activation_and_residual_in_its_products():
    def feed_forward(x, up, bias, down):
        return x + F.linear(F.gelu(F.linear(x, up, bias), approximate="tanh"), down)

    counts = fused(feed_forward, layers(), layers(3, 40), dynamic=True)
    assert counts["uncliff.product"] == 4
    assert not any(counts[f"aten.{each}"] for each in ("gelu", "gelu_backward", "add.Tensor"))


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
