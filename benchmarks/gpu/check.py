"""Runs the GPU tests and the GPU benchmark within a time limit, and writes one file of results."""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path

import psutil

from benchmarks.gpu.layers import REPORTED
from benchmarks.gpu.outcomes import LOG_VARIABLE
from benchmarks.gpu.summary import show
from benchmarks.gpu.targets import faults, judge
from uncliff import __version__
from uncliff.errors import UncliffError
from uncliff.formats.files import write_atomically
from uncliff.process.processes import kill_tree
from uncliff.race.protocol import Describe
from uncliff.race.worker import Worker, WorkerLost
from uncliff.system.cpu import usable_cpus

ROOT = Path(__file__).parents[2]
FORMAT = "uncliff-gpu-check"
# In order of importance, with their shares of the time for plans.
MODELS = {"convnext": 8, "decoder": 4, "audio": 4, "vae": 4, "resnet": 5, "bert": 2}
COMPILED_ARMS = ("torch.compile", "region-compile", "region-graph")
# By when each stage must end, as a share of the limit. Time that one leaves passes to the next.
TESTS_END, LAYERS_END, STOCK_END, PLANS_END, COMPILED_END = 0.22, 0.4, 0.54, 0.77, 0.95
SHORTEST_SECONDS, SHORTEST_PLAN_SECONDS = 3, 35
TIMING_SECONDS, RESIZE_SECONDS = 2, 20  # For a compiled arm's steady steps, and for its step at a new size.
GRACE_SECONDS = 10  # Past the limit, after which the check ends itself, whatever it is waiting for.
_PROCESS_BYTES = 3 * 2**30


class Job:
    """A Python process with its outputs in files. It starts only if there are seconds enough."""

    def __init__(self, words, seconds, folder, environment=None):
        self.deadline, self.process = time.monotonic() + seconds, None
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        with (self.folder / "out").open("wb") as out, (self.folder / "errors").open("wb") as errors:
            if seconds >= SHORTEST_SECONDS:
                self.process = subprocess.Popen(
                    [sys.executable, *(str(each).replace("{job}", str(self.folder)) for each in words)],
                    cwd=ROOT,
                    env=os.environ
                    | {name: str(self.folder / part) for name, part in (environment or {}).items()},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=errors,
                    start_new_session=True,
                )

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self):
        """Does not wait: a process that hangs in the GPU's driver outlasts its kill."""
        if self.process:
            kill_tree(self.process)

    def finish(self):
        """Waits until the deadline at most. Gives None on success, and otherwise what went wrong."""
        if self.process is None:
            return {"failure": "not run"}
        try:
            status = self.process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return {"failure": "cut off"}
        finally:
            self.stop()
            self.process = None
        output = (self.text("errors") or self.text("out"))[-2000:]
        return {"failure": f"exit status {status}", "output": output} if status else None

    def text(self, name):
        path = self.folder / name
        text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        for folder, short in ((ROOT, "."), (Path.home(), "~")):
            text = text.replace(f"{folder}{os.sep}", f"{short}{os.sep}")
        return text

    def rows(self, name="out"):
        """Gives its whole lines of JSON. Libraries may have printed others."""
        return [json.loads(line) for line in self.text(name).split("\n")[:-1] if line.startswith('{"')]

    def arm(self):
        failure, merged = self.finish(), {}
        for row in self.rows():
            merged |= row
        return merged | (failure or {})


