"""The embedding cache. An entry is found by its caption and tokens, whichever sample they came from."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.cache.encoder import Encoder
from loaders.cache.folder import Folder
from loaders.cache.keys import content_key
from loaders.cache.records import Record
from loaders.cache.results import Inputs, Results
from loaders.cache.shelf import disk_bytes
from loaders.engine.batch import Batch, Entry, EntryName, text_entry
from loaders.engine.cached import serve_runs
from loaders.engine.encoding import Unencoded, encode_rows
from loaders.engine.memory import allocate_fresh
from loaders.engine.stats import Stats
from loaders.tensors import byte_rows
from loaders.tokenizers.encoder import TextEncoder

_KIND, _LABEL = "embedding", "captions"
_PROBE = "a photo"  # changing it would make users' encoders look changed


class Embeddings:
    def __init__(self, folder: Folder, encoder: Encoder, tokenizers: Mapping[str, TextEncoder], device: str) -> None:
        self._tokenizers = dict(sorted(tokenizers.items()))
        self._inputs = [text_entry(kind, name) for name in self._tokenizers for kind in ("tokens", "attention_mask")]
        settings = {"tokenizers": [[name, each.fingerprint(), each.length] for name, each in self._tokenizers.items()]}
        self.results = Results(folder, _KIND, encoder, settings, device)

    def open(self) -> None:
        self.results.open({_LABEL: lambda: self._inputs_of(self._tokenized([_PROBE]), [0])})

    def entries(self) -> dict[EntryName, Entry]:
        return {name: Entry(*row) for name, row in self.results.forms[_LABEL].items()}

    def disk_bytes(self) -> int:
        return disk_bytes([entry.nbytes for entry in self.entries().values()])

    def fill(self, batch: Batch, rows: range, stats: Stats) -> None:
        """On a worker, once the rows have their tokens."""
        start, shelf = perf_counter(), self.results.shelf
        targets = [byte_rows(batch.tensors[name]) for name in self.results.forms[_LABEL]]

        def serve(run: range, records: Sequence[Record]) -> list[bool]:
            return shelf.gather(records, [target[run.start : run.stop] for target in targets])

        arrays = [batch.array(name).astype("<i8", copy=False) for name in self._inputs]
        keys = {row: content_key(batch.captions[row], "", [each[row].tobytes() for each in arrays]) for row in rows}

        def unserved(wanted: dict[int, bytes]) -> dict[int, bytes]:
            served = serve_runs(serve, dict(zip(wanted, shelf.records.find(list(wanted.values())))))
            return {row: key for row, key in wanted.items() if row not in served}

        if keys := unserved(keys):
            shelf.records.refresh()  # another process may have made them
            keys = unserved(keys)
        batch.unencoded.update({(_KIND, row): key for row, key in keys.items()})
        stats.cache += perf_counter() - start

    def complete(self, batch: Batch) -> int:
        """On the caller's thread. Returns how many new entries could not be kept."""
        for row in batch.take_unencoded(_KIND):  # an earlier batch may have made them since
            self.fill(batch, range(row, row + 1), batch.stats)
        waiting = {
            row: Unencoded(f"the caption {batch.captions[row][:60]!r}", [key])
            for row, key in batch.take_unencoded(_KIND).items()
        }
        return encode_rows(self.results, _LABEL, batch, waiting, lambda rows: self._inputs_of(batch, rows))

    def prepare(self, captions: Sequence[str]) -> tuple[int, int]:
        """For distinct captions: how many entries were added, and how many could not be kept."""
        batch = self._tokenized(captions)
        batch.tensors.update({name: _empty(len(captions), entry) for name, entry in self.entries().items()})
        self.fill(batch, range(len(captions)), batch.stats)
        refused = self.complete(batch)
        return batch.stats.kept, refused

    def _tokenized(self, captions: Sequence[str]) -> Batch:
        batch = Batch({}, list(captions))
        for name, tokenizer in self._tokenizers.items():
            tokens, masks = (np.empty((len(captions), tokenizer.length), np.int64) for _ in range(2))
            tokenizer.pad([tokenizer.encode(caption, "", True)[0] for caption in captions], tokens, masks)
            batch.tensors[text_entry("tokens", name)] = torch.from_numpy(tokens)
            batch.tensors[text_entry("attention_mask", name)] = torch.from_numpy(masks)
        return batch

    def _inputs_of(self, batch: Batch, rows: list[int]) -> Inputs:
        part = Batch({name: batch.tensors[name][rows] for name in self._inputs}, [batch.captions[row] for row in rows])
        inputs: dict[str, Any] = part.as_dict()
        del inputs["key"]
        return inputs


def _empty(rows: int, entry: Entry) -> torch.Tensor:
    return allocate_fresh((rows, *entry.shape), entry.dtype)
