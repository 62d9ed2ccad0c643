"""Makes seeded calls of the fused operators, each beside the same function in stock's operators."""

import math
import random

import torch
import torch.nn.functional as F

from uncliff.pytorch.kernels.cpu.epilogue import Activation, Combination
from uncliff.pytorch.kernels.cpu.fused import losses, norms
from uncliff.pytorch.kernels.cpu.fused.attention import Options, attend


def both_passes(function, tensors, gradient):
    leaves = [each.detach().requires_grad_() for each in tensors]
    output = function(*leaves)
    return output, *torch.autograd.grad(output, leaves, gradient)


def masked_attention(choose):
    """Windows and padding leave whole blocks of keys to skip, and some queries with nothing to see."""
    queries, keys, width = choose([1, 2, 4, 5, 17, 70]), choose([1, 9, 97, 200]), choose([3, 8, 40, 72])
    tensors = [torch.randn(2, *each, width) for each in ((4, queries), (2, keys), (2, keys))]
    lead = torch.arange(keys) - torch.arange(queries)[:, None] * choose([0, 1, 3])
    hidden = (lead > choose([0, 50])) | (lead < torch.tensor([choose([-999, -9, 2]), -30]).view(2, 1, 1, 1))
    addend = choose([torch.zeros(1), torch.randn(4, 1, keys), torch.finfo().min * (lead.flip(1) < 1)])
    fill, hiding_flag, rate = choose([-math.inf, -1e9, -3.0]), choose([False, True]), choose([0, 0, 0.3])
    options = Options(0.2, False, True, hiding_flag, choose([False, True]), fill)
    flags = (hidden == hiding_flag).mT.contiguous().mT if choose([False, True]) else hidden == hiding_flag

    def stock(query, key, value):
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        scores = query @ key.mT * options.scale
        scores = (
            scores.masked_fill(hidden, fill) + addend
            if options.adds_to_fill
            else (scores + addend).masked_fill(hidden, fill)
        )
        return F.dropout(scores.softmax(-1), rate) @ value

    gradient, state, results = torch.randn_like(tensors[0]), torch.get_rng_state(), []
    for function in (lambda *given: attend(*given, options, (0, 2, 1, 3), addend, flags, rate), stock):
        torch.set_rng_state(state)
        results.append(both_passes(function, tensors, gradient))
    # Which gradients a NaN reaches depends on the keys that are skipped.
    return [each[:1] for each in results] if results[1][0].isnan().any() else results


def linear_loss(choose):
    rows, classes, smoothing = choose([1, 70]), choose([1, 7, 64, 1030]), choose([0.0, 0.1])
    tensors, targets = (
        [torch.randn(rows, 5), torch.randn(classes, 5), torch.randn(classes)],
        torch.randint(-1, classes, (rows,)),
    )
    functions = (
        choose(
            [
                lambda *given: losses.summed_linear_losses(*given, targets, -1, smoothing),
                lambda *given: losses.row_losses(F.linear(*given), targets, -1, smoothing).sum(),
            ]
        ),
        lambda *given: F.cross_entropy(
            F.linear(*given), targets, ignore_index=-1, reduction="sum", label_smoothing=smoothing
        ),
    )
    return [both_passes(each, tensors, torch.tensor(0.1)) for each in functions]


def activated_batch_norm(choose):
    shape = choose([2, 5]), 7, choose([3, 16, 49, 1030])
    input, residual, gradient = (torch.randn(shape) for _ in range(3))
    weight, bias, residual = torch.randn(7), torch.randn(7), choose([None, residual])
    activation, function = choose([(Activation.RELU, F.relu), (Activation.SILU, F.silu)])
    epilogue = activation, Combination.ALONE if residual is None else Combination.ADD_BEFORE, 0.0
    keeps = residual is not None and activation is Activation.SILU
    output, mean, inverse, _, _, before = norms.BATCH_NORM(
        input, weight, bias, None, None, 0.1, 1e-2, residual, *epilogue, keeps
    )
    at = None if residual is None else before if keeps else output
    slope = activation, Combination.TIMES_SLOPE, 0.0
    gradients = norms.BATCH_NORM_BACKWARD(
        gradient, input, mean, inverse, weight, bias, at, *slope, choose([False, True])
    )

    def stock(input, *parameters):
        return function(
            F.batch_norm(input, None, None, *parameters, True, eps=1e-2)
            + (0 if residual is None else residual)
        )

    return (output, *gradients[:3]), both_passes(stock, (input, weight, bias), gradient)


def activated_group_norm(choose):
    channels, channels_last = choose([6, 600]), choose([False, True])
    layout = torch.channels_last if channels_last else torch.contiguous_format
    input, weight = (
        torch.randn(2, channels, 3, choose([3, 91])).to(memory_format=layout),
        torch.randn(channels),
    )
    found = norms.GROUP_NORM(input, weight, None, 2, channels_last, 1e-2, Activation.SILU, 0, 0.0)[0]
    return found, F.silu(F.group_norm(input, 2, weight, eps=1e-2))


def results(seed, rounds):
    """Yields our results and stock's."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    for call in [*[masked_attention] * 4, linear_loss, activated_batch_norm, activated_group_norm] * rounds:
        yield call(choose)
