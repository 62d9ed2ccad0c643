"""LSTM and GRU under a plan, against stock in float64."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from uncliff.operators.cost import flops
from uncliff.operators.problem import Problem
from uncliff.pytorch.candidates.recurrent import CANDIDATES
from uncliff.pytorch.hooks import dispatch
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute
from uncliff.pytorch.racing.both_passes import with_backward
from uncliff.pytorch.racing.reference import Reference
from uncliff.pytorch.tensors import Kernel, describe

both_kinds = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])


class _Forced:
    def __init__(self, name: str) -> None:
        self._candidate = next(each for each in CANDIDATES if each.name == name)
        self.calls: list[tuple[Problem, tuple[Tensor, ...]]] = []

    def kernel_for(self, problem: Problem, stock: Callable[[], Kernel]) -> Kernel | None:
        if problem.operator not in ("lstm", "gru"):
            return None
        kernel = self._candidate.build(problem)
        if kernel is None:
            pytest.skip("its library is not installed")

        def run(*operands: Tensor) -> Any:
            self.calls.append((problem, operands))
            return substitute(kernel, tuple(map(describe, stock()(*operands))))(*operands)

        return run


@contextlib.contextmanager
def _forced(name: str = "recurrent-loop") -> Iterator[_Forced]:
    dispatch.set_policy(policy := _Forced(name), ["lstm", "gru"])
    try:
        yield policy
    finally:
        dispatch.set_policy(None)


@pytest.fixture(autouse=True)
def _seeded() -> None:
    torch.manual_seed(0)


def _flat(result: Any) -> list[Tensor]:
    output, states = result
    return [output, *states] if isinstance(states, tuple) else [output, states]


def _loss(outputs: list[Tensor]) -> Tensor:
    return torch.stack([(each.double() + 0.5).square().sum() for each in outputs]).sum()


def _both_passes(layer: nn.RNNBase, input: Tensor, states: Tensor) -> list[Tensor]:
    dtype = layer.weight_hh_l0.dtype
    input, states = (each.to(dtype).detach().requires_grad_() for each in (input, states))
    outputs = _flat(layer(input, tuple(states) if isinstance(layer, nn.LSTM) else states[0]))
    return [*outputs, *torch.autograd.grad(_loss(outputs), [input, states, *layer.parameters()])]


def _assert_near(actual: Any, exact: Any, dtype: torch.dtype = torch.float32) -> None:
    allowed = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 2)
    for one, other in zip(actual, exact, strict=True):
        assert one.shape == other.shape
        assert (one.double() - other).norm() <= allowed * other.norm()


def _in_float64(layer: nn.RNNBase) -> nn.RNNBase:
    return copy.deepcopy(layer).double()


@both_kinds
@pytest.mark.parametrize("name", [each.name for each in CANDIDATES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_outputs_and_gradients_agree_with_float64(kind: Any, name: str, dtype: torch.dtype) -> None:
    sizes = itertools.cycle([(5, 3, 7, 18), (1, 1, 6, 9), (4, 1, 20, 33), (2, 45, 5, 141), (3, 2, 4, 8)])
    for layers, bias, batch_first, both in itertools.product((1, 2), *[(False, True)] * 3):
        steps, batch, features, size = next(sizes)
        layer = kind(features, size, layers, bias, batch_first, bidirectional=both).to(dtype)
        input = torch.randn(steps, batch, 2 * features).to(dtype)[..., ::2]
        input = input.transpose(0, 1) if batch_first else input
        states = torch.randn(2, layers * (1 + both), batch, size).to(dtype)
        with _forced(name) as policy:
            actual = _both_passes(layer, input, states)
        assert policy.calls
        assert {each.dtype for each in actual} == {dtype}
        _assert_near(actual, _both_passes(_in_float64(layer), input, states), dtype)


@both_kinds
@pytest.mark.parametrize("threads", [1, 3, 6])
def test_long_sequences_agree_however_the_threads_share_them(kind: Any, threads: int) -> None:
    """These pack their weights. The threads share out units, samples or both."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for steps, batch, size in ((9, 7, 150), (8, 3, 389), (8, 10, 145), (11, 13, 37)):
            layer, states = kind(5, size), torch.randn(2, 1, batch, size)
            input = torch.randn(steps, batch, 5)
            with _forced("recurrent-native"):
                actual = _both_passes(layer, input, states)
            _assert_near(actual, _both_passes(_in_float64(layer), input, states))
    finally:
        torch.set_num_threads(before)


@both_kinds
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_outputs_keep_stocks_strides(kind: Any, mode: Any) -> None:
    layer, input = kind(4, 6, batch_first=True), torch.randn(3, 5, 4)
    with mode():
        stock = _flat(layer(input))
        with _forced() as policy:
            actual = _flat(layer(input))
    assert policy.calls
    assert [(a.stride(), a.requires_grad) for a in actual] == [(s.stride(), s.requires_grad) for s in stock]
    _assert_near(actual, _flat(_in_float64(layer)(input.double())))


def _changed_in_place(layer: nn.RNNBase, input: Tensor) -> Tensor:
    output = layer(input)[0]
    return (output.relu() if input.dtype == torch.float64 else output.relu_()).sum()


