"""Packs the benchmark's photos, or tiny stand-ins, into shards."""

from __future__ import annotations

import io
import shutil
from pathlib import Path

import pyarrow.parquet
import webdataset
from PIL import Image

_ROW_GROUP = 100  # as Hugging Face and img2dataset write them


def _tiny_jpegs() -> list[bytes]:
    files = [io.BytesIO() for _ in range(9)]
    for number, file in enumerate(files):
        Image.new("RGB", (8 + 3 * number, 20)).save(file, "JPEG", optimize=True)
    return [file.getvalue() for file in files]


def pack_photos(photos: Path, tars: Path, parquet: Path, per_shard: int = 500) -> None:
    """With each photo's first caption."""
    paths = sorted(photos.glob("*.jpg"))
    for folder in (tars, parquet):
        folder.mkdir()
    for shard, start in enumerate(range(0, len(paths), per_shard)):
        rows = [
            {
                "__key__": path.stem,
                "jpg": path.read_bytes(),
                "txt": path.with_suffix(".txt").read_text().splitlines()[0],
            }
            for path in paths[start : start + per_shard]
        ]
        with webdataset.TarWriter(str(tars / f"{shard:05d}.tar")) as writer:
            for row in rows:
                writer.write(row)
        table = pyarrow.Table.from_pylist([{"jpg": row["jpg"], "caption": row["txt"]} for row in rows])
        pyarrow.parquet.write_table(table, parquet / f"{shard:05d}.parquet", _ROW_GROUP, use_dictionary=False)


def tiny_tars(folder: Path, shards: int, per_shard: int) -> None:
    folder.mkdir()
    with webdataset.TarWriter(str(folder / "00000.tar")) as writer:
        for number, jpeg in enumerate(_tiny_jpegs()[:1] * per_shard):
            writer.write({"__key__": f"{number:09d}", "jpg": jpeg, "txt": "a photo"})
    _copies(folder / "00000.tar", shards)


def tiny_parquet(folder: Path, shards: int, per_shard: int) -> None:
    folder.mkdir()
    jpegs = _tiny_jpegs()
    captions = [f"a photo of thing number {number} on a table" for number in range(per_shard)]
    table = pyarrow.table({"jpg": [jpegs[n * n % 17 % len(jpegs)] for n in range(per_shard)], "caption": captions})
    pyarrow.parquet.write_table(table, folder / "00000.parquet", _ROW_GROUP)
    _copies(folder / "00000.parquet", shards)


def _copies(first: Path, count: int) -> None:
    for shard in range(1, count):
        shutil.copy(first, first.with_name(f"{shard:05d}{first.suffix}"))
