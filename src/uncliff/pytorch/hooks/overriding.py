"""Registers Python functions with PyTorch's dispatcher, and reaches the kernels below them.

An override sits at BackendSelect: below autograd, autocast and dispatch modes, and just above the
backend's kernel, which stays where it is. Replacing that kernel instead would leave only
`get_kernel` to reach stock, and that holds the interpreter lock for the whole of each call.
"""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.hooks.dynamo import hidden
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.pytorch.tensors import Kernel

_C: Any = torch._C
_Key: Any = torch._C.DispatchKey
_BELOW = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
_ABOVE_PYTHON = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Functionalize)
_DENSE_BACKENDS = {_Key.CPU: "cpu", _Key.CUDA: "cuda", _Key.MPS: "mps"}
_PASSES_KEYS = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters and hasattr(
    _BELOW, "raw_repr"
)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_TO_FLOATS = ("xlogy", "copysign", "special_")  # They take integers straight to floating point.
# These give a tensor another shape or storage, or allocate one, and do no work on its values.
_NO_WORK = frozenset(
    """_local_scalar_dense _unsafe_view _reshape_alias _new_zeros_with_same_feature_meta empty_like new_empty
    new_empty_strided set_ resize_ resize_as_ _resize_output_ _resize_output record_stream is_set_to is_pinned
    is_same_size lift lift_fresh unsafe_split unsafe_split_with_sizes _nnz _coalesced_ is_coalesced sparse_dim
    dense_dim _dimI _dimV _has_same_storage_numel _make_dual _fused_sdp_choice _use_cudnn_ctc_loss""".split()  # noqa: SIM905
)


class Backend(NamedTuple):
    stock: Kernel
    device_type: str | None  # None for sparse, nested, meta and all other tensors that are not plain.


Router = Callable[[Backend, tuple[Any, ...], dict[str, Any]], Any]
_overridden: set[str] = set()


def can_hook(name: str) -> bool:
    """Says whether the operator "namespace::name.overload" works on tensors, with a kernel of its own.

    The others are views, compositions of other operators, and factories, whose own kernel at
    BackendSelect must stay. The work of the last two is done by operators that can be hooked.
    """
    qualified, _, overload = name.partition(".")
    try:
        has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
        # RMS normalisation is a composition on the CPU, and has a kernel on a GPU.
        fused = name == "aten::_fused_rms_norm" and has_kernel("CUDA")
        if (has_kernel("CompositeImplicitAutograd") and not fused) or (
            has_kernel("BackendSelect") and name not in _overridden
        ):
            return False
        schema = _C._get_schema(qualified, overload)
    except RuntimeError as error:
        raise_if_interruption(error)
        return False
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    takes_tensor = any("Tensor" in str(each.type) for each in schema.arguments)
    return takes_tensor and not is_view and qualified.removeprefix("aten::") not in _NO_WORK


def override(operator: Any, router: Router, dispatch_key: str = "BackendSelect") -> None:
    """Sends the operator's calls to the router. Another key takes them only from the native router."""
    _overridden.add(operator.name())
    hook(operator.name(), router, dispatch_key, overrides=True)


def end_override(operator: Any) -> None:
    """Makes the operator's calls skip its router again, at no cost. No other thread may be calling it.

    The router's kernel is covered and not destroyed, so a call that is inside it can finish.
    """
    register(operator, torch.library.fallthrough_kernel, "BackendSelect")


