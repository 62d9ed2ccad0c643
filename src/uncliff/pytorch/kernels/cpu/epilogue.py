"""Describes what a product or a convolution does to its sums before it stores them."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from uncliff.pytorch.kernels.cpu import library

PRODUCT_TENSORS = 6  # Both factors, the result, the addend, the other operand and the unactivated result.
CONVOLUTION_TENSORS = PRODUCT_TENSORS + 1  # The last scales each channel's weights.


class Activation(IntEnum):
    IDENTITY = 0
    RELU = 1
    LEAKY_RELU = 2
    GELU = 3
    GELU_BY_TANH = 4
    SILU = 5
    SIGMOID = 6
    TANH = 7
    RELU6 = 8
    HARDSWISH = 9


class Combination(IntEnum):
    """Says how another tensor of the result's shape joins in, where f is the activation."""

    ALONE = 0  # f(sums)
    ADD_AFTER = 1  # f(sums) + other
    ADD_BEFORE = 2  # f(sums + other)
    TIMES_SLOPE = 3  # sums * f'(other), for the activations from RELU to SILU


class Epilogue(NamedTuple):
    """Follows the bias. Each step rounds to the result's dtype, as separate operators would."""

    activation: Activation = Activation.IDENTITY
    combination: Combination = Combination.ALONE
    negative_slope: float = 0.01

    def encode(self) -> Any:
        has_slope = Activation.RELU <= self.activation <= Activation.SILU
        if self.combination is Combination.TIMES_SLOPE and not has_slope:
            raise ValueError(f"The native kernels do not have the slope of {self.activation.name}")
        return library.structure("Epilogue")(*self)


PLAIN = Epilogue()
