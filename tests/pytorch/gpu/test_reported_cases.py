"""Cases that users have reported, with their own costs, through the real commands on the simulated card."""

import json
import re
import sys
import textwrap

import pytest

from tests.pytorch.gpu.card import kernels
from tests.pytorch.gpu.card.commands import run_command
from tests.pytorch.gpu.card.device import GB, Cliff, Model
from uncliff.operators.problem import CONVOLUTION, INPUT_GRADIENT

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the card's processes are forks"),
    pytest.mark.skipif(not kernels.IS_POSSIBLE, reason=kernels.NEEDS),
]

PRELUDE = """
import sys, time
import torch
from torch import nn
from tests.pytorch.gpu.card.device import GB, Card

card = Card.current
torch.manual_seed(0)

def train(model, batch, steps=8):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=True)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()
"""


class Job:
    def __init__(self, folder, model, script):
        self.folder, self.model = folder, model
        (folder / "job.py").write_text(PRELUDE + textwrap.dedent(script))

    def command(self, *words):
        outcome = run_command(self.model, self.folder, *words)
        print(outcome.output)
        assert outcome.status == 0
        self.output, self.seconds = outcome.output, outcome.seconds
        return self

    def printed(self, label):
        """Gives the numbers that the script printed after this label."""
        return list(map(float, re.search(f"(?m)^{label}: (.*)", self.output)[1].split()))

    def run(self, *options):
        self.command("run", "-o", "report.json", *options, "job.py")
        self.report = json.loads((self.folder / "report.json").read_text())
        self.plan = json.loads((self.folder / "uncliff.plan.json").read_text())
        return self

    @property
    def warnings(self):
        return {each["code"] for each in self.report["findings"] if each["severity"] != "info"}

    @property
    def gain(self):
        assert self.report["verdict"] == "faster" and self.report["proof"]["agreement"]["status"] == "agree"
        return self.report["speedup"]["median"]

    @property
    def fixes(self):
        return {(each["problem"]["operator"], each["candidate"]) for each in self.plan["entries"]}

    @property
    def notes(self):
        return " ".join(self.report["notes"])


