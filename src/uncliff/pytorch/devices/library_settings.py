"""Applies a plan's start-up settings for the GPU libraries. Each library reads them at its first use."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from uncliff.errors import UncliffError, raise_if_interruption
from uncliff.formats.files import write_atomically
from uncliff.model.plan import StartupSettings
from uncliff.pytorch.devices.library_flags import BLAS, ROCM_ATTENTION, Switch
from uncliff.system import miopen_database
from uncliff.system.cache import cache_file

NHWC_VARIABLE = "PYTORCH_MIOPEN_SUGGEST_NHWC"


def apply_library_settings(settings: StartupSettings, undo: ExitStack, warn: Callable[[str], None]) -> None:
    if settings.cudnn_benchmark:
        undo.callback(torch._C._set_cudnn_benchmark, torch._C._get_cudnn_benchmark())
        torch._C._set_cudnn_benchmark(True)
    if settings.miopen_nhwc:
        _set_variable(NHWC_VARIABLE, "1" if settings.miopen_nhwc == "on" else "0", undo)
    if settings.experimental_attention:
        _set_variable("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1", undo)
    if settings.miopen_fast_find:
        _set_variable("MIOPEN_FIND_MODE", "FAST", undo)
    if settings.miopen_search_cutoff:
        _set_variable("MIOPEN_SEARCH_CUTOFF", "1", undo)
    if settings.rocblas:
        _set_variable("ROCBLAS_USE_HIPBLASLT", str(int(settings.rocblas == "hipblaslt")), undo)
    if settings.rocblas == "tensile":  # PyTorch would otherwise go to hipBLASLt itself.
        _set_variable("DISABLE_ADDMM_CUDA_LT", "1", undo)
        _prefer(BLAS, "_BlasBackend", "Cublas", undo, warn)
    if settings.ck_attention:  # Not for one call, since the backward pass reads it too.
        _prefer(ROCM_ATTENTION, "_ROCmFABackend", "Ck", undo, warn)
    if settings.miopen_database:
        try:
            folder = miopen_database.install(settings.miopen_database)
            _set_variable(miopen_database.PATH_VARIABLE, str(folder), undo)
        except OSError as error:
            raise_if_interruption(error)
            warn(f"MIOpen's tuned records were not applied: {error}.")
    if settings.tunable_results:
        # TunableOp asks the GPU its name, which must not start the runtime ahead of the script.
        torch.cuda._lazy_call(lambda: _use_tuned_products(settings.tunable_results, undo, warn))


def _set_variable(name: str, value: str, undo: ExitStack) -> None:
    if name in os.environ:
        undo.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        undo.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _prefer(
    switch: Switch[Any] | None, kind: str, name: str, undo: ExitStack, warn: Callable[[str], None]
) -> None:
    """Sets a preference once the script has started the GPU, which PyTorch asks about it."""

    def prefer() -> None:
        try:
            if switch is None:
                raise RuntimeError("this PyTorch has no such choice")
            undo.callback(switch.set, switch.get())
            switch.set(getattr(getattr(torch._C, kind), name))
        except RuntimeError as error:
            raise_if_interruption(error)
            warn(f"The plan's choice of library was not applied: {str(error).rstrip('.')}.")

    torch.cuda._lazy_call(prefer)


def _use_tuned_products(results: str, undo: ExitStack, warn: Callable[[str], None]) -> None:
    """Gives TunableOp its results. With tuning off, a shape that is not in them gets stock's kernel."""
    path = cache_file("tunableop", results, suffix=".csv")
    try:
        tunable = torch.cuda.tunable
        if tunable.is_enabled():
            raise UncliffError("the script uses TunableOp itself")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, results)
        undo.callback(tunable.tuning_enable, tunable.tuning_is_enabled())
        undo.callback(tunable.set_filename, tunable.get_filename())
        undo.callback(tunable.enable, False)
        tunable.tuning_enable(False)
        tunable.set_filename(str(path))
        tunable.enable(True)
    except (AttributeError, OSError, RuntimeError, UncliffError) as error:
        raise_if_interruption(error)
        warn(f"TunableOp's results were not applied: {str(error).rstrip('.')}.")
