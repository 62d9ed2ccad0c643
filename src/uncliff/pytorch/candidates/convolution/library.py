"""Runs stock's convolution with cuDNN or MIOpen set up another way, for one problem only."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import torch
from torch import Tensor

from uncliff.operators.convolution import Convolution
from uncliff.operators.naming import RECURRENT_OPERATORS
from uncliff.operators.problem import CONVOLUTION, CONVOLUTIONS, Problem
from uncliff.pytorch.candidates.candidate import Build, Candidate
from uncliff.pytorch.candidates.convolution import layout
from uncliff.pytorch.candidates.support.limits import is_ordinary
from uncliff.pytorch.devices import cuda_stack
from uncliff.pytorch.devices.library_flags import (
    DEPTHWISE_KERNEL,
    IMMEDIATE_MODE,
    LIBRARY_CONVOLUTIONS,
    Switch,
    allows_tf32,
    is_deterministic,
)
from uncliff.pytorch.devices.library_settings import NHWC_VARIABLE
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import Differentiable
from uncliff.pytorch.recurrent.network import Network
from uncliff.pytorch.tensors import Kernel


def _on(stack: str, build: Build) -> Build:
    def for_stack(problem: Problem) -> Kernel | None:
        served = problem.device_type == "cuda" and cuda_stack() == stack and is_ordinary(problem)
        return build(problem) if served else None

    return for_stack


def _with_library(enabled: bool, problem: Problem) -> Kernel | None:
    if problem.operator in RECURRENT_OPERATORS and Network.of(problem) and not enabled:
        return Differentiable(LIBRARY_CONVOLUTIONS.around(stock_kernel(problem), False))
    if (layer := Convolution.of(problem)) is None:
        return None
    if problem.operator != CONVOLUTION:
        return LIBRARY_CONVOLUTIONS.around(stock_kernel(problem), enabled)
    geometry = layer.arguments

    def forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs the forward pass with the flags as arguments, so no other thread can see them."""
        flags = (torch._C._get_cudnn_benchmark(), is_deterministic(), enabled, allows_tf32(convolution=True))
        return torch._convolution(input, weight, bias, *geometry, *flags)

    return forward


def _in_mode(immediate: bool, problem: Problem) -> Kernel | None:
    if IMMEDIATE_MODE is None or Convolution.of(problem) is None:
        return None
    return IMMEDIATE_MODE.around(stock_kernel(problem), immediate)


def _depthwise_in_cudnn(problem: Problem) -> Kernel | None:
    layer = Convolution.of(problem)
    if DEPTHWISE_KERNEL is None or layer is None or not layer.depthwise:
        return None
    return DEPTHWISE_KERNEL.around(stock_kernel(problem), "cudnn")


@functools.cache
def _nhwc_switch() -> Switch[str] | None:
    """Gives the switch that lets channels-last reach MIOpen.

    It is None where that happens already, or where PyTorch reads its variable only once.
    """
    probe = torch.empty(2, 2, 2, 2, device="meta").contiguous(memory_format=torch.channels_last)

    def reaches_miopen(*_: object) -> bool:
        backend = torch._C._ConvBackend.Miopen  # type: ignore[attr-defined]
        return torch._C._conv_determine_backend_memory_format(probe, probe, backend) == torch.channels_last

    if reaches_miopen():
        return None
    # It goes back to "0" and is never removed, since removing a variable is unsafe beside a thread that reads one.
    switch = Switch(lambda: "0", functools.partial(os.putenv, NHWC_VARIABLE))
    return switch if switch.around(reaches_miopen, "1")() else None


def _in_nhwc(problem: Problem) -> Kernel | None:
    kernel = layout.in_layout(channels_last=True)(problem)
    return switch.around(kernel, "1") if kernel and (switch := _nhwc_switch()) else kernel


def _while(enabled: bool, also: Callable[[], bool] = lambda: True) -> Callable[[Problem], bool]:
    return lambda problem: LIBRARY_CONVOLUTIONS.get() == enabled and also()


def _is_immediate() -> bool:
    return bool(IMMEDIATE_MODE and IMMEDIATE_MODE.get())


def _candidate(
    name: str,
    title: str,
    reason: str,
    build: Build,
    promising: Callable[[Problem], bool],
    *,
    operators: tuple[str, ...] = CONVOLUTIONS,
    skips_search: bool = False,
) -> Candidate:
    return Candidate(
        name,
        title,
        reason,
        build,
        promising=promising,
        order=3,
        also_in_float32=False,
        operators=operators,
        skips_search=skips_search,
    )


def _on_and_off(stack: str, library: str) -> list[Candidate]:
    return [
        _candidate(
            f"no-{library.lower()}",
            f"PyTorch's own kernel in place of {library}",
            f"{library} picks a slow kernel for this shape",
            _on(stack, functools.partial(_with_library, False)),
            _while(True),
            operators=(*CONVOLUTIONS, *RECURRENT_OPERATORS),
            skips_search=True,
        ),
        _candidate(
            library.lower(),
            f"{library} for this layer",
            f"the script turns {library} off, and PyTorch's own kernel is slower for this shape",
            _on(stack, functools.partial(_with_library, True)),
            _while(False, lambda: not is_deterministic()),
        ),
    ]


CANDIDATES = [
    *_on_and_off("rocm", "MIOpen"),
    *_on_and_off("cuda", "cuDNN"),
    _candidate(
        "cudnn-depthwise",
        "cuDNN's depthwise kernel",
        "PyTorch keeps this depthwise layer from cuDNN, whose kernel is faster for this shape",
        _on("cuda", _depthwise_in_cudnn),
        _while(True, lambda: DEPTHWISE_KERNEL is not None and DEPTHWISE_KERNEL.get() == "auto"),
    ),
    _candidate(
        "miopen-immediate",
        "MIOpen's immediate mode",
        "MIOpen's search settles on a slower kernel than its immediate mode does",
        _on("rocm", functools.partial(_in_mode, True)),
        _while(True, lambda: not _is_immediate()),
        skips_search=True,
    ),
    _candidate(
        "miopen-find",
        "MIOpen's search",
        "MIOpen's immediate mode guesses a slow kernel for this shape",
        _on("rocm", functools.partial(_in_mode, False)),
        _while(True, _is_immediate),
    ),
    _candidate(
        "miopen-nhwc",
        "MIOpen's channels-last kernels",
        "PyTorch gives MIOpen only channels-first tensors, whose kernel is slower for this shape",
        _on("rocm", _in_nhwc),
        _while(True, lambda: _nhwc_switch() is not None),
    ),
]
