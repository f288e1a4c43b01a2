"""The cache under a budget, damage, a full disk, kill -9 and other writers."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loaders import Cache, Encoder, Loader, system
from loaders.cache import folder as cache_folder
from loaders.cache import records, store
from tests.helpers import ROOT, encoded, epochs, picture, run_python, write_files, write_pairs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("settled")]

SETTINGS = {"image_size": 64, "dtype": "uint8", "tokenizer": "simple", "workers": 2}
ENTRY = 3 * 64 * 64
SCRIPT = f"""
import psutil, sys
from loaders import Cache, Loader
def make(**more):
    return Loader(sys.argv[1], 4, cache=Cache(sys.argv[2], more.pop("budget", None)), **{SETTINGS}, **more)
"""


def make(source, **changes):
    return Loader(source, 4, **{**SETTINGS, **changes})


def only(cache, extension):
    """Returns the cache's one file of this kind."""
    (path,) = cache.glob(f"*.{extension}")
    return path


def used(cache):
    """Returns the bytes that count against the cache's budget."""
    return sum(path.stat().st_size for path in cache.iterdir() if path.suffix in (".data", ".index"))


@pytest.fixture(scope="module")
def expected(folder):
    return epochs(make(folder), 4)


def test_it_keeps_to_its_budget_and_decodes_the_rest(folder, expected, tmp_path, decodes, caplog):
    loader = make(folder, cache=Cache(tmp_path, 10.5 * ENTRY), workers=0)  # which begins no fifth epoch
    assert epochs(loader, 4) == expected
    assert loader.stats.kept == 10
    assert len(decodes) == 22 + 3 * 12
    assert used(tmp_path) <= 10.5 * ENTRY
    assert caplog.text.count("reached its budget") == 1
    other_settings = make(folder, cache=Cache(tmp_path, 10.5 * ENTRY), image_size=60)
    assert other_settings.prepare()[:3] == (0, 0, 22)
    assert make(folder, cache=tmp_path).prepare()[:3] == (12, 10, 0)


@pytest.mark.parametrize("while_running", [False, True])
def test_a_damaged_entry_is_made_again_in_its_place(folder, expected, tmp_path, decodes, caplog, while_running):
    loader = make(folder, cache=tmp_path)
    assert epochs(loader, 2) == expected[:12]
    with only(tmp_path, "data").open("r+b") as file:
        file.seek(5 * ENTRY + 1000)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))
    if not while_running:
        loader = make(folder, cache=tmp_path)
        loader.set_epoch(2)
    assert epochs(loader, 2) == expected[12:]
    assert len(decodes) == 23
    assert "damaged entries" in caplog.text
    assert only(tmp_path, "data").stat().st_size == 22 * ENTRY


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["data", "index", "json"]), st.sampled_from(["cut", "zero", "noise", "gone"]), st.floats(0, 1))
@pytest.mark.posix
def test_any_harm_to_its_files_heals(folder, expected, tmp_path_factory, extension, harm, where):
    cache = tmp_path_factory.mktemp("harmed")
    loader = make(folder, cache=cache)
    epochs(loader, 2)
    path = only(cache, extension)
    if harm == "gone":
        path.unlink()
    else:
        with path.open("r+b") as file:
            file.seek(int(where * path.stat().st_size))
            if harm == "cut":
                file.truncate()
            else:
                file.write({"zero": b"\x00", "noise": b"\x9c"}[harm] * 700)
    assert epochs(loader, 2) == expected[12:]
    assert epochs(make(folder, cache=cache)) == expected[:6]
    assert make(folder, cache=cache).prepare()[:2] == (0, 22)


def test_it_can_be_deleted_while_in_use(folder, expected, tmp_path):
    loader = make(folder, cache=tmp_path / "cache")
    found = []
    for _ in range(4):
        found += epochs(loader)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # The workers may be writing again already.
    assert found == expected


