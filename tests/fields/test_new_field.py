"""A new kind of entry is one class, which the builder, the cache and a device's last step all take as it is."""

import numpy as np
import pytest
import torch

from loaders import Loader
from loaders.cache.cached import Cached
from loaders.cache.finder import Finder
from loaders.cache.folder import Folder
from loaders.cache.store import Store
from loaders.errors import DamagedContent
from loaders.fields.field import Entry, Field
from loaders.running.builder import Builder
from tests.everything import everything, write_everything
from tests.helpers import epochs, rows, write_pairs
from tests.sets import Set, make
from tests.sources.test_entries_in_every_layout import everything as every_entry


class Tail(Field):
    """The last bytes of a sample's first file."""

    files = ("image",)

    def __init__(self):
        self.made = 0

    def entries(self, shape):
        return {"tail": Entry((5,), torch.uint8)}

    def fill(self, rows):
        for row, content in rows.read("image").items():
            self.made += 1
            rows.arrays["tail"][row] = list(content[-5:])


class Whole(Field):
    """A file's bytes, of which the device makes their sum."""

    def entries(self, shape):
        return {"bytes": Entry(ragged=torch.uint8)}

    def fill(self, rows):
        for row, content in rows.read("image").items():
            rows.arrays["bytes"][row] = np.frombuffer(bytearray(content), np.uint8)
            if rows.arrays["key"][row] == "001.jpg":
                rows.fail(row, DamagedContent("it is the second"), "image")

    def finish_on_device(self, batch):
        batch["sum"] = torch.stack([each.sum() for each in batch.pop("bytes")])


def builder_of(folder, field):
    plain = Loader(folder, 1)._cursor.feed.builder
    return Builder([field], plain.catalog, plain.arrangement)


def test_the_cache_wraps_a_field_that_knows_nothing_of_it(tmp_path, settled):
    data, field = write_pairs(tmp_path / "set", 3), Tail()
    for _ in range(2):
        finder = Finder(
            Store(Folder(tmp_path / "cache", None), "tails", {}), field.files, lambda rows: [""] * len(rows)
        )
        builder = builder_of(data, Cached(field, finder))
        for sample in range(3):
            tail = builder.one(sample).tensors["tail"][0]
            assert bytes(tail.tolist()) == (data / f"00{sample}.jpg").read_bytes()[-5:]
    assert field.made == 3


def test_a_ragged_entry_gets_substitutes_and_is_finished_on_the_device(tmp_path):
    builder = builder_of(write_pairs(tmp_path, 2), Whole())
    batch = builder.for_transfer().one(1)
    builder.finish_on_device(batch)
    assert batch.as_dict()["sum"].tolist() == [sum((tmp_path / "000.jpg").read_bytes())]
    assert batch.damage["001.jpg"].path == (tmp_path / "001.jpg").as_posix()


@pytest.mark.parametrize("is_cached", [False, True])
def test_every_field_finishes_on_a_device_what_it_would_have_made_on_the_host(tmp_path, is_cached):
    source = every_entry(Set("records", tmp_path))
    loader = make(source, dtype="bfloat16", value_range=(-1, 1), cache=tmp_path / "cache" if is_cached else None)
    feed, start = loader._cursor.feed, loader._cursor.position
    staged = list(feed.for_transfer.fill(feed.slots(start)))
    assert {batch.tensors["image"].dtype for batch in staged} == {torch.uint8}
    assert {batch.lists["refs"][0][0].dtype for batch in staged} == {torch.uint8}
    for batch in staged:
        feed.builder.finish_on_device(batch)
    assert [rows(batch.as_dict()) for batch in staged] == epochs(loader)


@pytest.mark.parametrize("world_size", [1, 2])
def test_in_a_fixed_pass_each_sample_is_valid_once_and_filler_comes_last(tmp_path, world_size):
    write_everything(tmp_path)
    settings = {"source": tmp_path / "a", "fixed": True, "exclude": ["000.jpg", "007.jpg"]}
    loaders = [everything(tmp_path, world_size, rank, **settings) for rank in range(world_size)]
    steps = [step for loader in loaders for step in epochs(loader)]
    keys = sorted(row["key"] for step in steps for row in step if row["valid"])
    assert keys == [f"{n:03d}.jpg" for n in range(17) if n not in (0, 7, 2, 10, 5)]
    for step in steps:
        assert [row["valid"] for row in step] == sorted((row["valid"] for row in step), reverse=True)
