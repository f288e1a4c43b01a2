"""Runs a cache's encoder on the rows of a batch that have no entry yet."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from loaders.cache.results import Inputs, Results
from loaders.engine.batch import Batch


class Unencoded(NamedTuple):
    name: str  # for errors
    keys: Sequence[Any]  # the first identifies the entry
    size: tuple[int, int] = (0, 0)
    planes: Sequence[Any] = ()


def encode_rows(
    results: Results, label: str, batch: Batch, waiting: Mapping[int, Unencoded], inputs: Callable[[list[int]], Inputs]
) -> int:
    """Rows that share an entry are encoded once. Returns how many entries could not be kept."""
    if not waiting:
        return 0
    start, distinct = perf_counter(), {each.keys[0]: row for row, each in waiting.items()}
    names, keys, sizes, _ = zip(*[waiting[row] for row in distinct.values()])
    encoded = results.encode(label, inputs(list(distinct.values())), names, keys[0][0])
    kept = results.keep(encoded, keys, sizes)
    places = {key: place for place, key in enumerate(distinct)}
    for name, result in encoded.items():
        batch.tensors[name][list(waiting)] = result[[places[each.keys[0]] for each in waiting.values()]]
    batch.stats.kept += kept
    batch.stats.encode += perf_counter() - start
    return len(distinct) - kept
