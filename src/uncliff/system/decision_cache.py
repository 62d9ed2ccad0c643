"""Stores this machine's decisions, which concurrent processes share."""

from __future__ import annotations

from pathlib import Path

from uncliff import __version__
from uncliff.errors import tolerate
from uncliff.model.machine import Machine
from uncliff.model.plan import Decision, Decisions, RegionDecision
from uncliff.operators.problem import Problem
from uncliff.system.cache import cache_file, cache_files, read_cached, write_cached

MOST_DECISIONS = 2000  # The oldest go first, so that reading the cache stays quick.
_LOCK_SECONDS = 2.0


class DecisionCache:
    def __init__(self, machine: Machine, threads: int) -> None:
        self.machine, self.threads = machine, threads
        self.path: Path = cache_file("races", __version__, machine, threads)

    def read(self) -> list[Decision]:
        return self._stored().decisions

    def read_regions(self) -> list[RegionDecision]:
        return self._stored().regions

    def add(self, *decisions: Decision) -> None:
        self._rewrite([each.problem for each in decisions], list(decisions), [])

    def add_region(self, decision: RegionDecision) -> None:
        self._rewrite([], [], [decision])

    def remove(self, problems: list[Problem]) -> None:
        self._rewrite(problems, [], [])

    def _stored(self) -> Decisions:
        return read_cached(self.path, Decisions) or Decisions(self.machine, self.threads, [])

    def _rewrite(self, outdated: list[Problem], new: list[Decision], regions: list[RegionDecision]) -> None:
        """Merges with whatever other processes have written meanwhile."""
        from filelock import FileLock  # Slow to import, and a warm start never writes.

        with tolerate(OSError, NotImplementedError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                stored = self._stored()
                kept = [each for each in stored.decisions if each.problem not in outdated]
                by_call = {each.region.call: each for each in (*stored.regions, *regions)}
                latest = [*kept, *new][-MOST_DECISIONS:], [*by_call.values()][-MOST_DECISIONS:]
                write_cached(self.path, Decisions(self.machine, self.threads, *latest))


def operators_with_winners(framework: str) -> set[str]:
    """Returns the operators for which this build has a cached winner, on any device."""
    stores = (read_cached(path, Decisions) for path in cache_files() if path.match("races-*.json"))
    ours = (each for each in stores if each and each.machine.framework.startswith(framework))
    return {each.problem.operator for stored in ours for each in stored.decisions if each.entry}
