"""A run's figures, for people."""

from __future__ import annotations

from typing import Any

_DATA = {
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
    label = "" if report["data"] == "folder" else f", {report['data']} data"
    rows = {
        "device": report["device"] + (" (NOT AVAILABLE: ran on the host)" if on_host else ""),
        "note": report["note"],
        "data": _DATA[report["data"]].format(**report),
        "batch": "{batch_size:,} x {image_shape} {dtype}, {text_len} tokens each, {workers} {}".format(
            "worker processes" if report["worker_processes"] else "workers", **report
        ),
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
    if report["step_time"]:
        rows["waiting"] = f"{report['waiting_share']:.1%} of the time, with steps of {1000 * report['step_time']:g} ms"
        rows["change"] = f"\n{'':<14}".join(report["advice"])
    return "\n".join(f"{name:<14}{text}" for name, text in rows.items() if text)


def _stages(seconds: dict[str, float], samples: int) -> str:
    total = sum(seconds.values())
    if not total:
        return "none"
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    shares = ", ".join(f"{stage} {seconds[stage] / total:.0%}" for stage in ranked if seconds[stage])
    return f"{1000 * total / samples:.2f} ms a sample: {shares}"
