"""What the proof makes of runs whose figures are given."""

import itertools
import random

import pytest
from msgspec.structs import replace

from tests.examples import MACHINE, entry, evidence_of, product, profiled
from uncliff.inprocess.events import Checked, Digest, Mark, Stopped, Totals
from uncliff.model.plan import Plan, Region, Settings, StartupSettings
from uncliff.model.race import Race, Winner
from uncliff.rules.reporting import report_of
from uncliff.run.proof import confirm as confirm_module
from uncliff.run.proof.confirm import Confirmer, RepeatFailed
from uncliff.run.proof.proving import prove
from uncliff.run.recording.recording import Recording

PLAN = Plan(machine=MACHINE, settings=Settings(keep_freed_memory=True), entries=[entry()])


def run(seconds=1.0, peak=1000, loss=2.0, status=0, packed=0):
    totals, digests = (
        Totals(peak_memory_bytes=peak, packed_weight_bytes=packed),
        [Digest("loss", "float32", [loss])],
    )
    marks = [Mark("optimizer", "o", 0, seconds * step, totals, {}, digests) for step in range(1, 6)]
    return Recording(marks, status, 5 * seconds + 1)


def confirm(with_plan, plan=PLAN):
    class Script:
        ranks = 2  # So that the arms run one after the other.

        def repeat(self, first, mode, plan):
            return with_plan(plan) if plan and mode == "time" else run()

    return Confirmer(Script(), run(), lambda: 60.0, lambda label: None).confirm(plan)


def test_a_real_gain_stands():
    found = confirm(lambda plan: run(seconds=0.5))
    assert (found.objection, found.plan, found.speedup.median) == (None, PLAN, pytest.approx(2))


def test_a_step_that_traced_is_no_sample():
    marks = [
        Mark("optimizer", "o", 0, end, Totals(tracing_seconds=4.0 * (end > 1)), {}, run().marks[0].digests)
        for end in (0.5, 1.0, 1.001, 1.501, 2.001)
    ]
    rounds = confirm(lambda plan: Recording(marks, 0, 7.0)).proof.rounds
    assert min(min(each.plan_seconds) for each in rounds) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("figures", "objection"),
    [({"seconds": 0.99}, "gains nothing"), ({"seconds": 0.5, "loss": 2.5}, "losses changed")],
)
def test_what_does_not_pay_or_changes_results_is_objected_to(figures, objection):
    assert objection in confirm(lambda plan: run(**figures)).objection


@pytest.mark.parametrize("framework", ["torch 2.13", "tensorflow 2.22"])
@pytest.mark.parametrize(
    ("losses", "why"),
    [
        (lambda number: [], "no loss or output"),
        (lambda number: [None] * 5, "NaN or infinite"),
        (lambda number: [[2.0], *[None] * 4], "NaN or infinite"),
        (lambda number: [[number + 1.0]] * 5, "from one stock run to the next"),
        (lambda number: [[2.0], *[[number + 1.0]] * 4], "from one stock run to the next"),
        (lambda number: [[2.0], [1.0], *[None] * 3], None),
    ],
)
def test_a_plan_whose_results_could_not_be_compared_is_dropped(framework, losses, why):
    numbers = itertools.count()

    class Script:
        ranks = 2  # So that the arms run one after the other.

        def repeat(self, first, mode, plan):
            digests = [[Digest("loss", "float32", each)] for each in losses(next(numbers))] or [[]] * 5
            seconds, totals = 0.5 if plan else 1.0, Totals(peak_memory_bytes=1000)
            marks = [
                Mark("optimizer", "o", 0, seconds * n, totals, {}, each) for n, each in enumerate(digests, 1)
            ]
            return Recording(marks, 0, 6.0)

    evidence = evidence_of()
    evidence.plan = Plan(machine=replace(MACHINE, framework=framework), settings=Settings(threads=1))
    prove(
        evidence,
        Confirmer(Script(), Script().repeat(None, "profile", None), lambda: 60.0, lambda label: None),
    )
    assert evidence.plan.empty == bool(why)
    assert why in evidence.dropped if why else evidence.dropped is None


def test_the_allocator_setting_goes_first_when_memory_grows():
    found = confirm(lambda plan: run(0.5, peak=1400 if plan.settings.keep_freed_memory else 1050))
    assert (found.objection, found.plan.settings, found.plan.entries) == (None, Settings(), PLAN.entries)


def test_native_fixes_stay_if_dropping_the_others_saves_enough_memory():
    native = replace(entry(rows=16), candidate="native-matmul")
    plan = Plan(machine=MACHINE, entries=[entry(), native])
    found = confirm(lambda plan: run(0.5, peak=1400 if len(plan.entries) > 1 else 1050), plan)
    assert (found.objection, found.plan.entries) == (None, [native])


