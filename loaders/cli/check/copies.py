"""Finds samples with the same bytes, and held-out data that would be trained on."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from functools import partial
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.cli.check.kinds import Finding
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
    is_used: bool = False
    is_held_out: bool = True


class _Content(NamedTuple):
    file: File
    length: int
    digest: int | None = None  # A loose file is read only if another has its length.
    path: str = ""


def used_files(subject: Subject, samples: Sequence[int], validation: float | None) -> list[File]:
    """Returns these samples' files. Those that a split with this share would hold out are marked."""
    starts = subject.catalog.starts
    held_out = np.zeros(starts[-1], bool)
    if validation:
        for source, table in enumerate(subject.catalog.tables):
            rows = subject.rows_of(source)
            held_out[starts[source] + rows] = in_part(table, rows, Split("validation", validation).holds)
    return [File(subject.label(sample), sample, True, held_out.item(sample)) for sample in samples]


def find_copies(subject: Subject, files: Sequence[File]) -> Iterator[Finding]:
    """Yields the groups of used files that have the same bytes, and those that lie on both sides of a split."""
    contents = list(filter(None, with_progress_bar(partial(_content, subject), files, subject.workers, "comparing")))
    lengths = Counter(content.length for content in contents)
    alike = sorted((each for each in contents if lengths[each.length] > 1), key=lambda each: each.file.label)
    groups = defaultdict(list)
    for digest, content in zip(with_progress_bar(_digest, alike, subject.workers, "comparing", per_task=8), alike):
        if digest is not None:
            groups[content.length, digest].append(content.file)
    for group in groups.values():
        used = sorted({file.label for file in group if file.is_used})
        training = sorted({file.label for file in group if not file.is_held_out})
        held_out = sorted({file.label for file in group if file.is_held_out})
        if len(used) > 1:
            yield Finding("duplicates", used[0], ", ".join(used[1:]), used)
        if training and held_out:
            record = {"training": training, "held_out": held_out}
            yield Finding("split_duplicates", training[0], f"held out as {', '.join(held_out)}", record)


def held_out_by_name(subject: Subject, samples: Sequence[int]) -> list[Finding]:
    """Returns the samples whose folder or shard is named as held out. If all are, that split was asked for."""
    # The end of a root may name its split. What lies above, such as /home/dev, says nothing.
    ends = ["/".join(table.root.split("/")[-2:]) for table in subject.catalog.tables]
    picks = map(subject.catalog.find, samples)
    folders = [posixpath.dirname(posixpath.join(ends[source], table.names[row])) for source, table, row in picks]
    held_out = held_out_folders(set(folders))
    if held_out.keys() == set(folders):
        return []
    paths = {subject.label(sample) for sample, folder in zip(samples, folders) if folder in held_out}
    return [Finding("held_out", path, "", path) for path in sorted(paths)]


def _content(subject: Subject, file: File) -> _Content | None:
    """Returns what is quick to learn of a file. One that cannot be read is the inspection's to report."""
    try:
        if isinstance(file.where, str):
            return _loose(file, file.where)
        _, table, row = subject.catalog.find(file.where)
        if table.reader.is_loose:
            return _loose(file, table.first_path(row))
        if isinstance(table.reader, ShardReader):
            place = table.reader.bytes.places[row, 0]
            return _Content(file, int(place["length"]), int(place["checksum"]))
        cell: Any = table.read(row, next(iter(table.files)))
        if not subject.is_of_latents or isinstance(cell, bytes):
            data = content_bytes(cell, subject.decoding.max_pixels)
        else:
            data = as_array(as_latent(cell, "latent").detach().contiguous()).tobytes()
        return _Content(file, len(data), xxhash.xxh3_64_intdigest(data))
    except (DamagedContent, StorageError):
        return None


def _loose(file: File, path: str) -> _Content:
    return _Content(file, status(path).st_size, path=path)


def _digest(content: _Content) -> int | None:
    """Returns the same hash as a shard's index holds, so that a file is found in a shard too."""
    if content.digest is not None:
        return content.digest
    try:
        return xxhash.xxh3_64_intdigest(read_file(content.path, content.length))
    except (DamagedContent, StorageError):
        return None
