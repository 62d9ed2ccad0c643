import json

import pytest
from msgspec.structs import replace

from tests.examples import evidence_of as evidence_of_run
from tests.examples import operand, profiled
from tests.reading import analyse_file
from tests.trace.kineto import (
    A100,
    ELEMENTWISE,
    GEMM,
    IGEMM,
    MI250X,
    NAIVE,
    SHARED,
    Trace,
    healthy,
    needs_shared,
)
from uncliff.bench.stored import StepRow, step_table
from uncliff.diff.reporting import compare
from uncliff.errors import UncliffError
from uncliff.formats.storage import to_json
from uncliff.model.machine import Machine
from uncliff.model.profile import CallSite
from uncliff.model.report import Report
from uncliff.operators.problem import Problem
from uncliff.repro.case import case_of
from uncliff.repro.issue import issue_of
from uncliff.repro.verification import Verification
from uncliff.trace.collection import collect
from uncliff.trace.profile import evidence_of
from uncliff.trace.reporting import report_of


@pytest.fixture
def diff(tmp_path):
    def saved(side, name):
        if isinstance(side, Trace):
            return side.save(tmp_path / name)
        (tmp_path / name).write_text(side if isinstance(side, str) else to_json(side))
        return tmp_path / name

    return lambda a, b: compare(saved(a, "a.json"), saved(b, "b.json"))


def rows_of(outcome):
    table = outcome.report.tables[0]
    return [dict(zip((each.title for each in table.columns), row, strict=True)) for row in table.rows]


def codes_of(outcome):
    return [each.code for each in outcome.report.findings]


def blank(command, **fields):
    return Report(command=command, subject="x", verdict="measured", summary="", findings=[], **fields)


@needs_shared
@pytest.mark.parametrize("order", [1, -1])
def test_attention_is_berts_largest_loss_on_the_mi300x(order):
    outcome = compare(*[SHARED / "bert_h100.json.gz", SHARED / "bert_mi300.json.gz"][::order])
    report, rows = outcome.report, rows_of(outcome)
    assert "MI300X VF) takes 1.26x" in report.summary
    assert "largest loss is attention" in report.summary
    assert (rows[0]["kind"], rows[0]["change"]) == ("attention", pytest.approx(order * 76.25e-6, rel=1e-3))
    assert sum(row["change"] for row in rows) == pytest.approx(order * (390.7485e-6 - 309.4377e-6), rel=1e-3)
    assert {row["match"] for row in rows} == {None}
    assert (report.findings[0].code, report.findings[0].problem.operator) == (
        "device-gap",
        "scaled_dot_product_attention",
    )
    assert "MI300X" in report.machine.devices["cuda"]


@needs_shared
def test_the_vendors_convolutions_meet():
    rows = rows_of(compare(SHARED / "vit_h100.json.gz", SHARED / "vit_mi300.json.gz"))
    (row,) = (row for row in rows if row["kind"] == "convolution")
    assert (row["A"], row["B"]) == pytest.approx((129.6e-6, 53.117e-6), rel=1e-3)


def test_a_cliff_on_another_vendors_card_with_other_step_counts(diff):
    slow = Trace()
    for _ in slow.steps(7):
        slow.product(1600)
        slow.convolution((NAIVE, 5000))
        slow.light("element-wise tanh", 20)
    outcome = diff(healthy(A100, steps=2), slow)
    rows, report = rows_of(outcome), outcome.report
    assert [(row["kind"], round(row["change"] * 1e6), row["match"]) for row in rows] == [
        ("convolution", 4900, None),
        ("matrix product", 600, None),
        ("element-wise tanh", 20, "only in B"),
        ("element-wise relu", -10, "only in A"),
    ]
    assert sum(row["of the gap"] for row in rows) == pytest.approx(1)
    assert report.charts[0].end_seconds == pytest.approx(6620e-6)
    # The product is as much slower as the cards' peaks are apart, so it is no finding.
    assert rows[1]["B by the peaks"] == pytest.approx(1e-3 * 312 / 191.5)
    assert [(each.code, each.layer) for each in report.findings] == [
        ("device-gap", "convolution"),
        ("naive-kernel", "convolution"),
    ]
    assert "explains 13% of the gap" in dict(report.facts)["Peaks"]


