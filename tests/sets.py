"""One small dataset, written in every layout. Sample n's pictures and values all follow from n."""

import io
import json

import numpy as np
from PIL import Image

from loaders import Loader, Source
from tests.helpers import encoded, json_lines, npy, picture, write_files
from tests.shards import tar_bytes

LAYOUTS = ("folder", "table", "tars", "parquet", "records")
SIZES = [(48, 64), (64, 48), (56, 56)]


def level(n):
    return 30 + 5 * n


def sample(n, damaged=False):
    """Every third has no mask, every fourth no long caption, and it has one to three references."""
    height, width = SIZES[n % 3]
    image = encoded(picture(width, height, seed=n), "PNG")
    return {
        "id": f"s{n:03d}",
        "image": image[:-400] if damaged else image,
        "hint": encoded(Image.new("L", (width, height), level(n)), "PNG"),
        "mask": encoded(Image.new("L", (width, height), level(n)), "PNG") if n % 3 else None,
        "refs": [encoded(Image.new("RGB", (32 + 32 * k, 32), (level(n), k, 0)), "PNG") for k in range(1 + n % 3)],
        "emb": np.full((2, 3), n, np.float32),
        "text": f"photo {n}",
        "long": f"a long caption of {n}" if n % 4 else None,
        "score": n / 2,
        "meta": {"year": 2000 + n},
    }


def _files(each):
    name, files = each["id"], {}
    files.update({f"{name}.png": each["image"], f"{name}.hint.png": each["hint"], f"{name}.emb.npy": npy(each["emb"])})
    files.update({f"{name}.ref{k}.png": data for k, data in enumerate(each["refs"])})
    return {**files, f"{name}.mask.png": each["mask"]} if each["mask"] else files


def _with_texts(each):
    texts = {"txt": each["text"], "long.txt": each["long"]}
    texts["json"] = json.dumps({name: each[name] for name in ("id", "score", "meta")})
    return {**_files(each), **{f"{each['id']}.{ending}": text for ending, text in texts.items() if text}}


class Set:
    """`places` gives each of a sample's files and captions the name that it has in this layout."""

    def __init__(self, layout, folder, count=12, damaged=()):
        samples = [sample(n, n in damaged) for n in range(count)]
        self.layout, self.path = layout, folder
        self.places = {name: name for name in samples[0]}
        if layout in ("folder", "tars"):
            self.places.update({name: f"{{stem}}.{name}.png" for name in ("hint", "mask")}, text="txt", image="")
            self.places.update(refs="{stem}.ref*.png", emb="{stem}.emb.npy")
        getattr(self, f"_write_{layout}")(folder, samples)

    def _write_folder(self, folder, samples):
        """The further pictures lie where they are no samples of their own."""
        self.places.update({name: f"_controls/{self.places[name]}" for name in ("hint", "mask", "refs")})
        for name, content in (item for each in samples for item in _with_texts(each).items()):
            write_files(folder, {"_controls/" * (name.endswith(".png") and name.count(".") > 1) + name: content})

    def _write_tars(self, folder, samples):
        for start in range(0, len(samples), 5):
            members = [item for each in samples[start : start + 5] for item in _with_texts(each).items()]
            write_files(folder, {f"{start // 5:03d}.tar": tar_bytes(members)})

    def _write_table(self, folder, samples):
        records = []
        for each in samples:
            name = each["id"]
            paths = {"image": f"{name}.png", "hint": f"{name}.hint.png", "emb": f"{name}.emb.npy"}
            paths.update(mask=each["mask"] and f"{name}.mask.png")
            paths.update(refs=[f"{name}.ref{k}.png" for k in range(len(each["refs"]))])
            records.append({**each, **paths})
            write_files(folder, _files(each))
        self.path = write_files(folder, {"all.jsonl": json_lines(*records)}) / "all.jsonl"

    def _write_parquet(self, folder, samples):
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist([{**each, "emb": each["emb"].tolist()} for each in samples])
        for start in range(0, len(samples), 5):
            pyarrow.parquet.write_table(table.slice(start, 5), out := io.BytesIO(), 2)
            write_files(folder, {f"{start // 5:03d}.parquet": out.getvalue()})

    def _write_records(self, folder, samples):
        self.path = samples

    def _write_dataset(self, folder, samples):
        import datasets

        whole = datasets.Dataset.from_list([{**each, "emb": each["emb"].tolist()} for each in samples[::-1]])
        whole.cast_column("image", datasets.Image()).save_to_disk(folder, num_shards=2)
        self.path = datasets.load_from_disk(folder).select(range(len(samples))[::-1])

    def source(self, **settings):
        return Source(self.path, **{"key": "id", **settings})


def make(source, batch_size=4, **changes):
    return Loader(source, batch_size, **{"image_size": 16, "dtype": "uint8", "workers": 2, **changes})


def number_of(key):
    return int(key[1:])


def samples_in(loader, count=1):
    """Each valid row as a dict, with its number as "n"."""
    for _ in range(count):
        for batch in loader:
            for row in np.flatnonzero(batch["valid"].numpy()):
                found = {name: cells[row] for name, cells in batch.items() if not isinstance(cells, dict)}
                yield {**found, "n": number_of(found["key"])}