def _gradient_penalty(layer: nn.RNNBase, input: Tensor) -> Tensor:
    twice = layer(layer(input)[0])[0]
    gradients = torch.autograd.grad(twice.square().sum(), [input, *layer.parameters()], create_graph=True)
    return _loss(list(gradients))


_LOSSES: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "plain": lambda layer, input: _loss(_flat(layer(input))),
    "final state only": lambda layer, input: _flat(layer(input))[-1].sum(),
    "unbatched": lambda layer, input: _loss(_flat(layer(input[:, 0]))),
    "changed in place": _changed_in_place,
    "double backward": _gradient_penalty,
    "checkpoint": lambda layer, input: checkpoint(layer, input, use_reentrant=False)[0].sum(),
    "reentrant checkpoint": lambda layer, x: checkpoint(lambda x: layer(x)[0], x, use_reentrant=True).sum(),
    "compiled": lambda layer, x: torch.compile(lambda x: layer(x.sin())[0].sum(), backend="aot_eager")(x),
}


@both_kinds
@pytest.mark.parametrize("loss", _LOSSES)
@pytest.mark.parametrize("plan_ends_early", [False, True])
def test_gradients_however_autograd_is_used(kind: Any, loss: str, plan_ends_early: bool) -> None:
    layer, input = kind(6, 6), torch.randn(4, 3, 6, requires_grad=True)
    exact, exact_input = _in_float64(layer), input.detach().double().requires_grad_()
    _LOSSES[loss](exact, exact_input).backward()
    with _forced() as policy:
        value = _LOSSES[loss](layer, input)
        if plan_ends_early:
            dispatch.set_policy(None)
        value.backward()
    assert bool(policy.calls) == (loss != "checkpoint")
    _assert_near(
        [each.grad for each in (input, *layer.parameters())],
        [each.grad for each in (exact_input, *exact.parameters())],
    )


def test_batched_gradients() -> None:
    layer, input = nn.GRU(3, 4), torch.randn(2, 2, 3)
    exact = _in_float64(layer)
    with _forced():
        actual = torch.autograd.functional.jacobian(lambda x: layer(x)[0], input, vectorize=True)
    _assert_near([actual], [torch.autograd.functional.jacobian(lambda x: exact(x)[0], input.double())])


@both_kinds
def test_backward_inside_autocast_keeps_float32(kind: Any) -> None:
    layer, input = kind(6, 6), torch.randn(4, 3, 6)
    exact = _in_float64(layer)
    exact(input.double())[0].sum().backward()
    with _forced():
        value = layer(input)[0].sum()
        with torch.autocast("cpu"):
            value.backward()
    _assert_near([each.grad for each in layer.parameters()], [each.grad for each in exact.parameters()])


@both_kinds
def test_nan_stays_in_its_own_sequence(kind: Any) -> None:
    layer, input, states = kind(4, 6), torch.randn(5, 3, 4), torch.randn(2, 1, 3, 6)
    input[2, 1, 0] = torch.nan
    with _forced():
        actual = _both_passes(layer, input, states)
    for one, other in zip(actual, _both_passes(_in_float64(layer), input, states), strict=True):
        assert torch.equal(one.isnan(), other.isnan())


def _under_autocast(input: Tensor) -> Tensor:
    with torch.autocast("cpu"):
        return nn.GRU(4, 6)(input)[0]


_LEFT_TO_STOCK: dict[str, Callable[[Tensor], Tensor]] = {
    "dropout": lambda input: nn.LSTM(4, 6, 2, dropout=0.5)(input)[0],
    "projection": lambda input: nn.LSTM(4, 6, proj_size=3)(input)[0],
    "packed": lambda input: nn.GRU(4, 6)(nn.utils.rnn.pack_padded_sequence(input, [5, 3, 2]))[0].data,
    "empty batch": lambda input: nn.GRU(4, 6)(input[:, :0])[0],
    "autocast": _under_autocast,
    "functorch": lambda input: (lambda layer: torch.func.grad(lambda x: layer(x)[0].sum()))(nn.GRU(4, 6))(
        input
    ),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", _LEFT_TO_STOCK)
def test_what_cannot_be_matched_is_left_to_stock(case: str) -> None:
    input = torch.randn(5, 3, 4)
    torch.manual_seed(1)
    stock = _LEFT_TO_STOCK[case](input)
    torch.manual_seed(1)
    with _forced() as policy:
        assert torch.equal(_LEFT_TO_STOCK[case](input), stock)
    assert not policy.calls


@both_kinds
def test_a_race_checks_every_output_and_gradient(kind: Any) -> None:
    with _forced() as policy:
        kind(5, 40, 2, batch_first=True, bidirectional=True)(torch.randn(3, 4, 5))
    problem, operands = policy.calls[0]
    reference = Reference(problem, operands)
    result = with_backward(problem, stock_kernel(problem))(*operands)
    assert len(result) == len(operands) and reference.error(result) < 2e-6
    for index, each in enumerate(result):
        assert reference.error((*result[:index], each * 1.01, *result[index + 1 :])) > 5e-3


def test_flops_count_both_passes() -> None:
    layer, input = nn.GRU(4, 6), torch.randn(5, 3, 4)
    with _forced() as policy:
        layer(input)
        with torch.no_grad():
            layer(input)
    assert [flops(problem) for problem, _ in policy.calls] == [30 * 18 * (2 * 4 + 3 * 6), 30 * 18 * 10]
