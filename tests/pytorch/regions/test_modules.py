"""Nothing of a region shows outside it: each test runs the same code on stock and under a region."""

import contextlib
import copy
import gc
import inspect
import io
import pickle
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from uncliff.model.plan import Region
from uncliff.pytorch.regions import modules
from uncliff.pytorch.regions.calls import kind_of_call
from uncliff.pytorch.regions.runner import Runner
from uncliff.pytorch.regions.strategy import STRATEGIES, Strategy, build_eager

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")

EAGER = Strategy("eager", build_eager, fuses=False)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, scale: float = 1.0):
        return x + self.drop(self.norm(self.linear(x)).tanh()) * scale


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.other, self.function, self.seen = nn.Linear(8, 8), nn.Linear(8, 8), function, []

    def forward(self, x):
        return self.function(self, x)


@contextlib.contextmanager
def region(kind, strategy=EAGER, **options):
    runner = Runner(strategy, **options)
    with contextlib.ExitStack() as undo:
        modules.handle_calls({kind.__qualname__: {"": runner}}, undo)
        yield runner


def both_ways(kind, script, strategy=EAGER, **tolerances):
    """Compares what the script returns, and the random numbers that follow it."""

    def run():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return script(), torch.rand(2), random.random(), np.random.rand()

    stock = run()
    with region(kind, strategy) as runner:
        assert_close(run(), stock, check_stride=True, **tolerances)
    return runner


def gradients(model):
    return [each.grad for each in model.parameters()]


def test_training_evaluation_accumulation_and_changed_weights():
    def script():
        model, results = nn.Sequential(Block(0.3), Block(0.3)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            for _ in range(2):
                model.train()(torch.randn(4, 8)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            model[0].linear.weight.data.mul_(0.5)
            model[1].linear.weight = nn.Parameter(torch.randn(8, 8))
            with torch.no_grad():
                results.append(model.eval()(torch.randn(4, 8)))
        with torch.no_grad():
            results.append(model.double()(torch.randn(4, 8).double()))
        return results, model.state_dict()

    runner = both_ways(Block, script, STRATEGIES["replay"], atol=1e-4, rtol=1e-4)
    assert (runner.traces, runner.served, runner.why_declined) == (4, 14, None)


def test_second_derivatives_and_retained_graphs():
    def script():
        model, x = nn.Sequential(Block(0.3), Block(0.3)), torch.randn(4, 8, requires_grad=True)
        loss = model(x).square().sum()
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        return gradients(model), x.grad, model.state_dict()

    assert both_ways(Block, script, atol=1e-3, rtol=1e-4).served == 2


def test_autocast_is_followed_as_it_comes_and_goes():
    def script():
        model, results = Custom(lambda self, x: self.other(self.linear(x).relu())), []
        for enabled in (True, False, True):
            with torch.autocast("cpu", enabled=enabled):
                results.append(model(torch.randn(4, 8)))
            results[-1].sum().backward()
        return results, gradients(model)

    assert both_ways(Custom, script).served == 3


def test_a_weight_that_only_an_unused_result_reads_gets_no_gradient():
    def script():
        model = Custom(lambda self, x: (self.linear(x), self.other(x).t(), x))
        used, unused, same = model(x := torch.randn(4, 8))
        used.relu_().sum().backward()
        assert same is x
        return gradients(model), unused

    assert both_ways(Custom, script).served == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def script():
        model, x = Block(0.3), torch.randn(4, 8, requires_grad=True)
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return gradients(model), x.grad, model.state_dict()

    assert both_ways(Block, script).served == 2 * reentrant


def test_hooks_run_whenever_they_were_added():
    def script():
        model, calls = Block(), []
        registrations = (
            model.register_forward_hook,
            model.linear.register_forward_hook,
            model.linear.register_forward_pre_hook,
            model.linear.register_full_backward_hook,
            model.linear.register_full_backward_pre_hook,
            nn.modules.module.register_module_forward_hook,
            model.linear.weight.register_hook,
        )
        for number, register in enumerate(registrations):
            with register(lambda *_, number=number: calls.append(number)):
                model(torch.randn(4, 8, requires_grad=True)).sum().backward()
        model(torch.randn(4, 8, requires_grad=True))
        assert set(calls) == set(range(len(registrations)))
        return calls

    runner = both_ways(Block, script)
    assert (runner.traces, runner.served) == (1, 3)


def test_writes_to_arguments_and_python_objects_happen_once():
    def forward(self, x):
        x.mul_(2)
        self.last = self.linear(x)
        self.seen.append(x.sum())
        return x[1:], self.last.t()

    @torch.no_grad()
    def script():
        model, x = Custom(forward), torch.randn(4, 8)
        rows, transposed = model(x)
        rows.zero_(), transposed.add_(1)
        return x, model.last, model.seen, transposed

    assert both_ways(Custom, script).served == 1


def changes_features(self, x):
    self.seen.append(features := self.linear(x))
    return self.other(features + 1), features.mul_(2)


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (
            lambda self, x: self.seen.append(x) or (self.linear(x) if x.sum() > 0 else self.other(x)),
            "not one graph",
        ),
        (lambda self, x: print(end="") or self.linear(x), "not one graph"),
        (lambda self, x: self.linear(x) * random.uniform(0, 1), "random numbers"),
        (lambda self, x: self.linear(x) * np.random.rand(), "not one graph"),
        (changes_features, "writes to one that has a gradient"),
    ],
)
def test_what_cannot_be_kept_is_declined_quietly_and_before_any_effect(forward, why, capfd, recwarn):
    def script():
        model = Custom(forward)
        return [model(torch.randn(4, 8)) for _ in range(3)], model.seen

    runner = both_ways(Custom, script)
    assert (runner.served, capfd.readouterr(), list(recwarn)) == (0, ("", ""), [])
    assert why in runner.why_declined


