"""The field of a sample's caption and its tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from time import perf_counter
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.errors import DamagedContent
from loaders.fields.field import Entry, Field
from loaders.fields.rows import Arrays, Name, Rows
from loaders.fields.value import Value
from loaders.fields.wording import SlotDraws, Wording, chosen_group, rewritten, text_for
from loaders.plan.randomness import Purpose
from loaders.sources.caption_cells import MAX_CAPTION_BYTES
from loaders.sources.caption_reading import caption_groups, captions_of
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog, Pick
from loaders.storage.files import try_reading
from loaders.tokenizers.encoder import TextEncoder

_ONE_SEED = np.zeros(1, np.uint64)


@dataclasses.dataclass
class Text(Field):
    """`rules` are by source, and `encoders` by name. `details` adds attention masks and "caption_dropped".

    `values` are the columns that a function of the rules is given.
    """

    rules: Sequence[Captions]
    encoders: Mapping[str, TextEncoder]
    details: bool = True
    values: Mapping[str, Value] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.runs_user_code = any(each.function for each in self.rules)
        self.varies = self.runs_user_code or any(each.varies for each in self.rules)  # beyond the choice of a line
        self._has_dropout = any(each.dropout for each in self.rules)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return text_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details)

    def fingerprint(self) -> dict[str, Any]:
        rules = [non_defaults(dataclasses.replace(each, truncate=True, function=None)) for each in self.rules]
        functions = [getattr(each.function, "__name__", each.function is not None) for each in self.rules]
        encoders = [encoder for _, encoder in sorted(self.encoders.items())]
        return {
            "captions": rules[0] if len(set(rules)) == 1 else rules,
            "caption function": functions if any(functions) else None,
            "tokenizer": " ".join(encoder.fingerprint() for encoder in encoders) or None,
            "text_len": [encoder.length for encoder in encoders] or None,
        }

    def fill(self, rows: Rows) -> None:
        start = perf_counter() - rows.stats.transform  # A caption function's time is not reading.
        wordings = self._choose(rows)
        for row in self.drop(rows):
            wordings[row] = ""
        rows.arrays["caption"][:] = list(map(text_for, wordings))
        chosen = perf_counter()
        rows.stats.read += chosen - rows.stats.transform - start
        for name, encoder in self.encoders.items():
            ids = self._tokenize(rows, encoder, [text_for(wording, name) for wording in wordings])
            write_tokens(rows.arrays, name, encoder, list(itertools.chain.from_iterable(ids)), list(map(len, ids)))
        if self.encoders:
            rows.stats.tokenize += perf_counter() - chosen

    def variants(self, pick: Pick) -> list[str]:
        """Returns a sample's captions as its dataset gives them."""
        source, table, place = pick
        return captions_of(table, place, self.rules[source])

    def possible_captions(self, catalog: Catalog, sample: int, seeds: np.ndarray | None = None) -> list[Wording]:
        """Returns what each of a sample's captions becomes under each of the seeds, without dropout.

        Without seeds, tags stay in their order. A sample whose caption is damaged has none.
        """
        source, table, place = catalog.find(sample)
        rules = self.rules[source].for_row(table, place)
        choices = []
        with contextlib.suppress(DamagedContent):
            groups = caption_groups(table, place, rules)
            choices = [choice for group in groups for choice in rules.choices(group) if choice] or [[]]
        draws = [None] if seeds is None else [SlotDraws(seeds, row) for row in range(len(seeds))]
        return [self._rewrite(rules, rules.compose(choice, 0, own), sample, own) for choice in choices for own in draws]

    def drop(self, rows: Rows) -> list[int]:
        """Returns the rows that dropout leaves without a caption, and notes them in the batch."""
        is_dropped = np.zeros(len(rows), bool)
        if self._has_dropout:
            is_dropped = rows.draws(Purpose.DROPOUT) < [self.rules[source].dropout for source, _, _ in rows.picks]
        if self.details:
            rows.arrays["caption_dropped"][:] = is_dropped
        dropped: list[int] = is_dropped.nonzero()[0].tolist()
        return dropped

    def _choose(self, rows: Rows) -> list[Wording]:
        samples = rows.slots.samples
        files = try_reading(rows.catalog.loose_files(samples, None), MAX_CAPTION_BYTES)
        texts = rows.catalog.texts(samples)
        line_draws = rows.draws(Purpose.CAPTION).tolist()
        wordings: list[Wording] = [""] * len(rows)
        for row in rows.pending():
            source, table, place = rows.picks[row]
            rules = self.rules[source].for_row(table, place)
            draws = SlotDraws(rows.caption_seeds, row) if self.varies else None
            try:
                groups = caption_groups(table, place, rules, files[row], texts[row])
                variants = chosen_group(groups, table.chances, rows.slots.seeds[[row]]) if groups[1:] else groups[0]
                wordings[row] = caption = rules.compose(variants, line_draws[row], draws)
                if rules.function:
                    start = perf_counter()
                    wordings[row] = self._rewrite(rules, caption, samples.item(row), draws)
                    rows.stats.transform += perf_counter() - start
                if not variants:
                    rows.mark("uncaptioned", row)
            except Exception as error:
                rows.fail(row, error)
        return wordings

    def _rewrite(self, rules: Captions, caption: str, sample: int, draws: SlotDraws | None) -> Wording:
        if rules.function is None:
            return caption
        record = {name: value.of(sample) for name, value in self.values.items()}
        return rewritten(rules.function, caption, record, draws or SlotDraws(_ONE_SEED, 0), list(self.encoders))

    def _tokenize(self, rows: Rows, encoder: TextEncoder, captions: list[str]) -> list[list[int]]:
        ids: list[list[int]] = [[]] * len(rows)
        for row in rows.pending():
            try:
                own = encoder.all_ids(captions[row])
                if len(own) > encoder.length:
                    source, table, place = rows.picks[row]
                    if not self.rules[source].truncate:
                        encoder.refuse_if_long(captions[row], table.caption_path(place))
                    own = encoder.cut(own)
                    rows.mark("truncated", row)
                ids[row] = own
            except Exception as error:
                rows.fail(row, error)
        return ids


def write_tokens(arrays: Arrays, name: str, encoder: TextEncoder, ids: Any, lengths: list[int]) -> None:
    """Fills in one tokenizer's entries. `ids` are those of all the rows, one after another."""
    encoder.pad(ids, lengths, arrays[text_name("tokens", name)], arrays.get(text_name("attention_mask", name)))


def text_name(kind: str, tokenizer_name: str) -> Name:
    return (kind, tokenizer_name) if tokenizer_name else kind


def text_entries(text_lengths: Mapping[str, int], details: bool) -> dict[Name, Entry]:
    entries: dict[Name, Entry] = {"caption": Entry()}
    for name, length in text_lengths.items():
        entries[text_name("tokens", name)] = Entry((length,), torch.int64)
        if details:
            entries[text_name("attention_mask", name)] = Entry((length,), torch.int64)
    if details:
        entries["caption_dropped"] = Entry((), torch.bool)
    return entries
