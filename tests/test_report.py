"""`loader.report()`. Each bottleneck is made overwhelming, so that the verdict holds on a loaded machine too."""

import contextlib
import hashlib
import itertools
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from loaders import Cache, Captions, Encoder, GeneratedData, Loader, SyntheticData, get_data
from loaders.devices import cuda
from loaders.errors import SettingError, StateError
from loaders.fields import picture as picture_field
from loaders.running import advice, diagnosis, prefetch
from loaders.running import meter as cursor
from loaders.running.report import make_report
from loaders.sources.shards.reader import ShardBytes
from tests import shards
from tests.gpu_model import Event, Gpus
from tests.helpers import dalle_configs, encoded, eventually, picture, write_files, write_pairs


@pytest.fixture(autouse=True)
def four_cpus(monkeypatch):
    for module in (advice, diagnosis):
        monkeypatch.setattr(module, "usable_cpus", lambda processes: 4)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    photo = encoded(picture(1600, 1200, grain=2), quality=95)
    files = {f"{n}.{end}": content for n in range(16) for end, content in (("jpg", photo), ("txt", "a photo"))}
    return write_files(tmp_path_factory.mktemp("photos"), files)


@pytest.fixture
def slow_disk(monkeypatch):
    read = picture_field.try_reading
    monkeypatch.setattr(picture_field, "try_reading", lambda *given: (time.sleep(0.3), read(*given))[1])


@contextlib.contextmanager
def crowded_machine():
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(4)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def run_python_for(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


def in_python(given, *_):
    run_python_for(0.03)
    return given


def in_c(image):
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 100_000)
    return image


def make(source, batch_size=4, **changes):
    return Loader(source, batch_size, **{"image_size": 64, "workers": 2, **changes})


def report_after(loader, steps=4, step=lambda: None, looks=0):
    """It goes on until the GIL has been tried `looks` times."""
    for done, _ in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        step()
        if done >= steps and loader.stats.gil_looks >= looks:
            return loader.report()


def settings_in(report):
    return [change.partition(":")[0] for change in report.advice]


@pytest.mark.parametrize("workers, processes", [(0, False), (2, False), (2, True)])
def test_a_slow_disk_is_named(folder, slow_disk, workers, processes):
    report = report_after(make(folder, 2, workers=workers, processes=processes), 3)
    assert (report.bottleneck, report.slowest_stage) == ("storage", "read")
    assert settings_in(report)[:2] == [f"workers={16 if processes else 64}", 'cache="DIR"']


@pytest.mark.parametrize("workers, processes", [(0, False), (2, False), (2, True)])
def test_decoding_is_named(photos, workers, processes):
    report = report_after(make(photos, workers=workers, processes=processes), 6)
    assert (report.bottleneck, report.slowest_stage) == ("decoding", "decode")
    assert settings_in(report)[:2] == ["workers=4", 'cache="DIR"']


@pytest.mark.parametrize("setting", [{"transform": in_python}, {"captions": Captions(function=in_python)}])
def test_python_in_the_workers_is_named_as_the_gil_until_they_are_processes(folder, setting):
    report = report_after(make(folder, workers=4, **setting), looks=12)
    assert (report.bottleneck, report.slowest_stage) == ("gil", "transform")
    assert report.advice[0].startswith("processes=True") and "in the transform or caption" in report.advice[-1]
    followed = report_after(make(folder, processes=True, **setting))
    assert followed.bottleneck == "transform" and "processes" not in str(followed)


def test_python_in_the_training_step_is_named_as_the_gil(folder, no_kernel):
    """Without the kernel a sample gives up the GIL many times, and each time the step keeps it."""
    ended = threading.Event()

    def train():
        while not ended.is_set():
            sum(range(1000))

    threading.Thread(target=train).start()
    try:
        report = report_after(make(folder), looks=12)
    finally:
        ended.set()
    assert report.bottleneck == "gil" and report.advice[-1] == "less Python in the training step"


def test_waiting_for_a_core_is_blamed_on_neither_the_gil_nor_the_disk(photos, folder):
    with crowded_machine():
        assert report_after(make(photos, workers=6), looks=20).bottleneck == "decoding"
        assert report_after(make(folder, transform=in_c), looks=20).bottleneck == "transform"


