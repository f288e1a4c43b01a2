"""A dataset's figures, as fields of `check`'s JSON."""

from __future__ import annotations

from collections import Counter
from typing import Any, Mapping, Sequence

import numpy as np

from loaders.diagnostics.checking.accounting import Accounts
from loaders.diagnostics.checking.entries import describe_entries
from loaders.diagnostics.checking.findings import crop_losses
from loaders.diagnostics.checking.inspection import SampleFacts
from loaders.diagnostics.checking.subject import BucketFacts, Subject
from loaders.diagnostics.description import layouts_of
from loaders.storage.urls import without_secrets


def of_sources(subject: Subject, used: Sequence[int]) -> dict[str, Any]:
    """Returns the fields on how the sources were read, and how many of the used samples each has."""
    tables = subject.catalog.tables
    counts = Counter(source for source, _, _ in map(subject.catalog.find, used))
    return {
        "layout": layouts_of(subject.catalog),
        "notes": list(dict.fromkeys(note for table in tables for note in table.account.notes)),
        "sources": [
            {"root": without_secrets(table.root), "layout": table.layout, "samples": counts[source]}
            for source, table in enumerate(tables)
        ],
        "samples": len(used),
    }


def of_files(accounts: Accounts) -> dict[str, Any]:
    """Returns the fields on which files are used and skipped."""
    return {
        "found": accounts.found,
        "used": sum(accounts.used.values()),
        "skipped": len(accounts.skipped),
        "used_by_kind": accounts.used,
        "skipped_by_reason": dict(Counter(file.kind for file in accounts.skipped).most_common()),
        "skipped_files": [file._asdict() for file in accounts.skipped],
    }


def of_batches(subject: Subject, inspected: Sequence[SampleFacts]) -> dict[str, Any]:
    """Returns the fields on what batches hold. The caption lengths are the first tokenizer's."""
    tokenizers = subject.text.encoders
    first = next(iter(tokenizers), None)
    lengths = Counter(length.tokens for facts in inspected for length in facts.lengths if length.tokenizer == first)
    by_sample = {facts.sample: facts for facts in inspected}
    return {
        "latents": subject.is_of_latents,
        "masks_decoded": sum(1 for facts in inspected if facts.masks),
        "text_len": None if first is None else tokenizers[first].length,
        "caption_lengths": [{"tokens": tokens, "captions": count} for tokens, count in sorted(lengths.items())],
        "entries": describe_entries(subject, inspected),
        "global_batch": subject.plan.global_batch,
        "samples_per_epoch": subject.plan.arrangement.size,
        "steps_per_epoch": len(subject.plan),
        "buckets": [_of_bucket(subject, bucket, by_sample) for bucket in subject.buckets],
    }


def _of_bucket(subject: Subject, bucket: BucketFacts, by_sample: Mapping[int, SampleFacts]) -> dict[str, Any]:
    """Returns a bucket's size, and how much its undamaged pictures are cropped and enlarged."""
    members = [by_sample[sample] for sample in bucket.samples.tolist() if sample in by_sample]
    figures: dict[str, Any] = {"shape": bucket.shape, "samples": len(members), "steps": bucket.steps}
    if members and subject.aligned:
        losses = crop_losses(subject, members, bucket.shape)
        sizes = np.array([member.size for member in members])
        scales = (bucket.shape / sizes).max(axis=1)
        figures.update(
            mean_crop_loss=float(losses.mean()),
            max_crop_loss=float(losses.max()),
            enlarged=int(np.count_nonzero(scales > 1)),
            max_enlargement=float(scales.max(initial=1)),
        )
    return figures
