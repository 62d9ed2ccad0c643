"""Writes the Python function that allocates a program's tensors and calls its segments and ATen in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from uncliff.pytorch.kernels.cpu.program.segment import Segment
from uncliff.pytorch.kernels.cpu.program.sizes import Size, Varying, formula_of
from uncliff.pytorch.kernels.cpu.program.steps import KernelStep
from uncliff.pytorch.kernels.cpu.program.views import Buffer, View
from uncliff.pytorch.regions.replay.lowering import Call, Lowered, Opaque, Variable, leaves_of, variables_in
from uncliff.pytorch.regions.strategy import Boxed, Declined

Unit = Call | list[KernelStep]

_INFIX = {
    "Add": " + ",
    "Mul": " * ",
    "FloorDiv": " // ",
    "CleanDiv": " // ",
    "Mod": " % ",
    "PythonMod": " % ",
}


def _conformed(
    tensor: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Gives a tensor the strides that were traced. The steps trust addresses blindly."""
    if tensor.shape != sizes or tensor.dtype != dtype:
        raise RuntimeError(
            f"A region was traced for {dtype} {list(sizes)}, and was given {tensor.dtype} {list(tensor.shape)}"
        )
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu").copy_(tensor)


def wrapped(lowered: Lowered, units: Sequence[Unit]) -> Boxed:
    return _Writer(lowered, units).function()


