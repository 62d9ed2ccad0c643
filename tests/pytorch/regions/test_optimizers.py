import contextlib
import copy
import itertools
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from tests.examples import MACHINE
from uncliff.inprocess.events import Updated
from uncliff.model.plan import Plan, Region
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.regions import optimizers
from uncliff.pytorch.regions.optimizers import apply_optimizer_regions
from uncliff.run.proof.pytorch_experiments import optimizer_trials

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 1e-2),
    "amsgrad": lambda parameters: torch.optim.Adam(parameters, 1e-2, weight_decay=0.1, amsgrad=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-2, foreach=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, 0.1, weight_decay=0.01),
}


@contextlib.contextmanager
def planned(form):
    with contextlib.ExitStack() as undo:
        apply_optimizer_regions(
            [Region("optimizer", rule, form, 2.0) for rule in ("adam", "adamw", "sgd")], undo
        )
        yield


def train(make_optimizer, steps=200):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 3))
    model.to(memory_format=torch.channels_last)
    optimizer, losses = make_optimizer(model.parameters()), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for _ in range(steps):
        x = torch.randn(8, 2, 4, 4)
        loss = (model(x) - x.flatten(1)[:, :3]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses, optimizer.state_dict(), [each.grad for each in model.parameters()]


def fused_calls(work):
    native = mock.patch.object(optimizers, "adam_update", wraps=optimizers.adam_update)
    with torch.profiler.profile() as profiler, native as update:
        work()
    stock = sum(each.count for each in profiler.key_averages() if each.key.startswith("aten::_fused_"))
    return stock + update.call_count


@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_form_gives_stocks_losses_state_and_groups(name, form):
    steps = 200 if form == "fused" else 10
    losses, state, gradients = train(OPTIMIZERS[name], steps)
    with planned(form):
        own_losses, own_state, own_gradients = train(OPTIMIZERS[name], steps)
        assert bool(fused_calls(lambda: train(OPTIMIZERS[name], 2))) == (form == "fused")
    assert own_losses == pytest.approx(losses, rel=1e-4)
    assert pickle.loads(pickle.dumps(own_state))["param_groups"] == state["param_groups"]
    torch.testing.assert_close(own_state["state"], state["state"], rtol=1e-3, atol=1e-5, check_stride=True)
    torch.testing.assert_close(own_gradients, gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["transposed gradient", "bfloat16", "tensor rate", "nesterov", "sparse"])
def test_an_update_that_would_differ_stays_on_stock(kind):
    parameter = nn.Parameter(torch.ones(4, 4, dtype=torch.bfloat16 if kind == "bfloat16" else torch.float32))
    gradient = torch.arange(16.0).view(4, 4).to(parameter.dtype)
    parameter.grad = {"transposed gradient": gradient.t(), "sparse": gradient.to_sparse()}.get(kind, gradient)
    rate = torch.tensor(0.1) if kind == "tensor rate" else 0.1
    nesterov = {"momentum": 0.9, "nesterov": True} if kind == "nesterov" else {}
    optimizer = torch.optim.SGD([parameter], rate, **nesterov)
    with planned("fused"):
        assert fused_calls(lambda: (optimizer.step(), optimizer.step())) == 0


@pytest.mark.skipif(bool(library.unavailable_reason()), reason="the native kernels are not built")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.Adam(parameters, 1e-2),  # In float16 it divides by zero.
        lambda parameters: torch.optim.Adam(parameters, 1e-2, (0.3, 0.9), 1e-3, weight_decay=0.1),
        lambda parameters: torch.optim.AdamW(parameters, 1e-1, eps=1e-4, weight_decay=0.5),
    ],
)
def test_adam_in_half_precision_rounds_as_the_loop_does(make, dtype):
    def trained():
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(size).to(dtype)) for size in ((129, 70), (3,), (0,))]
        optimizer = make(parameters)
        for _ in range(4):
            for each in parameters:
                each.grad = (torch.randn(each.shape) * 10 ** (-4 * torch.rand(each.shape))).to(dtype)
            with torch.profiler.profile() as profiler:
                optimizer.step()
        state = [each for parameter in parameters for each in optimizer.state[parameter].values()]
        looped = any(each.key == "aten::addcdiv_" for each in profiler.key_averages())
        return torch.cat([each.detach().flatten().float() for each in (*parameters, *state)]), looped

    expected, _ = trained()
    with planned("fused"):
        actual, looped = trained()
    assert not looped
    # Whether a compiler fuses a multiplication with an addition moves a rare last bit.
    assert actual.isclose(expected, 0, 0, equal_nan=True).float().mean() > 0.999
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-3, equal_nan=True)


