import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.examples import entry, operand, product
from uncliff.model.cost import bytes_moved, flops
from uncliff.model.problem import CONVOLUTIONS, Problem
from uncliff.model.sizes import SizeRange, resized
from uncliff.pytorch.stock import stock_kernel
from uncliff.pytorch.tensors import as_tuple, describe


def real_convolution(operator, sizes, channels_last, transposed):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    image = torch.zeros(sizes[0], 4, *sizes[1:]).contiguous(memory_format=layout)
    weight = torch.zeros((4, 3, 3, 3) if transposed else (6, 2, 3, 3))
    options = {"stride": (2, 1), "padding": (1, 1), "dilation": (1, 1), "transposed": transposed}
    options |= {"output_padding": (0, 0), "groups": 2}
    operands = (image, weight, None)
    if operator != "convolution":
        operands = (torch.convolution(*operands, **options), image, weight)
    problem = Problem(operator, "cpu", tuple(map(describe, operands)), options)
    return problem, tuple(map(describe, as_tuple(stock_kernel(problem)(*operands))))


sizes = st.tuples(st.integers(1, 5), st.integers(3, 12), st.integers(2, 12))


@given(st.sampled_from(CONVOLUTIONS), sizes, sizes, st.booleans(), st.booleans())
def test_a_resized_convolution_is_what_stock_gives_at_that_size(
    operator, first, second, channels_last, transposed
):
    problem, outputs = real_convolution(operator, first, channels_last, transposed)
    assert resized(problem, outputs, second) == real_convolution(operator, second, channels_last, transposed)


def test_a_range_serves_its_own_sizes_and_layout_only():
    ranged = entry(rows=8, sizes=SizeRange((4, 32, 16), (12, 32, 16)))
    assert ranged.outputs_for(product(5, 32, 16)) == (operand(5, 16),)
    assert ranged.outputs_for(product(13, 32, 16)) is None
    assert ranged.outputs_for(product(5, 32, 17)) is None
    transposed = Problem("mm", "cpu", (operand(5, 32), describe(torch.zeros(16, 32).t())))
    half = Problem("mm", "cpu", (operand(5, 32, dtype="float16"), operand(32, 16, dtype="float16")))
    assert ranged.outputs_for(transposed) is None
    assert ranged.outputs_for(half) is None


@pytest.mark.parametrize("transposed", [False, True])
def test_flops_match_pytorchs_own_count(transposed):
    from torch.utils.flop_counter import conv_flop_count

    problem, (output,) = real_convolution("convolution", (3, 9, 7), False, transposed)
    shapes = (list(each.shape) for each in (*problem.operands[:2], output))
    assert flops(problem) == conv_flop_count(*shapes, transposed)


def test_a_product_moves_its_operands_and_result_once():
    assert flops(product(2, 3, 5)) == 60
    assert bytes_moved(product(2, 3, 5)) == 4 * (6 + 15 + 10)
