"""Reads that never return. Opening a named pipe blocks as a dead mount does."""

import builtins
import contextlib
import os
import threading
import time

import pytest

from loaders import Loader, TextImageDataset
from loaders.errors import SettingError, StorageError
from loaders.parallel import threads
from loaders.storage.paths import files_among
from tests.helpers import epochs, json_lines, write_files, write_pairs
from tests.shards import write_parquet, write_tars


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("LOADERS_READ_TIMEOUT", "1")


@contextlib.contextmanager
def stalled(path):
    away = path.rename(path.with_name(".away"))
    os.mkfifo(path)
    try:
        yield
    finally:
        writer = os.open(path, os.O_RDWR)  # lets the readers go
        away.replace(path)
        os.close(writer)


@contextlib.contextmanager
def stalled_call(name, ending):
    released = threading.Event()
    call = getattr(os, name)

    def blocking(path, *rest, **more):
        if str(path).endswith(ending):
            released.wait()
        return call(path, *rest, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, name, blocking)
        try:
            yield
        finally:
            released.set()


@pytest.mark.parametrize(
    "name, workers", [("009.jpg", {"workers": 2}), ("009.txt", {"workers": 0}), ("009.jpg", {"processes": True})]
)
def test_it_names_the_file_and_the_run_can_go_on(tmp_path, name, workers):
    loader = Loader(write_pairs(tmp_path, 12), 4, image_size=8, shuffle=False, **workers)
    unbroken = epochs(Loader(tmp_path, 4, image_size=8, shuffle=False))
    with stalled(tmp_path / name), pytest.raises(StorageError, match=f"{name} has stalled for 1 s"):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert epochs(loader) == unbroken[2:]


def test_in_a_map_style_dataset(tmp_path):
    dataset = TextImageDataset(write_pairs(tmp_path, 2))
    with stalled(tmp_path / "001.jpg"), pytest.raises(StorageError, match="001.jpg has stalled"):
        dataset[1]


@pytest.mark.parametrize("write, name", [(write_tars, "001.tar"), (write_parquet, "001.parquet")])
def test_in_a_shard(tmp_path, write, name):
    loader = Loader(write(tmp_path, 2), 4, image_size=8)
    with stalled(tmp_path / name), pytest.raises(StorageError, match=f"{name} has stalled"):
        list(loader)


@pytest.mark.parametrize(
    "source, call, ending",
    [("", "stat", "/set"), ("", "scandir", "/inner/"), ("", "stat", "001.jpg"), ("all.jsonl", "open", "all.jsonl")],
)
def test_while_the_loader_is_built(tmp_path, source, call, ending):
    write_pairs(tmp_path / "set" / "inner", 2)
    write_files(tmp_path, {"set/all.jsonl": json_lines({"image": "inner/000.jpg", "caption": "a"})})
    with stalled_call(call, ending), pytest.raises(StorageError, match=f"{ending} has stalled"):
        Loader(tmp_path / "set" / source, 2, buckets=True)


def test_while_a_cached_file_is_checked(tmp_path, settled, no_kernel):
    loader = Loader(write_pairs(tmp_path / "set", 1), 1, image_size=8, cache=tmp_path / "cache")
    epochs(loader, 2)
    with stalled_call("stat", "000.jpg"), pytest.raises(StorageError, match="000.jpg.* has stalled"):
        list(loader)


@pytest.mark.parametrize("workers", [{"workers": 2}, {"workers": 0}, {"processes": True}])
def test_in_a_cache(tmp_path, settled, workers):
    def make():
        return Loader(tmp_path / "set", 2, image_size=8, cache=tmp_path / "cache", **workers)

    write_pairs(tmp_path / "set", 4)
    unbroken = epochs(make())
    loader = make()
    (data,) = (tmp_path / "cache").glob("*.data")
    with stalled(data), pytest.raises(StorageError, match=f"{data.name} has stalled"):
        list(loader)
    assert epochs(make()) == unbroken


def test_a_stalled_cache_does_not_hold_up_another(folder, tmp_path):
    unbroken = epochs(Loader(folder, 4, image_size=8, cache=tmp_path / "dead"))
    (index,) = (tmp_path / "dead").glob("*.index")
    with stalled_call("open", str(index)):
        with pytest.raises(StorageError, match=f"{index.name} has stalled"):
            list(Loader(folder, 4, image_size=8, cache=tmp_path / "dead"))
        assert epochs(Loader(folder, 4, image_size=8, cache=tmp_path / "alive")) == unbroken


@pytest.mark.parametrize("source", ["set", "set/all.jsonl", "tars", "tars/*.tar", "parquet/000.parquet"])
def test_no_look_at_the_disk_escapes_the_timeout(tmp_path, monkeypatch, no_kernel, source):
    write_pairs(tmp_path / "set", 2)
    (tmp_path / "set" / "link.jpg").symlink_to("000.jpg")
    write_files(tmp_path, {"set/all.jsonl": json_lines({"image": "link.jpg", "caption": "a"})})
    write_tars(tmp_path / "tars", 2), write_parquet(tmp_path / "parquet", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    calls = {True: [], False: []}

    def recording(call):
        def record(path, *rest, **more):
            if str(path).startswith(str(tmp_path)):
                calls[bool(getattr(threading.current_thread(), "reading", None))].append((call.__name__, path))
            return call(path, *rest, **more)

        return record

    Loader(tmp_path / source, 2)  # writing an index is not covered
    with monkeypatch.context() as patch:
        for module, name in [(os, name) for name in ("stat", "lstat", "open", "scandir")] + [(builtins, "open")]:
            patch.setattr(module, name, recording(getattr(module, name)))
        epochs(Loader(tmp_path / source, 2, image_size=64, buckets=True, cache=tmp_path / "cache"), 2)
    assert calls[True]
    assert not calls[False]


def test_a_long_search_is_no_stall(tmp_path, monkeypatch):
    monkeypatch.setattr("loaders.storage.paths.is_file", lambda path: time.sleep(0.001))
    names = ["000.jpg", *(f"absent {number}.jpg" for number in range(1500))]
    assert files_among(str(write_pairs(tmp_path, 1)), names) == ["000.jpg"]


def test_only_one_read_that_goes_on_counts():
    read = threads.Read([f"file {n}" for n in range(5)])
    released = threading.Event()

    def slowly(then):
        for read.position[0] in range(5):
            time.sleep(0.3)
        then()

    read.run(slowly, int)
    with pytest.raises(StorageError, match="file 4 has stalled"):
        read.run(slowly, released.wait)
    released.set()


@pytest.mark.parametrize("value", ["0", "-1", "soon", "nan", "inf"])
def test_a_bad_timeout_is_refused(folder, monkeypatch, value):
    monkeypatch.setenv("LOADERS_READ_TIMEOUT", value)
    with pytest.raises(SettingError, match=f"LOADERS_READ_TIMEOUT must be .*{value}"):
        Loader(folder, 2)
