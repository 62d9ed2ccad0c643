"""Describes calls of normalisations and of the gradients of indexing and interpolation, as a GPU meets them."""

from __future__ import annotations

import math

from benchmarks.triton_layers import dense
from uncliff.operators.problem import Operand, Problem
from uncliff.operators.sizes import row_major

DEVICE = "cuda:0"
ALL = (True, True, True)


def batch_norm(shape, dtype, channels_last=False, library="miopen", training=True) -> dict[str, Problem]:
    image, vector = dense(dtype, shape, channels_last), row_major("float32", shape[1:2])
    name = f"{library}_batch_norm"
    if library == "native":
        forward = {"training": training, "momentum": 0.1, "eps": 1e-5}
        backward = {"train": training, "eps": 1e-5, "output_mask": ALL}
    else:
        forward = {"training": training, "exponential_average_factor": 0.1, "epsilon": 1e-5}
        backward = {"epsilon": 1e-5}
    reserve = [Operand("uint8", (0,), (1,))] * (library == "cudnn")
    passes = {
        "forward": Problem(name, DEVICE, (image, *[vector] * 4), forward),
        "backward": Problem(f"{name}_backward", DEVICE, (image, image, *[vector] * 5, *reserve), backward),
    }
    return passes if training else {"forward": passes["forward"]}


def group_norm(shape, dtype, channels_last=False, groups=32) -> dict[str, Problem]:
    image, vector = dense(dtype, shape, channels_last), row_major(dtype, shape[1:2])
    saved = row_major(dtype, (shape[0], groups))
    sizes = {"N": shape[0], "C": shape[1], "HxW": math.prod(shape[2:]), "group": groups}
    return {
        "forward": Problem("native_group_norm", DEVICE, (image, vector, vector), sizes | {"eps": 1e-5}),
        "backward": Problem(
            "native_group_norm_backward",
            DEVICE,
            (image, image, saved, saved, vector),
            sizes | {"output_mask": ALL},
        ),
    }


def rms_norm(shape, dtype) -> dict[str, Problem]:
    rows, weight, options = (
        row_major(dtype, shape),
        row_major(dtype, shape[-1:]),
        {"normalized_shape": shape[-1:]},
    )
    backward = (rows, rows, row_major("float32", (*shape[:-1], 1)), weight)
    return {
        "forward": Problem("_fused_rms_norm", DEVICE, (rows, weight), options | {"eps": 1e-6}),
        "backward": Problem("_fused_rms_norm_backward", DEVICE, backward, options | {"output_mask": ALL[:2]}),
    }


def embedding(shape, dtype, rows=50_000) -> dict[str, Problem]:
    operands = (row_major(dtype, shape), row_major("int64", shape[:-1]))
    options = {"num_weights": rows, "padding_idx": -1, "scale_grad_by_freq": False}
    return {"backward": Problem("embedding_dense_backward", DEVICE, operands, options)}


def scatter_add(shape, dtype, rows=1000) -> dict[str, Problem]:
    """Sums the messages of a graph network, with one index for each row."""
    operands = (row_major(dtype, (rows, shape[1])), Operand("int64", shape, (1, 0)), row_major(dtype, shape))
    return {"forward": Problem("scatter_add_", DEVICE, operands, {"dim": 0})}


def index_put(shape, dtype, rows=1000) -> dict[str, Problem]:
    index = row_major("int64", shape[:1])
    operands = (row_major(dtype, (rows, 4, *shape[1:])), index, index, row_major(dtype, shape))
    options = {"indices": 2, "accumulate": True, "unsafe": True}
    return {"backward": Problem("_index_put_impl_", DEVICE, operands, options)}


def upsampling(shape, dtype, channels_last=False, mode="bilinear", factor=2) -> dict[str, Problem]:
    size = tuple(factor * each for each in shape[2:])
    scales = ("scales",) if len(size) == 1 else ("scales_d", "scales_h", "scales_w")[-len(size) :]
    options = {"output_size": size, "input_size": shape} | (
        {} if mode == "nearest" else {"align_corners": False}
    )
    gradient = dense(dtype, (*shape[:2], *size), channels_last)
    name = f"upsample_{mode}{len(size)}d_backward"
    return {"backward": Problem(name, DEVICE, (gradient,), options | dict.fromkeys(scales))}


# For each: the function, a shape, and the other arguments.
CALLS = {
    "batch-norm": (batch_norm, (64, 64, 56, 56), {}),
    "batch-norm-nhwc": (batch_norm, (64, 256, 14, 14), {"channels_last": True}),
    "batch-norm-evaluation": (batch_norm, (8, 128, 40, 40), {"library": "native", "training": False}),
    "instance-norm": (batch_norm, (1, 64, 64, 64, 64), {"library": "native"}),
    "group-norm": (group_norm, (1, 128, 512, 512), {}),
    "group-norm-nhwc": (group_norm, (2, 320, 64, 64), {"channels_last": True}),
    "rms-norm": (rms_norm, (4, 2048, 4096), {}),
    "rms-norm-heads": (rms_norm, (4, 2048, 16, 128), {}),
    "rms-norm-wide": (rms_norm, (2, 1024, 7168), {}),
    "embedding": (embedding, (16, 1024, 768), {}),
    "scatter-add": (scatter_add, (500_000, 64), {}),
    "index-put": (index_put, (100_000, 32), {}),
    "bilinear": (upsampling, (8, 128, 64, 64), {}),
    "bicubic-nhwc": (upsampling, (8, 64, 64, 64), {"mode": "bicubic", "channels_last": True}),
    "trilinear": (upsampling, (2, 32, 32, 32, 32), {"mode": "trilinear"}),
    "nearest-1d": (upsampling, (8, 256, 800), {"mode": "nearest", "factor": 8}),
}


def passes_of(name: str, dtype: str, shape: tuple[int, ...] | None = None) -> dict[str, Problem]:
    describe, usual, arguments = CALLS[name]
    return describe(shape or usual, dtype, **arguments)
