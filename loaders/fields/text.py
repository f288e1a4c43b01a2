"""The field of a sample's caption and its tokens."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from time import perf_counter
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.errors import DamagedContent
from loaders.fields.field import Arrays, Entry, Field, Name, Rows
from loaders.plan.randomness import Purpose, mix, permutation, uniform
from loaders.sources.captions import MAX_CAPTION_BYTES, CaptionReader, Captions
from loaders.sources.index import Pick
from loaders.storage.files import try_reading
from loaders.tokenizers.encoder import TextEncoder


@dataclasses.dataclass(frozen=True)
class Text(Field):
    """`rules` are by source, and `encoders` by name. `details` adds attention masks and "caption_dropped"."""

    rules: Sequence[Captions]
    encoders: Mapping[str, TextEncoder]
    details: bool = True
    _reader: CaptionReader = dataclasses.field(default_factory=CaptionReader)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return text_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details)

    def fingerprint(self) -> dict[str, Any]:
        rules = [non_defaults(dataclasses.replace(each, truncate=True)) for each in self.rules]
        return {
            "captions": rules[0] if len(set(rules)) == 1 else rules,
            "tokenizer": " ".join(each.fingerprint() for _, each in sorted(self.encoders.items())) or None,
            "text_len": [each.length for _, each in sorted(self.encoders.items())] or None,
        }

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        self._choose(rows)
        chosen = perf_counter()
        rows.stats.read += chosen - start
        for name, encoder in self.encoders.items():
            self._tokenize(rows, name, encoder)
        rows.stats.tokenize += perf_counter() - chosen if self.encoders else 0

    def variants(self, pick: Pick) -> list[str]:
        return self._reader.variants(pick[1], pick[2], self.rules[pick[0]])

    def possible_captions(self, pick: Pick) -> list[str]:
        """Without dropout or shuffled tags. There are none if the caption is damaged."""
        try:
            return self.rules[pick[0]].every_caption(self.variants(pick))
        except DamagedContent:
            return []

    def _choose(self, rows: Rows) -> None:
        seeds, captions = rows.slots.seeds, rows.arrays["caption"]
        files = try_reading(rows.catalog.loose_files(rows.slots.samples, None), MAX_CAPTION_BYTES)
        draws = self.draws(rows)
        for row in rows.sound():
            source, index, place = rows.picks[row]
            try:
                variants = self._reader.variants(index, place, self.rules[source], files[row])
            except Exception as error:
                rows.fail(row, error)
                continue
            captions[row] = self.rules[source].compose(variants, draws[row], functools.partial(_order, seeds, row))
            if not variants:
                rows.count("uncaptioned", [row])
        captions[self.drop(rows)] = ""

    def draws(self, rows: Rows) -> list[float]:
        """For each row's choice among its sample's captions."""
        draws: list[float] = uniform(rows.slots.seeds, Purpose.CAPTION)[:, 0].tolist()
        return draws

    def drop(self, rows: Rows) -> list[int]:
        """Notes and returns the rows that dropout leaves without a caption."""
        dropped = []
        if any(rules.dropout for rules in self.rules):
            draws = uniform(rows.slots.seeds, Purpose.DROPOUT)[:, 0].tolist()
            dropped = [row for row, (source, _, _) in enumerate(rows.picks) if draws[row] < self.rules[source].dropout]
        if self.details:
            rows.arrays["caption_dropped"][:] = [row in dropped for row in range(len(rows))] if dropped else False
        return dropped

    def _tokenize(self, rows: Rows, name: str, encoder: TextEncoder) -> None:
        captions = rows.arrays["caption"].tolist()
        ids: list[list[int]] = [[]] * len(rows)
        for row in rows.sound():
            try:
                ids[row] = encoder.all_ids(captions[row])
                if len(ids[row]) > encoder.length:
                    source, index, place = rows.picks[row]
                    if not self.rules[source].truncate:
                        encoder.refuse_if_long(captions[row], index.caption_path(place))
                    ids[row] = encoder.cut(ids[row])
                    rows.count("truncated", [row])
            except Exception as error:
                ids[row] = []
                rows.fail(row, error)
        write_tokens(rows.arrays, name, encoder, list(itertools.chain.from_iterable(ids)), list(map(len, ids)))


def write_tokens(arrays: Arrays, name: str, encoder: TextEncoder, ids: Any, lengths: list[int]) -> None:
    """`ids` are those of all the rows, one after another."""
    encoder.pad(ids, lengths, arrays[text_name("tokens", name)], arrays.get(text_name("attention_mask", name)))


def text_name(kind: str, tokenizer_name: str) -> Name:
    return (kind, tokenizer_name) if tokenizer_name else kind


def text_entries(text_lengths: Mapping[str, int], details: bool) -> dict[Name, Entry]:
    entries: dict[Name, Entry] = {"caption": Entry()}
    for name, length in text_lengths.items():
        for kind in ("tokens", "attention_mask") if details else ("tokens",):
            entries[text_name(kind, name)] = Entry((length,), torch.int64)
    return {**entries, "caption_dropped": Entry((), torch.bool)} if details else entries


def _order(seeds: np.ndarray, row: int, tags: int) -> Sequence[int]:
    order: list[int] = permutation(mix(seeds[[row]], Purpose.TAGS), tags).tolist()
    return order
