import re

import pytest
from msgspec.structs import replace

from tests.examples import evidence_of, operand, product, profiled
from uncliff.model.plan import Settings, StartupSettings, entries_from
from uncliff.model.profile import CallSite, OperatorProfile, SlowLine, WholeRun
from uncliff.model.race import Entrant, Race, Winner
from uncliff.model.report import Agreement, Proof, Speedup
from uncliff.model.trials import AutogradTrial, DenormalTrial, ProcessTrials, ThreadTrial
from uncliff.operators.problem import Problem
from uncliff.render.facts import facts_of
from uncliff.render.markdown import to_markdown
from uncliff.rules.reporting import report_of

PROBLEM = product(1000, 1000, 1000)  # 20 ms at the limit.


def report(evidence):
    return report_of(evidence, "train.py", None)


def codes(evidence):
    return [(finding.code, finding.severity) for finding in report(evidence).findings]


def with_winner(evidence, speedup):
    winner = Winner("onednn", "oneDNN", "MKL is slow", speedup, 1e-7)
    evidence.races = [Race(PROBLEM, 1.0, [], winner, (operand(1000, 1000),))]
    evidence.plan = replace(evidence.plan, entries=entries_from(evidence.races))
    return evidence


def proven(evidence, speedup, status="agree"):
    evidence.speedup = speedup
    evidence.proof = Proof([], 1.0, 1 / speedup.median, 100, 100, Agreement(status, "losses", 1e-6, None, 1))
    return evidence


def test_a_step_near_the_limit_is_healthy_with_no_finding():
    found = report(evidence_of(profiled(PROBLEM, 0.025)))
    assert (found.verdict, found.findings, found.shares_of_limit) == ("healthy", [], [pytest.approx(0.8)])


def test_a_cliff_with_no_fix_is_slow_and_says_what_was_tried():
    evidence = evidence_of(profiled(PROBLEM, 1.0))
    evidence.races = [Race(PROBLEM, 1.0, [Entrant("onednn", "slower")])]
    found = report(evidence)
    assert found.verdict == "slow"
    assert "2% of this CPU's limit" in found.findings[0].message
    assert "tried onednn" in found.findings[0].fix


def test_an_operator_that_was_quick_in_its_race_is_no_cliff():
    evidence = evidence_of(profiled(PROBLEM, 1.0))
    evidence.races = [Race(PROBLEM, 0.03, [])]
    assert codes(evidence) == []


def test_a_proven_plan_names_the_layers_the_line_and_the_saving():
    operator = profiled(PROBLEM, 1.0, modules=["stages.2.0.fc", "stages.2.1.fc"], pass_="weight gradient")
    found = report(proven(with_winner(evidence_of(operator), 4.0), Speedup(3.9, 3.7, 4.1)))
    (finding,) = found.findings
    assert found.verdict == "faster"
    assert found.summary.startswith(
        "3.9x faster with the plan (1.00 s -> 0.26 s a step, 95% interval 3.7-4.1x)"
    )
    assert (finding.layer, finding.location, finding.saves_seconds) == (
        "stages.2.*.fc (2)",
        "train.py:7",
        0.75,
    )
    assert "weight gradient" in finding.message


def test_what_too_many_threads_cost_is_not_charged_to_the_kernel():
    evidence = with_winner(evidence_of(profiled(PROBLEM, 1.0)), 2.0)
    evidence.races = [replace(evidence.races[0], stock_seconds=0.05, entrants=[Entrant("onednn", "won")])]
    evidence.trials = ProcessTrials(2, threads=ThreadTrial(32, 2, 20.0))
    savings = {finding.code: finding.saves_seconds for finding in report(evidence).findings}
    assert savings == pytest.approx({"thread-oversubscription": 0.95, "slow-kernel": 0.025})
    evidence.plan = replace(evidence.plan, settings=Settings(threads=2))
    assert evidence.expected_step_seconds() == pytest.approx(0.025)


