"""Everything that `check` finds, as plain JSON values."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterable

import numpy as np

from loaders.cli.check.accounting import account_for
from loaders.cli.check.inspection import Inspector, Sample
from loaders.fields.text import Text
from loaders.plan.buckets import misfit
from loaders.running.feed import Feed
from loaders.sources import reasons
from loaders.sources.index import Skipped

REPORT_VERSION = 1
_DAMAGE = (reasons.DAMAGED, reasons.UNREADABLE_HEADER, reasons.BROKEN_RECORD, reasons.BROKEN_LINK, reasons.CUT_SHARD)
_LOST_IMAGES = (reasons.NO_CAPTION, reasons.AMBIGUOUS_CAPTION, reasons.NO_PARTNER, reasons.SEVERAL_PARTNERS)
_ORPHANS = (*_LOST_IMAGES, reasons.UNUSED_CAPTION, reasons.UNLISTED)
_CAPTION_SHOWN = 200


def build_report(
    source: str, feed: Feed, skipped: Iterable[Skipped], deep: bool, tiny_side: int, ray: str | None
) -> dict[str, Any]:
    builder = feed.builder
    (index,), (encoder,) = builder.catalog.indexes, builder.field(Text).encoders.values()
    inspector = Inspector(builder, deep, feed.workers)
    samples, damaged = inspector.inspect(ray)
    accounts = account_for(source, index, {sample.row for sample in samples}, [*skipped, *damaged])
    by_reason = Counter(reasons.kind_of(reason) for _, reason in accounts.skipped)

    def files(kinds: Iterable[str]) -> list[dict[str, str]]:
        return [file._asdict() for file in accounts.skipped if file.reason.startswith(tuple(kinds))]

    lengths = Counter(tokens for sample in samples for tokens, _ in sample.captions)
    return {
        "version": REPORT_VERSION,
        "dataset": source,
        "layout": index.layout,
        "notes": list(index.notes),
        "deep": deep,
        "samples": len(samples),
        "found": accounts.found,
        "used": sum(accounts.used.values()),
        "skipped": len(accounts.skipped),
        "used_by_kind": accounts.used,
        "skipped_by_reason": dict(by_reason.most_common()),
        "errors": len(files(_DAMAGE + _LOST_IMAGES)) + len(accounts.missing),
        "damaged": files(_DAMAGE),
        "missing": [file._asdict() for file in accounts.missing],
        "orphans": files(_ORPHANS),
        "skipped_files": [file._asdict() for file in accounts.skipped],
        "duplicates": inspector.duplicates(samples),
        "tiny_side": tiny_side,
        "tiny": [
            {"path": index.keys[sample.row], **sample.size._asdict()}
            for sample in samples
            if sample.size and min(sample.size) < tiny_side
        ],
        "text_len": encoder.length,
        "long_captions": [
            {"path": index.captions[row] or index.keys[row], "tokens": tokens, "caption": text[:_CAPTION_SHOWN]}
            for row, _, _, captions in samples
            for tokens, text in captions
            if tokens > encoder.length
        ],
        "caption_lengths": [{"tokens": tokens, "captions": lengths[tokens]} for tokens in sorted(lengths)],
        "global_batch": feed.plan.global_batch,
        "samples_per_epoch": builder.arrangement.size,
        "steps_per_epoch": len(feed.plan),
        "buckets": _buckets(feed, {sample.row: sample for sample in samples}),
    }


def add_verdict(report: dict[str, Any], strict: bool) -> None:
    notable = sum(count for reason, count in report["skipped_by_reason"].items() if reason not in reasons.HARMLESS)
    listed = sum(len(report[name]) for name in ("missing", "duplicates", "tiny", "long_captions", "messages"))
    report["warnings"] = notable + listed - report["errors"]
    report["ok"] = not (report["errors"] or (strict and report["warnings"]))


def _buckets(feed: Feed, sound: dict[int, Sample]) -> list[dict[str, Any]]:
    rows = []
    for bucket, steps in zip(feed.builder.arrangement.buckets, feed.plan.steps_per_bucket):
        members = [sound[row] for row in bucket.samples.tolist() if row in sound]
        is_latent = not isinstance(bucket.shape[0], int)
        row = {
            "shape": list(bucket.shape[0][1:] if is_latent else bucket.shape),
            "samples": len(members),
            "steps": steps,
        }
        if members and not is_latent:
            sizes, shape = np.array([member.size for member in members]), np.array(bucket.shape)
            losses, scales = 1 - 1 / misfit(sizes, shape), (shape / sizes).max(axis=1)
            row["mean_crop_loss"], row["max_crop_loss"] = float(losses.mean()), float(losses.max())
            row["enlarged"], row["max_enlargement"] = int((scales > 1).sum()), max(1.0, float(scales.max()))
        rows.append(row)
    return rows
