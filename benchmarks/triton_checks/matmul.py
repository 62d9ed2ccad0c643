"""Lists the matrix products to compile, and what their assembly must show."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.triton_checks.assembly import CHIPS, Assembly, Call, Case, Needs, call_of
from uncliff.operators.problem import FLOAT_DTYPES, Operand, Problem
from uncliff.pytorch.kernels.triton.matmul import MATMUL_NAMES, matmul_kernel

# What a linear layer's three passes multiply, and a product with nothing aligned.
FORMS = ("forward", "input", "weight", "odd")


def problem_of(form: str, dtype: str, tokens: int) -> Problem:
    def matrix(rows: int, columns: int, *, transposed: bool = False) -> Operand:
        return Operand(dtype, (rows, columns), (1, rows) if transposed else (columns, 1))

    operands = {
        "forward": (Operand(dtype, (3072,), (1,)), matrix(tokens, 1024), matrix(1024, 3072, transposed=True)),
        "input": (matrix(tokens, 3072), matrix(3072, 1024)),
        "weight": (matrix(3072, tokens, transposed=True), matrix(tokens, 1024)),
        "odd": (matrix(tokens, 1001), matrix(tokens, 777), matrix(777, 1001, transposed=True)),
    }[form]
    return Problem("addmm" if len(operands) == 3 else "mm", "cuda:0", operands)


class Choice(NamedTuple):
    target: str
    configuration: str
    form: str
    dtype: str

    def call(self, tokens: int = 500) -> Call | None:
        problem = problem_of(self.form, self.dtype, tokens)
        kernel = matmul_kernel(problem, self.configuration, CHIPS[self.target])
        return kernel and call_of(kernel, problem)

    def case(self) -> Case:
        return Case(self.target, " ".join(self[1:]), self.call(), self.needs)

    def needs(self, assembly: Assembly) -> Needs:
        family, constants = CHIPS[self.target].family, assembly.constants
        takes_dtype = family == "cdna" or self.dtype != "float32" or constants.arithmetic == "tf32"
        return Needs(
            matrix_instructions=takes_dtype and family != "plain" and constants.rows > 1,
            load_bytes=16 * (self.form != "odd"),
            spilled_bytes=64 * (self.form == "odd"),
        )


def sample() -> list[Case]:
    choices = (
        Choice("gfx1151", "matmul-row", "forward", "float16"),
        Choice("gfx950", "matmul-64x64-split", "weight", "bfloat16"),
    )
    return [each.case() for each in choices]


def cases(target: str, seed: int) -> Iterator[Case]:
    for name, form in itertools.product(MATMUL_NAMES, FORMS):
        choice = Choice(
            target, name, form, random.Random(f"{seed} {target} {name} {form}").choice(FLOAT_DTYPES)
        )
        if choice.call():
            yield choice.case()
