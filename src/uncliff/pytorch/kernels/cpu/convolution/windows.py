"""Finds which positions and taps of a convolution meet, along one spatial axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from uncliff.operators.convolution import Convolution


@dataclass(frozen=True)
class Sweep:
    """Describes a run of positions and taps. For every position p, phase f and tap t:

    target[target + p * target_step + f] += source[source + p * source_step + t * tap_spacing]
                                            * weight[weight + t * weight_step + f]
    """

    positions: int
    phases: int
    taps: int
    target: int
    target_step: int
    source: int
    source_step: int
    tap_spacing: int
    weight: int
    weight_step: int


def forward_sweeps(layer: Convolution, axis: int, outputs: range) -> list[Sweep]:
    stride = layer.stride[axis]
    return [
        Sweep(
            positions=len(outputs),
            phases=1,
            taps=layer.kernel[axis],
            target=outputs.start,
            target_step=1,
            source=outputs.start * stride - layer.padding[axis],
            source_step=stride,
            tap_spacing=layer.dilation[axis],
            weight=0,
            weight_step=1,
        )
    ]


def backward_sweeps(layer: Convolution, axis: int, inputs: range) -> list[Sweep]:
    """Gives the input gradient's sweeps along one axis.

    Each phase of the stride is reached by taps of its own, so no zeros need to be inserted.

    Neighbouring phases that read the same outputs share one sweep.
    """
    stride, dilation, kernel = layer.stride[axis], layer.dilation[axis], layer.kernel[axis]
    if dilation == 1 and (layer.in_size if layer.transposed else layer.out_size)[axis] == 1:
        # With one output any stride will do. This one gives each input its one tap, and no padding.
        stride = max(inputs.stop + layer.padding[axis], kernel)
    period = stride // math.gcd(stride, dilation)
    first_taps = {tap * dilation % stride: tap for tap in range(min(period, kernel))}
    sweeps: list[Sweep] = []
    for target in inputs[:stride]:
        padded = target + layer.padding[axis]
        tap = first_taps.get(padded % stride)
        sweep = Sweep(
            positions=len(range(target, inputs.stop, stride)),
            phases=1,
            taps=0 if tap is None else len(range(tap, kernel, period)),
            target=target,
            target_step=stride,
            source=0 if tap is None else (padded - tap * dilation) // stride,
            source_step=1,
            tap_spacing=-dilation * period // stride,
            weight=tap or 0,
            weight_step=period,
        )
        if sweeps and _continues(sweeps[-1], sweep):
            sweeps[-1] = replace(sweeps[-1], phases=sweeps[-1].phases + 1)
        else:
            sweeps.append(sweep)
    return sweeps


def _continues(earlier: Sweep, later: Sweep) -> bool:
    alike = (earlier.positions, earlier.taps, earlier.source) == (later.positions, later.taps, later.source)
    return alike and (later.taps == 0 or later.weight == earlier.weight + earlier.phases)


def covering(sweeps: list[Sweep]) -> Sweep:
    """Gives a sweep with no taps, over all the targets of these."""
    positions = sum(each.positions * each.phases for each in sweeps)
    return replace(sweeps[0], positions=positions, phases=1, taps=0, target_step=1)


def source_range(sweeps: list[Sweep]) -> range:
    """Gives the positions that are read, padding included."""
    ends = [
        sweep.source + position * sweep.source_step + tap * sweep.tap_spacing
        for sweep in sweeps
        for position in (0, sweep.positions - 1)
        for tap in (0, sweep.taps - 1)
        if sweep.taps
    ]
    return range(min(ends, default=0), max(ends, default=0) + 1)