def test_memory_that_nothing_saves_is_objected_to_unless_it_is_packed_weights():
    assert "memory grew by 40%" in confirm(lambda plan: run(0.5, peak=1400)).objection
    assert confirm(lambda plan: run(0.5, peak=1400, packed=380)).objection is None


def test_a_script_that_fails_with_the_plan_blames_it():
    with pytest.raises(RepeatFailed, match="with the plan") as failure:
        confirm(lambda plan: run(status=-11))
    assert failure.value.blames_plan


def test_a_script_that_stalls_part_way_with_the_plan_blames_it():
    with pytest.raises(RepeatFailed, match="stalled after 3 of 5 steps") as failure:
        confirm(lambda plan: Recording([*run(0.5).marks[:3], Stopped("budget")], 0, 50))
    assert failure.value.blames_plan


def test_benchmark_mode_goes_before_the_entries_when_memory_grows():
    def with_plan(plan):
        return run(0.5, peak=1400 if plan.startup_settings.cudnn_benchmark else 1050)

    found = confirm(with_plan, replace(PLAN, startup_settings=StartupSettings(cudnn_benchmark=True)))
    assert (found.objection, found.plan) == (None, replace(PLAN, settings=Settings()))


def steps_of(times, values, of="loss", dtype="float32", kind="optimizer", events=()):
    totals, ends = Totals(peak_memory_bytes=1000), [0, *itertools.accumulate(times)]
    marks = [
        Mark(kind, "o", start, end, totals, {}, [Digest(of, dtype, [value])])
        for (start, end), value in zip(itertools.pairwise(ends), values, strict=True)
    ]
    return Recording([*events, *marks], 0, ends[-1] + 1)


class InTurns:
    """A script whose runs `repeat(mode, plan)` makes up."""

    ranks = 1

    def __init__(self, monkeypatch, repeat, *, shares=True):
        self.repeat, self.rounds = lambda first, mode, plan: repeat(mode, plan), 0

        def run_in_turns(runner, first, plan):
            self.rounds += 1
            return (repeat("time", None), repeat("time", plan)) if shares else None

        monkeypatch.setattr(confirm_module, "can_take_turns", lambda *_: True)
        monkeypatch.setattr(confirm_module, "run_in_turns", run_in_turns)

    def report(self, entries=PLAN.entries, seconds_left=60.0, earlier=None):
        evidence = evidence_of(profiled(product(1000, 1000, 1000), 0.05))
        evidence.plan = Plan(machine=MACHINE, entries=entries)
        evidence.races = [Race(each.problem, 1.0, [], Winner("a", "a", "a", 2.0, 0.0)) for each in entries]
        confirmer = Confirmer(self, self.repeat(None, "profile", None), lambda: seconds_left, lambda _: None)
        prove(evidence, confirmer, experiment=False, earlier=earlier)
        self.plan = evidence.plan
        return report_of(evidence, "job.py", None)


def noisy(gain, noise=0.15):
    generator = random.Random(1)

    def repeat(mode, plan):
        times = [0.25 / (gain if plan else 1) * generator.lognormvariate(0, noise) for _ in range(8)]
        return steps_of(times, [2.0] * 8)

    return repeat


def test_rounds_go_on_until_the_gain_shows_and_the_figures_agree(monkeypatch):
    script = InTurns(monkeypatch, noisy(1.25))
    found = script.report()
    assert (found.verdict, script.rounds > 1) == ("faster", True)
    assert found.proof.stock_step_seconds / found.proof.plan_step_seconds == pytest.approx(
        found.speedup.median
    )


def test_a_proof_that_runs_out_of_time_keeps_the_plan_and_can_be_continued(monkeypatch):
    script = InTurns(monkeypatch, noisy(1.17))
    first = script.report(seconds_left=-100)
    assert (first.verdict, script.plan.empty, script.rounds) == ("inconclusive", False, 1)
    second = script.report(earlier=first.proof)
    assert (second.verdict, second.proof.rounds[0]) == ("faster", first.proof.rounds[0])


def test_healthy_needs_a_measurement_that_rules_a_gain_out(monkeypatch):
    quiet = InTurns(monkeypatch, noisy(1.0, noise=0.01)).report()
    assert quiet.verdict == "healthy"
    assert "beyond the limit goes to matrix product (60% of the step)" in quiet.summary
    assert InTurns(monkeypatch, noisy(0.8, noise=0.5)).report(seconds_left=-100).verdict == "inconclusive"


