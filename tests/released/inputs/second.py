"""Writes the small, clean datasets of the second release's programs. The caption of picture n ends with n."""

import functools
import importlib.util
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet

from tests.helpers import encoded, json_lines, npy, picture, write_files
from tests.shards import tar_bytes

NUMBERS = range(12)
SIZES = [(40, 28), (28, 40), (32, 32)]
ANIMALS = ["owl", "cat", "fox"]
SPLITS = ["train", "train", "val", "train", "train", "test"]


def image(n, variant=0):
    """All variants of one number have one size."""
    return picture(*SIZES[n % 3], seed=100 * variant + n)


@functools.lru_cache(maxsize=None)
def jpeg(n, variant=0):
    return encoded(image(n, variant), quality=90)


def mask(n):
    return encoded(image(n, variant=9).convert("L"), "PNG")


def transparent(n):
    clear = image(n)
    clear.putalpha(image(n, variant=8).convert("L"))
    return encoded(clear, "PNG")


def latent(n):
    return np.arange(16, dtype="f").reshape(4, 2, 2) + n


def embedding(n):
    return np.arange(6, dtype="f").reshape(3, 2) - n


def facts(n):
    """Columns of every type. The ids are in another order than the numbers."""
    return {"id": f"id{n * 7 % 100}", "score": n / 2, "votes": n, "safe": n % 4 > 0, "animal": ANIMALS[n % 3]}


def captioned(stem, n):
    return {f"{stem}.jpg": jpeg(n), f"{stem}.txt": f"photo, red, round {n}\nview, near {n}\n"}


def delimited(rows, separator=","):
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=4)
    return out.getvalue()


def sidecars():
    files = {}
    for n in NUMBERS:
        files.update(captioned(f"flat/{n}", n))
        files.update(captioned(f"shrinking/{n}", n))
        files[f"mirrored/images/{n % 2}/{n // 2}.jpg"] = jpeg(n)
        files[f"mirrored/text/{n % 2}/{n // 2}.txt"] = f"photo {n}"
        files[f"stems/pictures/{ANIMALS[n % 3]}/{n}.jpg"] = jpeg(n)
        files[f"stems/words/{n}.txt"] = f"photo {n}"
        files[f"endings/{n}.JPG"] = jpeg(n)
        files[f"endings/{n}{['.JPG.txt', '.caption', '.TXT'][n % 3]}"] = f"photo {n}"
        files[f"suffixed/{n}.jpg"] = jpeg(n)
        files[f"suffixed/{n}_caption.txt"] = f"photo {n}"
        files[f"languages/{n}.jpg"] = jpeg(n)
        files[f"languages/{n}_en.txt"] = f"photo {n}"
        files[f"languages/{n}_de.txt"] = f"Foto {n}"
        files[f"json/{n}.jpg"] = jpeg(n)
        files[f"json/{n}.json"] = json.dumps({"caption": f"photo {n}", **facts(n)})
        files[f"gbk/{n}.jpg"] = jpeg(n)
        files[f"gbk/{n}.txt"] = f"一只狐狸 {n}".encode("gbk")
        files.update(captioned(f"splits/train/{n}", n))
        files.update(captioned(f"splits/val/{n}", n + 20))
        files.update(captioned(f"gaps/{n}", n))
        files.update(captioned(f"scored/{n}", n))
        files[f"scored/{n}.score"] = str(n / 2)
        files[f"scored/{n}.json"] = json.dumps({"votes": n})
        files[f"classes/{ANIMALS[n % 3]}/{n}.jpg"] = jpeg(n)
    files["flat/.hidden.jpg"] = jpeg(30)
    files["gaps/30.jpg"] = jpeg(30)
    files["gaps/31.jpg"] = jpeg(31)
    return files


