"""`loader.report()`. Times are given, or come from a clock that the test moves, so the machine's load is no matter."""

import itertools
import json
import multiprocessing
import pickle
import types

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from loaders import Cache, Captions, Encoder, GeneratedData, Loader, get_data
from loaders.devices import cuda
from loaders.errors import SettingError, StateError
from loaders.fields.stats import Stats
from loaders.running import advice, meter, prefetch
from loaders.running import report as report_module
from loaders.running.report import make_report
from tests import shards
from tests.gpu_model import Event, Gpus
from tests.helpers import dalle_configs, write_pairs

# The totals of ten seconds, of which the loop waited nine, while two workers were at work.
STARVED = {"steps": 10, "samples": 40, "waiting": 9, "loading": 9, "stepping": 1, "busy": 20}
ON_CPU = {"computing": 20, "cpu_while_waiting": 18}
RUNS = {
    "slow disk": {"read": 19, "decode": 1, "computing": 1, "cpu_while_waiting": 0.9},
    "large pictures": {"read": 1, "decode": 14, "write": 5, **ON_CPU},
    "slow transform": {"decode": 5, "transform": 15, **ON_CPU},
    "transform in Python": {"decode": 2, "transform": 18, "computing": 10, "cpu_while_waiting": 9},
    "slow tokenizer": {"decode": 5, "tokenize": 15, **ON_CPU},
    # The reads stall while the step runs, and all the work is done while the loop waits.
    "step in Python": {"waiting": 3, "loading": 3, "stepping": 7, "read": 20, "computing": 6, "cpu_while_waiting": 6},
    "large batches": {"write": 20, **ON_CPU},
    "encoders": {"encode": 8, "decode": 1, "busy": 1, "computing": 1},
    "idle workers": {"busy": 1, "cache": 1, "computing": 1},
}


@pytest.fixture(autouse=True)
def four_cpus(monkeypatch):
    for module in (advice, report_module):
        monkeypatch.setattr(module, "default_workers", lambda processes: 4)


@pytest.fixture
def clock(monkeypatch):
    """It moves only when something spends time."""
    clock = types.SimpleNamespace(now=0.0, cpu=0.0)
    clock.spend = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (meter, prefetch):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(meter, "process_time", lambda: clock.cpu)
    return clock


def make(source, batch_size=4, **changes):
    return Loader(source, batch_size, **{"image_size": 64, "workers": 2, **changes})


def same(given, *_):
    return given


def report_after(loader, steps=4):
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        pass
    return loader.report()


def report_on(loader, run, **counts):
    """The report that this loader would give after one of `RUNS`."""
    totals = {**dict.fromkeys(meter.Meter().totals(), 0), **STARVED, **RUNS[run], **counts}
    return make_report(totals, loader._cursor.feed, loader._setting_names)


def settings_in(report):
    return [change.partition(":")[0] for change in report.advice]


@pytest.mark.parametrize(
    "run, settings, bottleneck, first",
    [
        ("slow disk", {}, "storage", "workers=64"),
        ("slow disk", {"workers": 0}, "storage", "workers=64"),
        ("slow disk", {"processes": True}, "storage", "workers=16"),
        ("large pictures", {}, "decoding", "workers=4"),
        ("large pictures", {"workers": 4}, "decoding", 'cache="DIR"'),
        ("slow transform", {"transform": same, "workers": 4}, "transform", "a quicker transform"),
        ("slow transform", {"captions": Captions(function=same), "workers": 4}, "transform", "a quicker Captions"),
        ("transform in Python", {"transform": same}, "transform", "processes=True"),
        ("transform in Python", {"transform": same, "processes": True}, "transform", "workers=4"),
        ("slow tokenizer", {"workers": 4}, "tokenizing", "a quicker tokenizer"),
        ("step in Python", {"cache": "cache"}, "copying", "processes=True"),
        ("large batches", {"cache": "cache", "workers": 4}, "copying", 'dtype="uint8"'),
        ("idle workers", {"dtype": "uint8"}, "handover", "a larger batch_size"),
    ],
)
def test_the_bottleneck_and_the_first_advice(folder, tmp_path, monkeypatch, run, settings, bottleneck, first):
    monkeypatch.chdir(tmp_path)
    report = report_on(make(folder, **settings), run, cached=40 if "cache" in settings else 0)
    assert report.bottleneck == bottleneck
    assert report.advice[0].startswith(first)


