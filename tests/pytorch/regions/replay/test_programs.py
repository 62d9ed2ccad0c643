"""Whole graphs: merging, sizes that vary, memory, and what is left to ATen."""

import threading
import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.regions.replay.graphs import assert_like_stock, random_case, replayed, steps_of, traced
from uncliff.pytorch.kernels.cpu import launch
from uncliff.pytorch.kernels.cpu.program import segment
from uncliff.pytorch.regions import replay, winners
from uncliff.pytorch.regions.modules import running
from uncliff.pytorch.regions.replay import schedule
from uncliff.pytorch.regions.replay.lowering import lower
from uncliff.pytorch.regions.strategy import Declined


def test_random_graphs(instruction_set):
    first = 0 if instruction_set == "portable" else 1000
    for seed in range(first, first + 30):
        torch.set_num_threads(1 + seed % 3)
        function, inputs = random_case(seed)
        assert_like_stock(function, inputs, replayed(traced(function, inputs))(*inputs))


def decode(x, weight, keys):
    x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    query = (x @ weight).unflatten(-1, (2, 8)).transpose(0, 1)[None]
    keys = torch.cat([keys, torch.cat([-query[..., 4:], query[..., :4]], -1)], 2)
    mixed = F.scaled_dot_product_attention(query, keys, keys)
    return mixed / keys.shape[2], keys, keys[:, :, 2:].sum((0, 1, 2)), keys.flatten()[::2].exp()


def test_one_program_serves_every_size():
    def inputs(rows, known):
        return [torch.randn(rows, 16), torch.randn(16, 16) / 4, torch.randn(1, 2, known, 8)]

    torch.manual_seed(0)
    graph = traced(decode, inputs(3, 5), "symbolic")
    program = replayed(graph)
    for sizes in ((3, 5), (2, 2), (7, 300), (130, 4001), (3, 6)):
        assert_like_stock(decode, given := inputs(*sizes), program(*given))


def test_a_norm_with_its_residual_and_gradients_is_one_loop():
    def both(x, residual, weight, gradient):
        total = x + residual
        normed = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (normed * weight).view(6, 5, 2, 20).half(), (normed * gradient).sum((0, 1))

    inputs = [torch.randn(sizes) for sizes in ((6, 5, 40), (6, 5, 40), (40,), (6, 5, 40))]
    graph = traced(both, inputs)
    assert steps_of(graph) == ["loop"]
    assert_like_stock(both, inputs, replayed(graph)(*inputs))


@pytest.mark.parametrize(
    ("cut", "is_joined"),
    [
        (lambda x: (x[2], x[0], x[-3], x[3]), True),
        (lambda x: (x[:, -2:], x[:, 1:3]), True),
        (lambda x: (x[:, :4], x[:, 3:]), False),
        (lambda x: (x[1], x[1]), False),
        (lambda x: (x[1], x[:, 2]), False),
        (lambda x: (x[:, ::2], x[:, 1:2]), False),
    ],
)
def test_the_gradients_of_separate_slices_are_not_added(cut, is_joined):
    def gradient(x):
        pieces = cut(x := x.detach().requires_grad_())
        return torch.autograd.grad(pieces, x, [each.detach().exp() for each in pieces])

    inputs = [torch.randn(4, 7, 9, generator=torch.Generator().manual_seed(0))]
    graph = traced(gradient, inputs)
    assert_like_stock(gradient, inputs, replayed(graph)(*inputs))
    assert is_joined != any(each.operation == "ADD" for loop in lower(graph).steps for each in loop.code)


def test_long_sums_keep_their_precision():
    x = torch.rand(200_000, 8) + 100
    columns, row = replayed(traced(lambda x: (x.sum(0), x[:, 0].sum()), [x]))(x)
    torch.testing.assert_close(columns.double(), x.double().sum(0), rtol=2e-7, atol=0)
    torch.testing.assert_close(row.double(), x[:, 0].double().sum(), rtol=2e-7, atol=0)


def test_random_numbers_and_writes_keep_their_order():
    def function(x, state):
        before, zeros = state * 2, torch.zeros_like(x)
        noise = torch.rand_like(x)
        state.copy_(x + noise)
        zeros.add_(1)
        return before + state, F.dropout(x, 0.5) + torch.randn_like(x) + zeros

    x, states = torch.randn(9), [torch.ones(9), torch.ones(9)]
    program = replayed(traced(function, [x, states[0]]))
    results = []
    for run, state in zip((function, program), states, strict=True):
        torch.manual_seed(1)
        results.append([*run(x, state), state, torch.rand(1)])
    torch.testing.assert_close(*results)


