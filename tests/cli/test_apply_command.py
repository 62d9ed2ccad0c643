import pytest

from tests.examples import MACHINE, entry
from uncliff.formats.storage import to_json
from uncliff.model.machine import Machine
from uncliff.model.plan import Plan, Settings, StartupSettings
from uncliff.pytorch.devices import device_name, framework_build

HERE = Machine(framework_build(), {"cpu": device_name("cpu")})


def test_the_variable_reaches_spawned_workers_with_start_up_settings(write, python):
    plan = Plan(
        machine=HERE, settings=Settings(threads=1), startup_settings=StartupSettings(flush_denormals=True)
    )
    write("plan.json", to_json(plan))
    write(
        "job.py",
        """
        import multiprocessing, os

        def show():
            import torch
            torch.set_num_threads(2)
            print(torch.get_num_threads(), (torch.tensor(1e-30) * 1e-10).item())

        if __name__ == "__main__":
            os.chdir("..")
            multiprocessing.get_context("spawn").Process(target=show).start()
        """,
    )
    result = python("job.py", env={"UNCLIFF_PLAN": "plan.json"})
    assert (result.stdout, result.stderr) == ("1 0.0\n", "")


def test_auto_fills_the_cache_from_the_command_line(write, uncliff_command, tmp_path):
    write(
        "job.py",
        """
        import glob, pickle, time, torch
        pickle.dumps(torch.set_num_threads)
        layer, deadline = torch.nn.Conv2d(64, 64, 7, padding=3, groups=64), time.monotonic() + 40
        while not glob.glob("cache/races-*.json") and time.monotonic() < deadline:
            layer(torch.ones(2, 64, 12, 12)).sum().backward()
        """,
    )
    result = uncliff_command("apply", "--auto", "job.py", env={"UNCLIFF_CACHE_DIR": str(tmp_path / "cache")})
    assert (result.returncode, result.stderr, len(list(tmp_path.glob("cache/races-*.json")))) == (0, "", 1)


def test_a_foreign_plan_is_reported_and_the_script_keeps_its_status(write, uncliff_command):
    write("uncliff.plan.json", to_json(Plan(machine=MACHINE, entries=[entry()])))
    write(
        "job.py",
        "import sys, torch\nprint((torch.ones(64, 32) @ torch.ones(32, 16))[0, 0].item())\nsys.exit(7)",
    )
    result = uncliff_command("apply", "job.py")
    assert (result.returncode, result.stdout) == (7, "32.0\n")
    assert "was made for torch 9.9" in result.stderr


def test_a_damaged_plan_stops_the_command_but_not_a_scheduled_job(write, uncliff_command, python):
    write("plan.json", '{"format": "uncliff-plan", "format_version": 1}')
    write("job.py", "import torch\nprint('ran')")
    refused, scheduled = (
        uncliff_command("apply", "--plan", "plan.json", "job.py"),
        python("job.py", env={"UNCLIFF_PLAN": "plan.json"}),
    )
    assert (refused.returncode, refused.stdout, scheduled.returncode, scheduled.stdout) == (2, "", 0, "ran\n")
    assert all("plan.json is damaged" in each.stderr for each in (refused, scheduled))


@pytest.mark.parametrize("flags", [[], ["--auto"]])
def test_compiled_code_runs_under_a_plan_and_under_auto(write, uncliff_command, flags):
    write("uncliff.plan.json", to_json(Plan(machine=HERE, entries=[entry(candidate="native-matmul")])))
    write(
        "job.py",
        """
        import torch

        @torch.compile(backend="eager")
        def broken_in_two(a, b):
            product = a @ b
            print(product.sum().item())
            return a @ b

        print(broken_in_two(torch.ones(64, 32), torch.ones(32, 16))[0, 0].item())
        """,
    )
    result = uncliff_command("apply", *flags, "job.py")
    assert (result.returncode, result.stdout) == (0, "32768.0\n32.0\n")
    assert "uncliff:" not in result.stderr
