"""What the Triton kernels accept and which tiles race, judged on descriptions alone."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.triton_layers import LAYERS, Layer, dense
from benchmarks.triton_sums import CALLS, passes_of
from uncliff.operators.problem import FLOAT_DTYPES
from uncliff.pytorch.candidates.registry import candidates_for
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.kernels.triton import arithmetic, chips, configurations, launch, slabs
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.layer import Walk

NAMES = (*kernels.DEPTHWISE_NAMES, *kernels.GEMM_NAMES)
MI250X, RADEON, A100 = Chip("gfx90a", 110), Chip("gfx1100", 48), Chip("sm_80", 108)

needs_triton = pytest.mark.skipif(chips.unavailable_reason() is not None, reason="needs Triton")


def accepting(problem, chip=MI250X):
    return [name for name in NAMES if kernels.convolution_kernel(problem, name, chip)]


@pytest.mark.parametrize(
    "chip", [MI250X, RADEON, Chip("gfx1030", 40), A100], ids=lambda chip: chip.architecture
)
def test_each_pass_races_a_few_tiles_that_accept_it(chip):
    dtypes = itertools.cycle(FLOAT_DTYPES)
    for (name, layer), channels_last in itertools.product(LAYERS.items(), (False, True)):
        for problem in layer.passes(next(dtypes), channels_last).values():
            names = kernels.shortlist(problem, chip)
            assert 1 <= len(set(names)) == len(names) <= 3, (name, names)
            assert all(kernels.convolution_kernel(problem, each, chip) for each in names), (name, names)


def test_they_enter_a_race_only_on_a_gpu(monkeypatch):
    def entered(problem):
        return [each.name for each, _ in candidates_for(problem) if "triton" in each.name]

    problem = LAYERS["convnext-56"].passes("float16", True)["weight"]
    assert entered(replace(problem, device="cpu")) == []
    monkeypatch.setattr(kernels, "chip_of", lambda device: RADEON)
    assert entered(problem) == ["triton-depthwise-sweep8", "triton-depthwise-sweep4"]


def test_a_contiguous_layer_races_in_place_and_on_a_copy():
    names = kernels.shortlist(LAYERS["audio-strided"].passes("float16", False)["forward"], MI250X)
    assert {name.endswith("-staged") for name in names} == {False, True}


@pytest.mark.parametrize(
    "layer",
    [
        Layer((0, 8, 9, 9), (8, 1, 3, 3), groups=8),
        Layer((2, 8, 100_000), (8, 8, 3), stride=40_000),
        Layer((2, 8, 2, 2), (8, 8, 3, 3)),
        Layer((2, 8, 9, 9), (8, 4, 3, 3)),
        Layer((2, 9, 9, 9), (8, 3, 3, 3), groups=3),
        Layer((2, 8, 4, 4, 4, 4), (8, 8, 1, 1, 1, 1)),
    ],
    ids=["empty", "large stride", "too small", "channels", "groups", "4-D"],
)
def test_layers_that_stay_on_stock(layer):
    assert [accepting(problem) for problem in layer.passes("float16", False).values()] == [[], [], []]


def test_operands_that_stay_on_stock():
    passes = Layer((2, 8, 9, 9), (8, 1, 3, 3), groups=8).passes("float16", False)
    input, weight, bias = passes["forward"].operands
    assert accepting(passes["forward"])
    for operands in (
        (input, weight, dense("float16", (7, 1), False)),
        (input, replace(weight, dtype="float32"), bias),
        tuple(replace(each, dtype="float64") for each in (input, weight, bias)),
    ):
        assert not accepting(replace(passes["forward"], operands=operands))
    assert not accepting(replace(passes["input"], operands=(input, input, weight)))


def compiled(calls, chip):
    from benchmarks.triton_checks.assembly import compilations

    configurations.fitted_widths.clear()
    return compilations(calls, chip)


IMAGES = [(2, 56, 56), (1, 17, 31), (3, 14, 14), (1, 28, 20), (64, 7, 7), (2, 600, 2)]
VIDEOS = [(1, 4, 16, 16), (2, 1, 9, 7), (1, 5, 30, 52)]


@needs_triton
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "weight", "sizes"),
    [
        ("depthwise-sweep8", (64, 1, 7, 7), IMAGES),
        ("depthwise-row8", (64, 1, 3, 3), IMAGES[2:]),
        ("depthwise-row16", (64, 1, 31), [(1, 501), (4, 512), (2, 30)]),
        ("gemm-64x64", (32, 64, 3, 3), IMAGES),
        ("gemm-128x64-staged", (32, 64, 3, 3), IMAGES),
        ("gemm-128x64-staged", (32, 64, 1, 3, 3), VIDEOS),
    ],
)
def test_a_new_size_compiles_no_convolution_kernel(name, weight, sizes, channels_last):
    from benchmarks.triton_checks.assembly import call_of

    def calls(sizes, channels=64):
        for batch, *size in sizes:
            groups = channels if weight[1] == 1 else 1
            shape = (channels, 1) if groups > 1 else (32, channels)
            layer = Layer(
                (batch, channels, *size), (*shape, *weight[2:]), padding=weight[2] // 2, groups=groups
            )
            for problem in layer.passes("float16", channels_last).values():
                configuration = name.removesuffix("-staged") if channels_last else name
                yield call_of(kernels.convolution_kernel(problem, configuration, RADEON), problem)

    first = compiled(calls(sizes[:1]), RADEON)
    assert compiled(calls(sizes), RADEON) == first
    assert (
        compiled(itertools.chain(calls(sizes[:1]), calls(sizes[:1], 96)), RADEON).total() > first.total() > 0
    )


@needs_triton
@pytest.mark.parametrize("name", CALLS)
def test_a_new_size_compiles_no_norm_or_gradient_kernel(name):
    from benchmarks.triton_checks.sums import call_for

    def calls(shapes, dtype="bfloat16"):
        return [
            call_for(each, "gfx1100") for shape in shapes for each in passes_of(name, dtype, shape).values()
        ]

    usual = CALLS[name][1]
    fixed = 1 if "norm" in name and name != "instance-norm" else None
    fixed = len(usual) - 1 if name.startswith("rms") else fixed
    shapes = [
        tuple(size if axis == fixed else new + (axis > 0) for axis, size in enumerate(usual))
        for new in (1, 6, 15)
    ]
    first = compiled(calls(shapes[:1]), RADEON)
    assert compiled(calls([*shapes, usual]), RADEON) == first
    assert compiled(calls([usual]) + calls([usual], "float16"), RADEON).total() > first.total() > 0


@needs_triton
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_decoder_of_over_2_to_the_31_elements_takes_little_memory_and_no_new_kernel(
    channels_last, monkeypatch
):
    from benchmarks.triton_checks.assembly import call_of

    def call(layer):
        problem = layer.passes("bfloat16", channels_last)["forward"]
        name = "gemm-128x128" if channels_last else "gemm-128x128-staged"
        return call_of(kernels.convolution_kernel(problem, name, RADEON), problem)

    large, sizes, allocate = LAYERS["causal-decoder"], [], torch.Tensor.new_empty
    assert math.prod(large.input) > 2**31
    small = compiled([call(large._replace(input=(1, 128, 3, 20, 20)))], RADEON)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda self, size: sizes.append(size) or allocate(self, size)
    )
    assert compiled([call(large._replace(input=(1, 128, 3, 20, 20))), call(large)], RADEON) == small
    assert 2**26 < max(sizes) <= 2**27
    assert sum(sizes) < 1.15 * (2 if channels_last else 3) * math.prod(large.input)  # Slabs overlap little.


@given(
    st.booleans(),
    st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 7), st.integers(1, 3)),
    st.integers(1, 12),
    st.integers(0, 20),
    st.integers(1, 6),
)
def test_a_slab_has_exactly_the_terms_of_its_targets(backward, geometry, sources, start, count):
    taps, stride, padding, dilation = geometry

    def terms(target, sources, shift=0):
        pairs = itertools.product(range(sources), range(taps))
        if backward:
            return {
                (at + shift, tap) for at, tap in pairs if at * stride - padding + tap * dilation == target
            }
        return {(at + shift, tap) for at, tap in pairs if target * stride - padding + tap * dilation == at}

    cut = slabs._cut(Walk.of(backward, *geometry), sources, start, start + count)
    assert (
        cut.target[cut.discarded :] == range(start, start + count)
        and 0 <= cut.source[0] <= cut.source[-1] < sources
    )
    for target in range(start, start + count):
        assert terms(target - cut.target[0], len(cut.source), cut.source[0]) == terms(target, sources)


@given(st.integers(-(2**31), 2**31 - 1), st.integers(-(2**60), 2**60))
def test_every_hidden_number_looks_the_same_to_triton(short, long):
    (a,), (b,) = launch.hidden([short]), launch.hidden64([long])
    assert (a >> 32, b - 2**62 >> 1) == (short, long)
    assert all(each % 2 and not -(2**31) <= each < 2**31 and -(2**63) <= each < 2**63 for each in (a, b))


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_counter_divides_exactly_and_hides_from_specialisation(extent, index):
    numbers = launch.counter([extent])
    assert all(each % 2 and not -(2**31) <= each < 2**31 and -(2**63) <= each < 2**63 for each in numbers)
    size, multiplier, shift = (each >> 32 & 0xFFFFFFFF for each in numbers)
    for each in (index, index // extent * extent, max(index // extent * extent - 1, 0), 2**31 - 1):
        assert (size, ((each * multiplier >> 32) + each) % 2**32 >> shift) == (extent, each // extent)


def test_tf32_follows_the_setting_at_each_call(monkeypatch):
    def used(chip):
        seen = []
        product = arithmetic.product_for(chip, "float32", lambda kind: lambda *_: seen.append(kind))
        for allowed in (True, False):
            monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
            product()
        return seen

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert used(A100) == ["tf32", "native"]
    assert used(Chip("gfx942", 304)) == ["native", "native"]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert used(A100) == ["native", "native"]


@pytest.mark.parametrize(
    ("version", "reason"),
    [(None, "not installed"), ("3.2.0", "3.2 is installed"), ("3.5.1+rocm7.2", ""), ("3.10.0", "")],
)
def test_the_version_of_triton_is_read_without_importing_it(version, reason, write, monkeypatch):
    source = write("triton/__init__.py", f"__version__ = '{version}'\nraise SystemExit")
    spec = version and importlib.machinery.ModuleSpec("triton", None, origin=str(source))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    found = chips.unavailable_reason.__wrapped__()
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("version", "served"), [((3, 5), ["gfx1030", "gfx1151", "gfx950"]), ((3, 9), ["gfx1151", "gfx950"])]
)
def test_a_chip_that_triton_has_no_target_for_stays_on_stock(version, served, monkeypatch):
    monkeypatch.setattr(chips, "triton_version", lambda: version)
    names = ("gfx906", "gfx1030", "gfx1151", "gfx950")
    assert [name for name in names if chips.has_target(Chip(name, 1))] == served


def test_a_job_that_interprets_its_own_triton_kernels_stays_on_stock(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET" in chips.unavailable_reason.__wrapped__()


def test_listing_the_candidates_does_not_import_triton(python):
    listing = "from uncliff.pytorch.candidates.registry import all_candidates as c; c(); import sys"
    assert python("-c", f"{listing}; print('triton' in sys.modules)").stdout.strip() == "False"
