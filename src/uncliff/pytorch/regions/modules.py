"""Hooks the `forward` of chosen classes of module. Other classes are not touched, and cost nothing.

No instance is changed, so its `state_dict`, its own hooks, its copies and its pickles are stock's.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from uncliff.errors import raise_if_interruption, tolerate
from uncliff.model.plan import Region
from uncliff.pytorch.hooks.dynamo import is_compiling, never_compiled
from uncliff.pytorch.regions.calls import CallKind, has_inner_hooks, is_watched, kind_of_call
from uncliff.pytorch.regions.python_values import STOCK_FORWARDS
from uncliff.pytorch.regions.runner import Runner
from uncliff.pytorch.regions.strategy import STRATEGIES, Build, Strategy
from uncliff.pytorch.regions.tracing import Forward

# Takes the kind of call, stock's `forward`, the module, and the arguments, and makes the call.
Handler = Callable[[CallKind, Forward, nn.Module, tuple[Any, ...], dict[str, Any]], Any]
# By the qualified name of a class, and then by the digest of a kind of call. An empty digest takes all others.
Handlers = Mapping[str, Mapping[str, Handler]]

OLDEST_PYTORCH = "2.9"
_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo", "torch.jit", "torch.fx")
# Of `torch._C`, what is called where stock can no longer take over, as in a backward pass.
_PRIVATE_FUNCTIONS = operator.attrgetter(
    "_DisableAutocast",
    "_autograd._get_current_graph_task_keep_graph",
    "_autograd._get_sequence_nr",
    "_current_graph_task_id",
    "_dynamo.eval_frame.get_eval_frame_callback",
    "_has_storage",
    "TensorBase._is_zerotensor",
)
# For tracing: a factor on the region's `compile_seconds`, and seconds beyond. A plan meets new sizes and modes.
_TRIAL_ALLOWANCE, _PLAN_ALLOWANCE = (3.0, 10.0), (10.0, 60.0)

_lock = threading.RLock()
_installed: dict[object, Handlers] = {}  # The latest serves.
_serving: Handlers = {}
_hooked: dict[type, tuple[Forward, Forward]] = {}  # Stock's `forward` and ours, by the class that has it.


def is_supported() -> bool:
    return why_unsupported() is None


@functools.cache
def why_unsupported() -> str | None:
    """Says why no module is hooked on this PyTorch. What a trace lacks comes to light as it is made."""
    if torch.__version__ < OLDEST_PYTORCH:
        return f"they need PyTorch {OLDEST_PYTORCH} or later"
    try:
        _PRIVATE_FUNCTIONS(torch._C)
        module = nn.Sequential(nn.Identity())
        is_watched(), has_inner_hooks(module), kind_of_call(module, (), {})
    except Exception as error:
        raise_if_interruption(error)
        line = next(iter(str(error).splitlines()), type(error).__name__)
        return f"PyTorch {torch.__version__} differs from the releases that uncliff knows ({line})"
    return None


def can_hook(module: nn.Module) -> bool:
    """Tells whether this module's calls reach its class's `forward`, which is plain Python."""
    kind = type(module)
    plain = isinstance(inspect.getattr_static(kind, "forward"), types.FunctionType)
    return plain and "forward" not in vars(module) and not kind.__module__.startswith(_WRAPPERS)


def handle_calls(handlers: Handlers, undo: contextlib.ExitStack) -> None:
    """Sends the calls of these classes to their handlers, and those of classes that are yet to be defined."""
    key = object()

    def end() -> None:
        with _lock:
            _installed.pop(key, None)
            _refresh()

    with _lock:
        _installed[key] = handlers if is_supported() else {}
        undo.callback(end)
        _refresh()


def handle_regions(handlers: Mapping[Region, Handler], undo: contextlib.ExitStack) -> None:
    """Sends each region's kind of call to its handler."""
    by_target: dict[str, dict[str, Handler]] = {}
    for region, handler in handlers.items():
        by_target.setdefault(region.target, {})[region.call] = handler
    handle_calls(by_target, undo)


def apply_module_regions(
    regions: list[Region],
    undo: contextlib.ExitStack,
    on_traced: Callable[[float], None] = lambda seconds: None,
) -> None:
    handle_regions({each: runner_for(each, on_traced) for each in regions}, undo)


