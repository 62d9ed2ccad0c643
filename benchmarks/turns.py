"""Runs `uncliff run` on a script, and then times its arms in fresh processes that take turns."""

import contextlib
import queue
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from uncliff.process.processes import child_process, kill_tree

ARM = str(Path(__file__).with_name("arm.py"))


class Arm:
    """A script in a fresh process, which makes one step each time that it is asked."""

    def __init__(self, stack, words, engine="eager", plan=None, python=sys.executable, auto=False):
        # Where `uncliff run` wrote no plan, the user is left with stock.
        applying = ["-m", "uncliff", "apply", "--plan", plan] if plan and plan.exists() else []
        applying = ["-m", "uncliff", "apply", "--auto"] if auto else applying
        command = [python, *applying, ARM, engine, *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = stack.enter_context(child_process(command, **pipes))
        self.lines = queue.Queue()
        self.values, self.seconds, self.peak_bytes, self.failure = [], [], 0, None
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            if line.startswith(b"step "):
                self.lines.put(line.split())
        self.lines.put(None)

    def wait_for_step(self, limit_seconds):
        try:
            words = self.lines.get(timeout=limit_seconds)
        except queue.Empty:
            self.failure = "over the limit"
            kill_tree(self.process)
            return
        if words is None:
            self.failure = "failed"
        else:
            self.values.append(float(words[3]))
            self.seconds.append(float(words[5]))
            self.peak_bytes = int(words[-1])

    def step(self, limit_seconds, until_idle=True):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        self.wait_for_step(limit_seconds)
        if until_idle:
            self.wait_until_idle()

    def wait_until_idle(self):
        """ONNX Runtime's threads spin on after a step, which would slow the next arm."""
        with contextlib.suppress(psutil.Error):
            process, deadline = psutil.Process(self.process.pid), time.monotonic() + 2
            while process.cpu_percent(0.03) and time.monotonic() < deadline:
                pass

    @property
    def steady(self):
        return self.seconds[2:] or self.seconds[1:]


def diagnose(words, plan, report_file, python=sys.executable):
    """Gives the wall time of `uncliff run`, and the most memory that its processes held together."""
    plan.unlink(missing_ok=True)
    report_file.unlink(missing_ok=True)
    command = [python, "-m", "uncliff", "run", "--plan", plan, "-o", report_file, *words]
    start, peak_bytes = time.monotonic(), 0
    with psutil.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(
                    peak_bytes, sum(each.memory_info().rss for each in (run, *run.children(True)))
                )
            time.sleep(0.25)
    return time.monotonic() - start, peak_bytes


def take_turns(words, setups, args):
    """Runs an arm for each setup (the keywords of `Arm`), a step of each in turn, and gives them by label."""
    with contextlib.ExitStack() as stack:
        # First steps are not compared, so the arms start side by side.
        arms = {label: Arm(stack, words, **setup) for label, setup in setups.items()}
        deadline = time.monotonic() + args.limit
        for arm in arms.values():
            arm.wait_for_step(max(1.0, deadline - time.monotonic()))
        for _ in range(args.steps - 1):
            for arm in arms.values():
                if not arm.failure and sum(arm.seconds[2:]) < args.arm_seconds:
                    arm.step(args.limit)
    return arms


def other_release(words, folder, name, args):
    """Gives the setup of the arm that `--other` asks for, once that release has made its own plan."""
    if not args.other:
        return {}
    plan = folder / f"{name}.other.plan.json"
    diagnose(words, plan, folder / f"{name}.other.json", args.other)
    return {"other": {"plan": plan, "python": args.other}}


def parse_arguments(parser, *, steps, arm_seconds):
    parser.add_argument("--workloads", type=Path, default=Path(__file__).parents[2] / "shared" / "workloads")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument(
        "--arm-seconds",
        type=float,
        default=arm_seconds,
        help="an arm stops once its later steps took this long",
    )
    parser.add_argument(
        "--limit", type=float, default=900, help="seconds for any one step, compilation included"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the plans and reports")
    parser.add_argument(
        "--other", metavar="PYTHON", help="adds an arm: the uncliff of this interpreter, with its own plan"
    )
    args = parser.parse_args()
    if not args.workloads.is_dir():
        parser.error(f"there is no folder {args.workloads}")
    if args.steps < 2:
        parser.error("--steps must be at least 2, since first steps are not compared")
    if args.other and not shutil.which(args.other):
        parser.error(f"there is no interpreter {args.other}")
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    return args


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(columns):
    print_row(columns)
    print("|---" * len(columns) + "|", flush=True)
