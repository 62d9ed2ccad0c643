"""uncliff's own CPU kernels, in C. docs/kernels.md describes them."""

from uncliff.pytorch.kernels.cpu.depthwise import depthwise_kernel
from uncliff.pytorch.kernels.cpu.library import instruction_set, unavailable_reason
from uncliff.pytorch.kernels.cpu.peak import peak_flops_per_second

__all__ = ["depthwise_kernel", "instruction_set", "peak_flops_per_second", "unavailable_reason"]
