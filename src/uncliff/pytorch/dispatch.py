"""Overrides ATen operators at the backend's dispatch key, and routes each call by its problem."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from uncliff.model.naming import RECURRENT_OPERATORS
from uncliff.model.problem import INPUT_GRADIENT, MATRIX_PRODUCTS, WEIGHT_GRADIENT, Option, Problem
from uncliff.pytorch.hiding import hidden
from uncliff.pytorch.recurrent import network
from uncliff.pytorch.recurrent.eligibility import may_replace
from uncliff.pytorch.stock import aten_name, stock_kernel, takes_tensor
from uncliff.pytorch.tensors import Kernel, describe

_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS"}
_MAX_ROUTES = 20_000  # Shapes may never repeat, and the table must not grow for ever.
_HAS_GET_KERNEL = hasattr(torch.library, "get_kernel")


class Policy(Protocol):
    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        """Asked once for each problem. None leaves it to stock; `stock()` gives stock's kernel."""


class _Thread(threading.local):
    inside_kernel = False


_thread = _Thread()
_policy: Policy | None = None
_overrides: dict[tuple[str, str], _Override | _RecurrentOverride] = {}
_registering = threading.Lock()


def set_policy(policy: Policy | None, operators: Iterable[tuple[str, str]] = ()) -> None:
    """Routes these (operator, device type) pairs by the policy. No other operator is touched."""
    global _policy
    wanted = {(aten_name(operator), device_type) for operator, device_type in operators}
    with _registering:
        for name, device_type in wanted - _overrides.keys():
            if name in RECURRENT_OPERATORS:
                if device_type == "cpu":
                    _overrides[name, device_type] = _RecurrentOverride(name)
            elif _can_override(name, device_type):
                _overrides[name, device_type] = _Override(name, device_type)
        _policy = policy
        forget_routes()


def forget_routes() -> None:
    """Makes the policy be asked again."""
    for override in _overrides.values():
        override.routes = {}


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    # Destroying a library beside computing threads crashes, so it must outlive even `atexit`.
    for finalizer, registered in list(torch.library.weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if registered.weakref() is library:
            finalizer.detach()
    return library


def _can_override(name: str, device_type: str) -> bool:
    if device_type not in _DISPATCH_KEYS or not hasattr(torch.ops.aten, name):
        return False
    if not _HAS_GET_KERNEL:
        return name in (*MATRIX_PRODUCTS, "convolution", "convolution_backward")
    return bool(
        torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", _DISPATCH_KEYS[device_type])
    )


def _stock_call(operator: Any, dispatch_key: str) -> Kernel:
    """The kernel that is there now, in a form that outlives its replacement."""
    if _HAS_GET_KERNEL:
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))
        return functools.partial(torch.library.get_kernel(operator, dispatch_key).call_boxed, keys)
    if operator.overloadpacket.__name__ not in MATRIX_PRODUCTS:
        return functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    into = operator.overloadpacket.out

    def product(*args: Any, **kwargs: Any) -> Any:
        like = args[0] if args else kwargs["self"]
        return into._op(*args, **kwargs, out=like.new_empty(0))

    return product


