"""The library candidates are built for a GPU and run here on CPU tensors, where the switches are as real."""

import contextlib
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from benchmarks.triton_layers import Layer
from tests.examples import operand
from uncliff.model.plan import StartupSettings
from uncliff.model.profile import OperatorProfile
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.registry import all_candidates, candidates_for
from uncliff.pytorch.devices import library_settings
from uncliff.pytorch.devices.library_flags import (
    BLAS,
    DEPTHWISE_KERNEL,
    IMMEDIATE_MODE,
    LIBRARY_CONVOLUTIONS,
    Switch,
    current_flags,
)
from uncliff.pytorch.devices.library_settings import apply_library_settings
from uncliff.pytorch.racing.operands import make_operands
from uncliff.pytorch.racing.reference import Reference

PASSES = list(Layer((2, 8, 31), (16, 8, 3), stride=2).passes("float32", False).values())
LIBRARY_NAMES = {"no-miopen", "miopen", "no-cudnn", "cudnn", "miopen-immediate", "miopen-find"}
needs_immediate = pytest.mark.skipif(IMMEDIATE_MODE is None, reason="this PyTorch has no immediate mode")


@pytest.fixture
def stack(monkeypatch):
    def stack(name):
        monkeypatch.setattr(torch.version, "hip", "7.0" if name == "rocm" else None)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if name == "cuda" else None)
        monkeypatch.setattr("uncliff.pytorch.kernels.triton.chip_of", lambda device: None)

    return stack


def error_on_the_cpu(name, problem):
    here = replace(problem, device="cpu")
    operands = make_operands(OperatorProfile(here, [], "", 1, 1, 1))
    return Reference(here, operands).error(all_candidates()[name].build(problem)(*operands))


@needs_immediate
@pytest.mark.parametrize(
    ("name", "enabled", "expected"),
    [
        ("rocm", True, {"no-miopen", "miopen-immediate"}),
        ("rocm", False, {"miopen"}),
        ("cuda", True, {"no-cudnn"}),
        ("cuda", False, {"cudnn"}),
    ],
)
def test_only_what_differs_from_the_scripts_own_setting_races_beside_the_rewrites(
    stack, name, enabled, expected
):
    stack(name)
    offered = LIBRARY_CONVOLUTIONS.around(candidates_for, enabled)(PASSES[1])
    names = {candidate.name for candidate, _ in offered}
    assert names & LIBRARY_NAMES == expected
    assert names >= {"matmul", "as-forward", "channels-last", "space-to-depth"}
    assert not {each.name for each, _ in candidates_for(replace(PASSES[1], device="mps:0"))} & LIBRARY_NAMES


@pytest.mark.parametrize(
    "name", ["no-miopen", "miopen", pytest.param("miopen-immediate", marks=needs_immediate)]
)
def test_each_pass_is_right_and_the_flags_are_restored(stack, name):
    flags = current_flags()
    stack("rocm")
    assert max(error_on_the_cpu(name, problem) for problem in PASSES) < 1e-6
    assert current_flags() == flags


@pytest.mark.skipif(BLAS is None, reason="this PyTorch has no choice of BLAS")
def test_the_older_blas_library_adds_the_bias_apart(stack):
    stack("rocm")
    assert (
        error_on_the_cpu("rocblas", Problem("addmm", "cuda:0", (operand(8), operand(6, 4), operand(4, 8))))
        < 1e-6
    )


@pytest.mark.parametrize("bias", [None, operand(24)])
def test_a_linear_layer_as_a_product(bias):
    problem = Problem("linear", "mps:0", (operand(3, 700, 40), operand(24, 40), bias))
    assert error_on_the_cpu("linear-as-product", problem) < 1e-6


