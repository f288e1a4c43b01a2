"""`CachedRagged` around a field that knows nothing of it."""

import numpy as np
import pytest
import torch

from loaders import Loader
from loaders.cache.cached import CachedRagged
from loaders.cache.finder import Finder
from loaders.cache.folder import Folder
from loaders.cache.store import Store
from loaders.fields.field import Entry, Field, map_cells
from loaders.running.builder import Builder
from tests.helpers import write_pairs

TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)


class Cells(Field):
    """Gives each sample its cell."""

    files = ("image",)

    def __init__(self, cells):
        self.cells = cells
        self.made = 0

    def entries(self, shape):
        return {"cell": Entry(ragged=torch.float32)}

    def fill(self, rows):
        for row in rows.pending():
            self.made += 1
            rows.arrays["cell"][row] = self.cells[rows.slots.samples[row]]


def delivered(data, cache, field, is_list):
    plain = Loader(data, 1)._cursor.feed.builder
    finder = Finder(Store(Folder(cache, None), "cells", {}), field.files, lambda rows: [""] * len(rows))
    builder = Builder([CachedRagged(field, finder, TABLE.dtype, is_list)], plain.catalog, plain.arrangement)
    return [builder.one(sample).lists["cell"][0] for sample in range(len(field.cells))]


def described(cells):
    return map_cells(lambda array: (tuple(array.shape), array.tolist()), (np.ndarray, torch.Tensor), cells)


@pytest.mark.parametrize(
    "cells, is_list",
    [
        ([TABLE, TABLE[:, 1], TABLE.T, TABLE[:0], TABLE[1, 1, ...], None], False),
        ([[TABLE, TABLE[0]], [TABLE[:1]], []], True),
    ],
)
def test_arrays_of_any_shape_are_made_once_and_come_back_as_they_were(tmp_path, routines, cells, is_list):
    data = write_pairs(tmp_path / "set", len(cells))
    field = Cells(cells)
    for _ in range(2):
        assert described(delivered(data, tmp_path / "cache", field, is_list)) == described(cells)
    assert field.made == len(cells)


def test_an_array_of_another_type_is_not_stored(tmp_path):
    with pytest.raises(TypeError, match="int32"):
        delivered(write_pairs(tmp_path / "set", 1), tmp_path / "cache", Cells([TABLE.astype(np.int32)]), False)
