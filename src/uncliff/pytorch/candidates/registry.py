"""Finds the candidates, and composes them with a change of precision."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from uncliff.model.problem import Problem
from uncliff.pytorch import candidates
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.precision import in_bfloat16, in_float32
from uncliff.pytorch.tensors import Kernel


@functools.cache
def all_candidates() -> dict[str, Candidate]:
    plain: list[Candidate] = []
    for module in pkgutil.iter_modules(candidates.__path__, f"{candidates.__name__}."):
        plain += getattr(importlib.import_module(module.name), "CANDIDATES", ())
    composed = [in_float32(), *map(in_float32, plain), in_bfloat16()]
    return {candidate.name: candidate for candidate in plain + composed}


def entrants(problem: Problem, *, unsafe: bool = False) -> list[tuple[Candidate, Kernel]]:
    """The candidates that accept this problem, each with its kernel."""
    allowed = [each for each in all_candidates().values() if unsafe or not each.lowers_precision]
    return [(each, kernel) for each in allowed if (kernel := each.build(problem)) is not None]