def _route_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    key: list[Any] = [args[0].device, *kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            key += (value.shape, value.stride(), value.dtype)
        elif type(value) is list:
            key += value
            key.append(None)
        else:
            key.append(value)
    return tuple(key)


class _Override:
    """One operator on one backend. Once made it stays; only its routes change."""

    def __init__(self, name: str, device_type: str) -> None:
        self.name = name
        self.routes: dict[tuple[Any, ...], Kernel | None] = {}
        packet = getattr(torch.ops.aten, name)
        self._arguments = packet.default._schema.arguments
        dispatch_key = _DISPATCH_KEYS[device_type]
        self._stock = _stock_call(packet.default, dispatch_key)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
            _library().impl(packet.default, self._routing(self._stock), dispatch_key)
            if name in MATRIX_PRODUCTS and _HAS_GET_KERNEL:  # Compiled code calls these.
                _library().impl(
                    packet.out, self._routing_into(_stock_call(packet.out, dispatch_key)), dispatch_key
                )

    def _routing(self, stock: Kernel) -> Kernel:
        @hidden
        def route(*args: Any, **kwargs: Any) -> Any:
            if _policy is None or _thread.inside_kernel:
                return stock(*args, **kwargs)
            key = _route_key(args, kwargs)
            try:
                kernel = self.routes[key]
            except KeyError:
                kernel = self._resolve(key, args, kwargs)
            if kernel is None:
                return stock(*args, **kwargs)
            _thread.inside_kernel = True
            try:
                return kernel(*args, **kwargs)
            finally:
                _thread.inside_kernel = False

        return route

    def _routing_into(self, stock_into: Kernel) -> Kernel:
        route = self._routing(lambda *args, **kwargs: None)

        @hidden
        def route_into(*args: Any, out: Tensor, **kwargs: Any) -> Any:
            fits = out.dtype == args[0].dtype and out.shape == (*args[-2].shape[:-1], *args[-1].shape[-1:])
            result = route(*args, **kwargs) if fits else None
            return stock_into(*args, **kwargs, out=out) if result is None else out.copy_(result)

        return route_into

    def _resolve(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel | None:
        routes, policy = self.routes, _policy
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        tensors = [value for value in args if isinstance(value, Tensor)]
        ordinary = args[0].is_floating_point() and all(
            t.numel() and t.device == args[0].device for t in tensors
        )
        routes[key] = kernel = self._plan_call(policy, args, kwargs) if policy and ordinary else None
        return kernel

    def _plan_call(self, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel | None:
        # The dispatcher leaves out trailing arguments that have their default values.
        given = dict(zip((each.name for each in self._arguments), args, strict=False)) | kwargs
        options: dict[str, Option] = {}
        places: list[tuple[int, str]] = []
        for position, argument in enumerate(self._arguments):
            if takes_tensor(argument):
                places.append((position, argument.name))
            else:
                value = given.get(argument.name, argument.default_value)
                options[argument.name] = tuple(value) if isinstance(value, list) else value
        operands = tuple(describe(given.get(name)) for _, name in places)
        device = str(args[0].device)

        def kernel_for(operator: str, options: dict[str, Option]) -> Kernel | None:
            problem = Problem(operator, device, operands, options)
            return policy.kernel_for(problem, lambda: stock_kernel(problem, self._stock))

        if self.name == "convolution_backward":
            mask = given["output_mask"]
            del options["bias_sizes"], options["output_mask"]
            return self._gradients(
                kernel_for(INPUT_GRADIENT, options) if mask[0] else None,
                kernel_for(WEIGHT_GRADIENT, options | {"bias": mask[2]}) if mask[1] else None,
            )
        kernel = kernel_for(self.name, options)
        if kernel is None:
            return None
        if all(position < len(args) for position, _ in places):
            positions = [position for position, _ in places]
            return lambda *args, **_: kernel(*[args[position] for position in positions])
        return lambda *args, **kwargs: kernel(
            *[args[position] if position < len(args) else kwargs.get(name) for position, name in places]
        )

    def _gradients(self, of_input: Kernel | None, of_weight: Kernel | None) -> Kernel | None:
        """Each gradient by its own kernel, and whatever has none by stock."""
        if of_input is None and of_weight is None:
            return None

        def backward(*args: Any) -> tuple[Tensor | None, ...]:
            mask = args[-1]
            left = [mask[0] and not of_input, mask[1] and not of_weight, mask[2] and not of_weight]
            gradients = list(self._stock(*args[:-1], left)) if any(left) else [None, None, None]
            if of_input:
                gradients[0] = of_input(*args[:3])
            if of_weight:
                gradients[1:] = of_weight(*args[:3])
            return tuple(gradients)

        return backward


class _RecurrentOverride:
    """LSTM or GRU on the CPU. The operators inside a call that is left to stock are routed one by one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.routes: dict[tuple[Any, ...], Kernel | None] = {}

        @hidden
        def route(*args: Any) -> Any:
            kernel = None if _thread.inside_kernel else self._kernel(args)
            if kernel is None:
                return network.call_composite(name, *args)
            _thread.inside_kernel = True
            try:
                return kernel(*network.operands_of(args))
            finally:
                _thread.inside_kernel = False

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Autograd's key first: with a backend kernel alone, the operator would have no gradient.
            for dispatch_key in ("AutogradCPU", "CPU"):
                _library().impl(getattr(torch.ops.aten, name).input, route, dispatch_key)

    def _kernel(self, args: tuple[Any, ...]) -> Kernel | None:
        routes, policy, operands = self.routes, _policy, network.operands_of(args)
        if policy is None or not may_replace(operands):
            return None
        key = (_route_key(operands, {}), args[3:], network.followed_by_autograd(operands))
        try:
            return routes[key]
        except KeyError:
            if len(routes) >= _MAX_ROUTES:
                routes.clear()
        problem = network.problem_of(self.name, args)
        ordinary = network.Network.of(problem) and all(each.numel() for each in operands)
        routes[key] = kernel = policy.kernel_for(problem, lambda: stock_kernel(problem)) if ordinary else None
        return kernel
