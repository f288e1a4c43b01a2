"""A loader that is dropped lets go of its workers, files and memory at once, without the garbage collector."""

import contextlib
import gc
import weakref

import pytest

from loaders import Loader, LoaderError, get_data
from loaders.running.read_ahead import fetchers_of
from tests.helpers import dalle_configs, eventually, worker_threads, write_files, write_pairs
from tests.shards import write_parquet, write_tars


def failing(image):
    raise ValueError("a user's bug")


def damaged(folder):
    return write_files(write_pairs(folder, 24, damaged={1, 9}), {"002.jpg": b"", "003.txt": "", "004.jpg": "<html>"})


BUILDERS = {
    "threads": lambda own: Loader(damaged(own), 4, buckets=True),
    "no workers": lambda own: Loader(damaged(own), 4, workers=0),
    "processes": lambda own: Loader(damaged(own), 4, processes=True),
    "an error": lambda own: Loader(damaged(own), 4, transform=failing),
    "an error in a process": lambda own: Loader(damaged(own), 4, transform=failing, processes=True),
    "a cache": lambda own: Loader(damaged(own / "set"), 4, cache=own / "cache"),
    "tars": lambda own: Loader(write_tars(own), 4),
    "parquet": lambda own: Loader(write_parquet(own), 4),
    "get_data": lambda own: get_data(dalle_configs(damaged(own)), None, 16),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_nothing_outlives_its_loader(tmp_path, kind):
    loader = BUILDERS[kind](tmp_path)
    builder = loader._cursor.feed.builder
    fetcher = fetchers_of(builder.catalog).get(0)
    held = [weakref.ref(each) for each in (builder, builder.fields[0], fetcher) if each is not None]
    gc.collect()
    gc.disable()
    try:
        with contextlib.suppress(LoaderError):
            list(loader)
            next(iter(loader))
        del loader, builder, fetcher
        assert eventually(lambda: not any(each() for each in held) and not worker_threads())
    finally:
        gc.enable()