def step_of(*calls, **times):
    """Each call is an operator's name, its options, its operand's shape, its seconds and its count."""
    operators = []
    for name, options, shape, seconds, count in calls:
        problem = Problem(name, "cpu", (operand(*shape),), options)
        site = CallSite("forward", None, "train.py", 7)
        operators.append(
            OperatorProfile(
                problem, [site], "ATen", count, seconds * count, seconds, outputs=problem.operands
            )
        )
    evidence = evidence_of(*operators)
    step = evidence.profile.step
    other = times.get("compiled_seconds", 0) + times.get("waiting_seconds", 0)
    seconds = step.seconds + other + times.get("python_seconds", 0)
    evidence.profile = replace(
        evidence.profile, step=replace(step, seconds=seconds, other_seconds=other, **times)
    )
    return evidence


LARGE = (1000, 2500)  # 10 MB: reading it takes 1 ms at the limit.
ARGMAX = ("argmax", {"dim": 1, "keepdim": False}, LARGE, 0.1, 1)


def test_one_slow_operator_of_any_kind_is_named_with_its_distance_from_the_limit():
    found = report(step_of(ARGMAX, ("relu", {}, LARGE, 0.002, 1), python_seconds=0.001))
    (finding,) = found.findings
    assert (found.verdict, finding.code, finding.severity) == ("slow", "slow-kernel", "warning")
    assert "1% of this CPU's limit" in finding.message
    assert finding.evidence[0].startswith("argmax, forward, 1000x2500")
    assert finding.location == "train.py:7"


@pytest.mark.parametrize("name", ["sort", "mylib::scan"])
def test_an_operator_whose_limit_is_out_of_reach_is_named_without_an_alarm(name):
    evidence = step_of((name, {"dim": 1, "descending": False}, LARGE, 0.2, 1))
    assert (report(evidence).verdict, codes(evidence)) == ("inconclusive", [("slow-kernel", "info")])


def test_a_costly_operator_with_no_fix_comes_before_a_small_saving():
    evidence = step_of(ARGMAX, system_seconds=0.01, page_faults=5000)
    evidence.plan = replace(evidence.plan, settings=Settings(keep_freed_memory=True))
    assert codes(evidence) == [("slow-kernel", "warning"), ("page-faults", "info")]
    assert "largest part is argmax" in report(evidence).summary


def test_light_operators_near_their_memory_limit_are_healthy():
    evidence = step_of(
        ("relu", {}, LARGE, 0.003, 20), ("t", {}, LARGE, 1e-6, 20), ("normal_", {}, LARGE, 0.03, 1)
    )
    assert (report(evidence).verdict, codes(evidence)) == ("healthy", [])


def test_page_faults_are_not_charged_to_a_light_operator():
    relu = ("relu", {}, LARGE, 0.025, 4)
    assert codes(step_of(relu)) == [("slow-kernel", "warning")]
    assert codes(step_of(relu, system_seconds=0.16)) == []


@pytest.mark.parametrize(
    ("count", "times", "advice"),
    [
        (2000, {"python_seconds": 0.02}, "a larger batch"),
        (2000, {"python_seconds": 0.001}, "a larger batch"),
        (5, {"python_seconds": 0.1}, "cProfile"),
        (5, {"waiting_seconds": 0.1}, "a sleep"),
        (5, {"compiled_seconds": 0.1}, None),
    ],
)
def test_overhead_gets_the_advice_that_fits_its_cause(count, times, advice):
    findings = report(step_of(("relu", {}, (8, 8), 3e-6, count), **times)).findings
    assert [advice in each.fix for each in findings] == ([True] if advice else [])


def test_the_parts_add_up_to_the_one_figure_shown_for_stock():
    evidence = step_of(ARGMAX, python_seconds=0.02, waiting_seconds=0.03, compiled_seconds=0.05)
    found = report(proven(evidence, Speedup(1.0, 0.9, 1.1)))
    assert sorted(found.charts[0].bars["stock"].values()) == pytest.approx([0.1, 0.15, 0.25, 0.5])
    line = dict(facts_of(found))["Stock step"]
    assert re.match(r"1\.00 s: [\w -]+ 50%, compiled kernels 25%, waiting 15%, Python 10% \(", line)


