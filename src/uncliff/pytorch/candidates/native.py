"""Provides uncliff's own CPU kernels for convolutions, products, attention, norms, GELU and dropout."""

from __future__ import annotations

import functools
from collections.abc import Callable

from uncliff.operators.convolution import Convolution
from uncliff.operators.problem import (
    BATCH_NORM,
    BATCH_NORM_BACKWARD,
    CONVOLUTIONS,
    DROPOUT_MASK,
    FUSED_ATTENTION,
    FUSED_ATTENTION_BACKWARD,
    MATRIX_PRODUCTS,
    RMS_NORM,
    WEIGHT_GRADIENT,
    Problem,
)
from uncliff.pytorch.candidates.convolution.winograd import SPREADS_ROUNDING
from uncliff.pytorch.candidates.support.own_kernels import native_candidate
from uncliff.pytorch.kernels.cpu import library, matrix_product
from uncliff.pytorch.kernels.cpu.attention import attention_kernel
from uncliff.pytorch.kernels.cpu.bernoulli import bernoulli_kernel
from uncliff.pytorch.kernels.cpu.convolution.dense import dense_convolution_kernel
from uncliff.pytorch.kernels.cpu.convolution.depthwise import (
    depthwise_kernel,
    grouped_kernel,
    has_many_groups,
)
from uncliff.pytorch.kernels.cpu.convolution.planar import has_wide_rows, planar_kernel
from uncliff.pytorch.kernels.cpu.convolution.toom_cook import (
    beats_direct_method,
    repays_its_mixing,
    toom_cook_kernel,
)
from uncliff.pytorch.kernels.cpu.convolution.winograd import (
    has_enough_channels,
    repays_its_transforms,
    winograd_kernel,
    winograd_weight_kernel,
)
from uncliff.pytorch.kernels.cpu.matrix_product import Arithmetic, matmul_kernel
from uncliff.pytorch.kernels.cpu.rows.batch_norm import batch_norm_kernel
from uncliff.pytorch.kernels.cpu.rows.gelu import gelu_kernel
from uncliff.pytorch.kernels.cpu.rows.layer_norm import layer_norm_kernel
from uncliff.pytorch.kernels.cpu.rows.rms_norm import rms_norm_kernel

_MOST_PLANAR_CHANNELS = 128  # With more, the direct kernel is as fast.


def _of_layer(condition: Callable[[Convolution], bool]) -> Callable[[Problem], bool]:
    return lambda problem: (layer := Convolution.of(problem)) is not None and condition(layer)


CANDIDATES = (
    native_candidate(
        name="native-depthwise",
        title="native depthwise kernel",
        reason="PyTorch has no direct kernel for this depthwise layer, or converts its layout on every call",
        operators=CONVOLUTIONS,
        build=depthwise_kernel,
    ),
    native_candidate(
        name="native-winograd",
        title="native Winograd convolution",
        reason="the direct method does two to four times the multiplications that this layer needs",
        operators=CONVOLUTIONS,
        build=winograd_kernel,
        promising=_of_layer(repays_its_transforms),
        fewer_flops=True,
    ),
    native_candidate(
        name="native-winograd-weights",
        title="native Winograd weight gradient",
        reason="the direct method does four times the multiplications that a 3x3 layer needs",
        operators=(WEIGHT_GRADIENT,),
        build=winograd_weight_kernel,
        promising=_of_layer(has_enough_channels),
        fewer_flops=True,
        risk=SPREADS_ROUNDING,
    ),
    native_candidate(
        name="native-toom-cook",
        title="native Toom-Cook convolution",
        reason="the direct method does a fifth to three fifths more multiplications than this layer needs",
        operators=CONVOLUTIONS,
        build=toom_cook_kernel,
        promising=_of_layer(repays_its_mixing),
        fewer_flops=True,
    ),
    native_candidate(
        name="native-convolution",
        title="native direct convolution",
        reason="PyTorch unfolds or reorders this layer's tensors on every call, or has no fast kernel for it",
        operators=CONVOLUTIONS,
        build=dense_convolution_kernel,
        promising=_of_layer(lambda layer: not beats_direct_method(layer)),
    ),
    native_candidate(
        name="native-grouped",
        title="native grouped convolution",
        reason="each group of this layer has too few channels to fill the vectors of PyTorch's kernel",
        operators=CONVOLUTIONS,
        build=grouped_kernel,
        promising=_of_layer(has_many_groups),
    ),
    native_candidate(
        name="native-planar",
        title="native convolution along the rows",
        reason="PyTorch's kernel reorders this layer's tensors, or has too few channels to fill its vectors",
        operators=CONVOLUTIONS,
        build=planar_kernel,
        promising=_of_layer(
            lambda layer: has_wide_rows(layer) and min(layer.weight.shape[:2]) <= _MOST_PLANAR_CHANNELS
        ),
    ),
    native_candidate(
        name="native-matmul",
        title="native matrix product",
        reason="PyTorch's matrix library is not tuned for this shape and dtype on this CPU",
        operators=matrix_product.OPERATORS,
        build=matmul_kernel,
    ),
    *(
        native_candidate(
            name=f"native-matmul-{name.lower()}",
            title=f"native matrix product on {name}",
            reason="PyTorch rearranges this layer's weight at every call",
            operators=MATRIX_PRODUCTS,
            build=functools.partial(matmul_kernel, arithmetic=arithmetic),
            # The portable build only imitates these instructions.
            promising=lambda problem: library.instruction_set() == "avx512",
        )
        for name, arithmetic in (("AVX512-BF16", Arithmetic.BY_BFLOAT16_DOTS), ("AMX", Arithmetic.BY_TILES))
    ),
    native_candidate(
        name="native-attention",
        title="native attention kernel",
        reason="the fused attention kernel's many small library products are slow on this CPU",
        operators=(FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD),
        build=attention_kernel,
    ),
    native_candidate(
        name="native-gelu",
        title="native GELU",
        reason="PyTorch's loop for it is slow in this dtype or layout",
        operators=("gelu", "gelu_backward"),
        build=gelu_kernel,
    ),
    native_candidate(
        name="native-layer-norm",
        title="native layer normalisation",
        reason="PyTorch copies its input first, or makes slow passes over each row",
        operators=("native_layer_norm", "native_layer_norm_backward"),
        build=layer_norm_kernel,
    ),
    native_candidate(
        name="native-rms-norm",
        title="native RMS normalisation",
        reason="PyTorch composes it of several operators, each with its own pass over memory",
        operators=(RMS_NORM,),
        build=rms_norm_kernel,
    ),
    native_candidate(
        name="native-batch-norm",
        title="native batch normalisation",
        reason="PyTorch sums one element at a time, or reads each channel from memory several times",
        operators=(BATCH_NORM, BATCH_NORM_BACKWARD),
        build=batch_norm_kernel,
    ),
    native_candidate(
        name="native-dropout-mask",
        title="the same random numbers, drawn in blocks",
        reason="PyTorch draws its random numbers one at a time",
        operators=(DROPOUT_MASK,),
        build=bernoulli_kernel,
    ),
)
