"""A report as headings and tables of text, for the terminal and the page alike."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence


class Section(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[Sequence[str]]


def headline(report: dict[str, Any]) -> str:
    return "{found:,} files found = {used:,} used + {skipped:,} skipped".format(**report)


def verdict(report: dict[str, Any]) -> str:
    counts = "{errors:,} errors, {warnings:,} warnings".format(**report)
    depth = "" if report["deep"] else ". Damage inside a file shows only with --deep"
    return f"{'Passed' if report['ok'] else 'FAILED'}: {counts}{depth}"


def summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    used = ", ".join(f"{count:,} {kind}" for kind, count in report["used_by_kind"].items() if count)
    epoch = "{steps_per_epoch:,} steps of up to {global_batch:,}, {samples_per_epoch:,} samples in all"
    return [
        ("layout", report["layout"]),
        *(("inferred", note) for note in report["notes"]),
        ("samples", f"{report['samples']:,}"),
        ("files", headline(report)),
        ("used", used.replace("samples", "latents" if report["latents"] else "images") or "none"),
        *(("skipped", f"{count:,}: {reason}") for reason, count in report["skipped_by_reason"].items()),
        ("an epoch", epoch.format(**report)),
    ]


def problems(report: dict[str, Any]) -> list[Section]:
    """Only those with something in them."""
    shown = {file["path"] for name in ("damaged", "orphans") for file in report[name]}
    files = {"Damaged files": report["damaged"], "Missing files": report["missing"], "Orphans": report["orphans"]}
    files["Other skipped files"] = [file for file in report["skipped_files"] if file["path"] not in shown]
    sections = [
        *(
            Section(title, ("File", "Why"), [(each["path"], each["reason"]) for each in rows])
            for title, rows in files.items()
        ),
        Section(
            "Exact duplicates", ("File", "Copies"), [(first, ", ".join(rest)) for first, *rest in report["duplicates"]]
        ),
        Section(
            f"Tiny images, under {report['tiny_side']} px a side",
            ("File", "Height x width"),
            [(each["path"], "{height} x {width}".format(**each)) for each in report["tiny"]],
        ),
        Section(
            f"Captions over {report['text_len']} tokens",
            ("File", "Tokens", "Start"),
            [(each["path"], f"{each['tokens']:,}", each["caption"]) for each in report["long_captions"]],
        ),
        Section("Other warnings", ("Message",), [(message,) for message in report["messages"]]),
    ]
    return [section for section in sections if section.rows]


def buckets(report: dict[str, Any]) -> Section:
    rows: list[Sequence[str]] = []
    for bucket in report["buckets"]:
        counts = [shape_name(bucket), f"{bucket['samples']:,}", f"{bucket['steps']:,}"]
        losses = "{mean_crop_loss:.1%}|{max_crop_loss:.1%}|{enlarged:,}|{max_enlargement:.2f}x"
        rows.append(counts + (losses.format(**bucket).split("|") if "enlarged" in bucket else ["-"] * 4))
    shape = "Shape" if report["latents"] else "Height x width"
    return Section("Buckets", (shape, "Samples", "Steps", "Mean crop loss", "Worst", "Enlarged", "By up to"), rows)


def shape_name(bucket: dict[str, Any]) -> str:
    return " x ".join(map(str, bucket["shape"]))
