"""Two live processes of a script."""

import subprocess
import sys

from uncliff.inprocess.events import Limit
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan
from uncliff.run.proof.turns import run_in_sequence, run_in_turns
from uncliff.run.recording.runner import ScriptRunner
from uncliff.run.recording.script import Script

SCRIPT = """
    import os, sys, time, torch

    class Slow(torch.nn.Linear):
        def forward(self, input):
            for edge in ("begin", "end"):
                with open(sys.argv[1], "a") as log:
                    print(os.getpid(), edge, file=log)
                time.sleep(0.06)
            return super().forward(input)

    model = Slow(4, 4)
    for _ in range(100):
        model(torch.ones(4, 4))
"""


def test_the_arms_alternate_and_never_work_at_once(write, tmp_path):
    log = tmp_path / "log"
    runner = ScriptRunner(Script(str(write("job.py", SCRIPT)), (str(log),)), keep_writes=True)
    first = runner.capture(Limit(60, 120, 4))
    log.write_text("")
    plan = Plan(machine=Machine(first.state.framework, first.state.devices))
    stock, planned = run_in_turns(runner, first, plan)

    pids, edges = zip(*(line.split() for line in log.read_text().splitlines()), strict=True)
    assert edges == ("begin", "end") * 8
    assert pids[::2] == pids[1::2]
    assert all(a != b for a, b in zip(pids[::4], pids[2::4], strict=True))
    assert len(set(pids[::4])) == 2  # Each of them leads.
    assert [each.digests for each in stock.steps] == [each.digests for each in planned.steps]
    assert len(stock.steps) == 4

    log.write_text("")
    timed, checked = run_in_sequence(runner, first, ("time", None), ("check", plan))
    pids = [line.split()[0] for line in log.read_text().splitlines()]
    assert pids == [pids[0]] * 8 + [pids[-1]] * 8 and pids[0] != pids[-1]
    assert len(timed.steps) == len(checked.steps) == 4


def test_a_frozen_process_is_resumed_if_uncliff_is_killed():
    uncliff = """
import os, subprocess, sys, psutil
from uncliff.run.proof.turns import _thawed_if_killed

child = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read(); print('resumed')"],
                         stdin=subprocess.PIPE, start_new_session=True)
with _thawed_if_killed() as enrol:
    enrol(child.pid)
    psutil.Process(child.pid).suspend()
    os._exit(1)
"""
    result = subprocess.run(
        [sys.executable, "-c", uncliff], capture_output=True, text=True, timeout=30, check=False
    )
    assert result.stdout.split() == ["resumed"]
