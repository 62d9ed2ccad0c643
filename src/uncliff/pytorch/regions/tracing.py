"""Traces one call of a module with Dynamo, into guards and a function that stands in for the call.

Dynamo is used as a library. No frame is intercepted and nothing enters its caches, so the script's own
`torch.compile` is not disturbed, and a call that cannot be traced whole has had no effect.
"""

from __future__ import annotations

import builtins
import contextlib
import copy
import inspect
import itertools
import logging
import random
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.fx import GraphModule

from uncliff.errors import raise_if_interruption
from uncliff.pytorch.regions import positions, python_values
from uncliff.pytorch.regions.guards import build_guards
from uncliff.pytorch.regions.loading import load_tracer
from uncliff.pytorch.regions.lowering import decline_nested_tensors, lower
from uncliff.pytorch.regions.reference import Reference, restore, with_stocks_layouts
from uncliff.pytorch.regions.strategy import Declined, Strategy

Forward = Callable[..., Any]
Frame = dict[str, Any]
_DYNAMO_SHARE = 0.5  # Of the time of a trace. AOTAutograd takes the rest.
_numbers = itertools.count()
# Results depend on these, so a release that lacks one gets no trace.
_NEEDED_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `module.half()` changes no dictionary.
    "trace_numpy": False,  # Its random numbers would become PyTorch's.
}
_OTHER_SETTINGS = {
    # A size or an integer becomes symbolic once a later trace finds it changed, on a module too.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "allow_unspec_int_on_nn_module": True,
    "force_nn_module_property_static_shapes": False,
    "specialize_float": True,
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,  # Or Python would check it.
    "record_runtime_overhead": False,
    "suppress_errors": False,
    "reorderable_logging_functions": set(),
}


class GraphFailed(Exception):
    """Says that a region's graph raised, before the call had any effect. Its cause is that error."""


class _Intercepted(Exception):
    """Carries the graph's inputs out of a call that is not to run."""