KOHYA_SUBSETS = """
[general]
caption_extension = ".txt"
shuffle_caption = true
keep_tokens = 1

[[datasets]]
resolution = 32
enable_bucket = true
min_bucket_reso = 16
max_bucket_reso = 64
bucket_reso_steps = 8

  [[datasets.subsets]]
  image_dir = "subject"
  class_tokens = "sks dog"
  num_repeats = 2
  flip_aug = true

  [[datasets.subsets]]
  image_dir = "dogs"
  class_tokens = "dog"
  is_reg = true
"""
KOHYA_METADATA = """
[[datasets]]
resolution = [24, 16]

  [[datasets.subsets]]
  image_dir = "tuning"
  metadata_file = "tuning.json"
  caption_prefix = "best,"
  random_crop = true
"""
KOHYA_ALPHA = """
[[datasets]]
resolution = 16

  [[datasets.subsets]]
  image_dir = "clear"
  alpha_mask = true

  [[datasets.subsets]]
  image_dir = "subject"
  class_tokens = "sks dog"
"""
KOHYA_CONDITIONING = """
[[datasets]]
resolution = 16

  [[datasets.subsets]]
  image_dir = "clear"
  conditioning_data_dir = "edges"
"""


def kohya():
    files = {}
    for n in NUMBERS:
        folder = ["2_sks dog", "4_owl"][n % 2]
        files.update(captioned(f"dreambooth/img/{folder}/{n}", n))
        files.update(captioned(f"masked loss/{folder}/{n}", n))
        files[f"masked loss/masks/{n}.png"] = mask(n)
        files[f"toml/tuning/{n}.jpg"] = jpeg(n)
        files[f"toml/clear/{n}.png"] = transparent(n)
        files[f"toml/clear/{n}.txt"] = f"glass {n}"
        files[f"toml/edges/{n}.jpg"] = jpeg(n, variant=1)
    for n in range(20, 26):
        files[f"dreambooth/reg/1_dog/{n}.jpg"] = jpeg(n)
        files.update(captioned(f"toml/subject/{n}", n))
        files[f"toml/dogs/{n}.jpg"] = jpeg(n, variant=1)
    files["dreambooth/img/2_sks dog/30.jpg"] = jpeg(30)
    files["toml/subject/30.jpg"] = jpeg(30)
    files["toml/tuning.json"] = json.dumps({n: {"caption": f"photo {n}", "tags": f"red, round {n}"} for n in NUMBERS})
    files["toml/subsets.toml"] = KOHYA_SUBSETS
    files["toml/metadata.toml"] = KOHYA_METADATA
    files["toml/alpha.toml"] = KOHYA_ALPHA
    files["toml/conditioning.toml"] = KOHYA_CONDITIONING
    return files


def everydream():
    files = {}
    for n in range(6):
        files[f"everydream/cars/a red car {n}_00{n}.jpg"] = jpeg(n)
        files.update(captioned(f"everydream/birds/{n}", n + 6))
    files["everydream/cars/multiply.txt"] = "2"
    for n in NUMBERS:
        files[f"fractions/{['half', 'whole'][n % 2]}/a blue boat {n}.jpg"] = jpeg(n)
    files["fractions/half/multiply.txt"] = "1.5"
    return files


def imagefolder():
    files = {}
    for split, start in [("train", 0), ("test", 20)]:
        rows = [{"file_name": f"{n}.jpg", "text": f"photo {start + n}", **facts(n)} for n in NUMBERS]
        files[f"imagefolder/{split}/metadata.jsonl"] = json_lines(*rows)
        files.update({f"imagefolder/{split}/{n}.jpg": jpeg(start + n) for n in NUMBERS})
    pairs = [{"file_name": f"a/{n}.jpg", "hint_file_name": f"b/{n}.jpg", "caption": f"edit {n}"} for n in NUMBERS]
    files["imagefolder pairs/metadata.csv"] = delimited(pairs)
    for n in NUMBERS:
        files[f"imagefolder pairs/a/{n}.jpg"] = jpeg(n)
        files[f"imagefolder pairs/b/{n}.jpg"] = jpeg(n, variant=1)
    return files


def coco():
    files = {}
    for split, numbers in [("train2017", NUMBERS), ("val2017", range(20, 30))]:
        images = [{"id": 500 - n, "file_name": f"{n:012d}.jpg"} for n in numbers]
        captions = [{"image_id": 500 - n, "caption": f"{word} {n}"} for word in ("photo", "view") for n in numbers]
        files[f"coco/annotations/captions_{split}.json"] = json.dumps({"images": images, "annotations": captions})
        files.update({f"coco/{split}/{n:012d}.jpg": jpeg(n) for n in numbers})
    return files


