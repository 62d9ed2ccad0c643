import torch
import torch.nn.functional as F

from tests.pytorch.regions.fusion.comparing import fused, leaf
from uncliff.pytorch.regions import replay


def widened(x, weight, bias):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype) + bias


def from_a_course(x, weight, bias):
    mean, variance = x.mean(dim=-1, keepdim=True), x.var(dim=-1, keepdim=True, unbiased=False)
    return weight * (x - mean) / torch.sqrt(variance + 1e-2) + bias


def channels_first(x, weight, bias):
    x = x.mT.contiguous()
    mean = x.mean(1, keepdim=True)
    x = (x - mean) * (1 / (1e-2 + ((x - mean) * (x - mean)).mean(1, keepdim=True)) ** 0.5)
    return weight[:, None] * x + bias[:, None]


def whole(x, weight, bias):
    return F.layer_norm(x.transpose(0, 1), (20,), weight, bias), F.rms_norm(x[:, 1:], (20,), eps=1e-2)


def rows(batch=2, length=3, dtype=torch.float32):
    return [leaf(batch, length, 20, dtype=dtype), leaf(20, dtype=dtype), leaf(20, dtype=dtype)]


def test_spellings_become_one_kernel_in_each_pass():
    def all_of_them(*inputs):
        return [each(*inputs) for each in (widened, from_a_course, channels_first, whole)]

    counts = fused(all_of_them, rows(2, 4), rows(5, 41), dynamic=True, build=replay.build)
    assert counts["uncliff.row_norm"] == counts["uncliff.row_norm_backward"] == 5


def test_half_precision_needs_no_casts():
    counts = fused(widened, rows(dtype=torch.bfloat16))
    assert counts["uncliff.row_norm"] == 1 and not counts["aten._to_copy"]


def test_near_misses_are_left_alone():
    def near_misses(x, weight, bias):
        shared, centred = x.square().mean(-1, keepdim=True), x - x.mean(1, keepdim=True)
        return (
            x * (shared + 1e-2).rsqrt() + shared,
            (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-2).sqrt(),
            x / (x.var(-1, keepdim=True, unbiased=False) + 1e-2).sqrt(),
            centred / (x.var(-1, keepdim=True, correction=0) + 1e-2).sqrt(),
            x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-2),
            x * (x.detach().square().mean(-1, keepdim=True) + 1e-2).rsqrt(),
        )

    assert not fused(near_misses, rows())["uncliff.row_norm"]
