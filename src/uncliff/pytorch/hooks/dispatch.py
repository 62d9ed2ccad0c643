"""Routes each call of a hooked operator to the kernel that the policy picks for its problem."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import (
    INPUT_GRADIENT,
    MATRIX_PRODUCTS,
    WEIGHT_GRADIENT,
    Option,
    Problem,
)
from uncliff.pytorch.hooks import composites, router
from uncliff.pytorch.hooks.dynamo import hidden
from uncliff.pytorch.hooks.overriding import Backend, end_override, override, register
from uncliff.pytorch.hooks.routable import (
    HEAVY_NAMES,
    HEAVY_OPERATORS,
    general_route_key,
    heavy_route_key,
    is_known,
    is_routable,
    is_routed,
)
from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.hooks.schema import Schema, aten_name, on_new_operator, schema_of
from uncliff.pytorch.hooks.size_lines import Place, SizeLines
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.whole_calls import convolution_gradients, joined_route, unless_overlapping
from uncliff.pytorch.kernels.cpu.launch import Allocation, record
from uncliff.pytorch.tensors import Kernel, as_tuple, describe
from uncliff.system.threads import is_only_script_thread

_PRODUCTS_INTO = {f"{each}.out" for each in MATRIX_PRODUCTS}
_MAX_ROUTES = 4096  # Of one operator. Shapes may never repeat, and each kernel may keep tables.
_CALLS_BEFORE_RECORDING = 3  # A recording costs several calls' routing, and many shapes never come again.
_CALLS_WORTH_A_BUILD = 20_000  # Through Python's hook of one operator.
_is_tracing = torch._C._is_tracing  # torch.jit.trace must record stock, and makes sizes tensors.
_is_deterministic = torch._C._get_deterministic_algorithms


class Policy(Protocol):
    """Decides calls. It may also have `decision_along`, which `size_lines` describes.

    One whose choices change between runs sets `is_repeatable` to False. Deterministic mode then runs on stock.
    """

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        """Chooses a problem's kernel, once for each. None leaves it to stock; `stock()` gives stock's kernel."""


class _Thread(threading.local):
    inside_kernel = False
    asks_again = False


_thread = _Thread()
_policy: Policy | None = None
_paused_policy: Policy | None = None
_overrides: dict[str, _Override | _CompositeOverride] = {}
_awaited: set[str] = set()
_is_repeatable = True
_may_build = False
_served_thread = router.EVERY_THREAD
_registering = threading.RLock()


def set_policy(policy: Policy | None, operators: Iterable[str] = ()) -> None:
    """Routes these operators by the policy. No other operator is touched."""
    global _policy
    with _registering:
        _use_native_router()
        hook_operators(operators)
        _policy = policy
        forget_routes()
        _tell_router()


@contextlib.contextmanager
def only_this_thread() -> Iterator[None]:
    """Leaves every other thread on stock."""
    global _served_thread
    _served_thread = threading.get_ident()
    _tell_router()
    try:
        yield
    finally:
        _served_thread = router.EVERY_THREAD
        _tell_router()


def _tell_router() -> None:
    global _is_repeatable
    _is_repeatable = getattr(_policy, "is_repeatable", True)
    router.serve(0 if _policy is None else _served_thread, in_deterministic_mode=_is_repeatable)


def _is_bypassed() -> bool:
    is_served = _served_thread == router.EVERY_THREAD or _served_thread == threading.get_ident()
    if _policy is None or not is_served or _thread.inside_kernel or _is_tracing():
        return True
    return not _is_repeatable and _is_deterministic()


def ask_again() -> None:
    """Makes the policy be asked again about the call whose kernel this thread is in."""
    _thread.asks_again = True


def _takes_question() -> bool:
    asks, _thread.asks_again = _thread.asks_again, False
    return asks


def allow_build() -> None:
    """Lets this process build the native router in the background, once Python has routed many calls."""
    global _may_build
    _may_build = True


def _use_native_router() -> bool:
    """Puts the native router, if it has been built, in front of every hook."""
    with _registering:
        if loaded := router.load():
            for each in _overrides.values():
                if isinstance(each, _Override) and not each.tables:
                    each.hook()
            _tell_router()
    return loaded


def consider_build() -> None:
    """Starts to build the native router if that is allowed, and uses it once it is there."""
    global _may_build
    if _may_build and not router.build_in_background():
        _may_build = False
        if is_only_script_thread():  # Covering a hook could crash a thread that is just entering it.
            _use_native_router()


def hook_operators(operators: Iterable[str]) -> None:
    """Lets policies see these operators from now on. One of a library is hooked once that is loaded."""
    with _registering:
        for operator in operators:
            if (name := aten_name(operator)) in _overrides or not is_known(operator):
                continue
            if name in COMPOSITE_OPERATORS:
                _overrides[name] = _CompositeOverride(name)
            elif is_routable(operator):
                _overrides[name] = _Override(operator)
            elif "::" in name:
                if not _awaited:
                    on_new_operator(_hook_if_awaited)
                _awaited.add(name)
        _tell_router()  # A hook may just have loaded it.


def unhook_operator(operator: str) -> None:
    """Takes a hook away, unless it is a composite operator's. No other thread may be calling the operator."""
    with _registering:
        if isinstance(found := _overrides.get(aten_name(operator)), _Override):
            del _overrides[aten_name(operator)]
            found.end()