def test_a_graph_that_is_used_after_an_update_still_raises():
    parameter = nn.Parameter(torch.ones(3))
    loss = parameter.square().sum()
    loss.backward(retain_graph=True)
    with planned("fused"):
        torch.optim.Adam([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_nothing_is_left_behind():
    module = sys.modules["torch.optim.adam"]
    before = copy.copy(vars(module))
    with planned("fused"):
        assert vars(module) != before
    assert vars(module) == before


def test_the_forms_take_turns_in_the_script(record):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    recording = record(lambda: (model(torch.ones(2)).sum().backward(), optimizer.step()), 4, "optimizers")
    assert [each.form for each in recording.events(Updated)] == ["fused", "loop", "foreach", "fused"]


def test_the_best_form_is_judged_over_all_groups():
    seconds = {1: {"loop": 8, "fused": 1, "foreach": 9}, 2: {"loop": 1, "fused": 2, "foreach": 0.5}}
    updates = [Updated("adam", group, "loop", *each) for group in seconds for each in seconds[group].items()]
    (trial,) = optimizer_trials([*updates, Updated("adam", 1, "loop", "fused", 50)])
    assert (trial.rule, trial.stock_form, trial.form, trial.speedup) == ("adam", "loop", "fused", 3)
    assert not optimizer_trials([each for each in updates if each.group == 2 and each.form != "foreach"])


def test_stocks_sensitivity_is_measured_to_the_rounding_of_a_planned_update(record):
    def trained(plan):
        parameter = nn.Parameter(torch.linspace(1, 2, 100))
        optimizer, state = torch.optim.Adam([parameter]), torch.get_rng_state()
        record(lambda: (parameter.sum().backward(), optimizer.step()), 3, "perturb", plan)
        assert torch.equal(state, torch.get_rng_state())
        return parameter.detach()

    plan = Plan(machine=MACHINE, regions=[Region("optimizer", "adam", "fused", 2.0)])
    assert 0 < (trained(plan) - trained(Plan(machine=MACHINE))).abs().max() < 2e-6


def test_plans_that_end_out_of_order_leave_stock_behind():
    def functions():
        return sys.modules["torch.optim.adam"]._single_tensor_adam, nn.utils.clip_grad_norm_

    stock, first, second = functions(), planned("loop"), planned("fused")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert fused_calls(lambda: train(OPTIMIZERS["adam"], 1)) == 1
    second.__exit__(None, None, None)
    assert functions() == stock


@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("scale", [0.01, 100.0, float("inf"), float("nan")])
def test_each_form_of_clipping_gives_stocks_norm_and_gradients(form, scale):
    def clipped():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3).requires_grad_(False))
        (scale * model(torch.randn(2, 5)).sum()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type=3)
        return norm, [each.grad for each in model[0].parameters()]

    stock = clipped()
    with contextlib.ExitStack() as undo, torch.profiler.profile() as profiler:
        apply_optimizer_regions([Region("optimizer", "clipping", form, 2.0)], undo)
        torch.testing.assert_close(clipped(), stock, rtol=0, atol=0, equal_nan=True)
    scales_at_once = any(each.key == "aten::_foreach_mul_" for each in profiler.key_averages())
    assert scales_at_once == (form == "foreach" or (form == "fused" and scale != 0.01))


@pytest.mark.parametrize(
    ("scale", "largest"), [(1e-3, 9), (100.0, 9), (1e30, 9), (float("nan"), 9), (1.0, 5_000_000)]
)
def test_the_euclidean_norm_of_many_gradients_is_stocks(scale, largest):
    def clipped():
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.empty(size)) for size in (7, 0, 70_001, 256, 513, (), largest)]
        for each in parameters:
            each.grad = scale * torch.randn(each.shape)
        return nn.utils.clip_grad_norm_(parameters, 1), [each.grad for each in parameters]

    stock = clipped()
    with contextlib.ExitStack() as undo:
        apply_optimizer_regions([Region("optimizer", "clipping", "fused", 2.0)], undo)
        torch.testing.assert_close(clipped(), stock, rtol=1e-5, atol=0, equal_nan=True)


def test_parameters_that_have_taken_different_numbers_of_steps():
    def trained():
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(size)) for size in (30_001, 5, 777)]
        optimizer = torch.optim.AdamW(parameters, 0.1)
        for step in range(3):
            for each in parameters[: step + 1]:
                each.grad = torch.randn(each.shape)
            optimizer.step()
        return parameters, optimizer.state_dict()["state"]

    stock = trained()
    with planned("fused"):
        torch.testing.assert_close(trained(), stock, rtol=1e-6, atol=1e-6)


def test_parameters_that_share_memory_are_updated_one_after_the_other():
    def trained():
        shared = torch.ones(100_000)
        parameters = [nn.Parameter(shared), nn.Parameter(shared[1:])]
        for each in parameters:
            each.grad = torch.ones_like(each)
        torch.optim.AdamW(parameters, 0.1, weight_decay=1).step()
        return shared

    stock, results = trained(), []
    with planned("fused"):
        assert fused_calls(lambda: results.append(trained())) == 2
    torch.testing.assert_close(results, [stock])


def test_without_a_plan_the_fastest_form_is_kept_after_a_few_turns(monkeypatch):
    seconds = itertools.cycle([3.0, 1.0])  # The loop goes first, and then the fused form.
    monkeypatch.setattr(optimizers, "timed_on", lambda call, device: (call(), next(seconds)))
    with contextlib.ExitStack() as undo:
        optimizers.settle_optimizers(lambda: True, undo)
        assert fused_calls(lambda: train(OPTIMIZERS["adam"], 10)) == 3 + 4
