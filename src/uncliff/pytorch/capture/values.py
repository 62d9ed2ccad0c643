"""Summaries of a script's tensors that keep none of its data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from uncliff.launch.events import Digest
from uncliff.model.profile import ValueStatistics
from uncliff.pytorch.tensors import dtype_name

_SAMPLE_SIZE = 2048
_PROJECTIONS = 8
_MOST_OUTPUTS = 3
_DEEPEST_OUTPUT = 3
_SMALLEST_NORMAL_FLOAT32 = 2.0**-126


def statistics_of(tensor: Tensor | None) -> ValueStatistics | None:
    """None where there is nothing finite to go by."""
    values = _sample(tensor) if tensor is not None and tensor.is_floating_point() else None
    if values is None or not (values := values[np.isfinite(values)]).size:
        return None
    zero, denormal = values == 0, (values != 0) & (np.abs(values) < _SMALLEST_NORMAL_FLOAT32)
    ordinary = values[~zero & ~denormal]
    mean, spread = (ordinary.mean(), ordinary.std()) if ordinary.size else (0.0, 1.0)
    return ValueStatistics(*(float(f"{each:.2g}") for each in (mean, spread, zero.mean(), denormal.mean())))


def digest_loss(tensors: object) -> list[Digest]:
    digests = []
    for tensor in itertools.islice(_tensors_in(tensors), _MOST_OUTPUTS):
        if (values := _sample(tensor)) is not None:
            mean = float(values.mean()) if np.isfinite(values).all() else math.nan
            digests.append(Digest("loss", dtype_name(tensor.dtype), [mean] if math.isfinite(mean) else None))
    return digests


def digest_output(output: object, of: Literal["output", "tokens", "operator"] = "output") -> list[Digest]:
    wanted = (tensor for tensor in _tensors_in(output) if tensor.is_floating_point() != (of == "tokens"))
    digests = []
    for tensor in itertools.islice(wanted, _MOST_OUTPUTS):
        if (values := _sample(tensor)) is not None:
            # Masked logits are minus infinity, or nearly, by design.
            values[values < -1e30] = 0
            numbers = (
                None
                if not np.isfinite(values).all()
                else (_signs()[:, : values.size] * values).sum(1).tolist()
            )
            digests.append(Digest(of, dtype_name(tensor.dtype), numbers))
    return digests


def needs_grad(output: object) -> bool:
    return any(tensor.requires_grad for tensor in _tensors_in(output))


def _tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth < _DEEPEST_OUTPUT:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif dataclasses.is_dataclass(value):
            value = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
        if isinstance(value, list | tuple):
            for item in value[:64]:
                yield from _tensors_in(item, depth + 1)


def _sample(tensor: Tensor) -> npt.NDArray[np.float64] | None:
    # Sparse, nested, meta and vmapped tensors have no plain values to read.
    with contextlib.suppress(RuntimeError, TypeError, ValueError), torch._C.DisableTorchFunction():
        traced = torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()
        if traced or not tensor.numel() or tensor.is_complex():
            return None
        plain = tensor.detach()
        if plain.numel() > _SAMPLE_SIZE:
            plain = plain.take(_positions(plain.numel()).to(plain.device))
        return np.array(plain.cpu().flatten().tolist(), dtype=np.float64)
    return None


@functools.lru_cache(maxsize=256)
def _positions(count: int) -> Tensor:
    chosen = np.sort(np.random.default_rng(0).integers(count, size=_SAMPLE_SIZE))
    with torch.inference_mode(False):
        return torch.tensor(chosen.tolist(), device="cpu")


@functools.cache
def _signs() -> npt.NDArray[np.float64]:
    return np.random.default_rng(0).choice([-1.0, 1.0], size=(_PROJECTIONS, _SAMPLE_SIZE))
