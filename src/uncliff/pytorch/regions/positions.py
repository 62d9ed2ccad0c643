"""Lets one trace serve repeated blocks that differ only in their position.

A decoder's layer reads `cache.layers[self.layer_idx]`, and Dynamo would trace each layer anew, for its own
index. Here the index stays a symbol, and the item is looked up at each call. Dynamo guards that item like any
other input. Any other use of the index, in a branch or in arithmetic, is traced and guarded as usual.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

# The sources that Dynamo is to keep symbolic, as a pattern.
INDEX_SOURCES = r".*\._?(layer|block)_?(idx|id|index|num|number)$"
_FRAME = ("module", "args", "kwargs")


class Items:
    """Holds the items that a call looks up by position, as attributes that are found when first read."""

    def __init__(self, lookups: dict[str, Callable[..., Any]], frame: dict[str, Any]) -> None:
        self._lookups, self._frame = lookups, frame

    def __getattr__(self, name: str) -> Any:
        if name not in self._lookups:
            raise AttributeError(name)
        item = self.__dict__[name] = self._lookups[name](self._frame)
        return item


def _name_of(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)  # A method in PyTorch 2.9.


@contextlib.contextmanager
def looked_up_by_position(lookups: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Makes this thread's trace read such items from its argument `items`, and notes how each is found."""
    from torch._dynamo.source import AttrSource, LocalSource, get_local_source_name
    from torch._dynamo.variables import ConstDictVariable, ListVariable, VariableTracker
    from torch._dynamo.variables.tensor import SymNodeVariable

    thread = threading.get_ident()
    names: dict[str, str] = {}

    def item_of(tx: Any, container: Any, index: Any) -> Any:
        if threading.get_ident() != thread or container.source is None:
            return None
        index = index.realize()
        if not isinstance(index, SymNodeVariable) or tx.output.side_effects.is_modified(container):
            return None
        symbol = getattr(getattr(index.sym_num, "node", None), "expr", None)
        sources = tx.output.shape_env.var_to_sources.get(symbol)
        if not sources or any(
            get_local_source_name(it) not in _FRAME for it in (container.source, sources[0])
        ):
            return None
        expression = f"{_name_of(container.source)}[{_name_of(sources[0])}]"
        with contextlib.suppress(LookupError, NameError):
            lookup = eval(f"lambda L: {expression}", {})  # Dynamo's own names for sources are expressions.
            item = lookup(tx.output.local_scope)
            name = names.setdefault(expression, f"item_{len(names)}")
            lookups[name] = lookup
            return VariableTracker.build(tx, item, AttrSource(LocalSource("items"), name))
        return None

    def subscript(stock: Any) -> Any:
        def patched(container: Any, tx: Any, index: Any) -> Any:
            item = item_of(tx, container, index)
            return stock(container, tx, index) if item is None else item

        return patched

    def call_method(container: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        item = item_of(tx, container, args[0]) if name in ("get", "__getitem__") and args else None
        return stock_method(container, tx, name, args, kwargs) if item is None else item

    stock_method = ConstDictVariable.call_method
    with contextlib.ExitStack() as patches:
        for kind in (ListVariable, ConstDictVariable):
            if stock := getattr(kind, "mp_subscript_impl", None) or getattr(kind, "getitem_const", None):
                patches.enter_context(mock.patch.object(kind, stock.__name__, subscript(stock)))
        patches.enter_context(mock.patch.object(ConstDictVariable, "call_method", call_method))
        yield
