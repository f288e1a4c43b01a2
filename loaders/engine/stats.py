"""Counts, and time per stage."""

from __future__ import annotations

from dataclasses import dataclass

STAGES = ("read", "decode", "transform", "resize", "write", "tokenize", "generate")


@dataclass
class Stats:
    """Totals over delivered batches. Stage times are in seconds, summed over the workers."""

    samples: int = 0
    replaced: int = 0
    truncated: int = 0
    uncaptioned: int = 0
    read: float = 0.0
    decode: float = 0.0
    transform: float = 0.0
    resize: float = 0.0
    write: float = 0.0
    tokenize: float = 0.0
    generate: float = 0.0
    waiting: float = 0.0  # spent by the caller, inside next()

    def add(self, other: Stats) -> None:
        totals = vars(self)
        for name, value in vars(other).items():
            totals[name] += value
