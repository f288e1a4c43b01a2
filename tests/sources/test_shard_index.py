"""The stored index of shards, and the order that is drawn from it."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders import ErrorBudget, Loader, Shards, Source, system
from loaders.errors import StateError, StorageError
from loaders.plan.arrangement import Arrangement, sort_into_buckets
from loaders.plan.locality import Locality
from loaders.plan.steps import Plan, Position
from loaders.sources.shards import scanning, tars
from loaders.sources.shards import stored as stored_index
from loaders.storage import files, locks
from tests.helpers import DATA, ROOT, epochs, run_python, write_files
from tests.shards import jpeg, make, numbers_in, tar_bytes, write_parquet, write_tars


@pytest.fixture
def scanned(monkeypatch):
    names = []
    scan = scanning._scan
    monkeypatch.setattr(scanning, "_scan", lambda _, each: (names.append(each.shard.name), scan(_, each))[1])
    return names


@pytest.fixture
def index(tmp_path):
    return {"index": tmp_path / "index"}


@pytest.mark.parametrize("write", [write_tars, write_parquet])
def test_it_is_built_once_and_holds_elsewhere_and_under_other_filters(tmp_path, index, scanned, write):
    loader = make(write(tmp_path / "set"), shards=index)
    first = epochs(loader)
    state = loader.state_dict()
    second = epochs(loader)
    assert len(scanned) == 4
    assert first != second
    shutil.copytree(tmp_path / "set", tmp_path / "mounted")
    shutil.rmtree(tmp_path / "set")
    moved = {"index": (tmp_path / "index").rename(tmp_path / "moved")}
    loader = make(tmp_path / "mounted", shards=moved)
    loader.load_state_dict(state)
    assert epochs(loader) == second
    assert len(make(tmp_path / "mounted", 1, shards={**moved, "min_side": 50})) == 13
    assert len(scanned) == 4
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in moved["index"].rglob("*") if path.is_file())


def test_a_changed_shard_is_noticed_and_alone_is_indexed_again(tmp_path, index, scanned, monkeypatch):
    monkeypatch.setattr(files, "RETRY_DELAYS", ())
    shard = write_tars(tmp_path / "set") / "002.tar"
    running = make(tmp_path / "set", shards=index)
    original = shard.read_bytes()
    shard.write_bytes(original.replace(b"photo 29", b"photo 99"))
    os.utime(shard, (1, 1))
    assert numbers_in(make(tmp_path / "set", shards=index))[-1] == 99
    assert scanned[4:] == ["002.tar"]
    for changed in (original[:20_000] + bytes(5000) + original[25_000:], original[:20_000]):
        shard.write_bytes(changed)
        with pytest.raises(StorageError, match="002.tar.* has changed since"):
            epochs(running)


def test_state_refuses_another_window(tmp_path):
    state = make(write_tars(tmp_path)).state_dict()
    with pytest.raises(StateError, match="window"):
        make(tmp_path, shards={"window": 10_000}).load_state_dict(state)


def test_a_damaged_index_is_rebuilt(tmp_path, index):
    expected = epochs(make(write_tars(tmp_path / "set", 2), shards=index))
    for path in sorted(path for path in index["index"].rglob("*") if path.is_file() and path.stat().st_size):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        assert epochs(make(tmp_path / "set", shards=index)) == expected, path.name


def test_an_index_folder_that_cannot_be_written(tmp_path):
    with pytest.raises(StorageError, match=r"cannot write the index.*Shards\(index=\)"):
        make(write_tars(tmp_path, 1), shards={"index": tmp_path / "000.tar" / "index"})


SCRIPT = """
import os, signal, sys, time
from loaders.sources.shards import scanning
from tests.shards import make, numbers_in
scan, scanning._WORTH_PROCESSES = scanning._scan, int(sys.argv[3])
def logged(_, each):
    if each.shard.name in sys.argv[4:]:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with open(sys.argv[2] + ".log", "a") as log:
        print(each.shard.name, file=log)
    time.sleep(0.05)
    return scan(_, each)
scanning._scan = logged
def run():
    assert numbers_in(make(sys.argv[1], shards={"index": sys.argv[2]}, tokenizer=None)) == list(range(48))
"""


@pytest.mark.posix
def test_eight_ranks_that_start_together_scan_each_shard_once(tmp_path):
    script = f"""{SCRIPT}
