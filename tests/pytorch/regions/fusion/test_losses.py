import pytest
import torch
import torch.nn.functional as F

from tests.pytorch.regions.fusion.comparing import fused, leaf
from uncliff.pytorch.kernels.cpu.fused import losses


def head(rows=7, dtype=torch.float32):
    targets = torch.randint(301, (3, rows))
    targets[0, 1] = 5
    return [leaf(3, rows, 6, dtype=dtype), leaf(301, 6, dtype=dtype), leaf(301, dtype=dtype), targets]


def flattened(x, weight, bias, targets):
    return F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), targets.flatten(), ignore_index=5)


def transposed(x, weight, bias, targets):
    return F.cross_entropy(F.linear(x, weight).transpose(1, 2), targets, reduction="sum", label_smoothing=0.2)


def in_two_steps(x, weight, bias, targets):
    logits = F.linear(x, weight.detach(), bias)
    return F.nll_loss(
        logits.to(torch.promote_types(x.dtype, torch.float32)).log_softmax(-1).view(-1, 301), targets.view(-1)
    )


@pytest.mark.parametrize(("spelling", "dtype"), [(transposed, torch.float32), (in_two_steps, torch.float16)])
def test_logits_that_stay_inside_are_never_whole(spelling, dtype, monkeypatch):
    monkeypatch.setattr("uncliff.pytorch.regions.fusion.nodes.computes_in", lambda *_: False)
    assert fused(spelling, head(dtype=dtype))["uncliff.linear_cross_entropy"] == 1


def test_chunks_other_sizes_and_rows_that_are_all_ignored(monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(losses, "_FEWEST_CHUNK_ROWS", 5)
    ignored = head(4)
    ignored[3].fill_(5)
    assert fused(flattened, head(), head(11), ignored, dynamic=True)["uncliff.linear_cross_entropy"] == 1


def test_logits_that_leave_get_a_fused_loss():
    def with_logits(x, weight, bias, targets):
        logits = F.linear(x, weight, bias)
        options = {"reduction": "none", "label_smoothing": 0.1, "ignore_index": 5}
        return (
            logits.detach(),
            F.cross_entropy(logits.permute(0, 2, 1), targets, **options),
            F.cross_entropy(logits[0], targets[0]),
        )

    counts = fused(with_logits, head())
    assert counts["uncliff.cross_entropy_backward"] == 2 and not counts["uncliff.linear_cross_entropy"]


def test_near_misses_are_left_alone():
    def near_misses(logits, targets):
        shared = logits.log_softmax(1)
        return (
            F.cross_entropy(logits, targets, weight=logits[0].detach().abs()),
            F.cross_entropy(logits, logits.softmax(1)),
            F.nll_loss(logits.log_softmax(0), targets),
            F.nll_loss(shared, targets) + shared.mean(),
        )

    with torch.no_grad():
        assert not fused(near_misses, [leaf(5, 300), torch.arange(5)])["uncliff.cross_entropy"]


def test_masked_classes_large_logits_and_nan_are_as_on_stock():
    logits = torch.randn(4, 300)
    logits[0, 100:], logits[2, 299] = -torch.inf, torch.nan
    logits[1] += 1e6
    inputs = [logits.requires_grad_(), torch.arange(4)]
    assert fused(lambda x, y: F.cross_entropy(x, y, reduction="none"), inputs)["uncliff.cross_entropy"]


@pytest.mark.parametrize("target", [-1, 300])
def test_a_target_that_is_no_class_raises_as_on_stock(target):
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        losses.row_losses(torch.zeros(2, 300), torch.tensor([0, target]), -100, 0.0)
