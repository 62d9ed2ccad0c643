"""Describes LSTM and GRU, as a whole network or as one direction of one oneDNN layer."""

from __future__ import annotations

import math

from uncliff.operators.family import Axes, Axis, Family, Structure, axes_of, by
from uncliff.operators.problem import Problem

ONEDNN_LAYERS = ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")


def _network(problem: Problem) -> Structure:
    input = axes_of(problem.operand(0))
    tokens = math.prod(problem.operand(0).shape[:-1])
    operands: list[Axes | None] = [input, *[None] * (len(problem.operands) - 1)]
    if problem.operator in ONEDNN_LAYERS:
        passes = 1 if problem.operator == "mkldnn_rnn_layer" else 2
        flops = 2 * tokens * (problem.operand(1).elements + problem.operand(2).elements) * passes
        return Structure(operands, [input], input[:-1], strides="unknown", flops=flops)
    # A weight is in a forward product, in one for its input's gradient, and in one for its own.
    followed = problem.numbers("gradients") if problem.options.get("gradients") else ()
    weights = [(place, each) for place, each in enumerate(problem.operands) if each and len(each.shape) == 2]
    flops = 0
    for place, weight in weights:
        passes_back = 0 in followed if place == weights[0][0] else bool(followed)
        flops += 2 * tokens * weight.elements * (1 + passes_back + (place in followed))
    shapes = f"{by(problem.operand(0).shape)} to {problem.operand(1).shape[-1]} hidden units"
    if len(input) != 3:
        return Structure(operands, [input], input[:-1], strides="unknown", flops=flops, shapes=shapes)
    batch = input[0 if problem.options.get("batch_first") else 1]
    states: list[Axes] = [
        (Axis(each.shape[0]), batch, Axis(each.shape[2]))
        for each in problem.operands[1:]
        if each and len(each.shape) == 3
    ]
    operands[1 : 1 + len(states)] = states
    width = problem.operand(1).shape[-1] * (2 if problem.options.get("bidirectional") else 1)
    outputs = [(*input[:-1], Axis(width)), *states]
    return Structure(operands, outputs, input[:-1], strides="by order", flops=flops, shapes=shapes)


LSTM = Family("LSTM", "lstm mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", _network, aliases="_lstm_mps")
GRU = Family("GRU", "gru", structure=_network)
FAMILIES = (
    LSTM,
    GRU,
    Family("recurrent layer", aliases="_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward"),
)
