"""Turns what was seen of files, pictures and captions into findings."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Iterator, Sequence

import numpy as np

from loaders.cli.check.accounting import Accounts
from loaders.cli.check.inspection import Sample
from loaders.cli.check.kinds import KINDS, Finding
from loaders.cli.check.subject import Subject
from loaders.plan.buckets import misfit
from loaders.sources import account

_DAMAGE = (account.DAMAGED, account.UNREADABLE_HEADER, account.BROKEN_RECORD, account.BROKEN_LINK, account.CUT_SHARD)
_CAPTION_SHOWN = 200
_NEARLY_EMPTY = 0.01  # of a mask's full strength, on average
_MUCH_CROPPED = 0.2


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


def of_pictures(subject: Subject, samples: Sequence[Sample], tiny_side: int) -> Iterator[Finding]:
    """Yields the tiny pictures and the nearly empty masks."""
    for sample in samples:
        if sample.size and min(sample.size) < tiny_side:
            path = subject.label(sample.number)
            record = {"path": path, **sample.size._asdict()}
            yield Finding("tiny", path, "{height} x {width} pixels".format_map(record), record)
        for name, mean in sample.masks.items():
            if mean is not None and mean < _NEARLY_EMPTY:
                source, table, row = subject.catalog.find(sample.number)
                path = subject.catalog.label(source, table.files[table.slots[name][0]][row])
                yield Finding("empty_masks", path, f"a mean of {mean:.2%}", {"path": path, "entry": name, "mean": mean})


def crop_losses(subject: Subject, samples: Sequence[Sample], shape: Sequence[int]) -> np.ndarray:
    """Returns the share of each picture's area that is cut off to give it this shape."""
    losses = 1 - 1 / misfit(np.array([sample.size for sample in samples], np.int64), np.array(shape))
    return np.where([subject.crops(sample.number) for sample in samples], losses, 0.0)


def of_crops(subject: Subject, samples: Sequence[Sample]) -> Iterator[Finding]:
    """Yields the pictures that lose much, if all are cropped to one shape."""
    if samples and subject.aligned and len(subject.buckets) == 1:
        for sample, loss in zip(samples, crop_losses(subject, samples, subject.buckets[0].shape)):
            if loss > _MUCH_CROPPED:
                yield Finding("cropped", subject.label(sample.number), f"{loss:.0%} is cut off")


def of_captions(subject: Subject, samples: Sequence[Sample]) -> Iterator[Finding]:
    """Yields the captions that are too long, cut into lines, or shared."""
    pictures = defaultdict(set)  # of each caption file
    for sample in samples:
        source, table, row = subject.catalog.find(sample.number)
        path = subject.catalog.label(source, table.caption_files[row] or table.names[row])
        if sample.fragment is not None and path not in pictures:
            line = sample.fragment[:_CAPTION_SHOWN]
            yield Finding("caption_fragments", path, line, {"path": path, "first_line": line})
        if table.caption_files[row]:
            pictures[path].add(subject.label(sample.number))
        for name, tokens, text in sample.lengths:
            limit = subject.tokenizers[name].length
            if tokens > limit:
                is_cut = subject.truncates(source)
                record = {
                    "path": path,
                    "tokens": tokens,
                    "caption": text[:_CAPTION_SHOWN],
                    "tokenizer": name,
                    "limit": limit,
                    "truncated": is_cut,
                }
                kind = "long_captions" if is_cut else "refused_captions"
                yield Finding(kind, path, "{tokens:,} tokens, over {limit}: {caption}".format_map(record), record)
    for path, found in pictures.items():
        if len(found) > 1:
            names = sorted(found)
            yield Finding("shared_captions", path, ", ".join(names), {"path": path, "pictures": names})