def test_an_unproven_plan_claims_no_speedup():
    evidence = with_winner(evidence_of(profiled(PROBLEM, 1.0)), 4.0)
    evidence.unproven = "--no-confirm was given"
    assert (report(evidence).verdict, report(evidence).speedup) == ("inconclusive", None)


def test_a_kept_plan_whose_interval_holds_1_is_not_called_faster():
    found = report(proven(with_winner(evidence_of(profiled(PROBLEM, 1.0)), 4.0), Speedup(1.3, 0.9, 1.8)))
    assert found.verdict == "inconclusive"
    assert "kept" in found.summary


def test_a_dropped_plan_is_inconclusive_and_promises_no_saving():
    evidence = proven(with_winner(evidence_of(profiled(PROBLEM, 1.0)), 4.0), Speedup(1.3, 0.9, 1.8))
    evidence.drop_plan("its gain could not be told from noise")
    found = report(evidence)
    assert (found.verdict, found.findings[0].saves_seconds) == ("inconclusive", None)


def test_a_script_that_goes_nan_is_told_so_beside_its_diagnosis():
    evidence = with_winner(evidence_of(profiled(PROBLEM, 1.0), first_non_finite_step=1), 4.0)
    found = report(proven(evidence, Speedup(3.9, 3.7, 4.1), "non-finite"))
    assert [finding.code for finding in found.findings] == ["slow-kernel", "non-finite"]
    assert "cannot be compared" in found.summary


def test_first_calls_alone_raise_no_alarm():
    found = report(evidence_of(profiled(PROBLEM, 0.3), steps=1))
    assert (found.verdict, found.findings) == ("inconclusive", [])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"data": 0.1, "loader_workers": 0}, [("input-bound", "warning")]),
        ({"data": 0.001, "loader_workers": 0}, []),
        ({"other": 1.0}, [("overhead-bound", "info")]),
        ({"recompiles": [1]}, []),
        ({"recompiles": [1, 2, 3]}, [("recompiles", "warning")]),
        ({"host_syncs": {"train.py:9": 1.0}}, []),
        ({"host_syncs": {"train.py:9": 64.0}}, [("host-sync", "info")]),
    ],
)
def test_causes_in_the_script(fields, expected):
    assert codes(evidence_of(profiled(PROBLEM, 0.025), **fields)) == expected


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        (ProcessTrials(2, threads=ThreadTrial(32, 2, 5.0)), [("thread-oversubscription", "warning")]),
        (ProcessTrials(2, denormals=DenormalTrial(PROBLEM, 20.0, 0.025)), [("denormals", "warning")]),
        (
            ProcessTrials(2, autograd=AutogradTrial((1.0, 1.0), (200, 100))),
            [("autograd-in-inference", "info")],
        ),
        (ProcessTrials(2, autograd=AutogradTrial((1.02, 1.0), (101, 100))), []),
    ],
)
def test_causes_found_by_experiment(trials, expected):
    evidence = evidence_of(profiled(PROBLEM, 0.025))
    evidence.trials = trials
    assert codes(evidence) == expected


def test_threads_that_fit_the_cpus_are_too_many_only_once_the_plan_has_fewer():
    evidence = evidence_of(profiled(PROBLEM, 0.04))
    evidence.trials = ProcessTrials(8, threads=ThreadTrial(8, 4, 1.6))
    assert codes(evidence) == []
    evidence.plan = replace(evidence.plan, settings=Settings(threads=4))
    (finding,) = report(evidence).findings
    assert (finding.code, finding.severity, finding.fix) == ("too-many-threads", "info", "at most 4 threads")
    assert finding.saves_seconds == pytest.approx(0.015)


def test_flushing_denormals_asks_for_unsafe_fixes_until_it_is_planned():
    evidence = evidence_of(profiled(PROBLEM, 0.025))
    evidence.trials = ProcessTrials(2, denormals=DenormalTrial(PROBLEM, 20.0, 0.025))
    assert "--unsafe-fixes" in report(evidence).findings[0].fix
    evidence.plan = replace(evidence.plan, startup_settings=StartupSettings(flush_denormals=True))
    assert "--unsafe-fixes" not in report(evidence).findings[0].fix


