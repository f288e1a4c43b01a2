"""A run's figures, for people."""

from __future__ import annotations

import textwrap
from typing import Any

from loaders.cli.terminal import printable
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
    on_host = report["backend"] == "host"
    label = "" if report["data"] in ("folder", "loader") else f", {report['data']} data"
    rows = {
        "device": report["device"] + (" (NOT AVAILABLE: ran on the host)" if on_host else ""),
        "note": report["note"],
        "data": _DATA[report["data"]].format(**report),
        "batch": _batch(report),
        "entries": report["loader"] and ", ".join(map(_entry, report["entries"].items())),
        "pictures": _KERNEL.get(report["kernel"]),
        "faster": report["kernel_advice"],
        "throughput": "{samples_per_second:,.0f} samples/s ({samples:,} in {seconds:.2f} s{})".format(label, **report),
        "first batch": "{first_batch_seconds:.2f} s, after {setup_seconds:.2f} s of set-up".format(**report),
        "step latency": "median {median:,.2f} ms, p95 {p95:,.2f} ms, max {max:,.2f} ms".format(
            **report["step_latency_ms"]
        ),
        "peak memory": f"{report['peak_memory_mb']:,.0f} MB",
        "worker time": _stages(report["stage_seconds"], report["samples"]),
        "cache": report["cache"] and "{cached:,} of {samples:,} samples came from {cache}".format(**report),
        "replaced": report["replaced"] and f"{report['replaced']:,} damaged samples",
        "truncated": report["truncated"] and f"{report['truncated']:,} captions",
    }
    rows = {name: text and printable(text) for name, text in rows.items()}
    rows["meaning"] = report["caveat"]
    for name in ("entries", "meaning"):
        rows[name] = textwrap.fill(rows[name] or "", _TEXT_WIDTH)
    return table({**rows, **(_verdict(report) if report["advice"] else {})})


def _batch(report: dict[str, Any]) -> str:
    workers = f"{report['workers']} {'worker processes' if report['worker_processes'] else 'workers'}"
    if report["loader"]:
        buckets = f", from one of {report['buckets']:,} buckets" * (report["buckets"] > 1)
        return f"{report['batch_size']:,} samples in the first{buckets}, {workers}"
    return "{batch_size:,} x {image_shape} {dtype}, {text_len} tokens each, {}".format(workers, **report)


def _entry(named: tuple[str, dict[str, Any]]) -> str:
    name, entry = named
    return f"{name} {entry['shape']} {entry['dtype']}" if entry["dtype"] else name


def _verdict(report: dict[str, Any]) -> dict[str, str]:
    waiting = f"{report['waiting_share']:.1%} of the time"
    if model := report["model"]:
        real, synthetic = model["real_samples_per_second"], model["synthetic_samples_per_second"]
        lost, margin = model["lost_share"], model["lost_share_margin"]
        rows = {
            "model": f"{printable(model['name'])}, in {model['turns']} turns of each kind after warming up",
            "training": f"{real:,.1f} samples/s with real data, {synthetic:,.1f} with synthetic",
            "lost": f"{lost:.1%} of the time goes to loading, give or take {margin:.1%}",
            "waiting": waiting,
        }
    else:
        rows = {"waiting": f"{waiting}, with steps of {1000 * report['step_time']:g} ms"}
    return {**rows, "bottleneck": report["reason"], "change": "\n".join(report["advice"])}


def _stages(seconds: dict[str, float], samples: int) -> str:
    total = sum(seconds.values())
    if not total:
        return "none"
    shares = ranked({stage: each / total for stage, each in seconds.items()})
    return f"{1000 * total / samples:.2f} ms a sample: {shares}"
