"""Provides uncliff's own CPU kernels for pooling, resampling, padding, folding, distances, powers and sines."""

from __future__ import annotations

from uncliff.pytorch.candidates.support.own_kernels import native_candidate
from uncliff.pytorch.kernels.cpu.rows.functions import POWER, WAVES, power_kernel, wave_kernel
from uncliff.pytorch.kernels.cpu.spatial.distances import DISTANCES, distances_kernel
from uncliff.pytorch.kernels.cpu.spatial.grid_sample import GRID_SAMPLING, grid_sample_kernel
from uncliff.pytorch.kernels.cpu.spatial.separable import FOLDING, separable_kernel
from uncliff.pytorch.kernels.separable.layers import AVERAGE_POOLING, INTERPOLATION, MAX_POOLING, PADDING

CANDIDATES = (
    native_candidate(
        name="native-pooling",
        title="native pooling, one axis at a time",
        reason="PyTorch visits every element of every window, one at a time",
        operators=AVERAGE_POOLING + MAX_POOLING,
        build=separable_kernel,
    ),
    native_candidate(
        name="native-interpolation",
        title="native interpolation, one axis at a time",
        reason="PyTorch weighs all the neighbours of each result, one element at a time",
        operators=INTERPOLATION,
        build=separable_kernel,
    ),
    native_candidate(
        name="native-padding",
        title="native padding",
        reason="PyTorch fills the whole result before it copies into it, or copies one element at a time",
        operators=PADDING,
        build=separable_kernel,
    ),
    native_candidate(
        name="native-fold",
        title="native fold and unfold",
        reason="PyTorch moves the patches one element at a time",
        operators=FOLDING,
        build=separable_kernel,
    ),
    native_candidate(
        name="native-grid-sample",
        title="native grid sampling",
        reason="PyTorch samples one channel at a time, and gives each sample of the batch only one thread",
        operators=GRID_SAMPLING,
        build=grid_sample_kernel,
    ),
    native_candidate(
        name="native-distances",
        title="native distances",
        reason="PyTorch measures one pair of vectors at a time",
        operators=DISTANCES,
        build=distances_kernel,
    ),
    native_candidate(
        name="native-power",
        title="native fractional power",
        reason="PyTorch raises to a fractional power in extended precision, which is several times the work",
        operators=(POWER,),
        build=power_kernel,
    ),
    native_candidate(
        name="native-sine",
        title="native sine and cosine",
        reason="PyTorch's library for them is slow on this CPU",
        operators=WAVES,
        build=wave_kernel,
    ),
)
