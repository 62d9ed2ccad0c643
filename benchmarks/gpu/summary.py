"""Prints the result of the GPU check as tables."""

from benchmarks.gpu.targets import best_triton, steady_seconds
from uncliff.model.units import duration, times
from uncliff.race.protocol import STOCK

ARMS = ("stock", "cudnn.benchmark", "torch.compile", "region-compile", "region-graph", "uncliff")


def _table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def _beside(seconds, stock):
    return f"{duration(seconds)}, {times(stock / seconds)}" if stock else duration(seconds)


def _firsts(*seconds):
    return ", ".join(duration(each) if each else "-" for each in seconds)


def _layer_rows(result):
    races = {(row["layer"], row["pass"]): row for row in result["layers"]}
    calls = {(row["layer"], row["pass"], row["candidate"]): row for row in result["first_calls"]}
    for key in dict.fromkeys([*races, *(each[:2] for each in calls)]):
        race = races.get(key, {"entrants": [], "stock_seconds": None})
        best, stock = best_triton(race), race["stock_seconds"]
        ours = (
            best["candidate"] if best else next((c[2] for c in calls if c[:2] == key and c[2] != STOCK), None)
        )
        firsts = (
            _firsts(
                *(
                    (calls.get((*key, name), {}).get(each) or {}).get("first_seconds")
                    for each in ("cold", "new_size")
                )
            )
            for name in (STOCK, ours)
        )
        yield ", ".join(key), _firsts(stock), _beside(best["seconds"], stock) if best else "-", *firsts


def _step(arms, name):
    arm = arms.get(name, {})
    if seconds := steady_seconds(arm):
        return _beside(seconds, name != "stock" and steady_seconds(arms.get("stock")))
    return arm.get("failure", "not run").partition(":")[0]


def show(result):
    print(f"\n{result['framework']} on {', '.join(result['devices'].values())}")
    if result["rehearsal"]:
        print("A rehearsal at small sizes: these figures say nothing of a GPU.")
    for name, suite in result["tests"].items():
        print(f"{name} tests {suite['outcome']}: {suite['summary']}")
    headings = ("A call", "stock", "Triton", "stock: first, new size", "Triton: first, new size")
    _table(headings, _layer_rows(result))
    workloads = result["workloads"].items()
    _table(("A step", *ARMS), ((name, *(_step(arms, arm) for arm in ARMS)) for name, arms in workloads))
    fields = ("first_seconds", "new_size_seconds")
    _table(
        ("First step, new size", *ARMS),
        ((name, *(_firsts(*map(arms.get(arm, {}).get, fields)) for arm in ARMS)) for name, arms in workloads),
    )
    print()
    for target in result["targets"]:
        verdict = {True: "met", False: "missed", None: "not measured"}[target["met"]]
        figure = f" (worst of {len(target['figures'])}: {target['worst']:.2f})" if target["figures"] else ""
        print(f"{target['target']}: {verdict}{figure}")
    for fault in result["faults"]:
        print(f"FAULT: {fault}")
