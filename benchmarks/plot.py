"""The plot of benchmarks.peers."""

from __future__ import annotations

import statistics
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = {"ours": "#1f6fb2", "peer": "#d9822b", "limit": "#a6a6a6"}


def plot_rates(rates: dict[str, dict[str, list[float]]], path: Path) -> None:
    """A column for each dataset: without a cache above, and with one below."""
    figure = Figure(figsize=(5.5 * len(rates), 5.2), layout="constrained")
    columns = figure.subplots(2, len(rates), squeeze=False, height_ratios=(2, 1)).T
    for (title, runs), column in zip(rates.items(), columns):
        for axes, cached in zip(column, (False, True)):
            shown = {name: each for name, each in runs.items() if ("cached" in name or "gather" in name) == cached}
            medians = [statistics.median(each) for each in shown.values()]
            spans = [[abs(end(each) - middle) for each, middle in zip(shown.values(), medians)] for end in (min, max)]
            bars = axes.barh(list(shown), medians, xerr=spans, color=[_COLOURS[_kind(name)] for name in shown])
            axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
            axes.invert_yaxis()
            axes.margins(x=0.2)
            axes.locator_params("x", nbins=4)
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(title)
        column[1].set_xlabel("images/s: median and range")
    figure.savefig(path, dpi=100)


def _kind(name: str) -> str:
    return "limit" if name.startswith("limit") else "ours" if name.startswith(("Loader", "cached")) else "peer"
