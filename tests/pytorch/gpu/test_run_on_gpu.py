"""The whole command, on a real GPU."""

import json

SCRIPT = """
    import sys

    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Conv2d(16, 16, 9, padding=4, groups=16)

        def forward(self, images):
            heads = self.wide(images)[:, :4].contiguous()
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    torch.manual_seed(0)
    model = Net().to(sys.argv[1])
    for step in range(5):
        model(torch.randn(4, 16, 24, 24).to(sys.argv[1])).square().mean().backward()
"""

RUN = """
    import sys

    from uncliff.inprocess.events import Limit
    from uncliff.run.proof.gpu_experiments import observe_gpu
    from uncliff.run.planning.planning import Options, evidence_from, make_plan
    from uncliff.run.recording.runner import ScriptRunner
    from uncliff.run.recording.script import Script
    from uncliff.formats.storage import to_json
    from uncliff.rules.reporting import report_of

    runner = ScriptRunner(Script("train.py", (sys.argv[1],)))
    first = runner.capture(Limit(120, 120))
    evidence = evidence_from(first)
    observe_gpu(evidence, first, runner.repeat, print)
    make_plan(evidence, Options(budget_seconds=30), lambda *_: None)
    evidence.unproven = "this test stops here"
    open("report.json", "w").write(to_json(report_of(evidence, "train.py", None)))
"""


def test_a_script_is_profiled_observed_raced_and_tied_to_its_kernels(real_gpu, write, python, tmp_path):
    write("train.py", SCRIPT)
    result = python(write("steps.py", RUN), real_gpu)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    step, operators = report["profile"]["step"], report["profile"]["operators"]
    assert step["gpu_wait_seconds"] is not None and step["heavy_operator_seconds"] <= step["seconds"]
    assert any(race.get("timed_on_gpu") for race in report["races"])
    assert not [
        each
        for race in report["races"]
        for each in race["entrants"]
        if each["outcome"] in ("crashed", "hung")
    ]
    if not real_gpu.startswith("mps"):
        (attention,) = [
            each for each in operators if each["problem"]["operator"] == "scaled_dot_product_attention"
        ]
        assert ([site["pass"] for site in attention["sites"]], attention["calls_per_step"]) == (
            ["forward", "backward"],
            1,
        )
    if step["gpu_launches"]:
        assert 0 < step["gpu_busy_seconds"] <= step["seconds"]
        assert operators[0]["kernels"]
