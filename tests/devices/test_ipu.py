"""The IPU adapter, on the real poptorch where that imports, and otherwise on its double."""

import logging
import os
import shutil
import types

import psutil
import pytest
import torch

from loaders import Loader, LoaderError, get_data
from loaders.errors import DatasetError, DeviceError, SettingError, StorageError
from tests.helpers import (
    DOUBLE,
    ROOT,
    assert_resumes_at_every_step,
    dalle_configs,
    epochs,
    rows,
    run_python,
    sample_numbers,
    take,
    write_pairs,
)

pytestmark = pytest.mark.slow

both_modes = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


@pytest.fixture
def options(poptorch):
    def options(accumulation=2, host=(0, 1), iterations=1, replicas=1):
        made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
        made.Training.gradientAccumulation(accumulation)
        made.Distributed.configureProcessId(*host)
        return made

    return options


@pytest.fixture
def ipu_data(folder, options):
    built = []

    def ipu_data(asynchronous, model_opts=None, source=folder, **changes):
        built.append(get_data(dalle_configs(source, **changes), model_opts or options(), 16, True, asynchronous))
        return built[-1]

    yield ipu_data
    for loader in built:
        loader.terminate()


def on_host(folder, rows, **changes):
    return get_data(dalle_configs(folder, batch_size=rows, **changes), None, 16)


@both_modes
def test_training_script_gets_the_plans_batches(poptorch, folder, ipu_data, asynchronous):
    loader = ipu_data(asynchronous)
    assert isinstance(loader, poptorch.DataLoader)
    assert (len(loader), loader.combinedBatchSize, len(loader.dataset), loader.dataset.text_len) == (5, 4, 22, 8)
    text, images = next(iter(loader))
    assert (text.shape, text.dtype, images.shape, images.dtype) == ((4, 8), torch.int64, (4, 3, 16, 16), torch.uint8)
    delivered = epochs(loader, 3)
    assert delivered == epochs(on_host(folder, 4), 3)
    assert delivered[:5] != delivered[5:10] != delivered[10:]
    assert loader.stats.samples == 64
    assert loader.stats.decode > 0


def test_chunks_that_straddle_steps_and_epochs(folder, ipu_data, options):
    loader = ipu_data(True, options(accumulation=9), batch_size=1)
    assert (loader.batch_size, loader.combinedBatchSize) == (2, 9)
    assert epochs(loader, 4) == epochs(on_host(folder, 9), 4)


def test_poptorch_gets_the_originals_settings(poptorch, ipu_data, options, monkeypatch):
    calls, construct = [], poptorch.DataLoader.__init__
    monkeypatch.setattr(poptorch.DataLoader, "__init__", lambda *a, **k: (calls.append(k), construct(*a, **k))[1])
    ipu_data(True, options(accumulation=20), batch_size=1, gradient_accumulation=20)
    ipu_data(False)
    assert [call["mode"] for call in calls] == [poptorch.DataLoaderMode.AsyncRebatched, poptorch.DataLoaderMode.Sync]
    assert [call["rebatched_worker_size"] for call in calls] == [5, 2]
    assert calls[0]["async_options"] == {"early_preload": True, "load_indefinitely": True}


def test_combined_batch_counts_every_factor(poptorch, ipu_data, options):
    model_opts = options(accumulation=2, iterations=2, replicas=4)
    model_opts.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    loader = ipu_data(False, model_opts)
    assert len(next(iter(loader))[1]) == loader.combinedBatchSize == 16


@both_modes
def test_no_workers_and_a_combined_batch_of_one(folder, ipu_data, options, asynchronous):
    changes = {"dataloader_workers": 0, "byteio": False, "fp16": True}
    loader = ipu_data(asynchronous, options(accumulation=1), batch_size=1, **changes)
    assert next(iter(loader))[1].dtype == torch.float16
    assert epochs(loader, 2) == epochs(on_host(folder, 1, **changes), 2)


def test_an_epoch_shorter_than_the_ring(folder, ipu_data, options):
    assert epochs(ipu_data(True, options(accumulation=10)), 6) == epochs(on_host(folder, 20), 6)


@both_modes
def test_hosts_are_partitioned_once(folder, ipu_data, options, asynchronous):
    hosts = [epochs(ipu_data(asynchronous, options(host=(host, 2))), 2) for host in range(2)]
    assert [first + second for first, second in zip(*hosts)] == epochs(on_host(folder, 8), 2)


@both_modes
def test_assigning_to_the_datasets_settings_is_refused(ipu_data, asynchronous):
    with pytest.raises(SettingError, match="text_len cannot change"):
        ipu_data(asynchronous).dataset.text_len = 5


@both_modes
def test_resume(ipu_data, asynchronous):
    other = ipu_data(asynchronous, random_seed=9)
    assert_resumes_at_every_step(ipu_data(asynchronous), lambda: other)


def test_set_epoch_reaches_the_fetcher(folder, ipu_data):
    loader, expected = ipu_data(True), on_host(folder, 4)
    for epoch in (2, 3, 7):
        loader.set_epoch(epoch)
        expected.set_epoch(epoch)
        assert take(loader, 2) == take(expected, 2)


def test_loops_that_are_left_early_move_the_fetcher_to_new_epochs(folder, ipu_data):
    loader = ipu_data(True)
    expected = epochs(on_host(folder, 4), 3)
    assert [take(loader, 2) for _ in range(3)] == [expected[start : start + 2] for start in (0, 5, 10)]


def test_the_seed_of_the_options_is_used(folder, ipu_data, options):
    assert epochs(ipu_data(False, options().randomSeed(5))) == epochs(on_host(folder, 4, random_seed=5))