CONVNEXT = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.dwconv, self.norm = nn.Conv2d(16, 16, 7, padding=3, groups=16), nn.LayerNorm(16)
            self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

        def forward(self, x):
            return x + self.mlp(self.norm(self.dwconv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)

    train(nn.Sequential(nn.Conv2d(3, 16, 2, stride=2), Block(), Block()), torch.randn(1, 3, 28, 28))
"""


@pytest.mark.parametrize("timer", [None, -1.78], ids=["sound timer", "broken timer"])
def test_convnexts_depthwise_layers(tmp_path, timer):
    """https://github.com/ROCm/rocm-libraries/pull/9168: 2.8 ms forward and 7.4 ms back, where 0.11 ms would do."""
    cliff = Cliff((16, 1, 7, 7), 2 * 16 * 49 * 14 * 14, {"forward": 2.8e-3, "input": 7.4e-3})
    job = Job(tmp_path, Model(cliffs=(cliff,), event_milliseconds=timer), CONVNEXT).run()
    assert job.warnings == {"naive-kernel", "slow-kernel"} | ({"gpu-timer-broken"} if timer else set())
    assert job.fixes == {(CONVOLUTION, "no-miopen"), (INPUT_GRADIENT, "no-miopen")}
    assert {each["layer"] for each in job.report["findings"] if each["code"] == "naive-kernel"} == {
        "layer *.dwconv (2)"
    }
    assert job.gain > 2.3


def test_a_healthy_job(tmp_path):
    job = Job(tmp_path, Model(), CONVNEXT).run()
    assert (job.report["verdict"], job.report["findings"], job.notes) == ("healthy", [], "")
    assert not (job.fixes or job.plan["startup_settings"])


def test_the_mi250xs_strided_conv1d(tmp_path):
    """https://github.com/ROCm/MIOpen/issues/3310: 103 ms forward and 196 ms back, in float16."""
    cliff = Cliff((32, 32, 3), 2 * 32 * 32 * 3 * 511, {"forward": 0.103, "input": 0.196})
    model = Model("Simulated Instinct", "gfx90a", 110, 48e12, 1.6e12, 64 * GB, cliffs=(cliff,))
    script = """
        layers = [nn.Conv1d(1, 32, 10, stride=5), nn.GELU(), nn.Conv1d(32, 32, 3, stride=2), nn.GELU()]
        train(nn.Sequential(*layers).half(), torch.randn(1, 1, 5120).half())
    """
    job = Job(tmp_path, model, script).run()
    assert job.warnings == {"naive-kernel", "slow-kernel"}
    assert {operator for operator, _ in job.fixes} == {CONVOLUTION, INPUT_GRADIENT}
    assert job.gain > 6.4 and not job.plan["startup_settings"]  # That is how far the report's A100 was ahead.


SPEECH_SERVER = """
    import select, threading

    layers = [nn.Conv1d(8, 16, 7, padding=3), nn.InstanceNorm1d(16, affine=True), nn.LeakyReLU()]
    layers += [nn.Conv1d(16, 24, 7, padding=3), nn.InstanceNorm1d(24, affine=True), nn.Conv1d(24, 1, 7, padding=3)]
    model = nn.Sequential(*layers).eval()

    def speak(length):
        start = time.perf_counter()
        with torch.inference_mode():
            model(torch.randn(1, 8, length))
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        card.clock.idle(1.0)
        return seconds

    def wait_until(condition, idling=0.0):
        while not condition():
            assert "no plan" not in open("output.txt").read()
            card.clock.idle(idling)
            select.select([], [], [], 0.02)

    print("before:", speak(450), speak(450))
    wait_until(lambda: "waiting for requests" in open("output.txt").read(), idling=1.0)
    for length in (420, 470, 390, 505, 440, 483, 401, 460):
        speak(length)
    wait_until(lambda: "uncliff-server" not in [each.name for each in threading.enumerate()])
    wait_until(lambda: "the server goes on" in open("output.txt").read())
    print("after:", speak(451), speak(123), speak(1500))
"""


def test_a_speech_server_that_meets_new_lengths(tmp_path):
    """https://github.com/remsky/Kokoro-FastAPI/pull/518: 2433 ms for new text, of which norms take 1570, and 92 ms
    for a repeat. Without MIOpen it takes 268 ms.
    """
    # Each layer stands for thirty of the model's.
    model = Model(
        flops_per_second=2e12, bytes_per_second=32e9, search_seconds=0.257, norm_search_seconds=0.785
    )
    job = Job(tmp_path, model, SPEECH_SERVER).run("--serve")
    assert job.warnings == {"kernel-search", "slow-kernel"}
    assert job.fixes == {(CONVOLUTION, "no-miopen"), ("miopen_batch_norm", "no-miopen-norm")}
    assert job.gain > 9
    assert job.printed("before")[0] == pytest.approx(2.433, rel=0.05) and max(job.printed("after")) < 0.4


def test_training_at_new_lengths_spares_every_pass_its_search(tmp_path):
    script = """
        model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 4, 4, stride=2))
        start = time.perf_counter()
        for length in (50, 900, 333) if "unseen" in sys.argv else (200, 231, 187, 260, 219, 243):
            model(torch.randn(2, 4, length)).square().mean().backward()
        print("seconds:", time.perf_counter() - start)
    """
    model = Model(search_seconds=0.6, norm_search_seconds=0.5)
    job = Job(tmp_path, model, script).run("--no-confirm")
    assert job.warnings == {"kernel-search", "slow-kernel"}
    assert job.command("apply", "job.py", "unseen").printed("seconds")[0] < 0.1


DECODER = """
    layers = [nn.Conv2d(4, 16, 3, padding=1), nn.SiLU(), nn.Upsample(scale_factor=2)]
    layers += [nn.Conv2d(16, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 8, 3, padding=1), nn.SiLU()]
    decoder = nn.Sequential(*layers, nn.Conv2d(8, 3, 3, padding=1)).eval()
    card.allocate(2 * GB)  # The pipeline's other models.
    start = time.perf_counter()
    sizes = [(8, 8), (7, 9), (9, 7), (8, 10), (10, 8), (6, 11), (11, 6)]
    for height, width in [(4, 5), (13, 17), (24, 24)] if "unseen" in sys.argv else sizes:
        with torch.no_grad():
            decoder(torch.randn(1, 4, height, width)).mean().item()
    print("seconds:", time.perf_counter() - start)
"""


@pytest.mark.parametrize("seconds", [50.0, 15.0])
def test_a_decoder_that_searches_for_minutes_at_each_size(tmp_path, seconds):
    """The first picture at a size takes 200 s more than its repeat, as in https://github.com/ROCm/TheRock/issues/2591.

    The first step outlasts the capture. With a minute's search, two steps fit.
    """
    job = Job(tmp_path, Model(search_seconds=seconds, guess_seconds=0.5), DECODER).run()
    assert job.warnings == {"kernel-search", "slow-kernel"}
    assert "sizes keep changing" in job.output and "steady steps do not" not in job.output
    assert job.gain > 50 if seconds < 20 else "not proven: no step repeated" in job.output
    assert job.seconds < 300
    assert job.command("apply", "job.py", "unseen").printed("seconds")[0] < 5  # No search.


def test_a_long_search_at_one_size_is_only_a_cost_of_starting(tmp_path):
    script = DECODER.replace("else sizes", "else sizes[:1] * 8")
    job = Job(tmp_path, Model(search_seconds=50.0, guess_seconds=0.5), script).run()
    assert "steady steps do not" in job.output and "sizes keep changing" not in job.output
    assert job.warnings == {"kernel-search"} and not job.fixes
    assert job.report["verdict"] == "inconclusive"


LANGUAGE_MODEL = """
    def normed(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(7))

        def forward(self, x, cache):
            query, *new = (each(normed(x)).view(1, 2, 1, 4) for each in (self.q, self.k, self.v))
            cache = [torch.cat(pair, 2) for pair in zip(cache, new)]
            x = x + self.out(nn.functional.scaled_dot_product_attention(query, *cache).view(1, 8))
            y = normed(x)
            return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y)), cache

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(2))

        def forward(self, x, caches):
            grown = []
            for block, cache in zip(self.blocks, caches):
                x, cache = block(x, cache)
                grown.append(cache)
            return normed(x), grown

    model, x = Decoder().eval(), torch.randn(1, 8)
    caches = [[torch.randn(1, 2, 4, 4) for _ in "kv"] for _ in model.blocks]
    with torch.no_grad():
        for token in range(int(sys.argv[-1]) if sys.argv[1:] else 24):
            x, caches = model(x, caches)
    print("share:", time.perf_counter() / (card.launches * card.model.launch_seconds))
    print("output:", *x[0].tolist())
"""
SLOW_HOST = Model(launch_seconds=12e-5, wait_seconds=30e-5)  # Each layer stands for ten.


def test_a_launch_bound_decoder(tmp_path):
    job = Job(tmp_path, SLOW_HOST, LANGUAGE_MODEL).run()
    stock = job.printed("output")
    assert "launch-bound" in job.warnings and not job.fixes and not job.notes
    assert "reduce-overhead" not in job.output  # The plan has made that advice needless.
    assert {each["strategy"] for each in job.plan["regions"]} == {"graph"} and job.gain > 2
    assert job.command("apply", "job.py").printed("output") == pytest.approx(stock, abs=1e-5)


def test_auto_does_not_slow_decoding(tmp_path):
    job = Job(tmp_path, SLOW_HOST, LANGUAGE_MODEL).command("apply", "--auto", "job.py", "300")
    assert job.printed("share")[0] < 1.02


def test_auto_finds_the_cliff_and_keeps_its_winner(tmp_path):
    cliff = Cliff((8, 8, 3), 2 * 8 * 8 * 3 * 255, {"forward": 2.0})
    script = """
        model, batch, seconds = nn.Conv1d(8, 8, 3, stride=2).requires_grad_(False), torch.randn(1, 8, 511), []
        while len(seconds) < 600:
            start = time.perf_counter()
            model(batch).sum().item()
            seconds.append(time.perf_counter() - start)
            card.clock.idle(0.1)
        print("seconds:", seconds[1], max(seconds[-200:]))
    """
    job = Job(tmp_path, Model(cliffs=(cliff,)), script).command("apply", "--auto", "job.py")
    before, after = job.printed("seconds")
    assert before > 2 and after < 0.01


def test_auto_cures_the_speech_servers_search_at_each_length(tmp_path):
    script = (
        SPEECH_SERVER.partition("    def wait_until")[0]
        + """
    import random
    lengths = random.Random(0).sample(range(300, 1000), 70)
    seconds = [(speak(length), card.clock.idle(5.0))[0] for length in lengths]
    print("seconds:", seconds[0], max(seconds[-5:]))
    """
    )
    model = Model(
        flops_per_second=2e12, bytes_per_second=32e9, search_seconds=0.257, norm_search_seconds=0.785
    )
    job = Job(tmp_path, model, script).command("apply", "--auto", "job.py")
    before, after = job.printed("seconds")
    assert before > 2.3 and after < 0.3


def test_auto_cures_a_search_of_a_minute_at_each_size(tmp_path):
    script = (
        DECODER.partition("    start =")[0]
        + """
    import random
    sizes, seconds = [(height, width) for height in range(9, 17) for width in range(9, 17)], []
    for height, width in random.Random(0).sample(sizes, 20):
        start = time.perf_counter()
        with torch.no_grad():
            decoder(torch.randn(1, 4, height, width)).mean().item()
        seconds.append(time.perf_counter() - start)
    print("seconds:", seconds[0], max(seconds[-5:]))
    """
    )
    job = Job(tmp_path, Model(search_seconds=15.0, guess_seconds=0.5), script).command(
        "apply", "--auto", "job.py"
    )
    before, after = job.printed("seconds")
    assert before > 60 and after < 3


def test_a_job_that_fills_22_of_24_gb(tmp_path):
    cliff = Cliff((16, 16, 3, 3), 2 * 16 * 16 * 9 * 40 * 40, {"forward": 0.2})
    script = """
        model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.SiLU()).eval()
        card.allocate(int(20.8 * GB))  # The rest of the weights.
        for step in range(8):
            with torch.no_grad():
                model(torch.randn(1, 16, 40, 40)).mean().item()
        print("peak:", card.peak / GB)
    """
    job = Job(tmp_path, Model(cliffs=(cliff,), own_slowdown=1.2), script).run()
    assert job.printed("peak")[0] == pytest.approx(22, abs=0.1)
    assert job.warnings == {"naive-kernel", "slow-kernel"}
    assert job.fixes == {(CONVOLUTION, "matmul")} and job.gain > 5
    outcomes = {each["candidate"]: each["outcome"] for each in job.report["races"][0]["entrants"]}
    assert outcomes["no-miopen"] == "out of memory"  # It is the fastest, but unfolds the whole picture.
    assert not job.report["proof"].get("in_turns") and "failed" not in job.notes


def test_a_profiler_that_hangs_costs_seconds_and_is_named(tmp_path):
    script = """
        time.sleep(100)  # It loads its data.
        train(nn.LayerNorm(64), torch.randn(64, 64))
    """
    job = Job(tmp_path, Model(profiler="hangs"), script).run()
    assert "profiler" in job.notes and "real one is shorter" not in job.notes
    assert job.seconds < 3 * 105 + 60
