"""Rewrites a region's graphs on the CPU, so that one kernel does the work of several operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.regions.fusion import (
    attention,
    dropout,
    encoders,
    interpolation,
    losses,
    nodes,
    norms,
    products,
    row_norms,
)

if TYPE_CHECKING:
    from torch.fx import GraphModule

_BEFORE_AUTOGRAD = (
    attention.spelled_out,
    attention.whole,
    encoders.open_up,
    losses.cross_entropy,
    row_norms.spelled_out,
    row_norms.whole,
    interpolation.keep_whole,
    norms.dense_input,
)
_AFTER_AUTOGRAD = (
    dropout.dropout,
    products.idle_padding,
    norms.batch_norm_backward,
    norms.batch_norm,
    norms.batch_norm_backward,  # Again, since the saved statistics have their true dtype only now.
    norms.group_norm,
    norms.group_norm_backward,
    products.matrix_product,
    products.convolution,
    norms.frozen_batch_norm,
)


def before_autograd(module: GraphModule) -> GraphModule:
    """Fuses the pieces of Dynamo's graph that get a backward pass of their own."""
    if library.unavailable_reason() is None and nodes.prepare(module.graph):
        for rewrite in _BEFORE_AUTOGRAD:
            nodes.rewrite_each(module.graph, rewrite)
        module.recompile()
    return module


def after_autograd(module: GraphModule) -> GraphModule:
    """Fuses operators in a functional ATen graph: one for inference, or both passes together."""
    if library.unavailable_reason() is None:
        for rewrite in _AFTER_AUTOGRAD:
            nodes.rewrite_each(module.graph, rewrite)
        module.recompile()
    return module
