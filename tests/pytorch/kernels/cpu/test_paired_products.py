"""Products that move multiplications to the adders. They run here on any processor."""

import ctypes

import pytest
import torch
from torch.nn import functional

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.convolution.fused import convolve
from uncliff.pytorch.kernels.cpu.epilogue import Activation, Combination, Epilogue
from uncliff.pytorch.kernels.cpu.fused import losses
from uncliff.pytorch.kernels.cpu.matrix_product import matmul

ROWS, COLUMNS, DEPTH = 283, 397, 300  # Large enough to be paired, with a remainder in each.
EPSILON = torch.finfo(torch.float32).eps


def assume_idle_adders(answer):
    library.current().handle.uncliff_assume_idle_adders(ctypes.c_int64(answer))


@pytest.fixture(autouse=True)
def pairing(instruction_set):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    assume_idle_adders(1)
    a, b = factors()
    assert not torch.equal(matmul(a, b), unpaired(matmul, a, b))
    yield
    assume_idle_adders(-1)


def unpaired(function, *operands):
    assume_idle_adders(0)
    result = function(*operands)
    assume_idle_adders(1)
    return result


def worst_error(result, a, b):
    """In epsilons of an element's own terms. It is infinite if an element with no terms is not zero."""
    error = (result - a.double() @ b.double()).abs() / (a.double().abs() @ b.double().abs())
    return error.nan_to_num(0, torch.inf).max() / EPSILON


def factors(rows=ROWS, columns=COLUMNS, depth=DEPTH):
    return torch.randn(rows, depth), torch.randn(depth, columns)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sizes", [(ROWS, 2 * COLUMNS, DEPTH), (600, 384, 128), (256, 1616, 96)])
def test_every_layout_is_as_accurate_as_the_plain_product(sizes, threads):
    torch.set_num_threads(threads)
    a, b = factors(*sizes)
    a = a.relu() + 0.5  # A mean would make the corrections grow, if they did not cancel.
    exact, differs = a.double() @ b.double(), False
    for left in (a, a.T.contiguous().T):
        for right in (b, b.T.contiguous().T):
            result, plain = matmul(left, right), unpaired(matmul, left, right)
            differs |= not torch.equal(result, plain)
            assert (result - exact).norm() < 2 * (plain - exact).norm()
    assert differs


def disjoint(a, b):
    a[:, ::2] = b[1::2] = 0


def nearly_disjoint(a, b):
    a[:, ::2] *= 1e-4
    b[1::2] *= 1e-4


def barely_allowed(a, b):
    a.sign_()[:, 0::5] = a[:, 1::5] = b.sign_()[2::5] = b[3::5] = 0
    a[:, 4::5] *= 0.11
    b[4::5] *= 0.11


def outliers(a, b):
    a[:, 8:10] *= 1e4
    b[8:10] = 0


def wide_range(a, b):
    a *= torch.logspace(-25, 8, len(a))[:, None]
    b *= torch.logspace(-8, 8, b.shape[1])


def zero_lines(a, b):
    a[::3] = b[:, ::5] = 0


def underflowing_squares(a, b):
    a[::3] *= 1e-30


def huge_row(a, b):
    a[-5] *= 1e30


def huge_column(a, b):
    b[:, 100] *= 1e30


@pytest.mark.parametrize(
    "change",
    [
        disjoint,
        nearly_disjoint,
        barely_allowed,
        outliers,
        wide_range,
        zero_lines,
        underflowing_squares,
        huge_row,
        huge_column,
    ],
)
def test_each_element_stays_near_its_own_terms(change):
    a, b = factors()
    change(a, b)
    assert worst_error(matmul(a, b), a, b) < (256 if change is barely_allowed else 16)


def test_whole_numbers_and_selections_stay_exact():
    mask, counts = (torch.rand(ROWS, DEPTH) < 0.7).float(), torch.randint(30_000, (DEPTH, COLUMNS)).float()
    assert torch.equal(matmul(mask, counts), (mask.double() @ counts.double()).float())
    chosen, table = torch.randint(DEPTH, (ROWS,)), factors()[1]
    assert torch.equal(matmul(functional.one_hot(chosen, DEPTH).float(), table), table[chosen])


def test_equal_lines_give_equal_results():
    a, b = factors()
    a[-1], b[:, -1] = a[2], b[:, 9]
    result = matmul(a, b)
    assert torch.equal(result[-1], result[2])
    assert torch.equal(result[:, -1], result[:, 9])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_value_that_is_not_finite_reaches_only_its_own_line(value, side):
    operands = factors()
    operands[0][7] = operands[1][:, 7] = 0
    operands[side][200, 201] = value
    torch.testing.assert_close(matmul(*operands), torch.mm(*operands), equal_nan=True, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("columns", [384, COLUMNS])
def test_addends_and_epilogues(dtype, columns):
    a, b = ((each / 4).to(dtype) for each in factors(columns=columns, depth=512))
    other = torch.randn(ROWS, columns).to(dtype)
    for shape in ((columns,), (ROWS, 1), (ROWS, columns)):
        addend = torch.randn(shape).to(dtype)
        result = matmul(a, b, addend, Epilogue(Activation.GELU, Combination.ADD_AFTER), other)
        exact = functional.gelu(a.double() @ b.double() + addend) + other
        assert (result - exact).abs().max() < 16 * torch.finfo(dtype).eps + 1e-5


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 2)])
def test_a_convolution_with_a_scale_for_each_channel(layout, taps, stride):
    images = torch.randn(2, 256, 17 * stride, 16 * stride).contiguous(memory_format=layout)
    weight = torch.randn(275, 256, taps, taps).contiguous(memory_format=layout) / 16
    bias, scale = torch.randn(2, 275)
    arguments = (stride, stride), (0, 0), (1, 1), False, (0, 0), 1, Epilogue(Activation.RELU), None, scale
    result = convolve(images, weight, bias, *arguments)
    expected = functional.conv2d(images, weight * scale.view(-1, 1, 1, 1), bias, stride).relu()
    torch.testing.assert_close(result, expected, atol=5e-5, rtol=0)
    if taps == 1:  # Otherwise packing may cost more than pairing saves.
        assert not torch.equal(result, unpaired(convolve, images, weight, bias, *arguments))


@pytest.mark.parametrize("columns", [384, COLUMNS])
def test_a_product_adds_to_its_own_result(columns):
    (a, b), start = factors(columns=columns), torch.randn(ROWS, columns)
    result, apart = start.clone(), torch.empty_like(start)
    losses._multiply(result, a, b, result)
    losses._multiply(apart, a, b, start)
    assert torch.equal(result, apart)
