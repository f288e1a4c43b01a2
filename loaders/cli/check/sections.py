"""A report as headings and tables of text, for the terminal and the page alike."""

from __future__ import annotations

import itertools
from operator import itemgetter
from typing import Any, Iterator, NamedTuple, Sequence

from loaders.diagnostics import Finding

_CLASSES_SHOWN = 8
_BUCKET_COLUMNS = {
    "Samples": "{samples:,}",
    "Steps": "{steps:,}",
    "Mean crop loss": "{mean_crop_loss:.1%}",
    "Worst": "{max_crop_loss:.1%}",
    "Enlarged": "{enlarged:,}",
    "By up to": "{max_enlargement:.2f}x",
}


class Section(NamedTuple):
    """A table of text under a heading."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def verdict(report: dict[str, Any]) -> str:
    """Returns whether the check passed, with the numbers of errors and warnings."""
    text = "Passed" if report["ok"] else "FAILED"
    text += ": {errors:,} errors, {warnings:,} warnings".format_map(report)
    if not report["deep"]:
        text += ". Damage inside a file shows only with --deep"
    return text


def actions(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns what is wrong, and what to do about it."""
    problem = "{severity}: {problem} ({count:,}), such as {example:.160}"
    return [(problem.format_map(action), action["advice"]) for action in report["actions"]]


def summary(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the labels and texts that describe the dataset."""
    yield "dataset", report["dataset"]
    yield "layout", report["layout"]
    if len(report["sources"]) > 1:
        for source in report["sources"]:
            yield "source", "{root}: {samples:,} samples, {layout} layout".format_map(source)
    for note in report["notes"]:
        yield "inferred", note
    yield "samples", "{samples:,}".format_map(report)
    yield "files", "{found:,} files found = {used:,} used + {skipped:,} skipped".format_map(report)
    used = ", ".join(f"{count:,} {kind}" for kind, count in report["used_by_kind"].items() if count)
    yield "used", used.replace("samples", "latents" if report["latents"] else "images") or "none"
    # The first file of each kind of reason is its example. A reason may go on with a detail, after a colon.
    examples = {file["reason"].partition(": ")[0]: file["path"] for file in reversed(report["skipped_files"])}
    for reason, count in report["skipped_by_reason"].items():
        yield "skipped", f"{count:,}: {reason}, such as {examples[reason]}"
    if 0 < report["masks_decoded"] < report["samples"]:
        yield "masks", "{masks_decoded:,} samples' were looked at; --deep looks at all".format_map(report)
    if not report["text_len"]:
        yield "tokens", "not counted, since the loader has no tokenizer (see --tokenizer)"
    epoch = "{steps_per_epoch:,} steps of up to {global_batch:,}, {samples_per_epoch:,} samples in all"
    yield "an epoch", epoch.format_map(report)


def problems(report: dict[str, Any]) -> Iterator[Section]:
    """Yields the findings of each kind."""
    for kind, findings in itertools.groupby(report["findings"], itemgetter("kind")):
        rows = list(map(itemgetter("path", "detail"), findings))
        yield Section(Finding(kind).problem.capitalize(), ("File", "Detail"), rows)


def entries(report: dict[str, Any]) -> Section:
    """Returns the table of a batch's entries."""
    rows = []
    for entry in report["entries"]:
        rows.append((entry["name"], _shape(entry["shape"] or ()) or "-", entry["dtype"], _values(entry)))
    return Section("Batch entries", ("Name", "A row's shape", "Type", "Values"), rows)


def _shape(sides: Sequence[int | None]) -> str:
    """Returns a shape as text, with a star for a side that varies."""
    return " x ".join("*" if side is None else str(side) for side in sides)


def _values(entry: dict[str, Any]) -> str:
    """Returns what is known of an entry's values: its classes, its range, or how many samples have it."""
    if "classes" in entry:
        classes = [f"{name:.40} ({count:,})" for name, count in entry["classes"].items()]
        if len(classes) > _CLASSES_SHOWN:
            classes[_CLASSES_SHOWN:] = [f"and {len(classes) - _CLASSES_SHOWN:,} more"]
        return ", ".join(classes)
    if "range" in entry:
        return " to ".join(map(number, entry["range"]))
    if "present" in entry:
        return "{present:.1%} of the samples have it".format_map(entry)
    return ""


def number(value: float) -> str:
    """Returns a number as text, and a float with at most six digits."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def buckets(report: dict[str, Any]) -> Section:
    """Returns the table of the buckets."""
    rows = []
    for bucket in report["buckets"]:
        row = [_shape(bucket["shape"]) or "any"]
        for template in _BUCKET_COLUMNS.values():
            try:
                row.append(template.format_map(bucket))
            except KeyError:  # Latents are not cropped, and a bucket may have no undamaged sample.
                row.append("-")
        rows.append(row)
    first_column = "Shape" if report["latents"] else "Height x width"
    return Section("Buckets", (first_column, *_BUCKET_COLUMNS), rows)
