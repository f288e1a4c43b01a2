"""The measuring run with a user's own loader and training step."""

import itertools
import json
import sys
import types

import pytest
import torch

from loaders import Cache, Encoder, Loader, Source, SyntheticData, get_data
from loaders.cli.main import main
from loaders.devices import cuda
from loaders.diagnostics import comparison, timing
from loaders.running import meter, prefetch
from loaders.running import report as report_module
from tests.helpers import ROOT, dalle_configs, run_python, torchrun, worker_threads, write_files, write_shapes

OWN = ["--loader", "mine:make"]
WITH_MODEL = ["--loader", "mine:make", "--model", "mine:step"]


@pytest.fixture
def mine(monkeypatch, folder):
    module = types.SimpleNamespace(make=lambda: Loader(folder, 4, image_size=8, workers=2), step=lambda batch: None)
    monkeypatch.setitem(sys.modules, "mine", module)
    return module


@pytest.fixture
def run(capsys):
    def run(*flags, status=0):
        assert main(list(map(str, flags))) == status
        printed = capsys.readouterr()
        if status:
            return printed.err
        return json.loads(printed.out) if "--json" in flags else printed.out

    return run


@pytest.fixture
def clock(monkeypatch):
    """It moves only when something spends time."""
    clock = types.SimpleNamespace(now=0.0)
    clock.spend = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (comparison, timing, meter, prefetch):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(timing, "sleep", clock.spend)
    return clock


def taking(clock, seconds, folder):
    """A loader whose every batch takes so long."""
    return Loader(folder, 1, image_size=8, workers=0, transform=lambda image: (clock.spend(seconds), image)[1])


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), [(32, 64), (64, 32), (48, 48)] * 4)


def test_it_measures_the_users_buckets_mix_fields_and_cache(mine, run, shapes, folder, tmp_path):
    def make():
        print("building")
        cache = Cache(tmp_path, latents=Encoder(lambda batch: batch["image"][:, :, ::8, ::8], "corners"))
        tokenizers = {"clip": "simple"}
        return Loader([Source(shapes), folder], 2, buckets=[(16, 32), (32, 16)], tokenizer=tokenizers, cache=cache)

    mine.make = make
    report = run(*OWN, "--epochs=2", "--json")
    assert (report["data"], report["dataset_size"], report["samples"], report["buckets"]) == ("loader", 34, 68, 2)
    assert report["entries"]["tokens.clip"] == {"shape": [77], "dtype": "int64"}
    assert "latent" in report["entries"]
    assert report["cached"] >= 34
    assert report["cache"] == str(tmp_path)
    assert report["image_shape"] is None
    assert report.keys() == run("--generated-data", "--steps=1", "--json").keys()
    assert "one of 2 buckets" in run(*OWN, "--steps=1")


def test_it_takes_what_get_data_returns(mine, run, folder):
    mine.make = lambda: get_data(dalle_configs(folder), None, 8)
    seen = []
    mine.step = lambda batch: seen.append([tuple(each.shape) for each in batch])
    assert run(*WITH_MODEL, "--steps=4", "--json")["image_shape"] == [3, 8, 8]
    assert seen == [[(2, 8), (2, 3, 8, 8)]] * 11


def test_synthetic_turns_repeat_the_real_turns_entries_and_shapes(mine, run, shapes, monkeypatch):
    seen = {False: [], True: []}
    synthetic = comparison.Comparison._synthetic_seconds
    kind = [False]
    left_by_other_tests = set(worker_threads())

    def noted(self, batches):
        assert not set(worker_threads()) - left_by_other_tests
        kind[0] = True
        seconds = synthetic(self, batches)
        kind[0] = False
        return seconds

    def step(batch):
        seen[kind[0]].append((tuple(batch), tuple(batch.pop("image").unsqueeze_(0).shape)))

    monkeypatch.setattr(comparison.Comparison, "_synthetic_seconds", noted)
    monkeypatch.setattr(comparison, "_WARM_UP_STEPS", 0)
    mine.make = lambda: Loader(shapes, 2, buckets=[(16, 32), (32, 16), (24, 24)], workers=2)
    mine.step = step
    assert run(*WITH_MODEL, "--steps=24", "--json")["model"]["shapes"] == 3
    assert seen[True] == seen[False]
    assert len(seen[True]) == 24
    assert len(set(seen[True])) == 3