def test_where_the_system_does_not_tell_of_waits_for_a_core(photos, monkeypatch, tmp_path):
    monkeypatch.setattr(prefetch, "_SCHEDULER_TOTALS", str(tmp_path / "absent"))
    assert report_after(make(photos), looks=12).bottleneck == "decoding"
    loader = make(photos, workers=4, captions=Captions(function=in_python))
    assert eventually(lambda: report_after(loader)["gil_share"] > 0)


@pytest.mark.parametrize("processes", [False, True])
def test_slow_remote_shards_are_storage_and_more_workers_would_not_help(tmp_path, monkeypatch, processes):
    for path in shards.write_tars(tmp_path / "set", 4, 4).iterdir():
        MemoryFileSystem().pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    loader, fetch = shards.make(f"memory://{tmp_path.name}/", shuffle=False, processes=processes), ShardBytes.fetch
    # All are asked for at once, and each shard arrives well after the one before.
    monkeypatch.setattr(ShardBytes, "fetch", lambda reader, rows: (time.sleep(rows[0] / 8), fetch(reader, rows))[1])
    report = report_after(loader)
    assert report.bottleneck == "storage"
    assert settings_in(report) == ['cache="DIR"', "a copy of the shards on a local SSD"]


def test_encoders_are_named_until_the_cache_is_prepared(folder, tmp_path):
    def encode(batch):
        time.sleep(0.15)
        return batch["image"][:, :, ::8, ::8]

    loader = make(folder, 6, cache=Cache(tmp_path, latents=Encoder(encode, "slow")))
    first = report_after(loader, 3)
    assert (first.bottleneck, settings_in(first)) == ("encoders", ["loader.prepare() before training"])
    loader.prepare()
    report_after(loader)
    later = loader.report(since=first)
    assert (later["cached_share"], later["encode_share"]) == (1, 0) and later.bottleneck != "encoders"
    assert "22 from the cache (100%)" in str(later)


def test_a_cache_that_is_filling_is_told_from_one_that_is_full(photos, tmp_path):
    assert "loader.prepare() before training" in settings_in(report_after(make(photos, cache=tmp_path / "a")))
    full = report_after(make(photos, cache=Cache(tmp_path / "b", "40kB")))
    assert "a larger Cache(budget=...), or a larger disk" in settings_in(full)


def test_a_loader_that_keeps_up_gets_no_advice():
    report = report_after(make(SyntheticData()), step=lambda: time.sleep(0.01))
    assert (report.bottleneck, report.advice) == (None, []) and "nothing: the data keeps up" in str(report)


def test_it_is_flat_numbers_and_text(tmp_path):
    loader = make(write_pairs(tmp_path, 12, damaged={1}), tokenizer="simple", text_len=2)
    before = loader.report()
    assert "not known yet" in str(before) and before.bottleneck is None
    report = report_after(loader, 3)
    assert report.keys() == before.keys() and {type(value) for value in report.values()} == {int, float}
    assert json.loads(json.dumps(report, allow_nan=False)) == report and loader.report(before)["samples"] == 12
    assert "12: 1 replaced by substitutes, 12 captions truncated" in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_since_covers_only_what_followed(folder):
    loader, report, samples = make(folder), None, []
    for step, _ in zip(range(1, 13), loader.forever()):
        if step % 4 == 0:
            report = loader.report(since=report)
            samples.append(report["samples"])
    assert samples == [16, 14, 14] and loader.report()["samples"] == 44
    for other in (make(folder).report(), {}, 3):
        with pytest.raises(SettingError, match="of this same loader"):
            loader.report(other)


def test_the_first_batch_and_pauses_are_left_out(folder, monkeypatch):
    now = [0.0]
    for module in (cursor, prefetch):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    loads = itertools.chain([60], itertools.repeat(1))

    def spend(seconds):
        now[0] += seconds

    loader = make(folder, 1, workers=0, transform=lambda image: (spend(next(loads)), image)[1])
    for _ in range(2):
        for step, _ in enumerate(loader):
            spend(101 if step == 5 else 1)  # There is validation within an epoch,
        spend(1000)  # and after it.
    report = loader.report()
    assert [report[name] for name in ("waiting_seconds", "seconds", "paused_seconds")] == [43, 87, 200]
    assert "49.4% of the time" in str(report) and "without 200.0 s of pauses" in str(report)


