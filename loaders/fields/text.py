"""The field of a sample's caption and its tokens."""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.errors import DamagedContent
from loaders.fields.field import Entry, Field
from loaders.fields.padding import Padding
from loaders.fields.rows import Arrays, Name, Rows, as_index
from loaders.fields.value import Value
from loaders.fields.wording import SlotDraws, Wording, chosen_group, rewritten, text_for
from loaders.plan.randomness import Purpose
from loaders.sources.caption_reading import caption_groups, captions_of, try_captions
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog, Pick
from loaders.tokenizers.bpe import ID_BYTES, pack_ids, unpack_ids
from loaders.tokenizers.encoder import TextEncoder

_ONE_SEED = np.zeros(1, np.uint64)


@dataclasses.dataclass
class Text(Field):
    """Delivers each row's caption, and its tokens from each encoder.

    `rules` are by source, and `encoders` by name. `details` adds attention masks and "caption_dropped".
    `values` are the columns that a function of the rules is given.
    """

    rules: Sequence[Captions]
    encoders: Mapping[str, TextEncoder]
    details: bool = True
    values: Mapping[str, Value] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.runs_user_code = any(rule.function for rule in self.rules)
        self.varies = self.runs_user_code or any(rule.varies for rule in self.rules)  # beyond the choice of a line
        self._dropouts = np.array([rule.dropout for rule in self.rules])
        self._has_dropout = self._dropouts.any()

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries = text_entries({name: encoder.length for name, encoder in self.encoders.items()}, self.details)
        for name, encoder in self.encoders.items():
            if encoder.pads_to_longest:
                padding = Padding(text_name("attention_mask", name), encoder.pad_id, encoder.pads_left)
                entries[text_name("tokens", name)] = Entry(ragged=torch.int64, padding=padding)
                del entries[padding.mask]
        return entries

    def fingerprint(self) -> dict[str, Any]:
        rules = [non_defaults(dataclasses.replace(rule, truncate=True, function=None)) for rule in self.rules]
        functions = [getattr(rule.function, "__name__", rule.function is not None) for rule in self.rules]
        encoders = [encoder for _, encoder in sorted(self.encoders.items())]
        return {
            "captions": rules[0] if len(set(rules)) == 1 else rules,
            "caption function": functions if any(functions) else None,
            "tokenizer": " ".join(encoder.fingerprint() for encoder in encoders) or None,
            "text_len": [encoder.text_len for encoder in encoders] or None,
        }

    def fill(self, rows: Rows) -> None:
        start = perf_counter() - rows.stats.transform  # A caption function's time is not reading.
        wordings = self.choose_captions(rows)
        for row in self.drop_captions(rows):
            wordings[row] = ""
        rows.arrays["caption"][:] = self._texts_for(wordings, None)
        chosen = perf_counter()
        rows.stats.read += chosen - rows.stats.transform - start
        for name, encoder in self.encoders.items():
            write_tokens(rows.arrays, name, encoder, self._tokenize(rows, encoder, self._texts_for(wordings, name)))
        if self.encoders:
            rows.stats.tokenize += perf_counter() - chosen

    def variants(self, pick: Pick) -> list[str]:
        """Returns a sample's captions as its dataset gives them."""
        source, table, table_row = pick
        return captions_of(table, table_row, self.rules[source])

    def possible_captions(self, catalog: Catalog, sample: int, seeds: np.ndarray | None = None) -> list[Wording]:
        """Returns what each of a sample's captions becomes under each of the seeds, without dropout.

        Without seeds, tags stay in their order. A sample whose caption is damaged has none.
        """
        source, table, table_row = catalog.find(sample)
        rules = self.rules[source].for_row(table, table_row)
        try:
            groups = caption_groups(table, table_row, rules)
            choices = [choice for group in groups for choice in rules.choices(group) if choice]
        except DamagedContent:
            return []
        all_draws = [None] if seeds is None else [SlotDraws(seeds, row) for row in range(len(seeds))]
        return [
            self._rewrite(rules, rules.compose(choice, 0, draws), sample, draws)
            for choice in choices or [[]]  # With no caption, it gets an empty one.
            for draws in all_draws
        ]

    def drop_captions(self, rows: Rows) -> list[int]:
        """Returns the rows that dropout leaves without a caption, and notes them in the batch."""
        is_dropped = np.zeros(len(rows), bool)
        if self._has_dropout:
            is_dropped = rows.draws(Purpose.DROPOUT) < self._dropouts[rows.sources]
        if self.details:
            rows.arrays["caption_dropped"][:] = is_dropped
        dropped: list[int] = is_dropped.nonzero()[0].tolist()
        return dropped

    def choose_captions(self, rows: Rows) -> list[Wording]:
        """Returns each row's caption. Only those that need more than a choice among lines are handled one by one."""
        draws = rows.draws(Purpose.CAPTION)
        wordings: list[Wording] = [""] * len(rows)
        for source, members, table_rows in rows.catalog.by_source(rows.slots.samples):
            rules = self.rules[source]
            variants = self.try_captions(rows, source, table_rows)
            chosen = rules.choose(variants, draws[as_index(members)].tolist())
            is_plain = not (rules.edits or rules.function)
            for row, was_read, caption in zip(members, variants, chosen):
                if was_read and is_plain:
                    wordings[row] = caption
                elif row not in rows.failures:
                    try:
                        if not was_read:
                            caption = self._read_and_choose(rows, row, draws.item(row))
                        wordings[row] = self._edit(rows, row, caption)
                    except Exception as error:
                        rows.fail(row, error)
        return wordings

    def try_captions(self, rows: Rows, source: int, table_rows: np.ndarray) -> list[list[str]]:
        """Returns the captions of a task's rows from one source, with none where a quick try does not get them."""
        return try_captions(rows.catalog.tables[source], table_rows, self.rules[source])

    def _read_and_choose(self, rows: Rows, row: int, draw: float) -> str:
        """Returns the caption of a row that the quick try did not get."""
        source, table, table_row = rows.pick(row)
        groups = caption_groups(table, table_row, self.rules[source])
        variants = groups[0]
        if len(groups) > 1:
            variants = chosen_group(groups, table.chances, rows.slots.seeds[[row]])
        rows.mark("uncaptioned", row, not variants)
        return self.rules[source].choose([variants], [draw])[0]

    def _edit(self, rows: Rows, row: int, caption: str) -> Wording:
        """Returns what the rules, and then the user's function, make of a row's caption."""
        source, table, table_row = rows.pick(row)
        rules = self.rules[source].for_row(table, table_row)
        draws = SlotDraws(rows.caption_seeds, row) if self.varies else None
        caption = rules.edit(caption, draws)
        if not rules.function:
            return caption
        start = perf_counter()
        wording = self._rewrite(rules, caption, rows.slots.samples.item(row), draws)
        rows.stats.transform += perf_counter() - start
        return wording

    def _texts_for(self, wordings: list[Any], tokenizer: str | None) -> list[str]:
        """Returns each row's text for one tokenizer. Only a user's function gives each a text of its own."""
        return [text_for(wording, tokenizer) for wording in wordings] if self.runs_user_code else wordings

    def _rewrite(self, rules: Captions, caption: str, sample: int, draws: SlotDraws | None) -> Wording:
        """Returns what the user's function, if there is one, makes of a caption."""
        if rules.function is None:
            return caption
        record = {name: value.of(sample) for name, value in self.values.items()}
        return rewritten(rules.function, caption, record, draws or SlotDraws(_ONE_SEED, 0), list(self.encoders))

    def _tokenize(self, rows: Rows, encoder: TextEncoder, captions: list[str]) -> list[bytes]:
        """Returns each row's packed ids, cut to the encoder's length."""
        packed = self.try_encoding(rows, encoder, captions)
        longest = encoder.length * ID_BYTES
        unfinished = [row for row, ids in enumerate(packed) if ids is None or len(ids) > longest]
        for row in unfinished:
            packed[row] = self._fitted(rows, row, encoder, captions[row], packed[row])
        return packed  # type: ignore[return-value]

    def try_encoding(self, rows: Rows, encoder: TextEncoder, captions: list[str]) -> list[bytes | None]:
        """Returns each row's packed ids, uncut, with None where a quick try does not get them."""
        return encoder.try_encoding(captions)

    def _fitted(self, rows: Rows, row: int, encoder: TextEncoder, caption: str, packed: bytes | None) -> bytes:
        """Returns the packed ids of a row that the quick try left out or made too long. A failed row has none."""
        if row in rows.failures:
            return b""
        try:
            ids = encoder.all_ids(caption) if packed is None else unpack_ids(packed)
            if len(ids) > encoder.length:
                source, table, table_row = rows.pick(row)
                if not self.rules[source].truncate:
                    encoder.refuse_if_long(caption, table.caption_path(table_row))
                rows.mark("truncated", row)
            return pack_ids(encoder.cut(ids))
        except Exception as error:
            rows.fail(row, error)
            return b""


def write_tokens(arrays: Arrays, name: str, encoder: TextEncoder, packed: list[bytes]) -> None:
    """Fills in one tokenizer's entries from each row's packed ids."""
    tokens = arrays[text_name("tokens", name)]
    if not encoder.pads_to_longest:
        encoder.pad(packed, tokens, arrays.get(text_name("attention_mask", name)))
        return
    for row, ids in enumerate(packed):
        tokens[row] = np.frombuffer(ids, np.int64)


def text_name(kind: str, tokenizer_name: str) -> Name:
    """Returns the name of a tokenizer's "tokens" or "attention_mask". A loader's only tokenizer has no name."""
    return (kind, tokenizer_name) if tokenizer_name else kind


def text_entries(text_lengths: Mapping[str, int], details: bool) -> dict[Name, Entry]:
    """Returns the entries of a caption, and of tokens that have these lengths."""
    entries: dict[Name, Entry] = {"caption": Entry()}
    for name, length in text_lengths.items():
        entries[text_name("tokens", name)] = Entry((length,), torch.int64)
        if details:
            entries[text_name("attention_mask", name)] = Entry((length,), torch.int64)
    if details:
        entries["caption_dropped"] = Entry((), torch.bool)
    return entries
