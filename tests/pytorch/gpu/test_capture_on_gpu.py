import functools
import threading
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tests.pytorch.gpu.card.device import Card
from tests.pytorch.profiles import heavy
from uncliff.model.evidence import has_roofline
from uncliff.model.profile import OperatorProfile
from uncliff.model.timing import KernelTime
from uncliff.operators.naming import kind_of
from uncliff.pytorch.capture.observed_calls import ObservedCall
from uncliff.pytorch.capture.values import digest_output
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.devices.gpus import CudaGpu
from uncliff.pytorch.devices.kernel_recording import RecordedLaunch, busy_seconds, by_kernel
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.rules.reporting import report_of
from uncliff.run.planning.planning import evidence_from
from uncliff.run.recording.profiling import profile_of


def queued_work(device):
    """A call that leaves the device work, and that work's seconds."""
    if device == "cpu":
        return functools.partial(Card.current.launch, 0.03), 0.03
    values = torch.rand(2**26, device=device)

    def work():
        for _ in range(50):
            values.cos_()

    return work, min(timed_on(work, device)[1] for _ in range(3))


def test_work_that_the_host_did_not_wait_for_counts_in_the_step(record, device):
    work, seconds = queued_work(device)
    model, inputs = nn.Linear(4, 4).to(device), torch.ones(2, 4, device=device)
    model.register_forward_hook(lambda *_: work())
    # Reading the output waits for the device, and does so while the script's clock stands still.
    recording = record(lambda: model(inputs), times=4, mode="time")
    assert min(recording.step_seconds) > 0.5 * seconds
    assert recording.marks[-1].totals.gpu_wait_seconds > seconds


def test_each_pass_is_recorded_with_the_scripts_flags_and_variables(record, device, monkeypatch):
    monkeypatch.setenv("MIOPEN_LOG_LEVEL", "1")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)).to(device)
    torch.backends.cudnn.deterministic = True
    recording = record(lambda: model(torch.ones(2, 3, 8, 8, device=device)).sum().backward())
    monkeypatch.delenv("MIOPEN_LOG_LEVEL")
    profile = profile_of(recording)
    assert sorted((site.module, site.pass_) for each in heavy(profile) for site in each.sites) == [
        ("0", "forward"),
        ("0", "weight gradient"),
        ("1", "forward"),
        ("1", "input gradient"),
        ("1", "weight gradient"),
    ]
    assert all(each.flags.deterministic and not each.fixed_weight for each in profile.operators)
    assert (profile.on_gpu, profile.environment) == (True, {"MIOPEN_LOG_LEVEL": "1"})


def test_a_checkpoint_recomputed_on_another_thread_keeps_its_layers_names(record, device):
    model = nn.Sequential(*(nn.Conv1d(size, size + 1, 1) for size in range(1, 7))).to(device)

    def on_new_thread(call):
        """Each new thread numbers autograd's nodes from zero, as a GPU's backward thread does."""
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.late = model[:3], model[3:]

        def forward(self, x):
            return checkpoint(self.late, self.early(x), use_reentrant=True)

    net, losses = Net(), []

    def step():
        on_new_thread(lambda: losses.append(net(torch.ones(1, 1, 4, device=device)).sum()))
        on_new_thread(losses[-1].backward)

    operators = profile_of(record(step)).operators
    layers = {
        each.problem.operand(2).shape[1]: each.sites[0].module
        for each in operators
        if "weight" in each.problem.operator
    }
    assert layers == {1: "early.0", 2: "early.1", 3: "early.2", 4: "late.3", 5: "late.4", 6: "late.5"}


def test_graph_capture_is_neither_timed_nor_read_nor_a_step(record, device):
    if device.startswith("mps"):
        pytest.skip("MPS has no graph capture")

    def capturing():
        return Card.current.capturing() if device == "cpu" else torch.cuda.graph(torch.cuda.CUDAGraph())

    model, inputs = nn.Linear(4, 4).to(device).requires_grad_(False), torch.ones(2, 4, device=device)

    def step():
        model(inputs)
        with capturing():
            assert digest_output(model(inputs)) == []

    recording = record(step)
    assert (len(recording.steps), [each.calls_per_step for each in profile_of(recording).operators]) == (
        3,
        [1],
    )


