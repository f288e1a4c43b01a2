"""Counts, and time per stage."""

from __future__ import annotations

from dataclasses import dataclass

STAGES = ("read", "decode", "transform", "resize", "write", "tokenize", "generate", "cache")


@dataclass
class Stats:
    """Totals over delivered batches. Stage times are in seconds, summed over the workers."""

    samples: int = 0
    replaced: int = 0
    truncated: int = 0
    uncaptioned: int = 0
    cached: int = 0  # samples whose pixels or latents came from the cache
    kept: int = 0  # entries added to the cache
    read: float = 0.0
    decode: float = 0.0
    transform: float = 0.0
    resize: float = 0.0
    write: float = 0.0
    tokenize: float = 0.0
    generate: float = 0.0
    cache: float = 0.0
    encode: float = 0.0  # in a cache's encoders, on the caller's thread
    waiting: float = 0.0  # spent by the caller, inside next()

    @property
    def working(self) -> float:
        """The workers' seconds in all stages."""
        return float(sum(map(vars(self).__getitem__, STAGES)))

    def add(self, other: Stats) -> None:
        totals = vars(self)
        for name, value in vars(other).items():
            totals[name] += value