@dataclass(frozen=True)
class Trace:
    """Stands in for the calls of `forward` that pass its guards."""

    forward: Forward
    passes_guards: Callable[[Frame], bool]
    function: types.FunctionType  # Takes a frame. It runs the graph, and then the Python side effects.
    graph_name: str  # Among the function's globals.
    compiled: Callable[..., Any]
    reference: Reference
    lookups: dict[str, Callable[..., Any]]
    freed: list[str]  # What the guards know by its address, and another object may now have that address.

    def bind(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        """Returns the arguments for `function`, or None if this trace does not hold for the call."""
        frame = _frame(self.forward, module, args, kwargs, self.lookups or None)
        return frame if self.passes_guards(frame) and not self.freed else None

    def graph_inputs(self, frame: Frame) -> tuple[Any, ...]:
        """Returns what `compiled` and `reference` would be given in this call, which does not happen."""

        def intercept(*inputs: Any) -> None:
            raise _Intercepted(*inputs)

        scope = self.function.__globals__ | {self.graph_name: intercept}
        try:
            types.FunctionType(self.function.__code__, scope)(**frame)
        except _Intercepted as intercepted:
            return intercepted.args
        raise AssertionError("the trace did not call its graph")


def _call(forward: Forward, module: nn.Module, args: Any, kwargs: Any, items: Any) -> Any:
    return forward(module, *args, **kwargs)


def _frame(forward: Forward, module: nn.Module, args: Any, kwargs: Any, lookups: Any) -> Frame:
    frame = {"forward": forward, "module": module, "args": args, "kwargs": kwargs, "items": None}
    if lookups is not None:
        frame["items"] = positions.Items(lookups, frame.copy())
    return frame


def _failing_cleanly(compiled: Callable[..., Any], reference: Reference) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        state = reference.random_state() if reference.draws else []
        try:
            if reference.written and reference.writes_to_shared_memory(inputs):
                raise Declined("it writes to tensors that share memory")
            return compiled(*inputs)
        except Exception as error:
            raise_if_interruption(error)
            restore(state)
            raise GraphFailed from error

    return run


def symbolic_sources(dynamic: bool, axes: Sequence[str] | None) -> list[str]:
    """Names for Dynamo what is symbolic from the first trace on. Each further symbol slows the tracing."""
    if not dynamic:
        return []
    if axes is None:
        return [r"L\['(args|kwargs|items)'\]"]
    named = []
    for argument, _, axis in (each.partition(":") for each in axes):
        source = rf"L\['args'\]\[{argument}\]" if argument.isdigit() else rf"L\['kwargs'\]\['{argument}'\]"
        named.append(f"{source}$:{axis}")
    return [*named, r"L\['(args|kwargs)'\]\[[^]]*\][.[]", r"L\['items'\]"]  # With what the arguments hold.


class Tracer:
    """Traces the calls of one kind, and remembers which of their sizes have changed."""

    def __init__(self, strategy: Strategy, symbolic: list[str]) -> None:
        self._strategy, self._symbolic = strategy, symbolic
        self._name = f"region_{next(_numbers)}"  # Dynamo keeps the sizes that it saw by a function's name.
        self._has_traced = False

    def trace(
        self, forward: Forward, module: nn.Module, args: Any, kwargs: Any, most_seconds: float
    ) -> Trace:
        """Traces `forward(module, *args, **kwargs)` without running it. Raises if it is not one graph."""
        with _isolated(self._symbolic, has_symbols=bool(self._symbolic) or self._has_traced):
            from torch._dynamo.output_graph import SubgraphTracer
            from torch._guards import tracing

            start = time.thread_time()
            scope: dict[str, Any] = {"__name__": __name__, "__builtins__": __builtins__}  # Dynamo adds to it.
            code = _call.__code__.replace(co_name=self._name)
            lookups: dict[str, Callable[..., Any]] = {}
            frame = _frame(forward, module, args, kwargs, lookups)
            with (
                positions.looked_up_by_position(lookups),
                _ending_at(start + _DYNAMO_SHARE * most_seconds, SubgraphTracer, "create_node"),
                _own_globals(),
                python_values.read_as_stock_does(),
            ):
                output, graph = _capture(code, scope, frame)
            self._has_traced = True
            if graph is None:
                raise Declined("it calls no operator")
            if any(name.startswith("__gen_rand_values") for name in output.bytecode.co_names):
                raise Declined("it draws from Python's random numbers")
            traced_code = output.tracer_output.output_graph.tracing_context.traced_code
            python_values.decline_reordering(traced_code)
            decline_nested_tensors(graph.module, module)
            with (
                tracing(graph.context),
                _ending_at(start + most_seconds, graph.context.fake_mode, "dispatch"),
            ):
                compiled, reference = lower(graph.module, graph.example_inputs, self._strategy)
            check, freed = build_guards(code, output.tracer_output.output_graph)
        check = python_values.with_same_methods(check, module, traced_code)
        if reference.is_plain:
            compiled = with_stocks_layouts(compiled, reference, graph.example_inputs)
        scope = _with_quick_sizes(scope) | {graph.name: _failing_cleanly(compiled, reference)}
        function = types.FunctionType(output.bytecode, scope)
        made = Trace(forward, check, function, graph.name, compiled, reference, lookups, freed)
        if not (bound := made.bind(module, args, kwargs)):
            raise Declined("its guards fail on the call that was traced")
        # This raises, while stock can take the call, if the function is not as we expect.
        made.graph_inputs(bound)
        return made


class _Graph(NamedTuple):
    name: str  # By which Dynamo's bytecode calls it.
    module: GraphModule
    example_inputs: Sequence[Any]
    context: Any  # For AOTAutograd.


def _capture(code: types.CodeType, scope: dict[str, Any], frame: Frame) -> tuple[Any, _Graph | None]:
    """Runs Dynamo on one frame, through `compile_frame`, which changes less between releases than its callers."""
    from torch._dynamo import convert_frame
    from torch._guards import CompileContext, TracingContext, compile_context

    graphs: list[_Graph] = []

    def keep(graph: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
        context = TracingContext(TracingContext.get().fake_mode)
        context.tensor_to_context = TracingContext.get().tensor_to_context
        graphs.append(_Graph(graph.meta["backend_id"], graph, example_inputs, context))
        return graph

    capture: Any = convert_frame.preserve_global_state(convert_frame.compile_frame)
    with compile_context(CompileContext(convert_frame.get_compile_id({}))):
        output = capture(
            code, scope, frame, vars(builtins), (), compiler_fn=keep, one_graph=True, restart_reasons=set()
        )
    return output, graphs.pop() if graphs else None


def _ending_at(deadline: float, owner: object, step: str) -> contextlib.AbstractContextManager[object]:
    """Ends this thread's trace at its first call of `step` once its processor time has passed the deadline."""
    thread, stock = threading.get_ident(), getattr(owner, step)

    def checked(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and time.thread_time() > deadline:
            raise Declined("tracing it takes too long")
        return stock(*args, **kwargs)

    return mock.patch.object(owner, step, checked)


@contextlib.contextmanager
def _own_globals() -> Iterator[None]:
    """Declines code that was loaded past `sys.modules`.

    Dynamo finds a function's globals by importing their `__name__`. It would run the file again, and read that copy.
    """
    from torch._dynamo import symbolic_convert

    thread, translator = threading.get_ident(), symbolic_convert.InliningInstructionTranslator
    stock = translator.get_globals_source_and_value

    def checked(reader: Any, variable: str) -> Any:
        name = reader.f_globals.get("__name__")
        if threading.get_ident() == thread and name and not name.startswith("namedtuple_"):
            found = name in sys.modules and symbolic_convert._import_module(name)
            # A module of another type stands in for the one that it has replaced.
            if not found or (type(found) is types.ModuleType and vars(found) is not reader.f_globals):
                raise Declined(f"its code is not that of the imported module {name}")
        return stock(reader, variable)

    with mock.patch.object(translator, "get_globals_source_and_value", checked):
        yield


def _with_quick_sizes(scope: dict[str, Any]) -> dict[str, Any]:
    """Spares each symbolic size two wrappers, which hide it from a Dynamo that is not running."""
    utils = torch._dynamo.utils
    quick = types.SimpleNamespace(
        **vars(utils) | {"call_size": torch.Tensor.size, "call_stride": torch.Tensor.stride}
    )
    return {name: quick if value is utils else value for name, value in scope.items()}


@contextlib.contextmanager
def _isolated(symbolic: list[str], *, has_symbols: bool) -> Iterator[None]:
    """Sets the compiler up for a region, silently, and puts back what the script could see of it."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(random.setstate, random.getstate())
        if threading.active_count() > 1:  # To put PyTorch's state back would make another thread draw twice.
            ignoring = _only_for_other_threads(torch.random.set_rng_state)
            undo.enter_context(mock.patch.object(torch.random, "set_rng_state", ignoring))
        load_tracer()
        from torch._dynamo import config, convert_frame, utils
        from torch._dynamo.variables.builder import is_dynamic_source
        from torch.fx.experimental import _config as shapes_config

        undo.enter_context(convert_frame.compile_lock)
        # PyTorch 2.9 would guard the modes that were on when the script last compiled.
        undo.enter_context(mock.patch.object(convert_frame, "initial_global_state", None))
        undo.enter_context(_without_logs())
        undo.callback(utils.counters.update, copy.deepcopy(utils.counters))
        undo.callback(utils.counters.clear)
        settings = {name: value for name, value in _OTHER_SETTINGS.items() if hasattr(config, name)}
        settings |= _NEEDED_SETTINGS
        # With symbols, an entry of that cache costs more to use than to compute.
        undo.enter_context(config.patch(settings | {"fake_tensor_cache_enabled": not has_symbols}))
        undo.enter_context(shapes_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        if "dim" not in inspect.signature(is_dynamic_source).parameters:  # It then takes only whole tensors.
            symbolic = [each.partition(":")[0] for each in symbolic]
        sources = ",".join([positions.INDEX_SOURCES, *symbolic])
        undo.enter_context(torch.compiler.config.patch(dynamic_sources=sources))  # type: ignore[attr-defined]
        undo.enter_context(utils.get_metrics_context())
        undo.enter_context(utils.dynamo_timed("fullgraph_capture"))
        yield


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Drops what PyTorch's compiler logs from this thread."""
    thread = threading.get_ident()
    loggers = [each for name, each in logging.root.manager.loggerDict.items() if name.startswith("torch")]

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with contextlib.ExitStack() as undo:
        # With a handler, this one has each graph printed, though nothing is kept.
        undo.enter_context(mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []))
        for handler in {each for logger in loggers for each in getattr(logger, "handlers", ())}:
            handler.addFilter(is_from_elsewhere)
            undo.callback(handler.removeFilter, is_from_elsewhere)
        yield


def _only_for_other_threads(function: Callable[..., None]) -> Callable[..., None]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: None if threading.get_ident() == thread else function(*args, **kwargs)