def hook(name: str, router: Router, dispatch_key: str, *, overrides: bool = False) -> None:
    """Sends the calls of "namespace::name.overload" that reach this dispatch key to the router.

    With `overrides`, stock is the backend's kernel, and otherwise whatever lies below the key.
    """
    backends: dict[object, Backend] = {}

    def operator() -> Any:
        return schema_of(name.removeprefix("aten::")).operator

    def device_type(keys: Any) -> str | None:
        return _DENSE_BACKENDS.get(keys.remove(_Key.BackendSelect).highestPriorityTypeId())

    @hidden
    def with_keys(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        backend = backends.get(known := keys.raw_repr())
        if backend is None:
            after = _Key.BackendSelect if overrides else _C._parse_dispatch_key(dispatch_key)
            below = keys & _C._dispatch_keyset_full_after(after)
            stock = functools.partial(operator()._handle.redispatch_boxed, below)
            backend = backends[known] = Backend(_taking_numbers(operator(), stock, below), device_type(below))
        return router(backend, args, kwargs)

    @hidden
    def without_keys(*args: Any, **kwargs: Any) -> Any:
        keys = torch._C._dispatch_tls_local_include_set()
        for value in schema_of(name.removeprefix("aten::")).operands(args, kwargs):
            if value is not None:
                keys = keys | torch._C._dispatch_keys(value)
        keys = (keys & _BELOW).remove(_Key.PythonDispatcher)
        backend = backends.get(key := keys.highestPriorityTypeId())
        if backend is None:
            below = functools.partial(operator()._op_dk, _registered_key(operator(), key))
            stock = below if overrides else functools.partial(_call_again, operator())
            backend = backends[key] = Backend(_taking_numbers(operator(), stock, keys), device_type(keys))
        return router(backend, args, kwargs)

    if _PASSES_KEYS:
        register(name, with_keys, dispatch_key, with_keyset=True)
    else:
        register(name, without_keys, dispatch_key)


def register(operator: Any, kernel: Kernel, dispatch_key: str, **options: bool) -> None:
    name: str = operator if isinstance(operator, str) else operator.name()
    namespace, _, name = name.rpartition("::")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        # Not `Library.impl`, which refuses to cover a kernel of its own.
        _library(namespace).m.impl(name, dispatch_key, kernel, *options.values())


def _taking_numbers(operator: Any, stock: Kernel, keys: Any) -> Kernel:
    """Lets stock take a number in a tensor's place. That is how Python is given the 2 of `x * 2`."""
    namespace, _, name = operator._schema.name.partition("::")
    converts = namespace == "aten" and _C._should_allow_numbers_as_tensors(name)
    names = [each.name for each in operator._schema.arguments]
    tensors = [each.name for each in operator._schema.arguments if str(each.type) == "Tensor"]
    places = [(names.index(each), each) for each in tensors]

    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = [
            name
            for place, name in places
            if type(args[place] if place < len(args) else kwargs.get(name)) in _NUMBERS
        ]
        if not numbers:
            return stock(*args, **kwargs)
        given = dict(zip(names, args, strict=False), **kwargs)
        if not converts:
            others = [given[each] for each in tensors if isinstance(given[each], Tensor)]
            return stock(**given | {each: _as_tensor(given[each], others, name) for each in numbers})
        if keys.has(_Key.BackendSelect) or keys.has(_Key.Python):
            return _call_again(operator, **given)
        with torch._C.DisableTorchFunction():
            return operator._op_dk(_registered_key(operator, keys.highestPriorityTypeId()), **given)

    return call


def _as_tensor(number: complex, others: list[Tensor], operator: str) -> Tensor:
    """Gives a tensor that leads to the same dtype and value as the number, beside the other operands."""
    with torch._C.DisableTorchFunction():
        whole = torch.tensor(number, dtype=_NUMBERS[type(number)], device="cpu")
        if others and all(torch.result_type(it, whole) == torch.result_type(it, number) for it in others):
            return whole
        dtype = torch.result_type(others[-1] if others else number, number)
        if operator.startswith(_TO_FLOATS) and not (dtype.is_floating_point or dtype.is_complex):
            return whole
        return whole.to(dtype)


def _call_again(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the operator from the top, past the layers that this call has already been through."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_ABOVE_PYTHON):
        return operator._op(*args, **kwargs)


@functools.cache
def _registered_key(operator: Any, backend_key: Any) -> Any:
    """Finds the key that holds the kernel: `_op_dk` does not fall back to a composite one by itself."""
    composites = ("ExplicitAutograd", "ExplicitAutogradNonFunctional", "ImplicitAutograd")
    keys = (backend_key, *(getattr(_Key, f"Composite{kind}") for kind in composites))
    return next((key for key in keys if operator.has_kernel_for_dispatch_key(key)), backend_key)


@functools.cache
def _library(namespace: str) -> Any:
    library = torch.library.Library(namespace, "IMPL")
    # Destroying a library beside computing threads crashes, so it must outlive even `atexit`.
    for finalizer, registered in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if registered.weakref() is library:
            finalizer.detach()
    return library
