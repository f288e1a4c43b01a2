"""The captions, tokens and columns that an encoder gets. Other fields have put them in the batch."""

from __future__ import annotations

import dataclasses
import functools
import json
import random
from typing import Any, Callable, Collection, NamedTuple, Sequence

import numpy as np

from loaders.cache.keys import content_key
from loaders.cache.model import Inputs
from loaders.cache.variants import FixedDraws, fixed_seeds
from loaders.errors import SettingError
from loaders.fields.field import Entry, delivered_entries, empty_entries, nested, tensors_of
from loaders.fields.rows import Arrays, Name, Rows
from loaders.fields.text import Text, text_name, write_tokens
from loaders.fields.wording import Wording, text_for
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.tokenizers.bpe import pack_ids

_PROBE = "a photo"  # Changing it would make users' encoders look changed.
_LONGER_PROBE = "a photo of a small red fox that sleeps under a tree, on a bright morning in early spring"


class Captioned(NamedTuple):
    """A sample with one of its captions."""

    sample: int
    caption: Wording


def usual_inputs(text: Text) -> list[str]:
    """Returns what an encoder of captions gets by default."""
    return ["caption", "tokens", "attention_mask"] if text.encoders else ["caption"]


class TextInputs:
    """Picks, hashes and makes up those of an encoder's inputs that are no pictures.

    names: the entries that the encoder asks for.
    samples: those of which made-up rows may have the columns.
    """

    def __init__(self, text: Text, names: Collection[str], draws: FixedDraws, samples: Sequence[int]) -> None:
        self.text = text
        self.values = [value for name, value in sorted(text.values.items()) if name in names]
        self._draws = draws
        self._caption_names = [name for name in usual_inputs(text) if name in names]
        self._column_names = [value.name for value in self.values]
        self.names = [*self._caption_names, *self._column_names]
        self._tokenizers = sorted(text.encoders.items())
        self._token_names = self._deciding_tokens()
        self._entries = dict(text.entries(None))
        for value in self.values:
            self._entries.update(value.entries(None))
        by_length = sorted(samples, key=self._length_of_columns)
        self._made_up = [Captioned(by_length[0], _PROBE), Captioned(by_length[-1], _LONGER_PROBE)]

    def _deciding_tokens(self) -> list[Name]:
        """Returns the entries of tokens and masks that decide a result."""
        kinds = [kind for kind in self._caption_names if kind != "caption"]
        names: list[Name] = []
        for name, tokenizer in self._tokenizers:
            if kinds and tokenizer.pads_to_longest:  # Its mask is no entry, and comes with the padding.
                names.append(text_name("tokens", name))
            else:
                names += [text_name(kind, name) for kind in kinds]
        return names

    def _length_of_columns(self, sample: int) -> int:
        return sum(len(str(value.of(sample))) for value in self.values)

    @property
    def has_padding(self) -> bool:
        """Whether a row's tokens depend on the other captions in its batch."""
        return any(self._entries[name].padding for name in self._token_names)

    def settings(self) -> dict[str, Any]:
        """Returns its part of a store's name."""
        tokenizers = [[name, tokenizer.fingerprint(), tokenizer.text_len] for name, tokenizer in self._tokenizers]
        if self._caption_names == usual_inputs(self.text) and not self.values:
            return {"tokenizers": tokenizers}
        return {"tokenizers": tokenizers, "inputs": self.names}

    def key(self, arrays: Arrays, row: int) -> bytes:
        """Returns a hash of all that it gives the encoder of a row."""
        caption = arrays["caption"][row] if "caption" in self._caption_names else ""
        parts = [arrays[name][row].astype("<i8", copy=False).tobytes() for name in self._token_names]
        parts += [json.dumps(arrays[name][row], default=_as_json).encode() for name in self._column_names]
        return content_key(caption, "", parts)

    def inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        """Returns some rows of a batch as the encoder gets them."""
        entries = {name: self._entries[name] for name in ("caption", *self._token_names, *self._column_names)}
        picked = {name: arrays[name][rows] for name in entries}
        tensors, lists = delivered_entries(entries, tensors_of(entries, picked), picked)
        inputs = nested({**lists, **tensors})
        return {name: inputs[name] for name in self.names}

    def made_up(self, count: int) -> Inputs:
        """Returns one made-up row, or with a count of two, a longer one after it."""
        return self.inputs(self.arrays_of(self._made_up[:count], {}), list(range(count)))

    def made_up_name(self) -> str:
        """Returns what tells its made-up row from that of another dataset, which has other columns."""
        if not self.values:
            return ""
        arrays = self.arrays_of(self._made_up[:1], {})
        return f" {self.key(arrays, 0).hex()}"

    def arrays_of(self, rows: Sequence[Captioned], further: dict[Name, Entry]) -> Arrays:
        """Returns a batch's arrays for these rows. Its `further` entries are left unfilled."""
        samples, captions = zip(*rows)
        _, arrays = empty_entries({**self._entries, **further}, len(rows))
        arrays["caption"][:] = list(map(text_for, captions))
        for name, tokenizer in self._tokenizers:
            ids = [tokenizer.cut(tokenizer.all_ids(text_for(caption, name))) for caption in captions]
            write_tokens(arrays, name, tokenizer, list(map(pack_ids, ids)))
        for value in self.values:
            arrays[value.name][:] = value.cells(np.array(samples))
        return arrays

    def captions_of(self, catalog: Catalog, sample: int) -> list[Wording]:
        """Returns all that a sample's row can hold, apart from the empty caption that dropout leaves."""
        seeds = None
        if count := self._draws.captions:
            keys = catalog.keys(np.array([sample])) * count
            seeds = fixed_seeds(keys, np.arange(count))
        return self.text.possible_captions(catalog, int(sample), seeds)

    def all_captions_of(self, catalog: Catalog, sample: int) -> list[Wording]:
        """Returns the distinct captions that a sample's result is needed for, if it cannot share another's."""
        if not self._caption_names:
            return [""]
        captions = self.captions_of(catalog, sample)
        source, _, _ = catalog.find(sample)
        if self.text.rules[source].dropout:
            captions.append("")
        return list({repr(caption): caption for caption in captions}.values())  # One may be a dict.


class NthCaption(Text):
    """Gives each row its sample's caption of this `index` among all that it can have, and draws nothing."""

    def __init__(self, inputs: TextInputs, index: int) -> None:
        text = inputs.text
        super().__init__(text.rules, text.encoders, text.details, text.values)
        self._inputs = inputs
        self._index = index

    def choose_captions(self, rows: Rows) -> list[Wording]:
        by_row = (self._inputs.all_captions_of(rows.catalog, sample) for sample in rows.slots.samples.tolist())
        return [captions[self._index] if self._index < len(captions) else "" for captions in by_row]

    def drop_captions(self, rows: Rows) -> list[int]:
        return []


def refusing_draws(text: Text) -> Text:
    """Returns the field with caption functions that raise if they draw from their `rng`."""
    return dataclasses.replace(text, rules=list(map(_rules_refusing_draws, text.rules)))


def _rules_refusing_draws(rules: Captions) -> Captions:
    if not rules.function:
        return rules
    return dataclasses.replace(rules, function=functools.partial(_call_without_draws, rules.function))


def _call_without_draws(function: Callable[..., Any], caption: str, record: Any, rng: random.Random) -> Any:
    before = rng.getstate()
    result = function(caption, record, rng)
    if rng.getstate() != before:
        raise SettingError(
            "Captions.function draws from its rng, so its captions' embeddings cannot all be cached; "
            "Cache(variants=n) keeps n draws of each"
        )
    return result


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
