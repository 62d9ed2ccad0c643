"""Sorts a module's calls into kinds, and tells those that a region must leave to stock."""

from __future__ import annotations

import functools
import weakref
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.nn.modules import module as module_globals

_C: Any = torch._C
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class CallKind(NamedTuple):
    """Is equal for calls that one trace may serve, such as those of all layers of a decoder as it decodes."""

    digest: str  # The same in every process. Plans hold it.
    classes: int  # Tells apart modules whose classes only share their names, as parametrized ones do.


_structures: dict[int, tuple[int, int, object]] = {}  # By the module's address.


def kind_of_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallKind:
    """Goes by the module's layers and mode, and by its tensor arguments apart from their sizes over one."""
    layers, classes, _ = _structures.get(id(module)) or _learn_structure(module)
    tensors = [
        (each.dtype, each.is_cpu, each.requires_grad, each.shape)
        for each in (*args, *kwargs.values())
        if type(each) is Tensor and not each.is_nested
    ]
    return _kind(layers, classes, module.training, torch.is_grad_enabled(), *tensors)


@functools.lru_cache(maxsize=4096)
def _kind(layers: int, classes: int, training: bool, gradients: bool, *tensors: tuple[Any, ...]) -> CallKind:
    form = (training, gradients, *((*rest, *(size > 1 for size in shape)) for *rest, shape in tensors))
    return CallKind(f"{zlib.crc32(repr(form).encode(), layers):08x}", classes)


def _learn_structure(module: nn.Module) -> tuple[int, int, object]:
    parts = list(nn.Module.modules(module))
    layers = [
        (
            type(part).__qualname__,
            [getattr(part, name, None) for name in ("stride", "dilation")] if _is_convolution(part) else None,
            [tuple(each.size()) for each in part._parameters.values() if type(each) is nn.Parameter],
        )
        for part in parts
    ]
    address, known = id(module), _structures
    watcher = weakref.ref(module, lambda _: known.pop(address, None))
    known[address] = found = zlib.crc32(repr(layers).encode()), hash(tuple(map(type, parts))), watcher
    return found


def is_layer(module: nn.Module) -> bool:
    """Tells a layer of PyTorch's own, which is an operator or two."""
    return not module._modules and type(module).__module__.startswith("torch.nn.")


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def is_watched() -> bool:
    """Tells whether a mode, a transform, a tracer or a hook expects to see each operator or module."""
    watchers = (  # All are read, so that one call shows whether this PyTorch has them.
        _C._len_torch_dispatch_stack(),
        _C._len_torch_function_stack(),
        _C._are_functorch_transforms_active(),
        _C._is_tracing(),
        _symbolic_trace.is_fx_symbolic_tracing(),
        forward_ad._current_level >= 0,
        module_globals._global_forward_hooks,
        module_globals._global_forward_pre_hooks,
        module_globals._global_backward_hooks,
        module_globals._global_backward_pre_hooks,
        # Checkpointing needs its second forward pass to save the same tensors as the first.
        _C._autograd._top_saved_tensors_default_hooks(False),
        torch.is_anomaly_enabled(),
    )
    return any(watchers)


def has_inner_hooks(module: nn.Module) -> bool:
    """Looks for hooks on submodules, other than those that compute a weight. A module's own run outside."""
    return any(
        not type(hook).__module__.startswith("torch.nn.utils.")
        for part in nn.Module.modules(module)
        if part is not module
        for name in _HOOKS
        for hook in getattr(part, name).values()
    )
