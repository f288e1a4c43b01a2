"""Time and memory to the first batch, at a usual size and at ten times that. Exits with 1 if growth is not linear.

python -m benchmarks.growth
"""

from __future__ import annotations

import io
import json
import logging
import os
import statistics
import sys
import tarfile
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness import verdict
from loaders import Loader
from loaders.tokenizers import SimpleTokenizer

_LINEAR = 13  # times as much, for ten times the size
_ROUNDS = 3


def _picture() -> bytes:
    out = io.BytesIO()
    Image.new("RGB", (16, 16)).save(out, "PNG")
    return out.getvalue()


def _write_pair(folder: Path, caption: str = "a photo") -> Path:
    folder.mkdir()
    (folder / "0.png").write_bytes(_picture())
    (folder / "0.txt").write_text(caption)
    return folder


def sources_in_a_mix(folder: Path, count: int) -> Any:
    """Manifests of 40 pictures each, which share a root and so its remembered headers."""
    manifests, picture = [folder / f"{number}.jsonl" for number in range(count)], _picture()
    for manifest in manifests:
        names = [f"{manifest.stem}-{row}.png" for row in range(40)]
        for name in names:
            (folder / name).write_bytes(picture)
        manifest.write_text("".join(json.dumps({"image": name, "caption": "a photo"}) + "\n" for name in names))
    return manifests


def linked_folders(folder: Path, count: int) -> Any:
    """Each links to the five after it, in a ring."""
    for number in range(count):
        own = _write_pair(folder / str(number))
        for step in range(1, 6):
            (own / f"see_{step}").symlink_to(f"../{(number + step) % count}")
    return folder


def sparse_metadata(folder: Path, count: int) -> Any:
    """Each sample of a tar has a JSON field that no other has."""
    picture = _picture()
    with tarfile.open(folder / "0.tar", "w") as archive:
        for number in range(count):
            for ending, content in {"png": picture, "txt": b"a photo", "json": b'{"tag%d": 0.5}' % number}.items():
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return folder


def caption_length(folder: Path, count: int) -> Any:
    """The caption needs repairs, which is the tokenizer's slow path."""
    return _write_pair(folder / "photos", ("caf&eacute; &amp;amp; cr&egrave;me " * count)[:count])


CASES = {sources_in_a_mix: 30, linked_folders: 100, sparse_metadata: 2000, caption_length: 5000}


def first_batch(source: Any, tokenizer: Any) -> float:
    """In CPU seconds, with nothing indexed or remembered."""
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        start = time.process_time()
        next(iter(Loader(source, 1, buckets=[(16, 16)], tokenizer=tokenizer, workers=0)))
        return time.process_time() - start


def peak_megabytes(source: Any, tokenizer: Any) -> float:
    tracemalloc.start()
    first_batch(source, tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> int:
    logging.getLogger("loaders").setLevel(logging.ERROR)
    tokenizer, met = SimpleTokenizer(), []
    for write, usual in CASES.items():
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            sources = write(Path(small), usual), write(Path(large), 10 * usual)
            rounds = [[first_batch(source, tokenizer) for source in sources] for _ in range(_ROUNDS)]
            seconds = list(map(statistics.median, zip(*rounds)))
            memory = [peak_megabytes(source, tokenizer) for source in sources]
        print(f"{write.__name__.replace('_', ' ')}, {usual:,} and then {10 * usual:,}")
        for unit, (before, after) in {"s": seconds, "MB": memory}.items():
            met.append(verdict(f"{before:.3f} and {after:.3f} {unit}", after / before, _LINEAR, at_most=True))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
