"""A server's latency with a plan from `uncliff run --serve`, at lengths that the plan did not see."""

import argparse
import contextlib
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median, quantiles
from urllib.request import urlopen

import psutil

UNCLIFF = [sys.executable, "-m", "uncliff"]
LENGTHS = [60 + step * 37 % 101 for step in range(101)]  # No two are equal.
RECORDED, WARM_UP = 8, 3


@contextlib.contextmanager
def serving(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            yield server, port
        finally:
            server.terminate()


def read_until(server, text, echo=False):
    for line in server.stdout:
        if echo:
            print(line, end="", flush=True)
        if text in line:
            return
    raise SystemExit(f'The server ended before it said "{text}".')


def request(port, length):
    start = time.perf_counter()
    value = float(urlopen(f"http://127.0.0.1:{port}/?frames={length}").read())
    return time.perf_counter() - start, value


def make_plan(script, plan):
    """Also sends a request now and then while uncliff works, to show what that costs the server's clients."""
    with serving([*UNCLIFF, "run", "--serve", "--plan", plan, script]) as (server, port):
        read_until(server, "waiting for requests", echo=True)
        for length in LENGTHS[:RECORDED]:
            request(port, length)
        lengths, meanwhile = itertools.cycle(reversed(LENGTHS)), []
        with ThreadPoolExecutor() as pool:
            measuring = pool.submit(read_until, server, "Ctrl-C stops it", echo=True)
            while not wait([measuring], timeout=3).done:
                meanwhile.append(request(port, next(lengths))[0])
            measuring.result()
        time.sleep(0.5)
        afterwards = [request(port, next(lengths))[0] for _ in range(12)]
    for name, seconds in (("while it was measured", meanwhile), ("after it took the plan", afterwards)):
        print(f"Latency {name}, ms:", *(round(each * 1e3) for each in seconds))


def memory_of(server):
    held = f"{psutil.Process(server.pid).memory_info().rss / 2**20:.0f} MB at the end"
    with contextlib.suppress(OSError):  # Only Linux tells another process's peak.
        peak = Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        return f"{held}, {int(peak) / 2**10:.0f} MB at the peak"
    return held


def compare(script, plan, count):
    commands = {"stock": [sys.executable, script], "plan": [*UNCLIFF, "apply", "--plan", plan, script]}
    with contextlib.ExitStack() as stack:
        arms = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for server, _ in arms.values():
            read_until(server, "listening")
        answers = {name: [] for name in arms}
        for length in LENGTHS[RECORDED : RECORDED + WARM_UP + count]:
            for name, (_, port) in arms.items():
                answers[name].append(request(port, length))
                time.sleep(0.02)  # Lets the threads of this arm stop spinning.
        seconds = {name: [each for each, _ in answers[name][WARM_UP:]] for name in arms}
        for name, (server, _) in arms.items():
            slow, first = quantiles(seconds[name], n=10)[-1], answers[name][0][0]
            print(
                f"{name:<6} p50 {median(seconds[name]) * 1e3:.1f} ms, p90 {slow * 1e3:.1f} ms, "
                f"first {first * 1e3:.0f} ms, {memory_of(server)}"
            )
    difference = max(abs(a - b) for (_, a), (_, b) in zip(*answers.values(), strict=True))
    gain = median(seconds["stock"]) / median(seconds["plan"])
    print(f"{gain:.2f}x in median latency over {count} new lengths; answers differ by {difference:.1g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="a server that takes --port, and answers GET /?frames=N with a number")
    parser.add_argument("--plan", type=Path, help="where to keep the plan; one that exists is used again")
    parser.add_argument("--requests", type=int, default=40, help="to time; with 0, only the plan is made")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plan = args.plan or Path(folder, "plan.json")
        if not plan.exists():
            make_plan(args.script, plan)
        if args.requests:
            compare(args.script, plan, args.requests)


if __name__ == "__main__":
    main()
