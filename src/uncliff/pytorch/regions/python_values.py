"""Corrects how Dynamo reads some of a script's Python values, and notices a change that its guards miss."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodDescriptorType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from uncliff.pytorch.regions.strategy import Declined

# For each `forward` of uncliff's, the one that it has replaced.
STOCK_FORWARDS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

_NUMBERS = (np.float64, np.int64)  # These compute as Python's numbers do.
_REDUCTIONS = (np.prod, np.sum, np.max, np.min)


def decline_reordering(traced_code: Sequence[CodeType]) -> None:
    """Declines a change of an `OrderedDict`'s order, which Dynamo does not carry out."""
    if any("move_to_end" in code.co_names for code in traced_code):
        raise Declined("it reorders a dictionary")


def with_same_methods(
    passes: Callable[[Any], bool], module: nn.Module, traced_code: Sequence[CodeType]
) -> Callable[[Any], bool]:
    """Adds to a trace's guards that the script has replaced none of the traced methods of a submodule's class."""
    traced = set(map(id, traced_code))
    methods = {
        (kind, name)
        for kind in {type(each) for each in nn.Module.modules(module)}
        for base in kind.__mro__
        if base is not nn.Module  # uncliff itself replaces some of its methods, to time them.
        for name, member in vars(base).items()
        if type(member) is FunctionType and (name == "forward" or id(member.__code__) in traced)
    }
    classes, names = [kind for kind, _ in methods], [name for _, name in methods]
    absent = itertools.repeat(None)
    known = [*map(getattr, classes, names, absent)]
    stocks = [*map(_stock_forward, known)]

    def check(frame: Any) -> bool:
        if (now := [*map(getattr, classes, names, absent)]) != known:
            if [*map(_stock_forward, now)] != stocks:
                return False
            known[:] = now
        return passes(frame)

    return check


def _stock_forward(method: Any) -> Any:
    return STOCK_FORWARDS.get(method, method) if type(method) is FunctionType else method


@contextlib.contextmanager
def read_as_stock_does() -> Iterator[None]:
    """Applies the corrections to this thread's trace."""
    from torch._dynamo.variables import builder, functions, misc

    with (
        _replacing(builder.VariableBuilder, "_wrap", _read_value),
        _replacing(misc.NumpyVariable, "call_function", _call_numpy),
        _replacing(functions.WrapperUserFunctionVariable, "call_function", _call_wrapped),
        _replacing(misc.LoggingLoggerVariable, "call_method", _call_logger),
    ):
        yield


def _replacing(owner: type, name: str, replacement: Callable[..., Any]) -> Any:
    thread, stock = threading.get_ident(), getattr(owner, name)

    def method(*arguments: Any, **options: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(stock, *arguments, **options)
        return stock(*arguments, **options)

    return mock.patch.object(owner, name, method)


def _read_value(stock: Any, builder: Any, value: Any) -> Any:
    """Takes a NumPy number for a constant, and not for an array whose value is unknown."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables import ConstantVariable

    if type(value) in _NUMBERS:
        builder.install_guards(GuardBuilder.EQUALS_MATCH)
        return ConstantVariable.create(value.item(), source=builder.source)
    if isinstance(value, collections.deque) and value.maxlen is not None:  # Dynamo would let it grow.
        raise Declined("it uses a deque with a `maxlen`")
    if type(value) is MethodDescriptorType:  # Such as `Tensor.sin`, which Dynamo does not guard.
        builder.install_guards(GuardBuilder.ID_MATCH)
    return stock(builder, value)


def _call_numpy(stock: Any, function: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Computes a number such as `np.sqrt(width)` once, which fixes the width for the trace."""
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.tensor import SymNodeVariable

    if not kwargs and (isinstance(function.value, np.ufunc) or function.value in _REDUCTIONS):
        with contextlib.suppress(NotImplementedError):  # An argument is no constant.
            given = [
                each.evaluate_expr() if isinstance(each, SymNodeVariable) else each.as_python_constant()
                for each in (argument.realize() for argument in args)
            ]
            if type(result := function.value(*given)) in _NUMBERS:
                return ConstantVariable.create(result.item())
    return stock(function, reader, args, kwargs)


def _call_wrapped(stock: Any, wrapper: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Declines a function that computes tensors under `functools.cache`.

    Dynamo looks past the cache, so each call would draw anew, or miss what was written to the kept tensor.
    """
    before = set(reader.output.graph.nodes) if hasattr(wrapper.wrapper_obj, "cache_info") else None
    result = stock(wrapper, reader, args, kwargs)
    added = () if before is None else set(reader.output.graph.nodes) - before
    if any(isinstance(each.meta.get("example_value"), torch.Tensor) for each in added):
        raise Declined(f"it takes tensors from the cache of {wrapper.wrapper_obj.__name__}")
    return result


def _call_logger(stock: Any, logger: Any, reader: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Makes a call such as Transformers' `logger.warning_once` while tracing, since no later one has an effect."""
    from torch._dynamo.variables import ConstantVariable

    method: Any = getattr(getattr(logger, "value", None), name, None)
    is_cached = hasattr(method, "cache_info") and method.cache_info().maxsize is None
    if not is_cached or kwargs or not all(each.is_python_constant() for each in args):
        return stock(logger, reader, name, args, kwargs)
    return ConstantVariable.create(method(*(each.as_python_constant() for each in args)))
