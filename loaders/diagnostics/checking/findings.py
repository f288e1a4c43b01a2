"""Turns what was seen of files, pictures and captions into findings."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Iterator, Sequence

import numpy as np

from loaders.diagnostics.checking.accounting import Accounts
from loaders.diagnostics.checking.inspection import SampleFacts
from loaders.diagnostics.checking.kinds import KINDS, Finding
from loaders.diagnostics.checking.subject import Subject
from loaders.plan.buckets import misfit
from loaders.sources import account

_DAMAGE = (account.DAMAGED, account.UNREADABLE_HEADER, account.BROKEN_RECORD, account.BROKEN_LINK, account.CUT_SHARD)
_CAPTION_SHOWN = 200  # characters
_NEARLY_EMPTY = 0.01  # of a mask's full strength, on average
_MUCH_CROPPED = 0.2  # of a picture's area


def of_files(accounts: Accounts, unusable_pairs: Collection[str]) -> Iterator[Finding]:
    """Yields a finding for each file that is missing, or skipped for a fault."""
    for file in accounts.missing:
        yield Finding("missing", *file, file._asdict())
    for file in accounts.skipped:
        kind = file.kind
        if kind in account.HARMLESS:
            continue
        if kind == account.MISSING_SHARD:
            yield Finding("shard_gaps", *file, file.path)
            continue
        if file.path in unusable_pairs:
            kind = "unusable_pairs"
        elif kind in _DAMAGE:
            kind = "damaged"
        elif kind not in KINDS:
            kind = "other_files"
        yield Finding(kind, *file, file._asdict())


def of_pictures(subject: Subject, inspected: Sequence[SampleFacts], tiny_side: int) -> Iterator[Finding]:
    """Yields the tiny pictures and the nearly empty masks."""
    for sample, size, _, _, masks in inspected:
        if size and min(size) < tiny_side:
            yield _finding("tiny", subject.label(sample), "{height} x {width} pixels", **size._asdict())
        for name, mean in masks.items():
            if mean is not None and mean < _NEARLY_EMPTY:
                source, table, row = subject.catalog.find(sample)
                first_slot = table.slots[name][0]
                path = subject.catalog.label(source, table.files[first_slot][row])
                yield _finding("empty_masks", path, "a mean of {mean:.2%}", entry=name, mean=mean)


def crop_losses(subject: Subject, inspected: Sequence[SampleFacts], shape: Sequence[int]) -> np.ndarray:
    """Returns the share of each picture's area that is cut off to give it this shape. A stretched one loses none."""
    sizes = np.array([facts.size for facts in inspected], np.int64)
    sources = subject.catalog.source_indices(np.array([facts.sample for facts in inspected]))
    is_stretched = np.array([crop.stretch for crop in subject.crops])[sources]
    return np.where(is_stretched, 0.0, 1 - 1 / misfit(sizes, np.array(shape)))


def of_crops(subject: Subject, inspected: Sequence[SampleFacts]) -> Iterator[Finding]:
    """Yields the pictures that lose much, if all are cropped to one shape."""
    if inspected and subject.aligned and len(subject.buckets) == 1:
        losses = crop_losses(subject, inspected, subject.buckets[0].shape)
        for facts, loss in zip(inspected, losses):
            if loss > _MUCH_CROPPED:
                yield Finding("cropped", subject.label(facts.sample), f"{loss:.0%} is cut off")


def of_captions(subject: Subject, inspected: Sequence[SampleFacts]) -> Iterator[Finding]:
    """Yields the captions that are too long, cut into lines, or shared."""
    pictures_of_file = defaultdict(set)
    for sample, _, lengths, fragment, _ in inspected:
        source, table, row = subject.catalog.find(sample)
        caption_file = table.caption_files[row]
        path = subject.catalog.label(source, caption_file or table.names[row])
        if fragment is not None and path not in pictures_of_file:  # A shared file is reported once.
            yield _finding("caption_fragments", path, "{first_line}", first_line=fragment[:_CAPTION_SHOWN])
        if caption_file:
            pictures_of_file[path].add(subject.label(sample))
        is_truncated = subject.text.rules[source].truncate
        for tokenizer, tokens, text in lengths:
            limit = subject.text.encoders[tokenizer].length
            if tokens > limit:
                yield _finding(
                    "long_captions" if is_truncated else "refused_captions",
                    path,
                    "{tokens:,} tokens, over {limit}: {caption}",
                    tokens=tokens,
                    caption=text[:_CAPTION_SHOWN],
                    tokenizer=tokenizer,
                    limit=limit,
                    truncated=is_truncated,
                )
    for path, pictures in pictures_of_file.items():
        if len(pictures) > 1:
            names = sorted(pictures)
            yield Finding("shared_captions", path, ", ".join(names), {"path": path, "pictures": names})


def _finding(kind: str, path: str, detail: str, **data: object) -> Finding:
    """Returns a finding whose data is its path and these values. `detail` is a template that may name them."""
    return Finding(kind, path, detail.format_map(data), {"path": path, **data})
