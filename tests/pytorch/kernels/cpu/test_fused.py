import pytest
import torch

from tests.pytorch.kernels.cpu import fused_calls
from uncliff.pytorch.kernels.cpu import library

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="only regions use these operators")


def test_random_calls_agree_with_stock(instruction_set):
    seed = library.INSTRUCTION_SETS.index(instruction_set)
    torch.set_num_threads(3 if instruction_set == "portable" else 2)
    for found, expected in fused_calls.results(seed, rounds=12):
        torch.testing.assert_close(found, expected, equal_nan=True, atol=2e-4, rtol=1e-4)