def take_call_count(operator: str) -> int:
    """Returns how many calls have passed through the operator's hook in Python since this was last asked."""
    if (found := _overrides.get(aten_name(operator))) is None:
        return 0
    calls, found.calls = found.calls, 0
    return calls


def _hook_if_awaited(name: str) -> None:
    hook_operators([each for each in list(_awaited) if each.partition(".")[0] == name])


def pause(paused: bool) -> None:
    """Sends every call straight to stock, and keeps the routes for afterwards."""
    global _policy, _paused_policy
    if paused:
        _policy, _paused_policy = None, _policy
    elif _paused_policy is not None:
        _policy, _paused_policy = _paused_policy, None
    _tell_router()


def forget_routes() -> None:
    """Makes the policy be asked again."""
    for each in list(_overrides.values()):
        each.forget()


def reaches_policy(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Says whether this call belongs to a heavy operator that the policy serves, or to a policy's kernel."""
    if _thread.inside_kernel or schema.name in _PRODUCTS_INTO:
        return True
    if schema.name not in HEAVY_NAMES or aten_name(schema.name) not in _overrides:
        return False
    with torch._C.DisableTorchFunction():
        return is_routed(schema, args, kwargs)


def _inside_kernel(kernel: Kernel, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a policy's kernel, whose own operators are stock ones."""
    _thread.inside_kernel = True
    try:
        router.skip_in_this_thread(True)
        return kernel(*args, **kwargs)
    finally:
        _thread.inside_kernel = False
        router.skip_in_this_thread(False)


def _fits(out: Tensor, left: Tensor, right: Tensor) -> bool:
    same_kind = out.dtype == left.dtype and out.device == left.device
    return same_kind and out.shape == (*left.shape[:-1], *right.shape[-1:])


class _Override:
    """Hooks one operator. A route's kernels take the operator's own arguments."""

    def __init__(self, operator: str) -> None:
        self._schema = schema_of(operator)
        self.name = self._schema.name
        self.routes: dict[tuple[Any, ...], Route | None] = {}
        self._lines = SizeLines()
        self.calls = 0
        self._key = heavy_route_key if operator in HEAVY_OPERATORS else general_route_key
        self._hooks = {self._schema.operator: self._route}
        if operator in MATRIX_PRODUCTS:  # Compiled code calls these.
            self._hooks[schema_of(f"{operator}.out").operator] = self._route_into
        self.tables: list[router.Table] = []  # For each hook, if the native router is in front of it.
        self.hook()

    def hook(self) -> None:
        native = router.load()
        for operator, hook in self._hooks.items():
            override(operator, hook, router.HOOK_KEY_NAME if native else "BackendSelect")
        self.tables = [router.Table(operator) for operator in self._hooks if native]

    def forget(self) -> None:
        self.routes, self._lines = {}, SizeLines()
        for table in self.tables:
            table.forget()

    def end(self) -> None:
        self.forget()
        for operator in self._hooks:
            end_override(operator)

    def _route(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock, device_type = backend
        self.calls += 1
        if not self.calls % _CALLS_WORTH_A_BUILD:
            consider_build()
        if device_type is None or _is_bypassed():
            return stock(*args, **kwargs)
        key, place = self._key(args, kwargs), None
        try:
            route = self.routes[key]
        except KeyError:
            route, place = self._resolve(key, stock, args, kwargs)
        if route is None or route.is_stock:
            self._leave_to_stock(route)
            if place:
                place.add(self.tables[0], route, ())
            return stock(*args, **kwargs)
        route.count()
        result = _inside_kernel(route.kernel, args, kwargs)
        if _thread.asks_again and _takes_question():
            self.routes.pop(key, None)
        elif self.tables and route.bare and (place or route.calls % _CALLS_BEFORE_RECORDING == 0):
            self._record(route, args, kwargs, result, place=place)
        return result

    def _route_into(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        if backend.device_type is None or _is_bypassed():
            return backend.stock(*args, **kwargs)
        options = dict(kwargs)
        out = options.pop("out")
        key = heavy_route_key(args, options)
        route = self.routes[key] if key in self.routes else self._resolve(key, None, args, options)[0]
        if route is None or route.is_stock or not _fits(out, *args[-2:]):
            self._leave_to_stock(route if route and route.is_stock else None, into=True)
            return backend.stock(*args, **kwargs)
        route.count()
        result = _inside_kernel(route.kernel, args, options)
        if _thread.asks_again and _takes_question():
            self.routes.pop(key, None)
        elif self.tables and route.bare and route.calls % _CALLS_BEFORE_RECORDING == 0:
            self._record(route, args, options, result, out=out)
        return out.copy_(result)

    def _leave_to_stock(self, route: Route | None, *, into: bool = False) -> None:
        if route:
            route.count()
        if self.tables:
            self.tables[into].remember(route)

    def _record(
        self,
        route: Route,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        *,
        out: Tensor | None = None,
        place: Place | None = None,
    ) -> None:
        """Hands the route to the native router, if its bare kernel makes results just like this one."""
        bare, count = route.bare, len(self._schema.operator._schema.arguments) + (out is not None)
        if bare is None:  # Another thread has just failed to record it.
            return
        padded = (*args, *[None] * (count - len(args)))  # Defaults and keywords have their places too.
        recording = _inside_kernel(record, (lambda *given: bare(*given[: len(args)], **kwargs), padded), {})
        with torch._C.DisableTorchFunction():
            expected = [None if each is None else Allocation.of(each) for each in as_tuple(result)]
            fills_out = out is not None and [Allocation.of(out)] == expected
        recording = recording and recording.giving(expected)
        launches = recording and (
            router.encoded(recording, count - 1) if fills_out else router.encoded(recording)
        )
        if not recording or not launches:
            route.bare = None
        elif out is None or fills_out:
            self.tables[fills_out].remember(route, launches)
        if place:
            place.add(self.tables[0], route, launches if recording and recording.suits_other_sizes else None)

    def _resolve(
        self, key: tuple[Any, ...], stock: Kernel | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Route | None, Place | None]:
        """Asks the policy. Also gives the call's place among the sizes of its layer, if those keep changing."""
        routes, lines, policy, problems = self.routes, self._lines, _policy, list[Problem]()
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        routed = policy is not None and is_routed(self._schema, args, kwargs)
        routes[key] = route = (
            self._plan_call(policy, stock, args, kwargs, problems) if policy and routed else None
        )
        decision_along = getattr(policy, "decision_along", None)
        may_leave_python = self.tables and stock and (route is None or route.is_stock or route.bare)
        if not (problems and decision_along and may_leave_python):
            return route, None
        return route, lines.place_of(problems, decision_along, route)

    def _plan_call(
        self,
        policy: Policy,
        stock: Kernel | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        asked: list[Problem],
    ) -> Route | None:
        schema = self._schema
        tensors, options = schema.operands(args, kwargs), schema.options(args, kwargs)
        assert tensors[0] is not None
        operands, device = tuple(map(describe, tensors)), str(tensors[0].device)

        def kernel_for(operator: str, options: dict[str, Option]) -> Kernel | None:
            asked.append(problem := Problem(operator, device, operands, options))
            return policy.kernel_for(problem, lambda: stock_kernel(problem, stock))

        if self.name == "convolution_backward":
            mask = args[-1]
            del options["bias_sizes"], options["output_mask"]
            kernels = [
                kernel_for(INPUT_GRADIENT, options) if mask[0] else None,
                kernel_for(WEIGHT_GRADIENT, options | {"bias": mask[2]}) if mask[1] else None,
            ]
            assert stock is not None
            route = (
                joined_route(kernels, functools.partial(convolution_gradients, stock))
                if any(kernels)
                else None
            )
            if route and [bool(kernels[0]), bool(kernels[1]), bool(kernels[1] and mask[2])] != mask:
                route.bare = None  # Stock makes the other gradients.
            return route
        kernel = kernel_for(self.name, options)
        if kernel is None:
            return None
        if (written := schema.written(options)) and len(tensors) > 1:
            own = stock_kernel(Problem(self.name, device, operands, options), stock)
            if not (isinstance(kernel, Route) and kernel.is_stock):
                kernel = unless_overlapping(kernel, own, written)
        count = len(tensors)
        leading = len(args) >= count and all(args[place] is tensors[place] for place in range(count))

        def taking_arguments(kernel: Kernel) -> Kernel:
            if leading:
                return lambda *args, **_: kernel(*args[:count])
            return lambda *args, **kwargs: kernel(*schema.operands(args, kwargs))

        return joined_route([kernel], taking_arguments)


class _CompositeOverride:
    """Routes a composite operator. The operators inside a call left to stock are routed one by one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.routes: dict[tuple[Any, ...], Kernel | None] = {}
        self.calls = 0
        composite = composites.composite_named(name)

        @hidden
        def route(*args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            call = None if _is_bypassed() else composite.split(*args, **kwargs)
            if call is None or (kernel := self._kernel(call)) is None:
                return composite.stock(*args, **kwargs)
            results = _inside_kernel(kernel, call[0], {})
            if _takes_question():
                self.routes.pop(heavy_route_key(*call), None)
            return results[0] if composite.single_result else results

        def without_autograd(backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (route if backend.device_type == "cpu" else backend.stock)(*args, **kwargs)

        if composite.stays_composite:
            register(composite.overload, route, "AutogradCPU")
            override(composite.overload, without_autograd)
            return
        for backend in composite.backend_keys:
            # Autograd's key first: with a backend kernel alone, the operator would have no gradient.
            for dispatch_key in (f"Autograd{backend}", backend):
                register(composite.overload, route, dispatch_key)

    def forget(self) -> None:
        self.routes = {}

    def _kernel(self, call: composites.CompositeCall) -> Kernel | None:
        routes, policy, key = self.routes, _policy, heavy_route_key(*call)
        try:
            return routes[key]
        except KeyError:
            if len(routes) >= _MAX_ROUTES:
                routes.clear()
        problem = composites.problem_of(self.name, call)
        kernel = policy.kernel_for(problem, lambda: stock_kernel(problem)) if policy and problem else None
        routes[key] = kernel
        return kernel
