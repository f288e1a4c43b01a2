"""`loaders cache`."""

import json
import os
import shutil
import time

import pytest

from loaders import Loader, system
from loaders.cli.main import main
from loaders.diagnostics import inventory
from loaders.storage import last_use
from tests.helpers import DATA, epochs, write_files
from tests.shards import make, write_tars

DAY = 86_400
HASH = "0123456789abcdef" * 2


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main(["cache", *map(str, arguments), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def job(tmp_path, folder, monkeypatch):
    """It uses a cache, an index and headers, all under `tmp_path`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tars = write_tars(tmp_path / "tars", 2)
    return lambda size=16: make([folder, tars], 2, buckets=[(size, size)], cache=tmp_path / "cache", workers=0)


def age(folder, days):
    for path in [path for path in folder.rglob("*") if path.suffix != ".tar"]:
        os.utime(path, (time.time() - days * DAY,) * 2, follow_symlinks=not path.is_symlink())


def contents(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_it_lists_everything_and_changes_nothing(tmp_path, job, run, capsys):
    job().prepare()
    age(tmp_path, 3)
    before = contents(tmp_path)
    folders = [tmp_path / "cache", tmp_path / "text-image-loaders"]
    report = run(*folders)
    counts = [("headers", 22), ("index", 20), ("pixels", 42), ("shard", 1), ("shard", 1)]
    assert sorted((item["kind"], item["count"]) for item in report["items"]) == counts
    assert report["bytes"] == sum(size for each in folders for size, _ in contents(each).values())
    assert run(*folders) == report
    assert run()["items"] == report["items"][1:]
    assert run(*folders, "--remove-unused=2d", "--dry-run")["reclaimed_bytes"] == report["bytes"]
    assert run(*folders, "--remove-unused=1w")["reclaimed_bytes"] == 0
    assert contents(tmp_path) == before
    assert main(["cache", *map(str, folders)]) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("42 entries", "20 samples", "22 files", "2 shards"))


def test_only_what_no_job_has_read_lately_is_removed(tmp_path, job, run, decodes):
    job().prepare()
    job(24).prepare()
    make(write_tars(tmp_path / "other", 1, 3))
    age(tmp_path, 40)
    before = contents(tmp_path / "text-image-loaders")
    loader = job()
    assert contents(tmp_path / "text-image-loaders") == before
    report = run(tmp_path / "cache", tmp_path / "text-image-loaders", "--remove-unused", "30d")
    removed = [(item["kind"], item["count"]) for item in report["items"] if item["action"] == "removed"]
    assert removed == [("pixels", 42), ("index", 3), ("shard", 1)]
    assert run(tmp_path / "cache")["bytes"] + run()["bytes"] == report["bytes"] - report["reclaimed_bytes"]
    decodes.clear()
    assert epochs(loader)
    assert not decodes


def test_the_records_of_sets_are_listed_and_never_removed(tmp_path, job, run):
    job().state_dict()
    age(tmp_path, 400)
    run("--remove-unused", "30d")
    (record,) = run()["items"]
    assert record["kind"] == "set record"
    assert record["bytes"] == os.path.getsize(record["path"]) > 0


def test_an_idle_job_keeps_its_files_in_use(tmp_path, job, run, monkeypatch):
    monkeypatch.setattr(last_use, "_MARK_SECONDS", 0.02)
    monkeypatch.setattr(last_use, "_marker", last_use._Marker())
    loader = job()
    loader.prepare()
    age(tmp_path, 40)
    flags = [tmp_path / "cache", tmp_path / "text-image-loaders", "--remove-unused=1h", "--dry-run"]
    while {item["kind"] for item in run(*flags)["items"] if item["action"] == "kept"} != {"pixels", "index"}:
        time.sleep(0.02)
    assert epochs(loader) == epochs(job())


def test_reading_version_1_counts_as_use(tmp_path, run):
    stored = shutil.copytree(DATA / "cache-v1", tmp_path / "stored")
    age(stored, 40)
    Loader(stored / "set", 2, image_size=8, cache=stored / "cache")
    assert [item["action"] for item in run(stored / "cache", "--remove-unused=1d")["items"]].count("kept") == 1
    assert Loader(stored / "set", 2, image_size=8, cache=stored / "cache").prepare()[:2] == (0, 2)


def test_old_drafts_go_and_nothing_of_anyone_elses(tmp_path, run):
    foreign = ["notes.draft", "pixels.data", f"{HASH}.json", f"headers/{HASH}.json", "elsewhere/index.json"]
    old = [f".{HASH}.draft", f"set-v2-{HASH}.{HASH}.draft/run", f"set-v1-{HASH}.draft/run"]
    write_files(tmp_path, dict.fromkeys([*foreign, *old, f"shard-v2-{HASH}.npz"], "{}"))
    (tmp_path / f"set-v2-{HASH}").symlink_to("elsewhere")
    age(tmp_path, 1)
    write_files(tmp_path, {f".{HASH[::-1]}.draft": "being written"})
    assert run(tmp_path, "--remove-drafts")["reclaimed_bytes"] == 2 * len(old)
    assert run(tmp_path, "--remove-unused=2h")["reclaimed_bytes"] == 2
    assert set(contents(tmp_path)) == {tmp_path / name for name in (*foreign, f".{HASH[::-1]}.draft")}


def test_a_cache_that_a_writer_has_locked_stays(tmp_path, run, monkeypatch, caplog):
    monkeypatch.setattr(inventory, "_LOCK_SECONDS", 0)
    cache = shutil.copytree(DATA / "cache-v1" / "cache", tmp_path / "cache")
    age(cache, 2)
    with open(cache / "lock", "w") as lock:
        assert system.lock(lock.fileno())
        before = contents(cache)
        run(cache, "--remove-unused=1d", code=1)
    assert contents(cache) == before
    assert "locked" in caplog.text


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--remove-unused=0h"], "The least is 1h"),
        (["--remove-unused=30"], "such as 12h"),
        (["no\x1b"], r"no\x1b: "),
    ],
)
def test_bad_arguments(arguments, words, capsys):
    assert main(["cache", *arguments]) == 2
    assert words in capsys.readouterr().err
