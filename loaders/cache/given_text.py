"""`GivenText`: the captions, tokens and columns that an encoder gets. Other fields have put them in the batch."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Collection, Sequence

import numpy as np

from loaders.cache.keys import content_key
from loaders.cache.model import Inputs
from loaders.cache.variants import FixedDraws, fixed_seeds
from loaders.fields.field import Entry, delivered_entries, empty_entries, nested, tensors_of
from loaders.fields.rows import Arrays, Name, Rows
from loaders.fields.text import Text, text_name, write_tokens
from loaders.fields.value import Value
from loaders.fields.wording import Wording, text_for
from loaders.sources.catalog import Catalog
from loaders.tokenizers.bpe import pack_ids

_PROBE = "a photo"  # Changing it would make users' encoders look changed.
_LONGER_PROBE = "a photo of a small red fox that sleeps under a tree, on a bright morning in early spring"


def text_inputs(text: Text) -> list[str]:
    """Returns what an encoder of captions gets by default."""
    return ["caption", "tokens", "attention_mask"] if text.encoders else ["caption"]


class GivenText:
    """`inputs` are the entries that the encoder asks for. Made-up inputs have the columns of some of `samples`."""

    def __init__(self, text: Text, inputs: Collection[str], draws: FixedDraws, samples: Sequence[int]) -> None:
        self.text = text
        self.values: list[Value] = [value for name, value in sorted(text.values.items()) if name in inputs]
        self._draws = draws
        by_length = sorted(samples, key=lambda sample: sum(len(str(value.of(sample))) for value in self.values))
        self._probed = [(by_length[0], _PROBE), (by_length[-1], _LONGER_PROBE)]
        self._kinds = [kind for kind in text_inputs(text) if kind in inputs]
        self._columns = [value.name for value in self.values]
        self._tokenizers = sorted(text.encoders.items())
        self._entries = dict(text.entries(None))
        for value in self.values:
            self._entries.update(value.entries(None))
        self._token_names = self._given_tokens()

    def _given_tokens(self) -> list[Name]:
        """Returns the entries of tokens and masks that decide a result. A mask that comes with padding has none."""
        names: list[Name] = []
        for name, tokenizer in self._tokenizers:
            kinds = [kind for kind in self._kinds if kind != "caption"]
            if tokenizer.pads_to_longest and kinds:
                kinds = ["tokens"]
            names += [text_name(kind, name) for kind in kinds]
        return names

    @property
    def is_empty(self) -> bool:
        """Whether the encoder gets none of these entries."""
        return not (self._kinds or self._columns)

    @property
    def has_padding(self) -> bool:
        """Whether a row's tokens depend on the other captions in its batch."""
        return any(self._entries[name].padding for name in self._token_names)

    def settings(self) -> dict[str, Any]:
        """Returns its part of a store's name."""
        settings: dict[str, Any] = {
            "tokenizers": [[name, each.fingerprint(), each.text_len] for name, each in self._tokenizers]
        }
        if self._kinds != text_inputs(self.text) or self._columns:
            settings["inputs"] = [*self._kinds, *self._columns]
        return settings

    def key(self, arrays: Arrays, row: int) -> bytes:
        """Returns a hash of all that it gives the encoder of a row."""
        parts = [arrays[name][row].astype("<i8", copy=False).tobytes() for name in self._token_names]
        parts += [json.dumps(arrays[name][row], default=_plain).encode() for name in self._columns]
        return content_key(arrays["caption"][row] if "caption" in self._kinds else "", "", parts)

    def inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        """Returns some rows of a batch as the encoder gets them."""
        entries = {name: self._entries[name] for name in ("caption", *self._token_names, *self._columns)}
        own = {name: arrays[name][rows] for name in entries}
        tensors, lists = delivered_entries(entries, tensors_of(entries, own), own)
        inputs = nested({**lists, **tensors})
        return {name: inputs[name] for name in (*self._kinds, *self._columns)}

    def probe(self, with_company: bool = False) -> Inputs:
        """Returns one made-up row, and perhaps a longer one after it."""
        pairs = self._probed if with_company else self._probed[:1]
        return self.inputs(self.arrays_of(pairs, {}), list(range(len(pairs))))

    def probe_name(self) -> str:
        """Returns what tells its made-up row from another dataset's."""
        return f" {self.key(self.arrays_of(self._probed[:1], {}), 0).hex()}" if self.values else ""

    def arrays_of(self, pairs: Sequence[tuple[int, Wording]], further: dict[Name, Entry]) -> Arrays:
        """Returns a batch's arrays for these samples with these captions. Its `further` entries are left unfilled."""
        _, arrays = empty_entries({**self._entries, **further}, len(pairs))
        arrays["caption"][:] = [text_for(wording) for _, wording in pairs]
        for name, tokenizer in self._tokenizers:
            ids = [tokenizer.cut(tokenizer.all_ids(text_for(wording, name))) for _, wording in pairs]
            write_tokens(arrays, name, tokenizer, list(map(pack_ids, ids)))
        for value in self.values:
            arrays[value.name][:] = value.cells(np.array([sample for sample, _ in pairs]))
        return arrays

    def captions_of(self, catalog: Catalog, sample: int) -> list[Wording]:
        """Returns all that a sample's row can hold, apart from the empty caption that dropout leaves."""
        seeds = None
        if count := self._draws.captions:
            seeds = fixed_seeds(catalog.keys(np.array([sample])) * count, np.arange(count))
        return self.text.possible_captions(catalog, int(sample), seeds)

    def all_captions_of(self, catalog: Catalog, sample: int) -> list[Wording]:
        """Returns the distinct captions that a sample's result is needed for, if it cannot share another's."""
        if not self._kinds:
            return [""]
        captions = self.captions_of(catalog, sample)
        if self.text.rules[catalog.find(sample)[0]].dropout:
            captions.append("")
        return list({repr(each): each for each in captions}.values())


@dataclasses.dataclass
class NthCaption(Text):
    """Gives each row its sample's caption of this `number`, among all that it can have. It serves `prepare()`."""

    given: GivenText = None  # type: ignore[assignment]
    number: int = 0

    def _choose(self, rows: Rows) -> list[Wording]:
        captions = (self.given.all_captions_of(rows.catalog, sample) for sample in rows.slots.samples.tolist())
        return [own[self.number] if self.number < len(own) else "" for own in captions]

    def _drop(self, rows: Rows) -> list[int]:
        return []


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
