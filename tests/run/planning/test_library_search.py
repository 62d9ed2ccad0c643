"""The search over start-up settings, with a worker in place of the GPU's libraries."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.triton_layers import LAYERS
from tests.examples import evidence_of, operand, product
from uncliff.errors import UncliffError
from uncliff.formats.storage import load_plan, to_json
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, StartupSettings, entries_from
from uncliff.model.profile import CallSite, LibraryFlags, OperatorProfile
from uncliff.model.race import FirstCalls, Race, Winner
from uncliff.model.timing import KernelTime
from uncliff.operators.naming import ROCM_BLAS
from uncliff.operators.problem import ATTENTION, Problem
from uncliff.operators.sizes import resized
from uncliff.race.protocol import Answer, TuneProduct
from uncliff.race.worker import WorkerLost
from uncliff.rules.reporting import report_of
from uncliff.run.planning.library_search import LibrarySearch
from uncliff.run.planning.library_variations import variations_for
from uncliff.system import miopen_database

FOUND, TUNED = {"gfx90a68.HIP.ufdb.txt": b"key=found\n"}, {"gfx90a68.HIP.ufdb.txt": b"key=tuned\n"}


def layer(backend="MIOpen", channels_last=False, **fields):
    problem = LAYERS["resnet-56"].passes("float16", channels_last)["forward"]
    fields = {
        "outputs": (operand(*problem.operand(0).shape, dtype="float16"),),
        "flags": LibraryFlags(),
    } | fields
    return OperatorProfile(
        problem, [CallSite("forward", "conv", "train.py", 7)], backend, 1, 1.0, 1.0, **fields
    )


class Libraries:
    """Stock takes one second, unless a set-up is named in `seconds`."""

    clock = None

    def __init__(self, variables, seconds, error):
        self.variables, self.seconds, self.error = variables, seconds, error

    def close(self):
        pass

    def ask(self, request, **limits):
        if isinstance(request, TuneProduct):
            return Answer(tunable_results="Validator,PT_VERSION,9\n")
        variables, settings = self.variables, request.settings
        if "MIOPEN_FIND_MODE" in variables:
            ((name, content),) = (TUNED if "MIOPEN_FIND_ENFORCE" in variables else FOUND).items()
            Path(variables["MIOPEN_USER_DB_PATH"], name).write_bytes(content)
            if "MIOPEN_FIND_ENFORCE" in variables and "tuned" not in self.seconds:
                if "endless" in self.seconds:
                    self.clock[0] += limits["total_seconds"]
                raise WorkerLost("hung", "stock", "no answer")
            return Answer(seconds=[1e-3], error=1e-4)  # What a search reports of itself must not be believed.
        holds = {
            "found": settings.miopen_database == FOUND,
            "tuned": settings.miopen_database == TUNED,
            "nhwc": settings.miopen_nhwc == "on",
            "nchw": settings.miopen_nhwc == "off",
            "tensile": settings.rocblas == "tensile",
            "hipblaslt": settings.rocblas == "hipblaslt",
            "ck": settings.ck_attention,
            "fast": settings.miopen_fast_find,
            "cutoff": settings.miopen_search_cutoff,
            "benchmark": settings.cudnn_benchmark,
            "tunable": settings.tunable_results,
            "no-direct": "MIOPEN_DEBUG_CONV_DIRECT" in variables,
        }
        seconds = next((seconds for name, seconds in self.seconds.items() if holds.get(name)), None)
        # A search is paid only where MIOpen has never seen the shape.
        first_call = (
            30.0 if "MIOPEN_CUSTOM_CACHE_DIR" in variables and not seconds else (seconds or 1.0) + 0.5
        )
        return Answer(
            seconds=[seconds or 1.0, first_call],
            error=self.error if seconds else 1e-4,
            keeps_subnormals=not (seconds and self.error == 0),
        )


def searched(
    *operators_and_seconds, entry=None, error=1e-4, unsafe=False, budget=100, card="gfx90a", first_calls=None
):
    *operators, seconds = operators_and_seconds
    operator, evidence = operators[0], evidence_of(*operators)
    winner = entry and Winner("matmul", "a product", "it is slow", entry, 0.0)
    evidence.races = [Race(operator.problem, 1.0, [], winner, operator.outputs, first_calls=first_calls)]
    machine = Machine("torch 9.9", {"cuda": f"A card, {card}"})
    evidence.plan = Plan(machine=machine, entries=entries_from(evidence.races))
    LibrarySearch(
        evidence,
        lambda variables: Libraries(variables, seconds, error),
        budget,
        unsafe=unsafe,
        advice="Raise --budget.",
    ).run(print)
    return evidence


def fixes(evidence):
    return " ".join(finding.fix for finding in report_of(evidence, "train.py", None).findings)


@pytest.mark.parametrize(
    ("seconds", "records", "step_seconds"),
    [
        ({"found": 0.5, "tuned": 0.2}, TUNED, 0.2),
        ({"found": 0.5}, FOUND, 0.5),
        ({"found": 0.95, "tuned": 1.2}, {}, 1),
    ],
)
def test_the_best_database_is_kept_if_it_wins_in_a_fresh_process(seconds, records, step_seconds, write):
    evidence = searched(layer(), seconds)
    assert load_plan(write("plan.json", to_json(evidence.plan))).startup_settings == StartupSettings(
        miopen_database=records
    )
    assert evidence.expected_step_seconds() == pytest.approx(step_seconds)


@pytest.mark.parametrize(("entry", "entries", "step_seconds"), [(10.0, 1, 0.1), (2.0, 0, 0.25)])
def test_a_setting_must_beat_the_plans_own_entry_and_then_replaces_it(entry, entries, step_seconds):
    evidence = searched(layer(), {"found": 0.25}, entry=entry)
    assert (len(evidence.plan.entries), bool(evidence.plan.startup_settings.miopen_database)) == (
        entries,
        not entries,
    )
    assert evidence.expected_step_seconds() == pytest.approx(step_seconds)


@pytest.mark.parametrize("error", [0.01, None, 0], ids=["large", "unknown", "flushes subnormals"])
def test_a_fast_setting_that_is_not_accurate_is_refused(error):
    evidence = searched(layer(), {"found": 0.25}, error=error)
    assert evidence.plan.empty and "accurate" in fixes(evidence)


def test_removing_the_naive_kernel_is_measured_and_never_planned():
    naive = layer(kernels=(KernelTime("naive_conv_nonpacked_fwd_nchw_half_double_half", 1, 1.0),))
    evidence = searched(naive, {"no-direct": 0.1}, unsafe=True)
    assert evidence.plan.empty and "no kernel at all" in fixes(evidence)
    (finding,) = [
        each for each in report_of(searched(naive, {}), "", None).findings if each.code == "naive-kernel"
    ]
    assert any("MIOPEN_DEBUG_CONV_DIRECT=0" in line and "(1.00x)" in line for line in finding.evidence)


@pytest.mark.parametrize("unsafe", [False, True])
def test_a_setting_that_changes_strides_needs_consent(unsafe):
    evidence = searched(layer(channels_last=True), {"nhwc": 0.5}, unsafe=unsafe)
    assert (evidence.plan.startup_settings.miopen_nhwc == "on") is unsafe
    assert ("--unsafe-fixes" in fixes(evidence)) is not unsafe


@pytest.mark.parametrize(
    ("fields", "planned"),
    [({}, True), ({"share_of_steps": 0.5}, False), ({"flags": LibraryFlags(deterministic=True)}, False)],
)
def test_cudnns_search_is_planned_only_for_fixed_shapes_that_need_not_repeat_exactly(fields, planned):
    assert (
        searched(layer("cuDNN", **fields), {"benchmark": 0.5}).plan.startup_settings.cudnn_benchmark
        is planned
    )


def test_tunableops_results_travel_in_the_plan():
    operator = replace(layer(ROCM_BLAS), problem=replace(product(512, 512, 512), device="cuda:0"))
    assert searched(operator, {"tunable": 0.7}).plan.startup_settings.tunable_results.startswith("Validator")


def test_what_the_budget_did_not_reach_is_said():
    evidence = searched(layer(), {"found": 0.25}, budget=5)
    assert evidence.plan.empty and "Raise --budget" in evidence.notes[0]


def test_the_private_database_holds_the_users_records_and_leaves_them_alone(tmp_path, monkeypatch):
    own = tmp_path / "gfx90a68.HIP.ufdb.txt"
    own.write_bytes(b"other=mine\r\nkey=mine\n")
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(tmp_path))
    folder = miopen_database.install(TUNED)
    assert miopen_database.records_in(folder) == {own.name: b"other=mine\nkey=tuned\n"}
    assert own.read_bytes() == b"other=mine\r\nkey=mine\n"
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(folder))
    assert miopen_database.install(TUNED) == folder


@pytest.mark.parametrize("name", ["../a.udb.txt", "/a.udb.txt", "a/b.udb", "kernel.so", "a.udb\n"])
def test_a_plan_cannot_name_any_other_file(name, write):
    plan = Plan(
        machine=Machine("torch 9.9", {}), startup_settings=StartupSettings(miopen_database={name: b"x"})
    )
    with pytest.raises(UncliffError, match="damaged"):
        load_plan(write("plan.json", to_json(plan)))


def test_benchmark_mode_stays_out_of_the_plan_of_a_script_that_would_undo_it():
    evidence = evidence_of(layer("cuDNN"))
    evidence.disables_benchmark = True
    LibrarySearch(
        evidence, lambda each: Libraries(each, {"benchmark": 0.5}, 1e-4), 100, unsafe=True, advice=""
    ).run(print)
    assert evidence.plan.empty and "the script sets it to False" in fixes(evidence)


def test_a_search_that_is_cut_off_or_dies_is_reported(monkeypatch):
    monkeypatch.setattr(Libraries, "clock", [0.0])
    monkeypatch.setattr(time, "monotonic", lambda: Libraries.clock[0])
    (cut_off,), (died,) = searched(layer(), {"endless": 1}).notes, searched(layer(), {}).notes
    assert "cut off after" in cut_off and "0 of 1 problem" in cut_off and "--budget" in cut_off
    assert "ended its process" in died and "--budget" not in died


def test_channels_last_is_tried_off_in_a_build_that_has_it_on():
    operator = layer(channels_last=True)
    operator = replace(operator, outputs=(operator.problem.operand(0),))
    assert searched(operator, {"nchw": 0.3}, unsafe=True).plan.startup_settings.miopen_nhwc == "off"


@pytest.mark.parametrize(
    ("card", "variable", "kernels"),
    [
        ("gfx1201", None, "tensile"),
        ("gfx1151", None, "hipblaslt"),
        ("gfx1151", "1", "tensile"),
        ("gfx1201", "0", "hipblaslt"),
    ],
)
def test_rocblas_is_tried_with_the_kernels_that_it_does_not_use(card, variable, kernels, monkeypatch):
    monkeypatch.delenv("ROCBLAS_USE_HIPBLASLT", raising=False)
    if variable:
        monkeypatch.setenv("ROCBLAS_USE_HIPBLASLT", variable)
    operator = replace(layer(ROCM_BLAS), problem=replace(product(512, 512, 512), device="cuda:0"))
    plan = searched(operator, {"tensile": 0.2, "hipblaslt": 0.2}, card=card).plan
    assert plan.startup_settings == StartupSettings(rocblas=kernels)


@pytest.mark.parametrize(
    ("card", "unsafe", "planned"),
    [("gfx942", True, True), ("gfx942", False, False), ("gfx1100", True, False)],
)
def test_ck_attention_needs_an_instinct_and_consent(card, unsafe, planned):
    problem = Problem(ATTENTION, "cuda:0", (*[operand(2, 4, 64, 32, dtype="float16")] * 3, None))
    operator = replace(layer("flash attention"), problem=problem)
    assert (
        searched(operator, {"ck": 0.5}, card=card, unsafe=unsafe).plan.startup_settings.ck_attention
        is planned
    )


@pytest.mark.parametrize("searches", [True, False])
def test_the_fast_find_mode_is_judged_by_first_calls_though_its_kernels_are_slower(searches):
    first = layer(new_size_share=1.0)
    sizes = (resized(first.problem, first.outputs, (2, 8 + side, 8)) for side in range(300))
    operators = [replace(first, problem=problem, outputs=outputs) for problem, outputs in sizes]
    evidence = searched(*operators, {"fast": 1.5}, first_calls=FirstCalls(1.0, 0.97) if searches else None)
    assert evidence.plan.startup_settings == StartupSettings(miopen_fast_find=searches)
    assert evidence.expected_step_seconds() == pytest.approx(20 if searches else 300)


@pytest.mark.parametrize(
    ("framework", "names"), [("torch 2.13.0", []), ("torch 2.14.1+cu130", ["tunableop"])]
)
def test_products_are_tuned_on_nvidia_where_pytorch_can(framework, names):
    evidence = evidence_of(replace(layer("cuBLAS"), problem=product(64, 64, 64)))
    evidence.plan = Plan(machine=Machine(framework, {"cuda": "A card, sm_90"}))
    assert [each.name for each in variations_for(evidence)] == names


def test_a_search_that_is_cut_short_beats_a_guess_at_a_slower_kernel():
    evidence = searched(
        layer(new_size_share=1.0), {"fast": 1.9, "cutoff": 1.0}, first_calls=FirstCalls(1.0, 0.97)
    )
    assert evidence.plan.startup_settings == StartupSettings(miopen_search_cutoff=True)


@pytest.mark.parametrize(
    ("platform", "file_system", "own"),
    [
        ("linux", "ext4", "home/.config/miopen"),
        ("win32", "NTFS", "home/.miopen/db"),
        ("linux", "nfs4", "local"),
    ],
)
def test_the_users_records_are_found_where_miopen_keeps_them(
    platform, file_system, own, tmp_path, monkeypatch
):
    home, name = tmp_path / "home", next(iter(TUNED))
    (tmp_path / own).mkdir(parents=True)
    (tmp_path / own / name).write_bytes(b"other=mine\n")
    monkeypatch.delenv("MIOPEN_USER_DB_PATH", raising=False)
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(home / "cache"))
    monkeypatch.setattr(Path, "home", lambda: home)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "local"))
    monkeypatch.setattr(miopen_database, "sys", SimpleNamespace(platform=platform))
    mounts = [SimpleNamespace(mountpoint=str(home.resolve()), fstype=file_system)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    folder = miopen_database.install(TUNED)
    assert miopen_database.records_in(folder) == {name: b"other=mine\nkey=tuned\n"}
    assert folder.is_relative_to(home) is (file_system != "nfs4")
    assert miopen_database.installed_copies() == [folder.resolve()]
