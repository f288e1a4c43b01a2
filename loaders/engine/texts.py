"""All that a batch says of a row, apart from its pictures."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, NamedTuple, Sequence

from loaders.checks import non_defaults
from loaders.engine.batch import Batch, Entry, EntryName, text_entry
from loaders.engine.producer import caption_entries
from loaders.errors import DamagedContent
from loaders.sources.caption_reader import CaptionReader
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.sources.index import Index
from loaders.tokenizers.encoder import TextEncoder


class Text(NamedTuple):
    key: str
    source: int
    caption: str
    ids: tuple[list[int], ...]  # by tokenizer
    truncated: bool = False
    missing: bool = False
    dropped: bool = False


@dataclasses.dataclass
class Texts:
    """Reads, tokenizes and writes a catalog's captions."""

    catalog: Catalog
    rules: Sequence[Captions]  # by source
    encoders: Mapping[str, TextEncoder]
    details: bool
    _reader: CaptionReader = dataclasses.field(default_factory=CaptionReader)

    def entries(self) -> dict[EntryName, Entry]:
        return caption_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details)

    def fingerprint(self) -> dict[str, Any]:
        rules = [non_defaults(dataclasses.replace(each, truncate=True)) for each in self.rules]
        return {
            "captions": rules[0] if len(set(rules)) == 1 else rules,
            "tokenizer": " ".join(each.fingerprint() for _, each in sorted(self.encoders.items())) or None,
            "text_len": [each.length for _, each in sorted(self.encoders.items())] or None,
        }

    def variants(self, source: int, row: int) -> list[str]:
        """Damage is raised with the file's name."""
        index = self.catalog.indexes[source]
        try:
            return self._reader.variants(index, row, self.rules[source])
        except DamagedContent as damage:
            raise DamagedContent(f"{index.caption_path(row)}: {damage}") from damage

    def possible_captions(self, sample: int) -> list[str]:
        """Without dropout or shuffled tags. There are none if the caption is damaged."""
        source, _, row = self.catalog.find(sample)
        try:
            return self.rules[source].every_caption(self.variants(source, row))
        except DamagedContent:
            return []

    def encode(
        self, source: int, index: Index, place: int, caption: str, key: str, missing: bool, dropped: bool = False
    ) -> Text:
        truncate = self.rules[source].truncate
        path, ids, truncated = "" if truncate else index.caption_path(place), [], False
        for encoder in self.encoders.values():
            own_ids, cut = encoder.encode(caption, path, truncate)
            ids.append(own_ids)
            truncated |= cut
        return Text(key, source, caption, tuple(ids), truncated, missing, dropped)

    def write(self, batch: Batch, rows: range, texts: Sequence[Text]) -> None:
        part = slice(rows.start, rows.stop)
        batch.keys[part], sources, batch.captions[part], ids, _, _, dropped = zip(*texts)
        for (name, encoder), column in zip(self.encoders.items(), zip(*ids)):
            masks = batch.array(text_entry("attention_mask", name))[part] if self.details else None
            encoder.pad(column, batch.array(text_entry("tokens", name))[part], masks)
        if self.details:
            batch.array("caption_dropped")[part], batch.array("source_index")[part] = dropped, sources