def test_the_figures(folder):
    report = report_on(make(folder), "slow disk")
    figures = {"waiting_share": 0.9, "read_share": 0.95, "cpu_share": 0.05, "storage_share": 0.95}
    assert {name: report[name] for name in figures} == pytest.approx(figures)
    assert report.slowest_stage == "read"
    assert "on a CPU      5% of the workers' time" in str(report)


def test_it_says_how_many_cpus_would_keep_up(folder):
    assert "takes about 20, and this rank has 4" in str(report_on(make(folder, workers=4), "large pictures"))


def test_a_loader_that_keeps_up_gets_no_advice(folder):
    report = report_on(make(folder), "large pictures", stepping=500)
    assert (report.bottleneck, report.advice) == (None, [])
    assert "nothing: the data keeps up" in str(report)


@pytest.mark.parametrize(
    "run, setting, words",
    [
        ("large pictures", {"workers": 4}, "workers="),
        ("large pictures", {"transform": same}, "cache="),
        ("large pictures", {"cache": "cache"}, "cache="),
        ("large pictures", {"source": GeneratedData()}, "cache="),
        ("large batches", {"transform": same}, "uint8"),
        ("large batches", {"dtype": "uint8"}, "uint8"),
        ("slow disk", {"workers": 64}, "workers="),
        ("step in Python", {"processes": True}, "processes="),
        ("transform in Python", {"workers": 0}, "processes="),
    ],
)
def test_no_advice_names_what_the_loader_has_or_would_refuse(folder, tmp_path, monkeypatch, run, setting, words):
    monkeypatch.chdir(tmp_path)
    assert words in str(report_on(make(folder), run))
    assert words not in str(report_on(make(**{"source": folder, **setting}), run))


@pytest.mark.parametrize("run", RUNS)
def test_a_loader_that_has_every_setting_still_gets_advice(folder, tmp_path, run):
    loader = make(folder, workers=64, processes=True, dtype="uint8", cache=tmp_path)
    assert report_on(loader, run, cached=40).advice


def test_a_slow_disk_is_not_blamed_on_the_gil(folder):
    assert "processes" not in str(report_on(make(folder), "slow disk"))


