"""One entry serves attention and recurrent layers at other lengths, with the strides that stock gives there."""

import pytest
import torch
from msgspec.structs import replace

from benchmarks.triton_layers import Layer
from uncliff.model.machine import Machine
from uncliff.model.plan import PlanEntry
from uncliff.model.strides import row_major_outputs
from uncliff.operators.problem import ATTENTION, Problem
from uncliff.operators.sizes import UNBOUNDED, Reach, SizeRange, sizes_of
from uncliff.pytorch.hooks import attention
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.policies import planned
from uncliff.pytorch.tensors import describe


def called(operator, operands, **options):
    problem = Problem(operator, "cpu", tuple(map(describe, operands)), options | {"gradients": ()})
    with torch.no_grad():
        return problem, tuple(map(describe, stock_kernel(problem)(*operands)))


def attending(queries, keys, cache="grown", masked=False):
    query = torch.randn(2, queries, 4, 8).transpose(1, 2)
    key = torch.randn(2, 4, keys, 8) if cache == "grown" else torch.randn(2, 4, 64, 8)[:, :, :keys]
    mask = torch.zeros(2, 1, queries, keys) if masked else None
    return called(ATTENTION, (query, key, key, mask), dropout_p=0.0, is_causal=False, scale=None)


def recurring(kind, batch, length, **options):
    layer = getattr(torch.nn, kind.upper())(4, 6, 2, **options)
    input = torch.randn((batch, length, 4) if layer.batch_first else (length, batch, 4))
    states = [torch.zeros(4 if layer.bidirectional else 2, batch, 6)] * (2 if kind == "lstm" else 1)
    options = {"bidirectional": False, "batch_first": False} | options
    operands = (input, *states, *layer.parameters())
    return called(kind, operands, has_biases=True, num_layers=2, dropout=0.0, train=False, **options)


@pytest.fixture
def predicted(monkeypatch):
    """Gives the outputs that an entry for the first call expects of the second, or None if it does not serve it."""
    monkeypatch.setattr(planned, "_if_promising", lambda entry, problem: print)

    def predicted(raced, other):
        count = len(sizes_of(raced[0]))
        entry = PlanEntry("any", 2.0, *raced, reach=Reach(SizeRange((1,) * count, (UNBOUNDED,) * count), 0))
        found = planned.PlannedKernels([entry], Machine("", {}), pytest.fail).find(other[0])
        return found and found[1]

    return predicted


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("cache", ["grown", "sliced"])
@pytest.mark.parametrize(
    ("raced", "other"), [((1, 9), (1, 33)), ((12, 12), (40, 40))], ids=["token", "prompt"]
)
def test_attention_is_served_at_other_lengths(predicted, raced, other, cache, masked):
    other = attending(*other, cache, masked)
    assert predicted(attending(*raced, cache, masked), other) == other[1]


def test_attention_is_left_alone_where_its_layout_is_not_certain(predicted, monkeypatch):
    assert predicted(attending(1, 9), attending(9, 9)) is None
    monkeypatch.setattr(attention, "chosen_backend", lambda problem, operands: operands[1].shape[2] > 20)
    assert predicted(attending(1, 9), attending(1, 19)) and not predicted(attending(1, 9), attending(1, 21))


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"batch_first": True, "bidirectional": True}])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_recurrent_layer_is_served_at_other_sizes(predicted, kind, options):
    for raced, sizes in (((3, 7), (5, 20)), ((1, 7), (1, 20)), ((3, 7), (1, 20)), ((1, 7), (4, 1))):
        other = recurring(kind, *sizes, **options)
        outputs = predicted(recurring(kind, *raced, **options), other)
        assert outputs == other[1] or (outputs is None and (raced[0] == 1) != (sizes[0] == 1))


@pytest.mark.parametrize(("device", "served"), [("cuda:0", True), ("cpu", False)])
def test_a_winner_that_spares_a_search_serves_layers_at_which_it_is_poor(device, served):
    raced, narrow = (
        replace(Layer((1, 16, 9, 9), (channels, 16, 3, 3)).passes("float32", False)["forward"], device=device)
        for channels in (16, 2)
    )
    reach = Reach(SizeRange((1,) * 3, (UNBOUNDED,) * 3), 0, any_layer=True)
    entry = PlanEntry("matmul", 2.0, raced, row_major_outputs(raced), reach=reach)
    assert bool(planned.PlannedKernels([entry], Machine("", {}), pytest.fail).find(narrow)) is served
