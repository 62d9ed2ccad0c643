"""Lists the environment variables that bear on a GPU's use. No other is ever read, shown or saved."""

from __future__ import annotations

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

# What each does once it is above zero.
SLOWING = {
    "AMD_SERIALIZE_KERNEL": "makes the host wait for every kernel",
    "AMD_SERIALIZE_COPY": "makes the host wait for every copy",
    "HCC_SERIALIZE_KERNEL": "makes the host wait for every kernel",
    "HIP_LAUNCH_BLOCKING": "makes the host wait for every kernel",
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for every kernel",
    "MIOPEN_CHECK_NUMERICS": "scans every tensor that MIOpen touches",
    "MIOPEN_DISABLE_CACHE": "makes every run compile its kernels again",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "asks the driver for every tensor's memory",
    "PYTORCH_NO_HIP_MEMORY_CACHING": "asks the driver for every tensor's memory",
    "TRITON_INTERPRET": "runs Triton kernels in Python",
}
# The level from which each logs every call.
LOGGING = {
    "AMD_LOG_LEVEL": 3,
    "HIP_TRACE_API": 1,
    "MIOPEN_ENABLE_LOGGING": 1,
    "MIOPEN_ENABLE_LOGGING_CMD": 1,
    "MIOPEN_LOG_LEVEL": 5,
    "ROCBLAS_LAYER": 1,
    "HIPBLASLT_LOG_MASK": 2,
    "HIPBLASLT_LOG_LEVEL": 2,
}
_OTHERS = (
    "HIP_PLATFORM",
    "HSA_ENABLE_SDMA",
    "HSA_XNACK",
    "MIOPEN_DEBUG_CONV_DIRECT",
    "MIOPEN_DEBUG_CONV_GEMM",
    "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM",
    "MIOPEN_DEBUG_CONV_WINOGRAD",
    "MIOPEN_FIND_ENFORCE",
    "MIOPEN_FIND_MODE",
    "MIOPEN_SEARCH_CUTOFF",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_MIOPEN_SUGGEST_NHWC",
    "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM",
    "PYTORCH_TUNABLEOP_ENABLED",
    "TORCH_BLAS_PREFER_HIPBLASLT",
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
)
VARIABLES = (OVERRIDE, *VISIBILITY, *THREADS, *SLOWING, *LOGGING, *_OTHERS)


def level_of(value: str) -> int:
    """Reads a variable's level, which is zero for anything that does not switch it on."""
    if value.lower() in ("true", "on", "yes", "enable", "enabled"):
        return 1
    try:
        return int(value, 16 if value.startswith("0x") else 10)
    except ValueError:
        return 0