def test_damaged_samples_are_counted_across_the_ring(tmp_path, ipu_data):
    loader = ipu_data(True, source=write_pairs(tmp_path, 8, damaged={1, 6}))
    assert not {1, 6} & {number for text, _ in loader for number in sample_numbers(text)}
    assert loader.stats.replaced == 2


def test_errors_cross_the_ring_and_the_loader_recovers(tmp_path, ipu_data):
    loader = ipu_data(True, source=write_pairs(tmp_path, 40))
    (tmp_path / "007.jpg").rename(tmp_path / "away")
    with pytest.raises(StorageError, match="007.jpg") as caught:
        epochs(loader, 2)
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    (tmp_path / "away").rename(tmp_path / "007.jpg")
    assert sorted(number for text, _ in loader for number in sample_numbers(text)) == list(range(40))


def test_an_error_in_the_first_chunk_keeps_its_cause(tmp_path, ipu_data):
    with pytest.raises(DatasetError, match="damaged"):
        next(iter(ipu_data(True, source=write_pairs(tmp_path, 4, damaged=range(4)))))


def started_by(action):
    before = set(psutil.Process().children(recursive=True))
    result = action()
    new = set(psutil.Process().children(recursive=True)) - before
    (fetcher,) = [process for process in new if process.ppid() != os.getpid()]  # a child of the fork server
    return result, fetcher


def test_terminate_stops_the_fetcher(ipu_data):
    loader, fetcher = started_by(lambda: ipu_data(True))
    next(iter(loader))
    loader.terminate()
    loader.terminate()
    assert not psutil.wait_procs([fetcher], timeout=90)[1]
    assert len(loader) == 5
    with pytest.raises(DeviceError, match="terminated"):
        next(iter(loader))


@pytest.mark.parametrize("restart", [False, True])
def test_a_killed_fetcher_is_an_error_not_a_hang(ipu_data, restart):
    loader, fetcher = started_by(lambda: ipu_data(True))
    batches = iter(loader)
    next(batches)
    fetcher.kill()
    fetcher.wait(90)
    with pytest.raises(DeviceError, match="fetcher process died"):
        list(loader if restart else batches)


def test_a_script_that_never_terminates_exits_cleanly(poptorch, folder, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import poptorch\nfrom loaders import get_data\n"
        "if __name__ == '__main__':\n"
        f"    dl = get_data({dalle_configs(folder)!r}, poptorch.Options(), 16, async_dataloader=True)\n"
        "    batches = iter(dl)\n"
        "    print(len(next(batches)[0]))\n"
    )
    done = run_python(script, path=[ROOT, DOUBLE] if hasattr(poptorch, "IS_DOUBLE") else [ROOT])
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr
    assert "Traceback" not in done.stderr
    assert "leaked" not in done.stderr


def test_a_combined_batch_larger_than_the_dataset(ipu_data, options):
    with pytest.raises(SettingError, match="size 2 x .* accumulation 6 = 12, x 2 hosts = 24 .* there are 22"):
        ipu_data(True, options(accumulation=6, host=(0, 2)))


def test_a_ring_larger_than_shared_memory(ipu_data, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=9000))
    with pytest.raises(DeviceError, match="3 slots x 4 samples x 832 bytes"):
        ipu_data(True)
    assert len(epochs(ipu_data(False))) == 5


def test_generated_data_is_really_delivered(ipu_data):
    changes = {"generated_data": True}
    assert take(ipu_data(True, source=None, **changes), 5) == take(on_host(None, 4, **changes), 5)


def test_synthetic_data_turns_on_poptorchs_mode(ipu_data, options, caplog):
    model_opts = options()
    batches = iter(ipu_data(True, model_opts, source=None, synthetic_data=True))
    assert next(batches)[1] is next(batches)[1]
    assert model_opts._Popart.options["syntheticDataMode"] == 2
    with caplog.at_level(logging.WARNING):
        ipu_data(True, model_opts, source=None, synthetic_data=True)
    assert "frozen" in caplog.text


def test_the_device_can_come_from_the_configs(poptorch, folder):
    loader = get_data(dalle_configs(folder, device="ipu", gradient_accumulation=3, replication_factor=2), None, 16)
    assert isinstance(loader, poptorch.DataLoader)
    assert loader.combinedBatchSize == 12


def test_loader_keeps_one_shape_on_an_ipu(folder, options):
    batches = list(Loader(folder, 4, image_size=16, device=options()))
    assert [batch["valid"].sum() for batch in batches] == [8, 8, 6]
    assert {batch["image"].shape for batch in batches} == {(8, 3, 16, 16)}
    assert rows(batches[0]) == rows(next(iter(Loader(folder, 8, image_size=16))))


def test_without_the_sdk_the_library_does_not_fall_back(folder, no_poptorch):
    with pytest.raises(LoaderError, match="Poplar SDK"):
        Loader(folder, 2, device="ipu")
    with pytest.raises(LoaderError, match="Poplar SDK"):
        get_data(dalle_configs(folder, device="ipu"), None, 16)


def test_importing_the_package_leaves_poptorch_alone():
    done = run_python("-c", "import sys, loaders.cli.main; print('poptorch' in sys.modules)", path=[DOUBLE])
    assert done.stdout == "False\n", done.stderr


@both_modes
def test_a_changed_epoch_continues_and_leads_into_the_next(folder, ipu_data, asynchronous):
    old, host, loader = on_host(folder, 6), on_host(folder, 4), ipu_data(asynchronous)
    take(old, 1)
    for each in (host, loader):
        each.load_state_dict(old.state_dict(), on_change="continue")
    assert epochs(loader, 2) == (expected := epochs(host, 2))
    assert len(expected) == 4 + 5
