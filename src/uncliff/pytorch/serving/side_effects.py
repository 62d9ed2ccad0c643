"""Lets a model be called again without a trace in the server, or stops the call before it leaves one."""

from __future__ import annotations

import contextlib
import copy
import dis
import enum
import sys
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from uncliff.inprocess.user_code import is_users, line_of
from uncliff.pytorch.hooks.schema import arguments_by_name

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}
_OUTWARD_MODULES = {"io", "_io", "posix", "nt", "_socket", "_ssl", "_random", "sqlite3", "_posixsubprocess"}
_HARMLESS_FUNCTIONS = {"getpid", "fspath", "stat", "lstat", "getcwd", "listdir", "_path_normpath"}
_CHANGING_FUNCTIONS = {"print", "manual_seed", "seed", "set_state", "set_num_threads", "start_new_thread"}
# Those of NumPy are compiled in a way that a profiler does not see.
_CHANGING_NAMES = {"random", "seed", "numpy", "setattr", "globals"}
_MUTATING_METHODS = {"append", "extend", "insert", "pop", "add", "update", "setdefault", "clear", "remove"}


class SideEffect(BaseException):
    """Says what the call was about to do. The model's own handlers must not catch it."""


def stand_in(model: Module) -> tuple[Module, list[Tensor]]:
    """Copies a model's Python objects, so that a call changes none of the server's. Gives the tensors they share."""
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise SideEffect("its model is TorchScript, whose state cannot be set apart")
    attributes = tree_flatten([list(vars(each).values()) for each in model.modules()])[0]
    shared = [each for each in attributes if isinstance(each, Tensor)]
    return copy.deepcopy(model, {id(each): each for each in shared}), shared


@contextlib.contextmanager
def no_side_effects(shared: list[Tensor]) -> Iterator[None]:
    """Raises SideEffect in this thread ahead of random numbers, output, and writes to shared tensors or variables."""
    inspected: set[CodeType] = set()

    def inspect(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            _check_builtin(called)
        elif event == "call" and frame.f_code not in inspected:
            inspected.add(frame.f_code)
            if is_users(frame.f_code.co_filename):
                _check_users_code(frame)

    with _TensorGuard(shared):
        torch.empty(0)  # A mode's first call may import modules.
        sys.setprofile(inspect)
        try:
            yield
        finally:
            sys.setprofile(None)


def _check_builtin(function: Any) -> None:
    name, owner = function.__name__, getattr(function, "__self__", None)
    modules = {function.__module__, *(each.__module__ for each in type(owner).__mro__)}
    if name in _CHANGING_FUNCTIONS or (modules & _OUTWARD_MODULES and name not in _HARMLESS_FUNCTIONS):
        raise SideEffect(f"its model calls {name}()")


def _check_users_code(frame: FrameType) -> None:
    """Passes a function that can reach nothing changeable but through its arguments, which are copies."""
    code, names = frame.f_code, set(frame.f_code.co_names)
    instructions = list(dis.get_instructions(code))
    is_constructor = code.co_name in ("__init__", "__post_init__")
    stores = _STORES - {"STORE_ATTR"} if is_constructor else _STORES
    if names & _CHANGING_NAMES or any(each.opname in stores for each in instructions):
        raise SideEffect(f"its model may keep state or draw random numbers at {line_of(frame)}")
    outer = [frame.f_globals.get(each.argval) for each in instructions if each.opname == "LOAD_GLOBAL"]
    # A comprehension's variables are those of a function that has already been checked.
    is_inline = code.co_name.endswith(("comp>", "genexpr>"))
    outer += [frame.f_locals.get(name) for name in code.co_freevars if not is_inline]
    if code.co_argcount and isinstance(first := frame.f_locals.get(code.co_varnames[0]), Module):
        outer.append(type(first))
    writes = names & _MUTATING_METHODS or any(each.opname.endswith("E_SUBSCR") for each in instructions)
    if not all(_is_unchanging(each, names, bool(writes)) for each in outer):
        raise SideEffect(f"its model uses a variable that it may change at {line_of(frame)}")


def _is_unchanging(value: object, names: set[str], writes: bool, depth: int = 2) -> bool:
    """Tells whether code that uses these names can only read the value. `writes` says that it fills containers."""
    if isinstance(value, (*CONSTANTS, FunctionType, BuiltinFunctionType)):
        return True
    if isinstance(value, tuple | frozenset):
        return all(_is_unchanging(each, names, writes, depth) for each in value)
    if isinstance(value, list | dict | set):
        items = value.values() if isinstance(value, dict) else value
        return not writes and all(isinstance(each, CONSTANTS) for each in items)
    if isinstance(value, type | ModuleType):
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        if not is_users(getattr(module, "__file__", None) or torch.__file__):
            return True
    elif type(value).__name__ not in ("Namespace", "SimpleNamespace"):
        return isinstance(value, property | staticmethod | classmethod)
    named = (each for name, each in vars(value).items() if name in names)
    return depth > 0 and all(_is_unchanging(each, names, writes, depth - 1) for each in named)


class _TensorGuard(TorchDispatchMode):
    def __init__(self, shared: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = set(map(_storage_of, shared)) - {None}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if draws_random(func, args, kwargs or {}):
            raise SideEffect(f"its model draws random numbers ({func})")
        if any(_storage_of(each) in self._storages for each in written_by(func, args, kwargs or {})):
            raise SideEffect(f"its model writes to its own tensors ({func})")
        return func(*args, **(kwargs or {}))


def draws_random(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = arguments_by_name(operator, args, kwargs)
    drops = next((given[name] for name in ("dropout_p", "dropout") if name in given), True)
    return _trains(given) is not False and bool(drops)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = operator._schema
    if not schema.is_mutable and "norm" not in schema.name:
        return []
    given = arguments_by_name(operator, args, kwargs)
    written = [
        given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    if _trains(given) and "no_training" not in schema.name:  # Normalisation does not declare these.
        written.append(given.get("running_mean"))
    return [each for each in tree_flatten(written)[0] if isinstance(each, Tensor)]


def _trains(given: dict[str, Any]) -> Any:
    return next((given[name] for name in ("train", "training", "use_input_stats") if name in given), True)


def _storage_of(value: object) -> int | None:
    has_storage = isinstance(value, Tensor) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if has_storage and isinstance(value, Tensor) else None
