"""A measuring run's figures, as text for people."""

from __future__ import annotations

import string
import textwrap
from typing import Any

from loaders.formatting import ranked, table
from loaders.printable import printable

_TEXT_WIDTH = 100

# Each row's label and template. A row is left out if it is empty, or if a value that it names is None.
_ROWS = {
    "device": "{device}",
    "note": "{note}",
    "data": "{source}",
    "batch": "{batch}, {workers} {worker_kind}",
    "entries": "{entries}",
    "pictures": "{kernel}",
    "faster": "{kernel_advice}",
    "throughput": "{samples_per_second:,.0f} samples/s ({samples:,} in {seconds:.2f} s{made_up})",
    "first batch": "{first_batch_seconds:.2f} s, after {setup_seconds:.2f} s of set-up",
    "step latency": "median {median:,.2f} ms, p95 {p95:,.2f} ms, max {max:,.2f} ms",
    "peak memory": "{peak_memory_mb:,.0f} MB",
    "worker time": "{stages}",
    "cache": "{cached:,} of {samples:,} samples came from {cache}",
    "replaced": "{replaced:,} damaged samples",
    "truncated": "{truncated:,} captions",
    "meaning": "{caveat}",
    "model": "{name}, in {turns} turns of each kind after warming up",
    "training": "{real_samples_per_second:,.1f} samples/s with real data, "
    "{synthetic_samples_per_second:,.1f} with synthetic",
    "lost": "{lost_share:.1%} of the time goes to loading, give or take {lost_share_margin:.1%}",
    "waiting": "{waiting_share:.1%} of the time{imitated}",
    "bottleneck": "{reason}",
    "change": "{advice}",
}
_NO_MODEL = dict.fromkeys(
    ("name", "turns", "real_samples_per_second", "synthetic_samples_per_second", "lost_share", "lost_share_margin")
)
_SOURCES = {
    "loader": "{dataset_size:,} samples an epoch, from {loader} ({layout} layout)",
    "folder": "{dataset_size:,} pairs in {input_folder} ({layout} layout)",
    "demo": "the demo set: {dataset_size:,} simple drawings in {input_folder}",
    "generated": "GENERATED: random samples made on the host; no files were read",
    "synthetic": "SYNTHETIC: one batch repeated; no host work and no transfers",
}
_KERNELS = {
    "avx2": "the native kernel, with AVX2",
    "portable": "the native kernel, in portable C",
    "off": "NO NATIVE KERNEL: libjpeg-turbo, Pillow and torch do its work",
}


def format_report(report: dict[str, Any]) -> str:
    """Returns the report in two columns, of labels and texts."""
    values = {**report, **report["step_latency_ms"], **(report["model"] or _NO_MODEL)}
    values.update({name: printable(value) for name, value in values.items() if isinstance(value, str)})
    _add_phrases(values)
    rows = {}
    for label, template in _ROWS.items():
        names = [name for _, name, _, _ in string.Formatter().parse(template) if name]
        if all(values[name] is not None for name in names):
            rows[label] = template.format_map(values)
    return table(rows)


def _add_phrases(values: dict[str, Any]) -> None:
    """Adds the phrases that the templates name, and puts None for the values that are not worth a row."""
    values.update(
        source=_SOURCES[values["data"]].format_map(values),
        batch=_batch_template(values).format_map(values),
        worker_kind="worker processes" if values["worker_processes"] else "workers",
        entries=_entries(values["entries"]) if values["loader"] else None,
        kernel=_KERNELS.get(values["kernel"]),
        stages=_stages(values["stage_seconds"], values["samples"]),
        replaced=values["replaced"] or None,
        truncated=values["truncated"] or None,
        caveat=textwrap.fill(values["caveat"] or "", _TEXT_WIDTH),
        advice="\n".join(values["advice"] or ()),
        made_up="",
        imitated="",
    )
    if values["backend"] == "host":
        values["device"] += " (NOT AVAILABLE: ran on the host)"
    if values["data"] not in ("folder", "loader"):
        values["made_up"] = ", {data} data".format_map(values)
    if values["step_time"]:
        values["imitated"] = f", with steps of {1000 * values['step_time']:g} ms"


def _batch_template(report: dict[str, Any]) -> str:
    if not report["loader"]:
        return "{batch_size:,} x {image_shape} {dtype}, {text_len} tokens each"
    if report["buckets"] > 1:
        return "{batch_size:,} samples in the first, from one of {buckets:,} buckets"
    return "{batch_size:,} samples in the first"


def _entries(entries: dict[str, Any]) -> str:
    """Returns the entries' names, with the shape and dtype of those that are tensors."""
    words = (f"{name} {form['shape']} {form['dtype']}" if form["dtype"] else name for name, form in entries.items())
    return textwrap.fill(printable(", ".join(words)), _TEXT_WIDTH)


def _stages(seconds: dict[str, float], samples: int) -> str:
    """Returns the workers' time for a sample, and each stage's share of it, the largest first."""
    total = sum(seconds.values())
    if not total:
        return "none"
    shares = ranked({stage: spent / total for stage, spent in seconds.items()})
    return f"{1000 * total / samples:.2f} ms a sample: {shares}"