@pytest.mark.parametrize(("warm_seconds", "expected"), [(0.021, [("shape-churn", "info")]), (0.058, [])])
def test_new_shapes_are_a_finding_only_where_they_cost(warm_seconds, expected):
    problems = [product(1000 + rows, 1000, 1000) for rows in range(4)]
    evidence = evidence_of(*(profiled(each, 0.015, calls=0.25, share_of_steps=0.25) for each in problems))
    evidence.races = [Race(problems[-1], warm_seconds, [])]
    assert codes(evidence) == expected


def test_a_product_that_the_script_repeats_has_a_finding_of_its_own():
    causes = {"onednn": "MKL is slow", "reused-results": "the script repeats it"}
    operators = [profiled(product(1000, 1000, size), 1.0) for size in (1000, 900)]
    evidence = evidence_of(*operators)
    evidence.races = [
        Race(each.problem, 1.0, [], Winner(name, name, cause, 3.0, 1e-7), each.outputs)
        for each, (name, cause) in zip(operators, causes.items(), strict=True)
    ]
    evidence.plan = replace(evidence.plan, entries=entries_from(evidence.races))
    assert {each.message.rpartition(": ")[2] for each in report(evidence).findings} == set(causes.values())


def with_profile(evidence, **fields):
    evidence.profile = replace(evidence.profile, **fields)
    return evidence


def test_slow_lines_are_for_the_script_and_fixed_kernels_for_the_plan():
    lines = [SlowLine("a.py:9", 0.5, "load of json"), SlowLine("a.py:4", 0.1), SlowLine("a.py:2", 0.01)]
    evidence = with_winner(evidence_of(profiled(PROBLEM, 1.0), other=0.7), 4.0)
    found = report(with_profile(evidence, slow_lines=lines))
    assert [(each.code, each.severity, each.location, each.fixed_by) for each in found.findings] == [
        ("slow-kernel", "warning", "train.py:7", "plan"),
        ("slow-python", "warning", "a.py:9", "script"),
        ("slow-python", "info", "a.py:4", "script"),
    ]
    assert re.search(
        r"## In the plan.*train\.py:7.*## Change your script.*load of json", to_markdown(found), re.S
    )


def test_the_gain_for_the_whole_run_leaves_its_start_up_alone():
    evidence = proven(with_winner(evidence_of(profiled(PROBLEM, 1.0)), 4.0), Speedup(4.0, 3.7, 4.1))
    run = WholeRun(
        {"start-up": 4.0, "warm-up steps": 1.0, "steps": 9.0}, finished=False, unreached_model="Vocoder"
    )
    found = report(with_profile(evidence, whole_run=run, step_seconds=[1.0] * 8, warm_up_steps=1))
    assert dict(found.facts)["Gain for the whole run"].startswith(
        "about 2.0x (12.0 s -> 6.00 s), an estimate"
    )
    assert "before Vocoder ran" in found.notes[0]


def test_a_report_of_very_many_operators_keeps_the_costliest_and_all_of_their_time():
    found = report(evidence_of(*(profiled(product(rows, 8, 8), rows * 1e-6) for rows in range(900, 0, -1))))
    layers, operators = found.tables[:2]
    assert len(found.profile.operators) == len(found.shares_of_limit) == len(operators.rows) == 600
    assert sum(row[1] for row in layers.rows) == pytest.approx(found.profile.step.heavy_operator_seconds)
    assert "300 cheaper ones" in operators.note


@pytest.mark.parametrize(
    ("seconds", "high", "verdict"),
    [(0.025, 1.12, "healthy"), (0.025, 1.3, "inconclusive"), (0.06, 1.12, "inconclusive")],
)
def test_near_the_limit_a_proof_that_leaves_little_room_is_healthy(seconds, high, verdict):
    evidence = proven(evidence_of(profiled(PROBLEM, seconds)), Speedup(1.0, 0.9, high))
    evidence.drop_plan("its gain could not be told from noise")
    assert report(evidence).verdict == verdict
