"""From noisy samples to a figure that can be trusted."""

from __future__ import annotations

import math
import random
from statistics import median, stdev

from uncliff.model.report import Round, Speedup

_RESAMPLES = 2000
_MOST_PAIRS = 200
_STILL_WARMING = 1.2
# Two processes that run the same code differ by at least this much, whatever their steps show.
_LEAST_PROCESS_NOISE = 0.02
# Where neither arm ran twice, the noise is taken to be that of a shared machine.
_UNMEASURED_PROCESS_NOISE = 0.1
# Student's t at 97.5%, by degrees of freedom. One degree is given two's figure, since the floor
# above rules out the near-zero estimates that its own, 12.7, guards against.
_T_QUANTILES = {1: 4.3, 2: 4.3, 3: 3.2, 4: 2.8, 5: 2.6, 6: 2.4}


def warm_up_count(seconds: list[float]) -> int:
    """How many leading steps carry first-call cost. The first always does, if another follows."""
    if len(seconds) < 2:
        return 0
    count = 1
    while len(seconds) - count > max(2, len(seconds) // 2):
        if seconds[count] <= _STILL_WARMING * median(seconds[count + 1 :]):
            break
        count += 1
    return count


def paired_speedup(rounds: list[Round], other_stock_seconds: float | None = None) -> Speedup:
    """The median ratio of the same step in the two arms, with a 95% interval.

    A bootstrap over steps cannot see what shifts a whole process, so its interval is widened by
    the spread between processes of the same arm. `other_stock_seconds`, the median step of one
    more stock process, gives that spread when there is a single round.
    """
    ratios = [
        math.log(a / b) for each in rounds for a, b in zip(each.stock_seconds, each.plan_seconds, strict=True)
    ]
    centre = median(ratios)
    generator = random.Random(0)
    size = min(len(ratios), _MOST_PAIRS)
    medians = sorted(median(generator.choices(ratios, k=size)) for _ in range(_RESAMPLES))
    low, high = medians[int(0.025 * _RESAMPLES)], medians[int(0.975 * _RESAMPLES) - 1]
    between = _process_margin(rounds, other_stock_seconds)
    return Speedup(
        median=math.exp(centre),
        low=math.exp(centre - math.hypot(centre - low, between)),
        high=math.exp(centre + math.hypot(high - centre, between)),
    )


def _process_margin(rounds: list[Round], other_stock_seconds: float | None) -> float:
    stock = [math.log(median(each.stock_seconds)) for each in rounds]
    plan = [math.log(median(each.plan_seconds)) for each in rounds]
    if len(rounds) == 1 and other_stock_seconds:
        stock.append(math.log(other_stock_seconds))
    arms = [arm for arm in (stock, plan) if len(arm) > 1]
    freedom = sum(len(arm) - 1 for arm in arms)
    noise = _UNMEASURED_PROCESS_NOISE
    if freedom:
        noise = math.sqrt(sum((len(arm) - 1) * stdev(arm) ** 2 for arm in arms) / freedom)
    widest = max(_T_QUANTILES.get(freedom, 2.2) * noise, 2 * _LEAST_PROCESS_NOISE)
    return widest * math.sqrt(2 / len(rounds))
