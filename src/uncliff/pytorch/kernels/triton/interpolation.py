"""Plans the gradient of interpolation, as one gather along each axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.support.strides import channel_order, strides_in_order
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.kernels.separable.layers import FORWARD_NAMES, INTERPOLATION, forward_of
from uncliff.pytorch.kernels.separable.taps import Taps
from uncliff.pytorch.kernels.triton.chips import Chip
from uncliff.pytorch.kernels.triton.launch import Launch, TooLargeError, counter, hidden
from uncliff.pytorch.kernels.triton.layer import MOST_INDICES, blocks
from uncliff.pytorch.tensors import Kernel, with_strides

INTERPOLATION_GRADIENTS = tuple(name for name in INTERPOLATION if name in FORWARD_NAMES)

# A captured graph reads its tables for as long as it is replayed, which may outlast their kernel.
_captured_tables: dict[int, list[Tensor]] = {}


class _Gather(NamedTuple):
    threads: int = 256
    unit: int = 4
    batch: int = 4  # The taps that a thread loads at a time.


def interpolation_gradient_kernel(problem: Problem, chip: Chip) -> Kernel | None:
    if (forward := forward_of(problem)) is None:
        return None
    layer, gradient = forward.transposed(), problem.operand(0)
    order = channel_order(len(layer.shape), gradient.channels_last and len(layer.shape) > 3)
    shape, passes = list(layer.shape), []
    # Outer axes load wide, so they go first, while the tensor is largest. An unchanged axis keeps its pass, and
    # so every size has the same kernels.
    for axis, taps in sorted(layer.axes.items(), key=lambda each: (each[1].is_identity, each[0])):
        inner = math.prod(shape[each] for each in order[order.index(axis) + 1 :])
        launch = _launch(chip, math.prod(shape) // (taps.sources * inner), taps, inner)
        shape[axis] = taps.targets
        passes.append((launch, taps, tuple(shape), strides_in_order(shape, order)))
    read, stock = strides_in_order(layer.shape, order), stock_kernel(problem)
    tables: dict[torch.device, list[Tensor]] = {}

    def kernel(gradient: Tensor) -> Tensor:
        capturing = gradient.is_cuda and torch.cuda.is_current_stream_capturing()
        if (held := tables.get(gradient.device)) is None:
            if capturing:  # A graph cannot record the copy from the host.
                return stock(gradient)  # type: ignore[no-any-return]
            held = tables[gradient.device] = [_table(each[1]).to(gradient.device) for each in passes]
        if capturing:
            _captured_tables[id(held)] = held
        source = with_strides(gradient, read)
        for (launch, _, sizes, strides), table in zip(passes, held, strict=True):
            dtype = gradient.dtype if table is held[-1] else torch.float32
            target = source.new_empty_strided(sizes, strides, dtype=dtype)
            launch(source, target, table)
            source = target
        return source

    return kernel


def _launch(chip: Chip, outer: int, taps: Taps, inner: int) -> Launch:
    if outer * max(taps.sources, taps.targets) * inner > MOST_INDICES:
        raise TooLargeError
    gather = _Gather()
    unit = 1 if inner % gather.unit else gather.unit
    threads = (outer, taps.targets, inner // unit)
    numbers = (hidden((taps.sources, inner, unit, int(taps.counts.max()))), counter(threads))
    programs = blocks(math.prod(threads), gather.threads)
    return Launch("gradients.uncliff_sum_taps", chip, programs, numbers, gather, gather.threads // chip.wave)


def _table(taps: Taps) -> Tensor:
    starts = taps.targets + 1 + 2 * np.append(taps.starts, len(taps.positions))
    pairs = np.stack([taps.positions, taps.weights.astype(np.float32).view(np.int32)], 1)
    return torch.from_numpy(np.concatenate([starts, pairs.ravel()]).astype(np.int32))
