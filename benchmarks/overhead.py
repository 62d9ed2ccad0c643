"""What routing adds to unplanned and planned calls, under a plan and under --auto, and what --auto adds to start-up."""

import argparse
import ctypes
import os
import struct
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

import torch

import uncliff
from uncliff.formats.storage import to_json
from uncliff.model.machine import Machine
from uncliff.model.plan import Decision, Decisions, Plan, PlanEntry
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT, Problem
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.devices import device_name, framework_build
from uncliff.pytorch.hooks import router_build
from uncliff.pytorch.kernels.cpu.launch import record
from uncliff.pytorch.tensors import describe
from uncliff.system.cache import write_cached
from uncliff.system.decision_cache import MOST_DECISIONS, DecisionCache

MATRIX, IMAGE = torch.ones(2, 2), torch.ones(1, 1, 1, 1)
PLANNED = torch.ones(9, 9)
GEOMETRY = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
CALLS = {
    "add, not named": lambda: torch.add(MATRIX, MATRIX),
    "mm": lambda: torch.mm(MATRIX, MATRIX),
    "convolution": lambda: torch.convolution(IMAGE, IMAGE, None, *GEOMETRY),
    "convolution_backward": lambda: torch.ops.aten.convolution_backward(
        IMAGE, IMAGE, IMAGE, None, *GEOMETRY, [True, True, False]
    ),
}
START_UP = """
import time, torch
start = time.perf_counter()
{}
torch.ones(64, 64) @ torch.ones(64, 64)
print(time.perf_counter() - start)
"""


def microseconds(call):
    return min(timeit.repeat(call, number=200, repeat=25)) / 200 * 1e6


def kernel_microseconds(problem, operands):
    """Times the C kernel alone, as a call through ctypes less one of a function that does nothing."""
    ((_, kernel, encoded, places, _),) = record(
        all_candidates()["native-matmul"].build(problem), operands
    ).launches
    tensors, workspace = (*operands, torch.mm(*operands)), torch.empty(2**24, dtype=torch.uint8)
    addresses = [0 if place is None else tensors[place].data_ptr() for place in places]
    call = struct.pack(f"P2q{len(places)}P", workspace.data_ptr(), len(workspace), 1, *addresses)
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    run, nothing = kind(kernel), kind(("Py_IsInitialized", ctypes.pythonapi))
    assert run(encoded, call) == 0
    return microseconds(lambda: run(encoded, call)) - microseconds(lambda: nothing(encoded, call))


def print_routing(label, stock, applying):
    with applying:
        for name, call in CALLS.items():
            added = microseconds(call) - stock[name]
            print(f"{label:<7} unplanned {name:<21}{stock[name]:6.1f} us on stock, {added:+.1f} us")
        operands = (PLANNED, PLANNED.clone())
        kernel = kernel_microseconds(Problem("mm", "cpu", tuple(map(describe, operands))), operands)
        whole = microseconds(lambda: torch.mm(*operands))
    print(f"{label:<7} planned mm: {whole:.1f} us in all, {kernel:.1f} us of it in the kernel")


def plan_for_other_shapes():
    matrix, image = describe(PLANNED), describe(torch.ones(9, 9, 1, 1))
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    options = dict(zip(names, GEOMETRY, strict=True))
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    problems = [Problem(name, "cpu", (image,) * 3, options) for name in (CONVOLUTION, INPUT_GRADIENT)]
    entries = [PlanEntry("float32", 2.0, problem, problem.operands[:1]) for problem in problems]
    entries.append(PlanEntry("native-matmul", 2.0, Problem("mm", "cpu", (matrix, matrix)), (matrix,)))
    return Plan(machine=Machine(framework_build(), {"cpu": device_name("cpu")}), entries=entries)


def fill_cache(count):
    """One of them is for the product that START_UP makes, so that its candidate is loaded too."""
    square, decisions = describe(torch.ones(64, 64)), []
    for rows in range(64, 64 + count):
        tall = describe(torch.empty(rows, 64, device="meta"))
        problem = Problem("mm", "cpu", (tall, square))
        decisions.append(Decision(problem, PlanEntry("native-matmul", 2.0, problem, (tall,))))
    cache = DecisionCache(plan_for_other_shapes().machine, torch.get_num_threads())
    write_cached(cache.path, Decisions(cache.machine, cache.threads, decisions))


def start_up_seconds(line):
    command = [sys.executable, "-c", START_UP.format(line)]
    return median(float(subprocess.check_output(command, env=os.environ)) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-up", action="store_true", help="also time the start-up of --auto")
    args = parser.parse_args()
    router_build.build()
    stock = {name: microseconds(call) for name, call in CALLS.items()}
    with tempfile.TemporaryDirectory() as folder:
        (plan_file := Path(folder, "plan.json")).write_text(to_json(plan_for_other_shapes()))
        for label in ("python", "native"):
            os.environ[router_build.ROUTING_VARIABLE] = label
            print_routing(label, stock, uncliff.apply(plan_file))
        os.environ["UNCLIFF_CACHE_DIR"] = folder
        plan = plan_for_other_shapes()
        DecisionCache(plan.machine, torch.get_num_threads()).add(
            *(Decision(it.problem, it, True) for it in plan.entries)
        )
        print_routing("--auto", stock, uncliff.apply())
        for decisions in (0, MOST_DECISIONS) if args.start_up else ():
            fill_cache(decisions)
            added = start_up_seconds("import uncliff; uncliff.apply()") - start_up_seconds("")
            print(f"uncliff.apply() adds {added:.2f} s to start-up, with {decisions} races in the cache")


if __name__ == "__main__":
    main()
