"""The form of a stored entry whose arrays' shapes are not known beforehand.

It starts with little-endian int64: the number of arrays, and then each one's number of axes and their lengths. The
arrays follow, each padded to whole words.
"""

from __future__ import annotations

import math
from typing import Iterable, Sequence

import numpy as np

_WORD = np.dtype("<i8")


def with_shapes(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the parts of an entry that holds these contiguous arrays."""
    header = [len(arrays)]
    for array in arrays:
        header += [array.ndim, *array.shape]
    return [np.array(header, _WORD), *arrays]


def arrays_in(entry: np.ndarray, dtypes: Iterable[np.dtype]) -> list[np.ndarray]:
    """Returns views of the arrays in an entry's bytes, which have these types."""
    words = entry.view(_WORD)
    shapes = []
    word = 1
    for _ in range(words.item(0)):
        axes = words.item(word)
        shapes.append(words[word + 1 : word + 1 + axes].tolist())
        word += 1 + axes
    arrays = []
    start = word * _WORD.itemsize
    for shape, dtype in zip(shapes, dtypes):
        length = math.prod(shape) * dtype.itemsize
        arrays.append(entry[start : start + length].view(dtype).reshape(shape))
        start += length + -length % _WORD.itemsize
    return arrays
