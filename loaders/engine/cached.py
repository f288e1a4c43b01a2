"""What every cache of a sample's pictures has in common: find the entry, or else make it."""

from __future__ import annotations

import abc
import copy
import dataclasses
from time import perf_counter
from typing import Any, Iterable, Iterator, Sequence, TypeVar

import numpy as np

from loaders.cache.keys import content_key, status_key, text_key
from loaders.cache.records import Record
from loaders.cache.shelf import Item, Shelf
from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.content import Content, Failures, Pick, WriteRows
from loaders.engine.pictures import Pictures, write_conditioning
from loaders.engine.stats import Stats
from loaders.images.crop import Size
from loaders.images.framing import Framing, fixed_conditioning
from loaders.images.render import Target
from loaders.parallel.turns import end_turn
from loaders.plan.steps import Slots
from loaders.sources.catalog import Catalog

Self = TypeVar("Self", bound="CachedContent")


class CachedContent(Content):
    takes_turns = True
    needs_sizes = False
    shelf: Shelf
    rows_type: type[CachedRows]

    def __init__(self, pictures: Pictures, sizes: str) -> None:
        """`sizes` are the settings that lead to the shapes."""
        self.pictures, self.formats, self._sizes = pictures, pictures.formats, sizes

    @abc.abstractmethod
    def disk_bytes(self, picture: Size | None, shape: Size) -> int:
        """For all of one sample's entries. Its `picture` size is given only if `needs_sizes`."""

    def settings(self) -> dict[str, Any]:
        """All that an entry depends on, apart from its sample and shape. Changing a name here orphans users' caches."""
        pictures = self.pictures
        crop = {name: value for name, value in dataclasses.asdict(pictures.crop).items() if name != "flip"}
        return {
            "channels": [[name, pixels.channels] for name, pixels in pictures.formats.items()],
            "sizes": self._sizes,
            "crop": {**crop, "jitter": bool(crop["jitter"]), "enlarge": pictures.enlarge},
            "decoding": dataclasses.asdict(pictures.decoding),
        }

    def with_pictures(self: Self, pictures: Pictures) -> Self:
        twin = copy.copy(self)
        twin.pictures, twin.formats = pictures, self.formats and pictures.formats
        return twin

    def entries(self, shape: Any, details: bool) -> dict[EntryName, Entry]:
        return self.pictures.entries(shape, details)

    def fingerprint(self) -> dict[str, Any]:
        return self.pictures.fingerprint()

    def for_transfer(self) -> Content:
        return self.with_pictures(self.pictures.for_transfer())

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        return self.pictures.stand_ins(shape, shapes)

    def lacking(self, catalog: Catalog, slots: Slots, shape: Any) -> np.ndarray:
        """The samples that will have to be read, as far as that can be told without looking at files."""
        rows = self.rows_type(self, Size(*shape), self.pictures.draws(slots), Batch({}))
        picks = [Pick(row, *catalog.find(sample)[1:]) for row, sample in enumerate(slots.samples.tolist())]
        records = self.shelf.records.find([rows.indexed_key(pick) for pick in picks])
        return slots.samples[[record is None for record in records]]

    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRows:
        return self.rows_type(self, Size(*shape), self.pictures.draws(slots), batch)