@pytest.mark.parametrize(("grows", "traces", "served"), [(False, 2, 12), (True, 5, 5)])
def test_a_counter_becomes_symbolic_and_other_changing_state_ends_the_tracing(grows, traces, served):
    def forward(self, x):
        self.count += 1
        self.notes += "!" * grows
        return x * self.count + len(self.notes)

    def script():
        model = Custom(forward)
        model.count, model.notes = 0, ""
        return [model(torch.ones(2)) for _ in range(12)]

    runner = both_ways(Custom, script)
    assert (runner.traces, runner.served) == (traces, served)


def test_the_named_axes_are_symbolic_at_once_and_others_once_they_change():
    model = Custom(lambda self, x: self.linear(x).sin())
    with region(Custom, dynamic=True, axes=["0:1"]) as runner, torch.no_grad():
        traces = [
            (model(torch.randn(*sizes, 8)), runner.traces)[1] for sizes in [(2, 3), (2, 5), (3, 6), (4, 7)]
        ]
    assert traces == [1, 1, 2, 2] or (traces == [1] * 4 and torch.__version__ < "2.13")  # All axes at once.


@pytest.mark.parametrize("dynamos_share", [0.5, 1e12])  # With the second, it ends in AOTAutograd.
def test_a_trace_that_takes_too_long_is_given_up(dynamos_share, monkeypatch):
    monkeypatch.setattr("uncliff.pytorch.regions.tracing._DYNAMO_SHARE", dynamos_share)
    with region(Block, most_seconds=1e-9) as runner:
        Block()(torch.randn(4, 8))
    assert (runner.served, runner.why_declined) == (0, "tracing it takes too long")


def test_a_result_keeps_stocks_layout_where_fake_tensors_are_wrong_about_it():
    def forward(self, x):
        rows = self.linear(x.flatten(2).transpose(1, 2))
        return nn.functional.group_norm(rows.transpose(1, 2).reshape(x.shape) + x, 2)

    assert both_ways(Custom, torch.no_grad()(lambda: Custom(forward)(torch.randn(1, 8, 3, 4)))).served == 1


