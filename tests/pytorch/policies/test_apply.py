"""A plan in the live process, through the real dispatcher."""

import copy
import dataclasses
import json
import pickle
import signal
import threading
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import uncliff
from uncliff.model.machine import Machine
from uncliff.model.plan import PlanEntry, Settings, StartupSettings
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.devices import framework_build
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.tensors import describe

NATIVE = ("native-depthwise", "native-convolution", "native-matmul")


@pytest.fixture
def served(monkeypatch):
    """The operators that the native candidates have computed."""
    calls = []

    def counting(build):
        def counted(problem):
            kernel = build(problem)
            return kernel and (lambda *operands: (calls.append(problem.operator), kernel(*operands))[1])

        return counted

    for name in NATIVE:
        candidate = all_candidates()[name]
        monkeypatch.setitem(
            all_candidates(), name, dataclasses.replace(candidate, build=counting(candidate.build))
        )
    return calls


@pytest.fixture
def model():
    torch.manual_seed(0)
    convolutions = (nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Tanh())
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(288, 5))


IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def gradients(model, images=IMAGES):
    output = model(images)
    return output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))


def channels_last(model):
    return gradients(model, IMAGES.contiguous(memory_format=torch.channels_last))


def inference(model):
    with torch.inference_mode():
        return model(IMAGES)


def autocast(model):
    with torch.autocast("cpu"):
        return tuple(each.bfloat16() for each in gradients(model))


def checkpointed(model):
    output = checkpoint(model, IMAGES, use_reentrant=False)
    return torch.autograd.grad(output.sum(), list(model.parameters()))


def double_backward(model):
    images = IMAGES.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(images).square().sum(), images, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(model.parameters()))


def frozen_weights(model):
    return torch.autograd.grad(model(IMAGES).sum(), [layer.bias for layer in (model[0], model[1], model[4])])


def vmapped(model):
    return torch.vmap(model)(IMAGES[:, None])


def into_out(model):
    return torch.mm(IMAGES.flatten(1), IMAGES.flatten(1).t(), out=torch.empty(4, 4))


def on_a_thread(model):
    results = []
    thread = threading.Thread(target=lambda: results.append(gradients(model)))
    thread.start()
    thread.join()
    return results[0]


USES = [gradients, channels_last, inference, autocast, checkpointed, double_backward, frozen_weights, vmapped]
USES += [on_a_thread, into_out]


@pytest.mark.parametrize("use", USES)
def test_results_and_strides_are_stocks(model, plan_for, served, use):
    plan, expected = plan_for(lambda: use(model), *NATIVE), use(model)
    with uncliff.apply(plan):
        actual = use(model)
    tolerance = 0.1 if use is autocast else 1e-4
    assert served
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)


def test_a_plan_switches_on_and_off_and_leaves_the_model_alone(model, plan_for, served):
    plan, saved = plan_for(lambda: gradients(model), *NATIVE), set(model.state_dict())
    with uncliff.apply(plan) as applied:
        gradients(model)
        assert len(served) == 8
        gradients(model, IMAGES[:3])
        assert (len(served), applied.active, set(model.state_dict())) == (8, True, saved)
        assert b"uncliff" not in pickle.dumps(model)
    gradients(model)
    assert (len(served), applied.active) == (8, False)


def test_stocks_errors_are_kept(model, plan_for):
    with uncliff.apply(plan_for(lambda: gradients(model), *NATIVE)):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model[4](torch.ones(4, 287))
        assert model(IMAGES[:0]).shape == (0, 5)


def test_tensors_that_are_not_plain_pass_through(model, plan_for):
    dense, weight = IMAGES.flatten(1), torch.ones(192, 3)
    with uncliff.apply(plan_for(lambda: dense @ weight, *NATIVE)):
        for sparse in (dense.to_sparse(), dense.to_sparse_csr()):
            torch.testing.assert_close(sparse @ weight, dense @ weight, rtol=1e-4, atol=1e-4)
        assert (dense.to("meta") @ weight.to("meta")).is_meta