def test_results_own_their_memory():
    def function(x):
        return (x + 1).view(-1), x.clone(), (x * 2)[1:]

    x = torch.randn(4, 4)
    program = replayed(traced(function, [x]))
    first, second = program(x), program(x + 1)
    torch.testing.assert_close(first, function(x))
    assert len({each.untyped_storage().data_ptr() for each in (x, *first, *second)}) == 7
    assert not any(each._is_view() for each in first)


def test_an_input_with_other_strides_is_copied_and_one_of_another_shape_is_refused():
    program = replayed(traced(lambda x: [x * 2], [torch.ones(3, 4)]))
    for x in (torch.randn(4, 3).T, torch.randn(4).expand(3, 4), torch.randn(5, 4)[2:]):
        assert torch.equal(program(x)[0], x * 2)
    for x in (torch.ones(2, 4), torch.ones(3, 4).half()):
        with pytest.raises(RuntimeError, match="traced for"):
            program(x)


def test_a_size_that_depends_on_the_data_is_declined():
    with pytest.raises(Declined, match="depends on the data"):
        replayed(traced(lambda x: [x.nonzero().float() * 2], [torch.ones(3)], "symbolic"))


def test_a_result_that_was_traced_as_overlapping_itself_is_declined():
    graph = traced(lambda x: [x.slice_scatter(x[1:] * 3, 0, 1)], [torch.ones(3, 5)])
    (scatter,) = graph.graph.output_node().all_input_nodes
    scatter.meta["val"] = scatter.meta["val"][:1].expand(3, 5)
    with pytest.raises(Declined, match="overlaps itself"):
        replayed(graph)


def test_an_input_is_freed_after_its_last_segment(monkeypatch):
    monkeypatch.setattr(schedule, "_RUN_BYTES", 0)
    inputs = [torch.randn(8, 8)]
    alive, seen, threads = weakref.ref(inputs[0]), [], torch.get_num_threads
    graph = traced(lambda x: [(x.exp() @ torch.ones(8, 8)).sin()], inputs)
    monkeypatch.setattr(torch, "get_num_threads", lambda: seen.append(alive() is not None) or threads())
    replay.build(graph, [])(inputs)
    assert seen[0] and not seen[-1]


def test_a_large_workspace_is_not_kept(monkeypatch):
    monkeypatch.setattr(launch, "_spare", [])
    monkeypatch.setattr(launch, "_KEPT_BYTES", 0)
    monkeypatch.setattr(segment, "_KEPT_ARENA_BYTES", 1 << 20)
    torch.set_num_threads(1)
    x = torch.randn(2000, 4)
    (result,) = replayed(traced(lambda x: [(x @ x.T).amax(1)], [x]))(x)
    torch.testing.assert_close(result, (x @ x.T).amax(1))
    assert [each.size_bytes < 6 << 20 for each in launch._spare] == [True]


def test_threads_share_a_program():
    def function(x):
        return [(x.sin() @ x.cos().T).softmax(-1)]

    inputs = [torch.randn(size, 33) for size in (40, 90, 150, 7)]
    program = replayed(traced(function, inputs[:1], "symbolic"))
    expected, same = [program(x)[0] for x in inputs], []

    def work(x, result):
        same.extend(torch.allclose(program(x)[0], result, atol=1e-5) for _ in range(50))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert same == [True] * 200


@pytest.mark.parametrize(
    ("candidate", "has_hardware", "step"),
    [
        ("reused-results", False, "aten.mm.default"),
        ("native-matmul", True, "multiply"),
        (None, False, "multiply"),
        (None, True, "aten.mm.default"),
    ],
)
def test_a_large_product_goes_to_the_faster_kernel(monkeypatch, candidate, has_hardware, step):
    monkeypatch.setattr(winners, "computes_in", lambda *_: has_hardware)

    x = torch.ones(300, 300, dtype=torch.bfloat16)
    graph = traced(lambda x: (x @ x.T, x[:2].exp() @ x), [x])
    with ExitStack() as undo:
        winners.respect_winners(lambda problem: candidate and SimpleNamespace(candidate=candidate), undo)
        assert sorted(steps_of(graph)) == sorted([step, "loop", "multiply"])


def test_a_transformer_layer_trains_as_on_stock():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.1, batch_first=True), torch.randn(3, 7, 16)

    def step():
        torch.manual_seed(1)
        y = layer(x)
        return y, torch.autograd.grad((y * x).sum(), list(layer.parameters()))

    stock = step()
    with running(nn.TransformerEncoderLayer, replay.build) as runner:
        torch.testing.assert_close(step(), stock, rtol=1e-4, atol=1e-5)
    assert runner.served == 1