def img2dataset():
    """As its `files` and as its `webdataset` output. Some pictures were saved lying on their side."""
    files = {}
    members = {}
    for n in NUMBERS:
        width, height = SIZES[n % 3]
        tags = {"Image Orientation": "Rotated 90 CW"} if n % 4 == 0 else {}
        sizes = {"width": width, "height": height, "original_width": 3 * width, "original_height": 3 * height}
        record = {"key": f"{n:09d}", "status": "success", "exif": json.dumps(tags), "similarity": n / 20, **sizes}
        members.update(captioned(f"{n:09d}", n))
        members[f"{n:09d}.json"] = json.dumps(record)
    files.update({f"img2dataset/00000/{name}": content for name, content in members.items()})
    files["img2dataset tars/00000.tar"] = tar_bytes(members)
    for folder in ("img2dataset", "img2dataset tars"):
        files[f"{folder}/00000_stats.json"] = json.dumps({"count": 14, "successes": 12})
    return files


def manifests():
    rows = [{"image": f"img/{n}.jpg", "caption": f"photo {n}", "alt": f"view {n}", **facts(n)} for n in NUMBERS]
    absent = {**rows[0], "image": "img/absent.jpg"}
    nested = [{**row, "scores": {"aesthetic": n}, "box": [n, n + 1]} for n, row in enumerate(rows)]
    choices = [{"image": row["image"], "captions": [row["caption"], row["alt"]]} for row in rows]
    repeated = [{"image": row["image"], "caption": row[text]} for row in rows for text in ("caption", "alt")]
    bare = [{"file_name": f"{n}.jpg", "text": f"photo {n}"} for n in NUMBERS]
    edits = [
        {**row, "hint": f"hints/{n}.jpg", "mask": f"masks/{n}.png", "latent": f"latents/{n}.npy"}
        for n, row in enumerate(rows)
    ]
    references = [{**row, "refs": [f"hints/{m}.jpg" for m in range(n % 3 + 1)]} for n, row in enumerate(rows)]
    files = {
        "tables/set.csv": delimited(rows),
        "tables/set.tsv": delimited(rows, "\t"),
        "tables/set.jsonl": json_lines(*nested),
        "tables/set.parquet": parquet(nested),
        "tables/list.json": json.dumps(choices),
        "tables/map.json": json.dumps({row["image"]: row["caption"] for row in rows}),
        "tables/lines.txt": "".join(f"{row['image']} {row['caption']}\n" for row in rows),
        "tables/absent.csv": delimited([*rows[:5], absent, *rows[5:]]),
        "tables/split.csv": delimited([{**row, "split": SPLITS[n % 6]} for n, row in enumerate(rows)]),
        "tables/repeated.jsonl": json_lines(*repeated),
        "tables/bare.jsonl": json_lines(*bare),
        "tables/edits.jsonl": json_lines(*edits),
        "tables/references.jsonl": json_lines(*references),
        "one table/set.csv": delimited(rows),
        "joins/by id.csv": delimited([{"id": facts(n)["id"], "aesthetic": n} for n in reversed(NUMBERS)]),
        "joins/by name.jsonl": json_lines(*[{"image": f"{n}.jpg", "aesthetic": n} for n in reversed(NUMBERS)]),
        "joins/by stem.csv": delimited([{"key": f"s{n:03d}", "aesthetic": n} for n in range(18)]),
        "joins/captions.csv": delimited([{"key": f"s{n:03d}", "caption": f"better {n}"} for n in range(0, 18, 2)]),
    }
    for n in NUMBERS:
        files[f"one table/img/{n}.jpg"] = jpeg(n)
        files[f"tables/img/{n}.jpg"] = jpeg(n)
        files[f"tables/hints/{n}.jpg"] = jpeg(n, variant=1)
        files[f"tables/masks/{n}.png"] = mask(n)
        files[f"tables/latents/{n}.npy"] = npy(latent(n))
    return files


