import pytest
from msgspec.structs import replace

from tests.examples import entry, evidence_of, product, profiled
from uncliff.inprocess.events import GpuBusy, Mark, State, Totals
from uncliff.model.machine import Machine
from uncliff.model.plan import EntryIndex, Plan
from uncliff.model.profile import SlowLine
from uncliff.model.race import Race
from uncliff.model.trials import CpuTrial, MachineLoad
from uncliff.operators.sizes import SizeRange
from uncliff.rules.script import overhead
from uncliff.rules.tables import step_parts
from uncliff.run.planning.machine_load import CpuClocks, load_between
from uncliff.run.proof.gpu_experiments import observe_gpu
from uncliff.run.recording.gpu_profile import with_raced_times
from uncliff.run.recording.recording import Recording


def run_of(seconds, *events, on_gpu=True, status=0):
    ends = [sum(seconds[: step + 1]) for step in range(len(seconds))]
    marks = [Mark("optimizer", "", end, end, Totals(device_peak_bytes=int(on_gpu))) for end in ends]
    return Recording([*marks, *events], status, 1.0)


def observed(runs, device="cuda:0", first=None):
    evidence = evidence_of(profiled(replace(product(64, 64, 64), device=device), 0.02), other=0.03)
    evidence.plan = Plan(machine=Machine("torch", {device.partition(":")[0]: "A GPU"}))
    observe_gpu(evidence, first or run_of([1, 0.05]), runs and (lambda first, mode, plan: runs[mode]), print)
    return evidence


def test_the_step_comes_from_a_run_that_neither_waits_nor_profiles():
    step = observed({"activity": run_of([2, 0.01, 0.01, 0.015], GpuBusy(0.004, 300))}).profile.step
    assert (step.seconds, step.gpu_busy_seconds, step.gpu_launches) == pytest.approx((0.01, 0.004, 300))
    assert step.heavy_operator_seconds + step.other_seconds == pytest.approx(step.seconds)


def test_a_smaller_last_step_does_not_make_the_gpu_look_idle():
    step = observed({"activity": run_of([2, 0.1, 0.1, 0.01], GpuBusy(0.009, 300))}).profile.step
    assert step.gpu_busy_seconds == pytest.approx(0.09)


def test_a_script_with_a_profiler_of_its_own_gets_no_second():
    step = observed(
        {"time": run_of([2, 0.01, 0.01])}, first=run_of([1], State(uses_profiler=True))
    ).profile.step
    assert (step.seconds, step.gpu_busy_seconds) == (pytest.approx(0.01), None)


def test_a_profiler_that_crashes_the_script_is_named_and_the_step_is_timed_without_it():
    evidence = observed({"activity": run_of([2], status=-11), "time": run_of([2, 0.01, 0.01])})
    assert evidence.profile.step.seconds == pytest.approx(0.01)
    assert evidence.profiler_fails and "profiler" in evidence.notes[0]


@pytest.mark.parametrize("runs", [None, dict.fromkeys(("activity", "time"), run_of([2, 0.01], status=1))])
def test_a_step_that_could_not_be_timed_again_says_so(runs):
    evidence = observed(runs)
    assert evidence.profile.step.seconds == 0.05 and "real one is shorter" in evidence.notes[0]


@pytest.mark.parametrize(("stayed_on_gpu", "trial"), [(False, CpuTrial(0.5, 0.25)), (True, None)])
def test_mps_is_compared_with_the_cpu_only_if_the_script_ran_there(stayed_on_gpu, trial):
    runs = {"activity": run_of([2, 0.5, 0.5]), "on-cpu": run_of([1, 0.25, 0.25], on_gpu=stayed_on_gpu)}
    assert observed(runs, "mps:0").trials.on_cpu == trial


def test_a_race_removes_the_delay_of_waiting_but_not_a_slower_kernel():
    quick, slow = profiled(product(8, 8, 8), 0.02, calls=100), profiled(product(9, 9, 9), 0.1)
    races = [Race(each.problem, 5e-5, [], timed_on_gpu=True) for each in (quick, slow)]
    profile = with_raced_times(evidence_of(quick, slow).profile, races)
    assert [each.seconds_per_step for each in profile.operators] == pytest.approx([0.0995, 0.005])


def test_an_entry_serves_every_card_and_no_other_kind_of_device():
    own = entry(sizes=SizeRange((8, 32, 16), (64, 32, 16)))
    index = EntryIndex([replace(own, problem=replace(own.problem, device="cuda:0"))])
    for rows in (64, 20):
        found = [bool(index.find(replace(product(rows, 32, 16), device=each))) for each in ("cuda:3", "cpu")]
        assert found == [True, False]


def test_uncliffs_own_use_of_the_machine_is_not_foreign():
    start = CpuClocks(4, wall=100, busy=50, stolen=1, own=2)
    assert load_between(start, CpuClocks(4, wall=110, busy=85, stolen=6, own=22)) == MachineLoad(4, 1.5, 0.5)
    assert load_between(start, start._replace(wall=100.2, busy=50.8)) is None


def test_the_first_steps_search_is_left_out_of_the_peak():
    marks = [
        Mark("optimizer", "", end, end, Totals(device_peak_bytes=peak)) for end, peak in enumerate((80, 3, 2))
    ]
    assert [Recording(each, 0, 1.0).scarce_memory_bytes for each in (marks, marks[:1])] == [3, 80]


def test_the_waits_at_thousands_of_light_operators_come_off_those_and_not_off_the_heavy_ones():
    heavy = profiled(replace(product(512, 512, 512), device="cuda:0"), 0.08 + 10 * 3e-5, calls=10)
    light = profiled(replace(product(8, 8, 8), device="cuda:0"), 0.02 + 4000 * 3e-5, calls=4000)
    evidence = evidence_of(light, heavy, other=0.2)
    evidence.profile = replace(
        evidence.profile,
        step=replace(evidence.profile.step, waiting_seconds=0.05),
        slow_lines=[SlowLine("train.py:9", 0.105, small_calls=4000), SlowLine("train.py:3", 0.01)],
    )
    evidence.plan = Plan(machine=Machine("torch", {"cuda": "A GPU"}))
    observe_gpu(evidence, run_of([1, 0.42]), lambda *_: run_of([2, 0.1, 0.1]), print)
    profile = evidence.profile
    assert [each.seconds_per_step for each in profile.operators] == pytest.approx([0.08, 0.02], rel=0.01)
    assert sum(step_parts(profile).values()) == pytest.approx(0.1)
    assert [each.seconds for each in profile.slow_lines] == pytest.approx([0.025, 0.01], rel=0.01)


@pytest.mark.parametrize(("busy_seconds", "found"), [(0.095, False), (0.02, True)])
def test_kernels_that_no_operator_launched_are_not_overhead(busy_seconds, found):
    evidence = evidence_of(profiled(replace(product(64, 64, 64), device="cuda:0"), 0.02), other=0.08)
    step = replace(evidence.profile.step, gpu_busy_seconds=busy_seconds)
    evidence.profile = replace(evidence.profile, step=step)
    assert any(overhead(evidence)) is found