def test_errors_are_stocks_and_leave_the_region_in_place():
    model = Custom(lambda self, x: nn.functional.embedding(x, self.linear.weight).sum(-1) @ self.other.weight)
    with region(Custom) as runner, torch.no_grad():
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.zeros(2, 3, dtype=torch.long))
        with pytest.raises(IndexError, match="index out of range") as raised:
            model(torch.full((2, 8), 99))
        served = runner.served
        model(torch.zeros(2, 8, dtype=torch.long))
    assert (runner.served, raised.value.__context__) == (served + 1, None)


def test_a_strategy_that_fails_as_it_runs_leaves_no_mark():
    def failing(graph, inputs):
        run = build_eager(graph, inputs)
        return lambda arguments: (run(arguments), 1 / 0)

    @torch.no_grad()
    def script():
        model = Block(0.3)
        return [model(torch.randn(4, 8)) for _ in range(3)], model.state_dict()

    runner = both_ways(Block, script, Strategy("failing", failing, fuses=False))
    assert runner.served == 1
    assert "ZeroDivisionError" in runner.why_declined


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_copies_pickles_scripts_and_the_scripts_own_compiler_see_stock():
    model, x, graphs = Block().eval(), torch.randn(4, 8), []
    signature, attributes = inspect.signature(model.forward), set(vars(model))
    with torch.no_grad():
        stock = model(x)
        settings = torch._dynamo.config.get_config_copy()
        with region(Block) as runner:
            model(x)
            assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
            assert torch._dynamo.config.get_config_copy() == settings
            torch.save(model, file := io.BytesIO())
            # The second is what pickling the class by value would add.
            cells = [it.cell_contents for it in Block.forward.__closure__]
            by_value = pickle.dumps([each for each in cells if not inspect.isfunction(each)])
            assert b"uncliff" not in file.getvalue() + by_value
            assert (inspect.signature(model.forward), set(vars(model))) == (signature, attributes)
            compiled = torch.compile(
                model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
            )
            others = (
                torch.jit.script(model),
                torch.jit.trace(model, x, check_trace=False),
                torch.fx.symbolic_trace(model),
                compiled,
            )
            for each in (copy.deepcopy(model), *others):
                assert_close(each(x), stock)
    assert (runner.traces, runner.served, len(graphs)) == (1, 2, 1)


def test_a_trace_keeps_neither_the_model_nor_its_inputs_alive():
    with region(Block) as runner:
        model, x = Block(), torch.randn(4, 8)
        loss = model(x).sum()
        loss.backward()
        watched = [weakref.ref(each) for each in (model, x)]
        del model, x
        gc.collect()
        assert (runner.served, [each() for each in watched]) == (1, [None, None])


def test_a_trace_is_not_used_for_an_object_at_the_address_of_one_that_it_knew():
    model, x = Custom(lambda self, x: x * issubclass(self.kind, int)), torch.ones(2)
    neighbours = [type("Kind", (int,), {}) for _ in range(2000)]  # They keep the freed block from merging.
    model.kind = neighbours.pop(-100)
    with region(Custom) as runner:
        assert torch.equal(model(x), x)
        address, watched, model.kind = id(model.kind), weakref.ref(model.kind), None
        gc.collect()
        others = [type("Kind", (float,), {}) for _ in range(4000)]
        if watched() or address not in map(id, others):
            pytest.skip("the address was not used again")
        (model.kind,) = (each for each in others if id(each) == address)
        assert torch.equal(model(x), 0 * x)
    assert runner.served == 2


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._autograd._top_saved_tensors_default_hooks",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "torch._C._autograd._get_current_graph_task_keep_graph",
        "torch._dynamo.convert_frame.compile_frame",
        "torch._dynamo.guards.CheckFunctionManager",
        "torch._functorch.aot_autograd.aot_module_simplified",
    ],
)
def test_a_release_that_lacks_a_private_function_gets_stock_and_a_reason(name, monkeypatch, request, capfd):
    def script():
        model = Block(0.3)
        model(torch.randn(4, 8)).square().sum().backward()
        return gradients(model), model.state_dict()

    monkeypatch.delattr(name)
    modules.why_unsupported.cache_clear()
    request.addfinalizer(modules.why_unsupported.cache_clear)
    runner = both_ways(Block, script)
    assert (runner.served, capfd.readouterr()) == (0, ("", ""))
    assert name.rpartition(".")[2] in (modules.why_unsupported() or runner.why_declined)