def test_each_operator_that_falls_back_is_timed_and_only_the_first_is_shown(record, card):
    model = nn.Linear(4, 4)
    text = "The operator 'aten::{}' is not currently supported on the MPS backend and will fall back to run on the CPU."

    def step():
        values = torch.ones(2, 4)
        for name, line in (("trace", 7), ("trace", 7), ("frac", 9)):
            getattr(values, name)()
            warnings.warn_explicit(text.format(name), UserWarning, "/a/train.py", line)
        model(values)

    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        fallbacks = profile_of(record(step, times=4)).cpu_fallbacks
    assert {(each.operator, each.location, each.calls) for each in fallbacks} >= {("trace", "train.py:7", 2)}
    assert ({each.operator for each in fallbacks}, shown) == ({"trace", "frac"}, [text.format("trace")])


def test_a_script_that_names_mps_can_be_run_on_the_cpu(record):
    devices = []

    def step():
        model = nn.Linear(4, 4).to(torch.device("mps"))
        devices.append(
            model(torch.ones(2, 4, device="mps:0") + torch.ones(4).to("mps", torch.float32)).device.type
        )

    record(step, times=1, mode="on-cpu")
    assert devices == ["cpu"]


def test_the_scripts_own_profiler_is_noticed(record):
    model = nn.Linear(4, 4)

    def profiled():
        with torch.profiler.profile():
            model(torch.ones(2, 4))

    assert record(profiled, times=1).state.uses_profiler
    assert not record(lambda: model(torch.ones(2, 4)), times=1).state.uses_profiler


def test_overlapping_kernels_keep_the_gpu_busy_once():
    launches = [
        RecordedLaunch(5, 6, "a"),
        RecordedLaunch(0, 3, "b"),
        RecordedLaunch(1, 2, "a"),
        RecordedLaunch(2.5, 4, "c"),
    ]
    assert busy_seconds(launches) == 5
    assert by_kernel(launches)[:2] == [KernelTime("b", 1, 3), KernelTime("a", 2, 2)]


def test_a_script_that_turns_benchmark_mode_off_is_noticed(record):
    model = nn.Linear(4, 4)

    def turned_off():
        torch.backends.cudnn.benchmark = False
        model(torch.ones(2, 4))

    assert record(turned_off, times=1).state.disables_benchmark
    assert not record(lambda: model(torch.ones(2, 4)), times=1).state.disables_benchmark


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_waits_are_counted_whatever_the_script_does_with_warnings(record, monkeypatch, action):
    at_start, model = [], nn.Linear(4, 4)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_call", at_start.append)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)

    def step():
        if at_start:
            warnings.simplefilter(action)
            warnings.showwarning = lambda *_: pytest.fail("it reached the script's log")
            at_start.pop()()
        warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, "/a/train.py", 7)
        model(torch.ones(2, 4))

    with warnings.catch_warnings():
        assert profile_of(record(step)).host_syncs == {"train.py:7": 1}


def test_what_a_first_call_borrows_is_not_the_steps_memory(record, real_gpu):
    model, sizes = nn.Linear(4, 4).to(real_gpu), iter([2**30])

    def step():
        torch.empty(next(sizes, 1), dtype=torch.uint8, device=real_gpu)
        model(torch.ones(2, 4, device=real_gpu))

    assert 0 < record(step, mode="time").scarce_memory_bytes < 2**30


def test_an_allocator_without_statistics_is_no_error(monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: index == 1, raising=False)
    CudaGpu("cuda:1").restart_peak()
    assert CudaGpu.in_use() == ["cuda:1"]


def test_a_copy_from_the_host_is_not_held_to_the_gpus_bandwidth():
    with FakeTensorMode():
        operands = (torch.empty(2**20, device="cuda:0"), torch.empty(2**20))
    problem = ObservedCall(schema_of("copy_"), None, True, operands, {}).problem()
    assert (kind_of(problem), problem.device) == ("copy between devices", "cuda:0")
    assert not has_roofline(OperatorProfile(problem, [], "", 1, 1.0, 1.0))


def test_the_thread_that_pins_a_loaders_batches_is_no_part_of_the_step(record):
    model, batch = nn.Linear(4, 4), torch.ones(2, 4)

    def pin():
        batch.cos()

    pin.__module__ = "torch.utils.data._utils.pin_memory"

    def step():
        for target in (pin, batch.sin):
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
        model(batch)

    assert {each.problem.operator for each in profile_of(record(step)).operators} & {"cos", "sin"} == {"sin"}


@pytest.mark.parametrize("broken", [False, True])
def test_a_broken_event_timer_is_a_finding(record, card, broken):
    card.model.event_milliseconds = -1.78 if broken else None
    model = nn.Linear(4, 4)
    report = report_of(evidence_from(record(lambda: model(torch.ones(2, 4)))), "train.py", None)
    assert ("gpu-timer-broken" in {each.code for each in report.findings}) is broken
