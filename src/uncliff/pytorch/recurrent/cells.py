"""Provides the loops over time. They see contiguous float32 tensors, time first, and run below autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from uncliff.pytorch.candidates.support.products import Affine
from uncliff.pytorch.kernels.cpu.recurrence import recur

StateTensors = Sequence[Tensor]


@dataclass(frozen=True)
class Gradients:
    input_gates: Tensor  # Of the input's share of the gates, before their activations.
    hidden_gates: Tensor
    states: StateTensors


@dataclass(frozen=True)
class RecurrentCell:
    """A kind of cell. `forward` gives each state's history, initial value first, then what `backward` needs."""

    operator: str
    forward: Callable[[Tensor, StateTensors, Tensor, Tensor | None], StateTensors]
    backward: Callable[[StateTensors, Tensor, Tensor, StateTensors], Gradients]


def _history(initial: Tensor, steps: int) -> Tensor:
    history = initial.new_empty(steps + 1, *initial.shape)
    history[0] = initial
    return history


def _sigmoid_slope(scale: Tensor, sigmoid: Tensor, out: Tensor) -> None:
    torch.ops.aten.sigmoid_backward.grad_input(scale, sigmoid, grad_input=out)


def _tanh_slope(scale: Tensor, tanh: Tensor, out: Tensor) -> None:
    torch.ops.aten.tanh_backward.grad_input(scale, tanh, grad_input=out)


def _lstm_forward(
    product: Affine, gates: Tensor, states: StateTensors, weight: Tensor, bias: Tensor | None
) -> StateTensors:
    hidden, memory = (_history(state, len(gates)) for state in states)
    if bias is not None:
        gates += bias
    size, transposed = hidden.shape[2], weight.t()
    h, c = hidden.unbind(), memory.unbind()
    i, f, g, o = (each.unbind() for each in gates.chunk(4, 2))
    both_first = gates[..., : 2 * size].unbind()
    for t, step in enumerate(gates):
        step.add_(product(h[t], transposed, None))
        both_first[t].sigmoid_()
        torch.mul(f[t], c[t], out=c[t + 1]).addcmul_(i[t], g[t].tanh_())
        torch.tanh(c[t + 1], out=h[t + 1]).mul_(o[t].sigmoid_())
    return hidden, memory, gates


def _lstm_backward(
    product: Affine, saved: StateTensors, weight: Tensor, of_output: Tensor, of_states: StateTensors
) -> Gradients:
    _, memory, gates = saved
    i, f, g, o = gates.chunk(4, 2)
    squashed, result = memory[1:].tanh(), torch.empty_like(gates)
    # Whatever does not depend on the next step is done for all steps at once.
    of_i, of_f, of_g, of_o = result.chunk(4, 2)
    _sigmoid_slope(g, i, of_i)
    _sigmoid_slope(memory[:-1], f, of_f)
    _tanh_slope(i, g, of_g)
    _sigmoid_slope(squashed, o, of_o)
    _tanh_slope(o, squashed, squashed)
    through_memory = result.unflatten(2, (4, -1))[:, :, :3].transpose(1, 2)

    of_hidden, of_memory = of_states[0], of_states[1].clone()
    steps = zip(result, through_memory, of_o, squashed, f, of_output, strict=True)
    for step, first_three, last, memory_slope, forget, of_step in reversed(list(steps)):
        of_hidden = of_hidden + of_step
        first_three.mul_(of_memory.addcmul_(of_hidden, memory_slope))
        last.mul_(of_hidden)
        of_memory.mul_(forget)
        of_hidden = product(step, weight, None)
    return Gradients(result, result, (of_hidden, of_memory))


def _gru_forward(
    product: Affine, gates: Tensor, states: StateTensors, weight: Tensor, bias: Tensor | None
) -> StateTensors:
    hidden = _history(states[0], len(gates))
    size, transposed = hidden.shape[2], weight.t()
    recalled = torch.empty_like(hidden[1:])  # The hidden share of the new gate, which the reset gate scales.
    h = hidden.unbind()
    r, z, n = (each.unbind() for each in gates.chunk(3, 2))
    for t, (both_first, recall) in enumerate(zip(gates[..., : 2 * size], recalled, strict=True)):
        share, last_share = product(h[t], transposed, bias).split_with_sizes((2 * size, size), 1)
        both_first.add_(share).sigmoid_()
        n[t].addcmul_(r[t], recall.copy_(last_share)).tanh_()
        torch.sub(h[t], n[t], out=h[t + 1]).mul_(z[t]).add_(n[t])
    return hidden, recalled, gates


def _gru_backward(
    product: Affine, saved: StateTensors, weight: Tensor, of_output: Tensor, of_states: StateTensors
) -> Gradients:
    hidden, recalled, gates = saved
    r, z, n = gates.chunk(3, 2)
    result, new_slope = torch.empty_like(gates), 1 - z
    of_r, of_z, of_recalled = result.chunk(3, 2)
    _tanh_slope(new_slope, n, new_slope)
    _sigmoid_slope(new_slope * recalled, r, of_r)
    _sigmoid_slope(hidden[:-1] - n, z, of_z)
    torch.mul(new_slope, r, out=of_recalled)
    by_gate = result.unflatten(2, (3, -1)).transpose(1, 2)

    of_hidden = of_states[0]
    steps = zip(result, by_gate, new_slope, z, of_output, strict=True)
    for step, all_three, of_new, update, of_step in reversed(list(steps)):
        of_hidden = of_hidden + of_step
        all_three.mul_(of_hidden)
        of_new.mul_(of_hidden)
        of_hidden = product(step, weight, None).addcmul_(of_hidden, update)
    return Gradients(torch.cat((of_r, of_z, new_slope), 2), result, (of_hidden,))


def cells_on(product: Affine) -> dict[str, RecurrentCell]:
    """Gives the cells that are written in PyTorch's operators, around a library's product."""
    return {
        "lstm": RecurrentCell("lstm", partial(_lstm_forward, product), partial(_lstm_backward, product)),
        "gru": RecurrentCell("gru", partial(_gru_forward, product), partial(_gru_backward, product)),
    }


def _native_forward(gates: Tensor, states: StateTensors, weight: Tensor, bias: Tensor | None) -> StateTensors:
    hidden, *memory = (_history(state, len(gates)) for state in states)
    kept = memory[0] if memory else torch.empty_like(hidden[1:])
    recur(weight, gates, hidden, kept, bias, backward=False)
    return hidden, kept, gates


def _native_backward(
    saved: StateTensors, weight: Tensor, of_output: Tensor, of_states: StateTensors
) -> Gradients:
    # A hook on saved tensors may give them back in another layout or dtype.
    hidden, kept, gates = (each.float().contiguous() for each in saved)
    of_hidden, *of_memory = carried = [each.clone() for each in of_states]
    of_gates = torch.empty_like(gates)
    of_shares = of_gates if of_memory else torch.empty_like(gates)
    gradients = of_output, of_hidden, of_memory[0] if of_memory else None, of_gates, of_shares
    recur(weight, gates, hidden, kept, *gradients, backward=True)
    return Gradients(of_gates, of_shares, carried)


NATIVE_CELLS = {name: RecurrentCell(name, _native_forward, _native_backward) for name in ("lstm", "gru")}
