"""The immutable list of samples: columns of text, one dataset's `Index` of them, and a loader's `Catalog` of those."""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
import itertools
import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from loaders.storage.files import MAX_IMAGE_BYTES, read_file

_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class PathColumn:
    """Many paths in one buffer: forked workers would slowly copy a Python object per sample."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._bytes = os.fsencode("\0".join([*paths, ""]))
        ends = np.flatnonzero(np.frombuffer(self._bytes, np.uint8) == 0)
        self._starts = np.concatenate(([0], ends + 1))
        self._digest: bytes | None = None

    @classmethod
    def of_buffer(cls, data: Any, starts: np.ndarray, digest: bytes) -> PathColumn:
        """Over bytes that are packed already, such as a memory map's."""
        column = cls(())
        column._bytes, column._starts, column._digest = data, starts, digest
        return column

    @classmethod
    def blank(cls, count: int) -> PathColumn:
        return cls.of_buffer(b"", np.broadcast_to(np.int64(0), count + 1), b"")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        start = self._starts.item
        return self._bytes[start(row) : start(row + 1) - 1].decode(*_FILE_NAMES)  # os.fsdecode takes twice as long

    def take(self, rows: np.ndarray) -> list[str]:
        """Many rows, several times as fast as one by one."""
        if not len(self._bytes):
            return [self[row] for row in rows.tolist()]
        ends = zip(self._starts[rows].tolist(), self._starts[rows + 1].tolist())
        return b"".join([self._bytes[start:stop] for start, stop in ends]).decode(*_FILE_NAMES).split("\0")[:-1]

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))

    def digest(self) -> bytes:
        return hashlib.sha256(self._bytes).digest() if self._digest is None else self._digest


class Skipped(NamedTuple):
    """A file that was found but is not used."""

    path: str
    reason: str


@dataclass(frozen=True)
class Index:
    """Paths have forward slashes, and are relative to `root` unless a manifest made them absolute."""

    root: str
    files: Mapping[str, PathColumn]  # by batch entry; a sample's first file is its key
    captions: PathColumn  # caption files; "" where there is none
    skipped: tuple[Skipped, ...] = ()
    texts: PathColumn | None = None  # for samples with no caption file: a JSON list of variants
    unusable: Mapping[int, Skipped] = field(default_factory=dict)  # kept, because pack lists count every record
    repeats: np.ndarray | None = None
    orientations: Mapping[int, int] = field(default_factory=dict)  # EXIF values that were kept apart from the images
    layout: str = "sidecar"
    lines: str = "random"  # what the layout's own tool does with a caption file of several lines
    notes: tuple[str, ...] = ()  # what was inferred
    metadata: tuple[str, ...] = ()  # files that were read, but belong to no one sample
    records: Any = None  # the `Table` that the samples came from, row for row, with any further columns
    fetcher: Any = None  # for shards: what reads their samples

    is_loose: ClassVar[bool] = True  # Each picture is a file of its own, not part of a shard.
    reads_ahead: ClassVar[Any] = False

    def __len__(self) -> int:
        return len(self.captions)

    @cached_property
    def keys(self) -> PathColumn:
        return next(iter(self.files.values()))

    def locate(self, path: str) -> str:
        return path if path.startswith("/") else f"{self.root}/{path}"

    def path(self, sample: int, name: str) -> str:
        return self.locate(self.files[name][sample])

    def paths(self, sample: int) -> dict[str, str]:
        return {name: self.path(sample, name) for name in self.files}

    def column(self, name: str | None) -> PathColumn:
        return self.captions if name is None else self.files[name]

    def loose_files(self, paths: list[str]) -> list[str]:
        return [self.locate(path) if path and self.is_loose else "" for path in paths]

    def read(self, sample: int, name: str) -> bytes:
        return read_file(self.path(sample, name), MAX_IMAGE_BYTES)

    def version(self, sample: int) -> str | None:
        """What tells its pictures' content apart, if that is known without looking at files."""
        return None

    def key_path(self, sample: int) -> str:
        return self.locate(self.keys[sample])

    def caption_path(self, sample: int) -> str:
        """The file to name in a message about the caption."""
        return self.locate(self.captions[sample] or self.keys[sample])

    def usable(self) -> np.ndarray:
        rows = np.arange(len(self))
        return np.delete(rows, list(self.unusable)) if self.unusable else rows

    def flattened(self, round_repeats: bool = True) -> Index:
        """For map-style datasets: the first image of each usable sample.

        With `round_repeats`, a sample is listed once for each of its repeats, rounded up.
        """
        if not self.unusable and self.repeats is None and list(self.files) == ["image"]:
            return dataclasses.replace(self, records=None)
        rows = self.usable()
        repeats = None if self.repeats is None else self.repeats[rows]
        if repeats is not None and round_repeats:
            rows, repeats = rows.repeat(np.ceil(repeats).astype(int)), None
        keys, captions, texts = (
            column and PathColumn(map(column.__getitem__, rows.tolist()))
            for column in (self.keys, self.captions, self.texts)
        )
        assert keys and captions
        turned = {place: self.orientations[row] for place, row in enumerate(rows.tolist()) if row in self.orientations}
        changes: dict[str, Any] = {"unusable": {}, "repeats": repeats, "orientations": turned, "records": None}
        return dataclasses.replace(self, files={"image": keys}, captions=captions, texts=texts, **changes)


Pick = Tuple[int, Index, int]  # a source's number, its index, and a sample's row there


class Catalog:
    """Several indexes, with their samples numbered through."""

    def __init__(self, indexes: Sequence[Index]) -> None:
        self.indexes = tuple(indexes)
        self.starts = [0, *itertools.accumulate(map(len, indexes))]

    def find(self, sample: int) -> Pick:
        source = bisect.bisect_right(self.starts, sample) - 1
        return source, self.indexes[source], sample - self.starts[source]

    def find_all(self, samples: np.ndarray) -> list[Pick]:
        if len(self.indexes) > 1:
            return list(map(self.find, samples.tolist()))
        return list(zip(itertools.repeat(0), itertools.repeat(self.indexes[0]), samples.tolist()))

    def keys(self, samples: np.ndarray) -> list[str]:
        if len(self.indexes) == 1:
            return self.indexes[0].keys.take(samples)
        return [index.keys[place] for _, index, place in self.find_all(samples)]

    def loose_files(self, samples: np.ndarray, name: str | None) -> list[str]:
        """Each sample's file for an entry, or with None its caption file. It is "" where there is no such file."""
        if len(self.indexes) == 1:
            return self.indexes[0].loose_files(self.indexes[0].column(name).take(samples))
        return [index.loose_files([index.column(name)[place]])[0] for _, index, place in self.find_all(samples)]

    def without_records(self) -> Catalog:
        """Tables are large, and are needed only while the fields are made."""
        return Catalog([dataclasses.replace(each, records=None) if each.records else each for each in self.indexes])

    def label(self, source: int, path: str) -> str:
        """How reports name a file: in full where relative paths could clash."""
        return path if len(self.indexes) == 1 else self.indexes[source].locate(path)

    @cached_property
    def fingerprint(self) -> str:
        """Covers the names only, so that moving the folder or repairing a file keeps saved state valid."""
        columns = (column for index in self.indexes for column in (*index.files.values(), index.captions))
        digest = hashlib.sha256(b"".join(column.digest() for column in columns))
        return f"{self.starts[-1]} samples, names {digest.hexdigest()[:16]}"
