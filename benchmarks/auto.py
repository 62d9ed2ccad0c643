"""What `uncliff apply --auto` gains on ordinary programs: on a first run, and on the run after it."""

import argparse
import bisect
import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

from auto_programs import PROGRAMS
from turns import Arm, print_header, print_row

from uncliff.pytorch.hooks import router_build

SCRIPT = str(Path(__file__).with_name("auto_programs.py"))
EARLY_SECONDS, TURN_SECONDS, LIMIT_SECONDS = 5.0, 0.4, 120.0
COLUMNS = ("First 5 s", "Whole first run", "At its end", "Next run")


def take_turn(arm, seconds):
    """Gives the typical seconds of a unit of work. Early steps find sleeping threads, and are left out."""
    first = len(arm.seconds)
    while len(arm.seconds) < first + 3 or sum(arm.seconds[first:]) < seconds:
        arm.step(LIMIT_SECONDS, until_idle=False)
        if arm.failure:
            sys.exit(f"{arm.process.args}: {arm.failure}")
    arm.wait_until_idle()
    later = first + (len(arm.seconds) - first) // 3
    return median(a / b for a, b in zip(arm.seconds[later:], arm.values[later:], strict=True))


def speedup_in_turns(stock, auto, rounds):
    return median(take_turn(stock, TURN_SECONDS) / take_turn(auto, TURN_SECONDS) for _ in range(rounds))


def speedup_until(seconds, typical, auto):
    """Compares all the time that --auto's early steps took, pauses included, with stock's for the same work."""
    count = bisect.bisect(list(itertools.accumulate(auto.seconds[1:])), seconds) + 2
    return typical * sum(auto.values[1:count]) / sum(auto.seconds[1:count])


def started(stack, name, **setup):
    arm = Arm(stack, [SCRIPT, name], **setup)
    arm.wait_for_step(LIMIT_SECONDS)
    return arm


def measure(name, seconds, router):
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        os.environ["UNCLIFF_CACHE_DIR"] = cache
        stock = started(stack, name)
        before = take_turn(stock, 1.5)
        first = started(stack, name, auto=True)
        take_turn(first, seconds)  # With no pause, since its allowance grows while it waits.
        typical = min(before, take_turn(stock, 1.5))
        ratios = [speedup_until(each, typical, first) for each in (EARLY_SECONDS, seconds)]
        ratios.append(speedup_in_turns(stock, first, 3))
        if router:  # Or the first run would build it as it ends.
            shutil.copy(router, cache)
        first.process.stdin.close()  # It ends as a script does, and saves what it has learnt.
        first.process.wait(LIMIT_SECONDS)
        second = started(stack, name, auto=True)
        take_turn(second, 1.0)
        ratios.append(speedup_in_turns(stock, second, 4))
        start_seconds = second.seconds[0] - stock.seconds[0]
        memory = max(first.peak_bytes, second.peak_bytes) / stock.peak_bytes - 1
        return median(stock.seconds), ratios, start_seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--seconds", type=float, default=20, help="of steps in the first run")
    args = parser.parse_args()
    if unknown := set(args.programs) - PROGRAMS.keys():
        parser.error(f"there is no program {', '.join(sorted(unknown))}")
    router_build.build()
    router, rows = router_build.built_path(), []
    print_header(["Program", "Stock step, ms", *COLUMNS, "Added to its first step, s", "Peak memory"])
    for name in args.programs or PROGRAMS:
        step, ratios, start, memory = measure(name, args.seconds, router)
        rows.append(ratios)
        print_row(
            [name, f"{step * 1e3:.0f}", *(f"{it:.2f}x" for it in ratios), f"{start:.1f}", f"{memory:+.0%}"]
        )
    print_row(
        ["Geometric mean", "", *(f"{geometric_mean(it):.2f}x" for it in zip(*rows, strict=True)), "", ""]
    )


if __name__ == "__main__":
    main()
