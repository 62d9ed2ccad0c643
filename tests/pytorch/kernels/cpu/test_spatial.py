"""Pooling, resampling, padding, folding and distances, element by element against stock."""

import math

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from tests.pytorch.kernels.cpu import spatial_calls
from tests.pytorch.kernels.cpu.spatial_calls import (
    FAMILIES,
    Draw,
    both_passes,
    native_kernel,
    random_calls,
    recorded,
)
from uncliff.pytorch.candidates.spatial import by_axis
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu.spatial import passes
from uncliff.pytorch.tensors import as_tuple, describe


def widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def assert_as_stock(call, kernel, may_fall_back=False):
    """Compares with stock in float32, which rounds its coordinates as the kernels must."""
    problem, tensors = call
    before = [each.clone() for each in tensors]
    results, again = as_tuple(kernel(*tensors)), as_tuple(kernel(*tensors))
    wide = [widened(each) for each in tensors]
    expected = as_tuple(stock_kernel(problem)(*wide))
    torch.testing.assert_close(list(tensors), before, rtol=0, atol=0, equal_nan=True)
    wanted = problem.options.get("output_mask", [True] * len(expected))
    for index in (index for index, want in enumerate(wanted) if want):
        ours, theirs, dtype = results[index], expected[index], tensors[0].dtype
        assert (ours.shape, ours.dtype) == (
            theirs.shape,
            dtype if theirs.is_floating_point() else torch.int64,
        )
        if "max" in problem.operator and "backward" not in problem.operator:
            assert torch.equal(ours.to(theirs.dtype).nan_to_num(7), theirs.nan_to_num(7)), problem
            continue
        assert torch.equal(ours.nan_to_num(7), again[index].nan_to_num(7)), problem
        if may_fall_back and torch.equal(ours.nan_to_num(7), stock_kernel(problem)(*tensors).nan_to_num(7)):
            continue
        finite = theirs.to(dtype).isfinite()
        assert torch.equal(ours.isfinite(), finite), problem
        allowed = 4e-6 * terms(problem, wide, index) + torch.finfo(dtype).eps * theirs.abs()
        allowed += torch.finfo(dtype).eps * torch.finfo(dtype).tiny * (theirs != 0)
        assert not ((ours.float() - theirs).abs() > allowed)[finite].any(), problem


def terms(problem, tensors, index):
    """Gives the size of the terms that each element of a result sums, which is zero where they all are."""
    stock, name = stock_kernel(problem), problem.operator
    sizes = [each.abs().nan_to_num(0, 0) if each.is_floating_point() else each for each in tensors]
    if name.startswith("_cdist"):
        return sizes[0].sum(-1, keepdim=True) if name.endswith("backward") else stock(*tensors)
    if name.startswith("grid"):
        sizes[-1] = tensors[-1]
        if index == 1:
            largest = sizes[1].flatten(2).amax(2)[(..., *[None] * (sizes[1].dim() - 2))]
            return (sizes[0] * largest).sum(1)[..., None] * max(sizes[1].shape[2:])
    if "cubic" in name or problem.options.get("interpolation_mode") == 2:
        # A cubic weight near a root has the error of one near 1, so each input within reach counts whole.
        reach = as_tuple(stock(sizes[0].where(sizes[0] == 0, torch.nan), *sizes[1:]))[index].isnan()
        return (
            4
            * reach
            * sizes[0].flatten(2).amax(2)[..., None, None]
            * max(1, sizes[0].numel() / reach.numel())
        )
    return as_tuple(stock(*sizes))[index].abs()


def assert_most_are_served(calls, build=native_kernel, may_fall_back=False):
    served = [(call, kernel) for call in calls if (kernel := build(call.problem))]
    assert len(served) >= 0.7 * len(calls)
    for call, kernel in served:
        assert_as_stock(call, kernel, may_fall_back)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_agree_with_stock(family, instruction_set):
    assert_most_are_served(random_calls(family, 60))


@pytest.mark.parametrize("family", FAMILIES)
def test_work_divided_among_many_tasks_and_threads(family, monkeypatch):
    monkeypatch.setattr(passes, "_TASK_ELEMENTS", 200)
    torch.set_num_threads(3)
    assert_most_are_served(random_calls(family, 24, seed=1, longest=44))


@pytest.mark.parametrize("candidate", by_axis.CANDIDATES, ids=lambda each: each.name)
def test_plain_pytorch_candidates_agree_with_stock(candidate):
    calls = [call for family in FAMILIES[:3] for call in random_calls(family, 60)]
    served = [call for call in calls if candidate.serves(call.problem.operator)]
    assert_most_are_served(served, candidate.build, may_fall_back=candidate.waits_for_device)


def test_products_of_lower_precision_are_not_used_for_resampling(monkeypatch):
    problem, (image,) = recorded(F.interpolate, torch.randn(1, 2, 9, 9), (20, 20), None, "bicubic")
    kernel = by_axis._as_products(problem)
    assert not torch.equal(kernel(image), stock_kernel(problem)(image))
    monkeypatch.setattr(by_axis, "allows_tf32", lambda convolution: True)
    assert torch.equal(kernel(image), stock_kernel(problem)(image))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_error_against_float64_is_no_more_than_stocks(family):
    calls = [call for call in random_calls(family, 60) if call.problem.dtype == "float32"]
    ours = theirs = 0
    for problem, tensors in calls:
        if (kernel := native_kernel(problem)) and all(each.isfinite().all() for each in tensors):
            stock = stock_kernel(problem)
            exact = as_tuple(
                stock(*(each.double() if each.is_floating_point() else each for each in tensors))
            )[0]
            errors = [
                (as_tuple(each(*tensors))[0] - exact).nan_to_num(0).abs().max() for each in (kernel, stock)
            ]
            scale = exact.nan_to_num(0, 0, 0).abs().max() + 1e-30
            ours, theirs = ours + errors[0] / scale, theirs + errors[1] / scale + 2**-24
    assert theirs > 0 and ours <= 2 * theirs


