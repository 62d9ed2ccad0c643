"""Moves batch and instance normalisation between PyTorch's own kernel and MIOpen's or cuDNN's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from uncliff.operators.problem import BATCH_NORM, BATCH_NORM_BACKWARD, Problem
from uncliff.operators.sizes import is_dense
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.devices.library_flags import LIBRARY_CONVOLUTIONS
from uncliff.pytorch.tensors import Kernel

_MIOPEN, _MIOPEN_BACKWARD, _CUDNN = "miopen_batch_norm", "miopen_batch_norm_backward", "cudnn_batch_norm"


def without_library(problem: Problem) -> Kernel | None:
    """Gives a kernel for any device. Both save the mean and the inverse deviation, so passes may be mixed."""
    operator, options = problem.operator, problem.options
    training, epsilon = options.get("training"), options.get("epsilon")

    def forward(input: Tensor, weight: Tensor, *others: Tensor | None) -> Any:
        momentum = options["exponential_average_factor"]
        output, *saved = torch.ops.aten.native_batch_norm(input, weight, *others, training, momentum, epsilon)
        reserve = [input.new_empty(0, dtype=torch.uint8)] if operator == _CUDNN else []
        return output, *(each if training else weight.new_empty(0) for each in saved), *reserve

    def backward(input: Tensor, gradient: Tensor, *others: Tensor | None) -> Any:
        return torch.ops.aten.native_batch_norm_backward(gradient, input, *others, True, epsilon, [True] * 3)

    # In training, cuDNN leaves its backward pass a workspace that nothing else can fill.
    if operator == _MIOPEN or (operator == _CUDNN and not training):
        return forward
    return backward if operator == _MIOPEN_BACKWARD else None


def _has_channels_last_norm() -> bool:
    """Tells whether PyTorch would trust this MIOpen with the layout, as it does from ROCm 7 on."""
    return int((torch.version.hip or "0").partition(".")[0]) >= 7


def in_miopen(problem: Problem) -> Kernel | None:
    """Gives MIOpen a channels-last layer in training, as PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM gives it all."""
    options, backward = problem.options, problem.operator == BATCH_NORM_BACKWARD
    images, vectors = problem.operands[: 1 + backward], problem.operands[1 + backward :]
    served = problem.device_type == "cuda" and _has_channels_last_norm()
    if not served or not options.get("train" if backward else "training"):
        return None
    if not all(each and each.channels_last and is_dense(each) for each in images):
        return None
    if None in vectors[: 1 if backward else 2] or any(each and each.dtype != "float32" for each in vectors):
        return None

    def forward(*operands: Tensor | None) -> Any:
        return torch.ops.aten.miopen_batch_norm(*operands, True, options["momentum"], options["eps"])

    def gradients(gradient: Tensor, input: Tensor, *others: Tensor | None) -> Any:
        return torch.ops.aten.miopen_batch_norm_backward(input, gradient, *others, options["eps"])

    return gradients if backward else forward


CANDIDATES = [
    Candidate(
        name=f"no-{library.lower()}-norm",
        title=f"PyTorch's own kernel in place of {library}",
        reason=f"{library}'s normalisation is slower for this shape",
        operators=operators,
        build=without_library,
        order=3,
        also_in_float32=False,
    )
    for library, operators in (("MIOpen", (_MIOPEN, _MIOPEN_BACKWARD)), ("cuDNN", (_CUDNN,)))
]
CANDIDATES.append(
    Candidate(
        name="miopen-nhwc-norm",
        title="MIOpen's channels-last normalisation",
        reason="PyTorch keeps channels-last normalisation from MIOpen, whose kernel is faster for this shape",
        operators=(BATCH_NORM, BATCH_NORM_BACKWARD),
        build=in_miopen,
        promising=lambda problem: LIBRARY_CONVOLUTIONS.get(),
        order=3,
        also_in_float32=False,
    )
)
