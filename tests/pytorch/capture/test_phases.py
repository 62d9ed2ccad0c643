import contextlib
import inspect
import itertools
import sys
import threading
import time
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.pytorch.profiles import heavy
from uncliff.cli.ipython import CellLog
from uncliff.inprocess.events import Job, Limit, decode_events
from uncliff.operators.problem import WEIGHT_GRADIENT
from uncliff.pytorch.capture.session import start_recording
from uncliff.run.recording.profiling import profile_of
from uncliff.run.recording.recording import Recording
from uncliff.system.usage import process_usage


def lines_of(function, *words):
    source, first = inspect.getsourcelines(function)
    return {first + place for place, text in enumerate(source) if any(word in text for word in words)}


def slow_line_numbers(recording):
    return {int(each.location.rpartition(":")[2]): each for each in profile_of(recording).slow_lines}


def test_slow_lines_are_named_with_the_library_that_they_call(record):
    model = nn.Linear(4, 4)

    def step():
        threading.Event().wait(0.05)
        model(torch.ones(2, 4))
        time.sleep(0.05)

    found = slow_line_numbers(record(step, times=5))
    assert found.keys() == lines_of(step, "wait", "sleep")
    assert found[min(found)].callee.endswith("wait of threading")


def test_sampling_leaves_no_thread_and_no_setting_behind(record):
    before = (sys.getswitchinterval(), threading.active_count())
    record(lambda: time.sleep(0.03), times=1)
    assert (sys.getswitchinterval(), threading.active_count()) == before


def test_the_time_of_a_model_and_of_its_data_goes_to_no_line(record):
    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            time.sleep(0.03)
            return torch.ones(4)

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)))
    source = "lambda *_: time.sleep(0.03)"
    model.register_forward_hook(eval(compile(source, "site-packages/zoo.py", "eval"), {"time": time}))
    batches = iter(torch.utils.data.DataLoader(Data(), sampler=range(9)))
    assert not slow_line_numbers(record(lambda: model(next(batches)).sum().backward(), times=4))


def test_a_loop_over_elements_is_named(record):
    model = nn.Linear(4, 501)

    @torch.no_grad()
    def step():
        scores = model(torch.ones(4))
        return [score > 0 for score in scores]

    recording = record(step)
    for mark in recording.marks:
        mark.calls = {index: (count, count * 1e-6) for index, (count, _) in mark.calls.items()}
    (line,) = lines_of(step, "score > 0")
    assert slow_line_numbers(recording)[line].small_calls == 501


def test_an_operator_in_a_librarys_model_has_that_models_line(record):
    library = {"nn": nn}
    source = "class Model(nn.Sequential):\n    def forward(self, x):\n        return self[0](x)"
    exec(compile(source, str(Path("site-packages/zoo/net.py")), "exec"), library)
    model = library["Model"](nn.Linear(4, 4))
    sites = {
        site for each in heavy(profile_of(record(lambda: model(torch.ones(2, 4))))) for site in each.sites
    }
    assert {(site.file, site.line) for site in sites} == {(str(Path("zoo/net.py")), 3)}


