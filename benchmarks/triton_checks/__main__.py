"""Compiles the Triton kernels for GPUs that need not be present, and checks their assembly.

    python -m benchmarks.triton_checks                         every configuration, pass and target
    python -m benchmarks.triton_checks --family convolution --target gfx1100 --match sweep

It exits with 1 if a kernel fails to compile, spills, needs too much shared memory, uses atomics, leaves the matrix
instructions unused, or loads less at a time than was planned.
"""

from __future__ import annotations

import argparse
import importlib
import random
import re
import sys
import time

import triton

from benchmarks.triton_checks.assembly import CHIPS, Case, compile_call, threads_follow_first_axis
from uncliff.pytorch.kernels.triton.chips import has_target
from uncliff.pytorch.kernels.triton.device.products import THREADS_FOLLOW_FIRST_AXIS

FAMILIES = ("attention", "matmul", "convolution", "sums")


def report(case: Case) -> bool:
    """Prints a line for each kernel, and says whether all are sound."""
    start = time.process_time()
    try:
        assemblies = compile_call(case.call, CHIPS[case.target])
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        reason = f"FAULT: {type(error).__name__}: {str(error).strip().splitlines()[-1:]}"
        print(case.target, case.name, "", reason, sep="\t", flush=True)
        return False
    seconds = time.process_time() - start
    for each in assemblies:
        loads = " ".join(f"{count}x{size}" for size, count in sorted(each.load_bytes.items()))
        sizes = (each.registers, each.spilled_bytes, each.shared_bytes, len(each.loop))
        work = (each.matrix_instructions, each.multiply_adds, loads, f"{seconds:.1f}")
        verdict = f"FAULT: {', '.join(found)}" if (found := case.faults(each)) else "ok"
        print(case.target, case.name, each.kernel, *sizes, *work, verdict, sep="\t", flush=True)
    return not any(map(case.faults, assemblies))


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    targets, chosen = options.target or list(CHIPS), []
    for target in [each for each in targets if not has_target(CHIPS[each])]:
        print(f"Triton {triton.__version__} has no target {target}.", file=sys.stderr)
        targets.remove(target)
    for name in options.family or FAMILIES:
        family = importlib.import_module(f"{__package__}.{name}")
        every = (case for target in targets for case in family.cases(target, options.seed))
        cases = [
            case
            for case in (family.sample() if options.sample else every)
            if case.target in targets and re.search(options.match, case.name)
        ]
        if options.most and len(cases) > options.most:
            cases = random.Random(options.seed).sample(cases, options.most)
        chosen += cases
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", action="append", choices=CHIPS, help="default: all")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--match", default="", help="a pattern that a case's name must contain")
    parser.add_argument("--sample", action="store_true", help="the few cases that the tests compile")
    parser.add_argument("--most", type=int, help="draws at most this many cases of each family")
    parser.add_argument("--seed", type=int, default=0, help="draws other layers, dtypes and layouts")
    options = parser.parse_args()

    if threads_follow_first_axis() != THREADS_FOLLOW_FIRST_AXIS.value:
        sys.exit(f"Triton {triton.__version__} spreads threads along another axis than the kernels expect.")

    sizes = ("registers", "spilled", "shared", "loop", "matrix", "multiply-adds", "loads", "seconds")
    print("target", "case", "kernel", *sizes, "verdict", sep="\t")
    sound = [report(case) for case in chosen_cases(options)]
    print(f"Triton {triton.__version__}: {sum(sound)} of {len(sound)} cases are sound.", file=sys.stderr)
    return 0 if sound and all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
