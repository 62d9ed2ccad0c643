"""Layers at the sizes that a GPU runs, as problems."""

from __future__ import annotations

from typing import NamedTuple

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT, Operand, Problem
from uncliff.pytorch.candidates.support.strides import channel_order, strides_in_order


def dense(dtype: str, shape: tuple[int, ...], channels_last: bool) -> Operand:
    return Operand(dtype, shape, strides_in_order(shape, channel_order(len(shape), channels_last)))


class Layer(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    def passes(self, dtype: str, channels_last: bool) -> dict[str, Problem]:
        options = {name: (getattr(self, name),) for name in ("stride", "padding", "dilation")}
        options |= {"transposed": self.transposed, "output_padding": (0,), "groups": self.groups}
        input, weight = (dense(dtype, shape, channels_last) for shape in (self.input, self.weight))
        shape = Convolution.of(Problem(CONVOLUTION, "cuda:0", (input, weight, None), options)).out_shape
        backward = (dense(dtype, shape, channels_last), input, weight)
        return {
            "forward": Problem(
                CONVOLUTION, "cuda:0", (input, weight, Operand(dtype, shape[1:2], (1,))), options
            ),
            "input": Problem(INPUT_GRADIENT, "cuda:0", backward, options),
            "weight": Problem(WEIGHT_GRADIENT, "cuda:0", backward, options | {"bias": True}),
        }


LAYERS = {
    "convnext-56": Layer((64, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
    "convnext-14": Layer((64, 384, 14, 14), (384, 1, 7, 7), padding=3, groups=384),
    "mobile": Layer((64, 192, 28, 28), (192, 1, 3, 3), padding=1, groups=192),
    "mobile-down": Layer((64, 144, 56, 56), (144, 1, 3, 3), stride=2, padding=1, groups=144),
    "large-kernel": Layer((32, 64, 32, 32), (64, 1, 31, 31), padding=15, groups=64),
    "conformer": Layer((32, 256, 500), (256, 1, 31), padding=15, groups=256),
    "causal": Layer((8, 2048, 1024), (2048, 1, 4), padding=3, groups=2048),
    "volume": Layer((2, 32, 32, 32, 32), (32, 1, 5, 5, 5), padding=2, groups=32),
    "audio-first": Layer((8, 1, 320000), (512, 1, 10), stride=5),
    "audio-strided": Layer((8, 512, 3999), (512, 512, 3), stride=2),
    "resnet-stem": Layer((64, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    "resnet-56": Layer((64, 64, 56, 56), (64, 64, 3, 3), padding=1),
    "resnet-14": Layer((64, 256, 14, 14), (256, 256, 3, 3), padding=1),
    "resnet-down": Layer((64, 128, 56, 56), (128, 128, 3, 3), stride=2, padding=1),
    "grouped": Layer((64, 256, 28, 28), (256, 8, 3, 3), padding=1, groups=32),
    "dilated": Layer((8, 128, 8000), (128, 128, 7), padding=15, dilation=5),
    "video": Layer((1, 96, 5, 48, 48), (96, 96, 3, 3, 3), padding=1),
    "decoder": Layer((1, 256, 1024, 1024), (128, 256, 3, 3), padding=1),
    "causal-decoder": Layer((1, 128, 35, 722, 1282), (128, 128, 3, 3, 3)),
    "vocoder": Layer((8, 256, 800), (256, 128, 16), stride=8, padding=4, transposed=True),
}
