"""Regions with native replay, on small models from Transformers, and through the real command."""

import contextlib
import io
import json
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from uncliff.model.plan import Region
from uncliff.pytorch.regions import modules
from uncliff.pytorch.regions.optimizers import apply_optimizer_regions
from uncliff.pytorch.regions.strategy import STRATEGIES

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")


def llama(layers, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


def test_a_loss_curve_of_200_steps_with_dropout_follows_stocks():
    def losses(model):
        optimizer, curve = torch.optim.AdamW(model.parameters(), 3e-3), []
        for step in range(200):
            tokens = (torch.randint(32, (4, 1)) + 3 * torch.arange(8 + step % 5)) % 32
            curve.append(loss := model(tokens, labels=tokens).loss)
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        return torch.stack(curve).detach()

    options = {"attention_dropout": 0.1, "use_cache": False}
    stock, model = losses(llama(2, **options)), llama(2, **options)
    with modules.running(type(model.model.layers[0]), STRATEGIES["replay"], dynamic=True) as runner:
        assert_close(losses(model), stock, rtol=2e-3, atol=1e-4)
    assert (runner.traces, runner.served, stock[-1] < stock[0] / 10) == (1, 400, True)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.SiLU())

    def forward(self, x):
        return x + nn.functional.dropout(self.layers(x), 0.1)


def test_a_checkpoint_from_the_middle_of_200_steps_resumes_without_uncliff():
    def train(model, optimizer):
        curve = []
        for _ in range(100):
            images = torch.randn(4, 4, 4, 4)
            curve.append(loss := nn.functional.mse_loss(model(images), images.flip(1)))
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        return torch.stack(curve).detach()

    def run(is_planned):
        torch.manual_seed(0)
        model, saved = Residual(), io.BytesIO()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        with contextlib.ExitStack() as undo:
            if is_planned:
                runner = undo.enter_context(modules.running(Residual, STRATEGIES["replay"]))
                apply_optimizer_regions(
                    [Region("optimizer", it, "fused", 2.0) for it in ("adam", "adamw")], undo
                )
            first = train(model, optimizer)
            torch.save((model, optimizer, torch.get_rng_state()), saved)
        assert not is_planned or runner.served == 100
        assert b"uncliff" not in saved.getvalue()
        model, optimizer, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        torch.set_rng_state(state)
        return first, train(model, optimizer), model.state_dict(), optimizer.state_dict()["state"]

    assert_close(run(True), run(False), rtol=1e-3, atol=1e-4, check_stride=True)


def test_a_fused_layer_accumulates_under_autocast_and_checkpointing():
    def gradients():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        for _ in range(2):
            x = torch.randn(2, 6, 16, requires_grad=True)
            with torch.autocast("cpu"):
                y = checkpoint(layer, x, use_reentrant=True)
            y.backward(torch.randn_like(y))
        return torch.cat([each.grad.flatten() for each in layer.parameters()]), torch.rand(2)

    stock, stocks_numbers = gradients()
    with modules.running(nn.TransformerEncoderLayer, STRATEGIES["replay"]) as runner:
        ours, numbers = gradients()
    assert (ours - stock).norm() < 0.02 * stock.norm()
    assert (runner.served, numbers.tolist()) == (4, stocks_numbers.tolist())


def test_decoding_takes_one_trace_for_all_layers_and_lengths():
    def logits(length):
        prompt = torch.arange(3, 3 + length)[None]
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        return model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)

    model = llama(6).eval()
    stock = [logits(length).logits for length in (5, 9)]
    with modules.running(type(model.model.layers[0]), STRATEGIES["replay"], dynamic=True) as runner:
        ours = [logits(length) for length in (5, 9)]
    assert_close([each.logits for each in ours], stock)
    assert (runner.traces, runner.served) == (2, 48)  # The other trace is of the prompt.
    assert not vars(ours[0].logits[0])


RANKS = """
    import os, sys, torch, torch.distributed as dist
    from torch import nn
    from uncliff.pytorch.regions import modules
    from uncliff.pytorch.regions.strategy import STRATEGIES
    import torch._dynamo

    def train(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
        shared, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(rank)
        for _ in range(3):
            with shared.no_sync():
                shared(torch.randn(4, 8)).square().mean().backward()
            shared(torch.randn(4, 8)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return shared.state_dict()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(not (child := os.fork()))
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    stock = train(rank)
    with modules.running(nn.Sequential, STRATEGIES["replay"]) as runner:
        torch.testing.assert_close(train(rank), stock)
    assert runner.served == 6
    dist.barrier()
    os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks fork, on Linux")
def test_two_ranks_of_ddp_train_as_on_stock(write, python):
    result = python(write("ranks.py", RANKS), env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr


LIGHT_STEPS = """
    import sys, torch, torch._dynamo
    from torch import nn

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.rand(16))

        def forward(self, given):
            x = given
            for _ in range(8):
                x = (x * self.gain + 0.5).tanh() - 0.1 * x
            return x + given

    data = torch.ones(2**26)  # Beside less, the tracer's own memory would be over a plan's limit.
    torch.manual_seed(0)
    model = nn.Sequential(*(Cell() for _ in range(60)))
    with torch.no_grad():
        for step in range(6):
            print(model(torch.randn(2, 16)).sum().item())
    print("uncliff.pytorch.regions.replay" in sys.modules)
"""


def test_a_block_is_chosen_raced_proven_reported_and_applied(write, uncliff_command, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write("cells.py", LIGHT_STEPS)
    result = uncliff_command("run", "--budget", 4, "--format", "json", "cells.py")
    report, plan = json.loads(result.stdout), json.loads((tmp_path / "uncliff.plan.json").read_text())
    assert [(each["target"], each["strategy"]) for each in plan["regions"]] == [("Cell", "replay")]
    (finding,) = (each for each in report["findings"] if each["code"] == "slow-module")
    assert (finding["layer"], finding["location"], finding["fixed_by"]) == ("Cell", "cells.py:10", "plan")
    assert "repaid after" in finding["fix"]
    assert any("Inductor was not tried" in each for each in report["notes"])
    assert report["proof"]["agreement"]["status"] == "agree"

    applied = uncliff_command("apply", "cells.py")
    *values, traced = applied.stdout.split()
    assert (applied.stderr, traced) == ("", "True")
    assert float(values[0]) == pytest.approx(float(result.stderr.split()[0]), rel=1e-4)
