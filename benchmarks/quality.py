"""How close our pixels are to Pillow's full decode, centre crop and bilinear resize."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import verdict
from loaders import Decoding, Loader

PSNR_OF_EQUAL_IMAGES = 100.0
_WORK = {"coco": (80, (128, 256)), "web": (80, (256,)), "photos": (24, (128, 256, 512)), "png": (24, (512,))}


def psnr_against_pillow(folder: Path, size: int, images: int) -> list[float]:
    """For the first `images` of the folder. Pillow applies no colour profile, so neither do we."""
    loader = Loader(folder, 1, image_size=size, dtype="uint8", shuffle=False, decoding=Decoding(srgb=False))
    scores = []
    for batch in itertools.islice(loader, images):
        with Image.open(folder / batch["key"][0]) as image:
            side = min(image.size)
            left, top = (image.width - side) // 2, (image.height - side) // 2
            square = image.convert("RGB").crop((left, top, left + side, top + side))
        expected = np.asarray(square.resize((size, size), Image.Resampling.BILINEAR), np.float64)
        error = np.mean((batch["image"][0].permute(1, 2, 0).numpy() - expected) ** 2)
        scores.append(float(10 * np.log10(255**2 / error)) if error else PSNR_OF_EQUAL_IMAGES)
    return scores


def check_quality(folders: dict[str, Path]) -> bool:
    print("\nPSNR against Pillow")
    results = []
    for name, (images, sizes) in _WORK.items():
        for size in sizes:
            scores = psnr_against_pillow(folders[name], size, images)
            results.append(verdict(f"{name} -> {size} px, median", float(np.median(scores)), 40))
            results.append(verdict(f"{name} -> {size} px, lowest", min(scores), 35))
    return all(results)
