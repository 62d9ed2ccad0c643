import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.regions.fusion.comparing import Holding, fused, leaf


def heads(queries=19, keys=19, key_heads=4, dtype=torch.float32):
    hidden = torch.ones(queries, keys).triu(keys - queries + 1).bool()
    shapes = ((4, queries), (key_heads, keys), (key_heads, keys))
    return [*(leaf(2, *each, 8, dtype=dtype) for each in shapes), hidden]


def repeated(x):
    batch, count, keys, width = x.shape
    return x[:, :, None].expand(batch, count, 2, keys, width).reshape(batch, 2 * count, keys, width)


def course(q, k, v, hidden):
    scores = q @ k.mT / math.sqrt(q.size(-1))
    return (scores.masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)


def grouped(q, k, v, hidden):
    scores = torch.matmul(q, repeated(k).transpose(2, 3)) * 0.3 + hidden.to(q.dtype) * -1e4
    weights = F.dropout(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), 0.0)
    return torch.matmul(weights, repeated(v)).transpose(1, 2).contiguous()


def in_place(q, k, v, hidden):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).permute(0, 2, 1))
    scores.masked_fill_(hidden, -1e9)
    scores /= 3
    return F.dropout(torch.softmax(scores, 2), 0.25).bmm(v.flatten(0, 1))


def summed(q, k, v, hidden):
    scores = 0.5 * torch.einsum("bihd,bjhd->bhij", q.transpose(1, 2), k.transpose(1, 2))
    weights = (torch.where(~hidden, scores, -1e4) + torch.linspace(0, 1, 19).to(q.dtype)).softmax(dim=-1)
    return torch.einsum("...ij,...jd->...id", weights, v)


def learned_scale(q, k, v, hidden):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) * q[0, :, :1, :1].sigmoid()
    scores = scores - 1e9 * hidden.to(q.dtype)
    return torch.einsum("bhij,bhjd->bihd", (scores - scores.max(-1, keepdim=True)[0].detach()).softmax(3), v)


def whole(q, k, v, hidden):
    return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), ~hidden)


def within(spelling):
    """Keeps attention away from the region's own inputs and results, of which training takes copies."""
    return lambda q, k, v, hidden: -spelling(-q, -k, -v, hidden)


@pytest.mark.parametrize("spelling", [in_place, summed, learned_scale])
def test_spellings_become_one_kernel_in_each_pass(spelling):
    counts = fused(spelling, heads())
    assert counts["uncliff.attention"] == counts["uncliff.attention_backward"] == 1 and not counts["aten.bmm"]


def test_one_trace_serves_other_sizes_and_writes_the_layout_of_the_next_step():
    counts = fused(within(course), heads(19, 23), heads(35, 120), heads(3, 9), dynamic=True)
    # The only copies make the three inputs' gradients contiguous.
    assert (counts["uncliff.attention"], counts["aten.clone"]) == (1, 3)


@pytest.mark.parametrize(
    ("spelling", "dtype", "copies"), [(grouped, torch.float16, 4), (whole, torch.float32, 1)]
)
def test_repeated_heads_are_not_copied(spelling, dtype, copies):
    counts = fused(within(spelling), heads(3, 30, 2, dtype))
    # One copy is the mask's, and any others make the inputs' gradients contiguous.
    assert (counts["uncliff.attention"], counts["aten.clone"]) == (1, copies)


@pytest.mark.parametrize("spelling", [course, in_place, whole])
def test_a_query_that_sees_nothing_gives_what_stock_does(spelling):
    inputs = heads(key_heads=2 if spelling is whole else 4)
    inputs[3][2] = True
    assert fused(spelling, inputs)["uncliff.attention"]


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def changes_an_input(q, k, v):
    q = q.clone()
    scores = q @ k.mT
    q.mul_(2)
    return scores.softmax(-1) @ v + q


def changes_several_inputs(q, k, v):
    copies = [q + 1, k.__add__(1)]
    scores = copies[0] @ copies[1].mT
    torch._foreach_mul_(copies, 2)
    return scores.softmax(-1) @ v + copies[0] + k


def draws_in_between(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.5) @ F.dropout(v, 0.5)


def accumulates_in_the_mask(q, k, v):
    mask = torch.zeros(2, 4, 19, 19, dtype=q.dtype)
    return mask.add_(q @ k.mT).softmax(-1) @ v, mask


NEAR_MISSES = [
    returns_weights,
    changes_an_input,
    changes_several_inputs,
    draws_in_between,
    accumulates_in_the_mask,
    lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    lambda q, k, v: ((scores := q @ k.mT) - scores.amax(-2, keepdim=True)).softmax(-1) @ v,
    lambda q, k, v: torch.baddbmm(q[0], (q[0] @ k[0].mT).softmax(-1), v[0]),
    lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    lambda q, k, v: torch.einsum("bhij,bhid->bhjd", (q @ k.mT).softmax(-1), v),
    lambda q, k, v: (q @ k.mT * k[:, :, None, :, 0]).softmax(-1) @ v,
]


def test_near_misses_are_left_alone():
    def all_of_them(*inputs):
        return [each(*inputs) for each in NEAR_MISSES]

    with torch.no_grad():
        assert not fused(all_of_them, heads()[:3])["uncliff.attention"]


def test_a_bias_that_learns_is_left_alone():
    counts = fused(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, [*heads()[:3], leaf(19, 19)])
    assert not counts["uncliff.attention"]


class Padded(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)

    def forward(self, x, padding):
        return self.layer(x, src_key_padding_mask=padding)


@pytest.mark.parametrize(
    ("training", "options"), [(True, {}), (False, {"norm_first": True, "activation": "gelu"})]
)
def test_an_encoder_layer_uses_our_attention(training, options):
    with torch.set_grad_enabled(training):
        padding = torch.arange(11) >= torch.tensor([[11], [4]])
        counts = fused(Padded(**options).train(training), [leaf(2, 11, 16), padding])
    assert counts["uncliff.attention"] == 1


def test_multi_head_attention_is_opened_only_where_its_weights_are_dropped():
    def both(x, mask, layer):
        return layer(x, x[:7], x[:7], attn_mask=mask[:, :7])[0], layer(x, x, x, attn_mask=mask)

    mask = torch.ones(9, 9).triu(0).bool()  # The first query sees nothing.
    with torch.no_grad():
        assert (
            fused(Holding(both, [nn.MultiheadAttention(8, 2, 0.1)]), [leaf(9, 2, 8), mask])[
                "uncliff.attention"
            ]
            == 1
        )
