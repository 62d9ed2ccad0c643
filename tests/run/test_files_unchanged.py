"""`uncliff run` and its repeats leave the user's files as they were."""

import json
import os
import subprocess
import sys

import pytest

from uncliff.errors import UncliffError
from uncliff.inprocess.events import Limit
from uncliff.run.recording.runner import ScriptRunner
from uncliff.run.recording.script import Script

RESUMING = """
    import pathlib, torch
    last = pathlib.Path("last")
    first = int(last.read_text())
    if torch.distributed.is_torchelastic_launched():
        torch.distributed.init_process_group("gloo")
        if torch.distributed.get_rank() == 1:
            pathlib.Path("from rank 1").write_text("seen")
        torch.distributed.barrier()
        print(pathlib.Path("from rank 1").read_text())
    for step in range(first, 10**6):
        torch.full((4, 4), float(step)) @ torch.ones(4, 4)
        last.write_text(str(step + 1))
"""


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNCLIFF_SCRATCH_DIR", str(scratch := tmp_path_factory.mktemp("scratch")))
    (tmp_path / "last").write_text("200")
    return scratch


def test_each_repeat_resumes_from_the_same_checkpoint(write, tmp_path):
    runner = ScriptRunner(Script(str(write("job.py", RESUMING))))
    first = runner.capture(Limit(120, 120, steps=3))
    again = runner.repeat(first, "time", None)
    assert [step.digests for step in again.steps] == [step.digests for step in first.steps]
    assert first.steps[0].digests != first.steps[1].digests
    assert (tmp_path / "last").read_text() == "200"


def test_ranks_see_each_others_writes_and_the_report_lists_them(write, python, tmp_path):
    write("job.py", RESUMING)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    options = ["--no-confirm", "--steps", "3", "--format", "json"]
    result = python("-m", "uncliff", "run", *options, *launcher, "job.py")
    assert (result.returncode, result.stderr.count("seen")) == (0, 2), result.stderr
    report = json.loads(result.stdout)
    listed = [("from rank 1", "created"), ("last", "changed")]
    assert [(each["path"], each["change"]) for each in report["discarded_writes"]] == listed
    assert "discarded_writes" in [table["name"] for table in report["tables"]]
    assert ((tmp_path / "last").read_text(), (tmp_path / "from rank 1").exists()) == ("200", False)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
@pytest.mark.parametrize("method", ["", "python"])
def test_killing_uncliff_changes_nothing_and_the_next_run_removes_its_scratch(
    write, tmp_path, project, monkeypatch, method
):
    monkeypatch.setenv("UNCLIFF_ISOLATION", method)
    write("job.py", "while True: open('last', 'w').write('0'); print(flush=True)")
    command = [sys.executable, "-m", "uncliff", "run", "job.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as run:
        assert run.stdout.readline() == b"\n"
        run.kill()
        run.communicate(timeout=30)  # The script holds the pipe until it ends.
    assert ((tmp_path / "last").read_text(), len(list(project.glob("*/run-*")))) == ("200", 1)
    ScriptRunner(Script(str(write("job.py", "")))).capture(Limit(60, 60))
    assert not list(project.glob("*/run-*"))


def test_a_write_that_cannot_be_protected_stops_the_script_before_it(write, tmp_path, monkeypatch):
    monkeypatch.setenv("UNCLIFF_ISOLATION", "python")
    script = Script(str(write("job.py", "import os; os.system('echo 0 > last')")))
    with pytest.raises(UncliffError, match=r"job.py was stopped: it was about to run `echo 0 > last`"):
        ScriptRunner(script).capture(Limit(60, 60))
    assert (tmp_path / "last").read_text() == "200"


def test_a_write_that_the_overlay_cannot_hold_starts_the_script_again_without_it(write, capfd):
    source = """
        import errno, json, os
        method = json.load(open(os.environ["UNCLIFF_SANDBOX"] + "/shared/settings.json"))["method"]
        print(method)
        if method == "overlay":
            raise OSError(errno.EOVERFLOW, os.strerror(errno.EOVERFLOW))
    """
    assert ScriptRunner(Script(str(write("job.py", source)))).capture(Limit(60, 60)).status == 0
    methods = capfd.readouterr().out.split()
    if os.environ.get("UNCLIFF_ISOLATION") or methods[0] != "overlay":
        pytest.skip("there is no overlay here")
    assert methods[1:] in (["preload"], ["python"])