@pytest.mark.parametrize(("name", "candidate"), [("rocm", "no-miopen"), ("cuda", "no-cudnn")])
def test_a_recurrent_layer_is_raced_without_the_library(stack, name, candidate):
    stack(name)
    operands = (operand(5, 2, 4), operand(1, 2, 8), operand(24, 4), operand(24, 8))
    options = {"has_biases": False, "num_layers": 1, "dropout": 0.0, "train": False, "gradients": ()}
    problem = Problem("gru", "cuda:0", operands, options | {"bidirectional": False, "batch_first": False})
    assert candidate in {each.name for each, _ in candidates_for(problem)}
    assert error_on_the_cpu(candidate, problem) < 1e-6


@pytest.mark.skipif(DEPTHWISE_KERNEL is None, reason="this PyTorch has no choice of depthwise kernel")
def test_only_a_depthwise_layer_is_forced_on_cudnn(stack):
    stack("cuda")
    problem = Layer((2, 32, 9, 9), (32, 1, 3, 3), groups=32).passes("float32", False)["forward"]
    assert error_on_the_cpu("cudnn-depthwise", problem) < 1e-6 and DEPTHWISE_KERNEL.get() == "auto"
    assert all_candidates()["cudnn-depthwise"].build(PASSES[0]) is None


def test_a_switch_is_restored_after_an_error_and_never_seen_by_another_thread():
    with pytest.raises(ZeroDivisionError):
        LIBRARY_CONVOLUTIONS.around(lambda: 1 / 0, False)()
    switched = LIBRARY_CONVOLUTIONS.around(LIBRARY_CONVOLUTIONS.get, False)
    assert (switched(), torch.backends.cudnn.enabled) == (False, True)

    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(10))
    thread.start()
    beside_a_thread = switched()
    done.set()
    thread.join()
    assert beside_a_thread is True


def test_start_up_settings_are_set_and_undone(tmp_path, monkeypatch):
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(tmp_path))
    settings = StartupSettings(
        miopen_search_cutoff=True,
        cudnn_benchmark=True,
        miopen_nhwc="on",
        miopen_database={"gfx90a68.udb.txt": b"a=1\n"},
    )
    before = dict(os.environ)
    with contextlib.ExitStack() as undo:
        apply_library_settings(settings, undo, pytest.fail)
        assert torch.backends.cudnn.benchmark and os.environ["PYTORCH_MIOPEN_SUGGEST_NHWC"] == "1"
        assert os.environ["MIOPEN_SEARCH_CUTOFF"] == "1"
        assert Path(os.environ["MIOPEN_USER_DB_PATH"], "gfx90a68.udb.txt").read_text() == "a=1\n"
    assert not torch.backends.cudnn.benchmark and dict(os.environ) == before


@pytest.mark.skipif(BLAS is None, reason="this PyTorch has no choice of BLAS")
def test_libraries_are_chosen_once_the_gpu_has_started_and_a_refusal_is_only_a_message(monkeypatch):
    def refuse(value):
        if value:
            raise RuntimeError("Cannot set preferred SDPA backend to CK")

    at_start, chosen, messages = [], ["the script's"], []
    monkeypatch.setattr(torch.cuda, "_lazy_call", at_start.append)
    monkeypatch.setattr(torch._C, "_ROCmFABackend", SimpleNamespace(Ck=1), raising=False)
    monkeypatch.setattr(library_settings, "BLAS", Switch(lambda: chosen[-1], chosen.append))
    monkeypatch.setattr(library_settings, "ROCM_ATTENTION", Switch(lambda: 0, refuse))
    before = dict(os.environ)
    with contextlib.ExitStack() as undo:
        settings = StartupSettings(rocblas="tensile", ck_attention=True, miopen_fast_find=True)
        apply_library_settings(settings, undo, messages.append)
        assert len(chosen) == 1
        for call in at_start:
            call()
        assert (os.environ["ROCBLAS_USE_HIPBLASLT"], os.environ["MIOPEN_FIND_MODE"]) == ("0", "FAST")
        assert chosen[-1].name == "Cublas" and len(messages) == 1
    assert (chosen[-1], dict(os.environ)) == ("the script's", before)
