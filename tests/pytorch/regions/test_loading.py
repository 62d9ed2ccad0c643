"""What a first trace loads, and what the script finds afterwards."""

import subprocess
import sys

import pytest

from uncliff.pytorch.regions import modules

SCRIPT = """
import importlib.util, sys, psutil, torch
from uncliff.pytorch.regions.modules import running
from uncliff.pytorch.regions.strategy import build_eager

with running(torch.nn.Tanh, build_eager) as runner:
    torch.nn.Tanh()(torch.ones(2, 2))
assert runner.served == 1 and "networkx" not in sys.modules
if sys.platform == "linux" and importlib.util.find_spec("triton"):
    (library,) = (each for each in psutil.Process().memory_maps() if "libtriton" in each.path)
    assert library.rss < 2**24, library
    import triton

    assert triton.language.dtype in torch._dynamo.utils.common_constant_types
    assert triton._C.libtriton.ir.context() is not None

from torch._functorch._activation_checkpointing import graph_info_provider

assert graph_info_provider.nx.DiGraph is sys.modules["networkx"].DiGraph
assert sys.modules["networkx"].__file__
assert torch.compile(torch.sin, backend="aot_eager")(torch.zeros(2)).tolist() == [0, 0]
"""


@pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")
def test_a_trace_leaves_networkx_and_llvm_out_of_memory_and_both_still_work():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
