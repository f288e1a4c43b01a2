"""Everything that `check` finds, as plain JSON values."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from loaders.cli.check import copies
from loaders.cli.check.accounting import Accounts, account_for
from loaders.cli.check.entries import describe_entries
from loaders.cli.check.inspection import Inspector, Sample
from loaders.cli.check.subject import Subject
from loaders.plan.buckets import misfit
from loaders.sources import account
from loaders.storage.urls import without_secrets

REPORT_VERSION = 2
_LOST_IMAGES = (
    account.NO_CAPTION,
    account.AMBIGUOUS_CAPTION,
    account.NO_PARTNER,
    account.NO_FIRST_FILE,
    account.SEVERAL_PARTNERS,
)
DAMAGE = (account.DAMAGED, account.UNREADABLE_HEADER, account.BROKEN_RECORD, account.BROKEN_LINK, account.CUT_SHARD)
_ORPHANS = (*_LOST_IMAGES, account.UNUSED_CAPTION, account.UNLISTED)
_WARNINGS = (
    *("missing", "duplicates", "tiny", "long_captions", "messages"),
    *("held_out", "split_duplicates", "shared_captions", "caption_fragments", "empty_masks"),
)
_CAPTION_SHOWN = 200
_NEARLY_EMPTY = 0.01  # of a mask's full strength, on average


class Options(NamedTuple):
    dataset: str  # its path, or the name of the function that built the loader
    is_path: bool
    deep: bool
    tiny_side: int
    validation: float | None
    ray: str | None


def build_report(subject: Subject, options: Options) -> dict[str, Any]:
    catalog = subject.catalog
    samples, damaged, unusable_pairs = Inspector(subject, options.deep).inspect(options.ray)
    numbers, split_off = [sample.number for sample in samples], _split_off(subject)
    folder = options.dataset if options.is_path and os.path.isdir(options.dataset) else None
    accounts = account_for(folder, catalog, set(numbers), set(split_off), [*subject.skipped, *damaged])
    files = copies.used_files(subject, numbers, options.validation)
    files += [copies.File(subject.label(sample), sample, False, True) for sample in split_off]
    files += [copies.File(name, path, False, True) for name, path in accounts.held_out.items()]
    duplicates, across_split = copies.find_copies(subject, files)
    sound = Counter(catalog.find(number)[0] for number in numbers)
    return {
        "version": REPORT_VERSION,
        "dataset": without_secrets(options.dataset),
        "layout": ", ".join(dict.fromkeys(table.layout for table in catalog.tables)),
        "notes": list(dict.fromkeys(note for table in catalog.tables for note in table.account.notes)),
        "sources": [
            {"root": without_secrets(table.root), "layout": table.layout, "samples": sound[source]}
            for source, table in enumerate(catalog.tables)
        ],
        "deep": options.deep,
        "latents": not subject.aligned,
        "samples": len(samples),
        **_files(accounts),
        "unusable_pairs": [file._asdict() for file in unusable_pairs],
        "duplicates": duplicates,
        "validation": options.validation,
        "split_duplicates": across_split,
        "held_out": copies.held_out_by_name(subject, numbers),
        **_pictures(subject, samples, options.tiny_side),
        **_captions(subject, samples),
        "entries": describe_entries(subject, samples),
        "global_batch": subject.global_batch,
        "samples_per_epoch": subject.epoch_samples,
        "steps_per_epoch": subject.epoch_steps,
        "buckets": _buckets(subject, {sample.number: sample for sample in samples}),
    }


def add_verdict(report: dict[str, Any], strict: bool) -> None:
    notable = sum(count for reason, count in report["skipped_by_reason"].items() if reason not in account.HARMLESS)
    report["errors"] += sum(not caption["truncated"] for caption in report["long_captions"])
    report["warnings"] = notable + sum(len(report[name]) for name in _WARNINGS) - report["errors"]
    report["ok"] = not (report["errors"] or (strict and report["warnings"]))


def _split_off(subject: Subject) -> list[int]:
    """The samples that are in no epoch for no fault of their own: the other part of the loader's `Split`."""
    catalog, faulty, found = subject.catalog, {path for path, _ in subject.skipped}, []
    for source, table in enumerate(catalog.tables):
        for row in np.setdiff1d(table.usable(), subject.rows_of(source)).tolist():
            if faulty.isdisjoint(catalog.label(source, column[row]) for column in table.files.values() if column[row]):
                found.append(catalog.starts[source] + row)
    return found


