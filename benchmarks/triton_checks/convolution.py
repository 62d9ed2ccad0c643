"""Lists the convolution kernels to compile, and what their assembly must show."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.triton_checks.assembly import CHIPS, Assembly, Case, Needs, call_of
from benchmarks.triton_layers import LAYERS, dense
from uncliff.operators.problem import FLOAT_DTYPES, item_bytes
from uncliff.pytorch.kernels.triton import DEPTHWISE_NAMES, GEMM_NAMES, convolution_kernel, shortlist
from uncliff.pytorch.kernels.triton.convolution import TritonKernel

PASSES = ("forward", "input", "weight")
LAYOUTS = ("contiguous", "channels-last", "mixed")  # The last reads channels-last and writes contiguous.


class Choice(NamedTuple):
    target: str
    configuration: str
    layer: str
    pass_: str
    dtype: str
    layout: str

    def kernel(self) -> TritonKernel | None:
        problem = LAYERS[self.layer].passes(self.dtype, self.layout != "contiguous")[self.pass_]
        kernel = convolution_kernel(problem, self.configuration, CHIPS[self.target])
        if kernel and self.layout == "mixed":
            return kernel.with_outputs((dense(self.dtype, kernel.result.shape, False),))
        return kernel

    def is_raced(self) -> bool:
        kernel = self.kernel()
        return kernel is not None and self.configuration in shortlist(kernel.problem, kernel.chip)

    def case(self) -> Case:
        kernel = self.kernel()
        return Case(self.target, " ".join(self[1:]), call_of(kernel, kernel.problem), self.needs)

    def needs(self, assembly: Assembly) -> Needs:
        arithmetic = getattr(assembly.constants, "arithmetic", None)
        family = CHIPS[self.target].family
        takes_dtype = self.dtype != "float32" or arithmetic == "tf32" or family == "cdna"
        planned = _planned_load_bytes(self, assembly)
        return Needs(
            matrix_instructions=arithmetic is not None and takes_dtype and family != "plain",
            load_bytes=planned,
            narrowest_load_bytes=4 * (planned == 16 and hasattr(assembly.constants, "patch")),
        )


def sample() -> list[Case]:
    choices = (
        Choice("gfx90a", "gemm-128x128", "audio-strided", "forward", "bfloat16", "contiguous"),
        Choice("gfx942", "depthwise-row8", "causal", "input", "bfloat16", "contiguous"),
        Choice("gfx1100", "depthwise-sweep4", "mobile", "forward", "float16", "channels-last"),
        Choice("gfx1201", "gemm-64x64-staged", "resnet-down", "input", "bfloat16", "contiguous"),
        Choice("sm_80", "depthwise-row2", "mobile-down", "weight", "float32", "channels-last"),
        Choice("sm_90", "gemm-128x128", "resnet-14", "weight", "float16", "channels-last"),
    )
    return [each.case() for each in choices]


def cases(target: str, seed: int) -> Iterator[Case]:
    """Gives each configuration on a layer, dtype and layout drawn from those on which it would be raced."""
    for name, pass_ in itertools.product((*DEPTHWISE_NAMES, *GEMM_NAMES), PASSES):
        choices = [
            Choice(target, name, layer, pass_, dtype, layout)
            for layer, dtype, layout in itertools.product(LAYERS, FLOAT_DTYPES, LAYOUTS)
            if (LAYERS[layer].groups > 1 and LAYERS[layer].weight[1] == 1) == (name in DEPTHWISE_NAMES)
        ]
        random.Random(f"{seed} {target} {name} {pass_}").shuffle(choices)
        raced, possible = filter(Choice.is_raced, choices), filter(Choice.kernel, choices)
        if chosen := next(itertools.chain(raced, possible), None):
            yield chosen.case()


def _planned_load_bytes(choice: Choice, assembly: Assembly) -> int:
    constants, size = assembly.constants, item_bytes(choice.dtype)
    if hasattr(constants, "window"):
        block = constants.block
        return size * max(constants.window.vector, block.positions * block.channels // block.threads)
    if hasattr(constants, "patch"):
        sides = (constants.source, getattr(constants, "gradient", constants.source))
        return 16 if all(size * each.unit == 16 for each in sides) else size
    return size * constants.source.unit if hasattr(constants, "source") else size
