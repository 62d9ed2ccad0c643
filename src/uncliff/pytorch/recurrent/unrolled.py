"""Computes a recurrent network as a loop over time, with every product that can be made for all steps at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uncliff.pytorch.candidates.support.products import Affine
from uncliff.pytorch.hooks.dynamo import hidden
from uncliff.pytorch.hooks.substitute import below_autograd
from uncliff.pytorch.recurrent.cells import RecurrentCell
from uncliff.pytorch.recurrent.eligibility import are_plain
from uncliff.pytorch.recurrent.network import Network, call_composite


def unrolled(
    network: Network, cell: RecurrentCell, all_steps: Affine, *operands: Tensor
) -> tuple[Tensor, ...]:
    """Runs the network, differentiably. Half precision is computed in float32 within each layer."""
    sequence = operands[0].transpose(0, 1) if network.batch_first else operands[0]
    final_states = []
    for layer in range(network.layers):
        outputs = []
        for reverse in range(network.directions):
            index = layer * network.directions + reverse
            states, parameters = network.cell(operands, index)
            output, *finals = _Sweep.apply(  # type: ignore[no-untyped-call]
                _Method(cell, all_steps, len(states)),
                sequence.flip(0) if reverse else sequence,
                *(state[index] for state in states),
                *parameters,
            )
            outputs.append(output.flip(0) if reverse else output)
            final_states.append(finals)
        sequence = torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
    stacked = (torch.stack(each) for each in zip(*final_states, strict=True))
    return (sequence.transpose(0, 1) if network.batch_first else sequence, *stacked)


@dataclass(frozen=True)
class _Method:
    cell: RecurrentCell
    all_steps: Affine
    states: int


class _Sweep(torch.autograd.Function):
    """One direction of one layer. Its backward pass needs nothing of the plan that chose it."""

    @staticmethod
    def forward(ctx: Any, method: _Method, *operands: Tensor) -> tuple[Tensor, ...]:
        with below_autograd():
            input, *rest = map(_working, operands)
            input_weight, hidden_weight, *biases = rest[method.states :]
            input_bias, hidden_bias = biases or (None, None)
            gates = method.all_steps(input.flatten(0, 1), input_weight.t(), input_bias)
            gates = gates.contiguous().unflatten(0, input.shape[:2])
            saved = method.cell.forward(gates, rest[: method.states], hidden_weight, hidden_bias)
            # Copies, which the script is free to change in place.
            results = (saved[0][1:], *(history[-1] for history in saved[: method.states]))
            results = tuple(each.to(operands[0].dtype, copy=True) for each in results)
        ctx.method, ctx.operand_count = method, len(operands)
        ctx.save_for_backward(*operands, *saved)
        return results

    @staticmethod
    @hidden
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        operands, saved = tensors[: ctx.operand_count], tensors[ctx.operand_count :]
        if torch.is_grad_enabled() or not are_plain(of_results):
            return None, *_stock_gradients(ctx.method, operands, of_results, needed)
        with below_autograd():
            gradients = _gradients(ctx.method, operands, saved, of_results, needed)
            return None, *(None if each is None else each.to(operands[0].dtype) for each in gradients)


def _working(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def _gradients(
    method: _Method,
    operands: Sequence[Tensor],
    saved: Sequence[Tensor],
    of_results: Sequence[Tensor],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    input, (input_weight, hidden_weight) = operands[0], operands[1 + method.states :][:2]
    of_output, *of_states = map(_working, of_results)
    found = method.cell.backward(saved, _working(hidden_weight), of_output, of_states)
    of_input_gates, of_hidden_gates = found.input_gates.flatten(0, 1), found.hidden_gates.flatten(0, 1)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return method.all_steps(left, _working(right).flatten(0, -2), None).contiguous()

    of_input_bias = functools.cache(lambda: of_input_gates.sum(0))
    recipes: tuple[Callable[[], Tensor], ...] = (
        lambda: product(of_input_gates, input_weight).view(input.shape),
        *(state.contiguous for state in found.states),
        lambda: product(of_input_gates.t(), input),
        lambda: product(of_hidden_gates.t(), saved[0][:-1]),
        of_input_bias,
        lambda: (
            of_input_bias().clone() if found.hidden_gates is found.input_gates else of_hidden_gates.sum(0)
        ),
    )
    return [recipe() if wanted else None for recipe, wanted in zip(recipes, needed, strict=False)]


def _stock_gradients(
    method: _Method, operands: Sequence[Tensor], of_results: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Repeats the forward pass on stock, whose gradients can be differentiated and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Aliases, or an input computed from these same weights would count twice.
        input, *rest = aliases = [each.view_as(each) for each in operands]
        states, parameters = [each[None] for each in rest[: method.states]], rest[method.states :]
        options = (len(parameters) > 2, 1, 0.0, True, False, False)
        output, *finals = call_composite(
            method.cell.operator, input, states if len(states) > 1 else states[0], parameters, *options
        )
        wanted = [alias for alias, is_needed in zip(aliases, needed, strict=True) if is_needed]
        results = (output, *(each[0] for each in finals))
        found = iter(torch.autograd.grad(results, wanted, of_results, create_graph=differentiable))
    return [next(found) if is_needed else None for is_needed in needed]
