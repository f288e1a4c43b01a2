"""All that a batch says of a row, apart from its pictures."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Sequence

from loaders.engine.batch import Batch, text_entry
from loaders.sources.index import Index

if TYPE_CHECKING:
    from loaders.engine.files import FileProducer


class Text(NamedTuple):
    key: str
    source: int
    caption: str
    ids: tuple[list[int], ...]  # by tokenizer
    truncated: bool = False
    missing: bool = False
    dropped: bool = False


def encode_caption(
    producer: FileProducer,
    source: int,
    index: Index,
    place: int,
    caption: str,
    key: str,
    missing: bool,
    dropped: bool = False,
) -> Text:
    truncate = producer.captions[source].truncate
    path, ids, truncated = "" if truncate else index.caption_path(place), [], False
    for encoder in producer.encoders.values():
        own_ids, cut = encoder.encode(caption, path, truncate)
        ids.append(own_ids)
        truncated |= cut
    return Text(key, source, caption, tuple(ids), truncated, missing, dropped)


def write_texts(producer: FileProducer, batch: Batch, rows: range, texts: Sequence[Text]) -> None:
    part = slice(rows.start, rows.stop)
    batch.keys[part], sources, batch.captions[part], ids, _, _, dropped = zip(*texts)
    for (name, encoder), column in zip(producer.encoders.items(), zip(*ids)):
        masks = batch.array(text_entry("attention_mask", name))[part] if producer.details else None
        encoder.pad(column, batch.array(text_entry("tokens", name))[part], masks)
    if producer.details:
        batch.array("caption_dropped")[part], batch.array("source_index")[part] = dropped, sources