class Check:
    def __init__(self, args, folder):
        self.args, self.folder, self.start, self.jobs = args, folder, time.monotonic(), []
        self.result = {"format": FORMAT, "uncliff": __version__, "rehearsal": args.rehearse}
        self.result |= {"python": platform.python_version(), "system": platform.platform()}
        self.result |= {"tests": {}, "first_calls": [], "layers": [], "failures": {}}
        self.result["workloads"] = {name: {} for name in args.models}
        self.room = max(1, min(8, usable_cpus() // 2, psutil.virtual_memory().available // _PROCESS_BYTES))

    def left(self, share):
        return self.start + share * self.args.seconds - time.monotonic()

    def job(self, words, seconds, environment=None):
        self.jobs.append(Job(words, min(seconds, self.left(1)), self.folder, environment))
        return self.jobs[-1]

    def save(self):
        self.result["targets"] = judge(
            self.result["layers"], self.result["workloads"], self.result["first_calls"]
        )
        self.result["faults"] = faults(self.result)
        self.result["seconds"] = round(time.monotonic() - self.start)
        write_atomically(self.args.output, json.dumps(self.result, indent=1) + "\n")

    def run(self):
        stages = (self.describe, self.test_and_compile, self.race_layers, self.time_stock, self.make_plans)
        watchdog = threading.Timer(self.left(1) + GRACE_SECONDS, self.give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            for stage in (*stages, self.time_compiled, self.time_benchmark_mode):
                print(
                    f"{time.monotonic() - self.start:3.0f} s  {stage.__name__.replace('_', ' ')}",
                    file=sys.stderr,
                )
                stage()
                self.save()
        finally:
            watchdog.cancel()
            self.stop_jobs()

    def stop_jobs(self):
        for job in self.jobs:
            job.stop()

    def give_up(self):
        try:
            self.stop_jobs()
            self.result["failures"]["the check"] = {"failure": "it overran its limit", "output": ""}
            self.save()
            print(f"The check overran its limit. {self.args.output} has what it found.", file=sys.stderr)
        finally:
            os._exit(1)

    def describe(self):
        seconds = min(60, self.left(1))
        with contextlib.closing(Worker()) as worker:
            answer = worker.ask(Describe(), call_seconds=seconds, total_seconds=seconds)
        if answer.failure or (answer.device == "cpu" and not self.args.rehearse):
            cause = answer.failure or "PyTorch sees no GPU"
            raise UncliffError(f"{cause}. `uncliff doctor` may say why; --rehearse runs on the CPU.")
        self.device, self.has_triton = answer.device, not answer.missing_gpu_kernels
        self.result |= {"framework": answer.machine.framework, "devices": answer.machine.devices}
        tritons = (f"{each.name} {each.version}" for each in distributions() if "triton" in (each.name or ""))
        self.result["triton"] = answer.missing_gpu_kernels or next(tritons, None)
        self.result["processes_at_once"] = self.room

    @property
    def sizes(self):
        return ["--device", self.device, *(["--small"] if self.args.rehearse else [])]

    def test_and_compile(self):
        """Makes the kernels' first calls beside the tests. So those are slower than alone, and the races start warm."""
        seconds, half = self.left(TESTS_END), max(1, self.room // 2)
        pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        pytest += ["-p", "benchmarks.gpu.outcomes"]
        suites = {"device": ["tests/pytorch/gpu", "-k", "real_gpu"]}
        if self.has_triton and not self.device.startswith("mps"):
            files = sorted((ROOT / "tests/pytorch/kernels/triton").glob("on_device*.py"))
            suites["triton"] = [*files, *(["-n", half] if half > 1 else [])]
        tests = {
            name: self.job([*pytest, *words], seconds, {LOG_VARIABLE: "log"})
            for name, words in suites.items()
        }
        # A search that ran beside other work must not be remembered.
        own_caches = {"MIOPEN_USER_DB_PATH": "miopen", "MIOPEN_CUSTOM_CACHE_DIR": "miopen"}
        calls = [
            self.job(["-m", "benchmarks.gpu.first_calls", *names, *self.sizes], seconds, own_caches)
            for place in range(half)
            if (names := self.args.layers[place::half])
        ]
        for name, job in tests.items():
            self.result["tests"][name] = _suite(job)
        for place, job in enumerate(calls, 1):
            self.collect(f"first calls {place}", job, self.result["first_calls"])

    def collect(self, name, job, rows):
        if failure := job.finish():
            self.result["failures"][name] = failure
        rows += job.rows()

    def race_layers(self):
        seconds = self.left(LAYERS_END)
        words = ["-m", "benchmarks.gpu.layers", *self.args.layers, "--seconds", seconds - 2, *self.sizes]
        self.collect("layers", self.job(words, seconds), self.result["layers"])

    def script(self, name, *options):
        return ["benchmarks/gpu/models.py", name, *self.sizes, *options]

    def time_stock(self):
        for place, (name, arms) in enumerate(self.result["workloads"].items()):
            seconds = self.left(STOCK_END) * min(1, 3 / (len(self.args.models) - place))
            arms["stock"] = self.job(self.script(name, "--new-size"), seconds).arm()

    def make_plans(self):
        """Leaves out the last models if the time is too short for all."""
        names = [name for name, arms in self.result["workloads"].items() if "seconds" in arms["stock"]]
        names = names[: max(1, int(self.left(PLANS_END) / SHORTEST_PLAN_SECONDS))]
        for place, name in enumerate(names):
            seconds = self.left(PLANS_END) * MODELS[name] / sum(MODELS[each] for each in names[place:])
            # Besides its budget, this starts four processes, and may give the libraries half as long again.
            budget, plan = max(5, (seconds - 24) / 1.5), self.folder / f"{name}.plan.json"
            run = ["run", "--no-confirm", "--steps", 5, "--budget", budget]
            run += ["--plan", plan, "-o", "{job}/report.json"]
            job = self.job(["-m", "uncliff", *run, *self.script(name)], self.left(PLANS_END))
            if not (arm := job.finish()):
                applied = ["-m", "uncliff", "apply", "--plan", plan, *self.script(name, "--new-size")]
                arm = self.job(applied, self.left(PLANS_END + 0.05)).arm()
                arm["report"] = json.loads(job.text("report.json"))
            self.result["workloads"][name]["uncliff"] = arm
            self.save()

    def time_compiled(self):
        """Lets several arms compile at once, and then times each while the others wait."""
        waiting = [(name, arm) for name in self.args.models for arm in COMPILED_ARMS]
        waiting.sort(key=lambda each: each[0] != "decoder")  # The launch-bound model is what regions are for.
        while waiting and (seconds := self.left(COMPILED_END)) > SHORTEST_SECONDS:
            batch, waiting = waiting[: self.room], waiting[self.room :]
            options = ("--new-size", "--turns", "{job}")
            jobs = [self.job(self.script(name, "--arm", arm, *options), seconds) for name, arm in batch]

            def compiling(jobs=jobs):
                return [job for job in jobs if job.is_running() and not (job.folder / "ready").exists()]

            while compiling() and self.left(COMPILED_END) > TIMING_SECONDS * len(jobs):
                time.sleep(0.1)
            late = compiling()
            for job in late:
                job.deadline = 0
            timed = {job: job.arm() for job in late}
            for job in jobs:
                (job.folder / "go").touch()
                while (
                    job.is_running() and not (job.folder / "timed").exists() and self.left(COMPILED_END) > 0
                ):
                    time.sleep(0.05)
            for job in jobs:  # A new size may compile again, so they meet it together.
                (job.folder / "resize").touch()
                job.deadline = min(job.deadline, time.monotonic() + RESIZE_SECONDS)
            for (name, arm), job in zip(batch, jobs, strict=True):
                self.result["workloads"][name][arm] = timed.get(job) or job.arm()
            self.save()

    def time_benchmark_mode(self):
        for name, arms in self.result["workloads"].items():
            if name not in ("decoder", "bert"):  # They have no convolution.
                words = self.script(name, "--arm", "cudnn.benchmark", "--new-size")
                arms["cudnn.benchmark"] = self.job(words, self.args.seconds / 12).arm()


def _suite(job):
    failure, rows = job.finish() or {}, job.rows("log")
    counts = Counter(row["outcome"] for row in rows)
    outcome = failure.get("failure", "passed" if counts["passed"] else "skipped")
    return {
        "outcome": "failed" if counts["failed"] or "output" in failure else outcome,
        "summary": ", ".join(f"{count} {name}" for name, count in counts.items()) or "no test ended",
        "failed": [row for row in rows if row["outcome"] == "failed"][:40],
        "output": failure.get("output", ""),
    }


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(f"{FORMAT}.json"))
    parser.add_argument("--seconds", type=float, default=460, help="the limit for all of it")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", nargs="+", choices=REPORTED, default=list(REPORTED))
    parser.add_argument("--rehearse", action="store_true", help="small sizes, on the CPU if there is no GPU")
    args = parser.parse_args()
    if args.output.exists() and not (
        args.output.is_file() and FORMAT.encode() in args.output.read_bytes()[:64]
    ):
        parser.error(f"{args.output} exists and is not a result of this check. Name another file with -o.")
    with tempfile.TemporaryDirectory(prefix="uncliff-", ignore_cleanup_errors=True) as folder:
        # Empty caches, so that first calls cost what they do on a new machine.
        for variable in (
            "TRITON_CACHE_DIR",
            "TORCHINDUCTOR_CACHE_DIR",
            "MIOPEN_USER_DB_PATH",
            "MIOPEN_CUSTOM_CACHE_DIR",
        ):
            os.environ[variable] = tempfile.mkdtemp(dir=folder)
        check = Check(args, Path(folder))
        try:
            check.run()
        except (UncliffError, WorkerLost) as error:
            print(error, file=sys.stderr)
            return 2
    show(check.result)
    print(f"\nWrote {args.output} in {check.result['seconds']} s.")
    return int(bool(check.result["faults"]))


if __name__ == "__main__":
    sys.exit(main())
