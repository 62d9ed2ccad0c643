"""Keeps the rules that turn operators into native steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

# Takes the view or views to fill, and then all of the schema's arguments in order. It may raise `Unsupported`.
Rule = Callable[..., Sequence[Any]]
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[RuleT], RuleT]:
    """Registers a rule for some ATen operators. A name with no overload means the default one."""

    def register(function: RuleT) -> RuleT:
        for name in names.split():
            RULES[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register
