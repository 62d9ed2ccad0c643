"""Defines the `torch.ops.uncliff` operators that fusion puts in a region's graph. Importing registers them."""

from uncliff.pytorch.kernels.cpu.fused import attention, dropout, interpolation, losses, norms, products
from uncliff.pytorch.kernels.cpu.fused.definition import PLANNERS, Launch

__all__ = ["PLANNERS", "Launch", "attention", "dropout", "interpolation", "losses", "norms", "products"]
