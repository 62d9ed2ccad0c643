"""A script does what the trace did not see, and gets stock's results from a replayed region."""

import collections
import contextlib
import functools
import math
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.kernels.cpu.conftest import native_kernels  # noqa: F401
from tests.pytorch.regions.test_modules import both_ways
from uncliff.model.plan import Region
from uncliff.pytorch.kernels.cpu import launch
from uncliff.pytorch.regions import modules
from uncliff.pytorch.regions.strategy import STRATEGIES, Strategy

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def replayed(function, script, **tolerances):
    return both_ways(Calling, lambda: script(Calling(function)), STRATEGIES["replay"], **tolerances)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_gradients_whose_memory_does_not_hold_their_values():
    def script(model):
        x, given = leaf(4, 8), torch.randn(3, 4, 8)
        return (
            torch.autograd.grad(model(x).sgn().sum(), x)[0] + 0,
            torch.autograd.grad(model(x), x, given, is_grads_batched=True)[0].contiguous(),
            torch.autograd.grad(model(x), x, torch._neg_view(given[0])),
        )

    assert replayed(lambda x: (x * 3).tanh(), script).served == 3


def test_a_backward_pass_under_an_autocast_that_the_forward_pass_did_not_have():
    x, weight = leaf(4, 8), leaf(8, 8)
    with modules.running(Calling, STRATEGIES["replay"]):
        y = Calling(lambda x, weight: torch.addmm(x, x.sin(), weight, alpha=2).cos() @ weight)(x, weight)
    expected = torch.autograd.grad(y.sum(), x, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_a_write_reaches_an_argument_that_only_later_calls_share_memory_with():
    def script(model):
        x = torch.randn(8)
        return model(torch.randn(4), torch.randn(4)), model(x[:4], x[4:]), model(x[:4], x[2:6]), x

    assert "share memory" in replayed(lambda a, b: (a.add_(1), b * 2)[1], script).why_declined


@pytest.mark.parametrize("trains", [False, True])
def test_random_numbers_that_nothing_uses_are_drawn(trains):
    replayed(
        lambda x: (torch.rand(()), F.dropout(x), x.sin())[-1],
        lambda model: model(torch.randn(4, requires_grad=trains)),
    )


def test_a_draw_that_reads_no_tensor_happens_in_the_forward_pass_alone():
    def script(model):
        return torch.autograd.grad(model(x := leaf(4)).sum(), x)

    assert replayed(lambda x: x * torch.rand(4), script).served == 1


def test_a_dropout_that_is_switched_off_gives_its_very_input():
    def script(model):
        return model(x := torch.randn(4)), x

    assert replayed(lambda x: F.dropout(x, training=False).relu_() * 2, script).served == 1


def test_stock_and_a_region_update_the_same_statistics_before_one_backward_pass():
    norm, scale = nn.BatchNorm1d(4), torch.ones(4)

    def function(x):
        scale.data.mul_(1)
        return norm(x) * scale

    def script(model):
        x = leaf(8, 4)
        return torch.autograd.grad((function(x) * model(x.sin())).mean(), x)

    assert replayed(function, script).served == 1


def test_a_file_that_was_loaded_by_its_path_is_not_run_again(tmp_path, monkeypatch, capsys):
    path = tmp_path / "loaded_by_path.py"
    path.write_text("print('loaded')\nSCALE = 2\ndef scaled(x): return x * SCALE\n")
    monkeypatch.syspath_prepend(tmp_path)
    scaled = runpy.run_path(str(path), run_name=path.stem)["scaled"]
    scaled.__globals__["SCALE"] = 3
    assert "loaded_by_path" in replayed(scaled, lambda model: model(torch.randn(4))).why_declined
    assert capsys.readouterr().out == "loaded\n"


def test_inputs_change_before_a_backward_pass_through_only_some_results():
    def script(model):
        x, unused, shift = leaf(4), leaf(4), torch.randn(4)
        y = x * 1
        y += model(y, shift, unused)[0]
        shift += 5
        return torch.autograd.grad(y.sum(), (x, unused), allow_unused=True)

    assert replayed(lambda x, shift, other: ((x + shift).tanh(), other.exp()), script).served == 1


@pytest.mark.parametrize(
    ("attention", "dtype"),
    [
        (lambda q, k, mask: (q @ k.clone().mT + mask).softmax(-1) @ k.clone(), torch.float32),
        (lambda q, k, mask: F.scaled_dot_product_attention(q, k.clone(), k.clone(), mask, 0.1), torch.bool),
    ],
)
def test_attention_lets_a_script_write_to_what_stock_does_not_save(attention, dtype):
    def script(model):
        query, bank, mask = leaf(2, 2, 8, 8), torch.randn(2, 2, 8, 8), torch.ones(8, 8, dtype=dtype).tril()
        mixed = model(query, bank, mask.expand(2, 2, 8, 8))
        mixed.mul_(2), bank.zero_(), mask.zero_()
        return torch.autograd.grad(mixed.mean(), query)

    assert replayed(attention, script).served == 1


def test_second_derivatives_through_a_function_with_its_own_backward_pass():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    def script(model):
        (slope,) = torch.autograd.grad(model(x := leaf(4)).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    replayed(lambda x: Square.apply(x.sin()), script)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_still_gives_zeros_for_padding():
    @torch.no_grad()
    def script():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
        padding = torch.arange(4) >= torch.tensor([[4], [2]])
        return model(torch.randn(2, 4, 8), src_key_padding_mask=padding), model(torch.randn(2, 4, 8))

    reason = both_ways(nn.TransformerEncoder, script).why_declined
    assert "nested" in reason or ("not one graph" in reason and torch.__version__ < "2.13")


def test_a_plan_drops_a_new_trace_that_differs_from_stock(monkeypatch):
    monkeypatch.setitem(STRATEGIES, "replay", Strategy("replay", lambda *_: lambda inputs: [inputs[-1] + 1]))
    x = torch.randn(4, 4)
    with contextlib.ExitStack() as undo:
        modules.apply_module_regions([Region("module", "Calling", "replay", 2.0)], undo)
        assert torch.equal(Calling(torch.sin)(x), x + 1)  # The race has checked the first.
        assert torch.equal(Calling(torch.cos)(x), x.cos())


def test_a_frozen_batch_norm_trains_under_autocast():
    def script(model):
        x = leaf(2, 4, 5, 5)
        with torch.autocast("cpu"):
            y = model(x.bfloat16())
        return torch.autograd.grad(y.sum(), x)

    assert replayed(nn.BatchNorm2d(4).eval(), script).served == 1


@pytest.mark.parametrize(
    ("function", "served"),
    [
        (lambda x: F.dropout(x, 1.0), 0),
        (lambda x: F.dropout(x.mT * 2, 0.3, inplace=True), 0),
        (lambda x: F.alpha_dropout(x.mT, 0.3, training=True), 0),
        (lambda x: x.mT * torch.empty_like(x.mT).bernoulli_(0.3), 0),
        (lambda x: x * torch.empty(6, 16)[:, ::2].normal_(), 0),
        (lambda x: F.dropout(x * 2, 0.3, inplace=True).mT * torch.empty_like(x.mT).normal_(), 1),
    ],
)
def test_random_numbers_fall_where_stocks_do(function, served):
    assert replayed(function, lambda model: model(leaf(6, 8))).served == served


def test_a_sparse_gradient_stays_sparse():
    def script(model):
        x, other, rows = leaf(4, 8), leaf(4, 8), torch.tensor([1, 2])
        found = [
            torch.autograd.grad(F.embedding(rows, table, sparse=True).sum(), (x, other), allow_unused=True)
            for table in (model(x)[0], model(x, other)[0])
        ]
        return found[0][0].is_sparse, [(it.to_dense(), unused) for it, unused in found]

    assert replayed(lambda *tables: [each * 3 for each in tables], script).served == 2


@pytest.mark.parametrize(
    ("function", "trains"),
    [
        (lambda x: x.std(-1), False),
        (lambda x: F.layer_norm(x, (16,)), False),
        (lambda x: F.layer_norm(x, (16,)), True),
    ],
)
def test_rows_near_overflow_are_left_to_stock(function, trains):
    def script(model):
        x = torch.randn(3, 16, requires_grad=trains)
        return [model(x * scale) for scale in (math.nan, math.inf, 1e12, 1e30, 1)]

    runner = replayed(function, script, equal_nan=True)
    assert runner.served == 4 and "gave up" in runner.why_declined


def test_a_norm_lets_a_script_write_to_what_stock_does_not_save():
    def function(x, image, bias, shift):
        centred = x - x.mean(-1, keepdim=True)
        x = centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt() + shift
        return x * F.batch_norm(image, None, None, torch.ones(3), bias, training=True).relu()

    def script(model):
        inputs = leaf(2, 3, 16), leaf(2, 3, 16), nn.Parameter(torch.randn(3)), leaf(16)
        y = model(*inputs)
        with torch.no_grad():
            inputs[0].zero_(), inputs[2].add_(1), inputs[3].zero_()
        return torch.autograd.grad(y.mean(), inputs)

    assert replayed(function, script).served == 1


def test_inputs_change_before_a_second_derivative():
    def script(model):
        x, shift, offset = leaf(4), torch.randn(4), leaf(4) * 1
        y = x.sin()
        y += model(y, shift, offset)
        shift.add_(5), offset.mul_(2)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)

    assert replayed(lambda x, shift, offset: (x + shift).tanh() + offset, script).served == 1


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v, shown: (q @ k.mT).masked_fill(~shown, -math.inf).softmax(-1) @ v,
        lambda q, k, v, shown: (q @ k.mT + shown.float().log()).softmax(-1) @ v,
        F.scaled_dot_product_attention,
    ],
)
@pytest.mark.parametrize("queries", [1, 40])
def test_a_masked_nan_spreads_as_it_does_on_stock(attention, queries):
    def script(model):
        q, k, v = leaf(5, 1, queries, 8), torch.randn(5, 1, 30, 8), torch.randn(5, 1, 30, 8)
        k[0, 0, 0, 1] = k[1, 0, -1, 2] = v[2, 0, 1, 3] = math.nan
        v[3, 0, -2, 4] = math.inf
        shown = F.pad(torch.ones(queries, 20, dtype=torch.bool), (3, 7))
        mixed = model(q, k.requires_grad_(), v.requires_grad_(), shown)
        return [each.flatten() for each in (mixed, *torch.autograd.grad(mixed.sum(), (q, k, v)))]

    assert replayed(attention, script, equal_nan=True, atol=1e-4, rtol=1e-4).served == 1


