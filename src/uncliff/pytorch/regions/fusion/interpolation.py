"""Keeps `interpolate` one operator. AOTAutograd would spell it out as gathers, which are many times slower."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from uncliff.pytorch.kernels.cpu.fused.interpolation import Interpolation
from uncliff.pytorch.regions.fusion import nodes
from uncliff.pytorch.regions.fusion.nodes import require, tensor

_LINEAR_MODES = ("linear", "bilinear", "bicubic", "trilinear")


def keep_whole(node: Node) -> None:
    require(node.target is F.interpolate)
    bound = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    input, size, scales, mode, aligns_corners, recomputes_scales, antialias = bound.args
    rank = tensor(input).dim() - 2
    require(mode in ("nearest", "nearest-exact", *_LINEAR_MODES) and not antialias)
    require(tensor(input).dtype == tensor(node).dtype)
    size, scales = (
        each if isinstance(each, list | tuple | None) else [each] * rank for each in (size, scales)
    )
    require(all(isinstance(nodes.value(each), int | torch.SymInt) for each in size or ()))
    require(all(isinstance(each, int | float) for each in scales or ()))
    name = f"_upsample_nearest_exact{rank}d" if mode == "nearest-exact" else f"upsample_{mode}{rank}d"
    aligns_corners = bool(aligns_corners) if mode in _LINEAR_MODES else None
    passed = [float(each) for each in scales] if scales and not recomputes_scales else None
    options = name, aligns_corners, passed, nodes.order_of(tensor(node))
    node.target, node.args, node.kwargs = _interpolate, (input, size, scales, *options), {}


def _interpolate(input: Tensor, size: Any, scales: Any, *options: Any) -> Any:
    size = size or [
        length * int(scale) if scale == int(scale) else torch.sym_int(length * scale)
        for length, scale in zip(input.shape[2:], scales, strict=True)
    ]
    return Interpolation.apply(input, list(size), *options)  # type: ignore[no-untyped-call]
