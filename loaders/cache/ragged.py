"""The form of a stored entry whose arrays' shapes are not known beforehand.

It starts with little-endian int64: the number of arrays, and then each one's number of axes and their lengths. The
arrays follow, each padded to whole words.
"""

from __future__ import annotations

import math
from typing import Iterable, Sequence

import numpy as np

from loaders.cache.data_file import padding
from loaders.cache.records import LENGTH, WORD
from loaders.cache.store import Store


def with_shapes(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the parts of an entry that holds these contiguous arrays."""
    header = [len(arrays)]
    for array in arrays:
        header += [array.ndim, *array.shape]
    return [np.array(header, WORD), *arrays]


def read_arrays(store: Store, records: np.ndarray, dtypes: Iterable[np.dtype]) -> dict[int, list[np.ndarray]]:
    """Returns the arrays of each row whose record leads to a valid entry. `dtypes` are those of one entry's arrays."""
    arrays = {}
    for row, length in enumerate(records[:, LENGTH].tolist()):
        entry = np.empty(length, np.uint8)
        if length and store.gather(records[row : row + 1], [entry]):
            arrays[row] = _arrays_in(entry, dtypes)
    return arrays


def _arrays_in(entry: np.ndarray, dtypes: Iterable[np.dtype]) -> list[np.ndarray]:
    """Returns views of the arrays in an entry's bytes, which have these types."""
    words = entry.view(WORD)
    shapes = []
    position = 1
    for _ in range(words.item(0)):
        axes = words.item(position)
        position += 1
        shapes.append(words[position : position + axes].tolist())
        position += axes
    arrays = []
    start = position * WORD.itemsize
    for shape, dtype in zip(shapes, dtypes):
        length = math.prod(shape) * dtype.itemsize
        arrays.append(entry[start : start + length].view(dtype).reshape(shape))
        start += length + padding(length)
    return arrays