def test_waiting_for_the_gpu_is_not_waiting_for_data(monkeypatch):
    Gpus(monkeypatch)
    monkeypatch.setattr(cuda, "_side_stream", cuda._side_stream.__wrapped__)
    synchronize = Event.synchronize
    monkeypatch.setattr(Event, "synchronize", lambda event: (time.sleep(0.25), synchronize(event)))
    loader = make(GeneratedData(100), device="cuda", image_size=8)
    assert report_after(loader, 7)["waiting_seconds"] < loader.stats.waiting - 0.99


def test_get_data_speaks_of_its_own_settings(photos):
    loader = get_data(dalle_configs(photos), None, 64)
    assert settings_in(report_after(loader, 8))[0] == "dataloader_workers=4"
    next(iter(loader.sampler))
    with pytest.raises(StateError, match="rebuilt copy"):
        loader.report()


def test_through_poptorchs_fetcher(photos, poptorch):
    loader = get_data(dalle_configs(photos), poptorch.Options(), 64, async_dataloader=True)
    try:
        assert report_after(loader, 24).slowest_stage == "decode"
    finally:
        loader.terminate()


def test_the_watch_on_the_gil_ends_with_its_loader(folder):
    report_after(make(folder))
    assert eventually(lambda: not any("GIL" in thread.name for thread in threading.enumerate()), 20)


STARVED = {"steps": 10, "samples": 40, "waiting": 9, "loading": 9, "stepping": 1, "clock": 10, "busy": 20}
WORK = {
    "decoding": {"decode": 14, "write": 6, "computing": 20, "process": 20},
    "storage": {"read": 20, "computing": 1, "process": 1, "idle": 30},
    "gil": {"decode": 20, "computing": 5, "process": 10, "idle": 30, "gil_looks": 10, "gil_held": 9},
    "handover": {"busy": 1, "cache": 1, "computing": 1},
}


def advice_for(loader, work):
    totals = {**dict.fromkeys(loader._cursor.meter.totals(), 0), **STARVED, **WORK[work]}
    report = make_report(totals, loader._cursor.feed, advice.LOADER)
    assert report.bottleneck == work and report.advice
    return "\n".join(report.advice)


@pytest.mark.parametrize(
    "work, setting, words",
    [
        ("decoding", {"workers": 4}, "workers="),
        ("decoding", {"transform": in_c}, "cache="),
        ("decoding", {"transform": in_c}, "uint8"),
        ("decoding", {"cache": "cache"}, "cache="),
        ("decoding", {"dtype": "uint8"}, "uint8"),
        ("decoding", {"value_range": (-1, 1)}, '"uint8":'),
        ("decoding", {"source": GeneratedData()}, "cache="),
        ("storage", {"workers": 64}, "workers="),
        ("gil", {"processes": True}, "processes="),
        ("handover", {"dtype": "uint8"}, "uint8"),
    ],
)
def test_no_advice_names_what_the_loader_has_or_would_refuse(folder, tmp_path, monkeypatch, work, setting, words):
    monkeypatch.chdir(tmp_path)
    assert words in advice_for(make(folder), work)
    assert words not in advice_for(make(**{"source": folder, **setting}), work)


def test_a_cache_of_embeddings_alone_is_told_to_keep_pixels(folder, tmp_path):
    cache = Cache(tmp_path, embeddings=Encoder(lambda batch: batch["tokens"], "same"), pixels=False)
    assert "Cache(pixels=True)" in advice_for(make(folder, tokenizer="simple", cache=cache), "decoding")


def test_processes_are_advised_only_where_they_could_start(folder, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert advice_for(make(folder, transform=in_c), "gil").startswith("processes=True")
    assert "can be pickled, and then" in advice_for(make(folder, transform=lambda image: image), "gil")
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert "processes" not in advice_for(make(folder), "gil")
