"""The keys by which a changed epoch knows its samples, their hashes, and the comparison of two lists of them."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from loaders.plan.randomness import mix
from loaders.plan.rest import occurrences
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable

# The kinds of key, apart from a column's name.
BY_NAME = ""  # the first file's name within its source
NUMBERED = "#"  # the record's number
BY_PATH = "/"  # the path that the record gives

_HASHED_AT_ONCE = 1 << 15  # These stay in the CPU's cache.
_SEARCHED_AT_ONCE = 1 << 18
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def kind_of_key(table: SampleTable) -> str:
    if "key" in table.settings:
        return str(table.settings["key"]).rpartition(" ")[0]
    if table.is_numbered:
        return NUMBERED
    return BY_NAME if table.ids is None else BY_PATH


def keys_of(table: SampleTable, kind: str) -> Strings:
    return table.names if kind in (BY_NAME, NUMBERED) else table.keys


def packed(column: Strings, start: int, stop: int) -> memoryview:
    """Returns these rows' bytes, each with a zero after it."""
    return memoryview(column.data)[column.starts[start] : column.starts[stop]]


def key_hashes(keys: Strings, rows: Sequence[range] | None = None) -> np.ndarray:
    """Returns 64 bits for each key in these rows, or in all. Set records store them, so they must not change."""
    rows = rows or [range(len(keys))]
    hashes = np.empty(sum(map(len, rows)), np.uint64)
    done = 0
    for each in rows:
        for start in each[::_HASHED_AT_ONCE]:
            count = min(_HASHED_AT_ONCE, each.stop - start)
            hashes[done : done + count] = _hashes(keys, start, start + count)
            done += count
    return hashes


def _hashes(keys: Strings, start: int, stop: int) -> np.ndarray:
    """Hashes neighbouring keys all at once, eight bytes at a time."""
    data = b"".join([packed(keys, start, stop), bytes(8)])
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    places = keys.starts[start:stop] - keys.starts[start]
    left = np.diff(keys.starts[start : stop + 1]) - 1
    hashes = left.astype(np.uint64)
    going: Any = slice(None)
    while len(left):
        hashes[going] = mix(hashes[going] ^ (words[places] & _FIRST_BYTES[np.minimum(left, 8)]), 0)
        places = places + 8
        left = left - 8
        if left.min() <= 0:
            going = np.arange(len(hashes))[going][left > 0]
            places = places[left > 0]
            left = left[left > 0]
    return hashes


def distinct(hashes: np.ndarray) -> np.ndarray:
    """Tells apart, by their order, the rows that share a key. A table may list a file several times."""
    rising = np.sort(hashes)
    if (rising[1:] != rising[:-1]).all():
        return hashes
    before = occurrences(hashes)
    return np.where(before > 0, mix(hashes, before), hashes)


def look_up(wanted: np.ndarray, keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Returns the number of each wanted key, or -1 if it is not among `keys`."""
    wanted_order = np.argsort(wanted)
    rising = wanted[wanted_order]
    found = np.full(len(wanted), -1, numbers.dtype)
    # Sorted on both sides, the search stays in the CPU's cache.
    for part in np.array_split(np.argsort(keys), 1 + len(keys) // _SEARCHED_AT_ONCE):
        places = rising.searchsorted(keys[part]).clip(max=len(rising) - 1)
        is_found = rising[places] == keys[part]
        found[wanted_order[places[is_found]]] = numbers[part[is_found]]
    return found
