"""Chooses which modules to trace, from the time that their calls spent in light operators and Python.

Tracing costs by the operator. So a small model is traced whole, and of a deep one only its repeated block.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from uncliff.inprocess.events import ModuleCalled, ModuleTime
from uncliff.model.plan import BOTH_PASSES
from uncliff.model.tracing_cost import seconds_to_trace
from uncliff.run.recording.recording import Recording

_FEWEST_OPERATORS = 4  # Of a call.
_LEAST_SHARE, _LEAST_TOTAL_SHARE = 0.015, 0.08  # Of the step, in light operators and Python.
_LEAST_SECONDS = 0.003  # The same, in a script that ends. It would need thousands of steps to repay a trace.
_WORTH_SECONDS = 150.0  # Of tracing, for a step that is all light. About half of such time is saved.


@dataclass
class ModuleCalls:
    """One kind of call of a module within another's. Calls and seconds are of each step."""

    called: ModuleCalled
    calls: float
    seconds: float
    light_seconds: float
    operators: float  # Of each call.
    varies: bool
    classes: int
    inner: list[ModuleCalls] = field(default_factory=list)
    axes: tuple[str, ...] = ()

    @property
    def tracing_seconds(self) -> float:
        return self.classes * seconds_to_trace(self.operators, trains=self.called.trains, dynamic=self.varies)


@dataclass
class Choice:
    module: ModuleCalls
    fallbacks: list[Choice]  # Its parts, in case it cannot be traced whole.

    def with_fallbacks(self) -> Iterator[ModuleCalls]:
        yield self.module
        for each in self.fallbacks:
            yield from each.with_fallbacks()


def module_calls(recording: Recording) -> list[ModuleCalls]:
    """Returns the outermost calls of the steady steps, each with those within it."""
    if len(recording.steps) < 2 or recording.marks[-1].totals.compiled_graphs:
        return []  # A lone step cannot repay a trace, and a script that compiles has made its own choice.
    steps = [step for step in recording.steady_steps if step.observed]
    times: dict[int, list[ModuleTime]] = {}
    for index, time in (item for step in steps for mark in step.marks for item in mark.modules.items()):
        times.setdefault(index, []).append(time)
    nodes: dict[int, ModuleCalls] = {}
    outermost: list[ModuleCalls] = []
    for called in recording.events(ModuleCalled):
        if own := times.get(called.index):
            calls = sum(each.calls for each in own)
            scale = (BOTH_PASSES if called.trains else 1) / len(steps)
            seconds = scale * sum(each.seconds for each in own)
            light = seconds - scale * sum(each.heavy_seconds for each in own)
            operators = sum(each.operators for each in own) / calls
            nodes[called.index] = node = ModuleCalls(
                called, calls / len(steps), seconds, light, operators, own[-1].varies, own[-1].classes
            )
            node.axes = own[-1].axes
            (nodes[called.caller].inner if called.caller in nodes else outermost).append(node)
    is_brief = not recording.stopped and sum(each.light_seconds for each in outermost) < _LEAST_SECONDS
    return [] if is_brief else outermost


def choose_regions(outermost: list[ModuleCalls], step_seconds: float, most_seconds: float) -> list[Choice]:
    """Picks the calls that repay their tracing best, within `most_seconds` of it."""
    worth = _WORTH_SECONDS
    while True:
        chosen = _best(outermost, step_seconds, worth)[1]
        if tracing_seconds(chosen) <= most_seconds:
            is_enough = sum(each.module.light_seconds for each in chosen) >= _LEAST_TOTAL_SHARE * step_seconds
            return chosen if is_enough else []
        worth *= 0.8


def tracing_seconds(chosen: list[Choice]) -> float:
    return sum({each.module.called.call: each.module.tracing_seconds for each in chosen}.values())


def _best(modules: list[ModuleCalls], step_seconds: float, worth: float) -> tuple[float, list[Choice]]:
    total, chosen = 0.0, list[Choice]()
    for module in modules:
        of_parts, parts = _best(module.inner, step_seconds, worth)
        share = module.light_seconds / max(step_seconds, 1e-9)
        whole = worth * share - module.tracing_seconds
        if whole > of_parts and share >= _LEAST_SHARE and module.operators >= _FEWEST_OPERATORS:
            total, chosen = total + whole, [*chosen, Choice(module, parts)]
        else:
            total, chosen = total + of_parts, [*chosen, *parts]
    return total, chosen
