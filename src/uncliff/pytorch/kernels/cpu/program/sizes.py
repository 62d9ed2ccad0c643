"""Does arithmetic on sizes that may change from call to call."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy


@dataclass(frozen=True)
class Varying:
    """A size that depends on the call. Equal ones are equal in every call."""

    formula: Any  # An expanded SymPy expression.
    hint: int = field(compare=False)  # Its value in the traced call, which may only steer choices of speed.

    def __add__(self, other: Size) -> Size:
        return size_from(_sum(self.formula, formula_of(other)), self.hint + hint(other))

    def __mul__(self, other: Size) -> Size:
        return size_from(_product(self.formula, formula_of(other)), self.hint * hint(other))

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Size = int | Varying


def size_from(formula: Any, example: int) -> Size:
    return int(formula) if formula.is_Integer else Varying(_expanded(formula), example)


def hint(size: Size) -> int:
    return size.hint if isinstance(size, Varying) else size


def formula_of(size: Size) -> Any:
    return size.formula if isinstance(size, Varying) else size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Divides, or gives None unless there is no remainder in any call."""
    if not hint(divisor) or hint(size) % hint(divisor):
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    quotient = _quotient(formula_of(size), formula_of(divisor))
    return None if quotient is None else size_from(quotient, hint(size) // hint(divisor))


@functools.lru_cache(maxsize=4096)
def _expanded(formula: Any) -> Any:
    return sympy.expand(formula)


@functools.lru_cache(maxsize=4096)
def _sum(a: Any, b: Any) -> Any:
    return a + b


@functools.lru_cache(maxsize=4096)
def _product(a: Any, b: Any) -> Any:
    return _expanded(a * b)


@functools.lru_cache(maxsize=4096)
def _quotient(a: Any, b: Any) -> Any:
    quotient = sympy.expand(sympy.factor_terms(a) / sympy.factor_terms(b))
    return quotient if sympy.denom(sympy.together(quotient)) == 1 else None