def test_the_average_of_a_uniform_region_is_exact():
    problem, (mask,) = recorded(F.avg_pool2d, torch.ones(1, 1, 90, 90).triu(), 31, 1, 15)
    averages, expected = native_kernel(problem)(mask), stock_kernel(problem)(mask)
    assert torch.equal(averages == mask, expected == mask) and (expected == 1).any()


@pytest.mark.parametrize("exponent", [0.75, -0.25, 2.25, -3.875])
def test_powers_are_within_three_units_in_the_last_place(exponent, instruction_set):
    bits = torch.randint(
        0, 2**31 - 1, (20_000,), dtype=torch.int32, generator=torch.Generator().manual_seed(0)
    )
    problem, (x,) = recorded(torch.pow, bits.view(torch.float32), exponent)
    exact = (x.double() ** exponent).float()
    torch.testing.assert_close(native_kernel(problem)(x), exact, rtol=3 * 2**-23, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sines_are_right_for_any_argument(function, instruction_set):
    bits = torch.randint(
        -(2**31), 2**31, (5001,), dtype=torch.int32, generator=torch.Generator().manual_seed(0)
    )
    arguments = (
        bits.view(torch.float32),
        torch.linspace(-8000, 8000, 20_000),
        torch.arange(-99, 99) * torch.pi / 2,
    )
    problem, (x,) = recorded(function, torch.cat(arguments))
    exact = function(x.double()).float()
    torch.testing.assert_close(native_kernel(problem)(x), exact, rtol=2**-22, atol=2e-10, equal_nan=True)


def test_copies_keep_the_sign_of_zero():
    problem, (image,) = recorded(F.pad, torch.full((1, 2, 5, 40), -0.0), (1, 1, 1, 1), "reflect")
    assert native_kernel(problem)(image).signbit().all()


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_points_on_pixel_boundaries_read_the_pixels_that_stock_reads(mode, padding, instruction_set):
    for size, aligned in (((7, 13), False), ((11, 6), True), ((3, 7, 5), False)):
        lines = (torch.arange(-3 * n, 3 * n + 1) / (n - aligned) for n in size)
        grid = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], -1)[None]
        image = torch.randn(1, 2, *size, generator=torch.Generator().manual_seed(0))
        assert_most_are_served(
            both_passes(Draw(3), lambda x, g, a=aligned: F.grid_sample(x, g, mode, padding, a), image, grid)
        )


@pytest.mark.parametrize("coordinate", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_give_stocks_result(coordinate, padding):
    grid = torch.zeros(1, 3, 9, 2)
    grid[0, 1, 4, 0] = coordinate
    problem, tensors = recorded(F.grid_sample, torch.randn(1, 9, 4, 4), grid, "bilinear", padding, False)
    torch.testing.assert_close(
        native_kernel(problem)(*tensors), stock_kernel(problem)(*tensors), equal_nan=True
    )


def test_an_index_outside_its_plane_is_left_to_stock():
    _, (problem, (gradient, image, indices)) = both_passes(
        Draw(0), lambda x: F.max_pool2d(x, 2), torch.randn(2, 3, 4, 4)
    )
    tensors = (torch.ones_like(gradient), image, indices.clone())
    tensors[2][1, 1, 0, 0] = -1
    assert torch.equal(native_kernel(problem)(*tensors), stock_kernel(problem)(*tensors))


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_that_stock_refuses_are_declined(family):
    """A plan may meet its layer at any size, such as one that is smaller than the window."""
    draw = Draw(5)
    for problem, tensors in random_calls(family, 60):
        if problem.operator.endswith("_backward"):  # Stock trusts some of their sizes.
            continue
        smaller = (tensors[0].narrow(draw.randrange(tensors[0].dim()), 0, draw.randint(0, 1)), *tensors[1:])
        resized = replace(problem, operands=tuple(map(describe, smaller)))
        if kernel := native_kernel(resized):
            assert_as_stock((resized, smaller), kernel)


def test_pytorchs_own_samples():
    pytest.importorskip("expecttest", reason="PyTorch's samples import it")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        # Importing the samples would otherwise freeze torch.backends' flags for every later test.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

        words = (
            "_pool",
            "interpolate",
            "upsample",
            "grid_sample",
            "functional.pad",
            "functional.unfold",
            "cdist",
        )
        draw, calls = Draw(0), []
        for info in (each for each in op_db if any(word in each.name for word in words)):
            if "fractional" not in info.name and torch.float32 in info.supported_dtypes("cpu"):
                samples = list(info.sample_inputs("cpu", torch.float32))
                for each in draw.sample(samples, min(len(samples), 20)):
                    calls += both_passes(
                        draw, lambda x, f=info, s=each: f(x, *s.args, **s.kwargs), each.input
                    )
    assert {spatial_calls.NATIVE[call.problem.operator].name for call in calls} >= {
        f"native-{name}"
        for name in ("pooling", "interpolation", "padding", "fold", "grid-sample", "distances")
    }
    assert_most_are_served(calls)
