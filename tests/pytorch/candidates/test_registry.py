"""Which candidates enter a race, judged on descriptions alone."""

from __future__ import annotations

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pytorch.candidates.cases import described, described_layer
from tests.pytorch.candidates.checks import every_candidate
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.registry import all_candidates, candidates_for
from uncliff.pytorch.candidates.support import limits
from uncliff.pytorch.kernels.cpu.library import unavailable_reason


def _product(height: int, depth: int, width: int, dtype: str = "float32", device: str = "cpu") -> Problem:
    return Problem("mm", device, (described((height, depth), dtype), described((depth, width), dtype)))


def _common_problems(dtype: str) -> list[Problem]:
    return [
        _product(512, 768, 3072, dtype),
        _product(1, 768, 3072, dtype),
        *described_layer((8, 128, 28, 28), (128, 128, 3, 3), dtype, padding=(1,)),
        *described_layer((8, 256, 28, 28), (64, 256, 1, 1), dtype),
        *described_layer((8, 96, 56, 56), (96, 1, 7, 7), dtype, padding=(3,), groups=96),
        *described_layer((2, 256, 4000), (256, 256, 3), dtype, stride=(2,)),
    ]


def _names(problem: Problem, unsafe: bool = False) -> list[str]:
    return [candidate.name for candidate, _ in candidates_for(problem, unsafe=unsafe)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_common_problem_has_few_candidates(dtype: str) -> None:
    # Where the CPU computes in a half precision, the rewrites in that dtype join in.
    most = 11 if dtype != "float32" and limits.computes_in(dtype, "cpu") else 7
    for problem in _common_problems(dtype):
        assert 1 <= len(_names(problem)) <= most, (problem, _names(problem))


def test_native_kernels_race_first_and_read_half_precision_themselves() -> None:
    for problem in _common_problems("float16"):
        names = _names(problem)
        native = [name for name in names if "native" in name]
        assert native or unavailable_reason(), problem
        assert names[: len(native)] == native
        assert not [name for name in native if f"float32+{name}" in names]


def test_lower_precision_needs_consent() -> None:
    problem = _product(512, 512, 512, device="cuda:0")
    assert "bfloat16" in _names(problem, unsafe=True)
    assert "bfloat16" not in _names(problem)


def test_cpu_libraries_decline_other_devices() -> None:
    assert _names(_product(1, 4096, 4096, "float16", "mps:0")) == ["float32"]


def test_an_operator_that_is_not_installed_has_no_candidates() -> None:
    assert (
        _names(
            Problem("elsewhere::scan", "cpu", (described((512, 512), "float16"),), {"dim": 0}), unsafe=True
        )
        == []
    )


def test_methods_that_spread_rounding_need_consent() -> None:
    forward, _, weights = described_layer((8, 128, 28, 28), (128, 128, 3, 3), padding=(1,))
    assert "winograd" in set(_names(forward, unsafe=True)) - set(_names(forward))
    assert not [name for name in _names(weights) if "winograd" in name]


def test_layers_that_stock_gets_wrong_are_not_made_channels_last() -> None:
    one_channel = described_layer((5, 1, 3, 8, 4), (3, 1, 3, 3, 3), stride=(1, 1, 2))[0]
    shallow = described_layer((2, 8, 1, 6, 6), (8, 8, 3, 3, 3), "bfloat16", padding=(2,))[2]
    assert not any(map(all_candidates()["channels-last"].build, (one_channel, shallow)))


def test_fewer_flops_survives_composition() -> None:
    marked = {name for name, each in all_candidates().items() if each.fewer_flops}
    assert marked >= {"fft", "winograd", "float32+fft", "float32+winograd"}
    assert "matmul" not in marked


class _NoLargeTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        result = function(*args, **(kwargs or {}))
        assert not isinstance(result, torch.Tensor) or result.numel() < 1024, function
        return result


@every_candidate
def test_tensors_past_32_bit_indices(candidate: Candidate) -> None:
    """The rewrites decline them. A native kernel may index with 64 bits, but must not allocate to decide."""
    for dtype in ("float32", "float16"):
        problems = [
            _product(70_000, 70_000, 8, dtype),
            _product(70_000, 8, 70_000, dtype),
            *described_layer((64, 128, 600, 600), (128, 128, 3, 3), dtype),
            *described_layer((64, 128, 600, 600), (128, 1, 7, 7), dtype, groups=128),
            *described_layer((64, 1, 400_000), (512, 1, 10), dtype, stride=(5,)),
        ]
        with _NoLargeTensors():
            kernels = [candidate.build(problem) for problem in problems if candidate.serves(problem.operator)]
        assert "native" in candidate.name or not any(kernels)


def test_bfloat16_counts_as_emulated_where_onednn_is_held_to_older_instructions(monkeypatch) -> None:
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(limits, "onednn_supports", lambda dtype: False)
    assert not limits.computes_in.__wrapped__("bfloat16", "cpu")