class _Writer:
    def __init__(self, lowered: Lowered, units: Sequence[Unit]) -> None:
        guards: Any = torch._C._dynamo.guards  # These take a third of the time that the public functions do.
        self._scope = {
            "empty": guards._empty_strided_cpu,
            "check": guards.assert_size_stride,
            "conformed": _conformed,
        }
        self._lowered, self._units = lowered, units
        self._lines: list[str] = []
        self._names: dict[Variable, str] = {}
        self._symbols: set[Any] = set()

        uses = [_variables_of(unit) for unit in units] + [dict.fromkeys(variables_in(lowered.outputs))]
        self._last_uses = {variable: place for place, used in enumerate(uses) for variable in used}
        calls = [unit for unit in units if isinstance(unit, Call)]
        # What Python makes has the layout of its `Buffer`. The rest gets that of a view that Python asks for.
        self._given = {*variables_in([lowered.inputs, [each.result for each in calls]]), *lowered.constants}
        seen = [leaves_of(lowered.outputs), *(leaves_of((each.args, each.kwargs)) for each in calls)]
        views = [leaf for leaves in seen for leaf in leaves if isinstance(leaf, View)]
        self._layouts = {
            view.buffer: view
            for view in reversed(views)
            if view.buffer not in self._given and view.offset == 0 and view.extent == view.buffer.whole.extent
        }
        native = [
            variable
            for unit, used in zip(units, uses, strict=False)
            if isinstance(unit, list)
            for variable in used
        ]
        self._read_by_address = {*native, *(view.buffer for view in views if view != view.buffer.whole)}
        self._external = self._given | {view.buffer for view in views}
        self._external.update(
            each for place, used in enumerate(uses) for each in used if self._last_uses[each] > place
        )

    def function(self) -> Boxed:
        self._write_inputs()
        for place, unit in enumerate(self._units):
            if isinstance(unit, Call):
                self._write_call(unit)
            else:
                self._write_segment(unit)
            ended = [
                each for each in _variables_of(unit) if self._last_uses[each] == place and each in self._names
            ]
            if names := [self._names[each] for each in ended if each not in self._lowered.constants]:
                self._lines.append(f"del {', '.join(names)}")
        self._lines.append(f"return {self._text(self._lowered.outputs, as_output=True)}")
        source = "\n    ".join(["def replay(inputs):", *self._lines])
        exec(compile(source, "<uncliff replay>", "exec"), self._scope)
        function: Boxed = self._scope["replay"]
        return function

    def _write_inputs(self) -> None:
        inputs = self._lowered.inputs
        self._names |= {
            variable: self._constant(value) for variable, value in self._lowered.constants.items()
        }
        names = [
            self._target(each) if isinstance(each, View | Opaque) else f"n{i}"
            for i, each in enumerate(inputs)
        ]
        self._lines += [f"[{', '.join(names)}] = inputs", "inputs.clear()"]
        sources: list[tuple[Size, str]] = [
            (each, name) for each, name in zip(inputs, names, strict=True) if isinstance(each, Varying)
        ]
        for each, name in zip(inputs, names, strict=True):
            if isinstance(each, View):
                sources += [(size, f"{name}.size({axis})") for axis, size in enumerate(each.sizes)]
                sources += [(stride, f"{name}.stride({axis})") for axis, stride in enumerate(each.strides)]
        varying = [(size.formula, text) for size, text in sources if isinstance(size, Varying)]
        for formula, text in sorted(varying, key=lambda source: not source[0].is_Symbol):
            self._bind(formula, text)
        self._write_checks(inputs)

    def _bind(self, formula: Any, text: str) -> None:
        """Defines the one unknown symbol in a formula, such as 2 * s + 1, whose value some text gives."""
        if len(unknown := formula.free_symbols - self._symbols) != 1:
            return
        (symbol,) = unknown
        rest, term = formula.as_independent(symbol, as_Add=True)
        if (factor := term / symbol).is_Integer:
            value = text if formula == symbol else f"({text} - {self._formula(rest)}) // {factor}"
            self._lines.append(f"{symbol} = {value}")
            self._symbols.add(symbol)

    def _write_checks(self, values: Any) -> None:
        for view in leaves_of(values):
            if isinstance(view, View) and view.buffer in self._read_by_address:
                name, dtype = self._names[view.buffer], self._constant(view.dtype)
                layout = f"{name}, {self._text(view.sizes)}, {self._text(view.strides)}"
                self._lines += [
                    f"try: check({layout})",
                    f"except AssertionError: {name} = conformed({layout}, {dtype})",
                    f"if {name}.dtype is not {dtype}: conformed({layout}, {dtype})",
                ]

    def _write_call(self, call: Call) -> None:
        arguments = [*map(self._text, call.args), *(f"{k}={self._text(v)}" for k, v in call.kwargs.items())]
        self._lines.append(
            f"{self._target(call.result)} = {self._constant(call.function)}({', '.join(arguments)})"
        )
        self._write_checks(call.result)

    def _write_segment(self, steps: list[KernelStep]) -> None:
        segment = Segment(steps, self._external)
        arguments = [
            f"{self._name(each)}.data_ptr()" if isinstance(each, Buffer) else self._formula(each)
            for each in segment.arguments
        ]
        self._lines.append(f"{self._constant(segment.run)}({', '.join(arguments)})")

    def _target(self, result: Any) -> str:
        if isinstance(result, View | Opaque):
            return self._names.setdefault(next(variables_in(result)), f"v{len(self._names)}")
        return f"[{', '.join(map(self._target, result))}]" if isinstance(result, tuple) else "_"

    def _name(self, variable: Variable) -> str:
        """Names a variable. A buffer is allocated where it is first named."""
        if variable not in self._names:
            assert isinstance(variable, Buffer)
            view = self._layouts.get(variable, variable.whole)
            layout = f"{self._text(view.sizes)}, {self._text(view.strides)}, {self._constant(view.dtype)}"
            self._lines.append(f"{self._target(view)} = empty({layout})")
        return self._names[variable]

    def _constant(self, value: Any) -> str:
        name = f"c{id(value)}"
        self._scope[name] = value
        return name

    def _text(self, value: Any, as_output: bool = False) -> str:
        if isinstance(value, View):
            return self._view(value, as_output)
        if isinstance(value, list | tuple):
            items = "".join(f"{self._text(each, as_output)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self._text(each)}' for key, each in value.items())}}}"
        if isinstance(value, Varying):
            return self._formula(value.formula)
        if isinstance(value, Opaque):
            return self._name(value)
        return repr(value) if type(value) is int else self._constant(value)

    def _view(self, view: View, as_output: bool) -> str:
        name, is_given = self._name(view.buffer), view.buffer in self._given
        if view == self._layouts.get(view.buffer, view.buffer.whole):
            return name
        offset: Size = view.offset
        start = f"{name}.storage_offset() + " * is_given + self._formula(formula_of(offset))
        text = f"{name}.as_strided({self._text(view.sizes)}, {self._text(view.strides)}, {start})"
        # Autograd forbids changing a view in place if a custom function returned it.
        is_input = any(view.buffer is each for each in variables_in(self._lowered.inputs))
        return f"{text}.detach()" if as_output and not is_input else text

    def _formula(self, formula: Any) -> str:
        if isinstance(formula, int) or formula.is_Integer:
            return str(formula)
        if not formula.free_symbols <= self._symbols:
            raise Declined("a size in it does not follow from its inputs")
        if formula.is_Symbol:
            return str(formula)
        kind = type(formula).__name__
        if kind in _INFIX and not any(each.is_Rational and not each.is_Integer for each in formula.args):
            return f"({_INFIX[kind].join(map(self._formula, formula.args))})"
        if kind in ("Max", "Min"):
            return f"{kind.lower()}({', '.join(map(self._formula, formula.args))})"
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return f"({self._formula(formula.base)} ** {formula.exp})"
        symbols = tuple(formula.free_symbols)
        return f"{self._constant(_evaluator(formula, symbols))}({', '.join(map(str, symbols))})"


def _evaluator(formula: Any, symbols: tuple[Any, ...]) -> Any:
    def evaluate(*values: int) -> int:
        return int(formula.xreplace(dict(zip(symbols, map(sympy.Integer, values), strict=True))))

    return evaluate


def _variables_of(unit: Unit) -> dict[Variable, None]:
    values = (
        (unit.args, unit.kwargs, unit.result) if isinstance(unit, Call) else [step.tensors for step in unit]
    )
    return dict.fromkeys(variables_in(values))
