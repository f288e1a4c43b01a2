"""Writes shards. Sample n's caption ends with n."""

import io
import json
import tarfile

from loaders import Loader, Shards, Source
from tests.helpers import encoded, picture

SIZES = [(48, 64), (64, 48), (56, 56)]
BUCKETS = [(12, 20), (20, 12), (16, 16)]


def jpeg(n, scale=1):
    height, width = SIZES[n % 3]
    return encoded(picture(width * scale, height * scale, seed=n, grain=2), quality=90)


def tar_bytes(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            data = content.encode() if isinstance(content, str) else content
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def sample_members(numbers, scale=1):
    for n in numbers:
        record = json.dumps({"score": n, "language": ["en", "de"][n % 2]})
        yield from {f"{n:05d}.jpg": jpeg(n, scale), f"{n:05d}.json": record, f"{n:05d}.txt": f"photo {n}"}.items()


def write_tars(folder, shards=4, each=10, scale=1):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        members = sample_members(range(shard * each, (shard + 1) * each), scale)
        (folder / f"{shard:03d}.tar").write_bytes(tar_bytes(members))
    return folder


def write_parquet(folder, shards=4, each=10, group=4):
    import pyarrow.parquet

    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        numbers = range(shard * each, (shard + 1) * each)
        rows = [
            {
                "image": {"bytes": jpeg(n), "path": f"{n:05d}"},
                "text": f"photo {n}",
                "score": n,
                "language": ["en", "de"][n % 2],
            }
            for n in numbers
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard:03d}.parquet", group)
    return folder


def make(path, batch_size=4, shards=None, **changes):
    source = path if isinstance(path, (Source, list)) else Source(path, shards=Shards(**shards or {}))
    settings = {"image_size": 16, "dtype": "uint8", "tokenizer": "simple", "text_len": 8, "workers": 2}
    return Loader(source, batch_size, **{**settings, **changes})


def numbers_in(loader):
    return sorted(int(caption.split()[-1]) for batch in loader for caption in batch["caption"])
