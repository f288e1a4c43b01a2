"""The embedding cache. An entry is found by its caption and tokens, whichever sample they came from."""

from __future__ import annotations

import functools
import itertools
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.folder import Folder
from loaders.cache.kept import KeptField, Tally, share_of, spread_over
from loaders.cache.keys import content_key
from loaders.cache.model import Inputs, Model
from loaders.cache.results import SAME_RESULT, Results, Unencoded
from loaders.cache.variants import FixedDraws, fixed_seeds
from loaders.fields.field import Entry, empty_entries, nested
from loaders.fields.rows import Arrays, Name, Rows
from loaders.fields.stats import Stats
from loaders.fields.text import Text, text_name, write_tokens
from loaders.fields.wording import Wording, text_for
from loaders.parallel.spread import with_progress_bar
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.sources.catalog import Catalog
from loaders.storage.privacy import Readers
from loaders.tokenizers.bpe import pack_ids

_LABEL = "captions"
_PROBE = "a photo"  # Changing it would make users' encoders look changed.
_SAMPLES_TO_ESTIMATE = 64
_SAMPLES_VERIFIED = 4


class CachedEmbeddings(KeptField):
    """Has the results of a model that is given the entries of `text`, a field that must come before it."""

    results: Results

    def __init__(self, text: Text, folder: Folder, draws: FixedDraws, model: Model) -> None:
        self._text = text
        self._draws = draws
        tokenizers = sorted(text.encoders.items())
        available = ["caption", "tokens", "attention_mask"] if tokenizers else ["caption"]
        kinds = model.encoder.chosen_inputs(model.kind, available)
        self._has_caption = "caption" in kinds
        self._token_names = [text_name(kind, name) for name, _ in tokenizers for kind in kinds if kind != "caption"]
        settings: dict[str, Any] = {
            "tokenizers": [[name, each.fingerprint(), each.length] for name, each in tokenizers]
        }
        if kinds != available:
            settings["inputs"] = kinds
        self.results = Results(folder, model, settings, {_LABEL: self._probe})

    def open(self, builder: Builder, readers: Readers) -> None:
        has_entries = self.results.open(readers)
        self.store = self.results.store
        if has_entries:
            samples = spread_over(builder.arrangement.samples(), _SAMPLES_VERIFIED).tolist()
            self._verify(["", *(each for sample in samples for each in self.captions_of(builder.catalog, sample)[:1])])

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self.results.entries(_LABEL)

    def captions_of(self, catalog: Catalog, sample: int) -> list[Wording]:
        """Returns all that a sample's row can hold, apart from the empty caption."""
        seeds = None
        if count := self._draws.captions:
            seeds = fixed_seeds(catalog.keys(np.array([sample])) * count, np.arange(count))
        return self._text.possible_captions(catalog, int(sample), seeds)

    def disk_bytes(self, builder: Builder) -> int:
        """Counts as if no two samples shared a caption."""
        samples = builder.arrangement.samples()
        tried = spread_over(samples, _SAMPLES_TO_ESTIMATE).tolist()
        captions = np.mean([len(self.captions_of(builder.catalog, sample)) for sample in tried])
        return int(self.results.disk_bytes(_LABEL) * (1 + len(samples) * captions))

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.results.waiting][:] = None
        if missing := self._get_many(rows.arrays, rows.pending(), rows.stats):
            self.store.restrict_to_readers_of(rows.catalog.loose_files(rows.slots.samples[missing], None))

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        waiting = [row for row, each in enumerate(arrays[self.results.waiting].tolist()) if each]
        self._complete(arrays, waiting, stats)  # An earlier batch may have made some of them since.

    def prepare(self, feed: Feed, tally: Tally) -> None:
        catalog = feed.builder.catalog
        samples = feed.builder.arrangement.samples()
        own: Any = samples[share_of(len(samples), feed.ranks)]
        self.store.restrict_to_readers_of(catalog.loose_files(own, None))
        every = with_progress_bar(functools.partial(self.captions_of, catalog), own, 1, "reading captions")
        captions = itertools.chain([] if feed.ranks.rank else [""], itertools.chain.from_iterable(every))
        has_room = True
        while part := list({repr(each): each for each in itertools.islice(captions, feed.batch_size)}.values()):
            stats = Stats()
            left_out = self._complete(self._arrays_of(part), range(len(part)), stats) if has_room else len(part)
            has_room = not left_out
            tally.made += stats.kept
            tally.reused += len(part) - stats.kept - left_out
            tally.left_out += left_out
            tally.progress.total += len(part)
            tally.progress.update(len(part))

    def _complete(self, arrays: Arrays, rows: Iterable[int], stats: Stats) -> int:
        """Gets or makes these rows' results. Returns how many could not be kept."""
        self._get_many(arrays, rows, stats)
        return self.results.complete(_LABEL, arrays, functools.partial(self._inputs, arrays), stats)

    def _get_many(self, arrays: Arrays, rows: Iterable[int], stats: Stats) -> list[int]:
        """Fills the rows that have an entry. Returns the others, which are noted as waiting for the encoder."""
        start = perf_counter()
        captions = arrays["caption"]
        waiting = arrays[self.results.waiting]
        keys = {row: self._key(arrays, row) for row in rows}
        for is_second_try in (False, True):
            if not keys:
                break
            if is_second_try:  # Another process may have made them.
                self.store.records.refresh()
            records = self.store.records.find(list(map(keys.get, range(len(captions)))))
            for row in self.results.gather(_LABEL, records, arrays):
                waiting[row] = None
                del keys[row]
        for row, key in keys.items():
            waiting[row] = Unencoded(_name(captions[row]), [key])
        stats.cache += perf_counter() - start
        return list(keys)

    def _key(self, arrays: Arrays, row: int) -> bytes:
        tokens = [arrays[name][row].astype("<i8", copy=False).tobytes() for name in self._token_names]
        return content_key(arrays["caption"][row] if self._has_caption else "", "", tokens)

    def _verify(self, captions: Sequence[Wording]) -> None:
        """Encodes those of these captions again that are stored."""
        arrays = self._arrays_of(captions)
        missing = self._get_many(arrays, range(len(captions)), Stats())
        for row, caption in enumerate(arrays["caption"]):
            if row not in missing:
                self.results.verify(_LABEL, arrays, row, self._inputs(arrays, [row]), _name(caption), SAME_RESULT)

    def _arrays_of(self, captions: Sequence[Wording]) -> Arrays:
        """Returns a batch's arrays with the text's entries filled in, and the results' once their form is known."""
        entries = {**self._text.entries(None), **(self.entries(None) if self.results.forms else {})}
        _, arrays = empty_entries(entries, len(captions))
        arrays["caption"][:] = list(map(text_for, captions))
        for name, tokenizer in self._text.encoders.items():
            ids = [tokenizer.cut(tokenizer.all_ids(text_for(each, name))) for each in captions]
            write_tokens(arrays, name, tokenizer, list(map(pack_ids, ids)))
        return arrays

    def _inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        inputs: dict[Name, Any] = {"caption": arrays["caption"][rows].tolist()} if self._has_caption else {}
        inputs.update((name, torch.from_numpy(arrays[name][rows])) for name in self._token_names)
        return nested(inputs)

    def _probe(self) -> Inputs:
        return self._inputs(self._arrays_of([_PROBE]), [0])


def _name(caption: str) -> str:
    return f"the caption {caption[:60]!r}"
