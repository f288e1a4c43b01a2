"""Decodes and resizes several JPEGs with next to no Python between the calls.

Each call pushes the interpreter out of the CPU's cache, and Python that follows one runs several times slower, with
the GIL held. So all else is done before or after, for all of the pictures at once.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any, Sequence

import numpy as np

from loaders.images import jpeg
from loaders.images.crop import Size
from loaders.images.decode import Decode, JpegDecode
from loaders.images.resize import finish_resized, resize_in_place


def run_jpegs(work: Sequence[tuple[Decode, Size]], interpolation: str) -> tuple[list[np.ndarray | None], float, float]:
    """What `resize_padded` would give for each, or None where it has to be asked. Then the seconds in each stage."""
    start = perf_counter()
    plain = [
        (place, decode, output)
        for place, (decode, output) in enumerate(work)
        if isinstance(decode, JpegDecode) and not decode.colour.fault
    ]
    memory = np.empty(max([jpeg.memory_bytes(decode.shape) for _, decode, _ in plain], default=0), np.uint8)
    calls = []
    for place, decode, output in plain:
        region = decode.region(memory)
        resize = resize_in_place(region, output, interpolation)
        if resize is not None:
            calls.append((jpeg.decoder(decode.data, decode.least, memory), decode.shape, *resize, region, place))

    done: list[Any] = []
    decoding = 0.0
    for call in calls:
        before = perf_counter()
        try:
            if call[0]().shape == call[1]:
                decoding += perf_counter() - before
                done.append((call, call[2]()))
        except ValueError:
            pass

    results: list[np.ndarray | None] = [None] * len(work)
    for (*_, plan, region, place), resized in done:
        results[place] = finish_resized(region, plan, resized)
    return results, decoding, perf_counter() - start - decoding