def test_the_share_lost_leaves_out_warming_up_and_waits_for_the_gpu(mine, run, folder, clock, monkeypatch):
    queued = []
    steps = itertools.chain([500, 500], itertools.repeat(3))
    monkeypatch.setattr(timing, "wait_for_gpu", lambda: (clock.spend(sum(queued)), queued.clear()))
    mine.make = lambda: taking(clock, 1, folder)
    mine.step = lambda: lambda batch: queued.append(next(steps))
    report = run(*WITH_MODEL, "--json")
    rates = [report["model"][f"{kind}_samples_per_second"] for kind in ("real", "synthetic")]
    assert rates == pytest.approx([1 / 4, 1 / 3])
    assert report["model"]["lost_share"] == pytest.approx(1 / 4)
    assert report["model"]["turns"] == 4
    assert report["waiting_share"] == pytest.approx(1 / 4)
    assert "25.0% of the time goes to loading" in run(*WITH_MODEL, "--synthetic-data")


def test_the_gpus_that_are_in_use_are_waited_for(monkeypatch):
    waited = []
    calls = {"is_initialized": lambda: True, "device_count": lambda: 3, "memory_reserved": lambda index: index == 2}
    for name, call in {**calls, "synchronize": waited.append}.items():
        monkeypatch.setattr(torch.cuda, name, call)
    cuda.wait_for_gpu()
    assert waited == [2]


def test_a_step_that_the_workers_slow_down_is_contention(mine, run, clock):
    left_by_other_tests = set(worker_threads())
    mine.step = lambda batch: clock.spend(2 if set(worker_threads()) - left_by_other_tests else 1)
    report = run(*WITH_MODEL, "--json")
    assert (report["model"]["lost_share"], report["waiting_share"], report["bottleneck"]) == (0.5, 0, "contention")


def test_a_loss_within_the_noise_gets_no_advice(mine, run, folder, clock):
    steps = itertools.chain([1] * 3, [1, 3, 5, 1, 1, 3, 4, 1])
    mine.step = lambda batch: clock.spend(next(steps))
    mine.make = lambda: Loader(folder, 2, image_size=8)
    report = run(*WITH_MODEL, "--steps=4", "--json")
    assert report["model"]["lost_share"] > 0.2
    assert "within the noise" in report["advice"][0]


def test_advice_is_spelled_as_the_loader_was_described(mine, run, folder, monkeypatch):
    monkeypatch.setattr(report_module, "_bottleneck", lambda *_: "storage")
    monkeypatch.setattr(report_module, "NEGLIGIBLE", 0)
    flags = ["--input-folder", folder, "--batch-size=1", "--dataloader-workers=0", "--device=cpu", "--steps=2"]
    assert run(*flags, "--step-time=1ms", "--json")["advice"][0].startswith("--dataloader-workers 64")
    assert "\nchange        workers=64" in run(*OWN, "--steps=2", "--step-time=1ms")


def test_a_model_gets_real_data_though_synthetic_data_is_asked_for(mine, run, folder):
    flags = ["--input-folder", folder, "--batch-size=1", "--device=cpu", "--steps=2", "--synthetic-data"]
    assert run(*flags, "--model", "mine:step", "--json")["data"] == "folder"


def test_step_time_reports_the_share_spent_waiting_after_the_first_batch(mine, run, folder, clock):
    mine.make = lambda: taking(clock, 1, folder)
    assert run(*OWN, "--steps=5", "--step-time=3", "--json")["waiting_share"] == pytest.approx(4 / 19)
    assert run(*OWN, "--steps=1", "--step-time=3", "--json")["waiting_share"] == pytest.approx(1 / 4)


