"""A ready list of batches -> checked sample numbers."""

from __future__ import annotations

import numbers
import os
from typing import Any

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json

_LISTS = (list, tuple, np.ndarray)


def read_pack_list(batches: Any, table: SampleTable) -> list[list[int]]:
    """`batches` is a list of lists of sample numbers or keys, or a JSON file of one."""
    where = "Packs.batches"
    if isinstance(batches, (str, os.PathLike)):
        where, batches = os.fspath(batches), read_json(batches)
    if not isinstance(batches, _LISTS) or not len(batches):
        raise DatasetError(f"{where} must be a list of batches, such as [[0, 3], [1, 2, 4]], not {batches!r:.80}")
    rows_by_key: dict[str, list[int]] = {}

    def sample(member: Any, batch: int) -> int:
        if isinstance(member, str):
            if not rows_by_key:
                for row, key in enumerate(table.names):
                    rows_by_key.setdefault(key, []).append(row)
            rows = rows_by_key.get(member, [])
            if len(rows) != 1:
                raise DatasetError(f"{where}, batch {batch}: {len(rows)} samples have the key {member!r}")
            return rows[0]
        if not isinstance(member, numbers.Integral) or isinstance(member, bool) or not 0 <= int(member) < len(table):
            raise DatasetError(f"{where}, batch {batch}: {member!r:.80} is no sample number from 0 to {len(table) - 1}")
        return int(member)

    packs = []
    for batch, members in enumerate(batches):
        if not isinstance(members, _LISTS) or not len(members):
            raise DatasetError(f"{where}, batch {batch}: must be a list of at least one sample, not {members!r:.80}")
        packs.append([sample(member, batch) for member in members])
    return packs
