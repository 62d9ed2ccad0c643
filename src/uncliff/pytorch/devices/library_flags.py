"""Reads and sets PyTorch's switches for its GPU libraries, which belong to the whole process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from uncliff.errors import raise_if_interruption
from uncliff.model.profile import LibraryFlags
from uncliff.pytorch.tensors import Kernel
from uncliff.system.threads import is_only_script_thread

_Value = TypeVar("_Value")
_C: Any = torch._C  # The properties in torch.backends raise once a test suite has frozen them.
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
_switching = threading.RLock()


@dataclass(frozen=True)
class Switch(Generic[_Value]):
    get: Callable[[], _Value]
    set: Callable[[_Value], object]

    def around(self, kernel: Kernel, value: _Value) -> Kernel:
        """Returns the kernel with the switch at this value, and the process's own restored after each call.

        Beside another thread of the script, which would see the value, the switch is left alone.
        """

        def switched(*operands: torch.Tensor | None) -> Any:
            if not is_only_script_thread():
                return kernel(*operands)
            with _switching:  # Autograd has a thread for each GPU.
                own = self.get()
                try:
                    self.set(value)
                    return kernel(*operands)
                finally:
                    self.set(own)

        return switched


def _switch(getter: str, setter: str) -> Switch[Any] | None:
    """Gives one of PyTorch's switches, or None on a PyTorch that is too old."""
    return Switch(getattr(_C, getter), getattr(_C, setter)) if hasattr(_C, setter) else None


LIBRARY_CONVOLUTIONS: Switch[bool] = Switch(_C._get_cudnn_enabled, _C._set_cudnn_enabled)
PRODUCT_TF32: Switch[bool] = Switch(lambda: allows_tf32(convolution=False), _C._set_cublas_allow_tf32)
IMMEDIATE_MODE = _switch("_get_miopen_immediate", "_set_miopen_immediate")
DEPTHWISE_KERNEL = _switch("_get_cudnn_depthwise_kernel", "_set_cudnn_depthwise_kernel")
BLAS = _switch("_get_blas_preferred_backend", "_set_blas_preferred_backend")
ROCM_ATTENTION = _switch("_get_rocm_fa_preferred_backend", "_set_rocm_fa_preferred_backend")
ATTENTION_ORDER = _switch("_get_sdp_priority_order", "_set_sdp_priority_order")


def current_flags() -> LibraryFlags:
    """Reads the libraries' flags. On ROCm this starts the GPU's runtime."""
    with _switching:
        return LibraryFlags(
            library_convolutions=LIBRARY_CONVOLUTIONS.get(),
            benchmark=_C._get_cudnn_benchmark(),
            immediate=bool(IMMEDIATE_MODE and IMMEDIATE_MODE.get()),
            deterministic=is_deterministic(),
            convolution_tf32=allows_tf32(convolution=True),
            product_tf32=allows_tf32(convolution=False),
            blas=BLAS.get().name if BLAS else None,
            disabled_attention=tuple(
                name for name in _attention_backends() if not getattr(_C, f"_get_{name}_sdp_enabled")()
            ),
        )


def use_flags(flags: LibraryFlags) -> None:
    """Sets the libraries' flags for good. It is for the race worker, which has none of its own to restore."""
    LIBRARY_CONVOLUTIONS.set(flags.library_convolutions)
    _C._set_cudnn_benchmark(flags.benchmark)
    _C._set_cudnn_deterministic(flags.deterministic)
    _C._set_cudnn_allow_tf32(flags.convolution_tf32)
    PRODUCT_TF32.set(flags.product_tf32)
    if IMMEDIATE_MODE:
        IMMEDIATE_MODE.set(flags.immediate)
    if BLAS and flags.blas and flags.blas != BLAS.get().name:
        BLAS.set(getattr(_C._BlasBackend, flags.blas))
    for name in _attention_backends():
        getattr(_C, f"_set_sdp_use_{name}")(name not in flags.disabled_attention)


def is_deterministic() -> bool:
    return bool(_C._get_cudnn_deterministic() or torch.are_deterministic_algorithms_enabled())


def allows_tf32(*, convolution: bool) -> bool:
    try:
        return bool(_C._get_cudnn_allow_tf32() if convolution else _C._get_cublas_allow_tf32())
    except RuntimeError as error:  # The script has set `fp32_precision`, which these flags cannot express.
        raise_if_interruption(error)
        return bool(_C._get_fp32_precision_getter("cuda", "conv" if convolution else "matmul") == "tf32")


def _attention_backends() -> list[str]:
    return [name for name in _ATTENTION_BACKENDS if hasattr(_C, f"_set_sdp_use_{name}")]
