"""The GPU check's judgement, its limit, and the layers and models that it times."""

import json
import subprocess
import sys
import time
from argparse import Namespace

import pytest

from benchmarks.gpu import check, layers, models
from benchmarks.gpu.summary import show
from benchmarks.gpu.targets import faults, judge
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.racing.reference import has_reference


def row(layer, stock, *, depthwise=False, pass_="forward", **seconds):
    entrants = [
        {
            "candidate": f"triton-{name}",
            "outcome": "inaccurate" if name == "wrong" else "slower",
            "seconds": each,
        }
        for name, each in seconds.items()
    ]
    limits = {"roofline_seconds": 1.0, "memory_seconds": 1.0}
    return {
        "layer": layer,
        "pass": pass_,
        "operator": "convolution",
        "depthwise": depthwise,
        "stock_seconds": stock,
        "entrants": entrants,
    } | limits


def test_targets_count_whole_layers_sound_kernels_and_healthy_libraries():
    layers = [row("whole", 6.0, depthwise=True, pass_=str(each), tile=2.0, wrong=0.1) for each in range(3)]
    layers += [
        row("cut off", 1.0, depthwise=True, tile=9.0),
        row("healthy", 2.0, tile=2.4),
        row("cliff", 50.0, tile=99.0),
    ]
    workloads = {
        "a": {"stock": {"seconds": [9, 9, 1.0]}, "uncliff": {"seconds": [9, 9, 2.0]}},
        "b": {"stock": {"failure": ""}},
    }
    found = [(each["worst"], each["met"]) for each in judge(layers, workloads)]
    assert found == [(3.0, True), (0.5, False), (1.2, True), (0.5, False), (None, None)]
    assert {each["met"] for each in judge([], {})} == {None}


def test_only_what_failed_or_was_wrong_is_a_fault(capsys):
    call = {"layer": "a", "pass": "forward", "candidate": "triton-tile"}
    arms = {
        "stock": {"seconds": [9, 9, 2.0], "values": [1.0], "first_seconds": 9},
        "torch.compile": {"failure": "cut off"},
        "region-graph": {"seconds": [9, 9, 1.0], "values": [1.1]},
        "uncliff": {"failure": "exit status 1", "output": ""},
    }
    result = {
        "tests": {"triton": {"outcome": "cut off", "summary": "3 passed"}},
        "failures": {"layers": {"failure": "cut off"}},
        "first_calls": [
            call | {"cold": {"first_seconds": 3}, "new_size": {"first_seconds": 1, "compilations": 2}}
        ],
        "layers": [row("a", 2.0, tile=1.0, wrong=0.1)],
        "workloads": {"model": arms},
    }
    assert faults(result) == [
        "a, forward: triton-wrong: inaccurate",
        "model under region-graph: its losses are not stock's",
        "model under uncliff: exit status 1",
    ]
    targets = judge(result["layers"], result["workloads"], result["first_calls"])
    show(result | {"framework": "", "devices": {}, "rehearsal": False, "targets": targets, "faults": []})
    assert "no Triton compilation for a new size: missed" in capsys.readouterr().out


def test_a_process_is_cut_off_at_the_limit_and_keeps_what_it_printed(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "SHORTEST_SECONDS", 0.1)
    run = check.Check(Namespace(rehearse=True, models=[], seconds=60), tmp_path)
    job = run.job(["-S", "-c", "import time; print('{\"first\": 1}', flush=True); time.sleep(600)"], 600)
    assert job.deadline < run.start + 61
    while not job.rows() and job.is_running():
        time.sleep(0.01)
    process, job.deadline, run.args.seconds = job.process, 0, 0
    assert job.arm() == {"first": 1, "failure": "cut off"} and process.wait(60)
    assert run.job(["-c", "pass"], 600).arm() == {"failure": "not run"}


def test_a_stage_that_hangs_ends_the_check_with_its_results_saved(tmp_path):
    hang = "check.GRACE_SECONDS = 0; check.Check.describe = lambda self: time.sleep(600); check.main()"
    script = (
        f"import sys, time; sys.path.insert(0, {str(check.ROOT)!r}); from benchmarks.gpu import check; {hang}"
    )
    words = [sys.executable, "-c", script, "--seconds", "0.1", "-o", str(tmp_path / "result.json")]
    assert subprocess.run(words, capture_output=True, timeout=120).returncode == 1
    assert json.loads((tmp_path / "result.json").read_text())["faults"] == ["the check: it overran its limit"]


@pytest.mark.parametrize("name", layers.REPORTED)
def test_each_layer_can_be_raced_on_a_triton_kernel_at_two_sizes(name, monkeypatch):
    monkeypatch.setattr(kernels, "chip_of", lambda device: kernels.Chip("gfx1100", 48))
    ours = [each for each in all_candidates().values() if each.name.startswith("triton-")]
    for usual, other in zip(*(layers.REPORTED[name](False, more).values() for more in (0, 1)), strict=True):
        raced = [
            each
            for each in ours
            if each.serves(usual.operator) and each.build(usual) and each.promising(usual)
        ]
        assert usual != other and has_reference(usual) and any(each.build(other) for each in raced)


@pytest.mark.parametrize("name", ["decoder", "vae"])
def test_a_model_reports_its_steps_and_a_new_size(name, capsys):
    models.measure(Namespace(model=name, arm="stock", small=True, device="cpu", turns=None, new_size=True))
    steps, resized = map(json.loads, capsys.readouterr().out.splitlines())
    assert (
        len(steps["values"]) == 6
        and all(0 < each < 10 for each in steps["values"])
        and resized["new_size_seconds"]
    )
