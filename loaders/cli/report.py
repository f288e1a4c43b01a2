"""A run's figures, for people."""

from __future__ import annotations

import textwrap
from typing import Any

from loaders.printable import printable
from loaders.running.report import ranked, table

SYNTHETIC_CAVEAT = (
    "No model ran and nothing was loaded, so this is only the speed of a loop that hands out one batch. It says "
    "nothing of how fast your data loads or your model trains. Add --model MODULE:FUNCTION to time your training "
    "step on real and on synthetic data."
)
_TEXT_WIDTH = 100

_DATA = {
    "loader": "{dataset_size:,} samples an epoch, from {loader} ({layout} layout)",
    "folder": "{dataset_size:,} pairs in {input_folder} ({layout} layout)",
    "demo": "the demo set: {dataset_size:,} simple drawings in {input_folder}",
    "generated": "GENERATED: random samples made on the host; no files were read",
    "synthetic": "SYNTHETIC: one batch repeated; no host work and no transfers",
}
_KERNEL = {
    "avx2": "the native kernel, with AVX2",
    "portable": "the native kernel, in portable C",
    "off": "NO NATIVE KERNEL: libjpeg-turbo, Pillow and torch do its work",
}


def format_report(report: dict[str, Any]) -> str:
    def filled(template: str) -> str:
        return printable(template.format(**report, **report["step_latency_ms"], **(report["model"] or {})))

    device = "{device} (NOT AVAILABLE: ran on the host)" if report["backend"] == "host" else "{device}"
    throughput = "{samples_per_second:,.0f} samples/s ({samples:,} in {seconds:.2f} s"
    if report["data"] not in ("folder", "loader"):
        throughput += ", {data} data"
    rows = {
        "device": filled(device),
        "note": report["note"] and filled("{note}"),
        "data": filled(_DATA[report["data"]]),
        "batch": filled(_batch(report)),
        "entries": report["loader"] and textwrap.fill(_entries(report["entries"]), _TEXT_WIDTH),
        "pictures": _KERNEL.get(report["kernel"]),
        "faster": report["kernel_advice"],
        "throughput": filled(throughput + ")"),
        "first batch": filled("{first_batch_seconds:.2f} s, after {setup_seconds:.2f} s of set-up"),
        "step latency": filled("median {median:,.2f} ms, p95 {p95:,.2f} ms, max {max:,.2f} ms"),
        "peak memory": filled("{peak_memory_mb:,.0f} MB"),
        "worker time": _stages(report["stage_seconds"], report["samples"]),
        "cache": report["cache"] and filled("{cached:,} of {samples:,} samples came from {cache}"),
        "replaced": report["replaced"] and filled("{replaced:,} damaged samples"),
        "truncated": report["truncated"] and filled("{truncated:,} captions"),
        "meaning": textwrap.fill(report["caveat"] or "", _TEXT_WIDTH),
    }
    if report["model"]:
        rows["model"] = filled("{name}, in {turns} turns of each kind after warming up")
        rows["training"] = filled(
            "{real_samples_per_second:,.1f} samples/s with real data, "
            "{synthetic_samples_per_second:,.1f} with synthetic"
        )
        rows["lost"] = filled("{lost_share:.1%} of the time goes to loading, give or take {lost_share_margin:.1%}")
    if report["advice"]:
        rows["waiting"] = filled("{waiting_share:.1%} of the time")
        if report["step_time"]:
            rows["waiting"] += f", with steps of {1000 * report['step_time']:g} ms"
        rows["bottleneck"] = report["reason"]
        rows["change"] = "\n".join(report["advice"])
    return table(rows)


def _batch(report: dict[str, Any]) -> str:
    """Returns the template for the row on batches and workers."""
    workers = ", {workers} worker processes" if report["worker_processes"] else ", {workers} workers"
    if not report["loader"]:
        return "{batch_size:,} x {image_shape} {dtype}, {text_len} tokens each" + workers
    if report["buckets"] > 1:
        return "{batch_size:,} samples in the first, from one of {buckets:,} buckets" + workers
    return "{batch_size:,} samples in the first" + workers


def _entries(entries: dict[str, Any]) -> str:
    words = (f"{name} {entry['shape']} {entry['dtype']}" if entry["dtype"] else name for name, entry in entries.items())
    return printable(", ".join(words))


def _stages(seconds: dict[str, float], samples: int) -> str:
    total = sum(seconds.values())
    if not total:
        return "none"
    shares = ranked({stage: each / total for stage, each in seconds.items()})
    return f"{1000 * total / samples:.2f} ms a sample: {shares}"
