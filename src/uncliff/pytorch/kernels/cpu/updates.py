"""Makes Adam's update, with the roundings of PyTorch's loop, and takes the norm of a list of gradients."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu import library, operands
from uncliff.pytorch.kernels.cpu.launch import CPU, launcher
from uncliff.pytorch.tensors import dtype_name


def _encoded(tensors: Sequence[Tensor]) -> bytes:
    header = library.structure("TensorList")(library.DTYPE_CODES[dtype_name(tensors[0].dtype)], len(tensors))
    return bytes(header) + array("q", map(Tensor.numel, tensors)).tobytes()


def adam_update(
    lists: Sequence[Sequence[Tensor]],
    steps: Sequence[float],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    """Takes lists of parameters, gradients, first moments and second moments, which are dense and laid out alike.

    `steps` count this one, and `decay` multiplies the parameters.
    """
    first, second = betas
    shared = library.structure("Adam")(decay, 1 - first, second, 1 - second, eps)
    step_of = library.structure("AdamStep")
    known = {step: bytes(step_of(-lr / (1 - first**step), (1 - second**step) ** 0.5)) for step in set(steps)}
    problem = b"".join([_encoded(lists[0]), bytes(shared), *map(known.__getitem__, steps)])
    addresses = [each.data_ptr() for tensors in lists for each in tensors]
    launcher("adam", problem, len(addresses))(*addresses)


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Gives the Euclidean norm of all the elements of contiguous float32 tensors."""
    norm = torch.empty((), dtype=torch.float32, device=CPU)
    launcher("total_norm", _encoded(tensors), len(tensors) + 1)(*operands.addresses(*tensors, norm))
    return norm