@pytest.mark.parametrize("problem", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("room", [0, 3 * ENTRY + 100, 8 * ENTRY + 20])
def test_a_full_disk_costs_only_speed(folder, expected, tmp_path, monkeypatch, caplog, problem, room):
    left = [room]
    write = system.pwrite

    def write_until_full(descriptor, data, offset):
        if not left[0]:
            raise OSError(problem, os.strerror(problem))
        count = write(descriptor, data[: left[0]], offset)
        left[0] -= count
        return count

    monkeypatch.setattr(system, "pwrite", write_until_full)
    assert epochs(make(folder, cache=tmp_path), 4) == expected
    assert caplog.text.count(f"cannot write to the cache in {tmp_path}: {os.strerror(problem)}") == 1
    monkeypatch.setattr(system, "pwrite", write)
    assert make(folder, cache=tmp_path).prepare().left_out == 0
    assert only(tmp_path, "data").stat().st_size == 22 * ENTRY
    assert epochs(make(folder, cache=tmp_path), 4) == expected


@pytest.mark.posix
def test_the_systems_own_limit_on_file_size_costs_only_speed(folder, tmp_path):
    script = f"""{SCRIPT}
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, ({5 * ENTRY + 7},) * 2)
loader = make()
print(sum(len(batch["key"]) for _ in range(2) for batch in loader))
"""
    done = run_python("-B", "-c", script, folder, tmp_path)
    assert done.stdout == "44\n"
    assert "File too large" in done.stderr


@pytest.mark.parametrize("module", [store, records], ids=["in an entry", "in a record"])
def test_kill_9_in_the_middle_of_a_write_loses_only_that_write(folder, expected, tmp_path, module):
    script = f"""{SCRIPT}
import {module.__name__} as module
write, calls = module.write_at, []
def dying(descriptor, data, offset):
    calls.append(1)
    if len(calls) == 6:
        write(descriptor, data[:40], offset)
        psutil.Process().kill()
    write(descriptor, data, offset)
module.write_at = dying
list(make())
"""
    killed = run_python("-c", script, folder, tmp_path)
    assert killed.returncode
    assert "Traceback" not in killed.stderr
    done = make(folder, cache=tmp_path).prepare()
    assert done.reused >= 2
    assert done.made >= 1
    assert done.made + done.reused == 22
    assert only(tmp_path, "data").stat().st_size == 22 * ENTRY
    assert epochs(make(folder, cache=tmp_path), 4) == expected


@pytest.mark.parametrize("budget", [None, 70 * ENTRY])
def test_several_ranks_fill_it_at_once(tmp_path, decodes, budget):
    data = write_pairs(tmp_path / "set", 120)
    cache = tmp_path / "cache"
    script = f"""{SCRIPT}
loader = make(rank=int(sys.argv[3]) % 2, world_size=2, seed=int(sys.argv[3]) // 2, budget={budget})
print("ready", flush=True)
input()
list(loader)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    ranks = [subprocess.Popen([sys.executable, "-c", script, data, cache, str(n)], **pipes) for n in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    for rank in ranks:
        rank.communicate(timeout=120)
    assert [rank.returncode for rank in ranks] == [0] * 3
    assert only(cache, "data").stat().st_size == (69 if budget else 120) * ENTRY
    found = epochs(make(data, cache=Cache(cache, budget), workers=0))
    assert len(decodes) == (51 if budget else 0)
    assert found == epochs(make(data))


def test_more_entries_than_are_kept_unsorted(tmp_path, monkeypatch, decodes):
    monkeypatch.setattr(records, "_FEWEST_TO_SORT", 9)
    data = write_pairs(tmp_path / "set", 60)
    loader = make(data, cache=tmp_path / "cache", image_size=4)
    found = epochs(loader, 2)
    assert len(decodes) == 60
    assert found == epochs(make(data, image_size=4), 2)


@pytest.mark.posix
def test_another_jobs_entry_in_the_same_place_is_not_taken_for_its_own(tmp_path, routines):
    upright = picture(64, 64, grain=1)
    for name, image in (("one", upright), ("other", upright.transpose(1))):
        write_files(tmp_path / name, {"0.png": encoded(image, "PNG"), "0.txt": "a"})
    job = make(tmp_path / "one", cache=tmp_path / "cache", workers=0)
    epochs(job, 2)
    shutil.rmtree(tmp_path / "cache")
    epochs(make(tmp_path / "other", cache=tmp_path / "cache", workers=0))
    assert np.array_equal(next(iter(job))["image"][0].permute(1, 2, 0), upright)


@pytest.fixture
def paused_writer(tmp_path, monkeypatch):
    """Holds the lock until it is closed."""
    monkeypatch.setattr(cache_folder, "_LOCK_SECONDS", 0.05)
    with open(tmp_path / "lock", "w") as lock:
        assert system.lock(lock.fileno())
        yield lock


def test_training_goes_on_past_a_paused_writer(folder, expected, tmp_path, paused_writer, caplog):
    loader = make(folder, cache=tmp_path, workers=0)
    assert epochs(loader, 2) == expected[:12]
    assert not loader.stats.kept
    assert caplog.text.count("may be paused") == 1
    paused_writer.close()
    assert epochs(loader, 2) == expected[12:]
    assert loader.stats.kept == 22


def test_prepare_outwaits_a_paused_writer_and_the_read_timeout(folder, tmp_path, paused_writer, monkeypatch):
    def with_encoder(encode):
        return make(folder, cache=Cache(tmp_path, latents=Encoder(encode, "corner")))

    loader = with_encoder(lambda batch: batch["image"][:, :, 0, 0])
    refusals = []
    flock = system.lock

    def letting_go_late(descriptor):
        refusals.append(1)
        if len(refusals) == 80:
            threading.Timer(1.5, paused_writer.close).start()
        return flock(descriptor)

    monkeypatch.setattr(system, "lock", letting_go_late)
    monkeypatch.setenv("LOADERS_READ_TIMEOUT", "1")
    assert loader.prepare()[:3] == (22, 0, 0)
    assert with_encoder(None).prepare()[:3] == (0, 22, 0)


@pytest.mark.parametrize("problem", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_writers_take_turns_without_flock(folder, expected, tmp_path, monkeypatch, problem):
    def refuse(*_):
        raise OSError(problem, os.strerror(problem))

    monkeypatch.setattr(system, "lock", refuse)
    os.utime(write_files(tmp_path, {"lock.held": ""}) / "lock.held", (1, 1))  # A killed writer left it.
    with contextlib.closing(iter(make(folder, cache=tmp_path, workers=4, image_size=60))) as other:
        next(other)
        assert make(folder, cache=tmp_path, workers=4).prepare()[:3] == (22, 0, 0)
    loader = make(folder, cache=tmp_path, workers=0)
    assert epochs(loader) == expected[:6]
    assert loader.stats.cached == 22


def test_entries_that_another_host_has_added_are_read_despite_a_stale_size(folder, tmp_path, monkeypatch):
    epochs(make(folder, cache=tmp_path, rank=0, world_size=2, workers=0))
    loader = make(folder, cache=tmp_path, workers=0)
    data = only(tmp_path, "data")
    stat = os.stat
    batches = iter(loader)
    stale = data.stat()
    next(batches)
    make(folder, cache=tmp_path, workers=0).prepare()
    monkeypatch.setattr(os, "stat", lambda path, **more: stale if str(path) == str(data) else stat(path, **more))
    assert len(list(batches)) == 5
    assert loader.stats.cached == 22
