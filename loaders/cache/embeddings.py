"""The embedding cache. An entry is found by its caption and tokens, whichever sample they came from."""

from __future__ import annotations

import itertools
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.cached_field import CachedField, Tally, share_of, spread_over
from loaders.cache.encoder import Encoder
from loaders.cache.folder import Folder
from loaders.cache.keys import content_key
from loaders.cache.results import Inputs, Results, Unencoded
from loaders.fields.field import Arrays, Entry, Name, Rows, empty_entries, nested
from loaders.fields.stats import Stats
from loaders.fields.text import Text, text_name, write_tokens
from loaders.fields.wording import Wording
from loaders.parallel.spread import with_progress_bar
from loaders.running.builder import Builder
from loaders.running.feed import Feed

_LABEL = "captions"
_PROBE = "a photo"  # Changing it would make users' encoders look changed.
_SAMPLES_TO_ESTIMATE = 64


class CachedEmbeddings(CachedField):
    """Its results join the text's own entries."""

    field: Text
    results: Results

    def __init__(self, field: Text, folder: Folder, encoder: Encoder, device: str) -> None:
        super().__init__(field, folder)
        tokenizers = sorted(field.encoders.items())
        self._input_names = [text_name(kind, name) for name, _ in tokenizers for kind in ("tokens", "attention_mask")]
        settings = {"tokenizers": [[name, each.fingerprint(), each.length] for name, each in tokenizers]}
        self.results = Results(folder, "embedding", encoder, settings, device)

    def begin(self) -> None:
        self.results.open({_LABEL: lambda: self._inputs(self._tokenized([_PROBE], self.field.entries(None)), [0])})
        self.shelf = self.results.shelf

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {**self.field.entries(shape), **self.results.entries(_LABEL)}

    def disk_bytes(self, builder: Builder) -> int:
        """As if no two samples shared a caption."""
        samples = builder.arrangement.samples()
        tried = spread_over(samples, _SAMPLES_TO_ESTIMATE).tolist()
        captions = np.mean([len(self.field.possible_captions(builder.catalog, sample)) for sample in tried])
        return int(self.results.disk_bytes(_LABEL) * (1 + len(samples) * captions))

    def fill(self, rows: Rows) -> None:
        self.field.fill(rows)
        self._look_up(rows.arrays, rows.sound(), rows.stats)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        waiting = [row for row, each in enumerate(arrays[self.results.waiting].tolist()) if each]
        if waiting:  # An earlier batch may have made them since.
            self._look_up(arrays, waiting, stats)
        self.results.complete(_LABEL, arrays, lambda rows: self._inputs(arrays, rows), stats)

    def prepare(self, feed: Feed, tally: Tally) -> None:
        samples, catalog = feed.builder.arrangement.samples(), feed.builder.catalog
        own: Any = samples[share_of(len(samples), feed.ranks)]
        every = with_progress_bar(lambda n: self.field.possible_captions(catalog, int(n)), own, 1, "reading captions")
        captions, is_full = itertools.chain([""] * (feed.ranks.rank == 0), itertools.chain.from_iterable(every)), False
        while part := list({repr(each): each for each in itertools.islice(captions, feed.batch_size)}.values()):
            stats, refused = Stats(), len(part)
            if not is_full:
                arrays = self._tokenized(part, self.entries(None))
                self._look_up(arrays, range(len(part)), stats)
                refused = self.results.complete(_LABEL, arrays, lambda rows: self._inputs(arrays, rows), stats)  # noqa: B023
            tally.made, tally.reused = tally.made + stats.kept, tally.reused + len(part) - stats.kept - refused
            tally.left_out, is_full = tally.left_out + refused, refused > 0
            tally.progress.total += len(part)
            tally.progress.update(len(part))

    def _look_up(self, arrays: Arrays, rows: Iterable[int], stats: Stats) -> None:
        """Fills the rows that have an entry, and notes the others as waiting for the encoder."""
        start, captions, waiting = perf_counter(), arrays["caption"], arrays[self.results.waiting]
        tokens = [arrays[name].astype("<i8", copy=False) for name in self._input_names]
        keys = {row: content_key(captions[row], "", [each[row].tobytes() for each in tokens]) for row in rows}
        for is_second_try in (False, True):
            if not keys:
                break
            if is_second_try:  # Another process may have made them.
                self.shelf.records.refresh()
            records = self.shelf.records.find(list(map(keys.get, range(len(captions)))))
            for row in self.results.gather(_LABEL, records, arrays):
                waiting[row] = None
                del keys[row]
        for row, key in keys.items():
            waiting[row] = Unencoded(f"the caption {captions[row][:60]!r}", [key])
        stats.cache += perf_counter() - start

    def _tokenized(self, captions: Sequence[Wording], entries: dict[Name, Entry]) -> Arrays:
        _, arrays = empty_entries(entries, len(captions))
        arrays["caption"][:] = [each if isinstance(each, str) else next(iter(each.values())) for each in captions]
        for name, tokenizer in self.field.encoders.items():
            ids = [tokenizer.cut(tokenizer.all_ids(each if isinstance(each, str) else each[name])) for each in captions]
            write_tokens(arrays, name, tokenizer, list(itertools.chain.from_iterable(ids)), list(map(len, ids)))
        return arrays

    def _inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        tokens = {name: torch.from_numpy(arrays[name][rows]) for name in self._input_names}
        return nested({"caption": arrays["caption"][rows].tolist(), **tokens})