@pytest.mark.parametrize("flags", [[], OWN])
def test_synthetic_data_without_a_model_says_what_it_means(mine, run, flags):
    report = run(*flags, "--synthetic-data", "--steps=3", "--json")
    assert "No model ran" in report["caveat"]
    assert not any(report["stage_seconds"].values())
    assert report["samples"] == 3 * report["batch_size"]
    assert "No model ran" in run(*flags, "--synthetic-data")
    assert run(*flags, "--generated-data" if not flags else "--epochs=1", "--steps=1", "--json")["caveat"] is None


@pytest.mark.parametrize(
    "flags, words",
    [
        ([*OWN, "--batch-size=32"], "takes no --batch-size"),
        ([*OWN, "--config=L16"], "takes no --config"),
        ([*OWN, "--generated-data"], "takes no --generated-data"),
        ([*OWN, "--device=cpu"], "takes no --device"),
        ([*WITH_MODEL, "--step-time=1"], "cannot go with --model"),
        (["--loader="], "MODULE:FUNCTION"),
        (["--loader=train.py:make"], "MODULE:FUNCTION"),
        (["--loader=absent.module:make"], "No module named 'absent'"),
        (["--loader=mine:absent"], "mine has no 'absent'"),
        (["--loader=mine:step"], "called with no arguments"),
        ([*OWN, "--model=mine:make"], "must take one batch"),
        (["--loader=mine:synthetic", "--model=mine:step"], "must not be on SyntheticData"),
    ],
)
def test_what_cannot_apply_is_refused_in_one_line(mine, run, flags, words):
    mine.synthetic = lambda: Loader(SyntheticData(), 2)
    message = run(*flags, status=2)
    assert words in message
    assert message.count("\n") == 1


FAULTY = """
from loaders import Loader
def fail(*_):
    raise ValueError("\\x1b[2J" + "mine")
def step(batch):
    fail()
def make(**settings):
    return Loader({folder!r}, 4, image_size=8, workers=1, **settings)
def on_threads():
    return make(transform=fail)
def in_processes():
    return make(transform=fail, processes=True)
"""


@pytest.mark.parametrize(
    "flags, line",
    [
        ("--loader lacks_a_package:make", "import no_such_package"),
        ("--loader faulty:fail", "raise ValueError"),
        ("check --loader faulty:fail", "raise ValueError"),
        ("prepare --loader faulty:fail", "raise ValueError"),
        ("--loader faulty:make --model faulty:step", "    fail()"),
        ("--loader faulty:on_threads", "raise ValueError"),
        ("--loader faulty:in_processes", "raise ValueError"),
    ],
)
def test_a_users_error_shows_their_own_traceback(run, folder, tmp_path, monkeypatch, flags, line):
    files = {"faulty.py": FAULTY.format(folder=str(folder)), "lacks_a_package.py": "import no_such_package"}
    monkeypatch.chdir(write_files(tmp_path, files))
    try:
        message = run(*flags.split(), status=2)
    finally:
        sys.modules.pop("faulty", None)
    assert line in message
    assert message.splitlines()[-1].startswith("error: ")
    assert "\x1b" not in message
    assert str(tmp_path) in message
    assert "cli" not in message.replace(str(tmp_path), "").replace(str(ROOT), "")


SPAWNED = """
import multiprocessing
from loaders import Loader
def same(image):
    return image
def make():
    multiprocessing.set_start_method("spawn", force=True)
    return Loader({folder!r}, 4, image_size=8, workers=1, processes=True, transform=same)
"""


def test_spawned_workers_find_the_users_module(folder, tmp_path):
    write_files(tmp_path, {"spawned.py": SPAWNED.format(folder=str(folder))})
    done = run_python(ROOT / "run.py", "--loader", "spawned:make", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["samples"] == 22, done.stderr


def test_ranks_that_share_gradients_take_the_same_steps(tmp_path):
    done = torchrun(
        tmp_path / "meeting", 2, "run.py", "--loader=tests.jobs.uneven:make", "--model=tests.jobs.uneven:step"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("with synthetic") == 2, done.stderr
