"""Defines the drawing of dropout's mask, with stock's random numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu import bernoulli
from uncliff.pytorch.kernels.cpu.fused.definition import define


def _allocate(like: Tensor, *_: Any) -> Tensor:
    # Half the memory of float32, and a product with `like` keeps its dtype.
    return torch.empty_like(like, dtype=torch.bfloat16 if like.dtype == torch.float32 else like.dtype)


# `serial` differs from node to node, so that no compiler takes two draws for one.
DROPOUT_MASK = define(
    "dropout_mask(Tensor like, float probability, int serial) -> Tensor",
    lambda like, probability, serial: bernoulli.draw(_allocate(like), probability),
    _allocate,
    tags=(torch.Tag.nondeterministic_seeded,),
)