def test_other_threads_run_during_a_call_that_the_plan_leaves_to_stock(model, plan_for):
    large, ticks = torch.ones(1500, 1500), 0
    with uncliff.apply(plan_for(lambda: gradients(model), *NATIVE)):
        thread = threading.Thread(target=torch.mm, args=(large, large))
        thread.start()
        while thread.is_alive():
            ticks += 1
            time.sleep(0)
    assert ticks > 10


def test_a_candidate_that_raises_falls_back_with_one_warning(model, plan_for, monkeypatch):
    plan, expected = plan_for(lambda: gradients(model), "native-matmul"), gradients(model)
    broken = dataclasses.replace(all_candidates()["native-matmul"], build=lambda problem: lambda *_: 1 / 0)
    monkeypatch.setitem(all_candidates(), "native-matmul", broken)
    with pytest.warns(uncliff.UncliffWarning, match="ZeroDivisionError") as caught, uncliff.apply(plan):
        results = [gradients(model) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("moment", ["build", "call"])
def test_a_signal_handlers_exception_reaches_the_script_and_the_candidate_stays(
    model, plan_for, monkeypatch, moment
):
    plan, real = plan_for(lambda: gradients(model), "native-matmul"), all_candidates()["native-matmul"]
    pending, calls = [moment], []

    def signal_once(now):
        if now in pending:
            pending.clear()
            signal.raise_signal(signal.SIGTERM)

    def build(problem):
        signal_once("build")
        return lambda *operands: (signal_once("call"), calls.append(1), real.build(problem)(*operands))[-1]

    def time_out(*_):
        raise RuntimeError("pre-empted")

    monkeypatch.setitem(all_candidates(), "native-matmul", dataclasses.replace(real, build=build))
    before = signal.signal(signal.SIGTERM, time_out)
    try:
        with warnings.catch_warnings(record=True) as caught, uncliff.apply(plan):
            with pytest.raises(RuntimeError, match="pre-empted"):
                gradients(model)
            gradients(model)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (len(calls), caught) == (3, [])


@pytest.mark.parametrize("name", ["index_add", "index_add_"])
def test_stocks_error_for_a_bad_index_reaches_the_script_and_the_candidate_stays(plan_for, monkeypatch, name):
    calls, ones, good, bad = [], torch.ones(2), torch.tensor([0, 1]), torch.tensor([0, 9])

    def build(problem):
        return lambda *operands: (calls.append(1), stock_kernel(problem)(*operands))[1]

    def after_bad_index():
        target = torch.zeros(3)
        with pytest.raises((IndexError, RuntimeError), match="out of") as error:
            getattr(target, name)(0, bad, ones)
        return error.type, str(error.value), error.value.__context__, target.tolist()

    monkeypatch.setitem(all_candidates(), "checking", Candidate("checking", "", "", build))
    problem = Problem(name, "cpu", tuple(map(describe, (torch.zeros(3), good, ones))), {"dim": 0, "alpha": 1})
    plan = plan_for(lambda: None, entries=[PlanEntry("checking", 2.0, problem, problem.operands[:1])])
    expected = after_bad_index()
    with warnings.catch_warnings(record=True) as caught, uncliff.apply(plan):
        assert after_bad_index() == expected
        target = torch.zeros(3)
        result = getattr(target, name)(0, good, ones)
    assert (result.tolist(), result is target, len(calls), caught) == ([1, 1, 0], name.endswith("_"), 2, [])


def test_candidates_that_fail_to_load_leave_the_job_on_stock(model, plan_for, monkeypatch):
    plan, expected = plan_for(lambda: gradients(model), "native-matmul"), gradients(model)
    monkeypatch.setattr("uncliff.pytorch.policies.planned.all_candidates", lambda: 1 / 0)
    with pytest.warns(uncliff.UncliffWarning, match="ZeroDivisionError"), uncliff.apply(plan):
        torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "machine",
    [Machine("torch 1.0", {}), Machine(framework_build(), {"cpu": "Another CPU"})],
    ids=["build", "device"],
)
def test_a_foreign_plan_is_reported_and_not_used(model, plan_for, served, machine):
    with pytest.warns(uncliff.UncliffWarning, match="was made for"):
        applied = uncliff.apply(plan_for(lambda: gradients(model), *NATIVE, machine=machine))
    gradients(model)
    assert (applied.active, served) == (False, [])