def test_threads_share_the_traces():
    model, inputs, results = Block().eval(), [torch.randn(2 + number % 3, 8) for number in range(60)], {}

    @torch.inference_mode()
    def work(first):
        for number in range(first, len(inputs), 3):
            results[number] = model(inputs[number])

    with region(Block, STRATEGIES["replay"], dynamic=True) as runner:
        for _ in range(2):  # In the first round, one thread traces while the others run stock.
            threads = [threading.Thread(target=work, args=(first,)) for first in range(3)]
            [each.start() for each in threads], [each.join() for each in threads]
            for number, x in enumerate(inputs):
                with torch.no_grad():
                    assert_close(results.pop(number), Block.forward.__wrapped__(model, x))
    assert (runner.traces, runner.served >= 60) == (1, True)


def test_a_plan_serves_its_kinds_of_call_and_two_are_undone_in_any_order(monkeypatch):
    built, stock, model, x = [], Block.forward, Block().eval(), torch.randn(4, 8)
    for name in ("replay", "compile"):
        build = lambda graph, inputs, name=name: built.append(name) or build_eager(graph, inputs)  # noqa: E731
        monkeypatch.setitem(STRATEGIES, name, Strategy(name, build, fuses=False))
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    with first, second, torch.no_grad():
        call = kind_of_call(model, (x,), {}).digest
        modules.apply_module_regions([Region("module", "Block", "replay", 2.0, call)], first)
        model(x[:1]), Block()(x)
        assert built == []
        model(x)
        modules.apply_module_regions([Region("module", "Later", "compile", 2.0)], second)
        first.close()
        later = type("Later", (nn.Module,), {"forward": lambda self, x: x.sin()})
        assert_close(later()(x), x.sin())
        assert built == ["replay", "compile"]
    assert Block.forward is stock
    assert "__init_subclass__" not in vars(nn.Module)


class Doubled(Block):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_call_through_super_is_not_taken_for_the_modules_own():
    model, x, runner = Doubled().eval(), torch.randn(4, 8), Runner(EAGER)
    with contextlib.ExitStack() as undo, torch.no_grad():
        stock = model(x)
        modules.handle_calls({"Block": {"": runner}, "Doubled": {"": runner}}, undo)
        assert_close((model(x), 2 * Block.forward(model, x)), (stock, stock))
    assert runner.served == 1


def test_the_tracer_is_not_imported_beside_a_file_that_it_would_run(tmp_path, monkeypatch):
    (tmp_path / "profile.py").write_text("raise SystemExit")
    model, x = Block(), torch.randn(4, 8)
    with region(Block) as runner, monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        for name in ("profile", "torch._dynamo"):
            patch.delitem(sys.modules, name, raising=False)
        model(x)
    assert "profile.py" in runner.why_declined


class Cache:
    def __init__(self, layers):
        self.layers = [Past() for _ in range(layers)]
        self.gains = {number: torch.randn(8) for number in range(layers)}


class Past:
    def __init__(self):
        self.keys = torch.randn(2, 8)


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer_idx, self.linear = index, nn.Linear(8, 8)

    def forward(self, x, cache):
        past = cache.layers[self.layer_idx]
        past.keys = torch.cat([past.keys, self.linear(x)])
        x = past.keys.mean(0, keepdim=True) * cache.gains.get(self.layer_idx) / (self.layer_idx + 1)
        return -x if self.layer_idx == 5 else x


def test_one_trace_serves_every_layer_whose_index_takes_the_same_branch():
    @torch.no_grad()
    def script():
        layers, cache, x = [Layer(index) for index in range(8)], Cache(8), torch.randn(1, 8)
        for layer in layers:
            x = layer(x, cache)
        return x, [each.keys for each in cache.layers]

    runner = both_ways(Layer, script)
    assert (runner.traces, runner.served) == (2, 8)
