"""The immutable list of samples: columns of text, one dataset's `Index` of them, and a loader's `Catalog` of those."""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from loaders.errors import SettingError
from loaders.storage.files import MAX_IMAGE_BYTES, read_file
from loaders.system import NAME_ENCODING, ROOTS

# An entry that is a list of files takes several slots in `Index.files`, named "refs#0", "refs#1" and so on.
SLOT_MARK, MOST_SLOTS = "#", 64


class PathColumn:
    """Many paths in one buffer: forked workers would slowly copy a Python object per sample."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._bytes = "\0".join([*paths, ""]).encode(*NAME_ENCODING)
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
        return self._bytes[start(row) : start(row + 1) - 1].decode(*NAME_ENCODING)  # os.fsdecode takes twice as long

    def take(self, rows: np.ndarray) -> list[str]:
        """Many rows, several times as fast as one by one."""
        if not len(self._bytes):
            return [self[row] for row in rows.tolist()]
        ends = zip(self._starts[rows].tolist(), self._starts[rows + 1].tolist())
        return b"".join([self._bytes[start:stop] for start, stop in ends]).decode(*NAME_ENCODING).split("\0")[:-1]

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
    files: Mapping[str, PathColumn]  # by batch entry; a sample's first file is its key, and "" is none
    captions: PathColumn  # caption files; "" where there is none
    skipped: tuple[Skipped, ...] = ()
    texts: PathColumn | None = None  # for samples with no caption file: a JSON list of variants
    unusable: Mapping[int, Skipped] = field(default_factory=dict)  # kept, because pack lists count every record
    repeats: np.ndarray | None = None
    orientations: Mapping[int, int] = field(default_factory=dict)  # EXIF values that were kept apart from the images
    originals: np.ndarray | None = None  # each picture's height and width before it was resized, or zeros
    encoding: str | None = None  # of the caption files
    regularising: Collection[int] = ()  # the rows of kohya's regularisation pictures
    layout: str = "sidecar"
    lines: str = "random"  # what the layout's own tool does with a caption file of several lines
    notes: tuple[str, ...] = ()  # what was inferred
    metadata: tuple[str, ...] = ()  # files that were read, but belong to no one sample
    records: Any = None  # the `Table` that the samples came from, row for row, and later their `Columns`
    fetcher: Any = None  # for shards: what reads their samples
    window: int = 0  # for shards: how many samples are mixed at a time
    kept: np.ndarray | None = None  # which rows pass the filters
    ids: PathColumn | None = None  # keys from a column, instead of the paths
    is_numbered: bool = False  # Its keys only count the records.
    chances: tuple[float, ...] = ()  # of each caption column; `texts` then holds a list of variants for each
    settings: Mapping[str, Any] = field(default_factory=dict)  # whatever else saved state must match

    is_loose: ClassVar[bool] = True  # Each picture is a file of its own, not part of a shard.
    reads_ahead: ClassVar[Any] = False
    keys_last: ClassVar[bool] = True  # A picture keeps its key when the dataset is filtered or shuffled.

    def __len__(self) -> int:
        return len(self.captions)

    @cached_property
    def keys(self) -> PathColumn:
        return next(iter(self.files.values()))

    @property
    def names(self) -> PathColumn:
        """What users know the samples by."""
        return self.keys if self.ids is None else self.ids

    @property
    def count(self) -> int:
        """The usable samples."""
        return len(self) - len(self.unusable) if self.kept is None else len(self.usable())

    @cached_property
    def slots(self) -> dict[str, list[str]]:
        """Batch entry -> its names in `files`."""
        slots: dict[str, list[str]] = {}
        for name in self.files:
            entry, _, number = name.rpartition(SLOT_MARK)
            slots.setdefault(entry if entry and number.isdecimal() else name, []).append(name)
        return slots

    def keeping(self, rows: np.ndarray) -> Index:
        """`rows` has a truth value for each. The others keep their numbers, and are in no epoch."""
        return self if rows.all() else dataclasses.replace(self, kept=rows if self.kept is None else rows & self.kept)

    def with_alias(self, name: str, other: str) -> Index:
        """With one more entry, which reads the same file as another."""
        return dataclasses.replace(self, files={**self.files, name: self.files[other]})

    def locate(self, path: str) -> str:
        return path if path.startswith(ROOTS) else f"{self.root}/{path}"

    def path(self, sample: int, name: str) -> str:
        return self.locate(self.files[name][sample])

    def paths(self, sample: int) -> dict[str, str]:
        return {name: self.path(sample, name) for name, column in self.files.items() if column[sample]}

    def column(self, name: str | None) -> PathColumn:
        return self.captions if name is None else self.files[name]

    def loose_files(self, paths: list[str]) -> list[str]:
        return [self.locate(path) if path and self.is_loose else "" for path in paths]

    def read(self, sample: int, name: str) -> Any:
        """A file's bytes. Records may also give a PIL image or an array."""
        return read_file(self.path(sample, name), MAX_IMAGE_BYTES)

    def read_start(self, sample: int, name: str, count: int) -> bytes | None:
        """For files that are not loose: their first bytes, where those are quicker to get than all."""
        return None

    def headers(self, name: str) -> tuple[list[Any], np.ndarray] | None:
        """The distinct sizes or array headers of an entry, and each sample's number among them, if they are known."""
        return None

    def version(self, sample: int) -> str | None:
        """What tells its pictures' content apart, if that is known without looking at files."""
        return None

    def key_path(self, sample: int) -> str:
        return self.locate(self.keys[sample])

    def caption_path(self, sample: int) -> str:
        """The file to name in a message about the caption."""
        return self.locate(self.captions[sample] or self.keys[sample])

    def usable(self) -> np.ndarray:
        if self.kept is None and not self.unusable:
            return np.arange(len(self))
        kept = np.ones(len(self), bool) if self.kept is None else self.kept.copy()
        kept[list(self.unusable)] = False
        return np.flatnonzero(kept)

    def flattened(self, round_repeats: bool = True) -> Index:
        """For map-style datasets: the first image of each usable sample.

        With `round_repeats`, a sample is listed once for each of its repeats, rounded up.
        """
        if self.count == len(self) and self.repeats is None and list(self.files) == ["image"]:
            return dataclasses.replace(self, records=None)
        if not self.is_loose:
            raise SettingError(
                "from shards and records, this interface takes all the samples and one image of each; "
                "name one with images=, or use loaders.Loader"
            )
        rows = self.usable()
        repeats = None if self.repeats is None else self.repeats[rows]
        if repeats is not None and round_repeats:
            rows, repeats = rows.repeat(np.ceil(repeats).astype(int)), None
        keys, captions, texts, ids = (
            column and PathColumn(map(column.__getitem__, rows.tolist()))
            for column in (self.keys, self.captions, self.texts, self.ids)
        )
        assert keys and captions
        turned = {place: self.orientations[row] for place, row in enumerate(rows.tolist()) if row in self.orientations}
        changes: dict[str, Any] = {"unusable": {}, "repeats": repeats, "orientations": turned, "records": None}
        changes.update(kept=None, ids=ids, originals=None, regularising=())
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
            return self.indexes[0].names.take(samples)
        return [index.names[place] for _, index, place in self.find_all(samples)]

    def loose_files(self, samples: np.ndarray, name: str | None) -> list[str]:
        """Each sample's file for an entry, or with None its caption file. It is "" where there is no such file."""
        if len(self.indexes) == 1:
            return self.indexes[0].loose_files(self.indexes[0].column(name).take(samples))
        return [
            index.loose_files([index.column(name)[place]])[0] if name is None or name in index.files else ""
            for _, index, place in self.find_all(samples)
        ]

    def without_records(self) -> Catalog:
        """Tables are large, and are needed only while the fields are made."""
        return Catalog([dataclasses.replace(each, records=None) if each.records else each for each in self.indexes])

    def label(self, source: int, path: str) -> str:
        """How reports name a file: in full where relative paths could clash."""
        return path if len(self.indexes) == 1 else self.indexes[source].locate(path)

    def settings(self) -> dict[str, Any]:
        """Those of all the indexes, with a list of each where there are several."""
        names = dict.fromkeys(name for index in self.indexes for name in index.settings)
        found = {name: [index.settings.get(name) for index in self.indexes] for name in names}
        return {name: values if len(values) > 1 else values[0] for name, values in found.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Covers the names only, so that moving the folder or repairing a file keeps saved state valid."""
        columns = (column for index in self.indexes for column in (*index.files.values(), index.captions))
        digest = hashlib.sha256(b"".join(column.digest() for column in columns))
        return f"{self.starts[-1]} samples, names {digest.hexdigest()[:16]}"