def test_a_daemon_is_not_told_to_start_processes(folder, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert "processes" not in str(report_on(make(folder), "step in Python"))


def test_more_workers_would_not_help_remote_shards(tmp_path):
    for path in shards.write_tars(tmp_path / "set", 2, 4).iterdir():
        MemoryFileSystem().pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    report = report_on(shards.make(f"memory://{tmp_path.name}/", workers=2), "slow disk")
    assert settings_in(report)[:2] == ['cache="DIR"', "a local SSD for the dataset, and for the cache if there is one"]


def test_a_cache_of_embeddings_alone_is_told_to_keep_pixels(folder, tmp_path):
    cache = Cache(tmp_path, embeddings=Encoder(lambda batch: batch["tokens"], "same"), pixels=False)
    report = report_on(make(folder, tokenizer="simple", cache=cache), "large pictures")
    assert "Cache(pixels=True)" in settings_in(report)


@pytest.mark.parametrize("run", ["large pictures", "encoders"])
@pytest.mark.parametrize(
    "budget, first",
    [(None, "loader.prepare() before training"), ("40kB", "a larger Cache(budget=...), or a larger disk")],
)
def test_a_cache_that_is_filling_is_told_from_one_that_is_full(folder, tmp_path, run, budget, first):
    loader = make(folder, workers=4, cache=Cache(tmp_path, budget))
    report_after(loader, len(loader))
    counts = {name: getattr(loader.stats, name) for name in ("samples", "cached", "kept")}
    assert settings_in(report_on(loader, run, **counts))[0] == first


def test_a_prepared_cache_runs_no_encoder(folder, tmp_path):
    loader = make(folder, 6, cache=Cache(tmp_path, latents=Encoder(lambda batch: batch["image"][:, :, ::8], "rows")))
    first = report_after(loader, len(loader))
    assert first["encode_share"] > 0
    loader.prepare()
    report_after(loader, len(loader))
    later = loader.report(since=first)
    assert (later["cached_share"], later["encode_share"]) == (1, 0)
    assert "22 from the cache (100%)" in str(later)


@pytest.mark.parametrize("workers, processes", [(0, False), (2, False), (2, True)])
def test_the_workers_times_arrive(folder, workers, processes):
    report = report_after(make(folder, workers=workers, processes=processes), 6)
    assert [name for name in ("read_share", "decode_share", "cpu_share") if not report[name]] == []


def test_cpu_time_counts_only_while_the_loop_waits(clock):
    timed = meter.Meter()
    timed.loop_starts()
    for _ in range(3):
        clock.cpu += 2
        timed.delivers(Stats())
        clock.cpu += 100
        timed.loop_returns()
    assert timed.totals()["cpu_while_waiting"] == 6


def test_it_is_flat_numbers_and_text(tmp_path):
    loader = make(write_pairs(tmp_path, 12, damaged={1}), tokenizer="simple", text_len=2)
    before = loader.report()
    assert "not known yet" in str(before)
    assert before.bottleneck is None
    report = report_after(loader, 3)
    assert report.keys() == before.keys()
    assert {type(value) for value in report.values()} == {int, float}
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert loader.report(before)["samples"] == 12
    assert "12: 1 replaced by substitutes, 12 captions truncated" in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_since_covers_only_what_followed(folder):
    loader, report, samples = make(folder), None, []
    for step, _ in zip(range(1, 13), loader.forever()):
        if step % 4 == 0:
            report = loader.report(since=report)
            samples.append(report["samples"])
    assert samples == [16, 14, 14]
    assert loader.report()["samples"] == 44
    for other in (make(folder).report(), {}, 3):
        with pytest.raises(SettingError, match="of this same loader"):
            loader.report(other)


def test_the_first_batch_and_pauses_are_left_out(folder, clock):
    loads = itertools.chain([60], itertools.repeat(1))
    loader = make(folder, 1, workers=0, transform=lambda image: (clock.spend(next(loads)), image)[1])
    for _ in range(2):
        for step, _ in enumerate(loader):
            clock.spend(101 if step == 5 else 1)  # There is validation within an epoch,
        clock.spend(1000)  # and after it.
    report = loader.report()
    assert [report[name] for name in ("waiting_seconds", "seconds", "paused_seconds")] == [43, 87, 200]
    assert "49.4% of the time" in str(report)
    assert "without 200.0 s of pauses" in str(report)


def test_waiting_for_the_gpu_is_not_waiting_for_data(monkeypatch, clock):
    Gpus(monkeypatch)
    monkeypatch.setattr(cuda, "_side_stream", cuda._side_stream.__wrapped__)
    synchronize = Event.synchronize
    monkeypatch.setattr(Event, "synchronize", lambda event: (clock.spend(1), synchronize(event)))
    loader = make(GeneratedData(100), device="cuda", image_size=8)
    assert report_after(loader, 7)["waiting_seconds"] == 0
    assert loader.stats.waiting > 0


def test_get_data_speaks_of_its_own_settings(folder):
    loader = get_data(dalle_configs(folder), None, 64)
    assert settings_in(report_on(loader, "large pictures"))[0] == "dataloader_workers=4"
    next(iter(loader.sampler))
    with pytest.raises(StateError, match="rebuilt copy"):
        loader.report()


def test_through_poptorchs_fetcher(folder, poptorch):
    loader = get_data(dalle_configs(folder), poptorch.Options(), 64, async_dataloader=True)
    try:
        assert report_after(loader, 24)["decode_share"] > 0
    finally:
        loader.terminate()
