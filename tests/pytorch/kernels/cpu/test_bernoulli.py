"""The masks must be stock's, bit for bit, and so must every number that is drawn after them."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.pytorch.kernels.cpu.problems import DTYPES, Case, tensor
from uncliff.operators.problem import DROPOUT_MASK
from uncliff.pytorch.kernels.cpu import bernoulli
from uncliff.pytorch.kernels.cpu.bernoulli import bernoulli_kernel


@pytest.fixture(autouse=True)
def serial_stock():
    """Judged without the code under test: stock's serial loop draws one double for each element."""
    draws = torch.rand(500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    mask = torch.empty(500).bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
    if not torch.equal(mask.bool(), draws < 0.5):
        assert kernel_for(mask, 0.5) is None
        pytest.skip("this PyTorch takes its masks from MKL's generator")
    with torch.random.fork_rng(devices=[]):
        yield


def kernel_for(mask, probability):
    return bernoulli_kernel(Case(DROPOUT_MASK, (mask,), {"p": probability}).problem)


def test_masks_and_later_numbers_are_stocks(instruction_set):
    rng = random.Random(0)
    torch.set_num_threads(3)
    for seed in range(150):
        shape = rng.choice(((1,), (311,), (312,), (313,), (624,), (3, 7, 5), (2, 40, 9, 11), (170_001,)))
        mask = tensor(rng, shape, rng.choice(DTYPES), rng.choice(("contiguous", "permuted")))
        probability, skipped = rng.choice((0.0, 1.0, 0.9, rng.random())), rng.choice((0, 1, 2, 623, 624))
        outcomes = []
        for fill in (kernel_for(mask, probability), lambda each, p=probability: each.bernoulli_(p)):
            torch.manual_seed(seed)
            torch.rand(skipped)
            if seed % 2:
                torch.randn(1)  # Leaves a second normal value waiting in the state.
            target = torch.empty_like(mask)
            assert fill(target) is target
            outcomes.append((target, torch.get_rng_state(), torch.randn(3)))
        assert all(map(torch.equal, *outcomes)), (seed, shape, probability)


def test_a_probability_next_to_a_draw_is_told_from_it(instruction_set):
    """Only the draw's low word then settles the comparison."""
    draws = torch.rand(700, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    for place, step in ((5, 0), (5, 1), (699, 0), (699, 1)):
        probability = draws[place].item() + step * 2**-53
        torch.manual_seed(3)
        assert torch.equal(bernoulli.draw(torch.empty(700), probability).bool(), draws < probability)


def test_beside_another_thread_the_generators_state_is_never_set(monkeypatch):
    kernel = kernel_for(torch.empty(1000), 0.5)
    monkeypatch.setattr(bernoulli, "_fill", None)
    with ThreadPoolExecutor(1) as pool:
        mask = pool.submit(kernel, torch.full((1000,), 7.0)).result()
    assert set(mask.tolist()) == {0, 1}


def test_two_threads_never_draw_the_same_mask():
    kernel = kernel_for(torch.empty(4096), 0.5)
    with ThreadPoolExecutor(2) as pool:
        masks = set(pool.map(lambda _: kernel(torch.empty(4096)).numpy().tobytes(), range(2000)))
    assert len(masks) == 2000


def test_gaps_and_bad_probabilities_are_left_to_stock():
    assert kernel_for(torch.empty(8, 8)[:, ::2], 0.5) is None
    assert kernel_for(torch.empty(8), 1.5) is None
