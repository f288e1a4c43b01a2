"""python -m tests.windows.portable_run FOLDER OUT [OTHER]

Writes what loaders of each kind deliver and save. With OTHER, which another system wrote, it also resumes from that.
"""

import json
import sys
import tarfile
from pathlib import Path

from loaders import Cache, Crop, Encoder, Loader, Picture, Source, native
from tests.everything import digests, everything, write_everything
from tests.helpers import json_lines, write_files, write_pairs
from tests.shards import jpeg, write_parquet, write_tars

STEPS_BEFORE_SAVING = 2


def write_sets(folder):
    write_everything(folder / "mix")
    for inner in ("été 2024", "写真/deep er", "Zoo", "apes"):
        write_pairs(folder / "tree" / inner, 3)
    names = ["été 2024\\000.jpg", "写真/deep er/001.jpg", "zoo/000.JPG", "Zoo/001.jpg", "./apes/002.jpg"] * 2
    listed = [{"image": name, "caption": f"né {n}", "id": n, "box": [n, 2**20]} for n, name in enumerate(names)]
    write_files(folder, {"list.jsonl": json_lines(*listed)})
    for side in ("pairs/before/ü", "pairs/after/ü"):
        write_pairs(folder / side, 8)
    write_tars(folder / "tars" / "großer Teil")
    write_parquet(folder / "parquet")
    with tarfile.open(folder / "tars" / "old.tar", "w", format=tarfile.GNU_FORMAT, encoding="latin-1") as archive:
        for ending in ("jpg", "txt"):
            archive.add(folder / "tree" / "apes" / f"000.{ending}", f"café.{ending}")
    write_files(folder / "kohya", {f"{2 + n % 2}_sks dog/{n}.jpg": jpeg(n) for n in range(6)})


def makers(folder):
    def make(source, **more):
        return lambda: Loader(source, 2, image_size=16, crop=Crop(scale=(0.4, 1), flip=0.5), workers=2, **more)

    sides = {"source": "before", "target": Picture(Path("after"))}
    records = [{"image": path, "text": "a"} for path in sorted((folder / "tree").rglob("*.jpg"), key=str)]
    return {
        "mix": lambda: everything(folder / "mix", rank=0),
        "tree": make(folder / "tree", exclude=[folder / "tree" / "Zoo" / "001.jpg"]),
        "manifest": make(Source(folder / "list.jsonl", root=folder / "tree", columns=["id", "box"])),
        "records": make(Source(records, root=folder / "tree")),
        "pairs": make(Source(folder / "pairs", images=sides)),
        "kohya": make(folder / "kohya"),
        "tars": make(folder / "tars"),
        "pattern": make(str(folder / "tars" / "*" / "{000..002}.tar")),
        "parquet": make(folder / "parquet"),
    }


def cached(folder, encode):
    return Loader(folder / "tree", 2, image_size=16, cache=Cache(folder / "cache", latents=Encoder(encode, "corner")))


def described(batch):
    return [batch["key"], digests(batch)]


def run(folder, other=None):
    found = {}
    for name, make in makers(folder).items():
        loader, own = make(), found.setdefault(name, {"steps": []})
        for batch in loader:
            own["steps"].append(described(batch))
            if len(own["steps"]) == STEPS_BEFORE_SAVING:
                own["state"] = loader.state_dict()
        if other:
            (loader := make()).load_state_dict(other["sets"][name]["state"])
            own["resumed"] = list(map(described, loader))
    made, reused = cached(folder, lambda batch: batch["image"][:, :, :2, :2]).prepare()[:2]
    return json.loads(json.dumps({"sets": found, "made": made, "reused": reused, "routines": native.routines}))


if __name__ == "__main__":
    data, out, *others = map(Path, sys.argv[1:])
    out.write_text(json.dumps(run(data, *(json.loads(each.read_bytes()) for each in others))))
