"""How a cache of a sample's pictures finds an entry, or else has it made."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
from time import perf_counter
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from loaders.cache.cached_field import CachedField, Tally, share_of
from loaders.cache.folder import Folder
from loaders.cache.keys import content_key, indexed_key, status_key
from loaders.cache.records import LENGTH, SIZE, Record
from loaders.cache.shelf import Item
from loaders.errors import DamagedContent
from loaders.fields.field import Field, Rows
from loaders.fields.picture import Pictures, fail_on_file, write_conditioning
from loaders.images.crop import Framing
from loaders.images.render import Target
from loaders.images.unencoded import content_bytes
from loaders.plan.steps import Slots
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.feed import Feed
from loaders.storage.files import settled_before, statuses

Keys = Sequence["bytes | None"]  # An entry's first key comes from its content, and its second is a shortcut.


class CachedPictures(CachedField):
    """`sizes` are the settings that lead to the buckets' shapes."""

    field: Pictures
    counts_as_cached = True

    def __init__(self, field: Pictures, folder: Folder, sizes: str) -> None:
        super().__init__(field, folder)
        rule = field.cropping.usual
        crop = {name: value for name, value in dataclasses.asdict(rule.crop).items() if name not in ("flip", "random")}
        # This is all that an entry depends on, apart from its sample and shape. It names users' caches, so a new
        # setting must be left out while it has its default.
        self.settings: dict[str, Any] = {
            "channels": [[name, pixels.channels] for name, pixels in field.pixel_formats.items()],
            "sizes": sizes,
            "crop": {**crop, "jitter": rule.crop.moves, "enlarge": rule.enlarge},
            "decoding": dataclasses.asdict(field.decoding),
        }
        if looks := field.described_looks():
            self.settings["pictures"] = [looks, field.side]
        if field.guide:
            self.settings["guide"] = field.guide
        self._known = np.empty((0, 0), np.int64)  # by sample: a hash of its files' status, and then its record

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": self._known[:0]}

    @abc.abstractmethod
    def serve(self, rows: Rows, records: np.ndarray) -> list[int]:
        """Fills the rows that have a record, and returns those whose entries were whole."""

    @abc.abstractmethod
    def target(self, rows: Rows, row: int, name: str, framing: Framing) -> Target:
        """Where one picture of a new entry is to be written."""

    @abc.abstractmethod
    def keep(self, rows: Rows, row: int, framing: Framing, planes: list[np.ndarray], keys: Keys) -> Item | None:
        """Fills a row from its targets' planes, and returns its entry if that is ready."""

    def framings_to_keep(self, rows: Rows) -> Sequence[Framing]:
        return self.field.cropping.framings(rows)

    def variants(self, rows: Rows) -> list[str]:
        """What tells each row's entry from others of the same files."""
        shape = "{}x{}".format(*rows.shape)
        variants = [
            f"{shape} turned {turn}" if (turn := table.turn(place)) else shape for _, table, place in rows.picks
        ]
        cropping = self.field.cropping
        return (
            list(map(str.__add__, variants, cropping.labels(rows)))
            if cropping.own or cropping.fixed_draws
            else variants
        )

    def begin(self) -> None:
        self.shelf.refresh()

    def wrapping(self, field: Pictures) -> CachedPictures:
        """The same cache, around a field with other flips or another dtype."""
        twin = copy.copy(self)
        twin.field, twin.pixel_formats = field, self.pixel_formats and field.pixel_formats
        return twin

    def as_bytes(self) -> Field:
        return self.wrapping(self.field.as_bytes())

    def will_read(self, rows: Rows) -> Iterable[int]:
        """As far as that can be told without looking at files."""
        versions = [table.reader.version(table, place) for _, table, place in rows.picks]
        keys = [indexed_key(variant, each) if each else None for variant, each in zip(self.variants(rows), versions)]
        return list(np.flatnonzero(self.shelf.records.find(keys)[:, LENGTH] == 0))

    def fill(self, rows: Rows) -> None:
        start, samples, variants, settled = perf_counter(), rows.slots.samples, self.variants(rows), settled_before()
        paths = [rows.catalog.loose_files(samples, name) for name in self.field.files]
        found = list(map(statuses, paths))

        def shortcut(row: int) -> bytes | None:
            _, table, place = rows.picks[row]
            if version := table.reader.version(table, place):
                return indexed_key(variants[row], version)
            own = [column[row] for column in found]
            is_reliable = table.reader.is_loose and all(
                not column[row] or (status and status[0] <= settled) for column, status in zip(paths, own)
            )
            return status_key(variants[row], [column[row] for column in paths], own) if is_reliable else None

        served = self._serve(rows, self._recall(rows, list(map(hash, zip(variants, *found))), shortcut))
        rows.stats.cache += perf_counter() - start
        if len(served) < len(rows):
            wanted = sorted(set(rows.sound()).difference(served))
            self._known[samples[wanted]] = 0
            self._make(rows, variants, {row: shortcut(row) for row in wanted})
        self.field.mark_present(rows)

    def _recall(self, rows: Rows, stamps: list[int], shortcut: Callable[[int], bytes | None]) -> np.ndarray:
        """Each row's record. One is looked up only if its stamp is new, since that takes longer than copying it."""
        if not len(self._known):
            self._known = np.zeros((rows.catalog.starts[-1], 1 + len(Record._fields)), np.int64)
        known = self._known[rows.slots.samples]
        if known[:, 0].tolist() != stamps:
            new = np.flatnonzero(known[:, 0] != stamps)
            known[:, 0], known[new, 1:] = stamps, self.shelf.records.find(list(map(shortcut, new.tolist())))
            self._known[rows.slots.samples[new]] = known[new]
        return known[:, 1:]

    def _serve(self, rows: Rows, records: np.ndarray) -> list[int]:
        served = self.serve(rows, records)
        rows.count("cached", served * self.counts_as_cached)
        return served

    def _make(self, rows: Rows, variants: list[str], shortcuts: dict[int, bytes | None]) -> None:
        """A file that has been moved or touched is still known by its content, and only gets a new shortcut."""
        files, start = self.field.read(rows, list(shortcuts)), perf_counter()
        keys: list[bytes | None] = [None] * len(rows)
        for row in list(files):
            _, table, place = rows.picks[row]
            try:
                contents = [
                    b"" if each is None else content_bytes(each, self.field.decoding.max_pixels) for each in files[row]
                ]
                keys[row] = content_key(table.names[place] * table.reader.names_last, variants[row], contents)
            except DamagedContent as damage:
                fail_on_file(rows, row, self.field.files[0], damage)
        self.shelf.records.refresh()
        records = self.shelf.records.find(keys)
        served = self._serve(rows, records) if records.any() else []
        links = [(key, Record._make(records[row].tolist())) for row in served if (key := shortcuts[row])]
        for row in served:
            del files[row]
        rows.stats.cache += perf_counter() - start

        framings = self.framings_to_keep(rows)
        planes: dict[int, list[np.ndarray]] = {row: [] for row in files}

        def target_for(row: int, name: str, framing: Framing) -> Target:
            target = self.target(rows, row, name, framing)
            planes[row].append(target.planes)
            return target

        self.field.render(rows, files, framings, target_for)
        start, made = perf_counter(), list(rows.sound(files))
        items = [self.keep(rows, row, framings[row], planes[row], (keys[row], shortcuts[row])) for row in made]
        write_conditioning(rows, {row: framings[row].conditioning() for row in made})
        rows.stats.kept += self.shelf.put([item for item in items if item], links)
        rows.stats.cache += perf_counter() - start

    def write_stored_conditioning(self, rows: Rows, records: np.ndarray, served: list[int], flips: list[bool]) -> None:
        sizes = records[:, SIZE].tolist()
        write_conditioning(rows, self.field.cropping.conditioning(rows, {row: sizes[row] for row in served}, flips))

    def prepare_turns(self, feed: Feed, tally: Tally, batch_rows: Sequence[int], turns: int) -> None:
        """Each of a sample's flips or fixed draws in turn."""
        for turn in range(turns):
            twin = self.wrapping(
                dataclasses.replace(self.field, cropping=dataclasses.replace(self.field.cropping, turn=turn))
            )
            twin.counts_as_cached = True
            twin.prepare_in_batches(feed, tally, batch_rows)

    def prepare_in_batches(self, feed: Feed, tally: Tally, batch_rows: Sequence[int]) -> None:
        """Loads each sample once, with no caption and no substitute. `batch_rows` are by bucket."""
        steps = [
            Slots.of(bucket.samples[start : start + count], number)
            for number, (bucket, count) in enumerate(zip(feed.builder.arrangement.buckets, batch_rows))
            for start in range(0, len(bucket.samples), count)
        ]
        # Ranks take whole batches, so an encoder sees the same ones at any world size.
        steps = sorted(steps, key=lambda slots: slots.samples[0])[share_of(len(steps), feed.ranks)]
        left = sum(map(len, steps))
        tally.progress.total += left
        builder = dataclasses.replace(feed.builder, fields=[self], substitute=None)
        alone = dataclasses.replace(feed, builder=builder, ledger=DamageLedger(ErrorBudget(share=1)))
        with self.folder.insisting(), contextlib.closing(alone.fill(steps)) as batches:
            for batch in batches:
                stats = batch.stats
                tally.made, tally.reused = tally.made + stats.kept, tally.reused + stats.cached
                tally.damaged.update((key, str(damage)) for key, damage in batch.damage.items())
                tally.progress.update(stats.samples)
                done = stats.kept + stats.cached + stats.replaced
                left -= done
                if done < stats.samples and not stats.kept + stats.cached:
                    break  # There is no room, so the rest would be decoded for nothing.
        tally.left_out += left
