"""Makes Adam's update of a tensor in half precision, with the roundings of PyTorch's loop."""

from __future__ import annotations

from torch import Tensor

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.launch import launcher
from uncliff.pytorch.tensors import dtype_name


def adam_update(
    parameter: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    *,
    step: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    """Takes dense tensors of one layout. `step` counts this one, and `decay` multiplies the parameter."""
    problem = library.structure("Adam")(
        dtype=library.DTYPE_CODES[dtype_name(parameter.dtype)],
        count=parameter.numel(),
        decay=decay,
        first_weight=1 - betas[0],
        second_beta=betas[1],
        second_weight=1 - betas[1],
        correction=(1 - betas[1] ** step) ** 0.5,
        epsilon=eps,
        step=-lr / (1 - betas[0] ** step),
    )
    launcher("adam", problem)(*(each.data_ptr() for each in (parameter, gradient, *moments)))