def test_the_same_trace_is_the_same(diff):
    outcome = diff(healthy(), healthy())
    assert (outcome.report.verdict, outcome.slowdown, outcome.report.findings) == ("same", 0, [])


def test_overlap_has_a_row_so_that_the_rows_add_up(diff):
    overlapped = healthy(steps=1)
    next(each for each in overlapped.events if each["name"] == IGEMM)["ts"] -= 500
    rows = rows_of(diff(healthy(steps=1), overlapped))
    assert (rows[0]["operator"], sum(row["change"] for row in rows)) == (
        "overlap, counted once",
        pytest.approx(-1e-4),
    )


def test_another_batch_size_or_dtype_is_warned_of(diff):
    larger = Trace(dtype="float")
    for _ in larger.steps(3):
        larger.product(2000, rows=8192)
        larger.convolution((IGEMM, 200), batch=16)
    outcome = diff(healthy(), larger)
    assert outcome.report.findings[0].message == (
        "the batch size differs: 8 in A, 16 in B; the dtype differs: float16 in A, float32 in B"
    )
    assert [row["match"] for row in rows_of(outcome)] == ["other batch", "other batch", "only in A"]


def test_a_side_without_shapes_or_operators_is_met_on_its_terms(diff):
    bare = healthy()
    bare.events = [each for each in bare.events if each["cat"] != "cpu_op"]
    for other in (healthy(shapes=False), bare):
        rows = rows_of(diff(healthy(), other))
        assert [(row["match"], row["change"]) for row in rows] == [(None, pytest.approx(0))] * 3


def test_unmarked_steps_are_counted_from_the_calls(diff):
    unmarked = Trace()
    unmarked.light("zero_", 1)
    for _ in range(6):
        unmarked.product(1000)
        unmarked.convolution((IGEMM, 100))
        unmarked.light("relu", 10)
    outcome = diff(healthy(), unmarked)
    assert outcome.slowdown == pytest.approx(0, abs=1e-3)
    assert "6 times" in outcome.report.notes[0]


@pytest.mark.parametrize(("card", "slowdown"), [(None, 1.0), (A100, 0.0)])
def test_idle_time_is_a_regression_only_on_the_same_card(diff, card, slowdown):
    a, b = Trace(), Trace(*filter(None, [card]))
    for trace in (a, b):
        for _ in trace.steps(2):
            trace.now += 1000 * (trace is b)
            trace.kernel(ELEMENTWISE, 1000)
    assert diff(a, b).slowdown == pytest.approx(slowdown, abs=0.02)


def test_saved_reports_compare_as_their_traces_do(diff, tmp_path):
    slower = healthy()
    for event in slower.events:
        event["dur"] -= 400 * (event["name"] == GEMM)
    direct = diff(slower, healthy())
    a, b = (report_of(collect([tmp_path / name]), name) for name in ("a.json", "b.json"))
    assert codes_of(direct) == ["regression"]
    assert diff(a, json.dumps(json.loads(to_json(b)), sort_keys=True)) == direct


def test_reports_of_runs(diff, tmp_path):
    profile = evidence_of(analyse_file(healthy().save(tmp_path / "t.json"))).profile
    operators = [replace(profile.operators[0], seconds_per_step=3e-3), profile.operators[1]]
    later = replace(
        profile, operators=operators, step=replace(profile.step, seconds=profile.step.seconds + 2.5e-3)
    )
    rows = rows_of(diff(blank("run", profile=profile), blank("run", profile=later)))
    assert [(row["operator"].partition(" 4096")[0], round(row["change"] * 1e6)) for row in rows[:2]] == [
        ("matrix product", 2000),
        ("outside these operators", 500),
    ]


def bench(**cells):
    rows = [
        StepRow(
            name,
            "training",
            "cpu",
            "float32",
            8,
            None,
            "stock",
            "ok" if seconds else "out of memory",
            seconds,
            0.05,
        )
        for name, seconds in cells.items()
    ]
    return blank("bench", tables=[step_table(rows, "")], machine=Machine("torch", {"cpu": "EPYC"}))


