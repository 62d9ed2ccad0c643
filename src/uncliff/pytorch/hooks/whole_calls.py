"""Makes the kernel of a whole call from those that a policy chose for its problems."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.tensors import Kernel


def joined_route(kernels: list[Kernel | None], join: Callable[..., Kernel]) -> Route:
    """Makes the route of a whole call from those of its problems. `join` does the same for their kernels."""
    routes = [each if isinstance(each, Route) else Route(each) for each in kernels if each]
    bare = [each.bare if isinstance(each, Route) else None for each in kernels]
    tally = routes[0].tally
    if any(each.tally is not tally for each in routes):
        return Route(join(*kernels))
    return Route(
        join(*(each.kernel if isinstance(each, Route) else each for each in kernels)),
        join(*bare) if all(each.bare for each in routes) else None,
        all(each.is_stock for each in routes),
        tally,
        sum(each.work for each in routes),
    )


def convolution_gradients(stock: Kernel, of_input: Kernel | None, of_weight: Kernel | None) -> Kernel:
    """Computes each gradient of a convolution by its own kernel, and whatever has none by stock."""

    def backward(*args: Any) -> tuple[Tensor | None, ...]:
        mask = args[-1]
        left = [mask[0] and not of_input, mask[1] and not of_weight, mask[2] and not of_weight]
        gradients = list(stock(*args[:-1], left)) if any(left) else [None, None, None]
        if of_input:
            gradients[0] = of_input(*args[:3])
        if of_weight:
            gradients[1:] = of_weight(*args[:3])
        return tuple(gradients)

    return backward


def unless_overlapping(kernel: Kernel, stock: Kernel, written: list[int]) -> Kernel:
    """Leaves to stock a call that writes to memory which it also reads through another operand."""

    def run(*operands: Tensor | None) -> Any:
        storages = [each is not None and each.untyped_storage()._cdata for each in operands]
        shared = any(storages.count(storages[place]) > 1 for place in written)
        return (stock if shared else kernel)(*operands)

    return run
