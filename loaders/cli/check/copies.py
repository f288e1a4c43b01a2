"""Finds samples with the same bytes, and held-out data that would be trained on."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.cli.check.subject import Subject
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
    where: int | str  # the sample's number, or the file's full path
    is_used: bool = True
    is_held_out: bool = False


class Copies(NamedTuple):
    duplicates: list[list[str]]  # among the used files
    across_split: list[dict[str, list[str]]]


class _Content(NamedTuple):
    length: int
    digest: int | None  # A loose file is read only if another has its length.
    path: str = ""


def used_files(subject: Subject, samples: Sequence[int], validation: float | None) -> list[File]:
    held_out = np.zeros(subject.catalog.starts[-1], bool)
    for source, table in enumerate(subject.catalog.tables if validation else ()):
        rows = subject.rows_of(source)
        held_out[subject.catalog.starts[source] + rows] = in_part(
            table, rows, Split("validation", validation or 0).holds
        )
    return [File(subject.label(sample), sample, True, held_out.item(sample)) for sample in samples]


def find_copies(subject: Subject, files: Sequence[File]) -> Copies:
    contents = list(with_progress_bar(lambda file: _content(subject, file), files, subject.workers, "comparing"))
    by_length = defaultdict(list)
    for file, content in zip(files, contents):
        if content:
            by_length[content.length].append((file, content))
    alike = [each for group in by_length.values() if len(group) > 1 for each in group]
    digests = with_progress_bar(lambda each: _digest(each[1]), alike, subject.workers, "comparing", per_task=8)
    groups = defaultdict(list)
    for (file, content), digest in zip(alike, list(digests)):
        if digest is not None:
            groups[content.length, digest].append(file)
    copies = Copies([], [])
    for group in groups.values():
        if len(used := _labels(file for file in group if file.is_used)) > 1:
            copies.duplicates.append(used)
        training, held_out = (_labels(file for file in group if file.is_held_out == side) for side in (False, True))
        if training and held_out:
            copies.across_split.append({"training": training, "held_out": held_out})
    return Copies(sorted(copies.duplicates), sorted(copies.across_split, key=lambda each: each["training"]))


def held_out_by_name(subject: Subject, samples: Sequence[int]) -> list[str]:
    """Those whose folder or shard is named as held out. If all are, that split was asked for."""
    picks = map(subject.catalog.find, samples)
    # The end of a root may name its split. What lies above, such as /home/dev, says nothing.
    ends = ["/".join(table.root.split("/")[-2:]) for table in subject.catalog.tables]
    folders = [posixpath.dirname(posixpath.join(ends[source], table.names[row])) for source, table, row in picks]
    distinct = set(folders)
    held_out = held_out_folders(distinct)
    found = (subject.label(sample) for sample, folder in zip(samples, folders) if folder in held_out)
    return [] if held_out == distinct else sorted(set(found))


def _labels(files: Iterable[File]) -> list[str]:
    return sorted({file.label for file in files})


def _content(subject: Subject, file: File) -> _Content | None:
    """None for a file that cannot be read, which is the inspection's to report."""
    try:
        if isinstance(file.where, str):
            return _Content(status(file.where).st_size, None, file.where)
        _, table, row = subject.catalog.find(file.where)
        if table.reader.is_loose:
            return _Content(status(table.first_path(row)).st_size, None, table.first_path(row))
        if isinstance(table.reader, ShardReader):
            place = table.reader.bytes.places[row, 0]
            return _Content(int(place["length"]), int(place["checksum"]))
        cell: Any = table.read(row, next(iter(table.files)))
        is_picture = subject.aligned or isinstance(cell, bytes)
        data = content_bytes(cell, subject.decoding.max_pixels) if is_picture else _array_bytes(cell)
        return _Content(len(data), xxhash.xxh3_64_intdigest(data))
    except (DamagedContent, StorageError):
        return None


def _array_bytes(cell: Any) -> bytes:
    return as_array(as_latent(cell, "latent").detach().contiguous()).tobytes()


def _digest(content: _Content) -> int | None:
    """The same hash as in a shards' index, so that a file is found in a shard too."""
    if content.digest is not None:
        return content.digest
    try:
        return xxhash.xxh3_64_intdigest(read_file(content.path, content.length))
    except (DamagedContent, StorageError):
        return None
