"""The keys by which a changed epoch knows its samples, their hashes, and the comparison of two lists of them."""

from __future__ import annotations

from typing import Sequence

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
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)  # masks for 0 to 8 bytes


def kind_of_key(table: SampleTable) -> str:
    """Returns what a table's keys are: the name of the user's column, or one of the kinds above."""
    if "key" in table.settings:
        column, _, _digest = str(table.settings["key"]).rpartition(" ")
        return column
    if table.is_numbered:
        return NUMBERED
    return BY_NAME if table.ids is None else BY_PATH


def keys_of(table: SampleTable, kind: str) -> Strings:
    """Returns a table's keys of this kind."""
    return table.names if kind in (BY_NAME, NUMBERED) else table.keys


def packed(column: Strings, start: int, stop: int) -> memoryview:
    """Returns these rows' bytes, each with a zero after it."""
    return memoryview(column.data)[column.starts[start] : column.starts[stop]]


def key_hashes(keys: Strings, rows: Sequence[range] | None = None) -> np.ndarray:
    """Returns 64 bits for each key in these rows, or in all. Set records store them, so they must not change."""
    rows = rows or [range(len(keys))]
    hashes = np.empty(sum(map(len, rows)), np.uint64)
    done = 0
    for block in rows:
        for start in range(block.start, block.stop, _HASHED_AT_ONCE):
            count = min(_HASHED_AT_ONCE, block.stop - start)
            hashes[done : done + count] = _hashes(keys, start, start + count)
            done += count
    return hashes


def _hashes(keys: Strings, start: int, stop: int) -> np.ndarray:
    """Hashes neighbouring keys all at once. Each hash starts as its key's length, and takes in eight bytes a round."""
    data = b"".join([packed(keys, start, stop), bytes(8)])
    word_at = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # the eight bytes from each offset on
    offsets = keys.starts[start:stop] - keys.starts[start]
    bytes_left = np.diff(keys.starts[start : stop + 1]) - 1
    hashes = bytes_left.astype(np.uint64)
    unfinished: slice | np.ndarray = slice(None)  # A slice is quicker, while no key has ended.
    while len(bytes_left):
        words = word_at[offsets] & _FIRST_BYTES[np.minimum(bytes_left, 8)]
        hashes[unfinished] = mix(hashes[unfinished] ^ words, 0)
        offsets = offsets + 8
        bytes_left = bytes_left - 8
        if bytes_left.min() <= 0:
            goes_on = bytes_left > 0
            unfinished = np.arange(len(hashes))[unfinished][goes_on]
            offsets = offsets[goes_on]
            bytes_left = bytes_left[goes_on]
    return hashes


def distinct(hashes: np.ndarray) -> np.ndarray:
    """Returns the hashes with the rows that share a key told apart by their order.

    A table may list a file several times.
    """
    rising = np.sort(hashes)
    if (rising[1:] != rising[:-1]).all():
        return hashes
    before = occurrences(hashes)
    return np.where(before > 0, mix(hashes, before), hashes)


def look_up(queries: np.ndarray, keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Returns, for each query, the number that goes with it among `keys`, or -1 if it is not among them."""
    query_order = np.argsort(queries)
    sorted_queries = queries[query_order]
    answers = np.full(len(queries), -1, numbers.dtype)
    # Sorted on both sides, the search stays in the CPU's cache.
    for part in np.array_split(np.argsort(keys), 1 + len(keys) // _SEARCHED_AT_ONCE):
        nearest = sorted_queries.searchsorted(keys[part]).clip(max=len(queries) - 1)
        is_match = sorted_queries[nearest] == keys[part]
        answers[query_order[nearest[is_match]]] = numbers[part[is_match]]
    return answers
