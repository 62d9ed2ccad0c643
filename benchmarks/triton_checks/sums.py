"""Lists the kernels of normalisation, scatters and interpolation to compile, and what their assembly must show."""

from __future__ import annotations

import random
from collections.abc import Iterator
from unittest import mock

from benchmarks.triton_checks.assembly import CHIPS, Assembly, Call, Case, Needs, call_of
from benchmarks.triton_sums import CALLS, passes_of
from uncliff.operators.problem import FLOAT_DTYPES, Problem, item_bytes
from uncliff.pytorch.candidates.triton_sums import CANDIDATES
from uncliff.pytorch.kernels import triton as kernels

_WIDE = ("uncliff_norm_sums", "uncliff_norm_apply", "uncliff_rms_norm")
_FOUR_COLUMNS = ("uncliff_scatter_sums", "uncliff_sum_taps")


def call_for(problem: Problem, target: str) -> Call:
    (candidate,) = (each for each in CANDIDATES if each.serves(problem.operator))
    with mock.patch.object(kernels, "chip_of", lambda device: CHIPS[target]):
        return call_of(candidate.build(problem), problem)


def _case(target: str, name: str, pass_: str, dtype: str) -> Case:
    def needs(assembly: Assembly) -> Needs:
        columns = 4 * item_bytes(dtype) * (assembly.kernel in _FOUR_COLUMNS)
        return Needs(stream_bytes=16 if assembly.kernel in _WIDE else columns)

    return Case(target, f"{name} {pass_} {dtype}", call_for(passes_of(name, dtype)[pass_], target), needs)


def sample() -> list[Case]:
    return [
        _case("gfx1100", "batch-norm", "forward", "float16"),
        _case("gfx942", "group-norm-nhwc", "backward", "bfloat16"),
        _case("sm_90", "rms-norm", "backward", "bfloat16"),
        _case("gfx950", "embedding", "backward", "float32"),
        _case("gfx1151", "nearest-1d", "backward", "float16"),
    ]


def cases(target: str, seed: int) -> Iterator[Case]:
    for name in CALLS:
        dtype = random.Random(f"{seed} {target} {name}").choice(FLOAT_DTYPES)
        for pass_ in passes_of(name, dtype):
            yield _case(target, name, pass_, dtype)