@pytest.mark.parametrize("fuses", [False, True])
def test_no_step_reads_memory_that_none_has_written(fuses, monkeypatch):
    allocate = torch._C._dynamo.guards._empty_strided_cpu

    def poisoned(*layout):
        tensor = allocate(*layout)
        tensor.untyped_storage().fill_(255)
        return tensor

    class Workspaces(list):
        def pop(self):
            (workspace := super().pop())._memory[:] = 255
            return workspace

    def block(x, weight, mask):
        x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        q, k, v = (each.transpose(1, 2) for each in F.linear(x, weight).view(2, 9, 8, 6).split([4, 2, 2], 2))
        q, k = (each + torch.cat([-each[..., 3:], each[..., :3]], -1) for each in (q, k))
        k, v = (each[:, :, None].expand(2, 2, 2, 9, 6).reshape(2, 4, 9, 6) for each in (k, v))
        weights = F.dropout((q @ k.mT * 0.01 + mask).softmax(-1), 0.2)
        return F.silu((weights @ v).transpose(1, 2).flatten(2))

    def script():
        inputs, mask = (leaf(2, 9, 13), leaf(48, 13)), torch.full((2, 1, 9, 9), torch.finfo().min).triu(1)
        mask[1, ..., :3] = torch.finfo().min
        y = Calling(block)(*inputs, mask)
        return y, torch.autograd.grad(y.mean(), inputs)

    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", poisoned)
    monkeypatch.setattr(
        launch, "_spare", Workspaces([launch._Workspace((4 + torch.get_num_threads()) << 22)])
    )
    strategy = Strategy("replay", STRATEGIES["replay"].build, fuses=fuses)
    assert both_ways(Calling, script, strategy, atol=1e-4, rtol=1e-4).served == 1


