import random
from statistics import median

import pytest

from uncliff.model.report import Round
from uncliff.race.statistics import paired_speedup, warm_up_count


@pytest.mark.parametrize(
    ("seconds", "count"),
    [([], 0), ([4.0], 0), ([1.0, 1.0], 1), ([4.1, 2.6, 1.9], 1), ([4.1, 2.6, 1.9, 1.9, 2.0, 1.9], 2)],
)
def test_warm_up_steps_are_left_out(seconds, count):
    assert warm_up_count(seconds) == count


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_the_interval_holds_the_true_ratio_when_whole_processes_drift(rounds):
    generator = random.Random(rounds)

    def process(seconds):
        drift = generator.lognormvariate(0, 0.04)
        return [seconds * drift * generator.lognormvariate(0, 0.03) for _ in range(4)]

    def holds():
        found = paired_speedup([Round(process(2), process(1)) for _ in range(rounds)], median(process(2)))
        return found.low <= 2 <= found.high

    assert sum(holds() for _ in range(100)) >= 90


def test_a_lone_pair_of_steps_does_not_pass_for_precise():
    found = paired_speedup([Round([43.0], [0.86])])
    assert found.low < 40 < found.median < 60 < found.high


def test_steps_of_different_sizes_pair_up():
    found = paired_speedup([Round([3.0, 30.0, 300.0], [1.0, 10.0, 100.0])] * 2)
    assert found.median == pytest.approx(3)
    assert 2.8 < found.low < 3 < found.high < 3.2
