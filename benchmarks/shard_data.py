"""Packs the benchmark's photos, or tiny stand-ins, into shards."""

from __future__ import annotations

import io
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import webdataset
from PIL import Image

_PHOTOS_PER_SHARD = 500
_ROW_GROUP = 100  # as Hugging Face and img2dataset write them
_SCORED_SHARDS = 10


def pack_photos(folder: Path, tars: Path, parquet: Path) -> None:
    """Writes the photos, each with its first caption, both as tars and as Parquet."""
    photos = sorted(folder.glob("*.jpg"))
    tars.mkdir()
    parquet.mkdir()
    for shard, start in enumerate(range(0, len(photos), _PHOTOS_PER_SHARD)):
        rows = []
        with webdataset.TarWriter(str(tars / f"{shard:05d}.tar")) as writer:
            for photo in photos[start : start + _PHOTOS_PER_SHARD]:
                jpeg = photo.read_bytes()
                caption = photo.with_suffix(".txt").read_text().splitlines()[0]
                writer.write({"__key__": photo.stem, "jpg": jpeg, "txt": caption})
                rows.append({"jpg": jpeg, "caption": caption})
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, parquet / f"{shard:05d}.parquet", _ROW_GROUP, use_dictionary=False)


def write_scored_rows(folder: Path, count: int) -> None:
    """Writes the same tiny pictures as `shards/` and as `dataset/`, and `scores.parquet` in another order."""
    datasets.disable_progress_bars()
    (folder / "shards").mkdir()
    rows = _tiny_rows(count // _SCORED_SHARDS, folder / "shards/00000.parquet")
    shards = []
    for shard in range(_SCORED_SHARDS):
        ids = [f"{shard:02d}{row:09d}" for row in range(len(rows))]
        table = rows.append_column("id", [ids])
        pyarrow.parquet.write_table(table, folder / f"shards/{shard:05d}.parquet", 1000)
        shards.append(table)
    whole = pyarrow.concat_tables(shards)
    datasets.Dataset(whole, fingerprint="tiny").save_to_disk(folder / "dataset")
    order = np.random.default_rng(0).permutation(count)
    scores = pyarrow.table({"id": whole["id"].take(order), "score": order % 10 + 0.5})
    pyarrow.parquet.write_table(scores, folder / "scores.parquet")


def _tiny_rows(count: int, scratch_file: Path) -> pyarrow.Table:
    """Returns captioned JPEGs of a few sizes, in the chunks that reading them from Parquet gives."""
    jpegs = [_black_jpeg(width) for width in range(8, 35, 3)]
    pictures = [jpegs[row * row % 17 % len(jpegs)] for row in range(count)]
    captions = [f"a photo of thing number {row} on a table" for row in range(count)]
    pyarrow.parquet.write_table(pyarrow.table({"jpg": pictures, "caption": captions}), scratch_file, _ROW_GROUP)
    return pyarrow.parquet.read_table(scratch_file)


def _black_jpeg(width: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (width, 20)).save(file, "JPEG", optimize=True)
    return file.getvalue()
