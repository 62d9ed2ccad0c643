"""uncliff's own CPU kernels, in C. docs/kernels.md describes them."""

from uncliff.pytorch.kernels.cpu.convolution import dense_convolution_kernel
from uncliff.pytorch.kernels.cpu.depthwise import depthwise_kernel
from uncliff.pytorch.kernels.cpu.library import instruction_set, unavailable_reason
from uncliff.pytorch.kernels.cpu.matrix_product import matmul, matmul_kernel
from uncliff.pytorch.kernels.cpu.peak import peak_flops_per_second
from uncliff.pytorch.kernels.cpu.winograd import winograd_kernel

__all__ = [
    "dense_convolution_kernel",
    "depthwise_kernel",
    "instruction_set",
    "matmul",
    "matmul_kernel",
    "peak_flops_per_second",
    "unavailable_reason",
    "winograd_kernel",
]
