"""Reads and checks a user's ready list of batches."""

from __future__ import annotations

import numbers
import os
from collections import defaultdict
from typing import Any

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import read_json


def read_pack_list(batches: Any, table: SampleTable) -> list[list[int]]:
    """Returns each batch's rows of the table. `batches` is a list of lists of rows or keys, or a JSON file of one."""
    name = "Packs.batches"
    if isinstance(batches, (str, os.PathLike)):
        name = os.fspath(batches)
        batches = read_json(batches)
    if not _is_filled_list(batches):
        raise DatasetError(f"{name} must be a list of batches, such as [[0, 3], [1, 2, 4]], not {batches!r:.80}")
    rows_by_key: dict[str, list[int]] = defaultdict(list)  # It is filled when the first key is met.

    def row_of(member: Any, where: str) -> int:
        if isinstance(member, str):
            if not rows_by_key:
                for row, key in enumerate(table.names):
                    rows_by_key[key].append(row)
            rows = rows_by_key[member]
            if len(rows) != 1:
                raise DatasetError(f"{where}: {len(rows)} samples have the key {member!r}")
            return rows[0]
        is_integer = isinstance(member, numbers.Integral) and not isinstance(member, bool)
        if not is_integer or not 0 <= member < len(table):
            raise DatasetError(f"{where}: {member!r:.80} is no sample number from 0 to {len(table) - 1}")
        return int(member)

    packs = []
    for index, members in enumerate(batches):
        where = f"{name}, batch {index}"
        if not _is_filled_list(members):
            raise DatasetError(f"{where}: must be a list of at least one sample, not {members!r:.80}")
        packs.append([row_of(member, where) for member in members])
    return packs


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, np.ndarray)) and len(value) > 0
