"""A pytest plugin for a run that may be cut off: it logs each outcome at once, and takes the kinds of test in turn."""

import json
import os
from collections import Counter
from pathlib import Path

LOG_VARIABLE = "UNCLIFF_TEST_LOG"


def pytest_collection_modifyitems(items):
    seen, functions, turns = Counter(), {}, {}
    for item in items:
        function = (item.path, item.originalname)
        place = functions.setdefault(function, sum(path == item.path for path, _ in functions))
        turns[item] = (seen[function], place)
        seen[function] += 1
    items.sort(key=turns.get)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _log(report)


def pytest_collectreport(report):
    if report.failed:
        _log(report)


def _log(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        row = {"test": report.nodeid, "outcome": report.outcome, "output": report.longreprtext[-3000:]}
        with Path(os.environ[LOG_VARIABLE]).open("a", encoding="utf-8") as log:
            log.write(json.dumps(row) + "\n")
