"""Writes one dataset in every form that users bring. A picture's grey level is its sample's number."""

import csv
import io
import json
from typing import NamedTuple

import pyarrow
import pyarrow.parquet
from PIL import Image

from loaders import Loader, Source
from tests.helpers import encoded, json_lines, write_files
from tests.shards import tar_bytes


class Sample(NamedTuple):
    number: int
    caption: str
    score: float = 1.0
    artist: str = "Bo"
    split: str = "train"

    @property
    def id(self):
        return f"s{self.number:03d}"

    @property
    def path(self):
        return f"images/{self.id}.png"

    @property
    def png(self):
        return encoded(Image.new("RGB", (4, 4), (self.number,) * 3), "PNG")

    @property
    def columns(self):
        return {"id": self.id, "score": self.score, "artist": self.artist, "split": self.split}

    def record(self, **pictures):
        return {**(pictures or {"image": self.path}), "caption": self.caption, **self.columns}


def plain_samples(count):
    return [Sample(number, f"a photo of thing {number}") for number in range(count)]


def csv_text(records):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def parquet_bytes(records):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, row_group_size=3)
    return out.getvalue()


def pictures(samples, folder="images/"):
    return {f"{folder}{sample.id}.png": sample.png for sample in samples}


def captions(samples, folder="images/"):
    return {f"{folder}{sample.id}.txt": sample.caption for sample in samples if sample.caption}


def members(samples, folder="images/"):
    records = {f"{folder}{sample.id}.json": json.dumps(sample.columns) for sample in samples}
    return {**pictures(samples, folder), **captions(samples, folder), **records}


def records(samples):
    return [sample.record() for sample in samples]


def embedded(samples, with_paths=True):
    return [
        sample.record(image={"bytes": sample.png, "path": sample.path if with_paths else None}) for sample in samples
    ]


def coco(samples):
    images = [{"id": sample.number, "file_name": f"{sample.id}.png"} for sample in samples]
    annotations = [{"image_id": sample.number, "caption": sample.caption} for sample in samples]
    return json.dumps({"images": images, "annotations": annotations})


def imagefolder(samples):
    return json_lines(*(sample.record(file_name=sample.path) for sample in samples))


def img2dataset(samples):
    files = {"00000_stats.json": json.dumps({"count": len(samples), "successes": len(samples)})}
    for sample in samples:
        stem = f"00000/{sample.number:09d}"
        record = json.dumps({"key": stem[6:], "status": "success"})
        files.update({f"{stem}.png": sample.png, f"{stem}.txt": sample.caption, f"{stem}.json": record})
    return files


# Each gives the files of a folder that holds the samples.
FOLDERS = {
    "sidecar": members,
    "mirrored": lambda samples: {**pictures(samples), **captions(samples, "text/")},
    "kohya": lambda samples: {**pictures(samples, "1_thing/"), **captions(samples, "1_thing/")},
    "everydream": lambda samples: {f"images/{sample.caption}_{sample.id}.png": sample.png for sample in samples},
    "img2dataset": img2dataset,
    "imagefolder": lambda samples: {**pictures(samples), "metadata.jsonl": imagefolder(samples)},
    "coco": lambda samples: {**pictures(samples), "annotations/captions.json": coco(samples)},
    "jsonl": lambda samples: {**pictures(samples), "set.jsonl": json_lines(*records(samples))},
    "csv": lambda samples: {**pictures(samples), "set.csv": csv_text(records(samples))},
    "parquet table": lambda samples: {**pictures(samples), "set.parquet": parquet_bytes(records(samples))},
    "parquet shard": lambda samples: {"00000.parquet": parquet_bytes(embedded(samples))},
    "parquet shard without paths": lambda samples: {"00000.parquet": parquet_bytes(embedded(samples, False))},
    "tar": lambda samples: {"00000.tar": tar_bytes(members(samples))},
}
RECORDS = {
    "records of paths": records,
    "records of bytes": embedded,
    "records without paths": lambda samples: embedded(samples, False),
}


def source_in(form, samples, folder, **settings):
    if form in RECORDS:
        return Source(RECORDS[form](samples), root=write_files(folder, pictures(samples)), **settings)
    return Source(write_files(folder, FOLDERS[form](samples)), **settings)


def delivered(source, entries=(), **settings):
    """One epoch's (picture's number, caption, *entries), sorted."""
    found = []
    for batch in Loader(source, 64, image_size=2, dtype="uint8", workers=0, **settings):
        cells = [batch["image"][:, 0, 0, 0], batch["caption"], *(batch[name] for name in entries)]
        found += zip(*(column if isinstance(column, list) else column.tolist() for column in cells))
    return sorted(found)
