"""Cuts recorded requests to lengths that the server has not seen, so that a replay pays for first calls."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from uncliff.pytorch.serving.requests import ServedRequest

_FEWEST_LENGTHS = 3
_DISTINCT_SHARE = 0.75  # Of the requests. With fewer, lengths repeat, and warm calls are the cost.


class RequestsAtNewSizes:
    """Serves requests that differ in one length alone."""

    def __init__(self, requests: list[ServedRequest]) -> None:
        self._axes = _varying_axes(requests)
        lengths = [self._lengths(each) for each in requests]
        self._used = {length for each in lengths for length in each}
        is_varied = len(self._used) >= max(_FEWEST_LENGTHS, _DISTINCT_SHARE * len(requests))
        if not is_varied or any(len(each) != 1 for each in lengths):
            self._axes, self._used = {}, set()
        self._stride = math.gcd(
            *(each - min(self._used) for each in self._used)
        )  # A model may need multiples.
        self._shortest = min(self._used, default=0) // 2

    def pair_from(self, request: ServedRequest) -> tuple[ServedRequest, ServedRequest] | None:
        """Cuts the request to two neighbouring lengths, each given out only once."""
        for length in self._lengths(request):
            for longer in range(length, self._shortest + self._stride, -self._stride):
                if self._used.isdisjoint(pair := (longer, longer - self._stride)):
                    self._used.update(pair)
                    return self._cut(request, pair[0]), self._cut(request, pair[1])
        return None

    def _lengths(self, request: ServedRequest) -> set[int]:
        leaves = _leaves(request)
        return {leaves[place].shape[axis] for place, axes in self._axes.items() for axis in axes}

    def _cut(self, request: ServedRequest, length: int) -> ServedRequest:
        leaves, spec = tree_flatten([call.inputs for call in request.kept])
        for place, axes in self._axes.items():
            for axis in axes:
                leaves[place] = leaves[place].narrow(axis, 0, length)
        calls = zip(request.kept, tree_unflatten(leaves, spec), strict=True)
        return ServedRequest(
            request.opener, kept=[dataclasses.replace(call, inputs=cut) for call, cut in calls]
        )


def _leaves(request: ServedRequest) -> list[Any]:
    return tree_flatten([call.inputs for call in request.kept])[0]


def _varying_axes(requests: list[ServedRequest]) -> dict[int, list[int]]:
    """Gives the axes that vary, by the input's place. It is empty where cutting them might break a call."""
    inputs = [_leaves(each) for each in requests]
    if len({(id(request.opener), len(each)) for request, each in zip(requests, inputs, strict=True)}) != 1:
        return {}
    found = {}
    for place, values in enumerate(zip(*inputs, strict=True)):
        if len({(each.dim(),) if isinstance(each, Tensor) else each for each in values}) != 1:
            return {}
        if isinstance(first := values[0], Tensor):
            # Integers other than the tokens and their mask may be lengths, or indices along the cut axis.
            if place and not first.is_floating_point() and any(bool((each > 1).any()) for each in values):
                return {}
            found[place] = [it for it in range(first.dim()) if len({each.shape[it] for each in values}) > 1]
    return found
