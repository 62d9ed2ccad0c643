"""Races each pass of the reported layers, and prints one line of JSON for each."""

import argparse
import contextlib
import json
import time
from functools import partial

from msgspec import to_builtins
from msgspec.structs import replace

from benchmarks import triton_sums
from benchmarks.triton_layers import LAYERS, Layer
from uncliff.model.profile import CallSite, OperatorProfile
from uncliff.operators.convolution import Convolution
from uncliff.operators.cost import bytes_moved
from uncliff.operators.problem import ATTENTION, Operand, Problem
from uncliff.operators.sizes import row_major
from uncliff.race.grouping import Group
from uncliff.race.protocol import MeasureLimits
from uncliff.race.scheduler import RaceScheduler
from uncliff.race.worker import Worker

DTYPE = "float16"
_PASSES = {"input": "input gradient", "weight": "weight gradient"}

# Each function below gives a layer's passes. `more` is added to a free size, to make a new one.


def _convolution(layer, small, more, passes=("forward", "input", "weight")):
    if small:
        channels = min(layer.input[1], 8)
        weight = (8, 1 if layer.groups > 1 else channels, *layer.weight[2:])
        size = (2 * taps for taps in layer.weight[2:])
        layer = layer._replace(input=(1, channels, *size), weight=weight, groups=min(layer.groups, 8))
    found = layer._replace(input=(*layer.input[:-1], layer.input[-1] + more)).passes(
        DTYPE, channels_last=False
    )
    return {name: found[name] for name in passes}


def _sums(name, small, more):
    import torch

    describe, (batch, *rest), arguments = triton_sums.CALLS[name]
    shape = (
        (2, *(min(size, 4 if axis else 32) for axis, size in enumerate(rest))) if small else (batch, *rest)
    )
    if name == "batch-norm":
        library = "miopen" if torch.version.hip else "cudnn" if torch.version.cuda else "native"
        arguments = {"library": library}
    # The CPU saves the statistics of float16 in another dtype than a GPU does.
    dtype = DTYPE if torch.cuda.is_available() else "float32"
    passes = describe((shape[0] + more, *shape[1:]), dtype, **arguments)
    return {key: each for key, each in passes.items() if _stock_has(each.operator)}


def _stock_has(operator):
    import torch

    if not hasattr(torch.ops.aten, operator):
        return False
    return torch.cuda.is_available() or operator != "_fused_rms_norm_backward"


def _attention(heads, queries, keys, width, gradients, small, more):
    if small:
        heads, queries, keys, width = 1, min(queries, 20), 20, 16
    query, key = (row_major(DTYPE, (1, heads, n + more * (n > 1), width)) for n in (queries, keys))
    options = {"dropout_p": 0.0, "is_causal": bool(gradients), "scale": None, "gradients": gradients}
    return {
        "backward" if gradients else "forward": Problem(ATTENTION, "cuda:0", (query, key, key, None), options)
    }


def _product(rows, depth, columns, small, more):
    if small:
        rows, depth, columns = min(rows, 20), 32, 32
    operands = (row_major(DTYPE, (rows + more, depth)), Operand(DTYPE, (depth, columns), (1, depth)))
    return {"forward": Problem("mm", "cuda:0", operands)}


# The most telling come first, for a run that is cut short.
REPORTED = {
    "convnext-56": partial(_convolution, LAYERS["convnext-56"]),
    "attention": partial(_attention, 16, 2048, 2048, 128, (0, 1, 2)),
    "group-norm": partial(_sums, "group-norm"),
    "audio-strided": partial(_convolution, Layer((8, 512, 63999), (512, 512, 3), stride=2)),
    "video-decoder": partial(
        _convolution, Layer((1, 96, 6, 482, 834), (96, 96, 3, 3, 3)), passes=["forward"]
    ),
    "product-row": partial(_product, 1, 4096, 14336),
    "batch-norm": partial(_sums, "batch-norm"),
    "embedding": partial(_sums, "embedding"),
    "bilinear": partial(_sums, "bilinear"),
    "attention-wide": partial(_attention, 1, 4096, 4096, 512, ()),
    "product": partial(_product, 4096, 1024, 4096),
    "resnet-56": partial(_convolution, LAYERS["resnet-56"]),
    "rms-norm": partial(_sums, "rms-norm"),
    "instance-norm": partial(_sums, "instance-norm"),
    "scatter-add": partial(_sums, "scatter-add"),
    "attention-decode": partial(_attention, 32, 1, 4096, 128, ()),
    "convnext-14": partial(_convolution, LAYERS["convnext-14"]),
    "resnet-14": partial(_convolution, LAYERS["resnet-14"]),
    "audio-first": partial(_convolution, LAYERS["audio-first"]),
}


def operators_of(name, device, small, more=0):
    """Describes a layer's passes without running stock, whose first call may search for minutes."""
    from uncliff.pytorch.racing.race import predicted_outputs

    for key, described in REPORTED[name](small, more).items():
        problem, site = replace(described, device=device), CallSite(_PASSES.get(key, key), None, None, None)
        yield OperatorProfile(problem, [site], "", 1, 1, 0, warm=False, outputs=predicted_outputs(problem))


def race_layers(names, device, small, seconds):
    deadline = time.monotonic() + seconds
    with contextlib.closing(Worker()) as worker:
        worker.start()
        waiting = [(name, each) for name in names for each in operators_of(name, device, small)]
        limits = worker.ask(
            MeasureLimits(device, sorted({each.problem.dtype for _, each in waiting})),
            call_seconds=seconds,
            total_seconds=seconds,
        ).limits
        for place, (name, operator) in enumerate(waiting):
            scheduler = RaceScheduler(
                worker, deadline - time.monotonic(), threads=2, unsafe=False, grace_seconds=0
            )
            race = scheduler.race_group(Group([operator]), share=1 / (len(waiting) - place))
            if scheduler.unraced_seconds:
                return
            convolution = Convolution.of(operator.problem)
            yield {
                "layer": name,
                "pass": operator.sites[0].pass_,
                "operator": operator.problem.operator,
                "depthwise": bool(convolution and convolution.depthwise),
                "stock_seconds": None if scheduler.failures else race.stock_seconds,
                "roofline_seconds": limits.best_seconds(operator.problem),
                "memory_seconds": bytes_moved(operator.problem) / limits.bytes_per_second,
                "entrants": to_builtins(race.entrants),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(REPORTED))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    for row in race_layers(args.names, args.device, args.small, args.seconds):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
