from __future__ import annotations

import contextlib
import re

import pytest
import torch
from msgspec.structs import replace

from tests.pytorch.kernels.cpu import indexing_calls
from tests.pytorch.kernels.cpu.indexing_calls import call as call_of
from uncliff.pytorch.candidates import indexing
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.cpu.axis import selection
from uncliff.pytorch.tensors import as_tuple

# Their results are copies of inputs, so they must be stock's bit for bit.
EXACT = re.compile(
    r"arg|a?max|a?min|cumm|topk|sort|kth|median|gather|index\.|index_select|index_copy|embedding$|scatter_?\.src"
    r"|where|masked_fill|searchsorted|bucketize"
)


def copy_of(tensor):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([extent], [1]).clone().as_strided(tensor.shape, tensor.stride())


def run(kernel, tensors):
    """Gives the results or the error, and what became of a copy of the first operand."""
    first = copy_of(tensors[0])
    try:
        return as_tuple(kernel(first, *tensors[1:])), first
    except (IndexError, RuntimeError) as error:
        return error, first


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def in_float64(call, change=lambda tensor: tensor):
    options = {
        name: "float64" if "dtype" in name and value else value
        for name, value in call.problem.options.items()
    }
    tensors = [
        change(each.double()) if each is not None and each.is_floating_point() else each
        for each in call.tensors
    ]
    if not call.tensors[0].is_floating_point():
        tensors[0] = change(tensors[0].double())
    return run(stock_kernel(replace(call.problem, options=options)), tensors)[0]


def rounding_scales(call, truths):
    """Gives the size of the terms that each element of each result is made from."""
    name, first = call.problem.operator, call.tensors[0].double()
    if name.endswith("backward_data"):
        result, axis = call.tensors[1].double(), call.problem.options["dim"]
        if "log" in name:
            return [first.abs() + result.exp() * first.abs().sum(axis, keepdim=True)]
        return [result * (first.abs() + (first * result).abs().sum(axis, keepdim=True))]
    if "group_norm" in name:
        return group_norm_scales(call)
    if name == "_softmax":
        return [truths[0] * (1 - truths[0].log().nan_to_num(neginf=0))]
    if "log" in name:
        return [truths[0].abs() + 1]
    if name.startswith(("var", "std")):
        return [truths[0], *in_float64(call, torch.abs)[1:]]
    return in_float64(call, torch.abs)


def group_norm_scales(call):
    options, backward = call.problem.options, "backward" in call.problem.operator
    shape = (options["N"], options["group"], options["C"] // options["group"], options["HxW"])
    x, scale = call.tensors[backward].double().reshape(shape), call.tensors[4 if backward else 1]
    scale = 1 if scale is None else scale.double().abs().view(*shape[1:3], 1)

    def mean(tensor):
        return tensor.mean((2, 3), keepdim=True)

    inverse = (mean((x - mean(x)) ** 2) + 1e-5).rsqrt()
    standard = (x.abs() + mean(x.abs())) * inverse
    if not backward:
        return [
            (standard * scale + 4).view(call.tensors[0].shape),
            mean(x.abs()).view(shape[:2]),
            4 * inverse.view(shape[:2]),
        ]
    gradient = call.tensors[0].double().abs().reshape(shape)
    of_input = inverse * (
        gradient * scale + mean(gradient * scale) + standard * mean(gradient * scale * standard)
    )
    return [
        of_input.view(call.tensors[0].shape),
        (gradient * standard).sum((0, 3)).flatten(),
        gradient.sum((0, 3)).flatten(),
    ]


def same_bits(a, b):
    if not a.is_floating_point():
        return torch.equal(a, b)
    return bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())


