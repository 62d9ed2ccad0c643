"""The `graph` strategy."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from uncliff.pytorch.devices.gpus import gpu_of
from uncliff.pytorch.regions import gpu_graphs
from uncliff.pytorch.regions.modules import running
from uncliff.pytorch.regions.strategy import STRATEGIES, Declined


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


@pytest.fixture
def gpu(device):
    if not (found := gpu_of(device)).has_graphs:
        pytest.skip("this device has no graphs")
    return found


def built(function, *inputs):
    return gpu_graphs.build(make_fx(function, tracing_mode="fake")(*inputs), inputs)


def test_replays_draw_stocks_random_numbers_in_any_mode_and_keep_their_results(gpu):
    def function(x):
        return [torch.native_dropout((x @ x).cos(), 0.5, True)[0] + 1]

    inputs = [torch.randn(size, size, device=gpu.device) for size in (8, 16, 8, 16, 8, 16, 8)]
    graph = built(function, inputs[0])

    def results(run):
        torch.manual_seed(0)
        with torch.inference_mode():
            first = [run([each]) for each in inputs]
        return first, [run([each]) for each in inputs], torch.rand(4, device=gpu.device)

    torch.testing.assert_close(results(graph), results(lambda each: function(*each)))
    assert len(graph._run._recordings) == 4


def test_a_capture_that_fails_leaves_random_numbers_and_later_captures_working(card):
    gpu, x = gpu_of("cpu"), torch.ones(4)
    with pytest.raises(RuntimeError, match="captur"):
        gpu.capture(lambda: x.sum().item())
    assert torch.rand(4).shape == (4,) and gc.isenabled()
    result, replay = gpu.capture(lambda: (x + 1, gc.isenabled()))
    replay()
    assert (result[0].tolist(), result[1]) == ([2.0] * 4, False)


def test_recordings_leave_most_of_the_free_memory_to_the_script(card):
    gc.collect()
    graph, free = built(lambda x: [x.sin()], torch.ones(4)), card.free_bytes()
    for size in range(free // 160, free // 160 + 24):  # Together they would take more than there is.
        for _ in range(2):
            graph([torch.ones(size)])
    assert graph._run._recordings and card.free_bytes() > 0.7 * free


def test_nothing_is_recorded_beside_another_thread_of_the_script(card):
    graph, done = built(lambda x: [x.sin()], torch.ones(4)), threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    try:
        for _ in range(3):
            graph([torch.ones(4)])
    finally:
        done.set()
        other.join()
    assert not graph._run._recordings


@pytest.mark.parametrize(
    ("operator", "arguments", "why"),
    [
        ("_scaled_dot_product_efficient_attention", lambda x: (x, x, x, None, True, 0.1), "dropout"),
        ("as_strided", lambda x: (x, (2,), (1,), 3), "offset"),
    ],
)
def test_what_a_recording_would_get_wrong_is_declined(card, operator, arguments, why):
    graph = torch.fx.Graph()
    (x := graph.placeholder("x")).meta["val"] = torch.ones(1, 1, 8, 8)
    graph.output(graph.call_function(getattr(torch.ops.aten, operator).default, arguments(x)))
    with pytest.raises(Declined, match=why):
        gpu_graphs.build(torch.fx.GraphModule(nn.Module(), graph), ())
