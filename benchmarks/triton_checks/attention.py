"""Lists the attention kernels to compile, and what their assembly must show."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.triton_checks.assembly import CHIPS, Assembly, Call, Case, Needs
from uncliff.operators.problem import ATTENTION, FLOAT_DTYPES, Problem
from uncliff.pytorch.kernels.triton.attention import ATTENTION_NAMES, attention_kernel
from uncliff.pytorch.tensors import describe, dtype_named

WIDTHS = (40, 64, 128, 160, 256, 512)
MASKS = ("none", "causal", "padding", "boolean", "additive")
_SPILLED_BYTES = 256  # Wide heads fill the registers, and a smaller tile would cost more than a few spills.


class Choice(NamedTuple):
    target: str
    configuration: str
    pass_: str
    dtype: str
    width: int
    mask: str
    sharing: int = 1

    def call(self, batch: int = 2, queries: int = 1000, keys: int = 1500) -> Call | None:
        def tensor(*shape: int, dtype: str = self.dtype) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype_named(dtype), device="meta")

        heads = ((queries, 4 * self.sharing), (keys, 4), (keys, 4))
        operands = [tensor(batch, length, count, self.width).transpose(1, 2) for length, count in heads]
        mask = {
            "padding": tensor(batch, 1, 1, keys, dtype="bool"),
            "boolean": tensor(batch, 1, queries, keys, dtype="bool"),
            "additive": tensor(1, 4 * self.sharing, queries, keys),
        }.get(self.mask)
        options = {"is_causal": self.mask == "causal", "enable_gqa": True}
        problem = Problem(ATTENTION, "cuda:0", tuple(map(describe, (*operands, mask))), options)
        if (kernel := attention_kernel(problem, self.configuration, CHIPS[self.target])) is None:
            return None
        passes = kernel.kernel.passes
        if self.pass_ == "forward":
            return lambda: passes.forward(operands, mask, None, keeps_sums=self.sharing == 1)
        results = (operands[0], tensor(2 * operands[0][..., 0].numel(), dtype="float32"))
        return lambda: passes.backward(operands, mask, results, operands[0], [True] * 3)

    def case(self) -> Case:
        return Case(self.target, " ".join(map(str, self[1:])), self.call(), self.needs)

    def needs(self, assembly: Assembly) -> Needs:
        family = CHIPS[self.target].family
        if assembly.kernel.endswith(("join", "rows")):  # They have no loop.
            return Needs()
        return Needs(
            matrix_instructions=family == "cdna" or (family != "plain" and self.dtype != "float32"),
            load_bytes=8 if family == "plain" else 16,  # Its small tiles have less for each thread.
            spilled_bytes=_SPILLED_BYTES,
        )


def sample() -> list[Case]:
    choices = (
        Choice("gfx1151", "attention", "backward", "float16", 64, "causal", 4),
        Choice("gfx1100", "attention", "forward", "bfloat16", 512, "none"),
        Choice("gfx950", "attention-split", "forward", "bfloat16", 128, "padding", 4),
    )
    return [each.case() for each in choices]


def cases(target: str, seed: int) -> Iterator[Case]:
    """Gives each configuration and pass at each width, with a dtype, a mask and a sharing of heads that are drawn."""
    passes = [*((name, "forward") for name in ATTENTION_NAMES), ("attention", "backward")]
    for (name, pass_), width in itertools.product(passes, WIDTHS):
        rng = random.Random(f"{seed} {target} {name} {pass_} {width}")
        choice = Choice(
            target, name, pass_, rng.choice(FLOAT_DTYPES), width, rng.choice(MASKS), rng.choice((1, 4, 7))
        )
        if choice.call():
            yield choice.case()