def test_a_script_that_cannot_run_twice_at_once_is_proven_in_serial_rounds(monkeypatch):
    script = InTurns(monkeypatch, noisy(2.0, noise=0.01), shares=False)
    found = script.report()
    assert (found.verdict, found.proof.in_turns, script.rounds) == ("faster", False, 1)


def test_the_entry_at_fault_goes_and_the_rest_is_proven(monkeypatch):
    good, bad = entry(rows=8), entry(rows=16, candidate="wrong")

    def repeat(mode, plan):
        entries = plan.entries if plan else []
        calls = [Checked(number, each != bad, 0.3) for number, each in enumerate(entries)]
        loss = 3.0 if mode == "time" and bad in entries else 2.0
        return steps_of([0.5 if plan else 1.0] * 8, [loss] * 8, events=calls if mode == "check" else ())

    script = InTurns(monkeypatch, repeat)
    found = script.report([bad, good])
    assert (found.verdict, script.plan.entries) == ("faster", [good])
    assert ['"wrong"' in each.message for each in found.findings if each.code == "results-changed"] == [True]
    assert (script.report([bad]).verdict, script.plan.empty) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("outputs", "checked_outputs", "calls", "kept"),
    [
        ([1.0, 1.001, 1.03, 1.5], [1.0] * 4, [Checked(0, True, 1e-6)], True),
        ([1.0, 1.001, 1.03, 1.03], [1.0] * 4, [Checked(0, False, 1e-3, 1e-7)], False),
        ([1.0, 1.001, 1.03, 1.5], [1.0] * 4, [], False),
        ([1.5] * 4, [1.0] * 4, [Checked(0, True, 1e-6)], False),
        ([1.0, 1.5, 1.5, 1.5], [1.0, 1.5, 1.5, 1.5], [Checked(0, True, 1e-6)], False),
    ],
)
def test_a_loop_that_feeds_on_its_output_is_judged_call_by_call(
    monkeypatch, outputs, checked_outputs, calls, kept
):
    def repeat(mode, plan):
        values = checked_outputs if mode == "check" else outputs if plan else [1.0] * 4
        return steps_of([0.3 if plan else 1.0] * 4, values, "output", kind="module", events=calls)

    found = InTurns(monkeypatch, repeat).report()
    assert (found.verdict == "faster", "agree to 1e-06, call by call" in found.summary) == (kept, kept)
    assert any(each.code == "results-changed" for each in found.findings) != kept


def test_a_one_shot_script_is_proven_on_its_only_step(monkeypatch):
    def repeat(mode, plan):
        return steps_of([1.0 if plan else 1.5], [1.0], "output", kind="module")

    assert InTurns(monkeypatch, repeat).report(seconds_left=60.0).verdict == "faster"


def test_a_region_that_changes_the_losses_goes_and_the_entries_stay():
    plan = replace(PLAN, regions=[Region("optimizer", "Adam", "fused", 2.0)])
    found = confirm(lambda plan: run(0.5, loss=2.5 if plan.regions else 2.0), plan)
    assert (found.objection, found.plan) == (None, PLAN)


def test_memory_that_grows_only_in_later_rounds_costs_a_setting_and_not_the_plan():
    peaks = itertools.chain([1100], itertools.repeat(1400))
    found = confirm(lambda plan: run(0.95, peak=next(peaks) if plan.settings.keep_freed_memory else 1000))
    assert (found.objection, found.plan.settings, found.plan.entries) == (None, Settings(), PLAN.entries)


@pytest.mark.parametrize(("seconds_left", "is_changed"), [(2.0, False), (2.0, True), (60.0, False)])
def test_short_of_time_the_checks_start_up_beside_the_race_of_regions(seconds_left, is_changed, monkeypatch):
    alone = []

    def made_up(mode, plan):
        events = [Checked(0, True, 1e-7)] * (mode == "check")
        return steps_of([0.5 if plan else 1.0] * 6, [1.0] * 6, "output", kind="generate", events=events)

    script = InTurns(monkeypatch, lambda mode, plan: alone.append(mode) or made_up(mode, plan))
    monkeypatch.setattr(confirm_module, "run_in_sequence", lambda _, __, *both: [made_up(*it) for it in both])
    confirmer = Confirmer(script, made_up("profile", None), lambda: seconds_left, lambda _: None)
    plan = Plan(machine=MACHINE, entries=[entry()])
    confirmer.repeat_and_check("Racing regions", "regions", plan, plan)
    found = confirmer.confirm(PLAN if is_changed else plan)
    assert found.proof.agreement.by_call
    assert ("regions" in alone, "check" in alone) == (seconds_left > 2, seconds_left > 2 or is_changed)