def check(call, kernel, *, strides=True):
    problem = call.problem
    with threads(1):  # With more, stock's order among repeated indices is not fixed.
        expected, expected_first = run(stock_kernel(problem), call.tensors)
    results, first = run(kernel, call.tensors)
    if isinstance(expected, Exception):
        assert (
            type(results) is type(expected) and str(results).splitlines()[0] == str(expected).splitlines()[0]
        )
        assert torch.get_num_threads() > 1 or same_bits(first, expected_first)
        return
    assert not isinstance(results, Exception), results
    assert (results[0] is first) == (expected[0] is expected_first)
    assert results[0] is first or same_bits(first, call.tensors[0])
    for place, (ours, stocks) in enumerate(zip(results, expected, strict=True)):
        if stocks is None:
            assert ours is None
            continue
        assert (ours.shape, ours.dtype) == (stocks.shape, stocks.dtype)
        axes = zip(ours.shape, ours.stride(), stocks.stride(), strict=True)
        # Here stock's layout follows its own copies and views of the subscripts. The caller restores it.
        odd = 1 in ours.shape or any(each and each.dtype == "int32" for each in problem.operands[1:])
        assert (
            not strides
            or (odd and problem.operator == "index.Tensor")
            or problem.operator == "where.self"  # Operands that broadcast have a say in stock's.
            or all(size == 1 or a == b for size, a, b in axes)
        )
        if same_bits(ours, stocks):
            continue
        assert ours.is_floating_point() and not EXACT.match(problem.operator)
        assert problem.options.get("reduce") not in ("amax", "amin")
        truths = in_float64(call)
        truth, limits = truths[place], torch.finfo(ours.dtype)
        scale = rounding_scales(call, truths)[place].nan_to_num(0, 0, 0)
        allowed = (limits.eps + 4 * torch.finfo(torch.float32).eps) * (scale + limits.tiny)
        if re.search("index|scatter|embedding", problem.operator):  # Summed one by one, as in stock.
            allowed *= (
                2 + max(each.elements for each in problem.operands[1:] if each and "int" in each.dtype) / 16
            )
        stock_error = (stocks.double() - truth).abs().nan_to_num(0, 0, 0)
        close = (ours.double() - truth).abs() <= allowed + 2 * stock_error
        same = [(ours == each) | (ours.isnan() & each.isnan()) for each in (stocks, truth.to(ours.dtype))]
        wrong = ~(close | same[0] | same[1])
        assert not wrong.any(), (ours[wrong][:4], stocks[wrong][:4], truth[wrong][:4])
        zeros = (ours == 0) & (stocks == 0) & (scale == 0) & (stocks.signbit() == truth.signbit())
        # Stock's sum of a gradient that is all -0 has either sign, depending on its path.
        assert "_backward" in problem.operator or torch.equal(ours.signbit()[zeros], stocks.signbit()[zeros])


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("kind", indexing_calls.KINDS)
def test_agrees_with_stock_on_hard_data(instruction_set, kind):
    served = 0
    for number, call in enumerate(indexing_calls.calls(kind, len(instruction_set), 100)):
        if kernel := call.kernel():
            torch.set_num_threads(1 + number % 3)
            print(call.problem)
            check(call, kernel)
            served += 1
    assert served > 50


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("index-select", indexing_calls.gather, 100),
        ("segment-sum", indexing_calls.scatter, 400),
        ("extreme-then-position", indexing_calls.reduction, 200),
        ("blocked-scan", indexing_calls.scan, 500),
        ("two-stage-topk", indexing_calls.selection, 1200),
    ],
)
def test_a_rewrite_agrees_with_stock_on_hard_data(name, kind, count):
    (candidate,) = (each for each in indexing.CANDIDATES if each.name == name)
    calls = (each for each in indexing_calls.calls(kind, 0, count) if candidate.serves(each.problem.operator))
    served = [(call, kernel) for call in calls if (kernel := candidate.build(call.problem))]
    for call, kernel in served:
        print(call.problem)
        check(call, kernel, strides=False)
    assert len(served) >= 10


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("members", [3, [2**40], [[1, 1], [-4, 7]]])
def test_a_few_comparisons_find_what_isin_does(members, invert):
    (candidate,) = (each for each in indexing.CANDIDATES if each.name == "few-comparisons")
    values = torch.tensor([[3, 2**40, 2**40 + 1], [-4, 7, 1]]).T
    call = call_of("isin.Tensor_Tensor", values, torch.tensor(members), assume_unique=False, invert=invert)
    found = candidate.build(call.problem)(values, torch.tensor(members))
    assert torch.equal(found, torch.isin(values, torch.tensor(members), invert=invert))
    assert candidate.build(call_of("isin.Tensor_Tensor", values, torch.ones(1)).problem) is None


def test_ties_are_stocks_on_both_sides_of_a_change_of_method(monkeypatch):
    monkeypatch.setattr(selection, "_agreements", {})
    generator = torch.Generator().manual_seed(0)
    for length in (16, 17, 31, 2**15 - 1, 2**15):
        for dtype, shape in ((torch.float32, [2, length]), (torch.int32, [length])):
            call = call_of("sort", torch.randint(5, shape, generator=generator).to(dtype))
            check(call, call.kernel())


def test_a_line_with_ties_goes_to_stock_where_its_order_cannot_be_matched(monkeypatch):
    monkeypatch.setattr(selection, "_agrees_with_stock", lambda *arguments: False)
    x = torch.randn(40, 900, generator=torch.Generator().manual_seed(0))
    x[::3] = x[::3].round()
    for call in (
        call_of("topk", x, 9),
        call_of("topk", x, 30, 1, True, False),
        call_of("topk", x.T, 30, 0),
        call_of("sort", x),
    ):
        check(call, call.kernel())


@pytest.mark.parametrize("count", [1, 3])
def test_a_running_total_keeps_small_terms_beside_large_ones(instruction_set, count):
    torch.set_num_threads(count)
    x = torch.ones(9000, 16)
    x[0], x[-1] = 2.0**40, -(2.0**40)
    call = call_of("cumsum", x, 0)
    assert call.kernel()(x)[-1].eq(8998).all()
    (blocked,) = (each for each in indexing.CANDIDATES if each.name == "blocked-scan")
    assert blocked.build(call.problem)(x)[-1].eq(8998).all()


def test_sums_into_repeated_rows_are_the_same_on_any_number_of_threads(instruction_set):
    generator = torch.Generator().manual_seed(0)
    index, values = (
        (torch.rand(20_000, generator=generator) ** 6 * 50).long(),
        torch.randn(20_000, 32, generator=generator),
    )
    call = call_of("_index_put_impl_", torch.zeros(50, 32), [index], values, True, True)
    with threads(1):
        expected = stock_kernel(call.problem)(torch.zeros(50, 32), index, values)
    for count in (1, 2, 5):
        with threads(count):
            assert torch.equal(call.kernel()(torch.zeros(50, 32), index, values), expected)


def test_a_source_that_overlaps_the_target_is_refused_as_by_stock():
    x, index = torch.zeros(8, 16), torch.arange(4)
    with pytest.raises(RuntimeError, match="memory location"):
        call_of("index_add_", x, 0, index, x[2:6]).kernel()(x, index, x[2:6])