def test_a_start_up_setting_that_comes_too_late_is_named(plan_for):
    plan = plan_for(lambda: None, startup_settings=StartupSettings(flush_denormals=True))
    with pytest.warns(uncliff.UncliffWarning, match="flush_denormals"), uncliff.apply(plan) as applied:
        assert applied.unapplied == ["flush_denormals"]
        assert torch.tensor(1e-40) * 1 != 0


def test_the_thread_cap_holds_against_the_script_and_then_lifts(plan_for):
    before = torch.get_num_threads()
    with uncliff.apply(plan_for(lambda: None, settings=Settings(threads=1))):
        torch.set_num_threads(3)
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


def test_an_old_plans_layout_is_left_to_stock_and_its_entries_apply(model, plan_for, served):
    expected, plan = gradients(model), plan_for(lambda: gradients(model), *NATIVE, layout="channels-last")
    with pytest.warns(uncliff.UncliffWarning, match="layout is left to stock") as caught, uncliff.apply(plan):
        assert model[:3](IMAGES).is_contiguous()
        torch.testing.assert_close(gradients(model), expected, rtol=1e-4, atol=1e-4, check_stride=True)
    assert len(caught) == 1 and served


def test_an_unsafe_entry_applies_only_if_it_was_chosen_as_unsafe(model, plan_for, served, monkeypatch):
    for name in NATIVE[:2]:
        monkeypatch.setitem(
            all_candidates(), name, dataclasses.replace(all_candidates()[name], risk="it leaks")
        )
    plan = plan_for(lambda: gradients(model), *NATIVE)
    with (
        pytest.warns(uncliff.UncliffWarning, match="convolution.*leaks.*depthwise") as caught,
        uncliff.apply(plan),
    ):
        gradients(model)
    assert (len(caught), set(served)) == (1, {"mm", "addmm"})

    stored = json.loads(plan.read_text())
    stored["entries"] = [entry | {"unsafe": True} for entry in stored["entries"]]
    plan.write_text(json.dumps(stored))
    with uncliff.apply(plan):
        gradients(model)
    assert "convolution" in served


def test_an_old_entry_for_a_pass_that_became_unsafe_says_so(plan_for):
    layer = nn.Conv2d(3, 4, 3)
    plan = plan_for(lambda: gradients(layer), "native-winograd-weights")
    plan.write_text(plan.read_text().replace("native-winograd-weights", "native-winograd"))
    with pytest.warns(uncliff.UncliffWarning, match="now need --unsafe-fixes.*weights"), uncliff.apply(plan):
        gradients(layer)


def test_200_steps_follow_the_same_loss_curve_and_repeat_bit_for_bit(model, plan_for, served):
    def train():
        trained, generator, losses = copy.deepcopy(model), torch.Generator().manual_seed(0), []
        optimizer = torch.optim.AdamW(trained.parameters(), 3e-3)
        for _ in range(200):
            images = torch.randn(4, 3, 8, 8, generator=generator)
            loss = nn.functional.mse_loss(trained(images), images[:, 0, 3, :5])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses)

    plan, stock = plan_for(lambda: gradients(model), *NATIVE), train()
    with uncliff.apply(plan):
        planned, again = train(), train()
    assert len(served) == 2 * 200 * 8
    assert stock[-20:].mean() < stock[:20].mean() / 2
    torch.testing.assert_close(planned, stock, rtol=1e-3, atol=0)
    assert torch.equal(planned, again)


def test_dropout_and_batch_norm_leave_stocks_state(plan_for):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(0.3))
        own = torch.empty(3, 4, 40).bernoulli_(0.7, generator=torch.Generator().manual_seed(1))
        model(torch.randn(3, 2, 42)).mul(own).square().sum().backward()
        return model.state_dict(), model[0].weight.grad, torch.rand(4)

    expected, plan = train(), plan_for(train, "native-batch-norm", "native-dropout-mask")
    assert "native-batch-norm" in plan.read_text()
    with uncliff.apply(plan):
        torch.testing.assert_close(train(), expected, rtol=1e-4, atol=1e-4)