def runner_for(region: Region, on_traced: Callable[[float], None], *, on_trial: bool = False) -> Runner:
    """Makes a region's runner. One on trial gives up sooner, so that its parts can be tried in time."""
    factor, least = _TRIAL_ALLOWANCE if on_trial else _PLAN_ALLOWANCE
    return Runner(
        STRATEGIES[region.strategy],
        dynamic=region.dynamic,
        axes=region.axes,
        checks=not on_trial,  # A trial makes its own checks.
        most_seconds=factor * region.compile_seconds + least,
        on_traced=on_traced,
    )


@contextlib.contextmanager
def running(kind: type[nn.Module], strategy: Strategy | Build, dynamic: bool = False) -> Iterator[Runner]:
    """Runs every module of this class under a strategy, and raises where a plan would fall back to stock."""

    class Strict(Runner):
        def note_failure(self, error: BaseException) -> None:
            raise error

    runner = Strict(
        strategy if isinstance(strategy, Strategy) else Strategy("trial", strategy), dynamic=dynamic
    )
    with contextlib.ExitStack() as undo:
        handle_calls({kind.__qualname__: {"": runner}}, undo)
        yield runner


def _refresh() -> None:
    global _serving
    _serving = next(reversed(_installed.values()), {})
    if any(_installed.values()):
        nn.Module.__init_subclass__ = classmethod(_on_new_class)  # type: ignore[assignment,method-assign]
        waiting = [nn.Module]
        while waiting:
            _hook_if_named(kind := waiting.pop())
            waiting += type.__subclasses__(kind)
        return
    if getattr(vars(nn.Module).get("__init_subclass__"), "__func__", None) is _on_new_class:
        del nn.Module.__init_subclass__
    while _hooked:
        owner, (stock, ours) = _hooked.popitem()
        if vars(owner).get("forward") is ours:  # Otherwise the script has wrapped it, and it passes calls on.
            owner.forward = stock  # type: ignore[attr-defined]


def _on_new_class(kind: type[nn.Module], /, **options: Any) -> None:
    super(nn.Module, kind).__init_subclass__(**options)
    with _lock, tolerate(Exception):
        _hook_if_named(kind)


def _hook_if_named(kind: type[nn.Module]) -> None:
    if any(kind.__qualname__ in each for each in _installed.values()):
        owner = _owner_of_forward(kind)
        stock = vars(owner)["forward"]
        if owner not in _hooked and owner is not nn.Module and isinstance(stock, types.FunctionType):
            _hooked[owner] = stock, _hook_for(owner, stock)
            owner.forward = _hooked[owner][1]  # type: ignore[attr-defined]


def _owner_of_forward(kind: type) -> type:
    return kind if "forward" in vars(kind) else next(each for each in kind.__mro__ if "forward" in vars(each))


def _hook_for(owner: type, stock: types.FunctionType) -> Forward:
    # TorchScript compiles stock's source with this function's variables, so they must hide none of its globals.
    stock_, route_, is_compiling_ = stock, _CallRouter(owner, stock), is_compiling
    compiler_ = _CompilerInUse(torch._C._dynamo.eval_frame.get_eval_frame_callback)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling_() or compiler_():
            return stock_(module, *args, **kwargs)
        return route_(module, args, kwargs)

    hook = types.FunctionType(
        never_compiled(forward).__code__, stock.__globals__, closure=forward.__closure__
    )
    functools.update_wrapper(hook, stock).__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    STOCK_FORWARDS[hook] = stock
    return hook


class _CompilerInUse(functools.partial[Any]):
    def __reduce__(self) -> Any:
        """Makes a class that is pickled by value, as cloudpickle does, call stock and need no uncliff."""
        return functools.partial, (bool, True)


class _CallRouter:
    def __init__(self, owner: type, stock: Forward) -> None:
        self._owner, self._stock = owner, stock

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handlers = _serving.get(type(module).__qualname__)
        # A call that comes through `super()` is only a part of the module's own.
        if handlers and _owner_of_forward(type(module)) is self._owner and not is_watched():
            kind = kind_of_call(module, args, kwargs)
            if handler := handlers.get(kind.digest) or handlers.get(""):
                return handler(kind, self._stock, module, args, kwargs)
        return self._stock(module, *args, **kwargs)

    def __reduce__(self) -> Any:
        return object, ()
