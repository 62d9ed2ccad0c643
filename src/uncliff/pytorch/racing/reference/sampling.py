"""Takes small parts of a tensor, on the CPU and in float64."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uncliff.race.hard_data import Array

CHUNK_ELEMENTS = 1 << 20

# The indices kept along each leading axis. A range is taken as a view, and None keeps everything.
Indices = Sequence[int] | None
Picks = tuple[Indices, ...]
OperandSequence = Sequence[Tensor | None]


@dataclass(frozen=True)
class Sample:
    """Holds part of one output."""

    whole_shape: tuple[int, ...]
    picks: Picks
    values: Tensor
    terms: Tensor | None = None  # The size of each value's terms, where moving the inputs would not show it.

    @property
    def array(self) -> Array:
        return self.values.detach().numpy()

    def of(self, output: Tensor | None) -> Array:
        """Returns the same part of a kernel's output."""
        return in_float64(output, self.picks).numpy()


Samples = list[Sample | None]  # One for each output; None for one that is absent, empty or of integers.


def spread(size: int, count: int) -> Sequence[int]:
    """Picks the first index, the last, and always the same few in between."""
    if size <= count:
        return range(size)
    return [0, *sorted(random.Random(size).sample(range(1, size - 1), count - 2)), size - 1]


def take(tensor: Tensor, picks: Picks) -> Tensor:
    """Gathers every axis in one step, so that no intermediate is larger than the sample."""
    views = tuple(slice(each.start, each.stop) if isinstance(each, range) else slice(None) for each in picks)
    tensor = tensor.detach()[views]
    axes = [axis for axis, each in enumerate(picks) if isinstance(each, list)]
    if axes:
        front = list(range(len(axes)))
        grid = torch.meshgrid(
            [torch.tensor(picks[axis], device=tensor.device) for axis in axes], indexing="ij"
        )
        tensor = tensor.movedim(axes, front)[grid].movedim(front, axes)
    return tensor.cpu()


def in_float64(tensor: Tensor | None, picks: Picks = ()) -> Tensor:
    assert tensor is not None
    part = take(tensor, picks)
    return part.double().contiguous() if part.is_floating_point() else part
