"""Shards, a `datasets.Dataset`, CLIP's data and chats, beside their usual loaders. Exits with 1 if a bound is missed.

It needs the `bench` extra, and temporary space for two copies of a folder.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import datasets

from benchmarks import command, ours
from benchmarks.command import at_least, check_ratio, median_rate, print_rates
from benchmarks.harness import TURN_SECONDS, Call, Turn, take_turns
from benchmarks.shard_data import pack_photos
from loaders import Crop, Loader, Source

SIZE = 256
CLIP_SIZE = 224
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
EXTRA_COLUMNS = {
    "label": lambda row: row % 1000,
    "year": lambda row: 1990 + row % 35,
    "views": lambda row: row * row,
    "aesthetic": lambda row: row % 100 / 10,
    "similarity": lambda row: row % 7 / 7,
    "watermark": lambda row: row % 3 / 3,
    "is_safe": lambda row: row % 9 > 0,
    "box": lambda row: [row, row, 2.5 * row, 3.5 * row],
    "url": lambda row: f"https://example.com/{row}.jpg",
    "tags": lambda row: ["photo", "outdoors", "colour"][: row % 4],
}

datasets.disable_progress_bars()


def time_and_print(title: str, loaders: dict[str, Call], rounds: int) -> dict[str, list[Turn]]:
    turns = take_turns(loaders, rounds, TURN_SECONDS, warm_up=2 * TURN_SECONDS)
    print_rates(title, turns)
    return turns


def compare_shards(args: argparse.Namespace, scratch: Path) -> list[bool]:
    tars = scratch / "tars"
    parquet = scratch / "parquet"
    pack_photos(args.coco, tars, parquet)
    loaders = {
        "WebDataset": Call("benchmarks.with_webdataset:webdataset_loader", tars, SIZE),
        "tars": Call("benchmarks.ours:ColdEpochs", tars, SIZE),
        "Parquet": Call("benchmarks.ours:ColdEpochs", parquet, SIZE),
        "folder": Call("benchmarks.ours:ColdEpochs", args.coco, SIZE),
    }
    turns = take_turns(loaders, args.rounds)  # A turn is a whole epoch.
    print_rates(f"coco -> {SIZE} px", turns)
    rate = {name: median_rate(turns[name]) for name in loaders}
    return [
        at_least("tars over WebDataset", rate["tars"] / rate["WebDataset"], 2),
        at_least("tars over our folder", rate["tars"] / rate["folder"], 0.95),
    ]


def save_dataset(folder: Path, destination: Path) -> None:
    """Saves the photos with all of their captions, and with the extra columns."""
    photos = sorted(folder.glob("*.jpg"))
    columns = {}
    for name, value_of in EXTRA_COLUMNS.items():
        columns[name] = [value_of(row) for row in range(len(photos))]
    columns["image"] = [{"bytes": photo.read_bytes(), "path": photo.name} for photo in photos]
    columns["caption"] = [photo.with_suffix(".txt").read_text().splitlines() for photo in photos]
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk(destination)


def dataset_loader(folder: Path, columns: list[str]) -> Loader:
    return ours.loader(Source(datasets.load_from_disk(folder), columns=columns), SIZE)


def compare_dataset(args: argparse.Namespace, scratch: Path) -> list[bool]:
    save_dataset(args.coco, scratch)
    loaders = {
        "with_transform": Call("benchmarks.with_datasets:transformed_loader", scratch, SIZE),
        "folder": Call("benchmarks.ours:loader", args.coco, SIZE),
        "Dataset": Call("benchmarks.sources:dataset_loader", scratch, []),
        "ten more columns": Call("benchmarks.sources:dataset_loader", scratch, list(EXTRA_COLUMNS)),
    }
    turns = time_and_print(f"coco -> {SIZE} px", loaders, args.rounds)
    return [
        check_ratio(turns, "Dataset", "folder", 0.9),
        check_ratio(turns, "Dataset", "with_transform", 3),
        check_ratio(turns, "ten more columns", "Dataset", 0.95),
    ]


def clip_loader(tars: Path) -> Loader:
    """Returns our loader with open_clip's own crop, filter, normalisation and ids."""
    crop = Crop(scale=(0.9, 1), ratio=(3 / 4, 4 / 3), interpolation="bicubic")
    settings = {"dtype": "float32", "normalize": (CLIP_MEAN, CLIP_STD), "tokenizer": "clip", "text_len": None}
    return ours.loader(tars, CLIP_SIZE, crop=crop, **settings)


def compare_clip(args: argparse.Namespace, scratch: Path) -> list[bool]:
    tars = scratch / "tars"
    pack_photos(args.web, tars, scratch / "parquet")
    samples = len(list(args.web.glob("*.jpg")))
    loaders = {
        "open_clip": Call("benchmarks.with_open_clip:loader", tars, samples, CLIP_SIZE),
        "Loader": Call("benchmarks.sources:clip_loader", tars),
    }
    turns = time_and_print(f"web in tars -> {CLIP_SIZE} px, with random crops", loaders, args.rounds)
    return [check_ratio(turns, "Loader", "open_clip", 5)]


def compare_chats(args: argparse.Namespace, scratch: Path) -> list[bool]:
    from benchmarks.with_processor import save_chats  # The other parts' processes need no transformers.

    save_chats(args.coco, scratch)
    loaders = {
        "DataLoader": Call("benchmarks.with_processor:torch_loader", scratch),
        "processes": Call("benchmarks.with_processor:our_loader", scratch, processes=True),
        "threads": Call("benchmarks.with_processor:our_loader", scratch, processes=False),
    }
    turns = time_and_print("coco as chats, with LLaVA's processor", loaders, args.rounds)
    return [check_ratio(turns, "processes", "DataLoader", 1), check_ratio(turns, "threads", "DataLoader", 1)]


PARTS = {"shards": compare_shards, "dataset": compare_dataset, "clip": compare_clip, "chats": compare_chats}


def main() -> int:
    parser = command.make_parser(__doc__, PARTS, rounds=7)
    command.add_folders(parser, "coco", "web")
    args = parser.parse_args()
    command.print_setup(args.rounds)
    bounds_met = []
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            bounds_met += PARTS[name](args, Path(scratch))
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