@pytest.mark.parametrize(
    ("later", "slowdown", "codes"),
    [
        ({"resnet": 1.04, "vit": 2.0}, 0.0, []),
        ({"resnet": 1.5, "vit": 1.0}, 0.5, ["regression"]),
        ({"resnet": 1.0, "vit": None}, float("inf"), ["regression"]),
        ({"resnet": 1.0}, 0.0, ["unequal-work"]),
    ],
)
def test_benchmarks_are_judged_by_their_worst_clear_loss(diff, later, slowdown, codes):
    outcome = diff(bench(resnet=1.0, vit=2.0), bench(**later))
    assert (outcome.slowdown, codes_of(outcome)) == (slowdown, codes)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (blank("doctor"), "holds no times"),
        (bench(resnet=1.0), "is a benchmark"),
        ('{"format": "uncliff-plan"}', "a plan"),
        ("hello", "is no trace"),
    ],
)
def test_what_cannot_be_compared_is_refused(diff, other, cause):
    with pytest.raises(UncliffError, match=cause):
        diff(healthy(), other)


def test_a_loss_that_is_made_up_for_is_only_a_note(diff):
    moved = Trace()
    for _ in moved.steps(3):
        moved.product(900)
        moved.convolution((IGEMM, 200))
        moved.light("relu", 10)
    report = diff(healthy(), moved).report
    assert (report.verdict, [each.severity for each in report.findings]) == ("same", ["info"])


def test_a_cause_that_b_has_cured_cannot_be_reproduced_as_bs(diff):
    slow = Trace()
    for _ in slow.steps(3):
        slow.convolution((NAIVE, 90_000))
    for sides, of_b in (((slow, healthy()), False), ((healthy(), slow), True)):
        (finding,) = (each for each in diff(*sides).report.findings if each.code == "naive-kernel")
        assert (finding.problem is not None) == of_b


def test_which_layer_is_slowest_changes_neither_batch_nor_dtype(diff):
    a, b = Trace(), Trace()
    for trace in (a, b):
        for _ in trace.steps(2):
            trace.dtype = "float"
            trace.convolution((IGEMM, 9000 if trace is b else 100))
            trace.dtype = "c10::Half"
            trace.convolution((IGEMM, 200), batch=16)
    assert "unequal-work" not in codes_of(diff(a, b))


@pytest.mark.parametrize(("card", "code"), [(MI250X, "regression"), (A100, "device-gap")])
def test_one_shapes_cliff_is_found_among_shapes_that_gain(diff, card, code):
    a, b = Trace(card), Trace()
    for trace in (a, b):
        for _ in trace.steps(2):
            trace.product(3000 if trace is a else 2000)
            trace.product(20 if trace is a else 600, rows=8)
    (finding,) = (each for each in diff(a, b).report.findings if each.code == code)
    assert "matrix product 8x4096 by 4096x4096 takes 30x" in finding.message


def test_sides_that_take_the_same_time_have_no_cause_of_their_own(diff):
    a, b = Trace(), Trace()
    for trace in (a, b):
        for _ in trace.steps(2):
            trace.product(7200 if trace is a else 7150)  # Either side of a tenth of the peak.
    assert codes_of(diff(a, b)) == []


def test_a_bug_report_from_a_comparison_gives_both_sides(diff):
    slow = Trace()
    for _ in slow.steps(3):
        slow.convolution(("void at::native::conv_depthwise2d_forward_kernel<3>", 5000))
    case = case_of(diff(healthy(A100), slow).report, None)
    issue = issue_of(case, Verification("not run", case.problem, None), "")
    assert all(text in issue for text in ("took 5.00 ms", "100 us on NVIDIA A100", "pytorch/pytorch"))


def test_passes_that_were_timed_as_one_are_not_divided(diff):
    problems = (
        Problem("lstm", "cpu", (operand(8, 36, 64), operand(1, 36, hidden)), {"gradients": True})
        for hidden in (64, 16)
    )
    sites = [CallSite(each, None, None, None) for each in ("forward", "backward")]
    profile = evidence_of_run(*(replace(profiled(each, 0.2), sites=sites) for each in problems)).profile
    rows = rows_of(diff(*[blank("run", profile=profile)] * 2))
    assert [(row["operator"], row["A"]) for row in rows[:2]] == [
        (f"LSTM 8x36x64 to {hidden} hidden units, with its backward pass", 0.2) for hidden in (64, 16)
    ]


def test_benchmarks_that_both_failed_are_not_said_to_differ(diff):
    with pytest.raises(UncliffError, match="no time for anything that both tried"):
        diff(bench(resnet=None), bench(resnet=None))
