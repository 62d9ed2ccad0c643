"""Times the first call of each Triton kernel and of stock, and their first at a new size. Prints a line of JSON each.

On the CPU, the kernels run in Triton's interpreter.
"""

import argparse
import contextlib
import json
import os
import traceback
from unittest import mock

from benchmarks.gpu.layers import REPORTED, operators_of
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute, writes_in_place
from uncliff.pytorch.kernels import triton as kernels
from uncliff.pytorch.racing.both_passes import with_backward
from uncliff.pytorch.racing.operands import make_operands
from uncliff.race.protocol import STOCK


def _calls(candidate, operator):
    """Gives the seconds of a first and a second call, and how often Triton compiled. None if it declines."""
    problem = operator.problem
    if candidate == STOCK:
        kernel, counting = stock_kernel(problem), contextlib.nullcontext(mock.Mock())
    elif kernel := all_candidates()[candidate].build(problem):
        from triton import JITFunction

        kernel = substitute(kernel, operator.outputs, in_place=writes_in_place(problem))
        counting = mock.patch.object(
            JITFunction, "_do_compile", autospec=True, side_effect=JITFunction._do_compile
        )
    else:
        return None
    whole, operands = with_backward(problem, kernel), make_operands(operator)
    with counting as compiler:
        first, second = (timed_on(lambda: whole(*operands), problem.device)[1] for _ in range(2))
    return {"first_seconds": first, "second_seconds": second, "compilations": compiler.call_count}


def first_calls(names, device, small):
    """Takes stock last, since its search may not end in time."""
    layers = [
        (name, *pair)
        for name in names
        for pair in zip(*(operators_of(name, device, small, more) for more in (0, 1)), strict=True)
    ]
    ours = [
        (candidate.name, *layer)
        for layer in layers
        for candidate in all_candidates().values()
        if candidate.name.startswith("triton-") and candidate.serves((problem := layer[1].problem).operator)
        if candidate.build(problem) and candidate.promising(problem)
    ]
    for candidate, name, usual, other in (*ours, *((STOCK, *layer) for layer in layers)):
        row = {"layer": name, "pass": usual.sites[0].pass_, "candidate": candidate}
        try:
            yield row | {"cold": _calls(candidate, usual), "new_size": _calls(candidate, other)}
        except Exception:
            yield row | {"failure": traceback.format_exc()[-2000:]}


def _interpret_on_the_cpu():
    import pytest

    os.environ["TRITON_INTERPRET"] = "1"
    from tests.pytorch.kernels.triton import interpreter

    patch = pytest.MonkeyPatch()
    interpreter.mend_integers(patch)
    interpreter.watch_addresses(patch)
    interpreter.skip_needless_work(patch)
    patch.setattr(kernels, "chip_of", lambda device: kernels.Chip("gfx1100", 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(REPORTED))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if args.device == "cpu" and kernels.unavailable_reason() is None:
        _interpret_on_the_cpu()
    for row in first_calls(args.names, args.device, args.small):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
