from typing import Any

ROUTINES: str  # "avx2" or "portable": the fastest that this processor can run

def render(jobs: tuple[Any, ...], portable: bool, /) -> tuple[list[bool], tuple[float, float, float]]:
    """Runs the jobs without the GIL. Returns which it took, and the seconds of decoding, resizing and writing.

    A job is (source, box, orientation, bicubic, profile's tables or None, target, values). Its source is a JPEG's
    (bytes, reduction), a `PngRows`, or (H, W, 3 or 4) pixels. A job that is declined leaves its target as it was.
    """

def measure_jpeg(file: bytes, /) -> tuple[int, int, bool] | None:
    """The upright height and width, and whether it has to be turned. None where `jpeg.read_header` would decline."""
