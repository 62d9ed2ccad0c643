"""Estimates the time and the memory that it takes to trace a region."""

from __future__ import annotations

from uncliff.model.plan import MOST_MEMORY_GROWTH

IMPORT_SECONDS = 1.6  # Of the tracer, once in a process.
TRACER_BYTES = 100 * 2**20  # To import it and trace once.
OPERATORS_A_MODULE = 5  # For a call whose operators were not counted.
DYNAMIC_FACTOR = 1.8  # On the time, where sizes are symbolic.

_TRACE_SECONDS, _SECONDS_AN_OPERATOR = 0.1, 0.013
_TRAINING_FACTOR = 1.3


def seconds_to_trace(operators: float, *, trains: bool, dynamic: bool) -> float:
    """Estimates one trace of a call that runs so many operators in its forward pass."""
    factor = (_TRAINING_FACTOR if trains else 1) * (DYNAMIC_FACTOR if dynamic else 1)
    return factor * (_TRACE_SECONDS + _SECONDS_AN_OPERATOR * operators)


def has_room_for_tracer(peak_bytes: int, *, is_loaded: bool) -> bool:
    """Tells whether a process with this peak may take the tracer within the limit on memory."""
    return is_loaded or (MOST_MEMORY_GROWTH - 1) * peak_bytes >= TRACER_BYTES
