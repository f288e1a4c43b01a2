"""A report as headings and tables of text, for the terminal and the page alike."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

_CLASSES_SHOWN, _EXAMPLE_SHOWN = 8, 160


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


def actions(report: dict[str, Any]) -> list[tuple[str, str]]:
    """What is wrong, and what to do about it."""
    return [
        (
            f"{each['severity']}: {each['problem']} ({each['count']:,}), such as {each['example'][:_EXAMPLE_SHOWN]}",
            each["advice"],
        )
        for each in report["actions"]
    ]


def summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    used = ", ".join(f"{count:,} {kind}" for kind, count in report["used_by_kind"].items() if count)
    epoch = "{steps_per_epoch:,} steps of up to {global_batch:,}, {samples_per_epoch:,} samples in all"
    sources = report["sources"] if len(report["sources"]) > 1 else []
    masks = [f"{report['masks_decoded']:,} samples' were looked at; --deep looks at all"]
    return [
        ("layout", report["layout"]),
        *(("source", "{root}: {samples:,} samples, {layout} layout".format(**source)) for source in sources),
        *(("inferred", note) for note in report["notes"]),
        ("samples", f"{report['samples']:,}"),
        ("files", headline(report)),
        ("used", used.replace("samples", "latents" if report["latents"] else "images") or "none"),
        *(("skipped", f"{count:,}: {reason}") for reason, count in report["skipped_by_reason"].items()),
        *(("masks", text) for text in masks if 0 < report["masks_decoded"] < report["samples"]),
        ("an epoch", epoch.format(**report)),
    ]


def problems(report: dict[str, Any]) -> list[Section]:
    """Only those with something in them."""
    shown = {file["path"] for name in ("damaged", "orphans") for file in report[name]}
    files = {"Damaged files": report["damaged"], "Missing files": report["missing"], "Orphans": report["orphans"]}
    files["Other skipped files"] = [file for file in report["skipped_files"] if file["path"] not in shown]
    limits = sorted({each["limit"] for each in report["long_captions"]})
    sections = [
        *(
            Section(title, ("File", "Why"), [(each["path"], each["reason"]) for each in rows])
            for title, rows in files.items()
        ),
        Section("Named as held out, but trained on", ("File",), [(path,) for path in report["held_out"]]),
        Section(
            "Both in training and held out",
            ("In training", "Held out"),
            [(", ".join(each["training"]), ", ".join(each["held_out"])) for each in report["split_duplicates"]],
        ),
        Section(
            "Caption files that would be cut into lines",
            ("File", "First line"),
            [(each["path"], each["first_line"]) for each in report["caption_fragments"]],
        ),
        Section(
            "Nearly empty masks",
            ("File", "Mean"),
            [(each["path"], f"{each['mean']:.2%}") for each in report["empty_masks"]],
        ),
        Section(
            "Shared caption files",
            ("File", "Pictures"),
            [(each["path"], ", ".join(each["pictures"])) for each in report["shared_captions"]],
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
            f"Captions over {' or '.join(map(str, limits))} tokens",
            ("File", "Tokens", "Start"),
            [(each["path"], f"{each['tokens']:,}", each["caption"]) for each in report["long_captions"]],
        ),
        Section("Other warnings", ("Message",), [(message,) for message in report["messages"]]),
    ]
    return [section for section in sections if section.rows]


def entries(report: dict[str, Any]) -> Section:
    rows: list[Sequence[str]] = []
    for entry in report["entries"]:
        shape = " x ".join("*" if side is None else str(side) for side in entry["shape"] or ())
        rows.append((entry["name"], shape or "-", entry["dtype"], _values(entry)))
    return Section("Batch entries", ("Name", "A row's shape", "Type", "Values"), rows)


def _values(entry: dict[str, Any]) -> str:
    if "classes" in entry:
        named = [f"{name[:40]} ({count:,})" for name, count in entry["classes"].items()]
        rest = len(named) - _CLASSES_SHOWN
        return ", ".join(named[:_CLASSES_SHOWN]) + f" and {rest:,} more" * (rest > 0)
    if "range" in entry:
        return " to ".join(map(number, entry["range"]))
    return f"{entry['present']:.1%} of the samples have it" if "present" in entry else ""


def number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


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
