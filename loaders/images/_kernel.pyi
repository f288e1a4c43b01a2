"""The native kernel, which decodes, crops, resizes and writes many pictures in one call."""

import numpy as np

from loaders.images.colour import MatrixTables
from loaders.images.decode import Content

ROUTINES: str  # "avx2" or "portable": the fastest that this processor can run

def render(
    sources: tuple[Content, ...],
    numbers: np.ndarray,
    profiles: tuple[MatrixTables | None, ...],
    targets: tuple[np.ndarray, ...],
    values: np.ndarray,
    portable: bool,
    /,
) -> tuple[list[bool], tuple[float, float, float]]:
    """Runs a job for each source without the GIL. Returns which it took, and the seconds of its three stages.

    A source is a JPEG's bytes, a `PngRows`, (H, W, 3 or 4) pixels, or None to pass it over. Its row of float64 numbers
    has its box, its orientation, whether the filter is bicubic, and a JPEG's reduction. A profile is its tables, or
    None. `values` are what the 256 levels become in each of three channels. A declined job leaves its target as it was.
    """

def read_headers(files: list[object], /) -> bytes:
    """Returns a row of seven int64 for each file.

    They are the stored height and width, the area, EXIF's orientation, the number of components, and the start and end
    of the profile or zeros. The area is 0 unless it is a grey or colour JPEG that ends in its end marker, and has no
    profile in several parts.
    """

def measure_jpeg(file: bytes, /) -> tuple[int, int, bool] | None:
    """Returns the upright height and width, and whether the picture has to be turned.

    It returns None where `jpeg.read_header` would decline the file.
    """
