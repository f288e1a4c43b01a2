"""Draws a small captioned dataset, so that there is something to load on a fresh machine."""

from __future__ import annotations

import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

from loaders import system
from loaders.errors import StorageError
from loaders.storage.user_cache import cache_folder

DEMO_SIZE = 512
_COLOURS = {
    "red": (214, 48, 49),
    "orange": (243, 140, 30),
    "yellow": (250, 215, 50),
    "green": (46, 160, 80),
    "blue": (40, 100, 215),
    "purple": (135, 70, 185),
    "white": (245, 245, 245),
    "black": (25, 25, 25),
}
_SIDES = {"circle": 64, "triangle": 3, "square": 4, "hexagon": 6}
_RADII = {"small": 50, "large": 100}
_OFFSETS = {  # from the middle of the picture, in pixels
    "top left": (-120, -120),
    "top right": (120, -120),
    "middle": (0, 0),
    "bottom left": (-120, 120),
    "bottom right": (120, 120),
}
_CANVASES = ((640, 480), (480, 640), (512, 512))


def demo_folder() -> Path:
    """Returns the folder of a small dataset to try things on: 512 drawings of shapes, with two captions each.

    It is drawn into the user's cache folder at first use, which takes a few seconds. Nothing is downloaded.

    Raises:
        StorageError: The folder cannot be written.

    Example:
        ```python
        from loaders import Loader, demo_folder

        batch = next(iter(Loader(demo_folder(), 4)))
        print(batch["caption"])
        ```
    """
    folder = cache_folder() / "demo-1"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The rename keeps an interrupted run, or a second rank, from seeing half a set.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            _draw_set(draft)
            system.replace(draft, folder)
    except OSError as error:
        if not folder.is_dir():  # Otherwise another process was quicker.
            raise StorageError(
                f"cannot write the demo set to {folder}: {error.strerror}; set XDG_CACHE_HOME to a writable folder"
            ) from error
    return folder


def _draw_set(folder: Path) -> None:
    """Makes the folder, with the same pictures and captions every time."""
    folder.mkdir()
    rng = random.Random(0)
    for number in range(DEMO_SIZE):
        colour, background = rng.sample(list(_COLOURS), 2)
        shape = rng.choice(list(_SIDES))
        size = rng.choice(list(_RADII))
        position = rng.choice(list(_OFFSETS))
        image = Image.new("RGB", rng.choice(_CANVASES), _COLOURS[background])
        centre = [side / 2 + offset for side, offset in zip(image.size, _OFFSETS[position])]
        ImageDraw.Draw(image).regular_polygon((*centre, _RADII[size]), _SIDES[shape], fill=_COLOURS[colour])
        image.filter(ImageFilter.SMOOTH).save(folder / f"{number:04d}.jpg", quality=90)
        (folder / f"{number:04d}.txt").write_bytes(
            f"A {size} {colour} {shape} in the {position} of the {background} picture\n"
            f"a {size} {colour} {shape} on {background}, {position}\n".encode()
        )
