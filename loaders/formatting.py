"""Lays out figures as text, for reports and messages."""

from __future__ import annotations

from typing import Mapping

from tqdm import tqdm

_LABEL_WIDTH = 14


def ranked(shares: Mapping[str, float]) -> str:
    """Returns names with their percentages, the largest first."""
    names = sorted(shares, key=shares.__getitem__, reverse=True)
    return ", ".join(f"{name} {shares[name]:.0%}" for name in names if shares[name])


def table(rows: Mapping[str, str | None]) -> str:
    """Returns labels and their texts in two columns. Rows with nothing to say are left out."""
    indent = "\n" + " " * _LABEL_WIDTH
    return "\n".join(name.ljust(_LABEL_WIDTH) + text.replace("\n", indent) for name, text in rows.items() if text)


def format_bytes(count: float) -> str:
    """Returns a size such as "1.50GB"."""
    return tqdm.format_sizeof(count, "B") if count else "0B"