class CachedRows(abc.ABC):
    """Writes one batch's rows."""

    def __init__(self, content: Any, size: Size, draws: Sequence[Sequence[float]], batch: Batch) -> None:
        self.content, self.size, self.draws, self.batch = content, size, draws, batch
        self.pictures: Pictures = content.pictures
        self.shelf: Shelf = content.shelf
        self._shape = f"{size.height}x{size.width}"

    @abc.abstractmethod
    def serve(self, rows: range, records: Sequence[Record]) -> list[bool]:
        """Fills rows from their entries, and says which entries were whole."""

    @abc.abstractmethod
    def target(self, name: str, framing: Framing) -> Target:
        """Where one picture of a new entry is to be written."""

    @abc.abstractmethod
    def make(self, row: int, framing: Framing, pictures: list[np.ndarray], keys: Sequence[bytes | None]) -> Item | None:
        """Fills a row from the planes of its targets, and returns its entry if that is ready."""

    def variant(self, pick: Pick) -> str:
        """What else tells this entry from others of the same files."""
        turns = pick.of.orientations
        return f"{self._shape} turned {turns[pick.place]}" if pick.place in turns else self._shape

    def indexed_key(self, pick: Pick) -> bytes | None:
        """A shortcut to the entry, where the index knows the pictures' content."""
        version = pick.of.version(pick.place)
        return None if version is None else text_key(f"indexed\0{self.variant(pick)}\0{version}")

    def framing(self, row: int) -> Framing:
        return Framing(self.pictures.crop, self.size, self.draws[row], self.pictures.enlarge)

    def framing_to_keep(self, row: int) -> Framing:
        return self.framing(row)

    def flipped(self, row: int) -> bool:
        return self.pictures.crop.flips(self.draws[row])

    def write_fixed_conditioning(self, rows: Iterable[int], records: Sequence[Record]) -> None:
        if "original_size" in self.batch.tensors:
            rest = self.size, self.pictures.crop.stretch, self.pictures.enlarge
            values = {
                row: fixed_conditioning(record.height, record.width, *rest, self.flipped(row))
                for row, record in zip(rows, records)
            }
            write_conditioning(self.batch, self.size, values)

    def __call__(self, picks: Sequence[Pick], stats: Stats) -> Failures:
        start = perf_counter()
        shortcuts = {
            pick.row: self.indexed_key(pick) or status_key(pick.of.paths(pick.place).values(), self.variant(pick))
            for pick in picks
        }
        records = self.shelf.records.find(list(shortcuts.values()))
        served = serve_runs(self.serve, dict(zip(shortcuts, records)))
        stats.cached += len(served)
        stats.cache += perf_counter() - start
        if len(served) == len(picks):
            return {}
        end_turn()
        return self._by_content([pick for pick in picks if pick.row not in served], shortcuts, stats)

    def _by_content(self, picks: Sequence[Pick], shortcuts: dict[int, bytes | None], stats: Stats) -> Failures:
        failures: Failures = {}
        read, start = self.pictures.read(picks, failures, stats), perf_counter()
        keys = {
            pick.row: content_key(pick.of.keys[pick.place], self.variant(pick), [file.data for file in files])
            for pick, files in read
        }
        self.shelf.records.refresh()
        records = dict(zip(keys, self.shelf.records.find(list(keys.values()))))
        served = serve_runs(self.serve, records)
        links = [(key, record) for row in served if (key := shortcuts[row]) and (record := records[row])]
        stats.cached += len(served)
        stats.cache += perf_counter() - start
        work = [(pick, files, self.framing_to_keep(pick.row)) for pick, files in read if pick.row not in served]
        made: dict[int, list[np.ndarray]] = {pick.row: [] for pick, _, _ in work}

        def target_for(row: int, name: str, framing: Framing) -> Target:
            target = self.target(name, framing)
            made[row].append(target.planes)
            return target

        self.pictures.render(work, target_for, failures, stats)
        start = perf_counter()
        # An error that ends the run leaves the later rows undone.
        done = [(pick.row, framing) for pick, _, framing in work if made[pick.row] and pick.row not in failures]
        items = [self.make(row, framing, made[row], (keys[row], shortcuts[row])) for row, framing in done]
        stats.kept += self.shelf.put([item for item in items if item], links)
        stats.cache += perf_counter() - start
        return failures


def serve_runs(serve: Any, records: dict[int, Record | None]) -> set[int]:
    """Calls `serve(rows, records)` on each unbroken run of rows that have a record, and returns those it filled."""
    served: set[int] = set()
    for rows in _runs([row for row, record in records.items() if record]):
        served.update(row for row, whole in zip(rows, serve(rows, [records[row] for row in rows])) if whole)
    return served


def _runs(rows: list[int]) -> Iterator[range]:
    if rows and rows[-1] - rows[0] == len(rows) - 1:
        yield range(rows[0], rows[-1] + 1)
        return
    starts = [place for place, row in enumerate(rows) if not place or rows[place - 1] != row - 1]
    for start, stop in zip(starts, [*starts[1:], len(rows)]):
        yield range(rows[start], rows[stop - 1] + 1)
