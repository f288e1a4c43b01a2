"""How a cache of a sample's pictures finds an entry, or else has it made."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
from time import perf_counter
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from loaders.cache.cached_field import CachedField, Tally, share_of
from loaders.cache.folder import Folder
from loaders.cache.keys import content_key, status_keys, text_key
from loaders.cache.records import Record
from loaders.cache.shelf import Item
from loaders.fields.field import Field, Rows
from loaders.fields.picture import Picture, write_conditioning
from loaders.images.crop import Framing, fixed_conditioning
from loaders.images.render import Target
from loaders.plan.steps import Slots
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.feed import Feed

Keys = Sequence["bytes | None"]  # An entry's first key comes from its content, and its second is a shortcut.
Records = Sequence["Record | None"]  # one for each row


class CachedPictures(CachedField):
    """`sizes` are the settings that lead to the buckets' shapes."""

    field: Picture

    def __init__(self, field: Picture, folder: Folder, sizes: str) -> None:
        super().__init__(field, folder)
        crop = {name: value for name, value in dataclasses.asdict(field.crop).items() if name != "flip"}
        # This is all that an entry depends on, apart from its sample and shape. It names users' caches, so a new
        # setting must be left out while it has its default.
        self.settings = {
            "channels": [[name, pixels.channels] for name, pixels in field.pixel_formats.items()],
            "sizes": sizes,
            "crop": {**crop, "jitter": bool(crop["jitter"]), "enlarge": field.enlarge},
            "decoding": dataclasses.asdict(field.decoding),
        }

    @abc.abstractmethod
    def serve(self, rows: Rows, records: Records) -> list[int]:
        """Fills the rows that have a record, and returns those whose entries were whole."""

    @abc.abstractmethod
    def target(self, rows: Rows, row: int, name: str, framing: Framing) -> Target:
        """Where one picture of a new entry is to be written."""

    @abc.abstractmethod
    def keep(self, rows: Rows, row: int, framing: Framing, planes: list[np.ndarray], keys: Keys) -> Item | None:
        """Fills a row from its targets' planes, and returns its entry if that is ready."""

    def framings_to_keep(self, rows: Rows) -> Sequence[Framing]:
        return self.field.framings(rows)

    def variants(self, rows: Rows) -> list[str]:
        """What tells each row's entry from others of the same files."""
        shape = "{}x{}".format(*rows.shape)
        return [
            f"{shape} turned {index.orientations[place]}" if place in index.orientations else shape
            for _, index, place in rows.picks
        ]

    def begin(self) -> None:
        self.shelf.records.refresh()

    def wrapping(self, field: Picture) -> CachedPictures:
        """The same cache, around a field with other flips or another dtype."""
        twin = copy.copy(self)
        twin.field, twin.pixel_formats = field, self.pixel_formats and field.pixel_formats
        return twin

    def as_bytes(self) -> Field:
        return self.wrapping(self.field.as_bytes())

    def will_read(self, rows: Rows) -> Iterable[int]:
        """As far as that can be told without looking at files."""
        records = self.shelf.records.find(_indexed_keys(rows, self.variants(rows)))
        return [row for row, record in enumerate(records) if record is None]

    def fill(self, rows: Rows) -> None:
        start, variants = perf_counter(), self.variants(rows)
        paths = [list(index.paths(place).values()) if index.is_loose else [] for _, index, place in rows.picks]
        shortcuts = status_keys(paths, variants)
        if not all(paths):
            shortcuts = [own or other for own, other in zip(shortcuts, _indexed_keys(rows, variants))]
        served = set(self._serve(rows, shortcuts))
        rows.stats.cache += perf_counter() - start
        if len(served) < len(rows):
            self._make(rows, [row for row in rows.sound() if row not in served], variants, shortcuts)

    def _serve(self, rows: Rows, keys: Keys) -> list[int]:
        records = self.shelf.records.find(keys)
        served = self.serve(rows, records) if any(records) else []
        rows.count("cached", served)
        return served

    def _make(self, rows: Rows, wanted: list[int], variants: list[str], shortcuts: Keys) -> None:
        """A file that has been moved or touched is still known by its content, and only gets a new shortcut."""
        files, start = self.field.read(rows, wanted), perf_counter()
        keys = [
            content_key(index.keys[place], variants[row], files[row]) if row in files else None
            for row, (_, index, place) in enumerate(rows.picks)
        ]
        self.shelf.records.refresh()
        served = self._serve(rows, keys)
        found = zip([shortcuts[row] for row in served], self.shelf.records.find([keys[row] for row in served]))
        links = [(shortcut, record) for shortcut, record in found if shortcut and record]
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
        if not self.field.crop.varies:
            write_conditioning(rows, {row: framings[row].conditioning() for row in made})
        rows.stats.kept += self.shelf.put([item for item in items if item], links)
        rows.stats.cache += perf_counter() - start

    def flips(self, rows: Rows) -> list[bool]:
        return list(map(self.field.crop.flips, self.field.draws(rows))) if self.field.crop.flip else [False] * len(rows)

    def write_fixed_conditioning(self, rows: Rows, records: Mapping[int, Any], flips: Sequence[bool]) -> None:
        rest = rows.shape, self.field.crop.stretch, self.field.enlarge
        found = {row: fixed_conditioning(each.height, each.width, *rest, flips[row]) for row, each in records.items()}
        write_conditioning(rows, found)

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
        with contextlib.closing(alone.fill(steps)) as batches:
            for batch in batches:
                stats = batch.stats
                tally.made, tally.reused = tally.made + stats.kept, tally.reused + stats.cached
                tally.damaged.update(batch.damage)
                tally.progress.update(stats.samples)
                done = stats.kept + stats.cached + stats.replaced
                left -= done
                if done < stats.samples and not stats.kept + stats.cached:
                    break  # There is no room, so the rest would be decoded for nothing.
        tally.left_out += left


def _indexed_keys(rows: Rows, variants: Sequence[str]) -> list[bytes | None]:
    """Shortcuts for the rows whose index knows their pictures' content, as that of shards does."""
    versions = [index.version(place) for _, index, place in rows.picks]
    return [text_key(f"indexed\0{variant}\0{each}") if each else None for variant, each in zip(variants, versions)]
