"""How close our pixels are to Pillow's full decode, centre crop and bilinear resize. Exits with 1 at a missed bound."""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import command
from benchmarks.command import at_least
from loaders import Decoding, Loader

PSNR_OF_EQUAL_IMAGES = 100.0
SIZES = {"coco": (128, 256), "web": (256,), "photos": (128, 256, 512), "png": (512,)}
DISTINCT_PICTURES = {"coco": 80, "web": 80, "photos": 24, "png": 24}  # A folder's later files repeat these.


def pillow_square(path: Path, size: int) -> np.ndarray:
    with Image.open(path) as image:
        side = min(image.size)
        left = (image.width - side) // 2
        top = (image.height - side) // 2
        square = image.convert("RGB").crop((left, top, left + side, top + side))
    return np.asarray(square.resize((size, size), Image.Resampling.BILINEAR), np.float64)


def psnr(pixels: np.ndarray, expected: np.ndarray) -> float:
    error = np.mean((pixels - expected) ** 2)
    if error == 0:
        return PSNR_OF_EQUAL_IMAGES
    return float(10 * np.log10(255**2 / error))


def scores_against_pillow(folder: Path, size: int, count: int) -> list[float]:
    """Returns the PSNR of the folder's first pictures. Pillow applies no colour profile, so neither do we."""
    loader = Loader(folder, 1, image_size=size, dtype="uint8", shuffle=False, decoding=Decoding(srgb=False))
    scores = []
    for batch in itertools.islice(loader, count):
        pixels = batch["image"][0].permute(1, 2, 0).numpy()
        scores.append(psnr(pixels, pillow_square(folder / batch["key"][0], size)))
    return scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_folders(parser, *SIZES)
    args = parser.parse_args()
    bounds_met = []
    for name, sizes in SIZES.items():
        for size in sizes:
            scores = scores_against_pillow(getattr(args, name), size, DISTINCT_PICTURES[name])
            bounds_met.append(at_least(f"{name} -> {size} px, median dB", statistics.median(scores), 40))
            bounds_met.append(at_least(f"{name} -> {size} px, lowest dB", min(scores), 35))
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