@pytest.mark.parametrize(("period", "switches_mode"), [(3, True), (3, False), (1, True)])
def test_evaluation_is_no_part_of_a_training_step(record, period, switches_mode):
    model, teacher, numbers = nn.Linear(4, 4), nn.Linear(4, 5).eval(), itertools.count(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        if switches_mode:
            with torch.no_grad():
                teacher(torch.ones(2, 4))
        model.train()(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        if next(numbers) % period == 0:
            with torch.no_grad():
                model.train(not switches_mode)(torch.ones(7, 4))
                time.sleep(0.01)
                model(torch.ones(7, 4))

    recording = record(step, times=4)
    profile = profile_of(recording)
    shapes = {operand.shape for each in heavy(profile) for operand in each.problem.operands}
    assert (len(recording.steps), (7, 4) in shapes, (4, 5) in shapes) == (4, False, switches_mode)
    assert recording.evaluation_seconds >= 0.01
    assert list(profile.phases) == ["forward", "backward", "optimizer", "outside the model"]
    assert sum(profile.phases.values()) == pytest.approx(1)


def test_a_forward_pass_in_eval_mode_stays_in_the_step_that_learns_from_it(record):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(torch.ones(7, 4))

    steps = record(step).steps
    assert [[mark.model.gradients for mark in each.marks if mark.model] for each in steps] == [[True]] * 3


class Decoder(nn.Linear):
    pass


class Stop(BaseException):
    pass


class StoppingLog(CellLog):
    def stop(self, *, enough_steps=False):
        if enough_steps:
            raise Stop


def stopped_after(steps, script):
    log = StoppingLog(600)
    with contextlib.ExitStack() as undo, contextlib.suppress(Stop), torch.no_grad():
        recorder = start_recording(Job("profile", Limit(600, 600, steps=steps), -1), log, log, undo)
        undo.callback(recorder.save_progress)
        script()
    return Recording(decode_events(log.lines), 0, 0.0)


@pytest.mark.parametrize(("pictures", "steps"), [(1, 1), (9, 4)])
def test_a_decoder_after_a_loop_is_reached(pictures, steps):
    denoiser, pipeline = nn.Linear(4, 4), types.SimpleNamespace(vae=nn.Sequential(Decoder(4, 9)))

    def script():
        for _ in range(pictures):
            for _ in range(12):
                latent = denoiser(torch.ones(2, 4))
            pipeline.vae[0](latent)

    profile = profile_of(stopped_after(4, script))
    calls = {each.problem.operand(-1).shape: each.calls_per_step for each in heavy(profile)}
    assert (len(profile.step_seconds), calls) == (steps, {(4, 4): 12, (4, 9): 1})
    assert {"Linear", "Decoder"} < profile.phases.keys()


def test_a_decoder_that_outlasts_the_budget_is_still_profiled():
    class Endless(nn.Linear):
        def forward(self, latent):
            super().forward(latent)
            raise Stop

    denoiser, decoder = nn.Linear(4, 4), Endless(4, 9)

    def script():
        for _ in range(12):
            latent = denoiser(torch.ones(2, 4))
        decoder(latent)

    profile = profile_of(stopped_after(4, script))
    assert {each.problem.operand(-1).shape for each in heavy(profile)} == {(4, 4), (4, 9)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_looking_ahead_survives_scripted_and_lazy_models_and_broken_proxies():
    class Proxy:
        __dict__ = property(lambda self: 1 / 0)

    model, lazy, proxy = nn.Linear(4, 4), nn.LazyLinear(4), Proxy()
    decoder = torch.jit.script(nn.Sequential(nn.Linear(4, 9)))

    def script():
        for _ in range(12):
            latent = model(torch.ones(2, 4))
        return decoder(latent), lazy, proxy

    assert len(stopped_after(4, script).steps) == 1


def test_a_model_that_the_code_ahead_never_names_is_not_awaited():
    model, unused = nn.Linear(4, 4), nn.Linear(4, 4)

    def script():
        unused.eval()
        for _ in range(12):
            model(torch.ones(2, 4))

    assert len(stopped_after(4, script).steps) == 4


class Learner:
    def __init__(self):
        self.model = nn.Sequential(nn.Conv1d(2, 2, 3).requires_grad_(False), nn.Linear(6, 1))

    def unfreeze(self):
        self.model.requires_grad_()

    def fit(self):
        for _ in range(3):
            self.model(torch.ones(1, 2, 8)).sum().backward()

    def fine_tune(self):
        self.fit()
        self.unfreeze()

    def tune_head(self):
        options = types.SimpleNamespace(unfreeze=False)
        Learner.fit(self)
        return options.unfreeze


def test_layers_that_the_script_unfreezes_later_are_measured_learning(record):
    recording = record(Learner().fine_tune, times=1)
    assert recording.state.unfrozen
    assert WEIGHT_GRADIENT in {each.problem.operator for each in profile_of(recording).operators}


def test_layers_stay_frozen_in_a_script_that_leaves_them_so(record):
    learner = Learner()
    assert not record(learner.tune_head, times=1).state.unfrozen
    assert learner.model[0].weight.grad is None


def test_a_lone_step_is_not_charged_with_the_page_faults_of_start_up(record):
    model, before = nn.Linear(4, 4), process_usage().page_faults
    assert profile_of(record(lambda: model(torch.ones(4)), times=1)).step.page_faults < before / 4
