"""The speed targets on a GPU, as ratios within one run. `met` is None where nothing was measured."""

import math
from collections import defaultdict
from statistics import median

from uncliff.operators.problem import CONVOLUTIONS

HEALTHY_SHARE = 0.25  # Of the roofline: the vendor's kernel is then the one to match.
NOISE = 0.05
_LOSS_TOLERANCE = 0.02
_FAULTY = ("inaccurate", "failed", "crashed")


def steady_seconds(arm):
    return median(arm["seconds"][2:]) if arm and arm.get("seconds") else None


def judge(layers, workloads, first_calls=()):
    return [*_depthwise(layers), _gemm(layers), _never_slower(workloads), _no_compilation(first_calls)]


def faults(result):
    """Lists what failed or was wrong, as opposed to slow or cut off."""
    found = [
        f"the {name} tests failed" for name, suite in result["tests"].items() if suite["outcome"] == "failed"
    ]
    found += [f"{name}: {each['failure']}" for name, each in result["failures"].items() if "output" in each]
    found += [
        f"{row['layer']}, {row['pass']}: the first call of {row['candidate']} failed"
        for row in result["first_calls"]
        if "failure" in row
        and row["candidate"].startswith("triton-")
        and "OutOfMemoryError" not in row["failure"]
    ]
    found += [
        f"{row['layer']}, {row['pass']}: {each['candidate']}: {each['outcome']}"
        for row in result["layers"]
        for each in row["entrants"]
        if each["candidate"].startswith("triton-") and each["outcome"] in _FAULTY
    ]
    for name, arms in result["workloads"].items():
        for key, arm in arms.items():
            pairs = zip(arm.get("values", ()), arms["stock"].get("values", ()), strict=False)
            if "output" in arm:
                found.append(f"{name} under {key}: {arm['failure']}")
            elif key != "stock" and not all(math.isclose(*pair, rel_tol=_LOSS_TOLERANCE) for pair in pairs):
                found.append(f"{name} under {key}: its losses are not stock's")
    return found


def _no_compilation(first_calls):
    counts = {
        f"{row['layer']}, {row['pass']}, {row['candidate']}": row["new_size"]["compilations"]
        for row in first_calls
        if row.get("new_size") and row["candidate"].startswith("triton-")
    }
    return _target("no Triton compilation for a new size", counts, max, lambda count: count == 0)


def best_triton(row):
    sound = (each for each in row["entrants"] if each["outcome"] in ("won", "slower") and each.get("seconds"))
    ours = (each for each in sound if each["candidate"].startswith("triton-"))
    return min(ours, key=lambda each: each["seconds"], default=None)


def _triton_seconds(row):
    return (best_triton(row) or {}).get("seconds")


def _target(name, figures, worst, holds):
    figure = worst(figures.values(), default=None)
    return {
        "target": name,
        "worst": figure,
        "met": None if figure is None else holds(figure),
        "figures": figures,
    }


def _depthwise(layers):
    by_layer = defaultdict(list)
    for row in layers:
        if row["depthwise"] and row["stock_seconds"] and _triton_seconds(row):
            by_layer[row["layer"]].append(row)

    def over_triton(field):
        return {
            name: sum(row[field] for row in rows) / sum(map(_triton_seconds, rows))
            for name, rows in by_layer.items()
            if len(rows) == 3
        }

    yield _target(
        "depthwise 7x7, all passes: 2x stock", over_triton("stock_seconds"), min, lambda gain: gain >= 2
    )
    bandwidth = over_triton("memory_seconds")
    yield _target(
        "depthwise 7x7, all passes: 60% of memory bandwidth", bandwidth, min, lambda share: share >= 0.6
    )


def _gemm(layers):
    ratios = {
        f"{row['layer']}, {row['pass']}": ours / row["stock_seconds"]
        for row in layers
        if row["operator"] in CONVOLUTIONS and not row["depthwise"]
        if row["stock_seconds"] and (ours := _triton_seconds(row))
        if (row["roofline_seconds"] or 0) >= HEALTHY_SHARE * row["stock_seconds"]
    }
    return _target(
        "implicit GEMM: within 1.25x of a healthy library", ratios, max, lambda ratio: ratio <= 1.25
    )


def _never_slower(workloads):
    pairs = {
        name: [steady_seconds(arms.get(arm)) for arm in ("stock", "uncliff")]
        for name, arms in workloads.items()
    }
    gains = {name: stock / ours for name, (stock, ours) in pairs.items() if stock and ours}
    return _target("no workload slower than stock", gains, min, lambda gain: gain >= 1 - NOISE)