def _files(accounts: Accounts) -> dict[str, Any]:
    def skipped(kinds: Iterable[str]) -> list[dict[str, str]]:
        return [file._asdict() for file in accounts.skipped if file.reason.startswith(tuple(kinds))]

    return {
        "found": accounts.found,
        "used": sum(accounts.used.values()),
        "skipped": len(accounts.skipped),
        "used_by_kind": accounts.used,
        "skipped_by_reason": dict(Counter(account.kind_of(reason) for _, reason in accounts.skipped).most_common()),
        "errors": len(skipped(DAMAGE + _LOST_IMAGES)) + len(accounts.missing),
        "damaged": skipped(DAMAGE),
        "missing": [file._asdict() for file in accounts.missing],
        "orphans": skipped(_ORPHANS),
        "shard_gaps": [file["path"] for file in skipped([account.MISSING_SHARD])],
        "skipped_files": [file._asdict() for file in accounts.skipped],
    }


def _pictures(subject: Subject, samples: Sequence[Sample], tiny_side: int) -> dict[str, Any]:
    def mask_file(sample: int, name: str) -> str:
        source, table, row = subject.catalog.find(sample)
        return str(subject.catalog.label(source, table.files[table.slots[name][0]][row]))

    return {
        "tiny_side": tiny_side,
        "tiny": [
            {"path": subject.label(sample.number), **sample.size._asdict()}
            for sample in samples
            if sample.size and min(sample.size) < tiny_side
        ],
        "masks_decoded": sum(bool(sample.masks) for sample in samples),
        "empty_masks": [
            {"path": mask_file(sample.number, name), "entry": name, "mean": mean}
            for sample in samples
            for name, mean in sample.masks.items()
            if mean is not None and mean < _NEARLY_EMPTY
        ],
    }


def _captions(subject: Subject, samples: Sequence[Sample]) -> dict[str, Any]:
    """The lengths that are counted are the first tokenizer's."""
    limits = {name: tokenizer.length for name, tokenizer in subject.tokenizers.items()}
    first = next(iter(limits), None)
    counts = Counter(each.tokens for sample in samples for each in sample.lengths if each.tokenizer == first)
    long, fragments, pictures = [], {}, defaultdict(set)
    for sample in samples:
        source, table, row = subject.catalog.find(sample.number)
        path = subject.catalog.label(source, table.caption_files[row] or table.names[row])
        if table.caption_files[row]:
            pictures[path].add(subject.label(sample.number))
        if sample.fragment is not None:
            fragments[path] = {"path": path, "first_line": sample.fragment[:_CAPTION_SHOWN]}
        for name, tokens, text in sample.lengths:
            if tokens > limits[name]:
                facts = {"tokenizer": name, "limit": limits[name], "truncated": subject.truncates(source)}
                long.append({"path": path, "tokens": tokens, "caption": text[:_CAPTION_SHOWN], **facts})
    return {
        "text_len": next(iter(limits.values()), None),
        "long_captions": long,
        "caption_lengths": [{"tokens": tokens, "captions": counts[tokens]} for tokens in sorted(counts)],
        "shared_captions": [{"path": path, "pictures": sorted(own)} for path, own in pictures.items() if len(own) > 1],
        "caption_fragments": list(fragments.values()),
    }


def _buckets(subject: Subject, sound: dict[int, Sample]) -> list[dict[str, Any]]:
    rows = []
    for bucket in subject.buckets:
        members = [sound[sample] for sample in bucket.samples.tolist() if sample in sound]
        row: dict[str, Any] = {"shape": bucket.shape, "samples": len(members), "steps": bucket.steps}
        if members and subject.aligned:
            sizes, shape = np.array([member.size for member in members], np.int64), np.array(bucket.shape)
            losses, scales = 1 - 1 / misfit(sizes, shape), (shape / sizes).max(axis=1)
            row["mean_crop_loss"], row["max_crop_loss"] = float(losses.mean()), float(losses.max())
            row["enlarged"], row["max_enlargement"] = int((scales > 1).sum()), max(1.0, float(scales.max()))
        rows.append(row)
    return rows
