"""Checks a loader, and gives the result as plain JSON values: the dataset's figures, and the findings."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from typing import Any, Sequence

import numpy as np

from loaders.cli.check import copies, findings
from loaders.cli.check.accounting import Accounts, account_for
from loaders.cli.check.entries import describe_entries
from loaders.cli.check.inspection import Inspector, Sample
from loaders.cli.check.kinds import ERROR, KINDS, WARNING, Finding
from loaders.cli.check.subject import BucketFacts, Subject
from loaders.storage.urls import without_secrets

REPORT_VERSION = 3


def examine(subject: Subject, settings: argparse.Namespace) -> tuple[dict[str, Any], list[Finding]]:
    """Returns the report's figures, and the findings."""
    samples, damaged, unusable_pairs = Inspector(subject, settings.deep).inspect(settings.ray)
    used = [sample.number for sample in samples]
    split_off = _split_off(subject)
    folder = settings.input_folder if os.path.isdir(settings.input_folder or "") else None
    accounts = account_for(folder, subject.catalog, set(used), set(split_off), [*subject.skipped, *damaged])
    files = copies.used_files(subject, used, settings.validation)
    files += [copies.File(subject.label(sample), sample) for sample in split_off]
    files += [copies.File(*named) for named in accounts.held_out.items()]
    found = [
        *findings.of_files(accounts, unusable_pairs),
        *findings.of_pictures(subject, samples, settings.tiny),
        *findings.of_crops(subject, samples),
        *findings.of_captions(subject, samples),
        *copies.find_copies(subject, files),
        *copies.held_out_by_name(subject, used),
    ]
    figures = {
        "version": REPORT_VERSION,
        "dataset": without_secrets(settings.loader or settings.input_folder),
        "deep": settings.deep,
        "validation": settings.validation,
        "tiny_side": settings.tiny,
        **_of_sources(subject, samples),
        **_of_files(accounts),
        **_of_batches(subject, samples),
    }
    return figures, found


def as_json(found: Sequence[Finding], strict: bool) -> dict[str, Any]:
    """Returns the report's fields on the findings: the verdict, what to do, and the lists."""
    lists: dict[str, list[Any]] = {name: [] for kind in KINDS.values() for name in kind.lists}
    by_kind: dict[str, list[Finding]] = {name: [] for name in KINDS}
    for finding in found:
        by_kind[finding.kind].append(finding)
        for name in KINDS[finding.kind].lists:
            lists[name].append(finding.record)
    actions = [
        {
            "finding": name,
            "severity": kind.severity,
            "count": len(cases),
            "problem": kind.title,
            "example": cases[0].path or cases[0].detail,
            "advice": kind.advice,
        }
        for name, kind in KINDS.items()
        if (cases := by_kind[name]) and kind.advice
    ]
    counts = Counter(KINDS[finding.kind].severity for finding in found)
    return {
        "ok": not (counts[ERROR] or (strict and counts[WARNING])),
        "errors": counts[ERROR],
        "warnings": counts[WARNING],
        "actions": actions,
        "findings": [
            {"kind": kind, "path": path, "detail": detail}
            for cases in by_kind.values()
            for kind, path, detail, _ in cases
        ],
        **lists,
    }


def _split_off(subject: Subject) -> list[int]:
    """Returns the samples that are in no epoch for no fault of their own: the other part of the loader's `Split`."""
    catalog = subject.catalog
    faulty = {file.path for file in subject.skipped}
    found = []
    for source, table in enumerate(catalog.tables):
        for row in np.setdiff1d(table.usable(), subject.rows_of(source)).tolist():
            if faulty.isdisjoint(catalog.label(source, column[row]) for column in table.files.values() if column[row]):
                found.append(catalog.starts[source] + row)
    return found


def _of_sources(subject: Subject, samples: Sequence[Sample]) -> dict[str, Any]:
    tables = subject.catalog.tables
    counts = Counter(subject.catalog.find(sample.number)[0] for sample in samples)
    return {
        "layout": ", ".join(dict.fromkeys(table.layout for table in tables)),
        "notes": list(dict.fromkeys(note for table in tables for note in table.account.notes)),
        "sources": [
            {"root": without_secrets(table.root), "layout": table.layout, "samples": counts[source]}
            for source, table in enumerate(tables)
        ],
        "samples": len(samples),
    }


def _of_files(accounts: Accounts) -> dict[str, Any]:
    return {
        "found": accounts.found,
        "used": sum(accounts.used.values()),
        "skipped": len(accounts.skipped),
        "used_by_kind": accounts.used,
        "skipped_by_reason": dict(Counter(file.kind for file in accounts.skipped).most_common()),
        "skipped_files": [file._asdict() for file in accounts.skipped],
    }


def _of_batches(subject: Subject, samples: Sequence[Sample]) -> dict[str, Any]:
    """Returns the fields on what batches hold. The caption lengths are the first tokenizer's."""
    first = next(iter(subject.tokenizers), None)
    lengths = Counter(each.tokens for sample in samples for each in sample.lengths if each.tokenizer == first)
    sound = {sample.number: sample for sample in samples}
    return {
        "latents": subject.is_of_latents,
        "masks_decoded": sum(bool(sample.masks) for sample in samples),
        "text_len": None if first is None else subject.tokenizers[first].length,
        "caption_lengths": [{"tokens": tokens, "captions": count} for tokens, count in sorted(lengths.items())],
        "entries": describe_entries(subject, samples),
        "global_batch": subject.global_batch,
        "samples_per_epoch": subject.epoch_samples,
        "steps_per_epoch": subject.epoch_steps,
        "buckets": [_of_bucket(bucket, sound, subject) for bucket in subject.buckets],
    }


def _of_bucket(bucket: BucketFacts, sound: dict[int, Sample], subject: Subject) -> dict[str, Any]:
    members = [sound[number] for number in bucket.samples.tolist() if number in sound]
    row: dict[str, Any] = {"shape": bucket.shape, "samples": len(members), "steps": bucket.steps}
    if members and subject.aligned:
        losses = findings.crop_losses(subject, members, bucket.shape)
        scales = (bucket.shape / np.array([member.size for member in members])).max(axis=1)
        row.update(
            mean_crop_loss=float(losses.mean()),
            max_crop_loss=float(losses.max()),
            enlarged=int((scales > 1).sum()),
            max_enlargement=float(scales.max(initial=1)),
        )
    return row