def test_a_gradient_can_be_viewed_where_stocks_can():
    def script(model):
        return torch.autograd.grad(model(x := leaf(4, 8)), x, torch.randn(4, 8).T)[0].view(-1)

    assert replayed(lambda x: x.T.contiguous() * 2, script).served == 1


@pytest.mark.parametrize(("queries", "dropout"), [(2, 0.0), (40, 0.0), (40, 0.1)])
def test_a_nan_behind_a_causal_mask_spreads_as_it_does_on_stock(queries, dropout):
    def script(model):
        q, k, v = torch.randn(3, 1, 1, queries, 8)
        return model(q, k, v), model(q, k, v.index_fill(2, torch.tensor(queries - 1), math.nan))

    attention = functools.partial(F.scaled_dot_product_attention, dropout_p=dropout, is_causal=True)
    assert replayed(attention, script, equal_nan=True).served == 2


def test_a_fill_has_the_value_that_its_dtype_holds():
    def attention(x, hidden):
        return (x @ x.mT).masked_fill(hidden, torch.tensor(-1e9, dtype=torch.half)).softmax(-1) @ x

    hidden = torch.ones(5, 5, dtype=torch.bool).triu()
    assert replayed(attention, lambda model: model(torch.randn(5, 8), hidden), equal_nan=True).served == 1


