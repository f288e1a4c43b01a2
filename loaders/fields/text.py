"""The field of a sample's caption and its tokens."""

from __future__ import annotations

import dataclasses
import itertools
from time import perf_counter
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.errors import DamagedContent
from loaders.fields.field import Arrays, Entry, Field, Name, Rows, fixed_seeds
from loaders.fields.value import Value
from loaders.fields.wording import SlotDraws, Wording, chosen_group, rewritten
from loaders.plan.randomness import Purpose, uniform
from loaders.sources.caption_cells import MAX_CAPTION_BYTES
from loaders.sources.caption_reading import caption_groups, captions_of
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog, Pick
from loaders.storage.files import try_reading
from loaders.tokenizers.encoder import TextEncoder


@dataclasses.dataclass(frozen=True)
class Text(Field):
    """`rules` are by source, and `encoders` by name. `details` adds attention masks and "caption_dropped".

    values: the columns that a function of the rules is given.
    fixed_draws: a caption that varies takes one of only so many forms. With 0, drawing is an error.
    """

    rules: Sequence[Captions]
    encoders: Mapping[str, TextEncoder]
    details: bool = True
    values: Mapping[str, Value] = dataclasses.field(default_factory=dict)
    fixed_draws: int | None = None

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return text_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details)

    def fingerprint(self) -> dict[str, Any]:
        rules = [non_defaults(dataclasses.replace(each, truncate=True, function=None)) for each in self.rules]
        functions = [getattr(each.function, "__name__", each.function is not None) for each in self.rules]
        return {
            "captions": rules[0] if len(set(rules)) == 1 else rules,
            "caption function": functions if any(functions) else None,
            "caption variants": self.fixed_draws or None,
            "tokenizer": " ".join(each.fingerprint() for _, each in sorted(self.encoders.items())) or None,
            "text_len": [each.length for _, each in sorted(self.encoders.items())] or None,
        }

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return any(each.function for each in self.rules)

    def fill(self, rows: Rows) -> None:
        start, transforming = perf_counter(), rows.stats.transform
        wordings = self._choose(rows)
        chosen = perf_counter()
        rows.stats.read += chosen - start - (rows.stats.transform - transforming)
        for name, encoder in self.encoders.items():
            self._tokenize(rows, name, encoder, wordings)
        rows.stats.tokenize += perf_counter() - chosen if self.encoders else 0

    def variants(self, pick: Pick) -> list[str]:
        return captions_of(pick[1], pick[2], self.rules[pick[0]])

    def possible_captions(self, catalog: Catalog, sample: int) -> list[Wording]:
        """Without dropout, and with tags unshuffled unless the draws are fixed. A damaged caption has none."""
        source, table, place = catalog.find(sample)
        rules, turns = self.rules[source].for_row(table, place), np.arange(self.fixed_draws or 0)
        try:
            choices = [each for group in caption_groups(table, place, rules) for each in rules.choices(group)]
        except DamagedContent:
            return []
        seeds = fixed_seeds([table.keys[place]] * len(turns), turns)
        draws: list[SlotDraws | None] = [SlotDraws(seeds, turn) for turn in turns.tolist()] or [None]
        captions = [
            (rules.compose(choice, 0, each), each) for choice in list(filter(None, choices)) or [[]] for each in draws
        ]
        return [self._rewritten(rules, caption, sample, each) for caption, each in captions]

    def _rewritten(self, rules: Captions, caption: str, sample: int, draws: SlotDraws | None) -> Wording:
        if rules.function is None:
            return caption
        record = {name: value.of(sample) for name, value in self.values.items()}
        if draws is None and self.fixed_draws is None:
            draws = SlotDraws(np.zeros(1, np.uint64), 0)
        return rewritten(rules.function, caption, record, draws, list(self.encoders))

    def _choose(self, rows: Rows) -> dict[int, Mapping[str, str]]:
        """Returns the texts of the rows that have one for each tokenizer."""
        captions, wordings = rows.arrays["caption"], {}
        files = try_reading(rows.catalog.loose_files(rows.slots.samples, None), MAX_CAPTION_BYTES)
        texts = rows.catalog.texts(rows.slots.samples)
        draws, seeds = self.draws(rows), rows.slots.seeds
        if self.fixed_draws:
            seeds = rows.fixed_seeds(self.fixed_draws, Purpose.TAGS)
        for row in rows.sound():
            source, table, place = rows.picks[row]
            rules = self.rules[source]
            try:
                groups = caption_groups(table, place, rules, files[row], texts[row])
                variants = chosen_group(groups, table.chances, rows.slots.seeds[[row]]) if groups[1:] else groups[0]
                own = SlotDraws(seeds, row) if self.fixed_draws != 0 and (rules.varies or rules.function) else None
                caption: Wording = rules.for_row(table, place).compose(variants, draws[row], own)
                if rules.function:
                    start = perf_counter()
                    caption = self._rewritten(rules, str(caption), rows.slots.samples.item(row), own)
                    rows.stats.transform += perf_counter() - start
            except Exception as error:
                rows.fail(row, error)
                continue
            if not isinstance(caption, str):
                wordings[row], caption = caption, next(iter(caption.values()))
            captions[row] = caption
            if not variants:
                rows.count("uncaptioned", [row])
        for row in self.drop(rows):
            captions[row] = ""
            wordings.pop(row, None)
        return wordings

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

    def _tokenize(self, rows: Rows, name: str, encoder: TextEncoder, wordings: Mapping[int, Mapping[str, str]]) -> None:
        captions = rows.arrays["caption"].tolist()
        for row, texts in wordings.items():
            captions[row] = texts[name]
        ids: list[list[int]] = [[]] * len(rows)
        for row in rows.sound():
            try:
                ids[row] = encoder.all_ids(captions[row])
                if len(ids[row]) > encoder.length:
                    source, table, place = rows.picks[row]
                    if not self.rules[source].truncate:
                        encoder.refuse_if_long(captions[row], table.caption_path(place))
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