def further_files():
    """In parallel subfolders, and beside the pictures for patterns to find."""
    files = {}
    for n in NUMBERS:
        files.update(captioned(f"edits/after/{n}", n))
        files[f"edits/before/{n}.png"] = encoded(image(n, variant=1), "PNG")
        files[f"edits/masks/{n}.png"] = mask(n)
        files[f"edits/prompts/{n}.txt"] = f"edit {n}"
        files[f"edits/latents/{n}.npy"] = npy(latent(n))
        files.update(captioned(f"masked/{n}", n))
        files.update(captioned(f"references/{n}", n))
        files.update({f"references/{n}_ref{9 + m}.jpg": jpeg(n + m, variant=2) for m in range(n % 3)})
        files.update(captioned(f"encoded/{n}", n))
        files[f"encoded/{n}.npy"] = npy(latent(n))
    files.update({f"masked/{n}-masklabel.png": mask(n) for n in NUMBERS[::2]})
    files["edits/before/30.png"] = mask(30)
    return files


def tar_sample(n):
    stem = f"s{n:03d}"
    return {
        f"{stem}.jpg": jpeg(n),
        f"{stem}.txt": f"photo {n}",
        f"{stem}.long.txt": f"a long caption {n}",
        f"{stem}.cls": str(n % 3),
        f"{stem}.json": json.dumps({"alt": f"view {n}", **facts(n)}),
    }


def tar_pair(n):
    stem = f"s{n:03d}"
    return {
        f"{stem}.target.jpg": jpeg(n),
        f"{stem}.source.jpg": jpeg(n, variant=1),
        f"{stem}.mask.png": mask(n),
        f"{stem}.txt": f"edit {n}",
    }


def tar_arrays(n):
    stem = f"s{n:03d}"
    return {
        f"{stem}.jpg": jpeg(n),
        f"{stem}.txt": f"photo {n}",
        f"{stem}.latent.npy": npy(latent(n)),
        f"{stem}.t5.npy": npy(embedding(n)),
    }


def tar_of(sample, numbers):
    return tar_bytes([member for n in numbers for member in sample(n).items()])


def parquet_row(n):
    picture_cell = {"bytes": jpeg(n), "path": f"{n}.jpg"}
    return {"image": picture_cell, "text": f"photo {n}", "alt": f"view {n}", "latent": latent(n).tolist(), **facts(n)}


def parquet_pair(n):
    return {"jpg_0": jpeg(n), "jpg_1": jpeg(n, variant=1), "caption": f"vote {n}", "label_0": n % 3 / 2, **facts(n)}


def shards():
    files = {}
    for shard in range(3):
        numbers = range(6 * shard, 6 * shard + 6)
        files[f"scraped/{shard:03d}.tar"] = tar_of(tar_sample, numbers)
        files[f"shrinking tars/{shard:03d}.tar"] = tar_of(tar_sample, numbers)
        files[f"tar pairs/{shard:03d}.tar"] = tar_of(tar_pair, numbers)
        files[f"tar arrays/{shard:03d}.tar"] = tar_of(tar_arrays, numbers)
        files[f"hub/train-{shard:05d}-of-00003.parquet"] = parquet(list(map(parquet_row, numbers)))
        files[f"votes/{shard:03d}.parquet"] = parquet(list(map(parquet_pair, numbers)))
    files["growing tars/000.tar"] = files["scraped/000.tar"]
    files["growing tars/001.tar"] = files["scraped/001.tar"]
    files["hub/test-00000-of-00001.parquet"] = parquet(list(map(parquet_row, range(20, 24))))
    files["tar splits/cc-train-0000.tar"] = files["scraped/000.tar"]
    files["tar splits/cc-train-0001.tar"] = files["scraped/001.tar"]
    files["tar splits/cc-validation-0000.tar"] = files["scraped/002.tar"]
    return files


def write_saved_dataset(folder):
    import datasets

    rows = [{"image": jpeg(n), "text": f"photo {n}", "kind": n % 3, **facts(n)} for n in range(18)]
    dataset = datasets.Dataset.from_list(rows)
    dataset = dataset.cast_column("image", datasets.Image())
    dataset = dataset.cast_column("kind", datasets.ClassLabel(names=ANIMALS))
    dataset.save_to_disk(folder)


def write_datasets(root):
    for files in (sidecars, kohya, everydream, imagefolder, coco, img2dataset, manifests, further_files, shards):
        write_files(root, files())
    if importlib.util.find_spec("datasets"):
        write_saved_dataset(root / "saved")