def test_whole_numbers_that_hang_on_a_last_bit():
    def script(model):
        return model(2.0 ** torch.arange(-30, 30), 10.0 ** torch.arange(-10, 10))

    assert replayed(lambda x, y: (x.log2().floor(), (y.log10()[1:] + 0).long()), script).served == 1


def test_a_deviation_whose_square_underflows():
    def script(model):
        return model(torch.randn(5, 16) * torch.tensor([0, 1e-35, 1e-22, 1e-15, 1])[:, None])

    assert replayed(lambda x: x.std(-1), script, atol=0, rtol=1e-5).served == 1


def test_a_cached_tensor_is_not_computed_again():
    noise, width = functools.cache(lambda count: torch.randn(count)), functools.cache(lambda count: count)

    def script(model):
        noise.cache_clear()
        return model(torch.ones(4)), model(torch.ones(4))

    assert replayed(lambda x: x * width(4), script).served == 2
    assert "cache" in replayed(lambda x: x * noise(4), script).why_declined


def test_a_bias_changes_and_a_weight_is_frozen_before_a_second_derivative():
    def script(model):
        x, weight, bias = leaf(3, 4), nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        y = model(x, weight, bias)
        weight.requires_grad_(False), bias.detach().add_(1)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, bias))

    assert replayed(lambda *operands: F.linear(*operands).tanh(), script).served == 1


def test_a_deque_keeps_its_length():
    recent = collections.deque(maxlen=2)

    def script(model):
        recent.clear()
        return [model(torch.randn(4)) for _ in range(3)]

    replayed(lambda x: recent.append(x * 2) or recent[0] + 1, script)


def test_numpys_numbers_are_constants_that_may_change():
    scales = [np.sqrt(2)]

    def script(model):
        scales[0] = np.sqrt(2)
        first = model(torch.randn(2, 8))
        scales[0] *= 2
        return first, model(torch.randn(2, 8)), model(torch.randn(2, 6)), model(torch.randn(2, 4))

    assert replayed(lambda x: scales[0] * x / np.sqrt(x.size(-1)), script).served == 4


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (nn.Conv1d, "forward", lambda _, x: x * 3),
        (nn.Conv1d, "_conv_forward", lambda _, x, *rest: x * 3),
        (None, "finish", torch.Tensor.cos),
    ],
)
def test_a_method_is_replaced(owner, name, replacement, monkeypatch):
    class Finishing(nn.Sequential):
        def forward(self, x):
            return self.finish(self[0](x))

    def script():
        model = Finishing(nn.Conv1d(1, 1, 1))
        model.finish = torch.sin if owner else torch.Tensor.sin
        first = model(torch.randn(1, 4))
        with monkeypatch.context() as patches:
            patches.setattr(owner or model, name, replacement)
            return first, model(torch.randn(1, 4))

    runner = both_ways(Finishing, torch.no_grad()(script))
    assert (runner.traces, runner.served) == (2, 2) or (not owner and torch.__version__ < "2.13")


def test_a_dictionary_is_reordered():
    def script(model):
        recent.update(a=1, b=2), recent.move_to_end("b")
        return model(torch.ones(2)), next(iter(recent.values()))

    recent = collections.OrderedDict()
    replayed(lambda x: recent.move_to_end("a") or x * 2, script)
