"""Figures as people read them."""

from __future__ import annotations


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= (0.1 if unit == "s" else 0.9995 * scale):
            return f"{_three_digits(seconds / scale)} {unit}"
    return f"{seconds * 1e6:.0f} us"


def times(ratio: float) -> str:
    return f"{factor(ratio)}x"


def factor(ratio: float) -> str:
    return f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}" if ratio >= 1.995 else f"{ratio:.2f}"


def percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if share >= 0.0095 or share == 0
        else f"{share:.1%}"
        if share >= 0.001
        else "under 0.1%"
    )


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