import multiprocessing
ranks = [multiprocessing.get_context("fork").Process(target=run) for _ in range(8)]
[rank.start() for rank in ranks]
print([rank.join() or rank.exitcode for rank in ranks])
"""
    done = run_python("-c", script, write_tars(tmp_path / "set", 12, 4), tmp_path / "index", 0)
    assert done.stdout == f"{[0] * 8}\n", done.stderr
    assert sorted((tmp_path / "index.log").read_text().split()) == [f"{n:03d}.tar" for n in range(12)]


@pytest.mark.posix
def test_it_goes_on_after_kill_9(tmp_path, index, scanned):
    arguments = [write_tars(tmp_path / "set", 12, 4), index["index"], 1 << 40, "007.tar"]
    assert subprocess.run([sys.executable, "-c", f"{SCRIPT}run()", *map(str, arguments)], cwd=ROOT).returncode == -9
    assert numbers_in(make(tmp_path / "set", shards=index)) == list(range(48))
    assert "007.tar" in scanned
    assert len(scanned) <= 5


def test_it_is_built_past_a_paused_holder_of_every_lock(tmp_path, index, monkeypatch):
    monkeypatch.setattr(locks, "_SILENT_SECONDS", 0.05)
    expected = epochs(make(write_tars(tmp_path / "set", 2), shards=index))
    names = [path.name for path in index["index"].glob("*.lock")]
    (tmp_path / "shared").mkdir()
    held = [open(tmp_path / "shared" / name, "w") for name in names]  # noqa: SIM115
    for lock in held:
        assert system.lock(lock.fileno())
    assert len(held) == 3
    assert epochs(make(tmp_path / "set", shards={"index": tmp_path / "shared"})) == expected
    for lock in held:
        lock.close()


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_holder_that_is_at_work_is_waited_for(tmp_path, monkeypatch, has_flock):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def work():
        with locks.taking_turns(str(tmp_path / "lock")):
            started.set()
            time.sleep(1)
            order.append("first")

    monkeypatch.setattr(locks, "_SILENT_SECONDS", 0.4)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(system, "lock", system.lock if has_flock else refuse)
    started = threading.Event()
    order = []
    threading.Thread(target=work).start()
    started.wait()
    with locks.taking_turns(str(tmp_path / "lock")) as held:
        assert held
        assert order == ["first"]


def test_the_slower_of_two_writers_without_a_lock_keeps_the_others_index(tmp_path, index, monkeypatch):
    def overtaken(draft, folder):
        shutil.copytree(draft, folder)
        first.append(os.stat(folder).st_ino)
        publish(draft, folder)

    first = []
    publish = stored_index._publish
    monkeypatch.setattr(stored_index, "_publish", overtaken)
    assert numbers_in(make(write_tars(tmp_path / "set", 1), shards=index)) == list(range(10))
    assert [path.stat().st_ino for path in index["index"].iterdir() if path.is_dir()] == first


def test_a_stored_index_of_version_1_opens_whole_and_keeps_its_order(tmp_path, scanned):
    stored = shutil.copytree(DATA / "index-v1", tmp_path / "stored")
    for shard in (stored / "set").iterdir():
        os.utime(shard, (1e9, 1e9))
    expected = json.loads((stored / "order.json").read_text())
    for _ in range(2):  # from the whole index, then from its parts
        loader = make(stored / "set", 2, shards={"index": stored / "index"}, tokenizer=None)
        assert [list(zip(batch["key"], batch["caption"])) for batch in loader] == [
            list(map(tuple, step)) for step in expected
        ]
        shutil.rmtree(next((stored / "index").glob("set-*[!k]")))
    assert not scanned


def test_a_tar_with_zipped_captions_is_not_taken_from_an_earlier_releases_index(tmp_path, scanned, monkeypatch):
    stored = shutil.copytree(DATA / "index-v2", tmp_path / "stored")
    shards = sorted((stored / "set").iterdir())
    for shard in shards:
        os.utime(shard, (1e9 + 0.5,) * 2)
    monkeypatch.setattr(tars, "_ZIPPED_TEXT", ".txt")  # The stored sample has plain ones.
    make(Source(stored / "set", columns=["cls", "score"], shards=Shards(index=stored / "index")), 2, tokenizer=None)
    assert sorted(scanned) == [shard.name for shard in shards]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_index_opens_whole_with_its_columns_and_keeps_its_order(tmp_path, scanned, version):
    stored = shutil.copytree(DATA / f"index-v{version}", tmp_path / "stored")
    for shard in (stored / "set").iterdir():
        os.utime(shard, (1e9 + 0.5,) * 2)
    source = Source(stored / "set", columns=["cls", "score"], shards=Shards(index=stored / "index"))
    before = sorted((stored / "index").glob("set-v3*"))
    for _ in range(2):  # from the whole index if it is today's, then from its parts
        found = [
            [batch["key"], batch["caption"], batch["cls"].tolist(), batch["score"].tolist()]
            for batch in make(source, 2, tokenizer=None)
        ]
        assert found == json.loads((stored / "order.json").read_text())
        (whole,) = (stored / "index").glob("set-v3*[!k]")
        assert before in ([], [whole])
        shutil.rmtree(whole)
    assert not scanned


def plan(count, run, batch, buckets=1, window=4096, **changes):
    shapes = np.random.RandomState(0).randint(buckets, size=count)
    sorted_ = sort_into_buckets(np.arange(count), shapes, [(n,) for n in range(buckets)], **changes)
    return Plan(Arrangement(sorted_, locality=Locality(np.arange(count) // run, window)), batch, True, False, False)


@given(
    st.integers(1, 900),
    st.integers(1, 70),
    st.integers(1, 20),
    st.integers(1, 4),
    st.integers(1, 99),
    st.integers(1, 2),
)
def test_an_epoch_holds_every_sample_and_resumes_anywhere(count, run, batch, buckets, window, repeats):
    def steps(start):
        return [
            step.samples.tolist() for step in plan(count, run, batch, buckets, window, repeats=[repeats]).steps(start)
        ]

    whole = steps(Position(0, 1, 0))
    assert sorted(sum(whole, [])) == sorted(list(range(count)) * repeats)
    assert steps(Position(0, 1, len(whole) // 2)) == whole[len(whole) // 2 :]


@pytest.mark.parametrize("buckets", [1, 5])
def test_a_step_draws_on_many_runs_and_a_run_is_read_by_one_rank_at_one_time(buckets):
    steps = [step.samples // 50 for step in plan(200_000, 50, 64, buckets).steps(Position(0, 0, 0))]
    assert np.mean([len(set(step)) for step in steps]) > 50
    reads = {(run, row // 16) for step in steps for row, run in enumerate(step)}
    assert len(reads) < 4000 * (1.05 if buckets == 1 else 1.25)
    times = np.concatenate([np.full(len(step), number) for number, step in enumerate(steps)])
    order = np.argsort(np.concatenate(steps), kind="stable")
    assert np.median(np.ptp(times[order].reshape(-1, 50), axis=1)) < len(steps) / 10
    assert abs(np.corrcoef(times, np.concatenate(steps))[0, 1]) < 0.06


def test_drop_last_favours_no_sample(tmp_path):
    loader = make(Source(write_tars(tmp_path, 1, 5)), drop_last=True, tokenizer=None, workers=0)
    assert {(set(range(5)) - set(numbers_in(loader))).pop() for _ in range(40)} == set(range(5))


def test_a_race_in_pythons_parser_does_not_stop_an_opening(tmp_path, monkeypatch):
    read = np.lib.format.read_array
    failures = [SystemError("AST constructor recursion depth mismatch")] * 2

    def racing(*arguments, **options):
        if failures:
            raise failures.pop()
        return read(*arguments, **options)

    monkeypatch.setattr(np.lib.format, "read_array", racing)
    source = Source(write_tars(tmp_path / "set", 1, 4), shards=Shards(index=tmp_path / "index"))
    assert len(Loader(source, 1)) == 4
    assert not failures


def test_fields_that_few_samples_have_take_room_only_for_those(tmp_path):
    def indexed(count):
        """Each sample has a field of its own. Every tenth is damaged, and every seventh has no caption."""
        members = {}
        for n in range(count):
            members[f"{n}.jpg"] = jpeg(0) if n % 10 else b"no picture"
            members[f"{n}.json"] = json.dumps({f"tag{n}": n, "number": n})
            members[f"{n}.txt"] = f"photo {n}" if n % 7 else ""
        folder = write_files(tmp_path / str(count), {"0.tar": tar_bytes(members)})
        tracemalloc.start()
        source = Source(folder, columns=["number"], where={"tag11": 11})
        loader = make(source, tokenizer=None, errors=ErrorBudget(share=1), workers=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [(batch["caption"], batch["number"].tolist()) for batch in loader] == [(["photo 11"], [11])]
        return peak

    indexed(20)  # This pays for imports.
    assert indexed(2000) < 6 * indexed(500)
