"""Finds samples with the same bytes, and held-out data that would be trained on."""

from __future__ import annotations

import contextlib
import posixpath
from collections import Counter, defaultdict
from functools import partial
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.diagnostics.checking.kinds import Finding
from loaders.diagnostics.checking.subject import Subject
from loaders.errors import DamagedContent, StorageError
from loaders.images.latent import as_latent
from loaders.images.unencoded import content_bytes
from loaders.memory import as_array
from loaders.parallel.spread import with_progress_bar
from loaders.plan.split import Split
from loaders.sources.select.identity import in_part
from loaders.sources.shards.table import ShardReader
from loaders.sources.splits import held_out_folders
from loaders.storage.files import read_file, status


class File(NamedTuple):
    """A sample's first file, or a loose file that belongs to no sample."""

    label: str
    sample_or_path: int | str
    is_used: bool = False
    is_held_out: bool = True


class _Content(NamedTuple):
    """What is known of a file's bytes."""

    file: File
    length: int
    digest_or_path: int | str  # A loose file has not been read yet.


def files_to_compare(
    subject: Subject,
    used: Sequence[int],
    split_off: Sequence[int],
    held_out_paths: Mapping[str, str],
    validation: float | None,
) -> list[File]:
    """Returns the files among which copies matter.

    Args:
        subject: The loader.
        used: The samples that would be trained on.
        split_off: The samples in the other part of the loader's `Split`.
        held_out_paths: The labels and full paths of the loose samples of other splits.
        validation: The used samples that a `Split` with this share would hold out count as held out.
    """
    starts = subject.catalog.starts
    is_held_out = np.zeros(starts[-1], bool)
    if validation:
        split = Split("validation", validation)
        for source, table in enumerate(subject.catalog.tables):
            rows = subject.rows_in_epoch(source)
            is_held_out[starts[source] + rows] = in_part(table, rows, split.holds)
    return [
        *(File(subject.label(sample), sample, is_used=True, is_held_out=is_held_out.item(sample)) for sample in used),
        *(File(subject.label(sample), sample) for sample in split_off),
        *(File(label, path) for label, path in held_out_paths.items()),
    ]


def find_copies(subject: Subject, files: Sequence[File]) -> Iterator[Finding]:
    """Yields the groups of used files that have the same bytes, and those that lie on both sides of a split."""
    contents = list(filter(None, with_progress_bar(partial(_content, subject), files, subject.workers, "comparing")))
    # A loose file is read only if another file has its length.
    lengths = Counter(content.length for content in contents)
    candidates = [content for content in contents if lengths[content.length] > 1]
    candidates.sort(key=lambda content: content.file.label)
    digests = with_progress_bar(_digest, candidates, subject.workers, "comparing", per_task=8)
    groups = defaultdict(list)
    for digest, content in zip(digests, candidates):
        if digest is not None:
            groups[content.length, digest].append(content.file)

    for group in groups.values():
        used = sorted({file.label for file in group if file.is_used})
        training = sorted({file.label for file in group if not file.is_held_out})
        held_out = sorted({file.label for file in group if file.is_held_out})
        if len(used) > 1:
            yield Finding("duplicates", used[0], ", ".join(used[1:]), used)
        if training and held_out:
            data = {"training": training, "held_out": held_out}
            yield Finding("split_duplicates", training[0], f"held out as {', '.join(held_out)}", data)


def held_out_by_name(subject: Subject, samples: Sequence[int]) -> list[Finding]:
    """Returns the samples whose folder or shard is named as held out. If all are, that split was asked for."""
    # The end of a root may name its split. What lies above, such as /home/dev, says nothing.
    root_ends = ["/".join(table.root.split("/")[-2:]) for table in subject.catalog.tables]
    folders = [
        posixpath.dirname(posixpath.join(root_ends[source], table.names[row]))
        for source, table, row in map(subject.catalog.find, samples)
    ]
    held_out = held_out_folders(set(folders))
    if held_out.keys() == set(folders):
        return []
    paths = {subject.label(sample) for sample, folder in zip(samples, folders) if folder in held_out}
    return [Finding("held_out", path, data=path) for path in sorted(paths)]


def _content(subject: Subject, file: File) -> _Content | None:
    """Returns what is quick to learn of a file's bytes, or None if it cannot be read, which the inspection reports."""
    with contextlib.suppress(DamagedContent, StorageError):
        if isinstance(file.sample_or_path, str):
            return _loose_content(file, file.sample_or_path)
        _, table, row = subject.catalog.find(file.sample_or_path)
        if table.reader.is_loose:
            return _loose_content(file, table.first_path(row))
        if isinstance(table.reader, ShardReader):
            member = table.reader.bytes.extents[row, 0]
            return _Content(file, int(member["length"]), int(member["checksum"]))
        first_slot = next(iter(table.files))
        cell: Any = table.read(row, first_slot)
        if subject.is_of_latents and not isinstance(cell, bytes):
            data = as_array(as_latent(cell, "latent").detach().contiguous()).tobytes()
        else:
            data = content_bytes(cell, subject.decoding.max_pixels)
        return _Content(file, len(data), xxhash.xxh3_64_intdigest(data))
    return None


def _loose_content(file: File, path: str) -> _Content:
    return _Content(file, status(path).st_size, path)


def _digest(content: _Content) -> int | None:
    """Returns the same digest as a shard's index holds, so that a loose file's copy is found in a shard too."""
    _, length, digest_or_path = content
    if isinstance(digest_or_path, int):
        return digest_or_path
    try:
        return xxhash.xxh3_64_intdigest(read_file(digest_or_path, length))
    except (DamagedContent, StorageError):
        return None
